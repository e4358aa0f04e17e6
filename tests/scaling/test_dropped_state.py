"""A step that advances the FP8 state and then drops it says so."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn

pytestmark = pytest.mark.filterwarnings("error::jax_te.StaleScalesWarning")
X = jnp.ones((4, 8))


def split_step(recipe, keeps_state, turns):
    model = tenn.Linear(8, 8, recipe=recipe, rngs=nnx.Rngs(0))
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def step(carry, _=None):
        params, rest = carry
        model = nnx.merge(graphdef, params, rest, copy=True)
        loss, grads = tenn.value_and_grad(lambda model: model(X).sum())(model)
        rest = nnx.state(model, nnx.Not(nnx.Param)) if keeps_state else rest
        return (jax.tree.map(jnp.subtract, params, grads), rest), loss

    return jax.jit(step if turns == 1 else lambda carry: jax.lax.scan(step, carry, length=turns))((params, rest))


@pytest.mark.parametrize("turns", [1, 2])
def test_a_loop_that_splits_and_merges(turns):
    with pytest.warns(te.StaleScalesWarning, match="drops the FP8 state"):
        split_step(te.DelayedScaling(), False, turns)
    (_, rest), _ = split_step(te.DelayedScaling(), True, turns)
    assert rest["scaling"]["scale"][0] == 448
    split_step(te.Float8CurrentScaling(), False, turns)


def test_a_state_that_a_step_closes_over():
    state = te.ScalingState.create(te.DelayedScaling())
    gradient = te.value_and_grad(lambda w, state: te.einsum("bi,io->bo", X, w, state).sum())
    with pytest.warns(te.StaleScalesWarning, match="drops the FP8 state"):
        jax.jit(lambda w: gradient(w, state)[1])(jnp.eye(8))
    loss = jax.jit(lambda w, state: gradient(w, state)[0])(jnp.eye(8), state)  # the loss alone trains nothing
    assert loss == pytest.approx(32)


@pytest.mark.parametrize("scope", [{"enabled": False}, {"recipe": te.Float8CurrentScaling()}])
def test_a_state_that_the_step_does_not_use_may_be_dropped(scope):
    with te.autocast(**scope):
        (_, rest), loss = split_step(te.DelayedScaling(), False, 1)
    assert jnp.isfinite(loss) and rest["scaling"]["scale"][0] == 1
