"""The converted checkpoint: an Orbax tree in Flax's spelling, and a manifest that ties it to TE's keys."""

import contextlib
import dataclasses
import itertools
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jax_te.checkpoints import stored_format
from jax_te.checkpoints.stored_format import MANIFEST, TreePath
from torch_shim.checkpoints.adam import MOMENTS, AdamState
from torch_shim.checkpoints.checkpoint import Checkpoint, Entry
from torch_shim.errors import CheckpointError, parsing
from torch_shim.formats import output
from torch_shim.formats.files import EXTRA_STATE, find_all, member, read_json
from torch_shim.formats.orbax_tree import OrbaxTree, array_files
from torch_shim.formats.tensors import DTYPES, Fp8Weight, LazyWeight, Span, Tensor, checked_sizes, raw_bytes
from torch_shim.te import recipes
from torch_shim.te.columns import ROLES, Versions
from torch_shim.te.extra_state import ExtraState

_COPIED = ("stated_recipe", "megatron_args", "ordered", "ties_embeddings", "notes")  # fields of Checkpoint
_STATE_FIELDS = ("kind", "recipe", "widths", "pending")
_OWN_FILES = (MANIFEST, stored_format.TREE_METADATA, stored_format.STEP_METADATA, stored_format.COMMIT)
_ARRAY_FOLDER = re.compile(r"format_version|(model|optimizer|other|unused)(\.[\w-]+)+")
_ARRAY_FILE = re.compile(r"\.zarray|\d+(\.\d+)*")


def _module_path(key: str, sequences: set[str]) -> TreePath:
    """The path in a `tenn` model of the module that owns a key."""
    names, path = re.sub(r"basic_ops\.\d+\.", "", key).split(".")[:-1], ["model"]
    for depth, name in enumerate(names):
        path += ["layers", name] if name.isdecimal() and ".".join(names[:depth]) in sequences else [name]
    return tuple(path)


def _add_weight(tree: OrbaxTree, module: TreePath, key: str, weight: LazyWeight, fp8_layer: bool) -> dict[str, Any]:
    name = key.rpartition(".")[2]
    named = re.fullmatch(r"(?:(layer_norm|fc1|fc2)_|(query|key|value)_)?(weight|bias)(\d*)", name)
    child, part, kind, expert = named.groups("") if named else ("", "", name, "")
    is_matrix = len(weight.shape) == 2 and kind == "weight"
    is_embedding = is_matrix and not fp8_layer and re.search(r"embed|wte|wpe", "".join(module[-1:]))
    if kind == "weight":
        kind = "embedding" if is_embedding else "kernel" if is_matrix else "scale" if len(weight.shape) == 1 else kind
    if not part and not child and module[-1] in ("qkv", "layernorm_qkv", "key_value"):
        kind = f"fused_{kind}"  # whether its rows are interleaved is for the model to say
    path, transposed = (*module, *filter(None, [child])), is_matrix and not is_embedding
    if isinstance(weight, Tensor):
        is_piece = bool((part or expert) and weight.shape)
        return tree.add((*path, kind), weight, transposed, experts=bool(expert), piece=is_piece)
    path = (*path, f"{part}{kind}{expert}")
    data, scales = (tree.add((*path, name), getattr(weight, name), transposed) for name in ("data", "scale_inv"))
    return {"data": data, "scale_inv": scales, "block": weight.block, "dtype": weight.dtype.name}


def _add_state(tree: OrbaxTree, module: TreePath, state: ExtraState) -> dict[str, Any]:
    fields = {name: getattr(state, name) for name in _STATE_FIELDS}
    if state.scale is None:
        return fields
    if state.kind == "attention" and not state.touched:
        module = ("unused", *module[1:])
    arrays: dict[str, list[Any]] = {}
    parts: dict[TreePath, np.ndarray]
    for name, array in (("scale", state.scale), ("amax_history", state.history)):
        if state.kind == "attention":
            parts = {(f"carried_{name}",): array}
        elif state.kind == "mlp":
            parts = {(child, "scaling", name): part for child, part in zip(("fc1", "fc2"), array, strict=True)}
        else:
            parts = {("scaling", name): array if state.kind == "grouped" or len(array) > 1 else array[0]}
        arrays[name] = [tree.add((*module, *path), Tensor.of(part)) for path, part in parts.items()]
    return fields | arrays


