"""The Hopper products of groups of rows. Which tiles there are, and how deep they run, is decided on the device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels import mosaic, platform, scale_tables, unaligned
from jax_te.kernels.groups import BLOCK, Groups, cut, running_total
from jax_te.kernels.mainloop import DEPTH, ROWS, Job, Schedule, Tile, Tiling, fp8_product
from jax_te.kernels.scale_tables import padded
from jax_te.quantize import QuantizedTensor


def _tiling(groups: int, rows: int, columns: int) -> Tiling:
    """For `groups` results of about `rows` by `columns`."""
    large = Tiling(256, 128, "a")
    fills_the_gpu = groups * rows * columns >= 0.7 * platform.multiprocessors() * large.rows * large.columns
    return large if fills_the_gpu and min(rows, columns) >= large.rows else Tiling(128, 128, None)


@dataclasses.dataclass(frozen=True)
class _RowTiles(Schedule):
    """Each group's rows, cut into tiles. The rows after the last group follow as tiles that only write zeros."""

    groups: int

    steps_vary: ClassVar = True

    def count(self, given: dict[str, Any]) -> Any:
        return given["tiles"][0] * self.grid[1]

    def job(self, given: dict[str, Any], index: jax.Array) -> Job:
        band, rest = mosaic.divide(index, self.tiling.band * self.grid[1])
        first = band * self.tiling.band
        height = jnp.minimum(given["tiles"][0] - first, self.tiling.band)
        tile = first + jax.lax.rem(rest, height)
        group, column = given["group"][tile], self.corner(0, jax.lax.div(rest, height))[1]
        expert = jnp.minimum(group, self.groups - 1)
        steps = jnp.where(group < self.groups, self.steps, 1)
        place = {"a": (), "b": (expert,)}
        return Job(given["a_row"][tile], column, steps, lambda name, step: (place[name], step), tile)


