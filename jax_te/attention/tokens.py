"""Where the real tokens of a padded or packed batch are."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """The sequences in each row of a batch. Padded batches have one per row; a packed batch is one row of many.

    Attributes:
      sequence: `[batch, length]`: the sequence of its row that each token belongs to, or -1 for padding.
      position: `[batch, length]`: how many real tokens of its sequence come before each token.
      lengths: `[batch, sequences]`: the real tokens of each sequence.
      longest: A static bound on `lengths`, if one is known.
      at_front: Whether each row is known to be one sequence followed by its padding.
      starts: Like `lengths`: the index of each sequence's first token. None if padding may lie within a sequence.
      is_invalid: `[batch]`: whether a row breaks a rule that could not be checked at trace time.
    """

    sequence: jax.Array
    position: jax.Array
    lengths: jax.Array
    longest: int | None = dataclasses.field(metadata={"static": True})
    at_front: bool = dataclasses.field(default=False, metadata={"static": True})
    starts: jax.Array | None = None
    is_invalid: jax.Array | None = None

    @classmethod
    def from_padding_mask(cls, name: str, mask: ArrayLike, batch: int, length: int) -> "Tokens":
        """`mask` is `[batch, 1, 1, length]` and True on padding, which may be anywhere in a row."""
        mask = jnp.asarray(mask)
        if mask.dtype != bool or mask.shape != (batch, 1, 1, length):
            raise ValueError(
                f"For a padding mask type, {name} must be a boolean array of shape {(batch, 1, 1, length)} that is "
                f'True on padding; got {mask.dtype}{list(mask.shape)}. Other masks need the mask type "arbitrary".'
            )
        real = ~mask[:, 0, 0]
        count = jnp.cumsum(real, axis=1, dtype=jnp.int32)
        return cls(jnp.where(real, 0, -1), jnp.where(real, count - 1, 0), count[:, -1:], length)

    @classmethod
    def from_lengths(cls, name: str, cu_seqlens: ArrayLike, batch: int, length: int) -> "Tokens":
        """`cu_seqlens` holds the cumulative lengths of the rows, each of which is padded at its end."""
        lengths = jnp.diff(_offsets(name, cu_seqlens, longest=length))[:, None]
        if len(lengths) != batch:
            raise ValueError(f"{name} must have batch + 1 = {batch + 1} entries; got {len(lengths) + 1}.")
        return dataclasses.replace(
            cls._of_lengths(lengths, length), is_invalid=_unless_known(cu_seqlens, lengths > length)
        )

    @classmethod
    def _of_lengths(cls, lengths: jax.Array, length: int) -> "Tokens":
        index = jnp.arange(length, dtype=jnp.int32)[None]
        real = index < lengths
        return cls(jnp.where(real, 0, -1), jnp.where(real, index, 0), lengths, length, True, jnp.zeros_like(lengths))

    @classmethod
    def from_segment_ids(cls, ids: ArrayLike, batch: int, length: int) -> "Tokens":
        """Each run of equal `ids`, `[batch, length]`, is a sequence, and those of 0 are padding."""
        with jax.ensure_compile_time_eval():
            given, ids = ids, jnp.asarray(ids)
            if ids.shape != (batch, length) or not jnp.issubdtype(ids.dtype, jnp.integer):
                raise ValueError(
                    f"segment_ids must be integers, one for each token, with the input's leading axes in their order: "
                    f"a batch of {batch} and a length of {length}. Got {ids.dtype}, and with the batch first the shape "
                    f"{list(ids.shape)}."
                )
            begins = _run_starts(ids)
            recurs = begins.sum(1, keepdims=True) != _run_starts(jnp.sort(ids)).sum(1, keepdims=True)
            if _known(given) is not None and recurs.any():
                raise ValueError("The tokens of each of the segment_ids must be consecutive. Give each run its own id.")
        index, real = jnp.arange(length, dtype=jnp.int32)[None], ids != 0
        sequence = jnp.where(real, jax.lax.cummax(jnp.where(begins, index, 0), axis=1), -1)  # its first token's index
        lengths = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=length))(
            jnp.ones_like(sequence), sequence
        )
        position, starts = jnp.where(real, index - sequence, 0), jnp.broadcast_to(index, ids.shape)
        return cls(sequence, position, lengths, None, starts=starts, is_invalid=_unless_known(given, recurs))

    @classmethod
    def packed(
        cls, name: str, cu_seqlens: ArrayLike, cu_seqlens_padded: ArrayLike | None, total: int, longest: int | None
    ) -> "Tokens":
        """Sequences laid end to end in `total` tokens. `cu_seqlens_padded` gives their starts if there are gaps."""
        if longest is not None and (not isinstance(longest, int | np.integer) or longest < 1):
            raise ValueError(f"max_seqlen must be a positive Python integer, static under jit; got {longest!r}.")
        starts = _offsets(name, cu_seqlens, longest=longest, total=total)
        lengths, known = jnp.diff(starts), _known(cu_seqlens)
        if longest is None and known is not None:
            longest = max(int(np.diff(known).max()), 1)
        if cu_seqlens_padded is not None:
            starts = _offsets(f"{name}_padded", cu_seqlens_padded, total=total)
            known_starts = _known(cu_seqlens_padded)
            cramped = len(starts) != len(lengths) + 1
            if known is not None and known_starts is not None and not cramped:
                cramped = bool((np.diff(known_starts) < np.diff(known)).any())
            if cramped:
                raise ValueError(f"{name}_padded must have as many entries as {name}, and room for each sequence.")
        index = jnp.arange(total, dtype=jnp.int32)
        sequence = jnp.searchsorted(starts[1:-1], index, side="right", method="compare_all")
        position = index - starts[sequence]
        real = position < lengths[sequence]
        sequence, position = jnp.where(real, sequence, -1), jnp.where(real, position, 0)
        longest = None if longest is None else min(int(longest), total)
        faults = (
            (lengths < 0) | (lengths > (longest or total)) | (starts[:-1] + lengths > jnp.minimum(starts[1:], total))
        )
        is_invalid = _unless_known(cu_seqlens, faults[None])
        return cls(sequence[None], position[None], lengths[None], longest, False, starts[None, :-1], is_invalid)

    def at_the_front(self) -> "Tokens":
        """The tokens after `unpack`, for rows of one sequence."""
        return self._of_lengths(self.lengths, self.sequence.shape[1])

    @property
    def is_single(self) -> bool:
        """Whether each row holds one sequence."""
        return self.lengths.shape[1] == 1

    @property
    def real(self) -> jax.Array:
        return self.sequence >= 0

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

    def unpack(self, x: jax.Array) -> jax.Array:
        """Give each sequence a row of its own, at its front: `[batch * sequences, longest, ...]`."""
        if self.at_front:
            return self.without_padding(x)
        assert self.longest is not None
        length, slots = x.shape[1], self.lengths.shape[1] * self.longest
        invert = jax.vmap(lambda slot: jnp.full(slots, length).at[slot].set(jnp.arange(length), mode="drop"))
        return _take(x, invert(self._slots())).reshape(-1, self.longest, *x.shape[2:])

    def repack(self, x: jax.Array) -> jax.Array:
        """The inverse of `unpack`, with zeros on padding."""
        if self.at_front:
            return self.without_padding(x)
        return _take(x.reshape(len(self.lengths), -1, *x.shape[2:]), self._slots())

    def _slots(self) -> jax.Array:
        assert self.longest is not None
        fits = self.real & (self.position < self.longest)
        return jnp.where(fits, self.sequence * self.longest + self.position, self.lengths.shape[1] * self.longest)


@jax.vmap
def _take(row: jax.Array, index: jax.Array) -> jax.Array:
    # Only indices past the end repeat, and those are dropped, so the gradient's scatter needs no atomics.
    return row.at[index].get(mode="fill", fill_value=0, unique_indices=True)


def _known(values: ArrayLike) -> np.ndarray | None:
    try:
        return np.asarray(values).astype(np.int64)
    except jax.errors.TracerArrayConversionError:
        return None


def _unless_known(values: ArrayLike, faults: jax.Array) -> jax.Array | None:
    return faults.any(1) if _known(values) is None else None


def _run_starts(ids: jax.Array) -> jax.Array:
    return (ids != jnp.pad(ids[:, :-1], ((0, 0), (1, 0)))) & (ids != 0)


def _offsets(name: str, offsets: ArrayLike, longest: int | None = None, total: int | None = None) -> jax.Array:
    """`offsets` as int32, after every check that is possible at trace time."""
    array = jnp.asarray(offsets)
    if array.ndim != 1 or array.size < 2 or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be a vector of integers such as [0, 3, 8], one more than there are sequences; "
            f"got {array.dtype}{list(array.shape)}."
        )
    if (known := _known(offsets)) is not None:
        if known[0] != 0 or (np.diff(known) < 0).any():
            raise ValueError(f"{name} holds cumulative lengths, so it must start at 0 and never fall; got {known}.")
        if total is not None and known[-1] > total:
            raise ValueError(f"{name} ends at {known[-1]}, but there are only {total} tokens.")
        if longest is not None and np.diff(known).max() > longest:
            raise ValueError(f"{name} has a sequence of {np.diff(known).max()} tokens, but the limit is {longest}.")
    return array.astype(jnp.int32)
