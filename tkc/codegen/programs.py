"""Writes a program as the body of a function, which declares its arrays and lists its nests and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tkc.codegen.expressions import SizeReader, string
from tkc.codegen.names import LocalNames, type_name
from tkc.ir import build
from tkc.ir.line_breaks import INDENT
from tkc.ir.nodes import (
    Array,
    Const,
    Define,
    Expr,
    For,
    Read,
    Reduce,
    Select,
    Update,
    arrays_of,
    leaves,
    loops_in,
    outputs_of,
)
from tkc.ir.types import INT
from tkc.ir.walk import all_expressions, arrays_in, inputs_of, uses_counter
from tkc.parallel.program import LoopNest, Program, Repetition, nests_in, statements_of
from tkc.parallel.running_sums import wide_arrays

DEEPEST_LOOP = 16  # in one function; Python allows 20 blocks

NestCall = tuple[str, list[Array], Sequence[Expr]]  # a function, and its parameters


def _is_argmin(value: Expr, argmins: set[Array]) -> bool:
    if isinstance(value, Read):
        return value.array in argmins
    if isinstance(value, Select):
        return isinstance(value.otherwise, Const) and _is_argmin(value.then, argmins)
    return isinstance(value, Reduce) and value.op.startswith("arg")


def _follows_data(nest: LoopNest, argmins: set[Array]) -> bool:
    """Whether the nest is an update through a subscript that is read from data, and is no argmin."""
    update = nest.statements[0]
    if not isinstance(update, Update) or update.op == "set":
        return False
    pending = [*update.subscripts, *(bound for loop in update.loops for bound in (loop.start, loop.stop))]
    while pending:
        node = pending.pop()
        if isinstance(node, Read) and node.subscripts and node.array not in argmins:
            return True
        pending += () if isinstance(node, Read | Reduce) else node.children
    return False


def _as_move(nest: LoopNest) -> NestCall | None:
    """The runtime's own nest, if this one only clears or copies an array of floats."""
    first, *others = nest.statements
    if others or not isinstance(first, Define) or not first.array.type.is_float:
        return None
    array, value = first.array, first.value
    if value is build.const(0, array.type):
        return "tk.fill_zeros", [array], array.shape
    if isinstance(value, Read) and (value.subscripts, value.checked) == (first.indices, False):
        return ("tk.copy_array", [array, value.array], array.shape) if value.type == array.type else None
    return None


