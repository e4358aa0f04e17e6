"""The commands that a shell script would run, with its variables expanded. Nothing is executed.

`shlex` undoes the quoting. It knows nothing of variables, and takes any `#` for a comment, so a pattern first finds
where each word ends.
"""

import dataclasses
import fnmatch
import re
import shlex
from collections.abc import Iterator

from torch_shim.errors import MAX_CONFIG_BYTES, MAX_NESTING

UNKNOWN = "\ue000"  # stands before a variable or a command whose value the script does not give
CONDITIONAL = "\ue001"  # ends a word that counts only under a condition that the script does not decide

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*+\)"
_EXPANSION = (
    rf"\${_PARENTHESES}|`[^`]*`|\$\{{(?:[^{{}}]|\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}})*+\}}|\$(?:[A-Za-z_]\w*|[\d@*])"
)
_DOUBLE_QUOTED = rf'"(?:\\.|{_EXPANSION}|[^"\\])*+"'
_PIECE = rf"""\\.|'[^']*'|{_DOUBLE_QUOTED}|{_EXPANSION}|[^\s'"\\;&|()<>]"""
_TOKEN = re.compile(
    rf"""(?:[^\S\n]|\\\n|\\\Z|\#[^\n]*|`\s*\#[^`]*`)+
    |<<-?[ \t]*(?P<quote>['"]?)(?P<end>\w+)(?P=quote)[^\n]*\n(?P<document>.*?)^\s*(?P=end)$
    |(?P<redirection>(?:\d*|&)[<>]+&?[ \t]*(?:{_PIECE})*+)
    |(?P<operator>;;|&&|\|\||[\n;&|()])
    |(?P<word>(?:{_PIECE})++)""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")


def _statements(text: str) -> Iterator[tuple[list[str], str]]:
    """The words of each statement, still quoted, and the operator that ends it."""
    words: list[str] = []
    position, closing = 0, None
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            raise ValueError(f"the quote on line {text.count(chr(10), 0, position) + 1} is never closed.")
        position, operator = token.end(), token["operator"]
        if token["document"]:
            words.append(shlex.quote(token["document"]))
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
            yield words, operator
            words = []
    if closing:
        raise ValueError(f"a {closing} is missing after {words[0]}.")
    yield words, "\n"


@dataclasses.dataclass
class _Compound:
    """An `if`, a `case` or a loop. For either flag, None means that the script does not decide it."""

    runs: bool | None
    has_run: bool | None = False  # whether an earlier branch did
    subject: str | None = None  # of a `case`
    awaits_pattern: bool = False

    def branch(self, holds: bool | None) -> None:
        self.runs = False if self.has_run or holds is False else holds if self.has_run is False else None
        self.has_run = True if self.has_run or holds else None if None in (self.has_run, holds) else False


class Script:
    """What a script comes to, once `run` has followed its text or `command` has been given its words.

    Attributes:
      commands: The words of each command.
      variables: The last value of each variable, as a list of an array's items.
      unused: The variables that nothing expands.
    """

    def __init__(self) -> None:
        self.commands: list[list[str]] = []
        self.variables: dict[str, list[str]] = {}
        self.unused: set[str] = set()
        self.blocks: list[_Compound] = []
        self.depth = 0

    def run(self, text: str) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise ValueError(f"its commands are nested more than {MAX_NESTING} deep.")
        guard: bool | None = True
        patterns: list[str] = []
        for words, end in _statements(text):
            if self.blocks and (block := self.blocks[-1]).awaits_pattern and words[:1] != ["esac"]:
                patterns += map(self._text, words)
                if end == ")":
                    fits = any(fnmatch.fnmatchcase(block.subject or "", pattern) for pattern in patterns)
                    block.branch(None if _is_open(block.subject or "") else fits)
                    block.awaits_pattern, patterns = False, []
                continue
            if words := self._without_keywords(words, whole=end not in ("&&", "||")):
                self.blocks.append(_Compound(guard))
                self._statement(words)
                self.blocks.pop()
            if words and words[0] in ("[", "[[", "test") and end in ("&&", "||"):
                holds = self._holds(words) if guard is True else None
                guard = None if holds is None else holds == (end == "&&")
            elif end != "&&":
                guard = True
            if end == ";;" and self.blocks:
                self.blocks[-1].awaits_pattern = True
        self.depth -= 1

    def command(self, words: list[str]) -> None:
        name = words[0].rstrip(CONDITIONAL) if words else ""
        inner = [i + 1 for i, word in enumerate(words[:-1]) if re.fullmatch(f"(-[a-z]*c|--wrap){CONDITIONAL}?", word)]
        if name == "eval":
            self.run(" ".join(words[1:]))
        elif inner and " " in words[inner[-1]] and any(re.search(r"(sh|sbatch)\W?$", w) for w in words[: inner[-1]]):
            self.run(words[inner[-1]])
        elif name not in ("", "echo", "printf", "[", "[[", "test", ":"):
            self.commands.append(words)

    def _without_keywords(self, words: list[str], whole: bool) -> list[str]:
        while words and words[0] in ("then", "do", "else", "{", "}"):
            if words[0] == "else" and self.blocks:
                self.blocks[-1].branch(True)
            words = words[1:]
        match words:
            case ["if" | "elif" as keyword, *test]:
                if keyword == "if" or not self.blocks:
                    self.blocks.append(_Compound(None))
                self.blocks[-1].branch(self._holds(test) if whole else None)
                return test if any(word.startswith("--") for word in test) else []
            case ["case", subject, *_]:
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
        while words and (assigned := _ASSIGNMENT.fullmatch(words[0])):
            name, appends, value = assigned.groups()
            old, is_array = self.variables.get(name, []), words[1:2] == ["("]
            end = words.index(")") + 1 if is_array else 1
            new = self._fields(words[2 : end - 1]) if is_array else [self._text(value)]
            if appends:
                new = old + new if is_array else ["".join(old[:1] + new), *old[1:]]
            self.variables[name], words = _either(old, new, is_array) if mark else new, words[end:]
            self.unused.add(name)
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
