"""Checksums of the stored format: of arrays wherever they lie, and of files."""

import zlib
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import NamedSharding

_BLOCK_BYTES = 2**22


def file_matches(file: epath.Path, pieces: Iterable[Sequence[int]]) -> bool:
    """Whether the file consists of these pieces, each a size and a CRC-32."""
    with file.open("rb") as stream:
        for size, expected in pieces:
            found = 0
            for start in range(0, size, _BLOCK_BYTES):
                found = zlib.crc32(stream.read(min(size - start, _BLOCK_BYTES)), found)  # type: ignore[arg-type]
            if found != expected:
                return False
        return not stream.read(1)


def of_array(array: jax.Array | np.ndarray) -> int:
    """A checksum of an array's bits that is the same under every sharding. The array stays on its devices.

    With several processes, all of them call this for a global array.
    """
    sharding = getattr(array, "sharding", None)
    with jax.set_mesh(sharding.mesh if isinstance(sharding, NamedSharding) else None):  # type: ignore[arg-type]
        if isinstance(array, np.ndarray):
            # JAX would round 64-bit values.
            array = jax.device_put(array[..., None].view(np.uint32) if array.itemsize > 4 else array)
        elif "host" in (array.sharding.memory_kind or ""):
            array = jax.device_put(array, array.sharding.with_memory_kind("device"))
        return int(jax.device_get(_sum_of_hashes(array)))


@jax.jit
def _sum_of_hashes(array: jax.Array) -> jax.Array:
    """Each word is hashed with its position, one to one, so a change to any single word changes the sum."""
    words = _words(array)
    stride = 0x9E3779B1
    for axis in reversed(range(words.ndim)):
        shape = [size if i == axis else 1 for i, size in enumerate(words.shape)]
        words += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
        stride = stride * shape[axis] % 2**32
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        words = (words ^ (words >> 15)) * np.uint32(multiplier)
    return jnp.sum(words ^ (words >> 15), dtype=jnp.uint32)


def _words(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype != jnp.bool_:
        array = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{min(jax.dtypes.itemsize_bits(array.dtype), 32)}"))
    return array.astype(jnp.uint32)
