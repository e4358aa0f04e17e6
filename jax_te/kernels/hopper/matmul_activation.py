"""Hopper products whose epilogue applies an activation, or its gradient, and quantizes for the next product."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels import activation_hopper, mosaic, registers
from jax_te.kernels.mainloop import ROWS, Tile, Tiling, fp8_product
from jax_te.kernels.matmul import Multiplication
from jax_te.kernels.matmul_hopper import choose_tiling, scale_inputs
from jax_te.kernels.writer import OperandWriter, as_operand, send
from jax_te.operand import Again, Operand, Request
from jax_te.steps import Activation

_CHUNK = (ROWS, 64)
_CHUNK_BYTES = ROWS * 64 * 2  # in 16 bits, or in both FP8 layouts


def _tiling(product: Multiplication) -> Tiling:
    tiling = choose_tiling(product.shape[0], product.shape[1])
    return dataclasses.replace(tiling, columns=max(tiling.columns, 128))


def _finish(writer: OperandWriter, tile: Tile, made: dict[str, Any], scale: Any, amaxes: list[Any]) -> jax.Array | None:
    pl.when((tile.row == 0) & (tile.column == 0))(lambda: writer.write_scale_inv(made, scale))
    return functools.reduce(jnp.maximum, amaxes) if writer.request.amax else None


@functools.partial(jax.jit, static_argnames=("step", "request"))
def forward(
    step: Activation, product: Multiplication, scales: jax.Array, request: Request
) -> tuple[jax.Array, Operand]:
    """The product, which the backward pass needs, and its activation as FP8."""
    parts, tiling, dtype = 1 + step.gated, _tiling(product), product.dtype
    rows, width = product.shape[0], product.shape[1] // parts
    writer = OperandWriter(request, rows, width, 1, _CHUNK)

    def epilogue(tile: Tile, given: dict[str, Any], made: dict[str, Any], shared: dict[str, Any]) -> jax.Array | None:
        blocks, buffer, amaxes = tile.accumulate(), shared["y"].at[tile.warpgroup], []
        product_scale, scale = given["a_scale"][0] * given["b_scale"][0], writer.scale(given)
        for row, column in tiling.corners(_CHUNK[1], parts):
            halves, spans = [], [pl.ds(part * width + tile.column + column, _CHUNK[1]) for part in range(parts)]
            for part, span in enumerate(spans):
                start = part * tiling.columns // parts + column
                y = blocks[row // ROWS][:, start : start + _CHUNK[1]] * product_scale
                if "bias" in given:
                    y += mosaic.load_vector(given["bias"].at[span], 1, _CHUNK)
                halves.append(mosaic.rounded(y, dtype))
            for part, (half, span) in enumerate(zip(halves, spans, strict=True)):
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                buffer[...] = half
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffer, made["y"].at[pl.ds(tile.row + row, ROWS), span])
                if part == 0:  # the arithmetic hides the wait for the first half's copy
                    results = activation_hopper.activate(step, *(half.astype(jnp.float32) for half in halves))
                    amaxes.append(writer.stage(results, scale, shared, tile.warpgroup))
            send([writer], shared, tile.warpgroup, made, tile.row + row, tile.column + column)
        return _finish(writer, tile, made, scale, amaxes)

    made = fp8_product(
        product.a.data,
        product.b.data,
        split=product.split,
        tiling=tiling,
        epilogue=epilogue,
        inputs=scale_inputs(product.a, product.b)
        | {"scales": scales}
        | ({} if product.bias is None else {"bias": product.bias}),
        outputs=writer.outputs() | {"y": jax.ShapeDtypeStruct(product.shape, dtype)},
        scratch=writer.scratch(2) | {"y": mosaic.shared_tile((2, *_CHUNK), dtype)},
        scratch_bytes=4 * _CHUNK_BYTES,
        parts=parts,
        amax=request.amax,
    )
    return made["y"], as_operand(made)


@functools.partial(jax.jit, static_argnames=("step", "request"))
def backward(
    step: Activation, x: jax.Array, product: Multiplication, scales: jax.Array, request: Request, again: Again | None
) -> tuple[Operand, Operand | None]:
    """The gradient of the activation's input `x` as FP8, where `product` is that of its output and is never stored."""
    parts, tiling, (rows, width) = 1 + step.gated, _tiling(product), product.shape
    writer, corners = OperandWriter(request, rows, width, parts, _CHUNK), tiling.corners(_CHUNK[1])
    rewriter = OperandWriter(again.request, rows, width, 1, _CHUNK, prefix="again_") if again else None

    def epilogue(tile: Tile, given: dict[str, Any], made: dict[str, Any], shared: dict[str, Any]) -> jax.Array | None:
        buffers, arrival = [buffer.at[tile.warpgroup] for buffer in shared["x"]], shared["arrival"].at[tile.warpgroup]

        def corner(index: Any) -> tuple[jax.Array, jax.Array]:
            down, across = mosaic.divide(index, tiling.columns // _CHUNK[1])
            return tile.row + down * ROWS, tile.column + across * _CHUNK[1]

        def fetch(index: Any) -> None:
            row, column = corner(index)
            for part, buffer in enumerate(buffers):
                window = given["x"].at[pl.ds(row, ROWS), pl.ds(part * width + column, _CHUNK[1])]
                plgpu.copy_gmem_to_smem(window, buffer, arrival)

        fetch(0)
        blocks = tile.accumulate()
        product_scale, scale = given["a_scale"][0] * given["b_scale"][0], writer.scale(given)
        output_scale = rewriter and rewriter.scale(given)

        def one_chunk(index: jax.Array, carried: tuple[list[jax.Array], Any]) -> tuple[list[jax.Array], Any]:
            dys, amax = carried
            plgpu.barrier_wait(arrival)
            halves = [mosaic.load_tile(buffer) for buffer in buffers]
            plgpu.commit_smem()  # every thread has read the buffers, so they can be filled again
            pl.when(index + 1 < len(corners))(lambda: fetch(index + 1))
            results = activation_hopper.gradient(step, dys[0].astype(jnp.float32), *halves)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            seen = writer.stage(results, scale, shared, tile.warpgroup)
            if rewriter:
                rewriter.stage(activation_hopper.activate(step, *halves), output_scale, shared, tile.warpgroup)
            send([writer, rewriter] if rewriter else [writer], shared, tile.warpgroup, made, *corner(index))
            return [*dys[1:], dys[-1]], None if seen is None else jnp.maximum(amax, seen)

        # A loop, with the chunks moving up a queue of registers: unrolled, this spills and compiles slowly.
        dys = [blocks[row // ROWS][:, column : column + _CHUNK[1]] * product_scale for row, column in corners]
        dys = [mosaic.rounded(dy, product.dtype) for dy in dys]
        amax = jax.lax.fori_loop(0, len(corners), one_chunk, (dys, registers.zeros() if request.amax else None))[1]
        if rewriter:
            _finish(rewriter, tile, made, output_scale, [])
        return _finish(writer, tile, made, scale, [amax])

    scratch = {
        "x": [mosaic.shared_tile((2, *_CHUNK), x.dtype)] * parts,
        "arrival": plgpu.Barrier(num_arrivals=parts, num_barriers=2),
    }
    made = fp8_product(
        product.a.data,
        product.b.data,
        split=product.split,
        tiling=tiling,
        epilogue=epilogue,
        inputs=scale_inputs(product.a, product.b)
        | {"scales": scales, "x": x}
        | ({"again_scales": again.scales} if again else {}),
        outputs=writer.outputs() | (rewriter.outputs() if rewriter else {}),
        scratch=writer.scratch(2) | scratch | (rewriter.scratch(2) if rewriter else {}),
        scratch_bytes=(4 * parts + bool(again)) * _CHUNK_BYTES,
        amax=request.amax,
    )
    return as_operand(made), as_operand(made, rewriter.prefix) if rewriter else None
