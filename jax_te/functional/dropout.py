"""Dropout, of single values or of whole slices."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.kernels.dropout import Dropout, keeps, row_seeds
from jax_te.kernels.steps import BoundStep


def check_rate(name: str, rate: Any) -> float:
    """`rate` as a float, if it is a probability."""
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"{name} must be a probability from 0 to 1; got {rate!r}.")
    return float(rate)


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
    columns = jax.lax.broadcasted_iota(jnp.int32, (*[1] * len(shape[:-1]), *shape[-1:]), len(shape) - 1) if shape else 0
    keep = keeps(row_seeds(key, (*shape[:-1], 1)[: len(shape)]), jnp.asarray(columns), rate)
    # A 16-bit 1 / (1 - rate) would bias the mean by up to 0.4%.
    scaled = x.astype(jnp.promote_types(x.dtype, jnp.float32)) / (1 - rate)
    return jnp.where(keep, scaled, 0).astype(x.dtype)


def dropout_step(leading: Sequence[int], rate: float, key: Any) -> BoundStep:
    """The same mask as `dropout` draws for an array with these leading axes, as a step on its rows."""
    return BoundStep(Dropout(rate), (row_seeds(key, (*leading, 1)).ravel(),))
