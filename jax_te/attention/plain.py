"""The math path: attention as two products and a softmax, for any device, type and option."""

import functools

import jax
import jax.numpy as jnp

from jax_te.attention.masks import Mask
from jax_te.attention.precision import current_precision
from jax_te.attention.scores import Scoring
from jax_te.functional.dropout import dropout

_HIDDEN_SCORE = -0.7  # times the largest float, as in JAX: it stays finite in bfloat16


def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring) -> jax.Array:
    """Attention over `[batch, length, heads, channels]`, with the scores and the softmax in at least float32."""
    return mask.isolating(functools.partial(_attend, mask, scoring), q, k, v)


def logsumexp(q: jax.Array, k: jax.Array, mask: Mask, scoring: Scoring) -> jax.Array:
    """The logarithm of each softmax's denominator: `[batch, heads, q_len]`."""
    scores = _scores(q, k, mask, scoring)
    if (visible := mask.visible()) is not None:
        scores = jnp.where(visible, scores, _HIDDEN_SCORE * jnp.finfo(scores.dtype).max)
    total = jax.nn.logsumexp(scores, axis=-1)
    if scoring.softmax_offset is None:
        return total
    return jnp.logaddexp(total, scoring.softmax_offset.astype(total.dtype)[None, :, None])


def _attend(mask: Mask, scoring: Scoring, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    batch, q_len, heads, _ = q.shape
    _, kv_len, groups, _ = k.shape
    weights = _softmax(_scores(q, k, mask, scoring), mask.visible(), scoring.softmax_offset)
    shared_axes = (0, 1) if scoring.shares_dropout else ()
    weights = dropout(weights, scoring.dropout_rate, scoring.dropout_key, shared_axes).astype(v.dtype)
    weights = weights.reshape(batch, groups, heads // groups, q_len, kv_len)
    out = jnp.einsum("bgrqk,bkgd->bqgrd", weights, v, precision=_precision(scoring))
    return out.reshape(batch, q_len, heads, v.shape[-1])


def _scores(q: jax.Array, k: jax.Array, mask: Mask, scoring: Scoring) -> jax.Array:
    batch, q_len, heads, _ = q.shape
    _, kv_len, groups, _ = k.shape
    wide = jnp.promote_types(q.dtype, jnp.float32)
    q = q.reshape(batch, q_len, groups, heads // groups, q.shape[-1])
    scores = jnp.einsum("bqgrd,bkgd->bgrqk", q, k, precision=_precision(scoring), preferred_element_type=wide)
    return _adjust(scores.reshape(batch, heads, q_len, kv_len), mask, scoring)


def _precision(scoring: Scoring) -> jax.lax.PrecisionLike:
    """It is written into each product, and the product's derivative inherits it."""
    return current_precision() or scoring.precision


def _adjust(scores: jax.Array, mask: Mask, scoring: Scoring) -> jax.Array:
    if scoring.pre_scale_bias is not None:
        scores += scoring.pre_scale_bias.astype(scores.dtype)
    scores *= scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * jnp.tanh(scores / scoring.softcap)
    if scoring.post_scale_bias is not None:
        scores += scoring.post_scale_bias.astype(scores.dtype)
    if scoring.slopes is not None:
        scores -= scoring.slopes[:, :, None, None].astype(scores.dtype) * jnp.abs(mask.distance()).astype(scores.dtype)
    return scores


def _softmax(scores: jax.Array, visible: jax.Array | None, offset: jax.Array | None) -> jax.Array:
    """A softmax that gives zeros, and zero gradients, for a query that sees no key."""
    if visible is not None:
        scores = jnp.where(visible, scores, -jnp.inf)
    peak = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    if offset is not None:
        offset = offset.astype(scores.dtype)[None, :, None, None]
        peak = jnp.maximum(peak, offset)
    peak = jax.lax.stop_gradient(peak)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    if offset is not None:
        total += jnp.exp(offset - peak)
    return weights / jnp.where(total == 0, 1, total)
