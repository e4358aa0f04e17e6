"""Which multiprocessor takes which block of an attention pass, and which tiles that block sees."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_te.backend import devices
from jax_te.kernels.hopper import mosaic
from jax_te.quantization.blocks import padded

Carried = TypeVar("Carried")
_COST_OF_A_SHARE = 0.02  # of a pass, for writing one more part of the gradients and adding it


def tile_ranges(lower: jax.Array, upper: jax.Array, kv_len: int, block: int, tile: int, holds_keys: bool) -> jax.Array:
    """For each block, the range of tiles that it sees, and the range within that which needs no mask.

    `lower` and `upper` are `[batch, q_len]`, and the result is `[batch, blocks, 4]`. A block that sees nothing still
    gets one tile, all masked, so that the passes' loops are never empty.
    """
    q_size = tile if holds_keys else block
    k_size = block if holds_keys else tile
    lower, upper = (padded(bound, q_size).reshape(len(bound), -1, 1, q_size) for bound in (lower, upper))
    first = jnp.arange(0, kv_len, k_size, dtype=jnp.int32)[None, None]
    sees = lower < upper
    some = (jnp.where(sees, lower, kv_len).min(3) < first + k_size) & (jnp.where(sees, upper, 0).max(3) > first)
    every = (lower.max(3) <= first) & (upper.min(3) >= first + k_size)
    if holds_keys:
        some = some.mT
        every = every.mT
    start, end = _first_and_end(some)
    return jnp.stack([start, jnp.maximum(end, 1), *_first_and_end(every)], axis=2)


def _first_and_end(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The range from the first flag that is set to the last. Without any, it is from 0 to 0."""
    index = jax.lax.broadcasted_iota(jnp.int32, flags.shape, 2)
    end = jnp.where(flags, index + 1, 0).max(2)
    return jnp.minimum(jnp.where(flags, index, flags.shape[2]).min(2), end), end


class Place(NamedTuple):
    """One block of one held head. It goes through its tiles from the last if it `descends`."""

    batch: jax.Array
    head: jax.Array
    block: jax.Array
    descends: jax.Array


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The blocks of a pass. Each of its `heads` in each sample has so many `blocks`.

    A job is the nth block from the front and the nth from the back. If the mask `is_regular`, as a causal one or a
    window is, all jobs then take equally long. So each multiprocessor stays, and takes every 132nd, say. Under other
    masks the GPU hands the jobs out, and a block of keys is long enough to be a job by itself.
    """

    batch: int
    heads: int
    blocks: int
    holds_keys: bool
    is_regular: bool
    heads_at_once: int | None = None  # where a block is a job: among how many heads, at most, the jobs alternate

    @property
    def _is_paired(self) -> bool:
        return self.is_regular or not self.holds_keys

    @property
    def _jobs_of_a_head(self) -> int:
        return pl.cdiv(self.blocks, 2) if self._is_paired else self.blocks

    @property
    def jobs(self) -> int:
        return self.batch * self.heads * self._jobs_of_a_head

    @property
    def workers(self) -> int:
        return min(self.jobs, devices.multiprocessors()) if self.is_regular else self.jobs

    def best_shares(self, group: int) -> int:
        """Into how many jobs to cut each one, by its `group` of query heads, so that few multiprocessors idle."""

        def duration(shares: int) -> float:
            rounds = self.jobs * shares / devices.multiprocessors()
            rounds = math.ceil(rounds) if self.is_regular else rounds + 0.5  # uneven jobs leave a tail
            return rounds / shares * (1 + _COST_OF_A_SHARE * shares)

        return min((shares for shares in range(1, group + 1) if group % shares == 0), key=duration)

    def for_each_block(self, do: Callable[[Place, Carried], Carried], carried: Carried) -> Carried:
        """In the kernel: run `do` on this worker's blocks."""
        worker = jax.lax.axis_index("block")
        if not self._is_paired:
            return do(self._single(worker), carried)
        own_jobs, _ = mosaic.divide(self.jobs - worker + self.workers - 1, self.workers)
        return jax.lax.fori_loop(0, own_jobs, lambda n, c: self._pair(worker + n * self.workers, do, c), carried)

    def _single(self, job: jax.Array) -> Place:
        at_once = max(count for count in range(1, (self.heads_at_once or self.heads) + 1) if self.heads % count == 0)
        rest, head = mosaic.divide(job, at_once)
        rest, index = mosaic.divide(rest, self.blocks)  # under a causal mask, the longest go first
        batch, wave = mosaic.divide(rest, self.heads // at_once)
        return Place(batch, wave * at_once + head, index, jnp.bool_(False))

    def _pair(self, job: jax.Array, do: Callable[[Place, Carried], Carried], carried: Carried) -> Carried:
        rest, front = mosaic.divide(job, self._jobs_of_a_head)
        batch, head = mosaic.divide(rest, self.heads)
        back = self.blocks - 1 - front

        def one_block(side: jax.Array, carried: Carried) -> Carried:
            # A head's jobs start together, and end together. So if the front blocks start from the last queries, and
            # the back blocks end there, all are at the same queries at the same time, and these stay in the cache.
            descends = (side == 0) & self.holds_keys
            return do(Place(batch, head, jnp.where(side == 0, front, back), descends), carried)

        return jax.lax.fori_loop(0, jnp.where(front == back, 1, 2), one_block, carried)
