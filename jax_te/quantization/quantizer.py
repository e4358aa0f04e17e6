"""The arithmetic that turns an array into a `NumberFormat`. It is the reference that the kernels are tested against."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend.layout import Axes
from jax_te.quantization import floats
from jax_te.quantization.blocks import block_amax, for_each_value
from jax_te.quantization.formats import NumberFormat, ScaleType
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.quantization.two_levels import outer_amax, quantize_in_two_levels

UNSET = 0.0  # in place of a delayed scale that has to be measured from its tensor
# A delayed scale fits a tensor whose amax it takes to between these multiples of the format's largest value. Above
# them, clipping costs more than one step of E4M3's rounding. Below them, typical values lose precision as subnormals.
_LEAST_FIT = 2.0**-8
_MOST_FIT = 1.125


def quantize(
    x: jax.Array,
    number_format: NumberFormat,
    delayed: jax.Array | None = None,
    across: Axes = (),
    seed: jax.Array | None = None,
) -> QuantizedTensor:
    """Quantize `x`, with blocks along its last axis.

    Args:
      x: The array.
      number_format: What it becomes.
      delayed: The tensor's one scale, if it comes from earlier steps.
      across: The mesh axes along which other devices hold more of the values that share a scale.
      seed: What the random bits of stochastic rounding depend on, beside `x`.
    """
    if number_format.block is None:
        return _per_tensor(x, number_format, delayed, across)
    if number_format.has_two_levels:
        amax = floats.largest_across(outer_amax(x, number_format), across)
        return quantize_in_two_levels(x, number_format, amax, seed)
    block = (1, max(x.shape[-1], 1)) if number_format.is_per_row else number_format.block
    amax = floats.largest_across(block_amax(x, block), across)
    if number_format.scale_type is ScaleType.E8M0:
        scale, scale_inv = e8m0_scales(amax, number_format.largest)
        # The scale of a block with an infinity is 2**-127. XLA may take that for zero, so it goes in two steps.
        is_infinite = jnp.isinf(amax)
        scale = jnp.where(is_infinite, 2.0**-126, scale)
        x = jnp.where(for_each_value(is_infinite, block, x.shape), 0.5 * x, x)
    else:
        scale = scale_for(number_format, amax, x.dtype)
        scale_inv = _inverse(scale, number_format.scale_type)
    data = saturating_cast(x, for_each_value(scale, block, x.shape), number_format.dtype)
    return QuantizedTensor(data, scale_inv, block)


def _per_tensor(x: jax.Array, number_format: NumberFormat, scale: jax.Array | None, across: Axes) -> QuantizedTensor:
    if scale is None or number_format.measures_unset:
        amax = floats.largest_across(floats.amax(x), across)
        scale = delayed_or_measured(number_format, scale, amax)
    return QuantizedTensor(saturating_cast(x, scale, number_format.dtype), floats.divide(1.0, scale))


def delayed_or_measured(number_format: NumberFormat, delayed: jax.Array | None, amax: jax.Array) -> jax.Array:
    """The `delayed` scale where there is one and it is usable, and otherwise the scale for `amax`."""
    measured = scale_for(number_format, amax)
    if delayed is None:
        return measured
    is_unusable = delayed == UNSET
    if number_format.measures_stale:
        fit = amax * delayed / number_format.largest
        is_unusable |= floats.is_positive_and_finite(amax) & ((fit < _LEAST_FIT) | (fit > _MOST_FIT))
    return jnp.where(is_unusable, measured, delayed)


def scale_for(number_format: NumberFormat, amax: jax.Array, source_dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The scale that maps `amax` to the format's largest value; 1 if `amax` is zero or infinite."""
    is_rounded = number_format.scale_type is ScaleType.POWER_OF_TWO
    divide = _power_of_two_quotient if is_rounded else floats.divide
    scale = divide(number_format.largest, amax)
    # Where the quotient overflows, TE's block quantizer takes the limit of the tensor's own type.
    limit = jnp.finfo(jnp.float32 if number_format.is_per_tensor else source_dtype).max
    scale = jnp.where(jnp.isinf(scale), float(limit), scale)
    scale = jnp.where(floats.is_positive_and_finite(amax), scale, 1.0)
    return floats.round_down_to_power_of_two(scale) if is_rounded else scale


def saturating_cast(x: jax.Array, scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x * scale` rounded to the nearest FP8 value. Infinities saturate and NaN stays NaN."""
    limit = float(jnp.finfo(dtype).max)
    scaled = floats.multiply(x, scale)
    return jnp.where(scaled > limit, limit, jnp.where(scaled < -limit, -limit, scaled)).astype(dtype)


def _inverse(scale: jax.Array, scale_type: ScaleType) -> jax.Array:
    if scale_type is ScaleType.POWER_OF_TWO:
        return _power(254 - (floats.to_bits(scale) >> 23))
    return floats.divide(1.0, scale)


def e8m0_scales(amax: jax.Array, largest: float) -> tuple[jax.Array, jax.Array]:
    """The scale and its inverse, which is `amax / largest` rounded up to a power of two."""
    bits = floats.to_bits(amax * (1 / largest))
    exponent = jnp.minimum((bits + floats.MANTISSA_MASK) >> 23, 254)
    exponent = jnp.where(amax <= largest * 2.0**-127, 0, jnp.maximum(exponent, 1))
    return _power(254 - exponent), _power(exponent)


def _power_of_two_quotient(limit: float, amax: jax.Array) -> jax.Array:
    """`limit / amax` rounded down to a power of two, for a limit of at least 256. A true division compiles slowly."""
    exponent = (floats.to_bits(limit) - floats.to_bits(amax)) >> 23
    return _power(jnp.minimum(exponent + 127, 255))


def _power(biased_exponent: jax.Array) -> jax.Array:
    """The float32 power of two with this exponent field. A field of 0 stands for the subnormal 2**-127."""
    return floats.from_bits(jnp.where(biased_exponent == 0, 1 << 22, biased_exponent << 23))
