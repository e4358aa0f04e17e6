"""The Hopper kernel that maps tiles and quantizes them under scales for blocks, or for rows and columns.

A warpgroup holds one 128 x 128 tile in registers, which is all that a block's scale depends on in either layout. It
holds the tile as two strips of 64 columns.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_te.backend import ptx
from jax_te.kernels.groups import BLOCK, Groups
from jax_te.kernels.hopper import mosaic, tensor_scale
from jax_te.kernels.hopper.block_loader import STRIP, STRIPS, BlockLoader, GatheringLoader
from jax_te.kernels.hopper.epilogue import CastEpilogue, tma_store
from jax_te.kernels.hopper.mosaic import Arrays, Refs, Shapes
from jax_te.kernels.hopper.prologue import Prologue
from jax_te.quantization import floats
from jax_te.quantization.formats import NumberFormat, ScaleType
from jax_te.quantization.operand import Form, Operand, Request
from jax_te.quantization.quantizer import UNSET, scale_for
from jax_te.quantization.tensor import QuantizedTensor

_AXIS = {"rowwise": 0, "columnwise": 1}  # along which a form's scales run
_GATHERED_BAND = 2  # tiles across; a matrix's rows are picked several times, and so narrow a band of it stays in L2


def quantize_blocks(source: Prologue, request: Request, source_dtype: DTypeLike) -> Operand:
    """The requested forms of the prologue's result. A row's scale takes a first pass over the whole row."""
    block = request.format.block
    assert block is not None
    measure: list[Form] = ["rowwise"] if request.amax else []
    width = source.width * source.parts
    shapes = {"rowwise": (source.rows, width), "columnwise": (width, source.rows)}
    tensors = {}
    if request.format.is_per_row:
        scales = row_scales(source, request, source_dtype)
        outs = run(source, request, scales={form: scale[None] for form, scale in scales.items()}, measure=measure)
        for form in request.forms:
            rows, columns = shapes[form]
            scale_inv = floats.divide(1.0, scales[form])[:rows, None]
            tensors[form] = QuantizedTensor(outs[form], scale_inv, (1, columns))
    else:
        outs = run(source, request, measure=measure, source_dtype=source_dtype)
        for form in request.forms:
            rows, _ = shapes[form]
            scale_inv = outs[f"{form}_scale_inv"][:, : rows : block[0]].T
            tensors[form] = QuantizedTensor(outs[form], scale_inv, block)
    return Operand(
        tensors.get("rowwise"),
        tensors.get("columnwise"),
        outs.get("plain"),
        amax=outs["rowwise_amax"].ravel() if request.amax else None,
        column_sum=outs["column_sum"][:, :width].sum(0) if request.column_sum else None,
    )


def row_scales(source: Prologue, request: Request, source_dtype: DTypeLike) -> Arrays:
    seen = run(source, Request(), measure=request.forms)
    scales: Arrays = {}
    for form in request.forms:
        amax = floats.largest_across(floats.amax(seen[f"{form}_amax"], 0), request.across(form))
        scales[form] = scale_for(request.format, amax, source_dtype)
    return scales


def run(
    source: Prologue,
    request: Request,
    *,
    scales: Arrays | None = None,
    measure: Sequence[Form] = (),
    groups: Groups | None = None,
    source_dtype: DTypeLike = jnp.float32,
    unless: jax.Array | None = None,
) -> Arrays:
    """One pass. Vectors come out as tables: `[tiles across, rows]` row-wise and `[tiles down, columns]` column-wise.

    The tables cover whole tiles, also where the matrix ends inside one.

    Args:
      source: What to quantize.
      request: The forms to write.
      scales: For each form, such a table or a single row of one; or under "tile", one scale for each row of tiles.
        Without them, the blocks' own are used, and their inverses come out as "<form>_scale_inv".
      measure: The forms whose "<form>_amax" is wanted.
      groups: Takes each row of tiles from one of their blocks. The column-wise form is then `[blocks, columns, 128]`.
      source_dtype: As for `scale_for`.
      unless: A delayed scale for each row of tiles. One block then takes each row, and skips it if its scale is set.
    """
    loader = BlockLoader(source, groups) if source.row_index is None else GatheringLoader(source, groups)
    cast = _BlockCast(loader, request, scales, measure, source_dtype)
    inputs = loader.inputs() | {f"{name}_scale": scale for name, scale in (scales or {}).items()}
    scratch = loader.scratch()
    for casting in cast.castings.values():
        scratch |= casting.scratch(STRIPS)
    in_a_row = cast.tiles_of_a_part * source.parts

    def own_tile(ins: Refs, outs: Refs, smem: Refs) -> None:
        index = jax.lax.axis_index("block")
        place = cast.in_rows(index) if source.row_index is None else _Place(*in_bands(index, cast.down, cast.across))
        cast.one_tile(place, ins, outs, smem)

    def own_row_if_unset(ins: Refs, outs: Refs, smem: Refs) -> None:
        row = jax.lax.axis_index("block")

        @pl.loop(0, jnp.where(ins["unless"][row] == UNSET, in_a_row, 0))
        def _(column: jax.Array) -> None:
            cast.one_tile(cast.in_rows(row * in_a_row + column), ins, outs, smem)
            plgpu.commit_smem()  # every thread has read the buffers, so they can be filled again

    if unless is None:
        return mosaic.kernel("quantize_blocks", own_tile, cast.outputs(), scratch, blocks=cast.down * in_a_row)(inputs)
    kernel = mosaic.kernel("quantize_blocks", own_row_if_unset, cast.outputs(), scratch, blocks=cast.down)
    return kernel(inputs | {"unless": unless})


def in_bands(index: jax.Array, down: int, across: int) -> tuple[jax.Array, jax.Array]:
    """The row and column of the tile of this index, if the tiles go down a band of columns before they move right."""
    band, rest = mosaic.divide(index, down * _GATHERED_BAND)
    first = band * _GATHERED_BAND
    i, j = mosaic.divide(rest, jnp.minimum(across - first, _GATHERED_BAND))
    return i, first + j


class _BlockCast:
    """The outputs of `run`, and its work on one tile."""

    def __init__(
        self,
        loader: BlockLoader,
        request: Request,
        scales: Arrays | None,
        measure: Sequence[Form],
        source_dtype: DTypeLike,
    ) -> None:
        self.loader = loader
        self.request = request
        self.scales = scales
        self.measure = measure
        self.source_dtype = source_dtype
        self.own_scales = request.forms if scales is None else []  # the forms whose scales the kernel finds itself
        self.width = loader.source.width * loader.source.parts
        self.down = pl.cdiv(loader.rows, BLOCK)
        self.across = pl.cdiv(self.width, BLOCK)
        self.tiles_of_a_part = pl.cdiv(self.across, loader.source.parts)
        # The two forms have different scales, so each has an epilogue. The plain copy goes with the row-wise one.
        requests = {
            "rowwise": dataclasses.replace(request, columnwise=False, amax=False),
            "columnwise": Request(request.number_format, columnwise=request.columnwise),
        }
        castings = {form: CastEpilogue(each, loader.rows, self.width, 1, STRIP) for form, each in requests.items()}
        self.castings = {form: casting for form, casting in castings.items() if casting.forms}

    def outputs(self) -> Shapes:
        outputs = self.loader.outputs()
        for casting in self.castings.values():
            outputs |= {name: shape for name, shape in casting.outputs().items() if name in casting.forms}
        if self.loader.groups is not None and self.request.columnwise:
            outputs["columnwise"] = outputs["columnwise"].update(shape=(self.down, self.width, BLOCK))
        tables = {
            "rowwise": mosaic.floats(self.across, self.down * BLOCK),
            "columnwise": mosaic.floats(self.down, self.across * BLOCK),
        }
        outputs |= {f"{form}_scale_inv": tables[form] for form in self.own_scales}
        outputs |= {f"{form}_amax": tables[form] for form in self.measure}
        if self.request.column_sum:
            outputs["column_sum"] = tables["columnwise"]
        return outputs

    def one_tile(self, place: "_Place", ins: Refs, outs: Refs, smem: Refs) -> None:
        strips = self.loader.strips(ins, outs, smem, place.i, place.j)
        is_square = bool(self.own_scales) and self.request.format.block == (BLOCK, BLOCK)
        amaxes = _amaxes(strips, {*self.own_scales, *self.measure}, is_square)
        for form in self.measure:
            place.store(outs[f"{form}_amax"], form, amaxes[form])
        if self.request.column_sum:
            place.store(outs["column_sum"], "columnwise", [jnp.sum(_wide(strip), axis=0) for strip in strips])
        scales: dict[str, list[jax.Array]] = {
            form: self._scales(form, place, amaxes, ins, outs) for form in self.request.forms
        }
        for number, (strip, column) in enumerate(zip(strips, place.columns, strict=True)):
            # Widened any earlier, a packed strip takes the registers of a third tile on the multiprocessor.
            values = _wide(ptx.finished(strip)) if strip.dtype.itemsize == 2 else strip
            for name, casting in self.castings.items():
                scale = scales[name][number % len(scales[name])] if name in scales else None
                casting.to_shared([values], scale, smem, number)
                if self.loader.groups is not None and name == "columnwise":
                    tma_store([casting], smem, number, {name: outs[name].at[place.i]}, 0, column)
                else:
                    tma_store([casting], smem, number, outs, place.i * BLOCK, column)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def in_rows(self, index: jax.Array) -> "_Place":
        """The tile of this index, if the tiles go along their rows."""
        rest, part = mosaic.divide(index, self.loader.source.parts)  # neighbours share their input in L2
        i, j = mosaic.divide(rest, self.tiles_of_a_part)
        # Of an odd number of tiles, the last is made twice.
        return _Place(i, jnp.minimum(j + part * self.tiles_of_a_part, self.across - 1))

    def _scales(
        self, form: Form, place: "_Place", amaxes: dict[str, list[jax.Array]], ins: Refs, outs: Refs
    ) -> list[jax.Array]:
        """The scales of a form, spread over a strip: one for both strips, or one for each."""
        axis = _AXIS[form]
        if self.scales is None:
            pairs = [scale_and_inverse(amax, axis, self.request.format, self.source_dtype) for amax in amaxes[form]]
            place.store(outs[f"{form}_scale_inv"], form, [inverse for _, inverse in pairs])
            return [mosaic.spread(scale, axis, STRIP) for scale, _ in pairs]
        if "tile" in self.scales:
            return [ins["tile_scale"][place.i]]
        line = place.line(form) if len(self.scales[form]) > 1 else 0
        return [mosaic.load_vector(ins[f"{form}_scale"].at[line].at[span], axis, STRIP) for span in place.spans(form)]


@dataclasses.dataclass(frozen=True)
class _Place:
    """The tile in row `i` and column `j` of the tiles. It has one vector along its rows, and one along each strip."""

    i: jax.Array
    j: jax.Array

    @property
    def columns(self) -> list[jax.Array]:
        """Where each strip starts."""
        return [self.j * BLOCK + strip * STRIP[1] for strip in range(STRIPS)]

    def line(self, form: Form) -> jax.Array:
        """The tile's row in a table of this form."""
        return self.j if form == "rowwise" else self.i

    def spans(self, form: Form) -> list[pl.Slice]:
        """The places of the tile's vectors within that row."""
        if form == "rowwise":
            return [pl.Slice(self.i * BLOCK, BLOCK)]
        return [pl.Slice(column, STRIP[1]) for column in self.columns]

    def store(self, table: ptx.Ref, form: Form, vectors: Sequence[jax.Array]) -> None:
        for span, vector in zip(self.spans(form), vectors, strict=True):
            table[self.line(form), span] = vector


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


