"""Integers that index something: tokens, labels, lengths and segment ids."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_INT32 = np.iinfo(np.int32)


def known_values(values: ArrayLike) -> np.ndarray | None:
    """The values on the host, so that they can be checked. None if they are traced, or lie in other processes."""
    for leaf in jax.tree.leaves(values):
        if isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, jax.Array) and not leaf.is_fully_addressable):
            return None
    return np.asarray(values)


def as_array(values: ArrayLike) -> jax.Array | np.ndarray:
    """An array with the values as they are. `jnp.asarray` would cut 64-bit integers short, and hide them in a trace."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        return values if isinstance(values, jax.Array) else jnp.asarray(values)
    return np.asarray(values)


def known_or_traced(values: ArrayLike) -> jax.Array | np.ndarray:
    """NumPy's array where the values are known, so that what is computed from them inside a trace is known too."""
    known = known_values(values)
    return as_array(values) if known is None else known


def as_int32(indices: jax.Array | np.ndarray) -> jax.Array:
    """An index that is too large for int32 saturates. Wrapping around could make it a valid one."""
    if not np.can_cast(indices.dtype, np.int32):
        lowest = max(np.iinfo(indices.dtype).min, _INT32.min)
        indices = indices.clip(lowest, _INT32.max)
    return jnp.asarray(indices.astype(np.int32))


def is_within(indices: jax.Array | np.ndarray, size: int) -> jax.Array | np.ndarray:
    return (indices >= 0) & (indices < size)


def along_rows(scan: Callable[..., jax.Array], integers: jax.Array, *, reverse: bool = False) -> jax.Array:
    """A `scan`, such as `jax.lax.cummax`, along each row of `[batch, length]`.

    XLA would fuse the scan into a reduction beside it, and then take ten seconds to compile that one kernel.
    """
    return jax.lax.optimization_barrier(scan(integers.astype(jnp.int32), axis=1, reverse=reverse))
