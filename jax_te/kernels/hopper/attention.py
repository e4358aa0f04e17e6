"""Attention on Hopper, for masks in which each query sees one interval of keys.

One pass gives the output, one the queries' gradient, and one those of the keys and values, so no sum needs atomics.
Scores are kept in base 2. The pass that holds the keys works on their transpose.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices
from jax_te.kernels import dropout
from jax_te.kernels.attention_settings import Arrays, AttentionSettings
from jax_te.kernels.hopper import attention_loop, mosaic
from jax_te.kernels.hopper.attention_loop import BLOCK, Consumer, StreamedTile
from jax_te.kernels.hopper.mosaic import Ref
from jax_te.kernels.hopper.tiling import WGMMA_M
from jax_te.quantization.blocks import padded

Tiles = TypeVar("Tiles")
_LOG2_E = math.log2(math.e)
_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # so far: the weighted sum, the largest score, and the denominator
_QuerySums = tuple[jax.Array, jax.Array | None]  # the gradient of the queries, and that of the slopes
_LOWEST = -1e30  # finite, so that a query that has seen no key yet gets weights of 0 and not NaN
_FLOATS = ("statistics", "mean", "slopes")
_BACKWARD_TILE = 64  # streamed tokens
_WIDEST_WITH_TWO_SUMS = 128  # channels; the registers hold the gradients of both keys and values only up to this


@dataclasses.dataclass(frozen=True)
class _Scores:
    """The arithmetic on one tile of scores. `number(name)` spreads one of the queries' numbers over the tile."""

    settings: AttentionSettings
    names: tuple[str, ...]
    number: Callable[[str], jax.Array]
    keys: Callable[[], jax.Array]
    needs_mask: jax.Array

    def logits(self, products: jax.Array) -> tuple[jax.Array, float, jax.Array | None]:
        """Values and a positive factor whose product is the score, and the softcap's slope if there is one."""
        values = products
        factor = self.settings.scale * _LOG2_E
        slope = None
        if cap := self.settings.softcap:
            values = jnp.tanh(products * (self.settings.scale / cap))
            factor = cap * _LOG2_E
            slope = 1.0 - values * values
        if "slopes" in self.names:
            return values * factor - self.number("slopes") * self.distance(), 1.0, slope
        if factor <= 0:
            return values * factor, 1.0, slope
        return values, factor, slope

    def distance(self) -> jax.Array:
        return jnp.abs((self.keys() - self.number("diagonal")).astype(jnp.float32))

    def masked(self, tiles: Tiles, hidden: float) -> Tiles:
        """A pytree of tiles, with `hidden` where a query does not see a key."""

        def hide(tiles: Tiles) -> Tiles:
            keys = self.keys()
            sees = (keys >= self.number("lower")) & (keys < self.number("upper"))
            return jax.tree.map(lambda tile: jnp.where(sees, tile, hidden), tiles)

        return jax.lax.cond(self.needs_mask, hide, lambda tiles: tiles, tiles)

    def dropping(self) -> Callable[[jax.Array], jax.Array]:
        """What zeroes the dropped entries of a tile."""
        if "seeds" not in self.names:
            return lambda values: values
        stays = dropout.keeps(self.number("seeds"), self.keys(), self.settings.dropout_rate)
        # Without the barrier the choice moves behind the rounding to 16 bits, where it takes three instructions.
        return lambda values: jax.lax.optimization_barrier(jnp.where(stays, values, 0.0))

    def gradient_terms(self, wanted: Sequence[str], products: jax.Array, d_weights: jax.Array | None) -> Arrays:
        """Of the gradient of the "products", that of the "slopes", and the dropped "weights", those that are wanted."""
        values, factor, slope = self.logits(products)
        drop = self.dropping()
        weights = jnp.exp2(values * factor - self.number("statistics"))
        terms = {"weights": drop(weights)} if "weights" in wanted else {}
        if d_weights is not None:
            d_scores = weights * (drop(d_weights) * dropout.gain(self.settings.dropout_rate) - self.number("mean"))
            terms["products"] = d_scores if slope is None else d_scores * slope
        if "slopes" in wanted:
            terms["slopes"] = d_scores * self.distance()
        return self.masked(terms, 0.0)


def _table(operands: Arrays) -> tuple[tuple[str, ...], jax.Array]:
    """Each query's numbers as int32 bits, `[batch, heads, numbers, whole blocks]`. The padding sees no key."""
    batch, length, heads, _ = operands["q"].shape
    numbers: Arrays = {name: operands[name][:, None] for name in ("lower", "upper", "diagonal") if name in operands}
    numbers |= {name: operands[name] for name in ("seeds", "mean") if name in operands}
    if "statistics" in operands:
        numbers["statistics"] = operands["statistics"] * _LOG2_E
    if "slopes" in operands:
        numbers["slopes"] = operands["slopes"][..., None] * _LOG2_E
    rows = [
        jax.lax.bitcast_convert_type(jnp.broadcast_to(n, (batch, heads, length)), jnp.int32) for n in numbers.values()
    ]
    return tuple(numbers), padded(jnp.stack(rows, axis=2), BLOCK)


