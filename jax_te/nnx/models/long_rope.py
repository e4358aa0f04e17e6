"""A step of generation under LongRoPE, whose angles all change once a sequence outgrows its short context.

The caches then hold keys and values that no longer fit, so the model reads the text again, as in transformers.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.attention.cache import EMPTY
from jax_te.nnx.layers.cache import KeyValueCache
from jax_te.nnx.models.decoder import Decoder, LastLayer
from jax_te.nnx.models.stacks import own_copy


class Text(NamedTuple):
    """The prompts, which of their tokens are `real`, and the `new` tokens, with room for those still to come."""

    prompts: jax.Array
    real: jax.Array
    new: jax.Array

    def without_padding(self) -> jax.Array:
        """Each row's real tokens and then its new ones, at the row's front."""
        tokens = jnp.concatenate([self.prompts, self.new], axis=1)
        is_padding = jnp.pad(~self.real, ((0, 0), (0, self.new.shape[1])))
        return jnp.take_along_axis(tokens, jnp.argsort(is_padding, axis=1, stable=True), axis=1)


def run_latest(
    model: Decoder, latest: jax.Array, segment_ids: jax.Array, caches: list[KeyValueCache], text: Text
) -> LastLayer:
    """`model.run_layers` for the `latest` token of each row of `text`. The caches hold the tokens before it."""

    def go_on() -> LastLayer:
        return own_copy(model).run_layers(latest, segment_ids, caches)

    short_context = model.config.rope_for(None).short_context
    most_read = caches[0].positions.shape[-1] - 1  # the last new token is never read
    if short_context is None or most_read <= short_context:
        return go_on()
    cached = caches[0].positions[0].max(axis=1) + 1
    lengths = jnp.where(segment_ids[:, 0] != 0, cached + 1, 0)

    def read_again() -> LastLayer:
        tokens = text.without_padding()[:, : short_context + 1]
        real = jnp.arange(short_context + 1) < lengths[:, None]
        last_layer = own_copy(model).run_layers(tokens, real.astype(jnp.int32), [_emptied(cache) for cache in caches])
        return last_layer._replace(x=last_layer.x[jnp.arange(len(tokens)), lengths - 1, None])

    outgrows = (cached.max() <= short_context) & (lengths.max() > short_context)
    return jax.lax.cond(outgrows, read_again, go_on)


def _emptied(cache: KeyValueCache) -> KeyValueCache:
    empty = jax.tree.map(jnp.zeros_like, cache)
    empty.positions.set_value(jnp.full_like(cache.positions[...], EMPTY))
    return empty
