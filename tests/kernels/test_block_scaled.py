"""Block-scaled products on BF16 units and on Blackwell's: their values on a CPU, and the programs for such GPUs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
from jax_te.backend import devices
from jax_te.diagnostics.explanation import explain_text
from jax_te.kernels import matmul
from jax_te.quantization.formats import NumberFormat, format_of
from jax_te.quantization.quantizer import quantize
from jax_te.quantization.tensor import QuantizedTensor
from tests.helpers import assert_close, assert_same_bits, equations, exhaustive

ADA, B200 = (8, 9), (10, 0)
MXFP8, BLOCK = te.MXFP8BlockScaling(fp8_format="HYBRID"), te.Float8BlockScaling()
NVFP4 = te.NVFP4BlockScaling(row_scaled_activation=True, disable_stochastic_rounding=True)
PLAIN_NVFP4 = te.NVFP4BlockScaling(disable_rht=True, disable_stochastic_rounding=True)  # it compiles sooner
ROUNDING = 1e-6  # that of float32 sums
UNITS = {ADA: "bfloat16", devices.HOPPER: "bfloat16", B200: "block-scaled"}


def spread(*shapes):
    """Values whose size changes from block to block, along both axes."""
    rng = np.random.default_rng(0)

    def one(shape):
        rows, columns = (np.repeat(rng.uniform(-4, 4, size), 8)[:size] for size in shape[-2:])
        return np.float32(rng.normal(size=shape) * 2.0 ** (rows[:, None] + columns))

    return list(map(one, shapes))


def require_scaled_matmul_on_a_cpu():
    if jax.__version_info__ < (0, 11):
        pytest.skip("before JAX 0.11, only a GPU runs scaled_matmul")


def on(capability, function, *args):
    """The result, here, of what such a GPU would run, and the units that its products ask for."""
    if capability == B200:
        require_scaled_matmul_on_a_cpu()
    with devices.assume_gpu(capability):
        traced = jax.jit(lambda *args: function(*args)).trace(*args)
    units = []
    for equation in equations(traced.jaxpr.jaxpr):
        if equation.primitive.name == "dot_general":
            units.append(equation.invars[0].aval.dtype.name)
        elif equation.primitive.name.startswith("scaled_matmul"):
            units.append("block-scaled")
    return traced.lower().compile()(*args), units


def three_products(product):
    def run(x, w, dy):
        y, pull_back = jax.vjp(product, x, w)
        return y, *pull_back(dy)

    return run


def dense(recipe):
    return three_products(lambda x, w: te.einsum("bi,io->bo", x, w, te.ScalingState.create(recipe)))


def ragged(recipe):
    return three_products(lambda x, w: te.ragged_dot(x, w, [130, 0, 15], te.ScalingState.create(recipe, (3,))))


@exhaustive
@pytest.mark.parametrize(
    ("recipe", "gpus"),
    [(MXFP8, (devices.HOPPER, B200)), (NVFP4, (devices.HOPPER, B200)), (BLOCK, (ADA, B200))],
    ids=str,
)
def test_all_three_products_equal_the_reference(recipe, gpus):
    operands = spread((150, 200), (200, 140), (150, 140))
    expected = jax.jit(dense(recipe))(*operands)
    for gpu in gpus:
        results, units = on(gpu, dense(recipe), *operands)
        assert units == [UNITS[gpu]] * 3
        assert_close(results, expected, ROUNDING)


@exhaustive
@pytest.mark.parametrize(("recipe", "gpu"), [(PLAIN_NVFP4, devices.HOPPER), (MXFP8, B200)], ids=str)
def test_those_of_experts_too(recipe, gpu):
    operands = spread((150, 40), (3, 40, 50), (150, 50))
    results, units = on(gpu, ragged(recipe), *operands)
    assert units == [UNITS[gpu]] * 3
    assert_close(results, jax.jit(ragged(recipe))(*operands), ROUNDING)


@exhaustive
@pytest.mark.devices(4)
def test_blackwells_product_runs_on_each_shard():
    """The mesh cuts the rows of `a`, with their outer scales, and the contraction."""
    require_scaled_matmul_on_a_cpu()
    x, w = spread((32, 128), (48, 128))
    a, b = jax.jit(lambda: (quantize(x, format_of(NVFP4, "input")), quantize(w, format_of(NVFP4, "weight"))))()
    expected = matmul.reference(a, b, None, None, dtype=jnp.float32, split=True)
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    a = dataclasses.replace(a, data=jax.device_put(a.data, jax.NamedSharding(mesh, jax.P("x", "y"))))
    b = dataclasses.replace(b, data=jax.device_put(b.data, jax.NamedSharding(mesh, jax.P(None, "y"))))
    with devices.assume_gpu(B200, count=4):
        traced = jax.jit(lambda a, b: matmul.matmul(a, b, dtype=jnp.float32, split=True)).trace(a, b)
        assert "scaled_matmul" in str(traced.jaxpr)
        compiled = traced.lower().compile()
        assert [found.shape for found in explain_text(compiled.as_text()).products] == [(16, 48, 64)]
        assert_close(compiled(a, b), expected, ROUNDING)


def in_mxfp8(x):
    return dataclasses.replace(quantize(x, format_of(MXFP8, "input")), has_power_of_two_scales=True)


@pytest.mark.parametrize("gpu", [ADA, B200])
def test_a_batch_with_terms_and_a_frozen_weight_is_rounded_once(gpu):
    x, w, addend = spread((2, 5, 70), (2, 9, 70), (2, 5, 9))
    a, b = jax.jit(lambda: (in_mxfp8(x), quantize(w, NumberFormat(jnp.float8_e4m3fn))))()
    operands = a, b, addend[0, 0], addend
    result, units = on(gpu, lambda *args: matmul.matmul(*args, dtype=jnp.bfloat16, split=True), *operands)
    assert units == [UNITS[gpu]]
    assert_same_bits(result, jax.jit(lambda: matmul.reference(*operands, dtype=jnp.bfloat16, split=True))())


@pytest.mark.parametrize("gpu", [ADA, B200])
def test_extreme_scales_and_nan_come_through(gpu):
    x, w = spread((4, 64), (3, 64))
    x *= np.float32([[2.0**-90], [2.0**90], [0], [1]])
    a, b = jax.jit(lambda: (in_mxfp8(x), in_mxfp8(w)))()
    a = dataclasses.replace(a, scale_inv=a.scale_inv.at[3, 1].set(jnp.nan))  # as after an overflow in float16
    result, _ = on(gpu, lambda a, b: matmul.matmul(a, b, dtype=jnp.float32, split=True), a, b)
    np.testing.assert_allclose(result, np.float64(a.dequantize()) @ np.float64(b.dequantize()).T, rtol=1e-5)
    assert np.isnan(result[3]).all() and np.isfinite(result[:3]).all()


def test_scales_that_bfloat16_would_round_stay_in_float32():
    def reason(recipe, weight):
        with devices.assume_gpu(ADA):
            explanation = te.explain(
                lambda x, w: te.einsum("bi,io->bo", x, w, te.ScalingState.create(recipe)), x, weight
            )
        return explanation.products[0].reason

    (x,) = spread((256, 256))
    frozen = QuantizedTensor(x.astype(jnp.float8_e4m3fn), np.full((2, 2), 0.3, np.float32), (128, 128))
    assert "any float32 values" in reason(te.Float8BlockScaling(use_f32_scales=True), x)
    assert "any float32 values" in reason(BLOCK, frozen)


def test_either_can_be_asked_for():
    x = jax.ShapeDtypeStruct((64, 64), jnp.float32)

    def traced(gpu, name):
        with devices.assume_gpu(gpu), te.implementation(matmul=name):
            return str(jax.make_jaxpr(dense(MXFP8))(x, x, x))

    assert "scaled_matmul" not in traced(B200, "bf16")
    with pytest.raises(ValueError, match="not a Blackwell GPU"):
        traced(ADA, "blackwell")


@exhaustive
@pytest.mark.parametrize(
    ("name", "recipe", "count", "element"),
    [("b200", PLAIN_NVFP4, 2, "float4_e2m1fn"), ("rtx5090", te.MXFP8BlockScaling(), 1, "float8_e4m3fn")],
)
def test_a_whole_step_for_blackwell_has_only_block_scaled_products(compile_only, name, recipe, count, element):
    from benchmarks import decoder, workloads

    gpu, settings = compile_only.GPUS[name], decoder.Settings(recipe)
    shape = workloads.ModelShape(128, 128, 1, 1, 1, 128, 128, batch=2, seq=128)
    compiled = compile_only.compiled_step(compile_only.mesh_of(gpu, data=count), shape, settings, gpu)
    products = explain_text(compiled.as_text()).require_fp8().products
    of_a_layer = [(p.role, p.backend, p.operands) for p in products if p.wants_fp8]
    expected = [(role, "cuDNN block-scaled", (element, element)) for role in ("dgrad", "fprop", "wgrad")]
    assert sorted(of_a_layer) == sorted(4 * expected)
    assert {p.operands for p in products if not p.wants_fp8} == {("bfloat16", "bfloat16")}  # the head


@exhaustive
@pytest.mark.parametrize(
    ("name", "products", "recipe"), [("b200", dense, BLOCK), ("b200", ragged, MXFP8), ("rtx5090", dense, PLAIN_NVFP4)]
)
def test_odd_shapes_stay_on_blackwells_units(compile_only, name, products, recipe):
    gpu = compile_only.GPUS[name]
    sharding = jax.NamedSharding(compile_only.mesh_of(gpu, data=1), jax.P())
    shapes = (150, 200), (200, 140) if products is dense else (3, 200, 140), (150, 140)
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding) for shape in shapes]
    with devices.assume_gpu(gpu.capability):
        lowered = jax.jit(products(recipe)).trace(*operands).lower(lowering_platforms=("cuda",))
    found = explain_text(lowered.compile(compile_only.OPTIONS).as_text()).products
    assert [product.backend for product in found] == ["cuDNN block-scaled"] * 3
