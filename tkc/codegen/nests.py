"""Writes a loop nest as the body of a Python function."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from tkc.codegen.expressions import Code, literal, symbolic, traced
from tkc.codegen.names import LocalNames
from tkc.codegen.sites import Sites
from tkc.ir import build
from tkc.ir.counters import lengths
from tkc.ir.nodes import Apply, Array, Const, Define, Expr, For, Index, Loop, Read, Reduce, Scan, Select, Size, Update
from tkc.ir.scopes import is_uniform, outer_indices
from tkc.ir.types import INT
from tkc.ir.walk import expressions, is_static, loops_of, nodes, uses_counter
from tkc.parallel.program import LoopNest

_LONGEST_EXPRESSION = 60  # characters; a longer operand gets a line of its own
_ACCUMULATORS = {
    "sum": ("sum", "total"),
    "prod": ("product", "product"),
    "min": ("minimum", "least"),
    "max": ("maximum", "most"),
}


class NestSource(NamedTuple):
    arrays: dict[Array, str]  # its parameters, then `sizes`
    sizes: dict[Size, str]
    lines: list[str]
    variables: list[str]  # that are named after arrays


def _state_of(node: Reduce) -> Reduce:
    """The reducer whose accumulator gives `node`."""
    return replace(node, op=node.op.removeprefix("arg"), rank=None)


def _may_be_product(value: Expr) -> bool:
    return value.type.is_float and isinstance(value, Apply) and value.op not in ("add", "sub")


def _count_in_a_step(loop: Loop) -> Expr | None:
    """The length of a range that moves with a counter, in a form that shows how long it can be."""
    if not is_uniform(loop) or not uses_counter(loop.start) or not (is_static(loop.start) and is_static(loop.stop)):
        return None
    return reduce(lambda a, b: build.apply("min", a, b), lengths(loop.start, loop.stop))


class _Writer:
    def __init__(self, nest: LoopNest, storage: Mapping[Array, Array], sites: Sites | None = None) -> None:
        self.nest, self.storage, self.sites, self.names = nest, storage, sites, LocalNames()
        self.source = NestSource({}, {}, [], [])
        self.depth = 0
        self.bound: frozenset[Index] = frozenset()
        self.variables: dict[Expr, str] = {}
        self.accumulators: dict[Reduce, str] = {}
        roots = [root for statement in nest.statements for root in expressions(statement)]
        roots += [
            bound for statement in nest.statements for loop in loops_of(statement) for bound in (loop.start, loop.stop)
        ]
        parts = list(nodes(*roots))
        self.uses = Counter(child for node in parts if not isinstance(node, Reduce) for child in node.children)
        self.uses.update(root for statement in nest.statements for root in expressions(statement))
        written = [statement.array for statement in nest.statements]
        self.forwarded = {part.array for part in parts if isinstance(part, Read)}.intersection(written)
        for array in (*written, *(part.array for part in parts if isinstance(part, Read))):
            array = storage.get(array, array)
            self.source.arrays[array] = self.names.of(array, array.name)
        self.source.variables.extend(self.source.arrays.values())
        for size in sorted((part for part in parts if isinstance(part, Size)), key=lambda size: size.name):
            self.source.sizes[size] = self.names.of(size, size.name)

    def line(self, text: str) -> None:
        self.source.lines.append("    " * self.depth + text)

    def write(self) -> NestSource:
        first = self.nest.statements[0]
        with self.loops("parallel", self.nest.parallel):
            inner = [loop for loop in loops_of(first) if loop not in self.nest.parallel]
            if isinstance(first, Update):
                self.nested(inner, expressions(first), lambda: self.update(first))
            elif isinstance(first, Scan):
                self.scan(first, list(first.order), inner)
            else:
                self.definitions([statement for statement in self.nest.statements if isinstance(statement, Define)])
        return self.source

    def definitions(self, statements: Sequence[Define]) -> None:
        rows: dict[frozenset[Index], list[Define]] = {}
        for statement in statements:
            rows.setdefault(frozenset(statement.indices) - self.bound, []).append(statement)
        self.stores(rows.pop(frozenset(), []))
        for row in rows.values():
            inner = [loop for loop in loops_of(row[0]) if loop.index not in self.bound]
            self.nested(inner, [statement.value for statement in row], lambda row=row: self.stores(row))  # type: ignore[misc]

    def stores(self, statements: Sequence[Define | Scan]) -> None:
        for place, statement in enumerate(statements):
            self.reduce_ready([later.value for later in statements[place:]])
            value = self.code(statement.value)
            if isinstance(statement, Define) and statement.array in self.forwarded:
                name = self.names.fresh(f"{statement.array.name}_here")
                self.source.variables.append(name)
                text = symbolic(value, statement.value).text
                if _may_be_product(statement.value):
                    text = f"tk.as_stored({text})"
                self.line(f"{name} = {text}")
                value, self.variables[build.read(statement.array, statement.indices)] = Code(name), name
                self.variables[build.read(statement.array, statement.indices, checked=True)] = name
            self.line(f"{self.array(statement.array)}[{self.subscripts(statement.indices)}] = {value.text}")

    def update(self, update: Update) -> None:
        self.reduce_ready(expressions(update))
        place = self.subscripts(update.subscripts)
        arguments = [f"({place})" if len(update.subscripts) > 1 else place, self.operand(update.value).text]
        method = "add" if update.op == "sum" else update.op
        array = self.array(update.array) + (self.checked(update.array, update.subscripts) if update.checked else "")
        self.line(f"{array}.{method}_at({', '.join(arguments + self.when(update.condition))})")

    def scan(self, scan: Scan, order: list[tuple[Index, bool]], inner: Sequence[Loop]) -> None:
        if not order:
            rest = [loop for loop in inner if loop.index not in self.bound]
            return self.nested(rest, [scan.value], lambda: self.stores([scan]))
        (index, backwards), *later = order
        self.reduce_ready([scan.value])
        with self.loops("scan", [loop for loop in inner if loop.index is index], ["True"] if backwards else []):
            self.scan(scan, later, inner)

    @contextmanager
    def loops(self, kind: str, loops: Sequence[Loop], leading: Sequence[str] = ()) -> Iterator[None]:
        before = self.depth, self.bound, dict(self.variables), dict(self.accumulators)
        if loops:
            names, ranges = [self.names.of(loop.index, loop.index.name) for loop in loops], list(leading)
            for name, loop in zip(names, loops, strict=True):
                start, stop = self.operand(loop.start).text, self.operand(loop.stop).text
                if loop.start is not build.ZERO and (count := _count_in_a_step(loop)):
                    stop += f", {self.operand(count).text}"
                ranges.append(f"{name}={stop}" if loop.start is build.ZERO else f"{name}=({start}, {stop})")
            self.line(f"for {', '.join(names)} in nest.{kind}({', '.join(ranges)}):")
            self.depth, self.bound = self.depth + 1, self.bound | {loop.index for loop in loops}
        yield
        self.depth, self.bound, self.variables, self.accumulators = before

    def nested(self, loops: Sequence[Loop], roots: Sequence[Expr], body: Callable[[], None]) -> None:
        """Run `body` inside `loops`, after all that does not depend on them."""
        self.reduce_ready([*(bound for loop in loops for bound in (loop.start, loop.stop)), *roots])
        if not loops:
            return body()
        count = next((place for place, loop in enumerate(loops) if not outer_indices(loop) <= self.bound), len(loops))
        with self.loops("loop", loops[:count]):
            self.nested(loops[count:], roots, body)

    def is_ready(self, node: Expr) -> bool:
        pending = (part for part in nodes(node) if isinstance(part, Read) and part.array in self.forwarded)
        is_scan = isinstance(self.nest.statements[0], Scan)
        return node.free <= self.bound and (is_scan or all(read in self.variables for read in pending))

    def reduce_ready(self, roots: Sequence[Expr]) -> None:
        """Write the reducers that can run here. Those over the same loops share them."""
        while True:
            states = (_state_of(node) for node in nodes(*roots) if isinstance(node, Reduce))
            ready = [
                state for state in dict.fromkeys(states) if state not in self.accumulators and self.is_ready(state)
            ]
            if not ready:
                return
            waiting = set(ready)
            group = [state for state in ready if state.loops == ready[0].loops and not self.contains(state, waiting)]
            for state in group:
                method, stem = _ACCUMULATORS[state.op]
                self.accumulators[state] = name = self.names.fresh(stem)
                option = {"": "", "compared": "ordered=True", "stable": "stable=True"}[state.ordered]
                self.line(f"{name} = nest.{method}({option})")
            terms = [term for state in group for term in (state.condition, state.body)]
            self.nested(group[0].loops, terms, lambda group=group: self.accumulate(group))  # type: ignore[misc]

    @staticmethod
    def contains(state: Reduce, others: set[Reduce]) -> bool:
        return any(isinstance(node, Reduce) and _state_of(node) in others for node in nodes(*state.children))

    def accumulate(self, states: Sequence[Reduce]) -> None:
        for state in states:
            arguments = [symbolic(self.code(state.body), state.body).text, *self.when(state.condition)]
            self.line(f"{self.accumulators[state]}.add({', '.join(arguments)})")

    def when(self, condition: Expr) -> list[str]:
        return [] if condition is build.TRUE else [f"when={self.operand(condition).text}"]

    def array(self, array: Array) -> str:
        return self.source.arrays[self.storage.get(array, array)]

    def checked(self, array: Array, subscripts: Sequence[Expr]) -> str:
        """With the sites that each axis reports to. An axis without any cannot fail."""
        found = [self.sites.candidates(array, *pair) if self.sites else [] for pair in enumerate(subscripts)]
        return f".checked({', '.join(str(list(numbers)) for numbers in found)})"

    def subscripts(self, subscripts: Sequence[Expr]) -> str:
        return ", ".join(self.operand(subscript).text for subscript in subscripts) or "()"

    def operand(self, node: Expr) -> Code:
        code = self.code(node)
        return self.named(node, code) if len(code.text) > _LONGEST_EXPRESSION else code

    def named(self, node: Expr, code: Code) -> Code:
        self.variables[node] = name = self.names.fresh("t")
        self.line(f"{name} = {code.text}")
        return Code(name, is_number=code.is_number)

    def code(self, node: Expr) -> Code:
        if node in self.variables:
            return Code(self.variables[node])
        if isinstance(node, Const):
            return literal(node.value)
        if isinstance(node, Index | Size):
            return Code(self.names.of(node, node.name))
        if isinstance(node, Read):
            earlier = ".earlier" if node.array in self.forwarded else ""
            checked = self.checked(node.array, node.subscripts) if node.checked else ""
            if isinstance(update := self.nest.statements[0], Update) and node.array == update.previous:
                earlier = ".earlier" if node.subscripts == update.subscripts else ".elsewhere"
            code = Code(f"{self.array(node.array)}{earlier}{checked}[{self.subscripts(node.subscripts)}]")
        elif isinstance(node, Reduce):
            part = f"{self.accumulators[_state_of(node)]}.{'position' if node.op.startswith('arg') else 'value'}"
            return Code(f"{part}_at({self.operand(node.rank).text})" if node.rank else part)
        else:
            assert isinstance(node, Apply | Select)
            code = traced(node, [self.operand(child) for child in node.children])
        return self.named(node, code) if self.uses[node] > 1 and len(code.text) > 16 else code


def write_nest(nest: LoopNest, storage: Mapping[Array, Array], sites: Sites) -> NestSource:
    return _Writer(nest, storage, sites).write()


def write_range(loop: For) -> NestSource:
    """The body of a function that gives the loop's bounds, as symbols."""
    bounds = [Define(Array(name, INT, ()), (), end) for name, end in (("start", loop.start), ("stop", loop.stop))]
    writer = _Writer(LoopNest((), tuple(bounds)), {})
    writer.line(f"return {', '.join([symbolic(writer.code(one.value), one.value).text for one in bounds])}")
    return writer.source
