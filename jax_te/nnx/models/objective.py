"""A language model's loss: the cross-entropy of the labels that count, and the losses that a config adds to it."""

import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_te.functional.indices import is_within
from jax_te.functional.routing import Load
from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.models.decoder import Decoder
from jax_te.nnx.models.prediction import further_predictions
from jax_te.nnx.ops.norms import recomputed_norm
from jax_te.scaling.scope import autocast, independent_rows
from jax_te.training.loss import linear_cross_entropy
from jax_te.training.targets import Targets, at_predicted_tokens, counted_targets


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

    def head_loss(features: jax.Array, targets: Targets, reduction: str) -> jax.Array:
        x, kernel = model.head_inputs(features)
        state = None if model.head_scaling is None else model.head_scaling.read()
        with autocast(enabled=False) if state is None else contextlib.nullcontext():
            return linear_cross_entropy(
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

    last_layer = model.run_layers(tokens, segment_ids)
    features = recomputed_norm(model.final_norm, last_layer.x)
    cross_entropy = head_loss(features, targets, reduction)
    if reduction == "none":
        return at_predicted_tokens(cross_entropy, segment_ids) if labels is None else cross_entropy
    penalties = []
    loads = list(last_layer.loads)
    if config.prediction_layers and config.prediction_loss_weight:
        share = config.prediction_loss_weight / config.prediction_layers
        for x, further, load in further_predictions(model, features, tokens, targets, segment_ids):
            penalties.append(share * head_loss(x, further, "mean"))
            if load is not None:
                loads.append(load)
    if loads and config.balancing_loss_weight:
        penalties.append(config.balancing_loss_weight * _imbalance(config, _of_all_layers(loads)))
    if loads and config.router_z_loss_weight:
        penalties.append(config.router_z_loss_weight * jax.vmap(Load.total)(_of_all_layers(loads)).z_loss().sum())
    if not penalties:
        return cross_entropy
    penalty = jnp.stack(penalties).sum()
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


def _of_all_layers(loads: Sequence[Load]) -> Load:
    """Each of `loads` is `[layers of one stack, batch, experts]`."""
    return jax.tree.map(lambda *stacks: jnp.concatenate(stacks), *loads)


def _imbalance(config: LanguageModelConfig, load: Load) -> jax.Array:
    if config.balancing_scope == "model":
        return config.top_k * load.total().imbalance()
    if config.balancing_scope == "layer":
        return jax.vmap(Load.total)(load).imbalance().sum()
    rows_with_tokens = jnp.sum(load.counts[0].sum(axis=-1) > 0)
    return load.imbalance().sum() / jnp.maximum(rows_with_tokens, 1)
