"""A cast, with the thin products that a LoRA adapter takes of the same values, so that those are read only once."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.backend.labels import label
from jax_te.kernels import cast
from jax_te.kernels.pending import ADAPTER
from jax_te.kernels.steps import Steps
from jax_te.kernels.table import Kernel
from jax_te.quantization.operand import Operand, Request


class Thin(NamedTuple):
    """The thin factors for a matrix `m`, or the products. All factors have one type, to which `m` is rounded.

    Attributes:
      of_rows: `[columns, rank]`, which gives `m @ of_rows` in that type.
      of_columns: `[rows, rank]`, which gives `m.T @ of_columns` in float32.
      of_output: Where `m` is the gradient of some steps' input, the same for those steps' output.
    """

    of_rows: jax.Array | None = None
    of_columns: jax.Array | None = None
    of_output: jax.Array | None = None

    @property
    def dtype(self) -> jnp.dtype:
        return jax.tree.leaves(self)[0].dtype


def forward(
    steps: Steps, x: jax.Array, scales: jax.Array | None, factors: Thin, request: Request
) -> tuple[Operand, Thin]:
    """`cast.forward`, and the products of the steps' output."""
    return _FORWARD(steps, x, scales, factors, request=request)


def backward(
    steps: Steps,
    x: jax.Array | None,
    dy: jax.Array,
    scales: jax.Array | None,
    factors: Thin,
    request: Request,
    seed: jax.Array | None = None,
) -> tuple[Operand, Steps, Thin]:
    """`cast.backward`, and the products of the gradient of the steps' input."""
    return _BACKWARD.seeded(seed)(steps, x, dy, scales, factors, request=request)


def forward_apart(
    steps: Steps, x: jax.Array, scales: jax.Array | None, factors: Thin, request: Request
) -> tuple[Operand, Thin]:
    operand = cast.forward(steps, x, scales, _with_plain(request, steps, factors))
    return _as_requested(operand, request), _products(operand.plain if steps else x, factors)


def backward_apart(
    steps: Steps,
    x: jax.Array | None,
    dy: jax.Array,
    scales: jax.Array | None,
    factors: Thin,
    request: Request,
    seed: jax.Array | None = None,
) -> tuple[Operand, Steps, Thin]:
    operand, of_steps = cast.backward(steps, x, dy, None, scales, _with_plain(request, steps, factors), seed)
    products = _products(operand.plain if steps else dy, factors)
    if factors.of_output is not None:
        assert x is not None
        products = products._replace(of_output=of_columns_again(steps, x, factors.of_output))
    return _as_requested(operand, request), of_steps, products


def of_columns_again(steps: Steps, x: jax.Array, factor: jax.Array) -> jax.Array:
    """`steps(x).T @ factor` in a backward pass."""
    factors = Thin(of_columns=factor)
    # Without a kernel, XLA would keep the forward pass's `steps(x)`. With one, it keeps only a norm's statistics.
    if _FORWARD.obstacle(steps, x, None, factors, request=Request()):
        x, factors = jax.lax.optimization_barrier((x, factors))
    _, products = forward(steps, x, None, factors, Request())
    assert products.of_columns is not None
    return products.of_columns


def _with_plain(request: Request, steps: Steps, factors: Thin) -> Request:
    return dataclasses.replace(request, plain=factors.dtype) if steps else request


def _as_requested(operand: Operand, request: Request) -> Operand:
    return dataclasses.replace(operand, plain=None) if request.plain is None else operand


def _products(matrix: jax.Array | None, factors: Thin) -> Thin:
    assert matrix is not None
    matrix = matrix.astype(factors.dtype)
    of_rows = of_columns = None
    with label(left=ADAPTER):
        if factors.of_rows is not None:
            of_rows = matrix @ factors.of_rows
        if factors.of_columns is not None:
            of_columns = jnp.matmul(matrix.T, factors.of_columns, preferred_element_type=jnp.float32)
    return Thin(of_rows, of_columns)


_FORWARD = Kernel("cast_low_rank", forward_apart, is_fusion=True)
_BACKWARD = Kernel("cast_low_rank_gradient", backward_apart, is_fusion=True)
