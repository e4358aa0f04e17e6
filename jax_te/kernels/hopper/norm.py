"""The Hopper kernels that work on whole rows: a norm's statistics, and its backward pass with a residual."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices
from jax_te.kernels.hopper import mosaic, ptx
from jax_te.kernels.steps import BoundStep, Norm

_WIDEST = 8192  # of a row that fits a warpgroup's registers
_SLICE = 4096  # the columns that one block takes of a wider row

Row = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class _Pieces:
    """A row in registers, as pieces of one size. Where that does not divide the width, the last two overlap."""

    width: int

    @property
    def size(self) -> int:
        return min(1 << self.width.bit_length() - 1, 1024) if self.width % ptx.THREADS else self.width

    @property
    def starts(self) -> list[int]:
        return [min(start, self.width - self.size) for start in range(0, self.width, self.size)]

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=math.gcd(self.size // ptx.THREADS, 8))

    def load(self, ref: Any, offset: Any = 0) -> Row:
        windows = (ref.at[pl.ds(offset + start, self.size)] for start in self.starts)
        return [mosaic.load(window, self.layout).astype(jnp.float32) for window in windows]

    def store(self, ref: Any, row: Row, offset: Any = 0) -> None:
        for start, piece in zip(self.starts, row, strict=True):
            ref[pl.ds(offset + start, self.size)] = piece.astype(ref.dtype)

    def mean(self, row: Row) -> jax.Array:
        *others, last = row
        if overlap := -self.width % self.size:
            last = jnp.where(plgpu.broadcasted_iota(jnp.int32, last.shape, 0, layout=self.layout) < overlap, 0.0, last)
        return jnp.sum(sum(others, last)) * (1 / self.width)

    def statistics(self, step: Norm, x: Row) -> tuple[jax.Array, ...]:
        """`Norm.statistics`."""
        mean = (self.mean(x),) if step.subtract_mean else ()
        return jax.lax.rsqrt(self.mean([piece * piece for piece in _centered(x, mean)]) + step.eps), *mean


def _centered(x: Row, mean: Sequence[jax.Array]) -> Row:
    return [piece - mean[0] for piece in x] if mean else x


@functools.partial(jax.jit, static_argnames="step")
def statistics(step: Norm, x: jax.Array) -> tuple[jax.Array, ...]:
    """`Norm.statistics`, as vectors. For rows that do not suit the registers, XLA's reduction is as quick."""
    if not ptx.THREADS <= x.shape[1] <= _WIDEST:
        return tuple(column[:, 0] for column in step.statistics(x.astype(jnp.float32)))
    names, pieces = ("reciprocal", "mean") if step.subtract_mean else ("reciprocal",), _Pieces(x.shape[1])

    def body(ins: dict[str, Any], outs: dict[str, Any], _: Any) -> None:
        row = jax.lax.axis_index("row")
        for name, value in zip(names, pieces.statistics(step, pieces.load(ins["x"].at[row])), strict=True):
            outs[name][row] = value

    outputs = dict.fromkeys(names, jax.ShapeDtypeStruct(x.shape[:1], jnp.float32))
    outs = mosaic.kernel("norm_statistics", body, outputs, {}, grid=(len(x),), grid_names=("row",))({"x": x})
    return tuple(outs[name] for name in names)


def _row_numbers(step: Norm, x: jax.Array, scaled: jax.Array) -> jax.Array:
    """For rows that are cut into slices: `[rows, 4]`, the numbers that `backward` would take from the whole row."""
    reciprocal, *mean = step.statistics(x)
    means = [jnp.mean(term, axis=1, keepdims=True) for term in (scaled * (x - mean[0] if mean else x), scaled)]
    return jnp.concatenate(
        [reciprocal, *(mean or [jnp.zeros_like(reciprocal)]), means[0] * reciprocal, means[1]], axis=1
    )


@functools.partial(jax.jit, static_argnames="dtype")
def backward(
    norm: BoundStep, x: jax.Array, dy: jax.Array, addend: jax.Array | None, dtype: jnp.dtype
) -> tuple[jax.Array, BoundStep]:
    """The gradient of the input plus `addend`, and those of the parameters."""
    step, (rows, width) = norm.step, x.shape
    assert isinstance(step, Norm)
    inputs = {"x": x, "dy": dy, "gamma": norm.params[0]} | ({} if addend is None else {"addend": addend})
    pieces, shift = _Pieces(width if width <= _WIDEST else _SLICE), 1.0 if step.zero_centered_gamma else 0.0
    if (slices := pl.cdiv(width, pieces.width)) > 1:
        gain = norm.params[0].astype(jnp.float32)[None] + shift
        inputs["numbers"] = _row_numbers(step, x.astype(jnp.float32), dy.astype(jnp.float32) * gain)
    resident = devices.multiprocessors() * (2 if pieces.width > 2048 else 4)  # as many as the registers allow
    workers = min(rows, pl.cdiv(resident, slices))

    def body(ins: dict[str, Any], outs: dict[str, Any], _: Any) -> None:
        worker, own_slice = mosaic.divide(jax.lax.axis_index("block"), slices)
        offset = jnp.minimum(own_slice * pieces.width, width - pieces.width) if slices > 1 else 0

        def one_row(turn: jax.Array, sums: list[Row]) -> list[Row]:
            row = worker + turn * workers
            matrices = [ins[name] for name in ("x", "dy", "addend") if name in ins]
            values, gradient, *extra = (pieces.load(matrix.at[row], offset) for matrix in matrices)
            gamma = pieces.load(ins["gamma"], offset)
            numbers = [ins["numbers"][row, index] for index in range(4)] if slices > 1 else []
            reciprocal, *mean = numbers[:2] or pieces.statistics(step, values)
            unit = [piece * reciprocal for piece in _centered(values, mean)]
            scaled = [g * (gain + shift if shift else gain) for g, gain in zip(gradient, gamma, strict=True)]
            along = numbers[2] if numbers else pieces.mean([s * u for s, u in zip(scaled, unit, strict=True)])
            dx = [s - u * along for s, u in zip(scaled, unit, strict=True)]
            dx = _centered(dx, (numbers[3:] or [pieces.mean(scaled)]) if step.subtract_mean else ())
            dx = [sum(others, piece * reciprocal) for piece, *others in zip(dx, *extra, strict=True)]
            pieces.store(outs["dx"].at[row], dx, offset)
            terms = [g * u for g, u in zip(gradient, unit, strict=True)], gradient
            return jax.tree.map(jnp.add, sums, list(terms[: len(sums)]))

        zeros = [plgpu.layout_cast(jnp.zeros(pieces.size, jnp.float32), pieces.layout)] * len(pieces.starts)
        count = mosaic.divide(rows - worker + workers - 1, workers)[0]
        for index, total in enumerate(jax.lax.fori_loop(0, count, one_row, [zeros] * len(norm.params))):
            pieces.store(outs["sums"].at[worker, index], total, offset)

    outputs = {
        "dx": jax.ShapeDtypeStruct(x.shape, dtype),
        "sums": jax.ShapeDtypeStruct((workers, len(norm.params), width), jnp.float32),
    }
    outs = mosaic.kernel("norm_backward", body, outputs, {}, grid=(workers * slices,), grid_names=("block",))(inputs)
    sums = (outs["sums"][:, index].sum(0).astype(param.dtype) for index, param in enumerate(norm.params))
    return outs["dx"], BoundStep(step, tuple(sums))
