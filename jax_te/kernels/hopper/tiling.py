"""How a product's output is cut into tiles, and the order in which the multiprocessors take them."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_te.backend import devices
from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.mosaic import Index, Refs
from jax_te.kernels.hopper.tile_times import TILE_TIMES

TILE_K = 128  # of one step along the contraction; split accumulation promotes to float32 after each
WGMMA_M = 64  # of one tensor-core instruction
CONSUMERS = 2
_WORTHWHILE = 0.95  # a later entry of the table has to be this much quicker, so that noise decides nothing


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One multiprocessor's output tile, the operand that a cluster shares, and how many rows of tiles go together."""

    rows: int = 256
    columns: int = 128
    multicast: Literal["a", "b"] | None = "a"
    band: int = 8

    @property
    def cluster_size(self) -> int:
        return 2 if self.multicast else 1

    @property
    def span(self) -> tuple[int, int]:
        """The rows and columns that a cluster covers together."""
        if self.multicast == "b":
            return 2 * self.rows, self.columns
        return self.rows, self.cluster_size * self.columns

    def corners(self, width: int, parts: int = 1) -> list[tuple[int, int]]:
        """Where the chunks of `WGMMA_M` by `width` start in one warpgroup's rows of a tile's first part."""
        rows = range(0, self.rows // CONSUMERS, WGMMA_M)
        return [(row, column) for row in rows for column in range(0, self.columns // parts, width)]


class WorkTile(NamedTuple):
    """One tile: where it starts in `a` and in `b`, and how many steps it takes, which is at least one.

    `locate("a" or "b", step)` gives that operand's indices along its leading axes, and the step along its last one.
    `number` is for the scheduler's own use. A scheduler whose `rows_vary` says how many rows are `filled`.
    """

    row: jax.Array
    column: jax.Array
    steps: Index
    locate: Callable[[str, Index], tuple[tuple[Index, ...], Index]] = lambda _, step: ((), step)
    number: Index = 0
    filled: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """The tiles of an ordinary product. A subclass may read others from the kernel's inputs."""

    rows: int
    columns: int
    steps: int
    tiling: Tiling
    parts: int

    steps_vary: ClassVar = False
    rows_vary: ClassVar = False
    longest_first: ClassVar = False  # whether the tiles come in the order of their steps

    @property
    def grid(self) -> tuple[int, int]:
        return pl.cdiv(self.rows, self.tiling.span[0]), pl.cdiv(self.columns, self.tiling.span[1])

    @property
    def most_tiles(self) -> int:
        return self.grid[0] * self.grid[1]

    def count(self, ins: Refs) -> Index:
        return self.most_tiles

    def work_tile(self, ins: Refs, index: jax.Array) -> WorkTile:
        return WorkTile(*self.corner(*self.place(index, self.grid[0])), self.steps)

    def place(self, index: jax.Array, rows: Index) -> tuple[jax.Array, jax.Array]:
        """Tiles go down a band of the grid's `rows` before they move right, so those in flight share operands."""
        height = self.tiling.band
        band, rest = mosaic.divide(index, height * self.grid[1])
        is_even = isinstance(rows, int) and rows % height == 0
        column, row = mosaic.divide(rest, height if is_even else jnp.minimum(rows - band * height, height))
        return band * height + row, column

    def corner(self, i: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
        """This multiprocessor's first row and column within its cluster's place in the grid."""
        if self.tiling.multicast == "b":
            i = 2 * i + jax.lax.axis_index("cluster")
        if self.tiling.multicast == "a":
            j = 2 * j + jax.lax.axis_index("cluster")
        return i * self.tiling.rows, j * (self.tiling.columns // self.parts)


def choose_tiling(
    rows: int, columns: int, depth: int, loop: str, allows: Callable[[Tiling], bool] = lambda _: True
) -> Tiling:
    """The tiling whose turns take the least time, by the table of measured times for this kind of main `loop`."""
    best = Tiling()
    least = math.inf
    for shape, (per_tile, per_step) in TILE_TIMES[loop].items():
        tiling = Tiling(*shape)
        tiles = pl.cdiv(rows, tiling.span[0]) * pl.cdiv(columns, tiling.span[1])
        if loop == "split" and 0 < rows % tiling.rows <= WGMMA_M:  # two tiles of the last row take the time of one
            tiles -= pl.cdiv(columns, tiling.span[1]) // 2
        turns = pl.cdiv(tiles, devices.multiprocessors() // tiling.cluster_size)
        time = turns * (per_tile + per_step * pl.cdiv(depth, TILE_K))
        if allows(tiling) and time < _WORTHWHILE * least:
            best = tiling
            least = time
    return best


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
    accumulate: Callable[[], list[jax.Array]]  # runs the product; one `[WGMMA_M, columns]` block after another
    work_tile: WorkTile
