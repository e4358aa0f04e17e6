"""Tensors that stay in their file until they are needed, so that a checkpoint of any size opens at once."""

import dataclasses
import io
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import ml_dtypes
import numpy as np

from torch_shim.errors import CheckpointError, abridged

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


@dataclasses.dataclass(frozen=True)
class Span:
    """A range of bytes in a file or in memory. It holds no file open."""

    source: Path | bytes = dataclasses.field(repr=False)
    start: int
    size: int

    @classmethod
    def of(cls, source: Path | bytes) -> "Span":
        return cls(source, 0, len(source) if isinstance(source, bytes) else os.path.getsize(source))

    @property
    def name(self) -> str:
        return "a nested archive" if isinstance(self.source, bytes) else str(self.source)

    def part(self, start: int, size: int | None = None) -> "Span":
        size = self.size - start if size is None else size
        if not 0 <= start <= start + size <= self.size:
            raise CheckpointError(
                f"{self.name} is truncated or corrupt: it refers to bytes {start} to {start + size} of {self.size}."
            )
        return Span(self.source, self.start + start, size)

    def head(self, size: int) -> bytes:
        return self.part(0, min(size, self.size)).read().tobytes()

    def read(self) -> np.ndarray:
        if isinstance(self.source, bytes):
            return np.frombuffer(self.source, np.uint8, self.size, self.start)
        data = np.empty(self.size, np.uint8)
        self.read_into(data[None], [0])
        return data

    def read_into(self, rows: np.ndarray, starts: Sequence[int]) -> None:
        """Fill each row of bytes from its own place in the span."""
        with io.BytesIO(self.source) if isinstance(self.source, bytes) else open(self.source, "rb", 0) as file:
            for row, start in zip(rows, starts, strict=True):
                file.seek(self.start + start)
                while len(row):  # one read returns 2 GB at most
                    if not (count := file.readinto(row.data)):
                        raise CheckpointError(f"{self.name} became shorter while it was being read.")
                    row = row[count:]


class Origin(TypedDict, total=False):
    """How a published checkpoint spelled a weight, so that an export can spell it the same way."""

    transposed: bool
    scale_suffix: str
    scale_shape: Sequence[int]
    scale_dtype: str


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A shape, a dtype, and a function that reads the values. Tied weights are one and the same `Tensor`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray] = dataclasses.field(repr=False)
    origin: Origin = dataclasses.field(default_factory=Origin)
    span: Span | None = None  # where the values lie in row-major order, if they do

    @classmethod
    def of(cls, array: Any) -> "Tensor":
        """A view of a NumPy or JAX array."""
        return cls(tuple(array.shape), np.dtype(array.dtype), lambda: np.asarray(array))

    @classmethod
    def stored(cls, span: Span, shape: Sequence[int], dtype: np.dtype) -> "Tensor":
        """The row-major values at the start of `span`."""
        sizes = checked_sizes(shape)
        span = span.part(0, math.prod(sizes) * dtype.itemsize)
        return cls(sizes, dtype, lambda: span.read().view(dtype).reshape(sizes), span=span)

    def read_box(self, box: tuple[slice, ...]) -> np.ndarray:
        """The values within a slice of each axis. Where the file allows it, nothing else is read."""
        if self.span is None or not self.shape:
            return self.read()[box]
        sides = [range(size)[side] for size, side in zip(self.shape, box, strict=True)]
        values = np.empty([len(side) for side in sides], self.dtype)
        if values.size:
            # Behind the last axis that is cut, the values are consecutive in the file.
            cut = max((axis for axis, side in enumerate(sides) if len(side) < self.shape[axis]), default=0)
            corners = np.ix_(*sides[:cut], *(side[:1] for side in sides[cut:]))
            starts = np.ravel_multi_index(corners, self.shape).ravel() * self.dtype.itemsize
            self.span.read_into(values.reshape(len(starts), -1).view(np.uint8), starts.tolist())
        return values

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(self, fn: Callable[[np.ndarray], np.ndarray], shape: Sequence[int], dtype: Any = None) -> "Tensor":
        """`fn` of the values, whose result has this shape and dtype."""
        return Tensor(tuple(shape), self.dtype if dtype is None else np.dtype(dtype), lambda: fn(self.read()))


