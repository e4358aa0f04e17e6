"""The choice of the next token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Sampling(NamedTuple):
    """Draw from the `top_k` likeliest tokens, and of those from the fewest that make up `top_p`."""

    temperature: float
    top_k: int | None
    top_p: float

    def choose(self, logits: jax.Array, key: jax.Array | None) -> jax.Array:
        """An int32 token for each row of `logits`. Without a key it is the likeliest."""
        tokens = logits.argmax(axis=-1) if key is None else self._draw(logits, key)
        return tokens.astype(jnp.int32)

    def _draw(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        logits = logits.astype(jnp.float32) / self.temperature
        if self.top_k is None and self.top_p == 1:
            return jax.random.categorical(key, logits)
        vocabulary = logits.shape[-1]
        logits, tokens = jax.lax.top_k(logits, min(self.top_k or vocabulary, vocabulary))
        if self.top_p < 1:
            probabilities = jax.nn.softmax(logits)
            of_likelier = jnp.cumsum(probabilities, axis=-1) - probabilities
            logits = jnp.where(of_likelier < self.top_p, logits, -jnp.inf)
        ranks = jax.random.categorical(key, logits)
        return jnp.take_along_axis(tokens, ranks[..., None], axis=-1)[..., 0]
