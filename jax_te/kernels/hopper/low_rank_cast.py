"""The Hopper cast that also multiplies each tile by an adapter's thin factors.

One product sums along the rows and the other down the columns. So a warpgroup takes a patch of tiles, a few high and
many wide, and goes down one column of it after another. It writes its sums for XLA to add up, in a fixed order. The
warpgroups of a block share nothing: they are together so that the assembler leaves registers for all of them.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices, ptx, wgmma
from jax_te.backend.ptx import Ref
from jax_te.kernels.hopper import activation, block_cast, cast, mosaic, tma
from jax_te.kernels.hopper.epilogue import CastEpilogue, as_operand, largest, tma_store
from jax_te.kernels.hopper.mosaic import Allocation, Arrays, Index, Refs, Shapes
from jax_te.kernels.hopper.prologue import Prologue
from jax_te.kernels.hopper.tensor_scale import read_scale_alone, with_a_scale
from jax_te.kernels.hopper.thin_factors import SIDE, Factor, FactorStream
from jax_te.kernels.low_rank import Thin
from jax_te.kernels.steps import Activation, Steps
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.tensor import QuantizedTensor

_TILE = (SIDE, SIDE)
_TILE_BYTES = SIDE * SIDE * 2
_SHARED_BYTES = 222 << 10  # of a multiprocessor, for its warpgroups' buffers


@functools.partial(jax.jit, static_argnames="request")
def forward(
    steps: Steps, x: jax.Array, scales: jax.Array | None, factors: Thin, request: Request
) -> tuple[Operand, Thin]:
    return _quantize(cast.prologue(steps, x), steps, scales, factors, request)


@functools.partial(jax.jit, static_argnames="request")
def backward(
    steps: Steps, x: jax.Array | None, dy: jax.Array, scales: jax.Array | None, factors: Thin, request: Request
) -> tuple[Operand, Steps, Thin]:
    operand, products = _quantize(cast.gradient_prologue(steps, x, dy), steps, scales, factors, request)
    return operand, steps, products


def _quantize(
    source: Prologue, steps: Steps, scales: jax.Array | None, factors: Thin, request: Request
) -> tuple[Operand, Thin]:
    def run(scale_inputs: Arrays, wanted: Request) -> Arrays:
        if wanted.quantizes != request.quantizes:  # the pass that only measures
            return cast.run(source, scale_inputs, wanted)
        return _Patches(source, steps, factors, wanted).run(scale_inputs)

    if request.quantizes and request.format.is_per_row:
        row_scales = block_cast.row_scales(source, request, jnp.float32 if steps else source.matrices[0].dtype)[
            "rowwise"
        ]
        outs = run({"row_scales": row_scales}, request)
        scale_inv = floats.divide(1.0, row_scales)[: source.rows, None]
        rowwise = QuantizedTensor(outs["rowwise"], scale_inv, (1, source.width * source.parts))
        operand = Operand(rowwise, amax=outs.get("amax"))
    else:
        outs = with_a_scale(run, scales, request)
        operand = as_operand(outs)
    sums = {
        name: outs[name].sum(0)[:, : factor.shape[1]]
        for name, factor in factors._asdict().items()
        if factor is not None
    }
    if "of_rows" in sums:
        sums["of_rows"] = sums["of_rows"][: source.rows].astype(factors.dtype)
    return operand, Thin(**sums)


class _Term(NamedTuple):
    """A product that sums down the columns: its factor, which result of the prologue it takes, and its first column."""

    factor: str
    result: int
    start: int


class _Carried(NamedTuple):
    """The sums of each row of tiles, with the next one's first; those of this column's terms; each thread's amax."""

    of_rows: list[jax.Array]
    of_columns: list[jax.Array]
    amax: jax.Array | None


