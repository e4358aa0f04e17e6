"""A stored weight: one tensor, or FP8 values with their scales. Rearranged, it stays FP8 where the scales allow."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from torch_shim.errors import CheckpointError
from torch_shim.formats.tensors import (
    FLOAT32,
    Box,
    Origin,
    Shape,
    Tensor,
    concatenate,
    extent,
    same_bits,
    stack,
)

Block = tuple[int, int]  # the rows and the columns that share a scale

_BAND_ROWS = 128  # so many rows are float32 at a time


@dataclasses.dataclass(frozen=True, eq=False)
class Fp8Weight:
    """An FP8 weight `[..., out, in]` and its float32 inverse scales.

    Attributes:
      block: None for one scale per matrix. Otherwise `scale_inv` has one for each block, partial edge blocks included.
      dtype: The type that the weight stands for.
    """

    data: Tensor
    scale_inv: Tensor
    block: Block | None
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
        matrices = data.shape[:-2]
        scales = scale_inv.derive(lambda scale: np.full(matrices, scale.item(), np.float32), matrices)
        return cls(data, scales, None, dtype)

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale_inv.nbytes

    def dequantized(self, dtype: np.dtype = FLOAT32) -> Tensor:
        def read_box(box: Box) -> np.ndarray:
            data = self.data.read_box(box)
            values = np.empty(extent(box), dtype)
            for rows, scales in self.scales_by_band(box):
                values[..., rows, :] = data[..., rows, :].astype(np.float32) * scales
            return values

        return Tensor(self.shape, dtype, read_box)

    def scales_by_band(self, box: Box) -> Iterator[tuple[slice, np.ndarray]]:
        """A few rows of the box at a time, counted from its first, with the scale of each of their values."""
        scales = self.scale_inv.read()[box[:-2]]
        if self.block is None:
            scales = scales[..., None, None]
        height, width = self.block or self.shape[-2:]
        block_rows = np.arange(box[-2].start, box[-2].stop) // height
        block_columns = np.arange(box[-1].start, box[-1].stop) // width
        for start in range(0, len(block_rows), _BAND_ROWS):
            rows = slice(start, start + _BAND_ROWS)
            distinct, repeats = np.unique(block_rows[rows], return_inverse=True)
            yield rows, scales[..., distinct, :][..., block_columns][..., repeats, :]

    @property
    def mT(self) -> "Fp8Weight":
        """With the last two axes swapped."""
        if self.block is None:
            return Fp8Weight(self.data.mT, self.scale_inv, None, self.dtype)
        return Fp8Weight(self.data.mT, self.scale_inv.mT, (self.block[1], self.block[0]), self.dtype)

    def at(self, index: int) -> "Fp8Weight":
        """One entry of the first axis."""
        return dataclasses.replace(self, data=self.data.at(index), scale_inv=self.scale_inv.at(index))

    def take(self, rows: np.ndarray, axis: int) -> "LazyWeight":
        """The given rows along `axis`, counted from the end. It is dequantized if that tears a block apart."""
        if self.block is None:
            return dataclasses.replace(self, data=self.data.take(rows, axis))
        height = self.block[axis]
        blocks = rows[::height] // height
        if not np.array_equal(np.repeat(blocks, height)[: len(rows)], rows // height):
            return self.dequantized().take(rows, axis)
        return dataclasses.replace(self, data=self.data.take(rows, axis), scale_inv=self.scale_inv.take(blocks, axis))


LazyWeight = Tensor | Fp8Weight


def plain(weight: LazyWeight, dtype: np.dtype = FLOAT32) -> Tensor:
    """The weight's values. Those of an FP8 weight come in `dtype`."""
    return weight.dequantized(dtype) if isinstance(weight, Fp8Weight) else weight


def scale_shape(shape: Sequence[int], block: Block | None) -> Shape:
    if block is None:
        return tuple(shape[:-2])
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def join_weights(parts: Sequence[LazyWeight], axis: int = 0, halves: bool = False) -> LazyWeight:
    """`concatenate`, for weights that may be FP8. With `halves`, all first halves come before all second halves."""

    def joined(tensors: Sequence[Tensor]) -> Tensor:
        if halves:
            firsts = [tensor.part(0, tensor.shape[axis] // 2, axis) for tensor in tensors]
            seconds = [tensor.part(tensor.shape[axis] // 2, tensor.shape[axis], axis) for tensor in tensors]
            tensors = firsts + seconds
        return concatenate(tensors, axis)

    if len(parts) == 1:
        return parts[0]
    fp8 = _alike_fp8(parts)
    if not fp8:
        return joined([plain(part) for part in parts])
    first = fp8[0]
    data = joined([part.data for part in fp8])
    from_end = axis % len(first.shape) - len(first.shape)
    if first.block is None and from_end >= -2 and _share_scales(fp8):
        return dataclasses.replace(first, data=data)
    if first.block is not None and _meet_between_blocks(fp8, first.block, from_end, halves):
        return Fp8Weight(data, joined([part.scale_inv for part in fp8]), first.block, first.dtype)
    return joined([part.dequantized() for part in fp8])


def stack_weights(parts: Sequence[LazyWeight]) -> LazyWeight:
    """`stack`, for weights that may be FP8."""
    fp8 = _alike_fp8(parts)
    if not fp8:
        return stack([plain(part) for part in parts])
    data = stack([part.data for part in fp8])
    return Fp8Weight(data, stack([part.scale_inv for part in fp8]), fp8[0].block, fp8[0].dtype)


def with_row_scales(parts: Sequence[LazyWeight]) -> Sequence[LazyWeight]:
    """FP8 matrices that each have a scale of their own stay FP8 when joined, if every row repeats that scale."""

    def by_row(weight: Fp8Weight) -> Fp8Weight:
        shape = (*weight.shape[:-1], 1)
        scales = weight.scale_inv.derive(lambda values: np.broadcast_to(values[..., None, None], shape), shape)
        return Fp8Weight(weight.data, scales, (1, weight.shape[-1]), weight.dtype)

    fp8 = _alike_fp8(parts)
    if not fp8 or fp8[0].block or _share_scales(fp8):
        return parts
    return [by_row(weight) for weight in fp8]


def replicated(copies: Sequence[LazyWeight], problem: str) -> Tensor:
    """The first of several ranks' copies. Reading it raises `problem` if the others differ."""

    def checked(values: np.ndarray) -> np.ndarray:
        if not all(same_bits(values, plain(copy).read()) for copy in copies[1:]):
            raise CheckpointError(problem)
        return values

    return plain(copies[0]).derive(checked, copies[0].shape)


def _alike_fp8(parts: Sequence[LazyWeight]) -> list[Fp8Weight]:
    """`parts` if they are all FP8 weights of one type and block, and otherwise nothing."""
    fp8 = [part for part in parts if isinstance(part, Fp8Weight)]
    kinds = {(part.block, part.data.dtype) for part in fp8}
    return fp8 if len(fp8) == len(parts) and len(kinds) == 1 else []


def _share_scales(parts: Sequence[Fp8Weight]) -> bool:
    return all(same_bits(part.scale_inv.read(), parts[0].scale_inv.read()) for part in parts)


def _meet_between_blocks(parts: Sequence[Fp8Weight], block: Block, axis: int, halves: bool) -> bool:
    """Whether no block would span two of the pieces that are joined along `axis`, which counts from the end."""
    if axis < -2:
        return True
    if halves:
        return all(part.shape[axis] % (2 * block[axis]) == 0 for part in parts)
    return all(part.shape[axis] % block[axis] == 0 for part in parts[:-1])  # the last may end in a partial block
