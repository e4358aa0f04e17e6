"""Channels-last batch norm whose statistics are shared within groups of devices."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec


class Moments(NamedTuple):
    """A mean and a variance per channel."""

    mean: jax.Array
    var: jax.Array


def normalize(x: jax.Array, moments: Moments, scale: jax.Array | None, bias: jax.Array | None, eps: float) -> jax.Array:
    """Batch norm with the given statistics, computed in float32 and returned in the type of `x`."""
    gain = lax.rsqrt(moments.var + eps)
    if scale is not None:
        gain = gain * scale.astype(jnp.float32)
    y = (x.astype(jnp.float32) - moments.mean) * gain
    return (y if bias is None else y + bias.astype(jnp.float32)).astype(x.dtype)


def group_batch_norm(
    x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, eps: float, axis_name: str | None, group_size: int
) -> tuple[jax.Array, Moments]:
    """Normalize `x` by the statistics of each run of `group_size` devices along `axis_name`.

    Inside a `shard_map` over that axis, `x` is one device's share. Outside, it is the whole batch, which is split
    evenly along the mesh axis. Also returns the mean and unbiased variance averaged over the groups, which are the
    same on every device, for the running statistics.
    """
    if axis_name is None:
        moments, count = _moments(x), math.prod(x.shape[:-1])
        return normalize(x, moments, scale, bias, eps), _unbiased(moments, count)
    try:
        lax.axis_size(axis_name)
    except NameError:
        pass
    else:
        return _on_device(x, scale, bias, eps=eps, axis_name=axis_name, group_size=group_size)
    mesh = jax.sharding.get_abstract_mesh()
    if axis_name not in mesh.axis_names:
        raise ValueError(
            f"GroupBatchNorm needs the mesh axis {axis_name!r}, but the current mesh has {mesh.axis_names}. "
            "Call it inside jax.shard_map over that axis, or under jax.set_mesh(mesh)."
        )
    if x.shape[0] % mesh.shape[axis_name]:
        raise ValueError(
            f"A batch of {x.shape[0]} does not split evenly over the {mesh.shape[axis_name]} devices of the mesh axis "
            f"{axis_name!r}. Use a multiple of that size."
        )
    return _on_mesh(x, scale, bias, eps, axis_name, group_size)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _on_mesh(
    x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, eps: float, axis_name: str, group_size: int
) -> tuple[jax.Array, Moments]:
    split, whole = PartitionSpec(axis_name), PartitionSpec()
    on_device = functools.partial(_on_device, eps=eps, axis_name=axis_name, group_size=group_size)
    mapped = jax.shard_map(on_device, in_specs=(split, whole, whole), out_specs=(split, whole), axis_names={axis_name})
    return mapped(x, scale, bias)


def _on_device(
    x: jax.Array, scale: jax.Array | None, bias: jax.Array | None, *, eps: float, axis_name: str, group_size: int
) -> tuple[jax.Array, Moments]:
    devices, index = lax.axis_size(axis_name), lax.axis_index(axis_name)
    if devices % group_size:
        sizes = [size for size in range(1, devices + 1) if devices % size == 0]
        raise ValueError(
            f"group_size={group_size} does not divide the {devices} devices of the mesh axis {axis_name!r}. "
            f"Choose one of {sizes}."
        )
    # One small collective serves the group and the running statistics. Unlike all_gather's, the result of psum is
    # known to be the same everywhere, so the running statistics can leave a shard_map replicated.
    own_row = (jnp.arange(devices) == index)[:, None, None]
    table = lax.psum(jnp.where(own_row, jnp.stack(_moments(x)), 0), axis_name)
    means, variances = jnp.unstack(table.reshape(-1, group_size, *table.shape[1:]), axis=2)
    groups = Moments(means.mean(1), variances.mean(1) + means.var(1))
    own = Moments(groups.mean[index // group_size], groups.var[index // group_size])
    average = Moments(groups.mean.mean(0), groups.var.mean(0))
    return normalize(x, own, scale, bias, eps), _unbiased(average, group_size * math.prod(x.shape[:-1]))


def _moments(x: jax.Array) -> Moments:
    x, axes = x.astype(jnp.float32), tuple(range(x.ndim - 1))
    return Moments(x.mean(axes), x.var(axes))


def _unbiased(moments: Moments, count: int) -> Moments:
    if count < 2:
        raise ValueError(f"Training batch norm needs at least 2 values per channel in each group; got {count}.")
    return lax.stop_gradient(Moments(moments.mean, moments.var * (count / (count - 1))))


def update_running(running: Moments, batch: Moments, momentum: float) -> Moments:
    """Move the running statistics towards the batch's. `momentum` is the batch's weight, as in PyTorch."""
    return jax.tree.map(lambda old, new: (1 - momentum) * old + momentum * new, running, batch)
