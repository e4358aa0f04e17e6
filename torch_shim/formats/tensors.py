"""The lazy tensor that every reader returns and every writer takes.

Its values stay in their file, or on their devices, until a box of them is read. Joining, cutting and transposing only
make new tensors, so a checkpoint of any size opens at once, and a process can read just its own shards.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypedDict, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats.spans import Checksum, Span

if TYPE_CHECKING:
    import jax

Item = TypeVar("Item")
Shape = tuple[int, ...]
Box = tuple[slice, ...]  # for each axis, a slice with a start, a stop and no step
ArrayFunction = Callable[[np.ndarray], np.ndarray]

# torch's name (also NumPy's), safetensors' name, and torch's storage class where it has one.
DTYPE_NAMES = (
    ("float64", "F64", "DoubleStorage"),
    ("float32", "F32", "FloatStorage"),
    ("float16", "F16", "HalfStorage"),
    ("bfloat16", "BF16", "BFloat16Storage"),
    ("float8_e4m3fn", "F8_E4M3", None),
    ("float8_e5m2", "F8_E5M2", None),
    ("float8_e8m0fnu", "F8_E8M0", None),
    ("int64", "I64", "LongStorage"),
    ("int32", "I32", "IntStorage"),
    ("int16", "I16", "ShortStorage"),
    ("int8", "I8", "CharStorage"),
    ("uint64", "U64", None),
    ("uint32", "U32", None),
    ("uint16", "U16", None),
    ("uint8", "U8", "ByteStorage"),
    ("bool", "BOOL", "BoolStorage"),
)
DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name, _, _ in DTYPE_NAMES}
FLOAT32 = DTYPES["float32"]


class Origin(TypedDict, total=False):
    """How a published checkpoint spelled a weight, so that an export can spell it the same way."""

    transposed: bool
    scale_suffix: str
    scale_shape: Sequence[int]
    scale_dtype: str
    was_fp4: bool  # no export packs it again


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A shape, a dtype, and a function that reads a box of the values. Tied weights are one and the same `Tensor`.

    What is read may be a strided view of an array that others hold too, so it must not be changed.
    """

    shape: Shape
    dtype: np.dtype
    read_box: Callable[[Box], np.ndarray] = dataclasses.field(repr=False)
    origin: Origin = dataclasses.field(default_factory=Origin)

    @classmethod
    def of(cls, array: "np.ndarray | np.generic | jax.Array") -> "Tensor":
        return cls.computed(array.shape, array.dtype, lambda: np.asarray(array))

    @classmethod
    def computed(cls, shape: Sequence[int], dtype: DTypeLike, compute: Callable[[], np.ndarray]) -> "Tensor":
        """Values that can only be had all at once. Each read calls `compute`."""
        return cls(tuple(shape), np.dtype(dtype), functools.partial(_read_computed, compute))

    @classmethod
    def zeros(cls, shape: Shape, dtype: np.dtype) -> "Tensor":
        return cls(shape, dtype, functools.partial(_read_zeros, dtype))

    @classmethod
    def stored(cls, span: Span, shape: Sequence[int], dtype: np.dtype, checksum: Checksum | None = None) -> "Tensor":
        """The row-major values at the start of `span`. `checksum` may cover more bytes than these."""
        sizes = checked_sizes(shape)
        span = span.part(0, math.prod(sizes) * dtype.itemsize)
        return cls(sizes, dtype, functools.partial(_read_stored, span, sizes, dtype, checksum))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        return self.read_box(whole(self.shape))

    def map(self, function: ArrayFunction, dtype: DTypeLike | None = None) -> "Tensor":
        """A function of each value by itself, whose result has this dtype."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        return Tensor(self.shape, dtype, lambda box: function(self.read_box(box)))

    def derive(self, function: ArrayFunction, shape: Sequence[int]) -> "Tensor":
        """A function of all values together, whose result has this shape. Each read reads the whole tensor."""
        return Tensor.computed(shape, self.dtype, lambda: function(self.read()))

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """Rounded to `dtype`. A read raises rather than turn a finite value into an infinity of float16."""
        if self.dtype == dtype:
            return self
        return self.map(functools.partial(_rounded, dtype=np.dtype(dtype)), dtype)

    @property
    def mT(self) -> "Tensor":
        """With the last two axes swapped."""
        return Tensor(_swapped(self.shape), self.dtype, lambda box: self.read_box(_swapped(box)).swapaxes(-1, -2))

    def at(self, *index: int) -> "Tensor":
        """One entry of the leading axes."""
        leading = box_at(index, (1,) * len(index))
        axes = tuple(range(len(index)))
        return Tensor(self.shape[len(index) :], self.dtype, lambda box: self.read_box((*leading, *box)).squeeze(axes))

    def part(self, start: int, stop: int, axis: int = 0) -> "Tensor":
        """The range from `start` to `stop` along an axis."""

        def read_box(box: Box) -> np.ndarray:
            side = slice(start + box[axis].start, start + box[axis].stop)
            return self.read_box(_with(box, axis, side))

        return Tensor(_with(self.shape, axis, stop - start), self.dtype, read_box)

    def take(self, rows: np.ndarray, axis: int) -> "Tensor":
        """The given rows along an axis. A read also reads the rows that lie between those that it needs."""

        def read_box(box: Box) -> np.ndarray:
            needed = rows[box[axis]]
            side = slice(int(needed.min()), int(needed.max()) + 1) if needed.size else slice(0, 0)
            return self.read_box(_with(box, axis, side)).take(needed - side.start, axis)

        return Tensor(_with(self.shape, axis, len(rows)), self.dtype, read_box)

    def reshaped(self, shape: Shape, start: int = 0) -> "Tensor":
        """The values from the row-major position `start` on, in another shape. A read takes whole rows of both."""
        axis = next((axis for axis, size in enumerate(shape) if size > 1), 0)
        row_size = math.prod(shape[axis + 1 :])
        own_row_size = math.prod(self.shape[1:])

        def read_box(box: Box) -> np.ndarray:
            first = start + box[axis].start * row_size
            stop = start + box[axis].stop * row_size
            own_rows = self.part(first // own_row_size, -(-stop // own_row_size))
            flat = own_rows.read().reshape(-1)[first % own_row_size :][: stop - first]
            return flat.reshape(*shape[:axis], -1, *shape[axis + 1 :])[_with(box, axis, slice(None))]

        return Tensor(shape, self.dtype, read_box)


class Tile(NamedTuple):
    """A box of a larger tensor. `open` gives the box's values, and is called only when some of them are read."""

    offsets: Shape
    sizes: Shape
    open: Callable[[], Tensor]