@dataclasses.dataclass(frozen=True)
class _GroupTiles(Schedule):
    """All tiles of each group's result in turn. Each step takes one of the group's blocks."""

    groups: int

    steps_vary: ClassVar = True

    @property
    def most_jobs(self) -> int:
        return self.groups * super().most_jobs

    def job(self, given: dict[str, Any], index: jax.Array) -> Job:
        group, within = mosaic.divide(index, super().most_jobs)
        first, (row, column, *_) = given["first_block"][group], super().job(given, within)
        return Job(row, column, given["block_count"][group], lambda _, step: ((first + step,), 0), group)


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
    count, rows, columns = len(groups.size), groups.rows, b.shape[1]
    tiling = tiling or _tiling(count, rows // count, columns)
    sizes = jnp.append(groups.size, rows - groups.size.sum())
    tiles = (sizes + tiling.rows - 1) // tiling.rows
    group, start, filled = cut(sizes, tiles, tiling.rows, rows // tiling.rows + count + 1)
    shift = jnp.append(groups.first_block * BLOCK, 0) - (running_total(sizes) - sizes)
    inputs = {"tiles": tiles.sum()[None], "group": group, "start": start, "filled": filled}
    inputs["a_row"] = jnp.where(group < count, start + shift[group], 0)
    if bias is not None:
        inputs["bias"] = padded(bias, tiling.span[1])

    stepwise = scale_tables.varies_with_depth(a) or scale_tables.varies_with_depth(b)
    a_table = scale_tables.table(a, stepwise).swapaxes(0, 1).reshape(-1, groups.blocks * BLOCK)
    a_table = jnp.pad(a_table, ((0, 0), (0, tiling.rows - BLOCK)))  # a tile may start at the last block
    scales = scale_tables.arrange(a_table, scale_tables.table(b, stepwise), b.block, tiling, stepwise)
    a_data = padded(a.data.reshape(groups.blocks * BLOCK, -1), DEPTH)
    a_data = jnp.pad(a_data, ((0, max(tiling.rows - len(a_data), 0)), (0, 0)))
    b_data = padded(b.data, tiling.columns, DEPTH)

    def send(tile: Tile, given: dict[str, Any], buffer: Any, target: Any, row: jax.Array, span: Any) -> None:
        skipped, index = row - tile.job.row, tile.job.index

        @pl.when(given["group"][index] == count)
        def _() -> None:
            buffer[...] = plgpu.layout_cast(jnp.zeros(buffer.shape, dtype), mosaic.WGMMA)

        plgpu.commit_smem()
        unaligned.send_rows(buffer, target, given["start"][index] + skipped, given["filled"][index] - skipped, span)

    schedule = _RowTiles(len(group) * tiling.rows, columns, a_data.shape[1] // DEPTH, tiling, 1, count)
    result = jax.ShapeDtypeStruct((max(rows, ROWS), b_data.shape[1]), dtype)
    return _product(a_data, b_data, scales, schedule, inputs, result, split, send)[:rows, :columns]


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
    count, rows, columns = len(groups.size), a.shape[1], b.shape[1]
    tiling = tiling or _tiling(count, rows, columns)
    tables = [scale_tables.table(operand, stepwise=False) for operand in (a, b)]  # a block is one step deep
    scales = scale_tables.arrange(tables[0], tables[1], b.block, tiling, block_scales)
    a_data, b_data = padded(a.data, ROWS, DEPTH), padded(b.data, tiling.columns, DEPTH)

    def send(tile: Tile, _: dict[str, Any], buffer: Any, target: Any, row: jax.Array, span: Any) -> None:
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, target.at[tile.job.index, pl.ds(row, ROWS), span])

    a_data = jnp.pad(a_data, ((0, 0), (0, max(tiling.rows - a_data.shape[1], 0)), (0, 0)))
    inputs = {"first_block": groups.first_block, "block_count": groups.block_count}
    schedule = _GroupTiles(rows, columns, 1, tiling, 1, count)
    result = jax.ShapeDtypeStruct((count, a_data.shape[1], b_data.shape[1]), dtype)
    return _product(a_data, b_data, scales, schedule, inputs, result, split, send)[:, :rows, :columns]


def _product(
    a: jax.Array,
    b: jax.Array,
    scales: tuple[Any, dict[str, jax.Array]],
    schedule: Schedule,
    inputs: dict[str, jax.Array],
    result: jax.ShapeDtypeStruct,
    split: bool,
    send: Callable[..., None],
) -> jax.Array:
    """Scale each chunk of each tile, add the bias if `inputs` has one, and `send` it from shared memory."""
    (block_scales, scale_inputs), tiling = scales, schedule.tiling
    chunk = (ROWS, unaligned.ROW_BYTES // result.dtype.itemsize)
    buffers = 1 if block_scales else 2  # block scales take the room of the second

    def epilogue(tile: Tile, given: dict[str, Any], made: dict[str, Any], shared: dict[str, Any]) -> None:
        blocks = tile.accumulate()
        for index, (row, column) in enumerate(tiling.corners(chunk[1])):
            y, span = blocks[row // ROWS][:, column : column + chunk[1]], pl.ds(tile.column + column, chunk[1])
            if not block_scales:
                y = scale_tables.scaled(y, tile, given, row, column)
            if "bias" in given:
                y += mosaic.load_vector(given["bias"].at[*tile.job.locate("b", 0)[0], span], 1, chunk)
            buffer = shared["y"].at[tile.warpgroup, index % buffers]
            plgpu.wait_smem_to_gmem(buffers - 1, wait_read_only=True)
            buffer[...] = y.astype(result.dtype)
            send(tile, given, buffer, made["y"], tile.row + row, span)

    return fp8_product(
        a,
        b,
        split=split,
        tiling=tiling,
        epilogue=epilogue,
        inputs=inputs | scale_inputs,
        outputs={"y": result},
        scratch={"y": unaligned.shared_rows((2, buffers, *chunk), result.dtype)},
        scratch_bytes=2 * buffers * ROWS * unaligned.ROW_BYTES,
        block_scales=block_scales,
        schedule=schedule,
    )["y"]