def _amaxes(strips: Sequence[jax.Array], forms: Collection[Form], is_square: bool) -> dict[str, list[jax.Array]]:
    """The largest magnitudes along these forms' scales. If blocks are square, each entry is that of the whole tile."""
    is_packed = strips[0].dtype.itemsize == 2
    magnitudes = [ptx.packed_magnitudes(strip) if is_packed else mosaic.magnitudes(strip) for strip in strips]
    folded = functools.reduce(jnp.maximum, magnitudes)
    if is_square:
        rows = jnp.max(mosaic.spread(_wide(jnp.max(folded, axis=0)), 1, STRIP), axis=1)
        columns = jnp.max(mosaic.spread(_wide(jnp.max(folded, axis=1)), 0, STRIP), axis=0)
        return {"rowwise": [rows], "columnwise": [columns] * STRIPS}
    amaxes = {}
    if "columnwise" in forms:
        amaxes["columnwise"] = [_wide(jnp.max(strip, axis=0)) for strip in magnitudes]
    if "rowwise" in forms:
        amaxes["rowwise"] = [_wide(jnp.max(folded, axis=1))]
    return amaxes


def scale_and_inverse(
    amax: jax.Array, axis: int, number_format: NumberFormat, source_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """`scale_for` of a vector along a tile's `axis`, and its inverse."""
    if number_format.scale_type is ScaleType.FLOAT32:
        layout = mosaic.WGMMA.reduce(1 - axis)
        scale = tensor_scale.exact_scale(number_format, amax, layout, source_dtype)
        return scale, ptx.divide(1.0, scale, layout)
    # The bits of a quotient are those of 1 plus the difference of the operands' bits, as far as the exponent goes.
    bits = jax.lax.bitcast_convert_type(amax, jnp.int32)
    is_usable = (bits > 0) & (bits < floats.INFINITY_BITS)
    one = int(np.float32(1).view(np.int32))
    largest = int(np.float32(number_format.largest).view(np.int32))
    scale = jnp.where(is_usable, (jnp.minimum(largest - bits, one) + one) & floats.INFINITY_BITS, one)
    return floats.from_bits(scale), floats.from_bits(jnp.maximum(2 * one - scale, 1 << 22))
