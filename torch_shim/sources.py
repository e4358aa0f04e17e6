"""Open a checkpoint, wherever it is."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch_shim import converted
from torch_shim.checkpoint import Checkpoint, from_contents
from torch_shim.columns import Versions
from torch_shim.containers import detect, memory
from torch_shim.containers.files import Contents
from torch_shim.errors import parsing

PathLike = str | os.PathLike[str]
Source = PathLike | Mapping[str, Any]


def read_contents(source: Source) -> Contents:
    if isinstance(source, Mapping):
        return Contents("state dict", memory.read(source), ordered=True)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"A checkpoint is a path or a state dict, not a {type(source).__name__}. Pass its state_dict()."
        )
    return detect.read(Path(source).expanduser())


def read_checkpoint(
    source: Source,
    te_version: str | None = None,
    model_key: str | None = None,
    wanted: Callable[[str], bool] = lambda key: True,
) -> Checkpoint:
    Versions.parse(te_version)  # here, so that a wrong argument is not reported as a damaged file
    if isinstance(source, str | os.PathLike) and converted.matches(Path(source).expanduser()):
        return converted.read(Path(source).expanduser())
    contents = read_contents(source)
    with parsing("The state dict" if isinstance(source, Mapping) else source):
        return from_contents(contents, te_version, model_key, wanted)
