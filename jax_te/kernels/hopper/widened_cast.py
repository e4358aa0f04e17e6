"""The Hopper kernel that applies a step to tiles, rounds them to MXFP8 or NVFP4, and writes them for BF16 units.

Those units read either layout, so both forms lie in memory as the matrix does, and XLA folds the transposition of the
column-wise one into its product. NVFP4 takes a first pass, for the outer scales and the seeds of the random bits.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import manual_axes, patches
from jax_te.backend.patches import LAYOUT, TILE
from jax_te.backend.ptx import Ref
from jax_te.kernels.hopper import activation, mosaic, short_blocks
from jax_te.kernels.hopper.cast import prologue
from jax_te.kernels.hopper.mosaic import Arrays, Refs, Shapes
from jax_te.kernels.hopper.prologue import Prologue
from jax_te.kernels.steps import Activation, Steps
from jax_te.quantization import floats
from jax_te.quantization.formats import Block
from jax_te.quantization.operand import Form, Operand, Request
from jax_te.quantization.stochastic_rounding import random_bits, salted, seed_of_positions
from jax_te.quantization.tensor import QuantizedTensor

Corner = tuple[jax.Array, jax.Array]  # a tile's first row and column in the prologue's result
Finish = Callable[[jax.Array, Corner, Refs, Refs], Arrays]  # from a float32 tile to the tiles to store, by their names


@functools.partial(jax.jit, static_argnames="request")
def forward(steps: Steps, x: jax.Array, seed: jax.Array | None, request: Request) -> Operand:
    return _Cast(prologue(steps, x), request).run(seed)


@functools.partial(jax.jit, static_argnames="request")
def backward(
    steps: Steps, x: jax.Array, dy: jax.Array, seed: jax.Array | None, request: Request
) -> tuple[Operand, Steps]:
    """The gradient of an activation's input. An activation has no parameters to return."""
    step = steps[0].step
    assert isinstance(step, Activation)
    source = Prologue(functools.partial(activation.gradient, step), dy.shape[1], (dy, x), parts=step.parts)
    return _Cast(source, request).run(seed), steps


