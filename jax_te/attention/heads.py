"""From a projection to attention's heads: the split, RoPE and the norms of queries and keys."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.attention.formats import batch_and_length, from_batch_first, to_batch_first
from jax_te.fuser.basic_operations import UnitLength
from jax_te.fuser.nodes import Epilogue, Unfused
from jax_te.kernels.heads import Heads, rotate
from jax_te.kernels.hopper import limits
from jax_te.kernels.steps import BoundStep, Norm, run_in_float32

HeadNorm = BoundStep | Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class AcrossHeads:
    """A norm that takes all heads of a token as one vector."""

    norm: Callable[[jax.Array], jax.Array]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(x.reshape(*x.shape[:-2], -1)).reshape(x.shape)


class Side(NamedTuple):
    """The queries, or the keys: how many heads they have, their angles `[batch or 1, length, dim]`, and their norm."""

    heads: int
    angles: jax.Array | None
    norm: HeadNorm | None


@dataclasses.dataclass(frozen=True)
class HeadSplit:
    """Makes queries, keys and values, `[..., heads, channels]`, with the leading axes of `qkv_format`."""

    queries: Side
    keys: Side
    channels: int
    interleaved: bool
    norm_first: bool
    qkv_format: str

    def nodes(self) -> list[Unfused]:
        """They follow a projection to `[all Q | all K | all V]`. On Hopper the first runs in its epilogue."""
        if not any(isinstance(side.norm, AcrossHeads) for side in (self.queries, self.keys)):
            return [Unfused("heads", self._split_qkv, in_epilogue=self._step_for)]
        # No epilogue sees all heads. It still does the split, by which tensor parallelism cuts the product.
        queries, keys = (Side(side.heads, None, None) for side in (self.queries, self.keys))
        only_split = dataclasses.replace(self, queries=queries, keys=keys)
        return [*only_split.nodes(), Unfused("norms across heads", self._after_split)]  # type: ignore[arg-type]

    def split_cross(self, q: jax.Array, kv: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For cross-attention's two projections, of which the second is `[all K | all V]`."""
        k, v = jnp.split(self._by_head(kv), 2, axis=2)
        return self._finished(self._by_head(q), k, v)

    def _split_qkv(self, qkv: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        ends = [self.queries.heads, self.queries.heads + self.keys.heads]
        q, k, v = jnp.split(self._by_head(qkv), ends, axis=2)
        return self._finished(q, k, v)

    def _after_split(self, qkv: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
        """An epilogue leaves the heads of each token side by side, and `_split_qkv` gives them an axis."""
        leading = qkv[0].shape[: len(self.qkv_format) - 2]
        q, k, v = (self._by_head(x.reshape(*leading, -1)) for x in qkv)
        return self._finished(q, k, v)

    def _by_head(self, projected: jax.Array) -> jax.Array:
        projected = to_batch_first(projected, self.qkv_format)
        return projected.reshape(*projected.shape[:2], projected.shape[2] // self.channels, self.channels)

    def _finished(self, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        # XLA cancels these transposes against those that attention starts with.
        q = from_batch_first(self._turned_and_normalized(q, self.queries), self.qkv_format)
        k = from_batch_first(self._turned_and_normalized(k, self.keys), self.qkv_format)
        return q, k, from_batch_first(v, self.qkv_format)

    def _turned_and_normalized(self, x: jax.Array, side: Side) -> jax.Array:
        if self.norm_first:
            return rotate(_normalized(x, side.norm), side.angles, self.interleaved)
        return _normalized(rotate(x, side.angles, self.interleaved), side.norm)

    def _step_for(self, epilogue: Epilogue) -> BoundStep | None:
        """The same work as one step, if a kernel can do it: that treats queries and keys alike."""
        q_norm = _for_the_kernel(self.queries.norm, self.channels)
        k_norm = _for_the_kernel(self.keys.norm, self.channels)
        norm = None
        norm_params: list[jax.Array] = []
        if self.queries.norm is not None or self.keys.norm is not None:
            if q_norm is None or k_norm is None or q_norm.step != k_norm.step:
                return None
            norm = q_norm.step
            norm_params = [jnp.stack(pair) for pair in zip(q_norm.params, k_norm.params, strict=True)]
        rotated = _rotated_channels(self.queries)
        if rotated != _rotated_channels(self.keys) or rotated == 0:
            return None
        step = Heads(self.queries.heads, self.keys.heads, self.channels, self.interleaved, norm, self.norm_first)  # type: ignore[arg-type]
        if not epilogue.takes(step, has_kernel=not limits.head_size(self.channels, rotated, epilogue.dtype)):
            return None
        return BoundStep(step, (self._angles_by_row(epilogue.leading), *norm_params))

    def _angles_by_row(self, leading: tuple[int, ...]) -> jax.Array | None:
        """`[1 or 2, rows, dim]`: the angles that queries and keys share, or those of each."""
        if self.queries.angles is None or self.keys.angles is None:
            return None
        sides = [self.queries.angles]
        if self.keys.angles is not self.queries.angles:
            sides.append(self.keys.angles)
        dim = self.queries.angles.shape[-1]
        shape = (*batch_and_length(leading, self.qkv_format), dim)
        spread = [from_batch_first(jnp.broadcast_to(angles, shape), self.qkv_format) for angles in sides]
        return jnp.stack([angles.reshape(-1, dim) for angles in spread])


def magnified(x: jax.Array, angles: jax.Array | None, factor: float) -> jax.Array:
    """`x`, which is `[..., heads, channels]`, with a factor on the channels that `angles` have turned."""
    if angles is None or factor == 1:
        return x
    factors = jnp.where(jnp.arange(x.shape[-1]) < angles.shape[-1], jnp.float32(factor), 1)
    return (x * jnp.broadcast_to(factors, x.shape)).astype(x.dtype)


def _rotated_channels(side: Side) -> int | None:
    return None if side.angles is None else side.angles.shape[-1]


def _normalized(x: jax.Array, norm: HeadNorm | None) -> jax.Array:
    if norm is None:
        return x
    if isinstance(norm, BoundStep):
        return run_in_float32([norm], x).astype(x.dtype)
    return norm(x).astype(x.dtype)


def _for_the_kernel(norm: HeadNorm | None, channels: int) -> BoundStep | None:
    """The norm as a `Norm` step, which is the only kind that the kernel knows."""
    if not isinstance(norm, BoundStep):
        return None
    if isinstance(norm.step, UnitLength):
        gain = jnp.full(channels, channels**-0.5, jnp.float32)
        return BoundStep(Norm(False, norm.step.eps / channels), (gain,))
    return norm