def _piece_order(key: str) -> int:
    """Containers may sort their keys, but query, key and value, and the experts, must be stored in their order."""
    found = re.search(r"(?:(query|key|value)_)?(?:weight|bias)(\d*)$", key)
    return 0 if not found else ("query", "key", "value").index(found[1]) if found[1] else int(found[2] or 0)


def write_folder(checkpoint: Checkpoint, path: Path, overwrite: bool, advance: Callable[[int], Any]) -> None:
    states, tree = checkpoint.states, OrbaxTree()
    operations = [key for key, state in states.items() if state.kind == "operation" or "basic_ops" in key]
    numbered = (re.fullmatch(rf"(?:(.*)\.)??\d+\.(basic_ops\.\d+\.)?{EXTRA_STATE}", key) for key in operations)
    sequences = {found[1] or "" for found in numbered if found}
    entries: dict[str, Any] = dict.fromkeys(checkpoint.entries)
    for key in sorted(entries, key=_piece_order):
        entry, module = checkpoint.entries[key], _module_path(key, sequences)
        if isinstance(entry, ExtraState):
            entries[key] = _add_state(tree, module, entry)
        else:
            place = _add_weight(tree, module, key, entry, re.sub(r"[^.]*$", EXTRA_STATE, key, count=1) in states)
            entries[key] = place | {"origin": entry.origin} if entry.origin else place
    manifest = {
        "format_version": stored_format.FORMAT_VERSION,
        "te_versions": [checkpoint.versions.first, checkpoint.versions.last],
        **{name: getattr(checkpoint, name) for name in _COPIED},
        "config": json.dumps(checkpoint.config),  # as text, so that nothing in it is taken for a tensor's place
        "entries": entries,
    }
    if adam := checkpoint.optimizer:
        state = [
            [i, {name: tree.add(("optimizer", str(i), name), tensor) for name, tensor in entry.items()}]
            for i, entry in adam.state.items()
        ]
        manifest["optimizer"] = {"groups": adam.groups, "state": state}
    tree.add(stored_format.VERSION_PATH, Tensor.of(stored_format.version_leaf()))
    with output.new_folder(path, overwrite, _earlier_conversion) as temporary:
        manifest["files"] = tree.save(temporary, advance)
        (temporary / MANIFEST).write_bytes(stored_format.with_checksum(manifest))


def _earlier_conversion(folder: Path, present: set[str]) -> set[str]:
    """All the files in the folder, if a conversion wrote them.

    Both the manifest and Orbax's metadata list the arrays, so that a conversion can be replaced if one is damaged.
    """
    listed: set[str] = set()
    if MANIFEST in present:
        with contextlib.suppress(CheckpointError), parsing(MANIFEST):
            listed |= set(read_json(folder / MANIFEST)["files"])
        with contextlib.suppress(CheckpointError):
            listed |= array_files(folder, present)
    if listed:
        listed |= set(_OWN_FILES)
    links = {name for name in present if (folder / name).is_symlink()}
    output.refuse_foreign(folder, (present - listed) | links, "a converted checkpoint")
    return present


def matches(path: Path) -> bool:
    return (path / MANIFEST).exists()


