"""A product that has not run yet."""

import contextlib
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.backend.labels import label, shape_field
from jax_te.quantization.tensor import QuantizedTensor

ADAPTER = "it is a LoRA adapter"  # `explain`'s reason why such a product is not FP8


class LowRankTerm(NamedTuple):
    """An adapter's term `hidden @ factor`. They are `[M, rank]` and `[rank, N]`, in the type of the result."""

    hidden: jax.Array
    factor: jax.Array

    def evaluate(self) -> jax.Array:
        with label(left=ADAPTER):
            return self.hidden @ self.factor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PendingMatmul:
    """`a @ b.T + bias + addend`, held back so that what follows the product can join its kernel.

    Attributes:
      a, b: `[..., M, K]` and `[..., N, K]`. Both are contiguous along the contraction, as Hopper needs.
      bias, addend: `[N]` and `[..., M, N]`, or None.
      dtype: The result's type, to which the whole sum is rounded once.
      split: Whether partial sums are promoted to float32 as they go.
      role: "fprop", "dgrad" or "wgrad", for `explain`.
      low_rank: A further term.
    """

    a: QuantizedTensor
    b: QuantizedTensor
    bias: jax.Array | None
    addend: jax.Array | None
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    split: bool = dataclasses.field(metadata={"static": True})
    role: str = dataclasses.field(metadata={"static": True})
    low_rank: LowRankTerm | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.a.shape[:-1], self.b.shape[-2]

    @property
    def depth(self) -> int:
        """K, the number of terms in each sum."""
        return self.a.shape[-1]

    @property
    def has_block_scales(self) -> bool:
        return self.a.block is not None or self.b.block is not None

    def label(self) -> contextlib.AbstractContextManager[None]:
        """The scope by which `explain` recognizes this product in a compiled program."""
        return product_label(self.role, (*self.shape, self.depth), self.a, self.b)


def product_label(
    role: str, sizes: tuple[int, ...], a: QuantizedTensor, b: QuantizedTensor
) -> contextlib.AbstractContextManager[None]:
    shape = shape_field(sizes)
    return label(kind="product", role=role, shape=shape, operands=f"{a.data.dtype} {b.data.dtype}")


def with_terms(y: jax.Array, bias: jax.Array | None, addend: jax.Array | None, dtype: DTypeLike) -> jax.Array:
    """A float32 product plus its bias and its addend, rounded once."""
    for term in (bias, addend):
        if term is not None:
            y += jnp.broadcast_to(term.astype(jnp.float32), y.shape)
    return y.astype(dtype)
