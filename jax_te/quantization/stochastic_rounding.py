"""Rounding that is right on average, with random bits that need no key."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_te.backend import manual_axes
from jax_te.quantization import floats

_FLOAT32 = jnp.finfo(jnp.float32)
# An odd step that visits every seed, and the multipliers of a well-studied 32-bit mixer.
_STEP, _FIRST, _SECOND = np.array([0x9E3779B9, 0x7FEB352D, 0x846CA68B], np.uint32).view(np.int32).tolist()


def random_bits(seeds: jax.Array, columns: jax.Array) -> jax.Array:
    bits = seeds + columns * _STEP
    for shift, multiplier in ((16, _FIRST), (15, _SECOND)):
        bits = (bits ^ jax.lax.shift_right_logical(bits, np.int32(shift))) * multiplier
    return bits


def position_hashes(shape: tuple[int, ...], array_number: int, step: ArrayLike) -> jax.Array:
    """An int32 hash for each position of an array. It follows from the arguments alone, whatever the mesh."""
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))]).astype(np.int32)
    positions = jnp.int32(0)
    for axis, stride in enumerate(strides):
        positions += jax.lax.broadcasted_iota(jnp.int32, shape, axis) * stride
    return random_bits(seed_of_positions(array_number, step), positions)


def seed_of_positions(array_number: int, step: ArrayLike) -> jax.Array:
    """The seed from which `random_bits` makes the `position_hashes`."""
    array_seed = random_bits(jnp.int32(1), jnp.int32(array_number))
    return random_bits(array_seed, jnp.asarray(step, jnp.int32))


def checksum(x: jax.Array) -> jax.Array:
    """An int32 hash of all values of `x` and their places. It is a sum of integers, so no mesh changes it."""
    return jnp.sum(random_bits(floats.to_bits(x), position_hashes(x.shape, 0, 0)), dtype=jnp.int32)


def hashes_of_values(x: jax.Array, seed: jax.Array | None) -> jax.Array:
    """An int32 hash for each position of `x`. All of them change with any value of `x`, and with the `seed`.

    In a `shard_map` they also differ between the devices along which `x` varies.
    """
    return position_hashes(x.shape, 0, salted(checksum(x), seed))


def salted(total: jax.Array, seed: jax.Array | None) -> jax.Array:
    """A `checksum`, mixed with the `seed` and with the device's place on each mesh axis along which it varies."""
    varying = manual_axes.varying(total)
    if seed is not None:
        total = random_bits(total, seed)
    for axis in manual_axes.enclosing():
        if axis in varying:
            total = random_bits(total, jax.lax.axis_index(axis))
    return total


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
    dropped_bits = _FLOAT32.nmant - kept_bits
    dropped = (1 << dropped_bits) - 1
    unused_bits = min(12, 32 - dropped_bits)  # a hash's upper bits are the better mixed
    noise = jax.lax.shift_right_logical(hashes, np.int32(unused_bits)) & dropped
    rounded = floats.from_bits((floats.to_bits(x) + noise) & ~dropped)
    return jnp.where(jnp.isfinite(x), rounded, x)
