"""The main loop that all Hopper products share. Each product brings its own epilogue.

The kernel is persistent: each multiprocessor works through output tiles. A producer warpgroup fills the stages of a
pipeline in shared memory by TMA, and two consumer warpgroups multiply. A cluster of two multiprocessors takes
neighbouring tiles, and loads the operand that they have in common once, by multicast.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices, ptx
from jax_te.kernels.hopper import accumulation, mosaic, tma
from jax_te.kernels.hopper.accumulation import SCALE_LAPS, Pipeline
from jax_te.kernels.hopper.mosaic import Allocation, Arrays, Refs, Shapes
from jax_te.kernels.hopper.tiling import CONSUMERS, TILE_K, WGMMA_M, BlockScales, Tile, TileScheduler, Tiling, WorkTile

Carried = TypeVar("Carried")
_SHARED_BYTES = 225 << 10
_MOST_STAGES = 8


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What a product does with each tile, and the arrays that this takes.

    Attributes:
      run: `run(tile, inputs, outputs, scratch)` calls `tile.accumulate()` and writes the result.
      inputs, outputs, scratch: Its own arrays, by name.
      scratch_bytes: The size of `scratch`. The pipeline takes the rest of shared memory.
      parts: The columns are cut into this many equal ranges, and a tile holds matching columns of each.
      amax: Whether `run` returns a magnitude for each thread. Their maxima are then a further output, "amax".
      is_light: Whether it leaves registers for a second loop, which takes one block of rows at the matrix's edge.
      is_wanted: Takes the inputs. Where it gives False, the kernel takes no tile.
      in_place: Further outputs, which start with these values.
    """

    run: Callable[[Tile, Refs, Refs, Refs], jax.Array | None]
    inputs: Arrays
    outputs: Shapes
    scratch: Mapping[str, Allocation]
    scratch_bytes: int
    parts: int = 1
    amax: bool = False
    is_light: bool = False
    is_wanted: Callable[[Refs], jax.Array] | None = None
    in_place: Arrays | None = None


def fp8_product(
    a: jax.Array,
    b: jax.Array,
    epilogue: Epilogue,
    *,
    split: bool,
    tiling: Tiling,
    block_scales: BlockScales | None = None,
    scheduler: TileScheduler | None = None,
    down_columns: bool = False,
) -> Arrays:
    """Run the `epilogue` on every tile of `a @ b.T`, and return its outputs.

    With `block_scales`, each step's sum is scaled before it joins the total. With `down_columns` the operands have 16
    bits, which the tensor cores can transpose, and the product is `a.T @ b`.
    """
    a_shape, b_shape = (x.shape[::-1] if down_columns else x.shape for x in (a, b))
    loop = _MainLoop(a_shape, b_shape, epilogue, split, tiling, block_scales, scheduler, down_columns)
    inputs = {"a": a, "b": b} | epilogue.inputs
    outputs = dict(epilogue.outputs)
    scratch = loop.barriers() | dict(epilogue.scratch)
    for name, size in (("a", tiling.rows), ("b", tiling.columns)):
        operand = inputs[name]
        if down_columns:
            scratch[name] = mosaic.shared_tile((loop.stages, loop.depth, size), operand.dtype)
        else:
            scratch[name] = tma.buffer_for(operand.shape, (loop.stages, size, loop.depth), operand.dtype)
    if block_scales:
        inputs |= {"a_scales": block_scales.a, "b_scales": block_scales.b}
        scratch["a_scales"] = plgpu.SMEM((SCALE_LAPS * loop.stages, tiling.rows), jnp.float32)
        scratch["b_scales"] = plgpu.SMEM((SCALE_LAPS * loop.stages, tiling.columns), jnp.float32)
    if epilogue.amax:
        outputs["amax"] = mosaic.floats(loop.workers, tiling.cluster_size, CONSUMERS)
        scratch["warp_amax"] = plgpu.SMEM((CONSUMERS, 4), jnp.float32)
    kernel = mosaic.kernel(
        "fp8_product",
        loop.body,
        outputs,
        scratch,
        blocks=loop.workers,
        warpgroups=CONSUMERS + 1,
        cluster=tiling.cluster_size,
        in_place=epilogue.in_place,
    )
    return kernel(inputs)


