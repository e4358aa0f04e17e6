"""Plain attention in the place of cuDNN's two kernels, so that a CPU runs all that leads up to them."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp

from jax_te.attention import core
from jax_te.backend import cudnn

SHAPES = []  # of the operands of each call, as one device gets them


def _attention(settings, q_lengths, kv_lengths, q, k, v, bias=None):
    assert len(q) == len(k) == len(v) and q.shape[2] % k.shape[2] == 0
    assert bias is None or (len(bias) in (1, len(q)) and bias.shape[1] in (1, q.shape[2]))
    assert q_lengths is None or q_lengths.shape == kv_lengths.shape == (len(q),)
    q, k, v, bias = jax.tree.map(lambda x: x.astype(jnp.float32), (q, k, v, bias))
    behind = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    options = {
        "scale": settings.scale,
        "is_causal": settings.causal,
        "mask": settings.window and behind < settings.window,
    }
    return jax.nn.dot_product_attention(
        q, k, v, bias, query_seq_lengths=q_lengths, key_value_seq_lengths=kv_lengths, **options
    )


def _function(settings, operands):
    SHAPES.append({name: array.shape for name, array in operands.items()})
    lengths, dtype = (operands.get("q_lengths"), operands.get("kv_lengths")), operands["q"].dtype
    arrays = [operands[name] for name in ("q", "k", "v", "bias") if name in operands]
    return lambda *arrays: _attention(settings, *lengths, *arrays).astype(dtype), arrays


def _forward(settings, operands, with_statistics):
    function, arrays = _function(settings, operands)
    out = function(*arrays)
    return [out, out[..., 0].mT.astype(jnp.float32)] if with_statistics else [out]


def _backward(settings, operands):
    function, arrays = _function(settings, operands)
    out, pullback = jax.vjp(function, *arrays)
    # The real kernel needs its own shard of both. Here anything else turns the gradients into NaN.
    kept = operands["out"], operands["statistics"].mT[..., None]
    matches = jnp.allclose(kept[0], out, 0.05, 0.05, True) & jnp.allclose(kept[1], out[..., :1], 0.05, 0.05, True)
    return list(pullback(jnp.where(matches, operands["d_out"], jnp.nan))[: 4 if settings.bias_gradient else 3])


@contextlib.contextmanager
def in_use():
    """Choose attention's path as an H100 would. On a GPU this does nothing."""
    if jax.default_backend() != "cpu":
        yield
        return
    SHAPES.clear()
    with (
        mock.patch.object(core, "compute_capability", lambda: (9, 0)),
        mock.patch.multiple(cudnn, forward=_forward, backward=_backward),
    ):
        yield
