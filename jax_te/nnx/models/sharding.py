"""How a model lies on a mesh. The names of the mesh's axes say what each is for."""

from collections.abc import Collection
from typing import Any

import jax
from flax import nnx

from jax_te.backend import explicit_axes
from jax_te.functional.routing import Load
from jax_te.nnx.scaling import follow
from jax_te.scaling.scope import current_scope

_MESH_AXES = {
    "batch": ("replica", "data", "dp", "fsdp", "expert", "ep"),
    "hidden": ("fsdp", "data", "dp"),
    "wide": ("model", "tensor", "tp"),
    "experts": ("expert", "ep"),
}
# The roles of the last axes of each parameter that is sharded. Those of experts have one more before them.
_ROLES: dict[tuple[str, ...], tuple[str | None, ...]] = {
    ("embedding", "embedding"): ("wide", "hidden"),
    ("head", "embedding"): ("wide", "hidden"),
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
        variable, roles = follow(model, path), _ROLES.get(tuple(map(str, path[-2:])), ())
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


def _dividing(size: int, candidates: Collection[str]) -> tuple[str, ...]:
    """As many of these axes of the mesh as divide `size` together."""
    mesh, names = jax.sharding.get_abstract_mesh(), []
    for name in mesh.axis_names:
        if name in candidates and name not in mesh.manual_axes and size % mesh.shape[name] == 0:
            names.append(name)
            size //= mesh.shape[name]
    return tuple(names)


def batch_spec(size: int) -> jax.P:
    names = _dividing(size, _MESH_AXES["batch"])
    return jax.P(names) if names else jax.P()


def split_by_batch(x: jax.Array) -> jax.Array:
    """Without this, the activations would take over the sharding of the embedding's features."""
    spec = batch_spec(len(x))
    return jax.lax.with_sharding_constraint(x, spec) if spec else x


def replicated(x: jax.Array) -> jax.Array:
    """So that every process can read it."""
    return jax.lax.with_sharding_constraint(x, jax.P()) if jax.sharding.get_abstract_mesh().auto_axes else x


def with_whole_rows(table: jax.Array) -> jax.Array:
    """An embedding with its features gathered, as FSDP gathers any weight before it is used."""
    if not batch_spec(0):
        return table
    return jax.lax.with_sharding_constraint(table, jax.P(jax.P.UNCONSTRAINED, None))


def on_own_tokens(experts: Any, x: jax.Array, real: jax.Array | None) -> tuple[jax.Array, Load]:
    """`experts(x, real)`, with each device routing its own tokens and gathering the weights.

    The grouped kernels run only inside a `shard_map`, and a sort of all devices' tokens would be slow.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or mesh.manual_axes or current_scope().calibrating:  # calibration writes state, which must leave
        return experts(x, real)
    batch = _dividing(len(x), _MESH_AXES["batch"])
    length = _dividing(x.shape[1], set(mesh.axis_names) - set(batch))
    tokens = jax.P(batch or None, length or None)

    @jax.shard_map(in_specs=(jax.P(), tokens, tokens), out_specs=(tokens, jax.P(batch or None)))
    def run(experts: Any, x: jax.Array, real: jax.Array | None) -> tuple[jax.Array, Load]:
        y, load = experts(x, real)
        return y, jax.lax.psum(load, length)

    return run(experts, x, real)


def with_automatic_axes(fn: Any, out_specs: Any, *args: Any) -> Any:
    return explicit_axes.run_automatically(fn, out_specs, *args) if explicit_axes.in_use() else fn(*args)
