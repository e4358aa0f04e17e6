"""A language model's loss: the cross-entropy of the labels that count, and the routers' balancing loss."""

import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_te.functional.indices import is_within
from jax_te.functional.routing import Load
from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.decoder import Decoder
from jax_te.scaling.scope import autocast, independent_rows
from jax_te.training.loss import linear_cross_entropy
from jax_te.training.targets import at_predicted_tokens, counted_targets


def loss(
    model: Decoder,
    tokens: jax.Array,
    labels: jax.Array | None,
    weights: jax.Array | None,
    segment_ids: jax.Array | None,
    temperature: jax.Array | None = None,
    *,
    reduction: str,
    z_loss: float,
    chunks: int | None,
) -> jax.Array:
    config = model.config
    targets = counted_targets(tokens, labels, weights, segment_ids)
    # What follows a row's last counted label cannot change the loss, so it must not spoil it either.
    tokens = jnp.where(targets.depend_on() | is_within(tokens, config.vocab_size), tokens, 0)

    last_layer = model.run_layers(tokens, segment_ids)
    x, kernel = model.head_operands(last_layer.x)
    state = None if model.head_scaling is None else model.head_scaling.read()
    with autocast(enabled=False) if state is None else contextlib.nullcontext():
        cross_entropy = linear_cross_entropy(
            x,
            kernel,
            targets.labels,
            weights=targets.weights,
            state=state,
            reduction=reduction,
            softcap=config.logit_softcap,
            temperature=temperature,
            z_loss=z_loss,
            chunks=chunks,
        )
    if reduction == "none":
        return at_predicted_tokens(cross_entropy, segment_ids) if labels is None else cross_entropy
    if not last_layer.loads or not config.balancing_loss_weight:
        return cross_entropy
    penalty = config.balancing_loss_weight * _imbalance(config, last_layer.loads)
    if not config.report_balancing_loss:
        penalty -= jax.lax.stop_gradient(penalty)
    if reduction == "sum":
        penalty *= targets.total_weight()
    return cross_entropy + penalty


def log_probs(
    model: Decoder, tokens: jax.Array, segment_ids: jax.Array | None, temperature: jax.Array, *, chunks: int | None
) -> jax.Array:
    with independent_rows():
        losses = loss(model, tokens, None, None, segment_ids, temperature, reduction="none", z_loss=0.0, chunks=chunks)
    return 0 - losses  # a negation would leave -0 on padding


def _imbalance(config: LanguageModelConfig, loads: Sequence[Load]) -> jax.Array:
    """Each of `loads` is `[layers of one stack, batch, experts]`."""
    load = jax.tree.map(lambda *stacks: jnp.concatenate(stacks), *loads)
    if config.balancing_scope == "model":
        return config.top_k * load.total().imbalance()
    if config.balancing_scope == "layer":
        return jax.vmap(Load.total)(load).imbalance().sum()
    rows_with_tokens = jnp.sum(load.counts[0].sum(axis=-1) > 0)
    return load.imbalance().sum() / jnp.maximum(rows_with_tokens, 1)
