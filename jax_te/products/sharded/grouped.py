"""Grouped products under a mesh whose axes have known names: each device multiplies its own rows."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend.layout import Axes, Layout, dividing, expert_spec, named_in
from jax_te.kernels.groups import Groups, running_total
from jax_te.products.grouped_rule import GroupedOperands, GroupedRule, GroupedSaved
from jax_te.products.product import FORMS_OF, CachedWeight, Mode, Needs, Observation, Pass, Weight
from jax_te.products.sharded.per_device import DeviceMode, Tree, as_own, from_own, reported
from jax_te.products.vjp import Residual, Rule, instantiated
from jax_te.products.weight_casts import quantize_weight
from jax_te.quantization import floats
from jax_te.quantization.formats import Role
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import UNSEEN, ScalingState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceSizes:
    """The groups of each device's equal share of the rows, `[devices, groups]`.

    Along the mesh axes in `experts`, the devices hold different groups. Along the others they hold the same ones.
    """

    sizes: jax.Array
    layout: Layout = dataclasses.field(metadata={"static": True})
    experts: Axes = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of(cls, sizes: jax.Array, rows: int, layout: Layout) -> "DeviceSizes":
        """From the `Groups.size` of groups that run through all `rows`."""
        devices = layout.size(layout.axes)
        ends = running_total(sizes)[None]
        first = jnp.arange(devices)[:, None] * (rows // devices)
        last = first + rows // devices
        return cls(jnp.clip(ends, first, last) - jnp.clip(ends - sizes[None], first, last), layout)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ExpertsMode(DeviceMode):
    """`sharers` are the mesh axes with the same experts, and `cuts` those that cut a weight's rows and columns.

    A device holds `rows` of each weight.
    """

    sharers: Axes
    cuts: tuple[Axes, Axes]
    rows: int

    @classmethod
    def on_mesh(cls, mode: Mode, weight: Weight, layout: Layout, experts: Axes) -> tuple["_ExpertsMode", jax.P]:
        """The mode, and the spec of the weights. Along `experts` the devices hold different ones."""
        sides = tuple(expert_spec(weight.shape, mode.block_length))[1:]
        if isinstance(weight, QuantizedTensor):
            sides = (None, None)
        sharers = tuple(name for name in layout.axes if name not in experts)
        cuts = named_in(sides[:1]), named_in(sides[1:])
        own = cls(**vars(mode), sharers=sharers, cuts=cuts, rows=weight.shape[1] // layout.size(cuts[0]))
        return own, jax.P(experts or None, *sides) if any(sides) else jax.P(experts or None)

    def request(self, role: Role, needs: Needs, dtype: DTypeLike) -> Request:
        # A device's rows never leave it as FP8, so it measures an unset scale by itself, with no collective.
        across_rows = () if self.is_delayed else self.sharers
        shared = self.cuts if role == "weight" else (across_rows, ())
        return dataclasses.replace(super().request(role, needs, dtype), shared=shared)

    def whole(self, weight: Operand, which: Pass) -> Operand:
        """The form of the weights that "fprop" or "dgrad" takes, gathered. Frozen and cached forms arrive whole."""
        if self.in_fp8(which):
            return weight if self.weight_is_fp8 else self.whole_fp8(weight, which)
        side, axes = self._cut
        if not axes:
            return weight
        return Operand(plain=jax.lax.all_gather(weight.plain, axes, axis=1 + side, tiled=True))

    def whole_fp8(self, weight: Operand, which: Pass) -> Operand:
        side, axes = self._cut
        if not axes:
            return weight
        _, form = FORMS_OF[which]
        axis = 1 + side if form == "rowwise" else 2 - side
        return self.gathered(weight.trimmed(self.rows), form, "weight", axis, axes)

    @property
    def _cut(self) -> tuple[int, Axes]:
        """The side of a weight that is cut, 0 for its rows or 1 for its columns, and the mesh axes that cut it."""
        return (0, self.cuts[0]) if self.cuts[0] else (1, self.cuts[1])


@dataclasses.dataclass(frozen=True)
class _DeviceRule(GroupedRule):
    """The grouped rule of one device, which gathers the weights of which it holds a part."""

    modes: tuple[_ExpertsMode]

    def multiply(
        self, which: Pass, a: Operand, b: Operand, groups: Groups, dtype: jnp.dtype, bias: jax.Array | None = None
    ) -> jax.Array:
        if which != "wgrad":
            b = self.modes[0].whole(b, which)
        return super().multiply(which, a, b, groups, dtype, bias)


class _Kept(NamedTuple):
    """What each device's own rule leaves for its backward pass, beside the FP8 operands."""

    saved: GroupedSaved
    seen: tuple[Observation, Observation]  # of the input and the weights, for a float16 overflow and for a seed


_Own = tuple[Operand, Operand, _Kept]  # each device's input, its weights, and the rest