class _MainLoop:
    """The sizes of one product's kernel, and its body. A worker is a cluster, or a single multiprocessor."""

    def __init__(
        self,
        a_shape: tuple[int, ...],
        b_shape: tuple[int, ...],
        epilogue: Epilogue,
        split: bool,
        tiling: Tiling,
        block_scales: BlockScales | None,
        scheduler: TileScheduler | None,
        down_columns: bool,
    ) -> None:
        self.down_columns = down_columns
        self.depth = TILE_K // 2 if down_columns else TILE_K  # of a step, which has as many bytes either way
        self.epilogue = epilogue
        self.tiling = tiling
        self.block_scales = block_scales
        self.add_up = accumulation.split if split else accumulation.fast
        self.rows = a_shape[-2]
        self.part_width = b_shape[-2] // epilogue.parts
        self.own_rows = tiling.rows // CONSUMERS
        # In the last row of tiles, one consumer may have no rows, and the other only its first block.
        last_rows = self.rows % tiling.rows
        self.may_idle = 0 < last_rows <= self.own_rows or (scheduler is not None and scheduler.rows_vary)
        has_second_loop = epilogue.is_light and split and not block_scales
        self.has_short_edge = self.may_idle and has_second_loop and last_rows <= WGMMA_M < self.own_rows
        steps = pl.cdiv(a_shape[1], self.depth)
        self.scheduler = scheduler or TileScheduler(self.rows, b_shape[0], steps, tiling, epilogue.parts)
        self.workers = min(devices.multiprocessors() // tiling.cluster_size, self.scheduler.most_tiles)
        row_bytes = TILE_K + (SCALE_LAPS * 4 if block_scales else 0)
        stage_bytes = (tiling.rows + tiling.columns) * row_bytes
        self.stages = min(_MOST_STAGES, (_SHARED_BYTES - epilogue.scratch_bytes) // stage_bytes)

    def barriers(self) -> dict[str, Allocation]:
        copies = (1 + self.epilogue.parts) * (2 if self.block_scales else 1)
        full = plgpu.Barrier(num_arrivals=copies, num_barriers=self.stages)
        if not self.tiling.multicast:
            return {"full": full, "empty": plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=self.stages)}
        empty = plgpu.ClusterBarrier(collective_axes=("cluster",), num_arrivals=CONSUMERS, num_barriers=self.stages)
        return {"full": full, "empty": empty}

    def body(self, ins: Refs, outs: Refs, smem: Refs) -> None:
        warpgroup = jax.lax.axis_index("warpgroup")
        turns = self._turns(ins)
        has_column_scales = self.block_scales is not None and not self.block_scales.b_is_even

        @pl.when(warpgroup == CONSUMERS)
        def producer() -> None:
            plgpu.set_max_registers(24 if has_column_scales else 40, action="decrease")
            loaded, _ = self._for_each_tile(turns, ins, smem, functools.partial(self._load_tile, ins, smem), None)
            # The cluster's other multiprocessor signals into this one's memory, which has to outlive that.
            pl.loop(0, jnp.minimum(loaded, self.stages))(lambda stage: plgpu.barrier_wait(smem["empty"].at[stage]))

        @pl.when(warpgroup < CONSUMERS)
        def consumer() -> None:
            plgpu.set_max_registers(240 if has_column_scales else 232, action="increase")
            consume = functools.partial(self._consume, warpgroup, turns, ins, outs, smem)
            if "b_units" in ins:  # chosen for each tile, the two loops would spill
                jax.lax.cond(ins["b_units"][0] > 0, lambda: consume(True), lambda: consume(False))
            else:
                consume(False)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _turns(self, ins: Refs) -> "_Turns":
        worker = jax.lax.axis_index("block")
        whole, rest = mosaic.divide(jnp.int32(self.scheduler.count(ins)), self.workers)
        mirrored = self.workers - 1 - worker
        count = jnp.where(mirrored < rest, whole + 1, whole)
        if self.epilogue.is_wanted is not None:
            count = jnp.where(self.epilogue.is_wanted(ins), count, 0)
        return _Turns(count, whole, worker, mirrored)

    def _for_each_tile(
        self,
        turns: "_Turns",
        ins: Refs,
        smem: Refs,
        do: Callable[[WorkTile, Pipeline, Carried], Carried],
        carried: Carried,
    ) -> tuple[jax.Array, Carried]:
        """Run `do` on this worker's tiles. Returns the number of steps in all, and what the last tile handed on."""

        def next_tile(turn: jax.Array, state: tuple[jax.Array | None, Carried]) -> tuple[jax.Array | None, Carried]:
            steps_done, carried = state  # counted only if tiles differ in their steps
            is_forward = turn < turns.whole
            if self.scheduler.longest_first:  # back and forth, or one worker would get the longest tile of every turn
                is_forward = ((turns.whole - turn) & 1) == 1
            index = turn * self.workers + jnp.where(is_forward, turns.worker, turns.mirrored)
            work_tile = self.scheduler.work_tile(ins, index)
            first = turn * work_tile.steps if steps_done is None else steps_done
            pipeline = Pipeline(smem, self.stages, work_tile.steps, first, self.block_scales, self.down_columns)
            carried = do(work_tile, pipeline, carried)
            return None if steps_done is None else steps_done + work_tile.steps, carried

        start = jnp.int32(0) if self.scheduler.steps_vary else None
        steps_done, carried = jax.lax.fori_loop(0, turns.count, next_tile, (start, carried))
        return turns.count * self.scheduler.steps if steps_done is None else steps_done, carried

    def _load_tile(self, ins: Refs, smem: Refs, work_tile: WorkTile, pipeline: Pipeline, _: None) -> None:
        part_columns = self.tiling.columns // self.epilogue.parts

        @pl.loop(0, work_tile.steps)
        def one_step(step: jax.Array) -> None:
            stage = pipeline.stage(step)
            pl.when(pipeline.first + step >= self.stages)(lambda: plgpu.barrier_wait(pipeline.empty(stage)))

            def load(name: str, start: jax.Array, size: int, offset: int) -> None:
                leading, depth = work_tile.locate(name, step)
                terms = pl.ds(depth * self.depth, self.depth)
                if self.down_columns:
                    source = ins[name].at[terms, pl.ds(start, size)]
                    target = smem[name].at[stage]
                else:
                    source = ins[name].at[*leading, pl.ds(start, size), terms]
                    target = tma.for_copies(smem[name]).at[stage, pl.ds(offset, size)]
                together = "cluster" if self.tiling.multicast == name else None
                plgpu.copy_gmem_to_smem(source, target, pipeline.full(stage), collective_axes=together)
                if self.block_scales:
                    source = ins[f"{name}_scales"].at[*leading, depth, pl.ds(start, size)]
                    target = pipeline.scales(name, step).at[pl.ds(offset, size)]
                    plgpu.copy_gmem_to_smem(source, target, pipeline.full(stage))

            load("a", work_tile.row, self.tiling.rows, 0)
            for part in range(self.epilogue.parts):
                load("b", work_tile.column + part * self.part_width, part_columns, part * part_columns)

    def _consume(
        self, warpgroup: jax.Array, turns: "_Turns", ins: Refs, outs: Refs, smem: Refs, is_relative: bool
    ) -> None:
        """One consumer's share of all tiles. It carries each thread's amax along, if the epilogue gives one."""

        def one_tile(work_tile: WorkTile, pipeline: Pipeline, largest: jax.Array | None) -> jax.Array | None:
            accumulate = functools.partial(self._accumulate, warpgroup, work_tile, pipeline, ins, is_relative)
            row = work_tile.row + warpgroup * self.own_rows
            seen = self.epilogue.run(Tile(warpgroup, row, work_tile.column, accumulate, work_tile), ins, outs, smem)
            return None if largest is None or seen is None else jnp.maximum(largest, seen)

        def unless_idle(work_tile: WorkTile, pipeline: Pipeline, largest: jax.Array | None) -> jax.Array | None:
            """A warpgroup whose rows are all past the edge leaves the tensor cores to the other."""
            if work_tile.filled is None:
                is_idle = work_tile.row + warpgroup * self.own_rows >= self.rows
            else:
                is_idle = warpgroup * self.own_rows >= work_tile.filled
            pl.loop(0, jnp.where(is_idle, pipeline.steps, 0))(pipeline.skip)
            return jax.lax.cond(is_idle, lambda: largest, lambda: one_tile(work_tile, pipeline, largest))

        start = ptx.zeros() if self.epilogue.amax else None
        _, largest = self._for_each_tile(turns, ins, smem, unless_idle if self.may_idle else one_tile, start)
        if largest is not None:
            in_cluster = jax.lax.axis_index("cluster") if self.tiling.multicast else 0
            amax = ptx.warpgroup_max(largest, smem["warp_amax"].at[warpgroup])
            outs["amax"][turns.worker, in_cluster, warpgroup] = amax

    def _accumulate(
        self, warpgroup: jax.Array, work_tile: WorkTile, pipeline: Pipeline, ins: Refs, is_relative: bool
    ) -> list[jax.Array]:
        row = warpgroup * self.own_rows
        shape = (self.own_rows, self.tiling.columns)
        if is_relative:
            return accumulation.relative(pipeline, row, shape, ins["b_units"].at[pl.ds(work_tile.column, shape[1])])
        if self.block_scales:
            return accumulation.scaled(pipeline, row, shape)
        if not self.has_short_edge:
            return self.add_up(pipeline, row, shape)
        block = (WGMMA_M, self.tiling.columns)
        return jax.lax.cond(
            work_tile.row + WGMMA_M >= self.rows,
            lambda: [*self.add_up(pipeline, row, block), mosaic.zeros(block)],
            lambda: self.add_up(pipeline, row, shape),
        )


@dataclasses.dataclass(frozen=True)
class _Turns:
    """A worker's `count` of turns. In the first `whole` ones every worker takes a tile, in the order of `worker`.

    A last, partial turn goes in the `mirrored` order: to those that took the previous turn's last tiles, which may be
    half empty.
    """

    count: jax.Array
    whole: jax.Array
    worker: jax.Array
    mirrored: jax.Array
