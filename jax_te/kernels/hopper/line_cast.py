"""The quickest Hopper cast of groups of rows, for scales of 1 x 128 and values that are rounded to bfloat16 first.

A 128 x 128 tile waits in shared memory, and is read once by rows and once by columns. Four threads then hold all values
that share a scale, in either form. So this takes far fewer instructions and registers than `block_cast`, which holds
the tile in registers, and it computes a gate's two halves together.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx, row_copies, tile_lines
from jax_te.backend.ptx import Ref
from jax_te.kernels.groups import BLOCK, Groups
from jax_te.kernels.hopper import mosaic, tma
from jax_te.kernels.hopper.block_cast import in_bands, scale_and_inverse
from jax_te.kernels.hopper.block_loader import STRIP, STRIPS
from jax_te.kernels.hopper.mosaic import Arrays, Refs, Shapes
from jax_te.kernels.hopper.prologue import Prologue
from jax_te.quantization.operand import Request

_LINES = tile_lines.SHAPE[0]
_SLICE = (_LINES, 16)  # what a warpgroup computes at once


def covers(source: Prologue, request: Request) -> bool:
    """Whether `run` takes these. `block_cast` takes the rest."""
    is_bfloat16 = all(matrix.dtype == jnp.bfloat16 for matrix in source.matrices)
    is_rounded = source.is_copy or source.rounded_to == jnp.bfloat16
    only_casts = not (request.amax or request.column_sum)
    has_whole_tiles = source.width % BLOCK == 0
    return request.format.block == (1, BLOCK) and is_bfloat16 and is_rounded and only_casts and has_whole_tiles


def run(source: Prologue, groups: Groups, request: Request) -> Arrays:
    """The outputs of `block_cast.run` under the blocks' own scales."""
    cast = _LineCast(source, groups, request)
    inputs = source.inputs() | {"filled": groups.block_size}
    shape = (len(source.pieces), STRIPS, *STRIP)
    blocks = groups.blocks * cast.across
    if source.row_index is not None:
        scratch = {"tiles": mosaic.shared_tile(shape, jnp.bfloat16)}
        kernel = mosaic.kernel(
            "quantize_lines", cast.gathered, cast.outputs(), scratch, blocks=blocks, own_barriers=True
        )
        return kernel(inputs | {"row_index": source.row_index})
    scratch = {
        # As for a matrix of one row, because a block may start at any row.
        "tiles": tma.buffer_for((1, source.width), shape, jnp.bfloat16),
        "arrival": plgpu.Barrier(num_arrivals=len(source.pieces), num_barriers=STRIPS),
        "computed": plgpu.Barrier(num_arrivals=STRIPS),
    }
    kernel = mosaic.kernel("quantize_lines", cast.computed, cast.outputs(), scratch, blocks=blocks, warpgroups=STRIPS)
    return kernel(inputs | {"first": groups.block_start})


