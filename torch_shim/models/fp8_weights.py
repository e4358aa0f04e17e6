"""Weights as published FP8 tensors: in new blocks, or under the scales that they were read with."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from torch_shim.errors import CheckpointError
from torch_shim.formats.tensors import DTYPES, Fp8Weight, LazyWeight, Tensor, same_bits, scale_shape
from torch_shim.models.slices import Sliceable

BLOCK = (128, 128)
_TYPE = DTYPES["float8_e4m3fn"]


def has_whole_blocks(shape: tuple[int, ...]) -> bool:
    return shape[0] % BLOCK[0] == 0 and shape[1] % BLOCK[1] == 0


def in_blocks(key: str, weight: Sliceable) -> Fp8Weight:
    """E4M3, with the largest value of each block at the type's limit."""

    def scales() -> np.ndarray:
        values, starts = weight.read(), np.arange(0, weight.shape[1], BLOCK[1])
        columns = [np.abs(values[rows].astype(np.float32)).max(axis=0) for rows in _bands(weight.shape[0])]
        amax = np.maximum.reduceat(np.stack(columns), starts, axis=1)
        if not np.isfinite(amax).all():
            raise CheckpointError(f"{key} holds an infinity or a NaN, so it has no FP8 scales.")
        smallest, limit = np.finfo(np.float32).tiny, np.float32(ml_dtypes.finfo(_TYPE).max)
        return np.where(amax == 0, np.float32(1), np.maximum(amax / limit, smallest))

    scale_inv = Tensor(scale_shape(weight.shape, BLOCK), DTYPES["float32"], functools.cache(scales))
    return under_scales(weight, Fp8Weight(Tensor(weight.shape, _TYPE, weight.read), scale_inv, BLOCK, weight.dtype))


def under_scales(weight: Sliceable, form: Fp8Weight) -> Fp8Weight:
    """The weight, rounded to the type and with the scales of `form`."""
    (height, width), limit = form.block or form.shape[-2:], float(ml_dtypes.finfo(form.data.dtype).max)

    def data() -> np.ndarray:
        values, result, scales = weight.read(), np.empty(form.shape, form.data.dtype), form.scale_inv.read()
        scales = scales if form.block else scales[..., None, None]
        scales = np.where(scales == 0, 1, scales)[..., np.arange(form.shape[-1]) // width]
        for rows in _bands(form.shape[-2]):
            own = scales[..., np.arange(rows.start, rows.stop) // height, :]
            result[..., rows, :] = np.clip(values[..., rows, :].astype(np.float32) / own, -limit, limit)
        return result

    return dataclasses.replace(form, data=Tensor(form.shape, form.data.dtype, data), dtype=weight.dtype)


def _bands(rows: int) -> Iterator[slice]:
    """So that there is never a float32 copy of a whole weight."""
    return (slice(start, min(start + BLOCK[0], rows)) for start in range(0, rows, BLOCK[0]))


def fits(weight: Sliceable, form: LazyWeight) -> bool:
    """Whether storing the weight as `form` loses nothing."""
    if isinstance(form, Fp8Weight):
        return same_bits(Sliceable.of(under_scales(weight, form)).read(), weight.read())
    return _fits_type(weight, form.dtype)


def in_stored_types(weights: Mapping[str, Sliceable], dtypes: Mapping[str, np.dtype]) -> Mapping[str, Sliceable]:
    """The weights in the types that they were loaded from, if all of them still fit those. Otherwise as they are."""
    if weights.keys() != dtypes.keys() or not all(_fits_type(weights[name], dtypes[name]) for name in weights):
        return weights
    return {name: weight.astype(dtypes[name]) for name, weight in weights.items()}


def _fits_type(weight: Sliceable, dtype: np.dtype) -> bool:
    if dtype in (weight.dtype, np.float32):
        return True
    values = weight.read()
    with np.errstate(over="ignore"):
        return same_bits(values.astype(dtype).astype(weight.dtype), values)
