"""A code for float32 magnitudes in which addition acts as a maximum.

A gradient's amax is known only in the backward pass, and the only way out of there is a cotangent. Autodiff adds up
the cotangents of every use and takes an absent one as zero. This code survives that. It marks one of 1024 slots for the
value's top 10 bits, and one slot for each of the low 21 bits that is set; reading asks only which slots are marked.
One distinct value comes back exactly, several as a bound from their maximum to 1.25 times that.
"""

import jax
import jax.numpy as jnp
import numpy as np

_HIGH_SLOTS, _LOW_BITS = 1024, 21
SLOTS = _HIGH_SLOTS + _LOW_BITS
_MARK = 2.0**-60  # far from overflow and underflow under any sum or mean, and invisible in a gradient norm

# A value marks a slot if it has the slot's pattern in the slot's tested bits. Those include the sign.
_SIGN = -1 << 31
_SINGLE_BITS = 1 << np.arange(_LOW_BITS)
_PATTERNS = np.concatenate([np.arange(_HIGH_SLOTS) << _LOW_BITS, _SINGLE_BITS]).astype(np.int32)
_TESTED = np.concatenate([np.full(_HIGH_SLOTS, -1 << _LOW_BITS), _SINGLE_BITS | _SIGN]).astype(np.int32)


def encode(bits: jax.Array) -> jax.Array:
    """The code, `[..., SLOTS]`, of int32 values. A negative one marks nothing."""
    shape = (*bits.shape, SLOTS)
    marked = (bits[..., None] & jnp.broadcast_to(_TESTED, shape)) == jnp.broadcast_to(_PATTERNS, shape)
    return jnp.where(marked, jnp.float32(_MARK), jnp.float32(0))


def decode(code: jax.Array) -> jax.Array:
    """An upper bound on the values in a sum of codes, or -1 where there are none."""
    slot = jax.lax.broadcasted_iota(jnp.int32, code.shape, code.ndim - 1)
    marked, is_high = code > 0, slot < _HIGH_SLOTS
    high = jnp.max(jnp.where(marked & is_high, slot, -1), axis=-1)
    low = jnp.sum(jnp.where(marked & ~is_high, 1 << jnp.maximum(slot - _HIGH_SLOTS, 0), 0), axis=-1, dtype=jnp.int32)
    return jnp.where(high < 0, -1, (high << _LOW_BITS) | low)
