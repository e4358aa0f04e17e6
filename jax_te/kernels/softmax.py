"""The two passes of a cross-entropy over its logits: each row's `logsumexp`, and the gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_te.backend import devices
from jax_te.kernels.steps import Step

Tanh = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Softmax:
    """A softmax over the first `width` columns, of logits that are capped unless `softcap` is 0."""

    width: int
    softcap: float = 0.0

    def capped(self, logits: jax.Array, tanh: Tanh = jnp.tanh) -> jax.Array:
        return self.softcap * tanh(logits * (1 / self.softcap)) if self.softcap else logits


@dataclasses.dataclass(frozen=True)
class SoftmaxGradient(Step):
    """From logits to their gradient.

    Parameters, all vectors along the rows: the `logsumexp`, its gradient, that of the label's logit, and the label.
    """

    softmax: Softmax

    def elementwise(self, logits: jax.Array, *spread: jax.Array, tanh: Tanh = jnp.tanh) -> jax.Array:
        """`spread` has the parameters and then the columns' indices, in shapes that broadcast to the logits."""
        (total, of_total, of_label, labels, columns), softcap = spread, self.softmax.softcap
        logits = self.softmax.capped(logits, tanh)
        gradient = jnp.exp(logits - total) * of_total + jnp.where(columns == labels, of_label, 0.0)
        if softcap:
            gradient *= 1.0 - logits * logits * softcap**-2
        return jnp.where(columns < self.softmax.width, gradient, 0.0)

    def __call__(self, x: jax.Array, *params: Any) -> jax.Array:
        return self.elementwise(x, *(param[:, None] for param in params), _columns(x))


def logsumexp_and_label(softmax: Softmax, logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For `[rows, columns]`, in float32: each row's `logsumexp` and its label's logit, both after the cap."""
    is_covered = logits.dtype.itemsize == 2 and logits.size and logits.shape[1] % 8 == 0
    uncovered = None if is_covered else "the softmax kernel takes 16-bit logits, in widths that are multiples of 8"
    return devices.select(_on_hopper, reference, (logits, labels), uncovered, softmax=softmax)(logits, labels)


def _on_hopper(logits: jax.Array, labels: jax.Array, softmax: Softmax) -> tuple[jax.Array, jax.Array]:
    from jax_te.kernels.hopper.softmax import logsumexp

    of_label = jnp.take_along_axis(logits, labels[:, None], axis=1, mode="clip")[:, 0]
    return logsumexp(softmax, logits), softmax.capped(of_label.astype(jnp.float32))


def reference(logits: jax.Array, labels: jax.Array, softmax: Softmax) -> tuple[jax.Array, jax.Array]:
    logits = softmax.capped(logits[:, : softmax.width].astype(jnp.float32))
    # A comparison, unlike a gather, needs no exchange of logits where the vocabulary is sharded.
    return jax.nn.logsumexp(logits, axis=1), jnp.where(_columns(logits) == labels[:, None], logits, 0).sum(1)


def _columns(matrix: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, matrix.shape, 1)
