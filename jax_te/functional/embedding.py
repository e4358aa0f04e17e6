"""The look-up of an embedding."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def look_up(table: jax.Array, indices: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rows of `table`, as `dtype`. An index outside the table gives NaN."""
    return table.at[indices].get(mode="fill", wrap_negative_indices=False).astype(dtype)


@look_up.defjvp
def _look_up_jvp(
    dtype: DTypeLike, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    table, indices = primals
    # The gradient adds up atomically, which for a common token is slow and inexact in 16 bits.
    wide = tangents[0].astype(jnp.promote_types(table.dtype, jnp.float32))
    rows = wide.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return look_up(table, indices, dtype), rows.astype(dtype)
