"""Takes the work that does not depend on a loop's state out of the loop.

    for t:                                          u[t, g] = sum[c](x[t, c] * w[g, c])
        h[g] = f(h[g] + sum[c](x[t, c] * w[g, c]))  for t: h[g] = f(h[g] + u[t, g])

Precondition: every step evaluates the part, which reads nothing that the loop writes. Outside, it is evaluated only if
the loop has a step. It is tabulated only if that array is small enough to store. A `while` may end at once, so nothing
leaves it that uses the counter or could raise an error.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tkc.ir import build
from tkc.ir.nodes import Apply, Define, Expr, For, Index, Kernel, Loop, Read, Reduce, Statement, Step, Update, arrays_of
from tkc.ir.scopes import Names, is_entered, is_rectangular
from tkc.ir.storage import tabulated
from tkc.ir.walk import arrays_in, holds_reducer, loops_of, nodes, reads_data, replaced, with_children


def hoist_invariants(kernel: Kernel) -> Kernel:
    if not kernel.states:
        return kernel
    return replace(kernel, statements=tuple(_hoisted(kernel.statements, kernel, Names(kernel))))


def _hoisted(steps: Sequence[Step], kernel: Kernel, names: Names) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, For):
            step = replace(step, body=tuple(_hoisted(step.body, kernel, names)))
            mover = _Mover(step, kernel, names)
            step = replace(step, body=tuple(mover.remaining()))
            yield from mover.before
        yield step


class _Mover:
    def __init__(self, loop: For, kernel: Kernel, names: Names) -> None:
        self.loop, self.kernel, self.names = loop, kernel, names
        self.inside, self.before = set(arrays_of([loop])), list[Step]()
        self.steps = Loop(Index(names.value(loop.counter.name)), loop.start, loop.stop)
        self.done: dict[tuple[Expr, tuple[Loop, ...]], Expr] = {}

    def may_leave(self, value: Expr) -> bool:
        parts = list(nodes(value))
        is_risky = any(part is self.loop.counter or (isinstance(part, Read) and part.checked) for part in parts)
        return reads_data(value) and self.inside.isdisjoint(arrays_in(value)) and not (self.loop.condition and is_risky)

    def remaining(self) -> Iterator[Step]:
        for step in self.loop.body:
            if isinstance(step, Define) and self.may_leave(step.value) and self.loop.counter not in nodes(step.value):
                self.before.append(replace(step, value=_if_entered([self.steps], step.value)))
                self.inside.remove(step.array)
            elif isinstance(step, For) or (isinstance(step, Update) and step.condition is not build.TRUE):
                yield step
            elif all(map(is_rectangular, loops_of(step))):
                yield replace(step, value=self.reading(step.value, step))
            else:
                yield step

    def reading(self, node: Expr, statement: Statement) -> Expr:
        key = node, loops_of(statement)
        if holds_reducer(node) and key not in self.done:
            if isinstance(node, Apply):
                self.done[key] = with_children(node, [self.reading(operand, statement) for operand in node.args])
            elif isinstance(node, Reduce) and self.may_leave(node):
                self.done[key] = self.stored(node, statement)
        return self.done.get(key, node)

    def stored(self, node: Reduce, statement: Statement) -> Expr:
        value, loops = replaced(node, {self.loop.counter: self.steps.index}), [self.steps, *loops_of(statement)]
        own = [loop for loop in loops if loop.index in value.free]
        value = _if_entered([loop for loop in loops if loop not in own], value)
        if not (table := tabulated(value, own, f"{statement.array.name}_{node.op}", self.kernel, self.names)):
            return node
        self.before.append(table[0])
        return replaced(table[1], {self.steps.index: self.loop.counter})


def _if_entered(loops: Sequence[Loop], value: Expr) -> Expr:
    return build.select(build.all_of(map(is_entered, loops)), value, build.const(0, value.type))
