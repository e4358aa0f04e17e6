"""The arithmetic of MXFP8 and NVFP4 on a tile of `patches`, with the bits of the references in `quantization/`.

Values are rounded in float32 and never take their narrow type, which Hopper does not have for E2M1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_te.backend import patches, ptx
from jax_te.quantization import floats
from jax_te.quantization.formats import Block, NumberFormat
from jax_te.quantization.quantizer import e8m0_scales
from jax_te.quantization.two_levels import BLOCK_SCALE, HADAMARD_DISTANCES, HADAMARD_GAINS, LARGEST_BLOCK_SCALE

_FLOAT32 = jnp.finfo(jnp.float32)


class Scales(NamedTuple):
    """For each block: what its values are multiplied by before they are rounded, and what afterwards."""

    before: jax.Array
    after: jax.Array


def hadamard_transform(tile: jax.Array) -> jax.Array:
    """In float32, with the values of bfloat16."""

    def mix(rows: Sequence[patches.Row]) -> list[patches.Row]:
        mixed = [row * gain for row, gain in zip(rows, HADAMARD_GAINS, strict=True)]
        for distance in HADAMARD_DISTANCES:
            pairs = [(mixed[index & ~distance], mixed[index | distance]) for index in range(len(mixed))]
            mixed = [low - high if index & distance else low + high for index, (low, high) in enumerate(pairs)]
        return mixed

    # A shift widens it quickly. `mosaic.rounded` will not do: Mosaic's barrier scrambles registers of four such values.
    return floats.from_bits(floats.to_bits(patches.mix_rows(mix, tile).astype(jnp.bfloat16)))


def in_one_level(tile: jax.Array, block: Block, number_format: NumberFormat) -> Scales:
    amax = floats.from_bits(patches.block_max(floats.magnitude_bits(tile), block))
    return Scales(*e8m0_scales(amax, number_format.largest))


def peaks(tile: jax.Array, block: Block) -> jax.Array:
    """The largest magnitude in each block, or NaN for a block that has one."""
    return floats.from_bits(patches.block_max(floats.to_bits(tile) & floats.MAGNITUDE_MASK, block))


def outer_scales(amax: jax.Array, number_format: NumberFormat) -> tuple[jax.Array, jax.Array]:
    """A tensor's outer scale, and its inverse."""
    outer = _finite_quotient(LARGEST_BLOCK_SCALE * number_format.largest, amax, ptx.SCALAR)
    outer = jnp.where(floats.is_positive_and_finite(amax), outer, 1.0)
    return outer, ptx.divide(1.0, outer, ptx.SCALAR)


def in_two_levels(
    tile: jax.Array, block: Block, number_format: NumberFormat, outer: jax.Array, outer_inv: jax.Array
) -> Scales:
    """`after` is the E4M3 scale alone. It is NaN for a block that has a NaN."""
    inner_inv = jnp.minimum(peaks(tile, block) * (outer * (1 / number_format.largest)), LARGEST_BLOCK_SCALE)
    inner_inv = _nearest(inner_inv, BLOCK_SCALE)
    scale_inv = inner_inv * outer_inv
    scale = _finite_quotient(1.0, scale_inv, patches.layout_of_blocks(block))
    return Scales(jnp.where(floats.is_positive_and_finite(scale_inv), scale, 0.0), inner_inv)


def widened(
    tile: jax.Array, block: Block, number_format: NumberFormat, scales: Scales, hashes: jax.Array | None
) -> jax.Array:
    """The rounded elements times their blocks' scales, in bfloat16. With `hashes`, they are rounded stochastically."""
    magnitudes = jnp.minimum(jnp.abs(tile) * patches.spread(scales.before, block), number_format.largest)
    if hashes is None:
        magnitudes = _nearest(magnitudes, number_format.dtype)
    else:
        magnitudes = _either_neighbour(magnitudes, hashes, number_format.dtype)
    signs = floats.to_bits(tile) & ~floats.MAGNITUDE_MASK
    elements = floats.from_bits(floats.to_bits(magnitudes) | signs)
    return (elements * patches.spread(scales.after, block)).astype(jnp.bfloat16)


def _nearest(magnitudes: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A sum rounds each magnitude, if the other term is so large that its last place is the spacing of `dtype`."""
    target = jnp.finfo(dtype)
    power = floats.from_bits(floats.to_bits(magnitudes) & floats.INFINITY_BITS)
    term = jnp.maximum(power, float(target.smallest_normal)) * 2.0 ** (_FLOAT32.nmant - target.nmant)
    return (magnitudes + term) - term


def _either_neighbour(magnitudes: jax.Array, hashes: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`round_stochastically`, for a type with one bit of mantissa, whose noise is all but the hash's lowest bits."""
    target = jnp.finfo(dtype)
    assert target.nmant == 1
    dropped_bits = _FLOAT32.nmant - target.nmant
    noise = jax.lax.shift_right_logical(hashes, np.int32(32 - dropped_bits))
    smallest_normal = float(target.smallest_normal)
    offset = jnp.where(magnitudes < smallest_normal, smallest_normal, 0.0)
    return floats.from_bits((floats.to_bits(magnitudes + offset) + noise) & -(1 << dropped_bits)) - offset


def _finite_quotient(numerator: float, denominator: jax.Array, layout: ptx.Layout) -> jax.Array:
    return jnp.minimum(ptx.divide(numerator, denominator, layout), float(_FLOAT32.max))
