"""The choice of the next token."""

import jax
import jax.numpy as jnp


def sample(key: jax.Array, logits: jax.Array, temperature: float, top_k: int | None, top_p: float) -> jax.Array:
    """A token for each row of `logits`, from the `top_k` likeliest, and of those the fewest that make up `top_p`."""
    logits = logits.astype(jnp.float32) / temperature
    if top_k is None and top_p == 1:
        return jax.random.categorical(key, logits)
    logits, tokens = jax.lax.top_k(logits, min(top_k or logits.shape[-1], logits.shape[-1]))
    if top_p < 1:
        probabilities = jax.nn.softmax(logits)
        logits = jnp.where(jnp.cumsum(probabilities, axis=-1) - probabilities < top_p, logits, -jnp.inf)
    return jnp.take_along_axis(tokens, jax.random.categorical(key, logits)[..., None], axis=-1)[..., 0]
