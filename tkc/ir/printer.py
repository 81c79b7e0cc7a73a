"""Prints the IR as `.tk` source that compiles back to the same values.

A part that is repeated or long becomes a local `def`. Defs are inlined, so the source stores no more than the IR does.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from tkc.ir import build, walk
from tkc.ir.formulas import ATOM, RESERVED, Formulas, Piece, type_name
from tkc.ir.line_breaks import INDENT, bracket_opened, statement_lines
from tkc.ir.nodes import (
    Apply,
    Array,
    Const,
    Define,
    Expr,
    Index,
    Kernel,
    Parameter,
    Read,
    Reduce,
    Scan,
    Select,
    Size,
    Statement,
    Update,
)
from tkc.ir.patterns import Patterns
from tkc.ir.scopes import unclamped
from tkc.ir.types import BOOL, Precision, Type

_UPDATES = {"sum": "+=", "min": "min=", "max": "max="}
_LONGEST_REPEAT = 28  # characters; a longer part that the kernel has twice becomes a def
_LONGEST_OPERAND = 66  # characters; a longer one becomes a def, unless it is the start of a chain
_STEMS = {"sum": "total", "prod": "product", "min": "least", "max": "peak", "argmin": "winner", "argmax": "winner"}


def format_expr(expr: Expr) -> str:
    """One line, with nothing renamed. A part that occurs twice is printed twice."""
    return Formulas().piece(expr).text


def format_kernel(kernel: Kernel, original: Kernel | None = None) -> str:
    """The source, ending with a newline. A name that would shadow a built-in that it needs gains a `_`.

    If `kernel` was derived from `original`, the temporaries of that which it recomputes get their names back.
    """
    recomputed = _recomputed(kernel, original) if original else {}
    trial = _KernelPrinter(kernel, (), recomputed)
    trial.text()
    return _KernelPrinter(kernel, trial.built_ins, recomputed).text()


def _recomputed(kernel: Kernel, original: Kernel) -> dict[Expr, str]:
    """The values of the arrays that only `original` stores, with their names."""
    stored, inlined = set(kernel.arrays), dict[Array, tuple[tuple[Index, ...], Expr]]()

    def expanded(node: Expr) -> Expr:
        if not isinstance(node, Read) or node.array not in inlined:
            return node
        indices, value = inlined[node.array]
        return walk.substitute(value, dict(zip(indices, node.subscripts, strict=True)))

    for statement in original.statements:
        if isinstance(statement, Define) and statement.array not in stored:
            inlined[statement.array] = statement.indices, walk.rewrite(statement.value, expanded)
    return {value: array.name for array, (_, value) in inlined.items() if not isinstance(value, Read)}


def _updated_in_place(kernel: Kernel) -> set[Array]:
    """The versions that only the next update uses, so that both can have one name."""
    uses = Counter([*kernel.results, *kernel.arguments])
    for statement in kernel.statements:
        uses.update(array for array in walk.arrays_in(*walk.expressions(statement)) if array != statement.array)
    previous = [statement.previous for statement in kernel.statements if isinstance(statement, Update)]
    uses.update(previous)
    return {array for array in previous if uses[array] == 1}


def _continues_chain(node: Expr) -> bool:
    """As the last operator of `a + b - c` or of `a and b and c` does."""

    def chain(link: Expr) -> str | None:
        if isinstance(link, Select) and link.otherwise is build.FALSE:
            return "and"
        return "+" if isinstance(link, Apply) and link.op in ("add", "sub") else None

    return chain(node) is not None and chain(node) == chain(node.children[0])


class _KernelPrinter:
    """A trial run finds the built-ins, which the real one then leaves unshadowed."""

    def __init__(self, kernel: Kernel, avoided: Collection[str], recomputed: Mapping[Expr, str]) -> None:
        self.kernel = kernel
        self.built_ins: set[str] = set()
        self._patterns = Patterns()
        roots = [root for statement in kernel.statements for root in walk.expressions(statement)]
        self._uses = self._patterns.uses(roots)
        self._unfinished = {node.children[0] for node in walk.nodes(*roots) if _continues_chain(node)}
        self._stems = {self._patterns.instance(value).pattern: name for value, name in recomputed.items()}
        self._defs: dict[int, tuple[str, list[int]] | None] = {}  # by pattern: the name, and the order of its indices
        self._serials: Counter[str] = Counter()
        self._in_place = _updated_in_place(kernel)
        self._taken = {*avoided, *RESERVED}
        self._names: dict[tuple[bool, str], str] = {}  # by whether it is an index
        for array in (*kernel.arguments, *kernel.results):
            self._name(array)
        for size in kernel.sizes:
            self._name(Size(size.name))
        for statement in reversed(kernel.statements):
            name = self._name(statement.array)
            if isinstance(statement, Update) and statement.previous in self._in_place:
                self._names[False, statement.previous.name] = name

    def _name(self, named: Array | Size | Index) -> str:
        key = isinstance(named, Index), named.name
        if key not in self._names:
            self._names[key] = self._unused(named.name)
        return self._names[key]

    def _unused(self, name: str) -> str:
        name = name if name.isidentifier() else re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def text(self) -> str:
        kernel, formulas = self.kernel, Formulas(self._name)
        parameters = ", ".join(self._parameter(parameter, formulas) for parameter in kernel.parameters)
        self.built_ins |= formulas.built_ins
        header = f"kernel {kernel.name}({parameters}) -> {', '.join(map(self._name, kernel.results))}:"
        lines = [*bracket_opened(header, ""), *(INDENT + line if line else "" for line in _docstring(kernel.doc))]
        for statement in kernel.statements:
            lines += self._statement(statement)
        return "".join(f"{line}\n" for line in lines)

    def _parameter(self, parameter: Parameter, formulas: Formulas) -> str:
        default = "" if parameter.default is None else f" = {formulas.number(parameter.default).text}"
        return self._declaration(parameter.array, formulas) + default

    def _declaration(self, array: Array, formulas: Formulas) -> str:
        extents = ", ".join(formulas.piece(unclamped(extent)).text for extent in array.shape)
        return f"{self._name(array)}: {type_name(array.type)}" + (f"[{extents}]" if extents else "")

    def _statement(self, statement: Statement) -> list[str]:
        defs: list[str] = []
        places = {loop.index: place for place, loop in enumerate(walk.loops_of(statement))}

        def share(node: Expr, piece: Piece) -> Piece:
            pattern, indices = self._patterns.instance(node)
            is_new = pattern not in self._defs
            if is_new:
                order = sorted(range(len(indices)), key=lambda n: places.get(indices[n], len(places)))
                needs_def = self._needs_def(node, piece, node is statement.value)
                self._defs[pattern] = (self._def_name(node), order) if needs_def else None
            if not (found := self._defs[pattern]):
                return piece
            call = f"{found[0]}({', '.join(self._name(indices[place]) for place in found[1])})"
            if is_new:
                defs.extend(statement_lines(f"def {call} =", piece.text))
            return Piece(call, ATOM, piece.type)

        formulas, plain = Formulas(self._name, share), Formulas(self._name)
        if isinstance(statement, Update):
            before, lines = self._update(statement, formulas, plain)
        else:
            before, lines = self._definition(statement, formulas, plain)
        self.built_ins |= formulas.built_ins | plain.built_ins
        return [*before, *defs, *lines]

    def _needs_def(self, node: Expr, piece: Piece, is_whole_value: bool) -> bool:
        pattern = self._patterns.instance(node).pattern
        if not node.children:
            return False
        if pattern in self._stems or (self._uses[pattern] > 1 and len(piece.text) > _LONGEST_REPEAT):
            return True
        return len(piece.text) > _LONGEST_OPERAND and not is_whole_value and node not in self._unfinished

    def _def_name(self, node: Expr) -> str:
        if stem := self._stems.get(self._patterns.instance(node).pattern):
            return self._unused(stem)
        while isinstance(node, Apply) and node.op in ("cast", "stop_gradient"):
            node = node.args[0]
        stem = _STEMS.get(node.op, "part") if isinstance(node, Reduce) else "test" if node.type == BOOL else "part"
        self._serials[stem] += 1
        return self._unused(f"{stem}{self._serials[stem]}")

    def _definition(self, statement: Define | Scan, formulas: Formulas, plain: Formulas) -> tuple[list[str], list[str]]:
        """The lines that go before its defs, and those after them."""
        array, value = statement.array, formulas.piece(statement.value)
        declaration = self._declaration(array, plain)
        if isinstance(statement.value, Const):
            is_zero = value.text in ("0", "0.0", "False", "complex(0.0, 0.0)")
            return bracket_opened(declaration + ("" if is_zero else f" = {value.text}"), INDENT), []
        clauses = f"where {plain.binder(walk.loops_of(statement), build.TRUE)}" if statement.indices else ""
        if isinstance(statement, Scan):
            order = (("-" if backwards else "") + self._name(index) for index, backwards in statement.order)
            clauses += " scan " + ", ".join(order)
        inferred = Type(value.type.kind, Precision.CALL) if value.type.is_weak else value.type
        needs_declaration = inferred != array.type or isinstance(statement, Scan)
        lines = statement_lines(f"{plain.element(array, statement.indices)} =", value.text, clauses)
        return bracket_opened(declaration, INDENT) if needs_declaration else [], lines

    def _update(self, statement: Update, formulas: Formulas, plain: Formulas) -> tuple[list[str], list[str]]:
        array, before = statement.array, []
        if statement.previous not in self._in_place:
            indices = tuple(Index(f"i{axis}") for axis in range(len(array.shape)))
            copy = self._definition(Define(array, indices, build.read(statement.previous, indices)), plain, plain)
            before = [*copy[0], *copy[1]]
        value, symbol = statement.value, _UPDATES[statement.op]
        if symbol == "+=" and isinstance(value, Apply) and value.op == "neg":
            value, symbol = value.args[0], "-="
        left, text = f"{formulas.element(array, statement.subscripts)} {symbol}", formulas.piece(value).text
        binder = formulas.binder(statement.loops, statement.condition)
        return before, statement_lines(left, text, f"where {binder}" if binder else "")


def _docstring(doc: str) -> Iterator[str]:
    if doc:
        quotes = '"""' if '"""' not in doc else "'''"
        padding = " " if doc.endswith((quotes[0], "\\")) else ""
        yield from (quotes + doc.replace(quotes, "\\" + "\\".join(quotes)) + padding + quotes).split("\n")
