"""The commands that a shell script would run, with its variables expanded. Nothing is executed.

`shlex` undoes the quoting. It knows nothing of variables, and takes any `#` for a comment, so a pattern first finds
where each word ends.
"""

import dataclasses
import fnmatch
import re
import shlex
from collections.abc import Iterable, Iterator

from torch_shim.errors import MAX_CONFIG_BYTES, MAX_NESTING

UNKNOWN = "\ue000"  # stands before a variable or a command whose value the script does not give
CONDITIONAL = "\ue001"  # ends a word that counts only under a condition that the script does not decide

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*+\)"
_EXPANSION = (
    rf"\${_PARENTHESES}|`[^`]*`|\$\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}})*+\}}|\$(?:[A-Za-z_]\w*|[\d@*])"
)
_DOUBLE_QUOTED = rf'"(?:\\.|{_EXPANSION}|[^"\\])*+"'
_PIECE = rf"""\\.|\$'(?:\\.|[^'\\])*+'|'[^']*'|{_DOUBLE_QUOTED}|{_EXPANSION}|[^\s'"\\;&|()<>]"""
_TOKEN = re.compile(
    rf"""(?:[^\S\n]|\\\n|\\\Z|\#[^\n]*|`\s*\#[^`]*`)+
    |<<-?[ \t]*(?P<quote>['"]?)(?P<end>\w+)(?P=quote)[^\n]*\n(?P<document>.*?)^\s*(?P=end)$
    |(?P<redirection>(?:\d*|&)[<>]+&?[ \t]*(?:{_PIECE})*+)
    |(?P<word>\(\([^\n]{{0,200}}?\)\)|(?:{_PIECE})++)
    |(?P<operator>;;|&&|\|\||(?<!=)\([ \t]*\)|[\n;&|()])""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_READ_BY_TRAINERS = ("NVTE_", "ACCELERATE_")
_LEADING_KEYWORDS = ("then", "do", "else")
_SHELL = re.compile(r"(sh|sbatch)\W?$")
# Commands that are run to see whether they fail. Any other is taken to succeed.
_TEST = re.compile(r"""\[\[?|test|true|false|!|[ef]?grep|command|which|type|hash|\(\(.*|"?\$\{?\w+\}?"?""")

_Statement = tuple[list[str], str]


def _statements(text: str) -> Iterator[_Statement]:
    """The words of each statement, still quoted, and the operator or brace that ends it."""
    words: list[str] = []
    position, closing = 0, None
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            raise ValueError(f"the quote on line {text.count(chr(10), 0, position) + 1} is never closed.")
        position, operator = token.end(), token["operator"]
        if token["document"]:
            is_script = any(re.fullmatch(r"(\S*/)?(ba|z)?sh|sbatch", word) for word in words)
            words += [*["-c"] * is_script, shlex.quote(token["document"])]
        elif token["word"] == "{" and words[:1] == ["function"]:
            yield from ((words, "()"), ([], "{"))
            words = []
        elif token["word"] in ("{", "}") and all(word in _LEADING_KEYWORDS for word in words):
            yield words, token["word"]
            words = []
        elif token["word"] == "in" and words[-2:-1] == ["case"]:
            yield words, "\n"
            words = []
        elif word := token["word"]:
            words.append(word)
            closing = "]]" if word == "[[" else None if word == closing else closing
        elif operator == "(" and words and _ASSIGNMENT.fullmatch(words[-1]) and words[-1].endswith("="):
            words.append(operator)
            closing = ")"
        elif operator and operator == closing:
            words.append(operator)
            closing = None
        elif operator and not closing:
            yield words, "()" if operator[0] + operator[-1] == "()" else operator
            words = []
    if closing:
        raise ValueError(f"a {closing} is missing after {words[0]}.")
    yield words, "\n"


def _body(statements: Iterator[_Statement]) -> Iterator[_Statement]:
    """The statements of the function whose name has just been read."""
    opening, depth = None, 0
    for words, end in statements:
        yield words, end
        opening = opening or (end if end in ("{", "(") else None)
        depth += (end == opening) - ((opening, end) in (("{", "}"), ("(", ")")))
        if opening and not depth:
            return


def _both(first: bool | None, second: bool | None) -> bool | None:
    return False if False in (first, second) else first and second


def _not(holds: bool | None) -> bool | None:
    return None if holds is None else not holds


@dataclasses.dataclass
class _Compound:
    """An `if`, a `case`, a loop or a group. For either flag, None means that the script does not decide it."""

    runs: bool | None
    has_run: bool | None = False  # whether an earlier branch did
    subject: str | None = None  # of a `case`
    awaits_pattern: bool = False

    def branch(self, holds: bool | None) -> None:
        self.runs = False if self.has_run or holds is False else holds if self.has_run is False else None
        self.has_run = True if self.has_run or holds else None if None in (self.has_run, holds) else False


class Command(list[str]):
    """The words of a command, and the values that the variables which trainers read had when it ran."""

    def __init__(self, words: list[str], variables: dict[str, list[str]]) -> None:
        super().__init__(words)
        self.environment = {name: " ".join(variables[name]) for name in variables if name.startswith(_READ_BY_TRAINERS)}


class Script:
    """What a script comes to, once `run` has followed its text or `command` has been given its words.

    Attributes:
      commands: The words of each command.
      variables: The last value of each variable, as a list of an array's items.
      unused: The variables that nothing expands.
      assignments: Each name with every value that it has had.
    """

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.variables: dict[str, list[str]] = {}
        self.unused: set[str] = set()
        self.assignments: set[tuple[str, str]] = set()
        self.functions: dict[str, list[_Statement]] = {}
        self.uncalled: dict[str, list[_Statement]] = {}
        self.blocks: list[_Compound] = []
        self.depth = self.calls = 0

    def run(self, text: str) -> None:
        self._follow(_statements(text))
        while self.uncalled and not self.depth:  # the script's arguments may choose one
            self.blocks = [_Compound(None)]
            self._follow(self.uncalled.popitem()[1])

    def _follow(self, body: Iterable[_Statement]) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise ValueError(f"its commands are nested more than {MAX_NESTING} deep.")
        succeeded: bool | None = True  # the commands so far that `&&` and `||` join
        statements, joint = iter(body), "\n"
        patterns: list[str] = []
        groups: list[tuple[bool | None, dict[str, list[str]]]] = []
        for words, end in statements:
            if self.blocks and (block := self.blocks[-1]).awaits_pattern and words[:1] != ["esac"]:
                patterns += map(self._text, words)
                if end == ")":
                    fits = any(fnmatch.fnmatchcase(block.subject or "", pattern) for pattern in patterns)
                    block.branch(None if _is_open(block.subject or "") else fits)
                    block.awaits_pattern, patterns = False, []
                continue
            if words and end == "()":
                self.functions[words[-1]] = self.uncalled[words[-1]] = list(_body(statements))
                continue
            guard = succeeded if joint == "&&" else _not(succeeded) if joint == "||" else True
            if words[:1] == ["exit"] and joint in ("\n", ";") and not self.blocks:
                break
            words = self._without_keywords(words, whole=end not in ("&&", "||"))
            if words or end in ("{", "("):
                is_test = words and end in ("&&", "||") and _TEST.fullmatch(words[0]) and "--" not in " ".join(words)
                own = self._holds(words) if is_test else True
                succeeded = _not(_both(guard, _not(own))) if joint == "||" else _both(guard, own)
            if words:
                self.blocks.append(_Compound(guard))
                self._statement(words)
                del self.blocks[-1:]
            if end in ("{", "("):
                self.blocks.append(_Compound(guard))
                groups.append((succeeded, self.variables))
                self.variables = dict(self.variables) if end == "(" else self.variables  # a subshell's are its own
            elif end in ("}", ")") and groups:
                del self.blocks[-1:]
                succeeded, self.variables = groups.pop()
            elif end == ";;" and self.blocks:
                self.blocks[-1].awaits_pattern = True
            if words or end != "\n" or joint not in ("&&", "||", "|"):  # a line may end after these
                joint = end if end != "|" or joint not in ("&&", "||") else joint
        self.depth -= 1

    def command(self, words: list[str]) -> None:
        name = words[0].rstrip(CONDITIONAL) if words else ""
        inner = [i + 1 for i, word in enumerate(words[:-1]) if re.fullmatch(f"(-[a-z]*c|--wrap){CONDITIONAL}?", word)]
        if name == "eval":
            self.run(" ".join(words[1:]))
        elif inner and " " in words[inner[-1]] and any(map(_SHELL.search, words[: inner[-1]])):
            self.run(words[inner[-1]])
        elif name not in ("", "echo", "printf", "[", "[[", "test", ":"):
            if len(self.commands) * len(self.variables) > MAX_CONFIG_BYTES:  # each command looks at them all
                raise ValueError("it has too many commands and variables. Pass the flags of the run.")
            self.commands.append(Command(words, self.variables))
        if body := self.functions.pop(name, None):  # taken out, so that recursion ends
            self.uncalled.pop(name, None)
            self.calls += len(body)
            if self.calls > MAX_CONFIG_BYTES // 10:
                raise ValueError("its functions call each other too often. Pass the flags of the run.")
            self._follow(body)
            self.functions[name] = body

    def _without_keywords(self, words: list[str], whole: bool) -> list[str]:
        while words and words[0] in _LEADING_KEYWORDS:
            if words[0] == "else" and self.blocks:
                self.blocks[-1].branch(True)
            words = words[1:]
        match words:
            case ["if" | "elif" as keyword, *test]:
                if keyword == "if" or not self.blocks:
                    self.blocks.append(_Compound(None))
                self.blocks[-1].branch(self._holds(test) if whole else None)
                return test if any(word.startswith("--") for word in test) else []
            case ["case", subject]:
                self.blocks.append(_Compound(False, subject=self._text(subject), awaits_pattern=True))
            case ["for" | "while" | "until", *head]:
                if head:
                    self.variables.pop(head[0], None)
                self.blocks.append(_Compound(True))
            case ["fi" | "esac" | "done", *_]:
                del self.blocks[-1:]
            case _:
                return words
        return []

    def _holds(self, test: list[str]) -> bool | None:
        words = [self._text(word) for word in test]
        if any(map(_is_open, words)):
            return None
        match words[1:-1] if words[:1] in (["["], ["[["]) else words[1:] if words[:1] == ["test"] else None:
            case [left, "=" | "==" | "-eq" | "!=" | "-ne" as relation, right]:
                return fnmatch.fnmatchcase(left, right) == (relation not in ("!=", "-ne"))
            case ["-z", value]:
                return not value
            case ["-n", value] | [value]:
                return bool(value)
        return {("true",): True, ("false",): False}.get(tuple(words))  # type: ignore[arg-type]

    def _statement(self, words: list[str]) -> None:
        states = {block.runs for block in self.blocks}
        if False in states:
            self.unused -= set(re.findall(r"\$\{?(\w+)", " ".join(words)))
            return
        mark = CONDITIONAL if None in states else ""
        if words[0] in (*_DECLARATIONS, "env"):
            words = words[2:] if words[1:] and re.fullmatch(r"-\w+", words[1]) else words[1:]
        elif words[0] == "unset":
            words = [f"{name}=" for name in words[1:] if name.isidentifier()]
        while words and (assigned := _ASSIGNMENT.fullmatch(words[0])):
            name, appends, value = assigned.groups()
            old, is_array = self.variables.get(name, []), words[1:2] == ["("]
            end = words.index(")") + 1 if is_array else 1
            new = self._fields(words[2 : end - 1]) if is_array else [self._text(value)]
            if appends:
                new = old + new if is_array else ["".join(old[:1] + new), *old[1:]]
            self.variables[name], words = _either(old, new, is_array) if mark else new, words[end:]
            self.unused.add(name)
            self.assignments.add((name, " ".join(new)))
        self.command([_marked(word, mark) for word in self._fields(words)])

    def _fields(self, words: list[str]) -> list[str]:
        return [field for word in words for field in shlex.split(self._expanded(word, splits=True))]

    def _text(self, word: str) -> str:
        return " ".join(shlex.split(self._expanded(word, splits=False)))

    def _expanded(self, word: str, splits: bool) -> str:
        """The word with values in place of its expansions, quoted so that `shlex` splits it as a shell would."""

        def in_quotes(found: re.Match[str]) -> str:
            if found[0].startswith("\\"):
                return {"\n": "", "$": "$", "`": "`"}.get(found[0][1], found[0])
            return '" "'.join(re.sub(r'(["\\])', r"\\\1", item) for item in self._value(found[0]))

        def piece(found: re.Match[str]) -> str:
            if found[0].startswith('"'):
                return re.sub(rf"(?s)\\.|{_EXPANSION}", in_quotes, found[0])
            if found[0].startswith("$'"):
                escapes = {"n": "\n", "t": "\t"}
                return shlex.quote(re.sub(r"\\(.)", lambda pair: escapes.get(pair[1], pair[1]), found[0][2:-1]))
            if len(found[0]) > 1 and found[0].startswith(("$", "`")):
                value = " ".join(self._value(found[0]))
                fields = re.split(r"\s+", value) if splits else [value]
                return " ".join(field and shlex.quote(field) for field in fields)
            return "" if found[0] == "\\\n" else found[0]

        expanded = re.sub(_PIECE, piece, word, flags=re.DOTALL)
        if len(expanded) > MAX_CONFIG_BYTES:
            raise ValueError(f"a variable grows past the limit of {MAX_CONFIG_BYTES} bytes.")
        return expanded

    def _value(self, expansion: str) -> list[str]:
        parts = re.fullmatch(r"\$\{?(\w+)(\[[@*]\])?(?:(:?)[-=](.*)(?=\}))?\}?", expansion, re.DOTALL)
        if not parts:
            return [UNKNOWN + re.sub(r"\s+", "_", expansion)]
        name, whole, or_empty, default = parts.groups()
        self.unused.discard(name)
        value = self.variables.get(name)
        if default is not None and (value is None or (or_empty and not any(value))):
            return [self._text(default)]
        if value is None:
            return [f"{UNKNOWN}${name}"]
        return [" ".join(value)] if whole == "[*]" else value if whole else value[:1]


def _either(old: list[str], new: list[str], is_array: bool) -> list[str]:
    """The value of a variable that may have been assigned: both, with a mark on each word that they do not share."""
    before, after = (old, new) if is_array else (" ".join(old).split(), " ".join(new).split())
    starts = (i for i in range(len(after) - len(before) + 1) if after[i : i + len(before)] == before)
    if (start := next(starts, None)) is None:
        words = [_marked(word, CONDITIONAL) for word in before + after]
    else:
        shared = range(start, start + len(before))
        words = [word if i in shared else _marked(word, CONDITIONAL) for i, word in enumerate(after)]
    return words if is_array else [" ".join(words)]


def _is_open(word: str) -> bool:
    return UNKNOWN in word or CONDITIONAL in word


def _marked(text: str, mark: str) -> str:
    return re.sub(rf"(?<=[^\s{CONDITIONAL}])(?=\s|$)", mark, text) if mark else text


def shown(word: str) -> str:
    return word.replace(UNKNOWN, "").replace(CONDITIONAL, "")
