"""NNX objects in captured calls.

`nnx.jit` takes its arguments apart and rebuilds them on every call. Here that happens only when they have changed;
otherwise a call reads and writes a list of variables that it already knows.
"""

import dataclasses
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jax_te.backend import packing
from jax_te.backend.nnx_internals import flatten, is_object, same_named_subclass
from jax_te.backend.nnx_packs import METADATA_SLOT, VALUE_SLOT, Pack, PackableVariable
from jax_te.backend.packing import Group
from jax_te.backend.tracing import is_tracing

_metadata = operator.methodcaller("get_metadata") if METADATA_SLOT is None else METADATA_SLOT.__get__


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _NewValues:
    """The outcome of a call that only assigned to variables."""

    values: list[Any]  # first, because outputs claim donated buffers in order, and each should get its own back
    result: Any
    indices: tuple[int | Group, ...] = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _NewGraph:
    """The outcome of a call that changed its objects' structure or bare arrays, or returned one of the objects."""

    state: nnx.State
    result: list[Any]  # its leaves, with None for those that are in the graph
    graphdef: nnx.GraphDef
    result_tree: Any = dataclasses.field(metadata={"static": True})


class Structure:
    """Everything static about a list of objects. It holds no arrays, and there is one instance for equal ones."""

    def __init__(self, graphdef: nnx.GraphDef, paths: list[Any], leaves: list[Any]) -> None:
        self.graphdef, self.paths = graphdef, paths
        self._shells = [
            jax.tree.structure(leaf, lambda node, leaf=leaf: node is not leaf or not _is_variable(leaf))  # type: ignore[misc]
            for leaf in leaves
        ]

    def run(self, fn: Callable[[list[Any]], object], values: Sequence[Any], groups: Sequence[Group]) -> "Outcome":
        """Inside a trace: call `fn` on new objects that hold `values`. Returns a pytree for `Binding.write`."""
        values = packing.unstack(values, groups)
        leaves = [jax.tree.unflatten(shell, [value]) for shell, value in zip(self._shells, values, strict=True)]
        with nnx.update_context(self):
            with nnx.merge_context(self, True) as merging:
                objects = merging.merge(self.graphdef, nnx.from_flat_state(zip(self.paths, leaves, strict=True)))
            before = _Graph.of(objects)
            old_values = [jax.tree.flatten(value) for value in values]
            result = fn(objects)

            result_leaves, result_tree = jax.tree.flatten(result, is_object)
            returned = list(filter(is_object, result_leaves))
            if before.is_like(_Graph.of(objects)) and before.is_apart_from(returned):
                new = packing.restack(_new_values(before.leaves, old_values), values, groups)
                return _NewValues(list(new.values()), result, tuple(new))
            if groups:
                raise packing.CannotPackError
            with nnx.split_context(self) as splitting:
                graphdef, state = splitting.split((objects, returned))
        return _NewGraph(state, [None if is_object(leaf) else leaf for leaf in result_leaves], graphdef, result_tree)


Outcome = _NewValues | _NewGraph


def replaced_inputs(outcome: Outcome) -> set[int] | None:
    """The positions of the values that a call gives anew; None for all. A pack counts as its first member."""
    if isinstance(outcome, _NewGraph):
        return None
    return {index[0] if isinstance(index, tuple) else index for index in outcome.indices}


class _Graph(NamedTuple):
    """The structure of some objects, the leaves of their state, and every object and variable in them."""

    graphdef: nnx.GraphDef
    leaves: list[Any]
    nodes: list[object]

    @classmethod
    def of(cls, objects: list[Any]) -> "_Graph":
        graphdef, _, leaves = flatten(objects)
        return cls(graphdef, leaves, [node for _, node in nnx.iter_graph(objects, graph=True) if is_object(node)])

    def is_like(self, other: "_Graph") -> bool:
        return self.graphdef == other.graphdef and _same(self.leaves + self.nodes, other.leaves + other.nodes)

    def is_apart_from(self, returned: Sequence[object]) -> bool:
        """Whether these are all new variables, which can be returned as plain pytrees."""
        known = set(map(id, self.nodes))
        return all(_is_variable(node) and id(node) not in known for node in returned)


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _new_values(leaves: list[Any], before: list[tuple[list[Any], jax.tree_util.PyTreeDef]]) -> dict[int, Any]:
    """The values that changed, by their position."""
    values = {}
    for index, (leaf, (old_arrays, old_tree)) in enumerate(zip(leaves, before, strict=True)):
        value = leaf.get_raw_value() if _is_variable(leaf) else leaf
        arrays, tree = jax.tree.flatten(value)
        if tree != old_tree or not _same(arrays, old_arrays):
            values[index] = value
    return values


def _is_plain(leaf: Any) -> bool:
    """Whether it is a variable whose value we may reach past Flax's methods."""
    methods = [getattr(type(leaf), name, None) for name in ("get_raw_value", "set_raw_value")]
    return VALUE_SLOT is not None and methods == [nnx.Variable.get_raw_value, nnx.Variable.set_raw_value]


def _quick_reader(leaf: Any) -> Callable[[], Any]:
    if _is_plain(leaf):
        return functools.partial(type(leaf)._raw_value.__get__, leaf)
    return leaf.get_raw_value if _is_variable(leaf) else lambda: leaf


def _quick_writer(leaf: Any) -> Any:
    """`set_raw_value` for use outside traces. Flax's check of the trace level would dominate a small step."""
    if _is_plain(leaf):
        return functools.partial(type(leaf)._raw_value.__set__, leaf)
    return getattr(leaf, "set_raw_value", None)


