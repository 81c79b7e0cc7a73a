"""Makes the nodes of the syntax tree as the parser finishes each rule."""

from __future__ import annotations

import inspect
import operator
import unicodedata
from typing import Any

from lark import Token, Transformer, v_args

from tkc.diagnostics import Problem, Span
from tkc.syntax import limits, tree
from tkc.syntax.bits import check_carets, check_comparison
from tkc.syntax.lines import span_of, string_body
from tkc.syntax.tree import Name, Node

_EXACT = {"+": operator.add, "-": operator.sub, "*": operator.mul, "**": operator.pow}
_Bracketed = tuple[list[Node], Span]
_Where = tuple[list[tree.Range], Node | None]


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
class TreeBuilder(Transformer[Token, Node]):
    """One method for each rule of the grammar."""

    def header(self, name: Name, parameters: list[tree.Declaration] | None, results: list[Any]) -> Node:
        typed = [result for result in results if isinstance(result, tree.ResultType)]
        names = [result.name if result in typed else result for result in results]
        return tree.Kernel(name.span, name, parameters or [], names, result_types=typed)

    def result(self, name: Name, type_: Name | None, argument: Name | None) -> Node:
        return tree.ResultType(type_.span.to((argument or type_).span), name, type_, argument) if type_ else name

    def function(self, name: Name, parameters: list[Name] | None, body: Node, slopes: list[Node] | None) -> Node:
        return tree.Function(name.span, name, parameters or [], body, slopes or [])

    def constant(self, name: Name, body: Node) -> Node:
        return tree.Function(name.span, name, None, body)

    def table(self, *parts: Any) -> Node:
        return tree.Table(span_of(parts[0]).to(span_of(parts[-1])), self.brackets(*parts)[0])

    def import_(self, module: Name, names: list[tuple[Name, Name]]) -> Node:
        return tree.Import(module.span, module, [name for name, _ in names], [alias for _, alias in names])

    def imported(self, name: Name, alias: Name | None) -> tuple[Name, Name]:
        return name, alias or name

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

    def loop(self, direction: tree.Direction, start: Node, stop: Node, condition: Node | None) -> Node:
        return tree.For(direction.span, direction, start, stop, condition)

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
        span, spelled = left.span.to(right.span), str(symbol)
        # Exactly, so that `2**63 - 1` fits and `10**20` is refused instead of wrapping.
        exact = spelled in _EXACT and _is_integer(left) and _is_integer(right)
        if exact and (spelled != "**" or 0 <= right.value <= 128):
            return tree.Literal(span, _EXACT[spelled](left.value, right.value))
        check_carets(spelled, left, right)
        return tree.Binary(span, spelled, left, right)

    def bracketed(self, node: Node) -> Node:
        if isinstance(node, tree.Binary):
            node.is_bracketed = True
        return node

    def unary(self, symbol: Token, operand: Any) -> Node:
        span = span_of(symbol).to(operand.span)
        if symbol == "-" and _is_integer(operand):
            return tree.Literal(span, -operand.value)
        check_carets(str(symbol), operand)
        return tree.Unary(span, str(symbol), operand)

    def comparison(self, *parts: Any) -> Node:
        check_comparison(parts[::2])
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
    formals = imports = parameters = ranges = result_list = scan = slopes = names
