"""The Hopper products of groups of rows. Which tiles there are, and how deep they run, is decided on the device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices
from jax_te.backend.ptx import Ref
from jax_te.kernels.groups import BLOCK, Groups, cut, running_total
from jax_te.kernels.hopper import mosaic, scale_tables, tma
from jax_te.kernels.hopper.main_loop import Epilogue, fp8_product
from jax_te.kernels.hopper.mosaic import Arrays, Index, Refs
from jax_te.kernels.hopper.tiling import CONSUMERS, TILE_K, WGMMA_M, BlockScales, Tile, TileScheduler, Tiling, WorkTile
from jax_te.quantization.blocks import padded
from jax_te.quantization.tensor import QuantizedTensor

# A tile's fields lie side by side, so that the first read of one brings the others into the cache.
_GROUP, _A_ROW, _START, _FILLED = range(4)


class _Chunk(NamedTuple):
    """Results in shared memory, their first row among those of their warpgroup, and their columns in the matrix."""

    buffer: Ref
    row: int
    span: pl.Slice


def _tiling(groups: int, rows: int, columns: int) -> Tiling:
    """For `groups` results of about `rows` by `columns`."""
    is_paired = pl.cdiv(columns, 128) % 2 == 0  # or half of the last cluster would multiply zeros
    large = Tiling(256, 128, "a" if is_paired else None)
    fills_the_gpu = groups * rows * columns >= 0.7 * devices.multiprocessors() * large.rows * large.columns
    return large if fills_the_gpu and min(rows, columns) >= large.rows else Tiling(128, 128, None)


@dataclasses.dataclass(frozen=True)
class _RowTiles(TileScheduler):
    """Each group's rows, cut into tiles. The rows after the last group follow as tiles that only write zeros."""

    groups: int

    steps_vary: ClassVar = True
    rows_vary: ClassVar = True

    def count(self, ins: Refs) -> Index:
        return ins["tiles"][0] * self.grid[1]

    def work_tile(self, ins: Refs, index: jax.Array) -> WorkTile:
        tile, j = self.place(index, ins["tiles"][0])
        group, a_row, filled = (ins["table"][tile, field] for field in (_GROUP, _A_ROW, _FILLED))
        _, column = self.corner(tile, j)
        expert = jnp.minimum(group, self.groups - 1)
        steps = jnp.where(group < self.groups, self.steps, 1)
        place = {"a": (), "b": (expert,)}
        return WorkTile(a_row, column, steps, lambda name, step: (place[name], step), tile, filled)


@dataclasses.dataclass(frozen=True)
class _GroupTiles(TileScheduler):
    """All tiles of each group's result in turn, from the largest group. Each step takes one of the group's blocks."""

    groups: int

    steps_vary: ClassVar = True
    longest_first: ClassVar = True

    @property
    def most_tiles(self) -> int:
        return self.groups * super().most_tiles

    def work_tile(self, ins: Refs, index: jax.Array) -> WorkTile:
        rank, within = mosaic.divide(index, super().most_tiles)
        group, first, steps = (ins["table"][rank, field] for field in range(3))
        tile = super().work_tile(ins, within)
        return WorkTile(tile.row, tile.column, steps, lambda _, step: ((first + step,), 0), group)


