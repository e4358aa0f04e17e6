"""The loops in which a consumer warpgroup adds up a tile's steps. Each returns blocks of `WGMMA_M` rows."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx, wgmma
from jax_te.backend.ptx import Ref
from jax_te.kernels.hopper import mosaic, tma
from jax_te.kernels.hopper.mosaic import Index, Refs
from jax_te.kernels.hopper.tiling import TILE_K, WGMMA_M, BlockScales

# One warp releases a stage for all four, so the scales, which the others may still read, stay a lap longer.
SCALE_LAPS = 2


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The operands' `stages` in shared memory, for a tile of `steps` that comes after `first` steps of other tiles."""

    smem: Refs
    stages: int
    steps: Index
    first: Index
    block_scales: BlockScales | None
    down_columns: bool  # whether the sums run down the columns of the operands

    def stage(self, step: Index) -> jax.Array:
        return mosaic.divide(self.first + step, self.stages)[1]

    def full(self, stage: jax.Array) -> Ref:
        """The barrier which says that the stage's operands have arrived."""
        return self.smem["full"].at[stage]

    def empty(self, stage: jax.Array) -> Ref:
        """The barrier which says that all readers of the stage are done."""
        return self.smem["empty"].at[stage]

    def skip(self, step: jax.Array) -> None:
        """Let a step pass without multiplying."""
        stage = self.stage(step)
        plgpu.barrier_wait(self.full(stage))
        # In a cluster, one warp releases the stage for all four, and here no product keeps them together. If the stage
        # were filled again before a late warp had seen it full, that warp would wait for ever.
        ptx.warpgroup_barrier()
        plgpu.barrier_arrive(self.empty(stage))

    def multiply(self, accumulator: Ref, stage: jax.Array, row: jax.Array) -> None:
        """Start adding the stage's product for the rows from `row`."""
        a = tma.for_threads(self.smem["a"]).at[stage]
        b = tma.for_threads(self.smem["b"]).at[stage]
        rows = pl.ds(row, accumulator.shape[0])
        if self.down_columns:
            plgpu.wgmma(accumulator, a.at[:, rows].transpose((1, 0)), b)
        else:
            plgpu.wgmma(accumulator, a.at[rows], b.transpose((1, 0)))

    def operands(self, stage: jax.Array, row: jax.Array) -> tuple[Ref, Ref]:
        """The stage's block of "a" from this row, and its "b"."""
        a = tma.for_threads(self.smem["a"]).at[stage, pl.ds(row, WGMMA_M)]
        return a, tma.for_threads(self.smem["b"]).at[stage]

    def scales(self, operand: str, step: jax.Array) -> Ref:
        """The buffer for a step's block scales of "a" or "b"."""
        return self.smem[f"{operand}_scales"].at[mosaic.divide(self.first + step, SCALE_LAPS * self.stages)[1]]

    def column_scales(self, step: jax.Array) -> jax.Array:
        """A step's scales of the tile's columns: one, or a vector."""
        assert self.block_scales is not None
        if self.block_scales.b_is_even:
            return self.scales("b", step)[0]
        return mosaic.load(self.scales("b", step), mosaic.WGMMA.reduce(0))

    def row_scales(self, step: jax.Array, row: jax.Array) -> jax.Array:
        return mosaic.load(self.scales("a", step).at[pl.ds(row, WGMMA_M)], mosaic.WGMMA.reduce(1))


def fast(pipeline: Pipeline, row: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
    """The tensor cores keep the whole sum. A stage is released while the next one is being multiplied."""

    def run(accumulator: Ref) -> jax.Array:
        @pl.loop(0, pipeline.steps)
        def _(step: jax.Array) -> None:
            stage = pipeline.stage(step)
            plgpu.barrier_wait(pipeline.full(stage))
            pipeline.multiply(accumulator, stage, row)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(pipeline.empty(pipeline.stage(step - 1))))

        return accumulator[...]

    total = pl.run_scoped(run, plgpu.ACC(shape, jnp.float32))
    plgpu.barrier_arrive(pipeline.empty(pipeline.stage(pipeline.steps - 1)))
    return [total[start : start + WGMMA_M] for start in range(0, shape[0], WGMMA_M)]


