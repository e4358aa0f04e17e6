"""One safetensors file. The library checks it; tensors are read and written here, one at a time and FP8 included."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path

import safetensors

from torch_shim.errors import CheckpointError, parsing
from torch_shim.formats.files import Progress, Saved, no_progress, read_metadata
from torch_shim.formats.spans import Span
from torch_shim.formats.standins import Unlisted
from torch_shim.formats.tensors import DTYPE_NAMES, DTYPES, Tensor, raw_bytes

_DTYPES = {stored: DTYPES[name] for name, stored, _ in DTYPE_NAMES}
_NAMES = {dtype: stored for stored, dtype in _DTYPES.items()}
_LAYOUTS = "jax_te_layouts"
_MARK = {"format": "pt", "writer": "jax-te"}


def matches(span: Span) -> bool:
    return span.head(9)[8:] == b"{" and span.head(8)[4:] == bytes(4)


def read(span: Span) -> dict[str, Tensor | Unlisted]:
    with parsing(span.name):
        try:
            with safetensors.safe_open(span.name, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            if "unknown variant" in str(error):
                raise CheckpointError(
                    f"it has a type that this release of safetensors does not know ({str(error)[:100]})."
                ) from error
            raise ValueError(error) from error
        return embedded(span)


def embedded(span: Span) -> dict[str, Tensor | Unlisted]:
    """The tensors of safetensors data that start a span, which the library cannot open inside another file."""
    header, metadata, data = _sections(span)
    tensors = {
        key: Tensor.stored(data.part(entry["data_offsets"][0]), entry["shape"], _DTYPES[entry["dtype"]])
        if entry["dtype"] in _DTYPES
        else Unlisted(f"a tensor of type {entry['dtype']}")
        for key, entry in header.items()
    }
    # safetensors' save_model stores tied weights once, and maps the names that it dropped to the one it kept.
    return tensors | {key: tensors[kept] for key, kept in metadata.items() if kept in tensors and key not in tensors}


def recorded_config(span: Span) -> dict[str, Saved]:
    """What `write` recorded in place of a config.json."""
    with parsing(span.name):
        return dict(json.loads(_sections(span)[1].get(_LAYOUTS, "{}")))


def has_our_mark(span: Span) -> bool:
    with parsing(span.name):
        return _sections(span)[1].items() >= _MARK.items()


def is_from_our_writer(span: Span) -> bool:
    """Whether `write` made this file.

    Its first release left no mark. But it keeps a model's order, where the library sorts the tensors of a type by name.
    """
    with parsing(span.name):
        header, metadata, _ = _sections(span)
        keys_by_type: dict[str, list[str]] = {}
        for key in sorted(header, key=lambda key: header[key]["data_offsets"]):
            keys_by_type.setdefault(header[key]["dtype"], []).append(key)
    is_sorted = all(keys == sorted(keys) for keys in keys_by_type.values())
    return has_our_mark(span) or (metadata == {"format": "pt"} and not is_sorted)


def _sections(span: Span) -> tuple[dict[str, Saved], dict[str, str], Span]:
    (size,) = struct.unpack("<Q", span.head(8))
    header = json.loads(read_metadata(span.part(8, size)))
    return header, header.pop("__metadata__", None) or {}, span.part(8 + size)


def write(
    tensors: Mapping[str, Tensor],
    path: Path,
    advance: Progress = no_progress,
    layouts: Mapping[str, object] | None = None,
) -> None:
    """`layouts` is recorded in the file, and `recorded_config` gives it back."""
    widest_first = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)  # keeps every tensor aligned
    offsets = {}
    end = 0
    for key in widest_first:
        offsets[key] = [end, end + tensors[key].nbytes]
        end += tensors[key].nbytes
    metadata = dict(_MARK)
    if layouts:
        metadata[_LAYOUTS] = json.dumps(layouts)
    entries: dict[str, object] = {"__metadata__": metadata}
    for key, tensor in tensors.items():
        entries[key] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets[key]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for key in widest_first:
            file.write(raw_bytes(tensors[key].read()))
            advance(tensors[key].nbytes)
