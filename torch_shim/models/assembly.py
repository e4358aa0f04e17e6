"""Between a `LanguageModel`'s stacked, sharded arrays and arrays by name, one matrix at a time.

Names are those of `ModelSource`.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from jax_te.nnx.models.config import stacked_layers
from jax_te.nnx.models.language_model import LanguageModel
from jax_te.nnx.scaling import Scaling, dotted, find_scalings, follow
from jax_te.nnx.weights import FrozenWeight
from jax_te.quantization.quantizer import QuantizedTensor
from jax_te.scaling.state import ScalingState
from torch_shim.errors import MismatchError
from torch_shim.formats.tensors import Fp8Weight, Tensor
from torch_shim.models.slices import Box, Sliceable, extent, stacked, whole

VariablePath = tuple[Any, ...]
_SMALL_BYTES = 2**20  # an array up to this size moves in one piece


class ModelMismatchError(MismatchError):
    """`load_model` has no `rename=` to advise."""

    def __str__(self) -> str:
        problems = super().__str__().splitlines()[1:-1]
        return "\n".join(["The checkpoint's weights do not fit its own settings, so nothing was loaded:", *problems])


def names_of(model: LanguageModel, path: VariablePath) -> list[str]:
    """The name of a path outside the stacks, or its name in each layer of its stack."""
    if path[0] != "stacks":
        return [dotted(path)]
    return [dotted(("layers", layer, *path[2:])) for layer in stacked_layers(model.config)[path[1]]]


def _parameters(tree: Any) -> dict[VariablePath, Any]:
    state = nnx.state(tree, nnx.Any(nnx.Param, FrozenWeight)) if isinstance(tree, nnx.Module) else tree
    return {path: v.get_value() if isinstance(v, nnx.Variable) else v for path, v in nnx.to_flat_state(state)}


def parameter_shapes(model: LanguageModel) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(array.shape[path[0] == "stacks" :])
        for path, array in _parameters(model).items()
        for name in names_of(model, path)
    }


def read_parameters(
    model: LanguageModel, weights: Mapping[str, Sliceable], dtype: np.dtype
) -> dict[VariablePath, jax.Array]:
    """An array for each of the model's parameters, sharded as its annotation says. The model is not changed."""
    shapes = parameter_shapes(model)
    problems = [f"missing: {name}" for name in shapes if name not in weights]
    problems += [f"surplus: {name}" for name in weights if name not in shapes]
    problems += [
        f"{name} has shape {weights[name].shape}, and the model needs {shape}"
        for name, shape in shapes.items()
        if name in weights and weights[name].shape != shape
    ]
    if problems:
        raise ModelMismatchError(problems)
    arrays = {}
    for path in _parameters(model):
        parts = [weights[name] for name in names_of(model, path)]
        source = stacked(parts) if path[0] == "stacks" else parts[0]
        arrays[path] = on_devices(source, dtype, _sharding(follow(model, path)))
    return arrays


def _sharding(variable: nnx.Variable) -> jax.sharding.Sharding | None:
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else jax.NamedSharding(mesh, jax.P(*variable.get_metadata("out_sharding", ())))


