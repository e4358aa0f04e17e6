"""Plain attention in the place of cuDNN's two kernels, so that a CPU runs all that leads up to them."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp

from jax_te.attention import core, kernel
from jax_te.backend import cudnn

SHAPES = []  # of the operands of each call, as one device gets them


def _check(operands, settings):
    q, k, v, bias, lengths = map(operands.get, ("q", "k", "v", "bias", "q_lengths"))
    assert len(q) == len(k) == len(v) and q.shape[2] % k.shape[2] == 0 and q.dtype in (jnp.bfloat16, jnp.float16)
    assert bias is None or (len(bias) in (1, len(q)) and bias.shape[1] in (1, q.shape[2]))
    assert lengths is None or lengths.shape == operands["kv_lengths"].shape == (len(q),)
    assert settings.window is None or (settings.causal and bias is None)
    SHAPES.append({name: array.shape for name, array in operands.items()})


def _forward(operands, settings, with_statistics):
    """Like cuDNN, it leaves rubbish on padding."""
    _check(operands, settings)
    (out,) = kernel.reference_forward(operands, settings, False)
    if "q_lengths" in operands:
        out = jnp.where((jnp.arange(out.shape[1]) < operands["q_lengths"][:, None])[..., None, None], out, jnp.nan)
    return [out, out[..., 0].mT.astype(jnp.float32)] if with_statistics else [out]


def _backward(operands, settings):
    # The real kernel needs its own shard of both. Here anything else turns the gradients into NaN.
    pairs = zip((operands["out"], operands["statistics"]), _forward(operands, settings, True), strict=True)
    matches = jnp.stack([jnp.allclose(*pair, 0.05, 0.05, True) for pair in pairs]).all()
    return kernel.reference_backward(operands | {"d_out": jnp.where(matches, operands["d_out"], jnp.nan)}, settings)


@contextlib.contextmanager
def in_use():
    """Choose attention's path as an H100 would. On a GPU this does nothing."""
    if jax.default_backend() != "cpu":
        yield
        return
    SHAPES.clear()
    kernel._sharded.clear_cache()  # so that every call is traced, and noted
    with (
        mock.patch.object(core, "compute_capability", lambda: (9, 0)),
        mock.patch.multiple(cudnn, forward=_forward, backward=_backward),
    ):
        yield
