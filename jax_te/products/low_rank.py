"""The arithmetic of a LoRA adapter beside a product, in high precision."""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_te.backend import explicit_axes
from jax_te.backend.labels import label


def adapter_label() -> contextlib.AbstractContextManager[None]:
    """The scope by which `explain` knows why these products are not FP8."""
    return label(left="it is a LoRA adapter")


class LowRank(NamedTuple):
    """The addition `a @ b` to a weight, or the gradients of the two. They are `[in, rank]` and `[rank, out]`."""

    a: jax.Array
    b: jax.Array

    def added_to(self, y: jax.Array, x: jax.Array) -> jax.Array:
        """`y`, which is the product of `x` and the weight, plus that of `x` and the adapter. It is for autodiff."""

        def term(x: jax.Array, factors: LowRank) -> jax.Array:
            return factors.forward(x.astype(y.dtype))[1]

        return y + explicit_axes.run_automatically(term, explicit_axes.spec_of(y), x, self)

    def forward(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`x @ a`, and the adapter's term in the result. Both have the type of `x`."""
        with adapter_label():
            hidden = x @ self.a.astype(x.dtype)
            return hidden, hidden @ self.b.astype(x.dtype)

    def backward(self, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The gradient of `x @ a`, and the adapter's term in the gradient of `x`."""
        return LowRank(self.b.T, self.a.T).forward(dy)

    def gradients(self, x: jax.Array, hidden: jax.Array, of_hidden: jax.Array, dy: jax.Array) -> "LowRank":
        """From the inputs and the first results of `forward` and `backward`."""
        with adapter_label():
            of_a = jnp.matmul(x.T, of_hidden, preferred_element_type=jnp.float32)
            of_b = jnp.matmul(hidden.T, dy, preferred_element_type=jnp.float32)
        return LowRank(of_a.astype(self.a.dtype), of_b.astype(self.b.dtype))