def on_devices(source: Sliceable, dtype: np.dtype, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """The array, of which this process reads only its own shards, and each of those once."""
    if sharding is None:
        return _shard(source, whole(source.shape), dtype, None)
    done: dict[tuple[int, ...], jax.Array] = {}
    shards = []
    with jax.set_mesh(None):  # each shard is built on its device alone
        for device, index in sharding.addressable_devices_indices_map(source.shape).items():
            box = tuple(slice(*side.indices(size)[:2]) for side, size in zip(index or (), source.shape, strict=True))
            corner = tuple(side.start for side in box)
            done[corner] = (
                jax.device_put(done[corner], device) if corner in done else _shard(source, box, dtype, device)
            )
            shards.append(done[corner])
    return jax.make_array_from_single_device_arrays(source.shape, sharding, shards)


def _shard(source: Sliceable, box: Box, dtype: np.dtype, device: Any) -> jax.Array:
    shape = extent(box)
    if dtype == np.float16:  # on the host, where an overflow is seen
        source = source.astype(dtype)
    if math.prod(shape) * dtype.itemsize <= _SMALL_BYTES:
        return jax.device_put(source.read_box(box).astype(dtype, copy=False), device)
    if math.prod(shape[:-2]) == 1:
        return jax.device_put(source.read_box(box), device).astype(dtype).block_until_ready()
    shard = jnp.zeros(shape, dtype, device=device)
    for index, matrix in _matrices(box):
        shard = _with_matrix(shard, jax.device_put(source.read_box(matrix), device), np.array((*index, 0, 0)))
        shard.block_until_ready()  # or the matrices would queue up on the host
    return shard


def _matrices(box: Box) -> Iterator[tuple[tuple[int, ...], Box]]:
    for index in np.ndindex(extent(box)[:-2]):
        leading = (slice(side.start + i, side.start + i + 1) for side, i in zip(box, index, strict=False))
        yield index, (*leading, *box[-2:])


@functools.partial(jax.jit, donate_argnums=0)
def _with_matrix(shard: jax.Array, matrix: jax.Array, corner: jax.Array) -> jax.Array:
    new = _as_integers(matrix.astype(shard.dtype))
    return jax.lax.dynamic_update_slice(_as_integers(shard), new, tuple(corner)).view(shard.dtype)


def _as_integers(array: jax.Array) -> jax.Array:
    """XLA's CPU back end would widen the whole of a bfloat16 array to move a part of it."""
    return array.view(f"uint{8 * array.dtype.itemsize}")


def named_parameters(model: LanguageModel, tree: Any = None) -> dict[str, Sliceable]:
    """The model's parameters, or those of a `State` of their shape such as Adam's moments. They stay on the devices."""
    named = {}
    for path, array in _parameters(model if tree is None else tree).items():
        if isinstance(array, QuantizedTensor):
            source = Sliceable.of(
                Fp8Weight(Tensor.of(array.data), Tensor.of(array.scale_inv), array.block, model.dtype)
            )
        else:
            source = Sliceable(tuple(array.shape), np.dtype(array.dtype), functools.partial(_to_host, array))
        for index, name in enumerate(names_of(model, path)):
            named[name] = source.at(index) if path[0] == "stacks" else source
    return named


def _to_host(array: jax.Array | np.ndarray, box: Box) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array[box]
    if not array.is_fully_addressable:  # every process comes here, in the same order
        with jax.set_mesh(array.sharding.mesh):  # type: ignore[attr-defined]
            part = jax.sharding.auto_axes(lambda array: array[box], out_sharding=jax.P())(array)
        return multihost_utils.process_allgather(part, tiled=True)
    values = np.empty(extent(box), array.dtype)
    for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
        held = [range(size)[side] for size, side in zip(array.shape, shard.index, strict=True)]
        common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, box, strict=True)]
        if all(common):
            place = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(common, box, strict=True))
            inner = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(common, held, strict=True))
            values[place] = _part_of(shard.data, inner)
    return values


def _part_of(shard: jax.Array, box: Box) -> np.ndarray:
    """A large shard is cut on its device, because an array that NumPy has seen keeps its copy on the host."""
    if shard.nbytes <= _SMALL_BYTES:
        return np.asarray(shard)[box]
    with jax.set_mesh(None):
        return np.asarray(_cut(shard, np.array([side.start for side in box]), extent(box)))


@functools.partial(jax.jit, static_argnums=2)
def _cut(shard: jax.Array, corner: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.lax.dynamic_slice(_as_integers(shard), tuple(corner), shape).view(shard.dtype)


def wait_for_all() -> None:
    if jax.process_count() > 1:
        with jax.set_mesh(None):
            multihost_utils.sync_global_devices("save_model")


def scaled_products(model: LanguageModel) -> Iterator[tuple[list[str], Scaling]]:
    """Each product that keeps scales, with its name in each layer."""
    for path, scaling in find_scalings(model):
        if scaling.scale is not None:
            yield names_of(model, path[:-1]) if path[0] == "stacks" else ["head"], scaling


def named_states(model: LanguageModel) -> dict[str, ScalingState]:
    named = {}
    for names, scaling in scaled_products(model):
        state = jax.device_get(scaling.read())
        for index, name in enumerate(names):
            named[name] = state if name == "head" else jax.tree.map(lambda array, i=index: array[i], state)
    return named
