"""Files made by `torch.save`, in its zip and its legacy format, and plain pickles that hold tensors."""

import dataclasses
import io
import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from torch_shim.errors import MAX_METADATA_BYTES, CheckpointError, parsing
from torch_shim.formats import pickles, quantized
from torch_shim.formats.files import Progress, Saved, no_progress, read_metadata
from torch_shim.formats.pickles import Global, Persistent, Reduce
from torch_shim.formats.spans import Checksum, Span
from torch_shim.formats.standins import Builder, Unlisted, resolve
from torch_shim.formats.tensors import DTYPE_NAMES, DTYPES, Box, Shape, Tensor, checked_sizes, extent, raw_bytes
from torch_shim.formats.weights import Fp8Weight

_MAGIC = 119547037146038801333356
_LEGACY_VERSION = 1001
_SYSTEM = {"protocol_version": _LEGACY_VERSION, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}
_UNTYPED = "torch.storage.UntypedStorage"
_STORAGE_CLASSES = {DTYPES[name]: f"torch.{storage}" for name, _, storage in DTYPE_NAMES if storage}
_STORAGE_DTYPES = {name: dtype for dtype, name in _STORAGE_CLASSES.items()} | {_UNTYPED: DTYPES["uint8"]}
_MAX_BROADCAST_ELEMENTS = 2**24
_ALIGNMENT = 64  # lets torch.load(mmap=True) use the file in place


@dataclasses.dataclass(eq=False)
class _Storage:
    """The bytes behind one or more tensors. Their place and checksum are filled in once the pickle has been read."""

    dtype: np.dtype
    size: int
    span: Span = Span(b"", 0, 0)  # noqa: RUF009
    checksum: Checksum | None = None
    views: dict[object, Tensor] = dataclasses.field(default_factory=dict)

    def tensor(self, offset: int, shape: Shape, dtype: np.dtype) -> Tensor:
        return Tensor.stored(self.span.part(offset * dtype.itemsize), shape, dtype, self.checksum)


def _view(
    storage: _Storage | Unlisted, offset: int, shape: Shape, strides: Shape, dtype: np.dtype | Unlisted | None = None
) -> Tensor | Unlisted:
    """What torch's `_rebuild_tensor` makes of these arguments, which come from the file."""
    if isinstance(storage, Unlisted):
        return storage
    if isinstance(dtype, Unlisted):
        return dtype
    (offset,) = checked_sizes([offset])
    key = (offset, checked_sizes(shape), checked_sizes(strides), storage.dtype if dtype is None else dtype)
    return storage.views.setdefault(key, _strided(storage, *key))  # tied weights become one tensor


