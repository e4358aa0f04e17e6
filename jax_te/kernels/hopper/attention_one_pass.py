"""All three gradients of attention in one pass of five products, which holds the keys.

The gradient of a tile of queries is a sum over all blocks of keys, so TMA adds each block's part to a float32 array.
The order of those additions varies from run to run.

A block's part needs the scores' gradient of both consumers, which they exchange in shared memory. They multiply it one
turn late. So neither waits for the other, and one can multiply while the other takes its exponentials.

Latent attention's heads leave each thread 48 registers for tiles, so they take their turns in another order.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import ptx, wgmma
from jax_te.backend.wgmma import Shared
from jax_te.kernels import dropout
from jax_te.kernels.attention_settings import Arrays, AttentionSettings
from jax_te.kernels.hopper import attention_scores, mosaic
from jax_te.kernels.hopper.attention_loop import BLOCK, Consumer, KeyBounds, Pass, Turn
from jax_te.kernels.hopper.attention_scores import Table, Weights, like
from jax_te.kernels.hopper.mosaic import Index, Refs
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M

WIDEST = 128  # channels; up to this, the registers hold the gradients of keys and values beside two tiles of scores
_LATENT = (192, 128)  # the channels of latent attention's keys and values
_LATENT_HEADS = 16  # that run at once, so that several blocks of each share its queries in the cache
_PART = (WGMMA_M, 64)  # a consumer's queries and channels of a tile's gradient
_SLOTS = 2  # for the scores' gradient: that of this turn, and that of the last
_Corner = tuple[Index, Index]  # the first query and the first channel of a part


class _Totals(NamedTuple):
    keys: jax.Array
    values: jax.Array


def fits(settings: AttentionSettings, matrices: Arrays, table: Table) -> bool:
    """Whether the registers are enough for one pass."""
    if "slopes" in table.names or settings.softcap:
        return False
    channels = matrices["k"].shape[3], matrices["v"].shape[3]
    return max(channels) <= WIDEST or (channels == _LATENT and "seeds" not in table.names)


def gradients(settings: AttentionSettings, matrices: Arrays, table: Table, mask: KeyBounds) -> Arrays:
    """Those of "q", "k" and "v", where one pass `fits`."""
    q = matrices["q"]
    channels = q.shape[3]
    parts = (CONSUMERS, *_PART)
    tile = 128 if channels == 64 else 64
    width = 64 if channels % 128 else 128
    exchanged = (_SLOTS, BLOCK, tile)
    # One buffer takes each turn's part on its way out, and in the end the gradients of the keys and the values.
    staged = plgpu.RefUnion(
        mosaic.shared_tile(parts, jnp.float32),
        mosaic.shared_tile((CONSUMERS, WIDEST // width, WGMMA_M, width), q.dtype),
    )
    if channels > WIDEST:  # a multiprocessor that goes from block to block would spill registers in every turn
        mask = mask._replace(is_regular=False)
    # Without the barrier, XLA would make one array of zeros for all layers, and copy it for each.
    zero, bits = jax.lax.optimization_barrier((jnp.float32(0), table.bits))
    outs = Pass(
        "attention_gradient",
        functools.partial(_one_block, settings, table.names),
        held={name: matrices[name] for name in "kv"},
        streamed={name: matrices[name] for name in ("q", "d_out")},
        table=bits,
        mask=mask,
        tile=tile,
        outputs={name: like(matrices[name]) for name in "kv"},
        sums={"q": jnp.broadcast_to(zero, q.shape)},
        scratch={
            "exchanged": mosaic.shared_tile(exchanged, q.dtype),
            "written": plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=_SLOTS),
            "read": plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=_SLOTS),
            "staged": staged,
        },
        scratch_bytes=math.prod(exchanged) * q.dtype.itemsize + math.prod(parts) * 4,
        end=_wait_for_last_reads,
        heads_at_once=_LATENT_HEADS if channels > WIDEST else None,
    ).run()
    return outs | {"q": (outs["q"] * settings.scale).astype(q.dtype)}


def _one_block(settings: AttentionSettings, names: tuple[str, ...], own: Consumer) -> None:
    is_latent = own.held("k").shape[1] > WIDEST
    one_turn = functools.partial(_latent_turn if is_latent else _turn, settings, names, own)
    own.wait_for_held()
    totals = jax.lax.fori_loop(0, own.turns, one_turn, _Totals(own.zeros("k"), own.zeros("v")))
    last = own.turn(own.turns - 1)
    _wait_until_written(own, last)
    if is_latent:
        _add_third_part(own, last, is_real=jnp.bool_(True))
    of_queries = wgmma.finish(_start_query_gradient(own, last.number, _corner(own)), later=0)
    own.release_held()
    _release_exchanged(own, last, is_real=jnp.bool_(True))
    _add_query_gradient(own, last, of_queries, _corner(own))
    staged = own.smem["staged"][1].at[own.warpgroup]
    own.store("k", totals.keys * settings.scale, staged.at[0])
    own.store("v", totals.values * dropout.gain(settings.dropout_rate), staged.at[staged.shape[0] - 1])


def _turn(
    settings: AttentionSettings, names: tuple[str, ...], own: Consumer, step: jax.Array, totals: _Totals
) -> _Totals:
    dtype = own.held("k").dtype
    turn = own.turn(step)
    products = wgmma.start(Shared(own.held("k")), Shared(turn.wait("q"), transposed=True))
    d_weights = wgmma.start(Shared(own.held("v")), Shared(turn.wait("d_out"), transposed=True))
    turn.wait("table")
    scores = attention_scores.of_held_keys(own, settings, names, turn)
    weights = scores.weights(wgmma.finish(products, later=1))
    drop = scores.dropping()
    _, d_products = scores.gradients(weights, wgmma.finish(d_weights, later=0), drop)
    d_products = mosaic.rounded(d_products, dtype)
    turn.release("table")

    of_values = wgmma.start(drop(weights.values).astype(dtype), Shared(turn.buffer("d_out")), totals.values)
    previous, of_queries, of_keys = _start_last_products(own, step, turn, d_products, totals.keys)

    of_values = wgmma.finish(of_values, later=2)
    turn.release("d_out")
    of_queries = wgmma.finish(of_queries, later=1)
    _release_exchanged(own, previous, is_real=step > 0)
    _add_query_gradient(own, previous, of_queries, _corner(own), is_real=step > 0)
    of_keys = wgmma.finish(of_keys, later=0)
    turn.release("q")
    return _Totals(of_keys, of_values)


def _latent_turn(
    settings: AttentionSettings, names: tuple[str, ...], own: Consumer, step: jax.Array, totals: _Totals
) -> _Totals:
    """As `_turn`, but with only one tile of float32 and one of 16 bits in the registers at any time."""
    dtype = own.held("k").dtype
    turn = own.turn(step)
    products = wgmma.start(Shared(own.held("k")), Shared(turn.wait("q"), transposed=True))
    turn.wait("table")
    scores = attention_scores.of_held_keys(own, settings, names, turn)
    weights = mosaic.rounded(scores.weights(wgmma.finish(products, later=0)).values, dtype)

    d_weights = wgmma.start(Shared(own.held("v")), Shared(turn.wait("d_out"), transposed=True))
    of_values = wgmma.start(weights, Shared(turn.buffer("d_out")), totals.values)
    d_weights = wgmma.finish(d_weights, later=1)
    wide_weights = Weights(ptx.widened(weights, in_order=True), None)
    _, d_products = scores.gradients(wide_weights, d_weights, scores.dropping())
    d_products = ptx.finished(d_products)
    of_values = wgmma.finish(of_values, later=0)
    d_products = mosaic.rounded(jax.lax.optimization_barrier(d_products), dtype)  # into the weights' registers
    turn.release("table", "d_out")

    previous, of_queries, of_keys = _start_last_products(own, step, turn, d_products, totals.keys)
    _add_query_gradient(own, previous, wgmma.finish(of_queries, later=1), _corner(own), is_real=step > 0)
    of_keys = wgmma.finish(of_keys, later=0)
    turn.release("q")
    _add_third_part(own, previous, is_real=step > 0)
    _release_exchanged(own, previous, is_real=step > 0)
    return _Totals(of_keys, of_values)


def _start_last_products(
    own: Consumer, step: jax.Array, turn: Turn, d_products: jax.Array, of_keys: jax.Array
) -> tuple[Turn, jax.Array, jax.Array]:
    """The previous turn, its part of the queries' gradient, and the keys' gradient with this turn. Both still run."""
    # The first turn has none before it. It multiplies all the same, because a product cannot outlast a branch.
    previous = own.turn(jnp.maximum(step - 1, 0))
    pl.when(step > 0)(lambda: _wait_until_written(own, previous))
    of_queries = _start_query_gradient(own, turn.number - 1, _corner(own))
    of_keys = wgmma.start(d_products, Shared(turn.buffer("q")), of_keys)
    _exchange(own, turn, d_products)
    return previous, of_queries, of_keys


def _slot(number: jax.Array) -> jax.Array:
    return number & (_SLOTS - 1)


def _exchange(own: Consumer, turn: Turn, d_products: jax.Array) -> None:
    slot = _slot(turn.number)
    pl.when(turn.number >= _SLOTS)(lambda: plgpu.barrier_wait(own.smem["read"].at[slot]))
    own.smem["exchanged"].at[slot, pl.ds(own.warpgroup * WGMMA_M, WGMMA_M)][...] = d_products
    plgpu.commit_smem()
    plgpu.barrier_arrive(own.smem["written"].at[slot])


def _wait_until_written(own: Consumer, turn: Turn) -> None:
    plgpu.barrier_wait(own.smem["written"].at[_slot(turn.number)])


def _release_exchanged(own: Consumer, turn: Turn, is_real: jax.Array) -> None:
    pl.when(is_real)(lambda: plgpu.barrier_arrive(own.smem["read"].at[_slot(turn.number)]))


def _wait_for_last_reads(smem: Refs, turns: jax.Array) -> None:
    """Every arrival has to be waited for."""
    pl.loop(0, jnp.minimum(turns, _SLOTS))(lambda slot: plgpu.barrier_wait(smem["read"].at[slot]))


def _corner(own: Consumer) -> _Corner:
    """Where this consumer's part starts: it takes half of the queries, or else 64 of the channels."""
    offset = own.warpgroup * WGMMA_M
    return (offset, 0) if own.kernel.tile > WGMMA_M else (0, offset)


