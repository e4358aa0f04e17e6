"""Dropout, of single values or of whole slices."""

import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_te.backend import manual_axes
from jax_te.backend.layout import axes_for
from jax_te.kernels.dropout import Dropout, keeps, row_seeds
from jax_te.kernels.steps import BoundStep


def check_rate(name: str, rate: object) -> float:
    """`rate` as a float, if it is a probability."""
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} must be a probability from 0 to 1; got {rate!r}.")
    return float(rate)


def key_of_shard(key: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
    """Inside a `shard_map`, another key on each device that holds other `operands`. Copies of one value keep one mask.

    Where JAX does not track which values differ between devices, the name of an axis says whether it cuts the tokens.
    """
    differing = manual_axes.varying(operands)
    cutting_tokens = set(manual_axes.untracked()) & set(axes_for("replica", "fsdp", "expert", "context"))
    for axis in manual_axes.enclosing():
        if (axis in differing or axis in cutting_tokens) and jax.lax.axis_size(axis) > 1:
            key = jax.random.fold_in(key, jax.lax.axis_index(axis))
    return key


def dropout(x: jax.Array, rate: float, key: jax.Array | None, broadcast_dims: Sequence[int] = ()) -> jax.Array:
    """Zero values with probability `rate` and scale up the rest. Without a key, nothing is dropped.

    One draw is shared along the axes in `broadcast_dims`.
    """
    if key is None or rate == 0:
        return x
    if rate == 1:
        return jnp.zeros_like(x)
    shape = list(x.shape)
    for axis in broadcast_dims:
        shape[axis] = 1
    # A 16-bit 1 / (1 - rate) would bias the mean by up to 0.4%.
    scaled = x.astype(jnp.promote_types(x.dtype, jnp.float32)) / (1 - rate)
    return jnp.where(_kept(key, shape, rate), scaled, 0).astype(x.dtype)


def _kept(key: jax.Array, shape: Sequence[int], rate: float) -> jax.Array:
    if not shape:
        return keeps(row_seeds(key, ()), jnp.int32(0), rate)
    *leading, width = shape
    columns = jnp.arange(width, dtype=jnp.int32).reshape(*[1] * len(leading), width)
    return keeps(row_seeds(key, (*leading, 1)), columns, rate)


def dropout_step(leading: Sequence[int], rate: float, key: jax.Array) -> BoundStep:
    """The same mask as `dropout` draws for an array with these leading axes, as a step on its rows."""
    return BoundStep(Dropout(rate), (row_seeds(key, (*leading, 1)).ravel(),))
