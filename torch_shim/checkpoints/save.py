"""From an NNX model to a state dict, and from a state dict to a file, for Transformer Engine to load."""

import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

import jax_te as te
from jax_te.quantization.quantizer import QuantizedTensor
from jax_te.scaling.state import COLUMNS
from torch_shim.checkpoints import gpt2, published, renaming
from torch_shim.checkpoints.checkpoint import Entry
from torch_shim.checkpoints.loading.load_states import CARRIED
from torch_shim.checkpoints.sources import PathLike, expanded
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats import memory, quantized, safetensors_file, tensors, torch_save
from torch_shim.formats.files import atomic_output
from torch_shim.formats.tensors import Fp8Weight, Tensor, Weight
from torch_shim.te import extra_state, recipes
from torch_shim.te.extra_state import ExtraState
from torch_shim.te.layouts import Slot, StateSlot, places

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def to_state_dict(model: nnx.Module, *, rename: renaming.Rename = None) -> dict[str, Any]:
    """The model as torch tensors under TE's keys, `_extra_state` included. It needs torch, but not TE.

    Frozen FP8 weights come as the float32 values that they stand for.

    Args:
      rename: From the model's keys to the state dict's, in the form that `load_checkpoint` takes.
    """
    return memory.to_torch(_encoded(_entries(model, rename), keep_fp8=False, is_torch=True)[0])