@dataclasses.dataclass(frozen=True)
class ShardedGroupedRule(Rule[GroupedOperands, jax.Array, _Kept]):
    """A `GroupedRule` on each device. The sizes among its operands are those of `DeviceSizes`."""

    local: _DeviceRule
    layout: Layout
    weight_spec: jax.P
    rereads_cache: bool  # whether dgrad takes the cached weights, so that the forward pass keeps no copy of them

    @classmethod
    def of(cls, rule: GroupedRule, weight: Weight, sizes: DeviceSizes) -> "ShardedGroupedRule":
        (mode,) = rule.modes
        device_mode, spec = _ExpertsMode.on_mesh(mode, weight, sizes.layout, sizes.experts)
        local = _DeviceRule((device_mode,), rule.dtype, rule.input_dtype, rule.weight_dtype)
        rereads_cache = mode.weight_is_fp8 and mode.in_fp8("dgrad") and not isinstance(weight, QuantizedTensor)
        return cls(rule.modes, local, sizes.layout, spec, rereads_cache)

    def needs(self, operands: GroupedOperands) -> Sequence[Needs]:
        return self.local.needs(operands)

    def forward(
        self, operands: GroupedOperands, states: Sequence[ScalingState], needs: Sequence[Needs]
    ) -> tuple[jax.Array, list[Residual], _Kept]:
        y, seen, (x, weight, kept) = _forward(self, tuple(needs), operands, self.modes[0].scales(states[0]))
        if self.rereads_cache:
            assert operands.cached is not None
            weight = Operand(operands.cached.rowwise)
        return y, [Residual(x, weight, seen, ((y,), (y,)))], kept

    def backward(
        self,
        saved: _Kept,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: jax.Array,
    ) -> tuple[GroupedOperands, list[Observation]]:
        (residual,) = residuals
        own = residual.x, residual.weight, saved
        scales = self.modes[0].scales(states[0])
        gradients, seen = _backward(self, tuple(needs), instantiated(cotangents, ()), own, scales)
        return GroupedOperands._make((*gradients, None, None)), [seen]

    @property
    def specs(self) -> tuple[jax.P, jax.P, jax.P]:
        """The specs of the rows, of the weights, and of whatever else each expert has."""
        return jax.P(self.layout.axes), self.weight_spec, jax.P(self.weight_spec[0])

    def of_all_experts(self, seen: Observation) -> Observation:
        """On a device: its experts' amaxes in their places among all."""
        (mode,) = self.modes
        experts = named_in(self.weight_spec[:1])
        if mode.reports and experts:
            assert seen.amax is not None
            bits = floats.to_bits(seen.amax).max(-1, keepdims=True)
            is_own = jnp.arange(self.layout.size(experts))[:, None, None] == jax.lax.axis_index(experts)
            seen = Observation(floats.from_bits(jnp.where(is_own, bits[None], UNSEEN).reshape(-1, 1)))
        return reported(mode, seen, self.layout.axes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(
    rule: ShardedGroupedRule, needs: Sequence[Needs], operands: GroupedOperands, scales: jax.Array | None
) -> tuple[jax.Array, tuple[Observation, Observation], _Own]:
    """The result, what the product saw of its input and its weights, and what the devices keep."""

    def on_one_device(operands: GroupedOperands, scales: Tree) -> Tree:
        y, (residual,), saved = rule.local.forward(operands._replace(sizes=operands.sizes[0]), [scales], needs)
        of_x, of_weight = residual.observations
        amax = of_x.amax if rule.modes[0].is_float16 else None
        kept = _Kept(saved, (Observation(amax, checksum=of_x.checksum), Observation(checksum=of_weight.checksum)))
        reports = tuple(map(rule.of_all_experts, residual.observations))
        return y, reports, as_own((residual.x, residual.weight, kept))

    rows, weights, experts = rule.specs
    in_specs = GroupedOperands._make((rows, weights, experts, experts, rows)), experts
    return rule.layout.on_each_device(on_one_device, in_specs, (rows, jax.P(), rows))(operands, scales)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(
    rule: ShardedGroupedRule, needs: Sequence[Needs], dy: jax.Array, own: _Own, scales: jax.Array | None
) -> tuple[tuple[jax.Array | None, ...], Observation]:
    """The gradients of the input, the weights and the biases, and what the product saw of its output's gradient."""

    def on_one_device(dy: jax.Array, own: _Own, scales: Tree) -> Tree:
        x, weight, kept = from_own(own)
        if rule.rereads_cache:
            _, weight, _ = own
        residual = Residual(x, weight, kept.seen)
        gradients, (observed,) = rule.local.backward(kept.saved, [residual], [scales], needs, dy)
        of_weight = gradients.weight
        for side, axes in enumerate(rule.local.modes[0].cuts):
            if axes and of_weight is not None:
                of_weight = jax.lax.psum_scatter(of_weight, axes, scatter_dimension=1 + side, tiled=True)
        summed = rule.layout.summed((gradients.x, of_weight, gradients.bias), rule.specs)
        return summed, rule.of_all_experts(observed)

    rows, _, experts = rule.specs
    in_specs = rows, (rows, experts if rule.rereads_cache else rows, rows), experts
    return rule.layout.on_each_device(on_one_device, in_specs, (rule.specs, jax.P()))(dy, own, scales)


def whole_copies(mode: Mode, weights: jax.Array, state: ScalingState, layout: Layout) -> CachedWeight | None:
    """`quantize_weight` of each expert, where it lies. Each device then gathers the copies of its own experts."""
    own, spec = _ExpertsMode.on_mesh(mode, weights, layout, dividing(len(weights), layout.expert))

    def on_one_device(weights: jax.Array, state: ScalingState) -> CachedWeight | None:
        cached = jax.vmap(functools.partial(quantize_weight, shared=own.cuts))(weights, state)
        if cached is None:
            return None
        parts = cached.operand
        amax = None if parts.amax is None else floats.largest_across(parts.amax, own.sharers)
        forms = own.whole_fp8(parts, "dgrad").rowwise, own.whole_fp8(parts, "fprop").columnwise
        return CachedWeight(Operand(*forms, amax=amax), cached.recipe)

    return layout.on_each_device(on_one_device, (spec, jax.P(spec[0])), jax.P(spec[0]))(weights, state)