class Binding:
    """The link between live objects and a program's inputs and outputs.

    It refers to the objects' attributes but not to the objects, so that it does not keep them alive.
    """

    def __init__(self, objects: Sequence[Any], structure: Structure, leaves: list[Any]) -> None:
        self.structure = structure
        self._leaves = leaves
        self._readers = self._packed_readers = list(map(_quick_reader, leaves))
        self._writers = list(map(_quick_writer, leaves))
        self._packs: dict[Group, Pack] = {}
        # Objects that include bare variables are bound anew for each call, which would unpack them each time.
        may_pack = enumerate(() if any(map(_is_variable, objects)) else leaves)
        self.packable = [index for index, leaf in may_pack if _is_plain(leaf) and isinstance(leaf, PackableVariable)]
        self._variables = list(filter(_is_variable, leaves))
        self._metadata = [variable.get_metadata() for variable in self._variables]
        seen: set[int] = set()
        self._containers = [container for root in objects for container in _containers(root, seen)]
        self._lengths = list(map(len, self._containers))
        self._contents = list(itertools.chain.from_iterable(self._containers))

    def is_current(self) -> bool:
        """Whether the objects hold what they held, apart from their variables' values. Every call asks this."""
        return (
            list(map(len, self._containers)) == self._lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self._containers), self._contents))
            and list(map(_metadata, self._variables)) == self._metadata
        )

    def read(self) -> list[Any]:
        return list(map(operator.call, self._readers))

    def read_packed(self) -> tuple[list[Any], tuple[Group, ...]]:
        """The values and their groups, as the last call took them. They come one by one if a pack is out of date."""
        values = list(map(operator.call, self._packed_readers))
        for group, known in self._packs.items():
            if (pack := known if known.is_current else Pack.of([self._leaves[index] for index in group])) is None:
                return self.read(), ()
            self._packs[group], values[group[0]] = pack, pack.stack.array
        return values, tuple(self._packs)

    def pack(self, inputs: list[Any], shardings: dict[Group, Any]) -> list[Any]:
        """Stack these groups of `inputs`, which their variables then share. Returns the inputs in that form."""
        self._packs = {
            group: Pack([self._leaves[i] for i in group], [inputs[i] for i in group], sharding)
            for group, sharding in shardings.items()
        }
        members = set(itertools.chain(*shardings))  # NoneType() is the quickest way to None
        self._packed_readers = [types.NoneType if i in members else read for i, read in enumerate(self._readers)]
        return packing.packed(inputs, {group: pack.stack.array for group, pack in self._packs.items()})

    def write(self, objects: Sequence[Any], outcome: Outcome) -> object:
        if isinstance(outcome, _NewValues):
            traced = is_tracing()
            for index, value in zip(outcome.indices, outcome.values, strict=True):
                if isinstance(index, tuple):
                    self._packs[index].update(value)
                else:
                    (self._leaves[index].set_raw_value if traced else self._writers[index])(value)
            return outcome.result
        with nnx.update_context(self):
            with nnx.split_context(self) as splitting:
                splitting.split(list(objects))
            with nnx.merge_context(self, False) as merging:
                returned = iter(merging.merge(outcome.graphdef, outcome.state)[1])
        return outcome.result_tree.unflatten(next(returned) if leaf is None else leaf for leaf in outcome.result)


def _containers(node: object, seen: set[int]) -> Iterator[Collection[Any]]:
    """Live views of everything under `node` in which an entry can be replaced."""
    if id(node) in seen or _is_variable(node):
        return
    seen.add(id(node))
    if isinstance(node, list | tuple):
        children: Collection[Any] = node
    elif isinstance(node, dict):
        children = node.values()
    elif isinstance(node, nnx.Pytree) or not jax.tree_util.all_leaves([node]):
        children = getattr(node, "__dict__", {}).values()
    else:
        return
    if not isinstance(node, tuple):
        yield children
    for child in children:
        yield from _containers(child, seen)


class Binder:
    """Finds the `Binding` of a list of objects, and makes a new one only when they have changed."""

    def __init__(self) -> None:
        self._structures: list[Structure] = []
        self._bindings: dict[tuple[int, ...], tuple[Binding, list[weakref.ref]]] = {}

    def bind(self, objects: Sequence[Any]) -> Binding:
        key = tuple(map(id, objects))
        if key in self._bindings and self._bindings[key][0].is_current():
            return self._bindings[key][0]
        graphdef, paths, leaves = flatten(list(objects))
        # Searched, not hashed: as under nnx.jit, static attributes need only be comparable.
        structure = next((known for known in self._structures if known.graphdef == graphdef), None)
        if structure is None:
            self._structures.append(structure := Structure(graphdef, paths, leaves))
        binding = Binding(objects, structure, leaves)
        if not any(map(_is_variable, objects)):  # which have no weak references
            forget = functools.partial(self._bindings.pop, key)
            self._bindings[key] = binding, [weakref.ref(node, forget) for node in objects]
        return binding

    def clone(self, tree: Any) -> Any:
        return nnx.clone(tree, graph=True)

    def captured_module(self, module: Any, methods: dict[str, Any]) -> Any:
        """An instance of a subclass that shares the module's `__dict__`, and so its variables and their paths."""
        view: Any = object.__new__(same_named_subclass(type(module), methods))
        object.__setattr__(view, "__dict__", vars(module))
        return view
