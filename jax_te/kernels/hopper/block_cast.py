"""The Hopper kernel that maps tiles and quantizes them under scales for blocks, or for rows and columns.

A warpgroup holds one 128 x 128 tile in registers, which is all that a block's scale depends on in either layout.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_te.kernels.groups import BLOCK, Groups
from jax_te.kernels.hopper import mosaic, ptx, tensor_scale, tma
from jax_te.kernels.hopper.epilogue import CastEpilogue, tma_store
from jax_te.kernels.hopper.prologue import Prologue
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.quantizer import UNSET, WHOLE_ROW, QuantizedTensor, Quantizer

_STRIP = (BLOCK, 64)
_STRIPS = BLOCK // _STRIP[1]
_LOADED_BYTES = 64 << 10  # leaves room for two tiles on a multiprocessor
_AXIS = {"rowwise": 0, "columnwise": 1}  # along which a layout's scales run


def quantize_blocks(source: Prologue, request: Request, source_dtype: DTypeLike) -> Operand:
    """The requested forms of the map's result. A row's scale is known only after a first pass over the whole row."""
    quantizer, forms = request.quantizer, layouts(request)
    assert quantizer is not None and quantizer.block is not None
    tensors, measure = {}, ["rowwise"] if request.amax else []
    rows, width = len(source.matrices[0]), source.width * source.parts
    shapes = {"rowwise": (rows, width), "columnwise": (width, rows)}
    if quantizer.block[1] == WHOLE_ROW:
        seen = run(source, Request(), measure=forms)
        amaxes = {n: floats.largest_across(floats.amax(seen[f"{n}_amax"], 0), request.across(n)) for n in forms}
        scales = {name: quantizer.scale_for(amax, source_dtype) for name, amax in amaxes.items()}
        outs = run(source, request, scales={name: scale[None] for name, scale in scales.items()}, measure=measure)
        for name, scale in scales.items():
            tensors[name] = QuantizedTensor(
                outs[name], floats.divide(1.0, scale)[: shapes[name][0], None], (1, shapes[name][1])
            )
    else:
        outs = run(source, request, measure=measure, source_dtype=source_dtype)
        for name in forms:
            scale_inv = outs[f"{name}_scale_inv"][:, : shapes[name][0] : quantizer.block[0]].T
            tensors[name] = QuantizedTensor(outs[name], scale_inv, quantizer.block)
    column_sum = outs["column_sum"][:, :width].sum(0) if request.column_sum else None
    amax = outs["rowwise_amax"].ravel() if request.amax else None
    return Operand(tensors.get("rowwise"), tensors.get("columnwise"), outs.get("plain"), amax, column_sum)


def layouts(request: Request) -> list[str]:
    return [name for name in _AXIS if getattr(request, name)]


def run(
    source: Prologue,
    request: Request,
    *,
    scales: dict[str, jax.Array] | None = None,
    measure: Sequence[str] = (),
    groups: Groups | None = None,
    source_dtype: DTypeLike = jnp.float32,
    unless: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """One pass. Vectors come out as tables: `[tiles across, rows]` row-wise and `[tiles down, columns]` column-wise.

    The tables cover whole tiles, also where the matrix ends inside one.

    Args:
      source: What to quantize.
      request: The forms to write.
      scales: For each layout, such a table or a single row of one; or under "tile", one scale for each row of tiles.
        Without them, the blocks' own are used, and their inverses come out as "<layout>_scale_inv".
      measure: The layouts whose "<layout>_amax" is wanted.
      groups: Takes each row of tiles from one of their blocks. The column-wise form is then `[blocks, columns, 128]`.
      source_dtype: As for `Quantizer.scale_for`.
      unless: A delayed scale for each row of tiles. One block then takes each row, and skips it if its scale is set.
    """
    rows = len(source.matrices[0]) if groups is None else groups.blocks * BLOCK
    width, forms = source.width * source.parts, layouts(request)
    grid = (pl.cdiv(rows, BLOCK), pl.cdiv(width, BLOCK))
    tiles_of_a_part = pl.cdiv(grid[1], source.parts)
    own_scales = forms if scales is None else []
    table = {"rowwise": (grid[1], grid[0] * BLOCK), "columnwise": (grid[0], grid[1] * BLOCK)}
    castings = {
        "rowwise": CastEpilogue(dataclasses.replace(request, columnwise=False, amax=False), rows, width, 1, _STRIP),
        "columnwise": CastEpilogue(Request(request.quantizer, columnwise=request.columnwise), rows, width, 1, _STRIP),
    }
    castings = {name: casting for name, casting in castings.items() if casting.forms}
    loader = _Loader(source, groups)
    inputs = loader.inputs() | {f"{name}_scale": scale for name, scale in (scales or {}).items()}
    outputs = {name: shape for w in castings.values() for name, shape in w.outputs().items() if name in w.forms}
    if groups is not None and request.columnwise:
        outputs["columnwise"] = outputs["columnwise"].update(shape=(grid[0], width, BLOCK))
    vectors = {f"{name}_scale_inv": name for name in own_scales} | {f"{name}_amax": name for name in measure}
    vectors |= {"column_sum": "columnwise"} if request.column_sum else {}
    outputs |= {key: jax.ShapeDtypeStruct(table[name], jnp.float32) for key, name in vectors.items()}
    scratch = loader.scratch() | {k: v for casting in castings.values() for k, v in casting.scratch(_STRIPS).items()}
    square = bool(own_scales) and request.quantizer is not None and request.quantizer.block == (BLOCK, BLOCK)

    def one_tile(index: jax.Array, ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> None:
        rest, part = mosaic.divide(index, source.parts)  # neighbours share their input in L2
        i, j = mosaic.divide(rest, tiles_of_a_part)
        j = jnp.minimum(j + part * tiles_of_a_part, grid[1] - 1)  # of an odd number, the last tile is made twice
        strips = loader.strips(ins, smem, i, j)
        columns = [j * BLOCK + strip * _STRIP[1] for strip in range(_STRIPS)]
        # A tile has one vector along its rows, and one along the columns of each strip.
        spans = {"rowwise": [pl.ds(i * BLOCK, BLOCK)], "columnwise": [pl.ds(column, _STRIP[1]) for column in columns]}
        line = {"rowwise": j, "columnwise": i}

        def store(key: str, values: Sequence[jax.Array]) -> None:
            for span, value in zip(spans[vectors[key]], values, strict=True):
                outs[key][line[vectors[key]], span] = value

        amaxes = _amaxes(strips, {*own_scales, *measure}, square)
        for name in measure:
            store(f"{name}_amax", amaxes[name])
        if request.column_sum:
            store("column_sum", [jnp.sum(strip, axis=0) for strip in strips])
        factors: dict[str, list[Any]] = {"rowwise": [None]}
        for name in forms:
            if scales is None:
                assert request.quantizer is not None
                pairs = [_scale_for(amax, _AXIS[name], request.quantizer, source_dtype) for amax in amaxes[name]]
                store(f"{name}_scale_inv", [inverse for _, inverse in pairs])
                factors[name] = [mosaic.spread(scale, _AXIS[name], _STRIP) for scale, _ in pairs]
            elif "tile" in scales:
                factors[name] = [ins["tile_scale"][i]]
            else:
                ref = ins[f"{name}_scale"].at[line[name] if len(scales[name]) > 1 else 0]
                factors[name] = [mosaic.load_vector(ref.at[span], _AXIS[name], _STRIP) for span in spans[name]]
        for strip, column in enumerate(columns):
            for name, casting in castings.items():
                casting.to_shared([strips[strip]], factors[name][strip % len(factors[name])], smem, strip)
                if groups is not None and name == "columnwise":
                    tma_store([casting], smem, strip, {name: outs[name].at[i]}, 0, column)
                else:
                    tma_store([casting], smem, strip, outs, i * BLOCK, column)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def own_tile(*refs: dict[str, Any]) -> None:
        one_tile(jax.lax.axis_index("block"), *refs)

    def own_row_if_unset(ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> None:
        row = jax.lax.axis_index("block")

        @pl.loop(0, jnp.where(ins["unless"][row] == UNSET, across, 0))
        def _(column: jax.Array) -> None:
            one_tile(row * across + column, ins, outs, smem)
            plgpu.commit_smem()  # every thread has read the buffers, so they can be filled again

    across = tiles_of_a_part * source.parts
    body, blocks = (own_tile, grid[0] * across) if unless is None else (own_row_if_unset, grid[0])
    if unless is not None:
        inputs["unless"] = unless
    return mosaic.kernel("quantize_blocks", body, outputs, scratch, grid=(blocks,), grid_names=("block",))(inputs)


class _Loader:
    """Brings a tile of the map's result into registers, as strips of columns."""

    def __init__(self, source: Prologue, groups: Groups | None) -> None:
        self.source, self.groups = source, groups
        self.pieces = [
            (n, start) for n, m in enumerate(source.matrices) for start in range(0, m.shape[1], source.width)
        ]
        self.dtypes = [source.matrices[n].dtype for n, _ in self.pieces]
        tile_bytes = BLOCK * BLOCK * sum(dtype.itemsize for dtype in self.dtypes)
        self.stages = _STRIPS if tile_bytes <= _LOADED_BYTES else 1

    def inputs(self) -> dict[str, jax.Array]:
        inputs = self.source.inputs()
        if self.groups is not None:
            inputs |= {"first": self.groups.block_start, "filled": self.groups.block_size}
        return inputs

    def scratch(self) -> dict[str, Any]:
        shape, matrices = (self.stages, *_STRIP), [self.source.matrices[n] for n, _ in self.pieces]
        return {
            "loaded": [
                tma.buffer_for(m.shape, shape, m.dtype) if self.groups is None else tma.shared_rows(shape, m.dtype)
                for m in matrices
            ],
            "arrival": plgpu.Barrier(num_arrivals=len(self.pieces), num_barriers=_STRIPS),
        }

    def strips(self, ins: dict[str, Any], smem: dict[str, Any], i: Any, j: Any) -> list[jax.Array]:
        row, source = i * BLOCK if self.groups is None else ins["first"][i], self.source
        starts = [j * BLOCK + strip * _STRIP[1] for strip in range(_STRIPS)]
        # A gate's halves may meet in the middle of a tile, so each strip has its own part.
        places = [mosaic.divide(start, source.width) if source.parts > 1 else (0, start) for start in starts]
        columns, shape = [column for _, column in places], (len(source.matrices[0]), source.width * source.parts)
        rows, width = (size if size % BLOCK and self.groups is None else None for size in shape)

        def fetch(strip: int, ahead: bool) -> None:
            for (n, start), buffer in zip(self.pieces, smem["loaded"], strict=True):
                window = ins[f"matrix{n}"].at[pl.ds(row, BLOCK), pl.ds(start + columns[strip], _STRIP[1])]
                if ahead:
                    plgpu.async_prefetch(window)
                else:
                    plgpu.copy_gmem_to_smem(
                        window, tma.for_copies(buffer).at[strip % self.stages], smem["arrival"].at[strip]
                    )

        for strip in range(_STRIPS):
            fetch(strip, ahead=strip >= self.stages)
        strips = []
        for strip, column in enumerate(columns):
            vectors = self.source.load_vectors(ins, row, column, _STRIP)
            plgpu.barrier_wait(smem["arrival"].at[strip])
            tiles = [self._read(tma.for_threads(buffer).at[strip % self.stages]) for buffer in smem["loaded"]]
            if strip + self.stages < _STRIPS:
                plgpu.commit_smem()  # every thread has read the buffers, so they can be filled again
                fetch(strip + self.stages, ahead=False)
            parts = [functools.partial(self._part, number, tiles, vectors) for number in range(self.source.parts)]
            result = mosaic.inside(jax.lax.switch(places[strip][0], parts), (row, starts[strip]), (rows, width))
            if self.groups is not None:
                index = plgpu.layout_cast(jax.lax.broadcasted_iota(jnp.int32, _STRIP, 0), mosaic.WGMMA)
                result = jnp.where(index < ins["filled"][i], result, 0.0)
            strips.append(result)
        return strips

    def _read(self, buffer: Any) -> jax.Array:
        if self.groups is None:
            return plgpu.layout_cast(buffer[...], mosaic.WGMMA)
        return mosaic.load(buffer, mosaic.WGMMA)

    def _part(self, number: int, tiles: Sequence[jax.Array], vectors: Sequence[jax.Array]) -> jax.Array:
        return self.source.fn(*(tile.astype(jnp.float32) for tile in tiles), *vectors)[number]


