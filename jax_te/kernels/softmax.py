"""The passes of a cross-entropy over its logits: for each row's `logsumexp`, and for their gradient too."""

import jax
import jax.numpy as jnp

from jax_te.kernels.softmax_steps import LossRows, Softmax
from jax_te.kernels.steps import run_in_float32
from jax_te.kernels.table import Kernel


def logsumexp_and_label(
    softmax: Softmax, logits: jax.Array, labels: jax.Array, inverse_temperatures: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """For `[rows, columns]`, in float32: each row's `logsumexp` and its label's logit, after cap and temperature."""
    return _SOFTMAX(logits, labels, inverse_temperatures, softmax=softmax)


def with_gradient(
    softmax: Softmax, z_loss: float, logits: jax.Array, rows: LossRows
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The results of `logsumexp_and_label`, and the gradient of the logits in their own type."""
    return _WITH_GRADIENT(logits, rows, softmax=softmax, z_loss=z_loss)


def _with_gradient_apart(
    logits: jax.Array, rows: LossRows, softmax: Softmax, z_loss: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    logsumexp, label_logit = logsumexp_and_label(softmax, logits, rows.labels, rows.inverse_temperatures)
    gradient = run_in_float32((rows.step(softmax, z_loss, logsumexp),), logits)
    return logsumexp, label_logit, gradient.astype(logits.dtype)


def reference(
    logits: jax.Array, labels: jax.Array, inverse_temperatures: jax.Array | None, softmax: Softmax
) -> tuple[jax.Array, jax.Array]:
    logits = softmax.capped(logits[:, : softmax.width].astype(jnp.float32))
    if inverse_temperatures is not None:
        logits *= inverse_temperatures[:, None]
    # A comparison, unlike a gather, needs no exchange of logits where the vocabulary is sharded.
    is_label = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1) == labels[:, None]
    return jax.nn.logsumexp(logits, axis=1), jnp.where(is_label, logits, 0).sum(1)


_SOFTMAX = Kernel("softmax", reference)
_WITH_GRADIENT = Kernel("softmax_gradient", _with_gradient_apart, is_fusion=True)
