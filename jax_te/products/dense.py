"""Dense products and the steps between them, run and differentiated as one unit.

Autodiff passes high-precision values between functions. Within one `custom_vjp`, the steps can instead hand the next
product its input, and the previous product its gradient, already in FP8.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jax_te.backend import devices, explicit_axes, manual_axes
from jax_te.backend.labels import label
from jax_te.kernels import cast, matmul_activation, matmul_output
from jax_te.kernels.matmul import PendingMatmul, evaluate
from jax_te.kernels.steps import AddBias, BoundStep, Step, Steps, run_in_float32
from jax_te.products import recompute
from jax_te.products.placement import Placement, placement_for
from jax_te.products.product import (
    Mode,
    Needs,
    Observation,
    Product,
    ProductArrays,
    SideBySide,
    Weight,
    calibrate,
    in_high_precision,
    weight_operand,
)
from jax_te.products.sharded_dense import ShardedDenseRule
from jax_te.products.vjp import Residual, Rule, instantiated, is_perturbed
from jax_te.quantization.operand import Operand, Request
from jax_te.scaling.state import ScalingState

FLOAT_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def fused_dense(
    x: jax.Array,
    sequence: Sequence[BoundStep | Product],
    dtype: DTypeLike | None = None,
    *,
    fork: bool = False,
    add: jax.Array | None = None,
) -> Any:
    """Run a `sequence` in order on `x`, `[..., features]`. Consecutive steps run in float32, with no rounding between.

    Args:
      x: The input.
      sequence: Steps and products. Where `takes_output_step`, it may end in `Dropout`, or in `Heads`, which makes the
        result a tuple of Q, K and V.
      dtype: The type of every product's output and of the result. The default is that of `x`.
      fork: Return `(result, x)`. The gradient of that second `x`, a residual branch, joins in the first steps' pass.
      add: An array like the result, which is added to it; in the last product's own pass if no step follows.
    """
    dtype = jnp.dtype(dtype or x.dtype)
    first, products, layers = _group(sequence)
    if any(product.adapter for product in products):
        y = _add(_run_with_adapters(x, sequence, dtype), add)
        return (y, x) if fork else y
    modes = tuple(Mode.of(product, x.dtype, dtype) for product in products)
    if all(mode.is_plain for mode in modes):
        y = _add(_run_plain(x, sequence, dtype), add)
        return (y, x) if fork else y
    for product in products:
        check_types(x.dtype, product.weight, dtype)
    layers = [
        layer._replace(cached=product.cached.operand) if product.cached and mode.weight_is_fp8 else layer
        for layer, product, mode in zip(layers, products, modes, strict=True)
    ]
    weight_dtypes = tuple(getattr(layer.weight, "dtype", None) for layer in layers)
    ends_in_kernel = not layers[-1].after or matmul_output.is_output_step(layers[-1].after)
    fused_add = add is not None and ends_in_kernel and add.shape == (*x.shape[:-1], layers[-1].weight.shape[-1])
    in_halves = tuple(isinstance(layer.weight, SideBySide) for layer in layers)
    rule = DenseRule(modes, dtype, x.dtype, weight_dtypes, in_halves, fork, fused_add)
    placement = placement_for(x, [first, *(layer.after for layer in layers)], products, modes)
    run = (
        functools.partial(_run_on_rows, rule)
        if placement is None
        else functools.partial(_run_on_devices, rule, placement)
    )
    states = [product.state for product in products]
    args = (x, add.astype(dtype) if add is not None and fused_add else None, first, tuple(layers), states)
    if explicit_axes.in_use():
        y_spec = explicit_axes.spec_of(add) if fused_add else explicit_axes.product_spec(x, layers[-1].weight)
        y, *branch = explicit_axes.run_automatically(
            run, (y_spec, explicit_axes.spec_of(x)) if fork else (y_spec,), *args
        )
    else:
        y, *branch = run(*args)
    y = y if fused_add else _add(y, add)
    return (y, *branch) if fork else y


def takes_output_step(
    x: jax.Array, sequence: Sequence[BoundStep | Product], dtype: jnp.dtype, step: Step, has_kernel: bool = True
) -> bool:
    """Whether this step of `matmul_output` is to end the sequence: for its kernel, or to be cut with its product."""
    first, products, layers = _group(sequence)
    if not products or layers[-1].after or not x.size or any(p.adapter for p in products):
        return False
    *_, mode = modes = [Mode.of(product, x.dtype, dtype) for product in products]
    if placement := placement_for(
        x, [first, *(layer.after for layer in layers[:-1]), (BoundStep(step),)], products, modes
    ):
        return not explicit_axes.in_use() if placement.layout.tensor else has_kernel
    is_covered = mode.in_fp8("fprop") and mode.request("input", Needs(False, False), dtype).quantizer.rounding != "e8m0"  # type: ignore[union-attr]
    return has_kernel and is_covered and min(layers[-1].weight.shape) >= 64 and not devices.target_of(x).obstacle


def _run_with_adapters(x: jax.Array, sequence: Sequence[BoundStep | Product], dtype: jnp.dtype) -> jax.Array:
    """An adapter needs its product's input and result in high precision, so nothing is fused across that product."""
    start = 0
    for index, op in enumerate(sequence):
        if isinstance(op, Product) and op.adapter:
            x = fused_dense(x, sequence[start:index], dtype) if index > start else x
            x, start = op.adapter(x, fused_dense(x, [dataclasses.replace(op, adapter=None)], dtype)), index + 1
    return fused_dense(x, sequence[start:], dtype)


