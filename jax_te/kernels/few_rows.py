"""A forward product of a few rows, as in generation. Its time is that of reading the weight, and of each launch."""

import contextlib

import jax
import jax.numpy as jnp

from jax_te.backend.labels import label
from jax_te.kernels import cast, matmul_output
from jax_te.kernels.matmul import matmul
from jax_te.kernels.matmul_output import QKV
from jax_te.kernels.pending import with_terms
from jax_te.kernels.steps import BoundStep, Steps
from jax_te.kernels.table import Kernel
from jax_te.quantization.operand import Request
from jax_te.quantization.tensor import QuantizedTensor


def cast_label() -> contextlib.AbstractContextManager[None]:
    """The scope by which `explain` tells the cast from the product."""
    return label(kind="quantize", role="input")


def reference(
    steps: Steps,
    x: jax.Array,
    weight: QuantizedTensor | jax.Array,
    bias: jax.Array | None,
    addend: jax.Array | None,
    heads: BoundStep | None,
    *,
    request: Request,
    dtype: jnp.dtype,
    split: bool,
) -> jax.Array | QKV:
    """`steps(x) @ weight + bias + addend`, which `heads` then makes into Q, K and V.

    An FP8 weight is `[N, K]`, and any other `[K, N]`. The `request` is for the output of the steps.
    """
    with cast_label():
        operand = cast.forward(steps, x, None, request)
    if isinstance(weight, QuantizedTensor):
        y = matmul(operand.form("rowwise"), weight, bias, addend, dtype=dtype, split=split)
    else:
        assert operand.plain is not None
        y = with_terms(jnp.matmul(operand.plain, weight, preferred_element_type=jnp.float32), bias, addend, dtype)
    return y if heads is None else matmul_output.into_heads(heads, y)


MATMUL_FEW_ROWS = Kernel("matmul_few_rows", reference, is_fusion=True)