def read(folder: Path) -> Checkpoint:
    index = folder / MANIFEST
    manifest = read_json(index)
    with parsing(index):
        files = {place["file"]: member(index, place["file"]) for place in _places(manifest)}
    stored_format.check_manifest(manifest, index, CheckpointError)
    tensors: dict[str, Tensor] = {}
    crcs: dict[tuple[str, int, int], int] = {}  # by a piece's file, offset and size

    def tensor(place: dict[str, Any]) -> Tensor:
        if not (file := files[place["file"]]).is_file():
            raise CheckpointError(f"{file} is missing. Copy the whole folder.")
        stored = Tensor.stored(Span.of(file.absolute()).part(place["offset"]), place["shape"], DTYPES[place["dtype"]])
        if manifest["format_version"] > 1:
            stored = _verified(stored, file, crcs[place["file"], place["offset"], stored.nbytes])
        return tensors.setdefault(repr(place), dataclasses.replace(stored, origin=place.get("origin", {})))

    def entry(fields: dict[str, Any]) -> Entry:
        if "file" in fields:
            return tensor(fields)
        if "data" in fields:
            block: Any = fields["block"] and checked_sizes(fields["block"])
            data, scales = tensor(fields["data"]), tensor(fields["scale_inv"])
            return Fp8Weight(data, scales, block, DTYPES[fields["dtype"]], fields.get("origin", {}))
        arrays = []
        for name, rank in (("scale", 1), ("amax_history", 2)) if fields.keys() - _STATE_FIELDS else ():
            parts = [tensor(place).read() for place in fields[name]]
            arrays.append(np.concatenate([part.reshape(-1, *part.shape[-rank:]) for part in parts]))
        scale, history = arrays or (None, None)
        state = ExtraState(fields["kind"], fields["recipe"], scale, history, tuple(fields["widths"]), fields["pending"])
        _check_state(state)
        return state

    with parsing(index):
        for name, pieces in manifest.get("files", {}).items():
            offsets = itertools.accumulate((size for size, _ in pieces), initial=0)
            crcs |= {(name, offset, size): crc for offset, (size, crc) in zip(offsets, pieces, strict=False)}
        if manifest["format_version"] == 1:
            _check_version_1(manifest, folder)
        optimizer = None
        if saved := manifest.get("optimizer"):
            state = {i: {name: tensor(place) for name, place in places.items()} for i, places in saved["state"]}
            optimizer = AdamState(saved["groups"], state)
            optimizer.settings()  # raises on damaged groups
            has_lists = all(isinstance(group["params"], list) for group in optimizer.groups)
            if not has_lists or not all(entry.keys() >= MOMENTS for entry in state.values()):
                raise ValueError("the optimizer's state is incomplete")
        return Checkpoint(
            f"jax-te's Orbax format {manifest['format_version']}",
            {key: entry(fields) for key, fields in manifest["entries"].items()},
            Versions(*map(tuple, manifest["te_versions"])),
            optimizer,
            config=json.loads(manifest.get("config", "{}")),
            **{name: manifest[name] for name in _COPIED},
        )


def _verified(tensor: Tensor, file: Path, crc: int) -> Tensor:
    def check(values: np.ndarray) -> np.ndarray:
        if zlib.crc32(raw_bytes(values)) != crc:
            raise CheckpointError(f"{file} is damaged: it does not match its checksum. {stored_format.RECONVERT}")
        return values

    return tensor.map(check, tensor.shape)


def _check_state(state: ExtraState) -> None:
    recipes.check_stored(state.recipe)
    known = state.kind in ("linear", "mlp", "grouped", "attention", "operation") and isinstance(state.pending, bool)
    if not known or len(checked_sizes(state.widths)) != 2:
        raise ValueError("an FP8 state is of no known kind")
    if state.scale is None:
        return
    shape = (len(state.scale), len(ROLES))
    shapes = (state.scale.shape, state.history.shape[::2], state.scale.dtype, state.history.dtype)
    if shapes != (shape, shape, np.float32, np.float32) or not state.history.size:
        raise ValueError("an FP8 state's scales and history do not fit each other")


def _check_version_1(manifest: dict[str, Any], folder: Path) -> None:
    """It has no checksums, so its damage shows only in wrong types, and in bytes that nothing refers to."""
    recipes.check_stored(manifest["stated_recipe"])
    types = {"megatron_args": dict, "ordered": bool, "ties_embeddings": bool, "notes": list}
    if wrong := [name for name, kind in types.items() if not isinstance(manifest[name], kind)]:
        raise TypeError(f"{wrong[0]} has the wrong type")
    if [len(checked_sizes(version)) for version in manifest["te_versions"]] != [2, 2]:
        raise ValueError("te_versions is not a range of releases")
    sizes: dict[str, dict[int, int]] = {}
    for place in _places(manifest["entries"], (manifest.get("optimizer") or {}).get("state")):
        size = int(np.prod(checked_sizes(place["shape"]))) * DTYPES[place["dtype"]].itemsize
        pieces = sizes.setdefault(place["file"], {})
        pieces[place["offset"]] = max(size, pieces.get(place["offset"], 0))
    for file in folder.glob("*.*/[0-9]*"):
        name = f"{file.parent.name}/{file.name}"
        is_array = _ARRAY_FOLDER.fullmatch(file.parent.name) and _ARRAY_FILE.fullmatch(file.name)
        if is_array and (file.parent / ".zarray").exists() and file.stat().st_size > sum(sizes.get(name, {}).values()):
            raise ValueError(f"it does not account for the bytes of {name}")


def _places(*branches: Any) -> list[dict[str, Any]]:
    found = find_all(list(branches), lambda value: isinstance(value, dict) and isinstance(value.get("file"), str))
    return [place for _, place in found]
