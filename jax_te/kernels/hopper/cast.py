"""The Hopper kernel that maps tiles elementwise, and writes the result as FP8 in both layouts, in one pass."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te import floats
from jax_te.kernels import mosaic
from jax_te.kernels.writer import OperandWriter, as_operand, send
from jax_te.operand import Operand, Request

TILE = (64, 64)


@dataclasses.dataclass(frozen=True)
class TileMap:
    """An elementwise function of matrices that are cut into parts of one `width`, such as the halves of a gate.

    `fn` takes float32 tiles: one for each part of each matrix, then one for each vector along the rows, then one for
    each vector along the columns. It returns `parts` tiles, which lie side by side in the result.
    """

    fn: Callable[..., Sequence[jax.Array]]
    width: int
    matrices: tuple[jax.Array, ...]
    row_vectors: tuple[jax.Array, ...] = ()
    column_vectors: tuple[jax.Array, ...] = ()
    parts: int = 1

    def inputs(self) -> dict[str, jax.Array]:
        kinds = {"matrix": self.matrices, "row": self.row_vectors, "column": self.column_vectors}
        return {f"{kind}{n}": array for kind, arrays in kinds.items() for n, array in enumerate(arrays)}

    def load_vectors(self, given: dict[str, Any], row: Any, column: Any, tile: tuple[int, int]) -> list[jax.Array]:
        """In a kernel, `fn`'s vectors for the tile at this corner."""
        kinds = (("row", self.row_vectors, row), ("column", self.column_vectors, column))
        return [
            mosaic.load_vector(given[f"{kind}{n}"].at[pl.ds(start, tile[axis])], axis, tile)
            for axis, (kind, vectors, start) in enumerate(kinds)
            for n in range(len(vectors))
        ]


def quantize_tiles(source: TileMap, scales: jax.Array | None, request: Request) -> Operand:
    """The requested forms of the map's result, under one scale for the whole tensor."""
    if request.quantizes and scales is None:
        assert request.quantizer is not None
        amax = floats.amax(_run(source, None, Request(amax=True))["amax"])
        scales, request = request.quantizer.scale_for(amax)[None], dataclasses.replace(request, column=0)
    return as_operand(_run(source, scales, request))


def _run(source: TileMap, scales: jax.Array | None, request: Request) -> dict[str, jax.Array]:
    rows, width = len(source.matrices[0]), source.width
    tile = TILE
    grid = (rows // tile[0], width // tile[1])
    pieces = [(f"matrix{n}", start) for n, m in enumerate(source.matrices) for start in range(0, m.shape[1], width)]
    inputs = source.inputs()
    if request.quantizes and scales is not None:
        inputs["scales"] = scales
    writer = OperandWriter(request, rows, width, source.parts, tile)
    outputs = writer.outputs()
    if request.amax:
        outputs["amax"] = jax.ShapeDtypeStruct((grid[0] * grid[1],), jnp.float32)
    if request.column_sum:
        outputs["column_sum"] = jax.ShapeDtypeStruct((grid[0], width * source.parts), jnp.float32)
    scratch = writer.scratch(1) | {
        "loaded": [mosaic.shared_tile(tile, inputs[name].dtype) for name, _ in pieces],
        "arrival": plgpu.Barrier(num_arrivals=len(pieces)),
    }

    def body(given: dict[str, Any], made: dict[str, Any], shared: dict[str, Any]) -> None:
        # From the end, because that is the part which the previous kernel has left in the cache.
        index = grid[0] * grid[1] - 1 - jax.lax.axis_index("tile")
        i, j = mosaic.divide(index, grid[1])
        row, column = i * tile[0], j * tile[1]
        for (name, start), buffer in zip(pieces, shared["loaded"], strict=True):
            window = given[name].at[pl.ds(row, tile[0]), pl.ds(start + column, tile[1])]
            plgpu.copy_gmem_to_smem(window, buffer, shared["arrival"])
        vectors = source.load_vectors(given, row, column, tile)
        scale = writer.scale(given)
        plgpu.barrier_wait(shared["arrival"])

        results = source.fn(*map(mosaic.load_tile, shared["loaded"]), *vectors)
        thread_amax = writer.stage(results, scale, shared, 0)
        send([writer], shared, 0, made, row, column)
        for part, result in enumerate(results if request.column_sum else ()):
            made["column_sum"][i, pl.ds(part * width + column, tile[1])] = jnp.sum(result, axis=0)
        if request.amax:
            made["amax"][index] = jnp.max(thread_amax)
        pl.when(index == 0)(lambda: writer.write_scale_inv(made, scale))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return mosaic.launch("quantize_tiles", body, outputs, scratch, grid=(grid[0] * grid[1],), grid_names=("tile",))(
        inputs
    )
