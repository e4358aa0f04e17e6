"""The shell's variables at one point of a script, over all the ways that lead there."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch_shim.configs.shell import values
from torch_shim.configs.shell.syntax import Function, Place
from torch_shim.configs.shell.values import BREAK, Choice, Risk, Text, Unknown

ARGUMENTS = "@"  # is among the variables once `$1`, `$2`, ... are no longer the script's own arguments


@dataclass(frozen=True)
class Variable:
    """A variable's value. `is_set` is None if the variable is set on only some ways through the script."""

    text: Text
    is_array: bool = False
    is_set: bool | None = True

    @property
    def items(self) -> Text:
        """The value as an array."""
        if self.is_array or self.is_set is False:
            return self.text
        return (BREAK, *self.text)


UNSET = Variable((), is_set=False)


class Change(NamedTuple):
    """A variable that a loop's body sets, and what kind of value it gets."""

    name: str
    risk: Risk
    is_array: bool


@dataclass
class Declarations:
    """What any way through the script has declared so far. All scopes share it.

    Attributes:
      functions: Every definition of each function.
      special: The variables with an attribute that changes assignments, as `readonly` and `declare -i` do.
      references: The variables through which `declare -n` reaches other variables.
      may_export_all: Whether `set -a` may be in force.
    """

    functions: dict[str, list[Function]] = field(default_factory=dict)
    special: set[str] = field(default_factory=set)
    references: set[str] = field(default_factory=set)
    may_export_all: bool = False


@dataclass
class Scope:
    """The state of the shell.

    Attributes:
      variables: Those that the script has set or unset. Any other has whatever the environment gave it.
      exported: The names that commands inherit, with False for those that they may or may not inherit.
      unread_code: The last statement, such as `source`, that may have set any variable at all.
      earlier: A bit for each command that may have run before this point, by its number.
    """

    variables: dict[str, Variable] = field(default_factory=dict)
    exported: dict[str, bool] = field(default_factory=dict)
    unread_code: Place | None = None
    earlier: int = 0
    declarations: Declarations = field(default_factory=Declarations)

    def copy(self) -> Scope:
        return replace(self, variables=dict(self.variables), exported=dict(self.exported))

    def find(self, name: str) -> Variable | None:
        """The variable, or None if only the environment can have set it."""
        if name not in self.variables and self.unread_code:
            return Variable((_changed_by(self.unread_code, name, Risk.ANYTHING),), is_set=None)
        return self.variables.get(name)

    def assign(self, name: str, variable: Variable, place: Place) -> None:
        if name in self.declarations.references:
            self.forget_all(place, Risk.FP8_FLAGS)
        elif name in self.declarations.special:
            self.forget(name, place, values.risk_of(variable.text))
        elif values.size(variable.text) > values.MAX_TEXT_SIZE:
            reason = f"${name} grows past the limit of {values.MAX_TEXT_SIZE} characters"
            self.variables[name] = replace(variable, text=(Unknown(place, reason, Risk.FP8_FLAGS),))
        elif len(variable.text) == 1 and isinstance(unknown := variable.text[0], Unknown):
            self.variables[name] = replace(variable, text=(replace(unknown, variable=name),))
        else:
            self.variables[name] = variable
        if self.declarations.may_export_all:
            self.exported.setdefault(name, False)

    def forget(self, name: str, place: Place, risk: Risk = Risk.ANYTHING, is_array: bool = False) -> None:
        """Make a variable unknown, because the statement at `place` may change it."""
        old = self.variables.get(name, UNSET)
        if values.risk_of(old.text) is Risk.FP8_FLAGS:
            risk = Risk.FP8_FLAGS
        self.variables[name] = Variable((_changed_by(place, name, risk),), is_array or old.is_array, is_set=None)

    def forget_all(self, place: Place, risk: Risk = Risk.ANYTHING) -> None:
        for name in list(self.variables):
            self.forget(name, place, risk)
        self.unread_code = place

    def widen(self, ends: list[Scope], forgotten: set[Change], place: Place) -> bool:
        """Take in the scopes in which a pass through the loop at `place` may end. Returns whether anything was new.

        `forgotten` gathers the changes that earlier passes made.
        """
        before = (len(forgotten), dict(self.exported), self.unread_code)
        changes = set()
        for end in ends:
            self.unread_code = self.unread_code or end.unread_code
            self.exported = _exported_by_either(self, end)
            for name, variable in end.variables.items():
                if variable != self.variables.get(name):
                    changes.add(Change(name, values.risk_of(variable.text), variable.is_array))
        for change in changes - forgotten:
            self.forget(change.name, place, change.risk, change.is_array)
        forgotten |= changes
        return before != (len(forgotten), self.exported, self.unread_code)

    def own(self, name: str, place: Place) -> Variable:
        """A variable that the script sets on another way than this one, such as `EXTRA` after `if ...; EXTRA=...`.

        It is taken not to come from the environment, so it adds no words to a command. Its value is a choice with one
        option, so that a test of it, which may be the script's way to ask the environment, stays undecided.
        """
        return self.find(name) or Variable((Choice(place, ((),)),), is_set=False)

    def risk_in(self, source: str) -> Risk:
        """The risk of what some unevaluated code gives, by its text and the variables and functions that it names."""
        waiting = [source]
        seen: set[str] = set()
        while waiting:
            code = waiting.pop()
            if values.FP8_FLAG.search(code) or "${!" in code:
                return Risk.FP8_FLAGS
            names = {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code)}
            if re.search(r"\$\{?[\d@*]", code):
                names.add(ARGUMENTS)
            for name in names - seen:
                seen.add(name)
                if values.risk_of(self.variables.get(name, UNSET).text) is Risk.FP8_FLAGS:
                    return Risk.FP8_FLAGS
                waiting += [function.place.source for function in self.declarations.functions.get(name, ())]
        return Risk.ANYTHING

    def environment(self, place: Place) -> dict[str, Text]:
        """The variables that a command inherits from the script. Bash cannot export an array."""
        environment = {}
        for name, is_certain in self.exported.items():
            variable = self.variables.get(name)
            if variable and not variable.is_array:
                environment[name] = variable.text if is_certain else values.either(variable.text, (), place)
        return environment


def _changed_by(place: Place, name: str, risk: Risk) -> Unknown:
    return Unknown(place, f"${name} may be set by `{place.excerpt}`, which is not evaluated", risk, name)


def merged(first: Scope | None, second: Scope | None, place: Place) -> Scope | None:
    """The scope where two ways that parted at `place` meet again. None stands for a way that never gets there."""
    if first is None or second is None:
        return first or second
    scope = first.copy()
    scope.unread_code = first.unread_code or second.unread_code
    scope.earlier = first.earlier | second.earlier
    for name in first.variables | second.variables:
        if first.variables.get(name) is not second.variables.get(name):
            variable = _either(first.own(name, place), second.own(name, place), place)
            scope.variables[name] = variable
            if values.size(variable.text) > values.MAX_TEXT_SIZE:
                scope.forget(name, place, Risk.FP8_FLAGS)
    scope.exported = _exported_by_either(first, second)
    return scope


def _exported_by_either(first: Scope, second: Scope) -> dict[str, bool]:
    names = first.exported | second.exported
    return {name: first.exported.get(name, False) and second.exported.get(name, False) for name in names}


def _either(first: Variable, second: Variable, place: Place) -> Variable:
    is_set = first.is_set if first.is_set == second.is_set else None
    if first.is_array or second.is_array:
        return Variable(values.either(first.items, second.items, place), is_array=True, is_set=is_set)
    return Variable(values.either(first.text, second.text, place), is_set=is_set)
