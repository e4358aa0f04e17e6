"""TE's mask arguments, checked against each other and turned into a `Mask`. One that would go unused raises."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_te.attention.formats import to_batch_first
from jax_te.attention.masks import Band, Mask, ScoresShape, check_broadcasts
from jax_te.attention.tokens import Tokens
from jax_te.functional.indices import as_array, known_or_traced

AttentionMask = ArrayLike | Sequence[ArrayLike]  # a pair has the padding of the queries and of the keys


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskArguments:
    """The arguments of `DotProductAttention`'s call that say which keys a query sees."""

    attn_mask_type: str | None = None
    window_size: Sequence[int] | None = None
    bottom_right_diagonal: bool | None = None
    attention_mask: AttentionMask | None = None
    cu_seqlens_q: ArrayLike | None = None
    cu_seqlens_kv: ArrayLike | None = None
    cu_seqlens_q_padded: ArrayLike | None = None
    cu_seqlens_kv_padded: ArrayLike | None = None
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    segment_ids: ArrayLike | None = None

    @classmethod
    def among(cls, options: Mapping[str, object]) -> "MaskArguments":
        """Picks them from all the keyword arguments of a call."""
        return cls(**{field.name: options.get(field.name) for field in dataclasses.fields(cls)})  # type: ignore[arg-type]

    @property
    def has_lengths(self) -> bool:
        return self.cu_seqlens_q is not None or self.cu_seqlens_kv is not None

    @property
    def has_starts(self) -> bool:
        return self.cu_seqlens_q_padded is not None or self.cu_seqlens_kv_padded is not None

    def ids_batch_first(self, qkv_format: str) -> jax.Array | np.ndarray | None:
        """`segment_ids` as `[batch, length]`. Values that are known at trace time stay so."""
        if self.segment_ids is None:
            return None
        ids = known_or_traced(self.segment_ids)
        if ids.ndim != len(qkv_format) - 2:
            return ids  # for the check of its shape to refuse
        return to_batch_first(ids, qkv_format)


def make_mask(band: Band, shape: ScoresShape, arguments: MaskArguments, qkv_format: str, is_cross: bool) -> Mask:
    if arguments.segment_ids is not None:
        return _mask_of_segments(band, shape, arguments, qkv_format, is_cross)
    is_packed = qkv_format == "thd"
    if is_packed:
        _check_packed(band, arguments)
    else:
        _check_not_packed(shape, arguments)
    if not band.mask_type.startswith("padding"):
        return _mask_without_padding(band, shape, arguments)
    if arguments.has_lengths == (arguments.attention_mask is not None):
        raise ValueError(f"The mask type {band.mask_type!r} needs either attention_mask or cu_seqlens_q, and not both.")

    is_self = not is_cross and shape.q_len == shape.kv_len
    if is_packed:
        queries, keys = _packed_tokens(shape, arguments, is_self)
    elif arguments.has_lengths:
        queries, keys = _tokens_of_lengths(shape, arguments, is_self)
    else:
        queries, keys = _tokens_of_padding_masks(shape, arguments, is_self)
    if queries.lengths.shape != keys.lengths.shape:
        raise ValueError("cu_seqlens_q and cu_seqlens_kv must describe the same number of sequences.")
    return Mask(band, shape.q_len, shape.kv_len, queries is keys, queries, keys)


def _mask_of_segments(
    band: Band, shape: ScoresShape, arguments: MaskArguments, qkv_format: str, is_cross: bool
) -> Mask:
    rivals = arguments.attention_mask, arguments.max_seqlen_q, arguments.max_seqlen_kv
    has_rival = arguments.has_lengths or arguments.has_starts or any(rival is not None for rival in rivals)
    if has_rival or is_cross or shape.q_len != shape.kv_len or band.mask_type == "arbitrary":
        raise ValueError(
            "segment_ids are for self-attention, and take the place of attention_mask, cu_seqlens and max_seqlen. "
            'Leave those out, and use any mask type but "arbitrary".'
        )
    ids = arguments.ids_batch_first(qkv_format)
    assert ids is not None
    tokens = Tokens.from_segment_ids(ids, shape.batch, shape.q_len)
    return Mask(band, shape.q_len, shape.kv_len, True, tokens, tokens)


def _check_packed(band: Band, arguments: MaskArguments) -> None:
    has_padding_type = band.mask_type.startswith("padding")
    if not has_padding_type or arguments.cu_seqlens_q is None or arguments.attention_mask is not None:
        raise ValueError(
            'Packed sequences ("thd") need cu_seqlens_q or segment_ids. cu_seqlens_q takes a mask type such as '
            f'"padding" or "padding_causal", and no attention_mask; the mask type is {band.mask_type!r}.'
        )


def _check_not_packed(shape: ScoresShape, arguments: MaskArguments) -> None:
    if arguments.has_starts:
        raise ValueError('cu_seqlens_q_padded and cu_seqlens_kv_padded are for the "thd" format only.')
    if arguments.max_seqlen_q not in (None, shape.q_len) or arguments.max_seqlen_kv not in (None, shape.kv_len):
        raise ValueError(
            f'Outside "thd", max_seqlen_q and max_seqlen_kv must be None, or {shape.q_len} and {shape.kv_len}.'
        )


