"""Multi-token prediction, as in DeepSeek-V3: each further layer reads one token more, and predicts the one after it."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_te.functional.routing import Load
from jax_te.nnx.models.decoder import Decoder
from jax_te.training.targets import IGNORED, Targets, counted_targets


def further_predictions(
    model: Decoder, x: jax.Array, tokens: jax.Array, targets: Targets, segment_ids: jax.Array | None
) -> Iterator[tuple[jax.Array, Targets, Load | None]]:
    """For each prediction layer: its normalized output, what that is to predict, and the load of its experts.

    `x` is the output of the model's last norm, and `targets` are what the model itself predicts from that.
    """
    columns = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    next_columns = counted_targets(columns, None, None, segment_ids).labels  # across padding, and within a sequence

    def following(values: jax.Array, at_the_end: int) -> jax.Array:
        moved = jnp.take_along_axis(values, jnp.maximum(next_columns, 0), axis=1)
        return jnp.where(next_columns == IGNORED, at_the_end, moved)

    for depth in range(model.config.prediction_layers):
        tokens = following(tokens, 0)
        weights = None if targets.weights is None else following(targets.weights, 0)
        targets = Targets(following(targets.labels, IGNORED), weights)
        x, load = model.run_prediction_layer(depth, x, tokens, segment_ids)
        yield x, targets, load
