"""Where the real tokens of a padded or packed batch are."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_te.functional.indices import along_rows, as_array, as_int32, known_values

PADDING = -1  # in `Tokens.sequence`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokens:
    """The sequences in each row of a batch. A padded batch has one in a row; a packed batch has many.

    Attributes:
      sequence: `[batch, length]`: the sequence of its row that each token belongs to, or `PADDING`.
      position: `[batch, length]`: how many real tokens of its sequence come before each token.
      lengths: `[batch, sequences]`: the real tokens of each sequence.
      starts: Like `lengths`: an index from which each sequence's tokens would fit, if no padding lay between them.
      is_invalid: `[batch]`: whether a row breaks a rule that could not be checked at trace time.
      longest: A bound on `lengths` by which to give each sequence a row of its own, if there is one.
      needed_positions: How many rows a table of positions is known to need. More may turn out to be needed.
      at_front: Whether each row is known to be one sequence followed by its padding.
      has_gaps: Whether padding may lie between a sequence's start and its last token.
    """

    sequence: jax.Array
    position: jax.Array
    lengths: jax.Array
    starts: jax.Array
    is_invalid: jax.Array | None = None
    longest: int | None = dataclasses.field(metadata={"static": True})
    needed_positions: int = dataclasses.field(metadata={"static": True})
    at_front: bool = dataclasses.field(default=False, metadata={"static": True})
    has_gaps: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def from_padding_mask(cls, mask: ArrayLike, batch: int, length: int) -> "Tokens":
        """`mask` is `[batch, 1, 1, length]` and True on padding, which may be anywhere in a row."""
        mask = jnp.asarray(mask)
        if mask.dtype != bool or mask.shape != (batch, 1, 1, length):
            raise ValueError(
                f"For a padding mask type, attention_mask must be a boolean array of shape {(batch, 1, 1, length)} "
                f"that is True on padding; got {mask.dtype}{list(mask.shape)}. Other masks need the mask type "
                '"arbitrary".'
            )
        return cls.one_in_each_row(~mask[:, 0, 0])

    @classmethod
    def one_in_each_row(cls, real: jax.Array) -> "Tokens":
        """`real` is `[batch, length]`, and False on padding."""
        count = along_rows(jax.lax.cumsum, real)
        lengths = count[:, -1:]
        return cls(
            sequence=jnp.where(real, 0, PADDING),
            position=jnp.where(real, count - 1, 0),
            lengths=lengths,
            starts=jnp.zeros_like(lengths),
            longest=real.shape[1],
            needed_positions=real.shape[1],
            has_gaps=True,
        )

    @classmethod
    def from_lengths(cls, name: str, cu_seqlens: ArrayLike, batch: int, length: int) -> "Tokens":
        """`cu_seqlens` holds the cumulative lengths of the rows, each of which is padded at its end."""
        offsets = _checked_offsets(name, cu_seqlens, longest=length)
        if len(offsets) != batch + 1:
            raise ValueError(f"{name} must have batch + 1 = {batch + 1} entries; got {len(offsets)}.")
        lengths = jnp.diff(offsets)
        is_invalid = None
        if known_values(cu_seqlens) is None:
            is_invalid = (offsets[0] != 0) | (lengths < 0) | (lengths > length)
        return cls.padded_at_end(lengths, length, is_invalid)

    @classmethod
    def padded_at_end(cls, lengths: jax.Array, length: int, is_invalid: jax.Array | None = None) -> "Tokens":
        """`lengths` is int32 `[batch]`: how many tokens precede each row's padding."""
        lengths = lengths[:, None]
        index = jnp.arange(length, dtype=jnp.int32)[None]
        real = index < lengths
        return cls(
            sequence=jnp.where(real, 0, PADDING),
            position=jnp.where(real, index, 0),
            lengths=lengths,
            starts=jnp.zeros_like(lengths),
            is_invalid=is_invalid,
            longest=length,
            needed_positions=length,
            at_front=True,
        )

    @classmethod
    def from_segment_ids(cls, segment_ids: ArrayLike, batch: int, length: int) -> "Tokens":
        """The tokens with one id form a sequence, which only padding may interrupt. Padding has the id 0.

        A sequence's number is the index of its first token.
        """
        ids = checked_segment_ids(segment_ids, batch, length)
        known = known_values(ids)
        ids = jnp.asarray(ids)
        index = jnp.arange(length, dtype=jnp.int32)[None]
        real = ids != 0
        begins = real & (ids != _previous_real_ids(ids))
        sequence = jnp.where(real, along_rows(jax.lax.cummax, jnp.where(begins, index, 0)), PADDING)
        count = along_rows(jax.lax.cumsum, real)
        count_at_start = along_rows(jax.lax.cummax, jnp.where(begins, count, 0))
        add_by_sequence = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=length))
        return cls(
            sequence=sequence,
            position=jnp.where(real, count - count_at_start, 0),
            lengths=add_by_sequence(jnp.ones_like(sequence), sequence),
            starts=jnp.broadcast_to(index, ids.shape),
            is_invalid=begins.sum(axis=1) != _count_distinct_ids(ids) if known is None else None,
            longest=None,
            needed_positions=0 if known is None else longest_sequence(known),
            has_gaps=known is None or _has_gaps(known),
        )

    @classmethod
    def packed(
        cls, name: str, cu_seqlens: ArrayLike, cu_seqlens_padded: ArrayLike | None, total: int, longest: int | None
    ) -> "Tokens":
        """Sequences laid end to end in `total` tokens. `cu_seqlens_padded` gives their starts if there are gaps."""
        if longest is not None and (not isinstance(longest, int | np.integer) or longest < 1):
            raise ValueError(f"max_seqlen must be a positive Python integer, static under jit; got {longest!r}.")
        offsets = _checked_offsets(name, cu_seqlens, longest=longest, total=total)
        lengths = jnp.diff(offsets)
        starts = offsets
        if cu_seqlens_padded is not None:
            starts = _checked_starts(name, cu_seqlens, cu_seqlens_padded, total)
        known = known_values(cu_seqlens)
        if longest is None and known is not None:
            longest = max(int(np.diff(known).max()), 1)
        if longest is not None:
            longest = min(int(longest), total)

        is_invalid = None
        if known is None or (cu_seqlens_padded is not None and known_values(cu_seqlens_padded) is None):
            is_too_long = (lengths > (longest or total)) | (starts[:-1] + lengths > jnp.minimum(starts[1:], total))
            is_invalid = ((offsets[0] != 0) | (starts[0] != 0) | (lengths < 0) | is_too_long).any()[None]
        index = jnp.arange(total, dtype=jnp.int32)
        sequence = jnp.searchsorted(starts[1:-1], index, side="right", method="compare_all")
        position = index - starts[sequence]
        real = position < lengths[sequence]
        return cls(
            sequence=jnp.where(real, sequence, PADDING)[None],
            position=jnp.where(real, position, 0)[None],
            lengths=lengths[None],
            starts=starts[None, :-1],
            is_invalid=is_invalid,
            longest=longest,
            needed_positions=longest or 0,
        )

    @property
    def is_single(self) -> bool:
        """Whether each row holds one sequence."""
        return self.lengths.shape[1] == 1

    @property
    def real(self) -> jax.Array:
        return self.sequence != PADDING

    def lookup(self, values: jax.Array) -> jax.Array:
        """From a value for each sequence, `[batch, sequences]`, to one for each token."""
        return jnp.take_along_axis(values, self.sequence, axis=1)

    def without_padding(self, x: jax.Array) -> jax.Array:
        """`x`, which is `[batch, length, heads, channels]`, with zeros on padding, in its gradient too."""
        return jnp.where(self.real[:, :, None, None], x, 0)

    def sum_by_sequence(self, x: jax.Array) -> jax.Array:
        """The sum of each sequence's values in at least float32, `[batch, sequences]`."""
        add = functools.partial(jax.ops.segment_sum, num_segments=self.lengths.shape[1])
        return jax.vmap(add)(x.sum((2, 3), jnp.promote_types(x.dtype, jnp.float32)), self.sequence)

    def without_gaps(self, x: jax.Array) -> jax.Array:
        """`x`, with the tokens of each sequence side by side from its entry in `starts`."""
        if not self.has_gaps:
            return x
        length = x.shape[1]
        places = jnp.where(self.real, self.lookup(self.starts) + self.position, length)
        return _moved(x, places, length)

    def unpack(self, x: jax.Array) -> jax.Array:
        """Give each sequence a row of its own, at its front: `[batch * sequences, longest, ...]`."""
        if self.at_front:
            return self.without_padding(x)
        assert self.longest is not None
        unpacked = _moved(x, self._unpacked_places(), self.lengths.shape[1] * self.longest)
        return unpacked.reshape(-1, self.longest, *x.shape[2:])

    def repack(self, x: jax.Array) -> jax.Array:
        """The inverse of `unpack`, with zeros on padding."""
        if self.at_front:
            return self.without_padding(x)
        return _take(x.reshape(len(self.lengths), -1, *x.shape[2:]), self._unpacked_places())

    def _unpacked_places(self) -> jax.Array:
        """Where `unpack` puts each token, with its row's sequences end to end. Padding goes past the end."""
        assert self.longest is not None
        fits = self.real & (self.position < self.longest)
        return jnp.where(fits, self.sequence * self.longest + self.position, self.lengths.shape[1] * self.longest)


