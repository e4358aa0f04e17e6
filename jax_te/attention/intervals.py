"""The path of our own Hopper kernel, which takes every mask in which a query sees one interval of keys."""

import jax
import jax.numpy as jnp

from jax_te.attention import vjp
from jax_te.attention.masks import Mask
from jax_te.attention.scores import Scoring
from jax_te.backend.devices import HOPPER
from jax_te.kernels.attention_settings import WIDEST_HEAD, AttentionSettings
from jax_te.kernels.dropout import row_seeds

_SHORTEST = 512  # tokens


def obstacle(
    q: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring, capability: tuple[int, int] | None
) -> str | None:
    """Why the kernel cannot run this attention on a GPU of that compute capability, or None if it can."""
    has_array = any(x is not None for x in (mask.hidden, scoring.pre_scale_bias, scoring.post_scale_bias))
    obstacles = {
        "needs a Hopper GPU": capability != HOPPER,
        "takes bfloat16 and float16": q.dtype not in (jnp.bfloat16, jnp.float16),
        f"takes head sizes up to {WIDEST_HEAD}": max(q.shape[3], v.shape[3]) > WIDEST_HEAD,
        "needs at least two queries and a key": not (q.size and v.size) or mask.q_len < 2,
        "reads no bias or mask from an array": has_array,
    }
    return next((f"our kernel {reason}" for reason, applies in obstacles.items() if applies), None)


def is_quickest(q: jax.Array, mask: Mask) -> bool:
    """Whether the kernel beats cuDNN's. It does where it fills its blocks, and need not copy or check its operands."""
    lengths_suit = all(length >= _SHORTEST and length % 8 == 0 for length in (mask.q_len, mask.kv_len))
    return lengths_suit and q.shape[3] % 64 == 0 and mask.queries is None


def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring) -> jax.Array:
    """Attention over `[batch, length, heads, channels]`, for a case with no `obstacle`."""
    batch, q_len, heads, _ = q.shape
    if mask.keys is not None:  # each query has an interval of its own, so the queries can stay where they are
        k = mask.keys.without_gaps(k)
        v = mask.keys.without_gaps(v)
    intervals = mask.intervals()
    operands = {
        "lower": jnp.broadcast_to(intervals.lower, (batch, q_len)),
        "upper": jnp.broadcast_to(intervals.upper, (batch, q_len)),
        "sinks": scoring.sinks(batch),
    }
    if scoring.slopes is not None:
        operands["slopes"] = jnp.broadcast_to(scoring.slopes, (batch, heads))
        operands["diagonal"] = jnp.broadcast_to(intervals.diagonal, (batch, q_len))
    dropout_rate = 0.0
    if scoring.dropout_key is not None:
        dropout_rate = scoring.dropout_rate
        rows = (1, 1, q_len) if scoring.shares_dropout else (batch, heads, q_len)
        operands["seeds"] = jnp.broadcast_to(row_seeds(scoring.dropout_key, rows), (batch, heads, q_len))
    settings = AttentionSettings(
        scoring.scale,
        causal=False,
        softcap=float(scoring.softcap),
        dropout_rate=dropout_rate,
        isolates=mask.queries is not None,
    )
    return vjp.attend(settings, q, k, v, **operands)
