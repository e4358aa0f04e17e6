"""NVFP4 weights: two E2M1 values a byte, and an E4M3 scale for each 16 of a row, under a float32 scale."""

import ml_dtypes
import numpy as np

from torch_shim.formats.tensors import DTYPES, FLOAT32, Box, Origin, Tensor
from torch_shim.formats.weights import Fp8Weight

BLOCK = (1, 16)
E4M3 = DTYPES["float8_e4m3fn"]
LARGEST = float(ml_dtypes.finfo(ml_dtypes.float4_e2m1fn).max)
# The value of each of the 16 codes. E4M3 holds them all exactly.
_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(FLOAT32).astype(E4M3)


def as_fp8_weight(packed: Tensor, scale_inv: Tensor, dtype: np.dtype) -> Fp8Weight:
    """The same values as an FP8 weight, which stands for `dtype`. `scale_inv` is the product of both levels."""
    return Fp8Weight(_unpacked(packed), scale_inv, BLOCK, dtype, Origin(was_fp4=True))


def values_of(pairs: np.ndarray) -> np.ndarray:
    """A byte holds two neighbours along the last axis, the first of them in its low four bits."""
    codes = np.stack([pairs & 0x0F, pairs >> 4], axis=-1)
    return _VALUES[codes.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])]


def _unpacked(packed: Tensor) -> Tensor:
    def read_box(box: Box) -> np.ndarray:
        rows, columns = box
        pairs = packed.read_box((rows, slice(columns.start // 2, (columns.stop + 1) // 2)))
        first = columns.start % 2
        return values_of(pairs)[:, first : first + columns.stop - columns.start]

    return Tensor((packed.shape[0], 2 * packed.shape[1]), E4M3, read_box)
