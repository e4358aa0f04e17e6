"""How a model lies on a mesh. The names of the mesh's axes say what each is for."""

from typing import Any

import jax
from flax import nnx

from jax_te.backend import explicit_axes
from jax_te.backend.layout import NAMES, axes_for, dividing, expert_spec
from jax_te.nnx.scaling import follow

_FSDP, _TENSOR = ("fsdp", "expert", "context"), ("tensor",)
# The roles of the mesh axes that cut the last axes of each parameter that is sharded. A kernel of several parts, such
# as Q, K and V, is stored by rows: a device's columns are no single range of it, and it gets them as FP8.
_ROLES: dict[tuple[str, ...], tuple[tuple[str, ...], ...]] = {
    ("embedding", "embedding"): (_TENSOR, _FSDP),
    ("head", "embedding"): (_TENSOR, _FSDP),
    ("layernorm_qkv", "kernel"): (_TENSOR + _FSDP, ()),
    ("proj", "kernel"): (_TENSOR, _FSDP),
    ("fc1", "kernel"): (_TENSOR + _FSDP, ()),
    ("fc2", "kernel"): (_TENSOR, _FSDP),
}


def annotate(model: nnx.Module) -> None:
    """Under a mesh, shard each parameter and note that in its metadata, from where an optimizer's state takes it."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.manual_axes:
        return
    if unknown := [name for name, size in mesh.shape.items() if size > 1 and name not in axes_for(*NAMES)]:
        raise ValueError(
            f"A LanguageModel shards by the names of the mesh's axes, and knows none of {tuple(unknown)}. Use "
            '"data" for FSDP, "replica" for whole copies, "model" for tensor parallelism, "context" for a long '
            'sequence, and "expert" for experts.'
        )
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        variable, spec = follow(model, path), _spec(tuple(map(str, path[-2:])), param.shape)
        place = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        variable.set_value(place(variable[...], jax.P(*spec)))
        variable.set_metadata(out_sharding=spec)


def _spec(name: tuple[str, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    if len(shape) == 4:
        return None, *expert_spec(shape[1:])
    roles = _ROLES.get(name, ())
    roles = ((),) * (len(shape) - len(roles)) + roles
    cuts = (dividing(size, sum(map(axes_for, own), ())) for own, size in zip(roles, shape, strict=True))
    return tuple(jax.P(*(axes or None for axes in cuts)))


def batch_spec(size: int) -> jax.P:
    names = dividing(size, axes_for("replica", "fsdp", "expert"))
    return jax.P(names) if names and not jax.sharding.get_abstract_mesh().manual_axes else jax.P()


def split_by_tokens(x: jax.Array) -> jax.Array:
    """Without this, the activations would take over the sharding of the embedding's features."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.manual_axes:
        return x
    sequence = dividing(x.shape[1], (*axes_for("context"), *axes_for("tensor")))
    return jax.lax.with_sharding_constraint(x, jax.P(*batch_spec(len(x)) or [None], sequence or None))


def replicated(x: jax.Array) -> jax.Array:
    """So that every process can read it."""
    return jax.lax.with_sharding_constraint(x, jax.P()) if jax.sharding.get_abstract_mesh().auto_axes else x


def with_whole_rows(table: jax.Array) -> jax.Array:
    """An embedding with its features gathered, as FSDP gathers any weight before it is used."""
    if not batch_spec(0):
        return table
    return jax.lax.with_sharding_constraint(table, jax.P(jax.P.UNCONSTRAINED, None))


def with_automatic_axes(fn: Any, out_specs: Any, *args: Any) -> Any:
    return explicit_axes.run_automatically(fn, out_specs, *args) if explicit_axes.in_use() else fn(*args)
