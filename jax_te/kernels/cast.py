"""The cast to FP8 of what a product takes, fused with the steps, or the steps' gradient, that lead to it."""

import jax
import jax.numpy as jnp

from jax_te.kernels.sharded import cast as sharded
from jax_te.kernels.steps import Activation, BoundStep, Norm, Steps, run_in_float32
from jax_te.kernels.table import Kernel
from jax_te.quantization.operand import Operand, Request, make_operand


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


_CAST = Kernel("cast", forward_reference)
_CAST_GRADIENT = Kernel("cast_gradient", _cast_gradient_reference)
_NORM_GRADIENT = Kernel("norm_gradient", _norm_gradient_reference)
