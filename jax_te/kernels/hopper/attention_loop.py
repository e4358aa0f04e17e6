"""The main loop of attention's passes on Hopper.

A block holds 128 queries, or keys, of one head in shared memory, 64 for each of its two consumer warpgroups. A producer
warpgroup streams past them, by TMA, those tiles of the other side that they see.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M

BLOCK = CONSUMERS * WGMMA_M
_SHARED_BYTES = 224 << 10
_MOST_STAGES = 3


def tile_ranges(lower: jax.Array, upper: jax.Array, kv_len: int, tile: int, holds_keys: bool) -> jax.Array:
    """For each block, the range of tiles that it sees, and the range within that which needs no mask.

    `lower` and `upper` are `[batch, whole blocks]`, and the result is `[batch, blocks, 4]`.
    """
    q_size, k_size = (tile, BLOCK) if holds_keys else (BLOCK, tile)
    lower, upper = (bound.reshape(len(bound), -1, 1, q_size) for bound in (lower, upper))
    first = jnp.arange(0, kv_len, k_size, dtype=jnp.int32)[None, None]
    sees = lower < upper
    some = (jnp.where(sees, lower, kv_len).min(3) < first + k_size) & (jnp.where(sees, upper, 0).max(3) > first)
    every = (lower.max(3) <= first) & (upper.min(3) >= first + k_size)
    bounds = []
    for flags in (some.mT, every.mT) if holds_keys else (some, every):
        index = jax.lax.broadcasted_iota(jnp.int32, flags.shape, 2)
        end = jnp.where(flags, index + 1, 0).max(2)
        bounds += [jnp.minimum(jnp.where(flags, index, flags.shape[2]).min(2), end), end]
    return jnp.stack(bounds, axis=2)


@dataclasses.dataclass(frozen=True)
class StreamedTile:
    """One turn of the loop. `first` is the index of the tile's first token."""

    smem: dict[str, Any]
    turn: jax.Array
    first: jax.Array
    needs_mask: jax.Array

    def stage(self, name: str) -> jax.Array:
        return mosaic.divide(self.turn, self.smem["streamed"][name].shape[0])[1]

    def buffer(self, name: str) -> Any:
        return self.smem["streamed"][name].at[self.stage(name)]

    def wait(self, name: str) -> Any:
        """The operand's buffer, once it has arrived."""
        plgpu.barrier_wait(self.smem["full"][name].at[self.stage(name)])
        return self.buffer(name)

    def held(self, name: str) -> Any:
        """This warpgroup's held tile. An index that seems to vary keeps its descriptors from filling the registers."""
        return self.smem["held"][name].at[jax.lax.axis_index("warpgroup") + (self.turn >> 30)]

    def release(self, *names: str) -> None:
        for name in names:
            plgpu.barrier_arrive(self.smem["empty"][name].at[self.stage(name)])


