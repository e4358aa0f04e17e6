"""A packed NVFP4 weight as the FP8 weight that a product takes."""

import jax

from jax_te.backend.labels import label
from jax_te.kernels.table import Kernel
from jax_te.quantization.operand import Form
from jax_te.quantization.packed import LARGEST, PackedTensor
from jax_te.quantization.tensor import QuantizedTensor


def widened(weight: PackedTensor) -> QuantizedTensor:
    """`weight.widened()`. A kernel writes each layout straight from the packed bytes, and XLA drops an unused one."""
    with label(kind="unpack", role="weight"):
        data = _UNPACK(weight, form="rowwise")
        transposed = None if _UNPACK.obstacle(weight, form="columnwise") else _UNPACK(weight, form="columnwise")
    return QuantizedTensor(data, weight.scale_inv * LARGEST, transposed_data=transposed)


def reference(weight: PackedTensor, form: Form) -> jax.Array:
    data = weight.widened().data
    return data if form == "rowwise" else data.mT


_UNPACK = Kernel("cast_packed", reference)
