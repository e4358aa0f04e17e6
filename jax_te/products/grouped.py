"""`ragged_dot` in FP8: each group of consecutive rows is multiplied by its own expert's weight."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_te.backend import devices, explicit_axes, manual_axes, ragged
from jax_te.backend.labels import label
from jax_te.backend.layout import Layout
from jax_te.backend.primitives import batched_like
from jax_te.kernels import grouped_cast, grouped_matmul
from jax_te.kernels.groups import Groups
from jax_te.products.dense import check_types
from jax_te.products.dot import as_operands
from jax_te.products.product import (
    CachedWeight,
    Mode,
    Needs,
    Product,
    Weight,
    calibrate,
    in_high_precision,
    quantize_weight,
    weight_operand,
)
from jax_te.products.sharded_grouped import DeviceSizes, ShardedGroupedRule, whole_copies, whole_weights
from jax_te.products.vjp import Residual, Rule, instantiated, is_perturbed
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand
from jax_te.quantization.quantizer import QuantizedTensor, padded
from jax_te.recipes import DelayedScaling, Float8BlockScaling
from jax_te.scaling.state import ScalingState

_CONTRACT_ROWS = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedTensor,
    group_sizes: ArrayLike | list[int] | tuple[int, ...],
    state: ScalingState,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot` with the product and both of its gradients in FP8. Each group is scaled on its own.

    Args:
      lhs: The input, `[rows, in]`, sorted by group.
      rhs: The weights, `[groups, in, out]`.
      group_sizes: How many rows each group has: any numbers, zero included, and they may be traced. Rows after the
        last group give zeros. Sizes that are negative or exceed the rows raise, or are clipped if they are traced.
      state: From `ScalingState.create(recipe, (groups,))`. `value_and_grad` advances it.
      precision: Applies only to products that run in high precision.
      preferred_element_type: The result's type. The default is that to which the operands promote.

    Returns:
      `[rows, out]`: each row times the weight of its group.

    Example:
      >>> import jax, jax.numpy as jnp, jax_te as te
      >>> state = te.ScalingState.create(te.Float8CurrentScaling(), (2,))
      >>> x, weights = jnp.ones((4, 1)), jnp.array([[[1.0]], [[2.0]]])
      >>> y = jax.jit(te.ragged_dot)(x, weights, jnp.array([1, 2]), state)
      >>> print(jax.device_get(y.ravel()).round(3))  # the last row is in no group
      [1. 2. 2. 0.]
    """
    lhs, weight, dtype = as_operands(lhs, rhs, preferred_element_type)
    return ragged_product(lhs, Product(weight, state, precision=precision), None, group_sizes, dtype)


def ragged_product(x: jax.Array, product: Product, bias: jax.Array | None, sizes: Any, dtype: jnp.dtype) -> jax.Array:
    """The rows of each group times its weight, plus its row of `bias`."""
    weight, state = product.weight, product.state
    if x.ndim != 2 or weight.ndim != 3 or x.shape[1] != weight.shape[1] or not weight.shape[0]:
        raise ValueError(
            f"A ragged product takes an input [rows, in] and weights [groups, in, out]; got {x.shape} and "
            f"{weight.shape}. Call a stack of layers under scan or vmap."
        )
    sizes = sizes if isinstance(sizes, DeviceSizes) else _checked_sizes(sizes, weight.shape[0], len(x))
    mode = mode_of_groups(product, x.dtype, dtype)
    if mode.is_plain:
        calibrate_groups(product, mode, x, sizes)
    else:
        check_types(x.dtype, weight, dtype)
    run = functools.partial(_run, _GroupedRule((mode,), dtype, x.dtype, getattr(weight, "dtype", None)))
    cached = product.cached.operand if product.cached and mode.weight_is_fp8 else None
    spec = explicit_axes.product_spec(x, weight)
    return explicit_axes.run_automatically(run, spec, x, weight, bias, cached, state, sizes)


