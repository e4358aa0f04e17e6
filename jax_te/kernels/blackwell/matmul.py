"""MXFP8 and NVFP4 products by `jax.nn.scaled_matmul`. Larger blocks run as MXFP8, with each scale repeated.

XLA's `BlockScalingRewriter` makes a cuDNN call of it only for these operands, and otherwise widens them in silence:

- Both are `[batch, rows, K]`, contiguous along K, and K is a whole number of blocks.
- FP8 elements have an E8M0 scale for each 1x32, and E2M1 elements an E4M3 scale for each 1x16.

That pass fills the rows up to a multiple of 128, and puts the scales into cuDNN's order, `F8_128x4`. So here they are
plain matrices. `jax.lax.scaled_dot` would not do: XLA gives it to cuDNN on compute capability 10.0 alone.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend import manual_axes
from jax_te.kernels import grouped_matmul, scale_levels
from jax_te.quantization import floats
from jax_te.quantization.blocks import padded
from jax_te.quantization.tensor import QuantizedTensor

_MXFP8_BLOCK = 32
_NVFP4_BLOCK = 16
_BLOCKS_IN_A_TILE = 4  # along K. Whole tiles also start each row at a multiple of 16 bytes, as cuDNN needs


def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: DTypeLike,
    split: bool,
) -> jax.Array:
    """cuDNN sums in float32, whatever `split` says."""
    return scale_levels.product(_inner_product, a, b, bias, addend, dtype)


by_rows = functools.partial(grouped_matmul.by_rows_in_turn, matmul)
by_groups = functools.partial(grouped_matmul.by_groups_in_turn, matmul)


def _inner_product(a: QuantizedTensor, b: QuantizedTensor, dtype: DTypeLike) -> jax.Array:
    (left, left_scales), (right, right_scales) = _for_the_units(a), _for_the_units(b)
    multiply = manual_axes.keeping_variance(functools.partial(jax.nn.scaled_matmul, preferred_element_type=dtype))
    return multiply(left, right, left_scales, right_scales).reshape(*a.shape[:-1], b.shape[-2])


def _for_the_units(operand: QuantizedTensor) -> tuple[jax.Array, jax.Array]:
    """The elements, `[batch, rows, K]`, and their scales, `[batch, rows, blocks]`."""
    length = _NVFP4_BLOCK if operand.has_four_bits else _MXFP8_BLOCK
    data = padded(operand.data, _BLOCKS_IN_A_TILE * length)
    scales = _scales_of_each_row(operand, length, data.shape[-1] // length)
    scales = scales.astype(jnp.float8_e4m3fn) if operand.has_four_bits else _as_e8m0(scales)
    batch = math.prod(operand.shape[:-2])
    return data.reshape(batch, *data.shape[-2:]), scales.reshape(batch, *scales.shape[-2:])


def _scales_of_each_row(operand: QuantizedTensor, length: int, count: int) -> jax.Array:
    """The inner scale of each of a row's `count` runs of `length` elements. A run of padding has the scale 1."""
    scales = scale_levels.inner(operand)
    if scales is None:
        return jnp.ones((*operand.shape[:-1], count), jnp.float32)
    assert operand.block is not None
    height, width = operand.block
    scales = jnp.repeat(scales, height, axis=-2)[..., : operand.shape[-2], :]
    scales = jnp.repeat(scales, math.ceil(width / length), axis=-1)[..., :count]
    missing = [(0, 0)] * (operand.ndim - 1) + [(0, count - scales.shape[-1])]
    return jnp.pad(scales, missing, constant_values=1.0)


def _as_e8m0(powers_of_two: jax.Array) -> jax.Array:
    """E8M0 is a float32's exponent field, also for 2**-127 and for NaN."""
    exponents = (floats.to_bits(powers_of_two) & floats.MAGNITUDE_MASK) >> 23
    return jax.lax.bitcast_convert_type(exponents.astype(jnp.uint8), jnp.float8_e8m0fnu)