def checked_segment_ids(segment_ids: ArrayLike, batch: int, length: int) -> jax.Array | np.ndarray:
    """`segment_ids` as an array, after every check that is possible at trace time."""
    ids = as_array(segment_ids)
    if ids.shape != (batch, length) or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            "segment_ids must be integers, one for each token, with the input's leading axes in their order: a batch "
            f"of {batch} and a length of {length}. Got {ids.dtype}, and with the batch first the shape "
            f"{list(ids.shape)}."
        )
    known = known_values(ids)
    for row in () if known is None else known:
        real_ids = row[row != 0]
        if np.count_nonzero(np.diff(real_ids)) >= max(len(np.unique(real_ids)), 1):
            raise ValueError(
                "The tokens of each of the segment_ids must be consecutive, padding aside. Give each sequence its own "
                "id."
            )
    return ids


def longest_sequence(segment_ids: np.ndarray) -> int:
    lengths = [np.unique(row[row != 0], return_counts=True)[1] for row in segment_ids]
    return int(max((each.max(initial=0) for each in lengths), default=0))


def _has_gaps(segment_ids: np.ndarray) -> bool:
    for row in segment_ids:
        (indices,) = np.nonzero(row)
        if np.any((np.diff(indices) > 1) & (np.diff(row[indices]) == 0)):
            return True
    return False


