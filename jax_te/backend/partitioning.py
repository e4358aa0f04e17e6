"""Kernels under automatic sharding. XLA cannot split a kernel, so this tells it how to run one on each shard."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_te.backend import devices, manual_axes
from jax_te.backend.labels import label

Split = dict[str, tuple[Hashable, ...]]  # the mesh axes along which each named dimension is cut


def on_shards(
    local: Callable[..., Sequence[jax.Array]],
    reference: Callable[..., Sequence[jax.Array]] | None,
    operands: Sequence[tuple[str, jax.Array]],
    results: Sequence[str],
    *,
    whole: str = "",
    contracted: str = "",
    optional: str = "",
) -> Sequence[jax.Array]:
    """Run `local(split, *shards)` on every device; it does its own collectives. `reference` is for `vmap`.

    As in einsum, a letter names each dimension of the operands and `results`. A dimension is cut as it is in the
    earliest operand that has it, and later operands are moved to fit. Those in `whole` are never cut, and those in
    `contracted` only if all operands agree. A capital is cut like its small letter, but has another size.
    A mesh axis that does not divide a dimension evenly does not cut it. If that dimension is a capital in
    `optional`, it stays whole, and its small letter is still cut.
    """
    names, arrays = zip(*operands, strict=True)
    one_shard = dataclasses.replace(devices.target_of(arrays), count=1)

    def run(split: Split, *shards: jax.Array) -> Sequence[jax.Array]:
        with devices.compiling_for(one_shard):
            return tuple(local(split, *shards))

    def run_without_mesh(split: Split, *shards: jax.Array) -> Sequence[jax.Array]:
        # XLA calls this while it compiles, outside the scopes of the trace but perhaps under an explicit mesh.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return run(split, *shards)

    def partition(mesh: Mesh, shapes: Sequence[jax.ShapeDtypeStruct], _: object) -> tuple[object, ...]:
        split = _choose_split(mesh, names, shapes, whole, contracted, optional)

        def shardings(dimensions: Sequence[str]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, PartitionSpec(*(split[d] or None for d in each))) for each in dimensions)

        return mesh, lambda *shards: run_without_mesh(split, *shards), shardings(results), shardings(names)

    letters = dict.fromkeys("".join((*names, *results)))
    unsplit = run if manual_axes.enclosing() else run_without_mesh  # the types of values name those axes
    partitioned = custom_partitioning(
        lambda *arrays: unsplit(dict.fromkeys("".join(letters) + "".join(letters).lower(), ()), *arrays)
    )
    rule = " -> ".join(", ".join(" ".join(each) for each in side) for side in (names, results))
    partitioned.def_partition(
        partition,
        sharding_rule=rule,
        need_replication_factors=tuple(d for d in letters if d in whole),
        reduction_factors=tuple(d for d in letters if d in contracted and d not in whole),
    )
    if reference is None:
        return partitioned(*arrays)
    call = jax.custom_batching.custom_vmap(lambda *arrays: partitioned(*arrays))

    @call.def_vmap
    def _(size: int, batched: Sequence[bool], *arrays: jax.Array) -> tuple[tuple[jax.Array, ...], tuple[bool, ...]]:
        with label(reason="vmap on several devices"):
            made = jax.vmap(reference, tuple(0 if flag else None for flag in batched))(*arrays)
        return tuple(made), (True,) * len(results)

    return call(*arrays)


def _choose_split(
    mesh: Mesh, names: Sequence[str], shapes: Sequence[jax.ShapeDtypeStruct], whole: str, contracted: str, optional: str
) -> Split:
    """The mesh axes that cut each letter, by the rules that `on_shards` states."""
    found: dict[str, list[tuple[Hashable, ...]]] = {}
    sizes: dict[str, int] = {}
    for dimensions, shape in zip(names, shapes, strict=True):
        spec = (*getattr(shape.sharding, "spec", ()), *[None] * len(dimensions))
        for letter, size, axes in zip(dimensions, shape.shape, spec, strict=False):
            name = letter.lower()
            cut = tuple(jax.tree.leaves(axes))
            if letter == name or name not in contracted:
                found.setdefault(name, []).append(cut)
            counted = letter if letter in optional else name
            sizes[counted] = math.gcd(size, sizes.get(counted, 0))
    split: Split = {}
    for name, candidates in found.items():
        axes = [axis for axis in candidates[0] if not any(axis in taken for taken in split.values())]
        if name in contracted:
            axes = [axis for axis in axes if all(axis in other for other in candidates)]
        while axes and (name in whole or sizes[name] % math.prod(mesh.shape[axis] for axis in axes)):
            axes.pop()
        split[name] = tuple(axes)
    for capital in [name.upper() for name in split]:
        shards = math.prod(mesh.shape[axis] for axis in split[capital.lower()])
        split[capital] = () if capital in optional and sizes[capital] % shards else split[capital.lower()]
    return split
