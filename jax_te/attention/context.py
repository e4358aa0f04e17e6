"""Context parallelism: the devices that share a sequence trade their tokens for heads, and back.

Each then runs whole sequences of its own heads. So all have the same work, whatever the mask or the packing.
"""

import functools
import math
import warnings

import jax
import jax.numpy as jnp

from jax_te.attention.masks import Attend
from jax_te.backend.layout import Layout, dividing


def over_whole_sequences(attend: Attend, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """`attend(q, k, v)`, for `[batch, length, heads, channels]`."""
    layout = Layout.current()
    if layout is None or not layout.context or any(x.shape[1] % layout.size(layout.context) for x in (q, k)):
        return attend(q, k, v)
    by_heads = (*layout.tensor, *layout.context)
    devices = layout.size(by_heads)
    if q.shape[2] % devices:
        warnings.warn(
            f"The {devices} devices along {by_heads} cannot share attention's {q.shape[2]} heads, so several repeat "
            "the same work. Choose sizes for those axes whose product divides the heads.",
            stacklevel=2,
        )
        return attend(q, k, v)
    batch = dividing(len(q), layout.batch) or None
    own_tokens = jax.P(batch, layout.context, layout.tensor or None)
    own_heads = jax.P(batch, None, by_heads)
    trade = functools.partial(jax.lax.all_to_all, axis_name=layout.context, tiled=True)
    to_own_heads = jax.shard_map(
        functools.partial(trade, split_axis=2, concat_axis=1), in_specs=own_tokens, out_specs=own_heads
    )
    to_own_tokens = jax.shard_map(
        functools.partial(trade, split_axis=1, concat_axis=2), in_specs=own_heads, out_specs=own_tokens
    )

    copies = math.lcm(k.shape[2], devices) // k.shape[2]  # so that every device has a whole key head
    k = jnp.repeat(k, copies, axis=2)
    v = jnp.repeat(v, copies, axis=2)
    return to_own_tokens(attend(to_own_heads(q), to_own_heads(k), to_own_heads(v)))
