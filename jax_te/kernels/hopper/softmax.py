"""The Hopper kernel that reads logits once for their `logsumexp`, and the cast's prologue for their gradient."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels.hopper import activation, mosaic, tma
from jax_te.kernels.hopper.mosaic import Refs
from jax_te.kernels.softmax_steps import Softmax, SoftmaxGradient
from jax_te.quantization.blocks import padded

_TILE = (64, 64)
_TILES = 2  # side by side in one block
_LOWEST = float(jnp.finfo(jnp.float32).min)


def gradient(step: SoftmaxGradient, *tiles: jax.Array) -> list[jax.Array]:
    return [step.elementwise(*tiles, tanh=activation.tanh)]


def logsumexp_and_label(
    logits: jax.Array, labels: jax.Array, inverse_temperatures: jax.Array | None, softmax: Softmax
) -> tuple[jax.Array, jax.Array]:
    of_label = jnp.take_along_axis(logits, labels[:, None], axis=1, mode="clip")[:, 0]
    logsumexp = _logsumexp(softmax, logits, inverse_temperatures)
    of_label = softmax.capped(of_label.astype(jnp.float32))
    return logsumexp, of_label if inverse_temperatures is None else of_label * inverse_temperatures


@functools.partial(jax.jit, static_argnames="softmax")
def _logsumexp(softmax: Softmax, logits: jax.Array, inverse_temperatures: jax.Array | None) -> jax.Array:
    """Each block takes the `logsumexp` of its own columns, and XLA joins the few results."""
    span = _TILES * _TILE[1]
    down = pl.cdiv(len(logits), _TILE[0])
    across = pl.cdiv(softmax.width, span)

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        i, j = mosaic.divide(jax.lax.axis_index("block"), across)
        rows = pl.ds(i * _TILE[0], _TILE[0])
        starts = [j * span + number * _TILE[1] for number in range(_TILES)]
        for start, buffer in zip(starts, smem["loaded"], strict=True):
            window = ins["logits"].at[rows, pl.ds(start, _TILE[1])]
            plgpu.copy_gmem_to_smem(window, tma.for_copies(buffer), smem["arrival"])
        gains = mosaic.load_vector(ins["gains"].at[rows], 0, _TILE) if "gains" in ins else None
        plgpu.barrier_wait(smem["arrival"])
        tiles = []
        for start, buffer in zip(starts, smem["loaded"], strict=True):
            tile = softmax.capped(mosaic.load_tile(tma.for_threads(buffer)), activation.tanh)
            if gains is not None:
                tile *= gains
            if softmax.width % span:
                tile = jnp.where(mosaic.indices(start, _TILE, 1) < softmax.width, tile, -jnp.inf)
            tiles.append(tile)
        largest = jnp.maximum(functools.reduce(jnp.maximum, tiles).max(axis=1), _LOWEST)  # a bias may mask them all
        terms = (jnp.exp(tile - mosaic.spread(largest, 0, _TILE)) for tile in tiles)
        outs["parts"][j, rows] = largest + jnp.log(functools.reduce(jnp.add, terms).sum(axis=1))

    scratch = {
        "loaded": [tma.buffer_for(logits.shape, _TILE, logits.dtype) for _ in range(_TILES)],
        "arrival": plgpu.Barrier(num_arrivals=_TILES),
    }
    outputs = {"parts": mosaic.floats(across, down * _TILE[0])}
    inputs = {"logits": logits}
    if inverse_temperatures is not None:
        inputs["gains"] = padded(inverse_temperatures, _TILE[0])
    kernel = mosaic.kernel("logsumexp", body, outputs, scratch, blocks=down * across)
    return jax.nn.logsumexp(kernel(inputs)["parts"], axis=0)[: len(logits)]
