"""`ragged_dot` in FP8: each group of consecutive rows is multiplied by its own expert's weight."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_te import explicit_axes, floats, manual_axes, probes, tally
from jax_te.chain import check_types
from jax_te.chain_rules import warn_of_plain_gradient
from jax_te.dot import as_operands
from jax_te.kernels import platform, ragged_cast, ragged_matmul
from jax_te.kernels.groups import Groups
from jax_te.labels import label
from jax_te.operand import Operand
from jax_te.product import Mode, Product, Weight, calibrate, in_high_precision, warn_if_never_updated, weight_operand
from jax_te.quantize import QuantizedTensor, Role
from jax_te.recipes import DelayedScaling, Float8BlockScaling
from jax_te.state import UNSEEN, ScalingState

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
    """
    lhs, weight, dtype = as_operands(lhs, rhs, preferred_element_type)
    return ragged_product(lhs, Product(weight, state, precision=precision), None, group_sizes, dtype)


class _Plan(NamedTuple):
    mode: Mode
    dtype: jnp.dtype
    input_dtype: jnp.dtype
    weight_dtype: jnp.dtype | None


def ragged_product(x: jax.Array, product: Product, bias: jax.Array | None, sizes: Any, dtype: jnp.dtype) -> jax.Array:
    """The rows of each group times its weight, plus its row of `bias`."""
    weight, state = product.weight, product.state
    if x.ndim != 2 or weight.ndim != 3 or x.shape[1] != weight.shape[1] or not weight.shape[0]:
        raise ValueError(
            f"A ragged product takes an input [rows, in] and weights [groups, in, out]; got {x.shape} and "
            f"{weight.shape}. Call a stack of layers under scan or vmap."
        )
    sizes, mode = _checked_sizes(sizes, weight.shape[0], len(x)), _mode(product)
    if mode.is_plain:
        _calibrate(product, mode, x, sizes)
    else:
        check_types(x.dtype, weight, dtype)
        warn_if_never_updated(state, mode)
        _warn_of_automatic_sharding()
    if mode.reports:
        state.probe.witness.saw_forward = True
    run = functools.partial(_run, _Plan(mode, dtype, x.dtype, getattr(weight, "dtype", None)))
    args = (x, weight, bias, state, sizes)
    if explicit_axes.in_use():
        return explicit_axes.run_automatically(run, explicit_axes.product_spec(x, weight), *args)
    return run(*args)


def _run(plan: _Plan, x: jax.Array, weight: Weight, bias: Any, state: ScalingState, sizes: jax.Array) -> jax.Array:
    args = (x, weight, bias, state, Groups.of(sizes, len(x)))
    x, weight, bias, state, groups = args = manual_axes.vary(args, manual_axes.varying(args))
    if not plan.mode.is_plain:
        return _ragged(plan, *args)
    return _plain_rows(x.astype(plan.dtype), in_high_precision(weight, plan.dtype), bias, groups, plan.mode.precision)


def _warn_of_automatic_sharding() -> None:
    if platform.compute_capability() == platform.HOPPER and platform.obstacle():
        warnings.warn(
            "With several GPUs, the ragged FP8 kernels run only inside a shard_map over all mesh axes, or under "
            "jax.set_mesh with a mesh of one device. This product takes XLA's much slower path.",
            stacklevel=4,
        )


def _checked_sizes(sizes: Any, count: int, rows: int) -> jax.Array:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(sizes))
    sizes = jnp.asarray(sizes) if is_traced else np.asarray(sizes)
    if sizes.shape != (count,) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ValueError(f"{count} groups need {count} integer sizes; got {sizes.dtype} of shape {sizes.shape}.")
    if not is_traced and (sizes.min() < 0 or sizes.sum() > rows):
        raise ValueError(f"Group sizes must be at least 0 and add up to at most the {rows} rows; got {sizes.tolist()}.")
    return jnp.asarray(sizes)


def _mode(product: Product) -> Mode:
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
    return Mode.of(dataclasses.replace(product, state=state))


