"""What a kernel knows about its sizes, and what it must therefore test at the call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from tkc.diagnostics import Note, Problem, Span
from tkc.ir import build, walk
from tkc.ir.affine import as_affine, is_nonnegative, is_static, simplify_int
from tkc.ir.counters import hull, in_every_step
from tkc.ir.nodes import Apply, Const, Expr, Index, Loop, Requirement, Size
from tkc.ir.overflow import LARGEST, Magnitudes, Risk
from tkc.ir.printer import format_expr
from tkc.ir.scopes import unclamped
from tkc.ir.types import INT
from tkc.syntax.limits import Budget

_CLAMPS_TRIED = 2  # the outermost ones; those inside were tried for an earlier array


class Extent(NamedTuple):
    """An extent, and the words and the place that name it: axis 0 of `x`."""

    value: Expr
    owner: str
    span: Span


class Sizes:
    def __init__(self, kernel: str, budget: Budget) -> None:
        self.kernel, self._budget = kernel, budget
        self.scalars: set[Expr] = set()  # `int` arguments, which may be negative or huge
        self.known: list[Expr] = []  # never negative; complete before the first proof
        self._requirements: dict[Expr, Requirement] = {}
        self._limits: dict[Expr, Requirement] = {}
        self._tidied: dict[Expr, Expr] = {}
        self._ordered: dict[tuple[Expr, Expr], bool] = {}

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        return *self._requirements.values(), *self._limits.values()

    def require(self, condition: Expr, error: str, message: str, values: Iterable[Expr] = ()) -> None:
        """Inside a loop it must hold in every step."""
        if (condition := in_every_step(condition)) is not build.TRUE:
            highest = tuple(hull(value)[1] for value in values)
            requirement = Requirement(condition, error, f"{self.kernel}: {message}", highest)
            self._requirements.setdefault(condition, requirement)

    def forbid_overflow(self, limits: Iterable[Expr], error: str, what: str) -> None:
        for limit in limits:
            condition = build.apply("lt", simplify_int(limit), LARGEST)
            scalars = [node for node in walk.nodes(limit) if isinstance(node, Size)]
            given = ", ".join(f"{scalar.name} = {{}}" for scalar in scalars)
            message = f"{self.kernel}: {what} is out of range: with {given} it may not fit in 64 bits"
            if condition is not build.TRUE:
                self._limits.setdefault(condition, Requirement(condition, error, message, tuple(scalars)))

    def proves(self, value: Expr, loops: Sequence[Loop] = (), facts: Iterable[Expr] = ()) -> bool:
        """Whether `value >= 0` is certain."""
        return is_nonnegative(value, loops, facts, self.known)

    def at_least(self, a: Expr, b: Expr) -> bool:
        if (a, b) not in self._ordered:
            self._ordered[a, b] = a is b or self.proves(build.sub(a, b))
        return self._ordered[a, b]

    def tidy(self, value: Expr) -> Expr:
        """The normal form of a static integer, without the operands of `min` and `max` that never win."""
        if value not in self._tidied:
            normal = simplify_int(value)
            self._tidied[value] = simplify_int(walk.rewrite(normal, self._decided))
        return self._tidied[value]

    def _decided(self, node: Expr) -> Expr:
        if isinstance(node, Apply) and node.op in ("min", "max") and node.type == INT:
            for a, b in (node.args, node.args[::-1]):
                if self.at_least(a, b):
                    return a if node.op == "max" else b
        return node

    def extent(self, value: Expr, span: Span) -> Expr:
        """`max(value, 0)`, as simple as it can be made."""
        magnitudes = Magnitudes((), self.scalars)
        if magnitudes.risk(value) is Risk.UNKNOWN:
            raise Problem("this extent is too large", span, "no array can have 2**62 entries")
        self.forbid_overflow(magnitudes.to_test(value), "ValueError", f"the extent `{shown(value)}`")
        value = self.tidy(value)
        parts = list(walk.nodes(value))
        self._budget.spend(span, 5 * len(parts))
        for inner in [node for node in parts if unclamped(node) is not node][-_CLAMPS_TRIED:]:
            # `max(max(N - 1, 0) - 1, 0)` is `max(N - 2, 0)`: where the inner clamp acts, both are 0.
            at_zero, without = (walk.replaced(value, {inner: by}) for by in (build.ZERO, unclamped(inner)))
            acts = [build.apply("lt", unclamped(inner), 0)]
            if all(self.proves(build.apply("neg", one), facts=acts) for one in (at_zero, without)):
                value = without
        return self.tidy(build.apply("max", value, 0))

    def equal(self, a: Expr, b: Expr) -> bool:
        return self.at_least(a, b) and self.at_least(b, a)

    def agree(self, first: Extent, second: Extent, reason: str, advice: str) -> None:
        """Refuse two extents that differ, and leave the undecided to the call."""
        if self.equal(first.value, second.value):
            return
        a, b = unclamped(first.value), unclamped(second.value)
        gap = simplify_int(build.sub(a, b))
        if (isinstance(a, Size) and isinstance(b, Size)) or (isinstance(gap, Const) and gap.value):
            message = f"{reason}: {first.owner} has extent `{shown(a)}`, but {second.owner} has `{shown(b)}`"
            raise Problem(message, second.span, advice, [Note(f"the extent is `{shown(a)}` here", first.span)])
        message = f"{reason}: {first.owner} has extent {{}} (`{shown(a)}`), but {second.owner} has {{}} (`{shown(b)}`)"
        self.require(build.apply("eq", first.value, second.value), "ValueError", message, (first.value, second.value))

    def extreme(self, op: str, value: Expr, loops: Mapping[Index, Loop]) -> Expr | None:
        """The `min` or `max` of an affine value over `loops`, outermost first, if none of them is empty."""
        while (form := as_affine(value)) is not None:
            inside = [index for index in form.terms if index in loops]
            if not inside:
                return self.tidy(value)
            loop = loops[max(inside, key=list(loops).index) if inside[1:] else inside[0]]
            if not (is_static(loop.start) and is_static(loop.stop)):
                return None
            slope = form.terms[loop.index]
            ends = [build.mul(slope, end) for end in (loop.start, build.sub(loop.stop, 1))]
            if self.proves(slope) or self.proves(build.apply("neg", slope)):
                ends = [ends[1] if self.proves(slope) == (op == "max") else ends[0]]
            rest = build.sub(value, build.mul(slope, loop.index))
            value = simplify_int(build.add(rest, reduce(lambda a, b: build.apply(op, a, b), ends)))
        return None


def shown(value: Expr) -> str:
    """An expression as a part of a message."""
    small = all(number < 40 for number, _ in enumerate(walk.nodes(value)))
    text = format_expr(value) if small else "..."
    return text if len(text) < 100 else text[:97] + "..."
