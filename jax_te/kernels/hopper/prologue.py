"""What a cast computes from the tiles that it loads, before it quantizes them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels import dropout
from jax_te.kernels.groups import BLOCK
from jax_te.kernels.hopper import mosaic
from jax_te.quantization.quantizer import padded


@dataclasses.dataclass(frozen=True)
class Prologue:
    """An elementwise function of matrices that are cut into parts of one `width`, such as the halves of a gate.

    `fn` takes float32 tiles: one for each part of each matrix, then one for each vector along the rows, then one for
    each vector along the columns, and, if `takes_columns`, the columns' indices. Integers stay integers. It returns
    `parts` tiles, which lie side by side in the result.
    """

    fn: Callable[..., Sequence[jax.Array]]
    width: int
    matrices: tuple[jax.Array, ...]
    row_vectors: tuple[jax.Array, ...] = ()
    column_vectors: tuple[jax.Array, ...] = ()
    parts: int = 1
    takes_columns: bool = False

    def inputs(self) -> dict[str, jax.Array]:
        vectors = ([padded(vector, BLOCK) for vector in side] for side in (self.row_vectors, self.column_vectors))
        kinds = {"matrix": list(self.matrices), **dict(zip(("row", "column"), vectors, strict=True))}
        return {f"{kind}{n}": array for kind, arrays in kinds.items() for n, array in enumerate(arrays)}

    def load_vectors(self, ins: dict[str, Any], row: Any, column: Any, tile: tuple[int, int]) -> list[jax.Array]:
        """In a kernel, `fn`'s vectors for the tile at this corner."""
        kinds = (("row", self.row_vectors, row), ("column", self.column_vectors, column))
        return [
            mosaic.load_vector(ins[f"{kind}{n}"].at[pl.ds(start, tile[axis])], axis, tile)
            for axis, (kind, vectors, start) in enumerate(kinds)
            for n in range(len(vectors))
        ] + ([column_indices(column, tile)] if self.takes_columns else [])


def column_indices(first: Any, tile: tuple[int, int]) -> jax.Array:
    return first + plgpu.broadcasted_iota(jnp.int32, tile, 1, layout=mosaic.WGMMA)


def dropped(rate: float, tile: jax.Array, seeds: jax.Array, columns: jax.Array) -> list[jax.Array]:
    """`Dropout` on a tile."""
    return [jnp.where(dropout.keeps(seeds, columns, rate), tile * dropout.gain(rate), 0.0)]
