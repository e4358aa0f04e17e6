"""Hopper products whose epilogue applies an activation, or its gradient, and quantizes for the next product."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels.hopper import activation, cast, mosaic, ptx, tma
from jax_te.kernels.hopper.epilogue import CastEpilogue, as_operand, tma_store
from jax_te.kernels.hopper.matmul import fp8_product
from jax_te.kernels.hopper.scale_tables import accumulation, scale_inputs
from jax_te.kernels.hopper.tensor_scale import Arrays
from jax_te.kernels.hopper.tiling import WGMMA_M, Tile, Tiling, choose_tiling
from jax_te.kernels.matmul import PendingMatmul
from jax_te.kernels.steps import Activation
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand, Recast, Request
from jax_te.quantization.quantizer import UNSET, padded

_CHUNK = (WGMMA_M, 64)
_CHUNK_BYTES = WGMMA_M * 64 * 2  # in 16 bits, or in both FP8 layouts
_RECAST = "recast_"  # starts the names of the arrays of the second cast in the backward kernel


def _tiling(product: PendingMatmul) -> Tiling:
    loop = accumulation(product.a, product.b, product.split)
    return choose_tiling(
        product.shape[0], product.shape[1], product.a.shape[1], loop, lambda tiling: tiling.columns % 128 == 0
    )


def _row_or_beyond(row: jax.Array, column: jax.Array, casting: CastEpilogue, tiling: Tiling) -> jax.Array:
    """A chunk past the width of a gate's first half would land in the second. This moves it to where TMA drops it."""
    if casting.width % tiling.span[1] == 0:
        return row
    return jnp.where(column < casting.width, row, pl.cdiv(casting.rows, WGMMA_M) * WGMMA_M)


def _finish(casting: CastEpilogue, tile: Tile, outs: dict[str, Any], scale: Any, amaxes: list[Any]) -> jax.Array | None:
    pl.when((tile.row == 0) & (tile.column == 0))(lambda: casting.write_scale_inv(outs, scale))
    return functools.reduce(jnp.maximum, amaxes) if casting.request.amax else None


@functools.partial(jax.jit, static_argnames=("step", "request"))
def forward(step: Activation, product: PendingMatmul, scales: jax.Array, request: Request) -> tuple[jax.Array, Operand]:
    """The product, which the backward pass needs, and its activation as FP8."""
    outs = _with_trial(functools.partial(_forward, step, product), scales, request)
    return outs["y"], as_operand(outs)


@functools.partial(jax.jit, static_argnames=("step", "request"))
def backward(
    step: Activation, x: jax.Array, product: PendingMatmul, scales: jax.Array, request: Request, recast: Recast | None
) -> tuple[Operand, Operand | None]:
    """The gradient of the activation's input `x` as FP8, where `product` is that of its output and is never stored."""
    if recast and recast.request.measures_unset:
        scale = cast.scale_of_activation(step, x, recast.scales, recast.request)
        recast = Recast(scale[None], dataclasses.replace(recast.request, column=0))
    outs = _with_trial(functools.partial(_backward, step, x, product, recast), scales, request)
    return as_operand(outs), as_operand(outs, _RECAST) if recast else None


def _with_trial(run: Callable[..., Arrays], scales: jax.Array, request: Request) -> Arrays:
    """The outputs of a kernel. If its scale is unset, a trial run finds the amax first.

    Both runs are the same kernel, which is therefore compiled once. It works only where its input "unless" is `UNSET`.
    """
    if not request.measures_unset:
        return run({"scales": scales}, request, None)
    assert request.quantizer is not None and request.amax
    with_one_scale = dataclasses.replace(request, column=0)
    trial = run({"scales": jnp.ones(1, jnp.float32), "unless": scales}, with_one_scale, request.column)
    amax = floats.largest_across(floats.amax(trial["amax"]), request.across())
    scale = request.quantizer.tensor_scale(scales[request.column], amax)
    return run({"scales": scale[None], "unless": jnp.full_like(scales, UNSET)}, with_one_scale, request.column)


