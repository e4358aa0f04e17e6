"""What words come to in a scope, and what assignments do to it."""

import enum
import glob
import re
from collections.abc import Callable, Iterable

from torch_shim.configs.shell import syntax, values
from torch_shim.configs.shell.scope import ARGUMENTS, UNSET, Scope, Variable
from torch_shim.configs.shell.syntax import Array, Assignment, Block, Computed, Literal, Parameter, Place, Word
from torch_shim.configs.shell.values import BREAK, Break, Piece, Risk, Text, Unknown

_DEFAULT_SEPARATORS = " \t\n"
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)")
# The shell or the scheduler sets these, so their defaults say nothing of the run.
_ALWAYS_SET = re.compile(r"BASH\w*|SLURM_\w+|HOME|HOSTNAME|PATH|PWD|RANDOM|SHELL|USER|E?UID|0")


class Use(enum.Enum):
    """Where a word stands, which decides what happens to its unquoted parts."""

    WORDS = enum.auto()  # in a command or an array: they are split at spaces
    STRING = enum.auto()  # in an assignment or a test: they stay as they are
    PATTERN = enum.auto()  # after `==`: they may hold wildcards


class Expander:
    """Expands the words of the statement at `place`. `run_aside` follows the commands of a substitution."""

    def __init__(self, scope: Scope, place: Place, run_aside: Callable[[Block, Scope], None]) -> None:
        self.scope = scope
        self.place = place
        self._run_aside = run_aside

    def words(self, words: Iterable[Word]) -> Text:
        """The words, with a `BREAK` before each."""
        pieces: list[Piece] = []
        for word in words:
            text = self.text(word, Use.WORDS)
            if _BRACES.search(syntax.unquoted_text(word)):
                risk = Risk.FP8_FLAGS if values.risk_of(text) is Risk.FP8_FLAGS else Risk.NO_FLAGS
                text += (Unknown(self.place, "braces in a word are not expanded", risk),)
            for piece in (BREAK, *text):
                if piece is not BREAK or pieces[-1:] != [BREAK]:
                    pieces.append(piece)
        if pieces[-1:] == [BREAK]:
            pieces.pop()
        return tuple(pieces)

    def text(self, word: Word, use: Use, is_operand: bool = False) -> Text:
        pieces: list[Piece] = []
        for part in word:
            match part:
                case Literal() if use is Use.WORDS and not part.quoted and not is_operand:
                    pieces += self._with_wildcards(part.text)  # only what an expansion gives is split
                case Literal():
                    pieces += self._used((part.text,), part.quoted, use)
                case Parameter():
                    pieces += self._parameter(part, use)
                case Computed():
                    pieces.append(self._computed(part))
                case Array():
                    pieces.append(self._unevaluated(self.place))
            if len(pieces) > values.MAX_TEXT_SIZE:
                raise self.place.refusal(f"a word grows past the limit of {values.MAX_TEXT_SIZE} characters")
        return tuple(pieces)

    def assigned_value(self, assignment: Assignment) -> Variable:
        """The value that an assignment gives its variable."""
        old = self.scope.find(assignment.name) or UNSET
        match assignment.value:
            case [Array(items)] if not any(syntax.unquoted_text(item).startswith("[") for item in items):
                kept = old.items if assignment.appends else ()
                return Variable(kept + self.words(items), is_array=True)
            case [Array()]:
                return Variable((self._unevaluated(self.place),), is_array=True)
        text = self.text(assignment.value, Use.STRING)
        if assignment.has_index or old.is_array:  # the assignment changes one item
            return Variable((self._unevaluated(self.place),), is_array=True)
        kept = old.text if assignment.appends else ()
        return Variable(kept + text)

    def _used(self, text: Text, quoted: bool, use: Use) -> Text:
        if use is Use.STRING or (use is Use.WORDS and quoted):
            return text
        if use is Use.WORDS:
            return values.mapped(text, self._split)
        string = values.known(text)
        if string is None:
            return text
        if quoted:
            return (glob.escape(string),)
        if re.search(r"[\[(\\]", string):
            return (Unknown(self.place, "only * and ? are evaluated in a pattern"),)
        return text

    def _split(self, piece: str | Break) -> Text:
        if isinstance(piece, Break):
            return (piece,)
        separators = self._separators()
        if separators is None or (separators != _DEFAULT_SEPARATORS and set(piece) & set(separators)):
            return (Unknown(self.place, "the script changes IFS", values.risk_of((piece,))),)
        if separators != _DEFAULT_SEPARATORS:
            return self._with_wildcards(piece)
        return values.mapped(values.split_at_spaces(piece), self._with_wildcards)

    def _separators(self) -> str | None:
        variable = self.scope.variables.get("IFS", UNSET)
        if variable.is_set is False:
            return _DEFAULT_SEPARATORS
        return values.known(variable.text)

    def _with_wildcards(self, field: str | Break) -> Text:
        if isinstance(field, str) and ("*" in field or "?" in field):
            return (field, Unknown(self.place, f"{field} stands for the names of files", Risk.NO_FLAGS))
        return (field,) if field else ()

    def _computed(self, part: Computed) -> Unknown:
        self._run_aside(part.statements, self.scope)
        for name in part.assigned:
            self.scope.forget(name, part.place, self.scope.risk_in(part.place.source))
        unknown = self._unevaluated(part.place)
        if part.is_plain and (unknown.risk is not Risk.FP8_FLAGS or not part.statements):
            return Unknown(unknown.place, unknown.reason, Risk.NO_FLAGS)
        return unknown

    def _unevaluated(self, place: Place) -> Unknown:
        return Unknown(place, f"`{place.excerpt}` is not evaluated", self.scope.risk_in(place.source))

    def _parameter(self, part: Parameter, use: Use) -> Text:
        variable = self._variable(part)
        operator = (part.operator or "?").removeprefix(":")
        if operator == "?":  # the script stops without a value, so a run had one
            return self._value(part, variable, use)
        is_missing = self._is_missing(part, variable)
        if operator == "+":
            return self._alternative(part, variable, is_missing, use)
        if is_missing is False:
            return self._value(part, variable, use)
        if operator == "=":
            return self._assigned_default(part, is_missing, use)
        default = self._operand(part, use)
        if is_missing:
            return default
        return values.either(self._value(part, variable, use), default, part.place)

    def _variable(self, part: Parameter) -> Variable | None:
        is_argument = part.name in ("@", "*") or part.name.isdigit()
        if is_argument and ARGUMENTS in self.scope.variables:
            return self.scope.variables[ARGUMENTS]
        if _ALWAYS_SET.fullmatch(part.name) and part.name not in self.scope.variables:
            return Variable((_from_outside(part),), is_set=None)
        if is_argument:
            return None
        return self.scope.find(part.name)

    def _is_missing(self, part: Parameter, variable: Variable | None) -> bool | None:
        """Whether `${name:-default}` takes its default. It does for a variable that the script has not set."""
        if variable is None or variable.is_set is False:
            return True
        text = self._value(Parameter(part.place, part.name, True, part.index), variable, Use.STRING)
        if any(isinstance(piece, str) and piece for piece in text):
            return False
        if str(part.operator).startswith(":"):
            return True if values.known(text) == "" else None
        if variable.is_set and not variable.is_array and not part.index:
            return False
        return None

    def _alternative(self, part: Parameter, variable: Variable | None, is_missing: bool | None, use: Use) -> Text:
        """`${name:+operand}`, which is a test. Like any other, it is undecided for a variable from outside."""
        nothing: Text = ("",) if part.quoted else ()
        if is_missing is False:
            return self._operand(part, use)
        if is_missing and variable and values.known(variable.text) is not None:
            return nothing
        return values.either(self._operand(part, use), nothing, part.place)

    def _assigned_default(self, part: Parameter, is_missing: bool | None, use: Use) -> Text:
        if is_missing and not part.index and not self.scope.variables.get(part.name, UNSET).is_array:
            self.scope.assign(part.name, Variable(self._operand(part, Use.STRING)), part.place)
        else:
            self.scope.forget(part.name, part.place, self.scope.risk_in(part.place.source))
        return self._value(part, self.scope.variables[part.name], use)

    def _operand(self, part: Parameter, use: Use) -> Text:
        text = self.text(part.operand, use, is_operand=True)
        return ("", *text) if part.quoted and not text else text

    def _value(self, part: Parameter, variable: Variable | None, use: Use) -> Text:
        if variable is None:
            return (_from_outside(part),)
        if part.index in ("@", "*"):
            return self._all_items(part, variable, use)
        text = variable.text
        if variable.is_array or part.index:
            items, rest = values.known_words(variable.items)
            index = int(part.index or 0)
            if index < len(items):
                text = (items[index],)
            elif rest:
                text = (self._unevaluated(part.place),)
            else:
                text = ()
        if part.quoted and not any(isinstance(piece, str | Unknown) for piece in text):
            text = ("", *text)  # even an empty quotation is a word
        return self._used(text, part.quoted, use)

    def _all_items(self, part: Parameter, variable: Variable, use: Use) -> Text:
        items = variable.items
        if items[:1] == (BREAK,):
            items = items[1:]
        if use is Use.WORDS and (part.index == "@" or not part.quoted):
            return self._used(items, part.quoted, use)
        if self._separators() != _DEFAULT_SEPARATORS:
            return (self._unevaluated(part.place),)
        joined = values.mapped(items, lambda piece: (" ",) if isinstance(piece, Break) else (piece,))
        return self._used(("", *joined), part.quoted, use)


def _from_outside(part: Parameter) -> Unknown:
    return Unknown(part.place, f"${part.name} comes from outside the script", variable=part.name)
