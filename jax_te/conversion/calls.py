"""Tracing one call of a function over the weights among its arguments."""

import contextlib
import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jax_te.backend.equations import Program
from jax_te.conversion import layer_calls, routers
from jax_te.conversion.holders import FIRST, Holders, Place
from jax_te.conversion.origins import Argument, Data, Origin, Weight, is_matrix
from jax_te.conversion.survey import Site, sites_of
from jax_te.kernels.table import REFERENCE, implementation
from jax_te.training import loss_calls

if TYPE_CHECKING:
    from jax_te.backend.nnx_calls import Changes, Objects

_PLAIN = (int, float, str, enum.Enum)
_TRACED = object()  # holds the place of a result that the program computes


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """A call as a program. Whatever is no weight is closed over, so Python may still branch on it.

    Attributes:
      program: The closed jaxpr.
      inputs: The arrays that it takes.
      origins: What each of them is.
      finish: From the program's results to the call's. It also updates the NNX objects among the arguments.
      is_faithful: False if the program cannot stand for the call. That wrote into a list or a dict among its
        arguments, of which it had a copy, or returned an object that may hide values of the trace.
    """

    program: Program
    inputs: Sequence[jax.Array]
    origins: Sequence[Origin]
    finish: Callable[[Sequence[jax.Array]], Any]
    is_faithful: bool

    @property
    def weights(self) -> dict[str, jax.Array]:
        pairs = zip(self.origins, self.inputs, strict=True)
        return {origin.paths[0]: array for origin, array in pairs if isinstance(origin, Weight)}

    @functools.cached_property
    def sites(self) -> list[Site]:
        return sites_of(self.program, self.origins)

    @functools.cached_property
    def routers(self) -> routers.Routers:
        return routers.find(self.program)


def trace(
    fn: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    weights: Container[str] | None = None,
    *,
    holders: Holders = FIRST,
    for_coverage: bool = False,
    defers_layers: bool = False,
) -> TracedCall:
    """Trace `fn(*args, **kwargs)`. Shapes may stand for arrays.

    Args:
      fn, args, kwargs: The call.
      weights: The paths of the weights to follow, if not all.
      holders: The arguments that hold them.
      for_coverage: The program is only read, not converted. So the matrices in the other arguments are followed too,
        which may be weights in the wrong place. And references stand for our kernels, which would hide an adapter's
        products.
      defers_layers: Only a `Rewriter` will run the program, so the products of converted layers may be stand-ins.
    """
    call = _Call(fn, args, kwargs, holders)
    origins: dict[int, Origin] = {}
    for index, leaf in enumerate(call.leaves):
        if leaf.is_in_holder and _may_be_weight(leaf.value) and (weights is None or leaf.path in weights):
            origins[index] = Weight((leaf.path,))
        elif for_coverage and _may_be_weight(leaf.value) and _is_float_matrix(leaf.value):
            origins[index] = Argument(leaf.path, holders.reason_for_others())
        elif isinstance(leaf.value, jax.ShapeDtypeStruct):
            origins[index] = Data.INPUT

    def run(*inputs: jax.Array) -> list[jax.Array]:
        with layer_calls.deferring() if defers_layers else contextlib.nullcontext():
            return call.run(dict(zip(origins, inputs, strict=True)))

    inputs = [call.leaves[index].value for index in origins]
    with implementation(cast=REFERENCE, matmul=REFERENCE) if for_coverage else loss_calls.marking():
        program = jax.make_jaxpr(run)(*inputs)
    return TracedCall(program, inputs, list(origins.values()), call.finish, call.is_faithful)


@dataclasses.dataclass(frozen=True)
class _Leaf:
    """A value among the arguments, with its dotted path. Outside the holders of weights, that starts with its place."""

    value: Any
    path: str
    is_in_holder: bool


