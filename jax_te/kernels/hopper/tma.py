"""TMA copies between global and shared memory that start at any row, and stores that end at any row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

ROW_BYTES = 128


def shared_rows(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Like `mosaic.shared_tile`, whose copies move 8 rows at a time. Rows of `ROW_BYTES` avoid bank conflicts."""
    swizzled = shape[-1] * jnp.dtype(dtype).itemsize == ROW_BYTES
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.SwizzleTransform(ROW_BYTES),) if swizzled else ())


def store_rows(buffer: Any, target: Any, row: jax.Array, count: jax.Array, columns: Any) -> None:
    """Copy the first `count` rows of `buffer`, as one group. A copy's size is fixed, so each bit takes one."""
    height = buffer.shape[0]

    def tma_store(start: Any, size: int, wanted: Any = None) -> None:
        source, window = buffer.at[pl.ds(start, size)], target.at[pl.ds(row + start, size), columns]
        plgpu.copy_smem_to_gmem(source, window, predicate=wanted, commit_group=False)

    tma_store(0, height, count >= height)

    @pl.when((count > 0) & (count < height))
    def _() -> None:
        for size in (height >> shift for shift in range(1, height.bit_length())):
            tma_store(count & -(2 * size), size, count & size != 0)

    plgpu.commit_smem_to_gmem_group()
