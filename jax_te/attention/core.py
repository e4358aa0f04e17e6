"""Attention proper: the checks, the choice of path, and the input formats."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_te.attention import cudnn, plain
from jax_te.attention.masks import Mask
from jax_te.attention.scores import Scoring
from jax_te.backend.devices import compiling_for, compute_capability, target_of
from jax_te.backend.labels import label


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring, recompute: bool = False
) -> jax.Array:
    """Attention over `[batch, length, heads, channels]`, by cuDNN where it can and by the math path elsewhere.

    Keys and values may have fewer heads than queries. With `recompute`, only the inputs are kept for the backward
    pass. Padding, and queries that see no key, give zeros.
    """
    if not q.dtype == k.dtype == v.dtype or not jnp.issubdtype(q.dtype, jnp.floating):
        raise TypeError(f"Query, key and value must have one floating type; got {q.dtype}, {k.dtype} and {v.dtype}.")
    with compiling_for(target_of(q, k, v)):
        reason = cudnn.obstacle(q, v, mask, scoring, compute_capability())
    path, name = (plain.attend, "math") if reason else (cudnn.attend, "cudnn")
    if reason is None:
        reason = "fused kernel" if cudnn.is_native(mask, scoring) else "fused kernel, reading the mask from an array"

    def run(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring) -> jax.Array:
        with label(kind="attention", path=name, reason=reason):
            return _flag_overlong(path(q, k, v, mask, scoring), mask)

    attention: Callable[..., jax.Array] = jax.checkpoint(run) if recompute else run
    sharding = jax.typeof(q).sharding
    if explicit := sharding.mesh.explicit_axes:  # cuDNN's call and the gathers around it have no typing rules for these
        out_sharding = jax.sharding.PartitionSpec(*sharding.spec[:3])
        attention = jax.sharding.auto_axes(attention, axes=explicit, out_sharding=sharding.update(spec=out_sharding))
    return attention(q, k, v, mask, scoring)


def _flag_overlong(out: jax.Array, mask: Mask) -> jax.Array:
    """Traced lengths cannot raise, so a sequence longer than its stated maximum turns the result into NaN."""
    for tokens in (mask.queries, mask.keys):
        if tokens is not None and tokens.longest is not None:
            out = jnp.where((tokens.lengths > tokens.longest).any(1)[:, None, None, None], jnp.nan, out)
    return out


def to_batch_first(x: jax.Array, qkv_format: str) -> jax.Array:
    """`x` with leading axes `[batch, length]`. Packed tokens become one row."""
    return x[None] if qkv_format == "thd" else x.swapaxes(0, 1) if qkv_format == "sbhd" else x


def from_batch_first(x: jax.Array, qkv_format: str) -> jax.Array:
    return x[0] if qkv_format == "thd" else to_batch_first(x, qkv_format)
