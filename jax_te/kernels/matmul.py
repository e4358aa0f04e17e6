"""The product of two FP8 matrices, `a @ b.T`: both are contiguous along the contraction, as Hopper needs."""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te import floats
from jax_te.kernels import platform
from jax_te.quantize import QuantizedTensor

_ALIGNMENT = 16
_WORKSPACE_BYTES = 32 << 20


def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None = None,
    addend: jax.Array | None = None,
    *,
    dtype: DTypeLike,
    split: bool,
) -> jax.Array:
    """`a @ b.T + bias + addend` for `a` of `[..., M, K]` and `b` of `[..., N, K]`, rounded once to `dtype`."""
    uncovered = None
    if a.block or b.block:
        uncovered = "the scales are not per tensor"
    elif a.ndim > 2:
        uncovered = "batch axes"
    elif not a.data.size or not b.data.size:
        uncovered = "an empty operand"
    plain = functools.partial(reference, dtype=dtype, split=split)
    kernel = jax.custom_batching.custom_vmap(functools.partial(_cublas, dtype=jnp.dtype(dtype), split=split))

    @kernel.def_vmap
    def _(size: int, batched: list[Any], *args: Any) -> tuple[jax.Array, bool]:
        return jax.vmap(plain, jax.tree.map(lambda flag: 0 if flag else None, tuple(batched)))(*args), True

    return platform.dispatch(kernel, plain, a, b, bias, addend, uncovered=uncovered)


def reference(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: DTypeLike,
    split: bool,
) -> jax.Array:
    """XLA's own product, which uses FP8 units where there are any and scales allow it."""
    batch = tuple(range(a.ndim - 2))
    dimensions = (((a.ndim - 1,), (a.ndim - 1,)), (batch, batch))
    if any(operand.block and operand.scale_inv.shape[-1] != 1 for operand in (a, b)):
        y = jax.lax.dot_general(a.dequantize(), b.dequantize(), dimensions, precision="highest")
    else:
        # The barrier keeps XLA from cancelling the rounding to FP8 against its own widening of the operands.
        left, right = jax.lax.optimization_barrier((a.data, b.data))
        y = jax.lax.dot_general(left, right, dimensions, "highest" if split else "default", jnp.float32)
        if a.block or b.block:
            y = y * a.expanded_scale_inv() * b.expanded_scale_inv().mT
        else:
            first, second = floats.split_product(a.scale_inv, b.scale_inv)
            y = y * first * second
    for term in (bias, addend):
        if term is not None:
            y += jnp.broadcast_to(term.astype(jnp.float32), y.shape)
    return y.astype(dtype)


def _cublas(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: jnp.dtype,
    split: bool,
) -> jax.Array:
    """Ask for XLA's cuBLASLt call by name.

    XLA reaches the same call from `dot_general`, but folds in only scales of the result's type. A float32 scale on a
    bfloat16 result would cost a pass over memory, and tuning Triton's alternatives most of the compile time.
    """
    if dtype == jnp.float32 and bias is not None:  # cuBLASLt would want this bias in bfloat16
        return _cublas(a, b, None, addend, dtype=dtype, split=split) + bias.astype(dtype)[None]
    left, right = _aligned(a.data), _aligned(b.data)
    operands = [left, right, *([] if addend is None else [_aligned(addend.astype(dtype))]), a.scale_inv, b.scale_inv]
    if bias is not None:
        operands.append(_aligned(bias.astype(dtype)))
    config = {
        "alpha_real": 1,
        "beta": int(addend is not None),
        "dot_dimension_numbers": {"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["1"]},
        "precision_config": {"operand_precision": ["HIGHEST" if split else "DEFAULT"] * 2},
        "epilogue": "DEFAULT" if bias is None else "BIAS",
        "lhs_stride": str(left.size),
        "rhs_stride": str(right.size),
        "scale_mode": 1,  # one scale per tensor
    }
    y, _ = jax.ffi.ffi_call(
        "__cublas$lt$matmul$f8",
        (jax.ShapeDtypeStruct((len(left), len(right)), dtype), jax.ShapeDtypeStruct((_WORKSPACE_BYTES,), jnp.int8)),
        custom_call_api_version=2,
        legacy_backend_config=json.dumps({"gemm_backend_config": config}),
    )(*operands)
    return y[: a.shape[0], : b.shape[0]]


def _aligned(x: jax.Array) -> jax.Array:
    padding = [(0, -size % _ALIGNMENT) for size in x.shape]
    return jnp.pad(x, padding) if any(after for _, after in padding) else x
