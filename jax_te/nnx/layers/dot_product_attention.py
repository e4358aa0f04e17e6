"""Attention over given queries, keys and values."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jax_te.attention.cache import hidden_keys, next_tokens
from jax_te.attention.core import attend
from jax_te.attention.formats import check_format, from_batch_first, to_batch_first
from jax_te.attention.mask_arguments import AttentionMask, MaskArguments, make_mask
from jax_te.attention.masks import Band, Mask, ScoresShape, zeros_unless
from jax_te.attention.scores import Scoring
from jax_te.backend.tabulation import untabulated
from jax_te.functional.dropout import check_rate
from jax_te.nnx.arguments import check_choice, check_sizes, refuse
from jax_te.nnx.layers.cache import KeyValueCache, append, attend_and_append
from jax_te.nnx.ops.dropout import Dropout
from jax_te.scaling.scope import is_decoding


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
        **unsupported: object,
    ) -> None:
        refuse(self, unsupported)
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        if not isinstance(kv_channels, Sequence):
            kv_channels = (kv_channels, kv_channels)
        self.k_channels, self.v_channels = kv_channels
        check_sizes(num_attention_heads=num_attention_heads, num_gqa_groups=self.num_gqa_groups)
        for channels in kv_channels:
            check_sizes(kv_channels=channels)
        if num_attention_heads % self.num_gqa_groups:
            raise ValueError(
                f"num_gqa_groups={self.num_gqa_groups} must divide num_attention_heads={num_attention_heads}."
            )
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        self.qkv_format = check_format(qkv_format)
        self.attention_type = attention_type
        self.layer_number = layer_number
        self.name = name

        self.attn_mask_type = Band.create(attn_mask_type, window_size, bottom_right_diagonal).mask_type
        self.window_size = None if window_size is None else tuple(window_size)
        self.bottom_right_diagonal = bottom_right_diagonal

        self.softmax_scale = float(self.k_channels**-0.5 if softmax_scale is None else softmax_scale)
        self.softcap = Scoring(self.softmax_scale, softcap).softcap
        self.softmax_type = softmax_type
        self.softmax_offset: nnx.Param | None = nnx.data(None)
        if softmax_type == "learnable":
            self.softmax_offset = nnx.Param(jnp.zeros(num_attention_heads, jnp.float32))
        self.dropout = Dropout(check_rate("attention_dropout", attention_dropout), rngs=rngs)

    def __call__(
        self,
        query_layer: jax.Array,
        key_layer: jax.Array,
        value_layer: jax.Array,
        attention_mask: AttentionMask | None = None,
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
        broadcast_dropout: None = None,
        **unsupported: object,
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
          segment_ids: An integer for each token, instead of `cu_seqlens_q`. The tokens with one id form a sequence,
            which only padding may interrupt. Padding has the id 0.
          deterministic: True switches dropout off for this call.
          cache: A `KeyValueCache`. The keys and values are added to it, and the queries attend to all that it holds.
          broadcast_dropout: Refused. Flax passes it to an `attention_fn`, which must be `te.dot_product_attention`.
          qkv_format, attn_mask_type, window_size, bottom_right_diagonal, softcap: As for the constructor.

        Returns:
          `[..., heads * channels]`, with the leading axes of the queries and the channels of the values.
        """
        if broadcast_dropout is not None:  # Linen passes only the arguments that the signature names
            raise TypeError(
                "DotProductAttention has Transformer Engine's layout and masks, so it cannot be Flax's attention_fn. "
                "Pass attention_fn=te.dot_product_attention, which also takes broadcast_dropout."
            )
        refuse(self, unsupported)
        qkv_format = check_format(qkv_format or self.qkv_format)
        q, k, v = self._batch_first(query_layer, key_layer, value_layer, qkv_format)
        shape = ScoresShape(len(q), self.num_attention_heads, q.shape[1], k.shape[1])
        arguments = MaskArguments(
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            attention_mask=attention_mask,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            segment_ids=segment_ids,
        )
        mask = self.mask_for(shape, arguments, qkv_format, cache)
        scoring = Scoring(
            self.softmax_scale, self.softcap if softcap is None else softcap, softmax_offset=self._sinks()
        )
        if cache is not None and is_decoding() and shape.q_len == 1:
            out = attend_and_append(cache, q, k, v, mask, scoring)
            if out is not None:
                return self._with_joined_heads(out, qkv_format)
        if cache is not None:
            if core_attention_bias_type == "alibi":
                raise ValueError("A cache is for attention without ALiBi.")
            k, v, mask = _with_cached_tokens(cache, k, v, mask)
        elif mask.hidden is not None:  # the paths know of padding, but not which tokens an array hides from all
            q = zeros_unless(mask.real_queries(), q)
            k = zeros_unless(mask.real_keys(), k)
            v = zeros_unless(mask.real_keys(), v)

        scoring = scoring.with_bias(
            core_attention_bias_type, core_attention_bias, alibi_slopes, shape._replace(kv_len=mask.kv_len)
        )
        if self.dropout.is_on(deterministic):
            scoring = scoring.with_dropout(self.dropout.p, self.dropout.next_key(q, k, v))
        out = attend(q, k, v, mask, scoring, recompute=checkpoint_core_attention, was_sbhd=qkv_format == "sbhd")
        return self._with_joined_heads(out, qkv_format)

    def _with_joined_heads(self, out: jax.Array, qkv_format: str) -> jax.Array:
        return from_batch_first(out.reshape(*out.shape[:2], self.num_attention_heads * self.v_channels), qkv_format)

    @untabulated
    def mask_for(
        self, shape: ScoresShape, arguments: MaskArguments, qkv_format: str, cache: KeyValueCache | None
    ) -> Mask:
        """The mask among the tokens of one call. With a `cache`, their positions follow those that it holds."""
        band = self.band(arguments)
        is_cross = self.attention_type == "cross"
        if cache is None:
            return make_mask(band, shape, arguments, qkv_format, is_cross)
        if "causal" not in band.mask_type:
            raise ValueError(f"A key-value cache needs a causal mask type; got {band.mask_type!r}.")
        has_other_padding = arguments.has_lengths or arguments.attention_mask is not None
        if is_cross or qkv_format == "thd" or shape.q_len != shape.kv_len or has_other_padding:
            raise ValueError(
                'A cache is for self-attention in "bshd" or "sbhd". Mark padding with segment_ids of 0, and leave out '
                "attention_mask and cu_seqlens."
            )
        if cache.keys.shape[0] != shape.batch:
            raise ValueError(f"This cache holds {cache.keys.shape[0]} sequences, but the batch has {shape.batch}.")
        tokens = next_tokens(cache.positions[...], shape.q_len, arguments.ids_batch_first(qkv_format))
        return Mask(band, shape.q_len, shape.kv_len, True, tokens, tokens)

    @untabulated
    def band(self, arguments: MaskArguments | None = None) -> Band:
        # What a call leaves at None keeps the constructor's value.
        arguments = arguments or MaskArguments()
        window_size = arguments.window_size
        if window_size is None:
            window_size = self.window_size
        bottom_right_diagonal = arguments.bottom_right_diagonal
        if bottom_right_diagonal is None:
            bottom_right_diagonal = self.bottom_right_diagonal
        return Band.create(arguments.attn_mask_type or self.attn_mask_type, window_size, bottom_right_diagonal)

    def _sinks(self) -> jax.Array | None:
        if self.softmax_offset is not None:
            return self.softmax_offset[...]
        if self.softmax_type == "off-by-one":
            return jnp.zeros(self.num_attention_heads)
        return None

    def _batch_first(self, q: jax.Array, k: jax.Array, v: jax.Array, qkv_format: str) -> list[jax.Array]:
        last_axes = [
            (self.num_attention_heads, self.k_channels),
            (self.num_gqa_groups, self.k_channels),
            (self.num_gqa_groups, self.v_channels),
        ]
        if all(x.ndim == len(qkv_format) for x in (q, k, v)) and [x.shape[-2:] for x in (q, k, v)] == last_axes:
            arrays = [to_batch_first(jnp.asarray(x), qkv_format) for x in (q, k, v)]
            if len(arrays[0]) == len(arrays[1]) and k.shape[:-1] == v.shape[:-1]:
                return arrays
        raise ValueError(
            f"In the format {qkv_format!r}, query, key and value have {len(qkv_format)} axes that end in {last_axes}, "
            f"with one batch size, and one length for key and value; got {q.shape}, {k.shape} and {v.shape}."
        )


def _with_cached_tokens(
    cache: KeyValueCache, k: jax.Array, v: jax.Array, mask: Mask
) -> tuple[jax.Array, jax.Array, Mask]:
    """Adds the new keys and values to the cache. Returns all that it then holds, and the mask over those."""
    assert mask.keys is not None
    positions = append(cache, k, v, mask.keys)
    hidden = hidden_keys(positions, cache.positions[...], mask.band)
    room = cache.keys.shape[1]
    whole_mask = Mask(Band.create("arbitrary", None, None), mask.q_len, room, mask.q_len == room, hidden=hidden)
    return cache.keys[...], cache.values[...], whole_mask
