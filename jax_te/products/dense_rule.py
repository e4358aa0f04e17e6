"""The forward and backward pass of a chain.

Autodiff passes high-precision values between functions. Within one `custom_vjp`, a stage can instead hand the next
product its input, and the previous product its gradient, already in FP8.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_te import recompute
from jax_te.derivatives import Residual, Rule, instantiated, is_perturbed
from jax_te.kernels import fused
from jax_te.kernels import stage as stages
from jax_te.kernels.matmul import Multiplication, evaluate
from jax_te.kernels.stage import Stage
from jax_te.labels import label
from jax_te.operand import Operand, Request
from jax_te.product import Needs, Observation, Weight, in_high_precision, weight_operand
from jax_te.state import ScalingState
from jax_te.steps import run_in_float32


class Layer(NamedTuple):
    """A product's arrays, and the stage that follows it."""

    weight: Any
    bias: Any
    cached: Any
    after: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    before: jax.Array | None  # the input of the stage that leads to this product, unless that stage is empty
    layer: Layer  # with its weight only if the backward pass quantizes that again
    recasts_input: bool = dataclasses.field(metadata={"static": True})


def check_width(shape: tuple[int, ...], weight: Weight) -> None:
    if not shape or shape[-1] != weight.shape[-2]:
        raise ValueError(
            f"A weight of shape {weight.shape} takes {weight.shape[-2]} features on its input's last axis, "
            f"but the input has shape {shape}."
        )


def _describe(stage: Stage, role: str) -> Any:
    return label(kind="quantize", role=role, steps=" ".join(type(link.step).__name__ for link in stage) or None)


@dataclasses.dataclass(frozen=True)
class ChainRule(Rule):
    """Its operands are `(x, addend, first stage, layers)`, and its outputs the result and, with `fork`, `x` again."""

    dtype: jnp.dtype
    input_dtype: jnp.dtype
    weight_dtypes: tuple[Any, ...]
    fork: bool
    adds: bool

    def needs(self, operands: Any) -> list[Needs]:
        x, _, first, layers = operands
        return [Needs(i > 0 or is_perturbed((x, first)), is_perturbed(layer.weight)) for i, layer in enumerate(layers)]

    def forward(self, operands: Any, states: Sequence[ScalingState], needs: Sequence[Needs]) -> Any:
        x, addend, first, layers = operands
        stage, flow, residuals, saved = first, x, [], []
        for index, (layer, mode, state, wanted) in enumerate(zip(layers, self.modes, states, needs, strict=True)):
            abstract = jax.ShapeDtypeStruct(flow.shape, flow.dtype)
            check_width(jax.eval_shape(run_in_float32, stage, abstract).shape, layer.weight)
            request, previous = mode.request("input", wanted, self.dtype), self.modes[index - 1] if index else None
            if recasts_input := recompute.recasts_input(mode, stage, flow, request, previous):
                request = dataclasses.replace(request, columnwise=False)
            with _describe(stage, "input"):
                before, inputs = fused.forward(stage, flow, mode.scales(state), request)
            request = mode.request("weight", wanted, self.dtype)
            if recasts_weight := recompute.recasts_weight(mode, layer.weight):
                request = dataclasses.replace(request, rowwise=False)
            with _describe((), "weight"):
                weight = weight_operand(layer.weight, layer.cached, mode.scales(state), request)
            is_last = index == len(layers) - 1
            flow = mode.multiply("fprop", inputs, weight, self.dtype, layer.bias, addend if is_last else None)
            observations = (
                mode.observe(state, "input", inputs.amax, functools.partial(run_in_float32, stage, before)),
                mode.observe(state, "weight", weight.amax, functools.partial(in_high_precision, layer.weight)),
            )
            residuals.append(Residual.of(mode, inputs, weight, observations))
            kept = layer._replace(weight=layer.weight if recasts_weight else None, cached=None)
            saved.append(_Saved(before if stage else None, kept, recasts_input))
            stage = layer.after
        y = evaluate(flow)
        outputs = run_in_float32(stage, y).astype(self.dtype) if stage else y, x if self.fork else None
        return outputs, residuals, (first, saved, y if stage else None)

    def backward(
        self,
        saved: Any,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: Any,
    ) -> Any:
        first, products, y = saved
        dy: Any = instantiated(cotangents[0], (saved, residuals))
        branch = None if isinstance(cotangents[1], SymbolicZero) else cotangents[1]
        add_gradient = dy if self.adds else None
        inputs = [residual.x for residual in residuals]
        postponed = {
            index: recompute.again(self.modes[index], states[index], "input")
            for index, kept in enumerate(products)
            if kept.recasts_input and needs[index].wgrad
        }
        gradients: list[Layer] = []
        observed: list[Observation] = []
        output_gradients: list[Operand] = []
        for index in reversed(range(len(products))):
            layer, mode, state = products[index].layer, self.modes[index], states[index]
            again = None if recompute.is_norm(layer.after) else postponed.pop(index + 1, None)
            request = mode.request("grad_output", needs[index], self.dtype)
            request = dataclasses.replace(request, column_sum=layer.bias is not None)
            with _describe(layer.after, "grad_output"):
                gradient, after, output = fused.backward(layer.after, y, dy, mode.scales(state), request, again)
            if output is not None:
                inputs[index + 1] = output
            exact = functools.partial(_exact_gradient, layer.after, y, dy)
            observed.insert(0, mode.observe(state, "grad_output", gradient.amax, exact))
            gradient = mode.flag_overflow(gradient, residuals[index].observations[0])
            bias = None if gradient.column_sum is None else gradient.column_sum.astype(layer.bias.dtype)
            gradients.insert(0, Layer(None, bias, None, after))
            output_gradients.insert(0, gradient)
            y, dy, weight = products[index].before, None, residuals[index].weight
            if needs[index].dgrad:
                if layer.weight is not None:
                    with _describe((), "weight"):
                        again = recompute.again(mode, state, "weight")
                        gradient, weight = recompute.after(Operand(gradient.rowwise), again, (), layer.weight)
                dy = mode.multiply("dgrad", gradient, weight, self.dtype if index or first else self.input_dtype)
        dy = None if dy is None else evaluate(dy)
        for index, (x, gradient) in enumerate(zip(inputs, output_gradients, strict=True)):
            if index in postponed:
                stage = products[index - 1].layer.after if index else first
                with _describe(stage, "input"):
                    ready = dy, Operand(columnwise=gradient.columnwise)
                    (dy, gradient), x = recompute.after(ready, postponed[index], stage, products[index].before)
            if needs[index].wgrad:
                wgrad = evaluate(self.modes[index].multiply("wgrad", x, gradient, self.weight_dtypes[index]))
                gradients[index] = gradients[index]._replace(weight=wgrad)
        if dy is None:
            return (branch, add_gradient, None, tuple(gradients)), observed
        with _describe(first, "grad_input"):
            dx, first_gradients = stages.backward(first, y, dy, branch, None, Request(plain=self.input_dtype))
        return (dx.plain, add_gradient, first_gradients, tuple(gradients)), observed


def _exact_gradient(stage: Stage, x: jax.Array | None, dy: Multiplication | jax.Array) -> Any:
    return stages.backward_reference(stage, x, evaluate(dy), None, None, Request(plain=jnp.dtype("float32")))[0].plain