class _Patches:
    """The sizes of one kernel, and its body. The `source` runs the `steps`, or takes their gradient."""

    def __init__(self, source: Prologue, steps: Steps, factors: Thin, request: Request) -> None:
        self.source = source
        self.steps = steps
        self.request = request
        self.dtype = factors.dtype
        self.casting = CastEpilogue(request, source.rows, source.width, source.parts, _TILE)
        given = {name: factor for name, factor in factors._asdict().items() if factor is not None}
        self.factors = {name: Factor.of(factor, name == "of_rows", source.parts) for name, factor in given.items()}
        self.row_parts = range(source.parts if "of_rows" in given else 0)
        parts = range(source.parts if "of_columns" in given else 0)
        self.terms = [_Term("of_columns", part, part * source.width) for part in parts]
        if "of_output" in given:
            self.terms.append(_Term("of_output", source.parts, 0))
        self.results = source.parts + ("of_output" in given)

        ranks = sum(self.factors[term.factor].rank for term in self.terms)
        if self.row_parts and self.terms:  # the registers hold sums for each row of tiles, and for each term
            most = 2
            height = 4 if ranks <= 80 else 2
        else:
            most = 4
            height = 8 if self.terms else 1
        self.warpgroups = next(count for count in range(most, 0, -1) if self._stages_for(count) >= 2)
        self.stages = self._stages_for(self.warpgroups)

        down = pl.cdiv(source.rows, SIDE)
        self.across = source.width // SIDE
        self.height = min(height, down)
        self.bands = pl.cdiv(down, self.height)
        self.strips = min(max(self.warpgroups * devices.multiprocessors() // self.bands, 1), self.across)
        self.patches = self.bands * self.strips

    def _stages_for(self, warpgroups: int) -> int:
        """How many tiles each of them can load ahead."""
        factor_bytes = sum(factor.shared_bytes for factor in self.factors.values())
        result_bytes = (2 * self.results + self.source.parts * len(self.request.forms)) * _TILE_BYTES // 2
        spare_bytes = _SHARED_BYTES // warpgroups - factor_bytes - result_bytes
        return min(spare_bytes // (len(self.source.pieces) * _TILE_BYTES), 6)

    def run(self, scale_inputs: Arrays) -> Arrays:
        inputs = self.source.inputs() | {name: factor.array for name, factor in self.factors.items()} | scale_inputs
        arrays = self._outputs(), self._scratch(inputs)
        blocks = pl.cdiv(self.patches, self.warpgroups)
        # With a barrier around each store, all results of a tile would have to wait in registers.
        kernel = mosaic.kernel(
            "quantize_low_rank", self._body, *arrays, blocks=blocks, warpgroups=self.warpgroups, own_barriers=True
        )
        return kernel(inputs)

    def _outputs(self) -> Shapes:
        width = self.source.width
        sizes = {
            "of_rows": (self.strips, self.bands * self.height * SIDE),
            "of_columns": (self.bands, width * self.source.parts),
            "of_output": (self.bands, width),
        }
        outputs = {name: mosaic.floats(*sizes[name], factor.rank) for name, factor in self.factors.items()}
        if self.request.amax:
            outputs["amax"] = mosaic.floats(self.patches)
        return outputs | self.casting.outputs()

    def _scratch(self, inputs: Arrays) -> dict[str, Allocation]:
        stages = (self.warpgroups, self.stages, *_TILE)
        scratch = self.casting.scratch(self.warpgroups) | {
            "loaded": [
                tma.buffer_for(inputs[name].shape, stages, inputs[name].dtype) for name, _ in self.source.pieces
            ],
            "full": plgpu.Barrier(num_arrivals=len(self.source.pieces), num_barriers=self.warpgroups * self.stages),
            "results": [mosaic.shared_tile((self.warpgroups, *_TILE), self.dtype)] * self.results,
            "warp_amax": plgpu.SMEM((self.warpgroups, 4), jnp.float32),
        }
        return scratch | {name: factor.scratch(self.warpgroups) for name, factor in self.factors.items()}

    def _body(self, ins: Refs, outs: Refs, smem: Refs) -> None:
        patch = _Patch(self, ins, outs, smem)
        pl.when(patch.number < self.patches)(patch.run)


class _Patch:
    """In the kernel: one warpgroup's patch. Its tiles are numbered in the order in which it takes them."""

    def __init__(self, whole: _Patches, ins: Refs, outs: Refs, smem: Refs) -> None:
        self.whole = whole
        self.ins = ins
        self.outs = outs
        self.smem = smem
        # Its place in each of the buffers.
        self.own = ptx.uniform(jax.lax.axis_index("warpgroup")) if whole.warpgroups > 1 else jnp.int32(0)
        self.number = jax.lax.axis_index("block") * whole.warpgroups + self.own
        self.band, self.strip = mosaic.divide(self.number, whole.strips)
        # Neighbouring patches take neighbouring columns, so together they read long runs of memory.
        self.columns, _ = mosaic.divide(whole.across - self.strip + whole.strips - 1, whole.strips)
        self.tiles = self.columns * whole.height
        self.factors = {
            name: FactorStream(each, ins[name], smem[name], self.own) for name, each in whole.factors.items()
        }

    def run(self) -> None:
        whole = self.whole
        for factor in self.factors.values():
            factor.fetch(0, *self._corner(0))
        pl.loop(0, jnp.minimum(self.tiles, whole.stages))(self._fetch)
        scale = read_scale_alone(self.ins, whole.request) if "scales" in self.ins else None
        of_rows = [self._zeros("of_rows")] * whole.height if whole.row_parts else []
        start = _Carried(of_rows, [], ptx.zeros() if whole.request.amax else None)
        end = jax.lax.fori_loop(0, self.columns, functools.partial(self._one_column, scale), start)
        for number, total in enumerate(end.of_rows):
            self.outs["of_rows"][self.strip, pl.ds((self.band * whole.height + number) * SIDE, SIDE)] = total
        if end.amax is not None:
            self.outs["amax"][self.number] = ptx.warpgroup_max(end.amax, self.smem["warp_amax"].at[self.own])
        pl.when(self.number == 0)(lambda: whole.casting.write_scale_inv(self.outs, scale))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _has_tiles(self, stage: jax.Array) -> Ref:
        return self.smem["full"].at[self.own * self.whole.stages + stage]

    def _zeros(self, factor: str) -> jax.Array:
        return mosaic.zeros((SIDE, self.whole.factors[factor].rank))

    def _corner(self, tile: Index) -> tuple[jax.Array, jax.Array]:
        across, down = mosaic.divide(tile, self.whole.height)
        return (self.band * self.whole.height + down) * SIDE, (across * self.whole.strips + self.strip) * SIDE

    def _within_vectors(self, row: jax.Array) -> jax.Array:
        """The last band may reach further than the vectors along the rows do."""
        return jnp.minimum(row, (self.whole.source.rows - 1) // SIDE * SIDE)

    def _fetch(self, tile: jax.Array) -> None:
        whole = self.whole
        row, column = self._corner(tile)
        _, stage = mosaic.divide(tile, whole.stages)
        for (name, start), buffer in zip(whole.source.pieces, self.smem["loaded"], strict=True):
            window = self.ins[name].at[pl.ds(row, SIDE), pl.ds(start + column, SIDE)]
            plgpu.copy_gmem_to_smem(window, tma.for_copies(buffer).at[self.own, stage], self._has_tiles(stage))

    def _turn(self, name: str, tile: jax.Array) -> tuple[jax.Array, jax.Array | bool]:
        """A factor's turn, and whether it begins with this tile. That for the rows has one turn for each column."""
        if name != "of_rows":
            return tile, True
        across, down = mosaic.divide(tile, self.whole.height)
        return across, down == 0

    def _fetch_factors(self, tile: jax.Array) -> None:
        for name, factor in self.factors.items():
            turn, begins = self._turn(name, tile)
            pl.when((tile < self.tiles) & begins)(functools.partial(factor.fetch, turn, *self._corner(tile)))

    def _one_column(self, scale: jax.Array | None, index: jax.Array, carried: _Carried) -> _Carried:
        whole = self.whole
        first = index * whole.height
        carried = carried._replace(of_columns=[self._zeros(term.factor) for term in whole.terms])
        carried = jax.lax.fori_loop(0, whole.height, lambda n, sums: self._one_tile(scale, first + n, sums), carried)
        _, column = self._corner(first)
        for term, total in zip(whole.terms, carried.of_columns, strict=True):
            self.outs[term.factor][self.band, pl.ds(term.start + column, SIDE)] = total
        return carried._replace(of_columns=[])

    def _one_tile(self, scale: jax.Array | None, tile: jax.Array, carried: _Carried) -> _Carried:
        whole = self.whole
        row, column = self._corner(tile)
        _, stage = mosaic.divide(tile, whole.stages)
        if "row_scales" in self.ins:
            scale = mosaic.load_vector(self.ins["row_scales"].at[pl.ds(self._within_vectors(row), SIDE)], 0, _TILE)
        vectors = whole.source.load_vectors(self.ins, self._within_vectors(row), column, _TILE)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # also waits for all warps, so the last tile has left
        self._fetch_factors(tile + 1)
        plgpu.barrier_wait(self._has_tiles(stage))

        results = self._results(stage, row, column, vectors)
        buffers = [buffer.at[self.own] for buffer in self.smem["results"]]
        for buffer, result in reversed(list(zip(buffers, results, strict=True))):
            buffer[...] = result.astype(whole.dtype)
        seen = whole.casting.to_shared(results[: whole.source.parts], scale, self.smem, self.own)
        amax = largest([carried.amax, seen])
        if amax is not None:
            amax = ptx.finished(amax)  # or the results stay in registers during the products
        tma_store([whole.casting], self.smem, self.own, self.outs, row, column)  # every warp has now read the stage
        pl.when(tile + whole.stages < self.tiles)(lambda: self._fetch(tile + whole.stages))
        return self._with_thin_products(carried, tile, buffers)._replace(amax=amax)

    def _results(
        self, stage: jax.Array, row: jax.Array, column: jax.Array, vectors: list[jax.Array]
    ) -> list[jax.Array]:
        """The prologue's parts, and then the activation's output if that has a factor."""
        whole = self.whole
        source = whole.source
        tiles = [mosaic.load_tile(tma.for_threads(buffer).at[self.own, stage]) for buffer in self.smem["loaded"]]
        results = list(source.fn(*tiles, *vectors))
        if whole.results > source.parts:
            step = whole.steps[0].step
            assert isinstance(step, Activation)
            results += activation.activate(step, *tiles[1:])
        edges = mosaic.edge(source.rows, whole.height * SIDE), None
        return [mosaic.inside(result, (row, column), edges) for result in results]

    def _with_thin_products(self, carried: _Carried, tile: jax.Array, results: list[Ref]) -> _Carried:
        """The sums, with the results' products added. The sum of this tile's rows goes to the back of its queue."""
        for name, factor in self.factors.items():
            turn, begins = self._turn(name, tile)
            pl.when(begins)(functools.partial(factor.wait, turn))
        of_own_rows = carried.of_rows[:1]
        for part in self.whole.row_parts:
            turn, _ = self._turn("of_rows", tile)
            thin = self.factors["of_rows"].tile(turn, part)
            of_own_rows = [wgmma.start(wgmma.Shared(results[part]), thin, *of_own_rows)]
        of_columns = []
        for term, total in zip(self.whole.terms, carried.of_columns, strict=True):
            thin = self.factors[term.factor].tile(tile)
            of_columns.append(wgmma.start(wgmma.Shared(results[term.result], transposed=True), thin, total))
        finish = functools.partial(wgmma.finish, later=0)
        of_rows = [*carried.of_rows[1:], *map(finish, of_own_rows)]
        return carried._replace(of_rows=of_rows, of_columns=list(map(finish, of_columns)))
