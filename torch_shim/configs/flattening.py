"""A nested configuration as flat sections, from mappings, lists and the objects that trainers keep settings in."""

import argparse
import dataclasses
import re
import types
from collections.abc import Iterator, Mapping

from torch_shim.configs import fp8_names, references
from torch_shim.configs.fp8_sections import Sections
from torch_shim.configs.references import Tree
from torch_shim.errors import MAX_NESTING
from torch_shim.formats import config

_MAX_VALUES = 200_000  # counting a section once for each reference to it
_FP8_FLAG = re.compile(r"(?i)(^|\s)--(fp[48]|mixed.precision)")

Path = tuple[str, ...]


def resolved_tree(settings: object) -> Tree:
    """A copy of a configuration in plain dictionaries and lists, with its references resolved."""
    tree = _plain(settings, _Counter(), depth=0)
    assert isinstance(tree, dict)
    if not references.is_omegaconfs(settings):
        references.resolve(tree)
    return tree


def sections_of(tree: Tree) -> Sections:
    """The plain values of each mapping, by its dotted place. Names are in lower_snake_case, and numbers unquoted."""
    sections: Sections = {"": {}}
    for path, value in _leaves(tree, (), _Counter()):
        for depth in range(len(path)):
            section = sections.setdefault(".".join(path[:depth]), {})
        key = path[-1]
        if not holds_flags(value):
            value = config.literal(value)
        if fp8_names.is_related(key, value) and section.get(key, value) != value:
            raise ValueError(f"{'.'.join(path)} is given twice, with different values.")
        section[key] = value
    return sections


def holds_flags(value: object) -> bool:
    """Whether a value is a command with FP8 flags, as one string or as a list of words."""
    words = value if isinstance(value, list) else [value]
    return any(isinstance(word, str) and _FP8_FLAG.search(word) for word in words)


class _Counter:
    """Stops a walk over a configuration whose sections refer to each other without end."""

    def __init__(self) -> None:
        self._values = 0

    def visit(self, depth: int) -> None:
        self._values += 1
        if depth > MAX_NESTING or self._values > _MAX_VALUES:
            raise ValueError(f"The configuration is over the limit of {MAX_NESTING} levels or {_MAX_VALUES} values.")


def _plain(value: object, counter: _Counter, depth: int) -> object:
    counter.visit(depth)
    if references.is_omegaconfs(value):
        value = references.from_omegaconf(value)  # type: ignore[arg-type]
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        value = {"_target_": type(value).__name__} | fields
    if isinstance(value, Mapping):
        return {str(key): _plain(item, counter, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, counter, depth + 1) for item in value]
    return value


def _leaves(tree: Tree, path: Path, counter: _Counter) -> Iterator[tuple[Path, object]]:
    for key, wrapped in tree.items():
        here = (*path, *config.snake_case(key).split("."))
        counter.visit(len(here))
        value = _unwrapped(wrapped)
        if isinstance(value, list) and here != ("defaults",) and _holds_mappings(value, counter, len(here)):
            value = _as_tree(value)
        if isinstance(value, dict) and value:
            yield from _leaves(value, here, counter)
        else:
            yield here, value


def _unwrapped(value: object) -> object:
    """A single value that was stored as a mapping."""
    if isinstance(value, dict) and "value" in value and value.keys() <= {"value", "desc"}:  # by Weights & Biases
        value = value["value"]
    match value:
        case {"_target_": _, "_args_": [member]}:  # of an enumeration
            return member
    return value


def _holds_mappings(items: list[object], counter: _Counter, depth: int) -> bool:
    for item in items:
        counter.visit(depth)
        if isinstance(item, dict) and item:
            return True
        if isinstance(item, list) and _holds_mappings(item, counter, depth + 1):
            return True
    return False


def _as_tree(items: list[object]) -> Tree:
    """A list's items by their positions, but each setting that is listed as Kubernetes does it by its name."""
    tree: Tree = {}
    for position, item in enumerate(items):
        if isinstance(item, dict) and item.keys() == {"name", "value"}:
            tree[str(item["name"])] = item["value"]
        else:
            tree[str(position)] = item
    return tree
