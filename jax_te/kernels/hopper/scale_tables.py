"""Operands and scales in the shapes that the Hopper products take, whatever their blocks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.tiling import TILE_K, BlockScales, Tile, Tiling
from jax_te.quantization import floats
from jax_te.quantization.quantizer import QuantizedTensor, padded

# A sum of 2^22 products of FP8 values stays below 2^48, so with these limits a relative total stays below 2^127.
_LARGEST_SCALE, _SMALLEST_UNIT = 2.0**8, 2.0**-63


def varies_with_depth(q: QuantizedTensor) -> bool:
    """Whether the scales change along the contraction, so that they cannot wait for the epilogue."""
    return q.block is not None and q.scale_inv.shape[-1] > 1


def table(q: QuantizedTensor, stepwise: bool) -> jax.Array:
    """The scale of each row of `[..., rows, K]`, as `[..., steps, rows]` if `stepwise`, otherwise `[..., 1, rows]`."""
    scales = q.expanded_scale_inv() if q.block is None else jnp.repeat(q.scale_inv, q.block[0], axis=-2)
    steps = -(-q.shape[-1] // TILE_K) if stepwise else 1
    return jnp.broadcast_to(scales[..., : q.shape[-2], :].mT, (*q.shape[:-2], steps, q.shape[-2]))


def arrange(
    a: jax.Array, b: jax.Array, b_block: tuple[int, int] | None, tiling: Tiling, stepwise: bool
) -> tuple[BlockScales | None, dict[str, jax.Array]]:
    """Two tables, either as the scales of `fp8_product`'s steps or as the inputs of its epilogue."""
    a, b = (padded(scales, size) for scales, size in zip((a, b), tiling.span, strict=True))
    if stepwise:
        return BlockScales(a, b, b_is_even=b_block is None or b_block[0] % tiling.columns == 0), {}
    return None, {"a_scale": a, "b_scale": b}


def relative(scales: BlockScales, columns: int) -> tuple[BlockScales, jax.Array]:
    """For `accumulate_relative`: each step's scales of `b` become the ratio of the previous step's to its own.

    The second result has the last step's scales. If a total might leave float32's range in those units, it is zeros
    instead, and the scales stay as they are.
    """
    b = jnp.where(jnp.arange(scales.b.shape[1])[None] < columns, scales.b, 1.0)
    is_safe = jnp.all(jnp.concatenate([scales.a <= _LARGEST_SCALE, (b >= _SMALLEST_UNIT) & (b <= _LARGEST_SCALE)], 1))
    ratios = floats.divide(jnp.concatenate([b[:1], b[:-1]]), b)
    return scales._replace(b=jnp.where(is_safe, ratios, b)), jnp.where(is_safe, b[-1], 0.0)


def scaled(y: jax.Array, tile: Tile, ins: dict[str, Any], row: int, column: int) -> jax.Array:
    """In an epilogue, apply the scales of its rows and columns to the chunk at this corner of a warpgroup's part."""
    for axis, (name, start) in enumerate((("a", tile.row + row), ("b", tile.column + column))):
        span = ins[f"{name}_scale"].at[*tile.work_tile.locate(name, 0)[0], 0, pl.ds(start, y.shape[axis])]
        y *= mosaic.load_vector(span, axis, y.shape)
    return y
