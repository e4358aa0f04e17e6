"""The first values of parameters."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike


def drawn_in_float32(initializer: nnx.Initializer) -> nnx.Initializer:
    """`initializer`, made to draw in at least float32 and to round its result to the type that is asked for.

    A seed then gives the same model in every type. JAX's own normal draw in bfloat16 has only 128 different values,
    and their mean is off by 1% of their deviation.
    """

    def draw(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array | nnx.VariableMetadata:
        drawn = initializer(key, shape, jnp.promote_types(dtype, jnp.float32))
        if isinstance(drawn, nnx.VariableMetadata):  # from `nnx.with_partitioning`
            return dataclasses.replace(drawn, raw_value=drawn.raw_value.astype(dtype))
        return jax.tree.map(lambda array: array.astype(dtype), drawn)  # Linen's annotation is a tree around it

    return draw  # type: ignore[return-value]