def _is_wanted(column: int | None) -> Callable[[dict[str, Any]], jax.Array] | None:
    """The test by which a kernel of `_with_trial` decides whether to work. `column` is that of its scale."""
    return None if column is None else lambda ins: ins["unless"][column] == UNSET


@functools.partial(jax.jit, static_argnames=("step", "request", "tested"))
def _forward(
    step: Activation, product: PendingMatmul, own_scales: Arrays, request: Request, tested: int | None
) -> Arrays:
    parts, tiling, dtype = step.parts, _tiling(product), product.dtype
    rows, width = product.shape[0], product.shape[1] // parts
    casting = CastEpilogue(request, rows, width, 1, _CHUNK)
    has_edge = rows % tiling.rows or width % tiling.span[1]

    def epilogue(tile: Tile, ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> jax.Array | None:
        blocks, amaxes = tile.accumulate(), []
        buffer, copied = (view(smem["y"]).at[tile.warpgroup] for view in (tma.for_threads, tma.for_copies))
        product_scale, scale = ins["a_scale"][0] * ins["b_scale"][0], casting.scale(ins)
        for row, column in tiling.corners(_CHUNK[1], parts):
            halves, spans = [], [pl.ds(part * width + tile.column + column, _CHUNK[1]) for part in range(parts)]
            first_row = _row_or_beyond(tile.row + row, tile.column + column, casting, tiling)
            for part, span in enumerate(spans):
                start = part * tiling.columns // parts + column
                y = blocks[row // WGMMA_M][:, start : start + _CHUNK[1]] * product_scale
                if "bias" in ins:
                    y += mosaic.load_vector(ins["bias"].at[span], 1, _CHUNK)
                y = mosaic.inside(y, (first_row, 0), (rows if has_edge else None, None))
                halves.append(mosaic.rounded(y, dtype))
            for part, (half, span) in enumerate(zip(halves, spans, strict=True)):
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                buffer[...] = half
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(copied, outs["y"].at[pl.ds(first_row, WGMMA_M), span])
                if part == 0:  # the arithmetic hides the wait for the first half's copy
                    results = activation.activate(step, *(half.astype(jnp.float32) for half in halves))
                    amaxes.append(casting.to_shared(results, scale, smem, tile.warpgroup))
            tma_store([casting], smem, tile.warpgroup, outs, first_row, tile.column + column)
        return _finish(casting, tile, outs, scale, amaxes)

    return fp8_product(
        product.a.data,
        product.b.data,
        split=product.split,
        tiling=tiling,
        epilogue=epilogue,
        inputs=scale_inputs(product.a, product.b)
        | own_scales
        | ({} if product.bias is None else {"bias": padded(product.bias, product.shape[1] + -width % tiling.span[1])}),
        outputs=casting.outputs() | {"y": jax.ShapeDtypeStruct(product.shape, dtype)},
        scratch=casting.scratch(2) | {"y": tma.buffer_for(product.shape, (2, *_CHUNK), dtype)},
        scratch_bytes=4 * _CHUNK_BYTES,
        parts=parts,
        amax=request.amax,
        is_wanted=_is_wanted(tested),
    )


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
    parts, tiling, (rows, width) = step.parts, _tiling(product), product.shape
    casting, corners = CastEpilogue(request, rows, width, parts, _CHUNK), tiling.corners(_CHUNK[1])
    recasting = CastEpilogue(recast.request, rows, width, 1, _CHUNK, prefix=_RECAST) if recast else None

    def epilogue(tile: Tile, ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> jax.Array | None:
        arrival = smem["arrival"].at[tile.warpgroup]

        def corner(index: Any) -> tuple[jax.Array, jax.Array]:
            down, across = mosaic.divide(index, tiling.columns // _CHUNK[1])
            return tile.row + down * WGMMA_M, tile.column + across * _CHUNK[1]

        def window_at(index: Any) -> tuple[jax.Array, jax.Array]:
            row, column = corner(index)
            return _row_or_beyond(row, column, casting, tiling), column

        def fetch(index: Any) -> None:
            row, column = window_at(index)
            for part, buffer in enumerate(smem["x"]):
                window = ins["x"].at[pl.ds(row, WGMMA_M), pl.ds(part * width + column, _CHUNK[1])]
                plgpu.copy_gmem_to_smem(window, tma.for_copies(buffer).at[tile.warpgroup], arrival)

        fetch(0)
        blocks = tile.accumulate()
        product_scale, scale = ins["a_scale"][0] * ins["b_scale"][0], casting.scale(ins)
        output_scale = recasting and recasting.scale(ins)

        def one_chunk(index: jax.Array, carried: tuple[list[jax.Array], Any]) -> tuple[list[jax.Array], Any]:
            dys, amax = carried
            plgpu.barrier_wait(arrival)
            halves = [mosaic.load_tile(tma.for_threads(buffer).at[tile.warpgroup]) for buffer in smem["x"]]
            plgpu.commit_smem()  # every thread has read the buffers, so they can be filled again
            pl.when(index + 1 < len(corners))(lambda: fetch(index + 1))
            results = activation.gradient(step, dys[0].astype(jnp.float32), *halves)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            seen = casting.to_shared(results, scale, smem, tile.warpgroup)
            if recasting:
                recasting.to_shared(activation.activate(step, *halves), output_scale, smem, tile.warpgroup)
            tma_store([casting, recasting] if recasting else [casting], smem, tile.warpgroup, outs, *window_at(index))
            row, column = corner(index)
            for part, result in enumerate(results if request.column_sum else ()):
                sums = ptx.column_sums(result, smem["sums"].at[tile.warpgroup])
                outs["column_sum"][mosaic.divide(row, WGMMA_M)[0], part, pl.ds(column, _CHUNK[1])] = sums
            return [*dys[1:], dys[-1]], None if seen is None else jnp.maximum(amax, seen)

        # A loop, with the chunks moving up a queue of registers: unrolled, this spills and compiles slowly.
        dys = [blocks[row // WGMMA_M][:, column : column + _CHUNK[1]] * product_scale for row, column in corners]
        dys = [mosaic.rounded(dy, product.dtype) for dy in dys]
        amax = jax.lax.fori_loop(0, len(corners), one_chunk, (dys, ptx.zeros() if request.amax else None))[1]
        if recasting:
            _finish(recasting, tile, outs, output_scale, [])
        return _finish(casting, tile, outs, scale, [amax])

    scratch = {
        "x": [tma.buffer_for(x.shape, (2, *_CHUNK), x.dtype) for _ in range(parts)],
        "arrival": plgpu.Barrier(num_arrivals=parts, num_barriers=2),
    }
    outputs = casting.outputs() | (recasting.outputs() if recasting else {})
    if request.column_sum:
        scratch["sums"] = plgpu.SMEM((2, 4 * _CHUNK[1]), jnp.float32)  # a row for each warp
        covered = [pl.cdiv(size, span) * span for size, span in zip((rows, width), tiling.span, strict=True)]
        outputs["column_sum"] = jax.ShapeDtypeStruct((covered[0] // WGMMA_M, parts, covered[1]), jnp.float32)
    outs = fp8_product(
        product.a.data,
        product.b.data,
        split=product.split,
        tiling=tiling,
        epilogue=epilogue,
        inputs=scale_inputs(product.a, product.b)
        | own_scales
        | {"x": x}
        | ({_RECAST + "scales": recast.scales} if recast else {}),
        outputs=outputs,
        scratch=casting.scratch(2) | scratch | (recasting.scratch(2) if recasting else {}),
        scratch_bytes=(4 * parts + 1 if recast else 4 * parts) * _CHUNK_BYTES,
        amax=request.amax,
        is_wanted=_is_wanted(tested),
    )
    if request.column_sum:
        outs["column_sum"] = outs["column_sum"][: pl.cdiv(rows, WGMMA_M), :, :width].reshape(-1, parts * width)
    return outs