def save_checkpoint(
    model: nnx.Module,
    path: PathLike,
    *,
    rename: renaming.Rename = None,
    keep_fp8_weights: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Write a file that the model's twin in TE loads with `strict=True`. It needs neither torch nor TE.

    Args:
      path: It ends in `.pt` (or `.pth`, `.bin`, `.ckpt`) or `.safetensors`. It appears complete or not at all.
      rename: From the model's keys to the file's, in the form that `load_checkpoint` takes.
      keep_fp8_weights: By default, frozen weights are TE's FP8 tensors where the file can hold those, and otherwise
        float32 values. True writes the others as FP8 too, with their scales under `<key>_scale_inv`, which inference
        libraries read and TE does not. False writes all as float32.
      overwrite: Replace an existing file.
    """
    write(_entries(model, rename), expanded(path), keep_fp8_weights, overwrite)


def write(
    entries: Mapping[str, Entry],
    path: Path,
    keep_fp8: bool | None,
    overwrite: bool,
    advance: Callable[[int], Any] = lambda size: None,
    optimizer: dict[str, Any] | None = None,
) -> None:
    """Write a state dict; with an `optimizer`, a dictionary of the two."""
    is_torch = path.suffix.lower() in _TORCH_SUFFIXES
    if not is_torch and path.suffix.lower() != ".safetensors":
        raise ValueError(f"{path} must end in .safetensors or in one of {', '.join(_TORCH_SUFFIXES)}.")
    if optimizer and not is_torch:
        raise ValueError(f"A safetensors file cannot hold an optimizer. Write {path.with_suffix('.pt')} instead.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file to write.")
    state, layouts = _encoded(entries, keep_fp8, is_torch)
    if keep_fp8 is None and (
        widened := [key for key, entry in entries.items() if _was_published(entry) and isinstance(state[key], Tensor)]
    ):
        warnings.warn(
            f"TE cannot read these FP8 weights from such a file, so they are written as float32: {abridged(widened)}. "
            "keep_fp8_weights=True (--keep-fp8-weights) writes them as they came.",
            stacklevel=3,
        )
    with atomic_output(path, overwrite) as temporary:
        if is_torch:
            torch_save.write({"model": state, "optimizer": optimizer} if optimizer else state, temporary, advance)
        else:
            safetensors_file.write(state, temporary, advance, layouts)


def _was_published(entry: Entry) -> bool:
    return isinstance(entry, Fp8Weight) and "scale_suffix" in entry.origin


def _encoded(
    entries: Mapping[str, Entry], keep_fp8: bool | None, is_torch: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict, and what a reader cannot tell from it about its layouts."""
    state: dict[str, Any] = {}
    layouts: dict[str, Any] = {}
    as_stored = functools.cache(gpt2.as_stored)  # tied weights stay one
    for key, entry in entries.items():
        if isinstance(entry, ExtraState):
            state[key] = extra_state.encode(entry)
            continue
        if entry.origin.get("transposed"):
            layouts.setdefault(gpt2.TRANSPOSED, []).append(key)
        weight = as_stored(entry)
        if not isinstance(weight, Fp8Weight) or (
            is_torch and keep_fp8 is not False and quantized.has_te_object(weight)
        ):
            state[key] = weight
        elif not keep_fp8:
            state[key] = tensors.plain(weight)
        else:
            pair = published.as_tensors(key, weight)
            if clash := [name for name in pair if name != key and name in entries]:
                raise CheckpointError(f"The scales of {key} would replace {abridged(clash)}. Leave that key out.")
            if weight.block and is_torch and not published.is_evident(weight):
                raise CheckpointError(
                    f"{key} has blocks of {weight.block}, which a .pt file cannot record. Write a .safetensors file."
                )
            if weight.block:
                layouts.setdefault(published.BLOCKS, {})[key] = weight.block
            state |= pair
    return state, layouts


def _entries(model: nnx.Module, rename: renaming.Rename) -> dict[str, Entry]:
    found: list[tuple[str, Entry]] = []
    tied: dict[int, Weight] = {}
    for place in places(model):
        if isinstance(place, Slot):
            weight = tied.setdefault(id(place.variable), _weight(place))
            for mark, index in _layers(place.stack):
                one = weight if index is None else tensors.select(weight, index)
                found += [(key + mark, part) for key, part in _parts(place, one)]
        elif not isinstance(place, StateSlot):
            found.append((place.key, Tensor.of(place.value)))
        elif place.kind != "absent":
            found += [(place.key + mark, _state(place, index or 0)) for mark, index in _layers(place.stack)]
    function, entries = renaming.as_function(rename), {}
    for old, entry in found:
        if (key := function(old)) is None:
            continue
        if renaming.STACK in key:
            stack = re.escape(key.partition(".")[0] + ".") if "." in key else ""
            rule = rf'r"^({stack})(.*)@(\d+)": r"\g<1>\3.\2"'
            raise CheckpointError(
                f"{key} belongs to stacked layers, which PyTorch keeps apart. Say where the layer's number goes, "
                f"as in rename={{{rule}}}."
            )
        if re.search(rf"{renaming.JOIN}\d", key):
            raise CheckpointError(
                f"{old} is renamed to {key}, but {renaming.JOIN} only joins keys in a load. Leave the mark out "
                "to write the tensor whole."
            )
        key, entry = renaming.oriented(key, entry)
        if key in entries:
            raise CheckpointError(f"Two of the model's entries would both be saved as {key}. Check rename=.")
        entries[key] = entry
    return entries


def _layers(stack: tuple[int, ...]) -> list[tuple[str, int | None]]:
    return [(f"{renaming.STACK}{i}", i) for i in range(math.prod(stack))] if stack else [("", None)]


def _weight(slot: Slot) -> Weight:
    value, shape = slot.variable.get_value(), slot.layers + slot.shape
    if not isinstance(value, QuantizedTensor):
        return Tensor.of(value).map(slot.to_torch, shape)
    scales, block = np.asarray(value.scale_inv), value.block and (value.block[1], value.block[0])
    scales = scales.reshape(slot.layers + scales.shape[len(slot.stack) :])
    if block:
        scales = scales.swapaxes(-1, -2)
    else:  # one scale may cover several matrices
        scales = np.broadcast_to(scales.reshape(scales.shape + (1,) * (len(shape) - 2 - scales.ndim)), shape[:-2])
    dtype = np.dtype(getattr(slot.owner, "param_dtype", np.float32))
    return Fp8Weight(Tensor.of(value.data).map(slot.to_torch, shape), Tensor.of(scales), block, dtype)


def _parts(slot: Slot, weight: Weight) -> Iterator[tuple[str, Weight]]:
    """One layer's tensor, split or interleaved as the twin has it."""
    axis, start = -len(slot.shape), 0
    if slot.interleaved and slot.interleaving is not None:
        yield slot.keys[0], tensors.take_rows(weight, slot.interleaving, axis)
    elif not slot.split:
        yield slot.keys[0], weight
    for index, (key, rows) in enumerate(slot.parts if slot.split else ()):
        if rows is None:
            yield key, tensors.select(weight, index)
        else:
            yield key, tensors.take_rows(weight, np.arange(start, start := start + rows), axis)


def _state(slot: StateSlot, layer: int) -> ExtraState:
    def of_layer(array: Any, rank: int) -> np.ndarray:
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


def _attention_state(slot: StateSlot, of_layer: Callable[[Any, int], np.ndarray]) -> ExtraState:
    """What TE's attention saves: the state that it came with, or else, under delayed scaling, an untouched one."""
    recipe = slot.neighbour and slot.neighbour.recipe
    if hasattr(slot.owner, CARRIED[0]):
        scale, history = (of_layer(getattr(slot.owner, name)[...], rank) for rank, name in enumerate(CARRIED, 1))
        recipe = recipe if isinstance(recipe, te.DelayedScaling) else te.DelayedScaling()
        recipe = dataclasses.replace(recipe, amax_history_len=history.shape[1])
    elif isinstance(recipe, te.DelayedScaling):
        scale, history = np.ones((3, COLUMNS), np.float32), np.zeros((3, recipe.amax_history_len, COLUMNS), np.float32)
    else:
        return ExtraState(slot.kind)
    return ExtraState(slot.kind, recipes.to_fields(recipe)[0], scale, history)
