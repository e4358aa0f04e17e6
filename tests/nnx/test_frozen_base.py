"""A frozen base in one byte a weight, and in four bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from jax_te.quantization.formats import format_of
from jax_te.quantization.packed import PackedTensor
from jax_te.quantization.quantizer import quantize
from tests.helpers import assert_close, assert_same_bits, exhaustive, relative_error
from tests.nnx.models.tiny import TOKENS, tiny

CURRENT = te.Float8CurrentScaling()
MATRIX = np.random.default_rng(0).normal(size=(64, 24)).astype(np.float32)


def frozen_bytes(model):
    return sum(array.nbytes for array in jax.tree.leaves(nnx.state(model, tenn.FrozenWeight)))


def test_packing_keeps_the_values_of_nvfp4():
    matrix = MATRIX * np.logspace(-7, 0, 24, dtype=np.float32)  # some blocks are too small for a scale
    matrix[16:32, 20] = 0
    number_format = format_of(te.NVFP4BlockScaling(disable_2d_quantization=True), "weight")
    expected = jax.jit(lambda matrix: quantize(matrix.T, number_format).dequantize().T)(matrix)
    weight = jax.jit(PackedTensor.of)(matrix)
    np.testing.assert_allclose(jax.jit(PackedTensor.dequantize)(weight), expected, rtol=1e-6)
    assert 0 < relative_error(jax.jit(lambda weight: weight.widened().dequantize())(weight), expected) < 0.025


@pytest.mark.parametrize(("storage", "bits"), [("fp8", 8), ("nvfp4", 4.5)])
def test_the_size_of_a_base_under_adapters(storage, bits):
    layer = tenn.Linear(64, 24, recipe=CURRENT, rngs=nnx.Rngs(0))
    tenn.freeze_weights(layer, storage=storage)
    tenn.add_lora(layer, 2, rngs=nnx.Rngs(1))
    assert frozen_bytes(layer) == 64 * 24 * bits / 8 + 4


@exhaustive
@pytest.mark.parametrize("experts", [0, 2])
def test_a_packed_base_trains_as_its_fp8_form_does_and_keeps_no_such_form(experts):
    model = tiny(te.DelayedScaling(), ffn_hidden_size=48, num_experts=experts)
    tenn.freeze_weights(model, storage="nvfp4")
    tenn.add_lora(model, 2, rngs=nnx.Rngs(1))

    def is_packed(node):
        return isinstance(node, PackedTensor)

    widened = jax.tree.map(lambda node: node.widened() if is_packed(node) else node, model, is_leaf=is_packed)
    gradient = nnx.jit(tenn.value_and_grad(lambda model: model.loss(TOKENS), wrt=nnx.LoRAParam))
    assert_close(gradient(model), gradient(widened), 1e-5)

    graph, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)
    kept = jax.eval_shape(
        lambda own: jax.vjp(lambda own: nnx.merge(graph, own, rest, copy=True).loss(TOKENS), own), adapters
    )
    of_fc1 = [array for array in jax.tree.leaves(kept) if array.shape[-2:] in ((16, 96), (96, 16), (8, 96))]
    assert [array.dtype for array in of_fc1 if array.dtype.itemsize == 1] == [jnp.uint8]


@exhaustive
@pytest.mark.parametrize(("storage", "recipe"), [("fp8", te.Float8BlockScaling()), ("nvfp4", CURRENT)])
def test_loading_frozen_is_loading_and_then_freezing(storage, recipe, tmp_path):
    torch_shim.save_model(tiny(num_experts=2), tmp_path / "base")
    expected = torch_shim.load_model(tmp_path / "base", recipe=recipe)
    tenn.freeze_weights(expected, storage=storage)
    model = torch_shim.load_model(tmp_path / "base", recipe=recipe, freeze_weights=storage)
    assert jax.tree.structure(model) == jax.tree.structure(expected)
    assert_same_bits(nnx.state(model), nnx.state(expected))

    torch_shim.save_model(model, tmp_path / "rounded")
    saved = torch_shim.load_model(tmp_path / "rounded")
    tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
    tenn.merge_lora(model)
    assert_close(nnx.state(model, nnx.Param), nnx.state(saved, nnx.Param), 1e-6)


@exhaustive
@pytest.mark.devices(4)
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_packed_base_on_a_mesh(axis_type, tmp_path):
    torch_shim.save_model(tiny(num_layers=1, hidden_size=32, ffn_hidden_size=32), tmp_path)

    def run():
        model = torch_shim.load_model(tmp_path, recipe=CURRENT, freeze_weights="nvfp4")
        tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
        gradient = nnx.jit(tenn.value_and_grad(lambda model: model.loss(TOKENS[:, :8]), wrt=nnx.LoRAParam))
        return model.stacks[0].layernorm_mlp.fc2.kernel[...], jax.device_get(gradient(model))

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices()[:4])):
        kernel, (loss, grads) = run()
    expected_kernel, (expected_loss, expected_grads) = run()
    assert kernel.data.addressable_shards[0].data.size == kernel.data.size // 4
    assert_same_bits(kernel, expected_kernel)
    assert_close(loss, expected_loss, 1e-3)
    assert_close(grads, expected_grads, 0.1)  # a sum in another order moves some values to the next E5M2 number


def test_mistakes(tmp_path):
    layer = tenn.Linear(24, 8, recipe=CURRENT, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"multiple of 16.*\(24, 8\)"):
        tenn.freeze_weights(layer, storage="nvfp4")
    with pytest.raises(ValueError, match="keep_transposed is for"):
        tenn.freeze_weights(layer, storage="nvfp4", keep_transposed=True)
    with pytest.raises(ValueError, match="int4"):
        tenn.freeze_weights(layer, storage="int4")
    torch_shim.save_model(tiny(), tmp_path)
    with pytest.raises(ValueError, match="give load_model a recipe"):
        torch_shim.load_model(tmp_path, freeze_weights="fp8")
