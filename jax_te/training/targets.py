"""Which of a language model's labels count."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_te.functional.indices import along_rows

IGNORED = -100


class Targets(NamedTuple):
    """For each token of a batch, `[batch, length]`: the token that follows it, and the weight of that prediction."""

    labels: jax.Array
    weights: jax.Array | None

    def that_count(self) -> jax.Array:
        if self.weights is None:
            return self.labels != IGNORED
        return (self.labels != IGNORED) & (self.weights != 0)

    def total_weight(self) -> jax.Array:
        """What a mean over these labels divides by."""
        return jnp.where(self.that_count(), 1.0 if self.weights is None else jnp.abs(self.weights), 0).sum()

    def depend_on(self) -> jax.Array:
        """The tokens that a causal model can read for a label that counts."""
        return along_rows(jax.lax.cummax, self.that_count(), reverse=True) > 0


def counted_targets(
    tokens: jax.Array, labels: jax.Array | None, weights: ArrayLike | None, segment_ids: ArrayLike | None
) -> Targets:
    """Without `labels`, each token is the label of the one before it, and `weights` go with the predicted tokens."""
    if weights is not None:
        weights = jnp.broadcast_to(jnp.asarray(weights, jnp.float32), tokens.shape)
    if labels is None:
        labels = _following(tokens, IGNORED)
        weights = None if weights is None else _following(weights, 0)
    targets = Targets(labels, weights)
    if segment_ids is None:
        return targets
    return _within_sequences(tokens, targets, jnp.asarray(segment_ids))


def at_predicted_tokens(values: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    """Move each value from the token that makes a prediction to the token that is predicted. The others get 0.

    `values` must be 0 where a label does not count, as at the end of a sequence.
    """
    if segment_ids is None:
        return _preceding(values, 0)
    length = values.shape[1]
    real = segment_ids != 0
    previous_real = _preceding(along_rows(jax.lax.cummax, jnp.where(real, jnp.arange(length)[None], -1)), -1)
    return _at(values, jnp.where(real & (previous_real >= 0), previous_real, length))


def _within_sequences(tokens: jax.Array, targets: Targets, segment_ids: jax.Array) -> Targets:
    """`targets`, less the labels of padding, and those that are padding or begin another sequence.

    Before a gap, the label is the token with which the sequence goes on. Labels that were shifted by one have that
    token, and its weight, at the gap's end. Nothing tells what follows a row's last column, so its label stays.
    """
    length = tokens.shape[1]
    index = jnp.arange(length)[None]
    real = segment_ids != 0
    next_real = _following(along_rows(jax.lax.cummin, jnp.where(real, index, length), reverse=True), length)
    goes_on = real & ((_at(segment_ids, next_real) == segment_ids) | (index == length - 1))

    next_token = _at(tokens, next_real)
    is_before_gap = next_real > index + 1
    source = jnp.where(_at(targets.labels, next_real - 1) == next_token, next_real - 1, index)
    labels = _at(targets.labels, source)
    labels = jnp.where(is_before_gap & (labels != IGNORED), next_token, labels)
    weights = None if targets.weights is None else _at(targets.weights, source)
    return Targets(jnp.where(goes_on, labels, IGNORED), weights)


def _following(values: jax.Array, last: int) -> jax.Array:
    return jnp.pad(values[:, 1:], ((0, 0), (0, 1)), constant_values=last)


def _preceding(values: jax.Array, first: int) -> jax.Array:
    return jnp.pad(values[:, :-1], ((0, 0), (1, 0)), constant_values=first)


def _at(values: jax.Array, columns: jax.Array) -> jax.Array:
    """Each row's values in its `columns`, and 0 past its end."""
    return jnp.take_along_axis(values, columns, axis=1, mode="fill", fill_value=0)
