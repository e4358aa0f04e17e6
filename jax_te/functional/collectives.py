"""Collectives. Those along a mesh axis of an enclosing `shard_map` join and split the first axis, like TE's."""

from collections.abc import Hashable

import jax
from jax import lax


def replicated(x: jax.Array) -> jax.Array:
    """`x`, whole on every device along the mesh's automatic axes."""
    if not jax.sharding.get_abstract_mesh().auto_axes:
        return x
    return lax.with_sharding_constraint(x, jax.P())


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
    devices = _devices("ReduceScatter", axis_name)
    if len(x) % devices:
        raise ValueError(f"ReduceScatter cannot split a first axis of {len(x)} evenly over {devices} devices.")
    return lax.psum_scatter(x, axis_name, tiled=True)
