"""Operands and scales in the shapes that the Hopper products take, whatever their blocks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.mosaic import Arrays, Refs
from jax_te.kernels.hopper.tiling import TILE_K, WGMMA_M, BlockScales, Tile, Tiling
from jax_te.quantization import floats
from jax_te.quantization.blocks import padded
from jax_te.quantization.tensor import QuantizedTensor

# A sum of 2^22 products of FP8 values stays below 2^48, so with these limits a relative total stays below 2^127.
_LARGEST_SCALE = 2.0**8
_SMALLEST_UNIT = 2.0**-63


def table(q: QuantizedTensor, stepwise: bool) -> jax.Array:
    """The scale of each row of `[..., rows, K]`, as `[..., steps, rows]` if `stepwise`, otherwise `[..., 1, rows]`."""
    scales = q.expanded_scale_inv() if q.block is None else jnp.repeat(q.scale_inv, q.block[0], axis=-2)
    steps = -(-q.shape[-1] // TILE_K) if stepwise else 1
    return jnp.broadcast_to(scales[..., : q.shape[-2], :].mT, (*q.shape[:-2], steps, q.shape[-2]))


def arrange(
    a: jax.Array, b: jax.Array, b_block: tuple[int, int] | None, tiling: Tiling, stepwise: bool
) -> tuple[BlockScales | None, Arrays]:
    """Two tables, either as the scales of `fp8_product`'s steps or as the inputs of its epilogue."""
    a = padded(a, tiling.span[0])
    b = padded(b, tiling.span[1])
    if stepwise:
        return BlockScales(a, b, b_is_even=b_block is None or b_block[0] % tiling.columns == 0), {}
    return None, {"a_scale": a, "b_scale": b}


def relative(scales: BlockScales, columns: int) -> tuple[BlockScales, jax.Array]:
    """For a sum in relative units: each step's scales of `b` become the ratio of the previous step's to its own.

    The second result has the last step's scales. If a total might leave float32's range in those units, it is zeros
    instead, and the scales stay as they are.
    """
    b = jnp.where(jnp.arange(scales.b.shape[1])[None] < columns, scales.b, 1.0)
    b_is_safe = (b >= _SMALLEST_UNIT) & (b <= _LARGEST_SCALE)
    is_safe = jnp.all(jnp.concatenate([scales.a <= _LARGEST_SCALE, b_is_safe], axis=1))
    ratios = floats.divide(jnp.concatenate([b[:1], b[:-1]]), b)
    return scales._replace(b=jnp.where(is_safe, ratios, b)), jnp.where(is_safe, b[-1], 0.0)


def scaled(y: jax.Array, tile: Tile, ins: Refs, row: int, column: int) -> jax.Array:
    """In an epilogue, apply the scales of its rows and columns to the chunk at this corner of a warpgroup's part."""
    for axis, (name, start) in enumerate((("a", tile.row + row), ("b", tile.column + column))):
        span = ins[f"{name}_scale"].at[*tile.work_tile.locate(name, 0)[0], 0, pl.ds(start, y.shape[axis])]
        y *= mosaic.load_vector(span, axis, y.shape)
    return y


def scale_inputs(a: QuantizedTensor, b: QuantizedTensor) -> Arrays:
    return {"a_scale": a.scale_inv.reshape(1), "b_scale": b.scale_inv.reshape(1)}


def kind_of_loop(a: QuantizedTensor, b: QuantizedTensor, split: bool) -> str:
    """Which main loop a product takes, as `choose_tiling` names them."""
    if a.varies_with_depth or b.varies_with_depth:
        return "blocks" if b.block is None or b.block[0] > 1 else "narrow blocks"
    return "split" if split else "fast"


class ScaledProduct:
    """The inputs of `fp8_product` for any kind of scales, and the start of an epilogue: the scales and a bias."""

    def __init__(self, a: QuantizedTensor, b: QuantizedTensor, bias: jax.Array | None, tiling: Tiling) -> None:
        # TMA needs rows of whole multiples of 16 bytes. Only unusual widths are copied for that.
        self.a = padded(a.data, 16)
        self.b = padded(b.data, 8, 16)
        self.is_per_tensor = not (a.block or b.block)
        self.block_scales: BlockScales | None = None
        if self.is_per_tensor:
            self.inputs = scale_inputs(a, b)
        else:
            stepwise = a.varies_with_depth or b.varies_with_depth
            self.block_scales, self.inputs = arrange(table(a, stepwise), table(b, stepwise), b.block, tiling, stepwise)
            if self.block_scales and not self.block_scales.b_is_even:
                self.block_scales, self.inputs["b_units"] = relative(self.block_scales, len(b.data))
        if bias is not None:
            self.inputs["bias"] = padded(bias, tiling.span[1])  # only TMA stops at an edge by itself

    def chunks(self, blocks: list[jax.Array], tile: Tile, ins: Refs, width: int) -> Callable[[int, int], jax.Array]:
        """What gives the chunk of that `width` at a corner of a warpgroup's accumulated `blocks`."""
        scale = ins["a_scale"][0] * ins["b_scale"][0] if self.is_per_tensor else None

        def chunk(row: int, column: int) -> jax.Array:
            y = blocks[row // WGMMA_M][:, column : column + width]
            if scale is not None:
                y *= scale
            elif not self.block_scales:
                y = scaled(y, tile, ins, row, column)
            if "bias" in ins:
                y += mosaic.load_vector(ins["bias"].at[pl.ds(tile.column + column, width)], 1, y.shape)
            return y

        return chunk
