"""Folders made by `torch.distributed.checkpoint`: pickled metadata, and the chunks that it points to."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torch_shim.errors import MAX_NESTING, CheckpointError, abridged, parsing
from torch_shim.formats import safetensors_file, torch_save
from torch_shim.formats.files import EXTRA_STATE, DictPath, Replicas, Saved, member, open_file
from torch_shim.formats.spans import Span
from torch_shim.formats.standins import Record, Unlisted, listed
from torch_shim.formats.tensors import Shape, Tensor, Tile, checked_sizes, tiled
from torch_shim.formats.weights import Fp8Weight, LazyWeight, plain, replicated

METADATA = ".metadata"
_RANK_FILE = re.compile(r"__(\d+)(\.metadata|_\d+\.distcp)")


class _Chunk(NamedTuple):
    sizes: Shape
    open: Callable[[], LazyWeight]


@dataclasses.dataclass(frozen=True)
class _TensorMetadata:
    """What one metadata file says of a tensor. `chunks` are listed by their offsets."""

    shape: Shape
    dtype: np.dtype
    chunks: dict[Shape, _Chunk]

    @property
    def is_complete(self) -> bool:
        return sum(math.prod(chunk.sizes) for chunk in self.chunks.values()) == math.prod(self.shape)


class _Location(NamedTuple):
    file: str
    offset: int
    span: Span


def is_part(file: Path) -> bool:
    return file.name.endswith((METADATA, ".distcp"))


def matches(folder: Path) -> bool:
    return any(p.name == METADATA or p.suffix == ".distcp" or _RANK_FILE.fullmatch(p.name) for p in folder.glob("*"))


def read_entries(folder: Path) -> tuple[dict[str, Saved], dict[str, DictPath]]:
    """Each flat key's weight or other object, and each key's path in the saved dictionary, in its order."""
    copies: dict[str, list[Saved]] = collections.defaultdict(list)
    paths: dict[str, DictPath] = {}
    indexes = _indexes(folder)
    for index in indexes:
        with parsing(index):
            metadata = _fields(torch_save.read(open_file(index)))
            for key, entry in _Index(index, metadata).entries().items():
                copies[key].append(entry)
            if isinstance(metadata.get("planner_data"), dict):
                paths |= metadata["planner_data"]
    with parsing(indexes[0] if len(indexes) == 1 else folder):
        lost = [key for key in paths if key not in copies]
        if lost and indexes == [folder / METADATA]:
            raise CheckpointError(f"it has no data for {abridged(lost)}. Copy or download it again.")
        return {key: _merged(key, copies[key], folder) for key in paths | copies if key in copies}, paths


def nest(entries: Mapping[str, Saved], paths: Mapping[str, DictPath]) -> dict[str | int, Saved]:
    """The dictionary that was saved. A list comes back as a dictionary from its indices."""
    tree: dict[str | int, Saved] = {}
    for key, value in entries.items():
        *parents, last = paths.get(key, (key,))
        if len(parents) > MAX_NESTING:
            raise CheckpointError(f"{key} is nested deeper than the limit of {MAX_NESTING} levels.")
        branch = tree
        for name in parents:
            branch = branch.setdefault(name, {})
        branch[last] = value
    return tree


def _indexes(folder: Path) -> list[Path]:
    """The one metadata file, or each rank's own after a save with `use_collectives=False`."""
    names = [found for path in folder.glob("__*") if (found := _RANK_FILE.fullmatch(path.name))]
    if (folder / METADATA).exists() or not any(found[2] == METADATA for found in names):
        return [folder / METADATA]
    ranks = {int(found[1]) for found in names}
    return [folder / f"__{rank}{METADATA}" for rank in range(len(ranks))]  # a gap shows as a missing file


