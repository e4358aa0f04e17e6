"""What quantization did to each operand of a step. Measurements add up over uses, so they can travel as cotangents."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.quantization import floats
from jax_te.quantization.formats import NumberFormat
from jax_te.quantization.quantizer import delayed_or_measured, quantize
from jax_te.scaling import amax_encoding

ROLES = ("input", "weight", "grad_output")
FIGURES = ("scale", "amax", "clipped", "flushed", "not_finite", "error")
# Squares span twice the exponents that float32 has. They are summed in three units, and the finest that fits is read.
_UNITS = np.array([2.0**80, 1, 2.0**-80], np.float32)
_COUNTS = 4
WIDTH = 2 * amax_encoding.SLOTS + _COUNTS + 2 * len(_UNITS)
Statistics = dict[str, dict[str, jax.Array]]


def measure(
    number_format: NumberFormat, x: jax.Array, scale: jax.Array | None, count: jax.Array | None = None
) -> jax.Array:
    """One use of one operand, as a vector of `WIDTH`.

    Block scales run along the last axis of `x`. `count` says how many of its values are real, if zeros pad it.
    """
    x = x.astype(jnp.float32)
    if not x.size:
        return jnp.zeros(WIDTH, jnp.float32)
    amax = floats.amax(x)
    if number_format.measures_unset:
        scale = delayed_or_measured(number_format, scale, amax)
    quantized = quantize(x, number_format, scale)
    restored = quantized.dequantize()
    finite = jnp.isfinite(x)
    if scale is None:  # that of the block with the amax
        scale = floats.divide(1.0, quantize(amax.reshape(1, 1), number_format).scale_inv.reshape(()))
    # A value that only rounds to the largest FP8 number is not clipped: the scale is meant to put the amax there.
    half_step = float(jnp.finfo(number_format.dtype).eps) * 2.0 ** (math.floor(math.log2(number_format.largest)) - 1)
    clipped = jnp.abs(x) > (number_format.largest + half_step) * quantized.expanded_scale_inv()
    flushed = finite & (x != 0) & (restored == 0)
    faults = [jnp.sum(mask, dtype=jnp.float32) for mask in (clipped, flushed, ~finite)]
    counts = jnp.stack([jnp.float32(x.size) if count is None else count, *faults])
    parts = [jnp.where(finite, value, 0) for value in (restored - x, x)]
    size = jnp.clip(floats.amax(parts[1]), 2.0**-126, 2.0**126)
    in_units = jax.lax.optimization_barrier(size * _UNITS)  # or XLA squares the two factors apart
    squares = [jnp.sum(jnp.square(part / size)) * jnp.square(in_units) for part in parts]
    # With its bits inverted, the smallest scale wins.
    extremes = jnp.stack([floats.to_bits(amax), floats.MAGNITUDE_MASK - floats.to_bits(scale)])
    return jnp.concatenate([amax_encoding.encode(extremes).ravel(), counts, *squares])


def summarize(total: jax.Array) -> Statistics:
    """From the sum of measurements, `[..., 3, WIDTH]`, to figures for each operand. One that was not seen has NaN."""
    *codes, counts, error, energy = jnp.split(
        total, np.cumsum([amax_encoding.SLOTS, amax_encoding.SLOTS, _COUNTS, len(_UNITS)]), -1
    )
    amax, inverted_scale = map(amax_encoding.decode, codes)
    count, *faults = jnp.unstack(counts, axis=-1)
    ratios = jnp.unstack(jnp.where(energy > 0, error / energy, 0), axis=-1)
    figures = (
        floats.from_bits(floats.MAGNITUDE_MASK - inverted_scale),
        floats.from_bits(jnp.minimum(amax, floats.INFINITY_BITS)),
        *(fault / count for fault in faults),
        jnp.sqrt(jnp.select(jnp.unstack(energy < 2.0**120, axis=-1), ratios)),
    )
    return {
        role: {
            name: jnp.where(count > 0, value, jnp.nan)[..., index] for name, value in zip(FIGURES, figures, strict=True)
        }
        for index, role in enumerate(ROLES)
    }
