"""Rotary position embedding, and the split of a fused QKV projection into heads."""

import jax
import jax.numpy as jnp

from jax_te.attention.tokens import Tokens
from jax_te.kernels.heads import rotate


def inverse_frequencies(dim: int, base: float) -> jax.Array:
    return 1.0 / base ** (jnp.arange(0, dim, 2, dtype=jnp.float32) / dim)


def rotary_angles(
    frequencies: jax.Array, length: int, offset: int | jax.Array, stretch: float, interleaved: bool
) -> jax.Array:
    """The angle of each channel at each position, `[length, 1, 1, dim]`. Positions are divided by `stretch`."""
    positions = (jnp.arange(length, dtype=jnp.float32) + jnp.asarray(offset, jnp.float32)) * (1 / stretch)
    angles = positions[:, None] * frequencies[None]
    return (jnp.repeat(angles, 2, axis=1) if interleaved else jnp.tile(angles, (1, 2)))[:, None, None]


def angles_for(table: jax.Array, length: int, channels: int, packed: Tokens | None = None) -> jax.Array:
    """The rows of an angle table for `length` tokens, as float32 `[batch or 1, length, dim]`.

    Positions restart with each `packed` sequence.
    """
    shape = getattr(table, "shape", None)
    if shape is None or len(shape) != 4 or shape[1:3] != (1, 1) or shape[3] % 2 or shape[3] > channels:
        raise ValueError(
            f"rotary_pos_emb must be angles of shape [length, 1, 1, dim], with dim even and at most the head size "
            f"{channels}, as RotaryPositionEmbedding(dim)(length) returns; got {shape or type(table).__name__}."
        )
    needed = length if packed is None else packed.longest or 0
    if len(table) < needed:
        raise ValueError(f"rotary_pos_emb covers {len(table)} positions, but the sequence has {needed}.")
    rows = jnp.asarray(table, jnp.float32)[:, 0, 0]
    # Lengths that are traced cannot be checked here, so a position past the table's end shows as NaN.
    return rows[None, :length] if packed is None else rows.at[packed.position].get(mode="fill", fill_value=jnp.nan)


def angles_at(table: jax.Array, positions: jax.Array, length: int, channels: int) -> jax.Array:
    """The rows of an angle table at `positions`, which are below `length`."""
    return angles_for(table, length, channels)[0].at[positions].get(mode="clip")


def split_qkv(
    qkv: jax.Array, heads: int, groups: int, q_angles: jax.Array | None, k_angles: jax.Array | None, interleaved: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Split `[batch, length, all Q | all K | all V]` into `[batch, length, heads, channels]`, turning Q and K."""
    count = heads + 2 * groups
    q, k, v = jnp.split(qkv.reshape(*qkv.shape[:2], count, qkv.shape[2] // count), [heads, heads + groups], axis=2)
    return rotate(q, q_angles, interleaved), rotate(k, k_angles, interleaved), v
