"""The loop that continues prompts."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_te.functional.collectives import replicated
from jax_te.functional.sampling import Sampling
from jax_te.nnx.layers.cache import KeyValueCache
from jax_te.nnx.models.config import cached_heads, stacked_layers
from jax_te.nnx.models.decoder import Decoder
from jax_te.nnx.models.decoding import for_decoding, with_shared_positions
from jax_te.nnx.models.long_rope import Text, run_latest
from jax_te.nnx.models.stacks import own_copy
from jax_te.scaling.scope import decoding, independent_rows

NO_TOKEN = -1  # stands for a choice among logits that are NaN


class Ending(NamedTuple):
    """The tokens that end a row, and the token that fills it afterwards."""

    stop_tokens: tuple[int, ...]
    pad_token: int

    @classmethod
    def of(cls, stop_tokens: int | Sequence[int], pad_token: int | None = None) -> "Ending":
        """The padding defaults to the first of the `stop_tokens`."""
        stops = tuple(np.ravel(stop_tokens).tolist())
        if pad_token is None:
            pad_token = stops[0] if stops else 0
        return cls(stops, int(pad_token))


class _Progress(NamedTuple):
    """The first `done` columns of the `new` tokens are chosen, and the caches hold all tokens before the last."""

    done: jax.Array
    new: jax.Array
    log_probs: jax.Array
    has_stopped: jax.Array
    caches: list[KeyValueCache]


@independent_rows()
def generate(
    model: Decoder,
    prompts: jax.Array,
    real: jax.Array,
    temperature: jax.Array,
    key: jax.Array | None,
    *,
    count: int,
    sampling: Sampling,
    ending: Ending,
    return_log_probs: bool,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The prompts, each with `count` more tokens. The loop ends early once every row has stopped."""
    batch, length = prompts.shape
    stop_tokens, pad_token = ending
    model, temperature = jax.lax.stop_gradient((model, temperature))
    model, caches = for_decoding(model, _empty_caches(model, batch, length + count))
    last_layer = own_copy(model).run_layers(prompts, real.astype(jnp.int32), caches)

    def choose(x: jax.Array, progress: _Progress) -> _Progress:
        """Adds each row's next token, given the last layer's output for its latest one."""
        logits = own_copy(model).run_head(x)
        logits = jnp.where(temperature >= 0, logits, jnp.nan)  # a traced temperature could not be checked
        own_key = None if key is None else jax.random.fold_in(key, progress.done)
        tokens, log_probs = sampling.choose(logits, temperature, own_key)
        tokens = jnp.where(jnp.isnan(logits).any(axis=1), NO_TOKEN, tokens)
        tokens = jnp.where(progress.has_stopped, pad_token, tokens)
        if return_log_probs:
            log_probs = jnp.where(progress.has_stopped, 0, log_probs)
            progress = progress._replace(log_probs=progress.log_probs.at[:, progress.done].set(log_probs))
        return progress._replace(
            done=progress.done + 1,
            new=progress.new.at[:, progress.done].set(tokens),
            has_stopped=progress.has_stopped | jnp.isin(tokens, jnp.array(stop_tokens, jnp.int32)),
        )

    @decoding()
    def step(progress: _Progress) -> _Progress:
        latest = progress.new[:, progress.done - 1, None]
        segment_ids = jnp.where(progress.has_stopped, 0, 1)[:, None]  # a row that has stopped is padding
        caches = with_shared_positions(progress.caches)
        last_layer = run_latest(model, latest, segment_ids, caches, Text(prompts, real, progress.new))
        return choose(last_layer.x[:, 0], progress._replace(caches=last_layer.caches))

    def goes_on(progress: _Progress) -> jax.Array:
        """Where nothing stops early, XLA can count the turns, and the host need not wait for each one's answer."""
        has_room = progress.done < count
        return has_room & ~progress.has_stopped.all() if stop_tokens else has_room

    last_real = length - 1 - real[:, ::-1].argmax(axis=1)
    x = last_layer.x[jnp.arange(batch), last_real]
    x = jnp.where(real.any(axis=1, keepdims=True), x, jnp.nan)  # a traced mask may leave a row no prompt
    start = _Progress(
        done=jnp.int32(0),
        new=jnp.full((batch, count), pad_token, jnp.int32),
        log_probs=jnp.zeros((batch, count), jnp.float32),
        has_stopped=jnp.zeros(batch, bool),
        caches=last_layer.caches,
    )
    end = jax.lax.while_loop(goes_on, step, choose(x, start))
    tokens = replicated(jnp.concatenate([prompts, end.new], axis=1))  # so that every process can read it
    if not return_log_probs:
        return tokens
    return tokens, replicated(jnp.pad(end.log_probs, ((0, 0), (length, 0))))


def _empty_caches(model: Decoder, batch: int, length: int) -> list[KeyValueCache]:
    """One for each stack, with a leading axis of its layers."""
    config = model.config

    def of_one_layer() -> KeyValueCache:
        return KeyValueCache(batch, length, *cached_heads(config), model.dtype)

    return [jax.vmap(of_one_layer, axis_size=len(layers))() for layers in stacked_layers(config)]
