"""Where each array of an NNX object lies in a stored run."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping

import jax
from flax import nnx

from jax_te.checkpoints.stored_format import TreePath
from jax_te.nnx.scaling import Fp8State, dotted

Arrays = dict[TreePath, jax.Array]  # which may be abstract


def scaling_path(name: str, path: Iterable[Hashable]) -> TreePath:
    """That of a `Scaling`. A converted Flax layer stores its state under the same name as one of ours."""
    *parents, holder = name, *map(str, path)
    return (*parents, "scaling" if holder in ("dot_general", "einsum_op") else holder)


def map_arrays(fn: Callable[[TreePath, jax.Array], jax.Array], name: str, state: nnx.State) -> nnx.State:
    """A copy of `state`, which is stored as `name`, with `fn(stored path, array)` for each array."""

    def on_entry(path: tuple[Hashable, ...], entry: nnx.Variable | jax.Array) -> nnx.Variable | jax.Array:
        prefix = (name, *map(str, path))
        if isinstance(entry, Fp8State):
            prefix = (*scaling_path(name, path[:-1]), str(path[-1]))

        def on_array(keys: jax.tree_util.KeyPath, array: jax.Array) -> jax.Array:
            if isinstance(entry, nnx.Variable):
                keys = keys[1:]  # the first is the variable's own "value"
            return fn((*prefix, *(jax.tree_util.keystr((key,), simple=True) for key in keys)), array)

        return jax.tree.map_with_path(on_array, entry)

    return nnx.map_state(on_entry, state)


def arrays_of(states: Mapping[str, nnx.State]) -> Arrays:
    arrays: Arrays = {}

    def collect(path: TreePath, array: jax.Array) -> jax.Array:
        if path in arrays:
            raise ValueError(f"Two variables would be stored as {dotted(path)}. Rename one.")
        if math.prod(getattr(array, "shape", ())):  # Orbax refuses empty arrays, and there is nothing to lose
            arrays[path] = array
        return array

    for name, state in states.items():
        map_arrays(collect, name, state)
    return arrays
