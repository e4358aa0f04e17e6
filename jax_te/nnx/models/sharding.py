"""How a model lies on a mesh. The names of the mesh's axes say what each is for."""

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.backend import explicit_axes
from jax_te.backend.layout import NAMES, Axes, Layout, axes_for, dividing, expert_spec
from jax_te.functional.collectives import replicated
from jax_te.functional.embedding import look_up
from jax_te.functional.indices import is_within
from jax_te.nnx.scaling import follow
from jax_te.quantization.blocks import padded

_FSDP = ("fsdp", "expert", "context")
_TENSOR = ("tensor",)
# The roles of the mesh axes that cut the last axes of each parameter that is sharded. Most kernels are stored by rows.
# Of one with several parts, such as Q, K and V, a device's columns are no single range, so it trades for them as FP8.
_ROLES: dict[tuple[str, ...], tuple[tuple[str, ...], ...]] = {
    **{(table, "embedding"): (_TENSOR, _FSDP) for table in ("embedding", "head")},
    **{(layer, "kernel"): (_TENSOR + _FSDP, ()) for layer in ("layernorm_qkv", "qkv", "proj", "fc1", "fc2", "join")},
    **{(layer, "kernel"): (_FSDP, _TENSOR) for layer in ("q_up", "kv_up")},  # their columns go head by head
}
_RANK_OF_EXPERTS = 4  # [layers, experts, in, out]


def annotate(model: nnx.Module) -> None:
    """Under a mesh, shard each parameter and note that in its metadata, from where an optimizer's state takes it."""
    if not _is_under_a_mesh():
        return
    sizes = jax.sharding.get_abstract_mesh().shape
    unknown = tuple(name for name, size in sizes.items() if size > 1 and name not in axes_for(*NAMES))
    if unknown:
        raise ValueError(
            f"A LanguageModel shards by the names of the mesh's axes, and knows none of {unknown}. Use "
            '"data" for FSDP, "replica" for whole copies, "model" for tensor parallelism, "context" for a long '
            'sequence, and "expert" for experts.'
        )
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        variable = follow(model, path)
        spec = _spec(tuple(map(str, path[-2:])), param.shape)
        variable.set_value(explicit_axes.placed(variable[...], spec))
        variable.set_metadata(out_sharding=tuple(spec))


def _spec(name: tuple[str, ...], shape: tuple[int, ...]) -> jax.P:
    if len(shape) == _RANK_OF_EXPERTS:
        return jax.P(None, *expert_spec(shape[1:]))
    roles = _ROLES.get(name, ())
    roles = ((),) * (len(shape) - len(roles)) + roles
    return jax.P(*(dividing(size, axes_for(*own)) or None for own, size in zip(roles, shape, strict=True)))


def _is_under_a_mesh() -> bool:
    """Inside a `shard_map`, each device runs as if it were alone."""
    mesh = jax.sharding.get_abstract_mesh()
    return not mesh.empty and not mesh.manual_axes


def _batch_axes(size: int) -> Axes:
    return dividing(size, axes_for("replica", "fsdp", "expert"))


def batch_spec(size: int) -> jax.P:
    axes = _batch_axes(size)
    return jax.P(axes) if axes and _is_under_a_mesh() else jax.P()


def split_by_tokens(x: jax.Array) -> jax.Array:
    """Without this, the activations would take over the sharding of the embedding's features."""
    if not _is_under_a_mesh():
        return x
    sequence_axes = dividing(x.shape[1], axes_for("context", "tensor"))
    return jax.lax.with_sharding_constraint(x, jax.P(_batch_axes(len(x)) or None, sequence_axes or None))


def embedded(table: jax.Array, tokens: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """`look_up`. Each device looks up its own part of the table for the others too, so only activations move."""
    layout = Layout.current()
    if layout is None:
        return look_up(table, tokens, dtype)
    vocabulary, width = table.shape
    by_batch = axes_for("fsdp", "expert")
    by_features = (*by_batch, *layout.context)
    if layout.own(tokens.shape) is None or width % layout.size(by_features):
        # Left to go straight from the table's layout to that of the tokens, XLA aborts on some meshes. So every device
        # gets the table, or else all rows that were looked up, whichever is smaller.
        if tokens.size > vocabulary:
            return look_up(replicated(table), tokens, dtype)
        return replicated(look_up(table, replicated(tokens), dtype))

    def local(own_rows: jax.Array, tokens: jax.Array) -> jax.Array:
        rows = tokens
        if layout.tensor:
            rows = tokens - len(own_rows) * jax.lax.axis_index(layout.tensor)
        x = jnp.where(is_within(rows, len(own_rows))[..., None], look_up(own_rows, rows, dtype), 0)
        x = jnp.where(is_within(tokens, vocabulary)[..., None], x, jnp.nan)
        if layout.context:
            x = jax.lax.all_to_all(x, layout.context, 1, 2, tiled=True)
        if layout.tensor:
            x = jax.lax.psum_scatter(x, layout.tensor, scatter_dimension=1, tiled=True)
        if by_batch:
            x = jax.lax.all_to_all(x, by_batch, 0, 2, tiled=True)
        return x

    in_specs = jax.P(layout.tensor or None, by_features or None), jax.P(axes_for("replica") or None)
    table = padded(table, layout.size(layout.tensor), 1)
    return layout.on_each_device(local, in_specs, layout.spec(2))(table, tokens)
