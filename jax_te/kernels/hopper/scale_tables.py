"""Operands and scales in the shapes that the Hopper products take, whatever their blocks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.tiling import TILE_K, BlockScales, Tile, Tiling
from jax_te.quantization.quantizer import QuantizedTensor, padded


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


def scaled(y: jax.Array, tile: Tile, ins: dict[str, Any], row: int, column: int) -> jax.Array:
    """In an epilogue, apply the scales of its rows and columns to the chunk at this corner of a warpgroup's part."""
    for axis, (name, start) in enumerate((("a", tile.row + row), ("b", tile.column + column))):
        span = ins[f"{name}_scale"].at[*tile.work_tile.locate(name, 0)[0], 0, pl.ds(start, y.shape[axis])]
        y *= mosaic.load_vector(span, axis, y.shape)
    return y
