"""The arithmetic of a LoRA adapter beside a product, in high precision."""

import contextlib
from typing import NamedTuple

import jax

from jax_te.backend import explicit_axes
from jax_te.backend.labels import label
from jax_te.kernels.pending import ADAPTER


def adapter_label() -> contextlib.AbstractContextManager[None]:
    """The scope by which `explain` knows why these products are not FP8."""
    return label(left=ADAPTER)


class LowRank(NamedTuple):
    """The addition `a @ b` to a weight, or the gradients of the two. They are `[in, rank]` and `[rank, out]`."""

    a: jax.Array
    b: jax.Array

    def added_to(self, y: jax.Array, x: jax.Array) -> jax.Array:
        """`y`, which is the product of `x` and the weight, plus that of `x` and the adapter. It is for autodiff."""

        def term(x: jax.Array, factors: LowRank) -> jax.Array:
            return factors.term(x.astype(y.dtype))

        return y + explicit_axes.run_automatically(term, explicit_axes.spec_of(y), x, self)

    def term(self, x: jax.Array) -> jax.Array:
        """The adapter's term in the result, in the type of `x`."""
        with adapter_label():
            return x @ self.a.astype(x.dtype) @ self.b.astype(x.dtype)