def _read(ref: Ref, name: str, axis: int) -> jax.Array:
    bits = mosaic.load(ref, mosaic.WGMMA.reduce(1 - axis))
    return jax.lax.bitcast_convert_type(bits, jnp.float32) if name in _FLOATS else bits


def _indices(first: jax.Array, shape: tuple[int, int], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=mosaic.WGMMA) + first


def _by_query(own: Consumer, settings: AttentionSettings, names: tuple[str, ...], tile: int) -> Callable[..., _Scores]:
    """What makes each turn's `_Scores` where queries are held. Their numbers stay in registers."""
    table = own.ins["table"]
    rows = pl.ds(own.first, WGMMA_M)
    shape = (WGMMA_M, tile)
    numbers = {name: _read(table.at[own.batch, own.head, row, rows], name, 0) for row, name in enumerate(names)}

    def number(name: str) -> jax.Array:
        return mosaic.spread(numbers[name], 0, shape)

    return lambda turn: _Scores(settings, names, number, lambda: _indices(turn.first, shape, 1), turn.needs_mask)


def _products(*pairs: tuple[Ref, Ref]) -> list[jax.Array]:
    """`a @ b.T` for each pair of tiles in shared memory."""

    def run(*accumulators: Ref) -> list[jax.Array]:
        for accumulator, (a, b) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(accumulator, a, b.transpose((1, 0)))
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(run, *(plgpu.ACC((WGMMA_M, b.shape[0]), jnp.float32) for _, b in pairs))


def _add_products(totals: list[jax.Array], *pairs: tuple[jax.Array, Ref]) -> list[jax.Array]:
    """Add `a @ b` to each total, for `a` in registers."""

    def run(accumulators: list[Ref]) -> None:
        for accumulator, (a, b) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(accumulator, a, b)

    return list(pl.run_state(run)([plgpu.ACC.init(total) for total in totals]))


def _zeros(channels: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((WGMMA_M, channels), jnp.float32), mosaic.WGMMA)


def _vector(value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full(WGMMA_M, value, jnp.float32), mosaic.WGMMA.reduce(1))


def _matrices(operands: Arrays) -> tuple[Arrays, int]:
    """The operands in shapes that TMA can tile, and their head size. Usual shapes need no padding."""
    channels = pl.cdiv(max(operands[name].shape[3] for name in "qv"), 64) * 64
    names = [name for name in ("q", "k", "v", "d_out") if name in operands]
    return {name: padded(operands[name], 8, 1, channels) for name in names}, channels


def _ranges(operands: Arrays, tile: int, holds_keys: bool) -> jax.Array:
    lower, upper = (padded(operands[name], BLOCK) for name in ("lower", "upper"))
    return attention_loop.tile_ranges(lower, upper, operands["k"].shape[1], tile, holds_keys)


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _per_query(table: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*table.shape[:2], table.shape[3]), jnp.float32)


def forward(operands: Arrays, settings: AttentionSettings, with_statistics: bool) -> list[jax.Array]:
    out, statistics = _forward(operands, settings)
    return devices.computed_once([out, statistics]) if with_statistics else [out]


@functools.partial(jax.jit, static_argnames="settings")
def _forward(operands: Arrays, settings: AttentionSettings) -> list[jax.Array]:
    """The output and the statistics."""
    matrices, channels = _matrices(operands)
    names, table = _table(operands)
    tile = 128 if channels <= 128 else 64
    dtype = operands["q"].dtype

    def consume(own: Consumer) -> None:
        scores_of = _by_query(own, settings, names, tile)

        def one_turn(turn: StreamedTile, carried: _Softmax) -> _Softmax:
            total, peak, denominator = carried
            scores = scores_of(turn)
            (products,) = _products((turn.held("q"), turn.wait("k")))
            turn.release("k")
            values, factor, _ = scores.logits(products)
            values = scores.masked(values, -math.inf)
            new_peak = jnp.maximum(peak, values.max(axis=1) * factor)
            weights = jnp.exp2(values * factor - mosaic.spread(new_peak, 0, values.shape))
            shrink = jnp.exp2(peak - new_peak)
            denominator = denominator * shrink + weights.sum(axis=1)
            total *= mosaic.spread(shrink, 0, total.shape)
            (total,) = _add_products([total], (scores.dropping()(weights).astype(dtype), turn.wait("v")))
            turn.release("v")
            return total, new_peak, denominator

        total, peak, denominator = own.loop(one_turn, (_zeros(channels), _vector(_LOWEST), _vector(0.0)))
        denominator = jnp.where(denominator == 0, 1.0, denominator)
        own.store("out", total * mosaic.spread(dropout.gain(settings.dropout_rate) / denominator, 0, total.shape), "q")
        own.store_vector("statistics", peak * (1 / _LOG2_E) + jnp.log(denominator))

    held = {"q": matrices["q"]}
    streamed = {name: matrices[name] for name in "kv"}
    outputs = {"out": _like(matrices["q"]), "statistics": _per_query(table)}
    ranges = _ranges(operands, tile, holds_keys=False)
    outs = attention_loop.run("attention", consume, held, streamed, table, ranges, tile, outputs)
    length = operands["q"].shape[1]
    return [outs["out"][:, :length, :, : operands["v"].shape[3]], outs["statistics"][..., :length]]


