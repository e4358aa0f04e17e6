"""The Hopper cast of groups of rows: `block_cast`, with each row of tiles taken from one block of a group."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_te.kernels import group_scales
from jax_te.kernels.expert_rows import Activated, Gathered, Rows
from jax_te.kernels.groups import BLOCK, Groups
from jax_te.kernels.hopper import activation, block_cast, line_cast
from jax_te.kernels.hopper.block_loader import STRIP
from jax_te.kernels.hopper.mosaic import Arrays
from jax_te.kernels.hopper.prologue import Prologue
from jax_te.kernels.steps import Activation
from jax_te.quantization import floats
from jax_te.quantization.operand import Form, Operand, Request
from jax_te.quantization.quantizer import scale_for
from jax_te.quantization.tensor import QuantizedTensor

Run = Callable[..., Arrays]  # `block_cast.run`, on one matrix and its groups


@functools.partial(jax.jit, static_argnames="request")
def quantize(rows: Rows, groups: Groups, scales: jax.Array | None, request: Request) -> Operand:
    operand, _ = _quantize(_prologue(rows, groups), groups, scales, request)
    return operand


@functools.partial(jax.jit, static_argnames="request")
def quantize_gradient(
    activated: Activated, dy: jax.Array, groups: Groups, scales: jax.Array | None, request: Request
) -> tuple[Operand, jax.Array]:
    step = activated.activation
    x = activated.x
    matrices = _at_least_a_block(dy.astype(x.dtype)), _at_least_a_block(x)
    gates = _by_block(activated.gates, groups)
    gradients = functools.partial(_gated_gradients, step)
    source = Prologue(gradients, dy.shape[1], matrices, (gates,), parts=step.parts, sums_rows=True, rounded_to=x.dtype)
    operand, outs = _quantize(source, groups, scales, request)
    of_gates = outs["row_sum"][: source.width // STRIP[1]].sum(axis=0)
    return operand, groups.join(of_gates.reshape(groups.blocks, BLOCK, 1))[:, 0]


def _prologue(rows: Rows, groups: Groups) -> Prologue:
    if isinstance(rows, Gathered):
        return dataclasses.replace(Prologue.of(rows.matrix), row_index=_by_block(rows.index, groups))
    if not isinstance(rows, Activated):
        return Prologue.of(_at_least_a_block(rows))
    step = rows.activation
    x = _at_least_a_block(rows.x)
    gates = _by_block(rows.gates, groups)
    # Rounded, as it is under a mesh, where XLA writes the activation's output before it is cast.
    return Prologue(functools.partial(_gated, step), x.shape[1] // step.parts, (x,), (gates,), rounded_to=x.dtype)


def _at_least_a_block(x: jax.Array) -> jax.Array:
    return x if len(x) >= BLOCK else jnp.pad(x, ((0, BLOCK - len(x)), (0, 0)))


def _by_block(of_rows: jax.Array, groups: Groups) -> jax.Array:
    """From an entry for each row, to one for each row of each block."""
    return groups.split(of_rows[:, None]).ravel()


def _gated(step: Activation, *tiles: jax.Array) -> list[jax.Array]:
    *halves, gates = tiles
    (value,) = activation.activate(step, *halves)
    return [value * gates]


def _gated_gradients(step: Activation, dy: jax.Array, *tiles: jax.Array) -> list[jax.Array]:
    """The gradient of each half, and the terms of the gates' gradient."""
    *halves, gates = tiles
    (value,) = activation.activate(step, *halves)
    return [*activation.gradient(step, dy * gates, *halves), dy * value]


def _quantize(source: Prologue, groups: Groups, scales: jax.Array | None, request: Request) -> tuple[Operand, Arrays]:
    """The operand, and all outputs of the kernel that has made it."""
    dtype = source.matrices[0].dtype
    width = source.width * source.parts
    run = functools.partial(block_cast.run, source, groups=groups, source_dtype=dtype)
    measure: list[Form] = ["rowwise"] if request.amax else []
    if request.format.is_per_tensor:
        scale = _tensor_scales(run, groups, scales, request)
        outs = run(request, scales={"tile": scale}, measure=measure)
        tensors = {form: QuantizedTensor(_data(outs, form), floats.divide(1.0, scale)) for form in request.forms}
    elif request.format.is_per_row:
        tables = _row_scales(run, groups, request, dtype)
        outs = run(request, scales=tables, measure=measure)
        tensors = {form: _with_row_scales(outs, form, tables[form]) for form in request.forms}
    else:
        is_quick = line_cast.covers(source, request)
        outs = line_cast.run(source, groups, request) if is_quick else run(request, measure=measure)
        tensors = {form: _with_block_scales(outs, form, groups, request) for form in request.forms}
    operand = Operand(
        tensors.get("rowwise"),
        tensors.get("columnwise"),
        amax=_amax_of_groups(outs, groups)[:, None] if request.amax else None,
        column_sum=groups.total(outs["column_sum"][:, :width]) if request.column_sum else None,
    )
    return operand, outs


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


def _with_row_scales(outs: Arrays, form: Form, table: jax.Array) -> QuantizedTensor:
    data = _data(outs, form)
    return group_scales.with_row_scales(data, table.reshape(len(data), -1)[:, : data.shape[1]])


def _with_block_scales(outs: Arrays, form: Form, groups: Groups, request: Request) -> QuantizedTensor:
    block = request.format.block
    assert block is not None
    data = _data(outs, form)
    table = outs[f"{form}_scale_inv"]
    if form == "columnwise":
        return QuantizedTensor(data, table[:, : data.shape[1] : block[0], None], block)
    return QuantizedTensor(data, table[:, :: block[0]].T.reshape(groups.blocks, -1, len(table)), block)


def _data(outs: Arrays, form: Form) -> jax.Array:
    """A form's FP8 values as a stack of blocks. The kernel writes the row-wise ones as one matrix."""
    if form == "columnwise":
        return outs[form]
    return outs[form].reshape(-1, BLOCK, outs[form].shape[1])


def _amax_of_groups(outs: Arrays, groups: Groups) -> jax.Array:
    of_blocks = floats.amax(outs["rowwise_amax"].reshape(-1, groups.blocks, BLOCK), (0, 2))
    return groups.largest(of_blocks)
