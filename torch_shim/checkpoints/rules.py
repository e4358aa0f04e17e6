"""A mapping of regular expressions as a function, whose time for one key does not grow with the number of rules."""

import re
from collections.abc import Mapping
from typing import Any

from torch_shim.errors import CheckpointError, compiled

_ANY, _RULES = "any character", "rules"
_PLAIN_START = re.compile(r"\^?((?:(?:[\w./-]|\\\W)(?![*+?{]))*)")


class Rules:
    """Applies each replacement in turn. None drops the key.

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
                key, waiting = new, self._candidates(new, after=number)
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
