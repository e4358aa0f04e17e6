"""The forward and backward pass of a chain.

Autodiff passes high-precision values between functions. Within one `custom_vjp`, a stage can instead hand the next
product its input, and the previous product its gradient, already in FP8.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_te import manual_axes, probes, recompute
from jax_te.kernels import fused
from jax_te.kernels import stage as stages
from jax_te.kernels.matmul import Multiplication, evaluate
from jax_te.kernels.stage import Stage
from jax_te.labels import label
from jax_te.operand import Again, Operand, Request
from jax_te.product import Mode, Weight, in_high_precision, weight_operand
from jax_te.quantize import QuantizedTensor
from jax_te.recipes import DelayedScaling
from jax_te.state import ScalingState, StaleScalesWarning
from jax_te.steps import run_in_float32


class Layer(NamedTuple):
    """A product's arrays, and the stage that follows it."""

    weight: Any
    bias: Any
    state: Any
    cached: Any
    after: Any


class _Saved(NamedTuple):
    x: Operand
    weight: Operand
    before: jax.Array | None  # the input of the stage that leads to this product, unless that stage is empty
    layer: Layer  # without the weight, unless `weight_again` needs it
    x_again: Again | None  # these two stand in for forms of `x` and `weight` that are not kept
    weight_again: Again | None
    measured: tuple[jax.Array, ...]  # the statistics of the input and the weight, if they were asked for

    @property
    def has_dgrad(self) -> bool:
        return any(form is not None for form in (self.weight.rowwise, self.weight.plain, self.weight_again))

    @property
    def has_wgrad(self) -> bool:
        return any(form is not None for form in (self.x.columnwise, self.x.plain, self.x_again))


class Plan(NamedTuple):
    modes: tuple[Mode, ...]
    dtype: jnp.dtype
    input_dtype: jnp.dtype
    weight_dtypes: tuple[jnp.dtype | None, ...]
    fork: bool
    adds: bool


def check_width(shape: tuple[int, ...], weight: Weight) -> None:
    if not shape or shape[-1] != weight.shape[-2]:
        raise ValueError(
            f"A weight of shape {weight.shape} takes {weight.shape[-2]} features on its input's last axis, "
            f"but the input has shape {shape}."
        )


def _describe(stage: Stage, role: str) -> Any:
    return label(kind="quantize", role=role, steps=" ".join(type(link.step).__name__ for link in stage) or None)


def _forward(
    plan: Plan,
    x: jax.Array,
    add: jax.Array | None,
    first: Stage,
    layers: Sequence[Layer],
    needs: Sequence[tuple[bool, bool]],
) -> tuple[jax.Array, list[_Saved], jax.Array | None]:
    """The result, what each product keeps, and the input of the last stage.

    `needs` says, for each product, whether the gradients of its input and of its weight will be wanted.
    """
    stage, saved = first, []
    flow: Multiplication | jax.Array = x
    for index, (layer, mode, (dgrad, wgrad)) in enumerate(zip(layers, plan.modes, needs, strict=True)):
        check_width(
            jax.eval_shape(run_in_float32, stage, jax.ShapeDtypeStruct(flow.shape, flow.dtype)).shape, layer.weight
        )
        with _describe(stage, "input"):
            request = mode.request("input", "fprop", "wgrad" if wgrad else None, plan.dtype)
            previous = plan.modes[index - 1] if index else None
            request, x_again = recompute.of_input(mode, stage, flow, layer.state, request, previous)
            before, inputs = fused.forward(stage, flow, mode.scales(layer.state), request)
        with _describe((), "weight"):
            request = mode.request("weight", "dgrad" if dgrad else None, "fprop", plan.dtype)
            request, weight_again = recompute.of_weight(mode, layer.weight, layer.state, request)
            weight = weight_operand(layer.weight, layer.cached, mode.scales(layer.state), request)
        flow = mode.multiply("fprop", inputs, weight, plan.dtype, layer.bias, add if index == len(layers) - 1 else None)
        inputs_plain = inputs.plain if wgrad and not mode.in_fp8("wgrad") else None
        weight_plain = weight.plain if dgrad and not mode.in_fp8("dgrad") else None
        measured: tuple[jax.Array, ...] = ()
        if mode.measures:
            operands = {"input": run_in_float32(stage, before), "weight": in_high_precision(layer.weight, "float32").mT}
            measured = tuple(mode.measure(value, layer.state, role) for role, value in operands.items())  # type: ignore[arg-type]
        saved.append(
            _Saved(
                Operand(columnwise=inputs.columnwise, plain=inputs_plain, amax=inputs.amax),
                Operand(rowwise=weight.rowwise, plain=weight_plain, amax=weight.amax),
                before if stage else None,
                layer._replace(weight=layer.weight if weight_again else None, cached=None),
                x_again,
                weight_again,
                measured,
            )
        )
        stage = layer.after
    y = evaluate(flow)
    return run_in_float32(stage, y).astype(plan.dtype) if stage else y, saved, y if stage else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_chain(plan: Plan, x: jax.Array, add: jax.Array | None, first: Stage, layers: Sequence[Layer]) -> Any:
    return _forward(plan, x, add, first, layers, [(False, False)] * len(layers))[0], x if plan.fork else None


