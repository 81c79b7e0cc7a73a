"""Parses each logical line with the grammar, and gathers the lines into kernels."""

from __future__ import annotations

import inspect
import operator
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedToken, v_args
from lark.lark import PostLex

from tkc.diagnostics import Problem, Report, Span
from tkc.syntax import limits, tree
from tkc.syntax.habits import syntax_problem
from tkc.syntax.lines import Line, logical_lines, span_of, string_body
from tkc.syntax.tree import Name, Node

_SOFT_KEYWORDS = {word: f"_{word.upper()}" for word in ("kernel", "def", "const", "where", "scan")}
_EXACT = {"+": operator.add, "-": operator.sub, "*": operator.mul, "**": operator.pow}
_Bracketed = tuple[list[Node], Span]
_Where = tuple[list[tree.Range], Node | None]


def parse_file(report: Report) -> list[Node]:
    """The kernels, functions and broken lines of the top level."""
    text = report.source.text
    items: list[Node] = []
    body: list[Node] | None = None
    margin = None
    for line in logical_lines(text, _grammar().lex(text)):
        margin = line.indent if margin is None else margin
        top = line.indent <= margin or body is None
        try:
            node = _parse_line(line, top)
        except Problem as problem:
            report.add(problem)
            node = _broken(line)
        if top and isinstance(node, tree.Broken) and body is not None and not _starts_item(line):
            body.append(node)  # a statement that lacks its indentation
        elif top:
            items.append(node)
            body = node.body if isinstance(node, tree.Kernel) else [] if isinstance(node, tree.Broken) else None
        elif body is not None:
            body.append(node)
    return items


def _starts_item(line: Line) -> bool:
    return line.tokens[0] in ("kernel", "def", "const") or "->" in line.tokens


def _broken(line: Line) -> tree.Broken:
    head = takewhile(lambda token: token not in ("(", "[", "=", ":"), line.tokens)
    names = [unicodedata.normalize("NFKC", token) for token in head if token.type == "NAME"]
    runs_on = line.tokens[-1].end_line != line.tokens[0].line and (line.unbalanced or line.fault)
    return tree.Broken(span_of(line.tokens[0]), names, bool(runs_on))


def _parse_line(line: Line, top: bool) -> Node:
    if line.fault:
        raise line.fault
    parser = _grammar().parse_interactive("", start="top" if top else "statement")
    position = 0
    try:
        previous = ""
        for position in range(len(line.tokens)):
            for token in _in_context(line.tokens, position, previous, parser.choices()):
                parser.feed_token(token)
                previous = token.type
        position += 1
        node: Node = parser.feed_eof()
    except UnexpectedToken as error:
        raise syntax_problem(line, position, error.expected, top) from None
    return node


def _in_context(tokens: list[Token], position: int, previous: str, choices: dict[str, Any]) -> list[Token]:
    """Only a few words are reserved: the others are keywords where no name can stand."""
    token = tokens[position]
    starts_def = position == 0 and [one.type for one in tokens[1:3]] == ["NAME", "LPAR"]
    follows_operand = position > 1 and previous in ("NAME", "NUMBER", "RPAR", "RSQB", "TRUE", "FALSE")
    if _SOFT_KEYWORDS.get(token) in choices and (starts_def or follows_operand or "NAME" not in choices):
        return [token.update(_SOFT_KEYWORDS[token])]
    if token.type == "EXTREME_UPDATE" and token.type not in choices:
        at = span_of(token)
        return [Token("NAME", token[:-1], at.start, end_pos=at.end - 1), token.update("EQUAL", "=")]
    return [token]


class _KeepLayout(PostLex):
    always_accept = ("NEWLINE", "STRAY")  # no rule uses them, so Lark would leave them out of the lexer

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


@cache
def _grammar() -> Lark:
    package = Path(__file__).resolve().parent.parent
    folder = package / "grammars" if (package / "grammars").is_dir() else package.parent / "grammars"
    text = (folder / "tk.lark").read_text(encoding="utf-8")
    starts = ["top", "statement"]
    return Lark(text, parser="lalr", lexer="basic", start=starts, postlex=_KeepLayout(), transformer=_TreeBuilder())


def _number(text: str) -> int | float | complex:
    if len(text) > limits.NUMBER_LENGTH:
        raise ValueError(text)
    if text[:2].lower() == "0x":
        return int(text, 16)
    if text[-1] in "jJ":
        return complex(0, float(text[:-1]))
    return int(text) if text.replace("_", "").isdigit() else float(text)


def _is_integer(node: Node) -> bool:
    return isinstance(node, tree.Literal) and type(node.value) is int and abs(node.value) < 2**128


