"""Follow a script's statements, down both sides of every undecided test, and list the commands that may run."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch_shim.configs.shell import builtins, conditions, syntax, values
from torch_shim.configs.shell.expansion import Expander
from torch_shim.configs.shell.scope import ARGUMENTS, Change, Scope, merged
from torch_shim.configs.shell.syntax import Block, Literal, Place, Statement
from torch_shim.configs.shell.values import BREAK, Argument, Risk, Text, Unknown

_MAX_WORK = 2_000_000  # counted in variables, all of which a statement may copy
_STATEMENT_WORK = 100
_STOPS_ON_FAILURE = re.compile(r"set( .*)? -(\w*e\w*|o errexit)( .*)?")
_PREFIXES = ("time", "command", "builtin")
_ALWAYS = {"true": True, ":": True, "false": False}
_PIPED_TO_A_SHELL = re.compile(r"\|\s*(\S*/)?((ba|z)?sh|sbatch|xargs)\b")
# These change what later statements mean, and not only the variables that exist so far.
_CHANGES_THE_LANGUAGE = re.compile(
    r"shopt\s.*(expand_aliases|nocasematch|lastpipe)|trap\s.*(\bDEBUG\b|\w=.*\b(ERR|RETURN)\b)", re.DOTALL
)


@dataclass(frozen=True)
class Command:
    """A command that the script may run.

    Attributes:
      words: Its words, with a `BREAK` before each.
      environment: The variables that the script hands it.
      unread_code: A statement before it, such as `source`, that may have exported more.
      is_function: Whether it is one of the script's functions, which may do anything with its arguments.
      earlier: A bit for each command that may have run before it, by that command's position in the script's list.
    """

    place: Place
    words: Text
    environment: dict[str, Text]
    unread_code: Place | None = None
    is_function: bool = False
    earlier: int = 0


@dataclass(frozen=True)
class _Outcome:
    """The scope after a statement has succeeded, and after it has failed. None if that cannot happen."""

    passed: Scope | None = None
    failed: Scope | None = None

    @staticmethod
    def of(holds: bool | None, scope: Scope | None) -> _Outcome:
        if holds is None:
            return _Outcome(scope, scope and scope.copy())
        return _Outcome(passed=scope) if holds else _Outcome(failed=scope)

    @property
    def always_fails(self) -> bool:
        return self.passed is None and self.failed is not None

    def joined(self, other: _Outcome, place: Place) -> _Outcome:
        return _Outcome(merged(self.passed, other.passed, place), merged(self.failed, other.failed, place))


def commands_of(script: Block) -> tuple[list[Command], Scope | None]:
    """The commands that a script may run, in order, and the scope at its end, unless it always exits before."""
    evaluation = _Evaluation()
    scope: Scope | None = Scope()
    stops_on_failure = False
    for statement in script:
        if scope is None:
            break
        if isinstance(statement, syntax.Function):
            evaluation.surely_defined.add(statement.name)
        if _STOPS_ON_FAILURE.fullmatch(statement.place.source):
            stops_on_failure = True
        outcome = evaluation.statement(statement, scope)
        if stops_on_failure and isinstance(statement, syntax.Simple | syntax.Test) and outcome.always_fails:
            raise statement.place.refusal("this fails, which may end the script under `set -e`")
        scope = merged(outcome.passed, outcome.failed, statement.place)
    return evaluation.commands, scope


class _Evaluation:
    """Each method may change the scope that it is given, so a caller that needs the scope again passes a copy."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.surely_defined: set[str] = set()  # the functions that are defined on every way through the script
        self._work = 0
        self._called: list[str] = []
        self._returns: list[Scope] = []  # the scopes in which the running function may end early
        self._breaks: list[Scope] | None = None  # likewise for the innermost loop, if there is one

    def _finish(self, block: Block, scope: Scope) -> Scope | None:
        """The scope after the block, whether its last statement succeeds or not."""
        if not block:
            return scope
        outcome = self._block(block, scope)
        return merged(outcome.passed, outcome.failed, block[-1].place)

    def _block(self, block: Block, scope: Scope | None) -> _Outcome:
        outcome = _Outcome(passed=scope)
        previous = None
        for statement in block:
            if previous:
                scope = merged(outcome.passed, outcome.failed, previous.place)
            outcome = self.statement(statement, scope)
            previous = statement
        return outcome

    def statement(self, statement: Statement, scope: Scope | None) -> _Outcome:
        if scope is None:
            return _Outcome()
        self._spend(_STATEMENT_WORK + len(scope.variables), statement.place)
        match statement:
            case syntax.Simple():
                return self._simple(statement, scope)
            case syntax.Test():
                holds = conditions.double_bracket_holds(statement, self._expander(scope, statement.place))
                return _Outcome.of(holds, scope)
            case syntax.Not():
                outcome = self.statement(statement.statement, scope)
                return _Outcome(passed=outcome.failed, failed=outcome.passed)
            case syntax.Group():
                return self._block(statement.body, scope)
            case syntax.Chain():
                return _with_own_variables(self._chain(statement, scope), statement)
            case syntax.If():
                return _with_own_variables(self._if(statement, scope), statement)
            case syntax.Subshells():
                return self._subshells(statement, scope)
            case syntax.Loop():
                return _Outcome.of(None, self._loop(statement, scope))
            case syntax.Function():
                definitions = scope.declarations.functions.setdefault(statement.name, [])
                if statement not in definitions:
                    definitions.append(statement)
                return _Outcome(passed=scope)

    def _spend(self, work: int, place: Place) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise place.refusal("the script has too many statements, variables or calls to follow")

    def _expander(self, scope: Scope, place: Place) -> Expander:
        return Expander(scope, place, self._run_aside)

    def _chain(self, chain: syntax.Chain, scope: Scope) -> _Outcome:
        outcome = self.statement(chain.first, scope)
        for operator, statement in chain.rest:
            if operator == "&&":
                skipped = _Outcome(failed=outcome.failed)
                outcome = self.statement(statement, outcome.passed)
            else:
                skipped = _Outcome(passed=outcome.passed)
                outcome = self.statement(statement, outcome.failed)
            outcome = outcome.joined(skipped, chain.place)
        return outcome

    def _if(self, statement: syntax.If, scope: Scope | None) -> _Outcome:
        outcome = _Outcome()
        for branch in statement.branches:
            tested = self.statement(branch.condition, scope)
            outcome = outcome.joined(self._block(branch.body, tested.passed), statement.place)
            scope = tested.failed
        return outcome.joined(self._block(statement.otherwise, scope), statement.place)

    def _subshells(self, statement: syntax.Subshells, scope: Scope) -> _Outcome:
        place = statement.place
        is_piped_to_a_shell = len(statement.stages) > 1 and _PIPED_TO_A_SHELL.search(place.source)
        if is_piped_to_a_shell and scope.risk_in(place.source) is Risk.FP8_FLAGS:
            raise place.refusal("FP8 flags are piped to another shell, which is not followed")
        for stage in statement.stages:
            self._run_aside((stage,), scope)
        return _Outcome.of(None, scope)

    def _run_aside(self, block: Block, scope: Scope) -> None:
        """Follow a block in a subshell, which changes no variable of this shell, and whose `exit` ends only itself."""
        if not block:
            return
        first = len(self.commands)
        with self._own_jumps(in_a_loop=self._breaks is not None):
            self._finish(block, scope.copy())
        self._count_as_earlier(first, scope)

    def _count_as_earlier(self, first: int, scope: Scope) -> None:
        """Note that the commands from number `first` on may have run, although in another scope."""
        scope.earlier |= (1 << len(self.commands)) - (1 << first)

    @contextlib.contextmanager
    def _own_jumps(self, in_a_loop: bool) -> Iterator[list[Scope]]:
        """Keep `return` and `break` from reaching what encloses a function or a subshell. Gives the returns' scopes."""
        outer_returns = self._returns
        outer_breaks = self._breaks
        self._returns = []
        self._breaks = [] if in_a_loop else None
        yield self._returns
        self._returns = outer_returns
        self._breaks = outer_breaks

    def _loop(self, loop: syntax.Loop, scope: Scope) -> Scope:
        """Make unknown whatever the body changes, until one pass through the body stands for every pass."""
        items = self._expander(scope, loop.place).words(loop.values)
        if loop.variable and not items:
            return scope
        first = len(self.commands)
        outer_breaks = self._breaks
        forgotten: set[Change] = set()
        while True:
            del self.commands[first:]
            if loop.variable:
                scope.forget(loop.variable, loop.place, values.risk_of(items))
            self._breaks = []
            end = self._finish(loop.body, scope.copy())
            ends = [each for each in (end, *self._breaks) if each]
            if not scope.widen(ends, forgotten, loop.place):
                break
        for each in ends:
            scope.earlier |= each.earlier
        if outer_breaks is not None:  # `break 2` leaves the outer loop as well
            outer_breaks += self._breaks
        self._breaks = outer_breaks
        return scope

    def _simple(self, statement: syntax.Simple, scope: Scope) -> _Outcome:
        place = statement.place
        expander = self._expander(scope, place)
        match statement.words:
            case [[Literal(command, quoted=False)], *arguments] if command in builtins.DECLARATIONS:
                return self._declaration(command, tuple(arguments), expander)
        words = expander.words(statement.words)
        self._spend(len(words), place)
        if not words:
            self._assign(statement, scope)
            has_substitution = re.search(r"\$\((?!\()|`", place.source)
            return _Outcome.of(None if has_substitution else True, scope)
        known, rest = values.known_words(words)
        while known and known[0] in _PREFIXES and known[0] not in scope.declarations.functions:
            if known[1:2] and known[1].startswith("-"):  # as in `command -v`
                break
            del known[0]
        if not known:
            return self._unknown_command(statement, words, scope)
        if known[0] in scope.declarations.functions:
            self._record(statement, words, scope, is_function=True)
            return _Outcome.of(None, self._call(known[0], statement, words, scope))
        return self._known_command(statement, known, rest, scope)

    def _assign(self, statement: syntax.Simple, scope: Scope) -> None:
        expander = self._expander(scope, statement.place)
        for assignment in statement.assignments:
            variable = expander.assigned_value(assignment)
            self._spend(values.size(variable.text) // 10, statement.place)
            scope.assign(assignment.name, variable, statement.place)

    def _declaration(self, command: str, arguments: tuple[syntax.Word, ...], expander: Expander) -> _Outcome:
        if command == "local" and not self._called:
            return _Outcome(failed=expander.scope)
        is_local = bool(self._called) and command not in ("export", "readonly")
        if is_local:  # the values that these variables hide come back when the function ends
            self._returns.append(expander.scope.copy())
        builtins.declare(command, arguments, expander, is_local)
        return _Outcome(passed=expander.scope)

    def _known_command(self, statement: syntax.Simple, known: list[str], rest: Text, scope: Scope) -> _Outcome:
        """A builtin or a program. `known` are its first words, and `rest` is the text after them."""
        place = statement.place
        words = (*values.from_words(known), BREAK, *rest)
        match known:
            case [name, *_] if name in _ALWAYS:
                return _Outcome.of(_ALWAYS[name], scope)
            case ["[", *test, "]"] | ["test", *test] if not rest:
                return _Outcome.of(conditions.single_bracket_holds(test), scope)
            case ["[" | "test", *_]:
                pass
            case ["exit", *_]:
                return _Outcome()
            case ["return", *_] if self._called:
                self._returns.append(scope)
                return _Outcome()
            case ["break" | "continue", *_] if self._breaks is not None:
                self._breaks.append(scope)
                return _Outcome()
            case ["exec", *program] if program or rest:
                self._record(statement, words[2:], scope)
                return _Outcome()
            case ["shopt" | "trap", *_] if _CHANGES_THE_LANGUAGE.match(place.source):
                raise place.refusal(f"`{place.excerpt}` changes how the statements after it run")
            case ["trap", *arguments]:
                self._trap(statement, arguments, scope)
            case ["eval", *_]:
                self._record(statement, _as_one_word(words), scope)
                builtins.change_variables(known, rest, scope, place)
            case _ if known[0] in builtins.CHANGES_VARIABLES or known[:2] == ["printf", "-v"]:
                builtins.change_variables(known, rest, scope, place)
                if known[0] == "unset" and not scope.declarations.special:  # it fails only on a read-only variable
                    return _Outcome(passed=scope)
            case ["echo" | "printf", *_]:
                return _Outcome(passed=scope)
            case _:
                self._record(statement, words, scope)
        return _Outcome.of(None, scope)

    def _unknown_command(self, statement: syntax.Simple, words: Text, scope: Scope) -> _Outcome:
        """A command whose name is not known. It may be a program, a function, a builtin or nothing at all."""
        names = values.Readings(words, None, _first_word).paths
        self._record(statement, words, scope)
        if any(name and name.text in (*builtins.CHANGES_VARIABLES, *_PREFIXES) for name in names):
            scope.forget_all(statement.place, scope.risk_in(statement.place.source))
        if None in names or not any(isinstance(piece, str) for piece in words):
            for assignment in statement.assignments:  # without a command, these are ordinary assignments
                scope.forget(assignment.name, statement.place, scope.risk_in(statement.place.source))
        for function in list(scope.declarations.functions):
            if function not in self._called and any(_may_spell(name, function) for name in names):
                scope = self._call(function, statement, words, scope) or scope
        return _Outcome.of(None, scope)

    def _trap(self, statement: syntax.Simple, arguments: list[str], scope: Scope) -> None:
        """A trap runs at some later time, when any variable may have another value."""
        later = scope.copy()
        later.forget_all(statement.place)
        self._record(statement, values.from_words(arguments), scope)
        for name in re.findall(r"[\w-]+", statement.place.source):
            if name in scope.declarations.functions:
                first = len(self.commands)
                self._call(name, statement, (), later)
                self._count_as_earlier(first, scope)

    def _call(self, name: str, statement: syntax.Simple, words: Text, scope: Scope) -> Scope | None:
        """The scope after a call, or None if the function always exits.

        Arguments and local variables are not followed, so each change that the function makes is only a choice.
        """
        place = statement.place
        if name in self._called:
            scope.forget_all(place, scope.risk_in(name))
            return scope
        self._called.append(name)
        with self._own_jumps(in_a_loop=False) as ends:
            for function in list(scope.declarations.functions[name]):
                inside = self._with_assignments(statement, scope)
                inside.variables.pop(ARGUMENTS, None)
                inside.forget(ARGUMENTS, place, values.risk_of(words))
                if end := self._finish(function.body, inside):
                    ends.append(end)
        self._called.pop()
        if not ends and name in self.surely_defined:
            return None
        own_arguments = scope.variables.get(ARGUMENTS)
        after = scope
        for end in ends:
            after = merged(after, end, place) or after
        after.variables.pop(ARGUMENTS, None)
        if own_arguments:
            after.variables[ARGUMENTS] = own_arguments
        return after

    def _with_assignments(self, statement: syntax.Simple, scope: Scope) -> Scope:
        """A copy of the scope, with the assignments that stand before a command and hold for that command alone."""
        inside = scope.copy()
        self._assign(statement, inside)
        inside.exported |= {assignment.name: True for assignment in statement.assignments}
        return inside

    def _record(self, statement: syntax.Simple, words: Text, scope: Scope, is_function: bool = False) -> None:
        place = statement.place
        if statement.document and scope.risk_in(statement.document) is Risk.FP8_FLAGS:
            words += (BREAK, Unknown(place, "the command reads FP8 flags from its input", Risk.FP8_FLAGS))
        elif statement.document:
            words += (BREAK, statement.document)
        self._spend(values.size(words) // 10, place)
        environment = self._with_assignments(statement, scope).environment(place)
        command = Command(place, words, environment, scope.unread_code, is_function, scope.earlier)
        scope.earlier |= 1 << len(self.commands)
        self.commands.append(command)


def _with_own_variables(outcome: _Outcome, statement: syntax.Chain | syntax.If) -> _Outcome:
    """Mark the variables that a skipped branch would have set as the script's own. See `Scope.own`."""
    names = syntax.assigned_names(statement)
    for scope in filter(None, (outcome.passed, outcome.failed)):
        for name in names:
            scope.variables[name] = scope.own(name, statement.place)
    return outcome


def _first_word(first: Argument | None, word: Argument) -> Argument:
    return first or word


def _may_spell(word: Argument | None, name: str) -> bool:
    if word is None:
        return False
    pattern = re.escape(word.text).replace(re.escape(values.GAP), ".*")
    return bool(re.fullmatch(pattern, name))


def _as_one_word(words: Text) -> Text:
    return values.mapped(words, lambda piece: (" ",) if piece is BREAK else (piece,))
