"""The Hopper FP8 product, up to its float32 accumulators. An epilogue decides what becomes of them.

Each multiprocessor works through output tiles. One warpgroup feeds a ring of shared-memory buffers, and two multiply.
Pairs of multiprocessors take neighbouring tiles and load the operand that they have in common once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels import mosaic, platform

DEPTH = 128  # of one step along the contraction; split accumulation promotes to float32 after each
ROWS = 64  # of one tensor-core instruction
_SHARED_BYTES = 225 << 10
_MULTIPLIERS = 2


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The output tile of one multiprocessor, the operand that a pair shares, and how many rows of tiles go together."""

    rows: int = 256
    columns: int = 128
    shared: Literal["a", "b"] | None = "a"
    band: int = 8


@dataclasses.dataclass(frozen=True)
class Tile:
    """What an epilogue gets for one tile: `row` and `column` are where this warpgroup's part of it starts."""

    warpgroup: jax.Array
    row: jax.Array
    column: jax.Array
    accumulate: Callable[[], list[jax.Array]]  # runs the product; one `[ROWS, columns]` block after another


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
) -> dict[str, jax.Array]:
    """Run `epilogue(tile, inputs, outputs, scratch)` on every tile of `a @ b.T`.

    With `parts`, the columns are cut into that many equal ranges, and a tile holds matching columns of each. With
    `amax`, the epilogue returns a vector of `ROWS` magnitudes, and their running maxima are a further output.
    """
    steps, width, part_columns = a.shape[1] // DEPTH, len(b) // parts, tiling.columns // parts
    pair = (1 + (tiling.shared == "b"), 1 + (tiling.shared == "a"))
    grid = (pl.cdiv(len(a), tiling.rows * pair[0]), pl.cdiv(width, part_columns * pair[1]))
    workers = min(platform.multiprocessors() // (pair[0] * pair[1]), grid[0] * grid[1])
    band = max(size for size in range(1, tiling.band + 1) if grid[0] % size == 0)
    slots = min(8, (_SHARED_BYTES - scratch_bytes) // ((tiling.rows + tiling.columns) * DEPTH))
    own_rows = tiling.rows // _MULTIPLIERS

    def body(given: dict[str, Any], made: dict[str, Any], shared: dict[str, Any]) -> None:
        warpgroup, worker = jax.lax.axis_index("warpgroup"), jax.lax.axis_index("worker")
        count = mosaic.divide(grid[0] * grid[1] - worker + workers - 1, workers)[0]
        ring = _Ring(shared, slots, steps)

        def corner(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
            # Tiles go down a band of rows before they move right, so that those in flight share operands in the cache.
            rest, i = mosaic.divide(worker + turn * workers, band)
            bands, j = mosaic.divide(rest, grid[1])
            i, j = (
                2 * at + jax.lax.axis_index("pair") if n == 2 else at
                for at, n in zip((bands * band + i, j), pair, strict=True)
            )
            return i * tiling.rows, j * part_columns

        @pl.when(warpgroup == _MULTIPLIERS)
        def feed() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, count)
            def _(turn: jax.Array) -> None:
                row, column = corner(turn)

                @pl.loop(0, steps)
                def _(step: jax.Array) -> None:
                    slot, depth = ring.slot(turn, step), pl.ds(step * DEPTH, DEPTH)
                    pl.when(turn * steps + step >= slots)(lambda: plgpu.barrier_wait(ring.free.at[slot]))

                    def load(name: str, start: jax.Array, size: int, offset: int) -> None:
                        source, target = (
                            given[name].at[pl.ds(start, size), depth],
                            shared[name].at[slot, pl.ds(offset, size)],
                        )
                        together = "pair" if tiling.shared == name else None
                        plgpu.copy_gmem_to_smem(source, target, ring.full.at[slot], collective_axes=together)

                    load("a", row, tiling.rows, 0)
                    for part in range(parts):
                        load("b", column + part * width, part_columns, part * part_columns)

            # The other of the pair signals into this one's memory, which has to outlive that.
            pl.loop(0, jnp.minimum(count * steps, slots))(lambda slot: plgpu.barrier_wait(ring.free.at[slot]))

        @pl.when(warpgroup < _MULTIPLIERS)
        def multiply() -> None:
            plgpu.set_max_registers(232, action="increase")

            def one_tile(turn: jax.Array, largest: list[jax.Array]) -> list[jax.Array]:
                row, column = corner(turn)
                rule = _accumulate_split if split else _accumulate_fast
                accumulate = functools.partial(rule, ring, turn, warpgroup * own_rows, (own_rows, tiling.columns))
                seen = epilogue(Tile(warpgroup, row + warpgroup * own_rows, column, accumulate), given, made, shared)
                return [] if seen is None else [jnp.maximum(largest[0], seen)]

            start = [plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), mosaic.WGMMA.reduce(1))] if amax else []
            for largest in jax.lax.fori_loop(0, count, one_tile, start):
                made["amax"][worker, jax.lax.axis_index("pair") if tiling.shared else 0, warpgroup] = largest
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    if amax:
        outputs = outputs | {"amax": jax.ShapeDtypeStruct((workers, max(pair), _MULTIPLIERS, ROWS), jnp.float32)}
    barrier = functools.partial(plgpu.ClusterBarrier, collective_axes=("pair",)) if tiling.shared else plgpu.Barrier
    ring_scratch = {
        "a": mosaic.shared_tile((slots, tiling.rows, DEPTH), a.dtype),
        "b": mosaic.shared_tile((slots, tiling.columns, DEPTH), b.dtype),
        "full": plgpu.Barrier(num_arrivals=1 + parts, num_barriers=slots),
        "free": barrier(num_arrivals=_MULTIPLIERS, num_barriers=slots),
    }
    mesh: dict[str, Any] = {"cluster": (2,), "cluster_names": ("pair",)} if tiling.shared else {}
    mesh |= {"grid": (workers,), "grid_names": ("worker",), "num_threads": _MULTIPLIERS + 1, "thread_name": "warpgroup"}
    kernel = mosaic.launch("fp8_product", body, outputs, ring_scratch | scratch, own_barriers=True, **mesh)
    return kernel({"a": a, "b": b} | inputs)


