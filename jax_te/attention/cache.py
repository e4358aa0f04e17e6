"""The bookkeeping of a key-value cache: where each token is, and which of them a query sees."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_te.attention.masks import Band

EMPTY = -1  # the position of padding, and of a slot that holds no token yet


def next_positions(stored: jax.Array, count: int, segment_ids: Any) -> jax.Array:
    """The positions, `[batch, count]`, of the tokens after those `stored`. Padding, with the id 0, takes up none."""
    shape = (len(stored), count)
    if segment_ids is not None and jnp.shape(segment_ids) != shape:
        raise ValueError(f"segment_ids must have an entry for each new token, {shape}; got {jnp.shape(segment_ids)}.")
    real = jnp.ones(shape, bool) if segment_ids is None else jnp.asarray(segment_ids) != 0
    return jnp.where(real, stored.max(axis=1, keepdims=True) + jnp.cumsum(real, axis=1, dtype=jnp.int32), EMPTY)


def hidden_keys(queries: jax.Array, keys: jax.Array, band: Band) -> jax.Array:
    """From the positions of both, True where a query does not see a key: `[batch, 1, queries, keys]`."""
    age = queries[:, None, :, None] - keys[:, None, None, :]
    hidden = (keys == EMPTY)[:, None, None, :] | (age < 0)
    return hidden if band.left is None else hidden | (age > band.left)
