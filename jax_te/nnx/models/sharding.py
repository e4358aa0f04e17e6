"""How a model lies on a mesh. The names of the mesh's axes say what each is for."""

from typing import Any

import jax
from flax import nnx

from jax_te.backend import explicit_axes
from jax_te.nnx.scaling import follow

_MESH_AXES = {
    "batch": ("replica", "data", "dp", "fsdp", "expert", "ep"),
    "hidden": ("fsdp", "data", "dp"),
    "wide": ("model", "tensor", "tp"),
    "experts": ("expert", "ep"),
}
# The roles of the last axes of each parameter that is sharded. Those of experts have one more before them.
_ROLES: dict[tuple[str, ...], tuple[str | None, ...]] = {
    ("embedding", "embedding"): ("wide", "hidden"),
    ("head", "kernel"): ("hidden", "wide"),
    ("layernorm_qkv", "kernel"): ("hidden", "wide"),
    ("layernorm_qkv", "bias"): ("wide",),
    ("proj", "kernel"): ("wide", "hidden"),
    ("fc1", "kernel"): ("hidden", "wide"),
    ("fc1", "bias"): ("wide",),
    ("fc2", "kernel"): ("wide", "hidden"),
    ("fc2", "bias"): (None,),
}


def annotate(model: nnx.Module) -> None:
    """Under a mesh, shard each parameter and note that in its metadata, from where an optimizer's state takes it."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.manual_axes:
        return
    if mesh.size > 1 and not any(name in mesh.shape for names in _MESH_AXES.values() for name in names):
        raise ValueError(
            f"A LanguageModel shards by the names of the mesh's axes, and knows none of {mesh.axis_names}. Use "
            '"data" for FSDP, "model" for tensor parallelism, "expert" for experts, or "replica" for whole copies.'
        )
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        variable, roles = follow(model, path), _ROLES.get(tuple(path[-2:]), ())
        if roles and param.ndim == len(roles) + 2:
            roles = ("experts", *roles)
        roles = (None,) * (param.ndim - len(roles)) + roles
        spec = tuple(_axis_for(role, size) for role, size in zip(roles, param.shape, strict=True))
        place = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        variable.set_value(place(variable[...], jax.P(*spec)))
        variable.set_metadata(out_sharding=spec)


def _axis_for(role: str | None, size: int) -> str | None:
    sizes = jax.sharding.get_abstract_mesh().shape
    name = next((name for name in _MESH_AXES.get(role or "", ()) if name in sizes), None)
    return name if name is not None and size % sizes[name] == 0 else None


def batch_spec(size: int) -> jax.P:
    """The sharding of a batch: over as many of the axes for data as divide it."""
    mesh, names = jax.sharding.get_abstract_mesh(), []
    for name in mesh.axis_names:
        if name in _MESH_AXES["batch"] and name not in mesh.manual_axes and size % mesh.shape[name] == 0:
            names.append(name)
            size //= mesh.shape[name]
    return jax.P(tuple(names)) if names else jax.P()


def split_by_batch(x: jax.Array) -> jax.Array:
    """Without this, the activations would take over the sharding of the embedding's features."""
    spec = batch_spec(len(x))
    return jax.lax.with_sharding_constraint(x, spec) if spec else x


def with_whole_rows(table: jax.Array) -> jax.Array:
    """An embedding with its features gathered, as FSDP gathers any weight before it is used."""
    if not batch_spec(0):
        return table
    return jax.lax.with_sharding_constraint(table, jax.P(jax.P.UNCONSTRAINED, None))


def with_automatic_axes(fn: Any, out_specs: Any, *args: Any) -> Any:
    return explicit_axes.run_automatically(fn, out_specs, *args) if explicit_axes.in_use() else fn(*args)