@dataclasses.dataclass(frozen=True)
class Consumer:
    """What one warpgroup has: its place, with `first` as the index of its first token, and the tiles that it holds."""

    batch: jax.Array
    head: jax.Array
    first: jax.Array
    held: dict[str, Any]
    ins: dict[str, Any]
    outs: dict[str, Any]
    loop: Callable[[Callable[[StreamedTile, Any], Any], Any], Any]  # like fori_loop, over the streamed tiles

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
    held: dict[str, jax.Array],
    streamed: dict[str, jax.Array],
    table: jax.Array,
    ranges: jax.Array,
    tile: int,
    outputs: dict[str, Any],
) -> dict[str, jax.Array]:
    """Run `consume` for every 64 tokens of each head of the `held` operands.

    Args:
      held, streamed: `[batch, length, heads, channels]`. The first of `streamed` is the one that is needed longest.
      table: Each query's numbers, `[batch, heads, numbers, length]`. Where the keys are held, it is streamed too.
      ranges: From `tile_ranges`.
    """
    example, holds_keys = next(iter(held.values())), "k" in held
    (batch_size, _, heads, channels), blocks = example.shape, ranges.shape[1]
    other_heads = next(iter(streamed.values())).shape[2]
    repeats = other_heads // heads if holds_keys else 1  # a key's gradient is a sum over its group of heads
    row_bytes = channels * example.dtype.itemsize
    room = (_SHARED_BYTES - len(held) * BLOCK * row_bytes) // (tile * row_bytes)
    stages = {n: min((room + 1 - i) // 2, _MOST_STAGES) for i, n in enumerate(streamed)}
    buffers = {n: mosaic.shared_tile((count, tile, channels), example.dtype) for n, count in stages.items()}
    if holds_keys:
        stages["table"] = 2 if room > 3 else 1
        buffers["table"] = plgpu.SMEM((stages["table"], table.shape[2], tile), table.dtype)

    def body(ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> None:
        warpgroup = jax.lax.axis_index("warpgroup")
        rest, head = mosaic.divide(jax.lax.axis_index("block"), heads)
        batch, block = mosaic.divide(rest, blocks)
        block = block if holds_keys else blocks - 1 - block  # under a causal mask, the longest go first
        start, end, whole_start, whole_end = (ins["ranges"][batch, block, index] for index in range(4))

        def loop(do: Callable[[StreamedTile, Any, Any], Any], carried: Any) -> Any:
            def one_turn(turn: jax.Array, state: Any) -> Any:
                offset, repeat, carried = state  # not the index: in a shard_map, `start` has a type that sums lose
                index = start + offset
                needs_mask = (index < whole_start) | (index >= whole_end)
                carried = do(StreamedTile(smem, turn, index * tile, needs_mask), repeat, carried)
                wraps = index + 1 == end
                return jnp.where(wraps, 0, offset + 1), jnp.where(wraps, repeat + 1, repeat), carried

            return jax.lax.fori_loop(0, (end - start) * repeats, one_turn, (jnp.int32(0), jnp.int32(0), carried))[2]

        @pl.when(warpgroup == CONSUMERS)
        def producer() -> None:
            plgpu.set_max_registers(40, action="decrease")

            def wait_until_empty(name: str, stage: jax.Array) -> None:
                plgpu.barrier_wait(smem["empty"][name].at[stage])

            def load(turn: StreamedTile, repeat: jax.Array, _: None) -> None:
                other = head * repeats + repeat if holds_keys else mosaic.divide(head, heads // other_heads)[0]
                for n, count in stages.items():
                    pl.when(turn.turn >= count)(functools.partial(wait_until_empty, n, turn.stage(n)))
                    tokens = pl.ds(turn.first, tile)
                    source = ins[n].at[batch, other, :, tokens] if n == "table" else ins[n].at[batch, tokens, other]
                    plgpu.copy_gmem_to_smem(source, turn.buffer(n), smem["full"][n].at[turn.stage(n)])

            loop(load, None)
            for n, count in stages.items():  # every arrival has to be waited for
                pl.loop(0, jnp.minimum((end - start) * repeats, count))(functools.partial(wait_until_empty, n))

        @pl.when(warpgroup < CONSUMERS)
        def consumer() -> None:
            plgpu.set_max_registers(232, action="increase")
            first, own = block * BLOCK + warpgroup * WGMMA_M, {n: ref.at[warpgroup] for n, ref in smem["held"].items()}
            for n, buffer in own.items():
                plgpu.copy_gmem_to_smem(
                    ins[n].at[batch, pl.ds(first, WGMMA_M), head], buffer, smem["loaded"].at[warpgroup]
                )
            plgpu.barrier_wait(smem["loaded"].at[warpgroup])

            def own_loop(do: Callable[[StreamedTile, Any], Any], carried: Any) -> Any:
                return loop(lambda turn, _, carried: do(turn, carried), carried)

            consume(Consumer(batch, head, first, own, ins, outs, own_loop))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    scratch = {
        "held": dict.fromkeys(held, mosaic.shared_tile((CONSUMERS, WGMMA_M, channels), example.dtype)),
        "streamed": buffers,
        "loaded": plgpu.Barrier(num_arrivals=len(held), num_barriers=CONSUMERS),
        "full": {n: plgpu.Barrier(num_barriers=count) for n, count in stages.items()},
        "empty": {n: plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=count) for n, count in stages.items()},
    }
    kernel = mosaic.kernel(name, body, outputs, scratch, blocks=batch_size * blocks * heads, warpgroups=CONSUMERS + 1)
    return kernel(held | streamed | {"table": table, "ranges": ranges})
