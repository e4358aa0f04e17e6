"""Attention over given queries, keys and values."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_te.attention.cache import hidden_keys
from jax_te.attention.core import attend, from_batch_first, ids_batch_first, to_batch_first
from jax_te.attention.masks import Band, check_format, make_mask
from jax_te.attention.scores import Scoring
from jax_te.functional.dropout import check_rate
from jax_te.nnx.arguments import check_choice, check_sizes, refuse
from jax_te.nnx.layers.cache import KeyValueCache, append
from jax_te.nnx.ops.dropout import Dropout


class DotProductAttention(nnx.Module):
    """`softmax(Q K^T * scale + bias) V`, in high precision, by a fused kernel where it can. `te.explain` tells.

    Args:
      num_attention_heads: The heads of the queries.
      kv_channels: The head size, or a pair: that of queries and keys, and that of values.
      num_gqa_groups: The heads of keys and values. Query head `h` uses group `h // (heads / groups)`.
      qkv_format: "sbhd" (sequence first), "bshd", or "thd" for sequences packed end to end.
      attn_mask_type: "no_mask", "causal", "causal_bottom_right", "padding", "padding_causal",
        "padding_causal_bottom_right" or "arbitrary".
      window_size: How many keys a query sees (before, after) its diagonal; -1 is no limit.
      bottom_right_diagonal: For masks that are not causal, whether the diagonal of the window and of ALiBi ends in the
        bottom right corner (the default) or starts in the top left one.
      softcap: If not 0, scaled scores become `softcap * tanh(score / softcap)`.
      softmax_scale: By default `1 / sqrt(head size)`.
      softmax_type: "off-by-one" adds 1 to the softmax's denominator, and "learnable" adds `exp(softmax_offset)`.
      layer_number, name: Labels for your own use.
      rngs: Needed for dropout only.
      attention_dropout: The probability of dropping an attention weight. It is fused on Hopper only.
      attention_type: "self", or "cross" if the keys belong to another sequence than the queries.
      **unsupported: As for `Linear`.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te.nnx as tenn
      >>> attention = tenn.DotProductAttention(1, 1, qkv_format="bshd")  # causal by default
      >>> q, v = jnp.zeros((1, 3, 1, 1)), jnp.array([2.0, 4.0, 6.0]).reshape(1, 3, 1, 1)
      >>> y = jax.jit(attention)(q, q, v)
      >>> print(jax.device_get(y).ravel().round(3))  # equal scores: the mean of the values so far
      [2. 3. 4.]
    """

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | Sequence[int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        *,
        layer_number: int | None = None,
        attention_type: str = "self",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        name: str | None = None,
        rngs: nnx.Rngs | None = None,
        **unsupported: Any,
    ) -> None:
        refuse(self, unsupported)
        groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        k_channels, v_channels = kv_channels if isinstance(kv_channels, Sequence) else (kv_channels, kv_channels)
        check_sizes(num_attention_heads=num_attention_heads, num_gqa_groups=groups, kv_channels=k_channels)
        check_sizes(kv_channels=v_channels)
        if num_attention_heads % groups:
            raise ValueError(f"num_gqa_groups={groups} must divide num_attention_heads={num_attention_heads}.")
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, groups
        self.k_channels, self.v_channels = k_channels, v_channels
        self.qkv_format, self.attention_type = check_format(qkv_format), attention_type
        self.attn_mask_type = Band.create(attn_mask_type, window_size, bottom_right_diagonal).mask_type
        self.window_size = None if window_size is None else tuple(window_size)
        self.bottom_right_diagonal = bottom_right_diagonal
        scoring = Scoring(float(k_channels**-0.5 if softmax_scale is None else softmax_scale), softcap)
        self.softmax_scale, self.softcap, self.softmax_type = scoring.scale, scoring.softcap, softmax_type
        offset = nnx.Param(jnp.zeros(num_attention_heads, jnp.float32)) if softmax_type == "learnable" else None
        self.softmax_offset = nnx.data(offset)
        self.dropout = Dropout(check_rate("attention_dropout", attention_dropout), rngs=rngs)
        self.layer_number, self.name = layer_number, name

    def __call__(
        self,
        query_layer: jax.Array,
        key_layer: jax.Array,
        value_layer: jax.Array,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: ArrayLike | None = None,
        cu_seqlens_kv: ArrayLike | None = None,
        cu_seqlens_q_padded: ArrayLike | None = None,
        cu_seqlens_kv_padded: ArrayLike | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: ArrayLike | None = None,
        alibi_slopes: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        deterministic: bool | None = None,
        cache: KeyValueCache | None = None,
        **unsupported: Any,
    ) -> jax.Array:
        """Attend, and join the heads into one last axis. Options that are None keep the constructor's value.

        Args:
          query_layer, key_layer, value_layer: `[..., heads, channels]`, with the leading axes of `qkv_format`.
          attention_mask: Boolean, and True on what is hidden. For padding types it is `[batch, 1, 1, length]`, or a
            pair of those for queries and keys. For "arbitrary" it broadcasts to `[batch, heads, q_len, kv_len]`.
          cu_seqlens_q, cu_seqlens_kv: Cumulative sequence lengths from 0, instead of a padding mask. "thd" needs them.
          cu_seqlens_q_padded, cu_seqlens_kv_padded: For "thd" with gaps: where each sequence starts, and the end.
          max_seqlen_q, max_seqlen_kv: For "thd": static bounds on the lengths. Hopper needs none.
          checkpoint_core_attention: Compute the attention again in the backward pass rather than keep it.
          core_attention_bias_type: "no_bias", "pre_scale_bias", "post_scale_bias" or "alibi".
          core_attention_bias: Broadcasts to `[batch, heads, q_len, kv_len]`.
          alibi_slopes: `[heads]` or `[batch, heads]`; by default those of the ALiBi paper.
          segment_ids: An integer for each token, instead of `cu_seqlens_q`. Consecutive tokens with one id form a
            sequence, and 0 marks padding.
          deterministic: True switches dropout off for this call.
          cache: A `KeyValueCache`. The keys and values are added to it, and the queries attend to all that it holds.
          qkv_format, attn_mask_type, window_size, bottom_right_diagonal, softcap: As for the constructor.

        Returns:
          `[..., heads * channels]`, with the leading axes of the queries and the channels of the values.
        """
        refuse(self, unsupported)
        qkv_format = check_format(qkv_format or self.qkv_format)
        q, k, v = self._batch_first(query_layer, key_layer, value_layer, qkv_format)
        band = Band.create(
            attn_mask_type or self.attn_mask_type,
            self.window_size if window_size is None else window_size,
            self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal,
        )
        segment_ids = ids_batch_first(segment_ids, qkv_format)
        if cache is not None:
            if "causal" not in band.mask_type:
                raise ValueError(f"A key-value cache needs a causal mask type; got {band.mask_type!r}.")
            masks = attention_mask, cu_seqlens_q, cu_seqlens_kv
            is_own = self.attention_type == "self" and qkv_format != "thd" and q.shape[1] == k.shape[1]
            if not is_own or core_attention_bias_type == "alibi" or any(mask is not None for mask in masks):
                raise ValueError(
                    'A cache is for self-attention in "bshd" or "sbhd", without ALiBi. Mark padding with segment_ids '
                    "of 0, and leave out attention_mask and cu_seqlens."
                )
            attention_mask = hidden_keys(append(cache, k, v, segment_ids), cache.positions[...], band)
            k, v, band, segment_ids = cache.keys[...], cache.values[...], Band.create("arbitrary", None, None), None
        shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        mask = make_mask(
            band,
            shape,
            packed=qkv_format == "thd",
            cross=self.attention_type == "cross",
            attention_mask=attention_mask,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            segment_ids=segment_ids,
        )
        offset = jnp.zeros(self.num_attention_heads) if self.softmax_type == "off-by-one" else None
        scoring = Scoring(
            self.softmax_scale,
            self.softcap if softcap is None else softcap,
            softmax_offset=offset if self.softmax_offset is None else self.softmax_offset[...],
        ).with_bias(core_attention_bias_type, core_attention_bias, alibi_slopes, shape)
        scoring = scoring.with_dropout(self.dropout.p, self.dropout.next_key(deterministic))
        out = attend(q, k, v, mask, scoring, recompute=checkpoint_core_attention, was_sbhd=qkv_format == "sbhd")
        return from_batch_first(out.reshape(*out.shape[:2], self.num_attention_heads * self.v_channels), qkv_format)

    def _batch_first(self, q: jax.Array, k: jax.Array, v: jax.Array, qkv_format: str) -> list[jax.Array]:
        heads, groups = self.num_attention_heads, self.num_gqa_groups
        expected = [(heads, self.k_channels), (groups, self.k_channels), (groups, self.v_channels)]
        if all(x.ndim == len(qkv_format) and x.shape[-2:] == end for x, end in zip((q, k, v), expected, strict=True)):
            arrays = [to_batch_first(jnp.asarray(x), qkv_format) for x in (q, k, v)]
            if len(arrays[0]) == len(arrays[1]) and k.shape[:-1] == v.shape[:-1]:
                return arrays
        raise ValueError(
            f"In the format {qkv_format!r}, query, key and value have {len(qkv_format)} axes that end in {expected}, "
            f"with one batch size, and one length for key and value; got {q.shape}, {k.shape} and {v.shape}."
        )
