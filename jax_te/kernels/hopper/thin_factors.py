"""How the tiles of an adapter's thin factors reach the warpgroups of `low_rank_cast`, one turn ahead of their use."""

import dataclasses

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import wgmma
from jax_te.backend.ptx import Ref
from jax_te.kernels.hopper import mosaic, tma
from jax_te.kernels.hopper.mosaic import Allocation, Index, Refs
from jax_te.quantization.blocks import padded

SIDE = 64  # of a tile of the matrix that is cast
_SLOTS = 2


@dataclasses.dataclass(frozen=True)
class Factor:
    """A factor, in the layout that the adapter's other products also take, so that XLA need not transpose it.

    One that sums `along_rows` is `[rank, columns]`, and has a tile for each of the matrix's `parts`. Any other is
    `[rows, rank]`.
    """

    array: jax.Array
    along_rows: bool
    parts: int = 1

    @classmethod
    def of(cls, factor: jax.Array, along_rows: bool, parts: int) -> "Factor":
        if along_rows:
            return cls(padded(factor.T, 16, SIDE), along_rows, parts)
        return cls(padded(factor, SIDE, 16), along_rows)

    @property
    def rank(self) -> int:
        return self.array.shape[0 if self.along_rows else 1]

    @property
    def shared_bytes(self) -> int:
        """Of one warpgroup's buffers."""
        return _SLOTS * self.parts * self.rank * SIDE * self.array.dtype.itemsize

    def scratch(self, warpgroups: int) -> dict[str, Allocation]:
        slots = warpgroups * _SLOTS
        if self.along_rows:
            tiles = tma.buffer_for(self.array.shape, (slots, self.parts, self.rank, SIDE), self.array.dtype)
        else:
            tiles = mosaic.shared_tile((slots, self.parts, SIDE, self.rank), self.array.dtype)
        return {"tiles": tiles, "arrival": plgpu.Barrier(num_arrivals=self.parts, num_barriers=slots)}


@dataclasses.dataclass(frozen=True)
class FactorStream:
    """In the kernel: one warpgroup's view of a factor. In each `turn` it takes other tiles of the `source`."""

    factor: Factor
    source: Ref
    smem: Refs
    warpgroup: jax.Array

    def _slot(self, turn: Index) -> jax.Array:
        return self.warpgroup * _SLOTS + mosaic.divide(turn, _SLOTS)[1]

    def fetch(self, turn: Index, row: jax.Array, column: jax.Array) -> None:
        """Start the copies for the matrix's tile at this corner. All warps must be done with the turn before last."""
        slot = self._slot(turn)
        for part in range(self.factor.parts):
            if self.factor.along_rows:
                first = part * (self.source.shape[1] // self.factor.parts) + column
                window = self.source.at[:, pl.ds(first, SIDE)]
            else:
                window = self.source.at[pl.ds(row, SIDE)]
            buffer = tma.for_copies(self.smem["tiles"]).at[slot, part]
            plgpu.copy_gmem_to_smem(window, buffer, self.smem["arrival"].at[slot])

    def wait(self, turn: Index) -> None:
        plgpu.barrier_wait(self.smem["arrival"].at[self._slot(turn)])

    def tile(self, turn: Index, part: int = 0) -> wgmma.Shared:
        """`[SIDE, rank]`."""
        buffer = tma.for_threads(self.smem["tiles"]).at[self._slot(turn), part]
        return wgmma.Shared(buffer, transposed=self.factor.along_rows)
