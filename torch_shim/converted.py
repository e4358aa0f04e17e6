"""The converted checkpoint: an Orbax tree in Flax's spelling, and a manifest that ties it to TE's keys."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jax_te.checkpoints import FORMAT_VERSION, MANIFEST, VERSION_PATH, check_version, version_leaf
from torch_shim.adam import AdamState
from torch_shim.checkpoint import Checkpoint, Entry
from torch_shim.columns import Versions
from torch_shim.containers.files import atomic_output, member, read_json
from torch_shim.containers.orbax_tree import OrbaxTree, TreePath
from torch_shim.errors import CheckpointError, parsing
from torch_shim.extra_state import KEY, ExtraState
from torch_shim.tensors import DTYPES, Fp8Weight, Span, Tensor, checked_sizes

_COPIED = ("stated_recipe", "megatron_args", "ordered", "ties_embeddings", "notes")  # fields of Checkpoint


def _module_path(key: str, sequences: set[str]) -> TreePath:
    """The path in a `tenn` model of the module that owns a key."""
    names, path = re.sub(r"basic_ops\.\d+\.", "", key).split(".")[:-1], ["model"]
    for depth, name in enumerate(names):
        path += ["layers", name] if name.isdecimal() and ".".join(names[:depth]) in sequences else [name]
    return tuple(path)


def _add_weight(
    tree: OrbaxTree, module: TreePath, key: str, weight: Tensor | Fp8Weight, fp8_layer: bool
) -> dict[str, Any]:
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
        return tree.add(
            (*path, kind), weight, transposed, experts=bool(expert), piece=bool((part or expert) and weight.shape)
        )
    path = (*path, f"{part}{kind}{expert}")
    data, scales = (tree.add((*path, name), getattr(weight, name), transposed) for name in ("data", "scale_inv"))
    return {"data": data, "scale_inv": scales, "block": weight.block, "dtype": weight.dtype.name}


def _add_state(tree: OrbaxTree, module: TreePath, state: ExtraState) -> dict[str, Any]:
    fields = {name: getattr(state, name) for name in ("kind", "recipe", "widths", "pending")}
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


def write(checkpoint: Checkpoint, path: Path, overwrite: bool, advance: Callable[[int], Any]) -> None:
    if overwrite and path.is_dir() and any(path.iterdir()) and not matches(path):
        raise FileExistsError(f"{path} holds something other than a converted checkpoint, so it is not overwritten.")
    states, tree = checkpoint.states, OrbaxTree()
    operations = [key for key, state in states.items() if state.kind == "operation" or "basic_ops" in key]
    numbered = (re.fullmatch(rf"(?:(.*)\.)??\d+\.(basic_ops\.\d+\.)?{KEY}", key) for key in operations)
    sequences = {found[1] or "" for found in numbered if found}
    entries: dict[str, Any] = dict.fromkeys(checkpoint.entries)
    for key in sorted(entries, key=_piece_order):
        entry, module = checkpoint.entries[key], _module_path(key, sequences)
        if isinstance(entry, ExtraState):
            entries[key] = _add_state(tree, module, entry)
        else:
            entries[key] = _add_weight(tree, module, key, entry, re.sub(r"[^.]*$", KEY, key, count=1) in states)
    manifest = {
        "format_version": FORMAT_VERSION,
        "te_versions": [checkpoint.versions.first, checkpoint.versions.last],
        **{name: getattr(checkpoint, name) for name in _COPIED},
        "entries": entries,
    }
    if adam := checkpoint.optimizer:
        state = [
            [i, {name: tree.add(("optimizer", str(i), name), tensor) for name, tensor in entry.items()}]
            for i, entry in adam.state.items()
        ]
        manifest["optimizer"] = {"groups": adam.groups, "state": state}
    tree.add(VERSION_PATH, Tensor.of(version_leaf()))
    with atomic_output(path, overwrite) as temporary:
        tree.save(temporary, advance)
        (temporary / MANIFEST).write_text(json.dumps(manifest, separators=(",", ":")) + "\n")


def matches(path: Path) -> bool:
    return (path / MANIFEST).exists()


def read(folder: Path) -> Checkpoint:
    index = folder / MANIFEST
    manifest = read_json(index)
    check_version(version := manifest.get("format_version"), index, CheckpointError)
    tensors: dict[str, Tensor] = {}

    def tensor(place: dict[str, Any]) -> Tensor:
        if not (file := member(index, place["file"])).is_file():
            raise CheckpointError(f"{file} is missing. Copy the whole folder.")
        stored = Tensor.stored(Span.of(file.absolute()).part(place["offset"]), place["shape"], DTYPES[place["dtype"]])
        return tensors.setdefault(repr(place), stored)

    def entry(fields: dict[str, Any]) -> Entry:
        if "file" in fields:
            return tensor(fields)
        if "data" in fields:
            block: Any = fields["block"] and checked_sizes(fields["block"])
            return Fp8Weight(tensor(fields["data"]), tensor(fields["scale_inv"]), block, DTYPES[fields["dtype"]])
        arrays = []
        for name, rank in (("scale", 1), ("amax_history", 2)) if "scale" in fields else ():
            parts = [tensor(place).read() for place in fields[name]]
            arrays.append(np.concatenate([part.reshape(-1, *part.shape[-rank:]) for part in parts]))
        scale, history = arrays or (None, None)
        return ExtraState(fields["kind"], fields["recipe"], scale, history, tuple(fields["widths"]), fields["pending"])

    with parsing(index):
        optimizer = None
        if saved := manifest.get("optimizer"):
            state = {i: {name: tensor(place) for name, place in places.items()} for i, places in saved["state"]}
            optimizer = AdamState(saved["groups"], state)
        return Checkpoint(
            f"jax-te's Orbax format {version}",
            {key: entry(fields) for key, fields in manifest["entries"].items()},
            Versions(*map(tuple, manifest["te_versions"])),
            optimizer,
            **{name: manifest[name] for name in _COPIED},
        )
