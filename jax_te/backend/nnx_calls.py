"""Calling a function on copies of the NNX objects among its arguments, and carrying its changes back."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jax_te.backend.nnx_internals import is_object

Path = tuple[Any, ...]  # NNX's keys, which are attributes' names and positions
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
        self._graphdef, state = nnx.split(self._objects, graph=True)
        entries = _entries(state)
        self._paths = list(entries)
        self._leaves, self._structure = jax.tree.flatten_with_path(list(entries.values()))

    def leaves(self) -> Iterator[tuple[int, Path, object]]:
        """Each array, after the position of its object and the path of its variable in there."""
        for keys, leaf in self._leaves:
            position, *path = self._paths[keys[0].idx]
            yield position, tuple(path), leaf

    def copies(self, leaves: Sequence[object]) -> dict[int, object]:
        """New objects around these arrays, which `changes` will look at."""
        entries = dict(zip(self._paths, jax.tree.unflatten(self._structure, leaves), strict=True))
        self._copies = nnx.merge(self._graphdef, nnx.from_flat_state(entries), copy=True)
        self._arrays_before = {path: jax.tree.leaves(entry) for path, entry in entries.items()}
        self._attributes_before = {path: (node, dict(vars(node))) for path, node in _with_attributes(self._copies)}
        return self._copies

    def changes(self) -> Changes:
        entries = {
            path: entry
            for path, entry in _entries(nnx.state(self._copies, graph=True)).items()
            if not _are_same(jax.tree.leaves(entry), self._arrays_before.get(path))
        }
        attributes = tuple(
            ((*path, name), value)
            for path, (node, before) in self._attributes_before.items()
            for name, value in vars(node).items()
            if value is not before.get(name, _ABSENT) and not name.startswith("_pytree__") and _is_plain(value)
        )
        return Changes(list(entries.values()), tuple(entries), attributes)

    def update(self, changes: Changes) -> None:
        if changes.attributes:
            originals = dict(_with_attributes(self._objects))
            for (*path, name), value in changes.attributes:
                owner = originals[tuple(path)]
                if value != vars(owner).get(str(name), _ABSENT):  # a transformation inside the call assigns them all
                    setattr(owner, str(name), value)
        if changes.paths:
            nnx.update(self._objects, nnx.from_flat_state(dict(zip(changes.paths, changes.entries, strict=True))))


def _entries(state: nnx.State) -> dict[Path, Any]:
    return dict(nnx.to_flat_state(state))


def _with_attributes(tree: object) -> Iterator[tuple[Path, nnx.Pytree]]:
    return ((path, node) for path, node in nnx.iter_graph(tree, graph=True) if isinstance(node, nnx.Pytree))


def _are_same(these: Sequence[object], those: Sequence[object] | None) -> bool:
    return those is not None and list(map(id, these)) == list(map(id, those))


def _is_plain(value: object) -> bool:
    """Whether it holds only numbers, flags and text, and so nothing that belongs to a trace."""
    return all(isinstance(leaf, int | float | str) for leaf in jax.tree.leaves(value, is_leaf=is_object))
