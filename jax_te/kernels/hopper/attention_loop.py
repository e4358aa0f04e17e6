"""The main loop of attention's passes on Hopper.

A multiprocessor holds a block of queries, or keys, of one head in shared memory, 64 for each of its consumer
warpgroups. A producer warpgroup streams past them, by TMA, those tiles of the other side that they see.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx
from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.attention_schedule import Place, Schedule, tile_ranges
from jax_te.kernels.hopper.mosaic import Allocation, Arrays, Ref, Refs, Shapes
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M

BLOCK = CONSUMERS * WGMMA_M
_SHARED_BYTES = 226 << 10
_MOST_STAGES = 3


class KeyBounds(NamedTuple):
    """A query sees the keys from `lower` to before `upper`. If these come from the data, they are not regular."""

    lower: jax.Array
    upper: jax.Array
    is_regular: bool


@dataclasses.dataclass(frozen=True)
class Pass:
    """One kernel of attention.

    Attributes:
      consume: What each consumer does with each block.
      held, streamed: `[batch, length, heads, channels]`. The first of `streamed` is the one that is needed longest.
      table: Each query's numbers, `[batch, heads, numbers, length]`. Where the keys are held, it is streamed too.
      mask: Which keys each query sees.
      tile: The streamed tokens of one turn.
      outputs: The arrays that `consume` writes.
      sums: Those that it adds to.
      scratch, scratch_bytes: Its own shared memory and barriers. The streamed tiles take the rest.
      end: What each consumer does after its last block. It takes the shared memory and the count of all turns.
      heads_at_once: That of the `Schedule`.
    """

    name: str
    consume: Callable[["Consumer"], None]
    held: Arrays
    streamed: Arrays
    table: jax.Array
    mask: KeyBounds
    tile: int
    outputs: Shapes
    sums: Arrays = dataclasses.field(default_factory=dict)
    scratch: Mapping[str, Allocation] = dataclasses.field(default_factory=dict)
    scratch_bytes: int = 0
    end: Callable[[Refs, jax.Array], None] | None = None
    heads_at_once: int | None = None

    @property
    def holds_keys(self) -> bool:
        return "k" in self.held

    @property
    def repeats(self) -> int:
        """How many heads stream past one block. A key's gradient is a sum over its group of query heads."""
        return self._group // self._shares if self.holds_keys else 1

    def held_head(self, head: jax.Array) -> jax.Array:
        return mosaic.divide(head, self._shares)[0]

    def streamed_head(self, head: jax.Array, repeat: jax.Array) -> jax.Array:
        return head * self.repeats + repeat if self.holds_keys else mosaic.divide(head, self._group)[0]

    @property
    def _group(self) -> int:
        operands = self.held | self.streamed
        return operands["q"].shape[2] // operands["k"].shape[2]

    @functools.cached_property
    def _shares(self) -> int:
        """How many heads of the kernel each held head becomes. Each takes a share of the group."""
        return self._schedule(shares=1).best_shares(self._group) if self.holds_keys else 1

    def _schedule(self, shares: int) -> Schedule:
        batch, length, heads, _ = next(iter(self.held.values())).shape
        blocks = pl.cdiv(length, BLOCK)
        return Schedule(batch, heads * shares, blocks, self.holds_keys, self.mask.is_regular, self.heads_at_once)

    def run(self) -> Arrays:
        """The outputs and the sums."""
        if self._shares == 1:
            return self._launch(self.outputs)
        batch, length, heads, _ = self.held["k"].shape
        wide = (batch, length, heads * self._shares)
        results = self._launch({name: out.update(shape=(*wide, out.shape[3])) for name, out in self.outputs.items()})
        for name, output in self.outputs.items():
            by_share = results[name].reshape(batch, length, heads, self._shares, output.shape[3])
            results[name] = by_share.sum(3, jnp.float32).astype(output.dtype)
        return results

    def _launch(self, outputs: Shapes) -> Arrays:
        kv_len = (self.held | self.streamed)["k"].shape[1]
        ranges = tile_ranges(self.mask.lower, self.mask.upper, kv_len, BLOCK, self.tile, self.holds_keys)
        schedule = self._schedule(self._shares)

        def body(ins: Refs, outs: Refs, smem: Refs) -> None:
            warpgroup = jax.lax.axis_index("warpgroup")

            @pl.when(warpgroup == CONSUMERS)
            def producer() -> None:
                plgpu.set_max_registers(24, action="decrease")
                _produce(self, schedule, ins, smem)

            @pl.when(warpgroup < CONSUMERS)
            def consumer() -> None:
                plgpu.set_max_registers(240, action="increase")
                _consume(self, schedule, ins, outs, smem)

        scratch = self._pipeline() | dict(self.scratch)
        kernel = mosaic.kernel(
            self.name, body, outputs, scratch, blocks=schedule.workers, warpgroups=CONSUMERS + 1, in_place=self.sums
        )
        return kernel(self.held | self.streamed | {"table": self.table, "ranges": ranges})

    def _pipeline(self) -> dict[str, Allocation]:
        free_bytes = _SHARED_BYTES - self.scratch_bytes - BLOCK * sum(map(_row_bytes, self.held.values()))
        if self.holds_keys:
            table_stages = 2 if self.streamed["d_out"].shape[3] <= 128 else 1  # wider heads need the room
            table_shape = (table_stages, self.table.shape[2], self.tile)
            free_bytes -= math.prod(table_shape) * self.table.dtype.itemsize
        stages = self._stages(free_bytes)
        buffers = {name: _buffer(x, stages[name], self.tile) for name, x in self.streamed.items()}
        if self.holds_keys:
            stages["table"] = table_stages
            buffers["table"] = plgpu.SMEM(table_shape, self.table.dtype)
        return {
            "held": {name: _buffer(x, BLOCK) for name, x in self.held.items()},
            "held_full": plgpu.Barrier(num_arrivals=len(self.held)),
            "held_empty": plgpu.Barrier(num_arrivals=CONSUMERS),
            "streamed": buffers,
            "full": {name: plgpu.Barrier(num_barriers=count) for name, count in stages.items()},
            "empty": {
                name: plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=count) for name, count in stages.items()
            },
        }

    def _stages(self, free_bytes: int) -> dict[str, int]:
        """How many tiles of each streamed operand there is room for. The operands take turns to get one more."""
        stages = dict.fromkeys(self.streamed, 0)
        for name in [*self.streamed] * _MOST_STAGES:
            free_bytes -= self.tile * _row_bytes(self.streamed[name])
            stages[name] += free_bytes >= 0
        return stages


