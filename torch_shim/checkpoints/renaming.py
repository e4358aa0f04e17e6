"""Rename rules, and the marks with which they join several keys into one."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from torch_shim.errors import CheckpointError, MismatchError, abridged, compiled
from torch_shim.formats.weights import LazyWeight, join_weights, stack_weights, with_row_scales
from torch_shim.te import extra_state
from torch_shim.te.extra_state import ExtraState

KeyMap = Callable[[str], str | None]
Rename = Mapping[str, str | None] | KeyMap | None
Entry = TypeVar("Entry", bound=LazyWeight | ExtraState)

JOIN = "#"
STACK = "@"
TRANSPOSE = "^T"
_MARKS = re.compile(rf"[{JOIN}{STACK}]\d+|{re.escape(TRANSPOSE)}")
# Two keys of a node in the trie of rules, beside those that are single characters.
_ANY = "any character"
_RULES = "rules"
_PLAIN_START = re.compile(r"\^?((?:(?:[\w./-]|\\\W)(?![*+?{]))*)")


def as_function(rename: Rename) -> KeyMap:
    """A mapping holds regular expressions and their replacements, applied in turn. None drops the key."""
    if callable(rename):
        return functools.partial(_checked, rename)
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"rename must be a function or a mapping from patterns to replacements, not {rename!r}.")
    return functools.cache(Rules(rename)) if rename else lambda key: key


def _checked(rename: KeyMap, key: str) -> str | None:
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


def oriented(key: str, value: Entry) -> tuple[str, Entry]:
    """Carry out the mark that transposes a matrix."""
    if TRANSPOSE not in key:
        return key, value
    if isinstance(value, ExtraState) or len(value.shape) < 2:
        raise CheckpointError(f"{key} is not a matrix, so {TRANSPOSE} cannot transpose it. Check rename=.")
    return key.replace(TRANSPOSE, ""), cast(Entry, value.mT)


def renamed(entries: Mapping[str, Entry], rename: KeyMap) -> tuple[dict[str, Entry], dict[str, list[str]]]:
    """The entries under their new keys, and for each new key the old ones behind it.

    Keys that end in `#0`, `#1`, ... are joined row after row. Those that end in `@0`, `@1`, ... are stacked. `^T`
    transposes an entry before either.
    """
    problems = []
    result: dict[str, Entry] = {}
    origins: dict[str, list[str]] = {}
    for old, value in entries.items():
        new = rename(old)
        if new is None:
            continue
        new, value = oriented(new, value)
        if new in result:
            problems.append(f"{origins[new][0]} and {old} are both renamed to {new}")
        result[new] = value
        origins[new] = [old]
    for mark in (JOIN, STACK):
        for whole, parts in _marked_parts(result, mark).items():
            keys = [parts[number] for number in sorted(parts)]
            values = [result.pop(key) for key in keys]
            sources = [old for key in keys for old in origins.pop(key)]
            try:
                if whole in result or sorted(parts) != list(range(len(parts))):
                    raise CheckpointError(f"its parts must be numbered from 0 with no gap, and are {abridged(keys)}.")
                result[whole] = cast(Entry, _merged(values, mark))
                origins[whole] = sources
            except CheckpointError as error:
                problems.append(f"{whole}: {error}")
    if problems:
        raise MismatchError(problems)
    return result, origins


def _marked_parts(keys: Iterable[str], mark: str) -> dict[str, dict[int, str]]:
    """The keys that have this mark, by the key without it and then by their numbers."""
    wholes: dict[str, dict[int, str]] = {}
    for key in keys:
        if part := re.search(rf"{mark}(\d+)(?=([{JOIN}{STACK}]\d+)?$)", key):
            wholes.setdefault(key[: part.start()] + key[part.end() :], {})[int(part[1])] = key
    return wholes


def _merged(values: Sequence[LazyWeight | ExtraState], mark: str) -> LazyWeight | ExtraState:
    states = [value for value in values if isinstance(value, ExtraState)]
    weights = [value for value in values if not isinstance(value, ExtraState)]
    if states and weights:
        raise CheckpointError("weights and FP8 state cannot be parts of one entry.")
    if states:
        return extra_state.combined(states) if mark == JOIN else extra_state.stacked(states)
    return join_weights(with_row_scales(weights)) if mark == JOIN else stack_weights(weights)


class Rules:
    """A mapping of regular expressions as a function, which applies each replacement in turn. None drops the key.

    A table with a rule for every key is common, so the rules are kept in a trie by the plain text that they start with,
    and only those whose start occurs in the key are tried.
    """

    def __init__(self, rules: Mapping[str, str | None]) -> None:
        self.rules = [(compiled(pattern, "rename"), replacement) for pattern, replacement in rules.items()]
        self.trie: dict[str, Any] = {}
        for number, (pattern, _) in enumerate(self.rules):
            node = self.trie
            for symbol in _start(pattern):
                node = node.setdefault(symbol, {})
            node.setdefault(_RULES, []).append(number)

    def __call__(self, key: str) -> str | None:
        waiting = self._candidates(key, after=-1)
        while waiting:
            number = waiting.pop()
            pattern, replacement = self.rules[number]
            if replacement is None:
                if pattern.search(key):
                    return None
            elif (new := _replaced(pattern, replacement, key)) != key:
                key = new
                waiting = self._candidates(key, after=number)
        return key

    def _candidates(self, key: str, after: int) -> list[int]:
        """The later rules that may match, the next one last."""
        found = set(self.trie.get(_RULES, ()))
        nodes: list[dict[str, Any]] = []
        for character in key:
            nodes = [node[symbol] for node in (self.trie, *nodes) for symbol in (character, _ANY) if symbol in node]
            for node in nodes:
                found.update(node.get(_RULES, ()))
        return sorted((number for number in found if number > after), reverse=True)


def _start(pattern: re.Pattern[str]) -> list[str]:
    """The characters with which every match begins."""
    start = _PLAIN_START.match(pattern.pattern)
    if not start or "|" in pattern.pattern or "(?#" in pattern.pattern or pattern.flags != re.UNICODE:
        return []
    return [_ANY if token == "." else token[-1] for token in re.findall(r"\\?.", start[1], re.DOTALL)]


def _replaced(pattern: re.Pattern[str], replacement: str, key: str) -> str:
    try:
        return pattern.sub(replacement, key)
    except (re.error, IndexError) as error:
        raise CheckpointError(f"rename cannot replace {pattern.pattern!r} by {replacement!r}: {error}.") from error
