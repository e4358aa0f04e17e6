"""The softmax of a cross-entropy, and the step from its logits to their gradient."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.kernels.steps import BoundStep, Step

Tanh = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Softmax:
    """A softmax over the first `width` columns, of logits that are capped unless `softcap` is 0."""

    width: int
    softcap: float = 0.0

    def capped(self, logits: jax.Array, tanh: Tanh = jnp.tanh) -> jax.Array:
        if not self.softcap:
            return logits
        return self.softcap * tanh(logits * (1 / self.softcap))

    def tempered(self, logits: jax.Array, inverse_temperatures: jax.Array) -> jax.Array:
        """Float32 logits after the cap, and after each row's temperature."""
        return self.capped(logits.astype(jnp.float32)) * inverse_temperatures[:, None]

    def without_cap(self) -> "Softmax":
        return Softmax(self.width)


@dataclasses.dataclass(frozen=True)
class SoftmaxGradient(Step):
    """From logits to their gradient.

    Parameters, all vectors along the rows: the `logsumexp`, its gradient, that of the label's logit, and the label.
    """

    softmax: Softmax

    def elementwise(self, logits: jax.Array, *spread: jax.Array, tanh: Tanh = jnp.tanh) -> jax.Array:
        """`spread` has the parameters and then the columns' indices, in shapes that broadcast to the logits."""
        total, of_total, of_label, labels, columns = spread
        logits = self.softmax.capped(logits, tanh)
        gradient = jnp.exp(logits - total) * of_total + jnp.where(columns == labels, of_label, 0.0)
        if softcap := self.softmax.softcap:
            gradient *= 1.0 - logits * logits * softcap**-2
        return jnp.where(columns < self.softmax.width, gradient, 0.0)

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        columns = jax.lax.broadcasted_iota(jnp.int32, x.shape, 1)
        return self.elementwise(x, *(param[:, None] for param in params), columns)


@dataclasses.dataclass(frozen=True)
class TemperedSoftmaxGradient(Step):
    """`SoftmaxGradient` for logits that are divided by a temperature after their cap.

    Parameters: each row's inverse temperature, and then those of `SoftmaxGradient`.
    """

    softmax: Softmax

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        inverse_temperatures, *others = params
        tempered, pull_back = jax.vjp(lambda logits: self.softmax.tempered(logits, inverse_temperatures), x)
        (gradient,) = pull_back(SoftmaxGradient(self.softmax.without_cap())(tempered, *others))
        return gradient


class LossRows(NamedTuple):
    """Each row's label, the gradients of its `logsumexp` and of its label's logit, and its inverse temperature."""

    labels: jax.Array
    of_logsumexp: jax.Array
    of_label: jax.Array
    inverse_temperatures: jax.Array | None

    def step(self, softmax: Softmax, z_loss: float, logsumexp: jax.Array) -> BoundStep:
        """From the logits to their gradient. The z-loss adds its part to that of the `logsumexp`."""
        of_logsumexp = self.of_logsumexp * (1 + 2 * z_loss * logsumexp) if z_loss else self.of_logsumexp
        params = (logsumexp, of_logsumexp, self.of_label, self.labels)
        if self.inverse_temperatures is None:
            return BoundStep(SoftmaxGradient(softmax), params)
        return BoundStep(TemperedSoftmaxGradient(softmax), (self.inverse_temperatures, *params))
