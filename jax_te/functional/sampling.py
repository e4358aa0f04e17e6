"""The choice of the next token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_te.functional.indices import as_array, known_values


class Choice(NamedTuple):
    """For each row: an int32 token, and its float32 log-probability."""

    tokens: jax.Array
    log_probs: jax.Array


class Sampling(NamedTuple):
    """Draw from the `top_k` likeliest tokens, and of those from the fewest that make up `top_p`."""

    top_k: int | None
    top_p: float

    def choose(self, logits: jax.Array, temperature: ArrayLike, key: jax.Array | None) -> Choice:
        """Without a key, or at a temperature of 0, it takes the likeliest token, with the model's own probability."""
        logits = logits.astype(jnp.float32)
        likeliest = _choice_of(logits.argmax(axis=-1), logits)
        if key is None:
            return likeliest
        drawn = self._draw(logits / temperature, key)
        return jax.tree.map(lambda *either: jnp.where(temperature == 0, *either), likeliest, drawn)

    def _draw(self, logits: jax.Array, key: jax.Array) -> Choice:
        if self.top_k is None and self.top_p == 1:
            return _choice_of(jax.random.categorical(key, logits), logits)
        vocabulary = logits.shape[-1]
        logits, tokens = jax.lax.top_k(logits, min(self.top_k or vocabulary, vocabulary))
        if self.top_p < 1:
            probabilities = jax.nn.softmax(logits)
            of_likelier = jnp.cumsum(probabilities, axis=-1) - probabilities
            logits = jnp.where(of_likelier < self.top_p, logits, -jnp.inf)
        ranks, log_probs = _choice_of(jax.random.categorical(key, logits), logits)
        return Choice(_at(tokens, ranks), log_probs)


def _choice_of(tokens: jax.Array, logits: jax.Array) -> Choice:
    return Choice(tokens.astype(jnp.int32), _at(jax.nn.log_softmax(logits), tokens))


def _at(rows: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, columns[..., None], axis=-1)[..., 0]


def check_temperature(temperature: ArrayLike, may_be_zero: bool) -> None:
    """Of a traced temperature, only the shape and the type can be checked."""
    array = as_array(temperature)
    is_valid = not array.shape and (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu")
    known = known_values(array)
    if is_valid and known is not None:
        is_valid = bool(np.isfinite(known) and (known > 0 or (may_be_zero and known == 0)))
    if not is_valid:
        bound = "of at least 0" if may_be_zero else "above 0"
        raise ValueError(f"temperature must be one finite number {bound}; got {temperature!r}.")
