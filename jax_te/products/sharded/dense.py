"""Dense products under a `Placement`: each device runs the one-device rule, with all its kernels, on its own tokens.

Weights are quantized where they lie, and XLA gathers them afterwards. So whether they are sharded need not be known.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jax_te.backend.labels import label
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.heads import Heads
from jax_te.kernels.matmul_output import QKV
from jax_te.kernels.steps import AddBias, BoundStep, Norm, Step, Steps
from jax_te.products.dense_rule import DenseOperands, DenseOutputs, DenseRule, DenseSaved
from jax_te.products.product import Needs, Observation, ProductArrays
from jax_te.products.sharded.per_device import Tree, as_own, from_own, reported, scales_of
from jax_te.products.sharded.placement import Placement, TokensMode
from jax_te.products.vjp import Residual, Rule, if_given, instantiated
from jax_te.products.weight_casts import dense_weight_operand
from jax_te.quantization.operand import Operand
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import ScalingState

Scales = list[jax.Array | None]  # the delayed scales of each product


class _Params(NamedTuple):
    """One step's parameters. The first may have a value for each token, and so needs a spec of its own."""

    first: Tree
    rest: Tree


class _Arrays(NamedTuple):
    """A rule's operands, their gradients or their specs. `params` has those of each step of each list of steps."""

    x: Tree
    addend: Tree
    params: list[list[_Params]]
    biases: Tree
    weights: Tree


class _Kept(NamedTuple):
    """What each device's own rule leaves for its backward pass, beside the FP8 inputs."""

    saved: DenseSaved
    seen: list[Observation] | None  # of the inputs, where a float16 overflow has to be passed on


