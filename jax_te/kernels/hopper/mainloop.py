"""The main loop of every Hopper FP8 product. Each product brings its own epilogue.

The kernel is persistent: each multiprocessor works through output tiles. A producer warpgroup fills the stages of a
pipeline in shared memory by TMA, and two consumer warpgroups multiply. A cluster of two multiprocessors takes
neighbouring tiles, and loads the operand that they have in common once, by multicast.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices
from jax_te.kernels.hopper import mosaic, ptx, tma
from jax_te.kernels.hopper.accumulation import (
    SCALE_LAPS,
    Pipeline,
    accumulate_fast,
    accumulate_relative,
    accumulate_split,
    zeros,
)
from jax_te.kernels.hopper.tiling import (
    CONSUMERS,
    TILE_K,
    WGMMA_M,
    BlockScales,
    Tile,
    TileScheduler,
    Tiling,
    WorkTile,
)

_SHARED_BYTES = 225 << 10


def fp8_product(
    a: jax.Array,
    b: jax.Array,
    *,
    split: bool,
    tiling: Tiling,
    epilogue: Callable[..., jax.Array | None],
    inputs: dict[str, jax.Array],
    outputs: dict[str, Any],
    scratch: dict[str, Any],
    scratch_bytes: int,
    parts: int = 1,
    amax: bool = False,
    block_scales: BlockScales | None = None,
    scheduler: TileScheduler | None = None,
    has_light_epilogue: bool = False,
) -> dict[str, jax.Array]:
    """Run `epilogue(tile, inputs, outputs, scratch)` on every tile of `a @ b.T`.

    With `parts`, the columns are cut into that many equal ranges, and a tile holds matching columns of each. With
    `amax`, the epilogue returns a magnitude for each thread, and their running maxima are a further output. With
    `block_scales`, each step's sum is scaled before it joins the total. `has_light_epilogue` says that there are
    registers for a second loop, which takes only one block of rows at the matrix's edge.
    """
    width, part_columns, cluster_size = b.shape[-2] // parts, tiling.columns // parts, tiling.cluster_size
    own_rows = tiling.rows // CONSUMERS
    may_idle = scheduler is None and 0 < len(a) % tiling.rows <= own_rows
    has_short_edge = (
        may_idle and has_light_epilogue and split and not block_scales and len(a) % tiling.rows <= WGMMA_M < own_rows
    )
    scheduler = scheduler or TileScheduler(len(a), len(b), pl.cdiv(a.shape[1], TILE_K), tiling, parts)
    workers = min(devices.multiprocessors() // cluster_size, scheduler.most_tiles)
    row_bytes = TILE_K + (SCALE_LAPS * 4 if block_scales else 0)
    stages = min(8, (_SHARED_BYTES - scratch_bytes) // ((tiling.rows + tiling.columns) * row_bytes))
    registers = (24, 240) if block_scales and not block_scales.b_is_even else (40, 232)  # producer, consumers

    def body(ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> None:
        warpgroup, worker = jax.lax.axis_index("warpgroup"), jax.lax.axis_index("worker")
        # A last, partial turn goes to the workers that took the previous turn's last tiles, which may be half empty.
        (whole_turns, rest), mirrored = mosaic.divide(jnp.int32(scheduler.count(ins)), workers), workers - 1 - worker
        count = jnp.where(mirrored < rest, whole_turns + 1, whole_turns)

        def work(do: Callable[[WorkTile, Pipeline, Any], Any], carried: Any) -> tuple[Any, Any]:
            """Run this worker's tiles. Returns the number of steps in all, and what the last tile handed on."""

            def next_tile(turn: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
                index = turn * workers + jnp.where(turn < whole_turns, worker, mirrored)
                (done, carried), work_tile = state, scheduler.work_tile(ins, index)
                first = turn * work_tile.steps if done is None else done
                pipeline = Pipeline(smem, stages, work_tile.steps, first, block_scales)
                return None if done is None else done + work_tile.steps, do(work_tile, pipeline, carried)

            start = jnp.int32(0) if scheduler.steps_vary else None
            done, carried = jax.lax.fori_loop(0, count, next_tile, (start, carried))
            return count * scheduler.steps if done is None else done, carried

        @pl.when(warpgroup == CONSUMERS)
        def producer() -> None:
            plgpu.set_max_registers(registers[0], action="decrease")

            def load_tile(work_tile: WorkTile, pipeline: Pipeline, _: None) -> None:
                @pl.loop(0, work_tile.steps)
                def one_step(step: jax.Array) -> None:
                    stage = pipeline.stage(step)
                    pl.when(pipeline.first + step >= stages)(lambda: plgpu.barrier_wait(pipeline.empty.at[stage]))

                    def load(name: str, start: jax.Array, size: int, offset: int) -> None:
                        leading, depth = work_tile.locate(name, step)
                        source = ins[name].at[*leading, pl.ds(start, size), pl.ds(depth * TILE_K, TILE_K)]
                        target = tma.for_copies(smem[name]).at[stage, pl.ds(offset, size)]
                        together = "cluster" if tiling.multicast == name else None
                        plgpu.copy_gmem_to_smem(source, target, pipeline.full.at[stage], collective_axes=together)
                        if block_scales:
                            source = ins[f"{name}_scales"].at[*leading, depth, pl.ds(start, size)]
                            target = pipeline.scales(name, step).at[pl.ds(offset, size)]
                            plgpu.copy_gmem_to_smem(source, target, pipeline.full.at[stage])

                    load("a", work_tile.row, tiling.rows, 0)
                    for part in range(parts):
                        load("b", work_tile.column + part * width, part_columns, part * part_columns)

            loaded = work(load_tile, None)[0]
            # The cluster's other multiprocessor signals into this one's memory, which has to outlive that.
            pl.loop(0, jnp.minimum(loaded, stages))(lambda stage: plgpu.barrier_wait(smem["empty"].at[stage]))

        def consume(is_relative: bool) -> None:
            def accumulate(work_tile: WorkTile, pipeline: Pipeline) -> list[jax.Array]:
                rule = accumulate_split if split or block_scales else accumulate_fast
                row, shape, block = warpgroup * own_rows, (own_rows, tiling.columns), (WGMMA_M, tiling.columns)
                if is_relative:
                    return accumulate_relative(
                        pipeline, row, shape, ins["b_units"].at[pl.ds(work_tile.column, shape[1])]
                    )
                whole = functools.partial(rule, pipeline, row, shape)
                if not has_short_edge:
                    return whole()
                return jax.lax.cond(
                    work_tile.row + WGMMA_M >= len(a), lambda: [*rule(pipeline, row, block), zeros(block)], whole
                )

            def one_tile(work_tile: WorkTile, pipeline: Pipeline, largest: list[jax.Array]) -> list[jax.Array]:
                run = functools.partial(accumulate, work_tile, pipeline)
                tile = Tile(warpgroup, work_tile.row + warpgroup * own_rows, work_tile.column, run, work_tile)
                seen = epilogue(tile, ins, outs, smem)
                return [] if seen is None else [jnp.maximum(largest[0], seen)]

            def unless_idle(work_tile: WorkTile, pipeline: Pipeline, largest: list[jax.Array]) -> list[jax.Array]:
                """A warpgroup whose rows are all past the edge leaves the tensor cores to the other."""
                is_idle = work_tile.row + warpgroup * own_rows >= len(a)
                pl.loop(0, jnp.where(is_idle, pipeline.steps, 0))(pipeline.skip)
                return jax.lax.cond(is_idle, lambda: largest, lambda: one_tile(work_tile, pipeline, largest))

            start = [ptx.zeros()] if amax else []
            for largest in work(unless_idle if may_idle else one_tile, start)[1]:
                outs["amax"][worker, jax.lax.axis_index("cluster") if tiling.multicast else 0, warpgroup] = largest

        @pl.when(warpgroup < CONSUMERS)
        def consumer() -> None:
            plgpu.set_max_registers(registers[1], action="increase")
            if "b_units" in ins:  # chosen for each tile, the two loops would spill
                jax.lax.cond(ins["b_units"][0] > 0, lambda: consume(True), lambda: consume(False))
            else:
                consume(False)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    if amax:
        outputs = outputs | {"amax": jax.ShapeDtypeStruct((workers, cluster_size, CONSUMERS, ptx.THREADS), jnp.float32)}
    for_cluster = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",))
    pipeline_scratch = {
        "a": tma.buffer_for(a.shape, (stages, tiling.rows, TILE_K), a.dtype),
        "b": tma.buffer_for(b.shape, (stages, tiling.columns, TILE_K), b.dtype),
        "full": plgpu.Barrier(num_arrivals=(1 + parts) * (2 if block_scales else 1), num_barriers=stages),
        "empty": (for_cluster if tiling.multicast else plgpu.Barrier)(num_arrivals=CONSUMERS, num_barriers=stages),
    }
    if block_scales:
        inputs = inputs | {"a_scales": block_scales.a, "b_scales": block_scales.b}
        for name, size in (("a_scales", tiling.rows), ("b_scales", tiling.columns)):
            pipeline_scratch[name] = plgpu.SMEM((SCALE_LAPS * stages, size), jnp.float32)
    mesh: dict[str, Any] = {"cluster": (2,), "cluster_names": ("cluster",)} if tiling.multicast else {}
    mesh |= {"grid": (workers,), "grid_names": ("worker",), "num_threads": CONSUMERS + 1, "thread_name": "warpgroup"}
    kernel = mosaic.kernel("fp8_product", body, outputs, pipeline_scratch | scratch, own_barriers=True, **mesh)
    return kernel({"a": a, "b": b} | inputs)
