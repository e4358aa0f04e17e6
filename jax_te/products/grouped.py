"""`ragged_dot` in FP8: each group of consecutive rows is multiplied by its own expert's weight."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_te.backend import devices, explicit_axes, manual_axes
from jax_te.backend.layout import Layout
from jax_te.kernels.groups import Groups
from jax_te.products.dense import check_types
from jax_te.products.dot import as_operands
from jax_te.products.grouped_rule import GroupedOperands, GroupedRule, plain_rows
from jax_te.products.product import CachedWeight, Mode, Product, Weight, calibrate, in_high_precision
from jax_te.products.sharded.grouped import DeviceSizes, ShardedGroupedRule, whole_copies
from jax_te.products.weight_casts import quantize_weight
from jax_te.quantization import floats
from jax_te.quantization.blocks import padded
from jax_te.quantization.operand import Operand
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.recipes import DelayedScaling
from jax_te.scaling.state import ScalingState

Sizes = ArrayLike | Sequence[int]


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedTensor,
    group_sizes: Sizes,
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
        last group give zeros. Sizes that are negative or exceed the rows raise, or give NaN if they are traced.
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


def ragged_product(
    x: jax.Array, product: Product, bias: jax.Array | None, sizes: Sizes | DeviceSizes, dtype: jnp.dtype
) -> jax.Array:
    """The rows of each group times its weight, plus its row of `bias`."""
    weight = product.weight
    state = product.state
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
    run = functools.partial(_run, GroupedRule((mode,), dtype, x.dtype, getattr(weight, "dtype", None)))
    cached = product.cached.operand if product.cached and mode.weight_is_fp8 else None
    spec = explicit_axes.product_spec(x, weight)
    y = explicit_axes.run_automatically(run, spec, x, weight, bias, cached, state, sizes)
    if not isinstance(sizes, jax.core.Tracer):
        return y
    # Traced sizes cannot raise. Adding -0 changes no bit, fuses into whatever reads the result, and has no gradient.
    fit = (sizes.min() >= 0) & (sizes.max() <= len(x)) & (sizes.sum() <= len(x))
    return y + jnp.where(fit, -0.0, jnp.nan).astype(y.dtype)


def _run(
    rule: GroupedRule,
    x: jax.Array,
    weight: Weight,
    bias: jax.Array | None,
    cached: Operand | None,
    state: ScalingState,
    sizes: jax.Array | DeviceSizes,
) -> jax.Array:
    """Under a mesh with known names, each device multiplies an equal share of the rows."""
    (mode,) = rule.modes
    layout = Layout.current()
    rows = len(x)
    if not isinstance(sizes, DeviceSizes) and layout is not None and rows and not mode.measures:
        x = padded(x, layout.size(layout.axes), 1)
        sizes = DeviceSizes.of(Groups.of(sizes, rows).size, len(x), layout)

    def plainly(x: jax.Array, weight: Weight, bias: jax.Array | None, sizes: jax.Array) -> jax.Array:
        x, weight, bias, groups = manual_axes.alike((x, weight, bias, Groups.of(sizes.ravel(), len(x))))
        return plain_rows(x.astype(rule.dtype), in_high_precision(weight, rule.dtype), bias, groups, mode.precision)

    if not isinstance(sizes, DeviceSizes):
        if mode.is_plain:
            return plainly(x, weight, bias, sizes)
        _warn_of_automatic_sharding(devices.target_of(x, weight))
        return rule(GroupedOperands(x, weight, bias, cached, sizes), [state])
    if mode.is_plain:
        own = jax.P(sizes.layout.axes)
        experts = jax.P(sizes.experts or None)
        run = sizes.layout.on_each_device(plainly, (own, experts, experts, own), own)
        return run(x, in_high_precision(weight, rule.dtype), bias, sizes.sizes)[:rows]
    sharded_rule = ShardedGroupedRule.of(rule, weight, sizes)
    return sharded_rule(GroupedOperands(x, weight, bias, cached, sizes.sizes), [state])[:rows]


def _warn_of_automatic_sharding(target: devices.Target) -> None:
    if target.compute_capability == devices.HOPPER and target.is_left_to_xla:
        warnings.warn(
            "With several GPUs, the ragged FP8 kernels run only under jax.set_mesh with axes named as in "
            "docs/devices.md, or inside a shard_map over all axes. This product takes XLA's much slower path.",
            stacklevel=5,
        )


def _checked_sizes(sizes: Sizes, count: int, rows: int) -> jax.Array:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(sizes))
    sizes = jnp.asarray(sizes) if is_traced else np.asarray(sizes)
    if sizes.shape != (count,) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ValueError(f"{count} groups need {count} integer sizes; got {sizes.dtype} of shape {sizes.shape}.")
    if not is_traced and (sizes.min() < 0 or sizes.sum() > rows):
        raise ValueError(f"Group sizes must be at least 0 and add up to at most the {rows} rows; got {sizes.tolist()}.")
    return jnp.asarray(sizes)


def mode_of_groups(product: Product, *dtypes: jnp.dtype) -> Mode:
    """`Mode.of` for a state that has scales for each group."""
    state = product.state
    count = product.weight.shape[0]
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


def calibrate_groups(product: Product, mode: Mode, x: jax.Array, sizes: jax.Array | DeviceSizes) -> None:
    if product.record is None or not (mode.calibrating and isinstance(mode.recipe, DelayedScaling)):
        return calibrate(product, mode, x)
    x, weight = jax.lax.stop_gradient((x, in_high_precision(product.weight, jnp.float32)))
    assert not isinstance(sizes, DeviceSizes)  # a calibration dispatches as on one device
    groups = Groups.of(sizes, len(x))
    amaxes = groups.largest(floats.amax(groups.split(x), (1, 2))), floats.amax(weight, (1, 2))
    product.record(product.state.calibrated(*amaxes, mode.recipe))
