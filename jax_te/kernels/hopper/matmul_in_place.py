"""The Hopper product of 16-bit matrices whose tiles TMA adds to a float32 total."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.lax import PrecisionLike

from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.main_loop import Epilogue, fp8_product
from jax_te.kernels.hopper.mosaic import Refs
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M, Tile, Tiling

_CHUNK = (WGMMA_M, 32)
_BUFFERS = 2  # for each warpgroup, so that it fills one while TMA reads the other


@functools.partial(jax.jit, static_argnames="precision")
def add_product(total: jax.Array, a: jax.Array, b: jax.Array, precision: PrecisionLike) -> jax.Array:
    """The products of 16-bit values are exact, so `precision` changes nothing."""
    tiling = Tiling()

    def add_tile(tile: Tile, ins: Refs, outs: Refs, smem: Refs) -> None:
        blocks = tile.accumulate()
        for number, (row, column) in enumerate(tiling.corners(_CHUNK[1])):
            buffer = smem["out"].at[tile.warpgroup, number % _BUFFERS]
            plgpu.wait_smem_to_gmem(_BUFFERS - 1, wait_read_only=True)
            buffer[...] = blocks[row // WGMMA_M][:, column : column + _CHUNK[1]]
            plgpu.commit_smem()
            window = pl.ds(tile.row + row, _CHUNK[0]), pl.ds(tile.column + column, _CHUNK[1])
            plgpu.copy_smem_to_gmem(buffer, outs["total"].at[window], reduction_op="add")

    epilogue = Epilogue(
        add_tile,
        inputs={},
        outputs={},
        scratch={"out": mosaic.shared_tile((CONSUMERS, _BUFFERS, *_CHUNK), jnp.float32)},
        scratch_bytes=CONSUMERS * _BUFFERS * _CHUNK[0] * _CHUNK[1] * 4,
        in_place={"total": total},
    )
    return fp8_product(a, b, epilogue, split=False, tiling=tiling, down_columns=True)["total"]
