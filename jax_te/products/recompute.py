"""Which FP8 operands a backward pass makes again, bit for bit, from arrays that stay in memory anyway.

Under delayed scaling that takes one pass, or none where the kernel that runs an activation's backward pass can do it.
"""

import dataclasses
import math
from typing import TypeVar

import jax
import jax.numpy as jnp

from jax_te.backend import devices
from jax_te.backend.versions import MOSAIC_MIXES_FP8_TYPES
from jax_te.kernels import cast, matmul_activation
from jax_te.kernels.groups import BLOCK
from jax_te.kernels.pending import PendingMatmul
from jax_te.kernels.steps import Norm, Steps
from jax_te.products.product import Mode, Needs, SideBySide, Weight
from jax_te.quantization.formats import Role
from jax_te.quantization.operand import Operand, Recast, Request
from jax_te.scaling.state import ScalingState

Ready = TypeVar("Ready")
LARGEST_KEPT = 1 << 23  # values; below that, one more kernel costs more than the memory is worth


def recasts_weight(mode: Mode, weight: Weight | SideBySide) -> bool:
    """Whether the backward pass quantizes the weight for dgrad."""
    return _may_recast(mode, "dgrad") and mode.rereads and math.prod(weight.shape) > LARGEST_KEPT


def recasts_input(
    mode: Mode, steps: Steps, x: PendingMatmul | jax.Array, request: Request, previous: Mode | None
) -> bool:
    """Whether it quantizes the output of `steps` on `x` for wgrad. A product in the mode `previous` made `x`."""
    if not _may_recast(mode, "wgrad"):
        return False
    if is_norm(steps):
        return devices.target_of(x).compute_capability == devices.HOPPER and math.prod(x.shape) > LARGEST_KEPT
    if previous is None or not previous.is_delayed or not isinstance(x, PendingMatmul):
        return False
    # An activation's output costs nothing if the dgrad's kernel makes it, which mixes E5M2 with E4M3.
    gradients_are_fp8 = all(each.in_fp8(which) for each in (previous, mode) for which in ("dgrad", "wgrad"))
    return gradients_are_fp8 and MOSAIC_MIXES_FP8_TYPES and matmul_activation.is_fused(steps, x, request)


def recasts_gathered(mode: Mode, values: int) -> bool:
    """Whether it gathers and quantizes so many `values` of the experts' input again, for wgrad."""
    if not (mode.recasts and mode.in_fp8("fprop") and mode.in_fp8("wgrad") and values > LARGEST_KEPT):
        return False
    return mode.is_delayed or mode.block_length == BLOCK  # other scales take a pass of their own


def _may_recast(mode: Mode, user: str) -> bool:
    return mode.recasts and mode.is_delayed and mode.in_fp8("fprop") and mode.in_fp8(user)


def is_norm(steps: Steps) -> bool:
    return [type(op.step) for op in steps] == [Norm]


def recast(mode: Mode, state: ScalingState, role: Role) -> Recast:
    """How to make the form of the input that wgrad takes, or that of the weight that dgrad takes."""
    request = mode.request(role, Needs(True, True), jnp.float32)
    request = dataclasses.replace(request, rowwise=role == "weight", columnwise=role == "input", plain=None, amax=False)
    scales = mode.scales(state)
    assert scales is not None
    return Recast(scales, request)


def after(ready: Ready, recast: Recast, steps: Steps, x: jax.Array) -> tuple[Ready, Operand]:
    """`ready`, and the postponed operand. Without the barrier XLA may make that one early, and keep it after all."""
    ready, recast = jax.lax.optimization_barrier((ready, recast))
    return ready, cast.forward(steps, x, recast.scales, recast.request)
