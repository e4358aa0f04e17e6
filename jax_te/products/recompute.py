"""Which FP8 operands a backward pass makes again, bit for bit, from arrays that stay in memory anyway.

Under delayed scaling that takes one pass, or none where the kernel that runs an activation's backward pass can do it.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.kernels import fused, matmul, platform
from jax_te.kernels import stage as stages
from jax_te.kernels.stage import Stage
from jax_te.operand import Again, Operand, Request
from jax_te.product import Mode, Needs
from jax_te.quantize import Role
from jax_te.state import ScalingState
from jax_te.steps import Norm

LARGEST_KEPT = 1 << 23  # values; below that, one more kernel costs more than the memory is worth


def recasts_weight(mode: Mode, weight: Any) -> bool:
    """Whether the backward pass quantizes the weight for dgrad."""
    in_fp8 = mode.in_fp8("fprop") and mode.in_fp8("dgrad")
    return mode.is_delayed and in_fp8 and mode.rereads and math.prod(weight.shape) > LARGEST_KEPT


def recasts_input(mode: Mode, stage: Stage, x: Any, request: Request, previous: Mode | None) -> bool:
    """Whether it quantizes the output of `stage` on `x` for wgrad. A product in the mode `previous` made `x`."""
    if not (mode.is_delayed and mode.in_fp8("fprop") and mode.in_fp8("wgrad")):
        return False
    if is_norm(stage):
        return platform.compute_capability() == platform.HOPPER and math.prod(x.shape) > LARGEST_KEPT
    return (
        previous is not None
        and previous.is_delayed
        and all(each.in_fp8(which) for each in (previous, mode) for which in ("dgrad", "wgrad"))
        and fused.joins(stage, x, x, request)
        and x.bias is None
        and matmul.MIXES_TYPES
    )


def is_norm(stage: Stage) -> bool:
    return [type(link.step) for link in stage] == [Norm]


def again(mode: Mode, state: ScalingState, role: Role) -> Again:
    """How to make the form of the input that wgrad takes, or that of the weight that dgrad takes."""
    request = mode.request(role, Needs(True, True), jnp.float32)
    request = dataclasses.replace(request, rowwise=role == "weight", columnwise=role == "input", plain=None, amax=False)
    return Again(mode.scales(state), request)


def after(ready: Any, again: Again, stage: Stage, x: jax.Array) -> tuple[Any, Operand]:
    """`ready`, and the postponed operand. Without the barrier XLA may make that one early, and keep it after all."""
    ready, again = jax.lax.optimization_barrier((ready, again))
    return ready, stages.forward(stage, x, again.scales, again.request)