def _start_query_gradient(own: Consumer, number: jax.Array, corner: _Corner) -> jax.Array:
    query, channel = corner
    d_products = own.smem["exchanged"].at[_slot(number), :, pl.ds(query, _PART[0])]
    keys = own.smem["held"]["k"].at[:, pl.ds(channel, _PART[1])]
    return wgmma.start(Shared(d_products, transposed=True), Shared(keys))


def _add_query_gradient(
    own: Consumer, turn: Turn, gradient: jax.Array, corner: _Corner, is_real: jax.Array | None = None
) -> None:
    query, channel = corner
    staged = own.smem["staged"][0].at[own.warpgroup]
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    staged[...] = gradient
    plgpu.commit_smem()
    rows = pl.ds(turn.first + query, _PART[0])
    target = own.outs["q"].at[own.place.batch, rows, turn.head, pl.ds(channel, _PART[1])]
    plgpu.copy_smem_to_gmem(staged, target, predicate=is_real, reduction_op="add")


def _add_third_part(own: Consumer, turn: Turn, is_real: jax.Array) -> None:
    """The last 64 of 192 channels, which the consumers take in turn."""
    corner = (0, CONSUMERS * _PART[1])

    @pl.when(is_real & ((turn.number & (CONSUMERS - 1)) == own.warpgroup))
    def _() -> None:
        gradient = wgmma.finish(_start_query_gradient(own, turn.number, corner), later=0)
        _add_query_gradient(own, turn, gradient, corner)
