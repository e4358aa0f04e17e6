"""A stage: the steps between two products, fused with the quantization of what the next product takes."""

import jax
import jax.numpy as jnp

from jax_te.operand import Operand, Request, make_operand
from jax_te.steps import Apply, run_in_float32

Stage = tuple[Apply, ...]


def forward(stage: Stage, x: jax.Array, scale: jax.Array | None, request: Request) -> Operand:
    """The stage's output, in the requested forms."""
    return forward_reference(stage, x, scale, request)


def backward(
    stage: Stage,
    x: jax.Array | None,
    dy: jax.Array,
    addend: jax.Array | None,
    scale: jax.Array | None,
    request: Request,
) -> tuple[Operand, Stage]:
    """The gradient of the stage's input plus `addend`, in the requested forms, and those of its parameters."""
    return backward_reference(stage, x, dy, addend, scale, request)


def forward_reference(stage: Stage, x: jax.Array, scale: jax.Array | None, request: Request) -> Operand:
    return make_operand(run_in_float32(stage, x) if stage else x, request, scale)


def backward_reference(
    stage: Stage,
    x: jax.Array | None,
    dy: jax.Array,
    addend: jax.Array | None,
    scale: jax.Array | None,
    request: Request,
) -> tuple[Operand, Stage]:
    gradients: Stage = ()
    if stage:
        assert x is not None
        # Without the barrier XLA shares this arithmetic with the forward pass, and keeps its float32 values alive.
        x, dy = jax.lax.optimization_barrier((x, dy))
        gradients, dy = jax.vjp(run_in_float32, stage, x.astype(jnp.float32))[1](dy.astype(jnp.float32))
    if addend is not None:
        dy = dy.astype(jnp.float32) + addend.astype(jnp.float32)
    return make_operand(dy, request, scale), gradients
