"""The Hopper kernel that applies a step to tiles, and writes the result as FP8 in both layouts, in one pass."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jax_te.kernels.dropout import Dropout
from jax_te.kernels.hopper import activation, mosaic, norm, row_cast, softmax, tma
from jax_te.kernels.hopper.block_cast import quantize_blocks
from jax_te.kernels.hopper.epilogue import CastEpilogue, as_operand, tma_store
from jax_te.kernels.hopper.mosaic import Arrays, Refs
from jax_te.kernels.hopper.prologue import Prologue, dropped
from jax_te.kernels.hopper.tensor_scale import measure_if_unset, over_tiles, set_or_measured, with_a_scale
from jax_te.kernels.softmax_steps import SoftmaxGradient
from jax_te.kernels.steps import Activation, Append, Norm, Steps
from jax_te.quantization.operand import Operand, Request

_TILE = (64, 64)


@functools.partial(jax.jit, static_argnames="request")
def forward(steps: Steps, x: jax.Array, scales: jax.Array | None, request: Request) -> Operand:
    if row_cast.is_quickest(steps, x, request):
        return row_cast.quantize(steps, x, request)
    return _quantize(prologue(steps, x), scales, request, jnp.float32 if steps else x.dtype)


@functools.partial(jax.jit, static_argnames="request")
def backward(
    steps: Steps, x: jax.Array | None, dy: jax.Array, scales: jax.Array | None, request: Request
) -> tuple[Operand, Steps]:
    """The gradient of an activation's input, or else `dy` itself. An activation has no parameters to return."""
    if not steps:
        return forward((), dy, scales, request), steps
    return _quantize(gradient_prologue(steps, x, dy), scales, request, jnp.float32), steps


def gradient_prologue(steps: Steps, x: jax.Array | None, dy: jax.Array) -> Prologue:
    if not steps:
        return Prologue.of(dy)
    step = steps[0].step
    assert isinstance(step, Activation) and x is not None
    return Prologue(functools.partial(activation.gradient, step), dy.shape[1], (dy, x), parts=step.parts)


def scale_of_output(steps: Steps, x: jax.Array, scales: jax.Array, request: Request) -> jax.Array:
    """`[1]`: the request's delayed scale or, if that is unset, the one for the output of the steps."""
    amaxes = measure_if_unset(functools.partial(run, prologue(steps, x)), scales, request)
    return set_or_measured(scales, amaxes, request)


def prologue(steps: Steps, x: jax.Array) -> Prologue:
    if not steps:
        return Prologue.of(x)
    (op,) = steps
    width = x.shape[1]
    match op.step:
        case Norm() as step:
            return Prologue(functools.partial(_normalize, step), width, (x,), norm.statistics(step, x), op.params)
        case Activation() as step:
            return Prologue(functools.partial(activation.activate, step), width // step.parts, (x,))
        case Append():
            return Prologue(lambda *halves: halves, width, (x, *op.params), parts=2)
        case Dropout() as step:
            return Prologue(functools.partial(dropped, step.rate), width, (x,), op.params, takes_columns=True)
        case SoftmaxGradient() as step:
            return Prologue(functools.partial(softmax.gradient, step), width, (x,), op.params, takes_columns=True)
    raise NotImplementedError(f"The cast kernel has no prologue for {op.step}.")


def _normalize(step: Norm, x: jax.Array, *vectors: jax.Array) -> list[jax.Array]:
    """`vectors` has the rows' statistics, and then the norm's parameters."""
    count = 2 if step.subtract_mean else 1
    return [step.normalize(x, vectors[:count], vectors[count:])]


def _quantize(source: Prologue, scales: jax.Array | None, request: Request, source_dtype: DTypeLike) -> Operand:
    if request.quantizes and not request.format.is_per_tensor:
        return quantize_blocks(source, request, source_dtype)
    return as_operand(with_a_scale(functools.partial(run, source), scales, request))


def run(source: Prologue, scale_inputs: Arrays, request: Request) -> Arrays:
    """One pass over all tiles, under one scale."""
    width = source.width
    down = pl.cdiv(source.rows, _TILE[0])
    across = pl.cdiv(width, _TILE[1])
    edges = mosaic.edge(source.rows, _TILE[0]), mosaic.edge(width, _TILE[1])
    inputs = source.inputs() | scale_inputs
    casting = CastEpilogue(request, source.rows, width, source.parts, _TILE)
    outputs = casting.outputs()
    if request.column_sum:
        outputs["column_sum"] = mosaic.floats(down, across * _TILE[1] * source.parts)
    scratch = casting.scratch(1) | {
        "loaded": [tma.buffer_for(inputs[name].shape, _TILE, inputs[name].dtype) for name, _ in source.pieces],
        "arrival": plgpu.Barrier(num_arrivals=len(source.pieces)),
    }

    def one_tile(number: jax.Array, ins: Refs, outs: Refs, smem: Refs) -> jax.Array | None:
        # From the end, because that is the part which the previous kernel has left in the cache.
        index = down * across - 1 - number
        i, j = mosaic.divide(index, across)
        row = i * _TILE[0]
        column = j * _TILE[1]
        for (name, start), buffer in zip(source.pieces, smem["loaded"], strict=True):
            window = ins[name].at[pl.ds(row, _TILE[0]), pl.ds(start + column, _TILE[1])]
            plgpu.copy_gmem_to_smem(window, tma.for_copies(buffer), smem["arrival"])
        vectors = source.load_vectors(ins, row, column, _TILE)
        scale = casting.scale(ins)
        plgpu.barrier_wait(smem["arrival"])

        tiles = [mosaic.load_tile(tma.for_threads(buffer)) for buffer in smem["loaded"]]
        results = [mosaic.inside(result, (row, column), edges) for result in source.fn(*tiles, *vectors)]
        thread_amax = casting.to_shared(results, scale, smem, 0)
        tma_store([casting], smem, 0, outs, row, column)
        if request.column_sum:
            for part, result in enumerate(results):
                outs["column_sum"][i, pl.ds(part * width + column, _TILE[1])] = jnp.sum(result, axis=0)
        pl.when(index == 0)(lambda: casting.write_scale_inv(outs, scale))
        return thread_amax

    outs = over_tiles("quantize_tiles", one_tile, down * across, request, outputs, scratch)(inputs)
    if request.column_sum:
        outs["column_sum"] = outs["column_sum"][:, : width * source.parts]
    return outs
