"""Quantizing groups of rows, each as if it were a tensor of its own.

The FP8 forms are stacks of `Groups`' blocks: `[blocks, 128, C]` row-wise and `[blocks, C, 128]` column-wise. The amax
and the column sum have a leading axis of groups.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jax_te.backend import devices
from jax_te.kernels.groups import BLOCK, Groups
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand, Request, make_operand
from jax_te.quantization.quantizer import WHOLE_ROW, QuantizedTensor, saturating_cast


def quantize(x: jax.Array, groups: Groups, scales: jax.Array | None, request: Request) -> Operand:
    """The requested forms of `x`, `[rows, C]`. Delayed `scales` have one row for each group."""
    plain = None if request.plain is None else x.astype(request.plain)
    request = dataclasses.replace(request, plain=None)
    if request.quantizes:
        operand = devices.select(_on_hopper, reference, x, _uncovered(x, request), request=request)(x, groups, scales)
    else:
        operand = reference(x, groups, scales, request)
    return dataclasses.replace(operand, plain=plain)


def _uncovered(x: jax.Array, request: Request) -> str | None:
    assert request.quantizer is not None
    if request.quantizer.rounding == "e8m0":
        return "no kernel for these scales"
    return None if x.size and x.shape[1] % BLOCK == 0 else f"{x.shape[1]} features are no multiple of {BLOCK}"


def _tensor_scales(request: Request, groups: Groups, scales: jax.Array | None, amax: jax.Array | None) -> jax.Array:
    """Each block's copy of its group's one scale."""
    assert request.quantizer is not None
    scale = None if scales is None else scales[:, request.column]
    if request.quantizer.must_measure(scale):
        assert amax is not None
        scale = request.quantizer.tensor_scale(scale, floats.largest_across(amax, request.across()))
    assert scale is not None
    return scale[groups.owner]


def _scaled_lines(data: jax.Array, scale: jax.Array) -> QuantizedTensor:
    return QuantizedTensor(data, floats.divide(1.0, scale)[..., None], (1, max(data.shape[-1], 1)))


def _column_scales(request: Request, groups: Groups, amaxes: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Under row scaling, a column's scale spans all blocks of its group."""
    assert request.quantizer is not None
    largest = floats.largest_across(groups.largest(amaxes), request.across("columnwise"))
    return request.quantizer.scale_for(largest, dtype)[groups.owner]


@functools.partial(jax.jit, static_argnames="request")
def reference(x: jax.Array, groups: Groups, scales: jax.Array | None, request: Request) -> Operand:
    blocks, quantizer = groups.split(x), request.quantizer
    amax = groups.largest(floats.amax(blocks, (1, 2)))
    forms = Request(quantizer, request.rowwise, request.columnwise)
    if quantizer is None or quantizer.block is not None:
        operand = make_operand(blocks, forms, None)
    else:
        scale = _tensor_scales(request, groups, scales, amax)
        operand = jax.vmap(lambda block, scale: make_operand(block, forms, scale[None]))(blocks, scale)
    if request.columnwise and quantizer is not None and quantizer.block == (1, WHOLE_ROW):
        scale = _column_scales(request, groups, floats.amax(blocks, 1), x.dtype)
        data = saturating_cast(blocks.mT, scale[..., None], quantizer.dtype)
        operand = dataclasses.replace(operand, columnwise=_scaled_lines(data, scale))
    column_sum = groups.total(jnp.sum(blocks, axis=1, dtype=jnp.float32)) if request.column_sum else None
    return dataclasses.replace(operand, amax=amax[:, None] if request.amax else None, column_sum=column_sum)


@functools.partial(jax.jit, static_argnames="request")
def _on_hopper(x: jax.Array, groups: Groups, scales: jax.Array | None, request: Request) -> Operand:
    from jax_te.kernels.hopper import block_cast
    from jax_te.kernels.hopper.prologue import Prologue

    quantizer, forms, count, width = request.quantizer, block_cast.layouts(request), groups.blocks, x.shape[1]
    assert quantizer is not None
    source = Prologue(lambda x: [x], width, (jnp.pad(x, ((0, max(BLOCK - len(x), 0)), (0, 0))),))
    run = functools.partial(block_cast.run, source, groups=groups, source_dtype=x.dtype)
    shapes = {"rowwise": (count, BLOCK, width), "columnwise": (count, width, BLOCK)}
    measure = ["rowwise"] if request.amax else []

    def group_amax(made: dict[str, jax.Array]) -> jax.Array:
        return groups.largest(floats.amax(made["rowwise_amax"].reshape(-1, count, BLOCK), (0, 2)))

    if quantizer.block is None:
        amax = None
        if quantizer.must_measure(scales):
            delayed = None if scales is None else scales[groups.owner, request.column]
            amax = group_amax(run(Request(), measure=["rowwise"], unless=delayed))
        scale = _tensor_scales(request, groups, scales, amax)
        made = run(request, scales={"tile": scale}, measure=measure)
        tensors = {name: QuantizedTensor(made[name].reshape(shapes[name]), floats.divide(1.0, scale)) for name in forms}
    elif quantizer.block[1] == WHOLE_ROW:
        seen, lines = run(Request(), measure=forms), {}
        if request.rowwise:
            lines["rowwise"] = quantizer.scale_for(floats.amax(seen["rowwise_amax"], 0), x.dtype)[None]
        if request.columnwise:
            lines["columnwise"] = _column_scales(request, groups, seen["columnwise_amax"], x.dtype)
        made = run(request, scales=lines, measure=measure)
        tensors = {
            name: _scaled_lines(made[name].reshape(shapes[name]), lines[name].reshape(count, -1)) for name in forms
        }
    else:
        made, tensors = run(request, measure=measure), {}
        for name in forms:
            table = made[f"{name}_scale_inv"][:, :: quantizer.block[0]]
            scale_inv = table.T.reshape(count, -1, len(table)) if name == "rowwise" else table[..., None]
            tensors[name] = QuantizedTensor(made[name].reshape(shapes[name]), scale_inv, quantizer.block)
    return Operand(
        tensors.get("rowwise"),
        tensors.get("columnwise"),
        amax=group_amax(made)[:, None] if request.amax else None,
        column_sum=groups.total(made["column_sum"]) if request.column_sum else None,
    )
