"""The pass of a cross-entropy over its logits that finds each row's `logsumexp`."""

import jax
import jax.numpy as jnp

from jax_te.kernels.softmax_steps import Softmax
from jax_te.kernels.table import Kernel


def logsumexp_and_label(softmax: Softmax, logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For `[rows, columns]`, in float32: each row's `logsumexp` and its label's logit, both after the cap."""
    return _SOFTMAX(logits, labels, softmax=softmax)


def reference(logits: jax.Array, labels: jax.Array, softmax: Softmax) -> tuple[jax.Array, jax.Array]:
    logits = softmax.capped(logits[:, : softmax.width].astype(jnp.float32))
    # A comparison, unlike a gather, needs no exchange of logits where the vocabulary is sharded.
    is_label = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1) == labels[:, None]
    return jax.nn.logsumexp(logits, axis=1), jnp.where(is_label, logits, 0).sum(1)


_SOFTMAX = Kernel("softmax", reference)
