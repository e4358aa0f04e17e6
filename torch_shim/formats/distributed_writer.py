"""Write a `torch.distributed.checkpoint` folder, one chunk at a time and without torch."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torch_shim.formats import pickles, torch_save
from torch_shim.formats.distributed import METADATA
from torch_shim.formats.pickles import Global, Reduce
from torch_shim.formats.tensors import Shape, Tensor

DATA = "__0_0.distcp"


class Cut(NamedTuple):
    """A tensor that is written with a chunk for each entry of its leading `axes`, such as its layers."""

    tensor: Tensor
    axes: int

    def chunks(self) -> dict[Shape, Tensor]:
        """By their offsets."""
        chunks = {}
        for index in np.ndindex(self.tensor.shape[: self.axes]):
            chunk = self.tensor
            for axis, position in enumerate(index):
                chunk = chunk.part(position, position + 1, axis)
            chunks[index + (0,) * (len(chunk.shape) - self.axes)] = chunk
        return chunks


def write(tensors: Mapping[str, Cut], objects: Mapping[str, object], folder: Path) -> None:
    """`objects` are pickled whole, by `torch_save`."""
    described = {}
    places = {}
    with open(folder / DATA, "wb") as file:

        def add(key: str, value: object, offsets: Shape | None = None) -> None:
            archive = io.BytesIO()
            torch_save.write_archive(value, archive)
            place = {"relative_path": DATA, "offset": file.tell(), "length": file.write(archive.getbuffer())}
            index = _instance("metadata.MetadataIndex", fqn=key, offset=offsets and _size(offsets), index=None)
            places[index] = _instance("filesystem._StorageInfo", **place)

        for key, cut in tensors.items():
            described[key] = _description(cut)
            for offsets, chunk in cut.chunks().items():
                add(key, chunk, offsets)
        for key, value in objects.items():
            described[key] = _instance("metadata.BytesStorageMetadata")
            add(key, value)
    fields = {"state_dict_metadata": described, "planner_data": None, "storage_data": places, "storage_meta": None}
    (folder / METADATA).write_bytes(pickles.serialize(_instance("metadata.Metadata", **fields, version="1.0.0")))


def _instance(name: str, **fields: object) -> Reduce:
    return Reduce(Global(f"torch.distributed.checkpoint.{name}"), state=fields or None, new=True)


def _size(sizes: Shape) -> Reduce:
    return Reduce(Global("torch.Size"), (tuple(sizes),))


def _description(cut: Cut) -> Reduce:
    tensor = cut.tensor
    properties = _instance("metadata.TensorProperties")
    layout = Reduce(Global("torch.serialization._get_layout"), ("torch.strided",))
    contiguous = Reduce(Global("torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING"), (0,))
    properties.state = Global(f"torch.{tensor.dtype.name}"), layout, False, contiguous, False
    chunks = [
        _instance("metadata.ChunkStorageMetadata", offsets=_size(offsets), sizes=_size(chunk.shape))
        for offsets, chunk in cut.chunks().items()
    ]
    return _instance("metadata.TensorStorageMetadata", properties=properties, size=_size(tensor.shape), chunks=chunks)
