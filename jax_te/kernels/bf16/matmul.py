"""An element and its block's scale have at most six significant bits together, so bfloat16 holds them exactly."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend.labels import label
from jax_te.kernels import grouped_matmul, scale_levels
from jax_te.quantization.blocks import for_each_value
from jax_te.quantization.tensor import QuantizedTensor

_REASON = "no unit here takes these blocks, so BF16 units multiply their exact values"
_MAGNITUDE_MASK = 0x7F


def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: DTypeLike,
    split: bool,
) -> jax.Array:
    """BF16 units sum in float32, whatever `split` says."""
    with label(reason=_REASON):
        return scale_levels.product(_inner_product, a, b, bias, addend, dtype)


by_rows = functools.partial(grouped_matmul.by_rows_in_turn, matmul)
by_groups = functools.partial(grouped_matmul.by_groups_in_turn, matmul)


def _inner_product(a: QuantizedTensor, b: QuantizedTensor, dtype: DTypeLike) -> jax.Array:
    # Without the barrier XLA may widen each tile inside the product, once for every tile of the other operand.
    left, right = (jax.lax.optimization_barrier(_widened(operand)) for operand in (a, b))
    contracted = (a.ndim - 1,)
    batch = tuple(range(a.ndim - 2))
    return jax.lax.dot_general(left, right, ((contracted, contracted), (batch, batch)), "default", dtype)


def _widened(operand: QuantizedTensor) -> jax.Array:
    """The elements times their inner scales."""
    values = _in_float32(operand)
    scales = scale_levels.inner(operand)
    if scales is not None:
        assert operand.block is not None
        values *= for_each_value(scales, operand.block, operand.shape)
    return values.astype(jnp.bfloat16)


def _in_float32(operand: QuantizedTensor) -> jax.Array:
    """The elements, by a conversion that XLA can fuse with the cast that made them, and that keeps their rounding."""
    if operand.has_four_bits:  # they were rounded before they took their type
        return operand.data.astype(jnp.float32)
    # XLA would cancel a plain conversion against the one to FP8. It does not see through the bits.
    bits = jax.lax.bitcast_convert_type(operand.data, jnp.int8)
    magnitudes = jax.lax.bitcast_convert_type(bits & _MAGNITUDE_MASK, operand.data.dtype).astype(jnp.float32)
    return jnp.where(bits < 0, -magnitudes, magnitudes)
