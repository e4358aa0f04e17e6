"""An adapter's term, which the tensor cores add to a tile in its product's epilogue."""

from collections.abc import Callable

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import wgmma
from jax_te.kernels.hopper import mosaic, tma
from jax_te.kernels.hopper.mosaic import Allocation, Arrays, Refs
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M, Tile, Tiling
from jax_te.kernels.pending import LowRankTerm
from jax_te.quantization.blocks import padded

Chunks = Callable[[int, int], jax.Array]  # from a corner of a warpgroup's part of a tile to the chunk there
_WIDTH = 64  # of a chunk


def fits(term: LowRankTerm | None, tiling: Tiling) -> bool:
    """The pipeline leaves no room, so the second factor borrows the two buffers from which a tile leaves."""
    return term is None or tiling.columns <= 2 * _WIDTH


def inputs(term: LowRankTerm, tiling: Tiling) -> Arrays:
    """The second factor is at least two chunks wide, so that TMA takes it as it takes the result."""
    return {"hidden": padded(term.hidden, tiling.span[0], 16), "factor": padded(term.factor, 16, 2 * _WIDTH)}


def scratch(tiling: Tiling) -> dict[str, Allocation]:
    return {"has_factor": plgpu.Barrier(num_arrivals=tiling.columns // _WIDTH, num_barriers=CONSUMERS)}


def added(
    accumulate: Callable[[], Chunks], tiling: Tiling, tile: Tile, ins: Refs, smem: Refs, buffers: Allocation
) -> Chunks:
    """The chunks that `accumulate` gives, plus the term. The warpgroup's `buffers` are free again afterwards."""
    rank = ins["factor"].shape[0]
    arrival = smem["has_factor"].at[tile.warpgroup]
    corners = tiling.corners(_WIDTH)
    columns = range(0, tiling.columns, _WIDTH)
    # If the first buffer has room for all, the product need not wait for the last tile to leave the second.
    fits_the_first = len(columns) * rank <= WGMMA_M and len(corners) % 2 == 0
    places = [(0, number * rank) if fits_the_first else (number, 0) for number in range(len(columns))]
    factors = {
        column: tma.for_threads(buffers).at[tile.warpgroup, buffer, pl.ds(row, rank)]
        for column, (buffer, row) in zip(columns, places, strict=True)
    }
    plgpu.wait_smem_to_gmem(int(fits_the_first), wait_read_only=True)
    for column, buffer in factors.items():
        plgpu.copy_gmem_to_smem(ins["factor"].at[:, pl.ds(tile.column + column, _WIDTH)], buffer, arrival)
    rows = sorted({row for row, _ in corners})
    hidden = {row: mosaic.load(ins["hidden"].at[pl.ds(tile.row + row, WGMMA_M)], mosaic.WGMMA) for row in rows}
    chunk_at = accumulate()
    chunks = [jax.lax.optimization_barrier(chunk_at(*corner)) for corner in corners]
    plgpu.barrier_wait(arrival)
    started = [
        wgmma.start(hidden[row], wgmma.Shared(factors[column]), chunk)
        for (row, column), chunk in zip(corners, chunks, strict=True)
    ]
    sums = {corner: wgmma.finish(product, later=0) for corner, product in zip(corners, started, strict=True)}
    plgpu.commit_smem()  # every warp has read the factor
    return lambda row, column: sums[row, column]
