"""What Flax NNX does not export, and its classes' own ways."""

import functools
import types
from collections.abc import Mapping
from typing import Any, TypeVar

from flax import nnx
from flax.nnx import graphlib
from flax.nnx.nn.dtypes import promote_dtype as default_promotion

__all__ = ["Path", "contents", "default_promotion", "flatten", "is_object", "nodes_of", "same_named_subclass"]

Node = TypeVar("Node")
Path = tuple[Any, ...]  # NNX's keys, which are attributes' names and positions


def is_object(node: object) -> bool:
    """Whether it is a module, another NNX object or a variable."""
    return _is_object_type(type(node))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)  # Flax's metaclasses make the test slow, and a call makes it for every array
def _is_object_type(cls: type) -> bool:
    return issubclass(cls, (nnx.Pytree, nnx.Variable))


def nodes_of(tree: object, kind: type[Node]) -> list[tuple[Path, Node]]:
    """The objects, containers or variables of this kind that `nnx.iter_graph` gives, in its order.

    It is several times quicker, because it passes over all else. Only a `kind` of variable finds variables.
    """
    found: list[tuple[Path, Node]] = []
    _collect((), tree, kind, set(), found)
    return found


def _collect(path: Path, node: object, kind: type[Node], seen: set[int], found: list[tuple[Path, Node]]) -> None:
    seen.add(id(node))
    if _holds_others(type(node)) and _worth_a_visit(contents(node), kind):  # type: ignore[arg-type]
        for key, child in _worth_a_visit(_children(node), kind):
            if id(child) not in seen:
                _collect((*path, key), child, kind, seen, found)
    if isinstance(node, kind):
        found.append((path, node))


def _worth_a_visit(children: Mapping[Any, object], kind: type) -> list[tuple[Any, object]]:
    """Flax's own notes on an object are not."""
    wanted = [(key, child) for key, child in children.items() if _may_lead_to(kind, type(child))]  # type: ignore[arg-type]
    return [(key, child) for key, child in wanted if not str(key).startswith("_pytree__")]


@functools.lru_cache(maxsize=4096)
def _may_lead_to(kind: type, cls: type) -> bool:
    return _holds_others(cls) or (issubclass(kind, nnx.Variable) and issubclass(cls, kind))


@functools.lru_cache(maxsize=1024)
def _holds_others(cls: type) -> bool:
    return not issubclass(cls, (nnx.Variable, types.NoneType)) and graphlib.get_node_impl_for_type(cls) is not None


def _children(node: object) -> Mapping[Any, object]:
    """By their keys in a path, and in Flax's order."""
    implementation = graphlib.get_node_impl(node)
    assert implementation is not None
    return implementation.node_dict(node)


def contents(node: object) -> Mapping[Any, object]:
    """The attributes of an object, or the entries of a container."""
    return vars(node) if isinstance(node, nnx.Pytree) else _children(node)


def flatten(tree: object) -> tuple[nnx.GraphDef, list[Path], list[Any]]:
    """The graph, and the paths and leaves of its state: the variables themselves, and bare data.

    `nnx.merge` takes such a list of leaves.
    """
    graphdef, state = graphlib.flatten(tree, graph=True)
    return graphdef, list(state.paths), list(state.leaves)


def same_named_subclass(base: type, body: Mapping[str, object]) -> type:
    """A subclass with these attributes that has the name of `base`, and is a pytree if that is one."""
    options = {"pytree": getattr(base, "_pytree__is_pytree", True)}
    attributes = {"__module__": base.__module__, "__doc__": base.__doc__, **body}
    return types.new_class(base.__name__, (base,), options, lambda namespace: namespace.update(attributes))
