"""A model and its caches in the form for many passes over one token, where every copy of a weight would count."""

import contextlib
import dataclasses
import functools
import warnings
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jax_te.backend import devices
from jax_te.nnx.layers.cache import KeyValueCache
from jax_te.nnx.models.block import DecoderBlock
from jax_te.nnx.models.config import layer_kind, stacked_layers
from jax_te.nnx.models.decoder import Decoder
from jax_te.nnx.models.stacks import own_copy
from jax_te.nnx.scaling import find_scalings
from jax_te.nnx.weight_cache import attach_forward_copies, attach_forward_copy
from jax_te.products.weight_casts import quantize_weight
from jax_te.scaling.scope import autocast, current_scope

Stack = TypeVar("Stack", DecoderBlock, KeyValueCache)
_USABLE = 0.9  # of a device's memory; the rest is left for activations


def for_decoding(model: Decoder, caches: list[KeyValueCache]) -> tuple[Decoder, list[KeyValueCache]]:
    """A copy of the model whose weights are already cast, and the caches to go with it.

    On one GPU, each layer becomes a stack of its own. A kernel reads and writes whole arrays, so a loop over a stack
    would copy each weight out of it, and each cache out and in again.
    """
    meshes = jax.sharding.get_abstract_mesh(), jax.typeof(model.embedding.embedding[...]).sharding.mesh
    if any(mesh.size > 1 for mesh in meshes):  # a sharded product casts its own share of the weight, and gathers that
        return model, caches
    if missing := _missing_bytes(model, caches):
        warnings.warn(
            f"generate lacks {missing / 2**30:.1f} GiB on this device for a copy of the weights, so it casts them for "
            "each token, which is slower. Raise XLA_PYTHON_CLIENT_MEM_FRACTION, or free some memory.",
            stacklevel=2,
        )
        return model, caches
    model = own_copy(model)
    if devices.target_of(model).compute_capability is not None:
        model.config = dataclasses.replace(model.config, scan_layers=False)
        model.stacks = nnx.List(layer for stack in model.stacks for layer in _layers_of(stack))
        caches = [layer for stack in caches for layer in _layers_of(stack)]
    for index, layers in enumerate(stacked_layers(model.config)):
        in_fp8 = layer_kind(model.config, layers[0]).in_fp8
        with contextlib.nullcontext() if in_fp8 else autocast(enabled=False):
            model.stacks[index] = _with_cast_weights(model.stacks[index])
    _cast_head(model)
    return model, caches


def with_shared_positions(caches: list[KeyValueCache]) -> list[KeyValueCache]:
    """All layers hold the same tokens. Told so, XLA works out their positions, angles and masks once for all."""
    first = caches[0]
    caches = own_copy(caches)
    for cache in caches:
        cache.positions.set_value(jnp.broadcast_to(first.positions[:1], cache.positions.shape))
        cache.length.set_value(jnp.broadcast_to(first.length[:1], cache.length.shape))
    return caches


def _missing_bytes(model: Decoder, caches: list[KeyValueCache]) -> int:
    """By how much the copies would overfill the device, going by what it holds during this trace."""
    memory = _memory_stats()
    if "bytes_limit" not in memory:
        return 0
    needed = max(memory.get("bytes_in_use", 0), _bytes_of(model)) + 2 * _bytes_of(caches)
    needed += _bytes_of(model.embedding, widest=model.dtype.itemsize)  # the head has this size
    for stack in model.stacks:
        in_fp8 = all(current_scope().recipe_for(scaling.recipe) for _, scaling in find_scalings(stack))
        needed += _bytes_of(stack, widest=1 if in_fp8 else model.dtype.itemsize)
    return max(needed - int(_USABLE * memory["bytes_limit"]), 0)


def _memory_stats() -> dict[str, int]:
    return jax.local_devices()[0].memory_stats() or {}


def _bytes_of(tree: object, widest: int = 8) -> int:
    return sum(array.size * min(array.dtype.itemsize, widest) for array in jax.tree.leaves(tree))


def _layers_of(stack: Stack) -> list[Stack]:
    arrays, structure = jax.tree.flatten(stack)
    layers = range(len(arrays[0]))
    return [jax.tree.unflatten(structure, [array[layer : layer + 1] for array in arrays]) for layer in layers]


def _with_cast_weights(stack: DecoderBlock) -> DecoderBlock:
    def of_layer(block: DecoderBlock) -> DecoderBlock:
        block = own_copy(block)
        attach_forward_copies(block)
        return block

    if len(jax.tree.leaves(stack)[0]) > 1:
        return jax.lax.map(of_layer, stack)
    block = of_layer(jax.tree.map(lambda array: array[0], stack))
    return jax.tree.map(lambda array: array[None], block)


def _cast_head(model: Decoder) -> None:
    table = (model.embedding if model.head is None else model.head).embedding
    scaling = model.head_scaling
    if scaling is None or not attach_forward_copy(scaling, functools.partial(quantize_weight, table[...].T)):
        table.set_value(table[...].astype(model.dtype))
