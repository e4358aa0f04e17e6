"""Which keys each query sees: TE's mask arguments, checked and put into one form for every path."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_te.attention.tokens import Tokens
from jax_te.backend.primitives import finite_cotangent

FORMATS = ("sbhd", "bshd", "thd")
MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)


@dataclasses.dataclass(frozen=True)
class Band:
    """The static part of a mask: a query sees `left` keys before its diagonal and `right` after. None is no limit."""

    mask_type: str
    left: int | None
    right: int | None
    bottom_right: bool

    @classmethod
    def create(cls, mask_type: str, window_size: Sequence[int] | None, bottom_right_diagonal: bool | None) -> "Band":
        """Check TE's three arguments against each other."""
        kind = mask_type
        if isinstance(kind, str):  # TE also reads "padding,causal" and "causal_padding"
            kind = kind.replace(",", "_").replace("causal_padding", "padding_causal")
        if kind not in MASK_TYPES:
            raise ValueError(f"The attention mask type must be one of {MASK_TYPES}; got {mask_type!r}.")
        window = (-1, -1) if window_size is None else window_size
        pair = isinstance(window, tuple | list) and len(window) == 2
        if not pair or not all(isinstance(side, int | np.integer) and side >= -1 for side in window):
            raise ValueError(f"window_size must be two integers (left, right), -1 for no limit; got {window_size!r}.")
        left, right = (None if side == -1 else int(side) for side in window)
        bottom_right = bottom_right_diagonal is None or bool(bottom_right_diagonal)
        if "causal" in kind:
            if right:
                raise ValueError(f"A {kind} mask sees no later keys, so use window_size=({window[0]}, 0).")
            right, bottom_right = 0, kind.endswith("bottom_right")
            if bottom_right_diagonal is not None and bool(bottom_right_diagonal) != bottom_right:
                raise ValueError(
                    f"bottom_right_diagonal={bottom_right_diagonal} contradicts the mask type {kind!r}. Leave it None "
                    'and choose between "causal" and "causal_bottom_right".'
                )
        elif (left, right) == (None, 0):
            raise ValueError(f"window_size=(-1, 0) means causal attention, which contradicts the mask type {kind!r}.")
        return cls(kind, left, right, bottom_right)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """A band, the real tokens of the queries and keys (both or neither), and any further pairs to hide.

    `is_square` says that queries and keys are known to be the same tokens, so that both diagonals are one.
    """

    band: Band = dataclasses.field(metadata={"static": True})
    q_len: int = dataclasses.field(metadata={"static": True})
    kv_len: int = dataclasses.field(metadata={"static": True})
    is_square: bool = dataclasses.field(metadata={"static": True})
    queries: Tokens | None = None
    keys: Tokens | None = None
    hidden: jax.Array | None = None

    def _diagonal(self) -> jax.Array:
        """The position, within its sequence, of the key on each query's diagonal: `[batch or 1, q_len]`."""
        query, shift = jnp.arange(self.q_len)[None], self.kv_len - self.q_len
        if self.queries is not None and self.keys is not None:
            query, shift = self.queries.position, self.queries.lookup(self.keys.lengths - self.queries.lengths)  # type: ignore[assignment]
        return query + shift if self.band.bottom_right and not self.is_square else query

    def distance(self) -> jax.Array:
        """How far each key is after each query's diagonal, in real tokens: `[batch or 1, 1, q_len, kv_len]`."""
        key = jnp.arange(self.kv_len)[None] if self.keys is None else self.keys.position
        return key[:, None, None, :] - self._diagonal()[:, None, :, None]

    def intervals(self) -> tuple[jax.Array, ...]:
        """For each query, the index of the first key that it sees, that after the last, and that on its diagonal.

        It needs a mask with nothing `hidden`, and with keys that have their `starts`.
        """
        lower, upper = jnp.zeros((1, 1), jnp.int32), jnp.full((1, 1), self.kv_len)
        if self.queries is not None and self.keys is not None:
            assert self.keys.starts is not None
            lower = self.queries.lookup(self.keys.starts)
            upper = jnp.where(self.queries.real, lower + self.queries.lookup(self.keys.lengths), 0)
        diagonal, farthest = lower + self._diagonal(), self.q_len + self.kv_len
        if self.band.left is not None:
            lower = jnp.maximum(lower, diagonal - min(self.band.left, farthest))
        if self.band.right is not None:
            upper = jnp.minimum(upper, diagonal + min(self.band.right, farthest) + 1)
        return tuple(x.astype(jnp.int32) for x in (lower, jnp.minimum(upper, self.kv_len), diagonal))

    def visible(self) -> jax.Array | None:
        """True where a query sees a key, broadcastable to `[batch, heads, q_len, kv_len]`. None if all do."""
        conditions = []
        if self.band.left is not None:
            conditions.append(self.distance() >= -min(self.band.left, self.q_len + self.kv_len))
        if self.band.right is not None:
            conditions.append(self.distance() <= min(self.band.right, self.q_len + self.kv_len))
        if self.queries is not None and self.keys is not None:
            query, key = self.queries.sequence[:, None, :, None], self.keys.sequence[:, None, None, :]
            conditions.append((query == key) & (key >= 0))
        if self.hidden is not None:
            conditions.append(~self.hidden)
        return functools.reduce(jnp.logical_and, conditions) if conditions else None

    def isolating(self, attend: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """`attend(q, k, v)`, for a path that hides a key by a weight of zero, which does not hide a NaN or an infinity.

        Such a value in the padding changes nothing. One in a packed sequence, or in its gradient, spoils only that.
        """
        if self.queries is None or self.keys is None:
            return attend(q, k, v)
        sides = self.queries, self.keys, self.keys
        operands = [tokens.without_padding(x) for tokens, x in zip(sides, (q, k, v), strict=True)]
        if self.queries.is_single:
            return attend(*operands)
        out = finite_cotangent(attend(*(jnp.where(jnp.isfinite(x), x, 0) for x in operands)))
        # Zero or NaN for each sequence. Its transpose takes a gradient that is not finite to the whole sequence too.
        spoilt = sum(tokens.sum_by_sequence(0 * x) for tokens, x in zip(sides, operands, strict=True))
        spoilt = self.queries.lookup(jnp.asarray(spoilt))[:, :, None, None]
        return (out.astype(spoilt.dtype) + self.queries.without_padding(spoilt)).astype(out.dtype)


def shared_starts(
    cu_seqlens_q: Any, cu_seqlens_kv: Any, q_starts: ArrayLike | None, kv_starts: ArrayLike | None
) -> tuple[Any, Any]:
    """The padded starts of self-attention's queries and keys. Those of one side hold for both if the lengths agree."""
    if (q_starts is None) == (kv_starts is None):
        return q_starts, kv_starts
    given, own = (kv_starts, cu_seqlens_q) if q_starts is None else (q_starts, cu_seqlens_kv)
    if cu_seqlens_kv is None or cu_seqlens_kv is cu_seqlens_q:
        return given, given
    if not np.shape(cu_seqlens_q) == np.shape(cu_seqlens_kv) == np.shape(given):  # type: ignore[arg-type]
        return q_starts, kv_starts
    with jax.ensure_compile_time_eval():
        other = jnp.where(jnp.array_equal(cu_seqlens_q, cu_seqlens_kv), jnp.asarray(given), jnp.asarray(own))
    return (other, given) if q_starts is None else (given, other)


def check_format(qkv_format: str) -> str:
    if qkv_format not in FORMATS:
        raise ValueError(f"The attention input format must be one of {FORMATS}; got {qkv_format!r}.")
    return qkv_format


def check_broadcasts(name: str, array: jax.Array, shape: tuple[int, ...]) -> None:
    if array.ndim != 4 or any(size not in (1, full) for size, full in zip(array.shape, shape, strict=True)):
        raise ValueError(
            f"{name} must have four axes and broadcast to [batch, heads, q_len, kv_len] = {list(shape)}; "
            f"got {list(array.shape)}."
        )


def make_mask(
    band: Band,
    shape: tuple[int, int, int, int],
    *,
    packed: bool = False,
    cross: bool = False,
    attention_mask: Any = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    cu_seqlens_q_padded: ArrayLike | None = None,
    cu_seqlens_kv_padded: ArrayLike | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    segment_ids: ArrayLike | None = None,
) -> Mask:
    """The mask for scores of `shape`, `[batch, heads, q_len, kv_len]`. An argument that would go unused raises."""
    batch, _, q_len, kv_len = shape
    kind, has_lengths = band.mask_type, cu_seqlens_q is not None or cu_seqlens_kv is not None
    if segment_ids is not None:
        others = attention_mask, cu_seqlens_q_padded, cu_seqlens_kv_padded, max_seqlen_q, max_seqlen_kv
        if has_lengths or cross or q_len != kv_len or kind == "arbitrary" or any(x is not None for x in others):
            raise ValueError(
                "segment_ids are for self-attention, and take the place of attention_mask, cu_seqlens and max_seqlen. "
                'Leave those out, and use any mask type but "arbitrary".'
            )
        segments = Tokens.from_segment_ids(segment_ids, batch, q_len)
        return Mask(band, q_len, kv_len, True, segments, segments)
    if packed and (not kind.startswith("padding") or cu_seqlens_q is None or attention_mask is not None):
        raise ValueError(
            'Packed sequences ("thd") need cu_seqlens_q, a mask type such as "padding" or "padding_causal", and no '
            f"attention_mask; the mask type is {kind!r}."
        )
    if not packed:
        if cu_seqlens_q_padded is not None or cu_seqlens_kv_padded is not None:
            raise ValueError('cu_seqlens_q_padded and cu_seqlens_kv_padded are for the "thd" format only.')
        if max_seqlen_q not in (None, q_len) or max_seqlen_kv not in (None, kv_len):
            raise ValueError(f'Outside "thd", max_seqlen_q and max_seqlen_kv must be None, or {q_len} and {kv_len}.')
    if not kind.startswith("padding"):
        if has_lengths or (attention_mask is not None and kind != "arbitrary"):
            raise ValueError(
                f"The mask type {kind!r} would ignore {'cu_seqlens' if has_lengths else 'attention_mask'}. Use "
                '"padding" or "padding_causal" to hide padding, or "arbitrary" for a full attention_mask.'
            )
        hidden = _arbitrary(attention_mask, shape) if kind == "arbitrary" else None
        return Mask(band, q_len, kv_len, q_len == kv_len, hidden=hidden)
    if has_lengths == (attention_mask is not None):
        raise ValueError(f"The mask type {kind!r} needs either attention_mask or cu_seqlens_q, and not both.")

    q_marks, kv_marks = cu_seqlens_q, cu_seqlens_kv
    if not has_lengths:
        pair = isinstance(attention_mask, tuple | list) and len(attention_mask) == 2
        q_marks, kv_marks = attention_mask if pair else (attention_mask, None)
    if q_marks is None or (kv_marks is None and (cross or q_len != kv_len)):
        raise ValueError(
            "Queries and keys are different tokens here, so give the padding of both: cu_seqlens_q and cu_seqlens_kv, "
            "or attention_mask=(query_mask, key_mask)."
        )
    if not cross and q_len == kv_len:
        starts = shared_starts(cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded)
        cu_seqlens_q_padded, cu_seqlens_kv_padded = starts
    kv_marks = q_marks if kv_marks is None else kv_marks
    if packed and kv_marks is q_marks and max_seqlen_kv is None:
        max_seqlen_kv = max_seqlen_q

    def tokens(side: str, marks: ArrayLike, starts: ArrayLike | None, length: int, longest: int | None) -> Tokens:
        if packed:
            return Tokens.packed(f"cu_seqlens_{side}", marks, starts, length, longest)
        if has_lengths:
            return Tokens.from_lengths(f"cu_seqlens_{side}", marks, batch, length)
        return Tokens.from_padding_mask("attention_mask", marks, batch, length)

    queries = keys = tokens("q", q_marks, cu_seqlens_q_padded, q_len, max_seqlen_q)
    same_marks = kv_marks is q_marks and cu_seqlens_kv_padded is cu_seqlens_q_padded
    if not same_marks or kv_len != q_len or (packed and max_seqlen_kv != max_seqlen_q):
        keys = tokens("kv", kv_marks, cu_seqlens_kv_padded, kv_len, max_seqlen_kv)
    if queries.lengths.shape != keys.lengths.shape:
        raise ValueError("cu_seqlens_q and cu_seqlens_kv must describe the same number of sequences.")
    return Mask(band, q_len, kv_len, queries is keys, queries, keys)


def _arbitrary(attention_mask: Any, shape: tuple[int, ...]) -> jax.Array:
    if getattr(attention_mask, "dtype", None) != np.bool_:
        raise ValueError(
            'The mask type "arbitrary" needs a boolean attention_mask that is True where a key is hidden. Pass an '
            'additive mask as core_attention_bias, with core_attention_bias_type="post_scale_bias".'
        )
    check_broadcasts("attention_mask", attention_mask, shape)
    return jnp.asarray(attention_mask)
