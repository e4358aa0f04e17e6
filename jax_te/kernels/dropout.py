"""Dropout's mask as a hash of a seed and an index, so that every kernel and every pass can make it again."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_te.kernels.steps import Step
from jax_te.quantization.stochastic_rounding import random_bits


def row_seeds(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    return jax.lax.bitcast_convert_type(jax.random.bits(key, shape, jnp.uint32), jnp.int32)


def keeps(seeds: jax.Array, columns: jax.Array, rate: float) -> jax.Array:
    """Whether the values in these int32 `columns` of the rows with these `seeds` stay."""
    return random_bits(seeds, columns) >= min(round(rate * 2**32), 2**32 - 1) - 2**31


def gain(rate: float) -> float:
    """The factor for the values that stay."""
    return 1 / (1 - rate) if rate < 1 else 0.0


@dataclasses.dataclass(frozen=True)
class Dropout(Step):
    """Parameters: the `row_seeds`, a vector. The step is its own gradient."""

    rate: float

    def __call__(self, x: jax.Array, *params: jax.Array) -> jax.Array:
        (seeds,) = params
        columns = jnp.arange(x.shape[1], dtype=jnp.int32)
        return jnp.where(keeps(seeds[:, None], columns[None], self.rate), x * gain(self.rate), 0.0)
