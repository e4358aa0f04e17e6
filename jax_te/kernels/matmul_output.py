"""A last product whose epilogue applies dropout, or splits it into heads, and the cast that starts the way back."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_te.kernels import cast, matmul
from jax_te.kernels.dropout import Dropout
from jax_te.kernels.heads import Heads
from jax_te.kernels.pending import PendingMatmul
from jax_te.kernels.steps import BoundStep, Steps, run_in_float32
from jax_te.kernels.table import Kernel
from jax_te.quantization.operand import Operand, Request, make_operand

QKV = tuple[jax.Array, ...]


def is_output_step(steps: Steps) -> bool:
    return len(steps) == 1 and isinstance(steps[0].step, Dropout | Heads)


def forward(op: BoundStep, product: PendingMatmul) -> tuple[jax.Array | None, jax.Array | QKV]:
    """What `backward` needs of the product, and the result: an array that includes the addend, or Q, K and V."""
    if product.low_rank is not None and _HEADS.obstacle(op, product):
        saved, qkv = _with_saved(op, matmul.evaluate(product))
    else:
        with product.label():
            if not isinstance(op.step, Heads):
                return None, _DROPOUT(op, product)
            saved, qkv = _HEADS(op, product)
    assert isinstance(op.step, Heads)
    has_angles = op.params[0] is not None
    if saved is None and has_angles:
        saved = matmul.evaluate(product)[:, : op.step.width]  # XLA removes this product unless the angles are trained
    return saved, qkv


def backward(
    op: BoundStep,
    saved: jax.Array | None,
    dy: jax.Array | QKV,
    scales: jax.Array | None,
    request: Request,
    seed: jax.Array | None = None,
) -> tuple[Operand, BoundStep]:
    """The product's gradient in the requested forms, and the gradients of the step's parameters."""
    if isinstance(dy, jax.Array):
        return cast.forward((op,), dy, scales, request, seed), BoundStep(op.step, (None,))
    assert isinstance(op.step, Heads)
    operands = op, saved if op.step.norm else None, dy, scales
    if request.quantizes and not _HEADS_GRADIENT.obstacle(*operands, request=request):
        gradient, of_norm = _HEADS_GRADIENT(*operands, request=request)
    else:
        wide, of_norm = _HEADS_GRADIENT(*operands, request=Request(plain=dy[0].dtype, column_sum=request.column_sum))
        assert wide.plain is not None
        gradient = cast.forward(
            (), wide.plain, scales, dataclasses.replace(request, plain=None, column_sum=False), seed
        )
        plain = None if request.plain is None else wide.plain.astype(request.plain)
        gradient = dataclasses.replace(gradient, plain=plain, column_sum=wide.column_sum)
    of_angles = None
    if op.params[0] is not None:
        (of_angles, *_), _ = _heads_gradients(op, saved, dy)
    return gradient, BoundStep(op.step, (of_angles, *of_norm))


def exact_gradient(op: BoundStep, saved: jax.Array | None, dy: jax.Array | QKV) -> jax.Array:
    """The float32 values that `backward` quantizes."""
    if isinstance(dy, jax.Array):
        return run_in_float32([op], dy)
    _, of_product = _heads_gradients(op, saved, dy)
    return of_product


def dropout_apart(op: BoundStep, product: PendingMatmul) -> jax.Array:
    y = matmul.matmul(product.a, product.b, product.bias, dtype=jnp.float32, split=product.split)
    y = run_in_float32([op], y)
    if product.addend is not None:
        y += product.addend.astype(jnp.float32)
    return y.astype(product.dtype)


def heads_apart(op: BoundStep, product: PendingMatmul) -> tuple[jax.Array | None, QKV]:
    """The input of the heads' norm, if there is one, and Q, K and V."""
    addend = product.addend if product.low_rank is None else product.low_rank.evaluate()
    y = matmul.matmul(product.a, product.b, product.bias, addend, dtype=product.dtype, split=product.split)
    return _with_saved(op, y)


def _with_saved(op: BoundStep, y: jax.Array) -> tuple[jax.Array | None, QKV]:
    assert isinstance(op.step, Heads)
    return y[:, : op.step.width] if op.step.norm else None, into_heads(op, y)


def into_heads(op: BoundStep, y: jax.Array) -> QKV:
    """Q, K and V from their product."""
    assert isinstance(op.step, Heads)
    queries_and_keys, v = jnp.split(y, [op.step.width], axis=1)
    mapped = run_in_float32([op], queries_and_keys).astype(y.dtype)
    q, k = jnp.split(mapped, op.step.widths[:1], axis=1)
    return q, k, v


def heads_gradient_reference(
    op: BoundStep, y: jax.Array | None, dy: QKV, scales: jax.Array | None, request: Request
) -> tuple[Operand, tuple[jax.Array, ...]]:
    (_, *of_norm), of_product = _heads_gradients(op, y, dy)
    return make_operand(of_product, request, scales), tuple(of_norm)


def _heads_gradients(op: BoundStep, y: jax.Array | None, dy: QKV) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """The gradients of the parameters and of the product. With no norm, the product's does not depend on `y`."""
    dq, dk, dv = (each.astype(jnp.float32) for each in dy)
    of_mapped = jnp.concatenate([dq, dk], axis=1)
    _, pull_back = jax.vjp(run_in_float32, (op,), of_mapped if y is None else y.astype(jnp.float32))
    (of_op,), of_queries_and_keys = pull_back(of_mapped)
    return of_op.params, jnp.concatenate([of_queries_and_keys, dv], axis=1)


_DROPOUT = Kernel("matmul_dropout", dropout_apart, is_fusion=True)
_HEADS = Kernel("matmul_heads", heads_apart, is_fusion=True)
_HEADS_GRADIENT = Kernel("cast_heads_gradient", heads_gradient_reference)
