"""Weights as published FP8 tensors: in new blocks, or under the scales that they were read with."""

import dataclasses
import functools
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from torch_shim.errors import CheckpointError
from torch_shim.formats.tensors import DTYPES, FLOAT32, Box, Shape, Tensor, extent, same_bits
from torch_shim.formats.weights import Fp8Weight, LazyWeight, scale_shape
from torch_shim.models.families.common.keys import Layout, Place, keys_by_name, to_ours

BLOCK = (128, 128)
_TYPE = DTYPES["float8_e4m3fn"]


def has_whole_blocks(shape: Shape) -> bool:
    return shape[0] % BLOCK[0] == 0 and shape[1] % BLOCK[1] == 0


def in_blocks(key: str, weight: Tensor) -> Fp8Weight:
    """A matrix in E4M3, with the largest value of each block at the type's limit."""

    @functools.cache
    def scales() -> np.ndarray:
        amax = _block_amax(weight.read())
        if not np.isfinite(amax).all():
            raise CheckpointError(f"{key} holds an infinity or a NaN, so it has no FP8 scales.")
        limit = np.float32(ml_dtypes.finfo(_TYPE).max)
        return np.where(amax == 0, np.float32(1), np.maximum(amax / limit, np.finfo(np.float32).tiny))

    scale_inv = Tensor.computed(scale_shape(weight.shape, BLOCK), FLOAT32, scales)
    return under_scales(weight, Fp8Weight(Tensor.zeros(weight.shape, _TYPE), scale_inv, BLOCK, weight.dtype))


def under_scales(weight: Tensor, form: Fp8Weight) -> Fp8Weight:
    """The weight, rounded to the type and with the scales of `form`."""
    limit = float(ml_dtypes.finfo(form.data.dtype).max)

    def read_box(box: Box) -> np.ndarray:
        values = weight.read_box(box)
        data = np.empty(extent(box), form.data.dtype)
        for rows, scales in form.scales_by_band(box):
            scaled = values[..., rows, :].astype(np.float32) / np.where(scales == 0, 1, scales)
            data[..., rows, :] = np.clip(scaled, -limit, limit)
        return data

    return dataclasses.replace(form, data=Tensor(form.shape, form.data.dtype, read_box), dtype=weight.dtype)


def fits(weight: Tensor, form: LazyWeight) -> bool:
    """Whether storing the weight as `form` loses nothing."""
    if isinstance(form, Fp8Weight):
        return same_bits(under_scales(weight, form).dequantized(weight.dtype).read(), weight.read())
    return _fits_type(weight, form.dtype)


def kernels_in_blocks(layout: Layout, stored: Mapping[str, LazyWeight]) -> dict[str, Fp8Weight]:
    """Those of our kernels whose stored parts are all FP8 in blocks that line up, with those bytes and scales."""
    parts = {key: weight for key, weight in stored.items() if isinstance(weight, Fp8Weight) and weight.block == BLOCK}
    places: dict[str, Place] = {}
    for experts in keys_by_name(layout).values():
        own = {key: layout[key] for keys in experts for key in keys}
        if all(key in parts and _keeps_blocks_whole(place) for key, place in own.items()):
            places |= own
    data = to_ours(places, {key: parts[key].data for key in places})
    scales = to_ours(places, {key: parts[key].scale_inv for key in places})
    return {name: Fp8Weight(data[name], scales[name], BLOCK, FLOAT32) for name in data}


def in_stored_types(weights: Mapping[str, Tensor], dtypes: Mapping[str, np.dtype]) -> Mapping[str, Tensor]:
    """The weights in the types that they were loaded from, if all of them still fit those. Otherwise as they are."""
    if weights.keys() != dtypes.keys() or not all(_fits_type(weights[name], dtypes[name]) for name in weights):
        return weights
    return {name: weight.astype(dtypes[name]) for name, weight in weights.items()}


def _keeps_blocks_whole(place: Place) -> bool:
    return place.transposed and not place.interleaved and place.start % BLOCK[0] == 0


def _block_amax(matrix: np.ndarray) -> np.ndarray:
    """A row of blocks at a time, so that there is never a float32 copy of the whole matrix."""
    height, width = BLOCK
    bands = (matrix[start : start + height] for start in range(0, len(matrix), height))
    by_column = np.stack([np.abs(band.astype(np.float32)).max(axis=0) for band in bands])
    return np.maximum.reduceat(by_column, np.arange(0, matrix.shape[1], width), axis=1)


def _fits_type(weight: Tensor, dtype: np.dtype) -> bool:
    if dtype in (weight.dtype, np.float32):
        return True
    values = weight.read()
    with np.errstate(over="ignore"):
        return same_bits(values.astype(dtype).astype(weight.dtype), values)
