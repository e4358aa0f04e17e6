"""The bookkeeping of a key-value cache: where each token is, and which of them a query sees."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.attention.masks import Band
from jax_te.attention.tokens import Tokens
from jax_te.functional.indices import known_values

EMPTY = -1  # the position of padding, and of a slot that holds no token yet


def next_tokens(stored_positions: jax.Array, count: int, segment_ids: jax.Array | np.ndarray | None) -> Tokens:
    """The `count` tokens that continue each row of a cache. Padding, with the id 0, takes up no position."""
    batch, room = stored_positions.shape
    real = jnp.ones((batch, count), bool)
    is_invalid = None
    if segment_ids is not None:
        if segment_ids.shape != real.shape:
            raise ValueError(
                f"segment_ids must have an entry for each new token, {real.shape}; got {segment_ids.shape}."
            )
        real = jnp.asarray(segment_ids != 0)
        is_invalid = _check_one_sequence(segment_ids)
    tokens = Tokens.one_in_each_row(real)
    position = tokens.position + stored_positions.max(axis=1, keepdims=True) + 1
    return dataclasses.replace(
        tokens, position=jnp.where(real, position, 0), is_invalid=is_invalid, needed_positions=room
    )


def _check_one_sequence(segment_ids: jax.Array | np.ndarray) -> jax.Array | None:
    """Raises if a row has two ids besides 0. For traced ids, it returns which rows do."""
    known = known_values(segment_ids)
    if known is None:
        first_ids = jnp.take_along_axis(segment_ids, jnp.argmax(segment_ids != 0, axis=1, keepdims=True), axis=1)
        return jnp.any((segment_ids != 0) & (segment_ids != first_ids), axis=1)
    if any(len(np.unique(row[row != 0])) > 1 for row in known):
        raise ValueError(
            "A cache holds one sequence in each row, so a row's segment_ids may be only 0 and one other id."
        )
    return None


def hidden_keys(query_positions: jax.Array, key_positions: jax.Array, band: Band) -> jax.Array:
    """True where a query does not see a key: `[batch, 1, queries, keys]`."""
    age = query_positions[:, None, :, None] - key_positions[:, None, None, :]
    hidden = (key_positions == EMPTY)[:, None, None, :] | (age < 0)
    if band.left is not None:
        hidden |= age > band.left
    return hidden
