"""A stage: the steps between two products, fused with the quantization of what the next product takes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.kernels import platform, stage_shards
from jax_te.kernels.groups import BLOCK
from jax_te.operand import Operand, Request, make_operand
from jax_te.steps import Activation, Apply, Norm, run_in_float32

Stage = tuple[Apply, ...]
TILE_MULTIPLE = 64
_WIDEST_ROW = 8192  # a row has to fit a warpgroup's registers


def forward(stage: Stage, x: jax.Array, scales: jax.Array | None, request: Request) -> Operand:
    """The stage's output, in the requested forms."""
    reference = functools.partial(forward_reference, request=request)
    if not request.quantizes:
        return reference(stage, x, scales)
    if _is_partitioned(stage, (Norm, Activation), x, request):
        local, plain = (lambda *args, fn=fn: (fn(*args), ()) for fn in (forward, forward_reference))
        return stage_shards.run(local, plain, stage, (x,), scales, request, is_backward=False)[0]

    def kernel(stage: Stage, x: jax.Array, scales: jax.Array | None) -> Operand:
        from jax_te.kernels import stage_hopper

        return stage_hopper.forward(stage, x, scales, request)

    uncovered = tiles_uncovered(stage, (Norm, Activation), x, request)
    return platform.dispatch(kernel, reference, stage, x, scales, uncovered=uncovered)


def backward(
    stage: Stage,
    x: jax.Array | None,
    dy: jax.Array,
    addend: jax.Array | None,
    scales: jax.Array | None,
    request: Request,
) -> tuple[Operand, Stage]:
    """The gradient of the stage's input plus `addend`, in the requested forms, and those of its parameters."""
    reference = functools.partial(backward_reference, request=request)
    is_norm = len(stage) == 1 and type(stage[0].step) is Norm and request == Request(plain=request.plain)
    if (is_norm or request.quantizes) and _is_partitioned(stage, (Norm if is_norm else Activation,), dy, request):
        return stage_shards.run(backward, backward_reference, stage, (x, dy, addend), scales, request, is_backward=True)
    if is_norm and x is not None:
        norm_kernel = functools.partial(_norm_backward, dtype=jnp.dtype(request.plain or x.dtype))
        return platform.dispatch(norm_kernel, reference, stage, x, dy, addend, None, uncovered=_rows_uncovered(x))
    if not request.quantizes:
        return reference(stage, x, dy, addend, scales)
    assert addend is None  # only a chain's first stage has one, and no product comes before that

    def kernel(
        stage: Stage, x: jax.Array | None, dy: jax.Array, _: None, scales: jax.Array | None
    ) -> tuple[Operand, Stage]:
        from jax_te.kernels import stage_hopper

        return stage_hopper.backward(stage, x, dy, scales, request), stage  # these steps have no parameters

    uncovered = tiles_uncovered(stage, (Activation,), dy if x is None else x, request)
    return platform.dispatch(kernel, reference, stage, x, dy, None, scales, uncovered=uncovered)


def _is_partitioned(stage: Stage, kinds: tuple[type, ...], x: jax.Array, request: Request) -> bool:
    per_tensor = request.quantizer is None or request.quantizer.block is None
    return platform.needs_partitioning() and _has_kernel(stage, kinds) and per_tensor and x.ndim == 2 and x.size > 0


def _has_kernel(stage: Stage, kinds: tuple[type, ...]) -> bool:
    steps = [link.step for link in stage]
    return len(steps) <= 1 and all(type(s) in kinds and getattr(s, "name", "") != "clamped_swiglu" for s in steps)


def _norm_backward(
    stage: Stage, x: jax.Array, dy: jax.Array, addend: jax.Array | None, _: None, dtype: jnp.dtype
) -> tuple[Operand, Stage]:
    from jax_te.kernels import norm_hopper

    dx, gradients = norm_hopper.backward(stage[0], x, dy, addend, dtype)
    return Operand(plain=dx), (gradients,)


def _rows_uncovered(x: jax.Array) -> str | None:
    if x.ndim > 2 or not x.size or x.shape[1] % 128 or x.shape[1] > _WIDEST_ROW:
        return f"the norm kernel takes widths that are multiples of 128 up to {_WIDEST_ROW}"
    return None


def tiles_uncovered(stage: Stage, kinds: tuple[type, ...], x: Any, request: Request) -> str | None:
    assert request.quantizer is not None
    step = stage[0].step if stage else None
    if not _has_kernel(stage, kinds):
        return "no kernel for these steps"
    if request.quantizer.rounding == "e8m0":
        return "no kernel for these scales"
    if len(x.shape) > 2:
        return "batch axes"
    rows, width = x.shape[0], x.shape[1] // (1 + getattr(step, "gated", False))
    multiple = TILE_MULTIPLE if request.quantizer.block is None else BLOCK
    if not rows * width or rows % multiple or width % multiple:
        return f"{rows} x {width} is no multiple of {multiple} x {multiple}"
    return _rows_uncovered(x) if isinstance(step, Norm) else None


def forward_reference(stage: Stage, x: jax.Array, scales: jax.Array | None, request: Request) -> Operand:
    return make_operand(run_in_float32(stage, x) if stage else x, request, scales)


def backward_reference(
    stage: Stage,
    x: jax.Array | None,
    dy: jax.Array,
    addend: jax.Array | None,
    scales: jax.Array | None,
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
    return make_operand(dy, request, scales), gradients
