"""Attention of one new token in each row, to itself and to a cache, into which it is then written."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.kernels.table import Kernel


class Slots(NamedTuple):
    """Which earlier slots each row's token sees, `[batch, room]`, and the slot that all new tokens take."""

    visible: jax.Array
    new: jax.Array


def reference(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    slots: Slots,
    sinks: jax.Array | None,
    *,
    scale: float,
    softcap: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The output, and the cache's `keys` and `values` with `k` and `v` in them.

    `q`, `k` and `v` are `[batch, heads, channels]`, the cache is `[batch, room, heads, channels]`, and `sinks` has the
    score of a further key for each head, whose value is zero.
    """
    batch, room, groups, _ = keys.shape
    keys = jax.lax.dynamic_update_index_in_dim(keys, k, slots.new, axis=1)
    values = jax.lax.dynamic_update_index_in_dim(values, v, slots.new, axis=1)
    by_group = q.reshape(batch, groups, -1, q.shape[-1])
    scores = scale * jnp.einsum("bgrd,bkgd->bgrk", by_group, keys, preferred_element_type=jnp.float32)
    if softcap:
        scores = softcap * jnp.tanh(scores / softcap)
    visible = slots.visible | (jnp.arange(room) == slots.new)[None]
    scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
    total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if sinks is not None:
        total = jnp.logaddexp(total, sinks.astype(jnp.float32).reshape(1, groups, -1, 1))
    out = jnp.einsum("bgrk,bkgd->bgrd", jnp.exp(scores - total).astype(v.dtype), values)
    return out.reshape(batch, -1, v.shape[-1]), keys, values


CACHED_ATTENTION = Kernel("attention_cached", reference)
