"""The mesh axes of an enclosing `shard_map`, and the values that vary along them."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import jax

Tree = TypeVar("Tree")


def enclosing() -> tuple[Hashable, ...]:
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def untracked() -> tuple[Hashable, ...]:
    """The enclosing axes for which JAX inserts no sums, as under `pmap` or `check_vma=False`."""
    return tuple(axis for axis in enclosing() if not varying(jax.lax.axis_index(axis)))


def varying(tree: object) -> frozenset[Hashable]:
    """The axes along which any leaf differs between devices."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def vary(tree: Tree, axes: Iterable[Hashable]) -> Tree:
    """Mark every leaf as varying along `axes`. The transpose of that mark sums the leaf's gradient over them."""
    axes = frozenset(axes)

    def mark(leaf: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in enclosing() if axis in axes - varying(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree) if axes else tree


def alike(tree: Tree) -> Tree:
    """`tree`, with every leaf varying along each axis that any of them does."""
    return vary(tree, varying(tree))


def keeping_variance(kernel: Callable[..., Tree]) -> Callable[..., Tree]:
    """`kernel`, whose results JAX would take to be the same on every device."""
    return lambda *args: vary(kernel(*alike(args)), varying(args))
