"""Parses each logical line with the grammar, and gathers the lines into kernels."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from lark import Lark, Token, UnexpectedToken
from lark.lark import PostLex

from tkc.diagnostics import Problem, Report
from tkc.syntax import limits, tree
from tkc.syntax.hints import syntax_problem
from tkc.syntax.lines import Line, logical_lines, span_of
from tkc.syntax.tree import Node
from tkc.syntax.tree_builder import TreeBuilder

_SOFT_KEYWORDS = {
    word: f"_{word.upper()}"
    for word in ("kernel", "def", "const", "where", "scan", "for", "while", "deriv", "from", "import", "as")
}


def parse_file(report: Report) -> list[Node]:
    """The kernels, functions and broken lines of the top level."""
    text = report.source.text
    items: list[Node] = []
    body: list[Node] | None = None
    margin, loops = None, list[tuple[int, tree.For]]()  # those that are open, each with its indentation
    for line in logical_lines(text, _grammar().lex(text)):
        margin = line.indent if margin is None else margin
        top = line.indent <= margin or body is None
        loops = [(indent, loop) for indent, loop in loops if indent < line.indent]
        if len(loops) > limits.LOOP_DEPTH:
            continue  # it lies in a loop that has been refused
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
            (loops[-1][1].body if loops else body).append(node)
            loops += [(line.indent, node)] if isinstance(node, tree.For) else []
    return items


def _starts_item(line: Line) -> bool:
    return line.tokens[0] in ("kernel", "def", "const") or "->" in line.tokens or _is_import(line)


def _is_import(line: Line) -> bool:
    return line.tokens[0] == "from" and "import" in line.tokens


def _broken(line: Line) -> tree.Broken:
    head = takewhile(lambda token: _is_import(line) or token not in ("(", "[", "=", ":"), line.tokens)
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
    following = [one.type for one in tokens[1:4]]
    starts_loop = following[:2] == ["NAME", "IN"] or following == ["MINUS", "NAME", "IN"]
    starts_line = position == 0 and (starts_loop if token == "for" else following[:2] == ["NAME", "LPAR"])
    follows_operand = position > 1 and previous in ("NAME", "NUMBER", "RPAR", "RSQB", "TRUE", "FALSE")
    if _SOFT_KEYWORDS.get(token) in choices and (starts_line or follows_operand or "NAME" not in choices):
        return [token.update(_SOFT_KEYWORDS[token])]
    if token == ":" and position < len(tokens) - 1 and tokens[-1] == ":" and "->" in tokens[:position]:
        return [token.update("_OF_TYPE")]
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
    return Lark(text, parser="lalr", lexer="basic", start=starts, postlex=_KeepLayout(), transformer=TreeBuilder())
