"""`dot_product_attention`: the arguments of JAX's and Flax's functions, turned into a `Mask` and a `Scoring`."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_te.attention import plain
from jax_te.attention.core import attend
from jax_te.attention.masks import Band, Mask, ScoresShape
from jax_te.attention.scores import Scoring
from jax_te.attention.tokens import Tokens
from jax_te.functional.dropout import check_rate, key_of_shard
from jax_te.functional.indices import as_array, as_int32, known_or_traced, known_values
from jax_te.functional.shapes import broadcasts_to
from jax_te.kernels import table

Shape = tuple[int, ...]
_IMPLEMENTATIONS = {"xla": table.REFERENCE, "cudnn": "cudnn"}  # from JAX's names to those of `te.implementation`


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | Sequence[int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: object = None,
) -> Any:
    """`jax.nn.dot_product_attention`, by a fused kernel where one can. It also serves as Flax's `attention_fn`.

    Attention is never FP8. `te.explain` tells which path a call takes, and why.

    Args:
      query: `[..., q_len, heads, channels]`, with any number of batch axes.
      key, value: `[..., kv_len, groups, channels]`, where `groups` divides `heads`. Values may have their own channels.
      bias: Added to the scaled scores. It broadcasts to `[..., heads, q_len, kv_len]`.
      mask: True, or not 0, where a query sees a key. It broadcasts as `bias` does.
      scale: Multiplies the scores. By default `1 / sqrt(channels)`.
      is_causal: Query `i` sees no key after key `i`. This is quicker than the same `mask`.
      query_seq_lengths, key_value_seq_lengths: Integers `[...]`: how many tokens precede each row's padding.
      local_window_size: How many keys a query sees (before, after) its own index. One integer stands for both.
      implementation: None takes the quickest path, "xla" the math path, and "cudnn" cuDNN or raises.
      return_residual: Also return the `logsumexp` of the scores. No fused kernel gives that, so it stores all scores.
      segment_ids: Integers `[..., length]`, for packed self-attention. The consecutive tokens with one id form a
        sequence, which sees only itself. Padding has the id 0, and gives zeros.
      softcap: Scaled scores become `softcap * tanh(score / softcap)`, before the bias. None or 0 is no cap.
      sinks: `[heads]`: the score of one more key, whose value is zero. It is differentiable.
      dropout_rate, dropout_rng: The probability of dropping an attention weight, and the random key for that.
      broadcast_dropout: Drop the same weights in every head and every row of the batch.
      deterministic: True switches dropout off.
      dtype: The type to cast query, key and value to. Without it they must have one type.
      precision: That of the math path's products, outside `te.attention_precision`.
      module: Must be None. Flax passes a module for `sow_weights=True`, and fused attention has no weights to sow.

    Returns:
      `[..., q_len, heads, channels]`. With `return_residual`, also `[..., q_len, heads]`, which has no gradient.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> q, v = jnp.zeros((1, 3, 1, 1)), jnp.array([2.0, 4.0, 6.0]).reshape(1, 3, 1, 1)
      >>> y = jax.jit(lambda q, v: te.dot_product_attention(q, q, v, is_causal=True))(q, v)
      >>> print(jax.device_get(y).ravel().round(3))  # equal scores: the mean of the values so far
      [2. 3. 4.]
    """
    if module is not None:
        raise ValueError("Fused attention never holds its weights. For sow_weights=True, use Flax's own attention_fn.")
    q, k, v = (jnp.asarray(x, dtype) for x in (query, key, value))
    _check_operands(q, k, v)
    leading = q.shape[:-3]
    q, k, v = (x.reshape(math.prod(leading), *x.shape[-3:]) for x in (q, k, v))
    shape = ScoresShape(len(q), q.shape[2], q.shape[1], k.shape[1])

    seen = Mask(_band(is_causal, local_window_size), shape.q_len, shape.kv_len, shape.q_len == shape.kv_len)
    if segment_ids is not None:
        if query_seq_lengths is not None or key_value_seq_lengths is not None:
            raise ValueError("segment_ids take the place of the lengths. Leave those out, and give padding the id 0.")
        seen = _within_segments(seen, segment_ids, leading)
    elif query_seq_lengths is not None or key_value_seq_lengths is not None:
        seen = _within_lengths(seen, query_seq_lengths, key_value_seq_lengths, leading)
    if mask is not None:
        seen = dataclasses.replace(seen, hidden=_like_scores("mask", _hidden_by(mask), leading, shape))

    if scale is None:
        scale = q.shape[3] ** -0.5
    elif known_values(scale) is None:  # the kernels take only a static scale
        q = (q * jnp.asarray(scale, jnp.promote_types(q.dtype, jnp.float32))).astype(q.dtype)
        scale = 1.0
    scoring = Scoring(
        float(np.asarray(scale)),
        softcap or 0.0,
        post_scale_bias=None if bias is None else _like_scores("bias", _checked_bias(bias), leading, shape),
        softmax_offset=None if sinks is None else _checked_sinks(sinks, shape.heads),
        shares_dropout=broadcast_dropout,
        precision=precision,
    )
    if check_rate("dropout_rate", dropout_rate) and not deterministic:
        if dropout_rng is None:
            raise ValueError(f"dropout_rate={dropout_rate} needs a random key as dropout_rng, or deterministic=True.")
        scoring = scoring.with_dropout(float(dropout_rate), key_of_shard(dropout_rng, (q, k, v)))

    with _choosing(implementation):
        out = attend(q, k, v, seen, scoring)
    if sinks is None:  # a sink takes all the weight of a query that sees no key
        out = _with_mean_for_blind_queries(out, v, seen, is_packed=segment_ids is not None)
    out = out.reshape(*leading, *out.shape[1:])
    if not return_residual:
        return out
    residual = jax.lax.stop_gradient(plain.logsumexp(q, k, seen, scoring))
    return out, residual.swapaxes(1, 2).reshape(out.shape[:-1]).astype(out.dtype)


def _check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    has_one_batch = q.ndim == k.ndim >= 3 and q.shape[:-3] == k.shape[:-3]
    if not has_one_batch or k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        raise ValueError(
            "query must be [..., q_len, heads, channels], and key and value [..., kv_len, groups, channels]; got "
            f"{q.shape}, {k.shape} and {v.shape}."
        )
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"The {k.shape[-2]} heads of key and value must divide the {q.shape[-2]} heads of query.")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(
            f"query, key and value must have one type; got {q.dtype}, {k.dtype} and {v.dtype}. Choose it with dtype=."
        )


def _band(is_causal: bool, window: int | Sequence[int] | None) -> Band:
    """JAX's diagonal starts in the top left corner, whatever the lengths."""
    left = right = None
    if window is not None:
        sides = list(window) if isinstance(window, Sequence) else [window, window]
        if len(sides) != 2 or not all(isinstance(side, numbers.Integral) and side >= 0 for side in sides):
            raise ValueError(f"local_window_size must be one or two integers of at least 0; got {window!r}.")
        left, right = map(int, sides)
    if is_causal:
        return Band("causal", left, 0, bottom_right=False)
    return Band("no_mask", left, right, bottom_right=False)