def _amaxes(strips: Sequence[jax.Array], wanted: set[str], square: bool) -> dict[str, list[jax.Array]]:
    """The largest magnitudes along the wanted layouts. If `square`, each entry is that of the whole tile."""
    magnitudes = [mosaic.magnitudes(strip) for strip in strips]
    folded = functools.reduce(jnp.maximum, magnitudes)
    if square:
        rows = jnp.max(mosaic.spread(jnp.max(folded, axis=0), 1, _STRIP), axis=1)
        columns = jnp.max(mosaic.spread(jnp.max(folded, axis=1), 0, _STRIP), axis=0)
        return {"rowwise": [rows], "columnwise": [columns] * _STRIPS}
    return {
        name: [jnp.max(folded, axis=1)] if name == "rowwise" else [jnp.max(tile, axis=0) for tile in magnitudes]
        for name in sorted(wanted)
    }


def _scale_for(
    amax: jax.Array, axis: int, quantizer: Quantizer, source_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """`Quantizer.scale_for` of a vector along a tile's `axis`, and its inverse."""
    if quantizer.rounding == "none":
        layout = mosaic.WGMMA.reduce(1 - axis)
        scale = tensor_scale.scale_for(quantizer, amax, layout, source_dtype)
        return scale, ptx.divide(1.0, scale, layout)
    bits = jax.lax.bitcast_convert_type(amax, jnp.int32)
    usable = (bits > 0) & (bits < floats.INFINITY_BITS)
    # The bits of a quotient are those of 1 plus the difference of the operands' bits, as far as the exponent goes.
    one, limit = (int(np.float32(value).view(np.int32)) for value in (1, quantizer.fp8_max))
    scale = jnp.where(usable, (jnp.minimum(limit - bits, one) + one) & floats.INFINITY_BITS, one)
    return floats.from_bits(scale), floats.from_bits(jnp.maximum(2 * one - scale, 1 << 22))
