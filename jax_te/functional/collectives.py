"""Collectives along a mesh axis of an enclosing `shard_map`. Like TE's, they join and split the first axis."""

from collections.abc import Hashable

import jax
from jax import lax


def _devices(operation: str, axis_name: Hashable) -> int:
    try:
        return lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"{operation} must run inside a jax.shard_map over the axis {axis_name!r}. "
            "Under plain jit with a mesh, XLA adds the collectives itself, so leave the operation out."
        ) from None


def all_gather(x: jax.Array, axis_name: Hashable) -> jax.Array:
    _devices("AllGather", axis_name)
    return lax.all_gather(x, axis_name, tiled=True)


def all_reduce(x: jax.Array, axis_name: Hashable) -> jax.Array:
    _devices("AllReduce", axis_name)
    return lax.psum(x, axis_name)


def reduce_scatter(x: jax.Array, axis_name: Hashable) -> jax.Array:
    if len(x) % (devices := _devices("ReduceScatter", axis_name)):
        raise ValueError(f"ReduceScatter cannot split a first axis of {len(x)} evenly over {devices} devices.")
    return lax.psum_scatter(x, axis_name, tiled=True)
