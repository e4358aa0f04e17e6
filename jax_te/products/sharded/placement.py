"""How dense products lie on a mesh whose axes have known names, and what one device then does to multiply.

Under tensor parallelism a first product is cut by its columns and a last one by its rows. Activations are gathered
after they are quantized, and partial sums are scattered along the sequence.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend import explicit_axes
from jax_te.backend.layout import Axes, Layout, named_in
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.groups import BLOCK
from jax_te.kernels.heads import Heads
from jax_te.kernels.matmul import evaluate
from jax_te.kernels.pending import PendingMatmul
from jax_te.kernels.steps import AddBias, Norm, Steps
from jax_te.products.product import Mode, Needs, Pass, Product
from jax_te.products.sharded.per_device import DeviceMode, Tree, spec_along
from jax_te.quantization.formats import Role
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.recipes import PRODUCTS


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
        """How the weight `[in, out]` arrives on the devices."""
        if self.axis is None:
            return jax.P()
        return jax.P(self.axes) if self._arrives_by_rows else jax.P(None, self.axes)

    @property
    def _arrives_by_rows(self) -> bool:
        return self.is_traded or self.axis == 0

    def spec_of(self, weight: QuantizedTensor | None, transposed: bool) -> Tree:
        """`spec` for an FP8 form of the weight."""
        if weight is None or self.axis is None:
            return jax.P()
        rows, columns = (1, 0) if transposed else (0, 1)
        specs = spec_along(weight, rows if self._arrives_by_rows else columns, self.axes)
        return dataclasses.replace(specs, scale_inv=jax.P()) if self.is_traded else specs

    def own_weight(self, weight: QuantizedTensor, transposed: bool) -> QuantizedTensor:
        """On a device: the share of the weight that it multiplies by, from the share that has arrived."""
        if not self.is_traded:
            return weight
        rows, columns = (1, 0) if transposed else (0, 1)
        data = jax.lax.all_to_all(self._by_device(weight.data, columns), self.axes, columns, rows, tiled=True)
        scale_inv = weight.scale_inv
        if weight.block is not None and scale_inv.shape[columns] > 1:
            scale_inv = self._own_share(scale_inv, columns)
        return QuantizedTensor(data, scale_inv, weight.block)

    def own_bias(self, bias: jax.Array | None) -> jax.Array | None:
        """On a device: the bias of its columns."""
        if bias is None or self.axis != 1:
            return bias
        return self._own_share(bias, 0)

    def _own_share(self, array: jax.Array, axis: int) -> jax.Array:
        share = array.shape[axis] // jax.lax.axis_size(self.axes)
        ordered = self._by_device(array, axis)
        return jax.lax.dynamic_slice_in_dim(ordered, share * jax.lax.axis_index(self.axes), share, axis)

    def weight_gradient(self, own: Tree) -> Tree:
        """On a device: from the gradient of `own_weight`, that of the share that had arrived."""
        if own is None or not self.is_traded:
            return own
        return self._by_part(jax.lax.all_to_all(own, self.axes, 0, 1, tiled=True))

    def bias_gradient(self, own: jax.Array | None) -> jax.Array | None:
        """On a device: the gradient of the whole bias, with zeros for the other devices' columns."""
        if own is None or self.axis != 1:
            return own
        is_own = jnp.arange(jax.lax.axis_size(self.axes))[:, None] == jax.lax.axis_index(self.axes)
        return self._by_part(jnp.where(is_own, own[None], 0).ravel())

    def _by_device(self, array: jax.Array, axis: int) -> jax.Array:
        """Reorder the columns along `axis`, so that each device's shares of all parts lie together."""
        shape = (*array.shape[:axis], jax.lax.axis_size(self.axes), -1, *array.shape[axis + 1 :])
        parts = jax.lax.split(array, [width * array.shape[axis] // sum(self.widths) for width in self.widths], axis)
        return jnp.concatenate([part.reshape(shape) for part in parts], axis + 1).reshape(array.shape)

    def _by_part(self, array: jax.Array) -> jax.Array:
        """The inverse of `_by_device`, along the last axis."""
        devices = jax.lax.axis_size(self.axes)
        leading = array.shape[:-1]
        shares = [width // devices for width in self.widths]
        parts = jax.lax.split(array.reshape(*leading, devices, -1), shares, array.ndim)
        return jnp.concatenate([part.reshape(*leading, -1) for part in parts], axis=-1)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where the tokens of these `leading` axes lie, and how each product's weight is cut."""

    layout: Layout
    leading: tuple[int, ...]
    cuts: tuple[Cut, ...]

    @property
    def takes_cut_features(self) -> bool:
        """Whether the input lies inside a block, where the tensor axis cuts the features and not the tokens."""
        return self.cuts[0].axis == 0

    @property
    def gives_cut_features(self) -> bool:
        """The same for the result."""
        return self.cuts[-1].axis == 1

    @property
    def input_spec(self) -> jax.P:
        return self._activation_spec(self.takes_cut_features)

    @property
    def result_spec(self) -> jax.P:
        return self._activation_spec(self.gives_cut_features)

    def _activation_spec(self, has_cut_features: bool) -> jax.P:
        features = self.layout.tensor if has_cut_features else ()
        return self.layout.spec(len(self.leading), features, gathered=has_cut_features)

    def own(self, gathered: bool = False) -> tuple[int, ...]:
        """The leading axes of one device's tokens, before or after they are `gathered` along the tensor axis."""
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
        if mode.measures or mode.block_length not in (1, BLOCK) or not all(map(mode.in_fp8, PRODUCTS)):
            return None
    if any(op.params and type(op.step) not in (Norm, AddBias, Dropout, Heads) for each in steps for op in each):
        return None
    if all(product.tensor_cut == "tokens" for product in products):
        layout = layout.without_tensor_parallelism()
    if not layout.tensor:
        return Placement(layout, x.shape[:-1], (Cut(),) * len(products))
    cuts = _cuts(steps, products, layout)
    devices = layout.size(layout.tensor)
    if cuts is None or products[0].weight.shape[0] % devices:
        return None
    placement = Placement(layout, x.shape[:-1], cuts)
    block = max(mode.block_length for mode in modes)
    is_even = not any(width % (block * devices) for cut in cuts for width in cut.widths)
    tokens_in_a_run = math.prod(placement.own()) // placement.runs
    return placement if is_even and tokens_in_a_run % block == 0 else None


def _cuts(steps: Sequence[Steps], products: Sequence[Product], layout: Layout) -> tuple[Cut, ...] | None:
    """None unless the weights are known to be stored along the tensor axis, and form a block or one end of it."""
    axes = layout.tensor
    stored = [_stored_along(product, axes) for product in products]
    if None in stored:
        return None
    last = Cut(axes, 0, products[-1].weight.shape[:1])

    def first(widths: tuple[int, ...]) -> Cut:
        return Cut(axes, 1, widths, is_traded=len(widths) > 1 or stored[0] == 0)

    match [[op.step for op in each] for each in steps]:
        case [[], []] if products[0].ends_a_block:
            return (last,)
        case [_, []] if products[0].tensor_cut == "columns":
            return (first(products[0].weight.shape[1:]),)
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
    """The mode of one product on one device, which adds the collectives of tensor parallelism."""

    placement: Placement
    cut: Cut

    def request(self, role: Role, needs: Needs, dtype: DTypeLike) -> Request:
        layout = self.placement.layout
        is_inside = self.cut.axis == (0 if role == "input" else 1)
        shared: tuple[Axes, Axes]
        if self.is_delayed and not (self.measures_rows and role == "grad_output"):
            # An unset scale is measured by the devices that gather the FP8 tensor, so the others add no collective.
            shared = (() if is_inside else self.cut.axes, ())
        elif is_inside:
            shared = (*layout.batch, *layout.context), layout.tensor
        else:
            shared = layout.axes, ()
        return dataclasses.replace(super().request(role, needs, dtype), shared=shared)

    def multiply(
        self,
        which: Pass,
        a: Operand,
        b: Operand,
        dtype: DTypeLike,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
    ) -> PendingMatmul | jax.Array:
        if self.cut.axis is None:
            return super().multiply(which, a, b, dtype, bias, addend)
        by_columns = self.cut.axis == 1
        # The operand outside the block has a share of the tokens, and the one inside a share of the features.
        outside: Role = "input" if by_columns else "grad_output"
        if which == "wgrad" and by_columns:
            return super().multiply(which, self._of_all_tokens(a, outside), b, dtype)
        if which == "wgrad":
            return super().multiply(which, a, self._of_all_tokens(b, outside), dtype)
        enters_the_block = by_columns == (which == "fprop")
        if enters_the_block:
            a = self.gathered(a, "rowwise", outside, 0, self.cut.axes, self.placement.runs)
            return super().multiply(which, a, b, dtype, bias, addend)
        y = self._scattered(evaluate(super().multiply(which, a, b, dtype)))
        for term in (bias, addend):
            if term is not None:
                y += jnp.broadcast_to(term, y.shape)
        return y.astype(dtype)

    def _scattered(self, partial_sums: jax.Array) -> jax.Array:
        """The float32 sum over the devices, for this device's tokens."""
        features = partial_sums.shape[1]
        in_runs = partial_sums.reshape(self.placement.runs, -1, features)
        y = jax.lax.psum_scatter(in_runs, self.cut.axes, scatter_dimension=1, tiled=True)
        return y.reshape(-1, features).astype(jnp.float32)

    def _of_all_tokens(self, operand: Operand, role: Role) -> Operand:
        own = operand.trimmed(math.prod(self.placement.own()))
        return self.gathered(own, "columnwise", role, 1, self.cut.axes, self.placement.runs)
