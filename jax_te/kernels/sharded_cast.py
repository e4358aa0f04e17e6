"""Casts under automatic sharding: rows may be cut in any way, and columns unless a norm needs them together."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.backend.partitioning import Split, on_shards
from jax_te.kernels.steps import BoundStep, Norm, Steps
from jax_te.quantization import floats
from jax_te.quantization.operand import Operand, Request
from jax_te.quantization.quantizer import WHOLE_ROW, QuantizedTensor

CastFunction = Callable[..., tuple[Operand, Steps]]
# m: rows; n: columns; N: both halves of a gated matrix, or blocks, as is M; c: the scales of a state
_DIMENSIONS = {"rowwise": "mn", "columnwise": "nm", "plain": "mn", "column_sum": "n", "amax": ""}


def run(
    local: CastFunction,
    reference: CastFunction,
    steps: Steps,
    matrices: tuple[jax.Array | None, ...],
    scales: jax.Array | None,
    request: Request,
    is_backward: bool,
) -> tuple[Operand, Steps]:
    """Run `local(steps, *matrices, scales, request)` on each shard. The first matrix is the steps' input."""
    step, params = (steps[0].step, steps[0].params) if steps else (None, ())
    gated = getattr(step, "gated", False)
    operands = {
        i: ("mN" if gated and i == 0 else "mn", matrix) for i, matrix in enumerate(matrices) if matrix is not None
    }
    forms = {
        name: dimensions.replace("n", "N") if gated and is_backward else dimensions
        for name, dimensions in _DIMENSIONS.items()
        if getattr(request, name) not in (None, False)
    }
    block, (rows, columns) = getattr(request.quantizer, "block", None), next(iter(operands.values()))[1].shape
    of_scales = {name: _scale_dimensions(block, forms[name]) for name in ("rowwise", "columnwise") if name in forms}

    def on(fn: CastFunction, split: Split, *arrays: jax.Array) -> list[jax.Array]:
        given, rest = dict(zip(operands, arrays, strict=False)), arrays[len(operands) :]
        if gated:
            given[0] = _exchange_halves(given[0], 1, split["n"], to_pairs=True)
        own_steps = tuple(BoundStep(op.step, rest[: len(params)]) for op in steps)
        own_scales = None if scales is None else rest[len(params)]
        own_request = dataclasses.replace(request, shared=(split["m"], split["n"]))
        operand, gradients = fn(own_steps, *map(given.get, range(len(matrices))), own_scales, own_request)
        operand = operand.trimmed(len(arrays[0]))
        made = [_combine(name, getattr(operand, name), each, split, request) for name, each in forms.items()]
        scale_invs = [getattr(operand, name).scale_inv for name in of_scales]
        scale_invs = [each[:, 0] if block == (1, WHOLE_ROW) else each for each in scale_invs]
        return made + scale_invs + jax.lax.psum(jax.tree.leaves(gradients), split["m"])

    others = [*(("n", param) for param in params), *([] if scales is None else [("c", scales)])]
    whole = "cn" if isinstance(step, Norm) else "c"
    if block and block[1] != WHOLE_ROW:  # by this operand's shape, shards hold whole blocks
        others.append(("MN", jnp.zeros((-(-rows // block[1]), -(-columns // block[1])))))
        whole += "m" * bool(rows % block[1]) + "n" * bool(columns % block[1])
    results = [*forms.values(), *of_scales.values()]
    made = on_shards(
        lambda split, *arrays: on(local, split, *arrays),
        lambda *arrays: on(reference, {"m": (), "n": ()}, *arrays),
        [*operands.values(), *others],
        results + ["n"] * len(params) if is_backward else results,
        whole=whole,
    )
    fields: dict[str, Any] = dict(zip(forms, made, strict=False))
    for name, scale_inv in zip(of_scales, made[len(forms) :], strict=False):
        data = fields[name]
        by_rows = block == (1, WHOLE_ROW)
        fields[name] = QuantizedTensor(
            data, *((scale_inv[:, None], (1, data.shape[1])) if by_rows else (scale_inv, block))
        )
    if request.amax:
        fields["amax"] = fields["amax"][None]
    return Operand(**fields), tuple(BoundStep(op.step, tuple(made[len(results) :])) for op in steps)


def _scale_dimensions(block: tuple[int, int] | None, of_data: str) -> str:
    if block is None:
        return ""
    return (
        of_data[0]
        if block[1] == WHOLE_ROW
        else (of_data[0] if block[0] == 1 else of_data[0].upper()) + of_data[1].upper()
    )


def _combine(name: str, value: Any, dimensions: str, split: Split, request: Request) -> jax.Array:
    """A shard's field of an operand, as its share of the whole."""
    if name == "amax":
        return floats.largest_across(floats.amax(value), () if request.local_amax else split["m"] + split["n"])
    array = value.data if isinstance(value, QuantizedTensor) else value
    array = jax.lax.psum(array, split["m"]) if name == "column_sum" else array
    return _exchange_halves(array, dimensions.index("N"), split["n"], to_pairs=False) if "N" in dimensions else array


def _exchange_halves(x: jax.Array, axis: int, mesh_axes: tuple[Hashable, ...], to_pairs: bool) -> jax.Array:
    """Between a contiguous shard of `[a | b]` and the matching shards of `a` and of `b`, in two permutations."""
    if not mesh_axes:
        return x
    count, device = jax.lax.axis_size(mesh_axes), jax.lax.axis_index(mesh_axes)
    halves, arrivals, places = jnp.split(x, 2, axis), [], []
    for turn in (0, 1):
        # Half h of device d is piece 2d + h, which pairs on device piece % count. No two moves of a turn collide.
        pieces = [2 * d + (1 - turn if count % 2 == 0 and 2 * d >= count else turn) for d in range(count)]
        moves = [(divmod(piece, 2), divmod(piece, count)[::-1])[:: 1 if to_pairs else -1] for piece in pieces]
        sent, placed = (jnp.array([half for _, half in sorted(ends)])[device] for ends in zip(*moves, strict=True))
        route = [(source, target) for (source, _), (target, _) in moves]
        arrivals.append(jax.lax.ppermute(jax.lax.select_n(sent, *halves), mesh_axes, route))
        places.append(placed)
    return jnp.concatenate([jax.lax.select_n(place, *arrivals) for place in (places[0], 1 - places[0])], axis)