def _mask_without_padding(band: Band, shape: ScoresShape, arguments: MaskArguments) -> Mask:
    is_arbitrary = band.mask_type == "arbitrary"
    if arguments.has_lengths or (arguments.attention_mask is not None and not is_arbitrary):
        ignored = "cu_seqlens" if arguments.has_lengths else "attention_mask"
        raise ValueError(
            f'The mask type {band.mask_type!r} would ignore {ignored}. Use "padding" or "padding_causal" to hide '
            'padding, or "arbitrary" for a full attention_mask.'
        )
    hidden = _checked_arbitrary_mask(arguments.attention_mask, shape) if is_arbitrary else None
    return Mask(band, shape.q_len, shape.kv_len, shape.q_len == shape.kv_len, hidden=hidden)


def _checked_arbitrary_mask(attention_mask: AttentionMask | None, shape: ScoresShape) -> jax.Array:
    if getattr(attention_mask, "dtype", None) != np.bool_:
        raise ValueError(
            'The mask type "arbitrary" needs a boolean attention_mask that is True where a key is hidden. Pass an '
            'additive mask as core_attention_bias, with core_attention_bias_type="post_scale_bias".'
        )
    hidden = jnp.asarray(attention_mask)
    check_broadcasts("attention_mask", hidden, shape)
    return hidden


def _of_both_sides(
    of_queries: ArrayLike | None, of_keys: ArrayLike | None, is_self: bool
) -> tuple[ArrayLike, ArrayLike]:
    """The padding masks, or the lengths, of the queries and of the keys. Self-attention needs only the first."""
    if of_keys is None and is_self:
        of_keys = of_queries
    if of_queries is None or of_keys is None:
        raise ValueError(
            "Queries and keys are different tokens here, so give the padding of both: cu_seqlens_q and cu_seqlens_kv, "
            "or attention_mask=(query_mask, key_mask)."
        )
    return of_queries, of_keys


def _tokens_of_padding_masks(shape: ScoresShape, arguments: MaskArguments, is_self: bool) -> tuple[Tokens, Tokens]:
    given = arguments.attention_mask
    if isinstance(given, tuple | list) and len(given) == 2:
        q_mask, kv_mask = _of_both_sides(given[0], given[1], is_self)
    else:
        q_mask, kv_mask = _of_both_sides(given, None, is_self)  # type: ignore[arg-type]
    queries = Tokens.from_padding_mask(q_mask, shape.batch, shape.q_len)
    if kv_mask is q_mask and shape.q_len == shape.kv_len:
        return queries, queries
    return queries, Tokens.from_padding_mask(kv_mask, shape.batch, shape.kv_len)


def _tokens_of_lengths(shape: ScoresShape, arguments: MaskArguments, is_self: bool) -> tuple[Tokens, Tokens]:
    q_offsets, kv_offsets = _of_both_sides(arguments.cu_seqlens_q, arguments.cu_seqlens_kv, is_self)
    queries = Tokens.from_lengths("cu_seqlens_q", q_offsets, shape.batch, shape.q_len)
    if kv_offsets is q_offsets and shape.q_len == shape.kv_len:
        return queries, queries
    return queries, Tokens.from_lengths("cu_seqlens_kv", kv_offsets, shape.batch, shape.kv_len)


def _packed_tokens(shape: ScoresShape, arguments: MaskArguments, is_self: bool) -> tuple[Tokens, Tokens]:
    q_offsets, kv_offsets = _of_both_sides(arguments.cu_seqlens_q, arguments.cu_seqlens_kv, is_self)
    q_starts = arguments.cu_seqlens_q_padded
    kv_starts = arguments.cu_seqlens_kv_padded
    if is_self and kv_starts is None:
        kv_starts = _borrowed_starts(kv_offsets, q_offsets, q_starts)
    elif is_self and q_starts is None:
        q_starts = _borrowed_starts(q_offsets, kv_offsets, kv_starts)
    kv_longest = arguments.max_seqlen_kv
    if kv_offsets is q_offsets and kv_longest is None:
        kv_longest = arguments.max_seqlen_q

    queries = Tokens.packed("cu_seqlens_q", q_offsets, q_starts, shape.q_len, arguments.max_seqlen_q)
    has_same_arrays = kv_offsets is q_offsets and kv_starts is q_starts
    if has_same_arrays and shape.q_len == shape.kv_len and kv_longest == arguments.max_seqlen_q:
        return queries, queries
    return queries, Tokens.packed("cu_seqlens_kv", kv_offsets, kv_starts, shape.kv_len, kv_longest)


def _borrowed_starts(offsets: ArrayLike, other_offsets: ArrayLike, other_starts: ArrayLike | None) -> ArrayLike | None:
    """The padded starts of one side of self-attention also hold for the other, if the lengths of both agree."""
    if other_starts is None or offsets is other_offsets:
        return other_starts
    if not as_array(offsets).shape == as_array(other_offsets).shape == as_array(other_starts).shape:
        return None
    with jax.ensure_compile_time_eval():
        return jnp.where(jnp.array_equal(offsets, other_offsets), jnp.asarray(other_starts), jnp.asarray(offsets))
