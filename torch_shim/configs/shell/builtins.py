"""What bash's own commands do to variables: `export` and `unset` exactly, and the others by making them unknown."""

import re

from torch_shim.configs.shell import syntax, values
from torch_shim.configs.shell.expansion import Expander
from torch_shim.configs.shell.scope import ARGUMENTS, UNSET, Scope, Variable
from torch_shim.configs.shell.syntax import Place, Word
from torch_shim.configs.shell.values import Text

DECLARATIONS = ("export", "readonly", "declare", "typeset", "local")
_READERS = ("read", "mapfile", "readarray", "getopts", "let")
_RUNS_CODE = ("source", ".", "eval")
CHANGES_VARIABLES = (*DECLARATIONS, *_READERS, *_RUNS_CODE, "unset", "set")

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# The files and hooks that only choose a Python or a login environment.
_ACTIVATION = re.compile(r"""[/\s](activate|conda\.sh|\.bashrc|\.?(bash_)?profile)["']?(\s|$)|\bconda["']? shell\.""")


def declare(command: str, words: tuple[Word, ...], expander: Expander, is_local: bool) -> None:
    """`export`, `declare` and their like. Bash expands all of their arguments before it assigns any."""
    scope = expander.scope
    place = expander.place
    options = ""
    declared: dict[str, Variable | None] = {}
    for word in words:
        if assignment := syntax.as_assignment(word):
            if assignment.appends and (is_local or assignment.name in declared):
                scope.forget(assignment.name, place, scope.risk_in(place.source))
            declared[assignment.name] = expander.assigned_value(assignment)
            continue
        strings, rest = values.known_words(expander.words([word]))
        if rest or any("=" in string or string.startswith("+") for string in strings):
            _declare_unevaluated(strings, rest, scope, place)
            continue
        for string in strings:
            if string.startswith("-"):
                options += string[1:]
            else:
                declared.setdefault(string, None)
    if set(options) & set("fFp"):  # about functions, or only printing
        return
    for name, variable in declared.items():
        _declare_one(command, options, name, scope, place)
        if variable is not None:
            scope.assign(name, variable, place)
        elif is_local:
            scope.forget(name, place)
        if command == "readonly" or "r" in options:
            scope.declarations.special.add(name)


def _declare_one(command: str, options: str, name: str, scope: Scope, place: Place) -> None:
    """Give a variable the attributes that a declaration's options name."""
    if command == "export" and "n" in options:
        scope.exported.pop(name, None)
    elif command == "export" or "x" in options:
        scope.exported[name] = True
    elif "n" in options:
        scope.declarations.references.add(name)
    if set(options) & set("Ailu"):
        scope.declarations.special.add(name)
    if "a" in options and name not in scope.variables:
        scope.variables[name] = Variable((), is_array=True, is_set=False)


def _declare_unevaluated(strings: list[str], rest: Text, scope: Scope, place: Place) -> None:
    """An argument such as `"NAME=$value"`, which names its variable, or `$(cat file)`, which may name any."""
    risk = scope.risk_in(place.source)
    if rest:
        strings = [*strings, rest[0] if isinstance(rest[0], str) else ""]
    for string in strings:
        if named := re.match(r"(\w+)\+?=", string):
            scope.forget(named[1], place, risk)
            scope.exported.setdefault(named[1], False)
        else:
            scope.forget_all(place, risk)


def change_variables(words: list[str], rest: Text, scope: Scope, place: Place) -> None:
    """A builtin other than a declaration. `words` are its known words, and `rest` is the text after them."""
    command, *arguments = words
    if command in _RUNS_CODE and _ACTIVATION.search(place.source):
        return
    risk = scope.risk_in(place.source)
    if command == "set":
        _set(arguments, rest, scope, place)
    elif command in _RUNS_CODE or command in DECLARATIONS or (command == "unset" and rest):
        scope.forget_all(place, risk)
    elif command == "unset":
        _unset(arguments, scope, place)
    elif command == "printf":
        for name in _NAME.findall("".join(arguments[1:2]))[:1]:
            scope.forget(name, place, risk)
        if len(arguments) < 2:
            scope.forget_all(place, risk)
    else:
        _read(command, (*values.from_words(arguments), values.BREAK, *rest), scope, place)


def _read(command: str, arguments: Text, scope: Scope, place: Place) -> None:
    """`read` and its like may set any variable that they name, and some of their own."""
    risk = scope.risk_in(place.source)
    known = " ".join(leaf for leaf in values.leaves(arguments) if isinstance(leaf, str))
    is_array = command in ("mapfile", "readarray") or bool(re.search(r"(?<!\S)-\w*a", known))
    for name in [*_NAME.findall(known), "REPLY", "MAPFILE", "OPTARG", "OPTIND"]:
        scope.forget(name, place, risk, is_array)


def _unset(arguments: list[str], scope: Scope, place: Place) -> None:
    if "-f" in arguments:
        return
    for argument in arguments:
        if _NAME.fullmatch(argument):
            scope.assign(argument, UNSET, place)
            scope.exported.pop(argument, None)
        elif array := _NAME.match(argument):  # one item
            scope.forget(array[0], place)


def _set(arguments: list[str], rest: Text, scope: Scope, place: Place) -> None:
    options = re.sub(r"([-+]\w*o) (\w+)", r"\1\2", " ".join(arguments)).split()
    if any(re.fullmatch(r"-[^o]*a[^o]*|-\w*oallexport", option) for option in options):
        scope.declarations.may_export_all = True
    if rest or not all(re.fullmatch(r"[-+]\w+", option) for option in options):
        scope.forget(ARGUMENTS, place, scope.risk_in(place.source))
