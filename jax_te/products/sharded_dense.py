"""Dense products under a `Placement`: each device runs the one-device rule, with all its kernels, on its own tokens.

Weights are quantized where they lie, and XLA gathers them afterwards. So whether they are sharded need not be known.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero

from jax_te.backend.labels import label
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.heads import Heads
from jax_te.kernels.steps import AddBias, BoundStep, Norm, Step, Steps
from jax_te.products.per_device import as_own, from_own, reported, scales_of
from jax_te.products.placement import Placement, TokensMode
from jax_te.products.product import Needs, Observation, ProductArrays, weight_operand
from jax_te.products.vjp import Residual, Rule, instantiated
from jax_te.quantization.operand import Operand
from jax_te.scaling.state import ScalingState


class _Arrays(NamedTuple):
    """A rule's operands, their gradients or their specs. `params` has those of each step of each list of steps."""

    x: Any
    addend: Any
    params: Any
    biases: Any
    weights: Any


@dataclasses.dataclass(frozen=True)
class ShardedDenseRule(Rule):
    """A `DenseRule` on each device. Its input and outputs keep their leading axes."""

    local: Any
    placement: Placement
    steps: tuple[tuple[Step, ...], ...]

    @classmethod
    def of(cls, rule: Any, placement: Placement, first: Steps, layers: Sequence[Any]) -> "ShardedDenseRule":
        placement = dataclasses.replace(placement, layout=placement.layout.on_current_mesh())
        modes = tuple(
            TokensMode(**vars(mode) | {"rereads": False}, placement=placement, cut=cut)
            for mode, cut in zip(rule.modes, placement.cuts, strict=True)
        )
        steps = tuple(tuple(op.step for op in each) for each in (first, *(layer.after for layer in layers)))
        return cls(rule.modes, dataclasses.replace(rule, modes=modes), placement, steps)

    def needs(self, operands: Any) -> Sequence[Needs]:
        return self.local.needs(operands)

    def forward(self, operands: Any, states: Sequence[ScalingState], needs: Sequence[Needs]) -> Any:
        (x, addend, first, layers), weights = operands, []
        for layer, mode, state, wanted in zip(layers, self.modes, states, needs, strict=True):
            with label(kind="quantize", role="weight"):
                request = mode.request("weight", wanted, self.local.dtype)
                weights.append(weight_operand(layer.weight, layer.cached, mode.scales(state), request))
        params = [[op.params for op in each] for each in (first, *(layer.after for layer in layers))]
        arrays = _Arrays(x, addend, params, [layer.bias for layer in layers], [each.columnwise for each in weights])
        y, seen, (inputs, saved) = _forward(self, tuple(needs), arrays, scales_of(self.modes, states))
        residuals = [
            Residual(of_x, Operand(weight.rowwise), (amax, Observation(weight.amax)), ((y,), (weight.columnwise,)))
            for of_x, weight, amax in zip(inputs, weights, seen, strict=True)
        ]
        return (y, x if self.local.fork else None), residuals, saved

    def backward(
        self,
        saved: Any,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: Any,
    ) -> Any:
        dy = jax.tree.map(lambda cotangent: instantiated(cotangent, ()), cotangents[0])
        branch = None if isinstance(cotangents[1], SymbolicZero) else cotangents[1]
        own, weights = ([each.x for each in residuals], saved), [each.weight.rowwise for each in residuals]
        made, seen = _backward(self, tuple(needs), dy, branch, own, weights, scales_of(self.modes, states))
        first, *after = (self.bound(steps, params) for steps, params in zip(self.steps, made.params, strict=True))
        layers = (ProductArrays(w, b, None, s) for w, b, s in zip(made.weights, made.biases, after, strict=True))
        return (made.x, dy if self.local.adds else None, first, tuple(layers)), seen

    def bound(self, steps: Sequence[Step], params: Sequence[Any]) -> Steps:
        return tuple(BoundStep(step, tuple(own)) for step, own in zip(steps, params, strict=True))

    def own_step(self, step: Step) -> Step:
        if not isinstance(step, Heads):
            return step
        devices = self.placement.layout.size(self.placement.layout.tensor)
        return dataclasses.replace(step, queries=step.queries // devices, keys=step.keys // devices)

    def specs(self) -> _Arrays:
        """Those of `_Arrays` whose weights are `[in, out]`, and whose parameters of tokens have the leading axes."""
        layout, rank = self.placement.layout, len(self.placement.leading)

        def of_params(step: Step) -> Any:
            if isinstance(step, Heads):
                return jax.P(None, *layout.spec(rank, gathered=True)), jax.P()
            return layout.spec(rank) if isinstance(step, Dropout) else jax.P(), jax.P()

        params = [list(map(of_params, steps)) for steps in self.steps]
        return _Arrays(self.end_spec(0), self.end_spec(-1), params, jax.P(), [cut.spec for cut in self.placement.cuts])

    def end_spec(self, end: int) -> jax.P:
        """That of the input, for 0, or of the result, for -1."""
        layout, cut = self.placement.layout, self.placement.cuts[end]
        is_inside = cut.axis == -end
        return layout.spec(len(self.placement.leading), layout.tensor if is_inside else (), gathered=is_inside)

    def reshaped_params(self, params: Any, shape_of: Any) -> Any:
        """Each step's parameters as the first and the rest. A first that is given for each token gets a new shape."""

        def reshaped(step: Step, own: Any) -> Any:
            if own[0] is None or not isinstance(step, Dropout | Heads):
                return own
            if isinstance(step, Dropout):
                return own[0].reshape(shape_of(False)), own[1]
            return own[0].reshape(len(own[0]), *shape_of(True), own[0].shape[-1]), own[1]

        return [list(map(reshaped, steps, each)) for steps, each in zip(self.steps, params, strict=True)]

    def weight_specs(self, weights: Sequence[Any], transposed: bool) -> list[Any]:
        return [cut.spec_of(q, transposed) for cut, q in zip(self.placement.cuts, weights, strict=True)]


def _split_params(params: Any) -> Any:
    return [[(own[0] if own else None, tuple(own[1:])) for own in each] for each in params]


def _joined_params(params: Any, steps: Any) -> Any:
    """The inverse of `_split_params`. Only `Heads` has a first parameter that may be None."""
    return [
        [
            (own[0], *own[1]) if isinstance(step, Norm | AddBias | Dropout | Heads) else ()
            for step, own in zip(*pair, strict=True)
        ]
        for pair in zip(steps, params, strict=True)
    ]


def _rows(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), tree)


