"""Folders made by `torch.distributed.checkpoint`: pickled metadata, and chunks that are each a `torch.save` archive."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from torch_shim.containers import torch_save
from torch_shim.containers.files import member, open_file
from torch_shim.errors import MAX_NESTING, CheckpointError, parsing
from torch_shim.standins import Record, Unlisted
from torch_shim.tensors import Fp8Weight, Span, Tensor, Weight, checked_sizes, plain

METADATA = ".metadata"


@dataclasses.dataclass(frozen=True)
class Chunked:
    """A tensor that is stored as boxes: each has its offsets, its sizes, and the archive that holds it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: list[tuple[tuple[int, ...], tuple[int, ...], Span]]

    def tensor(self, *index: int) -> Weight:
        """The tensor, or its part at `index` of the leading axes. Only the chunks that hold that part are read."""
        skip = len(index)
        chunks = [c for c in self.chunks if all(0 <= i - c[0][axis] < c[1][axis] for axis, i in enumerate(index))]
        if not index and len(chunks) == 1 and isinstance(whole := _chunk(*chunks[0][1:]), Fp8Weight):
            return whole

        def piece(offsets: tuple[int, ...], sizes: tuple[int, ...], span: Span) -> np.ndarray:
            position: Any = (*(i - offset for i, offset in zip(index, offsets, strict=False)), ...)
            return plain(_chunk(sizes, span)).read()[position].astype(self.dtype, copy=False)

        def read() -> np.ndarray:
            if len(chunks) == 1:
                return piece(*chunks[0])
            values = np.zeros(self.shape[skip:], self.dtype)
            for offsets, sizes, span in chunks:
                box = tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
                values[box[skip:]] = piece(offsets, sizes, span)
            return values

        return Tensor(self.shape[skip:], self.dtype, read)


def _chunk(sizes: tuple[int, ...], span: Span) -> Weight:
    value = torch_save.read(span)
    if isinstance(value, Unlisted):
        raise value.refusal(span.name)
    if not isinstance(value, Tensor | Fp8Weight) or value.shape != sizes:
        raise CheckpointError(f"{span.name} does not match {METADATA}. They may come from different saves.")
    return value


def read_entries(folder: Path) -> tuple[dict[str, Any], dict[str, tuple[Any, ...]]]:
    """Each flat key's `Chunked` tensor or other object, and each key's path in the saved dictionary."""
    index = folder / METADATA
    with parsing(index):
        metadata = _fields(torch_save.read(open_file(index)))
        data_file: Callable[[str], Span] = functools.cache(lambda name: open_file(member(index, name)))
        spans = {}
        for chunk_index, location in metadata["storage_data"].items():
            which, where = _fields(chunk_index), _fields(location)
            if where.get("transform_descriptors") or where["relative_path"].endswith(".safetensors"):
                raise CheckpointError("its chunks are transformed or in safetensors. Save it with the default writer.")
            span = data_file(where["relative_path"]).part(where["offset"], where["length"])
            spans[which["fqn"], which.get("offset")] = span
        entries = {
            key: _chunked(key, _fields(entry), spans) if _fields(entry) else torch_save.read(spans[key, None])
            for key, entry in metadata["state_dict_metadata"].items()
        }
        paths = metadata.get("planner_data")
        return entries, paths if isinstance(paths, dict) else {}


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Unlisted):
        raise value.refusal("the metadata")
    if not isinstance(value, Record):
        raise TypeError("it is not the metadata of a distributed checkpoint")
    return value.fields


def _chunked(key: str, entry: dict[str, Any], spans: dict[Any, Span]) -> Chunked | Unlisted:
    properties = entry["properties"]
    dtype = _fields(properties).get("dtype") or properties.state[0]
    if isinstance(dtype, Unlisted):
        return dtype
    shape, chunks = checked_sizes(entry["size"]), {}
    for chunk in map(_fields, entry["chunks"]):
        offsets, sizes = checked_sizes(chunk["offsets"]), checked_sizes(chunk["sizes"])
        if math.prod(sizes):
            chunks[offsets] = offsets, sizes, spans[key, offsets]
    inside = all(o + s <= n for chunk in chunks.values() for o, s, n in zip(*chunk[:2], shape, strict=True))
    stored = all(math.prod(sizes) <= span.size for _, sizes, span in chunks.values())
    if not inside or not stored or sum(math.prod(sizes) for _, sizes, _ in chunks.values()) != math.prod(shape):
        raise CheckpointError(f"the chunks of {key} do not cover its shape {shape}. A rank's part may be missing.")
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
