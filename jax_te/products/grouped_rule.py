"""The two passes of a grouped product on one device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike

from jax_te.backend import devices, manual_axes, ragged
from jax_te.backend.labels import label
from jax_te.backend.primitives import batched_like
from jax_te.kernels import grouped_cast, grouped_matmul
from jax_te.kernels.expert_rows import Rows, steps_of, values_of
from jax_te.kernels.groups import BLOCK, Groups
from jax_te.kernels.pending import product_label
from jax_te.products.product import Needs, Observation, Pass, Weight, in_high_precision
from jax_te.products.vjp import Residual, Rule, instantiated, is_perturbed
from jax_te.products.weight_casts import weight_operand
from jax_te.quantization.operand import Operand, Request
from jax_te.scaling.state import ScalingState

_CONTRACT_ROWS = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


class GroupedOperands(NamedTuple):
    """The arrays of a grouped product, or their gradients. All but `x` have a leading axis of groups.

    A rule that runs inside another takes any `Rows` for `x`.
    """

    x: jax.Array
    weight: Weight
    bias: jax.Array | None
    cached: Operand | None
    sizes: jax.Array


class GroupedSaved(NamedTuple):
    bias: jax.Array | None
    groups: Groups


@dataclasses.dataclass(frozen=True)
class GroupedRule(Rule[GroupedOperands, jax.Array, GroupedSaved]):
    """`dtype` is the type of the result, and the other two are those of the gradients. A frozen weight has None."""

    dtype: jnp.dtype
    input_dtype: jnp.dtype
    weight_dtype: jnp.dtype | None

    def needs(self, operands: GroupedOperands) -> list[Needs]:
        return [Needs(dgrad=is_perturbed(operands.x), wgrad=is_perturbed(operands.weight))]

    def forward(
        self, operands: GroupedOperands, states: Sequence[ScalingState], needs: Sequence[Needs]
    ) -> tuple[jax.Array, list[Residual], GroupedSaved]:
        (mode,) = self.modes
        (state,) = states
        (wanted,) = needs
        groups = Groups.of(operands.sizes, len(operands.x))
        with label(kind="quantize", role="input", steps=steps_of(operands.x)):
            x = grouped_cast.quantize(operands.x, groups, mode.scales(state), mode.request("input", wanted, self.dtype))
        with label(kind="quantize", role="weight"):
            cast_one = functools.partial(weight_operand, request=mode.request("weight", wanted, self.dtype))
            weight = jax.vmap(cast_one)(operands.weight, operands.cached, mode.scales(state))
        of_x = mode.observe(state, "input", x.amax, lambda: values_of(operands.x), groups)
        of_weight = mode.observe(state, "weight", weight.amax, lambda: in_high_precision(operands.weight), groups)
        y = self.multiply("fprop", x, weight, groups, self.dtype, operands.bias)
        return y, [Residual.of(mode, x, weight, (of_x, of_weight))], GroupedSaved(operands.bias, groups)

    def backward(
        self,
        saved: GroupedSaved,
        residuals: Sequence[Residual],
        states: Sequence[ScalingState],
        needs: Sequence[Needs],
        cotangents: Rows,
    ) -> tuple[GroupedOperands, list[Observation]]:
        (mode,) = self.modes
        (kept,) = residuals
        (state,) = states
        (wanted,) = needs
        dy = instantiated(cotangents, (saved, residuals))
        request = self.gradient_request(saved, wanted)
        with label(kind="quantize", role="grad_output", steps=steps_of(dy)):
            gradient = grouped_cast.quantize(dy, saved.groups, mode.scales(state), request, kept.seed())
        observed = mode.observe(state, "grad_output", gradient.amax, lambda: values_of(dy), saved.groups)
        return self.gradients(saved, kept, wanted, gradient), [observed]

    def gradient_request(self, saved: GroupedSaved, wanted: Needs) -> Request:
        """The forms of the result's gradient that `gradients` takes."""
        request = self.modes[0].request("grad_output", wanted, self.dtype)
        return dataclasses.replace(request, column_sum=saved.bias is not None)

    def gradients(self, saved: GroupedSaved, kept: Residual, wanted: Needs, gradient: Operand) -> GroupedOperands:
        """From the cast `gradient` of the result, those of the operands."""
        gradient = self.modes[0].flag_overflow(gradient, kept.observations[0])
        of_x = of_weight = of_bias = None
        if wanted.dgrad:
            of_x = self.multiply("dgrad", gradient, kept.weight, saved.groups, self.input_dtype)
        if wanted.wgrad:
            of_weight = self.multiply("wgrad", kept.x, gradient, saved.groups, jnp.dtype(self.weight_dtype))
        if saved.bias is not None and gradient.column_sum is not None:
            of_bias = gradient.column_sum.astype(saved.bias.dtype)
        return GroupedOperands._make((of_x, of_weight, of_bias, None, None))

    def multiply(
        self, which: Pass, a: Operand, b: Operand, groups: Groups, dtype: jnp.dtype, bias: jax.Array | None = None
    ) -> jax.Array:
        """The "fprop" of (x, weight), the "dgrad" of (dy, weight) or the "wgrad" of (x, dy)."""
        (mode,) = self.modes
        if mode.recipe is None or not mode.in_fp8(which):
            with mode.outside_fp8(which):
                return _multiply_plainly(which, mode.precision)(a.plain, b.plain, bias, groups).astype(dtype)
        left, right = mode.forms(which, a, b)
        split = mode.recipe.splits_accumulator(which)
        if which == "wgrad":
            has_blocks = mode.block_length == BLOCK
            with product_label(which, (left.shape[1], right.shape[1], groups.rows), left, right):
                return grouped_matmul.by_groups(left, right, groups, dtype=dtype, split=split, block_scales=has_blocks)
        with product_label(which, (groups.rows, *right.shape[1:]), left, right):
            return grouped_matmul.by_rows(left, right, bias, groups, dtype=dtype, split=split)


def plain_rows(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, groups: Groups, precision: PrecisionLike
) -> jax.Array:
    """The rows of each group times its weight, plus its bias, in high precision."""
    if _has_16_bit_kernels(x, weight, groups):
        y = ragged.by_rows(*manual_axes.alike((x, weight, groups.size)))
    else:
        # JAX maps a ragged product only if all of its operands have the batch in front.
        operands = x, weight, groups.size
        x, weight, sizes = batched_like(operands, operands)
        y = jax.lax.ragged_dot(x, weight, sizes, precision)
    if bias is None:
        return y
    # In float32, because the gradient of this gather is a sum over all of a group's rows.
    return y + jnp.pad(bias.astype(jnp.float32), ((0, 1), (0, 0)))[groups.group_of_rows()].astype(y.dtype)


def _has_16_bit_kernels(a: jax.Array, b: jax.Array, groups: Groups) -> bool:
    return devices.target_of(a, b).is_one_hopper and ragged.is_worthwhile(len(groups.size), a, b)


def _multiply_plainly(which: Pass, precision: PrecisionLike) -> Callable[..., jax.Array]:
    @jax.custom_batching.sequential_vmap  # JAX's ragged products take one batch axis at most
    def multiply(a: jax.Array, b: jax.Array, bias: jax.Array | None, groups: Groups) -> jax.Array:
        if which == "wgrad" and _has_16_bit_kernels(a, b, groups):
            return ragged.by_groups(a, b, groups.size)
        if which == "wgrad":
            return jax.lax.ragged_dot_general(a, b, groups.size, _CONTRACT_ROWS, precision)
        return plain_rows(a, b.mT if which == "dgrad" else b, bias, groups, precision)

    return multiply
