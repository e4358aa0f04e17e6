"""From one stored form to another, with no model and one tensor in memory at a time."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tqdm

from jax_te.checkpoints.stored_format import PathLike
from jax_te.recipes import check_recipe
from torch_shim.checkpoints import converted, export
from torch_shim.checkpoints.checkpoint import Checkpoint
from torch_shim.checkpoints.inspection import description_of
from torch_shim.checkpoints.sources import Source, read_checkpoint
from torch_shim.errors import CheckpointError
from torch_shim.formats.files import expanded, opened_files
from torch_shim.te import recipes


def convert_checkpoint(
    source: Source,
    destination: PathLike,
    *,
    recipe: Any = None,
    skip: str | None = None,
    te_version: str | None = None,
    model_key: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Convert a PyTorch checkpoint to an Orbax folder that `load_checkpoint` and Orbax itself restore.

    Weights, FP8 state and Adam's state are all kept bit for bit. Returns what `inspect_checkpoint` would.

    Args:
      recipe: One of our recipes, to store with a checkpoint that does not say which it ran with.
      skip: A regular expression for keys to leave out.
      te_version, model_key: As in `load_checkpoint`.
      overwrite: Replace an earlier conversion. The source, or a folder with anything else in it, is never replaced.
      progress: Show a progress bar.
    """
    check_recipe(recipe)
    checkpoint = _read(source, expanded(destination), skip, te_version, model_key)
    if recipe is not None:
        checkpoint.stated_recipe, lacking = recipes.to_fields(recipe)
        if lacking:
            raise ValueError(f"The recipe cannot be stored: TE has no equivalent of {', '.join(lacking)}.")
    with _progress(checkpoint, progress) as advance:
        converted.write_folder(checkpoint, expanded(destination), overwrite, advance)
    return description_of(checkpoint)


def export_checkpoint(
    source: Source,
    destination: PathLike,
    *,
    with_optimizer: bool = False,
    keep_fp8_weights: bool = True,
    skip: str | None = None,
    te_version: str | None = None,
    model_key: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Write a converted checkpoint, or any other, as one `.pt` or `.safetensors` file that today's TE loads.

    Args:
      with_optimizer: Write `{"model": ..., "optimizer": ...}` rather than the bare state dict.
      keep_fp8_weights, overwrite: As in `save_checkpoint`. A file of the source is never replaced.
      skip, te_version, model_key, progress: As in `convert_checkpoint`.
    """
    path = expanded(destination)
    checkpoint, optimizer = _read(source, path, skip, te_version, model_key), None
    if with_optimizer:
        if (adam := checkpoint.optimizer) is None:
            raise CheckpointError("The checkpoint holds no state of an Adam optimizer to export.")
        groups = [{k: tuple(v) if k == "betas" else v for k, v in group.items()} for group in adam.groups]
        optimizer = {"state": adam.state, "param_groups": groups}
    elif checkpoint.optimizer:
        checkpoint.skipped.append("the optimizer's state")
        checkpoint.optimizer = None
    with _progress(checkpoint, progress) as advance:
        export.write_state_dict(checkpoint.entries, path, keep_fp8_weights, overwrite, advance, optimizer)
    return description_of(checkpoint)


def _read(
    source: Source, destination: Path, skip: str | None, te_version: str | None, model_key: str | None
) -> Checkpoint:
    try:
        pattern = re.compile("(?!)" if skip is None else skip)
    except re.error as error:
        raise ValueError(f"skip must be a regular expression: {error}.") from error
    with opened_files() as files:
        checkpoint = read_checkpoint(source, te_version, model_key, wanted=lambda key: not pattern.search(key))
    if not isinstance(source, Mapping):
        _check_apart([expanded(source), *files], destination)
    if left_out := [key for key in checkpoint.entries if pattern.search(key)]:
        checkpoint.skipped = list(dict.fromkeys([*checkpoint.skipped, *left_out]))
        # Without a weight, positions no longer name the optimizer's parameters.
        checkpoint.ordered = checkpoint.ordered and checkpoint.states.keys() >= set(left_out)
    for key in left_out:
        del checkpoint.entries[key]
    return checkpoint


def _check_apart(sources: Iterable[Path], destination: Path) -> None:
    """Raise if writing `destination` would remove any of these, under whatever name."""
    for source in sources if destination.exists() else ():
        if any(place.samefile(destination) for place in (source, *source.resolve().parents)):
            raise FileExistsError(
                f"Writing {destination} would replace its own source, {source}. Choose another destination."
            )


@contextlib.contextmanager
def _progress(checkpoint: Checkpoint, shown: bool) -> Iterator[Callable[[int], Any]]:
    """A progress bar, as the function that hears of the bytes done."""
    total = sum(weight.nbytes for weight in set(checkpoint.weights.values()))
    if checkpoint.optimizer:
        total += sum(tensor.nbytes for entry in checkpoint.optimizer.state.values() for tensor in entry.values())
    with tqdm.tqdm(total=total, unit="B", unit_scale=True, disable=not shown, leave=False) as bar:
        yield lambda size: bar.update(min(size, total - bar.n))  # FP8 state is not in the total
