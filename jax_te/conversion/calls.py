"""Tracing one call of a function over the weights in its first argument."""

import dataclasses
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.conversion.origins import Data, Origin, Weight

_TRACED = object()


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """A call as a program. Whatever is no weight is closed over, so Python may still branch on it.

    Attributes:
      program: The closed jaxpr.
      inputs: The arrays that it takes.
      origins: What each of them is.
      finish: From the program's results to the call's. It also updates the NNX objects among the arguments.
    """

    program: Any
    inputs: Sequence[Any]
    origins: Sequence[Origin]
    finish: Callable[[Sequence[Any]], Any]

    @property
    def weights(self) -> dict[str, Any]:
        pairs = zip(self.origins, self.inputs, strict=True)
        return {origin.paths[0]: array for origin, array in pairs if isinstance(origin, Weight)}


def trace(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], weights: Container[str] | None = None
) -> TracedCall:
    """Trace `fn(*args, **kwargs)`, over all `weights` or those of these paths. Shapes may stand for arrays."""
    is_object: Callable[[Any], bool] = lambda node: False  # noqa: E731
    if "flax.nnx" in sys.modules:  # otherwise there can be none of its objects, and Flax need not be imported
        from jax_te.backend.nnx_calls import Objects, is_object

    nodes, structure = jax.tree.flatten((tuple(args), dict(kwargs)), is_leaf=is_object)
    paths = _paths(args[0], is_object) if args else []
    paths += [None] * (len(nodes) - len(paths))
    found = {index: node for index, node in enumerate(nodes) if is_object(node)}
    objects, leaves = Objects(found) if found else None, list(nodes)
    for position, keys, leaf in objects.leaves() if objects else ():
        prefix = paths[position]
        paths.append(None if prefix is None else ".".join(filter(None, (prefix, *map(str, keys)))))
        leaves.append(leaf)
    origins: dict[int, Origin] = {}
    for index, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
        if path is not None and index not in found and _may_be_weight(leaf) and (weights is None or path in weights):
            origins[index] = Weight((path,))
        elif isinstance(leaf, jax.ShapeDtypeStruct):
            origins[index] = Data.INPUT
    outcome: dict[str, Any] = {}

    def flat(*inputs: Any) -> list[Any]:
        traced = dict(zip(origins, inputs, strict=True))
        values = [traced.get(index, leaf) for index, leaf in enumerate(leaves)]
        held = values[len(nodes) :]
        copies = objects.copies(held) if objects else {}
        args, kwargs = jax.tree.unflatten(structure, [copies.get(i, values[i]) for i in range(len(nodes))])
        result = fn(*args, **kwargs)
        outcome["changed"], entries = objects.changes(copies, held) if objects else ([], [])
        outcome["leaves"], outcome["structure"] = jax.tree.flatten((result, entries))
        results = [leaf for leaf in outcome["leaves"] if isinstance(leaf, jax.core.Tracer)]
        outcome["leaves"] = [_TRACED if isinstance(leaf, jax.core.Tracer) else leaf for leaf in outcome["leaves"]]
        return results

    def finish(results: Sequence[Any]) -> Any:
        arrays = map(jnp.asarray, results)
        made = [next(arrays) if leaf is _TRACED else leaf for leaf in outcome["leaves"]]
        result, entries = jax.tree.unflatten(outcome["structure"], made)
        if objects:
            objects.update(outcome["changed"], entries)
        return result

    inputs = [leaves[index] for index in origins]
    return TracedCall(jax.make_jaxpr(flat)(*inputs), inputs, list(origins.values()), finish)


def _paths(tree: Any, is_object: Callable[[Any], bool]) -> list[str | None]:
    """The dotted path of each leaf or NNX object. Linen's boxes for sharding add nothing to it."""
    keyed = jax.tree.leaves_with_path(tree, is_leaf=lambda node: is_object(node) or hasattr(type(node), "unbox"))
    return [
        jax.tree_util.keystr(keys, simple=True, separator=".")
        for keys, node in keyed
        for _ in jax.tree.leaves(node, is_leaf=is_object)
    ]


def _may_be_weight(leaf: Any) -> bool:
    """Integer matrices may be quantized weights. Other integers may steer Python, and are left concrete."""
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")) or isinstance(leaf, type):
        return False
    return jnp.issubdtype(leaf.dtype, jnp.inexact) or (jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.ndim > 1)
