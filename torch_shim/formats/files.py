"""What all containers share: the result of reading one, and checks on its files."""

import contextlib
import contextvars
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from jax_te.checkpoints.stored_format import PathLike
from torch_shim.errors import MAX_METADATA_BYTES, CheckpointError, parsing
from torch_shim.formats.spans import Span

# Whatever a file held: nested dictionaries and lists of lazy tensors, plain values and stand-ins. Nothing about its
# structure is known until a reader has checked it.
Saved = Any
DictPath = tuple[str | int, ...]  # the keys and indices that lead to an entry of nested dictionaries and lists
Progress = Callable[[int], object]  # hears of each number of bytes that has been written

EXTRA_STATE = "_extra_state"  # the name of a module's FP8 state in a state dict
_OPENED: contextvars.ContextVar[set[Path] | None] = contextvars.ContextVar("opened", default=None)


@dataclasses.dataclass
class Contents:
    """What a container holds.

    Attributes:
      tree: The saved object, with stand-ins and lazy tensors.
      config: Hugging Face's config.json, if there is one.
      notes: What the reader did or left out that the user should know.
      ordered: Whether the keys are still in the order of the module's parameters.
      unnamed_optimizer: Optimizer state that Megatron-LM stored without names, by rank or by key.
    """

    container: str
    tree: Saved
    config: dict[str, Saved] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    ordered: bool = False
    unnamed_optimizer: dict[Saved, Saved] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Replicas:
    """The entries of one module on several tensor-parallel ranks."""

    entries: Sequence[Saved]


@dataclasses.dataclass(frozen=True)
class ExpertSlices:
    """The entries in which Megatron-LM keeps the state of one layer's experts, `per_module` of them to each module."""

    entries: Sequence[Saved]
    per_module: int | None


def no_progress(size: int) -> None:
    """The `Progress` of a writer that nobody watches."""


def expanded(path: PathLike) -> Path:
    """With `~` as the home folder. `Path.expanduser` would raise for a file whose name merely starts with one."""
    return Path(os.path.expanduser(path))


def local_path(path: PathLike) -> Path:
    """`expanded`, for a checkpoint. `Path` would take a bucket's address for a folder in the working directory."""
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):  # a Path has already lost the second slash
        raise ValueError(
            f"{path} is an address, and torch_shim reads and writes only local files. Use a local path and copy the "
            "files, or mount the bucket."
        )
    return expanded(path)


@contextlib.contextmanager
def opened_files() -> Iterator[set[Path]]:
    """Collect the files that the block opens: an index or a folder does not show which belong to a checkpoint."""
    token = _OPENED.set(opened := set[Path]())
    try:
        yield opened
    finally:
        _OPENED.reset(token)


def open_file(path: Path) -> Span:
    """All of a file, unless it is plainly not what it is meant to be."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing or is not a regular file. Copy or download the whole checkpoint.")
    if (opened := _OPENED.get()) is not None:
        opened.add(path)
    span = Span.of(path.absolute())
    if span.size == 0:
        raise CheckpointError(f"{path} is empty. Copy or download it again.")
    if span.head(32).startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
        )
    return span


def read_metadata(span: Span) -> bytes:
    if span.size > MAX_METADATA_BYTES:
        raise CheckpointError(f"{span.name} has {span.size} bytes of metadata; the limit is {MAX_METADATA_BYTES}.")
    return span.head(span.size)


def read_json(path: Path) -> dict[str, Saved]:
    with parsing(path):
        value = json.loads(read_metadata(open_file(path)))  # from bytes, json copes with byte-order marks
        if not isinstance(value, dict):
            raise TypeError("it is not a JSON object")
        return value


def member(index: Path, name: str) -> Path:
    """The file that `index` names, which must be in the same folder or below.

    The name is checked, not where links lead: the Hugging Face cache makes every file a link out of its folder.
    """
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or "\\" in name or ":" in name:
        raise CheckpointError(f"{index} points outside its folder, to {name!r}.")
    return index.parent / relative


def flattened(tree: dict[Saved, Saved], prefix: str = "") -> dict[str, Saved]:
    """Nested dictionaries as one, with dotted keys. FP8 state, which can itself be a dictionary, is left whole."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict) and not str(key).endswith(EXTRA_STATE):
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def find_all(tree: Saved, is_wanted: Callable[[Saved], bool], path: DictPath = ()) -> Iterator[tuple[DictPath, Saved]]:
    """The wanted values in nested dictionaries and lists, with their paths. Those are not looked into."""
    if is_wanted(tree):
        yield path, tree
    elif isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from find_all(value, is_wanted, (*path, key))
