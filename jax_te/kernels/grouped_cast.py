"""Quantizing groups of rows, each as if it were a tensor of its own.

The FP8 forms are stacks of `Groups`' blocks: `[blocks, 128, C]` row-wise and `[blocks, C, 128]` column-wise. The amax
and the column sum have a leading axis of groups.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_te.kernels import group_scales
from jax_te.kernels.expert_rows import Activated, Gathered, Rows, values_of
from jax_te.kernels.groups import Groups
from jax_te.kernels.table import Kernel
from jax_te.quantization import floats
from jax_te.quantization.operand import Form, Operand, Request, make_operand
from jax_te.quantization.quantizer import saturating_cast
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.quantization.two_levels import quantize_in_two_levels


def quantize(
    x: Rows, groups: Groups, scales: jax.Array | None, request: Request, seed: jax.Array | None = None
) -> Operand:
    """The requested forms of `x`, `[rows, C]`. Delayed `scales` have one row for each group."""
    if isinstance(x, Gathered | Activated) and not _CAST_ROWS.obstacle(x, groups, scales, request=request):
        return _CAST_ROWS(x, groups, scales, request=request)
    return _quantize_apart(x, groups, scales, request, seed)


def quantize_gradient(
    activated: Activated,
    dy: jax.Array,
    groups: Groups,
    scales: jax.Array | None,
    request: Request,
    seed: jax.Array | None = None,
) -> tuple[Operand, jax.Array]:
    """From the gradient of `activated`: the requested forms of its input's, and the gradient of each row's gate."""
    operands = activated, dy, groups, scales
    if not _CAST_ROWS_GRADIENT.obstacle(*operands, request=request):
        return _CAST_ROWS_GRADIENT(*operands, request=request)
    return _gradient_apart(*operands, request, seed)


def _gradient_apart(
    activated: Activated,
    dy: jax.Array,
    groups: Groups,
    scales: jax.Array | None,
    request: Request,
    seed: jax.Array | None = None,
) -> tuple[Operand, jax.Array]:
    of_x, of_gates = activated.gradients(dy)
    return _quantize_apart(of_x, groups, scales, request, seed), of_gates


def _quantize_apart(
    rows: Rows, groups: Groups, scales: jax.Array | None, request: Request, seed: jax.Array | None = None
) -> Operand:
    x = values_of(rows)
    plain = None if request.plain is None else x.astype(request.plain)
    request = dataclasses.replace(request, plain=None)
    cast = _CAST_GROUPS.seeded(seed) if request.quantizes else reference
    return dataclasses.replace(cast(x, groups, scales, request=request), plain=plain)


@functools.partial(jax.jit, static_argnames="request")
def reference(
    x: jax.Array, groups: Groups, scales: jax.Array | None, request: Request, seed: jax.Array | None = None
) -> Operand:
    blocks = groups.split(x)
    amax = groups.largest(floats.amax(blocks, (1, 2)))
    operand = _fp8_forms(blocks, groups, scales, amax, request, seed) if request.quantizes else Operand()
    if request.amax:
        operand = dataclasses.replace(operand, amax=amax[:, None])
    if request.column_sum:
        operand = dataclasses.replace(operand, column_sum=groups.total(jnp.sum(blocks, axis=1, dtype=jnp.float32)))
    return operand


def _fp8_forms(
    blocks: jax.Array,
    groups: Groups,
    scales: jax.Array | None,
    amax: jax.Array,
    request: Request,
    seed: jax.Array | None,
) -> Operand:
    if request.format.has_two_levels:
        forms = {form: _in_two_levels(blocks, groups, seed, request, form) for form in request.forms}
        return Operand(forms.get("rowwise"), forms.get("columnwise"))
    # Each block gets its scale from here, so it has nothing left to measure.
    number_format = dataclasses.replace(request.format, measures_unset=False, measures_stale=False)
    of_a_block = Request(number_format, request.rowwise, request.columnwise)
    if number_format.is_per_tensor:
        block_scales = group_scales.of_tensors(request, groups, scales, amax)
        return jax.vmap(lambda block, scale: make_operand(block, of_a_block, scale[None]))(blocks, block_scales)
    operand = make_operand(blocks, of_a_block, None)
    if not (request.columnwise and number_format.is_per_row):
        return operand
    scale = group_scales.of_columns(request, groups, floats.amax(blocks, 1), blocks.dtype)
    data = saturating_cast(blocks.mT, scale[..., None], number_format.dtype)
    return dataclasses.replace(operand, columnwise=group_scales.with_row_scales(data, scale))


def _in_two_levels(
    blocks: jax.Array, groups: Groups, seed: jax.Array | None, request: Request, form: Form
) -> QuantizedTensor:
    """An outer scale spans all blocks of its group, unless it is that of one token."""
    values = request.values_for(form, blocks)
    is_per_row = request.format.outer_scale_per_row
    amax = floats.amax(values, 2)[..., None] if is_per_row else floats.amax(values, (1, 2))[:, None, None]
    if not (is_per_row and form == "rowwise"):
        amax = floats.largest_across(groups.largest(amax), request.across(form))[groups.owner]
    return quantize_in_two_levels(values, request.format, amax, seed)


_CAST_GROUPS = Kernel("cast_groups", reference)
_CAST_ROWS = Kernel("cast_expert_rows", _quantize_apart, is_fusion=True)
_CAST_ROWS_GRADIENT = Kernel("cast_expert_rows_gradient", _gradient_apart, is_fusion=True)