def tiled(shape: Shape, dtype: np.dtype, tiles: Sequence[Tile]) -> Tensor:
    """The tensor that these tiles cover. A read opens only the tiles that its box touches."""

    @functools.cache
    def corners() -> tuple[np.ndarray, np.ndarray]:  # as arrays, since a flat buffer can have a hundred thousand tiles
        offsets = np.array([tile.offsets for tile in tiles], np.int64).reshape(len(tiles), len(shape))
        sizes = np.array([tile.sizes for tile in tiles], np.int64).reshape(offsets.shape)
        return offsets, offsets + sizes

    def read_box(box: Box) -> np.ndarray:
        tile_starts, tile_stops = corners()
        box_start = np.array([side.start for side in box], np.int64)
        starts = np.maximum(tile_starts, box_start)  # of each tile's overlap with the box
        sizes = np.minimum(tile_stops, box_start + np.array(extent(box), np.int64)) - starts
        touched = np.flatnonzero((sizes > 0).all(axis=1)).tolist()

        def overlap(number: int) -> np.ndarray:
            return tiles[number].open().read_box(box_at(starts[number] - tile_starts[number], sizes[number]))

        if len(touched) == 1 and tuple(sizes[touched[0]]) == extent(box):
            return overlap(touched[0]).astype(dtype, copy=False)
        values = np.zeros(extent(box), dtype)
        for number in touched:
            values[box_at(starts[number] - box_start, sizes[number])] = overlap(number)
        return values

    return Tensor(shape, dtype, read_box)


