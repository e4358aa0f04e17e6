"""The path of our own Hopper kernel, which takes every mask in which a query sees one interval of keys."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.attention import vjp
from jax_te.attention.masks import Mask
from jax_te.attention.scores import Scoring
from jax_te.backend.devices import HOPPER
from jax_te.kernels.attention_settings import WIDEST_HEAD, AttentionSettings
from jax_te.kernels.dropout import row_seeds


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


def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring) -> jax.Array:
    """Attention over `[batch, length, heads, channels]`, for a case with no `obstacle`."""
    queries, keys, (batch, q_len, heads, _) = mask.queries, mask.keys, q.shape
    if queries is not None and keys is not None and (queries.starts is None or keys.starts is None):
        compact = dataclasses.replace(mask, queries=queries.at_the_front(), keys=keys.at_the_front())
        return queries.repack(attend(queries.unpack(q), keys.unpack(k), keys.unpack(v), compact, scoring))
    lower, upper, diagonal = (jnp.broadcast_to(indices, (batch, q_len)) for indices in mask.intervals())
    operands: dict[str, Any] = {"lower": lower, "upper": upper, "sinks": scoring.sinks(batch)}
    if scoring.slopes is not None:
        operands |= {"slopes": jnp.broadcast_to(scoring.slopes, (batch, heads)), "diagonal": diagonal}
    rate = 0.0 if scoring.dropout_key is None else scoring.dropout_rate
    if scoring.dropout_key is not None:
        operands["seeds"] = row_seeds(scoring.dropout_key, (batch, heads, q_len))
    options: dict[str, Any] = {"softcap": float(scoring.softcap), "dropout_rate": rate, "isolates": queries is not None}
    return vjp.attend(AttentionSettings(scoring.scale, causal=False, **options), q, k, v, **operands)
