"""The words in a stretch of a parsed script.

tree-sitter finds where each quotation and each bracketed expansion ends. Its smaller tokens are not bash's: it cuts
`$A/$B-x/$C` in two, and drops the space in `" $A"`. So the text between those nodes is read from the source, and text
that should have been inside such a node is an error.
"""

import bisect
import re
from collections.abc import Callable, Iterable, Iterator

from tree_sitter import Node

from torch_shim.configs.shell.syntax import Array, Block, Computed, Literal, Parameter, Part, Place, Word

_QUOTATIONS = {"string", "raw_string", "ansi_c_string"}
_EXPANSIONS = {"expansion", "arithmetic_expansion", "command_substitution", "process_substitution"}
_DELIMITED = {*_QUOTATIONS, *_EXPANSIONS, "array", "comment"}

_NAME = r"\$(?P<name>[A-Za-z_]\w*+(?!\\\n\w)|[\d@*#?$!-])"
_LONE_DOLLAR = r"\$(?![\w({\[])"
_UNQUOTED = re.compile(
    rf"""\\\n | \\(?P<escaped>.) | {_NAME}
    | (?P<separator>[ \t\n]+ | && | \|\| | [()] | (?:&|(?<!\S)\d+)?[<>]+[&|]?)
    | (?P<text>[^ \t\n\\$'"`;&|<>()]+ | {_LONE_DOLLAR})""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)
_QUOTED = re.compile(
    rf"""\\\n | \\(?P<escaped>[$`"\\]) | {_NAME} | (?P<text>[^\\$"`]+ | \\(?=.) | {_LONE_DOLLAR})""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)
_PARAMETER = re.compile(
    r"\$\{(?P<name>\w+|[@*])(?:\[(?P<index>[@*]|0|[1-9]\d*)\])?(?:(?P<operator>:?[-=+?])(?P<operand>.*))?\}",
    re.ASCII | re.DOTALL,
)
_PRINTS_NO_FLAGS = re.compile(
    r"(\$\(|`)\s*(date|pwd|hostname|whoami|nproc|dirname|basename|realpath|readlink|mktemp|git rev-parse)\b[^;&|\n]*"
)
_CHANGES_A_NUMBER = re.compile(r"\+\+|--|(?<![=!<>])=(?!=)|<<=|>>=")
_SPACE = " "

Token = Part | str  # a string is an operator, or the space between two words


class MisparsedError(ValueError):
    """The tree does not fit the text at some place."""


