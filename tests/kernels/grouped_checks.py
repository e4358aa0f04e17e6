"""Each kernel for fine-grained scales or groups against its reference. A GPU and the interpreter share these."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_te as te
from jax_te.kernels import cast, grouped_cast
from jax_te.kernels.expert_rows import Activated, Gathered
from jax_te.kernels.groups import Groups
from jax_te.quantization.formats import WHOLE_ROW, NumberFormat, ScaleType
from jax_te.quantization.operand import Request
from jax_te.quantization.tensor import QuantizedTensor
from tests.helpers import assert_close, assert_same_bits
from tests.kernels.test_kernels import BF16, E4M3, E5M2, STEPS, lowered_for_cuda, normal, settled

FORMATS = {
    "tensor": NumberFormat(E5M2),
    "1x128": NumberFormat(E4M3, (1, 128), ScaleType.POWER_OF_TWO),
    "1x128 float32": NumberFormat(E5M2, (1, 128)),
    "128x128": NumberFormat(E4M3, (128, 128), ScaleType.POWER_OF_TWO),
    "128x128 float32": NumberFormat(E4M3, (128, 128)),
    "row": NumberFormat(E4M3, (1, WHOLE_ROW)),
}


def both_layouts(name, **fields):
    return Request(FORMATS[name], rowwise=True, columnwise=True, **fields)


def uneven(seed, shape, dtype=jnp.bfloat16):
    """Rows and columns of very different sizes, so that a scale in the wrong place shows."""
    rng = np.random.default_rng(seed)
    gains = 2.0 ** (rng.uniform(-3, 3, (*shape[:-1], 1)) + rng.uniform(-3, 3, (*shape[:-2], 1, shape[-1])))
    return (rng.normal(size=shape) * gains).astype(dtype)


def awkward(x):
    x = x.astype(np.float32)
    x[5, :3], x[70], x[:, 9], x[-128:, -128:], x[11] = (np.inf, -np.inf, np.nan), 0, 0, 0, x[11] * 1e-38
    return x


def compiled_kernel(fn, *args):
    assert jax.default_backend() != "gpu" or "mosaic_gpu" in lowered_for_cuda(fn, *args)
    return jax.jit(fn)


def assert_same_operand(ours, reference):
    ours, reference = settled(ours), settled(reference)
    assert_close(ours.column_sum, reference.column_sum, 1e-5)
    assert_same_bits(*(dataclasses.replace(operand, column_sum=None) for operand in (ours, reference)))


def check_cast(name, dtype, inputs):
    request = both_layouts(name)
    kernel, reference = (functools.partial(f, (), request=request) for f in (cast.forward, cast.forward_reference))
    kernel, reference = compiled_kernel(kernel, inputs[0].astype(dtype), None), jax.jit(reference)
    for x in inputs:
        assert_same_operand(kernel(x.astype(dtype), None), reference(x.astype(dtype), None))


def check_stage(name, steps, rows, backward):
    """The kernel's float32 differs in its last bits, which moves a rare value to the neighbouring FP8 one."""
    x, request = normal(0, (rows, 256)), both_layouts(name, column_sum=backward, plain=BF16 if backward else None)
    args = (x, uneven(1, (rows, 128 if steps.endswith("glu") else 256)), None, None) if backward else (x, None)
    pair = (cast.backward, cast.backward_reference) if backward else (cast.forward, cast.forward_reference)
    kernel, reference = (functools.partial(f, STEPS[steps], request=request) for f in pair)
    results = compiled_kernel(kernel, *args)(*args), jax.jit(reference)(*args)
    ours, reference = (result[0] if backward else result for result in results)
    values = jax.jit(lambda o: (o.rowwise.dequantize(), o.columnwise.dequantize(), o.plain, o.column_sum))
    assert_close(values(ours), values(reference), 3e-3)


