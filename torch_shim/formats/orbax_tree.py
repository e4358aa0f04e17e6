"""An Orbax checkpoint, written one tensor at a time.

Arrays are uncompressed Zarr. A kernel `[in, out]` in Fortran order has the same bytes as torch's weight `[out, in]`,
so converting transposes nothing, and reading a tensor back is reading a range of a file.
"""

import dataclasses
import json
import logging
import re
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from jax_te.checkpoints.stored_format import TREE_METADATA, TreePath, nested
from torch_shim.errors import parsing
from torch_shim.formats.files import Progress, read_json
from torch_shim.formats.tensors import Tensor, raw_bytes


@dataclasses.dataclass(eq=False)
class _Leaf:
    """One array of the tree, made of tensors in torch's layout: experts, each in a chunk, or pieces of one chunk."""

    transposed: bool
    experts: bool
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    nbytes: int = 0
    files: dict[str, list[tuple[int, int]]] = dataclasses.field(default_factory=dict)  # their pieces, once written

    def chunk_name(self, index: int) -> str:
        zeros = ["0"] * len(self.tensors[0].shape)
        return ".".join([str(index), *zeros] if self.experts else zeros or ["0"])

    def write(self, folder: Path, advance: Progress) -> None:
        first = self.tensors[0]
        chunk = list(first.shape)
        if not self.experts and len(self.tensors) > 1:
            chunk[0] = sum(tensor.shape[0] for tensor in self.tensors)
        shape = chunk[::-1] if self.transposed else chunk
        chunks = [max(size, 1) for size in shape]
        dtype = first.dtype
        description = {
            "zarr_format": 2,
            "shape": [len(self.tensors), *shape] if self.experts else shape,
            "chunks": [1, *chunks] if self.experts else chunks,
            "dtype": dtype.name if dtype.name.startswith(("float8", "bfloat")) else dtype.str,
            "order": "F" if self.transposed else "C",
            "dimension_separator": ".",
        } | dict.fromkeys(("compressor", "fill_value", "filters"))
        folder.mkdir()
        self._append(folder / ".zarray", json.dumps(description).encode())
        for index, tensor in enumerate(self.tensors):
            self._append(folder / self.chunk_name(index), raw_bytes(tensor.read()))
            advance(tensor.nbytes)

    def _append(self, path: Path, data: bytes | memoryview) -> None:
        with open(path, "ab") as file:
            file.write(data)
        self.files.setdefault(f"{path.parent.name}/{path.name}", []).append(_piece(data))


def _piece(data: bytes | memoryview) -> tuple[int, int]:
    return len(data), zlib.crc32(data)


class OrbaxTree:
    """Collects the leaves, and says where each tensor's bytes will lie."""

    def __init__(self) -> None:
        self.leaves: dict[TreePath, _Leaf] = {}
        self.branches: set[TreePath] = set()
        self.located: dict[Tensor, dict[str, Any]] = {}

    def add(
        self, path: TreePath, tensor: Tensor, transposed: bool = False, experts: bool = False, piece: bool = False
    ) -> dict[str, Any]:
        if tensor in self.located and not piece:  # a tied weight is stored once
            return self.located[tensor]
        path = tuple(re.sub(r"[^\w-]", "_", name, flags=re.ASCII) or "_" for name in path)
        leaf = self.leaves.get(path)
        axis = 0 if experts else 1  # only the rows of pieces may differ
        first = leaf.tensors[0] if leaf and piece else None
        if first is None or (first.dtype, first.shape[axis:]) != (tensor.dtype, tensor.shape[axis:]):
            clashes = path in self.branches or any(path[:n] in self.leaves for n in range(1, len(path) + 1))
            if clashes or len(".".join(path)) > 240:
                path = ("other", str(len(self.leaves)))
            self.leaves[path] = _Leaf(transposed, experts)
            self.branches.update(path[:n] for n in range(len(path)))
        leaf = self.leaves[path]
        offset = 0 if leaf.experts else leaf.nbytes
        leaf.tensors.append(tensor)
        leaf.nbytes += tensor.nbytes
        file = f"{'.'.join(path)}/{leaf.chunk_name(len(leaf.tensors) - 1)}"
        self.located[tensor] = {"file": file, "offset": offset, "shape": tensor.shape, "dtype": tensor.dtype.name}
        return self.located[tensor]

    def save(self, folder: Path, advance: Progress) -> dict[str, list[tuple[int, int]]]:
        """Write the tree. Returns, for each file that a reader needs, the size and the CRC-32 of each of its pieces."""
        import orbax.checkpoint as ocp  # it imports JAX, which reading does without

        class LeafHandler(ocp.type_handlers.NumpyHandler):
            """Writes our leaves one after another, where Orbax's own handler would first gather them in memory."""

            async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
                for leaf, info in zip(values, infos, strict=True):
                    leaf.write(Path(info.parent_dir) / info.name, advance)
                return []

            def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
                return [(0, 0)] * len(values)

        registry = ocp.type_handlers.create_type_handler_registry((_Leaf, LeafHandler()))
        logger = logging.getLogger("absl")
        logger.addFilter(_is_relevant)
        try:
            handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=False, type_handler_registry=registry)
            with ocp.Checkpointer(handler) as checkpointer:
                checkpointer.save(folder, nested(self.leaves))
        finally:
            logger.removeFilter(_is_relevant)
        files = {name: pieces for leaf in self.leaves.values() for name, pieces in leaf.files.items()}
        return files | {TREE_METADATA: [_piece((folder / TREE_METADATA).read_bytes())]}


def array_files(folder: Path, present: Collection[str]) -> set[str]:
    """The files that hold the arrays of the tree in `folder`, going by its metadata. `present` names all its files."""
    found: set[str] = set()
    with parsing(folder):
        for leaf in read_json(folder / TREE_METADATA)["tree_metadata"].values():
            array = ".".join(part["key"] for part in leaf["key_metadata"])
            if f"{array}/.zarray" not in present:
                continue
            description = read_json(folder / array / ".zarray")
            chunks = description["chunks"] or [1]
            count = max((description["shape"] or [1])[0] // chunks[0], 1)  # only the first axis is ever cut
            found.add(f"{array}/.zarray")
            found |= {f"{array}/{index}" + ".0" * (len(chunks) - 1) for index in range(min(count, len(present)))}
    return found


def _is_relevant(record: logging.LogRecord) -> bool:
    """Orbax warns that it is not using two features that this format does without."""
    return not re.search("Skipping merge of OCDBT|No jax.Array in TypeHandlerRegistry", str(record.msg))
