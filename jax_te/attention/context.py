"""Context parallelism: the devices that share a sequence trade their tokens for heads, and back.

Each then runs whole sequences of its own heads. So all have the same work, whatever the mask or the packing.
"""

import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_te.backend.layout import Layout, dividing


def over_whole_sequences(attend: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """`attend(q, k, v)`, for `[batch, length, heads, channels]`."""
    layout = Layout.current()
    if layout is None or not layout.context or any(x.shape[1] % layout.size(layout.context) for x in (q, k)):
        return attend(q, k, v)
    by_heads = (*layout.tensor, *layout.context)
    if q.shape[2] % (devices := layout.size(by_heads)):
        warnings.warn(
            f"The {devices} devices along {by_heads} cannot share attention's {q.shape[2]} heads, so several repeat "
            "the same work. Choose sizes for those axes whose product divides the heads.",
            stacklevel=2,
        )
        return attend(q, k, v)
    batch = dividing(len(q), layout.batch) or None
    apart, together = jax.P(batch, layout.context, layout.tensor or None), jax.P(batch, None, by_heads)

    def traded(x: jax.Array, to_heads: bool) -> jax.Array:
        def local(x: jax.Array) -> jax.Array:
            return jax.lax.all_to_all(x, layout.context, *((2, 1) if to_heads else (1, 2)), tiled=True)

        specs = (apart, together) if to_heads else (together, apart)
        return jax.shard_map(local, in_specs=specs[0], out_specs=specs[1])(x)

    copies = math.lcm(k.shape[2], devices) // k.shape[2]  # so that every device has a whole key head
    k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
    return traded(attend(*(traded(x, True) for x in (q, k, v))), False)
