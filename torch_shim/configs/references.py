"""A configuration's references to its own values, such as `${model.fp8}`, resolved by OmegaConf.

A resolver, such as `${oc.env:NAME}`, is never called: it would read this process, and not the run. A reference that
needs one, or that leads nowhere, stays as its text.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch_shim.errors import MAX_NESTING

if TYPE_CHECKING:
    from omegaconf import Container
    from omegaconf.base import Box

Tree = dict[str, object]  # its values are trees, lists and plain values
Key = str | int

_CALLS_A_RESOLVER = re.compile(r"\$\{[^}]*:|\$\{[^}]*\$\{.*:.*\}", re.DOTALL)
_UNRESOLVED = "${_not_resolved_}"  # an error in whatever refers to it
_MAX_REFERENCES = 5_000
_MAX_RESOLVED_LENGTH = 100_000


@dataclass(frozen=True)
class _Reference:
    """A text with references, and where it stands: in our tree, and in OmegaConf's copy of that tree."""

    text: str
    key: Key
    holder: Tree | list[object]
    node: Container


def is_unresolved(value: object) -> bool:
    """Whether a value still holds a reference, or is OmegaConf's mark for a value that is yet to be given."""
    if isinstance(value, list):
        return any(map(is_unresolved, value))
    return isinstance(value, str) and ("${" in value or value == "???")


def is_omegaconfs(value: object) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and omegaconf.OmegaConf.is_config(value)


def from_omegaconf(section: Container) -> object:
    """The resolved values of one of OmegaConf's objects. Reading them from the object would call its resolvers."""
    from omegaconf import OmegaConf

    path = []
    root: Box = section
    while (parent := root._get_parent()) is not None:  # OmegaConf has no public way to the root of a section
        path.append(root._key())
        root = parent
    value = OmegaConf.to_container(root, resolve=False, enum_to_str=True)
    if isinstance(value, dict):
        resolve(value)  # type: ignore[arg-type]
    for key in reversed(path):
        value = value[key]  # type: ignore[index]
    return value


def resolve(tree: Tree) -> None:
    """Put its value in place of each reference in the tree that can be resolved."""
    if not any("${" in text for text in _texts(tree)):
        return
    from omegaconf import OmegaConf  # slow to import, and few configurations need it

    root = OmegaConf.create(_masked(tree))  # type: ignore[call-overload]
    originals: dict[int, object] = {}
    waiting = [each for each in _references(tree, root, originals) if not _CALLS_A_RESOLVER.search(each.text)]
    if len(waiting) > _MAX_REFERENCES:
        raise ValueError(f"The configuration is over the limit of {_MAX_REFERENCES} references.")
    # One reference at a time is unmasked, and then replaced by its value. OmegaConf keeps no results, so it would
    # take exponential time over references that each refer to the next one twice.
    for _ in range(MAX_NESTING):
        left = [reference for reference in waiting if not _resolve_one(reference, originals)]
        if len(left) == len(waiting):
            return
        waiting = left[::-1]  # a chain of references may run in either direction


def _resolve_one(reference: _Reference, originals: dict[int, object]) -> bool:
    """Resolve a reference, if all that it refers to is resolved already. Returns whether it was."""
    from omegaconf.errors import OmegaConfBaseException

    node = reference.node
    key = reference.key
    try:
        node[key] = reference.text
        value = node[key]
    except OmegaConfBaseException:
        value = _UNRESOLVED
    if isinstance(value, str) and ("${" in value or len(value) > _MAX_RESOLVED_LENGTH):
        node[key] = _UNRESOLVED
        return False
    if is_omegaconfs(value):  # a whole section, to which the copy goes on referring
        value = originals[id(value)]
    else:
        node[key] = value
    reference.holder[key] = value  # type: ignore[index]
    return True


def _items(branch: object) -> list[tuple[Key, object]]:
    if isinstance(branch, dict):
        return list(branch.items())
    return list(enumerate(branch)) if isinstance(branch, list) else []


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for _, item in _items(value):
        yield from _texts(item)


def _masked(value: object) -> object:
    """A copy for OmegaConf, in which no reference can be resolved yet."""
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    if isinstance(value, str) and "${" in value:
        return _UNRESOLVED
    return value if isinstance(value, str | int | float | None) else _UNRESOLVED


def _references(holder: Tree | list[object], node: Container, originals: dict[int, object]) -> Iterator[_Reference]:
    """The references under `holder`. `originals` gets our section for the `id` of each of OmegaConf's."""
    originals[id(node)] = holder
    for key, item in _items(holder):
        if isinstance(item, dict | list):
            yield from _references(item, node[key], originals)
        elif isinstance(item, str) and "${" in item:
            yield _Reference(item, key, holder, node)
