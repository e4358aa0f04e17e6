"""Write a `torch.distributed.checkpoint` folder, one chunk at a time and without torch."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch_shim.formats import pickles, torch_save
from torch_shim.formats.distributed import METADATA, Chunked
from torch_shim.formats.pickles import Global, Reduce
from torch_shim.formats.tiles import Sizes

DATA = "__0_0.distcp"


def write(entries: Mapping[str, Any], folder: Path) -> None:
    """An entry is a `Chunked` tensor, or any other object that `torch_save` writes."""
    described, places = {}, {}
    with open(folder / DATA, "wb") as file:

        def add(key: str, value: Any, offsets: Sizes | None = None) -> None:
            archive = io.BytesIO()
            torch_save.write_archive(value, archive)
            place = {"relative_path": DATA, "offset": file.tell(), "length": file.write(archive.getbuffer())}
            index = _instance("metadata.MetadataIndex", fqn=key, offset=offsets and _size(offsets), index=None)
            places[index] = _instance("filesystem._StorageInfo", **place)

        for key, entry in entries.items():
            if isinstance(entry, Chunked):
                described[key] = _description(entry)
                for offsets, _, opened in entry.chunks:
                    add(key, opened(), offsets)
            else:
                described[key] = _instance("metadata.BytesStorageMetadata")
                add(key, entry)
    fields = {"state_dict_metadata": described, "planner_data": None, "storage_data": places, "storage_meta": None}
    (folder / METADATA).write_bytes(pickles.serialize(_instance("metadata.Metadata", **fields, version="1.0.0")))


def _instance(name: str, **fields: Any) -> Reduce:
    return Reduce(Global(f"torch.distributed.checkpoint.{name}"), state=fields or None, new=True)


def _size(sizes: Sizes) -> Reduce:
    return Reduce(Global("torch.Size"), (tuple(sizes),))


def _description(tensor: Chunked) -> Reduce:
    properties = _instance("metadata.TensorProperties")
    layout = Reduce(Global("torch.serialization._get_layout"), ("torch.strided",))
    contiguous = Reduce(Global("torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING"), (0,))
    properties.state = Global(f"torch.{tensor.dtype.name}"), layout, False, contiguous, False
    chunks = [
        _instance("metadata.ChunkStorageMetadata", offsets=_size(offsets), sizes=_size(sizes))
        for offsets, sizes, _ in tensor.chunks
    ]
    return _instance("metadata.TensorStorageMetadata", properties=properties, size=_size(tensor.shape), chunks=chunks)
