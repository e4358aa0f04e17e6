"""The Hopper FP8 product: the main loop that all share, and the plain epilogue with a bias, dropout and a residual.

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
from jax_te.kernels.hopper.prologue import column_indices, dropped
from jax_te.kernels.hopper.scale_tables import ScaledProduct, accumulation
from jax_te.kernels.hopper.tiling import (
    CONSUMERS,
    TILE_K,
    WGMMA_M,
    BlockScales,
    Tile,
    TileScheduler,
    Tiling,
    WorkTile,
    choose_tiling,
)
from jax_te.kernels.steps import BoundStep
from jax_te.quantization.quantizer import QuantizedTensor, padded

_SHARED_BYTES = 225 << 10
# One warp releases a stage for all four, so the scales, which the others may still read, stay a lap longer.
_SCALE_LAPS = 2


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
    tiling: Tiling | None = None,
) -> jax.Array:
    shape = (a.shape[0], b.shape[0])
    tiling = tiling or choose_tiling(*shape, a.shape[1], accumulation(a, b, split))
    product = ScaledProduct(a, b, bias, tiling)
    output = jax.ShapeDtypeStruct((len(product.a), len(product.b)), dtype)
    block_scales, inputs = product.block_scales, product.inputs
    row_bytes = 64 if block_scales else 128  # block scales need some of the room
    chunk = (WGMMA_M, row_bytes // dtype.itemsize)  # each warpgroup fills two buffers of this shape in turn
    corners = tiling.corners(chunk[1])
    scratch = {"y": tma.buffer_for(output.shape, (2, 2, *chunk), dtype)}
    if dropout is not None:
        inputs["seeds"] = padded(dropout.params[0], tiling.span[0])
    if addend is not None:
        inputs["addend"], scratch["added"] = padded(addend.astype(dtype), 8), plgpu.Barrier(num_barriers=4)

    def epilogue(tile: Tile, ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> None:
        windows = [(pl.ds(tile.row + row, chunk[0]), pl.ds(tile.column + column, chunk[1])) for row, column in corners]
        views = tma.for_threads(smem["y"]), tma.for_copies(smem["y"])
        buffers, copied = ([view.at[tile.warpgroup, index % 2] for index in range(len(corners))] for view in views)

        def arrival(index: int) -> Any:
            return smem["added"].at[2 * tile.warpgroup + index % 2]

        def fetch_addend(index: int) -> None:
            plgpu.copy_gmem_to_smem(ins["addend"].at[windows[index]], copied[index], arrival(index))

        if addend is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for index, window in enumerate(windows):
                fetch_addend(index) if index < 2 else plgpu.async_prefetch(ins["addend"].at[window])
        chunk_at = product.chunks(tile.accumulate(), tile, ins, chunk[1])
        for index, (row, column) in enumerate(corners):
            y = chunk_at(row, column)
            if dropout is not None:
                seeds = mosaic.load_vector(ins["seeds"].at[windows[index][0]], 0, chunk)
                (y,) = dropped(dropout.step.rate, y, seeds, column_indices(tile.column + column, chunk))  # type: ignore[attr-defined]
            if addend is None:
                plgpu.wait_smem_to_gmem(min(1, len(corners) - 1), wait_read_only=True)
            else:
                plgpu.barrier_wait(arrival(index))
                y += mosaic.load_tile(buffers[index])
            buffers[index][...] = y.astype(dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(copied[index], outs["y"].at[windows[index]])
            if addend is not None and index + 2 < len(corners):
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                fetch_addend(index + 2)

    return fp8_product(
        product.a,
        product.b,
        split=split,
        tiling=tiling,
        epilogue=epilogue,
        inputs=inputs,
        outputs={"y": output},
        scratch=scratch,
        scratch_bytes=4 * WGMMA_M * row_bytes,
        block_scales=block_scales,
        has_light_epilogue=product.per_tensor,
    )["y"][: shape[0], : shape[1]]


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
    is_wanted: Callable[[dict[str, Any]], jax.Array] | None = None,
) -> dict[str, jax.Array]:
    """Run `epilogue(tile, inputs, outputs, scratch)` on every tile of `a @ b.T`.

    With `parts`, the columns are cut into that many equal ranges, and a tile holds matching columns of each. With
    `amax`, the epilogue returns a magnitude for each thread, and their running maxima are a further output. With
    `block_scales`, each step's sum is scaled before it joins the total. `has_light_epilogue` says that there are
    registers for a second loop, which takes only one block of rows at the matrix's edge. Where
    `is_wanted(inputs)` is false, the kernel takes no tile.
    """
    width, part_columns, cluster_size = b.shape[-2] // parts, tiling.columns // parts, tiling.cluster_size
    own_rows = tiling.rows // CONSUMERS
    may_idle = scheduler is None and 0 < len(a) % tiling.rows <= own_rows
    has_short_edge = (
        may_idle and has_light_epilogue and split and not block_scales and len(a) % tiling.rows <= WGMMA_M < own_rows
    )
    scheduler = scheduler or TileScheduler(len(a), len(b), pl.cdiv(a.shape[1], TILE_K), tiling, parts)
    workers = min(devices.multiprocessors() // cluster_size, scheduler.most_tiles)
    row_bytes = TILE_K + (_SCALE_LAPS * 4 if block_scales else 0)
    stages = min(8, (_SHARED_BYTES - scratch_bytes) // ((tiling.rows + tiling.columns) * row_bytes))
    registers = (24, 240) if block_scales and not block_scales.b_is_even else (40, 232)  # producer, consumers

    def body(ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> None:
        warpgroup, worker = jax.lax.axis_index("warpgroup"), jax.lax.axis_index("worker")
        # A last, partial turn goes to the workers that took the previous turn's last tiles, which may be half empty.
        (whole_turns, rest), mirrored = mosaic.divide(jnp.int32(scheduler.count(ins)), workers), workers - 1 - worker
        count = jnp.where(mirrored < rest, whole_turns + 1, whole_turns)
        if is_wanted is not None:
            count = jnp.where(is_wanted(ins), count, 0)

        def work(do: Callable[[WorkTile, _Pipeline, Any], Any], carried: Any) -> tuple[Any, Any]:
            """Run this worker's tiles. Returns the number of steps in all, and what the last tile handed on."""

            def next_tile(turn: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
                index = turn * workers + jnp.where(turn < whole_turns, worker, mirrored)
                (done, carried), work_tile = state, scheduler.work_tile(ins, index)
                first = turn * work_tile.steps if done is None else done
                pipeline = _Pipeline(smem, stages, work_tile.steps, first, block_scales)
                return None if done is None else done + work_tile.steps, do(work_tile, pipeline, carried)

            start = jnp.int32(0) if scheduler.steps_vary else None
            done, carried = jax.lax.fori_loop(0, count, next_tile, (start, carried))
            return count * scheduler.steps if done is None else done, carried

        @pl.when(warpgroup == CONSUMERS)
        def producer() -> None:
            plgpu.set_max_registers(registers[0], action="decrease")

            def load_tile(work_tile: WorkTile, pipeline: _Pipeline, _: None) -> None:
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
            def accumulate(work_tile: WorkTile, pipeline: _Pipeline) -> list[jax.Array]:
                rule = _accumulate_split if split or block_scales else _accumulate_fast
                row, shape, block = warpgroup * own_rows, (own_rows, tiling.columns), (WGMMA_M, tiling.columns)
                if is_relative:
                    return _accumulate_relative(
                        pipeline, row, shape, ins["b_units"].at[pl.ds(work_tile.column, shape[1])]
                    )
                whole = functools.partial(rule, pipeline, row, shape)
                if not has_short_edge:
                    return whole()
                return jax.lax.cond(
                    work_tile.row + WGMMA_M >= len(a), lambda: [*rule(pipeline, row, block), _zeros(block)], whole
                )

            def one_tile(work_tile: WorkTile, pipeline: _Pipeline, largest: list[jax.Array]) -> list[jax.Array]:
                run = functools.partial(accumulate, work_tile, pipeline)
                tile = Tile(warpgroup, work_tile.row + warpgroup * own_rows, work_tile.column, run, work_tile)
                seen = epilogue(tile, ins, outs, smem)
                return [] if seen is None else [jnp.maximum(largest[0], seen)]

            def unless_idle(work_tile: WorkTile, pipeline: _Pipeline, largest: list[jax.Array]) -> list[jax.Array]:
                """A warpgroup whose rows are all past the edge leaves the tensor cores to the other."""
                is_idle = work_tile.row + warpgroup * own_rows >= len(a)
                pl.loop(0, jnp.where(is_idle, pipeline.steps, 0))(pipeline.skip)
                return jax.lax.cond(is_idle, lambda: largest, lambda: one_tile(work_tile, pipeline, largest))

            start = [ptx.zeros()] if amax else []
            for largest in work(unless_idle if may_idle else one_tile, start)[1]:
                place = worker, jax.lax.axis_index("cluster") if tiling.multicast else 0, warpgroup
                outs["amax"][place] = ptx.warpgroup_max(largest, smem["warp_amax"].at[warpgroup])

        @pl.when(warpgroup < CONSUMERS)
        def consumer() -> None:
            plgpu.set_max_registers(registers[1], action="increase")
            if "b_units" in ins:  # chosen for each tile, the two loops would spill
                jax.lax.cond(ins["b_units"][0] > 0, lambda: consume(True), lambda: consume(False))
            else:
                consume(False)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    if amax:
        outputs = outputs | {"amax": jax.ShapeDtypeStruct((workers, cluster_size, CONSUMERS), jnp.float32)}
        scratch = scratch | {"warp_amax": plgpu.SMEM((CONSUMERS, 4), jnp.float32)}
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
            pipeline_scratch[name] = plgpu.SMEM((_SCALE_LAPS * stages, size), jnp.float32)
    mesh: dict[str, Any] = {"cluster": (2,), "cluster_names": ("cluster",)} if tiling.multicast else {}
    mesh |= {"grid": (workers,), "grid_names": ("worker",), "num_threads": CONSUMERS + 1, "thread_name": "warpgroup"}
    kernel = mosaic.kernel("fp8_product", body, outputs, pipeline_scratch | scratch, own_barriers=True, **mesh)
    return kernel({"a": a, "b": b} | inputs)


class _Pipeline:
    """The operands' buffers, for a tile of `steps` that comes after `first` steps of other tiles.

    `full` says that a stage's operands have arrived, and `empty` that all its readers are done.
    """

    def __init__(self, smem: dict[str, Any], stages: int, steps: Any, first: Any, scaled: BlockScales | None) -> None:
        self.a, self.b, self.full, self.empty = (tma.for_threads(smem[name]) for name in ("a", "b", "full", "empty"))
        self.smem, self.stages, self.steps, self.first, self.scaled = smem, stages, steps, first, scaled

    def stage(self, step: Any) -> jax.Array:
        return mosaic.divide(self.first + step, self.stages)[1]

    def skip(self, step: jax.Array) -> None:
        plgpu.barrier_wait(self.full.at[self.stage(step)])
        plgpu.barrier_arrive(self.empty.at[self.stage(step)])

    def scales(self, name: str, step: jax.Array) -> Any:
        return self.smem[f"{name}_scales"].at[mosaic.divide(self.first + step, _SCALE_LAPS * self.stages)[1]]

    def column_scales(self, step: jax.Array) -> jax.Array | None:
        """A step's scales of the tile's columns: one, or a vector. Reading them ahead of the sum hides the wait."""
        if self.scaled is None:
            return None
        ref = self.scales("b", step)
        return ref[0] if self.scaled.b_is_even else mosaic.load(ref, mosaic.WGMMA.reduce(0))

    def row_scales(self, step: jax.Array, row: jax.Array) -> jax.Array:
        return mosaic.load(self.scales("a", step).at[pl.ds(row, WGMMA_M)], mosaic.WGMMA.reduce(1))

    def scaling(self, step: jax.Array, row: jax.Array, of_columns: Any) -> Callable[[jax.Array], jax.Array]:
        """What applies a step's block scales to the sum of the rows from `row`."""
        if of_columns is None:
            return lambda term: term
        of_rows = self.row_scales(step, row)
        if not of_columns.ndim:
            return lambda term: term * mosaic.spread(of_rows * of_columns, 0, term.shape)
        return lambda term: term * mosaic.spread(of_columns, 1, term.shape) * mosaic.spread(of_rows, 0, term.shape)

    def multiply(self, accumulator: Any, stage: jax.Array, row: jax.Array) -> None:
        plgpu.wgmma(accumulator, self.a.at[stage, pl.ds(row, accumulator.shape[0])], self.b.at[stage].transpose((1, 0)))


def _accumulate_fast(pipeline: _Pipeline, row: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
    def run(accumulator: Any) -> jax.Array:
        @pl.loop(0, pipeline.steps)
        def _(step: jax.Array) -> None:
            stage = pipeline.stage(step)
            plgpu.barrier_wait(pipeline.full.at[stage])
            pipeline.multiply(accumulator, stage, row)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(pipeline.empty.at[pipeline.stage(step - 1)]))

        return accumulator[...]

    total = pl.run_scoped(run, plgpu.ACC(shape, jnp.float32))
    plgpu.barrier_arrive(pipeline.empty.at[pipeline.stage(pipeline.steps - 1)])
    return [total[start : start + WGMMA_M] for start in range(0, shape[0], WGMMA_M)]


def _accumulate_split(pipeline: _Pipeline, row: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
    block = (WGMMA_M, shape[1])

    def one_step(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        stage, totals = pipeline.stage(step), list(totals)
        plgpu.barrier_wait(pipeline.full.at[stage])
        of_columns = pipeline.column_scales(step)

        def partial_sum(start: jax.Array, accumulator: Any) -> jax.Array:
            pipeline.multiply(accumulator, stage, start)
            return accumulator[...]

        for index in range(len(totals)):
            scale = pipeline.scaling(step, row + index * WGMMA_M, of_columns)
            term = pl.run_scoped(functools.partial(partial_sum, row + index * WGMMA_M), plgpu.ACC(block, jnp.float32))
            if index == len(totals) - 1:
                plgpu.barrier_arrive(pipeline.empty.at[stage])
            totals[index] += scale(term)  # while the other warpgroup has the tensor cores
            if (pipeline.scaled or not isinstance(pipeline.steps, int)) and index + 1 < len(totals):
                totals[index] = ptx.finished(totals[index])
        return totals

    return jax.lax.fori_loop(0, pipeline.steps, one_step, [_zeros(block)] * (shape[0] // WGMMA_M))


def _accumulate_relative(pipeline: _Pipeline, row: jax.Array, shape: tuple[int, int], units: Any) -> list[jax.Array]:
    """`_accumulate_split` for the column scales of `scale_tables.relative`.

    The totals are kept in units of the latest step's column scales. Changing their unit does not wait for that step's
    sum, so half of the scaling runs while the tensor cores are busy with it.
    """
    block = (WGMMA_M, shape[1])

    def one_step(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        stage, totals = pipeline.stage(step), list(totals)
        plgpu.barrier_wait(pipeline.full.at[stage])
        ratios = pipeline.column_scales(step)
        assert ratios is not None

        def partial_sum(index: int, accumulator: Any) -> tuple[jax.Array, jax.Array]:
            pipeline.multiply(accumulator, stage, row + index * WGMMA_M)
            ptx.keep_order()
            total = ptx.finished(totals[index] * mosaic.spread(ratios, 1, block))
            return accumulator[...], total

        for index in range(len(totals)):
            of_rows = pipeline.row_scales(step, row + index * WGMMA_M)
            term, total = pl.run_scoped(functools.partial(partial_sum, index), plgpu.ACC(block, jnp.float32))
            if index == len(totals) - 1:
                plgpu.barrier_arrive(pipeline.empty.at[stage])
            totals[index] = total + term * mosaic.spread(of_rows, 0, block)
        return totals

    totals = jax.lax.fori_loop(0, pipeline.steps, one_step, [_zeros(block)] * (shape[0] // WGMMA_M))
    last = mosaic.load_vector(units, 1, block)
    return [total * last for total in totals]


def _zeros(shape: tuple[int, int]) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), mosaic.WGMMA)
