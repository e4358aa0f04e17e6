"""Operands that the backward pass makes again give the same step as those that are kept."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.backend import devices
from jax_te.backend.versions import MOSAIC_MIXES_FP8_TYPES
from jax_te.products import dense, recompute
from tests.helpers import assert_close, assert_same_bits
from tests.kernels.test_kernels import normal

X = normal(0, (512, 256))


def two_steps():
    options = dict(normalization="RMSNorm", activation="swiglu", use_bias=False, dtype=jnp.bfloat16)
    graph, state = nnx.split(tenn.LayerNormMLP(256, 512, **options, rngs=nnx.Rngs(0)))

    def step(state, _):
        model = nnx.merge(graph, state)
        result = tenn.value_and_grad(lambda model, x: jnp.vdot(model(x), x), argnums=(0, 1))(model, jnp.asarray(X))
        return nnx.state(model), result

    return lambda: jax.lax.scan(step, state, length=2)


@pytest.mark.lowered
def test_the_step_is_the_same_bit_for_bit(monkeypatch):
    monkeypatch.setattr(recompute, "LARGEST_KEPT", 0)
    again = jax.jit(two_steps())()
    with te.keep_casts():
        assert_same_bits(again, jax.jit(two_steps())())


@pytest.mark.parametrize(
    ("largest_kept", "keeps", "matrices"), [(0, False, 0), (recompute.LARGEST_KEPT, False, 3), (0, True, 4)]
)
def test_what_is_kept_on_hopper(largest_kept, keeps, matrices, monkeypatch):
    monkeypatch.setattr(recompute, "LARGEST_KEPT", largest_kept)
    recipe = te.DelayedScaling(match_te=True)  # under which plain `jax.vjp` takes the kernels of a tracked step
    options = dict(activation="swiglu", use_bias=False, recipe=recipe, dtype=jnp.bfloat16)
    model = tenn.LayerNormMLP(256, 512, **options, rngs=nnx.Rngs(0))
    with devices.assume_gpu(), te.keep_casts(keeps):
        kept = jax.eval_shape(lambda model, x: jax.vjp(lambda model, x: model(x), model, x)[1], model, X)
    assert sum(leaf.dtype == jnp.float8_e4m3fn for leaf in jax.tree.leaves(kept)) == matrices + (
        not (keeps or MOSAIC_MIXES_FP8_TYPES)
    )


def test_outside_fp8_an_mlp_keeps_only_the_inputs_of_its_steps(monkeypatch):
    mlp = tenn.LayerNormMLP(16, 24, activation="swiglu", dtype=jnp.bfloat16, recipe=None, rngs=nnx.Rngs(0))
    x = jnp.asarray(normal(0, (7, 16)))

    def kept_and_gradients():
        y, pull_back = jax.vjp(lambda mlp, x: mlp(x), mlp, x)
        kept = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(pull_back) if leaf.shape[:1] == (7,)]
        return sorted(kept), pull_back(y)

    _, expected = kept_and_gradients()
    monkeypatch.setattr(dense, "LARGEST_KEPT", 0)
    kept, gradients = kept_and_gradients()
    assert kept == [((7, 16), jnp.bfloat16), ((7, 48), jnp.bfloat16)]
    assert_close(gradients, expected, 1e-6)