class _LineCast:
    """The kernel's outputs, and its two bodies. A block takes the tile in row `i` and column `j` of every part."""

    def __init__(self, source: Prologue, groups: Groups, request: Request) -> None:
        self.source = source
        self.request = request
        self.down = groups.blocks
        self.across = source.width // BLOCK

    def outputs(self) -> Shapes:
        rows = self.down * BLOCK
        width = self.source.width * self.source.parts
        shapes = {"rowwise": (rows, width), "columnwise": (self.down, width, BLOCK)}
        tables = {"rowwise": (width // BLOCK, rows), "columnwise": (self.down, width)}
        outputs: Shapes = {}
        for form in self.request.forms:
            outputs[form] = jax.ShapeDtypeStruct(shapes[form], self.request.format.dtype)
            outputs[f"{form}_scale_inv"] = mosaic.floats(*tables[form])
        if self.source.sums_rows:
            outputs["row_sum"] = mosaic.floats(self.across * STRIPS, rows)
        return outputs

    def gathered(self, ins: Refs, outs: Refs, smem: Refs) -> None:
        i, j = in_bands(jax.lax.axis_index("block"), self.down, self.across)
        ((name, _),) = self.source.pieces
        tile = smem["tiles"].at[0]
        row_copies.gather(tile, ins[name], ins["row_index"].at[pl.ds(i * BLOCK, BLOCK)], ins["filled"][i], j * BLOCK)
        pl.loop(0, BLOCK // _LINES)(lambda half: self._cast(tile, half, outs, i, j))

    def computed(self, ins: Refs, outs: Refs, smem: Refs) -> None:
        """Each of two warpgroups computes one strip of every part, and then casts half of their lines."""
        i, j = mosaic.divide(jax.lax.axis_index("block"), self.across)
        warpgroup = jax.lax.axis_index("warpgroup")
        self._compute_strip(ins, outs, smem, i, j, warpgroup)
        plgpu.barrier_arrive(smem["computed"])
        plgpu.barrier_wait(smem["computed"])

        @pl.loop(0, self.source.parts)
        def _(part: jax.Array) -> None:
            self._cast(tma.for_threads(smem["tiles"]).at[part], warpgroup, outs, i, part * self.across + j)

    def _compute_strip(self, ins: Refs, outs: Refs, smem: Refs, i: jax.Array, j: jax.Array, strip: jax.Array) -> None:
        """Load a strip of each of the source's pieces, and leave the parts in the place of the first ones."""
        source = self.source
        column = j * BLOCK + strip * STRIP[1]
        arrival = smem["arrival"].at[strip]
        first = ins["first"][i]
        for number, (name, start) in enumerate(source.pieces):
            window = ins[name].at[pl.ds(first, BLOCK), pl.ds(start + column, STRIP[1])]
            plgpu.copy_gmem_to_smem(window, tma.for_copies(smem["tiles"]).at[number, strip], arrival)
        rows = range(0, BLOCK, _LINES)
        vectors = [source.load_vectors(ins, i * BLOCK + row, column, _SLICE) for row in rows]
        filled = ins["filled"][i]
        plgpu.barrier_wait(arrival)
        tiles = tma.for_threads(smem["tiles"])
        for row, of_chunk in zip(rows, vectors, strict=True):
            chunks = [tiles.at[number, strip, pl.ds(row, _LINES)] for number in range(len(source.pieces))]
            row_sums = None if source.is_copy else self._compute_chunk(chunks, of_chunk)
            if row_sums is not None:
                outs["row_sum"][j * STRIPS + strip, pl.ds(i * BLOCK + row, _LINES)] = row_sums

        @pl.loop(0, jnp.where(filled < BLOCK, source.parts, 0))
        def zeros_beyond_the_group(part: jax.Array) -> None:
            values = tiles.at[part, strip]
            values[...] = jnp.where(mosaic.indices(0, STRIP, 0) < filled, _packed(values), 0.0)

    def _compute_chunk(self, chunks: Sequence[Ref], vectors: Sequence[jax.Array]) -> jax.Array | None:
        """Returns any sums of rows. A slice at a time, so that the registers leave room for other blocks."""
        source = self.source
        pieces = list(map(_packed, chunks))
        parts: list[list[jax.Array]] = [[] for _ in range(source.parts)]
        terms = None
        for column in range(0, STRIP[1], _SLICE[1]):
            results = source.fn(*(ptx.widened(piece[:, column : column + _SLICE[1]]) for piece in pieces), *vectors)
            for slices, result in zip(parts, results, strict=False):
                slices.append(mosaic.rounded(result, jnp.bfloat16))
            if source.sums_rows:
                terms = results[-1] if terms is None else terms + results[-1]
            ptx.keep_order()
        for chunk, slices in zip(chunks, parts, strict=False):
            chunk[...] = ptx.side_by_side(slices)
        return None if terms is None else jnp.sum(terms, axis=1)

    def _cast(self, tile: Ref, half: jax.Array, outs: Refs, i: jax.Array, j: jax.Array) -> None:
        """Half of the lines of each form, where `j` counts the tiles of all parts."""
        number_format = self.request.format
        for form in self.request.forms:
            is_columnwise = form == "columnwise"
            lines = tile_lines.load(tile, half, columns=is_columnwise)
            amax = jnp.max(ptx.folded_magnitudes(lines), axis=1).astype(jnp.float32)
            scale, inverse = scale_and_inverse(amax, 0, number_format, jnp.bfloat16)
            span = pl.ds((j if is_columnwise else i) * BLOCK + half * _LINES, _LINES)
            outs[f"{form}_scale_inv"][i if is_columnwise else j, span] = inverse
            target = outs[form].at[i, span] if is_columnwise else outs[form].at[span, pl.ds(j * BLOCK, BLOCK)]
            ptx.keep_order()  # widened any earlier, the lines take the registers of another block
            scaled = ptx.widened(jax.lax.optimization_barrier(lines)) * mosaic.spread(scale, 0, lines.shape)
            tile_lines.store(target, scaled.astype(number_format.dtype), columns=is_columnwise)
            ptx.keep_order()  # and so would the next form's


def _packed(ref: Ref) -> jax.Array:
    return plgpu.layout_cast(ref[...], mosaic.WGMMA)
