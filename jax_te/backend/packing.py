"""Which inputs of a program travel as one stacked array. It stands in the place of the first, and None in the rest."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Group = tuple[int, ...]  # positions among a program's inputs


class CannotPackError(Exception):
    """The function changes its objects' structure, or the type of a packed value."""


def _shape(value: Any) -> tuple[int, ...] | None:
    """That of a plain float32 array, or else None."""
    if not isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct) or isinstance(value, jax.Ref):
        return None
    aval = jax.typeof(value)
    return aval.shape if aval.dtype == jnp.float32 and not aval.weak_type and not any(aval.sharding.spec) else None


def replicated(sharding: Any) -> Any:
    """`sharding` for arrays of any rank, or None unless each of its devices is ours and holds the whole array."""
    if not (
        sharding.is_fully_replicated and sharding.is_fully_addressable and sharding.memory_kind in ("device", None)
    ):
        return None
    return sharding.update(spec=jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding


def plan(candidates: Iterable[int], inputs: Sequence[Any], is_donated: Sequence[bool]) -> dict[Group, Any]:
    """The groups of like inputs, each with the type of its stack."""
    alike, stacks = defaultdict(list), {}
    for index in candidates:
        if not isinstance(inputs[index], jax.core.Tracer) and (shape := _shape(inputs[index])) is not None:
            alike[shape, is_donated[index]].append(index)
    for (shape, _), group in alike.items():
        fixed = [getattr(inputs[i], "sharding", None) for i in group if getattr(inputs[i], "committed", True)]
        places = set(map(replicated, filter(None, fixed)))
        if len(group) > 1 and len(places) <= 1 and None not in places:
            place = next(iter(places), None)
            stacks[tuple(group)] = jax.ShapeDtypeStruct((len(group), *shape), jnp.float32, sharding=place)
    return stacks


def packed(inputs: Sequence[Any], stacks: dict[Group, Any]) -> list[Any]:
    changes = {index: stack if index == group[0] else None for group, stack in stacks.items() for index in group}
    return [changes.get(index, value) for index, value in enumerate(inputs)]


def unstack(inputs: Sequence[Any], groups: Iterable[Group]) -> list[Any]:
    rows = {index: row for group in groups for index, row in zip(group, jnp.unstack(inputs[group[0]]), strict=True)}
    return [rows.get(index, value) for index, value in enumerate(inputs)]


def restack(new: dict[int, Any], old: Sequence[Any], groups: Iterable[Group]) -> dict[int | Group, Any]:
    """The `new` values by position, with one stack for each group that has any. They keep the inputs' order."""
    outputs: dict[int, tuple[int | Group, Any]] = {index: (index, value) for index, value in new.items()}
    for group in filter(lambda group: not new.keys().isdisjoint(group), groups):
        rows = [outputs.pop(index, (index, old[index]))[1] for index in group]
        if set(map(_shape, rows)) != {old[group[0]].shape}:
            raise CannotPackError
        outputs[group[0]] = group, jnp.stack(rows)
    return dict(outputs[index] for index in sorted(outputs))


# Executables, unlike `jit`, give arrays inside any trace or mesh, and compile no more for a checkpoint's arrays.
@functools.cache
def stacker(count: int, shape: tuple[int, ...], sharding: Any) -> jax.stages.Compiled:
    rows = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)] * count
    return jax.jit(jnp.stack, out_shardings=sharding).lower(rows).compile()


@functools.cache
def unstacker(shape: tuple[int, ...], sharding: Any, committed: bool) -> jax.stages.Compiled:
    stack = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding if committed else None)
    return jax.jit(jnp.unstack).lower(stack).compile()
