"""How a model lies on a mesh. The names of the mesh's axes say what each is for."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.backend import explicit_axes
from jax_te.backend.layout import NAMES, Layout, axes_for, dividing, expert_spec
from jax_te.functional.embedding import look_up
from jax_te.nnx.scaling import follow

_FSDP, _TENSOR = ("fsdp", "expert", "context"), ("tensor",)
# The roles of the mesh axes that cut the last axes of each parameter that is sharded. Kernels are all stored by rows.
# Of one with several parts, such as Q, K and V, a device's columns are no single range, so it trades for them as FP8.
_ROLES: dict[tuple[str, ...], tuple[tuple[str, ...], ...]] = {
    **{(table, "embedding"): (_TENSOR, _FSDP) for table in ("embedding", "head")},
    **{(layer, "kernel"): (_TENSOR + _FSDP, ()) for layer in ("layernorm_qkv", "proj", "fc1", "fc2")},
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
        variable.set_value(explicit_axes.placed(variable[...], jax.P(*spec)))
        variable.set_metadata(out_sharding=spec)


def _spec(name: tuple[str, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    if len(shape) == 4:
        return None, *expert_spec(shape[1:])
    roles = _ROLES.get(name, ())
    roles = ((),) * (len(shape) - len(roles)) + roles
    cuts = (dividing(size, axes_for(*own)) for own, size in zip(roles, shape, strict=True))
    return tuple(jax.P(*(axes or None for axes in cuts)))


def batch_spec(size: int) -> jax.P:
    names = dividing(size, axes_for("replica", "fsdp", "expert"))
    return jax.P(names) if names and not jax.sharding.get_abstract_mesh().manual_axes else jax.P()


def split_by_tokens(x: jax.Array) -> jax.Array:
    """Without this, the activations would take over the sharding of the embedding's features."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.manual_axes:
        return x
    sequence = dividing(x.shape[1], axes_for("context", "tensor"))
    return jax.lax.with_sharding_constraint(x, jax.P(*batch_spec(len(x)) or [None], sequence or None))


def replicated(x: jax.Array) -> jax.Array:
    """So that every process can read it."""
    return jax.lax.with_sharding_constraint(x, jax.P()) if jax.sharding.get_abstract_mesh().auto_axes else x


def embedded(table: jax.Array, tokens: jax.Array, dtype: Any) -> jax.Array:
    """`look_up`. Each device looks up its own part of the table for the others too, so only activations move."""
    layout, by_batch = Layout.current(), axes_for("fsdp", "expert")
    features = () if layout is None else (*by_batch, *layout.context)
    if (
        layout is None
        or not layout.own(tokens.shape)
        or len(table) % layout.size(layout.tensor)
        or table.shape[1] % layout.size(features)
    ):
        return look_up(table, tokens, dtype)

    def local(own: jax.Array, tokens: jax.Array) -> jax.Array:
        rows = tokens - len(own) * jax.lax.axis_index(layout.tensor) if layout.tensor else tokens
        is_elsewhere = ((rows < 0) | (rows >= len(own))) & (tokens >= 0) & (tokens < len(table))
        x = jnp.where(is_elsewhere[..., None], 0, look_up(own, rows, dtype))
        x = jax.lax.all_to_all(x, layout.context, 1, 2, tiled=True) if layout.context else x
        x = jax.lax.psum_scatter(x, layout.tensor, scatter_dimension=1, tiled=True) if layout.tensor else x
        return jax.lax.all_to_all(x, by_batch, 0, 2, tiled=True) if by_batch else x

    in_specs = jax.P(layout.tensor or None, features or None), jax.P(axes_for("replica") or None)
    return layout.on_each_device(local, in_specs, layout.spec(2))(table, tokens)
