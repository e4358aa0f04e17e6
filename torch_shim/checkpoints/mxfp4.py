"""The MXFP4 experts of gpt-oss as they are published: two values a byte, and a power of two for each 32 of them."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from torch_shim.errors import CheckpointError
from torch_shim.formats import fp4
from torch_shim.formats.files import Saved
from torch_shim.formats.tensors import DTYPES, FLOAT32, Box, Tensor

_BLOCK = 32
_BFLOAT16 = DTYPES["bfloat16"]


def with_mxfp4_expanded(flat: Mapping[str, Saved]) -> dict[str, Saved]:
    """The state dict with each `NAME_blocks` and its `NAME_scales` as the one tensor `NAME`."""
    expanded = dict(flat)
    for key, blocks in flat.items():
        name = key.removesuffix("_blocks")
        scales = flat.get(f"{name}_scales")
        if name == key or not isinstance(blocks, Tensor) or not isinstance(scales, Tensor) or blocks.dtype != np.uint8:
            continue
        if name in flat:
            raise CheckpointError(f"{key}: {name} is there too, and only one of them can be the weight.")
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _BLOCK // 2) or scales.dtype != np.uint8:
            raise CheckpointError(
                f"{key}: MXFP4 experts are bytes of shape [experts, out, blocks, 16], with one byte of scale for each "
                f"block. These have shape {blocks.shape}, and their scales are {scales.dtype} of shape {scales.shape}."
            )
        del expanded[key], expanded[f"{name}_scales"]
        expanded[name] = _expanded(blocks, scales).mT  # unpacked, transformers keeps them as `[experts, in, out]`
    return expanded


def _expanded(blocks: Tensor, scales: Tensor) -> Tensor:
    """`[experts, out, in]` in bfloat16, which holds the values exactly."""

    def read_box(box: Box) -> np.ndarray:
        *rows, columns = box
        touched = (*rows, slice(columns.start // _BLOCK, -(-columns.stop // _BLOCK)))
        factors = scales.read_box(touched).view(ml_dtypes.float8_e8m0fnu).astype(FLOAT32)
        values = fp4.values_of(blocks.read_box((*touched, slice(0, _BLOCK // 2)))).astype(FLOAT32) * factors[..., None]
        values = values.astype(_BFLOAT16).reshape(*factors.shape[:2], factors.shape[2] * _BLOCK)
        return values[..., columns.start % _BLOCK :][..., : columns.stop - columns.start]

    experts, rows, count = scales.shape
    return Tensor((experts, rows, count * _BLOCK), _BFLOAT16, read_box)
