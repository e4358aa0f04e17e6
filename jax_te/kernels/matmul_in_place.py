"""A 16-bit weight's gradient that is added to a float32 total, as a head's is for each chunk of tokens.

By default XLA writes the product to memory first, and then takes one more pass to add it.
"""

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike

from jax_te.kernels.table import Kernel


def add_product(total: jax.Array, a: jax.Array, b: jax.Array, precision: PrecisionLike) -> jax.Array:
    """`total + a.T @ b`, in float32."""
    return _ADD_PRODUCT(total, a, b, precision=precision)


def reference(total: jax.Array, a: jax.Array, b: jax.Array, precision: PrecisionLike) -> jax.Array:
    return jnp.matmul(a.T, b, precision=precision, preferred_element_type=jnp.float32) + total


_ADD_PRODUCT = Kernel("matmul_in_place", reference, is_fusion=True)
