"""An operand's scales in two levels: those that go into a product's sum, and those that multiply its result."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.kernels.pending import with_terms
from jax_te.quantization.blocks import for_each_value
from jax_te.quantization.tensor import QuantizedTensor

_FLOAT32 = jnp.finfo(jnp.float32)
_E4M3 = jnp.finfo(jnp.float8_e4m3fn)
_MAGNITUDE_MASK = 0x7F

InnerProduct = Callable[[QuantizedTensor, QuantizedTensor, DTypeLike], jax.Array]


def needs_inner_scales(a: QuantizedTensor, b: QuantizedTensor, *others: object, **options: object) -> bool:
    """Whether FP8 units that scale only the finished sum cannot run this product."""
    return any(operand.varies_with_depth or operand.has_four_bits or operand.is_widened for operand in (a, b))


def limit(a: QuantizedTensor, b: QuantizedTensor) -> str | None:
    """Why the operands' scales do not fall into two such levels, or None if they do."""
    if not (a.data.size and b.data.size):
        return "an operand is empty"
    if any(operand.varies_with_depth and not _has_short_scales(operand) for operand in (a, b)):
        return "the blocks' scales may be any float32 values, so this is exact emulation in float32"
    return None


def inner(operand: QuantizedTensor) -> jax.Array | None:
    """Each block's scale, as a float32 that is a power of two or an E4M3 value. None stands for ones."""
    if operand.is_widened:
        return None
    if operand.outer_scale_inv is not None:
        # The rounding undoes that of the product of both levels, and that of this quotient.
        return jax.lax.reduce_precision(operand.scale_inv / operand.outer_scale_inv, _FLOAT32.nexp, _E4M3.nmant)
    return operand.scale_inv if operand.has_power_of_two_scales else None


def outer(operand: QuantizedTensor) -> jax.Array | None:
    """What `inner` leaves over: a scale for each matrix or for each row. None stands for ones."""
    return operand.outer_scale_inv if _has_short_scales(operand) else operand.expanded_scale_inv()


def widened_values(operand: QuantizedTensor) -> jax.Array:
    """The elements times their inner scales. Both have at most six significant bits together, which bfloat16 holds."""
    values = _in_float32(operand)
    scales = inner(operand)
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


def _has_short_scales(operand: QuantizedTensor) -> bool:
    return operand.has_power_of_two_scales or operand.outer_scale_inv is not None


def product(
    inner_product: InnerProduct,
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    dtype: DTypeLike,
) -> jax.Array:
    """`a @ b.T + bias + addend`, rounded once, from `inner_product(a, b, dtype)`, which applies the inner scales."""
    of_rows, of_columns = outer(a), outer(b)
    if dtype == jnp.bfloat16 and all(each is None for each in (of_rows, of_columns, bias, addend)):
        return inner_product(a, b, dtype)
    y = inner_product(a, b, jnp.float32)
    if of_rows is not None:
        y *= of_rows
    if of_columns is not None:
        y *= of_columns.mT
    return with_terms(y, bias, addend, dtype)
