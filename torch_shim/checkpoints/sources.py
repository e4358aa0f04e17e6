"""Open a checkpoint, wherever it is."""

import os
from collections.abc import Mapping

from jax_te.checkpoints.stored_format import PathLike
from torch_shim.checkpoints import converted
from torch_shim.checkpoints.adam import AdamState, find_optimizer, with_nested_optimizers
from torch_shim.checkpoints.checkpoint import Checkpoint, KeyFilter, from_contents
from torch_shim.errors import parsing
from torch_shim.formats import detect, memory
from torch_shim.formats.files import Contents, Saved, local_path
from torch_shim.te.columns import Versions

Source = PathLike | Mapping[str, Saved]


def _opened(source: Source) -> Checkpoint | Contents:
    """A converted checkpoint, which needs no more work, or else what the container holds."""
    if isinstance(source, Mapping):
        return Contents("state dict", memory.read(source), ordered=True)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"A checkpoint is a path or a state dict, not a {type(source).__name__}. Pass its state_dict()."
        )
    return converted.read(path) if converted.matches(path := local_path(source)) else detect.read(path)


def read_optimizer(source: Source) -> tuple[AdamState | None, list[str]]:
    """Adam's state from a source that need not hold a model, and notes on what was not read."""
    if isinstance(found := _opened(source), Checkpoint):
        return found.optimizer, found.notes
    with parsing("optimizer_source" if isinstance(source, Mapping) else source):
        _, adam, notes = find_optimizer(with_nested_optimizers(found.tree))
    return adam, [*found.notes, *notes]


def read_checkpoint(
    source: Source, te_version: str | None = None, model_key: str | None = None, wanted: KeyFilter = lambda key: True
) -> Checkpoint:
    stated = Versions.parse(te_version)  # here, so that a wrong argument is not reported as a damaged file
    if isinstance(found := _opened(source), Checkpoint):
        if model_key:
            found.notes.append(f"model_key={model_key!r} has no effect: a converted checkpoint holds one model.")
        return found
    with parsing("The state dict" if isinstance(source, Mapping) else source):
        return from_contents(found, stated, model_key, wanted)
