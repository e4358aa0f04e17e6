"""Expert parallelism: rows go to their experts' devices as FP8, and their results come back."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.backend.layout import Axes
from jax_te.quantization import floats
from jax_te.quantization.formats import NumberFormat
from jax_te.quantization.quantizer import delayed_or_measured, quantize, saturating_cast
from jax_te.quantization.tensor import QuantizedTensor


class Slices(NamedTuple):
    """Runs of rows that move. Each field is `[source device, target device, experts of one device]`."""

    starts: jax.Array
    places: jax.Array
    sizes: jax.Array

    @classmethod
    def to_experts(cls, sizes: jax.Array, axes: Axes, capacity: int) -> "Slices":
        """For a device's rows, which are sorted by expert. They arrive so too; those beyond `capacity` stay behind."""
        every = jax.lax.all_gather(sizes, axes)
        shape = (len(every), len(every), -1)
        starts, every = (jnp.cumsum(every, 1) - every).reshape(shape), every.reshape(shape)
        arriving = every.transpose(1, 2, 0)
        ends = jnp.cumsum(arriving.reshape(len(every), -1), 1).reshape(arriving.shape)
        places = jnp.minimum(ends - arriving, capacity).transpose(2, 0, 1)
        return cls(starts, places, jnp.minimum(every, capacity - places))

    def back(self) -> "Slices":
        return Slices(*(each.swapaxes(0, 1) for each in (self.places, self.starts, self.sizes)))

    def arrived(self, axes: Axes) -> jax.Array:
        """How many rows each of this device's experts gets."""
        return self.sizes[:, jax.lax.axis_index(axes)].sum(0)


def move(rows: jax.Array, slices: Slices, axes: Axes, count: int) -> jax.Array:
    """The `count` rows that a device has afterwards, with zeros where none arrived."""
    device = jax.lax.axis_index(axes)
    places, sizes = slices.places[:, device].ravel(), slices.sizes[:, device].ravel()
    if getattr(jax.sharding.get_abstract_mesh().abstract_device, "device_kind", None) != "cpu":
        starts, targets, sent = (each[device].ravel() for each in slices)
        zeros = jnp.zeros((count, *rows.shape[1:]), rows.dtype)
        return jax.lax.ragged_all_to_all(rows, zeros, starts, sent, targets, sizes, axis_name=axes)
    # XLA has no ragged exchange on a CPU, so there each device picks its rows from all.
    every, offsets = jax.lax.all_gather(rows, axes, tiled=True), jnp.arange(count)[:, None] - places[None]
    starts = slices.starts[:, device] + len(rows) * jnp.arange(len(slices.starts))[:, None]
    sources = jnp.where((offsets >= 0) & (offsets < sizes[None]), starts.reshape(1, -1) + offsets, len(every))
    return every.at[sources.min(1)].get(mode="fill", fill_value=0)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """FP8 for the way, from which the experts' cast makes just what it would have made of the rows themselves.

    Rows are rounded as that cast will round them, and each keeps its largest value exactly, so that no amax changes.

    Attributes:
      number_format: That of the cast.
      column: The place of its scale among delayed ones.
      across: The mesh axes whose tokens the cast measures together, where it has no scale.
    """

    number_format: NumberFormat
    column: int
    across: Axes

    def encode(self, rows: jax.Array, sizes: jax.Array, scales: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The bytes, and for each row its largest value, the place of that, and its scales."""
        place = jnp.argmax(floats.magnitude_bits(rows), axis=1, keepdims=True)
        peak = jnp.take_along_axis(rows, place, axis=1).astype(jnp.float32)
        if self.number_format.block is None:
            scale = self._scale_of_each_row(peak[:, 0], sizes, scales)[:, None]
            encoded = QuantizedTensor(saturating_cast(rows, scale, self.number_format.dtype), floats.divide(1.0, scale))
        else:
            encoded = quantize(rows, dataclasses.replace(self.number_format, block=(1, self.number_format.block[1])))
        return encoded.data, jnp.concatenate([peak, place.astype(jnp.float32), encoded.scale_inv], axis=1)

    def _scale_of_each_row(self, peaks: jax.Array, sizes: jax.Array, scales: jax.Array | None) -> jax.Array:
        """The one scale of the expert that the row goes to."""
        expert = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(peaks)), "right", method="compare_all")
        scale = None if scales is None else scales[:, self.column]
        if scale is None or self.number_format.measures_unset:
            bits = jnp.zeros_like(sizes).at[expert].max(floats.magnitude_bits(peaks), mode="drop")
            amax = floats.largest_across(floats.from_bits(bits), self.across)
            scale = delayed_or_measured(self.number_format, scale, amax)
        return scale.at[expert].get(mode="clip")

    def decode(self, data: jax.Array, numbers: jax.Array, dtype: jnp.dtype) -> jax.Array:
        block = (1, self.number_format.block_length)  # a row with one scale broadcasts, whatever its block says
        rows = QuantizedTensor(data, numbers[:, 2:], block).dequantize()
        peak, place = numbers[:, :1], numbers[:, 1:2]
        rows = jnp.clip(rows, -jnp.abs(peak), jnp.abs(peak))  # another value may have been rounded up past it
        return jnp.where(jnp.arange(data.shape[1])[None] == place, peak, rows).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Between the `sent` rows of a device's tokens and the `received` rows of its experts, along the mesh's `axes`.

    Rows on their way to the experts are encoded, if there is an `encoding`: inputs, and the gradients of results.
    """

    axes: Axes
    sent: int
    received: int
    encoding: Encoding | None = None

    def there(self, rows: jax.Array, slices: Slices, sizes: jax.Array, scales: jax.Array | None) -> jax.Array:
        if self.encoding is None:
            return move(rows, slices, self.axes, self.received)
        parts = self.encoding.encode(rows, sizes, scales)
        data, numbers = (move(part, slices, self.axes, self.received) for part in parts)
        return self.encoding.decode(data, numbers, rows.dtype)

    def back(self, rows: jax.Array, slices: Slices) -> jax.Array:
        return move(rows, slices.back(), self.axes, self.sent)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def exchanged(
    exchange: Exchange, is_return: bool, rows: jax.Array, slices: Slices, sizes: jax.Array, scales: jax.Array | None
) -> jax.Array:
    """`rows` on the other side. `sizes` counts the rows of each expert, and `scales` are the experts' delayed ones."""
    if is_return:
        return exchange.back(rows, slices)
    return exchange.there(rows, slices, sizes, scales)


exchanged.defvjp(
    lambda exchange, is_return, rows, *route: (exchanged(exchange, is_return, rows, *route), route),
    lambda exchange, is_return, route, dy: (exchanged(exchange, not is_return, dy, *route), *[None] * len(route)),
)