def _calibrate(product: Product, mode: Mode, x: jax.Array, sizes: jax.Array) -> None:
    if product.record is None or not (mode.calibrating and isinstance(mode.recipe, DelayedScaling)):
        return calibrate(product, mode, x)
    x, weight = jax.lax.stop_gradient((x, in_high_precision(product.weight, jnp.float32)))
    groups = Groups.of(sizes, len(x))
    amaxes = groups.largest(floats.amax(groups.split(x), (1, 2))), floats.amax(weight, (1, 2))
    product.record(product.state.calibrated(*amaxes, mode.recipe))


def _plain_rows(x: jax.Array, weight: jax.Array, bias: jax.Array | None, groups: Groups, precision: Any) -> jax.Array:
    y = jax.lax.ragged_dot(x, weight, groups.size, precision)
    if bias is None:
        return y
    # In float32, because the gradient of this gather is a sum over all of a group's rows.
    return y + jnp.pad(bias.astype(jnp.float32), ((0, 1), (0, 0)))[groups.group_of_rows()].astype(y.dtype)


def _multiply(
    mode: Mode, which: str, a: Operand, b: Operand, groups: Groups, dtype: jnp.dtype, bias: jax.Array | None = None
) -> jax.Array:
    """The "fprop" of (x, weight), the "dgrad" of (dy, weight) or the "wgrad" of (x, dy)."""
    if not mode.in_fp8(which):
        assert a.plain is not None and b.plain is not None
        with label(kind="product", role=which):
            if which == "wgrad":
                y = jax.lax.ragged_dot_general(a.plain, b.plain, groups.size, _CONTRACT_ROWS, mode.precision)
            else:
                y = _plain_rows(a.plain, b.plain.mT if which == "dgrad" else b.plain, bias, groups, mode.precision)
        return y.astype(dtype)
    p, q = a.columnwise if which == "wgrad" else a.rowwise, b.rowwise if which == "dgrad" else b.columnwise
    assert p is not None and q is not None and mode.recipe is not None
    shape = (p.shape[1], q.shape[1], groups.rows) if which == "wgrad" else (groups.rows, *q.shape[1:])
    split, operands = mode.recipe.splits_accumulator(which), f"{p.data.dtype} {q.data.dtype}"
    with label(kind="product", role=which, shape="x".join(map(str, shape)), operands=operands):
        if which != "wgrad":
            return ragged_matmul.by_rows(p, q, bias, groups, dtype=dtype, split=split)
        block_scales = isinstance(mode.recipe, Float8BlockScaling)
        return ragged_matmul.by_groups(p, q, groups, dtype=dtype, split=split, block_scales=block_scales)


def _forward(plan: _Plan, dgrad: bool, wgrad: bool, *args: Any) -> tuple[jax.Array, Any]:
    (x, weight, bias, state, groups), mode = args, plan.mode
    with label(kind="quantize", role="input"):
        request = mode.request("input", "fprop", "wgrad" if wgrad else None, plan.dtype)
        inputs = ragged_cast.quantize(x, groups, mode.scales(state), request)
    with label(kind="quantize", role="weight"):
        request = mode.request("weight", "dgrad" if dgrad else None, "fprop", plan.dtype)
        weights = jax.vmap(lambda w, scales: weight_operand(w, None, scales, request))(weight, mode.scales(state))
    y = _multiply(mode, "fprop", inputs, weights, groups, plan.dtype, bias)
    inputs_plain = inputs.plain if wgrad and not mode.in_fp8("wgrad") else None
    weights_plain = weights.plain if dgrad and not mode.in_fp8("dgrad") else None
    inputs = dataclasses.replace(inputs, rowwise=None, plain=inputs_plain)
    weights, measured = dataclasses.replace(weights, columnwise=None, plain=weights_plain), []
    if mode.measures:
        of_weights = jax.vmap(lambda w, state: mode.measure(in_high_precision(w, jnp.float32), state, "weight"))
        measured = [_measure(mode, x, state, groups, "input"), of_weights(weight, _without_probe(state))]
    return y, (inputs, weights, bias, state, groups, measured)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _ragged(plan: _Plan, x: jax.Array, weight: Weight, bias: Any, state: ScalingState, groups: Groups) -> jax.Array:
    return _forward(plan, False, False, x, weight, bias, state, groups)[0]


