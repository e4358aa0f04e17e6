"""From lazy tensors to arrays on the devices, and back. The host holds one matrix at a time."""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding
from jax.typing import ArrayLike

from torch_shim.formats.tensors import Box, Shape, Tensor, box_at, extent, whole

_SMALL_BYTES = 2**20  # an array up to this size moves in one piece


def sharding_of(array: jax.Array | jax.ShapeDtypeStruct | np.ndarray | None) -> Sharding | None:
    """Where a new value must lie so that a step which was compiled for `array` takes it. None leaves it uncommitted."""
    sharding = getattr(array, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        mesh = jax.sharding.get_mesh()
        if mesh.empty:
            raise ValueError("The model comes from eval_shape under a mesh. Load it under jax.set_mesh too.")
        return jax.NamedSharding(mesh, sharding.spec)
    return sharding if getattr(array, "committed", True) else None


def placed(values: ArrayLike, sharding: Sharding | None) -> jax.Array:
    """Values that every process has on its host, on the devices."""
    array = np.asarray(values)
    if sharding is not None and not sharding.is_fully_addressable:
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index].copy())
    return jax.device_put(array, sharding)


def on_devices(tensor: Tensor, dtype: np.dtype, sharding: Sharding | None) -> jax.Array:
    """The tensor as an array. This process reads only its own shards, and each of those once."""
    if dtype == np.float16:  # on the host, where an overflow is seen
        tensor = tensor.astype(dtype)
    if sharding is None:
        return _read_shard(tensor, whole(tensor.shape), dtype, None)
    by_corner: dict[Shape, jax.Array] = {}
    shards = []
    with jax.set_mesh(None):  # each shard is built on its device alone
        for device, index in sharding.addressable_devices_indices_map(tensor.shape).items():
            box = _box_of(index or (), tensor.shape)
            corner = tuple(side.start for side in box)
            if corner not in by_corner:
                by_corner[corner] = _read_shard(tensor, box, dtype, device)
            shards.append(jax.device_put(by_corner[corner], device))
    return jax.make_array_from_single_device_arrays(tensor.shape, sharding, shards)


def from_devices(array: jax.Array | np.ndarray) -> Tensor:
    """The array as a lazy tensor. If several processes hold it, all must read the same boxes in the same order."""
    if isinstance(array, np.ndarray):
        return Tensor.of(array)
    return Tensor(tuple(array.shape), np.dtype(array.dtype), functools.partial(_gather, array))


def _box_of(index: tuple[slice, ...], shape: Shape) -> Box:
    """A shard's index, whose slices may be open at either end."""
    return tuple(slice(*side.indices(size)[:2]) for side, size in zip(index, shape, strict=True))


def _read_shard(tensor: Tensor, box: Box, dtype: np.dtype, device: jax.Device | None) -> jax.Array:
    shape = extent(box)
    if math.prod(shape) * dtype.itemsize <= _SMALL_BYTES:
        return jax.device_put(tensor.read_box(box).astype(dtype, copy=False), device)
    if math.prod(shape[:-2]) == 1:
        return jax.device_put(tensor.read_box(box), device).astype(dtype).block_until_ready()
    shard = jnp.zeros(shape, dtype, device=device)
    for index, matrix in _matrices(box):
        shard = _with_matrix(shard, jax.device_put(tensor.read_box(matrix), device), np.array((*index, 0, 0)))
        shard.block_until_ready()  # or the matrices would queue up on the host
    return shard


def _matrices(box: Box) -> Iterator[tuple[Shape, Box]]:
    """Each matrix of the box: its index within the box, and its own box."""
    for index in np.ndindex(extent(box)[:-2]):
        corner = [side.start + position for side, position in zip(box[:-2], index, strict=True)]
        yield index, (*box_at(corner, (1,) * len(corner)), *box[-2:])


@functools.partial(jax.jit, donate_argnums=0)
def _with_matrix(shard: jax.Array, matrix: jax.Array, corner: jax.Array) -> jax.Array:
    new = _as_integers(matrix.astype(shard.dtype))
    return jax.lax.dynamic_update_slice(_as_integers(shard), new, tuple(corner)).view(shard.dtype)


def _as_integers(array: jax.Array) -> jax.Array:
    """XLA's CPU back end would widen the whole of a bfloat16 array to move a part of it."""
    return array.view(f"uint{8 * array.dtype.itemsize}")


def _gather(array: jax.Array, box: Box) -> np.ndarray:
    if not array.is_fully_addressable:
        with jax.set_mesh(array.sharding.mesh):  # type: ignore[attr-defined]
            part = jax.sharding.auto_axes(lambda array: array[box], out_sharding=jax.P())(array)
        return multihost_utils.process_allgather(part, tiled=True)
    values = np.empty(extent(box), array.dtype)
    for shard in array.addressable_shards:
        held = _box_of(shard.index, array.shape)
        overlap = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, box, strict=True))
        if shard.replica_id == 0 and all(size > 0 for size in extent(overlap)):
            values[_within(box, overlap)] = _part_of(shard.data, _within(held, overlap))
    return values


def _within(outer: Box, inner: Box) -> Box:
    """`inner`, counted from the corner of `outer`."""
    return box_at([side.start - frame.start for side, frame in zip(inner, outer, strict=True)], extent(inner))


def _part_of(shard: jax.Array, box: Box) -> np.ndarray:
    """A large shard is cut on its device, because an array that NumPy has seen keeps its copy on the host."""
    if shard.nbytes <= _SMALL_BYTES:
        return np.asarray(shard)[box]
    with jax.set_mesh(None):
        return np.asarray(_cut(shard, np.array([side.start for side in box]), extent(box)))


@functools.partial(jax.jit, static_argnums=2)
def _cut(shard: jax.Array, corner: jax.Array, shape: Shape) -> jax.Array:
    return jax.lax.dynamic_slice(_as_integers(shard), tuple(corner), shape).view(shard.dtype)
