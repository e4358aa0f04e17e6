"""Whether a test holds: True, False, or None if the script's known values do not decide it."""

import fnmatch
import operator
import re

from torch_shim.configs.shell import values
from torch_shim.configs.shell.expansion import Expander, Use
from torch_shim.configs.shell.syntax import Literal, Test

_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")  # to `[[`, a leading zero means octal
_COMPARISONS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
_EQUALITIES = ("=", "==", "!=")
_CONNECTIVES = ("-o", "-a")  # the weaker one first


def double_bracket_holds(test: Test, expander: Expander) -> bool | None:
    """One comparison of `[[ ... ]]` or of a `case`."""
    match test.words:
        case [left, [Literal(relation, quoted=False)], right] if relation in _EQUALITIES:
            subject = values.known(expander.text(left, Use.STRING))
            pattern = values.known(expander.text(right, Use.PATTERN))
            if pattern is None or (subject is None and pattern != "*"):
                return None
            return fnmatch.fnmatchcase(subject or "", pattern) != (relation == "!=")
    words = [values.known(expander.text(word, Use.STRING)) for word in test.words]
    strings = [word for word in words if word is not None]
    if not strings or len(strings) < len(words):
        return None
    return _single_test_holds(strings)


def single_bracket_holds(words: list[str]) -> bool | None:
    """The arguments of `test`, or those between `[` and `]`."""
    if len(words) == 4 and words[0] == "!":
        return _negated(single_bracket_holds(words[1:]))
    if len(words) > 4:
        return _connected_tests_hold(words)
    if len(words) == 3 and words[1] in _CONNECTIVES:
        return None
    if len(words) in (2, 3) and words[0] == "!" and not _is_comparison(words):
        return _negated(single_bracket_holds(words[1:]))
    return _single_test_holds(words)


def _connected_tests_hold(words: list[str]) -> bool | None:
    """Comparisons that `-o` and `-a` join. Bash guesses at other long tests, so they stay undecided."""
    for connective in _CONNECTIVES:
        if connective in words:
            position = words.index(connective)
            left = _connected_tests_hold(words[:position])
            right = _connected_tests_hold(words[position + 1 :])
            if left is None or right is None:
                return None
            return (left or right) if connective == "-o" else (left and right)
    if not _is_comparison(words) or words[0].startswith(("-", "!", "(")):
        return None
    return _single_test_holds(words)


def _is_comparison(words: list[str]) -> bool:
    return len(words) == 3 and (words[1] in _EQUALITIES or words[1] in _COMPARISONS)


def _single_test_holds(words: list[str]) -> bool | None:
    match words:
        case []:
            return False
        case [value] | ["-n", value]:
            return value != ""
        case ["-z", value]:
            return value == ""
        case [left, relation, right] if relation in _EQUALITIES:
            return (left == right) != (relation == "!=")
        case [left, relation, right] if relation in _COMPARISONS:
            if _INTEGER.fullmatch(left) and _INTEGER.fullmatch(right):
                return bool(_COMPARISONS[relation](int(left), int(right)))
    return None


def _negated(holds: bool | None) -> bool | None:
    return None if holds is None else not holds
