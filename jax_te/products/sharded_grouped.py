"""Grouped products under a mesh whose axes have known names: each device multiplies its own rows."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend.layout import Axes, Layout, expert_spec, named_in
from jax_te.kernels.groups import BLOCK, Groups, running_total
from jax_te.products.per_device import DeviceMode, as_own, from_own, reported
from jax_te.products.product import Mode, Needs, Observation, Weight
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
    """`sharers` are the mesh axes with the same experts, and `cuts` those that cut a weight's rows and columns."""

    sharers: Axes
    cuts: tuple[Axes, Axes]

    def request(self, role: Role, needs: Needs, dtype: DTypeLike) -> Request:
        shared = self.cuts if role == "weight" else (self.sharers, ())
        return dataclasses.replace(super().request(role, needs, dtype), shared=shared)

    def whole(self, weight: Operand, which: str) -> Operand:
        """The form of the weights that "fprop" or "dgrad" takes, gathered."""
        side, axes = (0, self.cuts[0]) if self.cuts[0] else (1, self.cuts[1])
        if not axes:
            return weight
        if not self.in_fp8(which):
            return Operand(plain=jax.lax.all_gather(weight.plain, axes, axis=1 + side, tiled=True))
        form, axis = ("rowwise", 1 + side) if which == "dgrad" else ("columnwise", 2 - side)
        return self.gathered(weight, form, "weight", axis, axes)


@dataclasses.dataclass(frozen=True)
class ShardedGroupedRule(Rule):
    """A grouped rule on each device. Its operands are `(x, weights, biases, sizes)`."""

    local: Any
    layout: Layout
    weight_spec: jax.P

    @classmethod
    def of(cls, rule: Any, weight: Weight, sizes: DeviceSizes) -> "ShardedGroupedRule":
        (mode,), layout = rule.modes, sizes.layout
        has_blocks = isinstance(mode.recipe, Float8BlockScaling)
        sides = tuple(expert_spec(weight.shape, BLOCK if has_blocks else 1))[1:]
        sides = (None, None) if isinstance(weight, QuantizedTensor) else sides
        sharers = tuple(name for name in layout.axes if name not in sizes.experts)
        local = _ExpertsMode(**vars(mode), sharers=sharers, cuts=(named_in(sides[:1]), named_in(sides[1:])))
        spec = jax.P(sizes.experts or None, *sides) if any(sides) else jax.P(sizes.experts or None)
        return cls(rule.modes, dataclasses.replace(rule, modes=(local,)), layout, spec)

    def needs(self, operands: Any) -> Sequence[Needs]:
        return self.local.needs(operands)

    def forward(self, operands: Any, states: Sequence[ScalingState], needs: Sequence[Needs]) -> Any:
        y, seen, (x, weight, saved) = _forward(self, tuple(needs), operands, self.modes[0].scales(states[0]))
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
        return (*gradients, None), [seen]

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
        x, weight, bias, sizes = operands
        y, (kept,), saved = rule.local.forward((x, weight, bias, Groups.of(sizes[0], len(x))), [scales], needs)
        seen = kept.observations[0] if rule.modes[0].is_float16 else Observation()
        return y, tuple(map(rule.of_all_experts, kept.observations)), as_own((kept.x, kept.weight, (saved, seen)))

    rows, _, experts = rule.specs
    return rule.layout.on_each_device(local, ((*rule.specs, rows), experts), (rows, jax.P(), rows))(operands, scales)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(rule: ShardedGroupedRule, needs: Sequence[Needs], dy: jax.Array, own: Any, scales: Any) -> Any:
    def local(dy: jax.Array, own: Any, scales: Any) -> Any:
        x, weight, (saved, seen) = from_own(own)
        kept = Residual(x, weight, (seen, Observation()))
        (dx, of_weight, of_bias, _), (observed,) = rule.local.backward(saved, [kept], [scales], needs, dy)
        for side, axes in enumerate(rule.local.modes[0].cuts):
            if axes and of_weight is not None:
                of_weight = jax.lax.psum_scatter(of_weight, axes, scatter_dimension=1 + side, tiled=True)
        return rule.layout.summed((dx, of_weight, of_bias), rule.specs), rule.of_all_experts(observed)

    rows, _, experts = rule.specs
    return rule.layout.on_each_device(local, (rows, rows, experts), (rule.specs, jax.P()))(dy, own, scales)


def whole_weights(mode: Mode, weights: Operand, which: str) -> Operand:
    """The weights as a product takes them, of which a device may hold a part."""
    return mode.whole(weights, which) if isinstance(mode, _ExpertsMode) else weights