class _Ring:
    """The operands' buffers. `full` says that a slot has arrived, and `free` that all its readers are done."""

    def __init__(self, shared: dict[str, Any], slots: int, steps: int) -> None:
        self.a, self.b, self.full, self.free = (shared[name] for name in ("a", "b", "full", "free"))
        self.slots, self.steps = slots, steps

    def slot(self, turn: jax.Array, step: Any) -> jax.Array:
        return mosaic.divide(turn * self.steps + step, self.slots)[1]

    def multiply(self, accumulator: Any, slot: jax.Array, row: jax.Array) -> None:
        plgpu.wgmma(accumulator, self.a.at[slot, pl.ds(row, accumulator.shape[0])], self.b.at[slot].transpose((1, 0)))


def _accumulate_fast(ring: _Ring, turn: jax.Array, row: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
    def run(accumulator: Any) -> jax.Array:
        @pl.loop(0, ring.steps)
        def _(step: jax.Array) -> None:
            slot = ring.slot(turn, step)
            plgpu.barrier_wait(ring.full.at[slot])
            ring.multiply(accumulator, slot, row)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(ring.free.at[ring.slot(turn, step - 1)]))

        return accumulator[...]

    total = pl.run_scoped(run, plgpu.ACC(shape, jnp.float32))
    plgpu.barrier_arrive(ring.free.at[ring.slot(turn, ring.steps - 1)])
    return [total[start : start + ROWS] for start in range(0, shape[0], ROWS)]


def _accumulate_split(ring: _Ring, turn: jax.Array, row: jax.Array, shape: tuple[int, int]) -> list[jax.Array]:
    block = (ROWS, shape[1])

    def one_step(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        slot, totals = ring.slot(turn, step), list(totals)
        plgpu.barrier_wait(ring.full.at[slot])

        def partial_sum(start: jax.Array, accumulator: Any) -> jax.Array:
            ring.multiply(accumulator, slot, start)
            return accumulator[...]

        for index in range(len(totals)):
            term = pl.run_scoped(functools.partial(partial_sum, row + index * ROWS), plgpu.ACC(block, jnp.float32))
            if index == len(totals) - 1:
                plgpu.barrier_arrive(ring.free.at[slot])
            totals[index] += term  # while the other warpgroup has the tensor cores
        return totals

    zeros = plgpu.layout_cast(jnp.zeros(block, jnp.float32), mosaic.WGMMA)
    return jax.lax.fori_loop(0, ring.steps, one_step, [zeros] * (shape[0] // ROWS))
