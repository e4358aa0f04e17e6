"""Folders made by `torch.distributed.checkpoint`: pickled metadata, and the chunks that it points to."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from torch_shim.errors import MAX_NESTING, CheckpointError, abridged, parsing
from torch_shim.formats import safetensors_file, torch_save
from torch_shim.formats.files import EXTRA_STATE, Replicas, member, open_file
from torch_shim.formats.standins import Record, Unlisted, listed
from torch_shim.formats.tensors import Fp8Weight, LazyWeight, Span, Tensor, checked_sizes, replicated
from torch_shim.formats.tiles import Sizes, Tile, indexed, tiled

METADATA = ".metadata"
_RANK_FILE = re.compile(r"__(\d+)(\.metadata|_\d+\.distcp)")


@dataclasses.dataclass(frozen=True)
class Chunked:
    """A tensor that is stored as boxes."""

    shape: Sizes
    dtype: np.dtype
    chunks: list[Tile]

    @property
    def is_whole(self) -> bool:
        return sum(math.prod(sizes) for _, sizes, _ in self.chunks) == math.prod(self.shape)

    def tensor(self) -> LazyWeight:
        if len(self.chunks) == 1 and isinstance(whole := self.chunks[0][2](), Fp8Weight):
            return whole
        return self.values()

    def unstacked(self) -> list[Tensor]:
        """The entries of the first axis. Each reads only the chunks that hold it."""
        holders = collections.defaultdict(list)
        for chunk in self.chunks:
            for index in range(chunk[0][0], chunk[0][0] + chunk[1][0]):
                holders[index].append(chunk)
        return [dataclasses.replace(self, chunks=own).values(index) for index, own in sorted(holders.items())]

    def values(self, *index: int) -> Tensor:
        """The whole tensor, or one entry of its first axis."""
        whole = tiled(self.shape, self.dtype, self.chunks)
        return indexed(whole, index) if index else whole


def is_part(file: Path) -> bool:
    return file.name.endswith((METADATA, ".distcp"))


def matches(folder: Path) -> bool:
    return any(p.name == METADATA or p.suffix == ".distcp" or _RANK_FILE.fullmatch(p.name) for p in folder.glob("*"))


def _indexes(folder: Path) -> list[Path]:
    """The one metadata file, or each rank's own after a save with `use_collectives=False`."""
    names = [found for path in folder.glob("__*") if (found := _RANK_FILE.fullmatch(path.name))]
    if (folder / METADATA).exists() or not any(found[2] == METADATA for found in names):
        return [folder / METADATA]
    ranks = {int(found[1]) for found in names}
    return [folder / f"__{rank}{METADATA}" for rank in range(len(ranks))]  # a gap shows as a missing file


def read_entries(folder: Path) -> tuple[dict[str, Any], dict[str, tuple[Any, ...]]]:
    """Each flat key's `Chunked` tensor or other object, and each key's path in the saved dictionary, in its order."""
    copies: dict[str, list[Any]] = collections.defaultdict(list)
    paths: dict[str, tuple[Any, ...]] = {}
    indexes = _indexes(folder)
    for index in indexes:
        with parsing(index):
            metadata = _fields(torch_save.read(open_file(index)))
            for key, entry in _entries(index, metadata).items():
                copies[key].append(entry)
            paths |= metadata["planner_data"] if isinstance(metadata.get("planner_data"), dict) else {}
    with parsing(indexes[0] if len(indexes) == 1 else folder):
        if lost := [key for key in paths if key not in copies and len(indexes) == 1 and indexes[0].name == METADATA]:
            raise CheckpointError(f"it has no data for {abridged(lost)}. Copy or download it again.")
        return {key: _merged(key, copies[key], folder) for key in paths | copies if key in copies}, paths


