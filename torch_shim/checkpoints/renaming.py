"""Rename rules, and the marks with which they join several keys into one."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_shim.checkpoints.rules import Rules
from torch_shim.errors import CheckpointError, MismatchError, abridged
from torch_shim.formats import tensors
from torch_shim.te import extra_state
from torch_shim.te.extra_state import ExtraState

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
JOIN, STACK, TRANSPOSE = "#", "@", "^T"
_MARKS = re.compile(rf"[{JOIN}{STACK}]\d+|{re.escape(TRANSPOSE)}")


def as_function(rename: Rename) -> Callable[[str], str | None]:
    """A mapping holds regular expressions and their replacements, applied in turn. None drops the key."""
    if callable(rename):
        return functools.partial(_checked, rename)
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"rename must be a function or a mapping from patterns to replacements, not {rename!r}.")
    return functools.cache(Rules(rename)) if rename else lambda key: key


def _checked(rename: Callable[[str], str | None], key: str) -> str | None:
    """It runs while a file is parsed, where its own failure would pass for damage to that file."""
    try:
        new = rename(key)
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"rename raised {error!r} for {key}. It must return a key, or None.") from error
    if not isinstance(new, str | None):
        raise CheckpointError(f"rename returned a {type(new).__name__} for {key}. It must return a key, or None.")
    return new


def unmarked(key: str) -> str:
    return _MARKS.sub("", key)


def part_of(key: str) -> tuple[str, tuple[str, ...]]:
    """The key without its marks, and the marks that say which part of that entry it is."""
    return unmarked(key), tuple(mark for mark in _MARKS.findall(key) if mark != TRANSPOSE)


def oriented(key: str, value: Any) -> tuple[str, Any]:
    """Carry out the mark that transposes a matrix."""
    if TRANSPOSE not in key:
        return key, value
    if isinstance(value, ExtraState) or len(value.shape) < 2:
        raise CheckpointError(f"{key} is not a matrix, so {TRANSPOSE} cannot transpose it. Check rename=.")
    return key.replace(TRANSPOSE, ""), tensors.transposed(value)


def renamed(entries: Mapping[str, Any], rename: Rename) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The entries under their new keys, and for each new key the old ones behind it.

    Keys that end in `#0`, `#1`, ... are joined row after row. Those that end in `@0`, `@1`, ... are stacked. `^T`
    transposes an entry before either.
    """
    function, problems = as_function(rename), []
    result: dict[str, Any] = {}
    origins: dict[str, list[str]] = {}
    for old, value in entries.items():
        if (new := function(old)) is None:
            continue
        new, value = oriented(new, value)
        if new in result:
            problems.append(f"{origins[new][0]} and {old} are both renamed to {new}")
        result[new], origins[new] = value, [old]
    for mark in (JOIN, STACK):
        groups: dict[str, dict[int, str]] = {}
        for key in result:
            if part := re.search(rf"{mark}(\d+)(?=([{JOIN}{STACK}]\d+)?$)", key):
                groups.setdefault(key[: part.start()] + key[part.end() :], {})[int(part[1])] = key
        for whole, parts in groups.items():
            keys = [parts[number] for number in sorted(parts)]
            values, sources = [result.pop(key) for key in keys], [old for key in keys for old in origins.pop(key)]
            try:
                if whole in result or sorted(parts) != list(range(len(parts))):
                    raise CheckpointError(f"its parts must be numbered from 0 with no gap, and are {abridged(keys)}.")
                result[whole], origins[whole] = _merged(values, mark), sources
            except CheckpointError as error:
                problems.append(f"{whole}: {error}")
    if problems:
        raise MismatchError(problems)
    return result, origins


def _merged(values: Sequence[Any], mark: str) -> Any:
    if len({isinstance(value, ExtraState) for value in values}) > 1:
        raise CheckpointError("weights and FP8 state cannot be parts of one entry.")
    if isinstance(values[0], ExtraState):
        return (extra_state.combined if mark == JOIN else extra_state.stacked)(values)
    return tensors.concatenate(tensors.with_row_scales(values)) if mark == JOIN else tensors.stack(values)