def _run_on_devices(
    rule: "DenseRule", placement: Placement, x: Any, add: Any, first: Steps, layers: Any, states: Any
) -> Any:
    y, branch = ShardedDenseRule.of(rule, placement, first, layers)((x, add, first, layers), states)
    return (y, branch) if rule.fork else (y,)


def _run_on_rows(
    rule: "DenseRule",
    x: jax.Array,
    add: jax.Array | None,
    first: Steps,
    layers: Sequence[ProductArrays],
    states: Sequence[ScalingState],
) -> Any:
    kept = layers[0].weight.ndim - 2  # batch axes, which only dot_general has

    def as_rows(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:kept], math.prod(array.shape[kept:-1]), array.shape[-1])

    y, branch = rule((as_rows(x), None if add is None else as_rows(add), first, layers), states)
    y = jax.tree.map(lambda rows: rows.reshape(*x.shape[:-1], rows.shape[-1]), y)
    if not rule.fork:
        return (y,)
    # A fork that came back varying along more mesh axes than x would be summed over them twice.
    return y, branch.reshape(x.shape) if manual_axes.varying(branch) == manual_axes.varying(x) else x


def _add(y: jax.Array, add: jax.Array | None) -> jax.Array:
    if add is None:
        return y
    if explicit_axes.in_use() and add.shape == y.shape:
        y = jax.sharding.reshard(y, explicit_axes.spec_of(add))
    return y + add.astype(y.dtype)


def _group(sequence: Sequence[BoundStep | Product]) -> tuple[Steps, list[Product], list[ProductArrays]]:
    first: Steps = ()
    products: list[Product] = []
    layers: list[ProductArrays] = []
    for op in sequence:
        if isinstance(op, Product):
            products.append(op)
            layers.append(ProductArrays(op.weight, None, None, ()))
        elif not layers:
            first += (op,)
        elif _is_own_bias(op, layers[-1]):
            layers[-1] = layers[-1]._replace(bias=op.params[0])
        else:
            layers[-1] = layers[-1]._replace(after=(*layers[-1].after, op))
    return first, products, layers


def _is_own_bias(op: BoundStep, layer: ProductArrays) -> bool:
    follows_product = layer.bias is None and not layer.after
    return isinstance(op.step, AddBias) and follows_product and op.params[0].shape == layer.weight.shape[-1:]


def check_types(input_dtype: jnp.dtype, weight: Weight, dtype: jnp.dtype) -> None:
    types = {"input": input_dtype, "weight": getattr(weight, "dtype", dtype), "result": dtype}
    for name, found in types.items():
        if found not in FLOAT_TYPES:
            raise TypeError(
                f"An FP8 product's {name} must be float32, bfloat16 or float16, not {found}; cast it first."
            )


