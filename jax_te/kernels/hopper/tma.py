"""TMA copies between global and shared memory for matrices of any size, and copies that start or end at any row."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_te.backend.ptx import Ref, tile_transforms
from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.mosaic import Allocation, Index

ROW_BYTES = 128


def buffer_for(matrix: tuple[int, ...], shape: tuple[int, ...], dtype: DTypeLike) -> Allocation:
    """A `mosaic.shared_tile` for windows of a matrix of that shape. Use it through `for_threads` and `for_copies`.

    A tiled copy needs a matrix of whole tiles. An untiled one stops at any edge, and fills what lies beyond with
    zeros. If the buffer is one swizzle wide, both leave the same bytes in the same places. In a matrix that is one tile
    wide, Mosaic drops a tiled copy's column, so one beyond the edge would land on the matrix.
    """
    tiled = mosaic.shared_tile(shape, dtype)
    tiling, swizzle = tile_transforms(shape[-1], dtype)
    is_whole = all(size % step == 0 for size, step in zip(matrix[-2:], tiling.tiling, strict=True))
    if is_whole and not matrix[-1] == shape[-1] == tiling.tiling[1]:
        return tiled
    assert shape[-1] == tiling.tiling[1]
    return {"views": plgpu.RefUnion(tiled, plgpu.SMEM(shape, dtype, transforms=(swizzle,)))}


def for_threads(buffer: Ref) -> Ref:
    return buffer["views"][0] if isinstance(buffer, dict) else buffer


def for_copies(buffer: Ref) -> Ref:
    return buffer["views"][1] if isinstance(buffer, dict) else buffer


def shared_rows(shape: tuple[int, ...], dtype: DTypeLike) -> Allocation:
    """Like `mosaic.shared_tile`, whose copies move 8 rows at a time. Rows of `ROW_BYTES` avoid bank conflicts."""
    swizzled = shape[-1] * jnp.dtype(dtype).itemsize == ROW_BYTES
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.SwizzleTransform(ROW_BYTES),) if swizzled else ())


def store_rows(buffer: Ref, target: Ref, row: jax.Array, count: jax.Array, columns: pl.Slice) -> None:
    """Copy the first `count` rows of `buffer`, in the open group. A copy's size is fixed, so each bit takes one."""
    height = buffer.shape[0]

    def tma_store(start: Index, size: int, wanted: jax.Array) -> None:
        source = buffer.at[pl.ds(start, size)]
        window = target.at[pl.ds(row + start, size), columns]
        plgpu.copy_smem_to_gmem(source, window, predicate=wanted, commit_group=False)

    tma_store(0, height, count >= height)

    @pl.when((count > 0) & (count < height))
    def _() -> None:
        for size in (height >> shift for shift in range(1, height.bit_length())):
            tma_store(count & -(2 * size), size, count & size != 0)
