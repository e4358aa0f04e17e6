"""Which FP8 operands a backward pass makes again, bit for bit, from arrays that stay in memory anyway.

Under delayed scaling that takes one pass, or none where the kernel that runs an activation's backward pass can do it.
A weight that is widened for BF16 units is made again too, because it would take as much memory as the weight itself.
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
from jax_te.kernels.table import has_implementation
from jax_te.products.product import Mode, Needs, SideBySide, Weight
from jax_te.quantization.formats import Role
from jax_te.quantization.operand import Operand, Recast, Request
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import ScalingState

Ready = TypeVar("Ready")
LARGEST_KEPT = 1 << 23  # values; below that, one more kernel costs more than the memory is worth


def recasts_weight(mode: Mode, weight: Weight | SideBySide) -> bool:
    """Whether the backward pass quantizes the weight for dgrad."""
    if not (_may_recast(mode, "dgrad") and mode.rereads and math.prod(weight.shape) > LARGEST_KEPT):
        return False
    if mode.number_format("weight").has_short_blocks:
        return has_implementation("cast_widened", devices.target_of(weight))
    return mode.is_delayed


def recasts_input(
    mode: Mode, steps: Steps, x: PendingMatmul | jax.Array, request: Request, previous: Mode | None
) -> bool:
    """Whether it quantizes the output of `steps` on `x` for wgrad. A product in the mode `previous` made `x`."""
    if not (mode.is_delayed and _may_recast(mode, "wgrad")):
        return False
    if is_norm(steps):
        return devices.target_of(x).compute_capability == devices.HOPPER and math.prod(x.shape) > LARGEST_KEPT
    if previous is None or not previous.is_delayed or not isinstance(x, PendingMatmul):
        return False
    if previous.measures_rows:  # the dgrad's kernel, which counts here, still has one scale for each operand
        a, b = (QuantizedTensor(operand.data, jnp.float32(1)) for operand in (x.a, x.b))
        x = dataclasses.replace(x, a=a, b=b)
    # An activation's output costs nothing if the dgrad's kernel makes it, which mixes E5M2 with E4M3.
    gradients_are_fp8 = all(each.in_fp8(which) for each in (previous, mode) for which in ("dgrad", "wgrad"))
    return gradients_are_fp8 and MOSAIC_MIXES_FP8_TYPES and matmul_activation.is_fused(steps, x, request)


def recasts_gathered(mode: Mode, values: int) -> bool:
    """Whether it gathers and quantizes so many `values` of the experts' input again, for wgrad."""
    if not (mode.recasts and mode.in_fp8("fprop") and mode.in_fp8("wgrad") and values > LARGEST_KEPT):
        return False
    return mode.is_delayed or mode.block_length == BLOCK  # other scales take a pass of their own


def _may_recast(mode: Mode, user: str) -> bool:
    return mode.recasts and mode.in_fp8("fprop") and mode.in_fp8(user)


def is_norm(steps: Steps) -> bool:
    return [type(op.step) for op in steps] == [Norm]


def recast(mode: Mode, state: ScalingState, role: Role) -> Recast:
    """How to make the form of the input that wgrad takes, or that of the weight that dgrad takes."""
    scales = mode.scales(state)
    assert scales is not None
    return Recast(scales, _request(mode, role))


def _request(mode: Mode, role: Role) -> Request:
    request = mode.dense_request(role, Needs(True, True), jnp.float32)
    return dataclasses.replace(request, rowwise=role == "weight", columnwise=role == "input", plain=None, amax=False)


def after(ready: Ready, recast: Recast, steps: Steps, x: jax.Array) -> tuple[Ready, Operand]:
    """`ready`, and the postponed operand. Without the barrier XLA may make that one early, and keep it after all."""
    ready, recast = jax.lax.optimization_barrier((ready, recast))
    return ready, cast.forward(steps, x, recast.scales, recast.request)


def weight_after(ready: Ready, mode: Mode, state: ScalingState, weight: jax.Array) -> tuple[Ready, Operand]:
    """`after`, for a weight. Where there are no delayed scales to hold back, the barrier holds the weight itself."""
    if mode.is_delayed:
        return after(ready, recast(mode, state, "weight"), (), weight)
    ready, weight = jax.lax.optimization_barrier((ready, weight))
    return ready, cast.forward((), weight, None, _request(mode, "weight"))
