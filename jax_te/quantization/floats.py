"""Float32 arithmetic done on the bits.

XLA flushes subnormals on a CPU and divides approximately on a GPU. Scales have to come out the same everywhere, and
the same as Transformer Engine's, so the few operations that make them use integers.
"""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

INFINITY_BITS = 0x7F800000
MAGNITUDE_MASK = 0x7FFFFFFF
MANTISSA_MASK = 0x007FFFFF
_ONE_BITS = 0x3F800000


def to_bits(x: ArrayLike) -> jax.Array:
    """The int32 bits of `x` as a float32. They order non-negative values as the values themselves."""
    x = jnp.asarray(x)
    if x.dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(x, jnp.int16).astype(jnp.int32) << 16
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def magnitude_bits(x: ArrayLike) -> jax.Array:
    """The bits of `|x|`, with 0 for NaN."""
    bits = to_bits(x) & MAGNITUDE_MASK
    return jnp.where(bits > INFINITY_BITS, 0, bits)


def amax(x: jax.Array, axis: int | Sequence[int] | None = None) -> jax.Array:
    """The largest magnitude, passing over NaN. It is 0 for an empty array."""
    return from_bits(jnp.max(magnitude_bits(x), axis=axis, initial=0))


def largest_across(amaxes: jax.Array, mesh_axes: tuple[Hashable, ...]) -> jax.Array:
    """The largest of the devices' magnitudes."""
    return from_bits(lax.pmax(to_bits(amaxes), mesh_axes)) if mesh_axes else amaxes


def is_positive_and_finite(x: jax.Array) -> jax.Array:
    bits = to_bits(x)
    return (bits > 0) & (bits < INFINITY_BITS)


def round_down_to_power_of_two(x: jax.Array) -> jax.Array:
    return from_bits(to_bits(x) & ~MANTISSA_MASK)


def _unpack(x: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """A positive `x` as `significand * 2**(exponent - 23)`, with bit 23 of the significand set."""
    bits = to_bits(x)
    field = bits >> 23
    significand = jnp.where(field > 0, (bits & MANTISSA_MASK) | (1 << 23), bits)
    shift = lax.clz(significand) - 8
    return significand << shift, jnp.maximum(field, 1) - 127 - shift


@jax.jit
def divide(numerator: ArrayLike, denominator: ArrayLike) -> jax.Array:
    """The correctly rounded float32 quotient of positive, finite values."""
    (top, top_exponent), (bottom, bottom_exponent) = map(_unpack, jnp.broadcast_arrays(numerator, denominator))
    smaller = (top < bottom).astype(jnp.int32)
    top, field = top << smaller, top_exponent - bottom_exponent - smaller + 127
    # A 25-bit estimate is off by a few units at most, so its remainder is exact although the products wrap around.
    estimate = (top.astype(jnp.float32) / bottom.astype(jnp.float32) * 2.0**24).astype(jnp.int32)
    correction, remainder = jnp.divmod((top << 24) - estimate * bottom, bottom)
    quotient = estimate + correction
    dropped = jnp.clip(2 - field, 1, 26)
    kept, rest, half = quotient >> dropped, quotient & ((1 << dropped) - 1), 1 << (dropped - 1)
    round_up = (rest > half) | ((rest == half) & ((remainder > 0) | (kept & 1 == 1)))
    bits = ((jnp.clip(field, 1, 254) - 1) << 23) + kept + round_up.astype(jnp.int32)
    return from_bits(jnp.where(field > 254, INFINITY_BITS, bits))


@jax.jit
def split_product(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two normal factors of `a * b`, to be applied in turn where the product itself might be subnormal."""
    (a_significand, a_exponent), (b_significand, b_exponent) = _unpack(a), _unpack(b)
    exponent = jnp.clip(a_exponent + b_exponent, -252, 252)
    half = exponent >> 1
    first = from_bits(a_significand + ((half + 126) << 23)) * from_bits(b_significand + (126 << 23))
    return jnp.where(jnp.isnan(a) | jnp.isnan(b), jnp.nan, first), from_bits((exponent - half + 127) << 23)


def multiply(x: jax.Array, scale: jax.Array) -> jax.Array:
    """`float32(x) * scale`, also for subnormal `x`."""
    bits = to_bits(x)
    one = (bits & ~MAGNITUDE_MASK) | _ONE_BITS
    lifted = jnp.copysign(from_bits(one | (bits & MANTISSA_MASK)) - from_bits(one), from_bits(one))  # x * 2**126
    return jnp.where(bits & INFINITY_BITS == 0, lifted * (scale * 2.0**-126), from_bits(bits) * scale)
