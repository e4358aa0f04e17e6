"""What quantization did to each operand of a step. Measurements add up over uses, so they can travel as cotangents."""

import jax
import jax.numpy as jnp

from jax_te import floats, tally
from jax_te.quantize import Quantizer

ROLES = ("input", "weight", "grad_output")
_SUMS = 6
WIDTH = 2 * tally.SLOTS + _SUMS
Statistics = dict[str, dict[str, jax.Array]]


def measure(x: jax.Array, quantizer: Quantizer, scale: jax.Array | None) -> jax.Array:
    """One use of one operand, as a vector of `WIDTH`. Block scales run along the last axis of `x`."""
    x = x.astype(jnp.float32)
    if not x.size:
        return jnp.zeros(WIDTH, jnp.float32)
    quantized = quantizer(x, scale)
    restored, finite = quantized.dequantize(), jnp.isfinite(x)
    # A value that only rounds to the largest FP8 number is not clipped: the scale is meant to put the amax there.
    limit = quantizer.fp8_max * (1 + float(jnp.finfo(quantizer.dtype).eps) / 2) * quantized.expanded_scale_inv()
    counts = [jnp.abs(x) > limit, finite & (x != 0) & (restored == 0), ~finite]
    squares = [jnp.square(jnp.where(finite, value, 0)) for value in (restored - x, x)]
    sums = jnp.stack([jnp.float32(x.size), *(jnp.sum(value, dtype=jnp.float32) for value in counts + squares)])
    extremes = floats.to_bits(jnp.stack([floats.amax(x), floats.amax(quantized.scale_inv)]))
    return jnp.concatenate([tally.write(extremes).ravel(), sums])


def summarize(total: jax.Array) -> Statistics:
    """From the sum of measurements, `[..., 3, WIDTH]`, to figures for each operand. One that was not seen has NaN."""
    bits = tally.read(total[..., :-_SUMS].reshape(*total.shape[:-1], 2, tally.SLOTS))
    amax, scale_inv = jnp.unstack(floats.from_bits(jnp.minimum(bits, floats.INFINITY_BITS)), axis=-1)
    count, clipped, flushed, not_finite, error, energy = jnp.unstack(total[..., -_SUMS:], axis=-1)
    figures = {
        "scale": floats.divide(1.0, scale_inv),
        "amax": amax,
        "clipped": clipped / count,
        "flushed": flushed / count,
        "not_finite": not_finite / count,
        "error": jnp.sqrt(jnp.where(energy > 0, error / energy, 0)),
    }
    return {
        role: {name: jnp.where(count > 0, value, jnp.nan)[..., index] for name, value in figures.items()}
        for index, role in enumerate(ROLES)
    }