def _run(
    rule: "_GroupedRule", x: jax.Array, weight: Weight, bias: Any, cached: Any, state: ScalingState, sizes: Any
) -> jax.Array:
    (mode,), layout, rows = rule.modes, Layout.current(), len(x)
    if not isinstance(sizes, DeviceSizes) and layout is not None and rows and not mode.measures:
        x = padded(x, layout.size(layout.axes), 1)
        sizes = DeviceSizes.of(Groups.of(sizes, rows).size, len(x), layout)

    def plainly(x: jax.Array, weight: Weight, bias: Any, sizes: jax.Array) -> jax.Array:
        x, weight, bias, groups = manual_axes.alike((x, weight, bias, Groups.of(sizes.ravel(), len(x))))
        return _plain_rows(x.astype(rule.dtype), in_high_precision(weight, rule.dtype), bias, groups, mode.precision)

    if isinstance(sizes, DeviceSizes):
        if not mode.is_plain:
            return ShardedGroupedRule.of(rule, weight, sizes)((x, weight, bias, cached, sizes.sizes), [state])[:rows]
        own, experts = jax.P(sizes.layout.axes), jax.P(sizes.experts or None)
        run = sizes.layout.on_each_device(plainly, (own, experts, experts, own), own)
        return run(x, in_high_precision(weight, rule.dtype), bias, sizes.sizes)[:rows]
    if mode.is_plain:
        return plainly(x, weight, bias, sizes)
    _warn_of_automatic_sharding(devices.target_of(x, weight))
    return rule((x, weight, bias, cached, Groups.of(sizes, rows)), [state])


def _warn_of_automatic_sharding(target: devices.Target) -> None:
    if target.compute_capability == devices.HOPPER and target.obstacle:
        warnings.warn(
            "With several GPUs, the ragged FP8 kernels run only under jax.set_mesh with axes named as in "
            "docs/devices.md, or inside a shard_map over all axes. This product takes XLA's much slower path.",
            stacklevel=5,
        )


def _checked_sizes(sizes: Any, count: int, rows: int) -> jax.Array:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(sizes))
    sizes = jnp.asarray(sizes) if is_traced else np.asarray(sizes)
    if sizes.shape != (count,) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ValueError(f"{count} groups need {count} integer sizes; got {sizes.dtype} of shape {sizes.shape}.")
    if not is_traced and (sizes.min() < 0 or sizes.sum() > rows):
        raise ValueError(f"Group sizes must be at least 0 and add up to at most the {rows} rows; got {sizes.tolist()}.")
    return jnp.asarray(sizes)


def mode_of_groups(product: Product, *dtypes: jnp.dtype) -> Mode:
    state, count = product.state, product.weight.shape[0]
    if isinstance(state, ScalingState) and state.scale is not None:
        state.check()
        if state.scale.shape[:-1] != (count,):
            raise ValueError(
                f"Each of the {count} groups has its own scales, but this state's have shape {state.scale.shape}. "
                f"Make it with ScalingState.create(recipe, ({count},))."
            )
        one = [jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in (state.scale, state.amax_history)]
        state = ScalingState(state.recipe, one[0], one[1], state.probe)
    return Mode.of(dataclasses.replace(product, state=state), *dtypes)


def quantize_experts(weights: jax.Array, state: ScalingState) -> CachedWeight | None:
    """`quantize_weight` for `[groups, in, out]`."""
    if (layout := Layout.current()) is None:
        return jax.vmap(quantize_weight)(weights, state)
    return whole_copies(mode_of_groups(Product(weights, state)), weights, state, layout)


def calibrate_groups(product: Product, mode: Mode, x: jax.Array, sizes: jax.Array) -> None:
    if product.record is None or not (mode.calibrating and isinstance(mode.recipe, DelayedScaling)):
        return calibrate(product, mode, x)
    x, weight = jax.lax.stop_gradient((x, in_high_precision(product.weight, jnp.float32)))
    groups = Groups.of(sizes, len(x))
    amaxes = groups.largest(floats.amax(groups.split(x), (1, 2))), floats.amax(weight, (1, 2))
    product.record(product.state.calibrated(*amaxes, mode.recipe))


