"""The plain Hopper FP8 product, whose epilogue applies the scales, a bias, dropout and a residual."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.kernels.hopper import mosaic, scale_tables, tma
from jax_te.kernels.hopper.mainloop import fp8_product
from jax_te.kernels.hopper.prologue import column_indices, dropped
from jax_te.kernels.hopper.tiling import (
    WGMMA_M,
    Tile,
    Tiling,
    choose_tiling,
)
from jax_te.kernels.steps import BoundStep
from jax_te.quantization.quantizer import QuantizedTensor, padded


def scale_inputs(a: QuantizedTensor, b: QuantizedTensor) -> dict[str, jax.Array]:
    return {"a_scale": a.scale_inv.reshape(1), "b_scale": b.scale_inv.reshape(1)}


def accumulation(a: QuantizedTensor, b: QuantizedTensor, split: bool) -> str:
    """Which main loop a product takes, as `choose_tiling` names them."""
    if scale_tables.varies_with_depth(a) or scale_tables.varies_with_depth(b):
        return "blocks" if b.block is None or b.block[0] > 1 else "narrow blocks"
    return "split" if split else "fast"


class ScaledProduct:
    """The inputs of `fp8_product` for any kind of scales, and the start of an epilogue: the scales and a bias."""

    def __init__(self, a: QuantizedTensor, b: QuantizedTensor, bias: jax.Array | None, tiling: Tiling) -> None:
        # TMA needs rows of whole multiples of 16 bytes. Only unusual widths are copied for that.
        self.a, self.b, self.per_tensor = padded(a.data, 16), padded(b.data, 8, 16), not (a.block or b.block)
        if self.per_tensor:
            self.block_scales, self.inputs = None, scale_inputs(a, b)
        else:
            stepwise = scale_tables.varies_with_depth(a) or scale_tables.varies_with_depth(b)
            tables = [scale_tables.table(operand, stepwise) for operand in (a, b)]
            self.block_scales, self.inputs = scale_tables.arrange(tables[0], tables[1], b.block, tiling, stepwise)
            if self.block_scales and not self.block_scales.b_is_even:
                self.block_scales, self.inputs["b_units"] = scale_tables.relative(self.block_scales, len(b.data))
        if bias is not None:
            self.inputs["bias"] = padded(bias, tiling.span[1])  # only TMA stops at an edge by itself

    def run(self, tile: Tile, ins: dict[str, Any], width: int) -> Callable[[int, int], jax.Array]:
        """Multiply. Returns what gives the chunk of that `width` at a corner of the warpgroup's part."""
        blocks = tile.accumulate()
        scale = ins["a_scale"][0] * ins["b_scale"][0] if self.per_tensor else None

        def chunk(row: int, column: int) -> jax.Array:
            y = blocks[row // WGMMA_M][:, column : column + width]
            if not self.block_scales:
                y = y * scale if scale is not None else scale_tables.scaled(y, tile, ins, row, column)
            if "bias" in ins:
                y += mosaic.load_vector(ins["bias"].at[pl.ds(tile.column + column, width)], 1, y.shape)
            return y

        return chunk


@functools.partial(jax.jit, static_argnames=("dtype", "split", "tiling"))
def matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    bias: jax.Array | None,
    addend: jax.Array | None,
    *,
    dtype: jnp.dtype,
    split: bool,
    dropout: BoundStep | None = None,
    tiling: Tiling | None = None,
) -> jax.Array:
    shape = (a.shape[0], b.shape[0])
    tiling = tiling or choose_tiling(*shape, a.shape[1], accumulation(a, b, split))
    product = ScaledProduct(a, b, bias, tiling)
    output = jax.ShapeDtypeStruct((len(product.a), len(product.b)), dtype)
    block_scales, inputs = product.block_scales, product.inputs
    row_bytes = 64 if block_scales else 128  # block scales need some of the room
    chunk = (WGMMA_M, row_bytes // dtype.itemsize)  # each warpgroup fills two buffers of this shape in turn
    corners = tiling.corners(chunk[1])
    scratch = {"y": tma.buffer_for(output.shape, (2, 2, *chunk), dtype)}
    if dropout is not None:
        inputs["seeds"] = padded(dropout.params[0], tiling.span[0])
    if addend is not None:
        inputs["addend"], scratch["added"] = padded(addend.astype(dtype), 8), plgpu.Barrier(num_barriers=4)

    def epilogue(tile: Tile, ins: dict[str, Any], outs: dict[str, Any], smem: dict[str, Any]) -> None:
        windows = [(pl.ds(tile.row + row, chunk[0]), pl.ds(tile.column + column, chunk[1])) for row, column in corners]
        views = tma.for_threads(smem["y"]), tma.for_copies(smem["y"])
        buffers, copied = ([view.at[tile.warpgroup, index % 2] for index in range(len(corners))] for view in views)

        def arrival(index: int) -> Any:
            return smem["added"].at[2 * tile.warpgroup + index % 2]

        def fetch_addend(index: int) -> None:
            plgpu.copy_gmem_to_smem(ins["addend"].at[windows[index]], copied[index], arrival(index))

        if addend is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for index, window in enumerate(windows):
                fetch_addend(index) if index < 2 else plgpu.async_prefetch(ins["addend"].at[window])
        chunk_at = product.run(tile, ins, chunk[1])
        for index, (row, column) in enumerate(corners):
            y = chunk_at(row, column)
            if dropout is not None:
                seeds = mosaic.load_vector(ins["seeds"].at[windows[index][0]], 0, chunk)
                (y,) = dropped(dropout.step.rate, y, seeds, column_indices(tile.column + column, chunk))  # type: ignore[attr-defined]
            if addend is None:
                plgpu.wait_smem_to_gmem(min(1, len(corners) - 1), wait_read_only=True)
            else:
                plgpu.barrier_wait(arrival(index))
                y += mosaic.load_tile(buffers[index])
            buffers[index][...] = y.astype(dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(copied[index], outs["y"].at[windows[index]])
            if addend is not None and index + 2 < len(corners):
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                fetch_addend(index + 2)

    return fp8_product(
        product.a,
        product.b,
        split=split,
        tiling=tiling,
        epilogue=epilogue,
        inputs=inputs,
        outputs={"y": output},
        scratch=scratch,
        scratch_bytes=4 * WGMMA_M * row_bytes,
        block_scales=block_scales,
        has_light_epilogue=product.per_tensor,
    )["y"][: shape[0], : shape[1]]