class _Index:
    """One metadata file, with the data files that it names."""

    def __init__(self, path: Path, metadata: Mapping[str, Saved]) -> None:
        self.path = path
        self.described = metadata["state_dict_metadata"]
        self.data_file = functools.cache(lambda name: open_file(member(path, name)))
        self.embedded = functools.cache(lambda name, start: safetensors_file.embedded(self.data_file(name).part(start)))
        self.locations: dict[tuple[str, Shape | None], _Location] = {}  # by a key and a chunk's offsets
        for chunk_index, storage in metadata["storage_data"].items():
            which = _fields(chunk_index)
            self.locations[which["fqn"], which.get("offset")] = self._location(_fields(storage))

    def entries(self) -> dict[str, Saved]:
        """For each key the metadata of a tensor, or else the object that was pickled."""
        entries = {}
        for key, description in self.described.items():
            if _fields(description):
                entries[key] = self._tensor_metadata(key, _fields(description))
            else:
                entries[key] = torch_save.read(self.locations[key, None].span)
        return entries

    def _location(self, storage: Mapping[str, Saved]) -> _Location:
        if transforms := storage.get("transform_descriptors"):
            raise CheckpointError(f"its chunks are transformed by {abridged(transforms)}. Save it without extensions.")
        file = storage["relative_path"]
        return _Location(file, storage["offset"], self.data_file(file).part(storage["offset"], storage["length"]))

    def _tensor_metadata(self, key: str, description: Mapping[str, Saved]) -> _TensorMetadata | Unlisted:
        properties = description["properties"]
        dtype = _fields(properties).get("dtype") or properties.state[0]
        if isinstance(dtype, Unlisted):
            return dtype
        tensor = _TensorMetadata(checked_sizes(description["size"]), np.dtype(dtype), {})
        for chunk in map(_fields, description["chunks"]):
            offsets = checked_sizes(chunk["offsets"])
            sizes = checked_sizes(chunk["sizes"])
            if not math.prod(sizes):
                continue
            tensor.chunks[offsets] = self._chunk(key, self.locations[key, offsets], sizes, tensor.dtype)
            if any(start + size > limit for start, size, limit in zip(offsets, sizes, tensor.shape, strict=True)):
                raise ValueError(f"a chunk of {key} lies outside its shape {tensor.shape}")
        return tensor

    def _chunk(self, key: str, location: _Location, sizes: Shape, dtype: np.dtype) -> _Chunk:
        file, offset, span = location
        if math.prod(sizes) > span.size:
            raise ValueError(f"a chunk of {key} is larger than its place")
        # An archive is longer than its values. With `SerializationFormat.SAFETENSORS`, only the values are counted.
        has_no_header = span.size == math.prod(sizes) * dtype.itemsize
        is_safetensors = has_no_header and safetensors_file.matches(self.data_file(file).part(offset))

        @functools.cache  # so that its checksum is computed once
        def opened() -> LazyWeight:
            with parsing(span.name):
                value: Saved = self.embedded(file, offset)[key] if is_safetensors else torch_save.read(span)
            if not isinstance(listed(value, span.name), LazyWeight) or value.shape != sizes:
                raise CheckpointError(
                    f"{span.name} does not match {self.path.name}. They may come from different saves."
                )
            return value

        return _Chunk(sizes, opened)


def _merged(key: str, copies: list[Saved], folder: Path) -> Saved:
    """One entry from what each rank wrote of it."""
    first = copies[0]
    if len(copies) > 1 and key.endswith(EXTRA_STATE):  # equal states need not have equal bytes
        return Replicas([_weight(copy) if isinstance(copy, _TensorMetadata) else copy for copy in copies])
    if not isinstance(first, _TensorMetadata):
        return first
    if len(copies) > 1 and all(copy.is_complete for copy in copies):
        return replicated(
            [_weight(copy) for copy in copies],
            f"{folder}: {key} differs between ranks, and is not a DTensor that says how it is split. To go on "
            "without it, rename it to None (--skip).",
        )
    chunks = {offsets: chunk for copy in copies for offsets, chunk in copy.chunks.items()}
    merged = dataclasses.replace(first, chunks=chunks)
    if not merged.is_complete or any(copy.shape != first.shape for copy in copies):
        raise CheckpointError(
            f"the chunks of {key} do not cover its shape {first.shape}. A rank's part may be missing."
        )
    return _weight(merged)


def _weight(metadata: _TensorMetadata) -> LazyWeight:
    """A weight stays FP8 only if it is one chunk."""

    def values_of(chunk: _Chunk) -> Tensor:
        return plain(chunk.open())

    if len(metadata.chunks) == 1:
        (only,) = metadata.chunks.values()
        if isinstance(only.open(), Fp8Weight):
            return only.open()
    tiles = [Tile(start, chunk.sizes, functools.partial(values_of, chunk)) for start, chunk in metadata.chunks.items()]
    return tiled(metadata.shape, metadata.dtype, tiles)


def _fields(value: Saved) -> dict[str, Any]:
    if not isinstance(listed(value, "the metadata"), Record):
        raise TypeError("it is not the metadata of a distributed checkpoint")
    return value.fields
