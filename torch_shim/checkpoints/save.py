"""From an NNX model to a state dict or a file, for Transformer Engine to load."""

import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

import jax_te as te
from jax_te.checkpoints.stored_format import PathLike
from jax_te.nnx.scaling import find_scalings
from jax_te.quantization.packed import PackedTensor
from jax_te.quantization.tensor import QuantizedTensor
from jax_te.scaling.state import COLUMNS
from torch_shim.checkpoints import convert, renaming
from torch_shim.checkpoints.checkpoint import Checkpoint, Entry
from torch_shim.errors import CheckpointError
from torch_shim.formats import memory
from torch_shim.formats.files import local_path
from torch_shim.formats.tensors import Tensor
from torch_shim.formats.weights import Fp8Weight, LazyWeight
from torch_shim.te import recipes
from torch_shim.te.extra_state import ExtraState
from torch_shim.te.layouts import CARRIED, Constant, Place, Slot, StateSlot, places


def to_state_dict(model: nnx.Module, *, rename: renaming.Rename = None) -> dict[str, Any]:
    """The model as torch tensors under TE's keys, `_extra_state` included. It needs torch, but not TE.

    Frozen FP8 weights come as the float32 values that they stand for.

    Args:
      model: Our layers, or any NNX module.
      rename: From the model's keys to the state dict's, in the form that `load_checkpoint` takes.

    Returns:
      CPU tensors by key, for the `load_state_dict` of the same model in TE.

    Example:
      >>> import torch_shim
      >>> layer = torch_shim.module_from_te("Linear", {"in_features": 16, "out_features": 32, "bias": False})
      >>> list(torch_shim.to_state_dict(layer))  # doctest: +SKIP
      ['weight', '_extra_state']
    """
    return memory.to_torch(convert.encoded(_entries(model, rename), keep_fp8=False, is_torch=True)[0])


