"""An FP8 array together with its scales."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.quantization.blocks import for_each_value
from jax_te.quantization.formats import Block


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedTensor:
    """An FP8 array with its scales. A kernel that `tenn.freeze_weights` has frozen holds one.

    Attributes:
      data: The FP8 values. Within a product under NVFP4 they have four bits. For a product on BF16 units they may be
        bfloat16, and then include their blocks' scales.
      scale_inv: The float32 factors that restore them. It is a scalar if `block` is None. Otherwise it has one entry
        for each block of the last two axes, partial ones included.
      block: The shape of the values that share a scale, or None for the whole tensor.
      transposed_data: `data` with its last two axes swapped, if a frozen weight keeps that too.
      outer_scale_inv: Under NVFP4, the factor of `scale_inv` that a whole matrix or row shares. The other is E4M3.
      has_power_of_two_scales: Whether the blocks' scales are known to be powers of two. A product says so.

    Example:
      >>> import jax_te.nnx as tenn
      >>> from flax import nnx
      >>> layer = tenn.Linear(4, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
      >>> tenn.freeze_weights(layer)
      >>> weight = layer.kernel[...]
      >>> print(weight.data.dtype, weight.shape, weight.dequantize()[0].round(3))
      float8_e4m3fn (4, 2) [1. 1.]
    """

    data: jax.Array
    scale_inv: jax.Array
    block: Block | None = dataclasses.field(default=None, metadata={"static": True})
    transposed_data: jax.Array | None = None
    outer_scale_inv: jax.Array | None = None
    has_power_of_two_scales: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def has_four_bits(self) -> bool:
        return self.data.dtype == jnp.float4_e2m1fn

    @property
    def is_widened(self) -> bool:
        return self.data.dtype == jnp.bfloat16

    @property
    def varies_with_depth(self) -> bool:
        """Whether the scales change along the last axis, so that a product cannot apply them after its sum."""
        return self.block is not None and self.scale_inv.shape[-1] != 1

    def expanded_scale_inv(self) -> jax.Array:
        """`scale_inv` in a shape that broadcasts against `data`."""
        if self.block is None:
            return self.scale_inv.reshape(self.scale_inv.shape + (1,) * (self.ndim - self.scale_inv.ndim))
        return for_each_value(self.scale_inv, self.block, self.shape)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The values that `data` stands for, as an ordinary array of `dtype`."""
        # Without the barrier XLA may cancel this conversion against the one that made the data.
        data = jax.lax.optimization_barrier(self.data)
        return (data.astype(jnp.float32) * self.expanded_scale_inv()).astype(dtype)

    def transposed(self) -> "QuantizedTensor":
        """The same values with the last two axes swapped."""
        data = self.data.mT if self.transposed_data is None else self.transposed_data
        if self.block is None:
            return QuantizedTensor(data, self.scale_inv)
        outer = None if self.outer_scale_inv is None else self.outer_scale_inv.mT
        return QuantizedTensor(data, self.scale_inv.mT, (self.block[1], self.block[0]), outer_scale_inv=outer)

    def __getitem__(self, index: object) -> "QuantizedTensor":
        if index is not Ellipsis:  # `[...]` is how Flax reads a variable
            raise TypeError("An FP8 tensor cannot be indexed; call .dequantize() first.")
        return self
