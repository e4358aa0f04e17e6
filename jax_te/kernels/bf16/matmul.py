"""An element and its block's scale have at most six significant bits together, so bfloat16 holds them exactly."""

import functools

import jax
from jax.typing import DTypeLike

from jax_te.backend.labels import label
from jax_te.kernels import grouped_matmul, scale_levels
from jax_te.quantization.tensor import QuantizedTensor

_REASON = "no unit here takes these blocks, so BF16 units multiply their exact values"


def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: DTypeLike,
    split: bool,
) -> jax.Array:
    """BF16 units sum in float32, whatever `split` says."""
    with label(reason=_REASON):
        return scale_levels.product(_inner_product, a, b, bias, addend, dtype)


by_rows = functools.partial(grouped_matmul.by_rows_in_turn, matmul)
by_groups = functools.partial(grouped_matmul.by_groups_in_turn, matmul)


def _inner_product(a: QuantizedTensor, b: QuantizedTensor, dtype: DTypeLike) -> jax.Array:
    left, right = _widened(a), _widened(b)
    contracted = (a.ndim - 1,)
    batch = tuple(range(a.ndim - 2))
    return jax.lax.dot_general(left, right, ((contracted, contracted), (batch, batch)), "default", dtype)


def _widened(operand: QuantizedTensor) -> jax.Array:
    if operand.is_widened:  # a barrier would make XLA copy a transposed one
        return operand.data
    # Without the barrier XLA may widen each tile inside the product, once for every tile of the other operand.
    return jax.lax.optimization_barrier(scale_levels.widened_values(operand))
