"""Quantizing groups of rows, each as if it were a tensor of its own.

The FP8 forms are stacks of `Groups`' blocks: `[blocks, 128, C]` row-wise and `[blocks, C, 128]` column-wise. The amax
and the column sum have a leading axis of groups.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_te.kernels import group_scales
from jax_te.kernels.groups import Groups
from jax_te.kernels.table import Kernel
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand, Request, make_operand
from jax_te.quantization.quantizer import saturating_cast


def quantize(x: jax.Array, groups: Groups, scales: jax.Array | None, request: Request) -> Operand:
    """The requested forms of `x`, `[rows, C]`. Delayed `scales` have one row for each group."""
    plain = None if request.plain is None else x.astype(request.plain)
    request = dataclasses.replace(request, plain=None)
    cast = _CAST_GROUPS if request.quantizes else reference
    return dataclasses.replace(cast(x, groups, scales, request=request), plain=plain)


@functools.partial(jax.jit, static_argnames="request")
def reference(x: jax.Array, groups: Groups, scales: jax.Array | None, request: Request) -> Operand:
    blocks = groups.split(x)
    amax = groups.largest(floats.amax(blocks, (1, 2)))
    operand = _fp8_forms(blocks, groups, scales, amax, request) if request.quantizes else Operand()
    if request.amax:
        operand = dataclasses.replace(operand, amax=amax[:, None])
    if request.column_sum:
        operand = dataclasses.replace(operand, column_sum=groups.total(jnp.sum(blocks, axis=1, dtype=jnp.float32)))
    return operand


def _fp8_forms(
    blocks: jax.Array, groups: Groups, scales: jax.Array | None, amax: jax.Array, request: Request
) -> Operand:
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


_CAST_GROUPS = Kernel("cast_groups", reference)
