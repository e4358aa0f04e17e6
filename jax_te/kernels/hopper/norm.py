"""The Hopper kernels that work on whole rows: a norm's statistics, and its backward pass with a residual."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import devices
from jax_te.kernels.hopper import mosaic, ptx
from jax_te.kernels.steps import BoundStep, Norm


def _layout(width: int) -> Any:
    return plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // ptx.THREADS, 8))


def _load_row(ref: Any) -> jax.Array:
    return mosaic.load(ref, _layout(ref.shape[0])).astype(jnp.float32)


def _mean(row: jax.Array) -> jax.Array:
    return jnp.sum(row) * (1 / len(row))


def _center(step: Norm, x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """The row less its mean, and `Norm.statistics`."""
    mean = (_mean(x),) if step.subtract_mean else ()
    x = x - mean[0] if mean else x
    return x, (jax.lax.rsqrt(_mean(x * x) + step.eps), *mean)


@functools.partial(jax.jit, static_argnames="step")
def statistics(step: Norm, x: jax.Array) -> tuple[jax.Array, ...]:
    """`Norm.statistics`, as vectors."""
    names = ("reciprocal", "mean") if step.subtract_mean else ("reciprocal",)

    def body(ins: dict[str, Any], outs: dict[str, Any], _: Any) -> None:
        row = jax.lax.axis_index("row")
        for name, value in zip(names, _center(step, _load_row(ins["x"].at[row]))[1], strict=True):
            outs[name][row] = value

    outputs = dict.fromkeys(names, jax.ShapeDtypeStruct(x.shape[:1], jnp.float32))
    outs = mosaic.kernel("norm_statistics", body, outputs, {}, grid=(len(x),), grid_names=("row",))({"x": x})
    return tuple(outs[name] for name in names)


@functools.partial(jax.jit, static_argnames="dtype")
def backward(
    norm: BoundStep, x: jax.Array, dy: jax.Array, addend: jax.Array | None, dtype: jnp.dtype
) -> tuple[jax.Array, BoundStep]:
    """The gradient of the input plus `addend`, and those of the parameters."""
    step, (rows, width) = norm.step, x.shape
    assert isinstance(step, Norm)
    workers = min(rows, devices.multiprocessors() * (2 if width > 2048 else 4))  # as many as the registers allow

    def body(ins: dict[str, Any], outs: dict[str, Any], _: Any) -> None:
        worker = jax.lax.axis_index("worker")

        def one_row(turn: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            row = worker + turn * workers
            matrices = [ins[name] for name in ("x", "dy", "addend") if name in ins]
            values, gradient, *extra = (_load_row(matrix.at[row]) for matrix in matrices)
            gamma = _load_row(ins["gamma"])
            centered, (reciprocal, *_) = _center(step, values)
            unit, scaled = centered * reciprocal, gradient * (gamma + 1.0 if step.zero_centered_gamma else gamma)
            dx = scaled - unit * _mean(scaled * unit)
            dx = (dx - _mean(scaled) if step.subtract_mean else dx) * reciprocal
            outs["dx"][row] = (dx + extra[0] if extra else dx).astype(dtype)
            return [total + term for total, term in zip(sums, (gradient * unit, gradient), strict=False)]

        zeros = plgpu.layout_cast(jnp.zeros(width, jnp.float32), _layout(width))
        count = mosaic.divide(rows - worker + workers - 1, workers)[0]
        for index, total in enumerate(jax.lax.fori_loop(0, count, one_row, [zeros] * len(norm.params))):
            outs["sums"][worker, index] = total

    outputs = {
        "dx": jax.ShapeDtypeStruct(x.shape, dtype),
        "sums": jax.ShapeDtypeStruct((workers, len(norm.params), width), jnp.float32),
    }
    inputs = {"x": x, "dy": dy, "gamma": norm.params[0]} | ({} if addend is None else {"addend": addend})
    outs = mosaic.kernel("norm_backward", body, outputs, {}, grid=(workers,), grid_names=("worker",))(inputs)
    sums = (outs["sums"][:, index].sum(0).astype(param.dtype) for index, param in enumerate(norm.params))
    return outs["dx"], BoundStep(step, tuple(sums))
