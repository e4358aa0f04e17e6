"""From one stored form to another, with no model and one tensor in memory at a time."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import tqdm

from jax_te.checkpoints.stored_format import PathLike
from jax_te.recipes import Recipe, check_recipe
from torch_shim.checkpoints import converted, gpt2, published
from torch_shim.checkpoints.checkpoint import Checkpoint, Entry
from torch_shim.checkpoints.inspection import Description, description_of
from torch_shim.checkpoints.sources import Source, read_checkpoint
from torch_shim.errors import CheckpointError, abridged, compiled
from torch_shim.formats import quantized, safetensors_file, torch_save
from torch_shim.formats.files import Progress, Saved, local_path, opened_files
from torch_shim.formats.output import new_file
from torch_shim.formats.tensors import Tensor
from torch_shim.formats.weights import Fp8Weight, plain
from torch_shim.te import extra_state, recipes
from torch_shim.te.extra_state import ExtraState

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def convert_checkpoint(
    source: Source,
    destination: PathLike,
    *,
    recipe: Recipe | None = None,
    skip: str | None = None,
    te_version: str | None = None,
    model_key: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Description:
    """Convert a PyTorch checkpoint to an Orbax folder that `load_checkpoint` and Orbax itself restore.

    Weights, FP8 state and Adam's state are all kept bit for bit.

    Args:
      source: A state dict, or the path of a checkpoint in any supported container.
      destination: The folder to make. It appears complete or not at all.
      recipe: One of our recipes, to store with a checkpoint that does not say which it ran with.
      skip: A regular expression for keys to leave out.
      te_version: The release of TE that wrote the checkpoint, such as "2.3", where that cannot be told.
      model_key: Where the model is in a trainer's dictionary, such as "ema" or "state/model".
      overwrite: Replace an earlier conversion. The source, or a folder with anything else in it, is never replaced.
      progress: Show a progress bar.

    Returns:
      The description that `inspect_checkpoint` gives, of what was converted.

    Example:
      >>> import numpy as np
      >>> import torch_shim
      >>> state_dict = {"weight": np.ones((32, 16), np.float32)}
      >>> torch_shim.convert_checkpoint(state_dict, "converted")["parameters"]
      512
    """
    check_recipe(recipe)
    checkpoint = _read(source, local_path(destination), skip, te_version, model_key)
    if recipe is not None:
        checkpoint.stated_recipe, lacking = recipes.to_fields(recipe)
        if lacking:
            raise ValueError(f"The recipe cannot be stored: TE has no equivalent of {', '.join(lacking)}.")
    with _progress(checkpoint, progress) as advance:
        converted.write_folder(checkpoint, local_path(destination), overwrite, advance)
    return description_of(checkpoint)


def export_checkpoint(
    source: Source,
    destination: PathLike,
    *,
    with_optimizer: bool = False,
    keep_fp8_weights: bool | None = None,
    skip: str | None = None,
    te_version: str | None = None,
    model_key: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Description:
    """Write a converted checkpoint, or any other, as one `.pt` or `.safetensors` file that today's TE loads.

    Args:
      source: A state dict, or the path of a checkpoint in any supported container.
      destination: The file to write. It ends in `.pt` (or `.pth`, `.bin`, `.ckpt`) or `.safetensors`.
      with_optimizer: Write `{"model": ..., "optimizer": ...}` rather than the bare state dict.
      keep_fp8_weights: True writes every FP8 weight as FP8, even in a form that only inference libraries read. None
        keeps only those that TE can read from the file. False writes all as float32.
      skip: A regular expression for keys to leave out.
      te_version: The release of TE that wrote the checkpoint, such as "2.3", where that cannot be told.
      model_key: Where the model is in a trainer's dictionary, such as "ema" or "state/model".
      overwrite: Replace an existing file. A file of the source is never replaced.
      progress: Show a progress bar.

    Returns:
      The description that `inspect_checkpoint` gives, of what was exported.

    Example:
      >>> import numpy as np
      >>> import torch_shim
      >>> state_dict = {"weight": np.ones((32, 16), np.float32)}
      >>> torch_shim.export_checkpoint(state_dict, "exported.safetensors")["bytes"]
      2048
    """
    checkpoint = _read(source, local_path(destination), skip, te_version, model_key)
    if with_optimizer and not checkpoint.optimizer:
        raise CheckpointError("The checkpoint holds no state of an Adam optimizer to export.")
    if checkpoint.optimizer and not with_optimizer:
        checkpoint.skipped.append("the optimizer's state")
        checkpoint.optimizer = None
    write_file(checkpoint, local_path(destination), keep_fp8_weights, overwrite, progress)
    return description_of(checkpoint)


def _read(
    source: Source, destination: Path, skip: str | None, te_version: str | None, model_key: str | None
) -> Checkpoint:
    pattern = compiled("(?!)" if skip is None else skip, "skip")
    with opened_files() as files:
        checkpoint = read_checkpoint(source, te_version, model_key, wanted=lambda key: not pattern.search(key))
    if not isinstance(source, Mapping):
        _check_apart([local_path(source), *files], destination)
    if left_out := [key for key in checkpoint.entries if pattern.search(key)]:
        checkpoint.skipped = list(dict.fromkeys([*checkpoint.skipped, *left_out]))
        # Without a weight, positions no longer name the optimizer's parameters.
        checkpoint.ordered = checkpoint.ordered and checkpoint.states.keys() >= set(left_out)
    for key in left_out:
        del checkpoint.entries[key]
    return checkpoint


def _check_apart(sources: Iterable[Path], destination: Path) -> None:
    """Raise if writing `destination` would remove any of these, under whatever name."""
    target = os.path.realpath(destination)  # "new/../name" comes to exist once its folders are made
    for source in sources if os.path.exists(target) else ():
        if any(place.samefile(target) for place in (source, *source.resolve().parents)):
            raise FileExistsError(
                f"Writing {destination} would replace its own source, {source}. Choose another destination."
            )


@contextlib.contextmanager
def _progress(checkpoint: Checkpoint, shown: bool) -> Iterator[Progress]:
    """A progress bar, as the function that hears of the bytes done."""
    total = sum(weight.nbytes for weight in set(checkpoint.weights.values()))
    if checkpoint.optimizer:
        total += sum(tensor.nbytes for entry in checkpoint.optimizer.state.values() for tensor in entry.values())
    with tqdm.tqdm(total=total, unit="B", unit_scale=True, disable=not shown, leave=False) as bar:
        yield lambda size: bar.update(min(size, total - bar.n))  # FP8 state is not in the total


def write_file(checkpoint: Checkpoint, path: Path, keep_fp8: bool | None, overwrite: bool, progress: bool) -> None:
    """Write the state dict; or, if the checkpoint has an optimizer, a dictionary of the two."""
    entries = checkpoint.entries
    adam = checkpoint.optimizer
    is_torch = path.suffix.lower() in _TORCH_SUFFIXES
    if not is_torch and path.suffix.lower() != ".safetensors":
        raise ValueError(f"{path} must end in .safetensors or in one of {', '.join(_TORCH_SUFFIXES)}.")
    if adam and not is_torch:
        raise ValueError(f"A safetensors file cannot hold an optimizer. Write {path.with_suffix('.pt')} instead.")
    state, layouts = encoded(entries, keep_fp8, is_torch)
    came_as_fp8 = (key for key, e in entries.items() if isinstance(e, Fp8Weight) and "scale_suffix" in e.origin)
    if keep_fp8 is None and (widened := [key for key in came_as_fp8 if isinstance(state[key], Tensor)]):
        warnings.warn(
            f"TE cannot read these FP8 weights from such a file, so they are written as float32: {abridged(widened)}. "
            "keep_fp8_weights=True (--keep-fp8-weights) writes them as they came.",
            stacklevel=3,
        )
    if adam:
        groups = [{k: tuple(v) if k == "betas" else v for k, v in group.items()} for group in adam.groups]
        state = {"model": state, "optimizer": {"state": adam.state, "param_groups": groups}}
    with _progress(checkpoint, progress) as advance, new_file(path, overwrite) as temporary:
        if is_torch:
            torch_save.write(state, temporary, advance)
        else:
            safetensors_file.write(state, temporary, advance, layouts)


def encoded(
    entries: Mapping[str, Entry], keep_fp8: bool | None, is_torch: bool
) -> tuple[dict[str, Saved], dict[str, Saved]]:
    """The state dict, and what a reader cannot tell from it about its layouts."""
    state: dict[str, Saved] = {}
    layouts: dict[str, Saved] = {}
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
            state[key] = plain(weight)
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
