"""Tensors that are stored in pieces, or inside other tensors. Reading a box of one touches only what holds that box."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from torch_shim.formats.tensors import LazyWeight, Tensor, concatenate, plain

Sizes = tuple[int, ...]
Box = tuple[slice, ...]
Tile = tuple[Sizes, Sizes, Callable[[], LazyWeight]]  # its offsets, its sizes, and how to open it


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BoxedTensor(Tensor):
    """A tensor with its own way to read a box."""

    box_reader: Callable[[Box], np.ndarray] = dataclasses.field(repr=False)

    def read_box(self, box: Box) -> np.ndarray:
        return self.box_reader(tuple(slice(*side.indices(n)[:2]) for side, n in zip(box, self.shape, strict=True)))


def boxed(shape: Sequence[int], dtype: np.dtype, read_box: Callable[[Box], np.ndarray]) -> Tensor:
    everything = box_at((0,) * len(shape), shape)
    return BoxedTensor(tuple(shape), dtype, lambda: read_box(everything), box_reader=read_box)


def box_at(offsets: Sequence[int], sizes: Sequence[int]) -> Box:
    return tuple(slice(int(offset), int(offset + size)) for offset, size in zip(offsets, sizes, strict=True))


def tiled(shape: Sizes, dtype: np.dtype, tiles: Sequence[Tile]) -> Tensor:
    """The tensor that these tiles cover."""

    @functools.cache
    def corners() -> tuple[np.ndarray, np.ndarray]:  # a flat buffer can have a hundred thousand tiles
        starts, sizes = (np.array([t[i] for t in tiles], np.int64).reshape(len(tiles), len(shape)) for i in (0, 1))
        return starts, starts + sizes

    def read_box(box: Box) -> np.ndarray:
        first, last = np.array([(side.start, side.stop) for side in box], np.int64).reshape(-1, 2).T
        starts, stops = corners()
        low, high = np.maximum(starts, first), np.minimum(stops, last)
        touched = np.flatnonzero((low < high).all(axis=1)).tolist()

        def piece(i: int) -> np.ndarray:
            return np.asarray(plain(tiles[i][2]()).read_box(box_at(low[i] - starts[i], high[i] - low[i])))

        if len(touched) == 1 and np.array_equal(high[touched[0]] - low[touched[0]], last - first):
            return piece(touched[0]).astype(dtype, copy=False)
        values = np.zeros(last - first, dtype)
        for i in touched:
            values[box_at(low[i] - first, high[i] - low[i])] = piece(i)
        return values

    return boxed(shape, dtype, read_box)


def indexed(tensor: Tensor, index: Sizes) -> Tensor:
    """`tensor[index]`, for an index into its leading axes."""
    leading, axes = box_at(index, (1,) * len(index)), tuple(range(len(index)))
    return boxed(tensor.shape[len(index) :], tensor.dtype, lambda box: tensor.read_box((*leading, *box)).squeeze(axes))


def reshaped(tensor: Tensor, shape: Sizes, start: int = 0) -> Tensor:
    """The values of `tensor` from the row-major position `start` on, in another shape."""
    axis = next((axis for axis, size in enumerate(shape) if size > 1), 0)
    width, stored_width = math.prod(shape[axis + 1 :]), math.prod(tensor.shape[1:])

    def read_box(box: Box) -> np.ndarray:
        first, last = start + box[axis].start * width, start + box[axis].stop * width
        rows = slice(first // stored_width, -(-last // stored_width))
        flat = tensor.read_box((rows, *(slice(0, size) for size in tensor.shape[1:]))).reshape(-1)
        values = flat[first % stored_width :][: last - first].reshape(*shape[:axis], -1, *shape[axis + 1 :])
        return values[(*(slice(None),) * (axis + 1), *box[axis + 1 :])]

    return boxed(shape, tensor.dtype, read_box)


def side_by_side(parts: Sequence[LazyWeight], axis: int = 0, halves: bool = False) -> LazyWeight:
    """`concatenate`, with a result that is read box by box unless its parts are FP8."""
    whole = concatenate(parts, axis, halves)
    if len(parts) == 1 or not all(isinstance(part, Tensor) for part in parts):
        return whole
    axis, pieces, tiles, position = axis % len(whole.shape), 1 + halves, list[Tile](), 0
    for piece in range(pieces):
        for part in parts:
            size = part.shape[axis] // pieces
            offsets = tuple(position if i == axis else 0 for i in range(len(whole.shape)))
            sizes = (*part.shape[:axis], size, *part.shape[axis + 1 :])
            tiles.append((offsets, sizes, functools.partial(_range, plain(part), axis, piece * size, sizes)))
            position += size
    return tiled(whole.shape, whole.dtype, tiles)


def _range(tensor: Tensor, axis: int, start: int, shape: Sizes) -> Tensor:
    def read_box(box: Box) -> np.ndarray:
        return tensor.read_box((*box[:axis], slice(start + box[axis].start, start + box[axis].stop), *box[axis + 1 :]))

    return boxed(shape, tensor.dtype, read_box)
