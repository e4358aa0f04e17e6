"""What the products on BF16 units do not cover. A function takes its kernel's arguments, and gives a reason or None."""

from jax_te.kernels import scale_levels
from jax_te.quantization.tensor import QuantizedTensor


def matmul(a: QuantizedTensor, b: QuantizedTensor, *others: object, **options: object) -> str | None:
    """The limits of the grouped products are the same."""
    return scale_levels.limit(a, b)
