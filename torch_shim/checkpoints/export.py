"""A checkpoint's entries as the state dict and the file that Transformer Engine loads."""

import functools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch_shim.checkpoints import gpt2, published
from torch_shim.checkpoints.checkpoint import Entry
from torch_shim.errors import CheckpointError, abridged
from torch_shim.formats import quantized, safetensors_file, tensors, torch_save
from torch_shim.formats.output import atomic_output
from torch_shim.formats.tensors import Fp8Weight, Tensor
from torch_shim.te import extra_state
from torch_shim.te.extra_state import ExtraState

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def write_state_dict(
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
    state, layouts = encoded(entries, keep_fp8, is_torch)
    came_as_fp8 = (key for key, e in entries.items() if isinstance(e, Fp8Weight) and "scale_suffix" in e.origin)
    if keep_fp8 is None and (widened := [key for key in came_as_fp8 if isinstance(state[key], Tensor)]):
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


def encoded(
    entries: Mapping[str, Entry], keep_fp8: bool | None, is_torch: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict, and what a reader cannot tell from it about its layouts."""
    state: dict[str, Any] = {}
    layouts: dict[str, Any] = {}
    holds_objects = is_torch and keep_fp8 is not False
    as_stored = functools.cache(gpt2.as_stored)  # tied weights stay one
    for key, entry in entries.items():
        if isinstance(entry, ExtraState):
            state[key] = extra_state.as_tensor(entry)
            continue
        if entry.origin.get("transposed"):
            layouts.setdefault(gpt2.TRANSPOSED, []).append(key)
        weight = as_stored(entry)
        if not isinstance(weight, Fp8Weight) or (holds_objects and quantized.has_te_object(weight)):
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
