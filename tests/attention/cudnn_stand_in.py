"""Plain attention in the place of cuDNN's two kernels, so that a CPU runs all that leads up to them."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp

from jax_te.attention import core, vjp
from jax_te.backend import cudnn
from jax_te.kernels import attention

CHOOSE = core._choose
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
    out, statistics = attention.reference_forward(operands, settings, True)
    if "q_lengths" in operands:
        real = jnp.arange(out.shape[1]) < operands["q_lengths"][:, None]
        out, statistics = jnp.where(real[..., None, None], out, jnp.nan), jnp.where(real[:, None], statistics, jnp.nan)
    return [out, statistics] if with_statistics else [out]


def _backward(operands, settings):
    _check(operands, settings)
    return attention.reference_backward(operands, settings)


def _noting(kernel):
    def run(operands, settings, **options):
        _check(operands, settings)
        return kernel(operands, settings, **options)

    return run


@contextlib.contextmanager
def in_use(capability=(9, 0)):
    """Choose attention's path as such a GPU would. On a CPU the reference plays our own kernel."""
    SHAPES.clear()
    vjp._sharded.clear_cache()  # so that every call is traced, and noted
    kernels = (_forward, _backward) if jax.default_backend() == "cpu" else map(_noting, (cudnn.forward, cudnn.backward))

    def choose(q, v, mask, scoring, target):
        return CHOOSE(q, v, mask, scoring, dataclasses.replace(target, compute_capability=capability))

    with (
        mock.patch.object(core, "_choose", choose),
        mock.patch.multiple(cudnn, **dict(zip(("forward", "backward"), kernels, strict=True))),
    ):
        yield
