"""A product and the cast after it. On Hopper an activation, or its gradient, runs in the product's epilogue."""

import jax

from jax_te.backend import devices
from jax_te.kernels import cast
from jax_te.kernels.matmul import evaluate
from jax_te.kernels.pending import PendingMatmul
from jax_te.kernels.steps import Steps
from jax_te.kernels.table import Kernel
from jax_te.quantization.operand import Operand, Recast, Request


def forward(
    steps: Steps, x: PendingMatmul | jax.Array, scales: jax.Array | None, request: Request
) -> tuple[jax.Array, Operand]:
    """The input of the steps, and their output in the requested forms."""
    if scales is not None and isinstance(x, PendingMatmul) and is_fused(steps, x, request):
        return _FORWARD(steps, x, scales, request=request)
    return _forward_apart(steps, x, scales, request)


def backward(
    steps: Steps,
    x: jax.Array | None,
    dy: PendingMatmul | jax.Array,
    scales: jax.Array | None,
    request: Request,
    recast: Recast | None = None,
    seed: jax.Array | None = None,
) -> tuple[Operand, Steps, Operand | None]:
    """The gradient of the steps' input in the requested forms, those of their parameters, and their output `recast`."""
    operands = steps, x, dy, scales, recast
    may_fuse = scales is not None and isinstance(dy, PendingMatmul) and _gains_by_fusing(steps, request)
    if may_fuse and not _BACKWARD.obstacle(*operands, request=request):
        return _BACKWARD(*operands, request=request)
    return _backward_apart(*operands, request, seed)


def is_fused(steps: Steps, product: PendingMatmul, request: Request) -> bool:
    """Whether `forward` takes one kernel for the product and the steps, given delayed scales."""
    return _gains_by_fusing(steps, request) and not _FORWARD.obstacle(steps, product, None, request=request)


def _gains_by_fusing(steps: Steps, request: Request) -> bool:
    """To measure an unset scale, a fused kernel multiplies twice. That pays only if a reported amax then sets it."""
    always_measures = request.measures_stale or (request.measures_unset and not request.amax)
    return len(steps) == 1 and request.quantizes and not always_measures


def _forward_apart(
    steps: Steps, x: PendingMatmul | jax.Array, scales: jax.Array | None, request: Request
) -> tuple[jax.Array, Operand]:
    if isinstance(x, PendingMatmul):
        x = devices.computed_once(evaluate(x))
    return x, cast.forward(steps, x, scales, request)


def _backward_apart(
    steps: Steps,
    x: jax.Array | None,
    dy: PendingMatmul | jax.Array,
    scales: jax.Array | None,
    recast: Recast | None,
    request: Request,
    seed: jax.Array | None = None,
) -> tuple[Operand, Steps, Operand | None]:
    output = None
    if recast is not None:
        assert x is not None
        output = cast.forward(steps, x, recast.scales, recast.request)
    gradient, of_steps = cast.backward(steps, x, evaluate(dy), None, scales, request, seed)
    return gradient, of_steps, output


_FORWARD = Kernel("matmul_activation", _forward_apart, is_fusion=True)
_BACKWARD = Kernel("matmul_activation_gradient", _backward_apart, is_fusion=True)
