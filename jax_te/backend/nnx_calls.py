"""Calling a function on copies of the NNX objects among its arguments, and carrying their updates back."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

Entries = dict[tuple[Any, ...], Any]


def is_object(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _entries(state: nnx.State) -> Entries:
    return dict(nnx.to_flat_state(state))


class Objects:
    """NNX objects by their position. An inner trace may change only objects that were made inside it."""

    def __init__(self, objects: dict[int, Any]) -> None:
        self._objects = objects
        self._graphdef, state = nnx.split(objects, graph=True)
        entries = _entries(state)
        self._paths = list(entries)
        self._leaves, self._structure = jax.tree.flatten_with_path(list(entries.values()))

    def leaves(self) -> Iterator[tuple[int, tuple[Any, ...], Any]]:
        """Each array, after the position of its object and the path of its variable in there."""
        for keys, leaf in self._leaves:
            position, *path = self._paths[keys[0].idx]
            yield position, tuple(path), leaf

    def copies(self, leaves: list[Any]) -> dict[int, Any]:
        """New objects around these arrays."""
        entries = zip(self._paths, jax.tree.unflatten(self._structure, leaves), strict=True)
        return nnx.merge(self._graphdef, nnx.from_flat_state(dict(entries)), copy=True)

    def changes(self, copies: dict[int, Any], leaves: list[Any]) -> tuple[list[tuple[Any, ...]], list[Any]]:
        """The paths and the entries of what no longer holds the arrays that `copies` was given."""
        before: Entries = {path: [] for path in self._paths}
        for (keys, _), leaf in zip(self._leaves, leaves, strict=True):
            before[self._paths[keys[0].idx]].append(id(leaf))
        after = _entries(nnx.state(copies, graph=True))
        changed = [path for path, entry in after.items() if before.get(path) != list(map(id, jax.tree.leaves(entry)))]
        return changed, [after[path] for path in changed]

    def update(self, paths: list[tuple[Any, ...]], entries: list[Any]) -> None:
        if paths:
            nnx.update(self._objects, nnx.from_flat_state(dict(zip(paths, entries, strict=True))))
