"""Text of which only parts may be known, and the ways to go through all that it may turn out to be."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch_shim.configs.shell.syntax import Place

FP8_FLAG = re.compile(r"(?i)(?<![\w-])--(?:no-)?(?:fp[48]|mixed[-_]precision)|(?<![\w/])fp[48]\w*=")
GAP = "\N{HORIZONTAL ELLIPSIS}"  # stands for an `Unknown` in the text of an `Argument`
MAX_TEXT_SIZE = 200_000  # characters in one value or command, counting every option of every choice
_MAX_READINGS = 2_000


class Risk(enum.IntEnum):
    """What an unknown text may hold."""

    NO_FLAGS = 0  # such as a number
    ANYTHING = 1  # such as an argument of the script
    FP8_FLAGS = 2  # the script made it from text that has some


@dataclass(frozen=True)
class Unknown:
    """Text that the script does not give.

    Attributes:
      reason: A clause for an error, such as "$1 comes from outside the script".
      variable: The last variable whose whole value it was, if any. Its name hints at what the text is.
    """

    place: Place
    reason: str
    risk: Risk = Risk.ANYTHING
    variable: str = ""


@dataclass(frozen=True, eq=False)
class Choice:
    """One of several texts. The statement at `place` picks it, in a way that is not evaluated."""

    place: Place
    options: tuple[Text, ...]


class Break(enum.Enum):
    BREAK = enum.auto()


BREAK = Break.BREAK  # stands between a command's words, and before each item of an array
Piece = str | Break | Unknown | Choice
Text = tuple[Piece, ...]


def known(text: Text) -> str | None:
    """The text as a string, if all of it is known."""
    strings = [piece for piece in text if isinstance(piece, str)]
    return "".join(strings) if len(strings) == len(text) else None


def known_words(text: Text) -> tuple[list[str], Text]:
    """The words at the start of the text that are known, and the text from the first other word on."""
    words: list[str] = []
    start = 0
    for position, piece in enumerate((*text, BREAK)):
        if piece is not BREAK:
            continue
        word = known(text[start:position])
        if word is None:
            return words, text[start:]
        if position > start:
            words.append(word)
        start = position + 1
    return words, ()


def from_words(words: list[str]) -> Text:
    return tuple(piece for word in words for piece in (BREAK, word))


def leaves(text: Text) -> Iterator[str | Break | Unknown]:
    """The pieces of the text, with those of every option in place of a choice."""
    for piece in text:
        if not isinstance(piece, Choice):
            yield piece
            continue
        for option in piece.options:
            yield from leaves(option)
            yield BREAK


def size(text: Text) -> int:
    return sum(len(leaf) + 1 if isinstance(leaf, str) else 1 for leaf in leaves(text))


def risk_of(text: Text) -> Risk:
    """The risk of an unknown value that is made from this text."""
    strings = []
    for leaf in leaves(text):
        if isinstance(leaf, Unknown) and leaf.risk is Risk.FP8_FLAGS:
            return Risk.FP8_FLAGS
        strings.append(leaf if isinstance(leaf, str) else " ")
    return Risk.FP8_FLAGS if FP8_FLAG.search("".join(strings)) else Risk.ANYTHING


def mapped(text: Text, change: Callable[[str | Break], Text]) -> Text:
    """The text with each known piece changed, also inside choices."""
    pieces: list[Piece] = []
    for piece in text:
        if isinstance(piece, Choice):
            pieces.append(Choice(piece.place, tuple(mapped(option, change) for option in piece.options)))
        elif isinstance(piece, Unknown):
            pieces.append(piece)
        else:
            pieces += change(piece)
    return tuple(pieces)


def split_at_spaces(piece: str | Break) -> Text:
    """A piece of an unquoted expansion, with a `BREAK` in place of each run of spaces."""
    if isinstance(piece, Break):
        return (piece,)
    fields = re.findall(r"[ \t\n]+|[^ \t\n]+", piece)
    return tuple(BREAK if field[0] in " \t\n" else field for field in fields)


def either(first: Text, second: Text, place: Place) -> Text:
    """A text that is one of the two. What they start and end with in common stays outside the choice."""
    if first == second:
        return first
    start = _shared_length(first, second)
    end = _shared_length(first[start:][::-1], second[start:][::-1])
    options = (first[start : len(first) - end], second[start : len(second) - end])
    return (*first[:start], Choice(place, options), *first[len(first) - end :])


def _shared_length(first: Text, second: Text) -> int:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return length


def doubt_about(piece: Unknown | Choice, subject: str) -> ValueError:
    """The error for a piece that leaves `subject`, such as "--fp8-format", open."""
    if isinstance(piece, Unknown):
        return piece.place.refusal(f"{subject} is not settled, because {piece.reason}")
    return piece.place.refusal(f"{subject} depends on `{piece.place.excerpt}`, whose outcome is not worked out here")


@dataclass(frozen=True)
class Argument:
    """One word of a command. Its text has `GAP` for each unknown part, of which `unknown` is the riskiest."""

    text: str
    unknown: Unknown | None = None

    def extended(self, piece: str | Unknown) -> Argument:
        if isinstance(piece, str):
            return Argument(self.text + piece, self.unknown)
        if self.unknown and self.unknown.risk >= piece.risk:
            return Argument(self.text + GAP, self.unknown)
        return Argument(self.text + GAP, piece)


Summary = TypeVar("Summary", bound=Hashable)
Path = tuple[tuple[Choice, int], ...]  # the option that was taken at each choice


class Readings(Generic[Summary]):
    """Every summary that a command's words can lead to, whichever option each choice takes.

    `step` adds one word to a summary. Options that lead to equal summaries are followed once from there on, so twenty
    optional flags that the summary leaves out cost twenty steps, and not a million.
    """

    def __init__(self, text: Text, start: Summary, step: Callable[[Summary, Argument], Summary]) -> None:
        self._step = step
        ends = self._follow((*text, BREAK), {(start, None): ()})
        self.paths = {summary: path for (summary, _), path in ends.items()}

    def fork(self, first: Summary, second: Summary) -> Choice:
        """The first choice at which the ways to two different summaries part."""
        pairs = zip(self.paths[first], self.paths[second], strict=False)
        return next(one[0] for one, other in pairs if one != other)

    def _follow(
        self, text: Text, states: dict[tuple[Summary, Argument | None], Path]
    ) -> dict[tuple[Summary, Argument | None], Path]:
        """Advance over the text. A state is a summary, with the word that has begun but not ended."""
        for piece in text:
            following: dict[tuple[Summary, Argument | None], Path] = {}
            if isinstance(piece, Choice):
                for number, option in enumerate(piece.options):
                    entered = {state: (*path, (piece, number)) for state, path in states.items()}
                    for state, path in self._follow(option, entered).items():
                        following.setdefault(state, path)
                if len(following) > _MAX_READINGS:
                    raise piece.place.refusal(f"a command has over {_MAX_READINGS} forms under conditions like this")
            else:
                for (summary, word), path in states.items():
                    following.setdefault(self._after(summary, word, piece), path)
            states = following
        return states

    def _after(
        self, summary: Summary, word: Argument | None, piece: str | Break | Unknown
    ) -> tuple[Summary, Argument | None]:
        if not isinstance(piece, Break):
            return summary, (word or Argument("")).extended(piece)
        if word is None:
            return summary, None
        return self._step(summary, word), None
