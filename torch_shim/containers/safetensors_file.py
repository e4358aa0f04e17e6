"""One safetensors file. The library checks it; tensors are read and written here, one at a time and FP8 included."""

import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors

from torch_shim.containers.files import read_metadata
from torch_shim.errors import parsing
from torch_shim.standins import Unlisted
from torch_shim.tensors import DTYPE_NAMES, DTYPES, Span, Tensor, raw_bytes

_DTYPES = {stored: DTYPES[name] for name, stored, _ in DTYPE_NAMES}
_NAMES = {dtype: stored for stored, dtype in _DTYPES.items()}


def matches(span: Span) -> bool:
    return span.head(9)[8:] == b"{" and span.head(8)[4:] == bytes(4)


def read(span: Span) -> dict[str, Tensor | Unlisted]:
    with parsing(span.name):
        try:
            with safetensors.safe_open(span.name, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            raise ValueError(error) from error
        (size,) = struct.unpack("<Q", span.head(8))
        header, data = json.loads(read_metadata(span.part(8, size))), span.part(8 + size)
        metadata = header.pop("__metadata__", None) or {}
        tensors = {
            key: Tensor.stored(data.part(entry["data_offsets"][0]), entry["shape"], _DTYPES[entry["dtype"]])
            if entry["dtype"] in _DTYPES
            else Unlisted(f"a tensor of type {entry['dtype']}")
            for key, entry in header.items()
        }
        # safetensors' save_model stores tied weights once, and maps the names that it dropped to the one it kept.
        return tensors | {
            key: tensors[kept] for key, kept in metadata.items() if kept in tensors and key not in tensors
        }


def write(tensors: Mapping[str, Tensor], path: Path, advance: Callable[[int], Any]) -> None:
    widest_first = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)  # keeps every tensor aligned
    offsets, end = {}, 0
    for key in widest_first:
        offsets[key] = [end, end := end + tensors[key].nbytes]
    entries = {k: {"dtype": _NAMES[t.dtype], "shape": t.shape, "data_offsets": offsets[k]} for k, t in tensors.items()}
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for key in widest_first:
            file.write(raw_bytes(tensors[key].read()))
            advance(tensors[key].nbytes)