@functools.partial(jax.jit, static_argnames=("dtype", "split", "tiling"))
def by_rows(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    groups: Groups,
    *,
    dtype: jnp.dtype,
    split: bool,
    tiling: Tiling | None = None,
) -> jax.Array:
    count, columns, _ = b.shape
    rows = groups.rows
    tiling = tiling or _tiling(count, rows // count, columns)
    sizes = jnp.append(groups.size, rows - groups.size.sum())
    tiles = (sizes + tiling.rows - 1) // tiling.rows
    group, start, filled = cut(sizes, tiles, tiling.rows, rows // tiling.rows + count + 1)
    shift = jnp.append(groups.first_block * BLOCK, 0) - (running_total(sizes) - sizes)
    a_row = jnp.where(group < count, start + shift[group], 0)
    inputs = {"tiles": tiles.sum()[None], "table": jnp.stack([group, a_row, start, filled], axis=1)}
    if bias is not None:
        inputs["bias"] = padded(bias, tiling.span[1])

    stepwise = a.varies_with_depth or b.varies_with_depth
    a_table = scale_tables.table(a, stepwise).swapaxes(0, 1).reshape(-1, groups.blocks * BLOCK)
    a_table = jnp.pad(a_table, ((0, 0), (0, tiling.rows - BLOCK)))  # a tile may start at the last block
    scales = scale_tables.arrange(a_table, scale_tables.table(b, stepwise), b.block, tiling, stepwise)
    a_data = _at_least(a.data.reshape(groups.blocks * BLOCK, -1), tiling.rows)
    b_data = _at_least(b.data, tiling.columns)

    def tma_store(tile: Tile, ins: Refs, chunks: Sequence[_Chunk], target: Ref) -> None:
        entry = ins["table"].at[tile.work_tile.number]
        skipped = tile.row - tile.work_tile.row
        first = entry[_START] + skipped
        filled = entry[_FILLED] - skipped

        @pl.when(entry[_GROUP] == count)
        def _() -> None:
            for chunk in chunks:
                chunk.buffer[...] = mosaic.zeros(chunk.buffer.shape, dtype)

        def whole() -> None:
            for buffer, row, span in chunks:
                plgpu.copy_smem_to_gmem(buffer, target.at[pl.ds(first + row, WGMMA_M), span], commit_group=False)

        def in_part() -> None:
            for buffer, row, span in chunks:
                tma.store_rows(buffer, target, first + row, filled - row, span)

        plgpu.commit_smem()
        jax.lax.cond(filled >= chunks[-1].row + WGMMA_M, whole, in_part)

    scheduler = _RowTiles(len(group) * tiling.rows, columns, pl.cdiv(a_data.shape[1], TILE_K), tiling, 1, count)
    result = jax.ShapeDtypeStruct((max(rows, WGMMA_M), b_data.shape[1]), dtype)
    return _product(a_data, b_data, scales, scheduler, inputs, result, split, tma_store)[:rows, :columns]


@functools.partial(jax.jit, static_argnames=("dtype", "split", "block_scales", "tiling"))
def by_groups(
    a: QuantizedTensor,
    b: QuantizedTensor,
    groups: Groups,
    *,
    dtype: jnp.dtype,
    split: bool,
    block_scales: bool,
    tiling: Tiling | None = None,
) -> jax.Array:
    count = len(groups.size)
    rows = a.shape[1]
    columns = b.shape[1]
    tiling = tiling or _tiling(count, rows, columns)
    tables = [scale_tables.table(operand, stepwise=False) for operand in (a, b)]  # a block is one step deep
    scales = scale_tables.arrange(tables[0], tables[1], b.block, tiling, block_scales)
    a_data = _at_least(a.data, tiling.rows)
    b_data = _at_least(b.data, tiling.columns)

    def tma_store(tile: Tile, _: Refs, chunks: Sequence[_Chunk], target: Ref) -> None:
        plgpu.commit_smem()
        for buffer, row, span in chunks:
            window = target.at[tile.work_tile.number, pl.ds(tile.row + row, WGMMA_M), span]
            plgpu.copy_smem_to_gmem(buffer, window, commit_group=False)

    order = _largest_first(groups.block_count)
    inputs = {"table": jnp.stack([order, groups.first_block[order], groups.block_count[order]], axis=1)}
    scheduler = _GroupTiles(rows, columns, 1, tiling, 1, count)
    result = jax.ShapeDtypeStruct((count, a_data.shape[1], b_data.shape[1]), dtype)
    return _product(a_data, b_data, scales, scheduler, inputs, result, split, tma_store)[:, :rows, :columns]


def _largest_first(sizes: jax.Array) -> jax.Array:
    """`argsort(-sizes)` of a short vector, in a form that fuses with its neighbours."""
    index = jnp.arange(len(sizes), dtype=jnp.int32)
    is_ahead = jnp.where(sizes[None] == sizes[:, None], index[None] < index[:, None], sizes[None] > sizes[:, None])
    rank = is_ahead.sum(axis=1, dtype=jnp.int32)
    return jnp.where(rank[None] == index[:, None], index[None], 0).sum(axis=1, dtype=jnp.int32)


def _at_least(data: jax.Array, rows: int) -> jax.Array:
    """An operand of a tile or more, with sides in multiples of 64. TMA stops at an edge, so most take no copy."""
    data = padded(data, WGMMA_M, WGMMA_M)
    missing = [max(wanted - size, 0) for wanted, size in zip((rows, TILE_K), data.shape[-2:], strict=True)]
    return jnp.pad(data, [(0, 0)] * (data.ndim - 2) + [(0, count) for count in missing])


def _product(
    a: jax.Array,
    b: jax.Array,
    scales: tuple[BlockScales | None, Arrays],
    scheduler: TileScheduler,
    inputs: Arrays,
    result: jax.ShapeDtypeStruct,
    split: bool,
    tma_store: Callable[..., None],
) -> jax.Array:
    """Scale each chunk of each tile, add any bias in `inputs`, and have `tma_store` send them from shared memory."""
    block_scales, scale_inputs = scales
    tiling = scheduler.tiling
    chunk = (WGMMA_M, tma.ROW_BYTES // result.dtype.itemsize)
    corners = tiling.corners(chunk[1])
    # With block scales, a second buffer costs a stage of the pipeline, and that stage has room for two more.
    buffers = min(4 if block_scales else 2, len(corners))
    # Chunks leave in batches, because each batch costs two barriers and a fence while the tensor cores are idle.
    batch = buffers if buffers == len(corners) else buffers // 2

    def values(tile: Tile, ins: Refs, blocks: Sequence[jax.Array], row: int, column: int) -> jax.Array:
        y = blocks[row // WGMMA_M][:, column : column + chunk[1]]
        if not block_scales:
            y = scale_tables.scaled(y, tile, ins, row, column)
        if "bias" in ins:
            span = pl.ds(tile.column + column, chunk[1])
            y += mosaic.load_vector(ins["bias"].at[*tile.work_tile.locate("b", 0)[0], span], 1, chunk)
        return y.astype(result.dtype)

    def write_tile(tile: Tile, ins: Refs, outs: Refs, smem: Refs) -> None:
        blocks = tile.accumulate()
        for first in range(0, len(corners), batch):
            plgpu.wait_smem_to_gmem(buffers // batch - 1, wait_read_only=True)
            chunks = []
            for index, (row, column) in enumerate(corners[first : first + batch], first):
                buffer = smem["y"].at[tile.warpgroup, index % buffers]
                buffer[...] = values(tile, ins, blocks, row, column)
                chunks.append(_Chunk(buffer, row, pl.Slice(tile.column + column, chunk[1])))
            tma_store(tile, ins, chunks, outs["y"])
            plgpu.commit_smem_to_gmem_group()

    epilogue = Epilogue(
        write_tile,
        inputs=inputs | scale_inputs,
        outputs={"y": result},
        scratch={"y": tma.shared_rows((CONSUMERS, buffers, *chunk), result.dtype)},
        scratch_bytes=CONSUMERS * buffers * WGMMA_M * tma.ROW_BYTES,
    )
    return fp8_product(a, b, epilogue, split=split, tiling=tiling, block_scales=block_scales, scheduler=scheduler)["y"]
