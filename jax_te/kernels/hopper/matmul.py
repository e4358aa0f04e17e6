"""The Hopper FP8 product, up to its float32 accumulators. An epilogue decides what becomes of them.

Each multiprocessor works through output tiles. One warpgroup feeds a ring of shared-memory buffers, and two multiply.
Pairs of multiprocessors take neighbouring tiles and load the operand that they have in common once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels import mosaic, platform, registers

DEPTH = 128  # of one step along the contraction; split accumulation promotes to float32 after each
ROWS = 64  # of one tensor-core instruction
_SHARED_BYTES = 225 << 10
_MULTIPLIERS = 2
_SCALE_LAPS = 2  # one warp frees a slot for all four, so the scales, which the others may still read, stay a lap longer


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The output tile of one multiprocessor, the operand that a pair shares, and how many rows of tiles go together."""

    rows: int = 256
    columns: int = 128
    shared: Literal["a", "b"] | None = "a"
    band: int = 8

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns that a pair covers together."""
        return self.rows * (1 + (self.shared == "b")), self.columns * (1 + (self.shared == "a"))

    def corners(self, width: int, parts: int = 1) -> list[tuple[int, int]]:
        """Where the chunks of `ROWS` by `width` start in one warpgroup's rows of a tile's first part."""
        rows = range(0, self.rows // _MULTIPLIERS, ROWS)
        return [(row, column) for row in rows for column in range(0, self.columns // parts, width)]


class Job(NamedTuple):
    """One tile: where it starts in `a` and in `b`, and how many steps it takes, which is at least one.

    `locate("a" or "b", step)` gives that operand's indices along its leading axes, and the step along its last one.
    `index` is for the schedule's own use.
    """

    row: jax.Array
    column: jax.Array
    steps: Any
    locate: Callable[[str, Any], tuple[tuple[Any, ...], Any]] = lambda _, step: ((), step)
    index: Any = None


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The jobs of an ordinary product. A subclass may read others from the kernel's inputs."""

    rows: int
    columns: int
    steps: int
    tiling: Tiling
    parts: int

    steps_vary: ClassVar = False

    @property
    def grid(self) -> tuple[int, int]:
        return pl.cdiv(self.rows, self.tiling.span[0]), pl.cdiv(self.columns, self.tiling.span[1])

    @property
    def most_jobs(self) -> int:
        return self.grid[0] * self.grid[1]

    def count(self, given: dict[str, Any]) -> Any:
        return self.most_jobs

    def job(self, given: dict[str, Any], index: jax.Array) -> Job:
        # Tiles go down a band of rows before they move right, so that those in flight share operands in the cache.
        band = max(size for size in range(1, self.tiling.band + 1) if self.grid[0] % size == 0)
        rest, i = mosaic.divide(index, band)
        bands, j = mosaic.divide(rest, self.grid[1])
        return Job(*self.corner(bands * band + i, j), self.steps)

    def corner(self, i: Any, j: Any) -> tuple[Any, Any]:
        """This multiprocessor's first row and column within its pair's place in the grid."""
        i, j = (
            2 * at + jax.lax.axis_index("pair") if self.tiling.shared == other else at
            for at, other in ((i, "b"), (j, "a"))
        )
        return i * self.tiling.rows, j * (self.tiling.columns // self.parts)


class BlockScales(NamedTuple):
    """For each operand, `[..., steps, rows]`, padded to whole tiles. If `b_is_even`, a tile's columns share a scale."""

    a: jax.Array
    b: jax.Array
    b_is_even: bool


@dataclasses.dataclass(frozen=True)
class Tile:
    """What an epilogue gets for one tile: `row` and `column` are where this warpgroup's part of it starts."""

    warpgroup: jax.Array
    row: jax.Array
    column: jax.Array
    accumulate: Callable[[], list[jax.Array]]  # runs the product; one `[ROWS, columns]` block after another
    job: Job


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
    schedule: Schedule | None = None,
) -> dict[str, jax.Array]:
    """Run `epilogue(tile, inputs, outputs, scratch)` on every tile of `a @ b.T`.

    With `parts`, the columns are cut into that many equal ranges, and a tile holds matching columns of each. With
    `amax`, the epilogue returns a magnitude for each thread, and their running maxima are a further output. With
    `block_scales`, each step's sum is scaled before it joins the total.
    """
    width, part_columns, pair = b.shape[-2] // parts, tiling.columns // parts, 1 + bool(tiling.shared)
    schedule = schedule or Schedule(len(a), len(b), a.shape[1] // DEPTH, tiling, parts)
    workers = min(platform.multiprocessors() // pair, schedule.most_jobs)
    row_bytes = DEPTH + (_SCALE_LAPS * 4 if block_scales else 0)
    slots = min(8, (_SHARED_BYTES - scratch_bytes) // ((tiling.rows + tiling.columns) * row_bytes))
    own_rows = tiling.rows // _MULTIPLIERS

    def body(given: dict[str, Any], made: dict[str, Any], shared: dict[str, Any]) -> None:
        warpgroup, worker = jax.lax.axis_index("warpgroup"), jax.lax.axis_index("worker")
        count = mosaic.divide(schedule.count(given) - worker + workers - 1, workers)[0]

        def work(do: Callable[[Job, _Ring, Any], Any], carried: Any) -> tuple[Any, Any]:
            """Run this worker's jobs. Returns the number of steps in all, and what the last job handed on."""

            def one_job(turn: jax.Array, state: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
                job = schedule.job(given, worker + turn * workers)
                ring = _Ring(shared, slots, job.steps, state[0][0] if state[0] else turn * job.steps, block_scales)
                return [done + job.steps for done in state[0]], do(job, ring, state[1])

            done, carried = jax.lax.fori_loop(0, count, one_job, ([jnp.int32(0)] * schedule.steps_vary, carried))
            return done[0] if done else count * schedule.steps, carried

        @pl.when(warpgroup == _MULTIPLIERS)
        def feed() -> None:
            plgpu.set_max_registers(40, action="decrease")

            def feed_tile(job: Job, ring: _Ring, _: None) -> None:
                @pl.loop(0, job.steps)
                def one_step(step: jax.Array) -> None:
                    slot = ring.slot(step)
                    pl.when(ring.first + step >= slots)(lambda: plgpu.barrier_wait(ring.free.at[slot]))

                    def load(name: str, start: jax.Array, size: int, offset: int) -> None:
                        leading, depth = job.locate(name, step)
                        source = given[name].at[*leading, pl.ds(start, size), pl.ds(depth * DEPTH, DEPTH)]
                        target = shared[name].at[slot, pl.ds(offset, size)]
                        together = "pair" if tiling.shared == name else None
                        plgpu.copy_gmem_to_smem(source, target, ring.full.at[slot], collective_axes=together)
                        if block_scales:
                            source = given[f"{name}_scales"].at[*leading, depth, pl.ds(start, size)]
                            target = ring.scales(name, step).at[pl.ds(offset, size)]
                            plgpu.copy_gmem_to_smem(source, target, ring.full.at[slot])

                    load("a", job.row, tiling.rows, 0)
                    for part in range(parts):
                        load("b", job.column + part * width, part_columns, part * part_columns)

            fed = work(feed_tile, None)[0]
            # The other of the pair signals into this one's memory, which has to outlive that.
            pl.loop(0, jnp.minimum(fed, slots))(lambda slot: plgpu.barrier_wait(shared["free"].at[slot]))

        @pl.when(warpgroup < _MULTIPLIERS)
        def multiply() -> None:
            plgpu.set_max_registers(232, action="increase")

            def one_tile(job: Job, ring: _Ring, largest: list[jax.Array]) -> list[jax.Array]:
                rule = _accumulate_split if split or block_scales else _accumulate_fast
                accumulate = functools.partial(rule, ring, warpgroup * own_rows, (own_rows, tiling.columns))
                tile = Tile(warpgroup, job.row + warpgroup * own_rows, job.column, accumulate, job)
                seen = epilogue(tile, given, made, shared)
                return [] if seen is None else [jnp.maximum(largest[0], seen)]

            start = [registers.zeros()] if amax else []
            for largest in work(one_tile, start)[1]:
                made["amax"][worker, jax.lax.axis_index("pair") if tiling.shared else 0, warpgroup] = largest
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    if amax:
        outputs = outputs | {
            "amax": jax.ShapeDtypeStruct((workers, pair, _MULTIPLIERS, registers.THREADS), jnp.float32)
        }
    barrier = functools.partial(plgpu.ClusterBarrier, collective_axes=("pair",)) if tiling.shared else plgpu.Barrier
    ring_scratch = {
        "a": mosaic.shared_tile((slots, tiling.rows, DEPTH), a.dtype),
        "b": mosaic.shared_tile((slots, tiling.columns, DEPTH), b.dtype),
        "full": plgpu.Barrier(num_arrivals=(1 + parts) * (2 if block_scales else 1), num_barriers=slots),
        "free": barrier(num_arrivals=_MULTIPLIERS, num_barriers=slots),
    }
    if block_scales:
        inputs = inputs | {"a_scales": block_scales.a, "b_scales": block_scales.b}
        for name, size in (("a_scales", tiling.rows), ("b_scales", tiling.columns)):
            ring_scratch[name] = plgpu.SMEM((_SCALE_LAPS * slots, size), jnp.float32)
    mesh: dict[str, Any] = {"cluster": (2,), "cluster_names": ("pair",)} if tiling.shared else {}
    mesh |= {"grid": (workers,), "grid_names": ("worker",), "num_threads": _MULTIPLIERS + 1, "thread_name": "warpgroup"}
    kernel = mosaic.launch("fp8_product", body, outputs, ring_scratch | scratch, own_barriers=True, **mesh)
    return kernel({"a": a, "b": b} | inputs)


class _Ring:
    """The operands' buffers, for a job of `steps` that comes after `first` steps of other jobs.

    `full` says that a slot has arrived, and `free` that all its readers are done.
    """

    def __init__(self, shared: dict[str, Any], slots: int, steps: Any, first: Any, scaled: BlockScales | None) -> None:
        self.a, self.b, self.full, self.free = (shared[name] for name in ("a", "b", "full", "free"))
        self.shared, self.slots, self.steps, self.first, self.scaled = shared, slots, steps, first, scaled

    def slot(self, step: Any) -> jax.Array:
        return mosaic.divide(self.first + step, self.slots)[1]

    def scales(self, name: str, step: jax.Array) -> Any:
        return self.shared[f"{name}_scales"].at[mosaic.divide(self.first + step, _SCALE_LAPS * self.slots)[1]]

    def scaling(self, step: jax.Array, row: jax.Array, shape: tuple[int, int]) -> Callable[[jax.Array], jax.Array]:
        """What applies a step's block scales to its sum. Those that take few registers are read now, ahead of it."""
        if self.scaled is None:
            return lambda term: term
        of_rows = mosaic.load(self.scales("a", step).at[pl.ds(row, shape[0])], mosaic.WGMMA.reduce(1))
        of_columns = self.scales("b", step)
        if self.scaled.b_is_even:
            factor = mosaic.spread(of_rows * of_columns[0], 0, shape)
            return lambda term: term * factor
        return lambda term: term * mosaic.load_vector(of_columns, 1, shape) * mosaic.spread(of_rows, 0, shape)

    def multiply(self, accumulator: Any, slot: jax.Array, row: jax.Array) -> None:
        plgpu.wgmma(accumulator, self.a.at[slot, pl.ds(row, accumulator.shape[0])], self.b.at[slot].transpose((1, 0)))


def _accumulate_fast(ring: _Ring, row: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
    def run(accumulator: Any) -> jax.Array:
        @pl.loop(0, ring.steps)
        def _(step: jax.Array) -> None:
            slot = ring.slot(step)
            plgpu.barrier_wait(ring.full.at[slot])
            ring.multiply(accumulator, slot, row)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(ring.free.at[ring.slot(step - 1)]))

        return accumulator[...]

    total = pl.run_scoped(run, plgpu.ACC(shape, jnp.float32))
    plgpu.barrier_arrive(ring.free.at[ring.slot(ring.steps - 1)])
    return [total[start : start + ROWS] for start in range(0, shape[0], ROWS)]


def _accumulate_split(ring: _Ring, row: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
    block = (ROWS, shape[1])

    def one_step(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        slot, totals = ring.slot(step), list(totals)
        plgpu.barrier_wait(ring.full.at[slot])

        def partial_sum(start: jax.Array, accumulator: Any) -> jax.Array:
            ring.multiply(accumulator, slot, start)
            return accumulator[...]

        for index in range(len(totals)):
            scale = ring.scaling(step, row + index * ROWS, block)
            term = pl.run_scoped(functools.partial(partial_sum, row + index * ROWS), plgpu.ACC(block, jnp.float32))
            if index == len(totals) - 1:
                plgpu.barrier_arrive(ring.free.at[slot])
            totals[index] += scale(term)  # while the other warpgroup has the tensor cores
            if (ring.scaled or not isinstance(ring.steps, int)) and index + 1 < len(totals):
                totals[index] = registers.finished(totals[index])
        return totals

    zeros = plgpu.layout_cast(jnp.zeros(block, jnp.float32), mosaic.WGMMA)
    return jax.lax.fori_loop(0, ring.steps, one_step, [zeros] * (shape[0] // ROWS))
