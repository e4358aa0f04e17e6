"""A LoRA adapter's share of a dense rule's two passes. Its thin products join the casts, and its term the product."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_te.kernels import low_rank
from jax_te.kernels.low_rank import Thin
from jax_te.kernels.pending import LowRankTerm, PendingMatmul
from jax_te.kernels.steps import Steps
from jax_te.products.low_rank import LowRank
from jax_te.quantization.operand import Operand, Request


def cast_input(
    steps: Steps, x: jax.Array, scales: jax.Array | None, request: Request, adapter: LowRank, dtype: jnp.dtype
) -> tuple[Operand, jax.Array | None]:
    """`cast.forward`, and the steps' output times the adapter's first factor."""
    operand, products = low_rank.forward(steps, x, scales, Thin(of_rows=adapter.a.astype(dtype)), request)
    return operand, products.of_rows


def with_term(
    product: PendingMatmul | jax.Array, hidden: jax.Array | None, factor: jax.Array, addend: jax.Array | None = None
) -> PendingMatmul | jax.Array:
    """`product + hidden @ factor + addend`. A large addend comes last, or it would round the term away."""
    assert hidden is not None
    term = LowRankTerm(hidden.astype(product.dtype), factor.astype(product.dtype))
    if isinstance(product, PendingMatmul):
        return dataclasses.replace(product, low_rank=term, addend=addend)
    y = product + term.evaluate()
    return y if addend is None else y + addend


class AdapterWayBack:
    """One adapter in one backward pass. First `cast` or `take` gets the gradient of its product's result."""

    def __init__(self, adapter: LowRank, hidden: jax.Array) -> None:
        self.adapter = adapter
        self.factors = Thin(of_rows=adapter.b.T.astype(hidden.dtype), of_columns=hidden)
        self.products = Thin()  # the gradient of `hidden`, and the transposed one of `b`
        self.of_a: jax.Array | None = None

    def cast(
        self,
        steps: Steps,
        x: jax.Array | None,
        dy: jax.Array,
        scales: jax.Array | None,
        request: Request,
        seed: jax.Array | None,
        following: "AdapterWayBack | None",
    ) -> tuple[Operand, Steps]:
        """`cast.backward`. The steps' output is the input of the `following` adapter, so that one's `a` is done too."""
        factors = self.factors
        if following is not None and steps:
            factors = factors._replace(of_output=following.products.of_rows)
        gradient, of_steps, self.products = low_rank.backward(steps, x, dy, scales, factors, request, seed)
        if following is not None:
            following.of_a = self.products.of_output
        return gradient, of_steps

    def take(self, dy: jax.Array | None) -> None:
        assert dy is not None
        _, self.products = low_rank.forward((), dy, None, self.factors, Request())

    def added_to(self, dgrad: PendingMatmul | jax.Array) -> PendingMatmul | jax.Array:
        return with_term(dgrad, self.products.of_rows, self.adapter.a.T)

    def gradients(self, steps: Steps, x: jax.Array | None) -> LowRank:
        """The product's input is the output of the `steps` on `x`."""
        of_hidden, of_b, _ = self.products
        assert x is not None and of_hidden is not None and of_b is not None
        of_a = low_rank.of_columns_again(steps, x, of_hidden) if self.of_a is None else self.of_a
        return LowRank(of_a.astype(self.adapter.a.dtype), of_b.T.astype(self.adapter.b.dtype))