@v_args(inline=True)
class _TreeBuilder(Transformer[Token, Node]):
    """One method for each rule of the grammar."""

    def header(self, name: Name, parameters: list[tree.Declaration] | None, results: list[Name]) -> Node:
        return tree.Kernel(name.span, name, parameters or [], results)

    def function(self, name: Name, parameters: list[Name] | None, body: Node) -> Node:
        return tree.Function(name.span, name, parameters or [], body)

    def constant(self, name: Name, body: Node) -> Node:
        return tree.Function(name.span, name, None, body)

    def docstring(self, token: Token) -> Node:
        lines = (string_body(token) or "").split("\n")
        return tree.Docstring(span_of(token), inspect.cleandoc("\n".join(line.rstrip() for line in lines)))

    def declaration(self, name: Name, type_: Name, extents: _Bracketed | None, value: Node | None) -> Node:
        return tree.Declaration(name.span, name, type_, extents[0] if extents else [], value)

    def assignment(
        self, target: tree.Subscripted, assign: str, value: Node, where: _Where | None, scan: list[Any] | None
    ) -> tree.Assignment:
        return tree.Assignment(target.span, None, target, assign, value, *(where or ([], None)), scan or [])

    def einstein(self, reducer: Name, target: tree.Subscripted, *rest: Any) -> Node:
        statement = self.assignment(target, ":=", *rest)
        statement.reducer = reducer
        return statement

    def unpacking(self, first: Name, others: list[Name], value: Node) -> Node:
        return tree.Unpacking(first.span.to(others[-1].span), [first, *others], value)

    def target(self, name: Name, subscripts: _Bracketed | None) -> Node:
        return self.subscripted(name, subscripts or ([], name.span))

    def where(self, ranges: list[tree.Range] | None, condition: Node | None) -> _Where:
        return ranges or [], condition

    def forwards(self, name: Name) -> Node:
        return tree.Direction(name.span, name, False)

    def backwards(self, name: Name) -> Node:
        return tree.Direction(name.span, name, True)

    def conditional(self, then: Node, condition: Node, otherwise: Node) -> Node:
        return tree.Conditional(then.span.to(otherwise.span), then, condition, otherwise)

    def binary(self, left: Any, symbol: Token, right: Any) -> Node:
        span, spelled = left.span.to(right.span), "**" if symbol == "^" else str(symbol)
        # Exactly, so that `2**63 - 1` fits and `10**20` is refused instead of wrapping.
        exact = spelled in _EXACT and _is_integer(left) and _is_integer(right)
        if exact and (spelled != "**" or 0 <= right.value <= 128):
            return tree.Literal(span, _EXACT[spelled](left.value, right.value))
        return tree.Binary(span, spelled, left, right)

    def unary(self, symbol: Token, operand: Any) -> Node:
        span = span_of(symbol).to(operand.span)
        if symbol == "-" and _is_integer(operand):
            return tree.Literal(span, -operand.value)
        return tree.Unary(span, str(symbol), operand)

    def comparison(self, *parts: Any) -> Node:
        return tree.Comparison(parts[0].span.to(parts[-1].span), list(map(str, parts[1::2])), list(parts[::2]))

    def number(self, token: Token) -> Node:
        try:
            return tree.Literal(span_of(token), _number(token))
        except ValueError:
            advice = f"numbers are like `2`, `1_000`, `1e-3` and `1j`, of up to {limits.NUMBER_LENGTH} characters"
            raise Problem("this is not a valid number", span_of(token), advice) from None

    def truth(self, token: Token) -> Node:
        return tree.Literal(span_of(token), token == "True")

    def subscripted(self, name: Name, subscripts: _Bracketed) -> Node:
        return tree.Subscripted(name.span.to(subscripts[1]), name, subscripts[0])

    def call(self, name: Name, arguments: _Bracketed) -> Node:
        return tree.Call(name.span.to(arguments[1]), name, arguments[0])

    def reducer(self, name: Name, items: _Bracketed, arguments: _Bracketed) -> Node:
        return tree.Reducer(name.span.to(arguments[1]), name, items[0], arguments[0])

    def brackets(self, *parts: Any) -> _Bracketed:
        return [part for part in parts if isinstance(part, Node)], span_of(parts[-1])

    def filtered(self, item: Node, condition: Node) -> Node:
        return tree.Filtered(item.span.to(condition.span), item, condition)

    def range(self, name: Name, start: Node, stop: Node) -> Node:
        return tree.Range(name.span.to(stop.span), name, start, stop)

    def keyword(self, name: Name, value: Node) -> Node:
        return tree.Keyword(name.span.to(value.span), name, value)

    def name(self, token: Token) -> Node:
        return Name(span_of(token), unicodedata.normalize("NFKC", str(token)))

    def names(self, *parts: Node) -> list[Node]:
        return list(parts)

    def operator(self, token: Token) -> Token:
        return token

    def assign(self, token: Token) -> str:
        return str(token)

    arguments = brackets
    parameters = ranges = scan = names
