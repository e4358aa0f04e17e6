"""Each Hopper kernel against its plain-JAX reference, and its lowering on machines without a GPU."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_te as te
from jax_te.backend import devices
from jax_te.backend.versions import MOSAIC_MIXES_FP8_TYPES
from jax_te.kernels import cast, matmul, matmul_activation
from jax_te.kernels.hopper import limits
from jax_te.kernels.steps import ACTIVATIONS, Activation, BoundStep, Norm
from jax_te.quantization.formats import NumberFormat
from jax_te.quantization.operand import Recast, Request
from jax_te.quantization.tensor import QuantizedTensor
from tests.helpers import assert_close, assert_same_bits, relative_error

E4M3, E5M2 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)
GRADIENT = E5M2 if MOSAIC_MIXES_FP8_TYPES else E4M3
BF16 = jnp.dtype(jnp.bfloat16)
SCALES = np.float32([1, 37.3, 1, 1, 1])
BOTH = Request(NumberFormat(E4M3), rowwise=True, columnwise=True, amax=True, column=1)


def normal(seed, shape, dtype=jnp.bfloat16):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def lowered_for_cuda(fn, *args):
    with contextlib.nullcontext() if devices.compute_capability() == devices.HOPPER else devices.assume_gpu():
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def require_hopper(fn, *args):
    """Check that `fn` lowers to a kernel, which any machine can do, and skip the test if this one cannot run it."""
    assert "mosaic_gpu" in lowered_for_cuda(fn, *args)
    if devices.compute_capability() != devices.HOPPER:
        pytest.skip("lowered, but running it needs a Hopper GPU")


def run_kernel(fn, *args):
    require_hopper(fn, *args)
    return jax.jit(fn)(*args)


def settled(operand):
    """With one amax, and NaN bytes, whose sign is arbitrary, made equal."""
    operand = jax.device_get(operand)
    operand = dataclasses.replace(operand, amax=None if operand.amax is None else operand.amax.max(-1))
    return jax.tree.map(lambda a: np.where(np.isnan(a), np.array(np.nan, a.dtype), a), operand)


def norm_steps(subtract_mean, width=256):
    params = (normal(1, width), normal(2, width, jnp.float32))[: 1 + subtract_mean]
    return (BoundStep(Norm(subtract_mean, zero_centered_gamma=subtract_mean), params),)


STEPS = {
    "cast": (),
    "rms_norm": norm_steps(False),
    "layer_norm": norm_steps(True),
    **{name: (BoundStep(Activation(name, limit=1.0)),) for name in ACTIVATIONS},  # a limit that many values pass
}


@pytest.mark.parametrize("name", ["cast", "rms_norm", "layer_norm", "gelu", "swiglu", "sreglu"])
def test_stage_kernels_lower_for_cuda(name):
    x = normal(0, (128, 256))
    forward = functools.partial(cast.forward, STEPS[name], request=BOTH)
    assert lowered_for_cuda(forward, x, SCALES).count("@mosaic_gpu") == 1 + ("norm" in name)
    if "norm" not in name:
        dy = x[:, : 128 if name.endswith("glu") else 256]
        backward = functools.partial(cast.backward, STEPS[name], request=dataclasses.replace(BOTH, column_sum=True))
        assert lowered_for_cuda(backward, x, dy, None, SCALES).count("@mosaic_gpu") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("scales", [SCALES, SCALES * np.float32(8e36), None], ids=["delayed", "huge", "current"])
@pytest.mark.parametrize(("dtype", "fp8"), [(jnp.bfloat16, E4M3), (jnp.float16, E5M2), (jnp.float32, E4M3)], ids=str)
def test_the_cast_kernel_gives_the_reference_bits(dtype, fp8, scales):
    request = dataclasses.replace(BOTH, number_format=NumberFormat(fp8))
    kernel, reference = (functools.partial(f, (), request=request) for f in (cast.forward, cast.forward_reference))
    x = normal(0, (192, 320), np.float32) * np.logspace(-6, 3, 192, dtype=np.float32)[:, None]
    awkward = x.copy()
    awkward[5, :3], awkward[70] = (np.inf, -np.inf, np.nan), 0
    for values in (x, awkward, 0 * x, x * 1e-42, np.full_like(x, np.nan)):
        values = values.astype(dtype)
        assert_same_bits(settled(run_kernel(kernel, values, scales)), settled(jax.jit(reference)(values, scales)))


def assert_operands_agree(ours, reference):
    """The kernel's float32 differs in its last bits, which moves a rare value to the neighbouring FP8 one."""
    ours, reference = settled(ours), settled(reference)
    assert_same_bits(ours.columnwise.data, ours.rowwise.data.T)
    assert np.mean(ours.rowwise.data != reference.rowwise.data) < 1e-3
    assert_close(ours.rowwise.data, reference.rowwise.data, 2e-3)
    pick = lambda operand: (operand.rowwise.scale_inv, operand.amax, operand.column_sum)  # noqa: E731
    assert_close(pick(ours), pick(reference), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", STEPS)
def test_fused_stages_match_their_references(name):
    x, scales = normal(0, (192, 256)), None if name in ("geglu", "layer_norm") else SCALES
    kernel, reference = (
        functools.partial(f, STEPS[name], request=BOTH) for f in (cast.forward, cast.forward_reference)
    )
    assert_operands_agree(run_kernel(kernel, x, scales), jax.jit(reference)(x, scales))
    extreme = x.copy()
    extreme[0, 0], extreme[1, 1], extreme[2, 2], extreme[3], extreme[4, 4] = np.nan, np.inf, -np.inf, 0, -200
    visible = [np.isnan(jax.jit(f)(extreme, scales).rowwise.data) for f in (kernel, reference)]
    np.testing.assert_array_equal(*visible)
    if "norm" not in name:
        args = x, normal(3, (192, 128 if name.endswith("glu") else 256)), None, scales
        request = dataclasses.replace(BOTH, number_format=NumberFormat(E5M2), column_sum=True)
        kernel, reference = (
            functools.partial(f, STEPS[name], request=request) for f in (cast.backward, cast.backward_reference)
        )
        assert_operands_agree(run_kernel(kernel, *args)[0], jax.jit(reference)(*args)[0])


def fp8_matrix(seed, shape, dtype):
    return QuantizedTensor((30 * normal(seed, shape, np.float32)).astype(dtype), np.float32(0.0123 + seed))


def exact(a, b):
    return (a.data.astype(np.float64) * a.scale_inv) @ (b.data.astype(np.float64) * b.scale_inv).T


@pytest.mark.lowered
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("shape", [(256, 128, 384), (1032, 3136, 256), (5, 19, 33)], ids=str)
def test_the_product_with_bias_and_addend(shape, dtype):
    m, n, k = shape
    a, b = fp8_matrix(0, (m, k), GRADIENT), fp8_matrix(1, (n, k), E4M3)
    bias, addend = 99 * normal(2, n, dtype), 99 * normal(3, (m, n), dtype)
    fn = functools.partial(matmul.matmul, dtype=dtype, split=True)
    assert ("mosaic_gpu" in lowered_for_cuda(fn, a, b, bias, addend)) == (k != 33)
    expected = exact(a, b) + np.float64(bias) + np.float64(addend)
    assert_close(jax.jit(fn)(a, b, bias, addend), expected, 2.5e-3 if dtype == jnp.bfloat16 else 5e-4)


def test_mixed_types_take_the_xla_path_where_jax_has_no_kernel_for_them():
    a, b = fp8_matrix(0, (128, 128), E5M2), fp8_matrix(1, (128, 128), E4M3)
    text = lowered_for_cuda(functools.partial(matmul.matmul, dtype=BF16, split=True), a, b)
    assert ("mosaic_gpu" in text) == (jax.__version_info__ >= (0, 11)) == (limits.matmul(a, b) is None)


@pytest.mark.gpu
@pytest.mark.parametrize("product", [matmul.matmul, matmul.reference], ids=["kernel", "cuBLASLt"])
def test_split_accumulation_is_the_more_accurate(product):
    """The result fills the GPU. XLA would cut a smaller one's contraction into short sums, which hides the error."""
    a, b = fp8_matrix(0, (4096, 8192), E4M3), fp8_matrix(1, (2048, 8192), E4M3)
    runs = [functools.partial(product, bias=None, addend=None, dtype=jnp.float32, split=s) for s in (False, True)]
    runs = [matmul.PendingMatmul(a, b, None, None, BF16, True, "fprop").label()(run) for run in runs]
    assert [(p.shape, p.is_fp8) for run in runs for p in te.explain(run, a, b).products] == [
        ((4096, 2048, 8192), True)
    ] * 2
    expected = exact(dataclasses.replace(a, data=a.data[:64]), b)
    fast, split = (relative_error(jax.jit(run)(a, b)[:64], expected) for run in runs)
    assert split < 3e-4 < fast < 5e-3


@pytest.mark.parametrize(
    ("subtract_mean", "shape", "dtype"),
    [(False, (1100, 4096), jnp.bfloat16), (True, (5, 384), jnp.float32), (True, (64, 8192), jnp.float16)],
)
def test_the_norm_backward_kernel(subtract_mean, shape, dtype):
    x, dy, addend = (normal(seed, shape, dtype) for seed in range(3))
    x[1] = 0
    args = norm_steps(subtract_mean, shape[1]), x, (dy / 64).astype(dtype), addend if subtract_mean else None, None
    request = Request(plain=jnp.dtype(dtype))
    kernel, reference = (functools.partial(f, request=request) for f in (cast.backward, cast.backward_reference))
    assert_close(run_kernel(kernel, *args), jax.jit(reference)(*args), 3e-4)


@pytest.mark.parametrize(
    ("name", "rows", "split"), [("swiglu", 4096, False), ("gelu", 256, True), ("reglu", 512, False)]
)
def test_an_activation_in_the_epilogue_of_a_product(name, rows, split):
    """The same product kernel feeds the separate stage, so the bits must be equal."""
    a, b = (fp8_matrix(0, (size, 384), E4M3) for size in (rows, 3072))
    product = matmul.PendingMatmul(a, b, None if name == "swiglu" else normal(2, 3072), None, BF16, split, "fprop")

    def both_ways(product):
        y = matmul.evaluate(product)
        return matmul_activation.forward(STEPS[name], product, SCALES, BOTH), (
            y,
            cast.forward(STEPS[name], y, SCALES, BOTH),
        )

    (y, together), (expected, apart) = run_kernel(both_ways, product)
    assert_same_bits(y, expected)
    assert_operands_agree(together, apart)


@pytest.mark.parametrize(("name", "rows"), [("swiglu", 4096), ("gelu", 256)])
def test_an_activation_gradient_in_the_epilogue_of_a_product(name, rows):
    a, b = fp8_matrix(0, (rows, 384), GRADIENT), fp8_matrix(0, (3072, 384), E4M3)
    product = matmul.PendingMatmul(a, b, None, None, BF16, True, "dgrad")
    x, request = (
        normal(2, (rows, 3072 * (1 + (name == "swiglu")))),
        dataclasses.replace(BOTH, number_format=NumberFormat(E5M2)),
    )

    def both_ways(x, product):
        recast = Recast(SCALES * 3, Request(BOTH.number_format, columnwise=True, column=1))
        together, _, output = matmul_activation.backward(STEPS[name], x, product, SCALES, request, recast)
        apart = cast.backward(STEPS[name], x, matmul.evaluate(product), None, SCALES, request)[0]
        return (together, apart), (output, cast.forward(STEPS[name], x, recast.scales, recast.request))

    gradients, outputs = run_kernel(both_ways, x, product)
    assert_operands_agree(*gradients)
    assert_same_bits(*outputs)


@pytest.mark.parametrize(("powers_of_two", "extremes"), [(True, (-62, 7)), (False, (-62, 7)), (True, (-125, 60))])
def test_narrow_blocks_whose_scales_are_far_apart(powers_of_two, extremes):
    """A weight gradient. It is summed in relative units, unless those could leave float32's range."""
    random, (rows, columns, depth) = np.random.default_rng(0), (2304, 1600, 640)
    exponents = [random.uniform(-20, 5, (size, depth // 128)) for size in (rows, columns)]
    exponents[1][:64, 2], exponents[1][700, -1], exponents[1][900, 0] = extremes[0], *extremes
    a, b = (
        QuantizedTensor(
            fp8_matrix(n, (len(e), depth), E4M3).data, np.float32(2 ** (e.round() if powers_of_two else e)), (1, 128)
        )
        for n, e in enumerate(exponents)
    )
    y = run_kernel(functools.partial(matmul.matmul, dtype=jnp.float32, split=True), a, b)
    left, right = (np.float64(np.float32(q.data)) * np.repeat(q.scale_inv, 128, axis=1) for q in (a, b))
    expected = left @ right.T
    assert np.max(np.linalg.norm(np.float64(y) - expected, axis=0) / np.linalg.norm(expected, axis=0)) < 5e-4
