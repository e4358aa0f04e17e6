"""A last product whose epilogue applies dropout, or splits it into heads, and the cast that starts the way back."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.backend import devices
from jax_te.kernels import cast, heads, matmul
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.heads import Heads
from jax_te.kernels.matmul import PendingMatmul, evaluate
from jax_te.kernels.steps import BoundStep, Steps, run_in_float32
from jax_te.quantization.operand import Operand, Request, make_operand


def is_output_step(steps: Steps) -> bool:
    return len(steps) == 1 and isinstance(steps[0].step, Dropout | Heads)


def forward(op: BoundStep, product: PendingMatmul) -> tuple[jax.Array | None, Any]:
    """What `backward` needs of the product, and the result: an array that includes the addend, or Q, K and V."""
    step, uncovered = op.step, matmul.uncovered(product.a, product.b)
    uncovered = uncovered or _heads_uncovered(op, product.dtype)
    if isinstance(step, Heads) and step.channels > 128 and (product.split or product.a.block):
        uncovered = "the registers hold no second accumulator for heads this wide"
    with product.label():
        saved, result = devices.select(_forward_on_hopper, forward_reference, (op, product), uncovered)(op, product)
    if isinstance(step, Heads) and saved is None and op.params[0] is not None:
        saved = evaluate(product)[:, : step.width]  # XLA removes this product unless the angles are trained
    return saved, result


def backward(
    steps: Steps, saved: jax.Array | None, dy: Any, scales: jax.Array | None, request: Request, _: None = None
) -> tuple[Operand, Steps, None]:
    """The product's gradient in the requested forms, and those of the step's parameters."""
    (op,) = steps
    if isinstance(op.step, Dropout):
        return cast.forward(steps, dy, scales, request), (BoundStep(op.step, (None,)),), None
    operands = op, saved if op.step.norm else None, dy, scales  # type: ignore[attr-defined]
    uncovered = _heads_uncovered(op, dy[0].dtype)
    if uncovered or request.quantizer is None or request.quantizer.block is not None:  # blocks need other tiles
        wide = Request(plain=dy[0].dtype, column_sum=request.column_sum)
        unquantized, of_norm = devices.select(_heads_on_hopper, heads_reference, operands, uncovered, request=wide)(
            *operands
        )
        gradient = cast.forward((), unquantized.plain, scales, dataclasses.replace(request, column_sum=False))
        gradient = dataclasses.replace(gradient, column_sum=unquantized.column_sum)
    else:
        gradient, of_norm = devices.select(_heads_on_hopper, heads_reference, operands, None, request=request)(
            *operands
        )
    of_angles = None if op.params[0] is None else _heads_gradients(op, saved, dy)[0][0]
    return gradient, (BoundStep(op.step, (of_angles, *of_norm)),), None


def _heads_uncovered(op: BoundStep, dtype: jnp.dtype) -> str | None:
    if not isinstance(op.step, Heads):
        return None
    return heads.uncovered(op.step.channels, None if op.params[0] is None else op.params[0].shape[-1], dtype)


def exact_gradient(steps: Steps, saved: jax.Array | None, dy: Any) -> jax.Array:
    """What `backward` quantizes."""
    return run_in_float32(steps, dy) if isinstance(steps[0].step, Dropout) else _heads_gradients(steps[0], saved, dy)[1]


def _forward_on_hopper(op: BoundStep, product: PendingMatmul) -> Any:
    from jax_te.kernels.hopper import heads, matmul

    if isinstance(op.step, Heads):
        return heads.forward(op, product)
    operands = product.a, product.b, product.bias, product.addend
    return None, matmul.matmul(*operands, dtype=product.dtype, split=product.split, dropout=op)


def _heads_on_hopper(*operands: Any, request: Request) -> Any:
    from jax_te.kernels.hopper import heads

    return heads.backward(*operands, request=request)


def forward_reference(op: BoundStep, product: PendingMatmul) -> Any:
    dtype, operands = product.dtype, (product.a, product.b, product.bias, None)
    if not isinstance(op.step, Heads):
        y = run_in_float32([op], matmul.matmul(*operands, dtype=jnp.float32, split=product.split))
        return None, (y if product.addend is None else y + product.addend.astype(jnp.float32)).astype(dtype)
    y, v = jnp.split(matmul.matmul(*operands, dtype=dtype, split=product.split), [op.step.width], axis=1)
    q, k = jnp.split(run_in_float32([op], y).astype(dtype), op.step.widths[:1], axis=1)
    return y if op.step.norm else None, (q, k, v)


def heads_reference(op: BoundStep, y: jax.Array | None, dy: Any, scales: jax.Array | None, request: Request) -> Any:
    of_params, gradient = _heads_gradients(op, y, dy)
    return make_operand(gradient, request, scales), of_params[1:]


def _heads_gradients(op: BoundStep, y: jax.Array | None, dy: Any) -> tuple[tuple[Any, ...], jax.Array]:
    """Those of the parameters and of the product. With no norm, that of the product does not depend on `y`."""
    dq, dk, dv = (each.astype(jnp.float32) for each in dy)
    both = jnp.concatenate([dq, dk], axis=1)
    (of_op,), both = jax.vjp(run_in_float32, (op,), both if y is None else y.astype(jnp.float32))[1](both)
    return of_op.params, jnp.concatenate([both, dv], axis=1)