def _chain_forward(plan: Plan, *primals: Any) -> Any:
    def perturbed(tree: Any) -> bool:
        return any(leaf.perturbed for leaf in jax.tree.leaves(tree))

    x, _, first, layers = primals
    needs = [
        (index > 0 or perturbed((x, first)), perturbed(layer.weight) and not isinstance(layer.weight, QuantizedTensor))
        for index, layer in enumerate(layers)
    ]
    x, add, first, layers = custom_vjp_primal_tree_values(primals)
    y, saved, last = _forward(plan, x, add, first, layers, needs)
    return (y, x if plan.fork else None), (first, saved, last)


def _chain_backward(plan: Plan, residuals: Any, cotangents: Any) -> Any:
    first, saved, y = residuals
    dy, branch = cotangents
    if isinstance(dy, SymbolicZero):
        dy = manual_axes.vary(jnp.zeros(dy.shape, dy.dtype), manual_axes.varying(residuals))
    branch = None if isinstance(branch, SymbolicZero) else branch
    add_gradient = dy if plan.adds else None
    gradients: list[Layer] = []
    inputs = [None if kept.x_again else kept.x for kept in saved]
    output_gradients: list[Operand] = []
    for index, (kept, mode) in reversed(list(enumerate(zip(saved, plan.modes, strict=True)))):
        assert dy is not None  # only the first product can do without its dgrad
        again = saved[index + 1].x_again if gradients and not recompute.is_norm(kept.layer.after) else None
        with _describe(kept.layer.after, "grad_output"):
            request, scales = _gradient_request(mode, kept, plan.dtype), mode.scales(kept.layer.state)
            gradient, after, output = fused.backward(kept.layer.after, y, dy, scales, request, again)
        if output is not None:
            inputs[index + 1] = output
        bias = None if gradient.column_sum is None else gradient.column_sum.astype(kept.layer.bias.dtype)
        gradients.insert(0, Layer(None, bias, _report(mode, kept, y, dy, gradient), None, after))
        output_gradients.insert(0, gradient)
        dx_dtype = plan.input_dtype if index == 0 and not first else plan.dtype
        y, dy = kept.before, _input_gradient(mode, kept, gradient, dx_dtype) if kept.has_dgrad else None
    dy = None if dy is None else evaluate(dy)
    for index, (kept, x, gradient) in enumerate(zip(saved, inputs, output_gradients, strict=True)):
        if x is None:
            stage = saved[index - 1].layer.after if index else first
            with _describe(stage, "input"):
                ready = dy, Operand(columnwise=gradient.columnwise)
                (dy, gradient), x = recompute.after(ready, kept.x_again, stage, kept.before)
        if kept.has_wgrad and (dtype := plan.weight_dtypes[index]) is not None:
            weight = evaluate(plan.modes[index].multiply("wgrad", x, gradient, dtype))
            gradients[index] = gradients[index]._replace(weight=weight)
    if dy is None:
        return branch, add_gradient, None, tuple(gradients)
    with _describe(first, "grad_input"):
        dx, first_gradients = stages.backward(first, y, dy, branch, None, Request(plain=plan.input_dtype))
    return dx.plain, add_gradient, first_gradients, tuple(gradients)


def _gradient_request(mode: Mode, saved: _Saved, dtype: jnp.dtype) -> Request:
    uses = "dgrad" if saved.has_dgrad else None, "wgrad" if saved.has_wgrad else None
    return dataclasses.replace(mode.request("grad_output", *uses, dtype), column_sum=saved.layer.bias is not None)


def _input_gradient(mode: Mode, saved: _Saved, gradient: Operand, dtype: jnp.dtype) -> Multiplication | jax.Array:
    weight = saved.weight
    if saved.weight_again:
        with _describe((), "weight"):
            gradient, weight = recompute.after(Operand(gradient.rowwise), saved.weight_again, (), saved.layer.weight)
    return mode.multiply("dgrad", gradient, weight, dtype)


def _report(
    mode: Mode, saved: _Saved, y: jax.Array | None, dy: Multiplication | jax.Array, gradient: Operand
) -> ScalingState | None:
    """The cotangent of the product's state."""
    layer = saved.layer
    probe = probes.Probe(None, None, layer.state.probe.witness) if mode.measures else None
    if mode.reports:
        assert isinstance(mode.recipe, DelayedScaling)
        probe = probes.report(layer.state, mode.recipe, (saved.x.amax, saved.weight.amax, gradient.amax))
    elif mode.is_delayed:
        warn_of_plain_gradient()
    if mode.measures and probe:
        exact = stages.backward_reference(layer.after, y, evaluate(dy), None, None, Request(plain=jnp.dtype("float32")))
        assert exact[0].plain is not None
        measured = jnp.stack([*saved.measured, mode.measure(exact[0].plain, layer.state, "grad_output")])
        probe = dataclasses.replace(probe, statistics=manual_axes.vary(measured, manual_axes.varying(layer.state)))
    return None if probe is None else ScalingState(layer.state.recipe, probe=probe)


def warn_of_plain_gradient() -> None:
    warnings.warn(
        "This gradient leaves the delayed FP8 scales as they are, so training with it runs at stale scales. "
        "Differentiate with jax_te's value_and_grad (te, tenn or linen) instead of jax.grad or nnx.grad, and pass "
        "the model or state as an argument to it. Float8CurrentScaling works with any gradient function.",
        StaleScalesWarning,
        stacklevel=2,
    )


run_chain.defvjp(_chain_forward, _chain_backward, symbolic_zeros=True)