class ProgramWriter:
    def __init__(
        self, program: Program, nest_call: Callable[[LoopNest], NestCall], range_call: Callable[[For], NestCall]
    ) -> None:
        """The two emit the function of a nest, and that of a loop's bounds."""
        self.program, self.steps, self.storage = program, program.statements, program.storage
        nests, has_loop = [nest for nest in nests_in(program.nests) if not nest.is_blank], bool(loops_in(self.steps))
        self.calls = {id(nest): (_as_move(nest) if has_loop else None) or nest_call(nest) for nest in nests}
        varying = (loop for loop in loops_in(self.steps) if uses_counter(loop.start) or uses_counter(loop.stop))
        self.ranges = {(loop.start, loop.stop): range_call(loop) for loop in varying}
        self.names = LocalNames(name for name, _, _ in (*self.calls.values(), *self.ranges.values()))
        self.sizes, self.wide = SizeReader(self.names), wide_arrays(self.steps, self.storage)
        # Those whose earlier versions are read too. A call may be given the last, but must then compute them apart.
        carried = [array for loop in loops_in(self.steps) for one in loop.carries for array in (one.entry, one.exit)]
        changed = [array for array in arrays_in(*all_expressions(self.steps)) if array in self.storage]
        self.states = {self.stored(array) for array in (*carried, *changed, *self.wide)}
        self.argmins: set[Array] = set()
        for statement in leaves(self.steps):
            is_plain = statement.array not in self.storage and statement.array not in self.states
            if isinstance(statement, Define) and is_plain and _is_argmin(statement.value, self.argmins):
                self.argmins.add(statement.array)

    def stored(self, array: Array) -> Array:
        return self.storage.get(array, array)

    def variable(self, array: Array) -> str:
        return self.names.given[self.stored(array)]

    def lines(self) -> list[str]:
        written, lines = set(arrays_of(self.steps)), list[str]()
        for array in (array for step in self.steps for array in inputs_of(step) if array not in written):
            lines += self.declaration("input", array)
        residuals = {array for step in statements_of(self.program.backward) for array in inputs_of(step)}
        for place, nest in enumerate(self.program.nests):
            steps = statements_of([nest])
            for array in map(self.stored, arrays_of(steps)):
                lines += self.declaration("state" if array in self.states else "array", array)
            lines += self.block([nest], 0)
            for array in (array for step in steps for array in outputs_of(step) if array in self.states):
                if array in self.program.slots or (array in residuals and place < len(self.program.forward)):
                    name, slot = self.variable(array), string(self.program.slot_of(array))
                    lines.append(f"{name} = plan.keep({slot}, {string(type_name(array.type))}, {name})")
        return self.sizes.lines("plan.sizes[{}]") + lines

    def declaration(self, method: str, array: Array) -> Iterator[str]:
        if array not in self.names.given:
            slot = array.name if method == "state" else self.program.slot_of(array)
            arguments = [string(slot), string(type_name(array.type)), *map(self.sizes.code, array.shape)]
            if array in self.argmins and array.type == INT:
                arguments.append("argmin=True")
            if array in self.wide:
                arguments.append(f"terms={self.sizes.code(self.wide[array])}")
            yield f"{self.names.of(array, array.name)} = plan.{method}({', '.join(arguments)})"

    def arguments(self, call: NestCall) -> list[str]:
        name, arrays, sizes = call
        return [name, *map(self.variable, arrays), *map(self.sizes.code, sizes)]

    def block(self, nests: Sequence[LoopNest | Repetition], depth: int) -> Iterator[str]:
        for nest in nests:
            if isinstance(nest, Repetition):
                yield from self.loop(nest, depth + 1)
            elif not nest.is_blank:
                arguments = self.arguments(self.calls[id(nest)]) + ["atomic=True"] * _follows_data(nest, self.argmins)
                yield f"plan.run({', '.join(arguments)})"

    def loop(self, repetition: Repetition, depth: int) -> Iterator[str]:
        loop = repetition.loop
        if call := self.ranges.get((loop.start, loop.stop)):
            arguments = [f"*plan.bounds({', '.join(self.arguments(call))})"]
        else:
            arguments = [self.sizes.code(loop.start), self.sizes.code(loop.stop)]
        pairs = [(self.variable(carry.entry), self.variable(carry.exit)) for carry in loop.carries]
        arguments.append(f"[{', '.join(entry if entry == exit_ else f'({entry}, {exit_})' for entry, exit_ in pairs)}]")
        arguments += ["backwards=True"] * loop.backwards
        lines = list(self.block(repetition.test, depth))
        if loop.condition:
            arguments.append(f"condition={self.variable(loop.condition)}")
            lines.append("plan.test()")
        lines += self.block(repetition.body, depth)
        header = (
            f"for {self.sizes.name(loop.counter)} in plan.loop({string(loop.counter.name)}, {', '.join(arguments)}):"
        )
        yield from in_a_function([header, *(INDENT + line for line in lines or ["pass"])], depth, self.names)


def in_a_function(loop: list[str], depth: int, names: LocalNames) -> list[str]:
    """The lines of a loop, in a function of their own if it lies too deep for Python."""
    if depth % DEEPEST_LOOP:
        return loop
    name = names.fresh("inner_loop")
    return [f"def {name}() -> None:", *(INDENT + line for line in loop), f"{name}()"]
