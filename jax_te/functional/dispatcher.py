"""The way of tokens to their experts and back: on one device, or on each of a mesh's with its own tokens."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.backend.layout import Layout, named_in
from jax_te.functional.exchange import Encoding, Exchange, Slices, exchanged
from jax_te.functional.routing import Load, Order, combine, dispatch, gates_by_row
from jax_te.kernels.groups import BLOCK
from jax_te.products.grouped import mode_of_groups
from jax_te.products.product import Needs, Product
from jax_te.products.sharded.grouped import DeviceSizes
from jax_te.products.sharded.per_device import Tree, as_own, from_own
from jax_te.quantization.formats import Role
from jax_te.recipes import PRODUCTS

Route = Callable[[jax.Array, jax.Array | None], tuple[jax.Array, Order, Load]]


class Sent(NamedTuple):
    """The experts' input `rows`, the gate of each, and their groups' `sizes`; and what brings the results back."""

    rows: jax.Array
    gates: jax.Array
    sizes: Tree  # an array, or `DeviceSizes` under a mesh
    order: Order
    slices: Slices | None = None


@dataclasses.dataclass(frozen=True)
class Dispatcher:
    """For all tokens, of this `shape`, on one device."""

    shape: tuple[int, ...]

    def send(
        self, x: jax.Array, logits: jax.Array, real: jax.Array | None, route: Route, _: Product
    ) -> tuple[Sent, Load]:
        gates, order, load = route(logits, real)
        rows = dispatch(x.reshape(-1, x.shape[-1]), order)
        return Sent(rows, gates_by_row(gates, order)[:, None], order.sizes, order), load

    def bring_back(self, rows: jax.Array, sent: Sent, bias: jax.Array | None, _: Product) -> jax.Array:
        return combine(_with_bias(rows, sent.gates, sent.order.sizes, bias), sent.order).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class ShardedDispatcher(Dispatcher):
    """Each device routes its own tokens, in `sent` rows, and has room for `received` rows of its own experts."""

    layout: Layout
    sent: int
    received: int

    @classmethod
    def of(
        cls, shape: tuple[int, ...], experts: int, top_k: int, capacity_factor: float | None
    ) -> "ShardedDispatcher | None":
        """None without a `Layout` that fits."""
        layout = Layout.current()
        if layout is None or layout.mesh.explicit_axes or len(shape) > 3:
            return None
        own = layout.own(shape[:-1])
        if own is None:
            return None
        devices = layout.size(layout.expert)
        if experts % devices:
            raise ValueError(f"The {devices} devices along {layout.expert} cannot share {experts} experts evenly.")
        sent = math.prod(own) * top_k
        most = math.prod(own) * devices * min(top_k, experts // devices)
        wanted = most if capacity_factor is None else math.ceil(capacity_factor * sent / BLOCK) * BLOCK
        return cls(shape, layout, sent, min(wanted, most))

    def send(
        self, x: jax.Array, logits: jax.Array, real: jax.Array | None, route: Route, product: Product
    ) -> tuple[Sent, Load]:
        exchange, scales = self._exchange(product, "input", x.dtype)
        tokens = self.layout.spec(x.ndim - 1)
        rows = jax.P(self.layout.axes)

        def local(
            x: jax.Array, logits: jax.Array, real: jax.Array | None, scales: jax.Array | None
        ) -> tuple[Sent, Load]:
            sent, load = Dispatcher.send(self, x, logits, real, route, product)
            if self.layout.expert:
                sizes = sent.order.sizes
                slices = Slices.to_experts(sizes, self.layout.expert, self.received)
                inputs = exchanged(exchange, False, sent.rows, slices, sizes, scales)
                unencoded = dataclasses.replace(exchange, encoding=None)
                gates = exchanged(unencoded, False, sent.gates, slices, sizes, scales)
                sent = Sent(inputs, gates, slices.arrived(self.layout.expert), sent.order, slices)
            own = as_own((sent.sizes, sent.order, sent.slices))
            return Sent(sent.rows, sent.gates, *own), jax.lax.psum(load, named_in(tokens[-1:]))

        run = self.layout.on_each_device(local, (tokens, tokens, tokens, jax.P()), (rows, jax.P(*tokens[:-1])))
        sent, load = run(x, logits, real, scales)
        return sent._replace(sizes=DeviceSizes(sent.sizes, self.layout, self.layout.expert)), load

    def bring_back(self, rows: jax.Array, sent: Sent, bias: jax.Array | None, product: Product) -> jax.Array:
        exchange, scales = self._exchange(product, "grad_output", rows.dtype)
        if bias is not None:  # its gradient is a sum of the exact ones
            exchange = dataclasses.replace(exchange, encoding=None)
        leading = self.layout.own(self.shape[:-1]) or ()
        spec = jax.P(self.layout.axes)

        def local(
            rows: jax.Array, gates: jax.Array, own: Tree, bias: jax.Array | None, scales: jax.Array | None
        ) -> jax.Array:
            sizes, order, slices = from_own(own)
            rows = _with_bias(rows, gates, sizes, bias)
            if self.layout.expert:
                rows = exchanged(exchange, True, rows, slices, order.sizes, scales)
            return combine(rows, order).reshape(*leading, -1)

        in_specs = spec, spec, spec, jax.P(self.layout.expert or None), jax.P()
        run = self.layout.on_each_device(local, in_specs, self.layout.spec(len(leading)))
        return run(rows, sent.gates, (sent.sizes.sizes, sent.order, sent.slices), bias, scales)

    def _exchange(self, product: Product, role: Role, dtype: jnp.dtype) -> tuple[Exchange, jax.Array | None]:
        mode = mode_of_groups(product, dtype)
        encoding = None
        # An encoding has to foresee the experts' scales. Without a probe, those depend on whether a gradient is taken.
        if all(map(mode.in_fp8, PRODUCTS)) and not mode.distrusts_scales:
            request = mode.request(role, Needs(True, True), dtype)
            # Each device measures an unset delayed scale from the rows that reach it.
            across = self.layout.expert if mode.is_delayed else self.layout.axes
            if not request.format.has_two_levels:  # NVFP4's two forms are both made from the exact rows
                encoding = Encoding(request.format, request.column, across)
        scales = jax.lax.stop_gradient(mode.scales(product.state))
        return Exchange(self.layout.expert, self.sent, self.received, encoding), scales


def _with_bias(rows: jax.Array, gates: jax.Array, sizes: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return rows
    biases = jnp.repeat(bias.astype(jnp.float32), sizes, axis=0, total_repeat_length=len(rows))
    return rows + (gates * biases).astype(rows.dtype)
