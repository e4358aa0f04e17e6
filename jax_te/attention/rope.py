"""The angles of rotary position embedding."""

import jax
import jax.numpy as jnp

from jax_te.attention.tokens import Tokens


def inverse_frequencies(dim: int, base: float) -> jax.Array:
    return 1.0 / base ** (jnp.arange(0, dim, 2, dtype=jnp.float32) / dim)


def rotary_angles(
    frequencies: jax.Array, length: int, offset: int | jax.Array, stretch: float, interleaved: bool
) -> jax.Array:
    """The angle of each channel at each position, `[length, 1, 1, dim]`. Positions are divided by `stretch`."""
    positions = (jnp.arange(length, dtype=jnp.float32) + jnp.asarray(offset, jnp.float32)) * (1 / stretch)
    of_pairs = positions[:, None] * frequencies[None]
    of_channels = jnp.repeat(of_pairs, 2, axis=1) if interleaved else jnp.tile(of_pairs, (1, 2))
    return of_channels[:, None, None]


def angles_for(table: jax.Array | None, length: int, channels: int, tokens: Tokens | None) -> jax.Array | None:
    """The rows of an angle table for `length` tokens, as float32 `[batch or 1, length, dim]`.

    Positions restart with each sequence of `tokens`, and padding takes up none.
    """
    if table is None:
        return None
    shape = getattr(table, "shape", None)
    if shape is None or len(shape) != 4 or shape[1:3] != (1, 1) or shape[3] % 2 or shape[3] > channels:
        raise ValueError(
            f"rotary_pos_emb must be angles of shape [length, 1, 1, dim], with dim even and at most the head size "
            f"{channels}, as RotaryPositionEmbedding(dim)(length) returns; got {shape or type(table).__name__}."
        )
    needed = length if tokens is None else tokens.needed_positions
    if len(table) < needed:
        raise ValueError(f"rotary_pos_emb covers {len(table)} positions, but the sequence has {needed}.")
    rows = jnp.asarray(table, jnp.float32)[:, 0, 0]
    if tokens is None or tokens.at_front:
        return rows[None, :length]
    # Lengths that are traced cannot be checked here, so a position past the table's end shows as NaN.
    return rows.at[tokens.position].get(mode="fill", fill_value=jnp.nan)
