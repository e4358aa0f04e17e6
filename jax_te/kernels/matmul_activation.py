"""A product and the cast after it. On Hopper an activation, or its gradient, runs in the product's epilogue."""

from typing import Any

import jax

from jax_te.backend import devices
from jax_te.kernels import cast, matmul
from jax_te.kernels.matmul import PendingMatmul, evaluate
from jax_te.kernels.steps import Activation, Steps
from jax_te.quantization.operand import Operand, Recast, Request


def forward(
    steps: Steps, x: PendingMatmul | jax.Array, scales: jax.Array | None, request: Request
) -> tuple[jax.Array, Operand]:
    """The input of the steps, and their output in the requested forms."""
    operands = steps, x, scales
    if scales is None or not fits_epilogue(steps, x, x, request):
        return _forward_apart(*operands, request)
    return devices.select(_forward_on_hopper, _forward_apart, operands, None, request=request)(*operands)


def backward(
    steps: Steps,
    x: jax.Array | None,
    dy: PendingMatmul | jax.Array,
    scales: jax.Array | None,
    request: Request,
    recast: Recast | None = None,
) -> tuple[Operand, Steps, Operand | None]:
    """The gradient of the steps' input in the requested forms, those of their parameters, and their output `recast`."""
    operands = steps, x, dy, scales, recast
    if scales is None or not fits_epilogue(steps, dy, x, request):
        return _backward_apart(*operands, request)
    return devices.select(_backward_on_hopper, _backward_apart, operands, None, request=request)(*operands)


def _forward_apart(steps: Steps, x: Any, scales: jax.Array | None, request: Request) -> tuple[jax.Array, Operand]:
    value = devices.computed_once(evaluate(x)) if isinstance(x, PendingMatmul) else x
    return value, cast.forward(steps, value, scales, request)


def _backward_apart(steps: Steps, x: Any, dy: Any, scales: Any, recast: Recast | None, request: Request) -> Any:
    output = recast and cast.forward(steps, x, recast.scales, recast.request)
    return *cast.backward(steps, x, evaluate(dy), None, scales, request), output


def _forward_on_hopper(steps: Steps, x: PendingMatmul, scales: jax.Array, request: Request) -> Any:
    from jax_te.kernels.hopper import matmul_activation

    with x.label():
        return matmul_activation.forward(steps[0].step, x, scales, request)


def _backward_on_hopper(steps: Steps, x: Any, dy: Any, scales: Any, recast: Recast | None, request: Request) -> Any:
    from jax_te.kernels.hopper import matmul_activation

    with dy.label():
        gradient, output = matmul_activation.backward(steps[0].step, x, dy, scales, request, recast)
    return gradient, steps, output


def fits_epilogue(steps: Steps, product: object, steps_input: object, request: Request) -> bool:
    """Whether one kernel can do both, given delayed scales.

    To measure an unset scale, that kernel multiplies twice. So it is only for a pass that reports its amax, after
    which the scale is set.
    """
    return (
        isinstance(product, PendingMatmul)
        and not (product.a.block or product.b.block)
        and len(steps) == 1
        and request.quantizes
        and request.plain is None
        and (request.amax or not request.measures_unset)
        and product.dtype.itemsize == 2
        and product.shape[-1] % 64 == product.a.shape[-1] % 16 == 0
        and not devices.target_of(product).obstacle
        and not matmul.uncovered(product.a, product.b)
        and not cast.tiles_uncovered(steps, (Activation,), steps_input, request)
    )
