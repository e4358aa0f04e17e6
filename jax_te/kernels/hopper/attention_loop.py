"""The main loop of attention's passes on Hopper.

A block holds 128 queries, or keys, of one head in shared memory, 64 for each of its two consumer warpgroups. A producer
warpgroup streams past them, by TMA, those tiles of the other side that they see.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.mosaic import Arrays, Ref, Refs, Shapes
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M

Carried = TypeVar("Carried")
BLOCK = CONSUMERS * WGMMA_M
_SHARED_BYTES = 224 << 10
_MOST_STAGES = 3


def tile_ranges(lower: jax.Array, upper: jax.Array, kv_len: int, tile: int, holds_keys: bool) -> jax.Array:
    """For each block, the range of tiles that it sees, and the range within that which needs no mask.

    `lower` and `upper` are `[batch, whole blocks]`, and the result is `[batch, blocks, 4]`.
    """
    q_size = tile if holds_keys else BLOCK
    k_size = BLOCK if holds_keys else tile
    lower, upper = (bound.reshape(len(bound), -1, 1, q_size) for bound in (lower, upper))
    first = jnp.arange(0, kv_len, k_size, dtype=jnp.int32)[None, None]
    sees = lower < upper
    some = (jnp.where(sees, lower, kv_len).min(3) < first + k_size) & (jnp.where(sees, upper, 0).max(3) > first)
    every = (lower.max(3) <= first) & (upper.min(3) >= first + k_size)
    if holds_keys:
        some = some.mT
        every = every.mT
    bounds = []
    for flags in (some, every):
        index = jax.lax.broadcasted_iota(jnp.int32, flags.shape, 2)
        end = jnp.where(flags, index + 1, 0).max(2)
        bounds += [jnp.minimum(jnp.where(flags, index, flags.shape[2]).min(2), end), end]
    return jnp.stack(bounds, axis=2)


@dataclasses.dataclass(frozen=True)
class StreamedTile:
    """One turn of the loop. `first` is the index of the tile's first token."""

    smem: Refs
    turn: jax.Array
    first: jax.Array
    needs_mask: jax.Array

    def stage(self, name: str) -> jax.Array:
        return mosaic.divide(self.turn, self.smem["streamed"][name].shape[0])[1]

    def buffer(self, name: str) -> Ref:
        return self.smem["streamed"][name].at[self.stage(name)]

    def wait(self, name: str) -> Ref:
        """The operand's buffer, once it has arrived."""
        plgpu.barrier_wait(self.smem["full"][name].at[self.stage(name)])
        return self.buffer(name)

    def held(self, name: str) -> Ref:
        """This warpgroup's held tile. An index that seems to vary keeps its descriptors from filling the registers."""
        return self.smem["held"][name].at[jax.lax.axis_index("warpgroup") + (self.turn >> 30)]

    def release(self, *names: str) -> None:
        for name in names:
            plgpu.barrier_arrive(self.smem["empty"][name].at[self.stage(name)])


class Loop(Protocol):
    """Like `fori_loop`, over the streamed tiles that a block sees."""

    def __call__(self, one_turn: Callable[[StreamedTile, Carried], Carried], carried: Carried, /) -> Carried: ...


