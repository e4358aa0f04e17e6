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


class Groups(NamedTuple):
    """Each run of `size` devices along the mesh axis `axis_name` shares its statistics."""

    axis_name: str
    size: int


def normalize(x: jax.Array, moments: Moments, scale: jax.Array | None, bias: jax.Array | None, eps: float) -> jax.Array:
    """Batch norm with the given statistics, computed in float32 and returned in the type of `x`."""
    gain = lax.rsqrt(moments.var + eps)
    if scale is not None:
        gain = gain * scale.astype(jnp.float32)
    y = (x.astype(jnp.float32) - moments.mean) * gain
    if bias is not None:
        y = y + bias.astype(jnp.float32)
    return y.astype(x.dtype)


def group_batch_norm(
    x: jax.Array,
    real: jax.Array | None,
    scale: jax.Array | None,
    bias: jax.Array | None,
    eps: float,
    groups: Groups | None,
) -> tuple[jax.Array, Moments]:
    """Normalize `x` by the statistics of each group of devices, or of the whole batch.

    Inside a `shard_map` over the groups' axis, `x` is one device's share. Outside, it is the whole batch, which is
    split evenly along the mesh axis. Only the positions that are `real` count, and the others must be finite.

    Also returns the mean and unbiased variance averaged over the groups, which are the same on every device, for the
    running statistics. They are NaN if no group has two real positions.
    """
    if groups is None:
        _check_count(x, 1)
        count, moments = _measured(x, real)
        return normalize(x, moments, scale, bias, eps), _for_running(count[None], Moments(*(m[None] for m in moments)))
    try:
        lax.axis_size(groups.axis_name)
    except NameError:
        _check_mesh(len(x), groups.axis_name)
        return _on_mesh(x, real, scale, bias, eps, groups)
    return _on_device(x, real, scale, bias, eps=eps, groups=groups)


def _check_mesh(batch: int, axis_name: str) -> None:
    mesh = jax.sharding.get_abstract_mesh()
    if axis_name not in mesh.axis_names:
        raise ValueError(
            f"GroupBatchNorm needs the mesh axis {axis_name!r}, but the current mesh has {mesh.axis_names}. "
            "Call it inside jax.shard_map over that axis, or under jax.set_mesh(mesh)."
        )
    if batch % mesh.shape[axis_name]:
        raise ValueError(
            f"A batch of {batch} does not split evenly over the {mesh.shape[axis_name]} devices of the mesh axis "
            f"{axis_name!r}. Use a multiple of that size."
        )


def _check_count(x: jax.Array, devices: int) -> None:
    count = devices * math.prod(x.shape[:-1])
    if count < 2:
        raise ValueError(f"Training batch norm needs at least 2 values per channel in each group; got {count}.")


@functools.partial(jax.jit, static_argnums=(4, 5))
def _on_mesh(
    x: jax.Array, real: jax.Array | None, scale: jax.Array | None, bias: jax.Array | None, eps: float, groups: Groups
) -> tuple[jax.Array, Moments]:
    split = PartitionSpec(groups.axis_name)
    whole = PartitionSpec()
    mapped = jax.shard_map(
        functools.partial(_on_device, eps=eps, groups=groups),
        in_specs=(split, split, whole, whole),
        out_specs=(split, whole),
        axis_names={groups.axis_name},
    )
    return mapped(x, real, scale, bias)


def _on_device(
    x: jax.Array, real: jax.Array | None, scale: jax.Array | None, bias: jax.Array | None, *, eps: float, groups: Groups
) -> tuple[jax.Array, Moments]:
    devices = lax.axis_size(groups.axis_name)
    if devices % groups.size:
        sizes = [size for size in range(1, devices + 1) if devices % size == 0]
        raise ValueError(
            f"group_size={groups.size} does not divide the {devices} devices of the mesh axis {groups.axis_name!r}. "
            f"Choose one of {sizes}."
        )
    _check_count(x, groups.size)
    device = lax.axis_index(groups.axis_name)
    count, moments = _measured(x, real)
    # One small collective serves the group and the running statistics. Unlike all_gather's, the result of psum is
    # known to be the same everywhere, so the running statistics can leave a shard_map replicated.
    own_row = jnp.stack([jnp.broadcast_to(count, moments.mean.shape), *moments])
    table = lax.psum(jnp.where((jnp.arange(devices) == device)[:, None, None], own_row, 0), groups.axis_name)
    counts, means, variances = jnp.unstack(table.reshape(-1, groups.size, *own_row.shape), axis=2)

    shares = counts / jnp.maximum(counts.sum(1, keepdims=True), 1)
    group_means = jnp.sum(shares * means, axis=1)
    group_variances = jnp.sum(shares * (variances + jnp.square(means - group_means[:, None])), axis=1)
    own = Moments(group_means[device // groups.size], group_variances[device // groups.size])
    return normalize(x, own, scale, bias, eps), _for_running(counts.sum(1), Moments(group_means, group_variances))


def _measured(x: jax.Array, real: jax.Array | None) -> tuple[jax.Array, Moments]:
    """The number of real positions, as an array of one entry, and their moments."""
    x = x.astype(jnp.float32)
    axes = tuple(range(x.ndim - 1))
    if real is None:
        return jnp.full(1, math.prod(x.shape[:-1]), jnp.float32), Moments(x.mean(axes), x.var(axes))
    weights = real[..., None].astype(jnp.float32)
    count = weights.sum(axes)
    mean = jnp.sum(weights * x, axes) / jnp.maximum(count, 1)
    variance = jnp.sum(weights * jnp.square(x - mean), axes) / jnp.maximum(count, 1)
    return count, Moments(mean, variance)


def _for_running(counts: jax.Array, moments: Moments) -> Moments:
    """The groups' means and unbiased variances, `[groups, channels]`, averaged by their counts."""
    weights = jnp.where(counts > 1, counts, 0)
    unbiased = moments.var * counts / jnp.maximum(counts - 1, 1)
    averages = (jnp.sum(weights * values, axis=0) / weights.sum(axis=0) for values in (moments.mean, unbiased))
    return lax.stop_gradient(Moments(*averages))


def update_running(running: Moments, batch: Moments, momentum: float) -> Moments:
    """Move the running statistics towards the batch's. `momentum` is the batch's weight, as in PyTorch.

    A batch without finite statistics leaves them as they are, or one bad step would spoil every later evaluation.
    """
    is_usable = jnp.isfinite(batch.mean) & jnp.isfinite(batch.var)
    return jax.tree.map(
        lambda old, new: jnp.where(is_usable, (1 - momentum) * old + momentum * new, old), running, batch
    )