@functools.partial(jax.jit, static_argnames="settings")
def backward(operands: Arrays, settings: AttentionSettings) -> list[jax.Array]:
    """The gradients of q, k and v, and that of the slopes if there are any. `operands` also has the "mean"."""
    matrices, channels = _matrices(operands)
    names, table = _table(operands)
    outs = _query_gradient(operands, settings, matrices, names, table)
    passes = ["kv"] if channels <= _WIDEST_WITH_TWO_SUMS else ["k", "v"]
    for wanted in passes:
        outs |= _key_gradients(operands, settings, matrices, names, table, wanted)
    gradients = [outs[name][:, : operands[name].shape[1], :, : operands[name].shape[3]] for name in "qkv"]
    return [*gradients, -outs["slopes"].sum(2)] if "slopes" in outs else gradients


def _query_gradient(
    operands: Arrays, settings: AttentionSettings, matrices: Arrays, names: tuple[str, ...], table: jax.Array
) -> Arrays:
    tile = _BACKWARD_TILE
    channels = matrices["q"].shape[3]
    dtype = operands["q"].dtype

    def consume(own: Consumer) -> None:
        scores_of = _by_query(own, settings, names, tile)

        def one_turn(turn: StreamedTile, carried: _QuerySums) -> _QuerySums:
            total, of_slopes = carried
            scores = scores_of(turn)
            products, d_weights = _products((turn.held("q"), turn.wait("k")), (turn.held("d_out"), turn.wait("v")))
            turn.release("v")
            terms = scores.gradient_terms(["products", *({"slopes"} & set(names))], products, d_weights)
            if of_slopes is not None:
                of_slopes += terms["slopes"].sum(axis=1)
            (total,) = _add_products([total], (terms["products"].astype(dtype), turn.buffer("k")))
            turn.release("k")
            return total, of_slopes

        total, of_slopes = own.loop(one_turn, (_zeros(channels), _vector(0.0) if "slopes" in names else None))
        own.store("q", total * settings.scale, "q")
        if of_slopes is not None:
            own.store_vector("slopes", of_slopes)

    held = {name: matrices[name] for name in ("q", "d_out")}
    streamed = {name: matrices[name] for name in ("k", "v")}
    outputs = {"q": _like(matrices["q"])}
    if "slopes" in names:
        outputs["slopes"] = _per_query(table)
    ranges = _ranges(operands, tile, holds_keys=False)
    return attention_loop.run("attention_dq", consume, held, streamed, table, ranges, tile, outputs)


def _key_gradients(
    operands: Arrays,
    settings: AttentionSettings,
    matrices: Arrays,
    names: tuple[str, ...],
    table: jax.Array,
    wanted: str,
) -> Arrays:
    """The gradients of "k", "v" or "kv"."""
    tile = _BACKWARD_TILE
    channels = matrices["q"].shape[3]
    dtype = operands["q"].dtype
    shape = (WGMMA_M, tile)
    # Each gradient is the product of one of `gradient_terms` with a streamed operand.
    factors = dict({"k": ("products", "q"), "v": ("weights", "d_out")}[name] for name in wanted)

    def consume(own: Consumer) -> None:
        def one_turn(turn: StreamedTile, totals: list[jax.Array]) -> list[jax.Array]:
            def number(name: str) -> jax.Array:
                return mosaic.spread(_read(turn.buffer("table").at[names.index(name)], name, 1), 1, shape)

            pairs = [(turn.held("k"), turn.wait("q"))]
            if "k" in wanted:
                pairs.append((turn.held("v"), turn.wait("d_out")))
            products, *d_weights = _products(*pairs)
            turn.release(*(streamed.keys() - set(factors.values())))
            turn.wait("table")
            scores = _Scores(settings, names, number, lambda: _indices(own.first, shape, 0), turn.needs_mask)
            terms = scores.gradient_terms(list(factors), products, d_weights[0] if d_weights else None)
            turn.release("table")
            if "k" not in wanted:
                turn.wait("d_out")
            totals = _add_products(totals, *((terms[a].astype(dtype), turn.buffer(b)) for a, b in factors.items()))
            turn.release(*factors.values())
            return totals

        gains = {"k": settings.scale, "v": dropout.gain(settings.dropout_rate)}
        for name, total in zip(wanted, own.loop(one_turn, [_zeros(channels) for _ in wanted]), strict=True):
            own.store(name, total * gains[name], name if name in own.held else "k")

    held = {name: matrices[name] for name in ("kv" if "k" in wanted else "k")}
    streamed = {name: matrices[name] for name in ("q", "d_out")}
    outputs = {name: _like(matrices[name]) for name in wanted}
    ranges = _ranges(operands, tile, holds_keys=True)
    return attention_loop.run(f"attention_d{wanted}", consume, held, streamed, table, ranges, tile, outputs)
