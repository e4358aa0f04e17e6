"""NVFP4's arithmetic: an E4M3 scale for each block under an outer float32 scale, and the Hadamard transform."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.quantization import floats
from jax_te.quantization.blocks import for_each_value, padded
from jax_te.quantization.formats import Block, NumberFormat
from jax_te.quantization.stochastic_rounding import hashes_of_values, round_stochastically
from jax_te.quantization.tensor import QuantizedTensor

BLOCK_SCALE = jnp.float8_e4m3fn
LARGEST_BLOCK_SCALE = float(jnp.finfo(BLOCK_SCALE).max)
_FLOAT32 = jnp.finfo(jnp.float32)
_SIGNS = "+++-+------+-+--"  # Transformer Engine's "random" signs, which are the same in every run
HADAMARD_GAINS = tuple(0.25 if sign == "+" else -0.25 for sign in _SIGNS)  # that size makes the transform orthogonal
HADAMARD_DISTANCES = (1, 2, 4, 8)


def hadamard_transform(x: jax.Array) -> jax.Array:
    """`x` with each 16 rows mixed, after zeros have filled the rows up to a multiple of 16.

    The transform is orthogonal, so a product that contracts the rows of two such operands is that of the originals.
    The result is bfloat16, the one type in which Transformer Engine does this.
    """
    size = len(HADAMARD_GAINS)
    x = padded(x.astype(jnp.float32), size, 1)
    *leading, rows, columns = x.shape
    gains = jax.lax.broadcast_to_rank(np.array(HADAMARD_GAINS, np.float32)[:, None], x.ndim + 1)
    mixed = x.reshape(*leading, rows // size, size, columns) * gains
    # Sylvester's matrix, as sums and differences of pairs. In this fixed order, every device rounds them alike.
    for distance in HADAMARD_DISTANCES:
        pairs = mixed.reshape(*leading, rows // (2 * distance), 2, distance, columns)
        signs = jax.lax.broadcast_to_rank(np.array([1, -1], np.float32)[:, None, None], pairs.ndim)
        mixed = jnp.flip(pairs, -3) + signs * pairs
    bfloat16 = jnp.finfo(jnp.bfloat16)
    rounded = jax.lax.reduce_precision(mixed.reshape(x.shape), bfloat16.nexp, bfloat16.nmant)
    # Several passes read the result. Without the barrier XLA keeps it in float32 for them.
    return jax.lax.optimization_barrier(rounded.astype(jnp.bfloat16))


def outer_amax(x: jax.Array, number_format: NumberFormat) -> jax.Array:
    """The largest magnitude under each outer scale, with the rank of `x`."""
    assert number_format.block is not None
    peaks = _block_peaks(x, number_format.block)  # quantizing needs them too, so this takes no pass of its own
    if number_format.outer_scale_per_row:
        return floats.amax(peaks, axis=-1)[..., None]
    return floats.amax(peaks).reshape((1,) * x.ndim)


def _block_peaks(x: jax.Array, block: Block) -> jax.Array:
    """The largest magnitude in each block, or NaN for a block that has one."""
    height, width = block
    bits = floats.to_bits(padded(x, *block)) & floats.MAGNITUDE_MASK
    *leading, rows, columns = bits.shape
    # One axis at a time: for both at once, XLA stores all the bits. The second mask keeps it from joining the two.
    bits = bits.reshape(*leading, rows // height, height, columns).max(-2) & floats.MAGNITUDE_MASK
    return floats.from_bits(bits.reshape(*leading, rows // height, columns // width, width).max(-1))


@functools.partial(jax.jit, static_argnames="number_format")
def quantize_in_two_levels(
    x: jax.Array, number_format: NumberFormat, amax: jax.Array, seed: jax.Array | None = None
) -> QuantizedTensor:
    """Quantize `x`, with blocks along its last axis. The result's `scale_inv` is the product of both levels.

    Args:
      x: The array.
      number_format: What it becomes.
      amax: The largest magnitude under each outer scale, such as `outer_amax` gives.
      seed: What the random bits of stochastic rounding depend on, beside `x`.
    """
    block = number_format.block
    assert block is not None
    peaks = _block_peaks(x, block)
    scale, scale_inv, outer_inv = _scales(peaks, amax, number_format.largest)
    scaled = floats.multiply(x, for_each_value(scale, block, x.shape))
    scaled = jnp.clip(scaled, -number_format.largest, number_format.largest)
    if number_format.rounds_stochastically:
        scaled = round_stochastically(scaled, hashes_of_values(x, seed), number_format.dtype)
    else:
        scaled = _round_to_nearest(scaled, number_format.dtype)
    # E2M1 has no NaN, so the block's scale carries it.
    scale_inv = jnp.where(jnp.isnan(peaks), jnp.nan, scale_inv)
    return QuantizedTensor(scaled.astype(number_format.dtype), scale_inv, block, outer_scale_inv=outer_inv)


def _round_to_nearest(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The nearest value of `dtype`, in float32. XLA's own conversion to E2M1 rounds twice, by way of float16."""
    target = jnp.finfo(dtype)
    subnormal = jnp.round(x / float(target.smallest_subnormal)) * float(target.smallest_subnormal)
    normal = jax.lax.reduce_precision(x, _FLOAT32.nexp, target.nmant)
    return jnp.where(jnp.abs(x) < float(target.smallest_normal), subnormal, normal)


def _scales(of_blocks: jax.Array, amax: jax.Array, largest: float) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each block's scale, its inverse, and the outer inverse. The order of operations is Transformer Engine's."""
    outer = _finite_quotient(LARGEST_BLOCK_SCALE * largest, amax)
    outer = jnp.where(floats.is_positive_and_finite(amax), outer, 1.0)
    outer_inv = floats.divide(1.0, outer)
    inner_inv = jnp.minimum(of_blocks * (outer * (1 / largest)), LARGEST_BLOCK_SCALE).astype(BLOCK_SCALE)
    # Without the barrier XLA may cancel the rounding to E4M3 against this widening.
    inner_inv = jax.lax.optimization_barrier(inner_inv).astype(jnp.float32)
    scale_inv = floats.multiply(outer_inv, inner_inv)
    # A block that is too small for an E4M3 scale becomes zeros.
    is_kept = floats.is_positive_and_finite(scale_inv)
    scale = jnp.where(is_kept, _finite_quotient(1.0, scale_inv), 0.0)
    return scale, jnp.where(is_kept, scale_inv, outer_inv), outer_inv


def _finite_quotient(numerator: float, denominator: jax.Array) -> jax.Array:
    return jnp.minimum(floats.divide(numerator, denominator), float(_FLOAT32.max))
