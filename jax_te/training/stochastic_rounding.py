"""Rounding that is right on average, with random bits that need no key."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_te.kernels.dropout import random_bits
from jax_te.quantization import floats

_FLOAT32 = jnp.finfo(jnp.float32)


def position_hashes(shape: tuple[int, ...], array_number: int, step: ArrayLike) -> jax.Array:
    """An int32 hash for each position of an array. It follows from the arguments alone, whatever the mesh."""
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))]).astype(np.int32)
    positions = jnp.int32(0)
    for axis, stride in enumerate(strides):
        positions += jax.lax.broadcasted_iota(jnp.int32, shape, axis) * stride
    array_seed = random_bits(jnp.int32(1), jnp.int32(array_number))
    step_seed = random_bits(array_seed, jnp.asarray(step, jnp.int32))
    return random_bits(step_seed, positions)


def round_stochastically(x: jax.Array, hashes: jax.Array, dtype: DTypeLike) -> jax.Array:
    """One of the two values of `dtype` around each float32 `x`, in float32. The nearer value is the likelier."""
    target = jnp.finfo(dtype)
    if target.minexp == _FLOAT32.minexp:
        return _drop_bits(x, hashes, target.nmant)
    # Subnormals are spaced as the smallest normal values are, so they are moved among those to be rounded.
    smallest_normal = float(target.smallest_normal)
    offset = jnp.where(jnp.abs(x) < smallest_normal, jnp.copysign(smallest_normal, x), 0.0)
    return _drop_bits(x + offset, hashes, target.nmant) - offset


def _drop_bits(x: jax.Array, hashes: jax.Array, kept_bits: int) -> jax.Array:
    """Cuts the mantissa down to `kept_bits`, after adding noise to the bits that go."""
    dropped = (1 << (_FLOAT32.nmant - kept_bits)) - 1
    noise = jax.lax.shift_right_logical(hashes, np.int32(12)) & dropped  # a hash's upper bits are the better mixed
    rounded = floats.from_bits((floats.to_bits(x) + noise) & ~dropped)
    return jnp.where(jnp.isfinite(x), rounded, x)
