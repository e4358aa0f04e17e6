"""The Hopper kernel that widens a packed NVFP4 weight to E4M3, in either layout."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_te.backend import repeated_rows
from jax_te.kernels.hopper import mosaic
from jax_te.kernels.hopper.epilogue import CastEpilogue, tma_store
from jax_te.kernels.hopper.mosaic import Refs
from jax_te.quantization import floats
from jax_te.quantization.formats import NumberFormat
from jax_te.quantization.operand import Form, Request
from jax_te.quantization.packed import BLOCK, LARGEST, PackedTensor

_TILE = (128, 128)
_E4M3 = jnp.dtype(jnp.float8_e4m3fn)
_ROWS_SERVED = {"codes": 2, "scales": BLOCK}  # by one row of each input
_HALF_BITS = 0x3F000000
_MAGNITUDE_BITS = 7 << 22  # where a float32 takes a code's exponent and mantissa


@functools.partial(jax.jit, static_argnames="form")
def to_e4m3(weight: PackedTensor, form: Form) -> jax.Array:
    rows, columns = weight.shape
    across = pl.cdiv(columns, _TILE[1])
    request = Request(NumberFormat(_E4M3), rowwise=form == "rowwise", columnwise=form == "columnwise")
    casting = CastEpilogue(request, rows, columns, 1, _TILE)
    scratch = casting.scratch(1) | {"arrival": plgpu.Barrier(num_arrivals=len(_ROWS_SERVED))}
    scratch |= {name: plgpu.SMEM((_TILE[0] // served, _TILE[1]), jnp.uint8) for name, served in _ROWS_SERVED.items()}

    def body(ins: Refs, outs: Refs, smem: Refs) -> None:
        i, j = mosaic.divide(jax.lax.axis_index("block"), across)
        for name in _ROWS_SERVED:
            height, width = smem[name].shape
            window = ins[name].at[pl.ds(i * height, height), pl.ds(j * width, width)]
            plgpu.copy_gmem_to_smem(window, smem[name], smem["arrival"])
        plgpu.barrier_wait(smem["arrival"])
        pairs, scales = (repeated_rows.load(smem[name], served) for name, served in _ROWS_SERVED.items())
        scales = jax.lax.bitcast_convert_type(scales, _E4M3).astype(jnp.float32)
        casting.to_shared([_values_of(pairs) * scales * (1 / LARGEST)], None, smem, 0)
        tma_store([casting], smem, 0, outs, i * _TILE[0], j * _TILE[1])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    inputs = {"codes": weight.data, "scales": jax.lax.bitcast_convert_type(weight.block_scales, jnp.uint8)}
    blocks = pl.cdiv(rows, _TILE[0]) * across
    return mosaic.kernel("unpack_nvfp4", body, {form: casting.outputs()[form]}, scratch, blocks=blocks)(inputs)[form]


def _values_of(pairs: jax.Array) -> jax.Array:
    """The value of each even row's low four bits, and of each odd row's high four."""
    is_odd = mosaic.indices(0, _TILE, 0) & 1
    at_the_top = pairs.astype(jnp.int32) << (28 - 4 * is_odd)
    # As the bits of a float, the codes 0 and 1 give 0.5 and 0.75, where they stand for 0 and 0.5.
    as_if_normal = floats.from_bits(((at_the_top >> 6) & _MAGNITUDE_BITS) + _HALF_BITS)
    magnitudes = jnp.minimum(as_if_normal, 2.0 * as_if_normal - 1.0)
    return floats.from_bits(floats.to_bits(magnitudes) | (at_the_top & ~floats.MAGNITUDE_MASK))