def _entries(index: Path, metadata: dict[str, Any]) -> dict[str, Any]:
    data_file: Callable[[str], Span] = functools.cache(lambda name: open_file(member(index, name)))
    embedded = functools.cache(lambda name, offset: safetensors_file.embedded(data_file(name).part(offset)))
    places = {}
    for chunk_index, location in metadata["storage_data"].items():
        which, where = _fields(chunk_index), _fields(location)
        if transforms := where.get("transform_descriptors"):
            raise CheckpointError(f"its chunks are transformed by {abridged(transforms)}. Save it without extensions.")
        span = data_file(where["relative_path"]).part(where["offset"], where["length"])
        places[which["fqn"], which.get("offset")] = span, where["relative_path"], where["offset"]

    def chunk(key: str, offsets: Sizes, sizes: Sizes, dtype: np.dtype) -> Tile:
        span, name, offset = places[key, offsets]
        if math.prod(sizes) > span.size:
            raise ValueError(f"a chunk of {key} is larger than its place")
        # An archive is longer than its values. With `SerializationFormat.SAFETENSORS`, only the values are counted.
        has_no_header = span.size == math.prod(sizes) * dtype.itemsize
        is_bare = has_no_header and safetensors_file.matches(data_file(name).part(offset))

        @functools.cache  # so that its checksum is computed once
        def opened() -> LazyWeight:
            with parsing(span.name):
                value: Any = embedded(name, offset)[key] if is_bare else torch_save.read(span)
            if not isinstance(listed(value, span.name), LazyWeight) or value.shape != sizes:
                raise CheckpointError(f"{span.name} does not match {index.name}. They may come from different saves.")
            return value

        return offsets, sizes, opened

    return {
        key: _chunked(key, _fields(entry), chunk) if _fields(entry) else torch_save.read(places[key, None][0])
        for key, entry in metadata["state_dict_metadata"].items()
    }


def _merged(key: str, copies: list[Any], folder: Path) -> Any:
    """One entry from what each rank wrote of it."""
    first = copies[0]
    if len(copies) > 1 and key.endswith(EXTRA_STATE):  # equal states need not have equal bytes
        return Replicas([copy.tensor() if isinstance(copy, Chunked) else copy for copy in copies])
    if not isinstance(first, Chunked):
        return first
    if len(copies) > 1 and all(copy.is_whole for copy in copies):
        agreed = replicated(
            [copy.values() for copy in copies],
            f"{folder}: {key} differs between ranks, and is not a DTensor that says how it is split. To go on "
            "without it, rename it to None (--skip).",
        )
        return dataclasses.replace(first, chunks=[((0,) * len(first.shape), first.shape, lambda: agreed)])
    merged = dataclasses.replace(first, chunks=list({c[0]: c for copy in copies for c in copy.chunks}.values()))
    if not merged.is_whole or any(copy.shape != first.shape for copy in copies):
        raise CheckpointError(
            f"the chunks of {key} do not cover its shape {first.shape}. A rank's part may be missing."
        )
    return merged


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(listed(value, "the metadata"), Record):
        raise TypeError("it is not the metadata of a distributed checkpoint")
    return value.fields


def _chunked(key: str, entry: dict[str, Any], located: Callable[..., Tile]) -> Chunked | Unlisted:
    properties = entry["properties"]
    dtype = _fields(properties).get("dtype") or properties.state[0]
    if isinstance(dtype, Unlisted):
        return dtype
    shape, chunks = checked_sizes(entry["size"]), {}
    for chunk in map(_fields, entry["chunks"]):
        offsets, sizes = checked_sizes(chunk["offsets"]), checked_sizes(chunk["sizes"])
        if math.prod(sizes):
            chunks[offsets] = located(key, offsets, sizes, np.dtype(dtype))
    if not all(o + s <= n for chunk in chunks.values() for o, s, n in zip(*chunk[:2], shape, strict=True)):
        raise ValueError(f"a chunk of {key} lies outside its shape {shape}")
    return Chunked(shape, np.dtype(dtype), list(chunks.values()))


def nest(entries: dict[str, Any], paths: dict[str, tuple[Any, ...]]) -> dict[Any, Any]:
    """The dictionary that was saved. A list comes back as a dictionary from its indices."""
    tree: dict[Any, Any] = {}
    for key, value in entries.items():
        *parents, last = paths.get(key, (key,))
        if len(parents) > MAX_NESTING:
            raise CheckpointError(f"{key} is nested deeper than the limit of {MAX_NESTING} levels.")
        branch = functools.reduce(lambda node, name: node.setdefault(name, {}), parents, tree)
        branch[last] = value.tensor() if isinstance(value, Chunked) else value
    return tree
