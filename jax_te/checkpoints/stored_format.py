"""The stored format of training runs and converted checkpoints: an Orbax tree that holds its version.

This module imports neither JAX nor Orbax, so that `jax-te inspect` can read a converted checkpoint without them.
"""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)
VERSION_PATH = ("format_version",)
ITEM = "default"  # where Orbax's manager expects the tree within a step's folder
TREE_METADATA = "_METADATA"
STEP_METADATA = "_CHECKPOINT_METADATA"
COMMIT = "commit_success.txt"
MANIFEST = "jax_te.json"  # only beside a converted checkpoint, whose arrays it ties to Transformer Engine's keys
RECONVERT = "Copy the whole folder again, or convert its source again."
_CHECKSUM = "checksum"

PathLike = str | os.PathLike[str]
TreePath = tuple[str, ...]


def version_leaf() -> np.ndarray:
    return np.array(FORMAT_VERSION, np.int32)


def check_version(version: object, source: PathLike, error: type[ValueError] = ValueError) -> None:
    if version not in _READABLE_VERSIONS:
        raise error(
            f"{source} has format version {version}; this release reads up to {_READABLE_VERSIONS[-1]}. Upgrade "
            "jax-te. If no later release wrote it, it is damaged: copy it again."
        )


def check_manifest(manifest: Mapping[str, object], file: PathLike, error: type[ValueError] = ValueError) -> None:
    version = manifest.get("format_version")
    check_version(version, file, error)
    has_checksum = version != 1 or _CHECKSUM in manifest
    if has_checksum and not is_intact(manifest):
        raise error(f"{file} is damaged or was edited: it does not match its checksum. {RECONVERT}")


def nested(leaves: Mapping[TreePath, object]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, leaf in leaves.items():
        branch = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        branch[path[-1]] = leaf
    return tree


def _crc_of_json(fields: Mapping[str, object]) -> int:
    return zlib.crc32(json.dumps({key: fields[key] for key in fields if key != _CHECKSUM}).encode())


def with_checksum(fields: Mapping[str, object]) -> bytes:
    """`fields` as JSON that holds its own checksum. The checksum is of the values, so the text may be indented anew."""
    return json.dumps({**fields, _CHECKSUM: _crc_of_json(fields)}, separators=(",", ":")).encode() + b"\n"


def is_intact(fields: Mapping[str, object]) -> bool:
    return fields.get(_CHECKSUM) == _crc_of_json(fields)
