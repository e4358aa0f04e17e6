"""Calling a function on copies of the NNX objects among its arguments, and carrying its changes back."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jax_te.backend.nnx_internals import Path, contents, flatten, is_object, nodes_of

_ABSENT = object()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Changes:
    """What a call did to the copies.

    Attributes:
      entries, paths: The variables and bare arrays that are new or have new values, and where they lie.
      attributes: The plain Python values that were assigned, by the path of their attribute.
    """

    entries: list[Any]
    paths: tuple[Path, ...] = dataclasses.field(metadata={"static": True})
    attributes: tuple[tuple[Path, object], ...] = dataclasses.field(metadata={"static": True})


class Objects:
    """NNX objects by their position. An inner trace may change only objects that were made inside it."""

    def __init__(self, objects: Mapping[int, object]) -> None:
        self._objects = dict(objects)
        self._graphdef, self._paths, entries = flatten(self._objects)
        self._leaves, self._structure = jax.tree.flatten_with_path(entries)

    def leaves(self) -> Iterator[tuple[int, Path, object]]:
        """Each array, after the position of its object and the path of its variable in there."""
        for keys, leaf in self._leaves:
            position, *path = self._paths[keys[0].idx]
            yield position, tuple(path), leaf

    def copies(self, leaves: Sequence[object]) -> dict[int, object]:
        """New objects around these arrays, which `changes` will look at."""
        self._entries = jax.tree.unflatten(self._structure, leaves)  # new variables, which the copies take as they are
        self._copies = nnx.merge(self._graphdef, list(self._entries))
        self._arrays_before = dict(zip(self._paths, map(jax.tree.leaves, self._entries), strict=True))
        self._nodes_before = [(path, node, dict(contents(node))) for path, node in nodes_of(self._copies, object)]
        return self._copies

    def changes(self) -> Changes:
        touched = [(path, node, before) for path, node, before in self._nodes_before if not _holds(node, before)]
        paths, entries = flatten(self._copies)[1:] if touched else (self._paths, self._entries)
        changed = {
            path: entry
            for path, entry in zip(paths, entries, strict=True)
            if not _are_same(jax.tree.leaves(entry), self._arrays_before.get(path))
        }
        attributes = tuple(
            ((*path, name), value)
            for path, node, before in touched
            if isinstance(node, nnx.Pytree)
            for name, value in vars(node).items()
            if value is not before.get(name, _ABSENT) and not name.startswith("_pytree__") and _is_plain(value)
        )
        return Changes(list(changed.values()), tuple(changed), attributes)

    def update(self, changes: Changes) -> None:
        if changes.attributes:
            originals = dict(nodes_of(self._objects, nnx.Pytree))
            for (*path, name), value in changes.attributes:
                owner = originals[tuple(path)]
                if value != vars(owner).get(str(name), _ABSENT):  # a transformation inside the call assigns them all
                    setattr(owner, str(name), value)
        if changes.paths:
            nnx.update(self._objects, nnx.from_flat_state(dict(zip(changes.paths, changes.entries, strict=True))))


def _holds(node: object, before: Mapping[Any, object]) -> bool:
    """Whether an object or a container still holds just what it held."""
    now = contents(node)
    return now.keys() == before.keys() and all(now[key] is child for key, child in before.items())


def _are_same(these: Sequence[object], those: Sequence[object] | None) -> bool:
    return those is not None and list(map(id, these)) == list(map(id, those))


def _is_plain(value: object) -> bool:
    """Whether it holds only numbers, flags and text, and so nothing that belongs to a trace."""
    return all(isinstance(leaf, int | float | str) for leaf in jax.tree.leaves(value, is_leaf=is_object))
