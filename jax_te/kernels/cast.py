"""The cast to FP8 of what a product takes, fused with the steps, or the steps' gradient, that lead to it."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_te.kernels import scale_levels
from jax_te.kernels.sharded import cast as sharded
from jax_te.kernels.steps import Activation, BoundStep, Norm, Steps, run_in_float32
from jax_te.kernels.table import Kernel
from jax_te.quantization.operand import Operand, Request, make_operand
from jax_te.quantization.tensor import QuantizedTensor


def forward(
    steps: Steps, x: jax.Array, scales: jax.Array | None, request: Request, seed: jax.Array | None = None
) -> Operand:
    """The output of the steps, in the requested forms. A kernel fills a column-wise one up to a multiple of 64 rows.

    `scales` are the delayed ones, and the `seed` is for stochastic rounding.
    """
    if not request.quantizes:
        return forward_reference(steps, x, scales, request)
    if sharded.applies(steps, (Norm, Activation), x, request):
        return sharded.forward(forward, forward_reference, steps, x, scales, request)
    if request.may_widen:
        kernel = _NOT_WIDENED if _WIDENED.obstacle(steps, x, seed, request=request) else _WIDENED
        return kernel(steps, x, seed, request=request)
    return _CAST.seeded(seed)(steps, x, scales, request=request)


def backward(
    steps: Steps,
    x: jax.Array | None,
    dy: jax.Array,
    addend: jax.Array | None,
    scales: jax.Array | None,
    request: Request,
    seed: jax.Array | None = None,
) -> tuple[Operand, Steps]:
    """The gradient of the steps' input plus `addend`, in the requested forms, and those of their parameters."""
    is_norm = [type(op.step) for op in steps] == [Norm] and request == Request(plain=request.plain)
    if not (is_norm or request.quantizes):
        return backward_reference(steps, x, dy, addend, scales, request)
    if sharded.applies(steps, (Norm,) if is_norm else (Activation,), dy, request):
        return sharded.backward(backward, backward_reference, steps, (x, dy, addend), scales, request)
    if is_norm:
        dx, of_norm = _NORM_GRADIENT(steps[0], x, dy, addend, dtype=request.plain)
        return Operand(plain=dx), (of_norm,)
    assert addend is None  # only the steps before the first product have one, and their gradient stays wide
    if request.may_widen and not steps:
        return forward(steps, dy, scales, request, seed), steps
    if request.may_widen:
        operands = steps, x, dy, seed
        kernel = _NOT_WIDENED_GRADIENT if _WIDENED_GRADIENT.obstacle(*operands, request=request) else _WIDENED_GRADIENT
        return kernel(*operands, request=request)
    return _CAST_GRADIENT.seeded(seed)(steps, x, dy, scales, request=request)


def forward_reference(
    steps: Steps, x: jax.Array, scales: jax.Array | None, request: Request, seed: jax.Array | None = None
) -> Operand:
    if steps:
        x = run_in_float32(steps, x)
    return make_operand(x, request, scales, seed)


def backward_reference(
    steps: Steps,
    x: jax.Array | None,
    dy: jax.Array,
    addend: jax.Array | None,
    scales: jax.Array | None,
    request: Request,
    seed: jax.Array | None = None,
) -> tuple[Operand, Steps]:
    of_steps: Steps = ()
    if steps:
        assert x is not None
        # Without the barrier XLA shares this arithmetic with the forward pass, and keeps its float32 values alive.
        x, dy = jax.lax.optimization_barrier((x, dy))
        _, pull_back = jax.vjp(run_in_float32, steps, x.astype(jnp.float32))
        of_steps, dy = pull_back(dy.astype(jnp.float32))
    if addend is not None:
        dy = dy.astype(jnp.float32) + addend.astype(jnp.float32)
    return make_operand(dy, request, scales, seed), of_steps


def _cast_gradient_reference(
    steps: Steps,
    x: jax.Array | None,
    dy: jax.Array,
    scales: jax.Array | None,
    request: Request,
    seed: jax.Array | None = None,
) -> tuple[Operand, Steps]:
    return backward_reference(steps, x, dy, None, scales, request, seed)


def _norm_gradient_reference(
    norm: BoundStep, x: jax.Array, dy: jax.Array, addend: jax.Array | None, dtype: jnp.dtype
) -> tuple[jax.Array | None, BoundStep]:
    dx, (of_norm,) = backward_reference((norm,), x, dy, addend, None, Request(plain=dtype))
    return dx.plain, of_norm


def _in_short_blocks(steps: Steps, x: jax.Array, seed: jax.Array | None, request: Request) -> Operand:
    return forward_reference(steps, x, None, request, seed)


def _gradient_in_short_blocks(
    steps: Steps, x: jax.Array, dy: jax.Array, seed: jax.Array | None, request: Request
) -> tuple[Operand, Steps]:
    return backward_reference(steps, x, dy, None, None, request, seed)


def widened_reference(steps: Steps, x: jax.Array, seed: jax.Array | None, request: Request) -> Operand:
    return _widened(_in_short_blocks(steps, x, seed, request))


def widened_gradient_reference(
    steps: Steps, x: jax.Array, dy: jax.Array, seed: jax.Array | None, request: Request
) -> tuple[Operand, Steps]:
    gradient, of_steps = _gradient_in_short_blocks(steps, x, dy, seed, request)
    return _widened(gradient), of_steps


def _widened(operand: Operand) -> Operand:
    """With each form as bfloat16 that includes its blocks' scales, under its outer scale or else under 1."""

    def widen(form: QuantizedTensor | None) -> QuantizedTensor | None:
        if form is None:
            return None
        values = scale_levels.widened_values(dataclasses.replace(form, has_power_of_two_scales=True))
        outer = jnp.float32(1) if form.outer_scale_inv is None else form.outer_scale_inv.reshape(())
        return QuantizedTensor(values, outer)

    return dataclasses.replace(operand, rowwise=widen(operand.rowwise), columnwise=widen(operand.columnwise))


_CAST = Kernel("cast", forward_reference)
_CAST_GRADIENT = Kernel("cast_gradient", _cast_gradient_reference)
_NORM_GRADIENT = Kernel("norm_gradient", _norm_gradient_reference)
# Only a kernel widens, and its reference has to give the same types. Where no kernel can run, the forms stay narrow.
_WIDENED = Kernel("cast_widened", widened_reference)
_NOT_WIDENED = Kernel("cast_widened", _in_short_blocks)
_WIDENED_GRADIENT = Kernel("cast_widened_gradient", widened_gradient_reference)
_NOT_WIDENED_GRADIENT = Kernel("cast_widened_gradient", _gradient_in_short_blocks)
