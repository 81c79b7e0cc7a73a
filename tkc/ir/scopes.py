"""What a pass needs to move an expression into other loops: unused names, and safe bounds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from tkc.ir import build
from tkc.ir.affine import is_nonnegative, simplify_int
from tkc.ir.nodes import Apply, Array, Define, Expr, Index, Kernel, Loop, Statement, leaves
from tkc.ir.primitives import ORDERINGS
from tkc.ir.types import INT, Type
from tkc.ir.walk import (
    all_expressions,
    fresh_name,
    index_names,
    loops_of,
    map_expressions,
    reads_data,
    substitute,
    uses_counter,
)


class Names:
    """Hands out names that nothing in a kernel has."""

    def __init__(self, kernel: Kernel) -> None:
        self.taken = kernel.names
        self.values = set(self.taken)  # of all but indices, which statements may share
        self.taken |= index_names(*all_expressions(kernel.statements))
        self.taken |= {loop.index.name for statement in leaves(kernel.statements) for loop in loops_of(statement)}

    def value(self, stem: str) -> str:
        name = fresh_name(stem, self.taken)
        self.taken.add(name)
        self.values.add(name)
        return name

    def array(self, stem: str, type_: Type, shape: Sequence[Expr]) -> Array:
        return Array(self.value(stem), type_, tuple(shape))

    def like(self, array: Array, stem: str = "") -> Array:
        return self.array(stem or array.name, array.type, array.shape)

    def indices(self, stems: Sequence[str]) -> tuple[Index, ...]:
        """Distinct indices for one statement."""
        chosen: list[str] = []
        for stem in stems:
            chosen.append(fresh_name(stem, self.values.union(chosen)))
        self.taken.update(chosen)
        return tuple(map(Index, chosen))

    def axes(self, array: Array) -> tuple[Index, ...]:
        return self.indices([axis_stem(axis) for axis in range(len(array.shape))])

    def filled(self, array: Array, value: build.Number = 0) -> Define:
        return Define(array, self.axes(array), build.const(value, array.type))

    def blank(self, array: Array) -> Define:
        return Define(array, self.axes(array), build.const(0, array.type), is_blank=True)

    def copy(self, array: Array, source: Array) -> Define:
        axes = self.axes(array)
        return Define(array, axes, build.read(source, axes))


def axis_stem(axis: int) -> str:
    return "ijklmn"[axis % 6]


def unshadowed(statement: Statement) -> Statement:
    """Rename the reducers that rebind an enclosing index."""
    return map_expressions(statement, lambda root: unshadowed_in(root, loops_of(statement)))


def unshadowed_in(root: Expr, loops: Sequence[Loop]) -> Expr:
    return substitute(root, {}, frozenset(loop.index for loop in loops)) if reads_data(root) else root


def bounds_read_data(loop: Loop) -> bool:
    return reads_data(loop.start) or reads_data(loop.stop)


def outer_indices(loop: Loop) -> frozenset[Index]:
    return loop.start.free | loop.stop.free


def is_uniform(loop: Loop) -> bool:
    """Whether the range is known before its statement runs, from the sizes and the counters."""
    return not outer_indices(loop) and not bounds_read_data(loop)


def is_rectangular(loop: Loop) -> bool:
    """Whether the range is known from the sizes alone."""
    return is_uniform(loop) and not uses_counter(loop.start) and not uses_counter(loop.stop)


def is_entered(loop: Loop) -> Expr:
    return build.apply("gt", loop.stop, loop.start)


def length(loop: Loop) -> Expr:
    """Negative for some empty loops."""
    return simplify_int(build.sub(loop.stop, loop.start))


def step_count(loop: Loop, kernel: Kernel) -> Expr:
    if loop.start is build.ZERO and any(loop.stop in array.shape for array in (*kernel.arguments, *kernel.results)):
        return loop.stop
    return simplify_int(build.apply("max", length(loop), 0))


def unclamped(extent: Expr) -> Expr:
    """`e` of `max(e, 0)`, which a written extent need not spell out."""
    is_clamped = isinstance(extent, Apply) and extent.op == "max" and extent.args[1] is build.ZERO
    return extent.children[0] if is_clamped else extent


def guarded(loop: Loop, condition: Expr) -> Loop:
    """The loop, empty and with its bounds unevaluated unless `condition` holds."""
    start = loop.start if not loop.start.children else build.select(condition, loop.start, 0)
    return Loop(loop.index, start, build.select(condition, loop.stop, start if start is loop.start else 0))


def margin(condition: Expr) -> Expr | None:
    """For an integer inequality, the expression that is non-negative exactly where it holds."""
    if not isinstance(condition, Apply) or condition.op not in ORDERINGS or condition.args[0].type != INT:
        return None
    larger, smaller = condition.args if condition.op in ("gt", "ge") else condition.args[::-1]
    return build.sub(build.sub(larger, smaller), int(condition.op in ("lt", "gt")))


@lru_cache(maxsize=1 << 12)
def is_certain(condition: Expr, loops: tuple[Loop, ...], facts: tuple[Expr, ...] = ()) -> bool:
    """Whether `condition` can be proved inside `loops`, given `facts`."""
    if condition is build.TRUE or condition in facts:
        return True
    if isinstance(condition, Apply) and condition.op == "eq" and condition.args[0].type == INT:
        return all(is_certain(build.apply(op, *condition.args), loops, facts) for op in ("ge", "le"))
    parts = build.conjuncts(condition)
    if len(parts) > 1:
        return all(is_certain(part, loops, facts) for part in parts)
    goal = margin(condition)
    return goal is not None and is_nonnegative(goal, loops, facts)
