"""Loops that overwrite the FP8 state with its gradient."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.training.train_state import TrainState

import jax_te as te
import jax_te.linen as tel
from tests.helpers import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY, RECIPE, OVERWRITTEN = jax.random.key(0), te.DelayedScaling(amax_history_len=4), "_overwrite_with_gradient"
X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(16)(x)), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, with_extra=True):
        reused, own = nn.Dense(16), self.param("own", nn.initializers.normal(0.25), (16, 16))
        x = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()(x, None)[0]
        x = reused(3 * reused(x)) @ own
        return nn.Dense(16, name="extra")(x) if with_extra else x


MODEL, ORDINARY = tel.convert(Model(), RECIPE, overwrite_with_gradient=True), tel.convert(Model(), RECIPE)


def once(apply, variables):
    return jnp.mean(apply(variables, X) ** 2)


def skipping(apply, variables):
    return jnp.mean(apply(variables, X, with_extra=False) ** 2)


def twice(apply, variables):
    return jnp.mean(apply(variables, X) * apply(variables, 5 * X[::-1]))


def jitted(apply, variables):
    return once(jax.jit(apply), variables)


def switched_off(apply, variables):
    with te.autocast(enabled=False):
        return once(apply, variables)


@pytest.fixture(scope="module")
def trained():
    step = jax.jit(tel.value_and_grad(lambda variables: once(ORDINARY.apply, variables)))
    return step(jax.jit(ORDINARY.init)(KEY, X))[2]


def renamed(variables):
    return {"params": variables["params"], OVERWRITTEN: variables["fp8"]}


@pytest.mark.parametrize("loss", [once, skipping, twice, jitted, switched_off])
def test_a_train_state_advances_as_under_value_and_grad(loss, trained):
    state = TrainState.create(apply_fn=MODEL.apply, params=renamed(trained), tx=optax.sgd(1.0))
    step = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(lambda v: loss(s.apply_fn, v))(s.params)))
    _, grads, expected = jax.jit(tel.value_and_grad(lambda v: loss(ORDINARY.apply, v)))(trained)
    after = step(state).params
    assert_same_bits(after[OVERWRITTEN], expected["fp8"])
    assert_close(after["params"], jax.tree.map(jnp.subtract, trained["params"], grads), 1e-6)


def test_init_and_the_other_functions_know_the_name(trained):
    variables = jax.eval_shape(MODEL.init, KEY, X)
    assert jax.tree.structure(variables) == jax.tree.structure(renamed(trained))
    after = jax.eval_shape(tel.value_and_grad(lambda v: once(MODEL.apply, v)), variables)[2]
    assert sorted(after) == sorted(tel.set_recipe(renamed(trained), RECIPE)) == [OVERWRITTEN, "params"]
    for scope in (te.autocast(calibrating=True), contextlib.nullcontext()):
        with scope:
            updates = jax.eval_shape(lambda v: MODEL.apply(v, X, mutable=OVERWRITTEN), variables)[1]
        assert jax.tree.structure(updates) == jax.tree.structure({OVERWRITTEN: variables[OVERWRITTEN]})


def test_what_a_loop_does_to_all_gradients_is_undone(trained):
    gradient, variables = jax.jit(jax.grad(lambda v: once(MODEL.apply, v))), renamed(trained)
    for factor in (2.0, 2.0**-16):
        scaled = variables | {OVERWRITTEN: jax.tree.map(lambda x: factor * x, variables[OVERWRITTEN])}  # noqa: B023
        assert_same_bits(gradient(scaled), gradient(variables))


def test_an_evaluation_outside_jit_undoes_it_too(trained):
    variables = renamed(trained)
    summed = variables | {OVERWRITTEN: jax.tree.map(lambda x: 8 * x, variables[OVERWRITTEN])}
    assert_same_bits(MODEL.apply(summed, X), MODEL.apply(variables, X))


def test_the_mean_of_several_states_saturates_nothing():
    model = tel.convert(nn.Dense(16, use_bias=False), RECIPE, overwrite_with_gradient=True)
    variables = model.init(KEY, X)
    gradient = jax.jit(jax.grad(lambda variables, x: model.apply(variables, x).sum()))
    for _ in range(3):
        small, large = (gradient(variables, gain * X)[OVERWRITTEN] for gain in (1, 100))
        variables |= {OVERWRITTEN: jax.tree.map(lambda a, b: (a + b) / 2, small, large)}
        assert_close(jax.jit(model.apply)(variables, 100 * X), 100 * X @ variables["params"]["kernel"], 0.05)


def test_a_state_that_a_skipped_branch_zeroes_is_measured_again():
    model = tel.convert(nn.Dense(16, use_bias=False), RECIPE, overwrite_with_gradient=True)
    variables = model.init(KEY, X)
    skipped = jax.grad(lambda v: jax.lax.cond(False, lambda: model.apply(v, X).sum(), lambda: 0.0))(variables)
    variables |= {OVERWRITTEN: skipped[OVERWRITTEN]}
    assert_close(jax.jit(model.apply)(variables, 1e4 * X), 1e4 * X @ variables["params"]["kernel"], 0.05)


def test_a_loop_that_leaves_the_state_alone_measures_every_tensor(trained):
    def gradient(model, variables):
        return jax.jit(jax.grad(lambda p: 1e-9 * once(model.apply, variables | {"params": p})))(trained["params"])

    current = te.Float8CurrentScaling()
    expected = gradient(ORDINARY, tel.set_recipe(trained, current))
    assert_close(gradient(MODEL, renamed(trained)), expected, 1e-5)
    assert_close(gradient(ORDINARY, trained), expected, 1e-5)


def test_mistakes_are_reported(trained):
    as_te = tel.set_recipe(trained, te.DelayedScaling(amax_history_len=4, match_te=True))
    with pytest.warns(te.StaleScalesWarning, match="not taken of the FP8 state"):
        jax.eval_shape(jax.grad(lambda p: once(MODEL.apply, renamed(as_te) | {"params": p})), trained["params"])
    with pytest.warns(te.StaleScalesWarning, match="value_and_grad"):
        jax.eval_shape(jax.grad(lambda v: once(ORDINARY.apply, v)), as_te)