def _run_plain(x: jax.Array, sequence: Sequence[BoundStep | Product], dtype: jnp.dtype) -> jax.Array:
    for op in sequence:
        if isinstance(op, Product):
            check_width(x.shape, op.weight)
            calibrate(op, Mode.of(op), x)
            operands, spec = (
                (x.astype(dtype), in_high_precision(op.weight, dtype)),
                explicit_axes.product_spec(x, op.weight),
            )
            x = jnp.matmul(*operands, precision=op.precision, out_sharding=spec)
        else:
            x = run_in_float32([op], x)
    return x.astype(dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    before: jax.Array | None  # the input of the steps that lead to this product, if there are any
    layer: ProductArrays  # with its weight only if the backward pass quantizes that again
    recasts_input: bool = dataclasses.field(metadata={"static": True})


def check_width(shape: tuple[int, ...], weight: Weight) -> None:
    if not shape or shape[-1] != weight.shape[-2]:
        raise ValueError(
            f"A weight of shape {weight.shape} takes {weight.shape[-2]} features on its input's last axis, "
            f"but the input has shape {shape}."
        )


def _describe(steps: Steps, role: str) -> Any:
    return label(kind="quantize", role=role, steps=" ".join(type(op.step).__name__ for op in steps) or None)


@dataclasses.dataclass(frozen=True)
class DenseRule(Rule):
    """Its operands are `(x, addend, first steps, layers)`, and its outputs the result and, with `fork`, `x` again."""

    dtype: jnp.dtype
    input_dtype: jnp.dtype
    weight_dtypes: tuple[Any, ...]
    in_halves: tuple[bool, ...]
    fork: bool
    adds: bool

    def needs(self, operands: Any) -> list[Needs]:
        x, _, first, layers = operands
        return [Needs(i > 0 or is_perturbed((x, first)), is_perturbed(layer.weight)) for i, layer in enumerate(layers)]

    def forward(self, operands: Any, states: Sequence[ScalingState], needs: Sequence[Needs]) -> Any:
        x, addend, first, layers = operands
        steps, flow, residuals, saved = first, x, [], []
        for index, (layer, mode, state, wanted) in enumerate(zip(layers, self.modes, states, needs, strict=True)):
            abstract = jax.ShapeDtypeStruct(flow.shape, flow.dtype)
            check_width(jax.eval_shape(run_in_float32, steps, abstract).shape, layer.weight)
            request, previous = mode.request("input", wanted, self.dtype), self.modes[index - 1] if index else None
            if recasts_input := recompute.recasts_input(mode, steps, flow, request, previous):
                request = dataclasses.replace(request, columnwise=False)
            with _describe(steps, "input"):
                before, inputs = matmul_activation.forward(steps, flow, mode.scales(state), request)
            request = mode.request("weight", wanted, self.dtype)
            if recasts_weight := recompute.recasts_weight(mode, layer.weight):
                request = dataclasses.replace(request, rowwise=False)
            with _describe((), "weight"):
                weight = weight_operand(layer.weight, layer.cached, mode.scales(state), request)
            is_last = index == len(layers) - 1
            flow = mode.multiply("fprop", inputs, weight, self.dtype, layer.bias, addend if is_last else None)
            observations = (
                mode.observe(state, "input", inputs.amax, functools.partial(run_in_float32, steps, before)),
                mode.observe(state, "weight", weight.amax, functools.partial(in_high_precision, layer.weight)),
            )
            residuals.append(Residual.of(mode, inputs, weight, observations))
            kept = layer._replace(weight=layer.weight if recasts_weight else None, cached=None)
            saved.append(_Saved(before if steps else None, kept, recasts_input))
            steps = layer.after
        if matmul_output.is_output_step(steps):
            y, result = matmul_output.forward(steps[0], flow)
        else:
            y = evaluate(flow)
            y, result = (y, run_in_float32(steps, y).astype(self.dtype)) if steps else (None, y)
        return (result, x if self.fork else None), residuals, (first, saved, y)

    def backward(
        self,
        saved: Any,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: Any,
    ) -> Any:
        first, products, y = saved
        dy: Any = jax.tree.map(lambda cotangent: instantiated(cotangent, (saved, residuals)), cotangents[0])
        branch = None if isinstance(cotangents[1], SymbolicZero) else cotangents[1]
        add_gradient = dy if self.adds else None
        inputs = [residual.x for residual in residuals]
        postponed = {
            index: recompute.recast(self.modes[index], states[index], "input")
            for index, kept in enumerate(products)
            if kept.recasts_input and needs[index].wgrad
        }
        gradients: list[ProductArrays] = []
        observed: list[Observation] = []
        output_gradients: list[Operand] = []
        for index in reversed(range(len(products))):
            layer, mode, state = products[index].layer, self.modes[index], states[index]
            recast = None if recompute.is_norm(layer.after) else postponed.pop(index + 1, None)
            request = mode.request("grad_output", needs[index], self.dtype)
            request = dataclasses.replace(request, column_sum=layer.bias is not None)
            kernel: Any = matmul_output if matmul_output.is_output_step(layer.after) else matmul_activation
            with _describe(layer.after, "grad_output"):
                gradient, after, output = kernel.backward(layer.after, y, dy, mode.scales(state), request, recast)
            if output is not None:
                inputs[index + 1] = output
            exact = functools.partial(_exact_gradient, layer.after, y, dy)
            observed.insert(0, mode.observe(state, "grad_output", gradient.amax, exact))
            gradient = mode.flag_overflow(gradient, residuals[index].observations[0])
            bias = None if gradient.column_sum is None else gradient.column_sum.astype(layer.bias.dtype)
            gradients.insert(0, ProductArrays(None, bias, None, after))
            output_gradients.insert(0, gradient)
            y, dy, weight = products[index].before, None, residuals[index].weight
            if needs[index].dgrad:
                if layer.weight is not None:
                    with _describe((), "weight"):
                        recast = recompute.recast(mode, state, "weight")
                        gradient, weight = recompute.after(Operand(gradient.rowwise), recast, (), layer.weight)
                dy = mode.multiply("dgrad", gradient, weight, self.dtype if index or first else self.input_dtype)
        dy = None if dy is None else evaluate(dy)
        for index, (x, gradient) in enumerate(zip(inputs, output_gradients, strict=True)):
            if index in postponed:
                steps = products[index - 1].layer.after if index else first
                with _describe(steps, "input"):
                    ready = dy, Operand(columnwise=gradient.columnwise)
                    (dy, gradient), x = recompute.after(ready, postponed[index], steps, products[index].before)
            if needs[index].wgrad:
                wgrad = self.modes[index].multiply("wgrad", x, gradient, self.weight_dtypes[index])
                gradients[index] = gradients[index]._replace(
                    weight=(_halves if self.in_halves[index] else evaluate)(wgrad)
                )
        if dy is None:
            return (branch, add_gradient, None, tuple(gradients)), observed
        with _describe(first, "grad_input"):
            dx, first_gradients = cast.backward(first, y, dy, branch, None, Request(plain=self.input_dtype))
        return (dx.plain, add_gradient, first_gradients, tuple(gradients)), observed


def _halves(product: PendingMatmul | jax.Array) -> SideBySide:
    """Two products, where the scales allow it: half of an operand's rows needs no copy, and half of a result does."""
    if not isinstance(product, PendingMatmul) or product.b.block:
        return SideBySide(*jnp.split(evaluate(product), 2, axis=1))
    halves = (dataclasses.replace(product.b, data=rows) for rows in jnp.split(product.b.data, 2))
    return SideBySide(*(evaluate(dataclasses.replace(product, b=half)) for half in halves))


def _exact_gradient(steps: Steps, x: jax.Array | None, dy: PendingMatmul | jax.Array) -> Any:
    if matmul_output.is_output_step(steps):
        return matmul_output.exact_gradient(steps, x, dy)
    return cast.backward_reference(steps, x, evaluate(dy), None, None, Request(plain=jnp.dtype("float32")))[0].plain