def _row_bytes(operand: jax.Array) -> int:
    return operand.shape[3] * operand.dtype.itemsize


def _buffer(operand: jax.Array, *rows: int) -> Allocation:
    return mosaic.shared_tile((*rows, operand.shape[3]), operand.dtype)


@dataclasses.dataclass(frozen=True)
class Turn:
    """One streamed tile. `number` counts the multiprocessor's turns, and `first` is the tile's first token."""

    smem: Refs
    number: jax.Array
    head: jax.Array
    first: jax.Array
    needs_mask: jax.Array

    def stage(self, name: str) -> jax.Array:
        return mosaic.divide(self.number, self.smem["streamed"][name].shape[0])[1]

    def buffer(self, name: str) -> Ref:
        return self.smem["streamed"][name].at[self.stage(name)]

    def wait(self, name: str) -> Ref:
        """The operand's buffer, once it has arrived."""
        plgpu.barrier_wait(self.smem["full"][name].at[self.stage(name)])
        return self.buffer(name)

    def release(self, *names: str) -> None:
        for name in names:
            plgpu.barrier_arrive(self.smem["empty"][name].at[self.stage(name)])


class _Block:
    """In the kernel: one block, and its `turns`, which follow the multiprocessor's `earlier` ones."""

    def __init__(self, kernel: Pass, place: Place, earlier: jax.Array, ins: Refs, smem: Refs) -> None:
        self.kernel = kernel
        self.place = place
        self.earlier = earlier
        self.ins = ins
        self.smem = smem
        bounds = (ptx.uniform(ins["ranges"][place.batch, place.block, bound]) for bound in range(4))
        self._start, self._end, self._unmasked_start, self._unmasked_end = bounds
        self.turns = (self._end - self._start) * kernel.repeats

    def turn(self, step: jax.Array | int) -> Turn:
        offset, repeat = mosaic.divide(jnp.int32(step), self.kernel.repeats)
        index = jnp.where(self.place.descends, self._end - 1 - offset, self._start + offset)
        needs_mask = (index < self._unmasked_start) | (index >= self._unmasked_end)
        head = self.kernel.streamed_head(self.place.head, repeat)
        return Turn(self.smem, self.earlier + step, head, index * self.kernel.tile, needs_mask)