def _ragged_forward(plan: _Plan, x: Any, weight: Any, *rest: Any) -> tuple[jax.Array, Any]:
    wgrad = not isinstance(weight, QuantizedTensor) and weight.perturbed
    return _forward(plan, x.perturbed, wgrad, *custom_vjp_primal_tree_values((x, weight, *rest)))


def _ragged_backward(plan: _Plan, residuals: Any, dy: Any) -> Any:
    (inputs, weights, bias, state, groups, measured), mode = residuals, plan.mode
    if isinstance(dy, SymbolicZero):
        dy = manual_axes.vary(jnp.zeros(dy.shape, dy.dtype), manual_axes.varying(residuals))
    dgrad = weights.rowwise is not None or weights.plain is not None
    wgrad = inputs.columnwise is not None or inputs.plain is not None
    request = mode.request("grad_output", "dgrad" if dgrad else None, "wgrad" if wgrad else None, plan.dtype)
    with label(kind="quantize", role="grad_output"):
        request = dataclasses.replace(request, column_sum=bias is not None)
        gradient = ragged_cast.quantize(dy, groups, mode.scales(state), request)
    dx = dweight = None
    if dgrad:
        dx = _multiply(mode, "dgrad", gradient, weights, groups, plan.input_dtype)
    if wgrad and plan.weight_dtype is not None:
        dweight = _multiply(mode, "wgrad", inputs, gradient, groups, plan.weight_dtype)
    probe = probes.Probe(None, None, state.probe.witness) if mode.measures else None
    if mode.reports:
        probe = _report(mode, state, groups, inputs, weights, gradient)
    elif mode.is_delayed:
        warn_of_plain_gradient()
    if mode.measures and probe:
        measured = jnp.stack([*measured, _measure(mode, dy, state, groups, "grad_output")], axis=1)
        if state.probe.statistics.ndim < measured.ndim:  # a plain state without a history has no axis of groups
            measured = measured.sum(axis=0)
        probe = dataclasses.replace(probe, statistics=measured)
    dbias = None if gradient.column_sum is None else gradient.column_sum.astype(bias.dtype)
    return dx, dweight, dbias, probe and ScalingState(state.recipe, probe=probe), None


def _measure(mode: Mode, x: jax.Array, state: ScalingState, groups: Groups, role: Role) -> jax.Array:
    """The statistics of each group's rows."""

    def of_group(group: tuple[jax.Array, jax.Array, ScalingState]) -> jax.Array:
        start, size, state = group
        rows = jnp.where(jnp.arange(len(x))[:, None] < size, jnp.roll(x, -start, axis=0), 0)
        count = size.astype(jnp.float32) * x.shape[1]  # without the zeros that stand in for other groups' rows
        return jnp.where(size > 0, mode.measure(rows, state, role).at[2 * tally.SLOTS].set(count), 0)

    return jax.lax.map(of_group, (groups.block_start[groups.first_block], groups.size, _without_probe(state)))


def _without_probe(state: ScalingState) -> ScalingState:
    return dataclasses.replace(state, probe=None)


def _report(mode: Mode, state: ScalingState, groups: Groups, x: Operand, weight: Operand, dy: Operand) -> probes.Probe:
    """An idle expert has seen no input and no gradient. Its weight is quantized all the same, as in TE."""
    recipe = mode.recipe
    assert isinstance(recipe, DelayedScaling) and x.amax is not None and dy.amax is not None
    is_idle = (groups.size == 0)[:, None]
    seen = [floats.from_bits(jnp.where(is_idle, UNSEEN, floats.to_bits(amax))) for amax in (x.amax, dy.amax)]
    return jax.vmap(lambda state, amaxes: probes.report(state, recipe, amaxes))(state, (seen[0], weight.amax, seen[1]))


_ragged.defvjp(_ragged_forward, _ragged_backward, symbolic_zeros=True)