def _within_segments(mask: Mask, segment_ids: ArrayLike, leading: Shape) -> Mask:
    ids = known_or_traced(segment_ids)
    if mask.q_len != mask.kv_len or ids.shape != (*leading, mask.q_len):
        raise ValueError(
            f"segment_ids are for self-attention, and have the shape {(*leading, mask.q_len)} of its tokens; got "
            f"{ids.shape}, for {mask.q_len} queries and {mask.kv_len} keys."
        )
    batch = math.prod(leading)
    tokens = Tokens.from_segment_ids(ids.reshape(batch, mask.q_len), batch, mask.q_len)
    return dataclasses.replace(mask, queries=tokens, keys=tokens)


def _within_lengths(mask: Mask, of_queries: ArrayLike | None, of_keys: ArrayLike | None, leading: Shape) -> Mask:
    queries = _padded_rows("query_seq_lengths", of_queries, leading, mask.q_len)
    if of_keys is of_queries and mask.is_square:
        return dataclasses.replace(mask, queries=queries, keys=queries)
    keys = _padded_rows("key_value_seq_lengths", of_keys, leading, mask.kv_len)
    return dataclasses.replace(mask, queries=queries, keys=keys, is_square=False)


def _padded_rows(name: str, given: ArrayLike | None, leading: Shape, length: int) -> Tokens:
    lengths = np.full(leading, length) if given is None else as_array(given)
    if lengths.shape not in (leading, leading or (1,)) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers of the batch's shape {leading}; got {lengths.dtype}{lengths.shape}.")
    return Tokens.padded_at_end(as_int32(lengths).ravel().clip(0, length), length)


