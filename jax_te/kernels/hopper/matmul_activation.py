"""Hopper products whose epilogue applies an activation, or its gradient, and quantizes for the next product."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx
from jax_te.backend.labels import label
from jax_te.kernels.hopper import activation, cast, mosaic, tma
from jax_te.kernels.hopper.epilogue import CastEpilogue, as_operand, largest, tma_store
from jax_te.kernels.hopper.main_loop import Epilogue, fp8_product
from jax_te.kernels.hopper.mosaic import Arrays, Index, Refs
from jax_te.kernels.hopper.scale_tables import kind_of_loop, scale_inputs
from jax_te.kernels.hopper.tensor_scale import set_or_measured
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M, Tile, Tiling, choose_tiling
from jax_te.kernels.pending import PendingMatmul
from jax_te.kernels.steps import Activation, Steps
from jax_te.quantization.blocks import padded
from jax_te.quantization.operand import Operand, Recast, Request
from jax_te.quantization.quantizer import UNSET

_CHUNK = (WGMMA_M, 64)
_CHUNK_BYTES = WGMMA_M * 64 * 2  # in 16 bits, or in both FP8 layouts
_RECAST = "recast_"  # starts the names of the arrays of the second cast in the backward kernel


@functools.partial(jax.jit, static_argnames="request")
def forward(steps: Steps, product: PendingMatmul, scales: jax.Array, request: Request) -> tuple[jax.Array, Operand]:
    """The product, which the backward pass needs, and its activation as FP8."""
    outs = _with_trial(product, functools.partial(_forward, steps[0].step, product), scales, request)
    return outs["y"], as_operand(outs)


@functools.partial(jax.jit, static_argnames="request")
def backward(
    steps: Steps, x: jax.Array, product: PendingMatmul, scales: jax.Array, recast: Recast | None, request: Request
) -> tuple[Operand, Steps, Operand | None]:
    """The gradient of the activation's input `x` as FP8, where `product` is that of its output and is never stored.

    An activation has no parameters, so their gradients are the steps themselves. The last result is the activation's
    output, cast again as `recast` asks.
    """
    if recast and recast.request.measures_unset:
        scale = cast.scale_of_output(steps, x, recast.scales, recast.request)
        recast = Recast(scale, dataclasses.replace(recast.request, column=0))
    outs = _with_trial(product, functools.partial(_backward, steps[0].step, x, product, recast), scales, request)
    return as_operand(outs), steps, as_operand(outs, _RECAST) if recast else None


def _with_trial(
    product: PendingMatmul, run: Callable[[Arrays, Request, int | None], Arrays], scales: jax.Array, request: Request
) -> Arrays:
    """The outputs of a kernel. If its scale is unset, a trial run finds the amax first.

    Both runs are the same kernel, which is therefore compiled once. It works only if the entry of its input "unless"
    that it is told to test is `UNSET`.
    """
    if not request.measures_unset:
        with product.label():
            return run({"scales": scales}, request, None)
    assert request.amax
    with_one_scale = dataclasses.replace(request, column=0)
    with label(kind="trial", role=product.role):
        trial = run({"scales": jnp.ones(1, jnp.float32), "unless": scales}, with_one_scale, request.column)
    scale = set_or_measured(scales, trial["amax"], request)
    own_scales = {"scales": scale, "unless": jnp.full_like(scales, UNSET)}
    with product.label():  # around the kernel alone, or `explain` takes the arithmetic above for another product
        return run(own_scales, with_one_scale, request.column)


def _is_wanted(tested: int | None) -> Callable[[Refs], jax.Array] | None:
    if tested is None:
        return None
    return lambda ins: ins["unless"][tested] == UNSET


def _tiling(product: PendingMatmul) -> Tiling:
    loop = kind_of_loop(product.a, product.b, product.split)
    rows, columns = product.shape
    return choose_tiling(rows, columns, product.depth, loop, lambda tiling: tiling.columns % 128 == 0)


def _row_or_beyond(row: jax.Array, column: jax.Array, casting: CastEpilogue, tiling: Tiling) -> jax.Array:
    """A chunk past the width of a gate's first half would land in the second. This moves it to where TMA drops it."""
    if casting.width % tiling.span[1] == 0:
        return row
    return jnp.where(column < casting.width, row, pl.cdiv(casting.rows, WGMMA_M) * WGMMA_M)


def _write_scale_inv(casting: CastEpilogue, tile: Tile, outs: Refs, scale: jax.Array | None) -> None:
    pl.when((tile.row == 0) & (tile.column == 0))(lambda: casting.write_scale_inv(outs, scale))


