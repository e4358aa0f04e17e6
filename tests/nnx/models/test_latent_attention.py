"""Latent attention beyond what transformers can show: FP8 and adapters in its cache, and meshes."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from jax_te.products import dense
from jax_te.products.sharded.placement import placement_for
from tests.helpers import assert_close, exhaustive
from tests.nnx.models.tiny import TOKENS, tiny
from tests.parallel.steps import mesh_of

LATENTS = tenn.Latents(query_rank=8, key_value_rank=12, rotary_channels=4, value_channels=6)


@exhaustive
@pytest.mark.parametrize("recipe", [te.Float8CurrentScaling(), None], ids=["in FP8", "with an adapter"])
def test_the_cache_agrees_with_log_probs(recipe):
    model = tiny(recipe, latents=LATENTS, num_layers=1)
    if recipe is None:
        tenn.add_lora(model, 2, targets=["kv_b_proj"], rngs=nnx.Rngs(0))
        adapter = model.stacks[0].self_attention.kv_up.scaling.adapter
        adapter.lora_b.set_value(jnp.full(adapter.lora_b.shape, 0.5))
    tokens, drawn = model.generate(TOKENS[:, :3], 5, return_log_probs=True)
    np.testing.assert_allclose(drawn[:, 3:], model.log_probs(tokens)[:, 3:], atol=1e-5)


def test_generate_keeps_only_the_latent_and_the_rotary_key():
    model = tiny(latents=LATENTS, num_layers=1)
    program = str(jax.make_jaxpr(lambda model: model.generate(TOKENS, 14))(model))
    room = TOKENS.shape[1] + 14
    assert set(re.findall(rf"f32\[1,2,{room},(\d+),(\d+)\]", program)) == {("1", "4"), ("1", "12")}


@exhaustive
@pytest.mark.devices(8)
def test_a_mesh_gives_the_same_gradients_in_fp8_with_every_product_on_each_device():
    def gradients():
        model = tiny(te.Float8CurrentScaling(), latents=LATENTS, num_layers=1, num_attention_heads=4, kv_channels=8)
        return jax.device_get(jax.jit(jax.grad(lambda model: model.features(TOKENS[:, :8]).sum()))(model))

    expected = gradients()
    placements = []

    def noted(*arguments):
        placements.append(placement_for(*arguments))
        return placements[-1]

    with jax.set_mesh(mesh_of(data=2, context=2, model=2)), mock.patch.object(dense, "placement_for", noted):
        assert_close(gradients(), expected, 1e-2)  # the bound of every step in FP8 on a mesh
    assert placements and None not in placements
