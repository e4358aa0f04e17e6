"""Open a checkpoint, wherever it is."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from jax_te.checkpoints.stored_format import PathLike
from torch_shim.checkpoints import converted
from torch_shim.checkpoints.adam import AdamState, find_optimizer, with_nested_optimizers
from torch_shim.checkpoints.checkpoint import Checkpoint, from_contents
from torch_shim.errors import parsing
from torch_shim.formats import detect, memory
from torch_shim.formats.files import Contents, expanded
from torch_shim.te.columns import Versions

Source = PathLike | Mapping[str, Any]


def read_contents(source: Source) -> Contents:
    if isinstance(source, Mapping):
        return Contents("state dict", memory.read(source), ordered=True)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"A checkpoint is a path or a state dict, not a {type(source).__name__}. Pass its state_dict()."
        )
    return detect.read(expanded(source))


def read_optimizer(source: Source) -> tuple[AdamState | None, list[str]]:
    """Adam's state from a source that need not hold a model, and notes on what was not read."""
    if isinstance(source, str | os.PathLike) and converted.matches(expanded(source)):
        checkpoint = converted.read(expanded(source))
        return checkpoint.optimizer, checkpoint.notes
    contents = read_contents(source)
    with parsing("optimizer_source" if isinstance(source, Mapping) else source):
        _, adam, notes = find_optimizer(with_nested_optimizers(contents.tree))
    return adam, [*contents.notes, *notes]


def read_checkpoint(
    source: Source,
    te_version: str | None = None,
    model_key: str | None = None,
    wanted: Callable[[str], bool] = lambda key: True,
) -> Checkpoint:
    Versions.parse(te_version)  # here, so that a wrong argument is not reported as a damaged file
    if isinstance(source, str | os.PathLike) and converted.matches(expanded(source)):
        return converted.read(expanded(source))
    contents = read_contents(source)
    with parsing("The state dict" if isinstance(source, Mapping) else source):
        return from_contents(contents, te_version, model_key, wanted)
