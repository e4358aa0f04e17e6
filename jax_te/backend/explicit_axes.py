"""Products under explicit meshes, where an array's type carries its sharding."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def in_use() -> bool:
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def spec_of(x: Any) -> PartitionSpec:
    """That of an array, or of an FP8 tensor's data."""
    return jax.typeof(jax.tree.leaves(x)[0]).sharding.spec


def product_spec(x: jax.Array, weight: Any) -> PartitionSpec | None:
    """The sharding of `x @ weight`: rows as in `x`, and columns as in the weight where the rows leave the axes free."""
    if not in_use():
        return None

    def names(entry: Any) -> tuple[Any, ...]:
        return entry if isinstance(entry, tuple) else () if entry is None else (entry,)

    rows = spec_of(x)[:-1]
    taken = {name for entry in rows for name in names(entry)}
    return PartitionSpec(*rows, tuple(name for name in names(spec_of(weight)[-1]) if name not in taken) or None)


def placed(tree: Any, specs: Any) -> Any:
    """The arrays with these shardings, whether the mesh's axes are explicit or automatic."""
    return (jax.sharding.reshard if in_use() else jax.lax.with_sharding_constraint)(tree, specs)


def run_automatically(fn: Callable[..., Any], out_specs: Any, *args: Any) -> Any:
    """Leave the layouts inside `fn` to the compiler: quantization reshapes and transposes in ways that types forbid."""
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.auto_axes(fn, axes=axes, out_sharding=out_specs)(*args) if axes else fn(*args)
