"""Arrays of which a process can read just the part that it needs."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.tensors import Fp8Weight, LazyWeight, Tensor, cast

Box = tuple[slice, ...]  # for each axis, a slice with a start, a stop and no step


@dataclasses.dataclass(frozen=True, eq=False)
class Sliceable:
    """A shape, a dtype, and a function that reads a box of the values. Its result may be a strided view."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read_box: Callable[[Box], np.ndarray] = dataclasses.field(repr=False)

    @classmethod
    def of(cls, weight: LazyWeight) -> "Sliceable":
        """An FP8 weight gives its values in the type that it stands for."""
        if isinstance(weight, Fp8Weight):
            return _dequantized(weight)
        return cls(weight.shape, weight.dtype, weight.read_box)

    def read(self) -> np.ndarray:
        return self.read_box(whole(self.shape))

    def as_tensor(self, dtype: Any = None) -> Tensor:
        wanted = np.dtype(dtype or self.dtype)
        return Tensor(self.shape, wanted, self.astype(wanted).read)

    def astype(self, dtype: np.dtype) -> "Sliceable":
        return self.map(lambda values: cast(values, dtype), dtype)

    def map(self, fn: Callable[[np.ndarray], np.ndarray], dtype: Any = None) -> "Sliceable":
        """`fn` of each value."""
        return Sliceable(self.shape, np.dtype(dtype or self.dtype), lambda box: fn(self.read_box(box)))

    @property
    def mT(self) -> "Sliceable":
        """With the last two axes swapped."""
        return Sliceable(_swapped(self.shape), self.dtype, lambda box: self.read_box(_swapped(box)).swapaxes(-1, -2))

    def part(self, start: int, stop: int, axis: int = 0) -> "Sliceable":
        """The range from `start` to `stop` along an axis."""

        def read(box: Box) -> np.ndarray:
            return self.read_box(_with(box, axis, slice(start + box[axis].start, start + box[axis].stop)))

        return Sliceable(_with(self.shape, axis, stop - start), self.dtype, read)

    def at(self, index: int) -> "Sliceable":
        """One entry of the first axis."""
        return Sliceable(self.shape[1:], self.dtype, lambda box: self.read_box((slice(index, index + 1), *box))[0])


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def joined(parts: Sequence[Sliceable], axis: int = 0) -> Sliceable:
    """The parts side by side. Only those that a box touches are read."""
    if len({_with(part.shape, axis, 0) for part in parts}) > 1:
        raise CheckpointError(f"parts of shapes {abridged(p.shape for p in parts)} cannot be joined along axis {axis}.")
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else np.dtype(np.float32)

    def read(box: Box) -> np.ndarray:
        result, wanted = None, box[axis]
        for part, (start, stop) in zip(parts, itertools.pairwise(starts), strict=True):
            low, high = max(start, wanted.start), min(stop, wanted.stop)
            if low >= high:
                continue
            values = part.read_box(_with(box, axis, slice(low - start, high - start)))
            if values.shape == extent(box):
                return values.astype(dtype, copy=False)
            result = np.empty(extent(box), dtype) if result is None else result
            result[_with(whole(result.shape), axis, slice(low - wanted.start, high - wanted.start))] = values
        return np.empty(extent(box), dtype) if result is None else result

    return Sliceable(_with(parts[0].shape, axis, starts[-1]), dtype, read)


def stacked(parts: Sequence[Sliceable]) -> Sliceable:
    """The parts along a new first axis."""

    def with_new_axis(part: Sliceable) -> Sliceable:
        return Sliceable((1, *part.shape), part.dtype, lambda box: part.read_box(box[1:])[None])

    return joined([with_new_axis(part) for part in parts])


def _dequantized(weight: Fp8Weight) -> Sliceable:
    def read(box: Box) -> np.ndarray:
        data, scales = weight.data.read_box(box), weight.scale_inv.read()[box[:-2]]
        if weight.block is None:
            scales = scales[..., None, None]
        height, width = weight.block or weight.shape[-2:]
        rows, columns = (np.arange(side.start, side.stop) for side in box[-2:])
        scales, values = scales[..., columns // width], np.empty(data.shape, weight.dtype)
        for start in range(0, len(rows), 128):  # band by band, so that there is no float32 copy of the whole
            band = slice(start, start + 128)
            values[..., band, :] = data[..., band, :].astype(np.float32) * scales[..., rows[band] // height, :]
        return values

    return Sliceable(weight.shape, weight.dtype, read)


def _with(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    axis %= len(items)
    return (*items[:axis], item, *items[axis + 1 :])


def _swapped(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*items[:-2], items[-1], items[-2])
