"""The state after a jitted step, under each of JAX's transformations."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_te as te
from tests.helpers import assert_close, assert_same_bits

RECIPE = te.DelayedScaling(amax_history_len=4, match_te=True)  # at first scales of 1, these products are exact
W = np.eye(16, dtype=np.float32)


def fresh(*shape):
    return te.ScalingState.create(RECIPE, shape)


def layer(w, state, x):
    return te.einsum("...i,io->...o", x, w, state)


def full(*values):
    return np.float32(values)[:, None, None] * np.ones((2, 16), np.float32)


def step(loss, state, *args, w=W):
    return jax.jit(te.value_and_grad(loss))(w, state, *args)[2]


def assert_one_update(state, x, weight=1.0, gradient=1.0, slack=1.0):
    """The history has exactly one entry, which covers these magnitudes, and the scales follow from it."""
    history, least = np.asarray(state.amax_history), np.float32([x, weight, 0, gradient, 0])
    assert not history[:-1].any()
    assert np.all((least <= history[-1]) & (history[-1] <= slack * least)), history[-1]
    used = [0, 1, 3]
    assert_same_bits(np.asarray(state.scale)[used], np.float32([448, 448, 57344]) / history[-1, used])


def test_a_layer_used_twice():
    state = step(lambda w, s, x: (3 * layer(w, s, x[0]) + layer(w, s, x[1])).sum(), fresh(), full(1.1, 5.3))
    assert_one_update(state, 5.3, gradient=3, slack=1.25)


@pytest.mark.parametrize("amaxes", sorted(set(itertools.permutations([40, 2, 2]))), ids=str)
def test_accumulating_microbatches_in_a_scan_over_one_layer(amaxes):
    def loss(w, state, xs):
        return jax.lax.scan(lambda total, x: (total + layer(w, state, x).sum(), None), 0.0, xs)[0]

    assert_one_update(step(loss, fresh(), full(*amaxes)), 40, slack=1.25)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint, jax.jit], ids=["plain", "checkpoint", "jit"])
def test_a_scan_over_stacked_layers(wrap):
    def loss(ws, states, x):
        return jax.lax.scan(wrap(lambda x, each: (layer(*each, x), None)), x, (ws, states))[0].sum()

    states = step(loss, fresh(3), full(1), w=np.stack([2 * W] * 3))
    for index in range(3):
        assert_one_update(jax.tree.map(lambda leaf, i=index: leaf[i], states), 2**index, 2, 2 ** (2 - index))


def test_checkpoint_changes_nothing():
    x, w = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32)
    loss = lambda w, s: jnp.square(layer(w, s, x)).sum()  # noqa: E731
    plain, again = (jax.jit(te.value_and_grad(f))(w, fresh()) for f in (loss, jax.checkpoint(loss)))
    assert_same_bits(again[1:], plain[1:])


def test_vmap_over_inputs():
    loss = lambda w, s, xs: jax.vmap(lambda x: layer(w, s, x))(xs).sum()  # noqa: E731
    _, gradient, state = jax.jit(te.value_and_grad(loss))(W, fresh(), full(1, 7, 3))
    assert_one_update(state, 7, slack=1.25)
    np.testing.assert_array_equal(gradient, np.full((16, 16), 22))


def test_vmap_over_whole_steps():
    train = te.value_and_grad(lambda w, s, x: layer(w, s, x).sum())
    states = jax.jit(jax.vmap(train, (None, 0, 0)))(W, fresh(2), full(1.1, 7.3))[2]
    np.testing.assert_array_equal(states.amax_history[:, -1, 0], np.float32([1.1, 7.3]))


def test_a_branch_that_is_not_taken_and_an_unused_layer_keep_their_state():
    def loss(w, states, x, left):
        return jax.lax.cond(left, lambda: layer(w, states["left"], x), lambda: layer(w, states["right"], x)).sum()

    train = jax.jit(te.value_and_grad(loss))
    start = train(W, {"left": fresh(), "right": fresh(), "unused": fresh().update(3.0)}, full(5), False)[2]
    states = start
    for _ in range(RECIPE.amax_history_len + 2):
        states = train(W, states, full(2), True)[2]
    assert_one_update(states["right"], 5)
    assert_same_bits(states["unused"], start["unused"])
    np.testing.assert_array_equal(states["left"].amax_history[:, 0], [0, 2, 2, 2])


def test_frozen_layers_under_and_over_a_trainable_one():
    def loss(w, states, x):
        return layer(4 * W, states[2], layer(w, states[1], layer(2 * W, states[0], x))).sum()

    under, trainable, over = step(loss, [fresh()] * 3, full(1))
    assert_one_update(under, 1, weight=2, gradient=4)
    assert_one_update(trainable, 2, gradient=4)
    assert_one_update(over, 2, weight=4)


def test_plain_grad_warns_under_match_te():
    with pytest.warns(te.StaleScalesWarning, match="value_and_grad"):
        jax.jit(jax.grad(lambda w, s: layer(w, s, full(1)).sum()))(W, fresh())


def test_several_arguments_and_aux():
    def loss(w, state, x, *, gain):
        return gain * layer(w, state, x).sum(), "aux"

    (value, aux), (dw, dx), _ = te.value_and_grad(loss, has_aux=True, argnums=(0, 2))(W, fresh(), full(1), gain=2.0)
    assert (value, aux) == (64, "aux")
    assert_same_bits((dw, dx), (np.full_like(W, 4), full(2)))
    with pytest.raises(TypeError, match="second argument"):
        te.value_and_grad(loss)(W, full(1), fresh())


def test_an_equinox_model():
    class Model(eqx.Module):
        weight: jax.Array
        state: te.ScalingState

    is_state = lambda node: isinstance(node, te.ScalingState)  # noqa: E731
    state, params = eqx.partition(Model(jnp.asarray(W), fresh()), is_state, is_leaf=is_state)

    def loss(params, state, x):
        model = eqx.combine(params, state, is_leaf=is_state)
        return layer(model.weight, model.state, x).sum()

    assert_one_update(step(loss, state, full(3), w=params).state, 3)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("gradient_inside", [True, False])
def test_shard_map_gives_every_device_the_same_state(gradient_inside, check_vma):
    count = min(jax.device_count(), 4)
    mesh = jax.make_mesh((count,), ("data",), (jax.sharding.AxisType.Auto,))
    xs = full(*[2, 2, 2, 40][-count:])

    def sharded(fn, out_specs):
        return jax.shard_map(fn, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=out_specs, check_vma=check_vma)

    loss = lambda w, s, x: layer(w, s, x).sum()  # noqa: E731
    if gradient_inside:
        train = sharded(lambda *args: jax.tree.map(lambda v: v[None], te.value_and_grad(loss)(*args)[2]), P("data"))
        states = jax.device_get(jax.jit(train)(W, fresh(), xs))
        for index in range(count):
            assert_one_update(jax.tree.map(lambda leaf, i=index: leaf[i], states), 40, slack=1.25)
    else:
        total = lambda *args: sharded(lambda *args: loss(*args)[None], P("data"))(*args).sum()  # noqa: E731
        _, gradient, state = jax.jit(te.value_and_grad(total))(W, fresh(), xs)
        assert_one_update(state, 40, slack=1.25)
        assert_close(gradient, np.full_like(W, xs[..., 0].sum()), 1e-6)