@dataclasses.dataclass(frozen=True)
class ShardedDenseRule(Rule[DenseOperands, DenseOutputs, _Kept]):
    """A `DenseRule` on each device. Its input and outputs keep their leading axes.

    `steps` has those before the first product, and those after each.
    """

    local: DenseRule
    placement: Placement
    steps: tuple[tuple[Step, ...], ...]

    @classmethod
    def of(cls, rule: DenseRule, placement: Placement, operands: DenseOperands) -> "ShardedDenseRule":
        placement = dataclasses.replace(placement, layout=placement.layout.on_current_mesh())
        modes = tuple(
            TokensMode(**vars(dataclasses.replace(mode, rereads=False)), placement=placement, cut=cut)
            for mode, cut in zip(rule.modes, placement.cuts, strict=True)
        )
        steps = tuple(tuple(op.step for op in each) for each in _all_steps(operands))
        return cls(rule.modes, dataclasses.replace(rule, modes=modes), placement, steps)

    def needs(self, operands: DenseOperands) -> Sequence[Needs]:
        return self.local.needs(operands)

    def forward(
        self, operands: DenseOperands, states: Sequence[ScalingState], needs: Sequence[Needs]
    ) -> tuple[DenseOutputs, list[Residual], _Kept]:
        weights = []
        for layer, mode, state, wanted in zip(operands.layers, self.modes, states, needs, strict=True):
            with label(kind="quantize", role="weight"):
                request = mode.request("weight", wanted, self.local.dtype)
                weights.append(dense_weight_operand(mode, layer, state, request))
        arrays = _Arrays(
            operands.x,
            operands.addend,
            _params_of(_all_steps(operands)),
            [layer.bias for layer in operands.layers],
            [weight.columnwise for weight in weights],
        )
        y, seen, (inputs, kept) = _forward(self, tuple(needs), arrays, scales_of(self.modes, states))
        residuals = [
            Residual(x, Operand(weight.rowwise), (of_x, Observation(weight.amax)), ((y,), (weight.columnwise,)))
            for x, weight, of_x in zip(inputs, weights, seen, strict=True)
        ]
        return DenseOutputs(y, operands.x if self.local.fork else None), residuals, kept

    def backward(
        self,
        saved: _Kept,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: DenseOutputs,
    ) -> tuple[DenseOperands, list[Observation]]:
        dy = jax.tree.map(lambda cotangent: instantiated(cotangent, ()), cotangents.y)
        cotangents = DenseOutputs(dy, if_given(cotangents.branch))
        own = [residual.x for residual in residuals], saved
        weights = [residual.weight.rowwise for residual in residuals]
        made, seen = _backward(self, tuple(needs), cotangents, own, weights, scales_of(self.modes, states))
        first, *after = _bound(self.steps, made.params)
        layers = tuple(
            ProductArrays(weight, bias, None, steps)
            for weight, bias, steps in zip(made.weights, made.biases, after, strict=True)
        )
        return DenseOperands(made.x, dy if self.local.adds else None, first, layers), seen

    @property
    def own_steps(self) -> list[list[Step]]:
        """`steps` on one device, which holds a share of the heads."""
        devices = self.placement.layout.size(self.placement.layout.tensor)

        def own(step: Step) -> Step:
            if not isinstance(step, Heads):
                return step
            return dataclasses.replace(step, queries=step.queries // devices, keys=step.keys // devices)

        return [list(map(own, steps)) for steps in self.steps]

    def specs(self) -> _Arrays:
        """The specs for weights that are `[in, out]`, and for parameters of tokens that have the leading axes."""
        layout = self.placement.layout
        rank = len(self.placement.leading)

        def of_params(step: Step) -> _Params:
            if isinstance(step, Heads):
                return _Params(jax.P(None, *layout.spec(rank, gathered=True)), jax.P())
            if isinstance(step, Dropout):
                return _Params(layout.spec(rank), jax.P())
            return _Params(jax.P(), jax.P())

        params = [list(map(of_params, steps)) for steps in self.steps]
        weights = [cut.spec for cut in self.placement.cuts]
        return _Arrays(self.placement.input_spec, self.placement.result_spec, params, jax.P(), weights)

    def with_token_axes(
        self, params: list[list[_Params]], shape: Callable[[bool], Sequence[int]]
    ) -> list[list[_Params]]:
        """Reshape dropout's seeds and RoPE's angles, which each token has, to the tokens' `shape(gathered)`."""

        def reshaped(step: Step, own: _Params) -> _Params:
            if own.first is None or not isinstance(step, Dropout | Heads):
                return own
            if isinstance(step, Dropout):
                return own._replace(first=own.first.reshape(shape(False)))
            return own._replace(first=own.first.reshape(len(own.first), *shape(True), own.first.shape[-1]))

        return [list(map(reshaped, steps, each)) for steps, each in zip(self.steps, params, strict=True)]

    def weight_specs(self, weights: Sequence[QuantizedTensor | None], transposed: bool) -> list[Tree]:
        return [cut.spec_of(weight, transposed) for cut, weight in zip(self.placement.cuts, weights, strict=True)]

    def reports(self, seen: Sequence[Observation]) -> list[Observation]:
        """On a device: each product's amax for its probe."""
        return [reported(mode, each, self.placement.layout.axes) for mode, each in zip(self.modes, seen, strict=True)]


def _all_steps(operands: DenseOperands) -> list[Steps]:
    return [operands.first, *(layer.after for layer in operands.layers)]


def _params_of(steps: Sequence[Steps]) -> list[list[_Params]]:
    return [[_Params(op.params[0] if op.params else None, op.params[1:]) for op in each] for each in steps]


def _bound(steps: Sequence[Sequence[Step]], params: list[list[_Params]]) -> list[Steps]:
    """The inverse of `_params_of`."""

    def bind(step: Step, own: _Params) -> BoundStep:
        has_params = isinstance(step, Norm | AddBias | Dropout | Heads)
        return BoundStep(step, (own.first, *own.rest) if has_params else ())

    return [tuple(map(bind, some_steps, some_params)) for some_steps, some_params in zip(steps, params, strict=True)]


def _rows(tree: Tree) -> Tree:
    return jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), tree)