def _strided(storage: _Storage, offset: int, shape: Shape, strides: Shape, dtype: np.dtype) -> Tensor:
    is_empty = 0 in shape
    reach = 0 if is_empty else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not is_empty and (offset + reach) * dtype.itemsize > storage.size:
        raise ValueError("a tensor reaches past the end of its storage")
    if math.prod(size or 1 for size in shape) > max(reach, _MAX_BROADCAST_ELEMENTS):
        raise CheckpointError(f"a tensor repeats its values past the limit of {_MAX_BROADCAST_ELEMENTS} elements.")

    def read_box(box: Box) -> np.ndarray:
        if is_empty:
            return np.empty(extent(box), dtype)
        if strides == _row_major(shape):
            return storage.tensor(offset, shape, dtype).read_box(box)
        data = storage.tensor(offset, (reach,), dtype).read().view(np.uint8)
        steps = [stride * dtype.itemsize if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
        return np.ndarray(shape, dtype, data, strides=steps)[box]

    return Tensor(shape, dtype, read_box)


def _row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


_BUILDERS: dict[str, Builder] = quantized.BUILDERS | {
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": lambda *args: _view(*args[:4]),
    "torch._utils._rebuild_tensor_v3": lambda *args: _view(args[0], args[1], args[2], args[3], dtype=args[6]),
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
}


def read(span: Span) -> Saved:
    """The object that `torch.save` or `pickle.dump` wrote there."""
    with parsing(span.name):
        if span.head(2) == b"PK":
            return _read_zip(span)
        if span.head(1) != b"\x80":
            raise CheckpointError("this is not a torch.save file, a pickle or a safetensors file.")
        return _read_stream(span)


def _read_stream(span: Span, nested: bool = False) -> Saved:
    stream = io.BytesIO(span.head(MAX_METADATA_BYTES))
    try:
        first = pickles.parse(stream)
    except ValueError as error:
        if stream.tell() < min(span.size, MAX_METADATA_BYTES) or span.size <= MAX_METADATA_BYTES:
            raise
        raise CheckpointError(f"a pickle is over the limit of {MAX_METADATA_BYTES} bytes.") from error
    if first == _MAGIC:
        return _read_legacy(span, stream)
    if nested:
        raise ValueError("a tensor's storage is not in torch's format")
    loaders = ("torch.storage._load_from_bytes", "megatron.core.safe_globals.safe_load_from_bytes")
    return resolve(first, _BUILDERS | dict.fromkeys(loaders, _nested_storage))


def _nested_storage(data: Saved) -> Saved:
    if not isinstance(data, bytes):
        raise TypeError("a tensor's storage is not bytes")
    return _read_stream(Span.of(data), nested=True)


def _resolve_with_storages(parsed: Saved) -> tuple[Saved, dict[str, _Storage]]:
    storages: dict[str, _Storage] = {}

    def storage(kind: Saved, *details: Saved) -> Saved:
        if kind != "storage":
            return Unlisted(f"a pickled {kind}")
        storage_class, key, _, count, *_ = details
        if (dtype := _STORAGE_DTYPES.get(storage_class.name)) is None:
            return storage_class
        return storages.setdefault(key, _Storage(dtype, checked_sizes([count])[0] * dtype.itemsize))

    return resolve(parsed, _BUILDERS, storage), storages


def _read_legacy(span: Span, stream: io.BytesIO) -> Saved:
    _, system, parsed, keys = (pickles.parse(stream) for _ in range(4))
    _check_byte_order(resolve(system, {})["little_endian"])
    value, storages = _resolve_with_storages(parsed)
    position = stream.tell()
    for key in resolve(keys, {}):
        if key not in storages:
            raise CheckpointError("a tensor of an unsupported type hides where the others lie. Save it as a zip.")
        storage = storages.pop(key)
        (count,) = struct.unpack("<q", span.part(position, 8).head(8))
        if count * storage.dtype.itemsize != storage.size:
            raise ValueError("a storage has the wrong length")
        storage.span = span.part(position + 8, storage.size)
        position += 8 + storage.size
    if storages:
        raise ValueError("a storage is missing")
    return value


def _read_zip(span: Span) -> Saved:
    with zipfile.ZipFile(_Window(span)) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise CheckpointError("this zip archive was not made by torch.save. If it holds a checkpoint, unpack it.")

    def locate(name: str) -> Span:
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError("the archive was compressed after torch.save wrote it. Use the original file.")
        name_size, extra_size = struct.unpack("<26xHH", span.part(entry.header_offset, 30).head(30))
        return span.part(entry.header_offset + 30 + name_size + extra_size, entry.file_size)

    _check_byte_order("byteorder" not in entries or locate("byteorder").head(8) == b"little")
    pickled = read_metadata(locate("data.pkl"))
    if entries["data.pkl"].CRC not in (0, zlib.crc32(pickled)):  # torch writes 0 when told to skip checksums
        raise ValueError("its pickle fails its checksum")
    value, storages = _resolve_with_storages(pickles.parse(io.BytesIO(pickled)))
    for key, storage in storages.items():
        storage.span = locate(f"data/{key}")
        if crc := entries[f"data/{key}"].CRC:
            problem = f"{span.name} is corrupt: a tensor fails its checksum. Copy it again."
            storage.checksum = Checksum(storage.span, crc, problem)
        if storage.span.size != storage.size:
            raise ValueError("a storage has the wrong length")
    return value


def _check_byte_order(little_endian: Saved) -> None:
    if little_endian is not True:
        raise CheckpointError("it was written on a big-endian machine. Load and save it with torch on this one.")


class _Window(io.RawIOBase):
    """A `Span` as a file, for zipfile."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.span.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self.position = position
        return position

    def read(self, size: int = -1) -> bytes:
        rest = self.span.part(min(self.position, self.span.size))
        data = read_metadata(rest if size < 0 else rest.part(0, min(size, rest.size)))
        self.position += len(data)
        return data


def _tensor_call(tensor: Tensor, storage: Persistent | Reduce) -> Reduce:
    args = storage, 0, tensor.shape, _row_major(tensor.shape), False, Reduce(Global("collections.OrderedDict"))
    if tensor.dtype in _STORAGE_CLASSES:
        return Reduce(Global("torch._utils._rebuild_tensor_v2"), args)
    return Reduce(Global("torch._utils._rebuild_tensor_v3"), (*args, Global(f"torch.{tensor.dtype.name}")))


def _storage_id(tensor: Tensor, key: str, device: str) -> tuple[str, Global, str, str, int]:
    count = math.prod(tensor.shape) if tensor.dtype in _STORAGE_CLASSES else tensor.nbytes
    return "storage", Global(_STORAGE_CLASSES.get(tensor.dtype, _UNTYPED)), key, device, count


def inline_tensor(array: np.ndarray) -> Reduce:
    """A tensor for a plain pickle, with its values inside it."""
    tensor = Tensor.of(array)
    storage_id = _storage_id(tensor, "0", "cpu")
    header = (_MAGIC, _LEGACY_VERSION, _SYSTEM, Persistent((*storage_id, None)), ["0"])
    stream = b"".join(map(pickles.serialize, header)) + struct.pack("<q", storage_id[-1]) + raw_bytes(array)
    return _tensor_call(tensor, Reduce(Global("torch.storage._load_from_bytes"), (stream,)))


def write(tree: object, path: Path, advance: Progress = no_progress) -> None:
    """Write what `torch.save` would, one tensor at a time."""
    with open(path, "wb") as file:
        write_archive(tree, file, advance)


def write_archive(tree: object, file: IO[bytes], advance: Progress = no_progress) -> None:
    """`write`, into an empty file that is open."""
    keys: dict[Tensor, str] = {}

    def pickled(tensor: Tensor, device: str = "cpu") -> Reduce:
        return _tensor_call(tensor, Persistent(_storage_id(tensor, keys.setdefault(tensor, str(len(keys))), device)))

    def replace(value: object) -> object:
        if isinstance(value, dict):
            return {key: replace(item) for key, item in value.items()}
        if isinstance(value, list):
            return [replace(item) for item in value]
        if isinstance(value, Fp8Weight):  # TE's kernels can only read these on a GPU
            return quantized.te_object(value, lambda tensor: pickled(tensor, "cuda:0"))
        return pickled(value) if isinstance(value, Tensor) else value

    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: bytes | memoryview) -> None:
            entry = zipfile.ZipInfo(f"archive/{name}")
            headers = 30 + len(entry.filename) + 20 + 4  # the fixed part, the name, zip64's field and our own
            padding = -(file.tell() + headers) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as stream:
                stream.write(data)

        add("data.pkl", pickles.serialize(replace(tree)))
        add("byteorder", b"little")
        for tensor, key in keys.items():
            add(f"data/{key}", raw_bytes(tensor.read()))
            advance(tensor.nbytes)
        add("version", b"3\n")


def is_from_our_writer(path: Path) -> bool:
    """Whether `write` made this file. Each release of torch that records the byte order also records an id."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        return False
    records = [name for name in names if not name.startswith("archive/data/")]
    return records == ["archive/data.pkl", "archive/byteorder", "archive/version"]
