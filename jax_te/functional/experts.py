"""The experts of one device as one rule: from the tokens, through both products, to each token's gated sum.

Within one `custom_vjp`, the casts can gather the rows and run the activation themselves. So neither the gathered rows,
nor the activation's output, nor the gradient of either, is ever written in high precision.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.backend import devices, explicit_axes
from jax_te.backend.labels import label
from jax_te.backend.layout import Layout
from jax_te.functional.routing import Order, combine
from jax_te.kernels import grouped_cast
from jax_te.kernels.expert_rows import Activated, Gathered
from jax_te.kernels.groups import running_total
from jax_te.kernels.steps import Steps
from jax_te.products import recompute
from jax_te.products.dense import check_types
from jax_te.products.grouped import mode_of_groups
from jax_te.products.grouped_rule import GroupedOperands, GroupedRule, GroupedSaved
from jax_te.products.product import Needs, Observation, Product, ProductArrays
from jax_te.products.vjp import Residual, Rule, instantiated, is_perturbed
from jax_te.scaling.state import ScalingState


class ExpertLayer(NamedTuple):
    """One of the experts' two products, the bias of each expert, and the type of the result."""

    product: Product
    bias: jax.Array | None
    dtype: jnp.dtype


def run_as_one(x: jax.Array, fc1: ExpertLayer, fc2: ExpertLayer) -> bool:
    """Whether `through_experts` takes these. It is for FP8 products on one device."""
    if Layout.current() is not None or explicit_axes.in_use() or devices.target_of(x).is_left_to_xla or not x.size:
        return False
    return not any(mode_of_groups(layer.product).is_plain for layer in (fc1, fc2))


def through_experts(
    x: jax.Array, gates: jax.Array, order: Order, fc1: ExpertLayer, activation: Steps, fc2: ExpertLayer
) -> jax.Array:
    """For tokens `[tokens, features]` and their gates `[top_k, tokens]`: the gated sum of their experts' outputs."""
    first, of_fc1 = _rule_and_arrays(fc1, x.dtype)
    second, of_fc2 = _rule_and_arrays(fc2._replace(bias=None), fc1.dtype)
    recasts_input = recompute.recasts_gathered(first.modes[0], gates.size * x.shape[1])
    weight_dtypes = tuple(getattr(layer.product.weight, "dtype", None) for layer in (fc1, fc2))
    rule = _ExpertsRule(first.modes + second.modes, first, second, recasts_input, weight_dtypes)
    operands = _Operands(x, gates, order, of_fc1._replace(after=activation), of_fc2)
    y = rule(operands, [fc1.product.state, fc2.product.state])
    if fc2.bias is None:
        return y
    return y + _gated_biases(gates, order, fc2.bias.astype(fc2.dtype)).astype(y.dtype)


def _rule_and_arrays(layer: ExpertLayer, input_dtype: jnp.dtype) -> tuple[GroupedRule, ProductArrays]:
    product = layer.product
    check_types(input_dtype, product.weight, layer.dtype)
    mode = mode_of_groups(product, input_dtype, layer.dtype)
    cached = product.cached.operand if product.cached and mode.weight_is_fp8 else None
    rule = GroupedRule((mode,), layer.dtype, input_dtype, _type_of_wgrad(layer))
    return rule, ProductArrays(product.weight, layer.bias, cached)


def _type_of_wgrad(layer: ExpertLayer) -> jnp.dtype | None:
    """In a bfloat16 layer, TE's `GroupedLinear` writes the gradient of a float32 weight in bfloat16 too.

    The experts' gradients are most of a step's scratch memory. An optimizer's kernel widens them as it reads them.
    """
    of_weight = getattr(layer.product.weight, "dtype", None)
    return layer.dtype if of_weight == jnp.float32 and layer.dtype == jnp.bfloat16 else of_weight


def _gated_biases(gates: jax.Array, order: Order, biases: jax.Array) -> jax.Array:
    """Each token's sum of its experts' biases. As one small product, it takes no pass over the experts' rows."""
    ends = running_total(order.sizes)[None, None]
    rows = order.row_of_choice[..., None]
    is_chosen = (rows >= ends - order.sizes[None, None]) & (rows < ends)
    gate_of_each_expert = jnp.where(is_chosen, gates[..., None], 0).sum(axis=0)
    return jnp.matmul(gate_of_each_expert, biases.astype(jnp.float32), precision="highest")


class _Operands(NamedTuple):
    """The rule's arrays, or their gradients. The activation is the steps after `fc1`."""

    x: jax.Array
    gates: jax.Array
    order: Order
    fc1: ProductArrays
    fc2: ProductArrays


class _Saved(NamedTuple):
    tokens: Gathered | None  # if the backward pass casts them again
    activated: Activated
    order: Order
    of_fc1: GroupedSaved
    of_fc2: GroupedSaved


