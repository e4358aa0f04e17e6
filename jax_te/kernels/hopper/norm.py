"""The Hopper kernels that work on whole rows: a norm's statistics, and its backward pass with a residual."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices, ptx
from jax_te.backend.ptx import Layout, Ref
from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.mosaic import Index, Refs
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
        if self.width % ptx.THREADS == 0:
            return self.width
        return min(1 << (self.width.bit_length() - 1), 1024)

    @property
    def starts(self) -> list[int]:
        return [min(start, self.width - self.size) for start in range(0, self.width, self.size)]

    @property
    def layout(self) -> Layout:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=math.gcd(self.size // ptx.THREADS, 8))

    def load(self, ref: Ref, offset: Index = 0) -> Row:
        windows = (ref.at[pl.ds(offset + start, self.size)] for start in self.starts)
        return [mosaic.load(window, self.layout).astype(jnp.float32) for window in windows]

    def store(self, ref: Ref, row: Row, offset: Index = 0) -> None:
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
    names = ("reciprocal", "mean") if step.subtract_mean else ("reciprocal",)
    pieces = _Pieces(x.shape[1])

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        row = jax.lax.axis_index("block")
        for name, value in zip(names, pieces.statistics(step, pieces.load(ins["x"].at[row])), strict=True):
            outs[name][row] = value

    outputs = dict.fromkeys(names, jax.ShapeDtypeStruct(x.shape[:1], jnp.float32))
    outs = mosaic.kernel("norm_statistics", body, outputs, {}, blocks=len(x))({"x": x})
    return tuple(outs[name] for name in names)


def _row_numbers(step: Norm, x: jax.Array, scaled: jax.Array) -> jax.Array:
    """For rows that are cut into slices: `[rows, 4]`, the numbers that `backward` would take from the whole row.

    They are the reciprocal deviation, the mean, and the means of `scaled`, times the unit row and by itself.
    """
    reciprocal, *mean = step.statistics(x)
    centered = x - mean[0] if mean else x
    along = jnp.mean(scaled * centered, axis=1, keepdims=True) * reciprocal
    mean = mean or [jnp.zeros_like(reciprocal)]
    return jnp.concatenate([reciprocal, *mean, along, jnp.mean(scaled, axis=1, keepdims=True)], axis=1)


def _row_gradient(
    step: Norm, pieces: _Pieces, x: Row, dy: Row, gamma: Row, numbers: Sequence[jax.Array]
) -> tuple[Row, Row, jax.Array]:
    """The gradient of one row, before it is multiplied by the reciprocal deviation; the unit row; and that reciprocal.

    `numbers` are the row's `_row_numbers` if these pieces are only a slice of it, and otherwise empty.
    """
    reciprocal, *mean = numbers[:2] or pieces.statistics(step, x)
    unit = [piece * reciprocal for piece in _centered(x, mean)]
    if step.zero_centered_gamma:
        gamma = [gain + 1.0 for gain in gamma]
    scaled = jax.tree.map(jnp.multiply, dy, gamma)
    along = numbers[2] if numbers else pieces.mean(jax.tree.map(jnp.multiply, scaled, unit))
    dx = [piece - of_unit * along for piece, of_unit in zip(scaled, unit, strict=True)]
    if step.subtract_mean:
        dx = _centered(dx, numbers[3:] or [pieces.mean(scaled)])
    return dx, unit, reciprocal


@functools.partial(jax.jit, static_argnames="dtype")
def backward(
    norm: BoundStep, x: jax.Array, dy: jax.Array, addend: jax.Array | None, dtype: jnp.dtype
) -> tuple[jax.Array, BoundStep]:
    """The gradient of the input plus `addend`, and the gradients of the parameters.

    Each worker takes every nth row, and adds up its own share of the parameters' gradients.
    """
    step = norm.step
    assert isinstance(step, Norm)
    rows, width = x.shape
    matrices = {"x": x, "dy": dy} if addend is None else {"x": x, "dy": dy, "addend": addend}
    inputs = matrices | {"gamma": norm.params[0]}
    pieces = _Pieces(width if width <= _WIDEST else _SLICE)
    slices = pl.cdiv(width, pieces.width)
    if slices > 1:
        gain = norm.params[0].astype(jnp.float32)[None] + float(step.zero_centered_gamma)
        inputs["numbers"] = _row_numbers(step, x.astype(jnp.float32), dy.astype(jnp.float32) * gain)
    resident = devices.multiprocessors() * min(max(_WIDEST // pieces.width, 2), 8)  # as many as the registers allow
    workers = min(rows, pl.cdiv(resident, slices))

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        worker, own_slice = mosaic.divide(jax.lax.axis_index("block"), slices)
        offset = jnp.minimum(own_slice * pieces.width, width - pieces.width) if slices > 1 else 0

        def one_row(turn: jax.Array, sums: list[Row]) -> list[Row]:
            row = worker + turn * workers
            following = jnp.minimum(row + workers, rows - 1)
            for name in matrices:  # the few resident workers would leave the memory idle between their rows
                ptx.prefetch(ins[name].at[following, pl.ds(offset, pieces.width)])
            values = pieces.load(ins["x"].at[row], offset)
            gradient = pieces.load(ins["dy"].at[row], offset)
            residual = pieces.load(ins["addend"].at[row], offset) if "addend" in ins else None
            gamma = pieces.load(ins["gamma"], offset)
            numbers = [ins["numbers"][row, index] for index in range(4)] if slices > 1 else []
            dx, unit, reciprocal = _row_gradient(step, pieces, values, gradient, gamma, numbers)
            dx = [piece * reciprocal for piece in dx]
            if residual is not None:
                dx = jax.tree.map(jnp.add, dx, residual)
            pieces.store(outs["dx"].at[row], dx, offset)
            of_gamma_and_beta = [jax.tree.map(jnp.multiply, gradient, unit), gradient]
            return jax.tree.map(jnp.add, sums, of_gamma_and_beta[: len(sums)])

        zeros = [plgpu.layout_cast(jnp.zeros(pieces.size, jnp.float32), pieces.layout)] * len(pieces.starts)
        turns, _ = mosaic.divide(rows - worker + workers - 1, workers)
        for index, total in enumerate(jax.lax.fori_loop(0, turns, one_row, [zeros] * len(norm.params))):
            pieces.store(outs["sums"].at[worker, index], total, offset)

    outputs = {"dx": jax.ShapeDtypeStruct(x.shape, dtype), "sums": mosaic.floats(workers, len(norm.params), width)}
    outs = mosaic.kernel("norm_backward", body, outputs, {}, blocks=workers * slices)(inputs)
    sums = (outs["sums"][:, index].sum(0).astype(param.dtype) for index, param in enumerate(norm.params))
    return outs["dx"], BoundStep(step, tuple(sums))