def _one_axis(gathered: bool) -> tuple[int]:
    return (-1,)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(
    rule: ShardedDenseRule, needs: Sequence[Needs], arrays: _Arrays, scales: Scales
) -> tuple[jax.Array | QKV, list[Observation], tuple[list[Operand], _Kept]]:
    """The result, what each product saw of its input, and what the devices keep."""
    placement = rule.placement

    def on_one_device(arrays: _Arrays, scales: Tree) -> Tree:
        first, *after = _bound(rule.own_steps, rule.with_token_axes(arrays.params, _one_axis))
        layers = []
        for cut, weight, bias, steps in zip(placement.cuts, arrays.weights, arrays.biases, after, strict=True):
            own_weight = cut.own_weight(weight, transposed=True)
            stand_in: Tree = jax.ShapeDtypeStruct(own_weight.shape[::-1], own_weight.data.dtype)
            layers.append(ProductArrays(stand_in, cut.own_bias(bias), Operand(columnwise=own_weight), steps))
        operands = DenseOperands(_rows(arrays.x), _rows(arrays.addend), first, tuple(layers))
        outputs, residuals, saved = rule.local.forward(operands, scales, needs)

        leading = placement.own(gathered=placement.gives_cut_features)
        y = jax.tree.map(lambda rows: rows.reshape(*leading, -1), outputs.y)
        seen = [residual.observations[0] for residual in residuals]
        kept = _Kept(saved, seen if rule.modes[0].is_float16 else None)
        return y, rule.reports(seen), as_own(([residual.x for residual in residuals], kept))

    arrays = arrays._replace(params=rule.with_token_axes(arrays.params, lambda gathered: placement.leading))
    in_specs = rule.specs()._replace(weights=rule.weight_specs(arrays.weights, transposed=True)), jax.P()
    out_specs = placement.result_spec, jax.P(), jax.P(placement.layout.axes)
    return placement.layout.on_each_device(on_one_device, in_specs, out_specs)(arrays, scales)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(
    rule: ShardedDenseRule,
    needs: Sequence[Needs],
    cotangents: DenseOutputs,
    own: tuple[list[Operand], _Kept],
    weights: list[QuantizedTensor | None],
    scales: Scales,
) -> tuple[_Arrays, list[Observation]]:
    """The gradients, summed over the devices, and what each product saw of its output's gradient."""
    placement = rule.placement
    specs = rule.specs()

    def on_one_device(cotangents: DenseOutputs, own: Tree, weights: Tree, scales: Tree) -> Tree:
        inputs, kept = from_own(own)
        seen = kept.seen or [Observation()] * len(inputs)
        residuals = []
        for cut, x, weight, of_x in zip(placement.cuts, inputs, weights, seen, strict=True):
            own_weight = None if weight is None else cut.own_weight(weight, transposed=False)
            residuals.append(Residual(x, Operand(own_weight), (of_x, Observation())))
        gradients, observed = rule.local.backward(kept.saved, residuals, scales, needs, _rows(cotangents))

        if gradients.first is None:
            gradients = gradients._replace(first=jax.tree.map(lambda _: None, kept.saved.first))
        leading = placement.own(gathered=placement.takes_cut_features)
        layers = list(zip(placement.cuts, gradients.layers, strict=True))
        made = _Arrays(
            None if gradients.x is None else gradients.x.reshape(*leading, -1),
            None,
            rule.with_token_axes(_params_of(_all_steps(gradients)), placement.own),
            [cut.bias_gradient(layer.bias) for cut, layer in layers],
            [cut.weight_gradient(layer.weight) for cut, layer in layers],
        )
        reports = rule.reports(observed)
        return placement.layout.summed(made, specs), reports

    of_cotangents = DenseOutputs._make((placement.result_spec, placement.input_spec))
    in_specs = of_cotangents, jax.P(placement.layout.axes), rule.weight_specs(weights, transposed=False), jax.P()
    run = placement.layout.on_each_device(on_one_device, in_specs, (specs, jax.P()))
    made, seen = run(cotangents, own, weights, scales)
    return made._replace(params=rule.with_token_axes(made.params, _one_axis)), seen
