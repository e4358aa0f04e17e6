"""A `LanguageModel`'s passes, as functions of the model and of arrays."""

import functools
from collections.abc import Callable, Sequence
from operator import call
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.attention.cache import next_positions
from jax_te.attention.rope import inverse_frequencies, rotary_angles
from jax_te.attention.tokens import Tokens
from jax_te.backend import explicit_axes
from jax_te.functional.embedding import look_up
from jax_te.functional.routing import Load
from jax_te.nnx.layers.cache import KeyValueCache
from jax_te.nnx.layers.experts import recomputed
from jax_te.nnx.models.config import LanguageModelConfig, layer_kind, stacked_layers
from jax_te.nnx.models.sharding import embedded, split_by_tokens
from jax_te.nnx.models.stacks import changed_state, run_stack
from jax_te.products.dense import fused_dense
from jax_te.scaling.scope import autocast
from jax_te.training.loss import linear_cross_entropy

if TYPE_CHECKING:
    from jax_te.nnx.models.language_model import LanguageModel

IGNORED = -100


def call_compiled(fn: Callable[..., Any], out_spec: jax.P, model: "LanguageModel", *arrays: Any, **static: Any) -> Any:
    """`fn(model, *arrays, **static)` as one program, so that a call outside `jit` does not compile its loops anew."""
    result, changes = _compiled(fn, out_spec, tuple(static.items()), model, arrays)
    nnx.update(model, changes)
    return result


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _compiled(fn: Callable[..., Any], out_spec: jax.P, static: Any, model: "LanguageModel", arrays: Any) -> Any:
    def run(model: "LanguageModel", arrays: Any) -> Any:
        return fn(model, *arrays, **dict(static)), changed_state(model)

    return explicit_axes.run_automatically(run, (out_spec, jax.P()), model, arrays)


def features(
    model: "LanguageModel",
    tokens: jax.Array,
    segment_ids: jax.Array | None,
    caches: Sequence[KeyValueCache] | None = None,
    deterministic: bool | None = None,
) -> tuple[jax.Array, list[Any], list[Load]]:
    """The last layer's output; each stack's caches as they are afterwards; and the load of each stack of experts."""
    config, angles = model.config, None
    x = embedded(model.embedding.embedding[...], tokens, model.dtype)
    if model.position_embedding is not None:
        x += look_up(model.position_embedding.embedding[...], _positions(tokens, segment_ids, caches), model.dtype)
    elif config.positions == "rope":
        angles = _angles(config, tokens.shape[1] if caches is None else caches[0].positions.shape[-1])
    x, new_caches, loads = model.dropout(split_by_tokens(x), deterministic=deterministic), [], []
    options = {"rotary_pos_emb": angles, "segment_ids": segment_ids, "deterministic": deterministic}
    for index, (stack, layers) in enumerate(zip(model.stacks, stacked_layers(config), strict=True)):
        kind, cache = layer_kind(config, layers[0]), None if caches is None else caches[index]
        x, cache, load = run_stack(stack, kind, config.remat, x, cache, **options)
        new_caches.append(cache)
        loads += [] if load is None else [load]
    return x, new_caches, loads


def _positions(tokens: jax.Array, segment_ids: jax.Array | None, caches: Sequence[KeyValueCache] | None) -> jax.Array:
    if caches is not None:
        return jnp.maximum(next_positions(caches[0].positions[0], tokens.shape[1], segment_ids), 0)
    if segment_ids is not None:
        return Tokens.from_segment_ids(segment_ids, *tokens.shape).position
    return jnp.arange(tokens.shape[1])[None]


def _angles(config: LanguageModelConfig, length: int) -> jax.Array:
    frequencies = config.rope_scaling.frequencies if config.rope_scaling else inverse_frequencies
    pairs = jnp.asarray(frequencies(config.rotary_channels, config.rotary_base))
    return rotary_angles(pairs, length, 0, 1.0, config.rotary_interleaved)


def _head_kernel(model: "LanguageModel") -> jax.Array:
    return (model.embedding if model.head is None else model.head).embedding[...].T


def head(model: "LanguageModel", x: jax.Array) -> jax.Array:
    """The logits for the last layer's output."""
    x, kernel = recomputed(call, model.final_norm, x), _head_kernel(model)
    if model.head_scaling is None:
        return x @ kernel.astype(model.dtype)
    return fused_dense(x, [model.head_scaling.product(kernel)], model.dtype)


def logits(model: "LanguageModel", tokens: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    return head(model, features(model, tokens, segment_ids)[0])


def loss(
    model: "LanguageModel", tokens: jax.Array, labels: jax.Array, segment_ids: Any, weights: Any, **options: Any
) -> jax.Array:
    config, (x, _, loads) = model.config, features(model, tokens, segment_ids)
    labels = labels if segment_ids is None else jnp.where(segment_ids == 0, IGNORED, labels)
    x, kernel, options = (
        recomputed(call, model.final_norm, x),
        _head_kernel(model),
        options | {"weights": weights, "reduction": "mean"},
    )
    if model.head_scaling is None:
        with autocast(enabled=False):
            value = linear_cross_entropy(x, kernel, labels, **options)
    else:
        value = linear_cross_entropy(x, kernel, labels, state=model.head_scaling.read(), **options)
    if not (loads and config.balancing_loss_weight):
        return value
    penalty = config.balancing_loss_weight * _imbalance(config, Load(*map(jnp.concatenate, zip(*loads, strict=True))))
    return value + (penalty if config.report_balancing_loss else penalty - jax.lax.stop_gradient(penalty))


def _imbalance(config: LanguageModelConfig, load: Load) -> jax.Array:
    """`load` is `[layers, batch, experts]`."""
    if config.balancing_scope == "model":
        return config.top_k * load.total().imbalance()
    if config.balancing_scope == "layer":
        return jax.vmap(Load.total)(load).imbalance().sum()
    return load.imbalance().mean(axis=1).sum()
