"""The Hopper FP8 product with the plain epilogue: scales, a bias, dropout and a residual, and one rounding."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend.ptx import Ref
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.hopper import low_rank_term, mosaic, tma
from jax_te.kernels.hopper.main_loop import Epilogue, fp8_product
from jax_te.kernels.hopper.mosaic import Refs
from jax_te.kernels.hopper.prologue import dropped
from jax_te.kernels.hopper.scale_tables import ScaledProduct, kind_of_loop
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M, Tile, Tiling, choose_tiling
from jax_te.kernels.pending import LowRankTerm, PendingMatmul
from jax_te.kernels.steps import BoundStep
from jax_te.quantization.blocks import padded
from jax_te.quantization.tensor import QuantizedTensor

_BUFFERS = 2  # each consumer fills these in turn, a chunk of its tile at a time


def with_dropout(dropout: BoundStep, product: PendingMatmul) -> jax.Array:
    operands = product.a, product.b, product.bias, product.addend
    return matmul(*operands, dtype=product.dtype, split=product.split, dropout=dropout)


def with_low_rank(product: PendingMatmul) -> jax.Array:
    operands = product.a, product.b, product.bias, product.addend
    return matmul(*operands, dtype=product.dtype, split=product.split, low_rank=product.low_rank)


@functools.partial(jax.jit, static_argnames=("dtype", "split", "tiling"))
def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: jnp.dtype,
    split: bool,
    dropout: BoundStep | None = None,
    low_rank: LowRankTerm | None = None,
    tiling: Tiling | None = None,
) -> jax.Array:
    rows, depth = a.shape
    columns = b.shape[0]
    loop = kind_of_loop(a, b, split)
    tiling = tiling or choose_tiling(rows, columns, depth, loop, lambda tiling: low_rank_term.fits(low_rank, tiling))
    product = ScaledProduct(a, b, bias, tiling)
    output = jax.ShapeDtypeStruct((len(product.a), len(product.b)), dtype)
    row_bytes = 64 if product.block_scales else 128  # block scales need some of the room
    chunk = (WGMMA_M, row_bytes // dtype.itemsize)
    corners = tiling.corners(chunk[1])
    inputs = dict(product.inputs)
    scratch = {"y": tma.buffer_for(output.shape, (CONSUMERS, _BUFFERS, *chunk), dtype)}
    if dropout is not None:
        inputs["seeds"] = padded(dropout.params[0], tiling.span[0])
    if low_rank is not None:
        inputs |= low_rank_term.inputs(low_rank, tiling)
        scratch |= low_rank_term.scratch(tiling)
    if addend is not None:
        inputs["addend"] = padded(addend.astype(dtype), 8)
        scratch["added"] = plgpu.Barrier(num_barriers=CONSUMERS * _BUFFERS)

    def write_tile(tile: Tile, ins: Refs, outs: Refs, smem: Refs) -> None:
        """The addend arrives in the buffer from which the result then leaves."""
        windows = [(pl.ds(tile.row + row, chunk[0]), pl.ds(tile.column + column, chunk[1])) for row, column in corners]

        def for_copies(index: int) -> Ref:
            return tma.for_copies(smem["y"]).at[tile.warpgroup, index % _BUFFERS]

        def arrival(index: int) -> Ref:
            return smem["added"].at[_BUFFERS * tile.warpgroup + index % _BUFFERS]

        def fetch_addend(index: int) -> None:
            plgpu.copy_gmem_to_smem(ins["addend"].at[windows[index]], for_copies(index), arrival(index))

        def accumulate() -> low_rank_term.Chunks:
            return product.chunks(tile.accumulate(), tile, ins, chunk[1])

        first_chunks = range(0 if addend is None else min(_BUFFERS, len(corners)))
        early = first_chunks if low_rank is None else ()  # an adapter's factor needs the buffers first
        if addend is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for index, window in enumerate(windows):
                if index in early:
                    fetch_addend(index)
                else:
                    plgpu.async_prefetch(ins["addend"].at[window])
        if low_rank is None:
            chunk_at = accumulate()
        else:
            chunk_at = low_rank_term.added(accumulate, tiling, tile, ins, smem, smem["y"])
            for index in first_chunks:
                fetch_addend(index)
        for index, (row, column) in enumerate(corners):
            buffer = tma.for_threads(smem["y"]).at[tile.warpgroup, index % _BUFFERS]
            y = chunk_at(row, column)
            if dropout is not None:
                assert isinstance(dropout.step, Dropout)
                seeds = mosaic.load_vector(ins["seeds"].at[windows[index][0]], 0, chunk)
                (y,) = dropped(dropout.step.rate, y, seeds, mosaic.indices(tile.column + column, chunk, 1))
            if addend is None:
                plgpu.wait_smem_to_gmem(min(1, len(corners) - 1), wait_read_only=True)
            else:
                plgpu.barrier_wait(arrival(index))
                y += mosaic.load_tile(buffer)
            buffer[...] = y.astype(dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(for_copies(index), outs["y"].at[windows[index]])
            if addend is not None and index + _BUFFERS < len(corners):
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                fetch_addend(index + _BUFFERS)

    scratch_bytes = CONSUMERS * _BUFFERS * WGMMA_M * row_bytes
    is_light = product.is_per_tensor and low_rank is None
    epilogue = Epilogue(write_tile, inputs, {"y": output}, scratch, scratch_bytes, is_light=is_light)
    outs = fp8_product(product.a, product.b, epilogue, split=split, tiling=tiling, block_scales=product.block_scales)
    return outs["y"][:rows, :columns]
