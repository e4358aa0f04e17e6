"""What a cast computes from the tiles that it loads, before it quantizes them."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_te.kernels import dropout
from jax_te.kernels.groups import BLOCK
from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.mosaic import Arrays, Index, Refs
from jax_te.quantization.blocks import padded


@dataclasses.dataclass(frozen=True)
class Prologue:
    """An elementwise function of matrices that are cut into parts of one `width`, such as the halves of a gate.

    `fn` takes float32 tiles: one for each part of each matrix, then one for each vector along the rows, then one for
    each vector along the columns, and, if `takes_columns`, the columns' indices. Integers stay integers. It returns
    `parts` tiles, which lie side by side in the result.

    Only `block_cast` takes the last three fields. With `sums_rows`, `fn` returns one more tile, and the kernel's output
    "row_sum" has the sums of its rows, a line for each 64 columns. `row_index` picks the rows of the only matrix. The
    result is `rounded_to` a type of 16 bits, if one is given, before it is quantized.
    """

    fn: Callable[..., Sequence[jax.Array]]
    width: int
    matrices: tuple[jax.Array, ...]
    row_vectors: tuple[jax.Array, ...] = ()
    column_vectors: tuple[jax.Array, ...] = ()
    parts: int = 1
    takes_columns: bool = False
    sums_rows: bool = False
    row_index: jax.Array | None = None
    rounded_to: jnp.dtype | None = None

    @classmethod
    def of(cls, matrix: jax.Array) -> "Prologue":
        """The prologue that passes a matrix on as it is."""
        return cls(_unchanged, matrix.shape[1], (matrix,))

    @property
    def is_copy(self) -> bool:
        return self.fn is _unchanged

    @property
    def rows(self) -> int:
        return len(self.matrices[0])

    @property
    def pieces(self) -> list[tuple[str, int]]:
        """For each tile that `fn` takes from a matrix: the name of that input, and the column where its part starts."""
        return [
            (f"matrix{number}", start)
            for number, matrix in enumerate(self.matrices)
            for start in range(0, matrix.shape[1], self.width)
        ]

    def inputs(self) -> Arrays:
        """The kernel's inputs. Only TMA stops at an edge by itself, so the vectors are filled up to whole tiles."""
        inputs = {f"matrix{number}": matrix for number, matrix in enumerate(self.matrices)}
        inputs |= {f"row{number}": padded(vector, BLOCK) for number, vector in enumerate(self.row_vectors)}
        inputs |= {f"column{number}": padded(vector, BLOCK) for number, vector in enumerate(self.column_vectors)}
        return inputs

    def load_vectors(self, ins: Refs, row: Index, column: Index, tile: tuple[int, int]) -> list[jax.Array]:
        """In a kernel, `fn`'s vectors for the tile at this corner."""
        vectors = []
        for number in range(len(self.row_vectors)):
            vectors.append(mosaic.load_vector(ins[f"row{number}"].at[pl.ds(row, tile[0])], 0, tile))
        for number in range(len(self.column_vectors)):
            vectors.append(mosaic.load_vector(ins[f"column{number}"].at[pl.ds(column, tile[1])], 1, tile))
        if self.takes_columns:
            vectors.append(mosaic.indices(column, tile, 1))
        return vectors


def _unchanged(tile: jax.Array) -> list[jax.Array]:
    return [tile]


def dropped(rate: float, tile: jax.Array, seeds: jax.Array, columns: jax.Array) -> list[jax.Array]:
    """`Dropout` on a tile."""
    return [jnp.where(dropout.keeps(seeds, columns, rate), tile * dropout.gain(rate), 0.0)]
