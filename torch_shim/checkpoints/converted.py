"""The converted checkpoint: an Orbax tree in Flax's spelling, and a manifest that ties it to TE's keys."""

import contextlib
import dataclasses
import json
import math
import re
from pathlib import Path

import numpy as np

from jax_te.checkpoints import stored_format
from jax_te.checkpoints.stored_format import MANIFEST, TreePath
from torch_shim.checkpoints.adam import MOMENTS, AdamState
from torch_shim.checkpoints.checkpoint import Checkpoint, Entry
from torch_shim.errors import CheckpointError, parsing
from torch_shim.formats import output
from torch_shim.formats.files import EXTRA_STATE, Progress, Saved, find_all, member, read_json
from torch_shim.formats.orbax_tree import OrbaxTree, array_files
from torch_shim.formats.spans import Checksum, Span
from torch_shim.formats.tensors import DTYPES, Tensor, checked_sizes
from torch_shim.formats.weights import Fp8Weight, LazyWeight
from torch_shim.te import recipes
from torch_shim.te.columns import ROLES, Versions
from torch_shim.te.extra_state import ExtraState

_COPIED = ("stated_recipe", "megatron_args", "ordered", "ties_embeddings", "notes")  # fields of Checkpoint
_STATE_FIELDS = ("kind", "recipe", "widths", "pending")
_OWN_FILES = (MANIFEST, stored_format.TREE_METADATA, stored_format.STEP_METADATA, stored_format.COMMIT)
_ARRAY_FOLDER = re.compile(r"format_version|(model|optimizer|other|unused)(\.[\w-]+)+")
_ARRAY_FILE = re.compile(r"\.zarray|\d+(\.\d+)*")


def _module_path(key: str, sequences: set[str]) -> TreePath:
    """The path in a `tenn` model of the module that owns a key. `sequences` are the keys of TE's `ops.Sequential`s."""
    names = re.sub(r"basic_ops\.\d+\.", "", key).split(".")[:-1]
    path = ["model"]
    for depth, name in enumerate(names):
        if name.isdecimal() and ".".join(names[:depth]) in sequences:
            path.append("layers")
        path.append(name)
    return tuple(path)


def _add_weight(tree: OrbaxTree, module: TreePath, key: str, weight: LazyWeight, fp8_layer: bool) -> dict[str, Saved]:
    """Give a weight the name and the layout that it has in Flax. Returns its record in the manifest."""
    name = key.rpartition(".")[2]
    named = re.fullmatch(r"(?:(layer_norm|fc1|fc2)_|(query|key|value)_)?(weight|bias)(\d*)", name)
    child, part, kind, expert = named.groups("") if named else ("", "", name, "")
    if kind == "weight" and len(weight.shape) == 2:
        kind = "embedding" if not fp8_layer and re.search(r"embed|wte|wpe", module[-1]) else "kernel"
    elif kind == "weight" and len(weight.shape) == 1:
        kind = "scale"
    transposed = named is not None and kind == "kernel"
    if not part and not child and module[-1] in ("qkv", "layernorm_qkv", "key_value"):
        kind = f"fused_{kind}"  # whether its rows are interleaved is for the model to say
    path = (*module, child) if child else module
    if isinstance(weight, Tensor):
        is_piece = bool((part or expert) and weight.shape)
        return tree.add((*path, kind), weight, transposed, experts=bool(expert), piece=is_piece)
    path = (*path, f"{part}{kind}{expert}")
    return {
        "data": tree.add((*path, "data"), weight.data, transposed),
        "scale_inv": tree.add((*path, "scale_inv"), weight.scale_inv, transposed),
        "block": weight.block,
        "dtype": weight.dtype.name,
    }


def _add_state(tree: OrbaxTree, module: TreePath, state: ExtraState) -> dict[str, Saved]:
    fields = {name: getattr(state, name) for name in _STATE_FIELDS}
    if state.scale is None:
        return fields
    if state.kind == "attention" and not state.touched:
        module = ("unused", *module[1:])
    arrays: dict[str, list[Saved]] = {}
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
    if not found:
        return 0
    return ("query", "key", "value").index(found[1]) if found[1] else int(found[2] or 0)


def _add_entries(tree: OrbaxTree, checkpoint: Checkpoint) -> dict[str, Saved]:
    """Returns the record of each entry, in the checkpoint's order."""
    states = checkpoint.states
    operations = [key for key, state in states.items() if state.kind == "operation" or "basic_ops" in key]
    numbered = (re.fullmatch(rf"(?:(.*)\.)??\d+\.(basic_ops\.\d+\.)?{EXTRA_STATE}", key) for key in operations)
    sequences = {found[1] or "" for found in numbered if found}
    records: dict[str, Saved] = dict.fromkeys(checkpoint.entries)
    for key in sorted(records, key=_piece_order):
        entry = checkpoint.entries[key]
        module = _module_path(key, sequences)
        if isinstance(entry, ExtraState):
            records[key] = _add_state(tree, module, entry)
            continue
        has_state = re.sub(r"[^.]*$", EXTRA_STATE, key, count=1) in states
        record = _add_weight(tree, module, key, entry, has_state)
        records[key] = record | {"origin": entry.origin} if entry.origin else record
    return records


