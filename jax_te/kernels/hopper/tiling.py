"""How a product's output is cut into tiles, and the order in which the multiprocessors take them."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
from jax.experimental import pallas as pl

from jax_te.backend import devices
from jax_te.kernels.hopper import mosaic

TILE_K = 128  # of one step along the contraction; split accumulation promotes to float32 after each
WGMMA_M = 64  # of one tensor-core instruction
CONSUMERS = 2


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
        return (2 * self.rows, self.columns) if self.multicast == "b" else (self.rows, self.cluster_size * self.columns)

    def corners(self, width: int, parts: int = 1) -> list[tuple[int, int]]:
        """Where the chunks of `WGMMA_M` by `width` start in one warpgroup's rows of a tile's first part."""
        rows = range(0, self.rows // CONSUMERS, WGMMA_M)
        return [(row, column) for row in rows for column in range(0, self.columns // parts, width)]


class WorkTile(NamedTuple):
    """One tile: where it starts in `a` and in `b`, and how many steps it takes, which is at least one.

    `locate("a" or "b", step)` gives that operand's indices along its leading axes, and the step along its last one.
    `index` is for the scheduler's own use.
    """

    row: jax.Array
    column: jax.Array
    steps: Any
    locate: Callable[[str, Any], tuple[tuple[Any, ...], Any]] = lambda _, step: ((), step)
    index: Any = None


@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """The tiles of an ordinary product. A subclass may read others from the kernel's inputs."""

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
    def most_tiles(self) -> int:
        return self.grid[0] * self.grid[1]

    def count(self, ins: dict[str, Any]) -> Any:
        return self.most_tiles

    def work_tile(self, ins: dict[str, Any], index: jax.Array) -> WorkTile:
        # Tiles go down a band of rows before they move right, so that those in flight share operands in the cache.
        band = max(size for size in range(1, self.tiling.band + 1) if self.grid[0] % size == 0)
        rest, i = mosaic.divide(index, band)
        bands, j = mosaic.divide(rest, self.grid[1])
        return WorkTile(*self.corner(bands * band + i, j), self.steps)

    def corner(self, i: Any, j: Any) -> tuple[Any, Any]:
        """This multiprocessor's first row and column within its cluster's place in the grid."""
        i, j = (
            2 * at + jax.lax.axis_index("cluster") if self.tiling.multicast == other else at
            for at, other in ((i, "b"), (j, "a"))
        )
        return i * self.tiling.rows, j * (self.tiling.columns // self.parts)


def choose_tiling(rows: int, columns: int) -> Tiling:
    """The largest tiles that still give most multiprocessors some work."""
    for tiling in (Tiling(256, 128, "a"), Tiling(128, 128, None)):
        if pl.cdiv(rows, tiling.rows) * pl.cdiv(columns, tiling.columns) >= 0.7 * devices.multiprocessors():
            return tiling
    return Tiling(128, 64, None)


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
