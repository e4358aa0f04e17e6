"""A frozen weight in NVFP4, at two values a byte."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_te.quantization import floats
from jax_te.quantization.formats import NumberFormat, ScaleType
from jax_te.quantization.quantizer import quantize
from jax_te.quantization.tensor import QuantizedTensor

BLOCK = 16  # rows of a column that share an E4M3 scale
_FORMAT = NumberFormat(jnp.dtype(jnp.float4_e2m1fn), (1, BLOCK), ScaleType.E4M3)
LARGEST = _FORMAT.largest
_E4M3 = jnp.float8_e4m3fn
_SIGN = 8  # the highest of a code's four bits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTensor(QuantizedTensor):
    """Matrices `[..., in, out]`. A product takes one as it takes an FP8 weight with one scale, and widens it to that.

    Attributes:
      data: Bytes, `[..., in / 2, out]`. The low four bits hold an even row's E2M1 code, and the high four the next one.
      scale_inv: The float32 factor of each whole matrix.
      block_scales: The E4M3 factors, `[..., in / 16, out]`.
    """

    block_scales: jax.Array = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, matrix: jax.Array) -> "PackedTensor":
        """One matrix, whose number of rows is a multiple of `BLOCK`, rounded as Transformer Engine does."""
        rounded = quantize(matrix.T, _FORMAT).transposed()
        amax = floats.amax(matrix)
        largest = LARGEST * float(jnp.finfo(_E4M3).max)
        outer = jnp.where(floats.is_positive_and_finite(amax), amax / largest, 1.0)
        codes = _codes_of(rounded.data.astype(jnp.float32))
        data = codes[0::2] | (codes[1::2] << 4)
        return cls(data, outer, block_scales=(rounded.scale_inv / outer).astype(_E4M3))

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, pairs, columns = self.data.shape
        return *leading, 2 * pairs, columns

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return (self._under_block_scales() * self.expanded_scale_inv()).astype(dtype)

    def widened(self) -> QuantizedTensor:
        """Rounded to E4M3 under one scale. A block's largest value stays exact."""
        data = (self._under_block_scales() * (1 / LARGEST)).astype(_E4M3)
        return QuantizedTensor(data, self.scale_inv * LARGEST)

    def transposed(self) -> QuantizedTensor:
        return self.widened().transposed()

    def _under_block_scales(self) -> jax.Array:
        """The float32 values without the outer factor. Broadcasts and arithmetic alone let XLA make this one pass."""
        shifts = jax.lax.broadcast_to_rank(np.array([[0], [4]], np.uint8), self.ndim + 1)
        codes = (self.data[..., None, :] >> shifts) & 15
        values = _values_of(codes).reshape(*self.block_scales.shape[:-1], BLOCK, self.shape[-1])
        return (values * self.block_scales[..., None, :].astype(jnp.float32)).reshape(self.shape)


def _values_of(codes: jax.Array) -> jax.Array:
    """The codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    index = (codes & (_SIGN - 1)).astype(jnp.float32)
    magnitude = jnp.maximum(index / 2, jnp.maximum(index - 2, 2 * index - 8))
    return jnp.where(codes >= _SIGN, -magnitude, magnitude)


def _codes_of(values: jax.Array) -> jax.Array:
    magnitude = jnp.abs(values)
    index = jnp.minimum(2 * magnitude, jnp.minimum(magnitude + 2, magnitude / 2 + 4))
    return jnp.where(values < 0, index + _SIGN, index).astype(jnp.uint8)
