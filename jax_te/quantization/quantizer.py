"""FP8 tensors, and the arithmetic that makes them. This is the reference that the kernels are tested against."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_te.quantization import floats
from jax_te.recipes import DelayedScaling, Float8BlockScaling, Float8RowScaling, MXFP8BlockScaling, Recipe

Role = Literal["input", "weight", "grad_output"]
WHOLE_ROW = -1
UNSET = 0.0  # in place of a delayed scale that has to be measured from its tensor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedTensor:
    """An FP8 array with its scales. A kernel that `tenn.freeze_weights` has frozen holds one.

    Attributes:
      data: The FP8 values.
      scale_inv: The float32 factors that restore them. It is a scalar if `block` is None. Otherwise it has one entry
        for each block of the last two axes, partial ones included.
      block: The shape of the values that share a scale, or None for the whole tensor.
      transposed_data: `data` with its last two axes swapped, if a frozen weight keeps that too.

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
    block: tuple[int, int] | None = dataclasses.field(default=None, metadata={"static": True})
    transposed_data: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    def expanded_scale_inv(self) -> jax.Array:
        """`scale_inv` in a shape that broadcasts against `data`."""
        if self.block is None:
            return self.scale_inv.reshape(self.scale_inv.shape + (1,) * (self.ndim - self.scale_inv.ndim))
        return _expand(self.scale_inv, self.block, self.shape)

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
        return QuantizedTensor(data, self.scale_inv.mT, (self.block[1], self.block[0]))

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        if index is not Ellipsis:  # `[...]` is how Flax reads a variable
            raise TypeError("An FP8 tensor cannot be indexed; call .dequantize() first.")
        return self


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """How one tensor becomes FP8: its type, the values that share a scale, and how that scale is rounded.

    With `measures_unset`, a scale that it is given may be `UNSET`.
    """

    dtype: jnp.dtype
    block: tuple[int, int] | None = None
    rounding: Literal["none", "power_of_two", "e8m0"] = "none"
    measures_unset: bool = False

    @classmethod
    def of(cls, recipe: Recipe, role: Role) -> "Quantizer":
        dtype = recipe.fp8_format.backward_dtype if role == "grad_output" else recipe.fp8_format.forward_dtype
        if isinstance(recipe, MXFP8BlockScaling):
            return cls(dtype, (1, 32), "e8m0")
        if isinstance(recipe, Float8BlockScaling):
            prefix = {"input": "x", "weight": "w", "grad_output": "grad"}[role]
            rows = 128 if getattr(recipe, f"{prefix}_block_scaling_dim") == 2 else 1
            return cls(dtype, (rows, 128), "none" if recipe.use_f32_scales else "power_of_two")
        if isinstance(recipe, DelayedScaling):
            return cls(dtype, measures_unset=not recipe.match_te)
        block = (1, WHOLE_ROW) if isinstance(recipe, Float8RowScaling) else None
        return cls(dtype, block, "power_of_two" if getattr(recipe, "use_power_2_scales", False) else "none")

    @property
    def fp8_max(self) -> float:
        return float(jnp.finfo(self.dtype).max)

    def scale_for(self, amax: jax.Array, source_dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The scale that maps `amax` to the largest FP8 value; 1 if `amax` is zero or infinite."""
        # Where the quotient overflows, TE's block quantizer takes the limit of the tensor's own type.
        largest = float(jnp.finfo(jnp.float32 if self.block is None else source_dtype).max)
        divide = _power_of_two_quotient if self.rounding == "power_of_two" else floats.divide
        scale = divide(self.fp8_max, amax)
        scale = jnp.where(floats.is_positive_and_finite(amax), jnp.where(jnp.isinf(scale), largest, scale), 1.0)
        return floats.round_down_to_power_of_two(scale) if self.rounding == "power_of_two" else scale

    def must_measure(self, delayed: jax.Array | None) -> bool:
        """Whether a cast that is given these `delayed` scales, or none, may need its tensor's amax first."""
        return delayed is None or self.measures_unset

    def tensor_scale(self, delayed: jax.Array | None, amax: jax.Array) -> jax.Array:
        """The `delayed` scale where that is set, and otherwise the one for `amax`."""
        measured = self.scale_for(amax)
        return measured if delayed is None else jnp.where(delayed == UNSET, measured, delayed)

    def __call__(self, x: jax.Array, scale: jax.Array | None = None, across: tuple[Any, ...] = ()) -> QuantizedTensor:
        """Quantize `x`, with blocks along its last axis. Without a `scale`, it comes from `x` `across` mesh axes."""
        if self.block is None:
            if self.must_measure(scale):
                scale = self.tensor_scale(scale, floats.largest_across(floats.amax(x), across))
            assert scale is not None
            return QuantizedTensor(saturating_cast(x, scale, self.dtype), floats.divide(1.0, scale))
        block = (1, max(x.shape[-1], 1)) if self.block[1] == WHOLE_ROW else self.block
        amax = floats.largest_across(_block_amax(x, block), across)
        if self.rounding == "e8m0":
            scale, scale_inv = _e8m0_scales(amax, self.fp8_max)
            # The scale of a block with an infinity is 2**-127. XLA may take that for zero, so it goes in two steps.
            is_infinite = jnp.isinf(amax)
            scale = jnp.where(is_infinite, 2.0**-126, scale)
            x = jnp.where(_expand(is_infinite, block, x.shape), 0.5 * x, x)
        else:
            scale = self.scale_for(amax, x.dtype)
            is_power = self.rounding == "power_of_two"
            scale_inv = _power(254 - (floats.to_bits(scale) >> 23)) if is_power else floats.divide(1.0, scale)
        return QuantizedTensor(saturating_cast(x, _expand(scale, block, x.shape), self.dtype), scale_inv, block)


def saturating_cast(x: jax.Array, scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x * scale` rounded to the nearest FP8 value. Infinities saturate and NaN stays NaN."""
    limit = float(jnp.finfo(dtype).max)
    scaled = floats.multiply(x, scale)
    return jnp.where(scaled > limit, limit, jnp.where(scaled < -limit, -limit, scaled)).astype(dtype)


def _block_amax(x: jax.Array, block: tuple[int, int]) -> jax.Array:
    x = padded(x, *block)
    rows, columns = x.shape[-2] // block[0], x.shape[-1] // block[1]
    return floats.amax(x.reshape(*x.shape[:-2], rows, block[0], columns, block[1]), axis=(-3, -1))


def _expand(scales: jax.Array, block: tuple[int, int], shape: tuple[int, ...]) -> jax.Array:
    for axis in (-2, -1):
        if scales.shape[axis] > 1:
            scales = jax.lax.slice_in_dim(jnp.repeat(scales, block[axis], axis), 0, shape[axis], axis=axis)
    return scales


def _e8m0_scales(amax: jax.Array, fp8_max: float) -> tuple[jax.Array, jax.Array]:
    """The scale and its inverse, which is `amax / fp8_max` rounded up to a power of two."""
    bits = floats.to_bits(amax * (1 / fp8_max))
    exponent = jnp.minimum((bits + floats.MANTISSA_MASK) >> 23, 254)
    exponent = jnp.where(amax <= fp8_max * 2.0**-127, 0, jnp.maximum(exponent, 1))
    return _power(254 - exponent), _power(exponent)


def _power_of_two_quotient(limit: float, amax: jax.Array) -> jax.Array:
    """`limit / amax` rounded down to a power of two, for a limit of at least 256. A true division compiles slowly."""
    return _power(jnp.minimum(((floats.to_bits(limit) - floats.to_bits(amax)) >> 23) + 127, 255))


def _power(biased_exponent: jax.Array) -> jax.Array:
    return floats.from_bits(jnp.where(biased_exponent == 0, 1 << 22, biased_exponent << 23))


def padded(x: jax.Array, *multiples: int) -> jax.Array:
    """`x` with zeros added to its last axes, up to multiples of these sizes. Zeros change no amax and no product."""
    padding = [(0, -size % multiple) for size, multiple in zip(x.shape[-len(multiples) :], multiples, strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(multiples)) + padding) if any(high for _, high in padding) else x
