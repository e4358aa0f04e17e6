"""The Hopper kernels that work on whole rows: a norm's statistics, and its backward pass with a residual."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels import mosaic, platform, registers
from jax_te.steps import Apply, Norm


def _layout(width: int) -> Any:
    return plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // registers.THREADS, 8))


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
    names = ("reciprocal", "mean")[: 1 + step.subtract_mean]

    def body(given: dict[str, Any], made: dict[str, Any], _: Any) -> None:
        row = jax.lax.axis_index("row")
        for name, value in zip(names, _center(step, _load_row(given["x"].at[row]))[1], strict=True):
            made[name][row] = value

    outputs = dict.fromkeys(names, jax.ShapeDtypeStruct(x.shape[:1], jnp.float32))
    return tuple(
        mosaic.launch("norm_statistics", body, outputs, {}, grid=(len(x),), grid_names=("row",))({"x": x}).values()
    )


@functools.partial(jax.jit, static_argnames="dtype")
def backward(
    norm: Apply, x: jax.Array, dy: jax.Array, addend: jax.Array | None, dtype: jnp.dtype
) -> tuple[jax.Array, Apply]:
    """The gradient of the input plus `addend`, and those of the parameters."""
    step, (rows, width) = norm.step, x.shape
    assert isinstance(step, Norm)
    workers = min(rows, platform.multiprocessors() * (2 if width > 2048 else 4))  # as many as the registers allow

    def body(given: dict[str, Any], made: dict[str, Any], _: Any) -> None:
        worker = jax.lax.axis_index("worker")

        def one_row(turn: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            row = worker + turn * workers
            matrices = [given[name] for name in ("x", "dy", "addend") if name in given]
            values, gradient, *extra = (_load_row(matrix.at[row]) for matrix in matrices)
            gamma = _load_row(given["gamma"])
            centered, (reciprocal, *_) = _center(step, values)
            unit, scaled = centered * reciprocal, gradient * (gamma + 1.0 if step.zero_centered_gamma else gamma)
            dx = scaled - unit * _mean(scaled * unit)
            dx = (dx - _mean(scaled) if step.subtract_mean else dx) * reciprocal
            made["dx"][row] = (dx + extra[0] if extra else dx).astype(dtype)
            return [total + term for total, term in zip(sums, (gradient * unit, gradient), strict=False)]

        zeros = plgpu.layout_cast(jnp.zeros(width, jnp.float32), _layout(width))
        count = mosaic.divide(rows - worker + workers - 1, workers)[0]
        for index, total in enumerate(jax.lax.fori_loop(0, count, one_row, [zeros] * len(norm.params))):
            made["sums"][worker, index] = total

    outputs = {
        "dx": jax.ShapeDtypeStruct(x.shape, dtype),
        "sums": jax.ShapeDtypeStruct((workers, len(norm.params), width), jnp.float32),
    }
    inputs = {"x": x, "dy": dy, "gamma": norm.params[0]} | ({} if addend is None else {"addend": addend})
    made = mosaic.launch("norm_backward", body, outputs, {}, grid=(workers,), grid_names=("worker",))(inputs)
    sums = (made["sums"][:, index].sum(0).astype(param.dtype) for index, param in enumerate(norm.params))
    return made["dx"], Apply(step, tuple(sums))
