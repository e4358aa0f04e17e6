"""The keys and values that an attention layer has seen."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_te.attention.cache import EMPTY, hidden_keys
from jax_te.attention.masks import Mask, zeros_unless
from jax_te.attention.scores import Scoring
from jax_te.attention.tokens import Tokens
from jax_te.backend.labels import label
from jax_te.kernels.cached_attention import CACHED_ATTENTION, Slots
from jax_te.nnx.arguments import check_sizes


class KeyValueCache(nnx.Module):
    """One layer's keys and values so far. Pass it as `cache=` to a causal self-attention, which adds to it in place.

    The call then takes only the new tokens. `rotary_pos_emb` covers the positions from 0, and the layer picks its rows.
    Each row is one sequence, and `segment_ids` of 0 mark padding, wherever it is.

    Args:
      batch_size: The number of sequences.
      max_length: The room for each, padding included. More tokens raise, or give NaN under `jit`.
      num_gqa_groups, kv_channels: The heads of the layer's keys and values, and their size or a pair of sizes.
      dtype: The type that the layer computes in.

    Example:
      >>> import jax.numpy as jnp, jax_te.nnx as tenn
      >>> from flax import nnx
      >>> attention = tenn.DotProductAttention(1, 1, qkv_format="bshd")
      >>> cache, q = tenn.KeyValueCache(1, 8, 1, 1), jnp.zeros((1, 1, 1, 1))
      >>> step = nnx.jit(lambda cache, v: attention(q, q, q + v, cache=cache))
      >>> [step(cache, v).item() for v in (2.0, 4.0)]  # equal scores: the mean of the values so far
      [2.0, 3.0]
    """

    def __init__(
        self,
        batch_size: int,
        max_length: int,
        num_gqa_groups: int,
        kv_channels: int | Sequence[int],
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        check_sizes(batch_size=batch_size, max_length=max_length, num_gqa_groups=num_gqa_groups)
        k_channels, v_channels = kv_channels if isinstance(kv_channels, Sequence) else (kv_channels, kv_channels)
        for channels in (k_channels, v_channels):
            check_sizes(kv_channels=channels)
        shape = (batch_size, max_length, num_gqa_groups)
        self.keys = nnx.Cache(jnp.zeros((*shape, k_channels), dtype))
        self.values = nnx.Cache(jnp.zeros((*shape, v_channels), dtype))
        self.positions = nnx.Cache(jnp.full(shape[:2], EMPTY, jnp.int32))
        self.length = nnx.Cache(jnp.zeros((), jnp.int32))


def append(cache: KeyValueCache, k: jax.Array, v: jax.Array, tokens: Tokens) -> jax.Array:
    """Store the keys and values of `tokens`, `[batch, count, heads, channels]`, and return their positions."""
    _check_fit(cache, k, v)
    start = cache.length[...]
    end = start + k.shape[1]
    k = zeros_unless(tokens.real, k)  # a weight of 0 hides no NaN
    v = zeros_unless(tokens.real, v)
    # What could not raise under `jit` shows as NaN.
    v = jnp.where(end > cache.keys.shape[1], jnp.nan, v)
    if tokens.is_invalid is not None:
        v = jnp.where(tokens.is_invalid[:, None, None, None], jnp.nan, v)
    for variable, new in ((cache.keys, k), (cache.values, v)):
        variable.set_value(jax.lax.dynamic_update_slice_in_dim(variable[...], new, start, axis=1))
    return _add_positions(cache, tokens)


def _add_positions(cache: KeyValueCache, tokens: Tokens) -> jax.Array:
    start = cache.length[...]
    positions = jnp.where(tokens.real, tokens.position, EMPTY)
    cache.positions.set_value(jax.lax.dynamic_update_slice_in_dim(cache.positions[...], positions, start, axis=1))
    cache.length.set_value(start + positions.shape[1])
    return positions


def attend_and_append(
    cache: KeyValueCache, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring
) -> jax.Array | None:
    """Attention of one token in each row and its `append`, in one kernel. None, and no change, if there is no kernel.

    It is for `generate`, whose padding is a row that has stopped. That row's output means nothing.
    """
    _check_fit(cache, k, v)
    assert mask.keys is not None
    visible = ~hidden_keys(mask.keys.position, cache.positions[...], mask.band)[:, 0, 0]
    slots = Slots(visible, cache.length[...])
    operands = q[:, 0], k[:, 0], v[:, 0], cache.keys[...], cache.values[...], slots, scoring.softmax_offset
    options = {"scale": scoring.scale, "softcap": scoring.softcap}
    if CACHED_ATTENTION.obstacle(*operands, **options):
        return None
    with label(kind="attention", path="Mosaic GPU", reason="fused kernel"):
        out, keys, values = CACHED_ATTENTION(*operands, **options)
    cache.keys.set_value(keys)
    cache.values.set_value(values)
    _add_positions(cache, mask.keys)
    return out[:, None]


def _check_fit(cache: KeyValueCache, k: jax.Array, v: jax.Array) -> None:
    batch, room, heads, _ = cache.keys.shape
    count = k.shape[1]
    pairs = (k, cache.keys), (v, cache.values)
    if any(x.shape != (batch, count, heads, held.shape[-1]) or x.dtype != held.dtype for x, held in pairs):
        raise ValueError(
            f"This cache holds {cache.keys.dtype} {cache.keys.shape}, which is [batch, max_length, heads, channels]. "
            f"The new keys are {k.dtype} {k.shape}, and the values {v.dtype} {v.shape}."
        )
    length = cache.length[...]
    known_to_be_used = 0 if isinstance(length, jax.core.Tracer) else int(length)
    if known_to_be_used + count > room:
        raise ValueError(f"{count} more tokens do not fit into this cache. Make one with a max_length above {room}.")
