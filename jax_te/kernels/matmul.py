"""The product of two FP8 matrices, `a @ b.T`: both are contiguous along the contraction, as Hopper needs."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithmPreset
from jax.typing import DTypeLike

from jax_te.backend import devices
from jax_te.kernels.pending import PendingMatmul, with_terms
from jax_te.kernels.sharded import matmul as sharded
from jax_te.kernels.table import Kernel
from jax_te.quantization import floats
from jax_te.quantization.blocks import padded
from jax_te.quantization.tensor import QuantizedTensor

_FIRST_WITH_FP8_UNITS = (8, 9)
_CAST_PADDING = 64  # a cast kernel fills the contraction of a column-wise form up to a multiple of this


def evaluate(value: PendingMatmul | jax.Array) -> jax.Array:
    """Run a product that was held back. An array is returned as it is."""
    if not isinstance(value, PendingMatmul):
        return value
    if value.low_rank is not None:
        if _LOW_RANK.obstacle(value):
            return _low_rank_apart(value)
        with value.label():
            return _LOW_RANK(value)
    with value.label():
        return matmul(value.a, value.b, value.bias, value.addend, dtype=value.dtype, split=value.split)


def _low_rank_apart(product: PendingMatmul) -> jax.Array:
    """The adapter's term is the product's addend. A sum with a large residual before that would round it away."""
    assert product.low_rank is not None
    y = evaluate(dataclasses.replace(product, addend=product.low_rank.evaluate(), low_rank=None))
    return y if product.addend is None else y + product.addend


def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None = None,
    addend: jax.Array | None = None,
    *,
    dtype: DTypeLike,
    split: bool,
) -> jax.Array:
    """`a @ b.T + bias + addend` for `a` of `[..., M, K]` and `b` of `[..., N, K]`, rounded once to `dtype`."""
    a, b = equally_deep(a, b)
    if sharded.applies(a, b):
        return sharded.matmul(matmul, reference, a, b, bias, addend, dtype=dtype, split=split)
    return MATMUL(a, b, bias, addend, dtype=jnp.dtype(dtype), split=split)


def equally_deep(a: QuantizedTensor, b: QuantizedTensor) -> tuple[QuantizedTensor, QuantizedTensor]:
    """The operands with one K. They differ if only one of them comes from a cast kernel."""
    if a.shape[-1] != b.shape[-1]:
        a = dataclasses.replace(a, data=padded(a.data, _CAST_PADDING))
        b = dataclasses.replace(b, data=padded(b.data, _CAST_PADDING))
    assert a.shape[-1] == b.shape[-1]
    return a, b


def reference(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: DTypeLike,
    split: bool,
) -> jax.Array:
    """XLA's own product: cuBLASLt where there are FP8 units and the scales allow it, otherwise emulation."""
    if a.varies_with_depth or b.varies_with_depth or a.has_four_bits or b.has_four_bits:
        y = jnp.matmul(a.dequantize(), b.dequantize().mT, precision="highest")
    elif a.block or b.block:
        y = _unscaled_product(a.data, b.data, split) * a.expanded_scale_inv() * b.expanded_scale_inv().mT
    else:
        first, second = floats.split_product(a.scale_inv, b.scale_inv)
        y = _unscaled_product(a.data, b.data, split) * first * second
    return with_terms(y, bias, addend, dtype)


def _unscaled_product(a: jax.Array, b: jax.Array, split: bool) -> jax.Array:
    target = devices.target_of(a, b)
    has_fp8_units = target.compute_capability is not None and target.compute_capability >= _FIRST_WITH_FP8_UNITS
    if has_fp8_units and a.size and b.size:
        return devices.by_platform(target, _on_fp8_units, _emulated, split=split)(a, b)
    return _emulated(a, b, split)


def _on_fp8_units(a: jax.Array, b: jax.Array, split: bool) -> jax.Array:
    """A named algorithm goes straight to cuBLASLt. Padding keeps XLA from rewriting a thin product as a sum."""
    algorithm = DotAlgorithmPreset.ANY_F8_ANY_F8_F32 if split else DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM
    y = _dot(padded(a, 16, 16), padded(b, 16, 16), algorithm)
    return y[..., : a.shape[-2], : b.shape[-2]]


def _emulated(a: jax.Array, b: jax.Array, split: bool) -> jax.Array:
    return _dot(a, b, "highest" if split else "default")


def _dot(a: jax.Array, b: jax.Array, precision: jax.lax.PrecisionLike) -> jax.Array:
    contracted = (a.ndim - 1,)
    batch = tuple(range(a.ndim - 2))
    # The barrier keeps XLA from cancelling the rounding to FP8 against its own widening of the operands.
    a, b = jax.lax.optimization_barrier((a, b))
    return jax.lax.dot_general(a, b, ((contracted, contracted), (batch, batch)), precision, jnp.float32)


MATMUL = Kernel("matmul", reference)
_LOW_RANK = Kernel("matmul_low_rank", _low_rank_apart, is_fusion=True)
