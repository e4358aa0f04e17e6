"""Stages as tile maps: the fused steps that the Hopper kernel computes before it quantizes."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.kernels import activation_hopper, norm_hopper
from jax_te.kernels.blocks_hopper import quantize_blocks
from jax_te.kernels.tiles import TileMap, quantize_tiles
from jax_te.operand import Operand, Request
from jax_te.steps import Activation, Apply, Norm


@functools.partial(jax.jit, static_argnames="request")
def forward(stage: tuple[Apply, ...], x: jax.Array, scales: jax.Array | None, request: Request) -> Operand:
    step = stage[0].step if stage else None
    if isinstance(step, Norm):
        statistics = norm_hopper.statistics(step, x)
        source = TileMap(functools.partial(_normalize, step), x.shape[1], (x,), statistics, stage[0].params)
    elif isinstance(step, Activation):
        source = TileMap(functools.partial(activation_hopper.activate, step), x.shape[1] // (1 + step.gated), (x,))
    else:
        source = TileMap(lambda x: [x], x.shape[1], (x,))
    return _quantize(source, scales, request, jnp.float32 if stage else x.dtype)


@functools.partial(jax.jit, static_argnames="request")
def backward(
    stage: tuple[Apply, ...], x: jax.Array | None, dy: jax.Array, scales: jax.Array | None, request: Request
) -> Operand:
    if not stage:
        return forward((), dy, scales, request)
    step = stage[0].step
    assert isinstance(step, Activation) and x is not None
    source = TileMap(functools.partial(activation_hopper.gradient, step), dy.shape[1], (dy, x), parts=1 + step.gated)
    return _quantize(source, scales, request, jnp.float32)


def _quantize(source: TileMap, scales: jax.Array | None, request: Request, source_dtype: DTypeLike) -> Operand:
    if request.quantizer is not None and request.quantizer.block is not None:
        return quantize_blocks(source, request, source_dtype)
    return quantize_tiles(source, scales, request)


def _normalize(step: Norm, x: jax.Array, *vectors: jax.Array) -> list[jax.Array]:
    count = 1 + step.subtract_mean
    return [step.normalize(x, vectors[:count], vectors[count:])]