class Source:
    """A script's bytes, which the offsets of tree-sitter's nodes refer to."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._line_ends = [found.start() for found in re.finditer(b"\n", data)]

    def text(self, start: int, end: int) -> str:
        return self.data[start:end].decode()

    def skip(self, pattern: re.Pattern[bytes], offset: int) -> int:
        """The offset after what the pattern matches there, if anything."""
        found = pattern.match(self.data, offset)
        return found.end() if found else offset

    def place(self, start: int, end: int) -> Place:
        return Place(bisect.bisect_left(self._line_ends, start) + 1, self.text(start, end))

    def place_of(self, node: Node) -> Place:
        return self.place(node.start_byte, node.end_byte)

    def misparsed(self, offset: int) -> MisparsedError:
        line_start = self.data.rfind(b"\n", 0, offset) + 1
        place = self.place(line_start, len(self.data))
        return MisparsedError(*place.refusal(f"`{place.excerpt}` cannot be parsed as bash").args)


def arithmetic(place: Place) -> Computed:
    """An arithmetic expression. If it assigns at all, it may assign to any variable that it names."""
    if not _CHANGES_A_NUMBER.search(place.source):
        return Computed(place, is_plain=True)
    names = re.findall(r"[A-Za-z_]\w*", place.source)
    return Computed(place, is_plain=True, assigned=tuple(names))


class WordReader:
    """Reads words from a `Source`. `read_block` gives the statements inside a command substitution."""

    def __init__(self, source: Source, read_block: Callable[[Iterable[Node]], Block]) -> None:
        self._source = source
        self._read_block = read_block

    def words(self, nodes: Iterable[Node], start: int, end: int) -> list[Word]:
        """The words between two offsets, which `nodes` cover, without any redirections."""
        words = []
        is_redirected = False
        for item in self.words_and_operators(nodes, start, end):
            if isinstance(item, str) and not re.search("[<>]", item):
                raise self._source.misparsed(start)
            if not isinstance(item, str) and not is_redirected:
                words.append(item)
            is_redirected = isinstance(item, str)
        return words

    def words_and_operators(self, nodes: Iterable[Node], start: int, end: int) -> list[Word | str]:
        items: list[Word | str] = []
        parts: list[Part] = []
        for token in [*self._tokens(nodes, start, end, quoted=False), _SPACE]:
            if not isinstance(token, str):
                _append(parts, token)
                continue
            if parts:
                items.append(tuple(parts))
                parts = []
            if not token.isspace():
                items.append(token)
        return items

    def _tokens(self, nodes: Iterable[Node], start: int, end: int, quoted: bool) -> Iterator[Token]:
        position = start
        for node in _delimited(nodes):
            if not start <= node.start_byte < end:
                continue
            node_start = _start(node)
            yield from self._plain_tokens(position, node_start, quoted)
            yield from self._node_tokens(node, node_start, quoted)
            position = node.end_byte
        yield from self._plain_tokens(position, end, quoted)

    def _plain_tokens(self, start: int, end: int, quoted: bool) -> Iterator[Token]:
        text = self._source.text(start, end)
        pattern = _QUOTED if quoted else _UNQUOTED
        line = self._source.place(start, start).line
        position = 0
        while position < len(text):
            found = pattern.match(text, position)
            if not found:
                raise self._source.misparsed(start + len(text[:position].encode()))
            match found.lastgroup:
                case "escaped":
                    yield Literal(found["escaped"], quoted=True)
                case "text":
                    yield Literal(found["text"], quoted)
                case "name" if found["name"] in "#?$!-":
                    yield Computed(Place(line, found[0]), is_plain=True)
                case "name":
                    yield Parameter(Place(line, found[0]), found["name"], quoted)
                case "separator":
                    yield found["separator"]
            line += found[0].count("\n")
            position = found.end()

    def _node_tokens(self, node: Node, start: int, quoted: bool) -> Iterator[Token]:
        place = self._source.place(start, node.end_byte)
        match node.type:
            case "comment":
                yield _SPACE
            case "string" if place.source.replace("\\\n", "") == '""':
                yield Literal("", quoted=True)
            case "string":
                yield from self._tokens(node.children, start + 1, node.end_byte - 1, quoted=True)
            case "raw_string":
                yield Literal(place.source[1:-1], quoted=True)
            case "ansi_c_string":
                yield _ansi_c_string(place)
            case "array":
                yield Array(tuple(self.words(node.children, start + 1, node.end_byte - 1)))
            case "expansion":
                yield self._expansion(node, start, quoted)
            case "arithmetic_expansion":
                yield arithmetic(place)
            case _:
                is_plain = bool(_PRINTS_NO_FLAGS.fullmatch(place.source))
                yield Computed(place, is_plain, self._read_block(node.children))

    def _expansion(self, node: Node, start: int, quoted: bool) -> Part:
        """What stands between `${` and `}`."""
        place = self._source.place(start, node.end_byte)
        found = _PARAMETER.fullmatch(place.source)
        assigned = tuple(re.findall(r"\$\{(\w+):?=", place.source))
        computed = Computed(place, is_plain=place.source.startswith("${#"), assigned=assigned)
        if not found or assigned not in ((), (found["name"],)):  # an inner `${name:=value}` may not be reached
            return computed
        operand = found["operand"] or ""
        if _has_special_rules(operand, quoted):
            return computed
        operand_end = node.end_byte - 1
        operand_start = operand_end - len(operand.encode())
        try:
            tokens = list(self._tokens(node.children, operand_start, operand_end, quoted))
        except MisparsedError:
            return computed
        parts = tuple(Literal(token) if isinstance(token, str) else token for token in tokens)
        return Parameter(place, found["name"], quoted, found["index"], found["operator"], parts)


def _delimited(nodes: Iterable[Node]) -> Iterator[Node]:
    """The outermost quotations, bracketed expansions and comments, in order."""
    for node in nodes:
        if node.type in _DELIMITED:
            yield node
        else:
            yield from _delimited(node.children)


def _has_special_rules(operand: str, quoted: bool) -> bool:
    """Whether bash reads the operand of `${name:-operand}` otherwise than it reads the same text outside."""
    if re.search(r"\\(?!\n)", operand) or (quoted and "'" in operand):
        return True
    return "[@]" in operand and not re.fullmatch(r'"?\$\{\w+\[@\]\}"?', operand)


def _start(node: Node) -> int:
    """Where a node's opening bracket or quote begins. In a quotation, the node also takes in the spaces before that."""
    if not node.children:
        return node.start_byte
    opening = node.children[0]
    return opening.end_byte - len(opening.type)


def _append(parts: list[Part], part: Part) -> None:
    """Add a part to a word. Unquoted text that a `\\` at a line's end had cut in two becomes one part again."""
    match parts[-1:], part:
        case [Literal(before, quoted=False)], Literal(after, quoted=False):
            parts[-1] = Literal(before + after)
        case _:
            parts.append(part)


def _ansi_c_string(place: Place) -> Part:
    """`$'...'`, if it has no escapes but those for a new line, a tab and a quote."""
    text = place.source[2:-1].replace(r"\n", "\n").replace(r"\t", "\t").replace(r"\'", "'")
    if "\\" in text or "\\\\" in place.source:
        return Computed(place)
    return Literal(text, quoted=True)
