"""Prints the IR as `.tk` source that compiles back to the same values.

A part that is repeated or long becomes a local `def`. Defs are inlined, so the source stores no more than the IR does.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from tkc.ir import build, walk
from tkc.ir.formulas import ATOM, ELLIPSIS, RESERVED, SUM, Formulas, Piece, declared_extents, type_name
from tkc.ir.line_breaks import INDENT, WIDTH, bracket_opened, statement_lines
from tkc.ir.nodes import (
    Apply,
    Array,
    Const,
    Define,
    Expr,
    For,
    Index,
    Kernel,
    Loop,
    NamedSize,
    Parameter,
    Read,
    Reduce,
    Scan,
    Select,
    Size,
    Statement,
    Step,
    Update,
    arrays_of,
    leaves,
    loops_in,
)
from tkc.ir.overwrites import last_versions
from tkc.ir.patterns import Patterns
from tkc.ir.scopes import unclamped
from tkc.ir.types import BOOL, TYPES, Precision, Type
from tkc.ir.writable import as_writable

_UPDATES = {"sum": "+=", "prod": "*=", "min": "min=", "max": "max=", "set": "="}
_LONGEST_REPEAT = 28  # characters; a longer part that the kernel has twice becomes a def
_LONGEST_OPERAND = 66  # characters; a longer one becomes a def, unless it is the start of a chain
_STEMS = {"sum": "total", "prod": "product", "min": "least", "max": "peak", "argmin": "winner", "argmax": "winner"}


def format_expr(expr: Expr) -> str:
    """One line, with nothing renamed. A part that occurs twice is printed twice."""
    return Formulas().piece(expr).text


def format_extents(array: Array) -> list[str]:
    """As a declaration has them."""
    return declared_extents(array, format_expr)


def format_kernel(kernel: Kernel, original: Kernel | None = None) -> str:
    """The source, ending with a newline. A name that would shadow a built-in that it needs gains a `_`.

    If `kernel` was derived from `original`, the temporaries of that which it recomputes get their names back.
    """
    recomputed = _recomputed(kernel, original) if original else {}
    kernel = as_writable(kernel)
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
        roots = walk.all_expressions(kernel.statements)
        self._uses = self._patterns.uses(roots)
        self._unfinished = {node.children[0] for node in walk.nodes(*roots) if _continues_chain(node)}
        self._stems = {self._patterns.instance(value).pattern: name for value, name in recomputed.items()}
        self._defs: dict[int, tuple[str, list[int]] | None] = {}  # by pattern: the name, and the order of its indices
        self._serials: Counter[str] = Counter()
        self._last = last_versions(kernel.statements)
        assigned = [one.array for one in leaves(kernel.statements) if isinstance(one, Update) and one.op == "set"]
        self._assigned = {self._last.get(array, array) for array in assigned}
        self._sizes: set[NamedSize] = set()  # those that have their def
        self._width = WIDTH  # less the indent of the loops around
        self._taken = {*avoided, *RESERVED}
        self._names: dict[Expr | str, str] = {}  # an argument may be read as an array or as a size, so those go by name
        for array in (*kernel.arguments, *kernel.results):
            self._name(array)
        for size in kernel.sizes:
            self._name(Size(size.name))
        for array in reversed(arrays_of(kernel.statements)):
            self._name(array)

    def _name(self, named: Array | Size | Index) -> str:
        if named.name == ELLIPSIS.name:
            return named.name
        named = self._last.get(named, named) if isinstance(named, Array) else named
        key = named if isinstance(named, Index | NamedSize) else named.name
        if key not in self._names:
            self._names[key] = self._unused(named.name)
        return self._names[key] + "()" * isinstance(named, NamedSize)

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
        header = f"kernel {kernel.name}({parameters}) -> {', '.join(map(self._result, kernel.results))}:"
        lines = [*bracket_opened(header, ""), *(INDENT + line if line else "" for line in _docstring(kernel.doc))]
        bounds = [bound for loop in loops_in(kernel.statements) for bound in (loop.start, loop.stop)]
        extents = [extent for array in kernel.arrays for extent in array.shape]
        lines += self._size_defs([*extents, *bounds, *walk.all_expressions(kernel.statements)])
        return "".join(f"{line}\n" for line in (*lines, *self._block(kernel.statements)))

    def _size_defs(self, roots: Sequence[Expr]) -> Iterator[str]:
        for size in walk.nodes(*roots):
            if isinstance(size, NamedSize) and size not in self._sizes:
                self._sizes.add(size)
                yield from self._size_defs([size.value])
                formulas = Formulas(self._name)
                yield from statement_lines(f"def {self._name(size)} =", formulas.piece(size.value).text)
                self.built_ins |= formulas.built_ins

    def _block(self, steps: Sequence[Step]) -> list[str]:
        return [
            line for step in steps for line in (self._loop(step) if isinstance(step, For) else self._statement(step))
        ]

    def _loop(self, loop: For) -> list[str]:
        formulas = Formulas(self._name)
        start, stop = (formulas.piece(bound).at(SUM) for bound in (loop.start, loop.stop))
        header = f"for {'-' * loop.backwards}{self._name(loop.counter)} in {start}:{stop}"
        for test in leaves(loop.test):
            header += f" while {formulas.piece(test.value).text}"
        self._width -= len(INDENT)
        body = self._block(loop.body)
        self._width += len(INDENT)
        for carry in loop.carries:
            if self._name(carry.exit) != self._name(carry.entry):
                indices = tuple(Index(f"i{axis}") for axis in range(len(carry.entry.shape)))
                indices = (ELLIPSIS, *indices[1:]) if carry.entry.is_batched else indices
                body.append(
                    f"{INDENT}{formulas.element(carry.entry, indices)} = {formulas.element(carry.exit, indices)}"
                )
        self.built_ins |= formulas.built_ins
        return [*bracket_opened(f"{header}:", INDENT, self._width), *(INDENT + line for line in body)] if body else []

    def _parameter(self, parameter: Parameter, formulas: Formulas) -> str:
        default = "" if parameter.default is None else f" = {formulas.number(parameter.default).text}"
        return self._declaration(parameter.array, formulas, parameter.stored) + default

    def _result(self, array: Array) -> str:
        stored = dict(self.kernel.result_types).get(array.name, "")
        liked = {f"like({one.name})": f"like({self._name(one)})" for one in self.kernel.arguments}
        return self._name(array) + (f": {liked.get(stored, stored)}" if stored in (*TYPES, *liked) else "")

    def _declaration(self, array: Array, formulas: Formulas, stored: str = "") -> str:
        extents = ", ".join(declared_extents(array, lambda extent: formulas.piece(unclamped(extent)).text))
        return f"{self._name(array)}: {stored or type_name(array.type)}" + (f"[{extents}]" if extents else "")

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
                defs.extend(statement_lines(f"def {call} =", piece.text, width=self._width))
            return Piece(call, ATOM, piece.type)

        formulas, plain = Formulas(self._name, share), Formulas(self._name)
        if isinstance(statement, Update):
            before, lines = list[str](), self._update(statement, formulas)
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
            is_zero &= self._last.get(array, array) not in self._assigned  # or else to read it first would be an error
            return bracket_opened(declaration + ("" if is_zero else f" = {value.text}"), INDENT, self._width), []
        ranges = plain.binder(_ranges(statement), build.TRUE)
        clauses = f"where {ranges}" if ranges else ""
        if isinstance(statement, Scan):
            order = (("-" if backwards else "") + self._name(index) for index, backwards in statement.order)
            clauses += " scan " + ", ".join(order)
        inferred = Type(value.type.kind, Precision.CALL) if value.type.is_weak else value.type
        needs_declaration = inferred != array.type or isinstance(statement, Scan)
        lines = statement_lines(f"{plain.element(array, statement.indices)} =", value.text, clauses, self._width)
        return bracket_opened(declaration, INDENT, self._width) if needs_declaration else [], lines

    def _update(self, statement: Update, formulas: Formulas) -> list[str]:
        array = statement.array
        value, symbol = statement.value, _UPDATES[statement.op]
        if symbol == "+=" and isinstance(value, Apply) and value.op == "neg":
            value, symbol = value.args[0], "-="
        left, text = f"{formulas.element(array, statement.subscripts)} {symbol}", formulas.piece(value).text
        binder = formulas.binder(_ranges(statement), statement.condition)
        return statement_lines(left, text, f"where {binder}" if binder else "", self._width)


def _ranges(statement: Statement) -> list[Loop]:
    return [loop for loop in walk.loops_of(statement) if loop.index is not ELLIPSIS]


def _docstring(doc: str) -> Iterator[str]:
    if doc:
        quotes = '"""' if '"""' not in doc else "'''"
        padding = " " if doc.endswith((quotes[0], "\\")) else ""
        yield from (quotes + doc.replace(quotes, "\\" + "\\".join(quotes)) + padding + quotes).split("\n")
