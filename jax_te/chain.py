"""Products and the steps between them, differentiated as one unit.

Autodiff passes high-precision values between functions. Within one `custom_vjp`, a stage can instead hand the next
product its input, and the previous product its gradient, already in FP8.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import DTypeLike

from jax_te import manual_axes, probes
from jax_te.kernels import fused
from jax_te.kernels import stage as stages
from jax_te.kernels.matmul import Multiplication, evaluate
from jax_te.kernels.stage import Stage
from jax_te.labels import label
from jax_te.operand import Operand, Request
from jax_te.product import Mode, Product, Weight, calibrate, in_high_precision, warn_if_never_updated, weight_operand
from jax_te.quantize import QuantizedTensor
from jax_te.recipes import DelayedScaling
from jax_te.state import ScalingState, StaleScalesWarning
from jax_te.steps import Apply, Bias, run_in_float32

FLOAT_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


class _Layer(NamedTuple):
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
    layer: _Layer  # without the weight


class _Plan(NamedTuple):
    modes: tuple[Mode, ...]
    dtype: jnp.dtype
    input_dtype: jnp.dtype
    weight_dtypes: tuple[jnp.dtype | None, ...]
    fork: bool
    adds: bool


def chain(
    x: jax.Array,
    links: Sequence[Apply | Product],
    dtype: DTypeLike | None = None,
    *,
    fork: bool = False,
    add: jax.Array | None = None,
) -> Any:
    """Run `links` in order on `x`, `[..., features]`. Consecutive steps run in float32, with no rounding between.

    Args:
      x: The input.
      links: Steps and products.
      dtype: The type of every product's output and of the result. The default is that of `x`.
      fork: Return `(result, x)`. The gradient of that second `x`, a residual branch, joins in the first stage's pass.
      add: An array like the result, which is added to it; in the last product's own pass if no step follows.
    """
    dtype = jnp.dtype(dtype or x.dtype)
    first, products, layers = _group(links)
    modes = tuple(map(Mode.of, products))
    if all(mode.is_plain for mode in modes):
        y = _run_plain(x, links, dtype)
        y = y if add is None else y + add.astype(dtype)
        return (y, x) if fork else y
    for product, mode in zip(products, modes, strict=True):
        _check_types(x.dtype, product.weight, dtype)
        warn_if_never_updated(product.state, mode)
        if mode.reports:
            product.state.probe.witness.saw_forward = True
    layers = [
        layer._replace(cached=product.cached.operand)
        if product.cached and product.cached.recipe == mode.recipe
        else layer
        for layer, product, mode in zip(layers, products, modes, strict=True)
    ]
    kept = products[0].weight.ndim - 2  # batch axes, which only dot_general has

    def as_rows(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:kept], math.prod(array.shape[kept:-1]), array.shape[-1])

    fused_add = add is not None and not layers[-1].after and add.shape == (*x.shape[:-1], layers[-1].weight.shape[-1])
    args = (as_rows(x), as_rows(add.astype(dtype)) if add is not None and fused_add else None, first, tuple(layers))
    weight_dtypes = tuple(getattr(layer.weight, "dtype", None) for layer in layers)
    plan = _Plan(modes, dtype, x.dtype, weight_dtypes, fork, fused_add)
    y, branch = _chain(plan, *manual_axes.vary(args, manual_axes.varying(args)))
    y = y.reshape(*x.shape[:-1], y.shape[-1])
    y = y if add is None or fused_add else y + add.astype(dtype)
    if not fork:
        return y
    # A fork that came back varying along more mesh axes than x would be summed over them twice.
    return y, branch.reshape(x.shape) if manual_axes.varying(branch) == manual_axes.varying(x) else x


def _group(links: Sequence[Apply | Product]) -> tuple[Stage, list[Product], list[_Layer]]:
    first: Stage = ()
    products: list[Product] = []
    layers: list[_Layer] = []
    for link in links:
        if isinstance(link, Product):
            products.append(link)
            layers.append(_Layer(link.weight, None, link.state, None, ()))
        elif not layers:
            first += (link,)
        elif _is_own_bias(link, layers[-1]):
            layers[-1] = layers[-1]._replace(bias=link.params[0])
        else:
            layers[-1] = layers[-1]._replace(after=(*layers[-1].after, link))
    return first, products, layers


def _is_own_bias(link: Apply, layer: _Layer) -> bool:
    follows_product = layer.bias is None and not layer.after
    return isinstance(link.step, Bias) and follows_product and link.params[0].shape == layer.weight.shape[-1:]


def _check_types(input_dtype: jnp.dtype, weight: Weight, dtype: jnp.dtype) -> None:
    types = {"input": input_dtype, "weight": getattr(weight, "dtype", dtype), "result": dtype}
    for name, found in types.items():
        if found not in FLOAT_TYPES:
            raise TypeError(
                f"An FP8 product's {name} must be float32, bfloat16 or float16, not {found}; cast it first."
            )


def _check_width(shape: tuple[int, ...], weight: Weight) -> None:
    if not shape or shape[-1] != weight.shape[-2]:
        raise ValueError(
            f"A weight of shape {weight.shape} takes {weight.shape[-2]} features on its input's last axis, "
            f"but the input has shape {shape}."
        )


def _run_plain(x: jax.Array, links: Sequence[Apply | Product], dtype: jnp.dtype) -> jax.Array:
    for link in links:
        if isinstance(link, Product):
            _check_width(x.shape, link.weight)
            calibrate(link, Mode.of(link), x)
            x = jnp.matmul(x.astype(dtype), in_high_precision(link.weight, dtype), precision=link.precision)
        else:
            x = run_in_float32([link], x)
    return x.astype(dtype)


def _describe(stage: Stage, role: str) -> Any:
    return label(kind="quantize", role=role, steps=" ".join(type(link.step).__name__ for link in stage) or None)


def _forward(
    plan: _Plan,
    x: jax.Array,
    add: jax.Array | None,
    first: Stage,
    layers: Sequence[_Layer],
    needs: Sequence[tuple[bool, bool]],
) -> tuple[jax.Array, list[_Saved], jax.Array | None]:
    """The result, what each product keeps, and the input of the last stage.

    `needs` says, for each product, whether the gradients of its input and of its weight will be wanted.
    """
    stage, saved = first, []
    flow: Multiplication | jax.Array = x
    for index, (layer, mode, (dgrad, wgrad)) in enumerate(zip(layers, plan.modes, needs, strict=True)):
        _check_width(
            jax.eval_shape(run_in_float32, stage, jax.ShapeDtypeStruct(flow.shape, flow.dtype)).shape, layer.weight
        )
        with _describe(stage, "input"):
            request = mode.request("input", "fprop", "wgrad" if wgrad else None, plan.dtype)
            before, inputs = fused.forward(stage, flow, mode.scales(layer.state), request)
        with _describe((), "weight"):
            request = mode.request("weight", "dgrad" if dgrad else None, "fprop", plan.dtype)
            weight = weight_operand(layer.weight, layer.cached, mode.scales(layer.state), request)
        flow = mode.multiply("fprop", inputs, weight, plan.dtype, layer.bias, add if index == len(layers) - 1 else None)
        inputs_plain = inputs.plain if wgrad and not mode.in_fp8("wgrad") else None
        weight_plain = weight.plain if dgrad and not mode.in_fp8("dgrad") else None
        saved.append(
            _Saved(
                Operand(columnwise=inputs.columnwise, plain=inputs_plain, amax=inputs.amax),
                Operand(rowwise=weight.rowwise, plain=weight_plain, amax=weight.amax),
                before if stage else None,
                layer._replace(weight=None, cached=None),
            )
        )
        stage = layer.after
    y = evaluate(flow)
    return run_in_float32(stage, y).astype(plan.dtype) if stage else y, saved, y if stage else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chain(plan: _Plan, x: jax.Array, add: jax.Array | None, first: Stage, layers: Sequence[_Layer]) -> Any:
    return _forward(plan, x, add, first, layers, [(False, False)] * len(layers))[0], x if plan.fork else None


def _chain_forward(plan: _Plan, *primals: Any) -> Any:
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


def _chain_backward(plan: _Plan, residuals: Any, cotangents: Any) -> Any:
    first, saved, y = residuals
    dy, branch = cotangents
    if isinstance(dy, SymbolicZero):
        dy = manual_axes.vary(jnp.zeros(dy.shape, dy.dtype), manual_axes.varying(residuals))
    branch = None if isinstance(branch, SymbolicZero) else branch
    add_gradient = dy if plan.adds else None
    gradients: list[_Layer] = []
    for index in reversed(range(len(saved))):
        assert dy is not None  # only the first product can do without its dgrad
        dx_dtype = plan.input_dtype if index == 0 and not first else plan.dtype
        dy, gradient = _layer_backward(
            plan.modes[index], saved[index], y, dy, plan, dx_dtype, plan.weight_dtypes[index]
        )
        y = saved[index].before
        gradients.insert(0, gradient)
    if dy is None:
        return branch, add_gradient, None, tuple(gradients)
    with _describe(first, "grad_input"):
        dx, first_gradients = stages.backward(first, y, evaluate(dy), branch, None, Request(plain=plan.input_dtype))
    return dx.plain, add_gradient, first_gradients, tuple(gradients)


def _layer_backward(
    mode: Mode,
    saved: _Saved,
    y: jax.Array | None,
    dy: Multiplication | jax.Array,
    plan: _Plan,
    dx_dtype: jnp.dtype,
    weight_dtype: jnp.dtype | None,
) -> tuple[Multiplication | jax.Array | None, _Layer]:
    layer = saved.layer
    dgrad = saved.weight.rowwise is not None or saved.weight.plain is not None
    wgrad = saved.x.columnwise is not None or saved.x.plain is not None
    request = mode.request("grad_output", "dgrad" if dgrad else None, "wgrad" if wgrad else None, plan.dtype)
    request = dataclasses.replace(request, column_sum=layer.bias is not None)
    with _describe(layer.after, "grad_output"):
        gradient, after = fused.backward(layer.after, y, dy, mode.scales(layer.state), request)
    dx = mode.multiply("dgrad", gradient, saved.weight, dx_dtype) if dgrad else None
    weight = (
        evaluate(mode.multiply("wgrad", saved.x, gradient, weight_dtype))
        if wgrad and weight_dtype is not None
        else None
    )
    bias = None if gradient.column_sum is None else gradient.column_sum.astype(layer.bias.dtype)
    state = None
    if mode.reports:
        assert isinstance(mode.recipe, DelayedScaling)
        probe = probes.report(layer.state, mode.recipe, (saved.x.amax, saved.weight.amax, gradient.amax))
        state = ScalingState(layer.state.recipe, probe=probe)
    elif mode.is_delayed:
        warnings.warn(
            "This gradient leaves the delayed FP8 scales as they are, so training with it runs at stale scales. "
            "Differentiate with jax_te's value_and_grad (te, tenn or linen) instead of jax.grad or nnx.grad, and pass "
            "the model or state as an argument to it. Float8CurrentScaling works with any gradient function.",
            StaleScalesWarning,
            stacklevel=2,
        )
    return dx, _Layer(weight, bias, state, None, after)


_chain.defvjp(_chain_forward, _chain_backward, symbolic_zeros=True)
