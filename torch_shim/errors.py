"""The errors that a checkpoint can cause, and the limits on what is read."""

import contextlib
import importlib
import pickle
import re
import struct
import zipfile
from collections.abc import Iterable, Iterator
from types import ModuleType

MAX_METADATA_BYTES = 256 * 2**20  # one pickle, index or header
MAX_EXTRA_STATE_BYTES = 64 * 2**20
MAX_CONFIG_BYTES = 2**20
MAX_OBJECTS = 20_000_000  # in one pickle, counting an object once for each place that refers to it
MAX_NESTING = 64
_SHOWN_KEYS = 4
_SHOWN_PROBLEMS = 10

# What parsing raises when the bytes are not what their format promises.
_DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    NotImplementedError,
    RecursionError,
    TypeError,
    ValueError,
    pickle.PickleError,
    struct.error,
    zipfile.BadZipFile,
)


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written: it is damaged, unsafe, ambiguous or of an unsupported kind.

    Example:
      >>> import torch_shim
      >>> try:
      ...     torch_shim.inspect_checkpoint({"epoch": 3})
      ... except torch_shim.CheckpointError as error:
      ...     print(str(error).split(". ")[0])
      The state dict: No model was found among epoch
    """


class MismatchError(CheckpointError):
    """A checkpoint does not fit a model. The model is unchanged.

    Attributes:
      problems: Every reason, of which the message shows only the first few.

    Example:
      >>> import numpy as np
      >>> import torch_shim
      >>> layer = torch_shim.module_from_te("Linear", {"in_features": 16, "out_features": 32, "bias": False})
      >>> try:
      ...     torch_shim.load_checkpoint(layer, {"weight": np.ones((8, 16), np.float32)})
      ... except torch_shim.MismatchError as error:
      ...     print(error.problems)
      ('weight has shape (8, 16), and the model needs (32, 16)',)
    """

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        kinds: dict[str, list[str]] = {"missing": [], "surplus": [], "": []}  # so that one kind cannot hide another
        for problem in self.problems:
            kinds.get(problem.partition(":")[0], kinds[""]).append(problem)
        lines = [shortened(problem, 500) for problems in kinds.values() for problem in problems[:_SHOWN_PROBLEMS]]
        if hidden := len(self.problems) - len(lines):
            lines.append(f"and {hidden} more, which are in this error's `problems`")
        return (
            "The checkpoint does not fit the model, which is unchanged:\n"
            + "".join(f"  {line}\n" for line in lines)
            + "If only the names differ, pass rename=. A key renamed to None is left out."
            + (" allow_missing= is a pattern for the keys that may be missing." if kinds["missing"] else "")
            + (" A key renamed to end in ^T is transposed." if any(" has shape " in line for line in lines) else "")
        )


def shortened(text: str, length: int = 200) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}...{text[-length // 2 :]}"


def abridged(items: Iterable[object], shown: int = _SHOWN_KEYS) -> str:
    """The first few items, and the number of the others."""
    items = list(items)
    first = ", ".join(shortened(str(item)) for item in items[:shown])
    return first if len(items) <= shown else f"{first} and {len(items) - shown} more"


def compiled(pattern: str, argument: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} in {argument} is not a regular expression: {error}.") from error


@contextlib.contextmanager
def parsing(name: object) -> Iterator[None]:
    """Report any failure to parse as a `CheckpointError` that starts with `name`."""
    try:
        yield
    except CheckpointError as error:
        before, named, _ = str(error).partition(str(name))
        if named and " " not in before:  # it starts with the name already, perhaps as a longer path
            raise
        raise CheckpointError(f"{name}: {error}") from error
    except _DAMAGE as error:
        detail = f"{type(error).__name__}: {str(error)[:200]}"
        raise CheckpointError(f"{name} is truncated or corrupt ({detail}). Copy or download it again.") from error


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}, which failed to import ({error}). "
            f"In jax-te's source folder, run: pip install '.[{extra}]'"
        ) from error
