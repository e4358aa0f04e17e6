"""Grouped products under a mesh whose axes have known names: each device multiplies its own rows."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend.layout import Axes, Layout, dividing, expert_spec, named_in
from jax_te.kernels.groups import BLOCK, Groups, running_total
from jax_te.products.per_device import DeviceMode, as_own, from_own, reported
from jax_te.products.product import CachedWeight, Mode, Needs, Observation, Weight, quantize_weight
from jax_te.products.vjp import Residual, Rule, instantiated
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.quantizer import QuantizedTensor, Role
from jax_te.recipes import Float8BlockScaling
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
        ends, first = running_total(sizes)[None], jnp.arange(devices)[:, None] * (rows // devices)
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
        has_blocks = isinstance(mode.recipe, Float8BlockScaling)
        sides = tuple(expert_spec(weight.shape, BLOCK if has_blocks else 1))[1:]
        sides = (None, None) if isinstance(weight, QuantizedTensor) else sides
        sharers = tuple(name for name in layout.axes if name not in experts)
        cuts = named_in(sides[:1]), named_in(sides[1:])
        own = cls(**vars(mode), sharers=sharers, cuts=cuts, rows=weight.shape[1] // layout.size(cuts[0]))
        return own, jax.P(experts or None, *sides) if any(sides) else jax.P(experts or None)

    def request(self, role: Role, needs: Needs, dtype: DTypeLike) -> Request:
        # A device's rows never leave it as FP8, so it measures an unset scale by itself, with no collective.
        across_rows = () if self.is_delayed else self.sharers
        shared = self.cuts if role == "weight" else (across_rows, ())
        return dataclasses.replace(super().request(role, needs, dtype), shared=shared)

    def whole(self, weight: Operand, which: str) -> Operand:
        """The form of the weights that "fprop" or "dgrad" takes, gathered. Frozen and cached forms arrive whole."""
        if self.in_fp8(which):
            return weight if self.weight_is_fp8 else self.whole_fp8(weight, which)
        side, axes = self._cut
        return Operand(plain=jax.lax.all_gather(weight.plain, axes, axis=1 + side, tiled=True)) if axes else weight

    def whole_fp8(self, weight: Operand, which: str) -> Operand:
        side, axes = self._cut
        form, axis = ("rowwise", 1 + side) if which == "dgrad" else ("columnwise", 2 - side)
        return self.gathered(weight.trimmed(self.rows), form, "weight", axis, axes) if axes else weight

    @property
    def _cut(self) -> tuple[int, Axes]:
        return (0, self.cuts[0]) if self.cuts[0] else (1, self.cuts[1])


@dataclasses.dataclass(frozen=True)
class ShardedGroupedRule(Rule):
    """A grouped rule on each device. Its operands are `(x, weights, biases, cached weights, sizes)`."""

    local: Any
    layout: Layout
    weight_spec: jax.P
    rereads_cache: bool  # whether dgrad takes the cached weights, so that the forward pass keeps no copy of them

    @classmethod
    def of(cls, rule: Any, weight: Weight, sizes: DeviceSizes) -> "ShardedGroupedRule":
        (mode,), layout = rule.modes, sizes.layout
        local, spec = _ExpertsMode.on_mesh(mode, weight, layout, sizes.experts)
        rereads_cache = mode.weight_is_fp8 and mode.in_fp8("dgrad") and not isinstance(weight, QuantizedTensor)
        return cls(rule.modes, dataclasses.replace(rule, modes=(local,)), layout, spec, rereads_cache)

    def needs(self, operands: Any) -> Sequence[Needs]:
        return self.local.needs(operands)

    def forward(self, operands: Any, states: Sequence[ScalingState], needs: Sequence[Needs]) -> Any:
        y, seen, (x, weight, saved) = _forward(self, tuple(needs), operands, self.modes[0].scales(states[0]))
        if self.rereads_cache:
            weight = Operand(operands[3].rowwise)
        return y, [Residual(x, weight, seen, ((y,), (y,)))], saved

    def backward(
        self,
        saved: Any,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: Any,
    ) -> Any:
        own, scales = (*residuals[0][:2], saved), self.modes[0].scales(states[0])
        gradients, seen = _backward(self, tuple(needs), instantiated(cotangents, ()), own, scales)
        return (*gradients, None, None), [seen]

    @property
    def specs(self) -> tuple[jax.P, jax.P, jax.P]:
        """Those of the rows, of the weights, and of whatever else each expert has."""
        return jax.P(self.layout.axes), self.weight_spec, jax.P(self.weight_spec[0])

    def of_all_experts(self, seen: Observation) -> Observation:
        """On a device: its experts' amaxes in their places among all."""
        mode, experts = self.modes[0], named_in(self.weight_spec[:1])
        if mode.reports and experts:
            bits = floats.to_bits(seen.amax).max(-1, keepdims=True)
            is_own = jnp.arange(self.layout.size(experts))[:, None, None] == jax.lax.axis_index(experts)
            seen = Observation(floats.from_bits(jnp.where(is_own, bits[None], UNSEEN).reshape(-1, 1)))
        return reported(mode, seen, self.layout.axes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(rule: ShardedGroupedRule, needs: Sequence[Needs], operands: Any, scales: Any) -> Any:
    def local(operands: Any, scales: Any) -> Any:
        x, *weights, sizes = operands
        y, (kept,), saved = rule.local.forward((x, *weights, Groups.of(sizes[0], len(x))), [scales], needs)
        seen = kept.observations[0] if rule.modes[0].is_float16 else Observation()
        return y, tuple(map(rule.of_all_experts, kept.observations)), as_own((kept.x, kept.weight, (saved, seen)))

    rows, _, experts = rule.specs
    in_specs = (*rule.specs, experts, rows), experts
    return rule.layout.on_each_device(local, in_specs, (rows, jax.P(), rows))(operands, scales)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(rule: ShardedGroupedRule, needs: Sequence[Needs], dy: jax.Array, own: Any, scales: Any) -> Any:
    def local(dy: jax.Array, own: Any, scales: Any) -> Any:
        x, weight, (saved, seen) = from_own(own)
        kept = Residual(x, own[1] if rule.rereads_cache else weight, (seen, Observation()))
        (dx, of_weight, of_bias, *_), (observed,) = rule.local.backward(saved, [kept], [scales], needs, dy)
        for side, axes in enumerate(rule.local.modes[0].cuts):
            if axes and of_weight is not None:
                of_weight = jax.lax.psum_scatter(of_weight, axes, scatter_dimension=1 + side, tiled=True)
        return rule.layout.summed((dx, of_weight, of_bias), rule.specs), rule.of_all_experts(observed)

    rows, _, experts = rule.specs
    in_specs = rows, (rows, experts if rule.rereads_cache else rows, rows), experts
    return rule.layout.on_each_device(local, in_specs, (rule.specs, jax.P()))(dy, own, scales)


def whole_copies(mode: Mode, weights: jax.Array, state: ScalingState, layout: Layout) -> CachedWeight | None:
    """`quantize_weight` of each expert, where it lies. Each device then gathers the copies of its own experts."""
    own, spec = _ExpertsMode.on_mesh(mode, weights, layout, dividing(len(weights), layout.expert))

    def local(weights: jax.Array, state: ScalingState) -> CachedWeight | None:
        if (cached := jax.vmap(functools.partial(quantize_weight, shared=own.cuts))(weights, state)) is None:
            return None
        parts = cached.operand
        amax = None if parts.amax is None else floats.largest_across(parts.amax, own.sharers)
        forms = own.whole_fp8(parts, "dgrad").rowwise, own.whole_fp8(parts, "fprop").columnwise
        return CachedWeight(Operand(*forms, amax=amax), cached.recipe)

    return layout.on_each_device(local, (spec, jax.P(spec[0])), jax.P(spec[0]))(weights, state)


def whole_weights(mode: Mode, weights: Operand, which: str) -> Operand:
    """The weights as a product takes them, of which a device may hold a part."""
    return mode.whole(weights, which) if isinstance(mode, _ExpertsMode) else weights
