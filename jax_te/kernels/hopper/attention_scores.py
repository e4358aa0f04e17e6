"""What attention's passes on Hopper share: their operands, each query's numbers, and the arithmetic on scores.

Scores are kept in base 2. A pass that holds the keys works on their transpose.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels import dropout
from jax_te.kernels.attention_settings import Arrays, AttentionSettings
from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.attention_loop import BLOCK, Consumer, KeyBounds, Turn
from jax_te.kernels.hopper.mosaic import Ref
from jax_te.kernels.hopper.tiling import WGMMA_M
from jax_te.quantization.blocks import padded

LOG2_E = math.log2(math.e)
_FLOATS = ("statistics", "mean", "slopes")


class Weights(NamedTuple):
    """A tile of the softmax, and the softcap's slope if there is one."""

    values: jax.Array
    slope: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Scores:
    """The arithmetic on one tile of scores. `number(name)` spreads one of the queries' numbers over the tile."""

    settings: AttentionSettings
    names: tuple[str, ...]
    number: Callable[[str], jax.Array]
    keys: Callable[[], jax.Array]
    needs_mask: jax.Array

    def logits(self, products: jax.Array) -> tuple[jax.Array, float, jax.Array | None]:
        """Values and a positive factor whose product is the score, and the softcap's slope if there is one."""
        values = products
        factor = self.settings.scale * LOG2_E
        slope = None
        if cap := self.settings.softcap:
            values = jnp.tanh(products * (self.settings.scale / cap))
            factor = cap * LOG2_E
            slope = 1.0 - values * values
        if "slopes" in self.names:
            return values * factor - self.number("slopes") * self.distance(), 1.0, slope
        if factor <= 0:
            return values * factor, 1.0, slope
        return values, factor, slope

    def distance(self) -> jax.Array:
        return jnp.abs((self.keys() - self.number("diagonal")).astype(jnp.float32))

    def masked(self, tile: jax.Array, hidden: float) -> jax.Array:
        """The tile, with `hidden` where a query does not see a key."""

        def hide(tile: jax.Array) -> jax.Array:
            # As unsigned numbers, the keys before the interval come after it. That saves a comparison.
            offsets = (self.keys() - self.number("lower")).astype(jnp.uint32)
            return jnp.where(offsets < self.number("count").astype(jnp.uint32), tile, hidden)

        return jax.lax.cond(self.needs_mask, hide, lambda tile: tile, tile)

    def dropping(self) -> Callable[[jax.Array], jax.Array]:
        """What zeroes the dropped entries of a tile."""
        if "seeds" not in self.names:
            return lambda values: values
        stays = dropout.keeps(self.number("seeds"), self.keys(), self.settings.dropout_rate)
        # Without the barrier the choice moves behind the rounding to 16 bits, where it takes three instructions.
        return lambda values: jax.lax.optimization_barrier(jnp.where(stays, values, 0.0))

    def weights(self, products: jax.Array) -> Weights:
        """For the backward pass, which knows the softmax's statistics."""
        values, factor, slope = self.logits(products)
        return Weights(self.masked(jnp.exp2(values * factor - self.number("statistics")), 0.0), slope)

    def gradients(
        self, weights: Weights, d_weights: jax.Array, drop: Callable[[jax.Array], jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The gradient of the scores, and that of the products but for the softmax's scale."""
        gain = dropout.gain(self.settings.dropout_rate)
        d_scores = weights.values * (drop(d_weights) * gain - self.number("mean"))
        return d_scores, d_scores if weights.slope is None else d_scores * weights.slope


class Table(NamedTuple):
    """Each query's numbers as int32 `bits`, `[batch, heads, numbers, whole blocks]`. The padding sees no key."""

    names: tuple[str, ...]
    bits: jax.Array

    @classmethod
    def of(cls, operands: Arrays) -> "Table":
        batch, length, heads, _ = operands["q"].shape
        numbers: Arrays = {name: operands[name][:, None] for name in ("lower", "diagonal") if name in operands}
        numbers["count"] = jnp.maximum(operands["upper"] - operands["lower"], 0)[:, None]
        numbers |= {name: operands[name] for name in ("seeds", "mean") if name in operands}
        if "statistics" in operands:
            numbers["statistics"] = operands["statistics"] * LOG2_E
        if "slopes" in operands:
            numbers["slopes"] = operands["slopes"][..., None] * LOG2_E
        rows = [jnp.broadcast_to(number, (batch, heads, length)) for number in numbers.values()]
        bits = jnp.stack([jax.lax.bitcast_convert_type(row, jnp.int32) for row in rows], axis=2)
        return cls(tuple(numbers), padded(bits, BLOCK))

    @property
    def per_query(self) -> jax.ShapeDtypeStruct:
        """An output with a float for each column of the table."""
        batch, heads, _, length = self.bits.shape
        return mosaic.floats(batch, heads, length)


def of_held_queries(own: Consumer, settings: AttentionSettings, names: tuple[str, ...]) -> Callable[[Turn], Scores]:
    """What makes each turn's `Scores` where queries are held. Their numbers stay in registers."""
    shape = (WGMMA_M, own.kernel.tile)
    rows = own.ins["table"].at[own.place.batch, own.place.head]
    numbers = {name: _read(rows.at[row, pl.ds(own.first, WGMMA_M)], name, 0) for row, name in enumerate(names)}

    def number(name: str) -> jax.Array:
        return mosaic.spread(numbers[name], 0, shape)

    return lambda turn: Scores(settings, names, number, lambda: mosaic.indices(turn.first, shape, 1), turn.needs_mask)


def of_held_keys(own: Consumer, settings: AttentionSettings, names: tuple[str, ...], turn: Turn) -> Scores:
    """A turn's `Scores` where keys are held. The queries' numbers have arrived in shared memory."""
    shape = (WGMMA_M, own.kernel.tile)

    def number(name: str) -> jax.Array:
        return mosaic.spread(_read(turn.buffer("table").at[names.index(name)], name, 1), 1, shape)

    return Scores(settings, names, number, lambda: mosaic.indices(own.first, shape, 0), turn.needs_mask)


def _read(ref: Ref, name: str, axis: int) -> jax.Array:
    bits = mosaic.load(ref, mosaic.WGMMA.reduce(1 - axis))
    return jax.lax.bitcast_convert_type(bits, jnp.float32) if name in _FLOATS else bits


def vector(value: float) -> jax.Array:
    """The same number for each of a warpgroup's rows."""
    return plgpu.layout_cast(jnp.full(WGMMA_M, value, jnp.float32), mosaic.WGMMA.reduce(1))


def matrices(operands: Arrays) -> Arrays:
    """The operands in shapes that TMA can tile. Usual shapes need no padding.

    Values are never wider than keys, and narrower only beside keys of more than 128 channels.
    """
    of_keys, of_values = (pl.cdiv(operands[name].shape[3], 64) * 64 for name in "kv")
    of_keys = max(of_keys, of_values)
    of_values = max(of_values, min(of_keys, 128))
    channels = {"q": of_keys, "k": of_keys, "v": of_values, "d_out": of_values}
    return {name: padded(operands[name], 8, 1, count) for name, count in channels.items() if name in operands}


def key_bounds(operands: Arrays, settings: AttentionSettings) -> KeyBounds:
    """Only padding and packed sequences, which ask for isolation, make a mask irregular."""
    return KeyBounds(operands["lower"], operands["upper"], is_regular=not settings.isolates)


def like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
