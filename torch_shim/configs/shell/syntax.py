"""The statements and words of a script, as far as the evaluation tells them apart."""

from __future__ import annotations

import re
from dataclasses import dataclass

from torch_shim.errors import shortened


@dataclass(frozen=True)
class Place:
    """A stretch of the script, and the number of the line on which it starts."""

    line: int
    source: str

    @property
    def excerpt(self) -> str:
        return shortened(self.source.strip().partition("\n")[0], 80)

    def refusal(self, problem: str) -> ValueError:
        """The error for a script whose recipe this place leaves open."""
        return ValueError(
            f"line {self.line}: {problem}. Pass the resolved command, with the flags that the run really had, or the "
            "run's checkpoint."
        )


@dataclass(frozen=True)
class Literal:
    text: str
    quoted: bool = False


@dataclass(frozen=True)
class Parameter:
    """`$name`, `${name[index]}`, or either with an operator such as `:-` and its operand."""

    place: Place
    name: str
    quoted: bool
    index: str | None = None
    operator: str | None = None
    operand: Word = ()


@dataclass(frozen=True)
class Computed:
    """An expansion that is not evaluated, such as `$(command)`, `$((sum))` or `${name%suffix}`.

    Attributes:
      is_plain: Whether the result is known to hold no flag, as a number or a date does not.
      statements: The commands that the expansion runs.
      assigned: The variables that the expansion may change.
    """

    place: Place
    is_plain: bool = False
    statements: Block = ()
    assigned: tuple[str, ...] = ()


@dataclass(frozen=True)
class Array:
    """The items between the parentheses of `name=(...)`."""

    items: tuple[Word, ...]


Part = Literal | Parameter | Computed | Array
Word = tuple[Part, ...]


@dataclass(frozen=True)
class Assignment:
    """`name=value` or `name+=value`. With `has_index`, it sets single items of an array, which is not evaluated."""

    name: str
    value: Word
    appends: bool = False
    has_index: bool = False


@dataclass(frozen=True)
class Simple:
    """A command, the assignments before it, and the text of its here-document, if it has one."""

    place: Place
    assignments: tuple[Assignment, ...]
    words: tuple[Word, ...]
    document: str = ""


@dataclass(frozen=True)
class Test:
    """One comparison of `[[ ... ]]`, such as the three words `$a == b`."""

    place: Place
    words: tuple[Word, ...]


@dataclass(frozen=True)
class Not:
    place: Place
    statement: Statement


@dataclass(frozen=True)
class Chain:
    """Statements joined by `&&` and `||`. Each of `rest` comes with the operator before it."""

    place: Place
    first: Statement
    rest: tuple[tuple[str, Statement], ...]


@dataclass(frozen=True)
class Group:
    place: Place
    body: Block


@dataclass(frozen=True)
class Branch:
    condition: Statement
    body: Block


@dataclass(frozen=True)
class If:
    """An `if` or a `case`: the first branch whose condition holds runs, or else `otherwise`."""

    place: Place
    branches: tuple[Branch, ...]
    otherwise: Block = ()


@dataclass(frozen=True)
class Subshells:
    """Statements that each run in a copy of the shell: `( ... )`, a pipeline's stages, or a job in the background."""

    place: Place
    stages: Block


@dataclass(frozen=True)
class Loop:
    """A body that runs any number of times. A `for` loop also has a variable, and the words that it goes through."""

    place: Place
    body: Block
    variable: str | None = None
    values: tuple[Word, ...] = ()


@dataclass(frozen=True)
class Function:
    place: Place
    name: str
    body: Block


Statement = Simple | Test | Not | Chain | Group | If | Subshells | Loop | Function
Block = tuple[Statement, ...]


def as_assignment(word: Word) -> Assignment | None:
    """The assignment that a word spells, if it stands where bash takes assignments."""
    first = word[0]
    if not isinstance(first, Literal) or first.quoted:
        return None
    if found := re.fullmatch(r"([A-Za-z_]\w*)(\+?)=(.*)", first.text, re.ASCII | re.DOTALL):
        value = word[1:]
        if found[3]:
            value = (Literal(found[3]), *value)
        return Assignment(found[1], value, appends=bool(found[2]))
    if found := re.match(r"([A-Za-z_]\w*)\[.*\]\+?=", unquoted_text(word), re.ASCII):
        return Assignment(found[1], word, has_index=True)
    return None


def unquoted_text(word: Word) -> str:
    return "".join(part.text for part in word if isinstance(part, Literal) and not part.quoted)


def assigned_names(statement: Statement) -> list[str]:
    """The variables that a statement or its branches assign to, apart from those in loops and functions."""
    inner: Block = ()
    match statement:
        case Simple(words=[]):
            return [assignment.name for assignment in statement.assignments]
        case Simple(words=[[Literal("export")], *arguments]):
            return [assignment.name for assignment in map(as_assignment, arguments) if assignment]
        case Group():
            inner = statement.body
        case Chain():
            inner = tuple(each for _, each in statement.rest)
        case If():
            inner = (*(each for branch in statement.branches for each in branch.body), *statement.otherwise)
    return [name for each in inner for name in assigned_names(each)]
