"""The cast to FP8 of what a product takes, fused with the steps, or the steps' gradient, that lead to it."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_te.backend import devices
from jax_te.kernels import sharded_cast
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.softmax import SoftmaxGradient
from jax_te.kernels.steps import Activation, Append, Norm, Steps, run_in_float32
from jax_te.quantization.operand import Operand, Request, make_operand

_TILE = 64


def forward(steps: Steps, x: jax.Array, scales: jax.Array | None, request: Request) -> Operand:
    """The output of the steps, in the requested forms. A kernel fills a column-wise one up to a multiple of 64 rows."""
    if not request.quantizes:
        return forward_reference(steps, x, scales, request)
    if _is_partitioned(steps, (Norm, Activation), x, request):
        local, plain = (lambda *args, fn=fn: (fn(*args), ()) for fn in (forward, forward_reference))
        return sharded_cast.run(local, plain, steps, (x,), scales, request, is_backward=False)[0]
    operands = steps, x, scales
    uncovered = tiles_uncovered(steps, (Norm, Activation, Append, Dropout, SoftmaxGradient), x, request)
    return devices.select(_forward_on_hopper, forward_reference, operands, uncovered, request=request)(*operands)


def backward(
    steps: Steps,
    x: jax.Array | None,
    dy: jax.Array,
    addend: jax.Array | None,
    scales: jax.Array | None,
    request: Request,
) -> tuple[Operand, Steps]:
    """The gradient of the steps' input plus `addend`, in the requested forms, and those of their parameters."""
    is_norm = len(steps) == 1 and type(steps[0].step) is Norm and request == Request(plain=request.plain)
    if (is_norm or request.quantizes) and _is_partitioned(steps, (Norm if is_norm else Activation,), dy, request):
        return sharded_cast.run(backward, backward_reference, steps, (x, dy, addend), scales, request, is_backward=True)
    if is_norm and x is not None:
        uncovered = _rows_uncovered(x)
    elif request.quantizes:
        assert addend is None  # only the steps before the first product have one, and their gradient stays wide
        uncovered = tiles_uncovered(steps, (Activation,), dy if x is None else x, request)
    else:
        return backward_reference(steps, x, dy, addend, scales, request)
    operands = steps, x, dy, addend, scales
    return devices.select(_backward_on_hopper, backward_reference, operands, uncovered, request=request)(*operands)


def _forward_on_hopper(*operands: Any, request: Request) -> Operand:
    from jax_te.kernels.hopper import cast

    return cast.forward(*operands, request=request)


def _backward_on_hopper(
    steps: Steps, x: Any, dy: jax.Array, addend: jax.Array | None, scales: jax.Array | None, request: Request
) -> tuple[Operand, Steps]:
    from jax_te.kernels.hopper import cast, norm

    if request.quantizes:
        return cast.backward(steps, x, dy, scales, request), steps  # these steps have no parameters
    dx, gradients = norm.backward(steps[0], x, dy, addend, jnp.dtype(request.plain or x.dtype))
    return Operand(plain=dx), (gradients,)


def _is_partitioned(steps: Steps, kinds: tuple[type, ...], x: jax.Array, request: Request) -> bool:
    quantizer, is_gated = request.quantizer, any(getattr(op.step, "gated", False) for op in steps)
    has_cut = quantizer is None or quantizer.block is None or not (is_gated or quantizer.rounding == "e8m0")
    is_matrix = x.ndim == 2 and x.size > 0
    return has_cut and is_matrix and _has_kernel(steps, kinds) and devices.target_of(x).needs_partitioning


def _has_kernel(steps: Steps, kinds: tuple[type, ...]) -> bool:
    return len(steps) <= 1 and all(
        type(op.step) in kinds and getattr(op.step, "name", "") != "clamped_swiglu" for op in steps
    )


def _rows_uncovered(x: jax.Array) -> str | None:
    if x.ndim > 2 or not x.size or x.shape[1] % 8 or x.shape[1] < 128:
        return "the norm kernel takes widths that are multiples of 8, from 128"
    return None


def tiles_uncovered(steps: Steps, kinds: tuple[type, ...], x: Any, request: Request) -> str | None:
    assert request.quantizer is not None
    step = steps[0].step if steps else None
    if not _has_kernel(steps, kinds):
        return "no kernel for these steps"
    if request.quantizer.rounding == "e8m0":
        return "no kernel for these scales"
    if len(x.shape) > 2:
        return "batch axes"
    rows, width = x.shape[0], x.shape[1] // getattr(step, "parts", 1)
    # Only 16-bit tiles can end at any row, and a gate's halves have to meet between two tiles.
    is_wide = any(dtype is not None and dtype.itemsize > 2 for dtype in (x.dtype, request.plain))
    multiples = 8 if is_wide else 1, _TILE if width != x.shape[1] or isinstance(step, Append) else 32 if is_wide else 16
    if not rows or width < _TILE or rows % multiples[0] or width % multiples[1]:
        return f"{rows} x {width} is no multiple of {multiples[0]} x {multiples[1]}, or narrower than {_TILE}"
    return None


def forward_reference(steps: Steps, x: jax.Array, scales: jax.Array | None, request: Request) -> Operand:
    return make_operand(run_in_float32(steps, x) if steps else x, request, scales)


def backward_reference(
    steps: Steps,
    x: jax.Array | None,
    dy: jax.Array,
    addend: jax.Array | None,
    scales: jax.Array | None,
    request: Request,
) -> tuple[Operand, Steps]:
    gradients: Steps = ()
    if steps:
        assert x is not None
        # Without the barrier XLA shares this arithmetic with the forward pass, and keeps its float32 values alive.
        x, dy = jax.lax.optimization_barrier((x, dy))
        gradients, dy = jax.vjp(run_in_float32, steps, x.astype(jnp.float32))[1](dy.astype(jnp.float32))
    if addend is not None:
        dy = dy.astype(jnp.float32) + addend.astype(jnp.float32)
    return make_operand(dy, request, scales), gradients
