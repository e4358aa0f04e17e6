"""A product and the stage after it. On Hopper an activation, or its gradient, runs in the product's own kernel."""

from typing import Any

import jax

from jax_te.kernels import matmul, platform
from jax_te.kernels import stage as stages
from jax_te.kernels.matmul import Multiplication, evaluate
from jax_te.kernels.stage import Stage
from jax_te.operand import Again, Operand, Request
from jax_te.steps import Activation


def forward(
    stage: Stage, x: Multiplication | jax.Array, scales: jax.Array | None, request: Request
) -> tuple[jax.Array, Operand]:
    """The stage's input, and its output in the requested forms."""

    def apart(x: Multiplication | jax.Array, scales: jax.Array | None) -> tuple[jax.Array, Operand]:
        value = evaluate(x)
        return value, stages.forward(stage, value, scales, request)

    def together(x: Multiplication, scales: jax.Array) -> tuple[jax.Array, Operand]:
        from jax_te.kernels import fused_hopper

        with x.label():
            return fused_hopper.forward(stage[0].step, x, scales, request)

    is_fused = scales is not None and joins(stage, x, x, request)
    return platform.dispatch(together, apart, x, scales) if is_fused else apart(x, scales)


def backward(
    stage: Stage,
    x: jax.Array | None,
    dy: Multiplication | jax.Array,
    scales: jax.Array | None,
    request: Request,
    again: Again | None = None,
) -> tuple[Operand, Stage, Operand | None]:
    """The gradient of the stage's input in the requested forms, those of its parameters, and its output `again`."""

    def apart(x: Any, dy: Multiplication | jax.Array, scales: jax.Array | None, again: Again | None) -> Any:
        output = again and stages.forward(stage, x, again.scales, again.request)
        return *stages.backward(stage, x, evaluate(dy), None, scales, request), output

    def together(x: jax.Array, dy: Multiplication, scales: jax.Array, again: Again | None) -> Any:
        from jax_te.kernels import fused_hopper

        with dy.label():
            gradient, output = fused_hopper.backward(stage[0].step, x, dy, scales, request, again)
        return gradient, stage, output

    args, is_fused = (x, dy, scales, again), scales is not None and joins(stage, dy, x, request)
    return platform.dispatch(together, apart, *args) if is_fused else apart(*args)


def joins(stage: Stage, product: object, stage_input: object, request: Request) -> bool:
    """Whether one kernel can do both, given delayed scales. It has no partial tiles."""
    return (
        isinstance(product, Multiplication)
        and not (product.a.block or product.b.block)
        and len(stage) == 1
        and request.quantizes
        and request.plain is None
        and not request.column_sum
        and product.dtype.itemsize == 2
        and all(size % 256 == 0 for size in product.shape)
        and not platform.obstacle()
        and not matmul.uncovered(product.a, product.b)
        and not stages.tiles_uncovered(stage, (Activation,), stage_input, request)
    )
