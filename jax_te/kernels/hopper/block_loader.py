"""Brings a 128 x 128 tile of a prologue's result into registers, as strips of columns, for `block_cast`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx, row_copies
from jax_te.backend.ptx import Ref
from jax_te.kernels.groups import BLOCK, Groups
from jax_te.kernels.hopper import mosaic, tma
from jax_te.kernels.hopper.mosaic import Allocation, Arrays, Index, Refs, Shapes
from jax_te.kernels.hopper.prologue import Prologue

STRIP = (BLOCK, 64)
STRIPS = BLOCK // STRIP[1]
_LOADED_BYTES = 64 << 10  # leaves room for two tiles on a multiprocessor


class BlockLoader:
    """With `groups`, each row of tiles is one of their blocks, which may start at any row of the matrix.

    The prologue's vectors along the rows then have an entry for each row of each block.
    """

    def __init__(self, source: Prologue, groups: Groups | None) -> None:
        self.source = source
        self.groups = groups
        self.rows = source.rows if groups is None else groups.blocks * BLOCK
        self._inputs = source.inputs()
        self._matrices = [self._inputs[name] for name, _ in source.pieces]
        tile_bytes = BLOCK * BLOCK * sum(matrix.dtype.itemsize for matrix in self._matrices)
        self._stages = STRIPS if tile_bytes <= _LOADED_BYTES else 1  # the strips that shared memory holds at once

    def inputs(self) -> Arrays:
        if self.groups is None:
            return self._inputs
        return self._inputs | {"first": self.groups.block_start, "filled": self.groups.block_size}

    def outputs(self) -> Shapes:
        if not self.source.sums_rows:
            return {}
        lines = pl.cdiv(self.source.width, BLOCK) * STRIPS
        return {"row_sum": mosaic.floats(lines, pl.cdiv(self.rows, BLOCK) * BLOCK)}

    def scratch(self) -> dict[str, Allocation]:
        shape = (self._stages, *STRIP)
        if self.groups is None:
            buffers = [tma.buffer_for(matrix.shape, shape, matrix.dtype) for matrix in self._matrices]
        else:
            buffers = [tma.shared_rows(shape, matrix.dtype) for matrix in self._matrices]
        return {"loaded": buffers, "arrival": plgpu.Barrier(num_arrivals=len(buffers), num_barriers=STRIPS)}

    def strips(self, ins: Refs, outs: Refs, smem: Refs, i: jax.Array, j: jax.Array) -> list[jax.Array]:
        """The tile in row `i` and column `j` of the tiles, with zeros beyond the matrix or the group.

        Values of 16 bits stay so, because they then take half the registers.
        """
        source = self.source
        row = i * BLOCK if self.groups is None else ins["first"][i]
        starts = [j * BLOCK + strip * STRIP[1] for strip in range(STRIPS)]
        # A gate's halves may meet in the middle of a tile, so each strip has its own part, and its column in that.
        places = [mosaic.divide(start, source.width) if source.parts > 1 else (0, start) for start in starts]
        for strip, (_, column) in enumerate(places):
            self._fetch(ins, smem, strip, row, column, only_to_cache=strip >= self._stages)
        strips = []
        for strip, (part, column) in enumerate(places):
            vectors = source.load_vectors(ins, i * BLOCK, column, STRIP)
            plgpu.barrier_wait(smem["arrival"].at[strip])
            tiles = [self._read(tma.for_threads(buffer).at[strip % self._stages]) for buffer in smem["loaded"]]
            if (following := strip + self._stages) < STRIPS:
                plgpu.commit_smem()  # every thread has read the buffers, so they can be filled again
                self._fetch(ins, smem, following, row, places[following][1], only_to_cache=False)
            compute = functools.partial(self._part, tiles, vectors, outs, (i * BLOCK, column))
            parts = [functools.partial(compute, number) for number in range(source.parts)]
            result = tiles[0] if source.is_copy else jax.lax.switch(part, parts)
            result = self._cut_off(result, ins, i, row, starts[strip])
            strips.append(result if source.rounded_to is None else mosaic.rounded(result, source.rounded_to))
        return strips

    def _fetch(self, ins: Refs, smem: Refs, strip: int, row: Index, column: Index, only_to_cache: bool) -> None:
        for (name, start), buffer in zip(self.source.pieces, smem["loaded"], strict=True):
            window = ins[name].at[pl.ds(row, BLOCK), pl.ds(start + column, STRIP[1])]
            if only_to_cache:
                plgpu.async_prefetch(window)
            else:
                target = tma.for_copies(buffer).at[strip % self._stages]
                plgpu.copy_gmem_to_smem(window, target, smem["arrival"].at[strip])

    def _read(self, buffer: Ref) -> jax.Array:
        if self.groups is None:
            return plgpu.layout_cast(buffer[...], mosaic.WGMMA)
        return mosaic.load(buffer, mosaic.WGMMA)

    def _part(
        self,
        tiles: Sequence[jax.Array],
        vectors: Sequence[jax.Array],
        outs: Refs,
        corner: tuple[Index, Index],
        number: int,
    ) -> jax.Array:
        """A strip of one part of the result. The strips of the first part also write any sums of rows."""
        if number:  # makes the branches differ, or the compiler widens all tiles ahead of both, and spills
            ptx.keep_order()
        if self.source.parts > 1:
            tiles = [jax.lax.optimization_barrier(tile) for tile in tiles]
        results = self.source.fn(*(tile.astype(jnp.float32) for tile in tiles), *vectors)
        if self.source.sums_rows and number == 0:
            row, column = corner
            line, _ = mosaic.divide(column, STRIP[1])
            outs["row_sum"][line, pl.ds(row, BLOCK)] = jnp.sum(results[-1], axis=1)
        return results[number]

    def _cut_off(self, strip: jax.Array, ins: Refs, i: jax.Array, row: Index, column: Index) -> jax.Array:
        if self.groups is None:
            edges = mosaic.edge(self.source.rows, BLOCK), mosaic.edge(self.source.width * self.source.parts, BLOCK)
            return mosaic.inside(strip, (row, column), edges)
        strip = mosaic.inside(strip, (row, column), (None, mosaic.edge(self.source.width * self.source.parts, BLOCK)))
        index = plgpu.layout_cast(jax.lax.broadcasted_iota(jnp.int32, STRIP, 0), mosaic.WGMMA)
        return jnp.where(index < ins["filled"][i], strip, 0.0)


class GatheringLoader(BlockLoader):
    """For a prologue that only picks rows. Its `row_index` has an entry for each row of each of the groups' blocks."""

    def inputs(self) -> Arrays:
        assert self.groups is not None and self.source.row_index is not None
        return self._inputs | {"row_index": self.source.row_index, "filled": self.groups.block_size}

    def scratch(self) -> dict[str, Allocation]:
        return {"loaded": mosaic.shared_tile((STRIPS, *STRIP), self._matrices[0].dtype)}

    def strips(self, ins: Refs, outs: Refs, smem: Refs, i: jax.Array, j: jax.Array) -> list[jax.Array]:
        ((name, _),) = self.source.pieces
        index = ins["row_index"].at[pl.ds(i * BLOCK, BLOCK)]
        row_copies.gather(smem["loaded"], ins[name], index, ins["filled"][i], j * BLOCK)
        return [plgpu.layout_cast(smem["loaded"][strip], mosaic.WGMMA) for strip in range(STRIPS)]
