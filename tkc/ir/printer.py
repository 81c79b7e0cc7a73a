"""Prints the IR as `.tk` source that compiles back to the same values."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator

from tkc.ir import build, walk
from tkc.ir.formulas import ATOM, RESERVED, Formulas, Piece, type_name
from tkc.ir.nodes import Apply, Array, Const, Define, Expr, Index, Kernel, Parameter, Scan, Size, Statement, Update
from tkc.ir.scopes import unclamped
from tkc.ir.types import Precision, Type

_UPDATES = {"sum": "+=", "min": "min=", "max": "max="}
_LONGEST_REPEAT = 60  # characters; a longer part that a statement has twice becomes a def
_DEEPEST = 50  # levels of operations that may each add a pair of brackets


def format_expr(expr: Expr) -> str:
    """One line, with nothing renamed. A part that occurs twice is printed twice."""
    return Formulas().piece(expr).text


def format_kernel(kernel: Kernel) -> str:
    """The source, ending with a newline. A name that would shadow a built-in that it needs gains a `_`."""
    trial = _KernelPrinter(kernel, (), None)
    trial.text()
    return _KernelPrinter(kernel, trial.built_ins, trial.repeated).text()


def _updated_in_place(kernel: Kernel) -> set[Array]:
    """The versions that only the next update uses, so that both can have one name."""
    uses = Counter([*kernel.results, *kernel.arguments])
    for statement in kernel.statements:
        uses.update(array for array in walk.arrays_in(*walk.expressions(statement)) if array != statement.array)
    previous = [statement.previous for statement in kernel.statements if isinstance(statement, Update)]
    uses.update(previous)
    return {array for array in previous if uses[array] == 1}


class _KernelPrinter:
    """A trial run, with None for `shared`, finds the built-ins and the repeated parts for the real one."""

    def __init__(self, kernel: Kernel, avoided: Collection[str], shared: dict[str, set[Expr]] | None) -> None:
        self.kernel, self.shared = kernel, shared
        self.built_ins: set[str] = set()
        self.repeated: dict[str, set[Expr]] = {}  # by the name of the array that a statement writes
        self._in_place = _updated_in_place(kernel)
        self._taken = {*avoided, *RESERVED}
        self._names: dict[tuple[bool, str], str] = {}  # by whether it is an index
        self._parts = 0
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
        lines = list(_docstring(kernel.doc))
        for statement in kernel.statements:
            lines += self._statement(statement)
        header = f"kernel {kernel.name}({parameters}) -> {', '.join(map(self._name, kernel.results))}:\n"
        return header + "".join(f"    {line}\n" if line else "\n" for line in lines)

    def _parameter(self, parameter: Parameter, formulas: Formulas) -> str:
        default = "" if parameter.default is None else f" = {formulas.number(parameter.default).text}"
        return self._declaration(parameter.array, formulas) + default

    def _declaration(self, array: Array, formulas: Formulas) -> str:
        extents = ", ".join(formulas.piece(unclamped(extent)).text for extent in array.shape)
        return f"{self._name(array)}: {type_name(array.type)}" + (f"[{extents}]" if extents else "")

    def _statement(self, statement: Statement) -> list[str]:
        defs: list[str] = []
        depths: dict[Expr, int] = {}

        def share(node: Expr, piece: Piece) -> Piece:
            continues_sum = piece.level != ATOM and getattr(node, "op", "") in ("add", "sub")
            below = [depths.get(child, 0) + (n or not continues_sum) for n, child in enumerate(node.children[:2])]
            depths[node] = max([*below, *(depths.get(child, 0) + 1 for child in node.children[2:])], default=0)
            is_repeated = self.shared is None or node in self.shared[statement.array.name]
            if not node.children or not (is_repeated and len(piece.text) > _LONGEST_REPEAT or depths[node] > _DEEPEST):
                return piece
            self._parts, depths[node] = self._parts + 1, 0
            indices = ", ".join(map(self._name, sorted(node.free, key=lambda index: index.name)))
            call = f"{self._unused(f'part{self._parts}')}({indices})"
            defs.append(f"def {call} = {piece.text}")
            return Piece(call, ATOM, piece.type)

        formulas, plain = Formulas(self._name, share), Formulas(self._name)
        if isinstance(statement, Update):
            lines = self._update(statement, formulas, plain)
        else:
            lines = self._definition(statement, formulas, plain)
        self.built_ins |= formulas.built_ins | plain.built_ins
        self.repeated[statement.array.name] = formulas.repeated
        return [*lines[:-1], *defs, lines[-1]]

    def _definition(self, statement: Define | Scan, formulas: Formulas, plain: Formulas) -> list[str]:
        array, value = statement.array, formulas.piece(statement.value)
        if isinstance(statement.value, Const):
            is_zero = value.text in ("0", "0.0", "False", "complex(0.0, 0.0)")
            return [self._declaration(array, plain) + ("" if is_zero else f" = {value.text}")]
        line = f"{plain.element(array, statement.indices)} = {value.text}"
        if statement.indices:
            line += f" where {plain.binder(walk.loops_of(statement), build.TRUE)}"
        if isinstance(statement, Scan):
            line += " scan " + ", ".join("-" * backwards + self._name(index) for index, backwards in statement.order)
        inferred = Type(value.type.kind, Precision.CALL) if value.type.is_weak else value.type
        needs_declaration = inferred != array.type or isinstance(statement, Scan)
        return [self._declaration(array, plain), line] if needs_declaration else [line]

    def _update(self, statement: Update, formulas: Formulas, plain: Formulas) -> list[str]:
        array, lines = statement.array, []
        if statement.previous not in self._in_place:
            indices = tuple(Index(f"i{axis}") for axis in range(len(array.shape)))
            lines = self._definition(Define(array, indices, build.read(statement.previous, indices)), plain, plain)
        value, symbol = statement.value, _UPDATES[statement.op]
        if symbol == "+=" and isinstance(value, Apply) and value.op == "neg":
            value, symbol = value.args[0], "-="
        line = f"{formulas.element(array, statement.subscripts)} {symbol} {formulas.piece(value).text}"
        binder = formulas.binder(statement.loops, statement.condition)
        return [*lines, f"{line} where {binder}" if binder else line]


def _docstring(doc: str) -> Iterator[str]:
    if doc:
        quotes = '"""' if '"""' not in doc else "'''"
        padding = " " * doc.endswith((quotes[0], "\\"))
        yield from (quotes + doc.replace(quotes, "\\" + "\\".join(quotes)) + padding + quotes).split("\n")