def concatenate(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The parts side by side along an axis. Parts of different types give float32."""
    first = parts[0]
    if len(parts) == 1:
        return first
    has_axis = all(-len(part.shape) <= axis < len(part.shape) for part in parts)
    if not has_axis or len({_with(part.shape, axis, 0) for part in parts}) > 1:
        raise CheckpointError(f"parts of shapes {_shapes(parts)} cannot be joined along axis {axis}.")
    tiles = []
    length = 0
    for part in parts:
        offsets = _with((0,) * len(part.shape), axis, length)
        tiles.append(Tile(offsets, part.shape, functools.partial(_itself, part)))
        length += part.shape[axis]
    dtype = first.dtype if all(part.dtype == first.dtype for part in parts) else FLOAT32
    return tiled(_with(first.shape, axis, length), dtype, tiles)


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Parts of one shape, along a new first axis."""

    def with_first_axis(part: Tensor) -> Tensor:
        return Tensor((1, *part.shape), part.dtype, lambda box: part.read_box(box[1:])[None][box[0]])

    if len({part.shape for part in parts}) > 1:
        raise CheckpointError(f"parts of shapes {_shapes(parts)} cannot be stacked.")
    return concatenate([with_first_axis(part) for part in parts])


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_at(offsets: Sequence[int], sizes: Sequence[int]) -> Box:
    return tuple(slice(int(offset), int(offset + size)) for offset, size in zip(offsets, sizes, strict=True))


def extent(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def checked_sizes(sizes: Sequence[int]) -> Shape:
    """`sizes`, read from a file, as a shape or strides."""
    if len(sizes) > 32 or not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
        raise ValueError("a tensor has impossible sizes")
    return tuple(sizes)


def raw_bytes(array: np.ndarray) -> memoryview:
    """The row-major bytes of an array, without a copy where it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def _read_computed(compute: Callable[[], np.ndarray], box: Box) -> np.ndarray:
    values = np.asarray(compute())
    return values[box] if box else values  # an empty index would turn an array without axes into a scalar


def _read_zeros(dtype: np.dtype, box: Box) -> np.ndarray:
    return np.zeros(extent(box), dtype)


def _read_stored(span: Span, shape: Shape, dtype: np.dtype, checksum: Checksum | None, box: Box) -> np.ndarray:
    if extent(box) == shape:
        data = span.read()
        if checksum:
            checksum.verify(data)
        return data.view(dtype).reshape(shape)
    if checksum:
        checksum.verify_for_part()
    values = np.empty(extent(box), dtype)
    if values.size:
        # From the last axis that the box cuts, its values are consecutive in the file. Each such run is one read.
        cut = max(axis for axis, size in enumerate(values.shape) if size < shape[axis])
        sides = [range(side.start, side.stop) for side in box]
        corners = np.ix_(*sides[:cut], *(side[:1] for side in sides[cut:]))
        starts = np.ravel_multi_index(corners, shape).ravel() * dtype.itemsize
        span.read_into(values.reshape(len(starts), -1).view(np.uint8), starts.tolist())
    return values


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype != np.float16:
        return values.astype(dtype)
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype)
    if (np.isinf(rounded) & np.isfinite(values)).any():
        raise CheckpointError("A tensor has values beyond float16's largest, 65504. Use bfloat16 or float32.")
    return rounded


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _with(items: tuple[Item, ...], axis: int, item: Item) -> tuple[Item, ...]:
    axis %= len(items)
    return (*items[:axis], item, *items[axis + 1 :])


def _swapped(items: tuple[Item, ...]) -> tuple[Item, ...]:
    return (*items[:-2], items[-1], items[-2])


def _shapes(parts: Sequence[Tensor]) -> str:
    return abridged(dict.fromkeys(part.shape for part in parts))