class Consumer(_Block):
    """One warpgroup's part of a block. `first` is the index of its first token."""

    def __init__(self, kernel: Pass, place: Place, earlier: jax.Array, ins: Refs, outs: Refs, smem: Refs) -> None:
        super().__init__(kernel, place, earlier, ins, smem)
        self.outs = outs
        self.warpgroup = ptx.uniform(jax.lax.axis_index("warpgroup"))
        self.first = place.block * BLOCK + self.warpgroup * WGMMA_M

    def wait_for_held(self) -> None:
        plgpu.barrier_wait(self.smem["held_full"])

    def held(self, name: str) -> Ref:
        """This warpgroup's rows of a held operand."""
        return self.smem["held"][name].at[pl.ds(self.warpgroup * WGMMA_M, WGMMA_M)]

    def release_held(self) -> None:
        """Let the producer load the next block."""
        plgpu.barrier_arrive(self.smem["held_empty"])

    def zeros(self, name: str) -> jax.Array:
        """The start of a sum for this warpgroup's rows of an output."""
        return mosaic.zeros((WGMMA_M, self.outs[name].shape[3]))

    def store(self, name: str, values: jax.Array, through: Ref) -> None:
        """Write this warpgroup's rows of an output, through a tile of shared memory that may be narrower."""
        width = through.shape[1]
        rows = pl.ds(self.first, WGMMA_M)
        for start in range(0, values.shape[1], width):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            through[...] = values[:, start : start + width].astype(through.dtype)
            plgpu.commit_smem()
            target = self.outs[name].at[self.place.batch, rows, self.place.head, pl.ds(start, width)]
            plgpu.copy_smem_to_gmem(through, target)

    def store_vector(self, name: str, values: jax.Array) -> None:
        self.outs[name][self.place.batch, self.place.head, pl.ds(self.first, WGMMA_M)] = values


def _consume(kernel: Pass, schedule: Schedule, ins: Refs, outs: Refs, smem: Refs) -> None:
    def one_block(place: Place, earlier: jax.Array) -> jax.Array:
        own = Consumer(kernel, place, earlier, ins, outs, smem)
        kernel.consume(own)
        return earlier + own.turns

    turns = schedule.for_each_block(one_block, jnp.int32(0))
    if kernel.end is not None:
        kernel.end(smem, turns)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _produce(kernel: Pass, schedule: Schedule, ins: Refs, smem: Refs) -> None:
    def one_block(place: Place, earlier: jax.Array) -> jax.Array:
        block = _Block(kernel, place, earlier, ins, smem)

        @pl.loop(0, block.turns)
        def one_turn(step: jax.Array) -> None:
            _load_streamed(block, block.turn(step))
            pl.when(step == 0)(lambda: _load_held(block))  # second, because the previous block keeps its own longer

        return earlier + block.turns

    turns = schedule.for_each_block(one_block, jnp.int32(0))
    plgpu.barrier_wait(smem["held_empty"])  # every arrival has to be waited for
    for name, buffer in smem["streamed"].items():
        pl.loop(0, jnp.minimum(turns, buffer.shape[0]))(functools.partial(_wait_until_empty, smem, name))


def _load_held(block: _Block) -> None:
    place = block.place
    smem = block.smem
    pl.when(block.earlier > 0)(lambda: plgpu.barrier_wait(smem["held_empty"]))
    tokens = pl.ds(place.block * BLOCK, BLOCK)
    for name, buffer in smem["held"].items():
        source = block.ins[name].at[place.batch, tokens, block.kernel.held_head(place.head)]
        plgpu.copy_gmem_to_smem(source, buffer, smem["held_full"])


def _load_streamed(block: _Block, turn: Turn) -> None:
    smem = block.smem
    tokens = pl.ds(turn.first, block.kernel.tile)
    for name in [*block.kernel.streamed, *(["table"] if block.kernel.holds_keys else [])]:
        stage = turn.stage(name)
        pl.when(turn.number >= smem["streamed"][name].shape[0])(functools.partial(_wait_until_empty, smem, name, stage))
        if name == "table":
            source = block.ins[name].at[block.place.batch, turn.head, :, tokens]
        else:
            source = block.ins[name].at[block.place.batch, tokens, turn.head]
        plgpu.copy_gmem_to_smem(source, turn.buffer(name), smem["full"][name].at[stage])


def _wait_until_empty(smem: Refs, name: str, stage: jax.Array) -> None:
    plgpu.barrier_wait(smem["empty"][name].at[stage])