def scaled_matrix(seed, shape, block, dtype=E4M3):
    rng = np.random.default_rng(seed)
    data = rng.normal(0, 30, shape).astype(dtype)
    grid = shape[:-2] + (
        () if block is None else tuple(-(-n // size) for n, size in zip(shape[-2:], block, strict=True))
    )
    return QuantizedTensor(data, np.asarray(2.0 ** rng.uniform(-6, -2, grid), np.float32), block)


def exactly(q):
    scales = np.asarray(q.scale_inv, np.float64)
    if q.block is None:
        return q.data.astype(np.float64) * scales[..., None, None]
    scales = scales.repeat(q.block[0], -2).repeat(q.block[1], -1)
    return q.data.astype(np.float64) * scales[..., : q.shape[-2], : q.shape[-1]]


def bound(dtype, split=True):
    return 2.5e-3 if dtype == jnp.bfloat16 or not split else 5e-4


def check_product(product, shape, a_block, b_block, dtype, terms):
    m, n, k = shape
    a, b = scaled_matrix(0, (m, k), a_block, E5M2), scaled_matrix(1, (n, k), b_block)
    bias, addend = (99 * normal(2, n, dtype), 99 * normal(3, (m, n), dtype)) if terms else (None, None)
    expected = exactly(a) @ exactly(b).T + (np.float64(bias) + np.float64(addend) if terms else 0)
    fn = functools.partial(product, dtype=jnp.dtype(dtype), split=True)
    assert_close(compiled_kernel(fn, a, b, bias, addend)(a, b, bias, addend), expected, bound(dtype))


def check_ragged_cast(name, delayed, dtype, rows, routings, width=256):
    request = both_layouts(name, amax=delayed, column_sum=True, column=3)
    scales = np.float32(np.arange(1, 1 + 5 * len(routings[0])).reshape(-1, 5) / 3) if delayed else None
    x = uneven(0, (rows, width), dtype)

    def run(quantize, x, sizes):
        return quantize(x, Groups.of(sizes, rows), scales, request)

    kernel = compiled_kernel(functools.partial(run, grouped_cast.quantize), x, np.int32(routings[0]))
    reference = jax.jit(functools.partial(run, grouped_cast.reference))
    for sizes in map(np.int32, routings):
        assert_same_operand(kernel(x, sizes), reference(x, sizes))


def check_gathered_cast(name, width, rows, routings):
    """Under one scale for each group, these are unset, so that the pass which measures them gathers too."""
    request = both_layouts(name, amax=name == "tensor", column_sum=True)
    scales = None
    if name == "tensor":
        request = dataclasses.replace(request, number_format=dataclasses.replace(request.format, measures_unset=True))
        scales = np.zeros((len(routings[0]), 3), np.float32)
    x, index = uneven(0, (50, width)), np.random.default_rng(1).integers(50, size=rows, dtype=np.int32)

    def run(x, index, sizes):
        return grouped_cast.quantize(Gathered(x, index), Groups.of(sizes, rows), scales, request)

    kernel = compiled_kernel(run, x, index, np.int32(routings[0]))
    reference = jax.jit(lambda x, sizes: grouped_cast.reference(x, Groups.of(sizes, rows), scales, request))
    for sizes in map(np.int32, routings):
        assert_same_operand(kernel(x, index, sizes), reference(x[index], sizes))


def check_activated_cast(name, steps, width, rows, routings, column_sum=True):
    """Both passes. As in `check_stage`, a rare value lands on the neighbouring FP8 one."""
    request = both_layouts(name, column_sum=column_sum)
    x = normal(0, (rows, width * STEPS[steps][0].step.parts))
    gates, dy = normal(1, rows, jnp.float32), uneven(2, (rows, width))

    def run(x, gates, dy, sizes):
        activated, groups = Activated(STEPS[steps], x, gates), Groups.of(sizes, rows)
        gradient, of_gates = grouped_cast.quantize_gradient(activated, dy, groups, None, request)
        operands = grouped_cast.quantize(activated, groups, None, request), gradient
        values = [(o.rowwise.dequantize(), o.columnwise.dequantize(), o.column_sum) for o in operands]
        return values, jnp.where(jnp.arange(rows) < sizes.sum(), of_gates, 0)

    kernel = compiled_kernel(run, x, gates, dy, np.int32(routings[0]))
    reference = jax.jit(te.implementation("reference")(run))
    for sizes in map(np.int32, routings):
        assert_close(kernel(x, gates, dy, sizes), reference(x, gates, dy, sizes), 3e-3)


def check_line_casts(x, routings):
    """Without sums of columns, bfloat16 under scales of 1 x 128 has a kernel of its own."""
    request = both_layouts("1x128")
    rows, width = x.shape
    index = np.random.default_rng(1).integers(rows, size=rows, dtype=np.int32)

    def run(x, sizes):
        return [grouped_cast.quantize(each, Groups.of(sizes, rows), None, request) for each in (x, Gathered(x, index))]

    kernel = compiled_kernel(run, x, np.int32(routings[0]))
    reference = jax.jit(lambda x, sizes: grouped_cast.reference(x, Groups.of(sizes, rows), None, request))
    for sizes in map(np.int32, routings):
        for ours, exact in zip(kernel(x, sizes), (x, x[index]), strict=True):
            assert_same_operand(ours, reference(exact, sizes))
    check_activated_cast("1x128", "swiglu", width, rows, routings, column_sum=False)


def check_ragged_rows(product, shape, a_block, b_block, dtype, split, routings):
    (rows, n, k), count = shape, len(routings[0])
    a = scaled_matrix(0, (rows // 128 + count, 128, k), a_block, E5M2)
    b, bias = scaled_matrix(1, (count, n, k), b_block), 99 * normal(2, (count, n), dtype)

    def run(a, b, bias, sizes):
        return product(a, b, bias, Groups.of(sizes, rows), dtype=jnp.dtype(dtype), split=split)

    kernel, left, right = compiled_kernel(run, a, b, bias, np.int32(routings[0])), exactly(a).reshape(-1, k), exactly(b)
    for sizes in routings:
        y, start, first = np.asarray(kernel(a, b, bias, np.int32(sizes))), 0, 0
        for group, size in enumerate(sizes):
            expected = left[first : first + size] @ right[group].T + np.float64(bias[group])
            assert_close(y[start : start + size], expected, 1.2 * bound(dtype, split))  # a group may be one row
            start, first = start + size, first + 128 * max(1, -(-size // 128))
        assert y.shape == (rows, n) and not y[start:].any()


def check_ragged_groups(product, shape, a_block, b_block, dtype, split, routings):
    (rows, m, n), count = shape, len(routings[0])
    block_scales = a_block is not None

    def run(a, b, sizes):
        return product(a, b, Groups.of(sizes, rows), dtype=jnp.dtype(dtype), split=split, block_scales=block_scales)

    kernel = None
    for sizes in routings:
        owner = np.repeat(np.arange(count), [max(1, -(-size // 128)) for size in sizes])
        a = scaled_matrix(0, (rows // 128 + count, m, 128), a_block)
        b = scaled_matrix(1, (rows // 128 + count, n, 128), b_block, E5M2)
        for operand in (a, b):
            operand.data[len(owner) :] = 0
            if not block_scales:
                operand.scale_inv[: len(owner)] = operand.scale_inv[owner]
        terms = exactly(a)[: len(owner)] @ exactly(b)[: len(owner)].mT
        expected = [terms[owner == group].sum(0) for group in range(count)]
        kernel = kernel or compiled_kernel(run, a, b, np.int32(sizes))
        assert_close(list(kernel(a, b, np.int32(sizes))), expected, bound(dtype, split))
