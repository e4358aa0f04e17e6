"""The cuDNN path: what its fused kernel can do, and how each mask gets there."""

import jax
import jax.numpy as jnp

from jax_te.attention import vjp
from jax_te.attention.masks import Mask
from jax_te.attention.scores import Scoring
from jax_te.backend.cudnn import hiding_bias
from jax_te.backend.devices import HOPPER
from jax_te.kernels.attention_settings import AttentionSettings


def obstacle(
    q: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring, capability: tuple[int, int] | None
) -> str | None:
    """Why cuDNN cannot run this attention on a GPU of that compute capability, or None if it can."""
    if capability is None or capability < (8, 0):
        return "cuDNN attention needs an NVIDIA GPU of compute capability 8.0 or more"
    channels = q.shape[-1]
    widest = 256 if capability == HOPPER else 128
    native = is_native(mask, scoring)
    reads_an_array = _bias(scoring) is not None or not native
    has_odd_length = mask.q_len % 2 or mask.kv_len % 2
    obstacles = {
        f"cuDNN attention takes bfloat16 and float16, not {q.dtype}": q.dtype not in (jnp.bfloat16, jnp.float16),
        f"cuDNN needs a head size that is a multiple of 8 up to {widest}": channels % 8 or channels > widest,
        "cuDNN needs at least two queries and two keys": not q.size or min(_kernel_lengths(mask, native)) < 2,
        "JAX's cuDNN attention needs keys and values of one head size": v.shape[-1] != channels,
        "JAX's cuDNN attention has no dropout that follows a key": scoring.dropout_key is not None,
        "JAX's cuDNN attention has no softcap": scoring.softcap,
        "JAX's cuDNN attention has no ALiBi": scoring.slopes is not None,
        "cuDNN needs even sequence lengths for a bias or a mask array": reads_an_array and has_odd_length,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def is_native(mask: Mask, scoring: Scoring) -> bool:
    """Whether the kernel's own causal flag, window and lengths express the mask, so that it needs no array."""
    band = mask.band
    has_bias = _bias(scoring) is not None
    if mask.hidden is not None or band.right not in (None, 0):
        return False
    if band.left is not None and (band.right is None or not mask.is_square or has_bias):
        return False
    if band.right == 0 and band.bottom_right and not mask.is_square:
        return False
    sides = [tokens for tokens in (mask.queries, mask.keys) if tokens is not None]
    return all(tokens.at_front or (tokens.longest is not None and not has_bias) for tokens in sides)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring) -> jax.Array:
    """Attention over `[batch, length, heads, channels]`, for a case with no `obstacle`."""
    bias = _bias(scoring)
    if bias is not None:
        bias = jnp.broadcast_to(bias.astype(q.dtype), (len(bias), q.shape[2], mask.q_len, mask.kv_len))
    if is_native(mask, scoring):
        return _with_flags(q, k, v, mask, scoring, bias)
    return _with_mask_array(q, k, v, mask, scoring, bias)


def _with_flags(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring, bias: jax.Array | None
) -> jax.Array:
    """The mask as a causal flag, a window, and a length for each row. Each sequence gets a row of its own."""
    _, kv_len = _kernel_lengths(mask, native=True)
    window = None
    if mask.band.left is not None and mask.band.left < kv_len - 1:
        window = mask.band.left + 1
    settings = AttentionSettings(scoring.scale, causal=mask.band.right == 0, window=window)
    if mask.queries is None or mask.keys is None:
        return vjp.attend(settings, q, k, v, bias=bias, sinks=scoring.sinks(len(q)))

    q = mask.queries.unpack(q)
    k = mask.keys.unpack(k)
    v = mask.keys.unpack(v)
    # An empty sequence becomes one token of zeros, whose value is the zero that a query with no keys should get.
    q_lengths = jnp.clip(mask.queries.lengths.ravel(), 1, q.shape[1])
    kv_lengths = jnp.clip(mask.keys.lengths.ravel(), 1, k.shape[1])
    sinks = scoring.sinks(len(q))
    out = vjp.attend(settings, q, k, v, bias=bias, sinks=sinks, q_lengths=q_lengths, kv_lengths=kv_lengths)
    return mask.queries.repack(out)


def _with_mask_array(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, scoring: Scoring, bias: jax.Array | None
) -> jax.Array:
    """The mask as a bias that is very negative on hidden keys."""
    visible = mask.visible()
    assert visible is not None
    visible = jnp.broadcast_to(visible, (*visible.shape[:2], mask.q_len, mask.kv_len))
    # The kernel has no answer for a query that sees nothing: let it see everything, and discard the result.
    blind = ~visible.any(-1, keepdims=True)
    hiding = jnp.where(visible | blind, 0, hiding_bias(q.dtype))
    bias = hiding if bias is None else bias + hiding
    settings = AttentionSettings(scoring.scale, causal=mask.band.right == 0 and mask.is_square)

    def run(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        out = vjp.attend(settings, q, k, v, bias=bias, sinks=scoring.sinks(len(q)))
        return jnp.where(blind.swapaxes(1, 2), 0, out)

    return mask.isolating(run, q, k, v)


def _kernel_lengths(mask: Mask, native: bool) -> tuple[int, int]:
    """The lengths of the queries' and the keys' rows, as the kernel gets them."""
    if native and mask.queries is not None and mask.keys is not None:
        return mask.queries.longest or 0, mask.keys.longest or 0
    return mask.q_len, mask.kv_len


def _bias(scoring: Scoring) -> jax.Array | None:
    if scoring.pre_scale_bias is not None:
        return scoring.pre_scale_bias.astype(jnp.float32) * scoring.scale
    return scoring.post_scale_bias
