import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
from jax_te.scaling.scope import current_scope
from tests.helpers import assert_close, assert_same_bits

RECIPE = te.DelayedScaling(amax_history_len=4, match_te=True)
X, W = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32) * np.float32([1e-3, 1])[:, None, None]


def layer(w, state):
    return te.einsum("bi,io->bo", X, w, state, precision="highest")


@jax.jit
def forward(state):
    return layer(W, state)


def mode():
    """Tell the three ways apart by their error: at a scale of 1, FP8 loses much of so small an input."""
    error = np.linalg.norm(forward(te.ScalingState.create(RECIPE)) - X @ W) / np.linalg.norm(X @ W)
    return "off" if error < 1e-5 else "current" if error < 0.1 else "delayed"


def test_scopes_nest_in_any_order_around_one_jitted_function():
    current = te.Float8CurrentScaling()
    seen = [mode()]
    with te.autocast(enabled=False):
        seen.append(mode())
        with te.autocast(recipe=current):
            seen.append(mode())
            with te.autocast(enabled=False):
                pass
            seen.append(mode())
            with te.autocast():
                seen.append(mode())
            with te.autocast(enabled=False, recipe=current):
                seen.append(mode())
        seen.append(mode())
    assert [*seen, mode()] == ["delayed", "off", "current", "current", "delayed", "off", "off", "delayed"]


def test_an_exception_restores_the_scope():
    with te.autocast(enabled=False):
        with pytest.raises(KeyError), te.autocast():
            raise KeyError
        assert mode() == "off"
    assert mode() == "delayed"


def test_a_scope_belongs_to_its_thread():
    seen = []
    with te.autocast(enabled=False):
        thread = threading.Thread(target=lambda: seen.append(mode()))
        thread.start()
        thread.join()
    assert seen == ["delayed"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.jit], ids=["plain", "checkpoint", "jit"])
@pytest.mark.parametrize("enabled", [True, False])
def test_the_backward_pass_uses_the_scope_of_its_forward_pass(enabled, wrap):
    fn = wrap(lambda w: layer(w, te.ScalingState.create(te.Float8CurrentScaling())))
    with te.autocast(enabled):
        pullback = jax.vjp(fn, W)[1]
        inside = pullback(W)
    with te.autocast(not enabled):
        assert_same_bits(pullback(W), inside)
        assert not np.array_equal(jax.vjp(fn, W)[1](W), inside)


def test_only_delayed_steps_advance_the_history():
    train, state = jax.jit(te.value_and_grad(lambda w, s: layer(w, s).sum())), te.ScalingState.create(RECIPE)
    entries = []
    for scope in ({}, {"enabled": False}, {"recipe": te.Float8CurrentScaling()}, {}):
        with te.autocast(**scope):
            state = train(W, state)[2]
        entries.append(np.count_nonzero(state.amax_history[:, 0]))
    assert entries == [1, 1, 1, 2]


def test_a_delayed_recipe_set_inside_the_loss_makes_the_update():
    other = te.DelayedScaling(amax_history_len=4, margin=3, fp8_format="E4M3", amax_compute_algo="most_recent")

    def loss(w, states):
        with te.autocast(recipe=other):
            inner = layer(w, states[0])
        return jnp.sum(inner + layer(w, states[1]))

    start = te.ScalingState.create(RECIPE).update(9.0, 9.0, 9.0)
    states = jax.jit(te.value_and_grad(loss))(W, [start, start])[2]
    for state, recipe in zip(states, (other, RECIPE), strict=True):
        expected = start.with_recipe(recipe).update(np.abs(X).max(), np.abs(W).max(), 1.0)
        in_own_format = expected.with_recipe(dataclasses.replace(recipe, fp8_format=RECIPE.fp8_format))
        assert_same_bits(state, in_own_format)
        assert state.recipe == RECIPE


@pytest.mark.parametrize("own", [RECIPE, te.Float8CurrentScaling(), None], ids=repr)
def test_a_delayed_recipe_needs_a_history_of_its_length(own):
    with te.autocast(recipe=te.DelayedScaling()), pytest.raises(ValueError, match=r"length 1024.*set_recipe"):
        layer(W, te.ScalingState.create(own))


def test_calibration_is_exact_and_yields_usable_scales():
    with te.autocast(calibrating=True):
        calibrate = jax.jit(te.value_and_grad(lambda w, s: (layer(w, s).sum(), layer(w, s)), has_aux=True))
        (_, y), gradient, state = calibrate(W, te.ScalingState.create(RECIPE))
        with pytest.warns(te.StaleScalesWarning, match="Nothing records"):
            layer(W, state)
    assert_close((y, gradient), (X @ W, X.T @ np.ones_like(X)), 1e-6)
    assert_close(forward(state), X @ W, 0.05)


def test_one_scope_object_can_be_entered_again_and_inside_itself():
    off = te.autocast(enabled=False)
    for _ in range(2):
        with off:
            with te.autocast(), off:
                assert not current_scope().enabled
            assert not current_scope().enabled
        assert current_scope().enabled