def _hidden_by(mask: ArrayLike) -> jax.Array:
    """Flax's masks are floats. An additive mask is one too, and would mean the opposite."""
    mask = as_array(mask)
    known = None if mask.dtype == bool else known_values(mask)
    if known is not None and (known < 0).any():
        raise ValueError("mask has negative entries, but is True or 1 on what is seen. Pass an additive mask as bias.")
    return ~jnp.asarray(mask).astype(bool)


def _checked_bias(bias: ArrayLike) -> jax.Array:
    bias = jnp.asarray(bias)
    if bias.dtype == bool:
        raise TypeError("bias is added to the scores, so it cannot be boolean. Pass a boolean array as mask=.")
    return bias


def _checked_sinks(sinks: ArrayLike, heads: int) -> jax.Array:
    sinks = jnp.asarray(sinks)
    if sinks.shape != (heads,):
        raise ValueError(f"sinks must have one score for each head, of shape {(heads,)}; got {sinks.shape}.")
    return sinks


def _like_scores(name: str, array: jax.Array, leading: Shape, shape: ScoresShape) -> jax.Array:
    """`array` with four axes. One that all rows of the batch share keeps a batch of 1."""
    full = (*(leading or (1,)), *shape[1:])
    if not broadcasts_to(array.shape, full):
        raise ValueError(f"{name} must broadcast to [..., heads, q_len, kv_len] = {full}; got {array.shape}.")
    sizes = (1,) * (len(full) - array.ndim) + array.shape
    if math.prod(sizes[:-3]) == 1:
        return array.reshape(1, *sizes[-3:])
    return jnp.broadcast_to(array, (*leading, *sizes[-3:])).reshape(shape.batch, *sizes[-3:])


def _choosing(implementation: str | None) -> contextlib.AbstractContextManager[None]:
    if implementation is None:
        return contextlib.nullcontext()
    if implementation not in _IMPLEMENTATIONS:
        raise ValueError(f'implementation must be None, "xla" or "cudnn"; got {implementation!r}.')
    return table.implementation(attention=_IMPLEMENTATIONS[implementation])


def _with_mean_for_blind_queries(out: jax.Array, v: jax.Array, mask: Mask, is_packed: bool) -> jax.Array:
    """Where a real query sees no key, JAX and Flax give the mean of all values, and the paths give zeros."""
    if is_packed:  # that mean would mix the sequences
        return out
    if mask.hidden is not None:
        visible = mask.visible()
        assert visible is not None
        is_blind = ~visible.any(-1).swapaxes(1, 2)
    elif not mask.is_square and (mask.keys is not None or mask.band.left is not None):
        intervals = mask.intervals()
        is_blind = (intervals.lower >= intervals.upper)[:, :, None]
    else:
        return out
    if mask.queries is not None:
        is_blind &= mask.queries.real[:, :, None]
    batch, _, groups, channels = v.shape
    heads = out.shape[2]
    mean = jnp.broadcast_to(v.mean(1)[:, :, None], (batch, groups, heads // groups, channels))
    return jnp.where(is_blind[..., None], mean.reshape(batch, heads, channels)[:, None], out)
