"""Which FP8 operands a backward pass makes again, bit for bit, from arrays that stay in memory anyway.

Under delayed scaling that takes one pass, or none where the kernel that runs an activation's backward pass can do it.
"""

import dataclasses
import math
from typing import Any

import jax

from jax_te.kernels import fused, matmul, platform
from jax_te.kernels import stage as stages
from jax_te.kernels.stage import Stage
from jax_te.operand import Again, Operand, Request
from jax_te.product import Mode
from jax_te.state import ScalingState
from jax_te.steps import Norm

LARGEST_KEPT = 1 << 23  # values; below that, one more kernel costs more than the memory is worth


def of_weight(mode: Mode, weight: Any, state: ScalingState, request: Request) -> tuple[Request, Again | None]:
    """What the forward pass makes of a weight, and what it leaves to the backward pass."""
    wanted = mode.rereads and math.prod(weight.shape) > LARGEST_KEPT
    return _postponed(request, "rowwise", state) if wanted and mode.is_delayed else (request, None)


def of_input(
    mode: Mode, stage: Stage, x: Any, state: ScalingState, request: Request, previous: Mode | None
) -> tuple[Request, Again | None]:
    """The same for the output of `stage` on `x`, which comes from a product in the mode `previous`, if from any."""
    if not mode.is_delayed:
        return request, None
    if is_norm(stage):
        wanted = platform.compute_capability() == platform.HOPPER and math.prod(x.shape) > LARGEST_KEPT
    else:
        wanted = (
            previous is not None
            and previous.is_delayed
            and all(each.in_fp8(which) for each in (previous, mode) for which in ("dgrad", "wgrad"))
            and fused.joins(stage, x, x, state.scale, request)
            and x.bias is None
            and matmul.MIXES_TYPES
        )
    return _postponed(request, "columnwise", state) if wanted else (request, None)


def is_norm(stage: Stage) -> bool:
    return [type(link.step) for link in stage] == [Norm]


def _postponed(request: Request, form: str, state: ScalingState) -> tuple[Request, Again | None]:
    if not (request.rowwise and request.columnwise):
        return request, None
    later = Request(request.quantizer, form == "rowwise", form == "columnwise", column=request.column)
    now = dataclasses.replace(request, rowwise=later.columnwise, columnwise=later.rowwise)
    return now, Again(state.scale, later)


def after(ready: Any, again: Again, stage: Stage, x: jax.Array) -> tuple[Any, Operand]:
    """`ready`, and the postponed operand. Without the barrier XLA may make that one early, and keep it after all."""
    ready, again = jax.lax.optimization_barrier((ready, again))
    return ready, stages.forward(stage, x, again.scales, again.request)