def write_folder(checkpoint: Checkpoint, path: Path, overwrite: bool, advance: Progress) -> None:
    tree = OrbaxTree()
    manifest = {
        "format_version": stored_format.FORMAT_VERSION,
        "te_versions": [checkpoint.versions.first, checkpoint.versions.last],
        **{name: getattr(checkpoint, name) for name in _COPIED},
        "config": json.dumps(checkpoint.config),  # as text, so that nothing in it is taken for a tensor's place
        "entries": _add_entries(tree, checkpoint),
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
    with parsing(index):
        if manifest["format_version"] == 1:
            _check_version_1(manifest, folder)
        reader = _Reader(manifest, files)
        return Checkpoint(
            f"jax-te's Orbax format {manifest['format_version']}",
            {key: reader.entry(fields) for key, fields in manifest["entries"].items()},
            Versions(*map(tuple, manifest["te_versions"])),
            reader.optimizer(manifest["optimizer"]) if manifest.get("optimizer") else None,
            config=json.loads(manifest.get("config", "{}")),
            **{name: manifest[name] for name in _COPIED},
        )


class _Reader:
    """Turns the records of a manifest into entries. A place is the record of one tensor's file, offset and shape."""

    def __init__(self, manifest: dict[str, Saved], files: dict[str, Path]) -> None:
        self.files = files
        self.has_checksums = manifest["format_version"] > 1
        self.tensors: dict[str, Tensor] = {}  # by their places, so that tied weights stay one
        self.crcs: dict[tuple[str, int, int], int] = {}  # by a piece's file, offset and size
        for name, pieces in manifest.get("files", {}).items():
            offset = 0
            for size, crc in pieces:
                self.crcs[name, offset, size] = crc
                offset += size

    def entry(self, fields: dict[str, Saved]) -> Entry:
        if "file" in fields:
            return self._tensor(fields)
        if "data" in fields:
            return self._fp8_weight(fields)
        return self._state(fields)

    def optimizer(self, saved: dict[str, Saved]) -> AdamState:
        state = {}
        for index, places in saved["state"]:
            state[index] = {name: self._tensor(place) for name, place in places.items()}
        adam = AdamState(saved["groups"], state)
        adam.settings()  # raises on damaged groups
        has_lists = all(isinstance(group["params"], list) for group in adam.groups)
        if not has_lists or not all(entry.keys() >= MOMENTS for entry in state.values()):
            raise ValueError("the optimizer's state is incomplete")
        return adam

    def _tensor(self, place: dict[str, Saved]) -> Tensor:
        file = self.files[place["file"]]
        if not file.is_file():
            raise CheckpointError(f"{file} is missing. Copy the whole folder.")
        dtype = DTYPES[place["dtype"]]
        span = Span.of(file.absolute()).part(place["offset"], _size_of(place))
        checksum = None
        if self.has_checksums:
            problem = f"{file} is damaged: it does not match its checksum. {stored_format.RECONVERT}"
            checksum = Checksum(span, self.crcs[place["file"], place["offset"], span.size], problem)
        stored = Tensor.stored(span, place["shape"], dtype, checksum)
        return self.tensors.setdefault(repr(place), dataclasses.replace(stored, origin=place.get("origin", {})))

    def _fp8_weight(self, fields: dict[str, Saved]) -> Fp8Weight:
        block = None
        if fields["block"]:
            rows, columns = checked_sizes(fields["block"])
            block = (rows, columns)
        data = self._tensor(fields["data"])
        scales = self._tensor(fields["scale_inv"])
        return Fp8Weight(data, scales, block, DTYPES[fields["dtype"]], fields.get("origin", {}))

    def _state(self, fields: dict[str, Saved]) -> ExtraState:
        scale: Saved = None
        history: Saved = None
        if fields.keys() - _STATE_FIELDS:
            scale = self._by_product(fields["scale"], rank=1)
            history = self._by_product(fields["amax_history"], rank=2)
        state = ExtraState(fields["kind"], fields["recipe"], scale, history, tuple(fields["widths"]), fields["pending"])
        _check_state(state)
        return state

    def _by_product(self, places: list[dict[str, Saved]], rank: int) -> np.ndarray:
        """The arrays of a module's products, each with `rank` axes, along a first axis."""
        parts = [self._tensor(place).read() for place in places]
        return np.concatenate([part.reshape(-1, *part.shape[-rank:]) for part in parts])


def _size_of(place: dict[str, Saved]) -> int:
    return math.prod(checked_sizes(place["shape"])) * DTYPES[place["dtype"]].itemsize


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


def _check_version_1(manifest: dict[str, Saved], folder: Path) -> None:
    """It has no checksums, so its damage shows only in wrong types, and in bytes that nothing refers to."""
    recipes.check_stored(manifest["stated_recipe"])
    types = {"megatron_args": dict, "ordered": bool, "ties_embeddings": bool, "notes": list}
    if wrong := [name for name, kind in types.items() if not isinstance(manifest[name], kind)]:
        raise TypeError(f"{wrong[0]} has the wrong type")
    if [len(checked_sizes(version)) for version in manifest["te_versions"]] != [2, 2]:
        raise ValueError("te_versions is not a range of releases")
    sizes: dict[str, dict[int, int]] = {}
    for place in _places(manifest["entries"], (manifest.get("optimizer") or {}).get("state")):
        pieces = sizes.setdefault(place["file"], {})
        pieces[place["offset"]] = max(_size_of(place), pieces.get(place["offset"], 0))
    for file in folder.glob("*.*/[0-9]*"):
        name = f"{file.parent.name}/{file.name}"
        is_array = _ARRAY_FOLDER.fullmatch(file.parent.name) and _ARRAY_FILE.fullmatch(file.name)
        if is_array and (file.parent / ".zarray").exists() and file.stat().st_size > sum(sizes.get(name, {}).values()):
            raise ValueError(f"it does not account for the bytes of {name}")


def _places(*branches: Saved) -> list[dict[str, Saved]]:
    found = find_all(list(branches), lambda value: isinstance(value, dict) and isinstance(value.get("file"), str))
    return [place for _, place in found]
