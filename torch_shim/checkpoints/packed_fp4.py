"""NVFP4 weights as ModelOpt and compressed-tensors publish them: two values a byte, and two levels of scales."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from torch_shim.errors import CheckpointError, parsing
from torch_shim.formats import fp4
from torch_shim.formats.files import Saved
from torch_shim.formats.tensors import FLOAT32, Tensor
from torch_shim.formats.weights import Fp8Weight


class _Spelling(NamedTuple):
    """What follows a weight's name in the keys of its bytes and of its outer scale, and how that scale applies."""

    packed: str
    outer: str
    apply: Callable[[np.ndarray, np.ndarray], np.ndarray]


_MODELOPT = _Spelling("", "_scale_2", np.multiply)
_COMPRESSED_TENSORS = _Spelling("_packed", "_global_scale", np.divide)


def with_fp4_unpacked(flat: Mapping[str, Saved], dtype: np.dtype) -> dict[str, Saved]:
    """The state dict with the three tensors of each NVFP4 weight as one FP8 weight, which stands for `dtype`."""
    weights: dict[str, tuple[str, Fp8Weight]] = {}  # by the key of the bytes: the weight's own key, and the weight
    scales: set[str] = set()
    for key, packed in flat.items():
        if not isinstance(packed, Tensor) or packed.dtype != np.uint8:
            continue
        spelling = _COMPRESSED_TENSORS if key.endswith(_COMPRESSED_TENSORS.packed) else _MODELOPT
        name = key.removesuffix(spelling.packed)
        scale_keys = f"{name}_scale", name + spelling.outer
        inner, outer = map(flat.get, scale_keys)
        if not (isinstance(inner, Tensor) and isinstance(outer, Tensor)):
            continue
        with parsing(key):
            if name != key and name in flat:
                raise CheckpointError(f"{name} is there too, and only one of them can be the weight.")
            weights[key] = name, _weight(packed, inner, outer, spelling, dtype)
        scales.update(scale_keys)
    return dict(weights.get(key, (key, value)) for key, value in flat.items() if key not in scales)


def _weight(packed: Tensor, inner: Tensor, outer: Tensor, spelling: _Spelling, dtype: np.dtype) -> Fp8Weight:
    if len(packed.shape) != 2 or outer.shape not in ((), (1,)):
        raise CheckpointError(
            f"an NVFP4 weight must be a matrix with one outer scale, but its bytes have shape {packed.shape} and that "
            f"scale {outer.shape}. Dequantize it in the library that wrote it."
        )
    rows, columns = packed.shape[0], 2 * packed.shape[1]
    if inner.dtype != fp4.E4M3 or columns % fp4.BLOCK[1] or inner.shape != (rows, columns // fp4.BLOCK[1]):
        raise CheckpointError(
            f"an NVFP4 weight of shape {rows, columns} has an E4M3 scale for each 16 values of a row, but these scales "
            f"are {inner.dtype} of shape {inner.shape}. Dequantize it in the library that wrote it."
        )

    def with_outer_scale(values: np.ndarray) -> np.ndarray:
        return spelling.apply(values.astype(FLOAT32), outer.read().astype(FLOAT32))

    return fp4.as_fp8_weight(packed, inner.map(with_outer_scale, FLOAT32), dtype)
