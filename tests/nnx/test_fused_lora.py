"""Adapters inside the fused rule, against the same adapters beside products that run on their own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.products import dense
from tests.helpers import assert_close, exhaustive
from tests.nnx.models.tiny import filled

X = np.random.default_rng(0).normal(size=(6, 2, 64)).astype(np.float32)
# FP8 in the forward pass alone, so that no rounding of a gradient hides a small mistake.
EXACT_GRADIENTS = te.Float8CurrentScaling(override_linear_precision=(False, True, True))


def adapted(recipe, targets, **options):
    def build():
        rates = {"hidden_dropout": 0.25, "attention_dropout": 0}
        layer = tenn.TransformerLayer(
            64, 80, 1, activation="swiglu", recipe=recipe, rngs=nnx.Rngs(0), **rates, **options
        )
        tenn.add_lora(layer, 2, targets, freeze_weights=False, rngs=nnx.Rngs(1))
        return layer

    return filled(build)


def gradient_of(layer):
    def loss(layer, x):
        return jnp.sin(layer(x, rotary_pos_emb=tenn.RotaryPositionEmbedding(64)(len(x)))).sum()

    return nnx.jit(tenn.value_and_grad(loss, argnums=(0, 1)))(nnx.clone(layer), jnp.asarray(X))


@exhaustive
@pytest.mark.parametrize(
    ("recipe", "targets", "bound"),
    [(EXACT_GRADIENTS, None, 1e-4), (te.DelayedScaling(), ["v_proj", "down_proj"], 1e-3)],
    ids=["all", "some"],
)
def test_fusing_changes_no_result_and_no_gradient(recipe, targets, bound, monkeypatch):
    layer = adapted(recipe, targets)
    with monkeypatch.context() as patch:  # as on Hopper, the heads and dropout may end a rule
        patch.setattr(dense, "has_implementation", lambda *_: True)
        fused = gradient_of(layer)
    monkeypatch.setattr(
        dense._Chain, "is_cut_at_adapters", property(lambda self: any(p.adapter for p in self.products))
    )
    assert_close(fused, gradient_of(layer), bound)


def test_the_backward_pass_keeps_no_activation_for_an_adapter():
    def residuals():
        mlp = tenn.LayerNormMLP(64, 80, activation="swiglu", use_bias=False, rngs=nnx.Rngs(0))
        tenn.add_lora(mlp, 2, rngs=nnx.Rngs(1))
        graph, adapters, rest = nnx.split(mlp, nnx.LoRAParam, ...)
        return jax.vjp(lambda own: nnx.merge(graph, own, rest, copy=True)(X), adapters)[1]

    kept = [array for array in jax.tree.leaves(jax.eval_shape(residuals)) if array.shape[:1] == (12,)]
    assert sorted(array.shape[1] for array in kept) == [2, 4, 64, 160]  # two of the rank, the input, and fc1's output