def _previous_real_ids(ids: jax.Array) -> jax.Array:
    """For each token, the id of the last real token before it, or 0 if there is none."""
    previous = jnp.pad(ids[:, :-1], ((0, 0), (1, 0)))
    index = jnp.arange(ids.shape[1], dtype=jnp.int32)[None]
    latest = along_rows(jax.lax.cummax, jnp.where(previous != 0, index, 0))
    return jnp.take_along_axis(previous, latest, axis=1)


def _count_distinct_ids(ids: jax.Array) -> jax.Array:
    ordered = jnp.sort(ids)
    is_new = ordered != jnp.pad(ordered[:, :-1], ((0, 0), (1, 0)))
    return jnp.sum(is_new & (ordered != 0), axis=1)


def _moved(x: jax.Array, places: jax.Array, new_length: int) -> jax.Array:
    """Each token of `x` at its place in a row of zeros. A token whose place is past the end is dropped."""
    length = x.shape[1]

    def sources(row_places: jax.Array) -> jax.Array:
        return jnp.full(new_length, length).at[row_places].set(jnp.arange(length), mode="drop")

    return _take(x, jax.vmap(sources)(places))


@jax.vmap
def _take(row: jax.Array, index: jax.Array) -> jax.Array:
    # Only indices past the end repeat, and those are dropped, so the gradient's scatter needs no atomics.
    return row.at[index].get(mode="fill", fill_value=0, unique_indices=True)


def _checked_starts(name: str, cu_seqlens: ArrayLike, cu_seqlens_padded: ArrayLike, total: int) -> jax.Array:
    starts = _checked_offsets(f"{name}_padded", cu_seqlens_padded, total=total)
    known = known_values(cu_seqlens)
    known_starts = known_values(cu_seqlens_padded)
    fits = starts.shape == as_array(cu_seqlens).shape
    if fits and known is not None and known_starts is not None:
        fits = bool((np.diff(known_starts) >= np.diff(known)).all())
    if not fits:
        raise ValueError(f"{name}_padded must have as many entries as {name}, and room for each sequence.")
    return starts


def _checked_offsets(name: str, offsets: ArrayLike, longest: int | None = None, total: int | None = None) -> jax.Array:
    """Cumulative lengths as int32, after every check that is possible at trace time."""
    array = as_array(offsets)
    if array.ndim != 1 or array.size < 2 or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be a vector of integers such as [0, 3, 8], one more than there are sequences; "
            f"got {array.dtype}{list(array.shape)}."
        )
    known = known_values(array)
    if known is not None:
        lengths = np.diff(known.astype(np.int64))
        if known[0] != 0 or (lengths < 0).any():
            raise ValueError(f"{name} holds cumulative lengths, so it must start at 0 and never fall; got {known}.")
        if total is not None and known[-1] > total:
            raise ValueError(f"{name} ends at {known[-1]}, but there are only {total} tokens.")
        if longest is not None and lengths.max() > longest:
            raise ValueError(f"{name} has a sequence of {lengths.max()} tokens, but the limit is {longest}.")
    return as_int32(array)
