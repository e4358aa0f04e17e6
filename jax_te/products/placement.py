"""How dense products lie on a mesh whose axes have known names, and what one device then does to multiply.

Under tensor parallelism a first product is cut by its columns and a last one by its rows. Activations are gathered
after they are quantized, and partial sums are scattered along the sequence.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend import explicit_axes
from jax_te.backend.layout import Axes, Layout, named_in
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.groups import BLOCK
from jax_te.kernels.heads import Heads
from jax_te.kernels.matmul import evaluate
from jax_te.kernels.steps import AddBias, Norm, Steps
from jax_te.products.per_device import DeviceMode, spec_along
from jax_te.products.product import Mode, Needs, Product
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.quantizer import QuantizedTensor, Role
from jax_te.recipes import PRODUCTS, Float8BlockScaling, MXFP8BlockScaling


@dataclasses.dataclass(frozen=True)
class Cut:
    """How the devices along `axes` share a weight: along its `axis`, where each gets a share of every one of `widths`.

    The columns of several parts, such as a gate's halves, are then no single range. So such a weight `is_traded`: it
    arrives cut by its rows, and the devices trade those for columns, as FP8. Its gradient goes the opposite way.
    """

    axes: Axes = ()
    axis: int | None = None
    widths: tuple[int, ...] = ()
    is_traded: bool = False

    @property
    def spec(self) -> jax.P:
        return jax.P() if self.axis is None else jax.P(*[None] * (0 if self.is_traded else self.axis), self.axes)

    def spec_of(self, q: QuantizedTensor | None, transposed: bool) -> Any:
        if q is None or self.axis is None:
            return jax.P()
        specs = spec_along(q, abs(len(self.spec) - 1 - int(transposed)), self.axes)
        return dataclasses.replace(specs, scale_inv=jax.P()) if self.is_traded else specs

    def own_weight(self, q: QuantizedTensor | None, transposed: bool) -> QuantizedTensor | None:
        """On a device: from what `spec_of` brings there, what it multiplies by."""
        if q is None or not self.is_traded:
            return q
        rows, columns = (1, 0) if transposed else (0, 1)
        data = jax.lax.all_to_all(self._by_device(q.data, columns), self.axes, columns, rows, tiled=True)
        has_own_scales = q.block is not None and q.scale_inv.shape[columns] > 1
        return QuantizedTensor(data, self.own_columns(q.scale_inv, columns) if has_own_scales else q.scale_inv, q.block)

    def own_columns(self, array: Any, axis: int = 0) -> Any:
        """On a device: its share of something that every column has."""
        if array is None or self.axis != 1:
            return array
        share = array.shape[axis] // jax.lax.axis_size(self.axes)
        return jax.lax.dynamic_slice_in_dim(
            self._by_device(array, axis), share * jax.lax.axis_index(self.axes), share, axis
        )

    def weight_gradient(self, own: Any) -> Any:
        if own is None or not self.is_traded:
            return own
        return self._by_part(jax.lax.all_to_all(own, self.axes, 0, 1, tiled=True))

    def bias_gradient(self, own: Any) -> Any:
        """With zeros for the other devices' columns."""
        if own is None or self.axis != 1:
            return own
        is_own = jnp.arange(jax.lax.axis_size(self.axes))[:, None] == jax.lax.axis_index(self.axes)
        return self._by_part(jnp.where(is_own, own[None], 0).ravel())

    def _by_device(self, array: jax.Array, axis: int) -> jax.Array:
        shape = (*array.shape[:axis], jax.lax.axis_size(self.axes), -1, *array.shape[axis + 1 :])
        parts = jax.lax.split(array, [width * array.shape[axis] // sum(self.widths) for width in self.widths], axis)
        return jnp.concatenate([part.reshape(shape) for part in parts], axis + 1).reshape(array.shape)

    def _by_part(self, array: jax.Array) -> jax.Array:
        devices, leading = jax.lax.axis_size(self.axes), array.shape[:-1]
        shares = [width // devices for width in self.widths]
        parts = jax.lax.split(array.reshape(*leading, devices, -1), shares, array.ndim)
        return jnp.concatenate([part.reshape(*leading, -1) for part in parts], axis=-1)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where the tokens of these `leading` axes lie, and how each product's weight is cut."""

    layout: Layout
    leading: tuple[int, ...]
    cuts: tuple[Cut, ...]

    def own(self, gathered: bool = False) -> tuple[int, ...]:
        shape = self.layout.own(self.leading, gathered)
        assert shape is not None
        return shape

    @property
    def runs(self) -> int:
        """How many separate stretches of the gathered tokens a device holds."""
        return self.own()[0] if len(self.leading) > 1 and self.layout.sequence_axis else 1


def placement_for(
    x: jax.Array, steps: Sequence[Steps], products: Sequence[Product], modes: Sequence[Mode]
) -> Placement | None:
    """`steps` has those before the first product, and those after each. None leaves the layout to XLA."""
    layout = Layout.current()
    if layout is None or layout.own(x.shape[:-1]) is None or any(product.weight.ndim != 2 for product in products):
        return None
    for mode in modes:
        if mode.measures or isinstance(mode.recipe, MXFP8BlockScaling) or not all(map(mode.in_fp8, PRODUCTS)):
            return None
    if any(op.params and type(op.step) not in (Norm, AddBias, Dropout, Heads) for each in steps for op in each):
        return None
    if not layout.tensor:
        return Placement(layout, x.shape[:-1], (Cut(),) * len(products))
    cuts, devices = _cuts(steps, products, layout), layout.size(layout.tensor)
    if cuts is None or products[0].weight.shape[0] % devices:
        return None
    placement = Placement(layout, x.shape[:-1], cuts)
    block = BLOCK if any(isinstance(mode.recipe, Float8BlockScaling) for mode in modes) else 1
    is_even = not any(width % (block * devices) for cut in cuts for width in cut.widths)
    return placement if is_even and math.prod(placement.own()) // placement.runs % block == 0 else None


def _cuts(steps: Sequence[Steps], products: Sequence[Product], layout: Layout) -> tuple[Cut, ...] | None:
    """None unless the weights are known to be stored along the tensor axis, and form a block or one end of it."""
    axes, stored = layout.tensor, [_stored_along(product, layout.tensor) for product in products]
    if None in stored:
        return None
    last = Cut(axes, 0, products[-1].weight.shape[:1])

    def first(widths: tuple[int, ...]) -> Cut:
        return Cut(axes, 1, widths, is_traded=len(widths) > 1 or stored[0] == 0)

    match [[op.step for op in each] for each in steps]:
        case [[], []] if products[0].ends_a_block:
            return (last,)
        case [_, [Heads() as heads]] if heads.keys % layout.size(axes) == 0:
            return (first(heads.widths),)
        case [_, [activation], []] if parts := getattr(activation, "parts", 0):
            return first((products[0].weight.shape[1] // parts,) * parts), last
    return None


def _stored_along(product: Product, axes: Axes) -> int | None:
    """The weight's axis that these cut. In a type, an axis beside others is taken to be for FSDP, whatever its name."""
    annotated = (axis for axis, entry in enumerate(product.spec) if set(axes) <= set(named_in([entry])))
    typed = (axis for axis, entry in enumerate(explicit_axes.spec_of(product.weight)) if named_in([entry]) == axes)
    return next(annotated, next(typed, None))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokensMode(DeviceMode):
    placement: Placement
    cut: Cut

    def request(self, role: Role, needs: Needs, dtype: DTypeLike) -> Request:
        layout = self.placement.layout
        is_inside = self.cut.axis == (0 if role == "input" else 1)
        shared: tuple[Axes, Axes]
        if self.is_delayed:
            # An unset scale is measured by the devices that gather the FP8 tensor, so the others add no collective.
            shared = (() if is_inside else self.cut.axes, ())
        elif is_inside:
            shared = (*layout.batch, *layout.context), layout.tensor
        else:
            shared = layout.axes, ()
        return dataclasses.replace(super().request(role, needs, dtype), shared=shared)

    def multiply(
        self, which: str, a: Operand, b: Operand, dtype: DTypeLike, bias: Any = None, addend: Any = None
    ) -> Any:
        if self.cut.axis is None:
            return super().multiply(which, a, b, dtype, bias, addend)
        by_columns = self.cut.axis == 1
        if which == "wgrad":
            a, b = (self._of_all_tokens(a, "input"), b) if by_columns else (a, self._of_all_tokens(b, "grad_output"))
            return super().multiply(which, a, b, dtype)
        if by_columns == (which == "fprop"):
            a = self.gathered(a, "rowwise", "input" if by_columns else "grad_output", 0, *self._devices)
            return super().multiply(which, a, b, dtype, bias, addend)
        partial = evaluate(super().multiply(which, a, b, dtype))
        axes, runs = self._devices
        y = jax.lax.psum_scatter(partial.reshape(runs, -1, partial.shape[1]), axes, scatter_dimension=1, tiled=True)
        y = y.reshape(-1, y.shape[2]).astype(jnp.float32)
        return sum((jnp.broadcast_to(term, y.shape) for term in (bias, addend) if term is not None), y).astype(dtype)

    @property
    def _devices(self) -> tuple[Any, int]:
        return self.placement.layout.tensor, self.placement.runs

    def _of_all_tokens(self, operand: Operand, role: Role) -> Operand:
        return self.gathered(operand.trimmed(math.prod(self.placement.own())), "columnwise", role, 1, *self._devices)