@dataclasses.dataclass(frozen=True, eq=False)
class Fp8Weight:
    """An FP8 weight `[..., out, in]` and its float32 inverse scales.

    `block` is None for one scale per matrix. Otherwise `scale_inv` has one scale for each block of that many rows and
    columns, partial edge blocks included. `dtype` is the type that the weight stands for.
    """

    data: Tensor
    scale_inv: Tensor
    block: tuple[int, int] | None
    dtype: np.dtype
    origin: Origin = dataclasses.field(default_factory=Origin)

    def __post_init__(self) -> None:
        if len(self.shape) < 2 or self.scale_inv.shape != scale_shape(self.shape, self.block):
            raise CheckpointError(
                f"an FP8 weight of shape {self.shape} in blocks of {self.block} has scales of shape "
                f"{self.scale_inv.shape}, which do not cover it."
            )

    @classmethod
    def per_tensor(cls, data: Tensor, scale_inv: Tensor, dtype: np.dtype) -> "Fp8Weight":
        """With the one value of `scale_inv` for every matrix in `data`."""
        leading = data.shape[:-2]
        return cls(data, scale_inv.map(lambda scale: np.full(leading, scale.item(), np.float32), leading), None, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale_inv.nbytes

    def dequantized(self) -> Tensor:
        """The values in float32."""

        def scaled(data: np.ndarray) -> np.ndarray:
            values, scales = data.astype(np.float32), self.scale_inv.read()
            if self.block is None:
                values *= scales[..., None, None]
                return values
            rows, columns = self.block
            scales = scales[..., np.arange(self.shape[-1]) // columns]
            for i in range(scales.shape[-2]):  # band by band, so that the scales never reach the weight's size
                values[..., i * rows : (i + 1) * rows, :] *= scales[..., i : i + 1, :]
            return values

        return self.data.map(scaled, self.shape, np.float32)


LazyWeight = Tensor | Fp8Weight


def plain(weight: LazyWeight) -> Tensor:
    return weight.dequantized() if isinstance(weight, Fp8Weight) else weight


def scale_shape(shape: Sequence[int], block: tuple[int, int] | None) -> tuple[int, ...]:
    if block is None:
        return tuple(shape[:-2])
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def checked_sizes(sizes: Any) -> tuple[int, ...]:
    """`sizes`, read from a file, as a shape or strides."""
    if len(sizes) > 32 or not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
        raise ValueError("a tensor has impossible sizes")
    return tuple(sizes)


def raw_bytes(array: np.ndarray) -> memoryview:
    """The row-major bytes of an array, without a copy where it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The values rounded to `dtype`. It raises rather than turn a finite value into an infinity of float16."""
    if dtype != np.float16:
        return values.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype, copy=False)
    if (np.isinf(rounded) & np.isfinite(values)).any():
        raise CheckpointError("A tensor has values beyond float16's largest, 65504. Use bfloat16 or float32.")
    return rounded


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def replicated(copies: Sequence[LazyWeight], problem: str) -> Tensor:
    """The first of several ranks' copies. Reading it raises `problem` if the others differ."""

    def check(values: np.ndarray) -> np.ndarray:
        if not all(same_bits(values, plain(copy).read()) for copy in copies[1:]):
            raise CheckpointError(problem)
        return values

    return plain(copies[0]).map(check, copies[0].shape)


def concatenate(parts: Sequence[LazyWeight], axis: int = 0, halves: bool = False) -> LazyWeight:
    """Join tensors along an axis; with `halves`, all their first halves and then all their second halves.

    FP8 weights stay FP8 if their scales allow it, and are dequantized otherwise.
    """
    first = parts[0]
    if len(parts) == 1:
        return first
    axis %= max(len(first.shape), 1)
    if not first.shape or len({(len(p.shape), p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
        raise CheckpointError(f"parts of shapes {_shapes(parts)} cannot be joined along axis {axis}.")
    pieces = 2 if halves else 1
    if fp8 := _alike_fp8(parts):
        block, from_end = fp8[0].block, axis - len(first.shape)
        whole = fp8 if halves else fp8[:-1]  # only the last part may end in a partial block
        if block is None and from_end >= -2 and _share_scales(fp8):
            return dataclasses.replace(fp8[0], data=plain(concatenate([p.data for p in fp8], axis, halves)))
        if block and (from_end < -2 or all(p.shape[axis] % (block[from_end] * pieces) == 0 for p in whole)):
            data = plain(concatenate([p.data for p in fp8], axis, halves))
            return Fp8Weight(data, plain(concatenate([p.scale_inv for p in fp8], axis, halves)), block, first.dtype)
    tensors = [plain(part) for part in parts]
    shape = (*first.shape[:axis], sum(p.shape[axis] for p in parts), *first.shape[axis + 1 :])
    dtype = tensors[0].dtype if len({t.dtype for t in tensors}) == 1 else np.dtype(np.float32)

    def read() -> np.ndarray:
        joined, start = np.empty(shape, dtype), 0
        targets = np.split(np.moveaxis(joined, axis, 0), pieces)
        for tensor in tensors:
            for target, piece in zip(targets, np.split(np.moveaxis(tensor.read(), axis, 0), pieces), strict=True):
                target[start : start + len(piece)] = piece
            start += tensor.shape[axis] // pieces
        return joined

    return Tensor(shape, dtype, read)


def stack(parts: Sequence[LazyWeight]) -> LazyWeight:
    """Join tensors of one shape along a new first axis."""
    if len({part.shape for part in parts}) > 1:
        raise CheckpointError(f"parts of shapes {_shapes(parts)} cannot be stacked.")
    if fp8 := _alike_fp8(parts):
        data, scales = plain(stack([p.data for p in fp8])), plain(stack([p.scale_inv for p in fp8]))
        return Fp8Weight(data, scales, fp8[0].block, fp8[0].dtype)
    return concatenate([plain(part).map(lambda values: values[None], (1, *part.shape)) for part in parts])


def entry_at(weight: LazyWeight, index: int) -> LazyWeight:
    """One entry of the first axis."""
    if isinstance(weight, Fp8Weight):
        data, scales = plain(entry_at(weight.data, index)), plain(entry_at(weight.scale_inv, index))
        return dataclasses.replace(weight, data=data, scale_inv=scales)
    return weight.map(lambda values: values[index, ...], weight.shape[1:])


def take_rows(weight: LazyWeight, rows: np.ndarray, axis: int) -> LazyWeight:
    """The given rows along `axis`, counted from the end. An FP8 weight stays FP8 if no block is torn apart."""
    shape = list(weight.shape)
    shape[axis] = len(rows)
    if isinstance(weight, Fp8Weight):
        data = plain(take_rows(weight.data, rows, axis))
        if weight.block is None:
            return dataclasses.replace(weight, data=data)
        height = weight.block[axis]
        blocks = rows[::height] // height
        if np.array_equal(np.repeat(blocks, height)[: len(rows)], rows // height):
            return dataclasses.replace(weight, data=data, scale_inv=plain(take_rows(weight.scale_inv, blocks, axis)))
    return plain(weight).map(lambda values: values.take(rows, axis), shape)


def transposed(weight: LazyWeight) -> LazyWeight:
    """With the last two axes swapped."""
    if isinstance(weight, Tensor):
        return weight.map(lambda values: values.swapaxes(-1, -2), (*weight.shape[:-2], *weight.shape[:-3:-1]))
    data = plain(transposed(weight.data))
    if weight.block is None:
        return Fp8Weight(data, weight.scale_inv, None, weight.dtype)
    return Fp8Weight(data, plain(transposed(weight.scale_inv)), (weight.block[1], weight.block[0]), weight.dtype)


def with_row_scales(parts: Sequence[LazyWeight]) -> Sequence[LazyWeight]:
    """FP8 matrices that each have a scale of their own stay FP8 when joined, if every row repeats that scale."""
    fp8 = _alike_fp8(parts)
    if not fp8 or fp8[0].block or _share_scales(fp8):
        return parts

    def by_row(weight: Fp8Weight) -> Fp8Weight:
        shape = (*weight.shape[:-1], 1)
        scales = weight.scale_inv.map(lambda values: np.broadcast_to(values[..., None, None], shape), shape)
        return Fp8Weight(weight.data, scales, (1, weight.shape[-1]), weight.dtype)

    return [by_row(weight) for weight in fp8]


def _share_scales(parts: Sequence[Fp8Weight]) -> bool:
    return all(same_bits(part.scale_inv.read(), parts[0].scale_inv.read()) for part in parts)


def _shapes(parts: Sequence[LazyWeight]) -> str:
    return abridged(dict.fromkeys(part.shape for part in parts))


def _alike_fp8(parts: Sequence[LazyWeight]) -> list[Fp8Weight]:
    """`parts` if they are all FP8 weights of one kind, and otherwise nothing."""
    fp8 = [part for part in parts if isinstance(part, Fp8Weight)]
    return fp8 if len(fp8) == len(parts) and len({(p.block, p.data.dtype) for p in fp8}) == 1 else []
