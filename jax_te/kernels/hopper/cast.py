"""The Hopper kernel that applies a step to tiles, and writes the result as FP8 in both layouts, in one pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_te.kernels.dropout import Dropout
from jax_te.kernels.hopper import activation, mosaic, norm, softmax, tma
from jax_te.kernels.hopper.block_cast import quantize_blocks
from jax_te.kernels.hopper.epilogue import CastEpilogue, as_operand, tma_store
from jax_te.kernels.hopper.prologue import Prologue, dropped
from jax_te.kernels.hopper.tensor_scale import measure_if_unset, over_tiles, with_a_scale
from jax_te.kernels.softmax import SoftmaxGradient
from jax_te.kernels.steps import Activation, Append, Norm, Steps
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand, Request

_TILE = (64, 64)


@functools.partial(jax.jit, static_argnames="request")
def forward(steps: Steps, x: jax.Array, scales: jax.Array | None, request: Request) -> Operand:
    step = steps[0].step if steps else None
    if isinstance(step, Norm):
        statistics = norm.statistics(step, x)
        source = Prologue(functools.partial(_normalize, step), x.shape[1], (x,), statistics, steps[0].params)
    elif isinstance(step, Activation):
        source = _activated(step, x)
    elif isinstance(step, Append):
        source = Prologue(lambda *halves: halves, x.shape[1], (x, *steps[0].params), parts=2)
    elif isinstance(step, Dropout):
        source = Prologue(functools.partial(dropped, step.rate), x.shape[1], (x,), steps[0].params, takes_columns=True)
    elif isinstance(step, SoftmaxGradient):
        gradient = functools.partial(softmax.gradient, step)
        source = Prologue(gradient, x.shape[1], (x,), steps[0].params, takes_columns=True)
    else:
        source = Prologue(lambda x: [x], x.shape[1], (x,))
    return _quantize(source, scales, request, jnp.float32 if steps else x.dtype)


@functools.partial(jax.jit, static_argnames="request")
def backward(steps: Steps, x: jax.Array | None, dy: jax.Array, scales: jax.Array | None, request: Request) -> Operand:
    if not steps:
        return forward((), dy, scales, request)
    step = steps[0].step
    assert isinstance(step, Activation) and x is not None
    source = Prologue(functools.partial(activation.gradient, step), dy.shape[1], (dy, x), parts=step.parts)
    return _quantize(source, scales, request, jnp.float32)


def scale_of_activation(step: Activation, x: jax.Array, scales: jax.Array, request: Request) -> jax.Array:
    """The request's delayed scale or, if that is unset, the one for the activation of `x`."""
    assert request.quantizer is not None
    amaxes = measure_if_unset(functools.partial(_run, _activated(step, x)), scales, request)
    amax = floats.largest_across(floats.amax(amaxes), request.across())
    return request.quantizer.tensor_scale(scales[request.column], amax)


def _activated(step: Activation, x: jax.Array) -> Prologue:
    return Prologue(functools.partial(activation.activate, step), x.shape[1] // step.parts, (x,))


def _normalize(step: Norm, x: jax.Array, *vectors: jax.Array) -> list[jax.Array]:
    count = 2 if step.subtract_mean else 1
    return [step.normalize(x, vectors[:count], vectors[count:])]


def _quantize(source: Prologue, scales: jax.Array | None, request: Request, source_dtype: DTypeLike) -> Operand:
    if request.quantizer is not None and request.quantizer.block is not None:
        return quantize_blocks(source, request, source_dtype)
    return as_operand(with_a_scale(functools.partial(_run, source), scales, request))


def _run(source: Prologue, scale_inputs: dict[str, jax.Array], request: Request) -> dict[str, jax.Array]:
    rows, width = len(source.matrices[0]), source.width
    tile = _TILE
    grid = (pl.cdiv(rows, tile[0]), pl.cdiv(width, tile[1]))
    edges = (rows if rows % tile[0] else None, width if width % tile[1] else None)
    pieces = [(f"matrix{n}", start) for n, m in enumerate(source.matrices) for start in range(0, m.shape[1], width)]
    inputs = source.inputs() | scale_inputs
    casting = CastEpilogue(request, rows, width, source.parts, tile)
    outputs = casting.outputs()
    if request.column_sum:
        outputs["column_sum"] = jax.ShapeDtypeStruct((grid[0], grid[1] * tile[1] * source.parts), jnp.float32)
    scratch = casting.scratch(1) | {
        "loaded": [tma.buffer_for(inputs[name].shape, tile, inputs[name].dtype) for name, _ in pieces],
        "arrival": plgpu.Barrier(num_arrivals=len(pieces)),
    }

    def one_tile(number: jax.Array, ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> Any:
        # From the end, because that is the part which the previous kernel has left in the cache.
        index = grid[0] * grid[1] - 1 - number
        i, j = mosaic.divide(index, grid[1])
        row, column = i * tile[0], j * tile[1]
        for (name, start), buffer in zip(pieces, smem["loaded"], strict=True):
            window = ins[name].at[pl.ds(row, tile[0]), pl.ds(start + column, tile[1])]
            plgpu.copy_gmem_to_smem(window, tma.for_copies(buffer), smem["arrival"])
        vectors = source.load_vectors(ins, row, column, tile)
        scale = casting.scale(ins)
        plgpu.barrier_wait(smem["arrival"])

        results = source.fn(*(mosaic.load_tile(tma.for_threads(buffer)) for buffer in smem["loaded"]), *vectors)
        results = [mosaic.inside(result, (row, column), edges) for result in results]
        thread_amax = casting.to_shared(results, scale, smem, 0)
        tma_store([casting], smem, 0, outs, row, column)
        for part, result in enumerate(results if request.column_sum else ()):
            outs["column_sum"][i, pl.ds(part * width + column, tile[1])] = jnp.sum(result, axis=0)
        pl.when(index == 0)(lambda: casting.write_scale_inv(outs, scale))
        return thread_amax

    outs = over_tiles("quantize_tiles", one_tile, grid[0] * grid[1], request, outputs, scratch)(inputs)
    return outs | {"column_sum": outs["column_sum"][:, : width * source.parts]} if request.column_sum else outs
