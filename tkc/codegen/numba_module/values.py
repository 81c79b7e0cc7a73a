"""Writes the statements that compute an expression: its reducers' loops, its branches and its checks of subscripts.

Nothing is evaluated outside the branch or the loop that it was written in, unless it is proved safe there.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from itertools import takewhile
from typing import NamedTuple

from tkc.codegen.numba_module.operations import Code, choice, constant, operation
from tkc.codegen.numba_module.reducers import Rank, accumulator
from tkc.codegen.numba_module.rows import is_costly
from tkc.codegen.numba_module.text import INDENT, Names
from tkc.ir import build
from tkc.ir.formulas import PRODUCT, SUM
from tkc.ir.nodes import Apply, Array, Const, Expr, Index, Loop, Read, Reduce, Select, Size, bounds_of
from tkc.ir.safety import is_safe
from tkc.ir.scopes import bounds_read_data, is_certain, is_rectangular, length
from tkc.ir.types import Kind
from tkc.ir.walk import arrays_in, holds_reducer, nodes, per_node, reachable

_LONGEST_OPERAND = 48  # characters; a longer one gets a line of its own
_SMALLEST_SHARED = 5  # nodes; less is repeated and not named
_SMALLEST_SPECULATED = 16  # nodes; less is repeated in each branch that needs it
_DEEPEST_BLOCK = 10  # Python limits the depth, so beyond this, loops and branches are flattened


class Check(NamedTuple):
    """An axis whose subscripts are tested as they are used."""

    array: Array
    axis: int
    subscript: Expr

    @property
    def extent(self) -> Expr:
        return self.array.shape[self.axis]


@per_node
def _size(node: Expr) -> int:
    return min(1 + sum(map(_size, node.children)), _SMALLEST_SPECULATED)


def certain_children(node: Expr) -> Sequence[Expr]:
    """Those that are evaluated once whenever the node is."""
    return () if isinstance(node, Reduce) else node.children[:1] if isinstance(node, Select) else node.children


def _is_product(node: Expr) -> bool:
    if isinstance(node, Apply) and node.op in ("neg", "stop_gradient"):
        return _is_product(node.args[0])
    return isinstance(node, Apply) and node.op in ("mul", "div", "powi") and node.type.kind is Kind.REAL


class ValueWriter:
    def __init__(self, roots: Sequence[Expr], storage: Mapping[Array, Array], reserved: Iterable[str]) -> None:
        self.roots, self.storage, self.names = roots, storage, Names(reserved)
        self.lines: list[str] = []
        self.arrays: dict[Array, str] = {}
        self.sizes: dict[Size, str] = {}
        self.checks: list[Check] = []
        self.unwritten: set[Array] = set()
        self.depth = 0
        self.loops: tuple[Loop, ...] = ()
        self.known: dict[Expr, Code] = {}  # in the current block
        self.checked: set[tuple[Expr, Expr]] = set()
        self.count_uses(roots)

    def count_uses(self, roots: Sequence[Expr]) -> None:
        self.uses = Counter([*roots, *(child for node in nodes(*roots) for child in node.children)])

    def name_inputs(self) -> None:
        """Before any variable is named, so that the spec's names are kept."""
        for node in nodes(*self.roots):
            if isinstance(node, Read):
                self.array(node.array)
            elif isinstance(node, Size | Index):
                self.names.of(node, node.name)

    @property
    def bound(self) -> frozenset[Index]:
        return frozenset(loop.index for loop in self.loops)

    def line(self, text: str) -> None:
        self.lines.append(INDENT * self.depth + text)

    @contextmanager
    def block(self, header: str | None) -> Iterator[None]:
        if header:
            self.line(header)
        before = self.loops, dict(self.known), set(self.checked)
        self.depth += 1
        yield
        self.depth -= 1
        self.loops, self.known, self.checked = before

    def when(self, condition: Expr, body: Callable[[], None]) -> None:
        if condition is build.TRUE:
            return body()
        self.prepare([condition])
        with self.block(f"if {self.code(condition).text}:"):
            body()

    def nested(
        self, loops: Sequence[Loop], roots: Sequence[Expr], body: Callable[[], None], backwards: Container[Index] = ()
    ) -> None:
        """Runs `body`, which evaluates `roots`, inside the loops. What is costly is computed outside all it can be."""
        if not loops:
            return body()
        loop, roots_below = loops[0], [*bounds_of(loops[1:]), *roots]
        self.speculate(roots_below, is_costly)
        box = list(takewhile(lambda one: is_rectangular(one) and one.index not in backwards, loops))
        if len(box) > 1 and self.depth + len(loops) > _DEEPEST_BLOCK:
            counts, counter = [build.apply("max", length(one), 0) for one in box], self.counter(box)
            with self.block(f"for {counter} in range({self.operand(reduce(build.mul, counts)).text}):"):
                self.unravel(counter, box, counts)
                return self.nested(loops[len(box) :], roots, body, backwards)
        if loop.index in backwards:
            bounds = [build.sub(loop.stop, 1), build.sub(loop.start, 1), build.const(-1)]
        else:
            bounds = [loop.stop] if loop.start is build.ZERO else [loop.start, loop.stop]
        limits, name = ", ".join(self.operand(one).text for one in bounds), self.names.of(loop.index, loop.index.name)
        if len(bounds) == 2 and bounds_read_data(loop):
            start = self.variable(loop.start, "start").text
            limits = f"{start}, range_stop({start}, {self.operand(loop.stop).text})"
        header = len(self.lines)
        with self.block(f"for {name} in range({limits}):"):
            self.loops += (loop,)
            self.nested(loops[1:], roots, body, backwards)
        if not any(name in re.findall(r"\w+", line) for line in self.lines[header + 1 :]) and name.isascii():
            self.lines[header] = self.lines[header].replace(f"for {name} ", "for _ ", 1)

    def counter(self, loops: Sequence[Loop]) -> str:
        """A name for the number of an iteration of all these loops."""
        if len(loops) == 1:
            return self.names.of(loops[0].index, loops[0].index.name)
        return self.names.fresh("point") if loops else "_"

    def unravel(self, counter: str, loops: Sequence[Loop], counts: Sequence[Expr]) -> None:
        """Finds the indices from the number of the iteration."""
        names = [self.names.of(loop.index, loop.index.name) for loop in loops]
        for name, count in zip(names[:0:-1], counts[:0:-1], strict=True):
            extent = self.operand(count).at(PRODUCT + 1)
            self.line(f"{names[0]}, {name} = {counter} // {extent}, {counter} % {extent}")
            counter = names[0]
        for name, loop in zip(names, loops, strict=True):
            if loop.start is not build.ZERO:
                self.line(f"{name} += {self.code(loop.start).text}")
        self.loops += tuple(loops)

    def is_ready(self, node: Expr) -> bool:
        return node not in self.known and node.free <= self.bound and self.unwritten.isdisjoint(arrays_in(node))

    def is_shared(self, node: Expr) -> bool:
        return self.uses[node] > 1 and _size(node) >= _SMALLEST_SHARED

    def speculate(self, roots: Iterable[Expr], is_wanted: Callable[[Expr], bool]) -> None:
        """Computes here the wanted parts that are safe even where the formula would not reach them."""

        def below(node: Expr) -> Sequence[Expr]:
            return () if node in self.known else node.children

        for node in reachable(roots, below):
            if is_wanted(node) and self.is_ready(node) and is_safe(node, self.loops):
                self.prepare([node])
                self.variable(node)

    def prepare(self, roots: Sequence[Expr]) -> None:
        """Computes the reducers and the shared parts that are certain to be needed, so that no branch repeats them."""
        certain = set(reachable(roots, lambda node: () if node in self.known else certain_children(node)))
        wanted = [node for node in nodes(*roots) if node in certain]
        for node in wanted:
            if isinstance(node, Reduce) and self.is_ready(node):
                alike = [one for one in wanted if isinstance(one, Reduce) and one.loops == node.loops]
                self.reduce(self.independent([one for one in alike if self.is_ready(one)], node))
            elif self.is_shared(node) and self.is_ready(node):
                self.variable(node)

    @staticmethod
    def independent(reducers: Sequence[Reduce], first: Reduce) -> list[Reduce]:
        """Those that can share the loops of `first`."""
        group = [one for one in reducers if not one.rank and set(reducers).isdisjoint(nodes(*one.children))]
        return group if first in group else [first]

    def reduce(self, group: Sequence[Reduce], others: Sequence[tuple[Reduce, Callable[[], None]]] = ()) -> None:
        """`others` share the loops, and take their terms in their own way."""
        every = [*group, *(node for node, _ in others)]
        first, terms = every[0], [part for node in every for part in (node.condition, node.body)]
        if first.rank:
            self.speculate(terms, is_costly)
        rank = self.rank(first.rank) if first.rank else None
        states = {node: accumulator(node, self.names, rank) for node in group}

        def accumulate() -> None:
            for condition in dict.fromkeys(node.condition for node in every):
                self.when(condition, partial(add, condition))

        def add(condition: Expr) -> None:
            members = [node for node in group if node.condition is condition]
            self.prepare([node.body for node in members])
            for node in members:
                term = self.variable(node.body) if states[node].names_term else self.code(node.body)
                self.write_lines(states[node].step(term.text))
            for node, take_term in others:
                if node.condition is condition:
                    take_term()

        for state in states.values():
            self.write_lines(state.start)
        if repeat := first.rank and states[first].repeat:
            with self.block(repeat.header):
                self.write_lines(repeat.before)
                self.nested(first.loops, terms, accumulate)
                self.write_lines(repeat.after)
        else:
            self.nested(first.loops, terms, accumulate)
        self.known |= {node: Code(state.result) for node, state in states.items()}

    def rank(self, rank: Expr) -> Rank:
        if isinstance(rank, Index) and is_certain(build.apply("ge", rank, 0), self.loops):
            return Rank(self.operand(build.add(rank, 1)).text, None)
        name = self.variable(rank, "rank").text
        return Rank(f"min(max({name}, 0), 2**62) + 1", f"{name} < 0")

    def write_lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.line(line)

    def array(self, array: Array) -> str:
        array = self.storage.get(array, array)
        return self.arrays.setdefault(array, self.names.of(array, array.name.replace(" ", "_")))

    def element(self, array: Array, subscripts: Sequence[Expr], checked: bool = False) -> str:
        """A scalar is held in an array of one element."""
        for axis, (subscript, extent) in enumerate(zip(subscripts, array.shape, strict=True)):
            is_own_loop = isinstance(subscript, Index) and Loop(subscript, build.ZERO, extent) in self.loops
            if checked and not is_own_loop and (subscript, extent) not in self.checked:
                self.check(Check(array, axis, subscript))
        return f"{self.array(array)}[{', '.join(self.operand(subscript).text for subscript in subscripts) or 0}]"

    def check(self, check: Check) -> None:
        if check not in self.checks:
            self.checks.append(check)
        position = self.variable(check.subscript, "at").text
        with self.block(f"if not 0 <= {position} < {self.operand(check.extent).at(SUM)}:"):
            self.line(f"return report(faults, {self.checks.index(check)}, {position})")
        self.checked.add((check.subscript, check.extent))

    def variable(self, node: Expr, stem: str = "t") -> Code:
        return self.named(node, self.code(node), stem)

    def named(self, node: Expr, code: Code, stem: str = "t") -> Code:
        if not code.text.isidentifier():
            name = self.names.fresh(stem)
            self.line(f"{name} = {code.text}")
            code = Code(name)
        self.known[node] = code
        return code

    def operand(self, node: Expr) -> Code:
        code = self.code(node)
        return self.named(node, code) if len(code.text) > _LONGEST_OPERAND else code

    def code(self, node: Expr) -> Code:
        if node in self.known:
            return self.known[node]
        match node:
            case Const():
                return constant(node)
            case Index():
                return Code(self.names.of(node, node.name))
            case Size():
                return Code(self.sizes.setdefault(node, self.names.of(node, node.name)))
            case Reduce():
                self.reduce([node])
                return self.known[node]
            case Read():
                code = Code(self.element(node.array, node.subscripts, node.checked))
            case Select():
                code = self.select(node)
            case Apply(op="not", args=(Apply(op="eq" | "ne") as test,)):
                code = self.code(build.apply("ne" if test.op == "eq" else "eq", *test.args))
            case _:
                assert isinstance(node, Apply)
                code = operation(node, self.operands(node))
        return self.named(node, code) if self.is_shared(node) else code

    def operands(self, node: Apply) -> list[Code]:
        found = [self.operand(arg) for arg in node.args]
        # A GPU would fuse `a * b - peak`, and the largest term would then not cancel against its stored maximum.
        if node.op == "sub" and _is_product(node.args[0]) and _is_shift(node.args[1], node.args[0]):
            found[0] = Code(f"rounded({found[0].text})")
        return found

    def select(self, node: Select) -> Code:
        def is_wanted(part: Expr) -> bool:
            is_worth_it = self.is_shared(part) or self.depth > _DEEPEST_BLOCK
            return is_worth_it and _size(part) >= _SMALLEST_SPECULATED and not holds_reducer(part)

        if self.depth > _DEEPEST_BLOCK // 2 and isinstance(node.otherwise, Select):
            return self.cascade(node)
        condition = self.operand(node.condition)
        self.speculate([node.then, node.otherwise], is_wanted)
        (then_lines, then), (other_lines, otherwise) = self.branch(node.then), self.branch(node.otherwise)
        if not then_lines and not other_lines:
            return choice(node, condition, then, otherwise)
        name = self.names.fresh("t")
        for header, lines, value in ((f"if {condition.text}:", then_lines, then), ("else:", other_lines, otherwise)):
            with self.block(header):
                self.lines += lines
                self.line(f"{name} = {value.text}")
        self.known[node] = Code(name)
        return Code(name)

    def cascade(self, node: Select) -> Code:
        """A chain of alternatives, each at the same depth."""
        name, is_open = self.names.fresh("t"), self.names.fresh("is_open")
        self.line(f"{name}, {is_open} = {constant(build.const(0, node.type)).text}, True")

        def take(value: Expr) -> None:
            self.prepare([value])
            self.line(f"{name} = {self.code(value).text}")

        rest: Expr = node
        while isinstance(rest, Select):
            with self.block(f"if {is_open}:"):
                self.line(f"{is_open} = {self.code(build.apply('not', rest.condition)).text}")
                with self.block(f"if not {is_open}:"):
                    take(rest.then)
            rest = rest.otherwise
        with self.block(f"if {is_open}:"):
            take(rest)
        self.known[node] = Code(name)
        return Code(name)

    def branch(self, node: Expr) -> tuple[list[str], Code]:
        """The statements that it needs, one level in, and its value."""
        outer, self.lines = self.lines, []
        with self.block(None):
            self.prepare([node])
            value = self.code(node)
        lines, self.lines = self.lines, outer
        return lines, value


def _is_shift(value: Expr, term: Expr) -> bool:
    """Whether it is data that many terms have in common, as their maximum is."""
    return bool(arrays_in(value)) and (value.free < term.free or bool(arrays_in(*_subscripts(value))))


def _subscripts(value: Expr) -> list[Expr]:
    return [subscript for node in nodes(value) if isinstance(node, Read) for subscript in node.subscripts]
