"""Hopper's attention of one new token in each row. It reads only the slots in use, and writes the cache in place.

A block is one warpgroup, for one row and one head of the keys. The queries that share that head are the first of the
tensor cores' 64 rows. The softmax starts from the new token itself, so nothing waits for that to reach the cache.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend.ptx import Ref
from jax_te.kernels.cached_attention import Slots
from jax_te.kernels.hopper import activation, mosaic, tma
from jax_te.kernels.hopper.attention_scores import LOG2_E, vector
from jax_te.kernels.hopper.mosaic import Refs
from jax_te.kernels.hopper.tiling import WGMMA_M
from jax_te.quantization.blocks import padded

_CHUNK = (WGMMA_M, 64)  # a head is cut into chunks of these channels
_TILE = 64  # the slots of one step
_STAGES = 2  # the steps in flight; with more, fewer blocks fit on a multiprocessor


@functools.partial(jax.jit, static_argnames=("scale", "softcap"))
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    slots: Slots,
    sinks: jax.Array | None,
    *,
    scale: float,
    softcap: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    batch, room, groups, channels = keys.shape
    chunks = channels // _CHUNK[1]
    inputs = {
        "q": q.reshape(batch * groups, -1, channels),
        "k": k.reshape(batch, -1),
        "v": v.reshape(batch, -1),
        "mask": padded(slots.visible.astype(jnp.float32), _TILE),
        "first": jnp.where(slots.visible, jnp.arange(room)[None], slots.new).min(axis=1),
        "new": slots.new.reshape(1),
    }
    if sinks is not None:
        inputs["sinks"] = padded(sinks.reshape(groups, -1), WGMMA_M)
    cache = {"keys": keys.reshape(batch, room, -1), "values": values.reshape(batch, room, -1)}
    scratch = {
        name: tma.buffer_for(array.shape, (_STAGES, chunks, _TILE, _CHUNK[1]), q.dtype) for name, array in cache.items()
    }
    scratch |= {
        "q": tma.buffer_for(inputs["q"].shape, (chunks, *_CHUNK), q.dtype),
        "has_q": plgpu.Barrier(num_arrivals=chunks),
        "full": plgpu.Barrier(num_arrivals=2 * chunks, num_barriers=_STAGES),
    }

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        _Block(ins, outs, smem, groups, scale, softcap).run()

    outputs = {"out": jax.ShapeDtypeStruct(inputs["q"].shape, q.dtype)}
    outs = mosaic.kernel("cached_attention", body, outputs, scratch, blocks=batch * groups, in_place=cache)(inputs)
    return outs["out"].reshape(q.shape), outs["keys"].reshape(keys.shape), outs["values"].reshape(values.shape)


class _Sums(NamedTuple):
    """For each query: its largest score so far, in base 2, and relative to that the sums of weights and of values."""

    peak: jax.Array
    weight: jax.Array
    values: list[jax.Array]


class _Block:
    """In the kernel: one block's work."""

    def __init__(self, ins: Refs, outs: Refs, smem: Refs, groups: int, scale: float, softcap: float) -> None:
        self.ins = ins
        self.outs = outs
        self.smem = smem
        self.scale = scale
        self.softcap = softcap
        self.chunks = range(tma.for_threads(smem["q"]).shape[0])
        self.index = jax.lax.axis_index("block")
        self.row, self.group = mosaic.divide(self.index, groups)
        self.new = ins["new"][0]
        self.first_tile, _ = mosaic.divide(ins["first"][self.row], _TILE)
        self.steps = mosaic.divide(self.new + _TILE - 1, _TILE)[0] - self.first_tile

    def run(self) -> None:
        queries = tma.for_copies(self.smem["q"])
        for chunk in self.chunks:
            plgpu.copy_gmem_to_smem(self._own_heads(self.ins["q"], chunk), queries.at[chunk], self.smem["has_q"])
        pl.loop(0, jnp.minimum(self.steps, _STAGES))(self._fetch)
        k, v = ([self._of_new_token(name, chunk) for chunk in self.chunks] for name in "kv")
        plgpu.barrier_wait(self.smem["has_q"])
        sums = jax.lax.fori_loop(0, self.steps, self._add_tile, self._first_sums(k, v))
        weight = sums.weight
        if "sinks" in self.ins:
            sinks = mosaic.load(self.ins["sinks"].at[self.group], mosaic.WGMMA.reduce(1))
            weight += jnp.exp2(sinks.astype(jnp.float32) * LOG2_E - sums.peak)
        for chunk in self.chunks:  # the output leaves from the queries' buffer
            out = sums.values[chunk] * mosaic.spread(1.0 / weight, 0, _CHUNK)
            tma.for_threads(self.smem["q"])[chunk] = out.astype(queries.dtype)
        plgpu.commit_smem()
        for chunk in self.chunks:
            plgpu.copy_smem_to_gmem(queries.at[chunk], self._own_heads(self.outs["out"], chunk))
            mosaic.store(self.outs["keys"].at[self.row, self.new, self._channels(chunk)], k[chunk])
            mosaic.store(self.outs["values"].at[self.row, self.new, self._channels(chunk)], v[chunk])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _own_heads(self, array: Ref, chunk: int) -> Ref:
        """TMA stops at the last of them. Pallas allows a window beyond that only from a start which it cannot see."""
        return array.at[self.index, pl.ds(self.index * 0, WGMMA_M), pl.ds(chunk * _CHUNK[1], _CHUNK[1])]

    def _channels(self, chunk: int) -> pl.Slice:
        return pl.Slice((self.group * len(self.chunks) + chunk) * _CHUNK[1], _CHUNK[1])

    def _slots(self, step: jax.Array) -> pl.Slice:
        return pl.Slice((self.first_tile + step) * _TILE, _TILE)

    def _of_new_token(self, name: str, chunk: int) -> jax.Array:
        return mosaic.load(self.ins[name].at[self.row, self._channels(chunk)], mosaic.WGMMA.reduce(0))

    def _fetch(self, step: jax.Array) -> None:
        _, stage = mosaic.divide(step, _STAGES)
        for name in ("keys", "values"):
            for chunk in self.chunks:
                window = self.outs[name].at[self.row, self._slots(step), self._channels(chunk)]
                buffer = tma.for_copies(self.smem[name]).at[stage, chunk]
                plgpu.copy_gmem_to_smem(window, buffer, self.smem["full"].at[stage])

    def _scores(self, products: jax.Array) -> jax.Array:
        if not self.softcap:
            return products * (self.scale * LOG2_E)
        return activation.tanh(products * (self.scale / self.softcap)) * (self.softcap * LOG2_E)

    def _first_sums(self, k: list[jax.Array], v: list[jax.Array]) -> _Sums:
        def spread(channels: jax.Array) -> jax.Array:
            return mosaic.spread(channels.astype(jnp.float32), 1, _CHUNK)

        queries = tma.for_threads(self.smem["q"])
        terms = [mosaic.load_tile(queries.at[chunk]) * spread(k[chunk]) for chunk in self.chunks]
        peak = self._scores(jnp.sum(functools.reduce(jnp.add, terms), axis=1))
        return _Sums(peak, vector(1.0), [spread(chunk) for chunk in v])

    def _add_tile(self, step: jax.Array, sums: _Sums) -> _Sums:
        _, stage = mosaic.divide(step, _STAGES)
        queries, keys, values = (tma.for_threads(self.smem[name]) for name in ("q", "keys", "values"))
        shape = (WGMMA_M, _TILE)
        mask = mosaic.load_vector(self.ins["mask"].at[self.row, self._slots(step)], 1, shape)
        plgpu.barrier_wait(self.smem["full"].at[stage])

        def with_keys(accumulator: Ref) -> jax.Array:
            for chunk in self.chunks:
                plgpu.wgmma(accumulator, queries.at[chunk], keys.at[stage, chunk].transpose((1, 0)))
            return accumulator[...]

        scores = jnp.where(mask > 0, self._scores(pl.run_scoped(with_keys, plgpu.ACC(shape, jnp.float32))), -jnp.inf)
        peak = jnp.maximum(sums.peak, jnp.max(scores, axis=1))
        decay = jnp.exp2(sums.peak - peak)
        weights = jnp.exp2(scores - mosaic.spread(peak, 0, shape))
        rounded = weights.astype(values.dtype)

        def with_values(chunk: int, accumulator: Ref) -> jax.Array:
            plgpu.wgmma(accumulator, rounded, values.at[stage, chunk])
            return accumulator[...]

        totals = [
            total * mosaic.spread(decay, 0, _CHUNK)
            + pl.run_scoped(functools.partial(with_values, chunk), plgpu.ACC(_CHUNK, jnp.float32))
            for chunk, total in enumerate(sums.values)
        ]
        pl.when(step + _STAGES < self.steps)(lambda: self._fetch(step + _STAGES))
        return _Sums(peak, sums.weight * decay + jnp.sum(weights, axis=1), totals)
