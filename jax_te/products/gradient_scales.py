"""Scales for the gradients behind `log_probs`, whose size goes with the advantages and so can jump between two steps.

A delayed scale would clip after such a jump. So the gradient that enters a chain of products is measured. A gradient
inside the chain comes out of a fused kernel, which needs its scale beforehand. The ratio of the inner gradient to the
entering one does not depend on the advantages, and the two delayed scales give that ratio.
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
    """A product's delayed `scales`, moved as far as the scale of the gradient `source` has from its delayed one.

    If either delayed scale is unset, so is the result.
    """
    form = source.rowwise or source.columnwise
    if form is None:
        return measured(scales)
    expected = scales_of_source[GRAD_OUTPUT]
    moved = scales / expected / _HEADROOM / form.scale_inv
    return jnp.where((expected != UNSET) & jnp.isfinite(moved), moved, UNSET)