class _Call:
    """A call whose arguments are taken apart into `leaves`: those of pytrees, and then those in NNX objects."""

    def __init__(
        self, fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], holders: Holders
    ) -> None:
        self._fn = fn
        nodes, self._structure = jax.tree.flatten((tuple(args), dict(kwargs)), is_leaf=_is_object)
        arguments: list[tuple[Place, object]] = [*enumerate(args), *sorted(kwargs.items())]
        paths = _paths_by_place(dict(arguments), holders)
        placed = [(path, place in holders.prefixes) for place, _ in arguments for path in paths[place]]
        outer = [_Leaf(node, *path_and_flag) for node, path_and_flag in zip(nodes, placed, strict=True)]
        self._objects = _objects_among(nodes)
        self._outer_count = len(outer)
        self.is_faithful = True
        self.leaves = list(outer)
        for position, keys, value in self._objects.leaves() if self._objects else ():
            owner = outer[position]
            path = ".".join(filter(None, (owner.path, *map(str, keys))))
            self.leaves.append(_Leaf(value, path, owner.is_in_holder))

    def run(self, tracers: Mapping[int, jax.Array]) -> list[jax.Array]:
        """Make the call with these leaves replaced, and on copies of the objects. Returns its traced results."""
        values = [tracers.get(index, leaf.value) for index, leaf in enumerate(self.leaves)]
        outer, held = values[: self._outer_count], values[self._outer_count :]
        copies = self._objects.copies(held) if self._objects else {}
        given = [copies.get(index, value) for index, value in enumerate(outer)]
        args, kwargs = jax.tree.unflatten(self._structure, given)
        result = self._fn(*args, **kwargs)
        after, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_object)
        keeps_containers = (structure, list(map(id, after))) == (self._structure, list(map(id, given)))
        self.is_faithful = keeps_containers and holds_only_data(result)
        changes = self._objects.changes() if self._objects else None
        leaves, self._result_structure = jax.tree.flatten((result, changes))
        self._results = [_TRACED if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    def finish(self, arrays: Sequence[jax.Array]) -> object:
        """The call's result, given the values of what `run` returned. The objects get their copies' changes."""
        remaining = map(jnp.asarray, arrays)
        leaves = [next(remaining) if leaf is _TRACED else leaf for leaf in self._results]
        changes: Changes
        result, changes = jax.tree.unflatten(self._result_structure, leaves)
        if self._objects:
            self._objects.update(changes)
        return result


def holds_only_data(arguments: object) -> bool:
    """False if there is an object that a trace cannot copy, and in which it might leave values of its own."""
    leaves = jax.tree.leaves(arguments, is_leaf=_is_object)
    return all(isinstance(leaf, _PLAIN) or hasattr(leaf, "dtype") or _is_object(leaf) for leaf in leaves)


def _is_object(node: object) -> bool:
    if "flax.nnx" not in sys.modules:  # then there can be none of its objects, and Flax need not be imported
        return False
    from jax_te.backend.nnx_internals import is_object

    return is_object(node)


def _objects_among(nodes: Sequence[object]) -> "Objects | None":
    found = {index: node for index, node in enumerate(nodes) if _is_object(node)}
    if not found:
        return None
    from jax_te.backend.nnx_calls import Objects

    return Objects(found)


def _paths_by_place(arguments: Mapping[Place, object], holders: Holders) -> dict[Place, list[str]]:
    paths = {}
    for place, argument in arguments.items():
        prefix = holders.prefixes.get(place, place if isinstance(place, str) else f"args[{place}]")
        paths[place] = _paths({prefix: argument} if prefix else argument)
    if holders.names is None:
        return paths
    count = sum(len(paths[place]) for place in holders.prefixes)
    if count != len(holders.names):
        raise ValueError(f"names= has {len(holders.names)} names, but the weights are {count} arrays. Name each one.")
    names = iter(holders.names)
    return paths | {place: [next(names) for _ in paths[place]] for place in holders.prefixes}


def _paths(tree: object) -> list[str]:
    """The dotted path of each leaf or NNX object. Linen's boxes for sharding add nothing to it."""
    keyed = jax.tree.leaves_with_path(tree, is_leaf=lambda node: _is_object(node) or hasattr(type(node), "unbox"))
    return [
        jax.tree_util.keystr(keys, simple=True, separator=".")
        for keys, node in keyed
        for _ in jax.tree.leaves(node, is_leaf=_is_object)
    ]


def _may_be_weight(leaf: object) -> bool:
    """Integer matrices may be quantized weights. Other integers may steer Python, and are left concrete."""
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")) or isinstance(leaf, type) or _is_object(leaf):
        return False
    return jnp.issubdtype(leaf.dtype, jnp.inexact) or (jnp.issubdtype(leaf.dtype, jnp.integer) and len(leaf.shape) > 1)


def _is_float_matrix(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating) and is_matrix(array.shape)
