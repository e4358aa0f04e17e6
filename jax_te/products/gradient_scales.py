"""Scales for the gradients behind `log_probs`, whose size goes with the advantages and so can jump between two steps.

A delayed scale would clip them. So the gradient that enters a chain of products is measured. One that a fused kernel
makes from it cannot be, but the ratio of the two does not depend on their size, and their delayed scales tell that.
"""

import jax
import jax.numpy as jnp

from jax_te.quantization.operand import Operand
from jax_te.quantization.quantizer import UNSET
from jax_te.scaling.state import GRAD_OUTPUT

_HEADROOM = 32  # for a change in that ratio; E5M2 has 24 more powers of two above its subnormals


def measured(scales: jax.Array) -> jax.Array:
    """A product's delayed `scales`, for a gradient that is to be measured."""
    return jnp.full_like(scales, UNSET)


def following(scales: jax.Array, source: Operand, scales_of_source: jax.Array) -> jax.Array:
    """The same for a gradient that is made from `source`, which has been cast. Unset scales give unset ones."""
    form = source.rowwise or source.columnwise
    if form is None:
        return measured(scales)
    expected = scales_of_source[GRAD_OUTPUT]
    moved = scales / expected / _HEADROOM / form.scale_inv
    return jnp.where((expected != UNSET) & jnp.isfinite(moved), moved, UNSET)
