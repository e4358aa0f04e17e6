"""Which keys each query sees, in one form for every path."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.attention.tokens import Tokens
from jax_te.backend.primitives import finite_cotangent
from jax_te.functional.shapes import broadcasts_to

MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # from queries, keys and values to the output


class ScoresShape(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int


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
        kind = _checked_mask_type(mask_type)
        left, right = _checked_window(window_size)
        if "causal" not in kind:
            if left is None and right == 0:
                raise ValueError(
                    f"window_size=(-1, 0) means causal attention, which contradicts the mask type {kind!r}."
                )
            return cls(kind, left, right, bottom_right_diagonal is None or bool(bottom_right_diagonal))
        if right:
            raise ValueError(
                f"A {kind} mask sees no later keys, so use window_size=({-1 if left is None else left}, 0)."
            )
        bottom_right = kind.endswith("bottom_right")
        if bottom_right_diagonal is not None and bool(bottom_right_diagonal) != bottom_right:
            raise ValueError(
                f"bottom_right_diagonal={bottom_right_diagonal} contradicts the mask type {kind!r}. Leave it None "
                'and choose between "causal" and "causal_bottom_right".'
            )
        return cls(kind, left, 0, bottom_right)


def _checked_mask_type(mask_type: str) -> str:
    kind = mask_type
    if isinstance(kind, str):  # TE also reads "padding,causal" and "causal_padding"
        kind = kind.replace(",", "_").replace("causal_padding", "padding_causal")
    if kind not in MASK_TYPES:
        raise ValueError(f"The attention mask type must be one of {MASK_TYPES}; got {mask_type!r}.")
    return kind


def _checked_window(window_size: Sequence[int] | None) -> list[int | None]:
    if window_size is None:
        return [None, None]
    is_pair = isinstance(window_size, tuple | list) and len(window_size) == 2
    if not is_pair or not all(isinstance(side, int | np.integer) and side >= -1 for side in window_size):
        raise ValueError(f"window_size must be two integers (left, right), -1 for no limit; got {window_size!r}.")
    return [None if side == -1 else int(side) for side in window_size]


class Intervals(NamedTuple):
    """For each query, the index of the first key that it sees, of the key after its last, and of its diagonal's."""

    lower: jax.Array
    upper: jax.Array
    diagonal: jax.Array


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

    def distance(self) -> jax.Array:
        """How far each key is after each query's diagonal, in real tokens: `[batch or 1, 1, q_len, kv_len]`."""
        key_positions = jnp.arange(self.kv_len)[None] if self.keys is None else self.keys.position
        return key_positions[:, None, None, :] - self._diagonal()[:, None, :, None]

    def intervals(self) -> Intervals:
        """The indices count the keys as they lie after `keys.without_gaps`. Nothing may be `hidden`."""
        lower = jnp.zeros((1, 1), jnp.int32)
        upper = jnp.full((1, 1), self.kv_len)
        if self.queries is not None and self.keys is not None:
            lower = self.queries.lookup(self.keys.starts)
            upper = jnp.where(self.queries.real, lower + self.queries.lookup(self.keys.lengths), 0)
        diagonal = lower + self._diagonal()
        if self.band.left is not None:
            lower = jnp.maximum(lower, diagonal - self._within_int32(self.band.left))
        if self.band.right is not None:
            upper = jnp.minimum(upper, diagonal + self._within_int32(self.band.right) + 1)
        upper = jnp.minimum(upper, self.kv_len)
        return Intervals(lower.astype(jnp.int32), upper.astype(jnp.int32), diagonal.astype(jnp.int32))

    def visible(self) -> jax.Array | None:
        """True where a query sees a key, broadcastable to `[batch, heads, q_len, kv_len]`. None if all do."""
        conditions = []
        if self.band.left is not None:
            conditions.append(self.distance() >= -self._within_int32(self.band.left))
        if self.band.right is not None:
            conditions.append(self.distance() <= self._within_int32(self.band.right))
        if self.queries is not None and self.keys is not None:
            is_same_sequence = self.queries.sequence[:, None, :, None] == self.keys.sequence[:, None, None, :]
            conditions.append(is_same_sequence & self.keys.real[:, None, None, :])
        if self.hidden is not None:
            conditions.append(~self.hidden)
        return functools.reduce(jnp.logical_and, conditions) if conditions else None

    def real_queries(self) -> jax.Array | None:
        """False for padding, and for a query from which all keys are `hidden`. It broadcasts to `[batch, q_len]`."""
        if self.hidden is not None:
            return ~self.hidden.all(axis=(1, 3))
        return None if self.queries is None else self.queries.real

    def real_keys(self) -> jax.Array | None:
        """False for padding, and for a key that is `hidden` from all queries. It broadcasts to `[batch, kv_len]`."""
        if self.hidden is not None:
            return ~self.hidden.all(axis=(1, 2))
        return None if self.keys is None else self.keys.real

    def isolating(self, attend: Attend, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """`attend(q, k, v)`, for a path that hides a key by a weight of zero, which does not hide a NaN or an infinity.

        Such a value in the padding changes nothing. One in a packed sequence, or in its gradient, spoils only that.
        """
        if self.queries is None or self.keys is None:
            return attend(q, k, v)
        q = self.queries.without_padding(q)
        k = self.keys.without_padding(k)
        v = self.keys.without_padding(v)
        if self.queries.is_single:
            return attend(q, k, v)
        out = finite_cotangent(attend(*(jnp.where(jnp.isfinite(x), x, 0) for x in (q, k, v))))
        # Zero or NaN for each sequence. Its transpose takes a gradient that is not finite to the whole sequence too.
        spoilt = (
            self.queries.sum_by_sequence(0 * q) + self.keys.sum_by_sequence(0 * k) + self.keys.sum_by_sequence(0 * v)
        )
        spoilt = self.queries.without_padding(self.queries.lookup(spoilt)[:, :, None, None])
        return (out.astype(spoilt.dtype) + spoilt).astype(out.dtype)

    def _diagonal(self) -> jax.Array:
        """The position, within its sequence, of the key on each query's diagonal: `[batch or 1, q_len]`."""
        positions = jnp.arange(self.q_len)[None] if self.queries is None else self.queries.position
        if self.is_square or not self.band.bottom_right:
            return positions
        if self.queries is None or self.keys is None:
            return positions + (self.kv_len - self.q_len)
        return positions + self.queries.lookup(self.keys.lengths - self.queries.lengths)

    def _within_int32(self, window_side: int) -> int:
        """No key is farther from a diagonal than this limit, so it hides no more than the window does."""
        return min(window_side, self.q_len + self.kv_len)


def zeros_unless(real: jax.Array | None, x: jax.Array) -> jax.Array:
    """`x` with zeros for the tokens that are not `real`, in its gradient too. `real` has the leading axes of `x`."""
    if real is None:
        return x
    return jnp.where(jnp.expand_dims(real, tuple(range(real.ndim, x.ndim))), x, 0)


def check_broadcasts(name: str, array: jax.Array, shape: ScoresShape) -> None:
    if array.ndim != 4 or not broadcasts_to(array.shape, shape):
        raise ValueError(
            f"{name} must have four axes and broadcast to [batch, heads, q_len, kv_len] = {list(shape)}; "
            f"got {list(array.shape)}."
        )
