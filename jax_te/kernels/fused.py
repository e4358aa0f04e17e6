"""A product and the stage after it. On Hopper an activation, or its gradient, runs in the product's own kernel."""

import jax

from jax_te.kernels import matmul, platform
from jax_te.kernels import stage as stages
from jax_te.kernels.matmul import Multiplication, evaluate
from jax_te.kernels.stage import Stage
from jax_te.operand import Operand, Request
from jax_te.steps import Activation

ENABLED = {"forward": True, "backward": True}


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

    return (
        platform.dispatch(together, apart, x, scales)
        if ENABLED["forward"] and _joins(stage, x, x, scales, request)
        else apart(x, scales)
    )


def backward(
    stage: Stage, x: jax.Array | None, dy: Multiplication | jax.Array, scales: jax.Array | None, request: Request
) -> tuple[Operand, Stage]:
    """The gradient of the stage's input in the requested forms, and those of its parameters."""

    def apart(x: jax.Array | None, dy: Multiplication | jax.Array, scales: jax.Array | None) -> tuple[Operand, Stage]:
        return stages.backward(stage, x, evaluate(dy), None, scales, request)

    def together(x: jax.Array, dy: Multiplication, scales: jax.Array) -> tuple[Operand, Stage]:
        from jax_te.kernels import fused_hopper

        with dy.label():
            return fused_hopper.backward(stage[0].step, x, dy, scales, request), stage

    joins = ENABLED["backward"] and _joins(stage, dy, x, scales, request)
    return platform.dispatch(together, apart, x, dy, scales) if joins else apart(x, dy, scales)


def _joins(stage: Stage, product: object, stage_input: object, scales: jax.Array | None, request: Request) -> bool:
    """Whether one kernel can do both. It has to know the scale beforehand, and it has no partial tiles."""
    return (
        isinstance(product, Multiplication)
        and scales is not None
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
