"""Ragged products in 16 bits on Hopper, by Pallas's example kernels. XLA's own copies all rows for each group."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.backend import manual_axes

_TUNING: dict[str, Any] = {"block_m": 128, "block_n": 128, "block_k": 64, "max_concurrent_steps": 4, "grid_block_n": 8}
_MOST_COPIED = 1 << 28  # values; up to here XLA's product is kept, which has every kind of derivative


def is_worthwhile(groups: int, a: jax.Array, b: jax.Array) -> bool:
    """Whether the kernels take these rows `a` and their weights or gradients `b`, and XLA would need much memory."""
    sizes = (*a.shape, *b.shape[1:])
    has_16_bits = a.dtype == b.dtype and a.dtype.itemsize == 2
    has_whole_tiles = not any(size % 128 for size in sizes[1:]) and len(a) >= 128 and len(a) % 8 == 0
    return has_16_bits and has_whole_tiles and groups * a.size > _MOST_COPIED


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def by_rows(x: jax.Array, weight: jax.Array, sizes: jax.Array, transposed: bool = False) -> jax.Array:
    """`jax.lax.ragged_dot`, by `weight` or by its transposes."""
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    y = ragged_dot(x, weight, group_sizes=sizes, transpose_rhs=transposed, **_TUNING)
    # The kernel leaves the rows after the last group unwritten.
    return jnp.where(jnp.arange(len(y))[:, None] < sizes.sum(), manual_axes.vary(y, manual_axes.varying(x)), 0)


def by_groups(x: jax.Array, dy: jax.Array, sizes: jax.Array) -> jax.Array:
    """`x.T @ dy` over each group's rows."""
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    return manual_axes.vary(transposed_ragged_dot(x, dy, group_sizes=sizes, **_TUNING), manual_axes.varying(x))


def _backward(transposed: bool, operands: tuple[jax.Array, ...], dy: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    x, weight, sizes = operands
    of_weight = by_groups(dy, x, sizes) if transposed else by_groups(x, dy, sizes)
    return by_rows(dy, weight, sizes, not transposed), of_weight, None


by_rows.defvjp(lambda *args: (by_rows(*args), args[:3]), _backward)
