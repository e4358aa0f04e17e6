"""What the block-scaled units do not cover. A function takes its kernel's arguments, and gives the reason or None."""

from jax_te.kernels import scale_levels
from jax_te.quantization.tensor import QuantizedTensor


def matmul(a: QuantizedTensor, b: QuantizedTensor, *others: object, **options: object) -> str | None:
    """The limits of the grouped products are the same."""
    if a.has_four_bits != b.has_four_bits:
        return "the block-scaled units take no product of NVFP4 by FP8"
    return scale_levels.limit(a, b)
