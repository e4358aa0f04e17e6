"""How a consumer warpgroup sums one tile's steps: in the tensor cores, or in float32 and under block scales."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels.hopper import mosaic, ptx, tma
from jax_te.kernels.hopper.tiling import WGMMA_M, BlockScales

# One warp releases a stage for all four, so the scales, which the others may still read, stay a lap longer.
SCALE_LAPS = 2


class Pipeline:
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
        return self.smem[f"{name}_scales"].at[mosaic.divide(self.first + step, SCALE_LAPS * self.stages)[1]]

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


def accumulate_fast(pipeline: Pipeline, row: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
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


def accumulate_split(pipeline: Pipeline, row: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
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

    return jax.lax.fori_loop(0, pipeline.steps, one_step, [zeros(block)] * (shape[0] // WGMMA_M))


def accumulate_relative(pipeline: Pipeline, row: jax.Array, shape: tuple[int, int], units: Any) -> list[jax.Array]:
    """`accumulate_split` for the column scales of `scale_tables.relative`.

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

    totals = jax.lax.fori_loop(0, pipeline.steps, one_step, [zeros(block)] * (shape[0] // WGMMA_M))
    last = mosaic.load_vector(units, 1, block)
    return [total * last for total in totals]


def zeros(shape: tuple[int, int]) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), mosaic.WGMMA)