@dataclasses.dataclass(frozen=True)
class _Cast:
    """The passes of one cast."""

    source: Prologue
    request: Request

    @property
    def forms(self) -> list[Form]:
        """Those to write. With square blocks, one array is both."""
        return ["rowwise"] if self.request.format.is_symmetric else self.request.forms

    def block(self, form: Form) -> Block:
        block = self.request.format.block
        assert block is not None
        return block if form == "rowwise" else (block[1], block[0])

    def is_mixed(self, form: Form) -> bool:
        return form == "columnwise" and self.request.format.mixes_rows

    def shape(self, form: Form) -> tuple[int, int]:
        """As it lies in memory. The Hadamard transform fills the rows up to whole blocks."""
        rows, columns = _shape_of(self.source)
        return rows + (-rows % self.block(form)[0] if self.is_mixed(form) else 0), columns

    def run(self, seed: jax.Array | None) -> Operand:
        request = self.request
        stored: Shapes = {form: jax.ShapeDtypeStruct(self.shape(form), jnp.bfloat16) for form in self.forms}
        if request.plain is not None:
            stored["plain"] = jax.ShapeDtypeStruct(self.shape("rowwise"), request.plain)
        tables: Shapes = {}
        measured: Arrays = {}
        if request.format.has_two_levels:
            measured = self._measured(seed)
            tables |= {f"{form}_outer_inv": mosaic.floats(1) for form in self.forms}
        if request.column_sum:
            down, across = _tiles_of(self.source)
            tables["column_sum"] = mosaic.floats(down, across * TILE[1])
        outs = _over_tiles("quantize_and_widen", self.source, self._round_tile, measured, stored, tables)

        def tensor(form: Form) -> QuantizedTensor:
            written = form if form in self.forms else "rowwise"
            outer_inv = outs[f"{written}_outer_inv"].reshape(()) if measured else jnp.float32(1)
            return QuantizedTensor(outs[written] if form == "rowwise" else outs[written].T, outer_inv)

        return Operand(
            tensor("rowwise") if request.rowwise else None,
            tensor("columnwise") if request.columnwise else None,
            outs.get("plain"),
            column_sum=outs["column_sum"][:, : self.shape("rowwise")[1]].sum(0) if request.column_sum else None,
        )

    def _measured(self, seed: jax.Array | None) -> Arrays:
        """The first pass: each form's amax and, for stochastic rounding, the seed of its positions."""
        is_stochastic = self.request.format.rounds_stochastically
        tiles = _tiles_of(self.source)
        tables = {f"{form}_amax": mosaic.floats(*tiles) for form in self.forms}
        if is_stochastic:
            tables |= {f"{form}_checksum": jax.ShapeDtypeStruct(tiles, jnp.int32) for form in self.forms}
        outs = _over_tiles("measure_blocks", self.source, self._measure_tile, {}, {}, tables)
        measured = {}
        for form in self.forms:
            amax = floats.largest_across(floats.amax(outs[f"{form}_amax"]), self.request.across(form))
            measured[f"{form}_amax"] = amax[None]
            if is_stochastic:
                total = jnp.sum(outs[f"{form}_checksum"], dtype=jnp.int32)
                total = manual_axes.vary(total, manual_axes.varying(self.source.matrices))
                measured[f"{form}_seed"] = seed_of_positions(0, salted(total, seed))[None]
        return measured

    def _measure_tile(self, tile: jax.Array, corner: Corner, ins: Refs, outs: Refs) -> Arrays:
        place = _place_of(corner)
        for form in self.forms:
            values = self._values(form, tile)
            outs[f"{form}_amax"][place] = jnp.max(mosaic.magnitudes(short_blocks.peaks(values, self.block(form))))
            if self.request.format.rounds_stochastically:
                of_positions = random_bits(seed_of_positions(0, 0), self._positions(form, corner))
                hashes = random_bits(floats.to_bits(values), of_positions)
                sums = patches.thread_sum(_inside(hashes, corner, self.shape(form)))
                outs[f"{form}_checksum"][place] = jnp.sum(sums, dtype=jnp.int32)
        return {}

    def _round_tile(self, tile: jax.Array, corner: Corner, ins: Refs, outs: Refs) -> Arrays:
        results: Arrays = {form: self._rounded(form, tile, corner, ins, outs) for form in self.forms}
        if self.request.plain is not None:
            results["plain"] = tile.astype(self.request.plain)
        if self.request.column_sum:
            outs["column_sum"][_place_of(corner)[0], pl.ds(corner[1], TILE[1])] = jnp.sum(tile, axis=0)
        return results

    def _rounded(self, form: Form, tile: jax.Array, corner: Corner, ins: Refs, outs: Refs) -> jax.Array:
        number_format = self.request.format
        values = self._values(form, tile)
        block = self.block(form)
        if number_format.has_two_levels:
            outer, outer_inv = short_blocks.outer_scales(ins[f"{form}_amax"][0], number_format)
            scales = short_blocks.in_two_levels(values, block, number_format, outer, outer_inv)

            @pl.when(jax.lax.axis_index("block") == 0)
            def _() -> None:
                outs[f"{form}_outer_inv"][0] = outer_inv

        else:
            scales = short_blocks.in_one_level(values, block, number_format)
        hashes = None
        if number_format.rounds_stochastically:
            hashes = random_bits(ins[f"{form}_seed"][0], self._positions(form, corner))
        return short_blocks.widened(values, block, number_format, scales, hashes)

    def _values(self, form: Form, tile: jax.Array) -> jax.Array:
        """`Request.values_for`, not transposed."""
        return short_blocks.hadamard_transform(tile) if self.is_mixed(form) else tile

    def _positions(self, form: Form, corner: Corner) -> jax.Array:
        """The number of each of the tile's places, counted along the rows of the form."""
        rows, columns = self.shape(form)
        row, column = (_indices(corner, axis) for axis in (0, 1))
        return row * columns + column if form == "rowwise" else column * rows + row