def split(pipeline: Pipeline, row: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
    """Each step's sum joins a float32 total."""
    block = (WGMMA_M, shape[1])
    is_short_of_registers = not isinstance(pipeline.steps, int)

    def one_step(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        stage = pipeline.stage(step)
        plgpu.barrier_wait(pipeline.full(stage))

        def partial_sum(start: jax.Array, accumulator: Ref) -> jax.Array:
            pipeline.multiply(accumulator, stage, start)
            return accumulator[...]

        updated = []
        for index, total in enumerate(totals):
            is_last = index == len(totals) - 1
            start = row + index * WGMMA_M
            term = pl.run_scoped(functools.partial(partial_sum, start), plgpu.ACC(block, jnp.float32))
            if is_last:
                plgpu.barrier_arrive(pipeline.empty(stage))
            total += term  # while the other warpgroup has the tensor cores
            if is_short_of_registers and not is_last:
                total = ptx.finished(total)
            updated.append(total)
        return updated

    return jax.lax.fori_loop(0, pipeline.steps, one_step, [mosaic.zeros(block)] * (shape[0] // WGMMA_M))


class _Stage(NamedTuple):
    """A stage, and the `wgmma.place_of` its operands."""

    number: jax.Array
    a_place: jax.Array
    b_place: jax.Array


def scaled(pipeline: Pipeline, row: jax.Array, shape: tuple[int, int], is_relative: bool = False) -> list[jax.Array]:
    """Each step's sum, times its block scales, joins a float32 total.

    Between two of its products, a warpgroup has only as long as the other's product takes. So all that needs no sum
    happens while its own product runs: reading the scales, and finding and awaiting the next stage. The products go
    through `wgmma`, because Pallas would first fill an accumulator with zeros.
    """
    block = (WGMMA_M, shape[1])
    assert pipeline.block_scales is not None
    # A dense wgrad has a scale for each column, and a fixed number of steps. It is quicker in the plain order: each
    # step waits for its own stage and reads its scales, and only then starts its product.
    is_dense_wgrad = not pipeline.block_scales.b_is_even and isinstance(pipeline.steps, int)

    def locate(stage: jax.Array) -> _Stage:
        return _Stage(stage, *map(wgmma.place_of, pipeline.operands(stage, row)))

    def one_step(step: jax.Array, carried: tuple[_Stage, list[jax.Array]]) -> tuple[_Stage, list[jax.Array]]:
        (stage, a_place, b_place), totals = carried
        if is_dense_wgrad:
            plgpu.barrier_wait(pipeline.full(stage))
        updated = []
        for index, total in enumerate(totals):
            is_last = index == len(totals) - 1
            start = row + index * WGMMA_M
            a, b = pipeline.operands(stage, start)
            place = a_place + index * WGMMA_M * TILE_K // wgmma.PLACE_BYTES
            factors = wgmma.Shared(a, place=place), wgmma.Shared(b, transposed=True, place=b_place)
            if not is_dense_wgrad:
                term = wgmma.start(*factors)
            if index == 0:
                of_columns = pipeline.column_scales(step)
            of_rows = pipeline.row_scales(step, start)
            if is_dense_wgrad:
                term = wgmma.start(*factors)
            ptx.keep_order()  # or a wait for the scales may hold up the rest of the product
            if is_relative:
                total = ptx.finished(total * mosaic.spread(of_columns, 1, block))
            elif not of_columns.ndim:
                of_rows *= of_columns
            if index == 0:
                following = locate(jnp.where(stage == pipeline.stages - 1, 0, stage + 1))
            if is_last and not is_dense_wgrad:
                wait_for_following = functools.partial(plgpu.barrier_wait, pipeline.full(following.number))
                pl.when(step + 1 < pipeline.steps)(wait_for_following)
            term = wgmma.finish(term, later=0)
            if is_last:
                plgpu.barrier_arrive(pipeline.empty(stage))
            if of_columns.ndim and not is_relative:
                term *= mosaic.spread(of_columns, 1, block)
            total += term * mosaic.spread(of_rows, 0, block)
            updated.append(total if is_last else ptx.finished(total))
        return following, updated

    first = pipeline.stage(0)
    if not is_dense_wgrad:
        plgpu.barrier_wait(pipeline.full(first))
    zeros = [mosaic.zeros(block)] * (shape[0] // WGMMA_M)
    _, totals = jax.lax.fori_loop(0, pipeline.steps, one_step, (locate(first), zeros))
    return totals


def relative(pipeline: Pipeline, row: jax.Array, shape: tuple[int, int], units: Ref) -> list[jax.Array]:
    """`scaled` for the column scales of `scale_tables.relative`, whose last `units` convert the totals at the end.

    The totals are kept in units of the latest step's column scales. Changing their unit does not wait for that step's
    sum, so half of the scaling runs while the tensor cores are busy with it.
    """
    totals = scaled(pipeline, row, shape, is_relative=True)
    last = mosaic.load_vector(units, 1, totals[0].shape)
    return [total * last for total in totals]
