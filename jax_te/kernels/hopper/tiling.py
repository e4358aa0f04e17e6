"""The Hopper product whose epilogue applies the float32 scales, a bias and a residual, and rounds once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels import mosaic, platform, scale_tables
from jax_te.kernels.mainloop import DEPTH, ROWS, Tile, Tiling, fp8_product
from jax_te.quantize import QuantizedTensor


def choose_tiling(rows: int, columns: int) -> Tiling:
    """The largest tiles that still give most multiprocessors some work."""
    for tiling in (Tiling(256, 128, "a"), Tiling(128, 128, None)):
        if pl.cdiv(rows, tiling.rows) * pl.cdiv(columns, tiling.columns) >= 0.7 * platform.multiprocessors():
            return tiling
    return Tiling(128, 64, None)


def scale_inputs(a: QuantizedTensor, b: QuantizedTensor) -> dict[str, jax.Array]:
    return {"a_scale": a.scale_inv.reshape(1), "b_scale": b.scale_inv.reshape(1)}


@functools.partial(jax.jit, static_argnames=("dtype", "split", "tiling"))
def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: jnp.dtype,
    split: bool,
    tiling: Tiling | None = None,
) -> jax.Array:
    shape = (a.shape[0], b.shape[0])
    tiling = tiling or choose_tiling(*shape)
    operands, per_tensor = [a.data, b.data], not (a.block or b.block)
    if per_tensor:
        block_scales, inputs = None, scale_inputs(a, b)
    else:
        stepwise = scale_tables.varies_with_depth(a) or scale_tables.varies_with_depth(b)
        tables = [scale_tables.table(operand, stepwise) for operand in (a, b)]
        block_scales, inputs = scale_tables.arrange(tables[0], tables[1], b.block, tiling, stepwise)
        operands = [scale_tables.padded(data, ROWS, DEPTH) for data in operands]
        addend = None if addend is None else scale_tables.padded(addend, ROWS, ROWS)
    row_bytes = 64 if block_scales else 128  # block scales need some of the room
    chunk = (ROWS, row_bytes // dtype.itemsize)  # each warpgroup has two buffers of this shape, which it fills in turn
    corners = tiling.corners(chunk[1])
    scratch = {"y": mosaic.shared_tile((2, 2, *chunk), dtype)}
    if bias is not None:
        inputs["bias"] = scale_tables.padded(bias, tiling.span[1])  # only the copy engine stops at an edge by itself
    if addend is not None:
        inputs["addend"], scratch["added"] = addend.astype(dtype), plgpu.Barrier(num_barriers=4)

    def epilogue(tile: Tile, given: dict[str, Any], made: dict[str, Any], shared: dict[str, Any]) -> None:
        windows = [(pl.ds(tile.row + row, chunk[0]), pl.ds(tile.column + column, chunk[1])) for row, column in corners]
        buffers = [shared["y"].at[tile.warpgroup, index % 2] for index in range(len(corners))]

        def arrival(index: int) -> Any:
            return shared["added"].at[2 * tile.warpgroup + index % 2]

        def fetch_addend(index: int) -> None:
            plgpu.copy_gmem_to_smem(given["addend"].at[windows[index]], buffers[index], arrival(index))

        if addend is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for index, window in enumerate(windows):
                fetch_addend(index) if index < 2 else plgpu.async_prefetch(given["addend"].at[window])
        blocks = tile.accumulate()
        scale = given["a_scale"][0] * given["b_scale"][0] if per_tensor else None
        for index, (row, column) in enumerate(corners):
            y = blocks[row // ROWS][:, column : column + chunk[1]]
            if not block_scales:
                y = y * scale if scale is not None else scale_tables.scaled(y, tile, given, row, column)
            if bias is not None:
                y += mosaic.load_vector(given["bias"].at[windows[index][1]], 1, chunk)
            if addend is None:
                plgpu.wait_smem_to_gmem(min(1, len(corners) - 1), wait_read_only=True)
            else:
                plgpu.barrier_wait(arrival(index))
                y += mosaic.load_tile(buffers[index])
            buffers[index][...] = y.astype(dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffers[index], made["y"].at[windows[index]])
            if addend is not None and index + 2 < len(corners):
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                fetch_addend(index + 2)

    return fp8_product(
        operands[0],
        operands[1],
        split=split,
        tiling=tiling,
        epilogue=epilogue,
        inputs=inputs,
        outputs={"y": jax.ShapeDtypeStruct((len(operands[0]), len(operands[1])), dtype)},
        scratch=scratch,
        scratch_bytes=4 * ROWS * row_bytes,
        block_scales=block_scales,
    )["y"][: shape[0], : shape[1]]