@dataclasses.dataclass(frozen=True)
class Consumer:
    """What one warpgroup has: its place, with `first` as the index of its first token, and the tiles that it holds."""

    batch: jax.Array
    head: jax.Array
    first: jax.Array
    held: Refs
    ins: Refs
    outs: Refs
    loop: Loop

    def store(self, name: str, values: jax.Array, through: str) -> None:
        """Write this warpgroup's rows of an output, through a held tile that it has finished with."""
        self.held[through][...] = values.astype(self.held[through].dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(
            self.held[through], self.outs[name].at[self.batch, pl.ds(self.first, WGMMA_M), self.head]
        )

    def store_vector(self, name: str, values: jax.Array) -> None:
        self.outs[name][self.batch, self.head, pl.ds(self.first, WGMMA_M)] = values


def run(
    name: str,
    consume: Callable[[Consumer], None],
    held: Arrays,
    streamed: Arrays,
    table: jax.Array,
    ranges: jax.Array,
    tile: int,
    outputs: Shapes,
) -> Arrays:
    """Run `consume` for every 64 tokens of each head of the `held` operands.

    Args:
      held, streamed: `[batch, length, heads, channels]`. The first of `streamed` is the one that is needed longest.
      table: Each query's numbers, `[batch, heads, numbers, length]`. Where the keys are held, it is streamed too.
      ranges: From `tile_ranges`.
    """
    example = next(iter(held.values()))
    batch_size, _, heads, channels = example.shape
    row_bytes = channels * example.dtype.itemsize
    room = (_SHARED_BYTES - len(held) * BLOCK * row_bytes) // (tile * row_bytes)  # in streamed tiles
    stages = {operand: min((room + 1 - rank) // 2, _MOST_STAGES) for rank, operand in enumerate(streamed)}
    buffers = {operand: mosaic.shared_tile((count, tile, channels), example.dtype) for operand, count in stages.items()}
    holds_keys = "k" in held
    if holds_keys:
        stages["table"] = 2 if room > 3 else 1
        buffers["table"] = plgpu.SMEM((stages["table"], table.shape[2], tile), table.dtype)
    streamed_heads = next(iter(streamed.values())).shape[2]
    schedule = _Schedule(holds_keys, heads, streamed_heads, ranges.shape[1], tile, stages)

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        warpgroup = jax.lax.axis_index("warpgroup")
        block = _Block(schedule, ins, smem)
        pl.when(warpgroup == CONSUMERS)(block.produce)
        pl.when(warpgroup < CONSUMERS)(lambda: block.consume(consume, warpgroup, outs))

    scratch = {
        "held": dict.fromkeys(held, mosaic.shared_tile((CONSUMERS, WGMMA_M, channels), example.dtype)),
        "streamed": buffers,
        "loaded": plgpu.Barrier(num_arrivals=len(held), num_barriers=CONSUMERS),
        "full": {operand: plgpu.Barrier(num_barriers=count) for operand, count in stages.items()},
        "empty": {
            operand: plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=count) for operand, count in stages.items()
        },
    }
    blocks = batch_size * schedule.blocks * heads
    kernel = mosaic.kernel(name, body, outputs, scratch, blocks=blocks, warpgroups=CONSUMERS + 1)
    return kernel(held | streamed | {"table": table, "ranges": ranges})


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """The sizes of a pass. A held head has `blocks` blocks, and each streamed operand has so many `stages`."""

    holds_keys: bool
    held_heads: int
    streamed_heads: int
    blocks: int
    tile: int
    stages: dict[str, int]

    @property
    def repeats(self) -> int:
        """How many heads stream past one block. A key's gradient is a sum over its group of query heads."""
        return self.streamed_heads // self.held_heads if self.holds_keys else 1

    def streamed_head(self, held_head: jax.Array, repeat: jax.Array) -> jax.Array:
        if self.holds_keys:
            return held_head * self.repeats + repeat
        key_head, _ = mosaic.divide(held_head, self.held_heads // self.streamed_heads)
        return key_head


class _Block:
    """In the kernel: the block of this multiprocessor, the range of tiles that it sees, and its warpgroups' jobs."""

    def __init__(self, schedule: _Schedule, ins: Refs, smem: Refs) -> None:
        self.schedule = schedule
        self.ins = ins
        self.smem = smem
        rest, self.head = mosaic.divide(jax.lax.axis_index("block"), schedule.held_heads)
        self.batch, self.index = mosaic.divide(rest, schedule.blocks)
        if not schedule.holds_keys:  # under a causal mask, the longest go first
            self.index = schedule.blocks - 1 - self.index
        bounds = (ins["ranges"][self.batch, self.index, bound] for bound in range(4))
        self.start, self.end, self.unmasked_start, self.unmasked_end = bounds

    def turns(self) -> jax.Array:
        return (self.end - self.start) * self.schedule.repeats

    def loop(self, do: Callable[[StreamedTile, jax.Array, Carried], Carried], carried: Carried) -> Carried:
        """Call `do(tile, repeat, carried)` for each streamed tile of each streamed head."""

        def one_turn(
            turn: jax.Array, state: tuple[jax.Array, jax.Array, Carried]
        ) -> tuple[jax.Array, jax.Array, Carried]:
            # The state has an offset and not the index: in a shard_map, `start` has a type that sums lose.
            offset, repeat, carried = state
            index = self.start + offset
            needs_mask = (index < self.unmasked_start) | (index >= self.unmasked_end)
            carried = do(StreamedTile(self.smem, turn, index * self.schedule.tile, needs_mask), repeat, carried)
            wraps = index + 1 == self.end
            return jnp.where(wraps, 0, offset + 1), jnp.where(wraps, repeat + 1, repeat), carried

        _, _, carried = jax.lax.fori_loop(0, self.turns(), one_turn, (jnp.int32(0), jnp.int32(0), carried))
        return carried

    def produce(self) -> None:
        plgpu.set_max_registers(40, action="decrease")
        self.loop(self._load, None)
        for operand, count in self.schedule.stages.items():  # every arrival has to be waited for
            pl.loop(0, jnp.minimum(self.turns(), count))(functools.partial(self._wait_until_empty, operand))

    def _load(self, turn: StreamedTile, repeat: jax.Array, _: None) -> None:
        head = self.schedule.streamed_head(self.head, repeat)
        for operand, count in self.schedule.stages.items():
            pl.when(turn.turn >= count)(functools.partial(self._wait_until_empty, operand, turn.stage(operand)))
            tokens = pl.ds(turn.first, self.schedule.tile)
            if operand == "table":
                source = self.ins[operand].at[self.batch, head, :, tokens]
            else:
                source = self.ins[operand].at[self.batch, tokens, head]
            plgpu.copy_gmem_to_smem(source, turn.buffer(operand), self.smem["full"][operand].at[turn.stage(operand)])

    def _wait_until_empty(self, operand: str, stage: jax.Array) -> None:
        plgpu.barrier_wait(self.smem["empty"][operand].at[stage])

    def consume(self, consume: Callable[[Consumer], None], warpgroup: jax.Array, outs: Refs) -> None:
        plgpu.set_max_registers(232, action="increase")
        first = self.index * BLOCK + warpgroup * WGMMA_M
        held = {operand: ref.at[warpgroup] for operand, ref in self.smem["held"].items()}
        for operand, buffer in held.items():
            source = self.ins[operand].at[self.batch, pl.ds(first, WGMMA_M), self.head]
            plgpu.copy_gmem_to_smem(source, buffer, self.smem["loaded"].at[warpgroup])
        plgpu.barrier_wait(self.smem["loaded"].at[warpgroup])

        def over_tiles(one_turn: Callable[[StreamedTile, Carried], Carried], carried: Carried) -> Carried:
            return self.loop(lambda turn, _, carried: one_turn(turn, carried), carried)

        consume(Consumer(self.batch, self.head, first, held, self.ins, outs, over_tiles))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