def _over_tiles(name: str, source: Prologue, finish: Finish, inputs: Arrays, stored: Shapes, tables: Shapes) -> Arrays:
    """Run `finish` on each tile of the prologue's result. It returns tiles of the `stored`, and writes the `tables`."""
    inputs = source.inputs() | inputs
    down, across = _tiles_of(source)
    types = [inputs[matrix].dtype for matrix, _ in source.pieces]
    buffer_of = _assign_buffers(stored, types)
    scratch = {
        "buffers": [plgpu.SMEM(TILE, dtype) for dtype in types],
        "arrival": plgpu.Barrier(num_arrivals=len(source.pieces)),
    }

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        # From the end, because that is the part which the previous kernel has left in the cache.
        index = down * across - 1 - jax.lax.axis_index("block")
        rest, part = mosaic.divide(index, source.parts)  # neighbours share their input in L2
        i, j = mosaic.divide(rest, across // source.parts)
        tile = _load(source, (i * TILE[0], j * TILE[1]), part, ins, smem)
        corner = i * TILE[0], part * source.width + j * TILE[1]
        results = finish(_inside(tile, corner, _shape_of(source)), corner, ins, outs)
        if not results:
            return
        for output, result in results.items():
            patches.store(smem["buffers"][buffer_of[output]], result)
        plgpu.commit_smem()
        for output in results:
            plgpu.copy_smem_to_gmem(smem["buffers"][buffer_of[output]], outs[output].at[_window(corner)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return mosaic.kernel(name, body, stored | tables, scratch, blocks=down * across)(inputs)


def _assign_buffers(stored: Shapes, types: list[jnp.dtype]) -> dict[str, int]:
    """Each output's place among the buffers of these `types`, which grow by one if no input's buffer suits it.

    A thread writes only the places that it has read, so an output can take an input's buffer with no barrier.
    """
    places: dict[str, int] = {}
    for name, output in stored.items():
        free = (place for place, dtype in enumerate(types) if dtype == output.dtype and place not in places.values())
        places[name] = next(free, len(types))
        if places[name] == len(types):
            types.append(output.dtype)
    return places


def _load(source: Prologue, corner: Corner, part: jax.Array, ins: Refs, smem: Refs) -> jax.Array:
    """One part of what the prologue makes of the tiles at this corner of its matrices' parts."""
    row, column = corner
    buffers = smem["buffers"][: len(source.pieces)]
    for (name, start), buffer in zip(source.pieces, buffers, strict=True):
        plgpu.copy_gmem_to_smem(ins[name].at[_window((row, start + column))], buffer, smem["arrival"])
    vectors = [_vector(ins[f"row{number}"], corner, 0) for number in range(len(source.row_vectors))]
    vectors += [_vector(ins[f"column{number}"], corner, 1) for number in range(len(source.column_vectors))]
    if source.takes_columns:
        vectors.append(_indices(corner, 1))
    plgpu.barrier_wait(smem["arrival"])

    def one_part(number: int) -> jax.Array:
        tiles = [mosaic.load(buffer, LAYOUT).astype(jnp.float32) for buffer in buffers]
        return source.fn(*tiles, *vectors)[number]

    return jax.lax.switch(part, [functools.partial(one_part, number) for number in range(source.parts)])


def _vector(ref: Ref, corner: Corner, axis: int) -> jax.Array:
    return mosaic.load_vector(ref.at[pl.ds(corner[axis], TILE[axis])], axis, TILE, LAYOUT)


def _indices(corner: Corner, axis: int) -> jax.Array:
    return mosaic.indices(corner[axis], TILE, axis, LAYOUT)


def _inside(tile: jax.Array, corner: Corner, shape: tuple[int, int]) -> jax.Array:
    """The tile, with zeros where it reaches past a matrix of this shape."""
    for axis, size in enumerate(shape):
        if size % TILE[axis]:
            tile = jnp.where(_indices(corner, axis) < size, tile, 0)
    return tile


def _window(corner: Corner) -> tuple[pl.Slice, ...]:
    return tuple(map(pl.Slice, corner, TILE))


def _place_of(corner: Corner) -> tuple[jax.Array, ...]:
    """A tile's row and column among the tiles."""
    return tuple(mosaic.divide(start, size)[0] for start, size in zip(corner, TILE, strict=True))


def _shape_of(source: Prologue) -> tuple[int, int]:
    return source.rows, source.width * source.parts


def _tiles_of(source: Prologue) -> tuple[int, int]:
    return pl.cdiv(source.rows, TILE[0]), pl.cdiv(source.width, TILE[1]) * source.parts