@dataclasses.dataclass(frozen=True)
class _ExpertsRule(Rule[_Operands, jax.Array, _Saved]):
    """With `recasts_input`, it keeps the tokens for the wgrad of `fc1`, and not `top_k` FP8 copies of each."""

    fc1: GroupedRule
    fc2: GroupedRule
    recasts_input: bool
    weight_dtypes: tuple[jnp.dtype | None, ...]

    def needs(self, operands: _Operands) -> list[Needs]:
        of_fc1 = Needs(dgrad=is_perturbed(operands.x), wgrad=is_perturbed(operands.fc1.weight))
        return [of_fc1, Needs(dgrad=True, wgrad=is_perturbed(operands.fc2.weight))]

    def forward(
        self, operands: _Operands, states: Sequence[ScalingState], needs: Sequence[Needs]
    ) -> tuple[jax.Array, list[Residual], _Saved]:
        order = operands.order
        tokens = _for_each_choice(operands.x, order)
        wanted = needs[0]._replace(wgrad=False) if self.recasts_input else needs[0]
        hidden, first, of_fc1 = self.fc1.forward(_grouped(tokens, operands.fc1, order), states[:1], [wanted])
        # With the gates before fc2, the backward pass needs none of its wide output.
        gates = operands.gates.ravel()[order.choice_of_row]
        activated = Activated(operands.fc1.after, devices.computed_once(hidden), gates)
        rows, second, of_fc2 = self.fc2.forward(_grouped(activated, operands.fc2, order), states[1:], needs[1:])
        saved = _Saved(tokens if self.recasts_input else None, activated, order, of_fc1, of_fc2)
        return combine(rows, order), first + second, saved

    def backward(
        self,
        saved: _Saved,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: jax.Array,
    ) -> tuple[_Operands, list[Observation]]:
        order = saved.order
        dy = _for_each_choice(instantiated(cotangents, (saved, residuals)), order)
        of_fc2, (seen_by_fc2,) = self.fc2.backward(saved.of_fc2, residuals[1:], states[1:], needs[1:], dy)
        of_fc1, of_gates, seen_by_fc1 = self._back_through_fc1(saved, residuals[0], states[0], needs[0], of_fc2.x)
        # Without the barrier XLA leaves the wgrads of all layers to the end, and keeps their operands until then.
        of_fc1, of_fc2_weight = jax.lax.optimization_barrier((of_fc1, of_fc2.weight))
        of_weights = [
            None if gradient is None else gradient.astype(dtype)
            for gradient, dtype in zip((of_fc1.weight, of_fc2_weight), self.weight_dtypes, strict=True)
        ]
        gradients = (
            None if of_fc1.x is None else combine(of_fc1.x, order),
            of_gates[order.row_of_choice],
            None,
            ProductArrays._make((of_weights[0], of_fc1.bias, None, None, None)),
            ProductArrays._make((of_weights[1], None, None, None, None)),
        )
        return _Operands._make(gradients), [seen_by_fc1, seen_by_fc2]

    def _back_through_fc1(
        self, saved: _Saved, kept: Residual, state: ScalingState, needs: Needs, dy: jax.Array
    ) -> tuple[GroupedOperands, jax.Array, Observation]:
        """From the gradient of the gated activation: those of `fc1` and of each row's gate, and what `fc1` saw."""
        (mode,) = self.fc1.modes
        groups = saved.of_fc1.groups
        scales = mode.scales(state)
        request = self.fc1.gradient_request(saved.of_fc1, needs)
        with label(kind="quantize", role="grad_output", steps="Activation"):
            gradient, of_gates = grouped_cast.quantize_gradient(
                saved.activated, dy, groups, scales, request, kept.seed()
            )
        seen = mode.observe(state, "grad_output", gradient.amax, lambda: saved.activated.gradients(dy)[0], groups)
        if saved.tokens is not None and needs.wgrad:
            # Without the barrier XLA may make this cast early, and keep it after all.
            gradient, index = jax.lax.optimization_barrier((gradient, saved.tokens.index))
            request = dataclasses.replace(mode.request("input", needs, self.fc1.dtype), rowwise=False, amax=False)
            with label(kind="quantize", role="input", steps="Gather"):
                x = grouped_cast.quantize(Gathered(saved.tokens.matrix, index), groups, scales, request)
            kept = kept._replace(x=x)
        return self.fc1.gradients(saved.of_fc1, kept, needs, gradient), of_gates, seen


def _for_each_choice(tokens: jax.Array, order: Order) -> Gathered:
    return Gathered(tokens, order.choice_of_row % len(tokens))


def _grouped(rows: Gathered | Activated, layer: ProductArrays, order: Order) -> GroupedOperands:
    return GroupedOperands._make((rows, layer.weight, layer.bias, layer.cached, order.sizes))
