"""The loop that continues prompts."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jax_te.functional.sampling import sample
from jax_te.nnx.layers.cache import KeyValueCache
from jax_te.nnx.models.config import stacked_layers
from jax_te.nnx.models.passes import features, head
from jax_te.nnx.models.sharding import replicated

if TYPE_CHECKING:
    from jax_te.nnx.models.language_model import LanguageModel


def generate(
    model: "LanguageModel",
    prompts: jax.Array,
    real: jax.Array,
    key: jax.Array | None,
    *,
    count: int,
    sampling: tuple[float, int | None, float],
    stop_tokens: tuple[int, ...],
    pad_token: int,
) -> jax.Array:
    """The prompts, each with `count` more tokens. The loop ends early once every row has stopped."""
    (batch, length), config = prompts.shape, model.config

    def new_caches(layers: int) -> KeyValueCache:
        sizes = batch, length + count, config.key_heads, config.head_size
        return jax.vmap(lambda: KeyValueCache(*sizes, model.dtype), axis_size=layers)()

    def advance(tokens: jax.Array, ids: jax.Array | None, caches: Any) -> tuple[jax.Array, Any]:
        own = jax.tree.map(lambda array: array, model)  # a loop's body may change only modules of its own
        return features(own, tokens, ids, caches, deterministic=True)[:2]

    def choose(x: jax.Array, index: Any) -> jax.Array:
        logits = head(jax.tree.map(lambda array: array, model), x)
        chosen = logits.argmax(-1) if key is None else sample(jax.random.fold_in(key, index), logits, *sampling)
        return chosen.astype(jnp.int32)

    def stops(tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, jnp.array(stop_tokens, jnp.int32))

    def step(carry: Any) -> Any:
        index, new, stopped, caches = carry
        x, caches = advance(jnp.where(stopped, 0, new[:, index - 1])[:, None], None, caches)
        tokens = jnp.where(stopped, pad_token, choose(x[:, 0], index))
        return index + 1, new.at[:, index].set(tokens), stopped | stops(tokens), caches

    caches = [new_caches(len(layers)) for layers in stacked_layers(config)]
    x, caches = advance(jnp.where(real, prompts, 0), real.astype(jnp.int32), caches)
    last = length - 1 - real[:, ::-1].argmax(axis=1)
    first = choose(x[jnp.arange(batch), last], 0)
    start = 1, jnp.full((batch, count), pad_token, jnp.int32).at[:, 0].set(first), stops(first), caches
    _, new, _, _ = jax.lax.while_loop(lambda carry: (carry[0] < count) & ~carry[2].all(), step, start)
    return replicated(jnp.concatenate([prompts, new], axis=1))
