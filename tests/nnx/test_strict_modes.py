"""A training step traces under JAX's strictest settings."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_te.nnx as tenn
from jax_te.recipes import RECIPES


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_implicit_promotion_and_no_leaked_tracer(recipe):
    options = dict(dtype=jnp.bfloat16, recipe=recipe())
    graph, state = nnx.split(nnx.eval_shape(lambda: tenn.LayerNormMLP(32, 64, **options, rngs=nnx.Rngs(0))))

    def step(state, x):
        model = nnx.merge(graph, state)
        return tenn.value_and_grad(lambda model: model(x).sum())(model)[1]

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        grads = jax.eval_shape(step, state, jnp.ones((4, 32), jnp.bfloat16))
    assert jax.tree.leaves(grads) == jax.tree.leaves(nnx.filter_state(state, nnx.Param))