@functools.partial(jax.jit, static_argnames=("step", "request", "tested"))
def _forward(
    step: Activation, product: PendingMatmul, own_scales: Arrays, request: Request, tested: int | None
) -> Arrays:
    tiling = _tiling(product)
    rows = product.shape[0]
    width = product.shape[1] // step.parts
    casting = CastEpilogue(request, rows, width, 1, _CHUNK)
    has_edge = rows % tiling.rows or width % tiling.span[1]
    edges = (rows if has_edge else None, None)

    def write_tile(tile: Tile, ins: Refs, outs: Refs, smem: Refs) -> jax.Array | None:
        blocks = tile.accumulate()
        product_scale = ins["a_scale"][0] * ins["b_scale"][0]
        scale = casting.scale(ins)
        amaxes = []
        for row, column in tiling.corners(_CHUNK[1], step.parts):
            spans = [pl.ds(part * width + tile.column + column, _CHUNK[1]) for part in range(step.parts)]
            first_row = _row_or_beyond(tile.row + row, tile.column + column, casting, tiling)
            halves = []
            for part, span in enumerate(spans):
                start = part * tiling.columns // step.parts + column
                y = blocks[row // WGMMA_M][:, start : start + _CHUNK[1]] * product_scale
                if "bias" in ins:
                    y += mosaic.load_vector(ins["bias"].at[span], 1, _CHUNK)
                halves.append(mosaic.rounded(mosaic.inside(y, (first_row, 0), edges), product.dtype))
            for part, (half, span) in enumerate(zip(halves, spans, strict=True)):
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                tma.for_threads(smem["y"]).at[tile.warpgroup][...] = half
                plgpu.commit_smem()
                target = outs["y"].at[pl.ds(first_row, WGMMA_M), span]
                plgpu.copy_smem_to_gmem(tma.for_copies(smem["y"]).at[tile.warpgroup], target)
                if part == 0:  # the arithmetic hides the wait for the first half's copy
                    results = activation.activate(step, *(half.astype(jnp.float32) for half in halves))
                    amaxes.append(casting.to_shared(results, scale, smem, tile.warpgroup))
            tma_store([casting], smem, tile.warpgroup, outs, first_row, tile.column + column)
        _write_scale_inv(casting, tile, outs, scale)
        return largest(amaxes)

    inputs = scale_inputs(product.a, product.b) | own_scales
    if product.bias is not None:
        inputs["bias"] = padded(product.bias, product.shape[1] + -width % tiling.span[1])
    epilogue = Epilogue(
        write_tile,
        inputs,
        outputs=casting.outputs() | {"y": jax.ShapeDtypeStruct(product.shape, product.dtype)},
        scratch=casting.scratch(CONSUMERS) | {"y": tma.buffer_for(product.shape, (CONSUMERS, *_CHUNK), product.dtype)},
        scratch_bytes=2 * CONSUMERS * _CHUNK_BYTES,
        parts=step.parts,
        amax=request.amax,
        is_wanted=_is_wanted(tested),
    )
    return fp8_product(product.a.data, product.b.data, epilogue, split=product.split, tiling=tiling)


@functools.partial(jax.jit, static_argnames=("step", "request", "tested"))
def _backward(
    step: Activation,
    x: jax.Array,
    product: PendingMatmul,
    recast: Recast | None,
    own_scales: Arrays,
    request: Request,
    tested: int | None,
) -> Arrays:
    tiling = _tiling(product)
    rows, width = product.shape
    casting = CastEpilogue(request, rows, width, step.parts, _CHUNK)
    inputs = scale_inputs(product.a, product.b) | own_scales | {"x": x}
    outputs = casting.outputs()
    scratch = casting.scratch(CONSUMERS) | {
        "x": [tma.buffer_for(x.shape, (CONSUMERS, *_CHUNK), x.dtype) for _ in range(step.parts)],
        "arrival": plgpu.Barrier(num_arrivals=step.parts, num_barriers=CONSUMERS),
    }
    scratch_bytes = 2 * CONSUMERS * step.parts * _CHUNK_BYTES
    recasting = None
    if recast:
        recasting = CastEpilogue(recast.request, rows, width, 1, _CHUNK, prefix=_RECAST)
        inputs[_RECAST + "scales"] = recast.scales
        outputs |= recasting.outputs()
        scratch |= recasting.scratch(CONSUMERS)
        scratch_bytes += _CHUNK_BYTES
    if request.column_sum:
        scratch["sums"] = plgpu.SMEM((CONSUMERS, 4 * _CHUNK[1]), jnp.float32)  # a row for each warp
        covered_rows = pl.cdiv(rows, tiling.span[0]) * tiling.span[0]
        covered_width = pl.cdiv(width, tiling.span[1]) * tiling.span[1]
        outputs["column_sum"] = mosaic.floats(covered_rows // WGMMA_M, step.parts, covered_width)

    def write_tile(tile: Tile, ins: Refs, outs: Refs, smem: Refs) -> jax.Array | None:
        return _GradientTile(step, tiling, casting, recasting, tile, ins, outs, smem).run(product.dtype)

    epilogue = Epilogue(
        write_tile, inputs, outputs, scratch, scratch_bytes, amax=request.amax, is_wanted=_is_wanted(tested)
    )
    outs = fp8_product(product.a.data, product.b.data, epilogue, split=product.split, tiling=tiling)
    if request.column_sum:
        outs["column_sum"] = outs["column_sum"][: pl.cdiv(rows, WGMMA_M), :, :width].reshape(-1, step.parts * width)
    return outs


@dataclasses.dataclass(frozen=True)
class _GradientTile:
    """One consumer's part of one tile of the backward kernel. The activation's input arrives a chunk at a time."""

    step: Activation
    tiling: Tiling
    casting: CastEpilogue
    recasting: CastEpilogue | None
    tile: Tile
    ins: Refs
    outs: Refs
    smem: Refs

    def run(self, dtype: jnp.dtype) -> jax.Array | None:
        """Multiply, and write all chunks. Returns each thread's amax, if that was requested."""
        corners = self.tiling.corners(_CHUNK[1])
        self._fetch(0)
        blocks = self.tile.accumulate()
        product_scale = self.ins["a_scale"][0] * self.ins["b_scale"][0]
        scale = self.casting.scale(self.ins)
        output_scale = self.recasting.scale(self.ins) if self.recasting else None

        # A loop, with the chunks moving up a queue of registers: unrolled, this spills and compiles slowly.
        def next_chunk(
            index: jax.Array, carried: tuple[list[jax.Array], jax.Array | None]
        ) -> tuple[list[jax.Array], jax.Array | None]:
            queue, amax = carried
            seen = self._write_chunk(index, len(corners), queue[0], scale, output_scale)
            return [*queue[1:], queue[-1]], None if amax is None or seen is None else jnp.maximum(amax, seen)

        queue = [blocks[row // WGMMA_M][:, column : column + _CHUNK[1]] * product_scale for row, column in corners]
        queue = [mosaic.rounded(dy, dtype) for dy in queue]
        no_amax_yet = ptx.zeros() if self.casting.request.amax else None
        _, amax = jax.lax.fori_loop(0, len(corners), next_chunk, (queue, no_amax_yet))
        if self.recasting:
            _write_scale_inv(self.recasting, self.tile, self.outs, output_scale)
        _write_scale_inv(self.casting, self.tile, self.outs, scale)
        return amax

    def _write_chunk(
        self, index: jax.Array, count: int, dy: jax.Array, scale: jax.Array | None, output_scale: jax.Array | None
    ) -> jax.Array | None:
        warpgroup = self.tile.warpgroup
        plgpu.barrier_wait(self.smem["arrival"].at[warpgroup])
        halves = [mosaic.load_tile(tma.for_threads(buffer).at[warpgroup]) for buffer in self.smem["x"]]
        plgpu.commit_smem()  # every thread has read the buffers, so they can be filled again
        pl.when(index + 1 < count)(lambda: self._fetch(index + 1))
        gradients = activation.gradient(self.step, dy.astype(jnp.float32), *halves)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        thread_amax = self.casting.to_shared(gradients, scale, self.smem, warpgroup)
        castings = [self.casting]
        if self.recasting:
            self.recasting.to_shared(activation.activate(self.step, *halves), output_scale, self.smem, warpgroup)
            castings.append(self.recasting)
        tma_store(castings, self.smem, warpgroup, self.outs, *self._window(index))
        if self.casting.request.column_sum:
            row, column = self._corner(index)
            for part, gradient in enumerate(gradients):
                sums = ptx.column_sums(gradient, self.smem["sums"].at[warpgroup])
                self.outs["column_sum"][mosaic.divide(row, WGMMA_M)[0], part, pl.ds(column, _CHUNK[1])] = sums
        return thread_amax

    def _fetch(self, index: Index) -> None:
        row, column = self._window(index)
        warpgroup = self.tile.warpgroup
        for part, buffer in enumerate(self.smem["x"]):
            window = self.ins["x"].at[pl.ds(row, WGMMA_M), pl.ds(part * self.casting.width + column, _CHUNK[1])]
            plgpu.copy_gmem_to_smem(window, tma.for_copies(buffer).at[warpgroup], self.smem["arrival"].at[warpgroup])

    def _corner(self, index: Index) -> tuple[jax.Array, jax.Array]:
        down, across = mosaic.divide(index, self.tiling.columns // _CHUNK[1])
        return self.tile.row + down * WGMMA_M, self.tile.column + across * _CHUNK[1]

    def _window(self, index: Index) -> tuple[jax.Array, jax.Array]:
        """A chunk's corner for TMA."""
        row, column = self._corner(index)
        return _row_or_beyond(row, column, self.casting, self.tiling), column