def save_checkpoint(
    model: nnx.Module,
    path: PathLike,
    *,
    rename: renaming.Rename = None,
    keep_fp8_weights: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Write a file that the same model in TE loads with `strict=True`. It needs neither torch nor TE.

    Args:
      model: Our layers, or any NNX module.
      path: It ends in `.pt` (or `.pth`, `.bin`, `.ckpt`) or `.safetensors`. It appears complete or not at all.
      rename: From the model's keys to the file's, in the form that `load_checkpoint` takes.
      keep_fp8_weights: By default, frozen weights are TE's FP8 tensors where the file can hold those, and otherwise
        float32 values. True writes the others as FP8 too, with their scales under `<key>_scale_inv`, which inference
        libraries read and TE does not. False writes all as float32.
      overwrite: Replace an existing file.

    Example:
      >>> import torch_shim
      >>> layer = torch_shim.module_from_te("Linear", {"in_features": 16, "out_features": 32, "bias": False})
      >>> torch_shim.save_checkpoint(layer, "saved.pt")
      >>> torch_shim.inspect_checkpoint("saved.pt")["recipes"][0]["class"]
      'DelayedScaling'
    """
    checkpoint = Checkpoint("NNX model", _entries(model, rename))
    convert.write_file(checkpoint, local_path(path), keep_fp8_weights, overwrite, progress=False)


def _entries(model: nnx.Module, rename: renaming.Rename) -> dict[str, Entry]:
    targets = places(model)
    if any(scaling.adapter for _, scaling in find_scalings(model)):
        raise CheckpointError("This model has LoRA adapters, which TE's layers lack. Call tenn.merge_lora on it first.")
    key_map = renaming.as_function(rename)
    entries = {}
    for own_key, entry in _own_entries(targets):
        key = key_map(own_key)
        if key is None:
            continue
        _refuse_marks(own_key, key)
        key, entry = renaming.oriented(key, entry)
        if key in entries:
            raise CheckpointError(f"Two of the model's entries would both be saved as {key}. Check rename=.")
        entries[key] = entry
    return entries


def _own_entries(targets: list[Place]) -> Iterator[tuple[str, Entry]]:
    """Under TE's keys, which for stacked layers end in the layer's number."""
    weights: dict[int, LazyWeight] = {}  # by variable, so that tied weights stay one
    for place in targets:
        if isinstance(place, Slot):
            weight = weights.setdefault(id(place.variable), _weight(place))
            for mark, index in _layers(place.stack):
                of_layer = weight if index is None else weight.at(index)
                yield from ((key + mark, part) for key, part in _parts(place, of_layer))
        elif isinstance(place, Constant):
            yield place.key, Tensor.of(place.value)
        elif place.kind != "absent":
            yield from ((place.key + mark, _state(place, index or 0)) for mark, index in _layers(place.stack))


def _refuse_marks(own_key: str, key: str) -> None:
    if renaming.STACK in key:
        stack = re.escape(key.partition(".")[0] + ".") if "." in key else ""
        rule = rf'r"^({stack})(.*)@(\d+)": r"\g<1>\3.\2"'
        raise CheckpointError(
            f"{key} belongs to stacked layers, which PyTorch keeps apart. Say where the layer's number goes, "
            f"as in rename={{{rule}}}."
        )
    if re.search(rf"{renaming.JOIN}\d", key):
        raise CheckpointError(
            f"{own_key} is renamed to {key}, but {renaming.JOIN} only joins keys in a load. Leave the mark out "
            "to write the tensor whole."
        )


def _layers(stack: tuple[int, ...]) -> list[tuple[str, int | None]]:
    return [(f"{renaming.STACK}{i}", i) for i in range(math.prod(stack))] if stack else [("", None)]


def _weight(slot: Slot) -> LazyWeight:
    value = slot.variable.get_value()
    if isinstance(value, PackedTensor):  # no format here is written with four bits
        dtype = np.dtype(getattr(slot.owner, "param_dtype", np.float32))
        return slot.to_torch(Tensor.computed(value.shape, dtype, lambda: np.asarray(value.dequantize(dtype))))
    if not isinstance(value, QuantizedTensor):
        return slot.to_torch(Tensor.of(value))
    block = value.block and (value.block[1], value.block[0])
    scales = np.asarray(value.scale_inv)
    scales = scales.reshape(slot.layers + scales.shape[len(slot.stack) :])
    if block:
        scales = scales.swapaxes(-1, -2)
    else:  # one scale may cover several matrices
        matrices = (slot.layers + slot.shape)[:-2]
        scales = np.broadcast_to(scales.reshape(scales.shape + (1,) * (len(matrices) - scales.ndim)), matrices)
    dtype = np.dtype(getattr(slot.owner, "param_dtype", np.float32))
    return Fp8Weight(slot.to_torch(Tensor.of(value.data)), Tensor.of(scales), block, dtype)


def _parts(slot: Slot, weight: LazyWeight) -> Iterator[tuple[str, LazyWeight]]:
    """One layer's tensor, split or interleaved as TE's module has it."""
    if slot.interleaved and slot.interleaving is not None:
        yield slot.keys[0], weight.take(slot.interleaving, slot.row_axis)
    elif not slot.split:
        yield slot.keys[0], weight
    start = 0
    for index, (key, rows) in enumerate(slot.parts if slot.split else ()):
        if rows is None:
            yield key, weight.at(index)
        else:
            yield key, weight.take(np.arange(start, start + rows), slot.row_axis)
            start += rows


def _state(slot: StateSlot, layer: int) -> ExtraState:
    def of_layer(array: jax.Array, rank: int) -> np.ndarray:
        return np.asarray(array).reshape(math.prod(slot.stack), -1, *array.shape[-rank:])[layer]

    if slot.kind == "attention":
        return _attention_state(slot, of_layer)
    states = [scaling.read() for scaling in slot.scalings.values()]
    if len({state.recipe for state in states}) > 1:
        raise CheckpointError(f"TE keeps one recipe in {slot.key}, but its products have several. Use tenn.set_recipe.")
    if not states or states[0].recipe is None or not any(slot.widths):
        return ExtraState(slot.kind)
    fields, lacking = recipes.to_fields(states[0].recipe)
    if lacking:
        warnings.warn(f"TE has no equivalent of {', '.join(lacking)}, which is left out of the export.", stacklevel=5)
    if states[0].scale is None:
        return ExtraState(slot.kind, fields)
    scale = np.concatenate([of_layer(state.scale, 1) for state in states])
    history = np.concatenate([of_layer(state.amax_history, 2) for state in states])
    return ExtraState(slot.kind, fields, scale, history, slot.widths)


def _attention_state(slot: StateSlot, of_layer: Callable[[jax.Array, int], np.ndarray]) -> ExtraState:
    """What TE's attention saves: the state that it came with, or else, under delayed scaling, an untouched one."""
    recipe = slot.neighbour and slot.neighbour.recipe
    if hasattr(slot.owner, CARRIED[0]):
        scale, history = (of_layer(getattr(slot.owner, name)[...], rank) for rank, name in enumerate(CARRIED, 1))
        recipe = recipe if isinstance(recipe, te.DelayedScaling) else te.DelayedScaling()
        recipe = dataclasses.replace(recipe, amax_history_len=history.shape[1])
    elif isinstance(recipe, te.DelayedScaling):
        scale = np.ones((3, COLUMNS), np.float32)
        history = np.zeros((3, recipe.amax_history_len, COLUMNS), np.float32)
    else:
        return ExtraState(slot.kind)
    return ExtraState(slot.kind, recipes.to_fields(recipe)[0], scale, history)
