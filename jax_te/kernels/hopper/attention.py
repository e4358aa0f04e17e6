"""Attention's forward pass on Hopper, for masks in which each query sees one interval of keys.

The exponentials would take about as long as the products, so a warpgroup takes one tile's softmax while the previous
tile's weights are multiplied by the values. Barriers that make the two warpgroups alternate gain nothing beyond that.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.backend import devices, wgmma
from jax_te.backend.wgmma import Shared
from jax_te.kernels import dropout
from jax_te.kernels.attention_settings import Arrays, AttentionSettings
from jax_te.kernels.hopper import attention_scores, mosaic
from jax_te.kernels.hopper.attention_loop import Consumer, Pass
from jax_te.kernels.hopper.attention_scores import LOG2_E, Scores, Table, vector
from jax_te.kernels.hopper.tiling import CONSUMERS, WGMMA_M

_LOWEST = -1e30  # finite, so that a query that has seen no key yet gets weights of 0 and not NaN
_PARTS = 8  # the columns that a row's four threads hold in one register each
_MOST_CHANNELS = 192 + 128  # of a key and its value, with which two tiles of 128 tokens fit in shared memory


class _Softmax(NamedTuple):
    """The softmax of a warpgroup's queries over the tiles so far."""

    peak: jax.Array  # the largest score
    shrink: jax.Array  # by how much the last tile has lowered the weights of those before it
    sums: jax.Array  # the denominator, in `_PARTS` parts, so that no thread needs another's until the end

    def after(self, scores: Scores, products: jax.Array) -> tuple["_Softmax", jax.Array]:
        """The softmax with one more tile, and that tile's weights."""
        values, factor, _ = scores.logits(products)
        values = scores.masked(values, -math.inf)
        peak = jnp.maximum(self.peak, values.max(axis=1) * factor)
        weights = jnp.exp2(values * factor - mosaic.spread(peak, 0, values.shape))
        shrink = jnp.exp2(self.peak - peak)
        sums = self.sums * mosaic.spread(shrink, 0, self.sums.shape)
        for start in range(0, weights.shape[1], _PARTS):
            sums += weights[:, start : start + _PARTS]
        return _Softmax(peak, shrink, sums), scores.dropping()(weights)


_Carried = tuple[jax.Array, jax.Array, _Softmax]  # the weighted sum, the weights that are not in it yet, the softmax


def forward(operands: Arrays, settings: AttentionSettings, with_statistics: bool) -> list[jax.Array]:
    out, statistics = _forward(operands, settings)
    return devices.computed_once([out, statistics]) if with_statistics else [out]


@functools.partial(jax.jit, static_argnames="settings")
def _forward(operands: Arrays, settings: AttentionSettings) -> list[jax.Array]:
    """The output and the statistics."""
    matrices = attention_scores.matrices(operands)
    q = matrices["q"]
    channels = q.shape[3], matrices["v"].shape[3]
    table = Table.of(operands)
    staged = (CONSUMERS, WGMMA_M, 64 if any(count % 128 for count in channels) else 128)  # the output on its way out
    outs = Pass(
        "attention",
        functools.partial(_one_block, settings, table.names),
        held={"q": q},
        streamed={name: matrices[name] for name in "kv"},
        table=table.bits,
        mask=attention_scores.key_bounds(operands, settings),
        tile=128 if sum(channels) <= _MOST_CHANNELS else 64,
        outputs={"out": jax.ShapeDtypeStruct((*q.shape[:3], channels[1]), q.dtype), "statistics": table.per_query},
        scratch={"staged": mosaic.shared_tile(staged, q.dtype)},
        scratch_bytes=math.prod(staged) * q.dtype.itemsize,
    ).run()
    length = operands["q"].shape[1]
    return [outs["out"][:, :length, :, : operands["v"].shape[3]], outs["statistics"][..., :length]]


def _one_block(settings: AttentionSettings, names: tuple[str, ...], own: Consumer) -> None:
    queries = Shared(own.held("q"))
    dtype = queries.ref.dtype
    scores_of = attention_scores.of_held_queries(own, settings, names)

    def add_values(step: jax.Array, total: jax.Array, weights: jax.Array, softmax: _Softmax) -> jax.Array:
        shrink = jax.lax.optimization_barrier(softmax.shrink)  # keeps this here, where the scores' product hides it
        total *= mosaic.spread(shrink, 0, total.shape)
        return wgmma.start(weights, Shared(own.turn(step).buffer("v")), total)

    def one_turn(step: jax.Array, carried: _Carried) -> _Carried:
        total, weights, softmax = carried
        turn = own.turn(step)
        products = wgmma.start(queries, Shared(turn.wait("k"), transposed=True))
        total = add_values(step - 1, total, weights, softmax)
        products = wgmma.finish(products, later=1)
        turn.release("k")
        softmax, weights = jax.lax.optimization_barrier(softmax.after(scores_of(turn), products))
        # The assembler would move `finish` up before the softmax, but moves nothing past a wait for a tile.
        turn.wait("v")
        total = wgmma.finish(total, later=0)
        own.turn(step - 1).release("v")
        return total, weights.astype(dtype), softmax

    first = own.turn(0)
    own.wait_for_held()
    products = wgmma.finish(wgmma.start(queries, Shared(first.wait("k"), transposed=True)), later=0)
    first.release("k")
    nothing_yet = _Softmax(vector(_LOWEST), vector(0.0), mosaic.zeros((WGMMA_M, _PARTS)))
    softmax, weights = nothing_yet.after(scores_of(first), products)
    first.wait("v")
    start = (own.zeros("out"), weights.astype(dtype), softmax)
    total, weights, softmax = jax.lax.fori_loop(1, own.turns, one_turn, start)
    own.release_held()

    total = add_values(own.turns - 1, total, weights, softmax)
    denominator = softmax.sums.sum(axis=1)
    denominator = jnp.where(denominator == 0, 1.0, denominator)
    own.store_vector("statistics", softmax.peak * (1 / LOG2_E) + jnp.log(denominator))
    factor = dropout.gain(settings.dropout_rate) / denominator
    total = wgmma.finish(total, later=0)
    own.turn(own.turns - 1).release("v")
    own.store("out", total * mosaic.spread(factor, 0, total.shape), own.smem["staged"].at[own.warpgroup])
