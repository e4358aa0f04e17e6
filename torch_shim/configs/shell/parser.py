"""A script's statements, from the tree that tree-sitter-bash makes of its text."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from torch_shim.configs.shell import syntax
from torch_shim.configs.shell.syntax import Block, Branch, Literal, Place, Statement, Word
from torch_shim.configs.shell.words import MisparsedError, Source, WordReader, arithmetic

_COMMANDS = {"command", "declaration_command", "unset_command", "variable_assignment", "variable_assignments"}
_JOINED = {"list", "pipeline", "redirected_statement", "negated_command"}
_KEYWORDS = {"if", "then", "elif", "else", "fi", "for", "while", "until", "do", "done", "case", "esac", "{", "}", "[["}
_PIPES = ("|", "|&")
_RELATIONS = {"==": "-eq", "!=": "-ne", "<": "-lt", "<=": "-le", ">": "-gt", ">=": "-ge"}
_MAX_REPAIRS = 200

_COMMENT_IN_BACKTICKS = re.compile(r"(?<=\s)` ?#[^`\n]*`")
_ARITHMETIC_TEST = re.compile(r"\(\( *\$?(?P<name>[A-Za-z_]\w*) *((?P<relation>[=!<>]=|[<>]) *(?P<number>\d+) *)?\)\)")
_ESCAPED_SPACES = re.compile(rb"(?:(?:[ \t]|\\\n)*+\\[ \t])*+")
_END_OF_LINE = re.compile(rb"(?:[ \t]|\\[ \t\n])*+(?=[\n#])")


def parse(text: str) -> Block:
    """The statements of a script. Text that cannot be parsed raises a `ValueError` that names its line."""
    # The grammar fails on these two, neither of which adds a word to a command.
    text = _COMMENT_IN_BACKTICKS.sub("", text)
    text = re.sub(r"(?<!\\)\\\n*\Z", "", text) + "\n"
    source, root = _tree(text.encode(errors="replace"))
    if root.has_error:
        raise source.misparsed(_first_error(root).start_byte)
    for node in _all_nodes(root):
        is_inside_a_word = node.start_byte and source.data[node.start_byte - 1] not in b" \t\n;&|()`"
        if node.type == "comment" and is_inside_a_word:
            raise source.misparsed(node.start_byte)
    return _Parser(source).block(root.children)


def _tree(data: bytes) -> tuple[Source, Node]:
    """Parse the script. Where the grammar runs a command on into the next line, put in a `;` and parse it again."""
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
    for _ in range(_MAX_REPAIRS):
        root = parser.parse(data).root_node
        missed = min(_missed_line_ends(root, data), default=None)
        if missed is None:
            return Source(data), root
        data = data[:missed] + b";" + data[missed:]
    raise Source(data).misparsed(missed or 0)


def _missed_line_ends(root: Node, data: bytes) -> Iterator[int]:
    """The offsets at which a line ends in the middle of what the tree takes for one command."""
    for node in _all_nodes(root):
        if node.type in _COMMANDS or node.type in ("file_redirect", "redirected_statement"):
            for child in node.children[:-1]:
                line_end = _END_OF_LINE.match(data, child.end_byte)
                if line_end and child.type != "comment":
                    yield line_end.end()


def _all_nodes(root: Node) -> Iterator[Node]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        waiting += node.children
        yield node


def _first_error(node: Node) -> Node:
    """The first token that the grammar could not place, such as a quote that is never closed."""
    for child in node.children:
        if child.is_missing:
            return node
        if child.has_error:
            return _first_error(child)
        if node.is_error and not child.is_named:
            return child
    return node


@dataclass
class _Stage:
    """A command or a compound statement of a list, with the operator before it and the redirections after it."""

    operator: str | None
    node: Node | None = None
    is_negated: bool = False
    redirections: list[Node] = field(default_factory=list)
    document: str = ""


class _Parser:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._reader = WordReader(source, self.block)

    def block(self, nodes: Iterable[Node]) -> Block:
        """The statements among `nodes`, which may also hold keywords, separators and comments."""
        statements: list[Statement] = []
        previous = None
        for node in nodes:
            if node.type == "&":
                statements[-1] = syntax.Subshells(statements[-1].place, (statements[-1],))
            if not node.is_named or node.type in ("comment", "file_redirect"):
                previous = None
                continue
            if previous and not _END_OF_LINE.match(self._source.data, previous.end_byte):
                raise self._source.misparsed(node.start_byte)
            statements.append(self._list(node))
            previous = node
        return tuple(statements)

    def _list(self, node: Node) -> Statement:
        """Commands joined by `&&`, `||` and `|`. They are grouped here, as the grammar's precedence is not bash's."""
        place = self._source.place_of(node)
        stages = [_Stage(None)]
        self._collect(node, stages)
        pipelines: list[list[_Stage]] = []
        for stage in stages:
            if stage.operator in _PIPES:
                pipelines[-1].append(stage)
            else:
                pipelines.append([stage])
        first = self._pipeline(pipelines[0], place)
        rest = tuple((str(stages[0].operator), self._pipeline(stages, place)) for stages in pipelines[1:])
        return syntax.Chain(place, first, rest) if rest else first

    def _collect(self, node: Node, stages: list[_Stage]) -> None:
        """Add the commands under `node` to `stages`, in the order of the text."""
        if node.type in ("&&", "||", *_PIPES):
            stages.append(_Stage(node.type))
        elif node.type == "!":
            stages[-1].is_negated = not stages[-1].is_negated
        elif node.type in _JOINED:
            for child in node.children:
                self._collect(child, stages)
        elif node.type == "heredoc_redirect":
            stages[-1].document = self._source.place_of(node).source
            for child in node.children[1:]:
                if not child.type.startswith("heredoc_"):
                    self._collect(child, stages)
        elif node.type == "comment":
            return
        elif stages[-1].node is None:
            stages[-1].node = node
        else:
            stages[-1].redirections.append(node)

    def _pipeline(self, stages: list[_Stage], place: Place) -> Statement:
        statements = tuple(self._statement(stage) for stage in stages)
        statement = statements[0]
        if len(statements) > 1:
            statement = syntax.Subshells(place, statements)
        return syntax.Not(place, statement) if stages[0].is_negated else statement

    def _statement(self, stage: _Stage) -> Statement:
        node = stage.node
        assert node is not None  # a tree without errors has a command after every operator
        place = self._source.place_of(node)
        match node.type, node.children[0].type if node.children else None:
            case "test_command", "[[":
                return self._double_brackets(node)
            case _, "((":
                return _arithmetic_test(place)
            case "subshell", _ if stage.is_negated and place.source.startswith("(("):
                return _arithmetic_test(place)  # after `!`, the grammar takes arithmetic for two subshells
            case "compound_statement", _:
                return syntax.Group(place, self.block(node.children))
            case "subshell", _:
                return syntax.Subshells(place, (syntax.Group(place, self.block(node.children)),))
            case "if_statement", _:
                return self._if(node)
            case "case_statement", _:
                return self._case(node)
            case "for_statement" | "c_style_for_statement" | "while_statement", _:
                return self._loop(node)
            case "function_definition", _:
                name = self._source.place_of(_field(node, "name")).source
                return syntax.Function(place, name, self.block([_field(node, "body")]))
        return self._simple(node, stage)

    def _simple(self, node: Node, stage: _Stage) -> Statement:
        words = self._words(node)
        for redirection in stage.redirections:  # the grammar takes arguments after a redirection for a part of it
            words += self._words(redirection)
        assignments = []
        while words and (assignment := syntax.as_assignment(words[0])):
            assignments.append(assignment)
            del words[0]
        if words and words[0] in [(Literal(keyword),) for keyword in _KEYWORDS]:
            raise self._source.misparsed(node.start_byte)
        last = [node, *stage.redirections][-1]
        place = self._source.place(node.start_byte, last.end_byte)
        here_string = place.source.partition("<<<")[2]
        return syntax.Simple(place, tuple(assignments), tuple(words), stage.document or here_string)

    def _words(self, node: Node) -> list[Word]:
        end = self._source.skip(_ESCAPED_SPACES, node.end_byte)  # a word that the grammar skips
        return self._reader.words([node], node.start_byte, end)

    def _one_word(self, node: Node, start: int, end: int) -> Word:
        """The word between two offsets of `node`. A pattern with parentheses in it is left unevaluated."""
        try:
            words = self._reader.words(node.children, start, end)
        except MisparsedError:
            words = []
        if len(words) == 1:
            return words[0]
        return (syntax.Computed(self._source.place(start, end)),)

    def _double_brackets(self, node: Node) -> Statement:
        """`[[ ... ]]` as chains of single tests. One with parentheses or a regular expression is left unevaluated."""
        place = self._source.place_of(node)
        unevaluated = syntax.Test(place, ((syntax.Computed(place),),))
        try:
            items = self._reader.words_and_operators(node.children, node.start_byte + 2, node.end_byte - 2)
        except MisparsedError:
            return unevaluated
        if any(isinstance(item, str) and item not in ("&&", "||") for item in items):
            return unevaluated
        alternatives = []
        for alternative in _split(items, "||"):
            tests = [_test(place, words) for words in _split(alternative, "&&")]
            alternatives.append(_chain(place, "&&", tests))
        return _chain(place, "||", alternatives)

    def _if(self, node: Node) -> Statement:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        branches = [self._branch([child for child in node.children if child not in clauses])]
        otherwise: Block = ()
        for clause in clauses:
            if clause.type == "elif_clause":
                branches.append(self._branch(clause.children))
            else:
                otherwise = self.block(clause.children)
        return syntax.If(self._source.place_of(node), tuple(branches), otherwise)

    def _branch(self, nodes: list[Node]) -> Branch:
        then = [node.type for node in nodes].index("then")
        place = self._source.place(nodes[0].start_byte, nodes[then].start_byte)
        return Branch(syntax.Group(place, self.block(nodes[:then])), self.block(nodes[then:]))

    def _case(self, node: Node) -> Statement:
        place = self._source.place_of(node)
        keyword_in = next(child for child in node.children if child.type == "in")
        subject = self._one_word(node, node.children[0].end_byte, keyword_in.start_byte)
        items = [child for child in node.children if child.type == "case_item"]
        branches = [self._case_branch(item, subject) for item in items]
        if any(item.child_by_field_name("fallthrough") for item in items):  # after `;&`, any branch may run
            unevaluated = syntax.Test(place, ((syntax.Computed(place),),))
            return syntax.Group(place, tuple(syntax.If(place, (Branch(unevaluated, each.body),)) for each in branches))
        return syntax.If(place, tuple(branches))

    def _case_branch(self, item: Node, subject: Word) -> Branch:
        place = self._source.place_of(item)
        closing = [child.type for child in item.children].index(")")
        tests: list[Statement] = []
        start = item.start_byte
        for mark in item.children[: closing + 1]:
            if mark.type in ("|", ")"):
                pattern = self._one_word(item, start, mark.start_byte)
                tests.append(syntax.Test(place, (subject, (Literal("=="),), pattern)))
            if mark.type in ("(", "|"):
                start = mark.end_byte
        return Branch(_chain(place, "||", tests), self.block(item.children[closing:]))

    def _loop(self, node: Node) -> Statement:
        place = self._source.place_of(node)
        body_node = _field(node, "body")
        body = self.block(body_node.children)
        head = self._source.place(node.start_byte, body_node.start_byte)
        if node.type == "c_style_for_statement":
            return syntax.Loop(place, (syntax.Test(head, ((arithmetic(head),),)), *body))
        if node.type == "while_statement":
            condition: Statement = syntax.Group(head, self.block(node.children[:-1]))
            if node.children[0].type == "until":
                condition = syntax.Not(head, condition)
            return syntax.Loop(place, (syntax.If(head, (Branch(condition, body),)),))
        variable = self._source.place_of(_field(node, "variable")).source
        values: list[Word] = [(syntax.Parameter(head, "@", quoted=True),)]
        if nodes := node.children_by_field_name("value"):
            values = self._reader.words(nodes, nodes[0].start_byte, nodes[-1].end_byte)
        return syntax.Loop(place, body, variable, tuple(values))


def _field(node: Node, name: str) -> Node:
    child = node.child_by_field_name(name)
    assert child is not None  # the grammar requires it
    return child


def _arithmetic_test(place: Place) -> Statement:
    """`(( name ))` and `(( name > number ))` as tests of `[[ ... ]]`. Other arithmetic is left unevaluated."""
    found = _ARITHMETIC_TEST.fullmatch(place.source)
    if not found:
        return syntax.Test(place, ((arithmetic(place),),))
    variable = syntax.Parameter(place, found["name"], quoted=True)
    relation = Literal(_RELATIONS[found["relation"] or "!="])
    return syntax.Test(place, ((variable,), (relation,), (Literal(found["number"] or "0"),)))


def _split(items: list[Word | str], operator: str) -> list[list[Word | str]]:
    runs = itertools.groupby(items, lambda item: item == operator)
    return [list(run) for is_operator, run in runs if not is_operator] or [[]]


def _test(place: Place, words: list[Word | str]) -> Statement:
    if len(words) > 1 and words[0] == (Literal("!"),):
        return syntax.Not(place, _test(place, words[1:]))
    return syntax.Test(place, tuple(word for word in words if not isinstance(word, str)))


def _chain(place: Place, operator: str, statements: list[Statement]) -> Statement:
    return syntax.Chain(place, statements[0], tuple((operator, statement) for statement in statements[1:]))
