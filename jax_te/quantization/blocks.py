"""Between a matrix and the blocks that share a scale. Blocks at an edge may be partial."""

import jax
import jax.numpy as jnp

from jax_te.quantization import floats
from jax_te.quantization.formats import Block


def padded(x: jax.Array, *multiples: int) -> jax.Array:
    """`x` with zeros added to its last axes, up to multiples of these sizes. Zeros change no amax and no product."""
    leading = x.ndim - len(multiples)
    missing = [-size % multiple for size, multiple in zip(x.shape[leading:], multiples, strict=True)]
    if not any(missing):
        return x
    return jnp.pad(x, [(0, 0)] * leading + [(0, count) for count in missing])


def block_amax(x: jax.Array, block: Block) -> jax.Array:
    """The largest magnitude in each block of the last two axes."""
    x = padded(x, *block)
    down = x.shape[-2] // block[0]
    across = x.shape[-1] // block[1]
    return floats.amax(x.reshape(*x.shape[:-2], down, block[0], across, block[1]), axis=(-3, -1))


def for_each_value(of_blocks: jax.Array, block: Block, shape: tuple[int, ...]) -> jax.Array:
    """A number for each block, repeated so that it broadcasts against the matrix of this shape."""
    for axis in (-2, -1):
        if of_blocks.shape[axis] > 1:
            repeated = jnp.repeat(of_blocks, block[axis], axis)
            of_blocks = jax.lax.slice_in_dim(repeated, 0, shape[axis], axis=axis)
    return of_blocks
