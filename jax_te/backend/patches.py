"""A tile of which each thread holds a patch of 16 rows and 4 columns, so that short blocks stay in few threads.

Importing this module loads Pallas. Mosaic's interpreter cannot run these functions.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from jax_te.backend.ptx import THREADS, Layout, Ref

Row: TypeAlias = Any  # one row of each thread's patch

TILE = (128, 64)
_PATCH = (16, 4)
_LANES_IN_A_ROW = TILE[1] // _PATCH[1]
# A warp holds 32 rows, as two rows of 16 patches. One register holds a row of a patch.
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling((TILE, (32, TILE[1]), _PATCH)), warp_dims=(-6,), lane_dims=(-4, -3), vector_dim=-1
)


def store(ref: Ref, tile: jax.Array) -> None:
    """Write a tile into shared memory that has no transforms."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), LAYOUT))
    def write(_: object, target: ir.Value, values: mgpu.FragmentedArray) -> None:
        values.store_untiled(target, optimized=False)

    write(ref, tile)


def block_max(tile: jax.Array, block: tuple[int, int]) -> jax.Array:
    """The largest int32 in each block. The result suits elementwise arithmetic, a maximum over all, and `spread`.

    Each thread gets the maxima of the blocks that its patch meets. A block's side is 1, 16 or 32.
    """
    return _fold(arith.maxsi, tile, block)


def thread_sum(tile: jax.Array) -> jax.Array:
    """The sum of each thread's int32 values."""
    return _fold(arith.addi, tile, _PATCH)


def _fold(combine: Callable[[Any, Any], Any], tile: jax.Array, block: tuple[int, int]) -> jax.Array:
    down, across = _blocks_in_a_patch(block)
    layout = layout_of_blocks(block)
    lane_distances = _powers_below(block[1] // _PATCH[1])
    lane_distances += [_LANES_IN_A_ROW * distance for distance in _powers_below(block[0] // _PATCH[0])]
    result = plgpu.ShapeDtypeStruct((THREADS * down * across,), tile.dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=result)
    def folded(_: object, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        rows = [[vector.extract(row, [], [index]) for index in range(_PATCH[1])] for row in values.registers.flat]
        pieces = np.array(rows, object).reshape(down, _PATCH[0] // down, across, _PATCH[1] // across)
        results = np.empty(down * across, object)
        for number, (i, j) in enumerate(np.ndindex(down, across)):
            value = functools.reduce(combine, pieces[i, :, j].flat)
            for distance in lane_distances:
                value = combine(value, utils.shfl_bfly(value, distance))
            results[number] = _register([value])
        return mgpu.FragmentedArray(_registers=results, _layout=layout.to_mgpu(), _is_signed=True)

    return folded(tile)


def spread(of_blocks: jax.Array, block: tuple[int, int]) -> jax.Array:
    """The tile that has its block's float in every place."""
    down, across = _blocks_in_a_patch(block)
    result = plgpu.ShapeDtypeStruct(TILE, of_blocks.dtype, layout=LAYOUT)

    @plgpu.inline_mgpu(arg_types=(layout_of_blocks(block),), return_type=result)
    def repeat(_: object, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = np.array([vector.extract(value, [], [0]) for value in values.registers.flat], object)
        patch = own.reshape(down, across).repeat(_PATCH[0] // down, 0).repeat(_PATCH[1] // across, 1)
        return _tile([_register(list(row)) for row in patch])

    return repeat(of_blocks)


def mix_rows(mix: Callable[[Sequence[Row]], Sequence[Row]], tile: jax.Array) -> jax.Array:
    """A float tile, with `mix` applied to each 16 rows. That takes and gives a list of rows, and may use +, - and *."""
    of_a_row = plgpu.Layout.WG_STRIDED((THREADS * _PATCH[1],), vec_size=_PATCH[1]).to_mgpu()

    @plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=plgpu.ShapeDtypeStruct(TILE, tile.dtype, layout=LAYOUT))
    def mixed(_: object, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = values.registers.reshape(_PATCH[0], 1)
        rows = [mgpu.FragmentedArray(_registers=row, _layout=of_a_row, _is_signed=None) for row in registers]
        return _tile([row.registers.item() for row in mix(rows)])

    return mixed(tile)


def layout_of_blocks(block: tuple[int, int]) -> Layout:
    """That of the result of `block_max`."""
    down, across = _blocks_in_a_patch(block)
    return plgpu.Layout.WG_STRIDED((THREADS * down * across,), vec_size=1)


def _blocks_in_a_patch(block: tuple[int, int]) -> tuple[int, int]:
    return max(_PATCH[0] // block[0], 1), max(_PATCH[1] // block[1], 1)


def _powers_below(limit: int) -> list[int]:
    return [1 << exponent for exponent in range(limit.bit_length() - 1)]


def _register(values: list[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(values),), values[0].type), values)


def _tile(rows: Sequence[ir.Value]) -> mgpu.FragmentedArray:
    layout = LAYOUT.to_mgpu()
    registers = np.array(rows, object).reshape(layout.registers_shape(TILE))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
