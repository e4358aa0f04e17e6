"""A frozen base in one byte a weight, and in four bits."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
import torch_shim
from jax_te.backend.devices import assume_gpu
from jax_te.quantization.formats import format_of
from jax_te.quantization.packed import PackedTensor
from jax_te.quantization.quantizer import quantize
from tests.helpers import assert_close, assert_same_bits, exhaustive, relative_error
from tests.nnx.models.tiny import TOKENS, tiny
from tests.torch_shim.models.folders import tensors_in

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


@pytest.mark.devices(2)
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=exhaustive)])
def test_a_packed_weight_multiplies_as_its_fp8_form_does(devices):
    x = np.random.default_rng(1).normal(size=(4, 64)).astype(np.float32)

    @jax.jit
    def with_gradient(weight):
        state = te.ScalingState.create(CURRENT)
        return jax.value_and_grad(lambda x: jnp.sin(te.einsum("ri,io->ro", x, weight, state)).sum())(x)

    weight = jax.jit(PackedTensor.of)(MATRIX)
    expected = with_gradient(jax.jit(PackedTensor.widened)(weight))
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    with jax.set_mesh(mesh if devices > 1 else None):
        assert_close(with_gradient(jax.device_get(weight)), expected, 1e-5)


@exhaustive
@pytest.mark.parametrize("experts", [0, 2])
def test_no_fp8_form_of_a_packed_base_waits_for_the_backward_pass(experts):
    def residuals(model):
        tenn.freeze_weights(model, storage="nvfp4")
        tenn.add_lora(model, 2, rngs=nnx.Rngs(1))
        graph, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)
        return jax.vjp(lambda own: nnx.merge(graph, own, rest, copy=True).loss(TOKENS), adapters)[1]

    kept = jax.tree.leaves(jax.eval_shape(residuals, tiny(CURRENT, ffn_hidden_size=48, num_experts=experts)))
    of_fc1 = [array for array in kept if array.shape[-2:] in ((16, 96), (96, 16), (8, 96))]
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
def test_a_base_that_was_published_in_fp8_keeps_its_bytes_and_scales(tmp_path):
    torch_shim.save_model(tiny(hidden_size=128, ffn_hidden_size=256, num_attention_heads=1), tmp_path / "a", fp8=True)
    model = torch_shim.load_model(tmp_path / "a", recipe=CURRENT, freeze_weights="fp8")
    published = tensors_in(tmp_path / "a")
    kernel = jax.device_get(model.stacks[0].layernorm_mlp.fc1.kernel[...])
    assert_same_bits(kernel.data[1, :, 256:].T, published["model.layers.1.mlp.up_proj.weight"])
    assert_same_bits(kernel.scale_inv[1, :, 2:].T, published["model.layers.1.mlp.up_proj.weight_scale_inv"])
    torch_shim.save_model(model, tmp_path / "b")
    assert_same_bits(tensors_in(tmp_path / "b"), published)


@exhaustive
@pytest.mark.devices(4)
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_packed_base_loads_into_shards(axis_type, tmp_path):
    torch_shim.save_model(tiny(hidden_size=32, ffn_hidden_size=32), tmp_path)

    def kernel():
        model = torch_shim.load_model(tmp_path, recipe=CURRENT, freeze_weights="nvfp4")
        return model.stacks[0].layernorm_mlp.fc2.kernel[...]

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices()[:4])):
        sharded = kernel()
    assert sharded.data.addressable_shards[0].data.size == sharded.data.size // 4
    assert_same_bits(sharded, kernel())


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


@exhaustive
def test_a_loop_for_an_h100_makes_no_second_copy_of_the_stack():
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs JAX's plugin for CUDA 13, though no GPU")
    from benchmarks import compile_only

    def build():
        options = {"use_bias": False, "dtype": jnp.bfloat16, "recipe": CURRENT}
        stack = jax.vmap(lambda: tenn.Linear(1024, 1024, **options, rngs=nnx.Rngs(0)), axis_size=32)()
        tenn.freeze_weights(stack)
        return stack, jnp.zeros((64, 1024), jnp.bfloat16)

    def run(stack, x):
        return jax.lax.scan(lambda x, layer: (layer(x), None), x, stack)[0]

    on_h100 = jax.sharding.SingleDeviceSharding(compile_only.mesh_of(data=1).devices[0])
    with assume_gpu():
        abstract = jax.tree.map(lambda leaf: leaf.update(sharding=on_h100), jax.eval_shape(build))
        lowered = jax.jit(run).trace(*abstract).lower(lowering_platforms=("cuda",))
    assert lowered.compile(compile_only.OPTIONS).memory_analysis().temp_size_in_bytes < 4 << 20  # the stack has 32 MiB