def _batched_alike(*operands: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """JAX maps a ragged product only if all of its operands have the batch in front."""
    a, b, sizes = batched_like(operands, operands)
    return a, b, sizes


def _has_16_bit_kernels(a: jax.Array, b: jax.Array, groups: Groups) -> bool:
    return devices.target_of(a, b).is_one_hopper and ragged.is_worthwhile(len(groups.size), a, b)


def _plain_rows(x: jax.Array, weight: jax.Array, bias: jax.Array | None, groups: Groups, precision: Any) -> jax.Array:
    if _has_16_bit_kernels(x, weight, groups):
        y = ragged.by_rows(*manual_axes.alike((x, weight, groups.size)))
    else:
        y = jax.lax.ragged_dot(*_batched_alike(x, weight, groups.size), precision)
    if bias is None:
        return y
    # In float32, because the gradient of this gather is a sum over all of a group's rows.
    return y + jnp.pad(bias.astype(jnp.float32), ((0, 1), (0, 0)))[groups.group_of_rows()].astype(y.dtype)


def _multiply_plainly(which: str, precision: Any) -> Callable[..., jax.Array]:
    @jax.custom_batching.sequential_vmap  # JAX's ragged products take one batch axis at most
    def multiply(a: jax.Array, b: jax.Array, bias: jax.Array | None, groups: Groups) -> jax.Array:
        if which == "wgrad" and _has_16_bit_kernels(a, b, groups):
            return ragged.by_groups(a, b, groups.size)
        if which == "wgrad":
            return jax.lax.ragged_dot_general(a, b, groups.size, _CONTRACT_ROWS, precision)
        return _plain_rows(a, b.mT if which == "dgrad" else b, bias, groups, precision)

    return multiply


def _multiply(
    mode: Mode, which: str, a: Operand, b: Operand, groups: Groups, dtype: jnp.dtype, bias: jax.Array | None = None
) -> jax.Array:
    """The "fprop" of (x, weight), the "dgrad" of (dy, weight) or the "wgrad" of (x, dy)."""
    b = b if which == "wgrad" else whole_weights(mode, b, which)
    if not mode.in_fp8(which):
        assert a.plain is not None and b.plain is not None
        with label(kind="product", role=which):
            return _multiply_plainly(which, mode.precision)(a.plain, b.plain, bias, groups).astype(dtype)
    p, q = a.columnwise if which == "wgrad" else a.rowwise, b.rowwise if which == "dgrad" else b.columnwise
    assert p is not None and q is not None and mode.recipe is not None
    shape = (p.shape[1], q.shape[1], groups.rows) if which == "wgrad" else (groups.rows, *q.shape[1:])
    split, operands = mode.recipe.splits_accumulator(which), f"{p.data.dtype} {q.data.dtype}"
    with label(kind="product", role=which, shape="x".join(map(str, shape)), operands=operands):
        if which != "wgrad":
            return grouped_matmul.by_rows(p, q, bias, groups, dtype=dtype, split=split)
        block_scales = isinstance(mode.recipe, Float8BlockScaling)
        return grouped_matmul.by_groups(p, q, groups, dtype=dtype, split=split, block_scales=block_scales)


@dataclasses.dataclass(frozen=True)
class _GroupedRule(Rule):
    """Its operands are `(x, weights, biases, cached weights, groups)`."""

    dtype: jnp.dtype
    input_dtype: jnp.dtype
    weight_dtype: Any

    def needs(self, operands: Any) -> list[Needs]:
        return [Needs(*map(is_perturbed, operands[:2]))]

    def forward(self, operands: Any, states: Sequence[ScalingState], needs: Sequence[Needs]) -> Any:
        (x, weight, bias, cached, groups), (mode,), (state,) = operands, self.modes, states
        with label(kind="quantize", role="input"):
            inputs = grouped_cast.quantize(x, groups, mode.scales(state), mode.request("input", needs[0], self.dtype))
        with label(kind="quantize", role="weight"):
            request = mode.request("weight", needs[0], self.dtype)
            weights = jax.vmap(functools.partial(weight_operand, request=request))(weight, cached, mode.scales(state))
        observations = (
            mode.observe(state, "input", inputs.amax, lambda: x, groups),
            mode.observe(state, "weight", weights.amax, lambda: in_high_precision(weight), groups),
        )
        y = _multiply(mode, "fprop", inputs, weights, groups, self.dtype, bias)
        return y, [Residual.of(mode, inputs, weights, observations)], (bias, groups)

    def backward(
        self,
        saved: Any,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: Any,
    ) -> Any:
        (bias, groups), (kept,), (mode,), (state,), (wanted,) = saved, residuals, self.modes, states, needs
        dy = instantiated(cotangents, (saved, residuals))
        request = dataclasses.replace(mode.request("grad_output", wanted, self.dtype), column_sum=bias is not None)
        with label(kind="quantize", role="grad_output"):
            gradient = grouped_cast.quantize(dy, groups, mode.scales(state), request)
        observed = mode.observe(state, "grad_output", gradient.amax, lambda: dy, groups)
        gradient = mode.flag_overflow(gradient, kept.observations[0])
        dx = _multiply(mode, "dgrad", gradient, kept.weight, groups, self.input_dtype) if wanted.dgrad else None
        dweight = _multiply(mode, "wgrad", kept.x, gradient, groups, self.weight_dtype) if wanted.wgrad else None
        dbias = None if gradient.column_sum is None else gradient.column_sum.astype(bias.dtype)
        return (dx, dweight, dbias, None, None), [observed]