def _flat(_: bool) -> tuple[int]:
    return (-1,)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(rule: ShardedDenseRule, needs: Sequence[Needs], arrays: _Arrays, scales: Any) -> Any:
    placement, specs = rule.placement, rule.specs()

    def local(arrays: _Arrays, scales: Any) -> Any:
        params = _joined_params(rule.reshaped_params(arrays.params, _flat), rule.steps)
        first, *after = (rule.bound(list(map(rule.own_step, s)), p) for s, p in zip(rule.steps, params, strict=True))
        layers = []
        for cut, weight, bias, steps in zip(placement.cuts, arrays.weights, arrays.biases, after, strict=True):
            q: Any = cut.own_weight(weight, transposed=True)
            shape = jax.ShapeDtypeStruct(q.shape[::-1], q.data.dtype)
            layers.append(ProductArrays(shape, cut.own_columns(bias), Operand(columnwise=q), steps))
        (y, _), residuals, saved = rule.local.forward((*_rows(arrays[:2]), first, layers), scales, needs)
        own = placement.own(gathered=placement.cuts[-1].axis == 1)
        seen = [each.observations[0] for each in residuals]
        amaxes = [reported(mode, each, placement.layout.axes) for mode, each in zip(rule.modes, seen, strict=True)]
        kept = [each.x for each in residuals], (saved, seen if rule.modes[0].is_float16 else None)
        return jax.tree.map(lambda rows: rows.reshape(*own, -1), y), amaxes, as_own(kept)

    arrays = arrays._replace(params=rule.reshaped_params(_split_params(arrays.params), lambda _: placement.leading))
    in_specs = specs._replace(weights=rule.weight_specs(arrays.weights, transposed=True)), jax.P()
    run = placement.layout.on_each_device(local, in_specs, (rule.end_spec(-1), jax.P(), jax.P(placement.layout.axes)))
    return run(arrays, scales)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(
    rule: ShardedDenseRule, needs: Sequence[Needs], dy: Any, branch: Any, own: Any, weights: Any, scales: Any
) -> Any:
    placement, specs = rule.placement, rule.specs()

    def local(dy: Any, branch: Any, own: Any, weights: Any, scales: Any) -> Any:
        inputs, (saved, seen) = from_own(own)
        residuals = [
            Residual(x, Operand(cut.own_weight(weight, transposed=False)), (of_x, Observation()))
            for cut, x, weight, of_x in zip(
                placement.cuts, inputs, weights, seen or [Observation()] * len(inputs), strict=True
            )
        ]
        (dx, _, first, layers), observed = rule.local.backward(saved, residuals, scales, needs, _rows((dy, branch)))
        if first is None:
            first = jax.tree.map(lambda _: None, saved[0])
        params = _split_params([[op.params for op in each] for each in (first, *(layer.after for layer in layers))])
        shape = placement.own(gathered=placement.cuts[0].axis == 0)
        made = _Arrays(
            None if dx is None else dx.reshape(*shape, -1),
            None,
            rule.reshaped_params(params, placement.own),
            [cut.bias_gradient(layer.bias) for cut, layer in zip(placement.cuts, layers, strict=True)],
            [cut.weight_gradient(layer.weight) for cut, layer in zip(placement.cuts, layers, strict=True)],
        )
        amaxes = [reported(mode, each, placement.layout.axes) for mode, each in zip(rule.modes, observed, strict=True)]
        return placement.layout.summed(made, specs), amaxes

    in_specs = rule.end_spec(-1), specs.x, jax.P(placement.layout.axes), rule.weight_specs(weights, False), jax.P()
    made, seen = placement.layout.on_each_device(local, in_specs, (specs, jax.P()))(dy, branch, own, weights, scales)
    return made._replace(params=_joined_params(rule.reshaped_params(made.params, _flat), rule.steps)), seen
