"""The Hopper cast of groups of rows: `block_cast`, with each row of tiles taken from one block of a group."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_te.kernels import group_scales
from jax_te.kernels.groups import BLOCK, Groups
from jax_te.kernels.hopper import block_cast
from jax_te.kernels.hopper.mosaic import Arrays
from jax_te.kernels.hopper.prologue import Prologue
from jax_te.quantization import floats
from jax_te.quantization.operand import Form, Operand, Request
from jax_te.quantization.quantizer import scale_for
from jax_te.quantization.tensor import QuantizedTensor

Run = Callable[..., Arrays]  # `block_cast.run`, on one matrix and its groups


@functools.partial(jax.jit, static_argnames="request")
def quantize(x: jax.Array, groups: Groups, scales: jax.Array | None, request: Request) -> Operand:
    at_least_a_block = jnp.pad(x, ((0, max(BLOCK - len(x), 0)), (0, 0)))
    run = functools.partial(block_cast.run, Prologue.of(at_least_a_block), groups=groups, source_dtype=x.dtype)
    measure: list[Form] = ["rowwise"] if request.amax else []
    if request.format.is_per_tensor:
        scale = _tensor_scales(run, groups, scales, request)
        outs = run(request, scales={"tile": scale}, measure=measure)
        tensors = {form: QuantizedTensor(_data(outs, form), floats.divide(1.0, scale)) for form in request.forms}
    elif request.format.is_per_row:
        tables = _row_scales(run, groups, request, x.dtype)
        outs = run(request, scales=tables, measure=measure)
        tensors = {
            form: group_scales.with_row_scales(_data(outs, form), tables[form].reshape(groups.blocks, -1))
            for form in request.forms
        }
    else:
        outs = run(request, measure=measure)
        tensors = {form: _with_block_scales(outs, form, groups, request) for form in request.forms}
    return Operand(
        tensors.get("rowwise"),
        tensors.get("columnwise"),
        amax=_amax_of_groups(outs, groups)[:, None] if request.amax else None,
        column_sum=groups.total(outs["column_sum"]) if request.column_sum else None,
    )


def _tensor_scales(run: Run, groups: Groups, scales: jax.Array | None, request: Request) -> jax.Array:
    """The scale of each block. A first pass measures the groups whose scale may have to come from them."""
    amax = None
    if scales is None or request.measures_unset:
        delayed = None if scales is None or request.measures_stale else scales[groups.owner, request.column]
        amax = _amax_of_groups(run(Request(), measure=["rowwise"], unless=delayed), groups)
    return group_scales.of_tensors(request, groups, scales, amax)


def _row_scales(run: Run, groups: Groups, request: Request, source_dtype: jnp.dtype) -> Arrays:
    """For each form, the table of scales that `block_cast.run` takes, from a first pass."""
    seen = run(Request(), measure=request.forms)
    tables = {}
    if request.rowwise:
        tables["rowwise"] = scale_for(request.format, floats.amax(seen["rowwise_amax"], 0), source_dtype)[None]
    if request.columnwise:
        tables["columnwise"] = group_scales.of_columns(request, groups, seen["columnwise_amax"], source_dtype)
    return tables


def _with_block_scales(outs: Arrays, form: Form, groups: Groups, request: Request) -> QuantizedTensor:
    block = request.format.block
    assert block is not None
    table = outs[f"{form}_scale_inv"][:, :: block[0]]
    scale_inv = table.T.reshape(groups.blocks, -1, len(table)) if form == "rowwise" else table[..., None]
    return QuantizedTensor(_data(outs, form), scale_inv, block)


def _data(outs: Arrays, form: Form) -> jax.Array:
    """A form's FP8 values as a stack of blocks. The kernel writes the row-wise ones as one matrix."""
    if form == "columnwise":
        return outs[form]
    return outs[form].reshape(-1, BLOCK, outs[form].shape[1])


def _amax_of_groups(outs: Arrays, groups: Groups) -> jax.Array:
    of_blocks = floats.amax(outs["rowwise_amax"].reshape(-1, groups.blocks, BLOCK), (0, 2))
    return groups.largest(of_blocks)
