"""What a kernel knows about its sizes, and what it must therefore test at the call."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from tkc.diagnostics import Note, Problem, Span
from tkc.ir import build, walk
from tkc.ir.affine import as_affine, is_nonnegative, is_static, simplify_int
from tkc.ir.counters import hull, in_every_step
from tkc.ir.nodes import Apply, Expr, Index, Loop, Requirement, Select, Size
from tkc.ir.overflow import LARGEST, Magnitudes, Risk
from tkc.ir.polynomials import as_polynomial
from tkc.ir.printer import format_expr
from tkc.ir.scopes import unclamped
from tkc.ir.types import INT
from tkc.syntax.limits import Budget
from tkc.syntax.origins import Origins

_CLAMPS_TRIED = 2  # the outermost ones; those inside were tried for an earlier array
_EQUATIONS_USED = 4  # the latest ones
# A comparison of `a` and `b` fails where `sign * (a - b) + offset >= 0`, for one of these.
_FAILURES = {"eq": [(1, -1), (-1, -1)], "ge": [(-1, -1)], "gt": [(-1, 0)], "le": [(1, -1)], "lt": [(1, 0)]}


class Extent(NamedTuple):
    """An extent, and the words and the place that name it: axis 0 of `x`."""

    value: Expr
    owner: str
    span: Span


class Sizes:
    def __init__(self, kernel: str, budget: Budget, origins: Origins) -> None:
        self.kernel, self._budget, self.origins = kernel, budget, origins
        self.scalars: set[Expr] = set()  # `int` arguments, which may be negative or huge
        self.known: list[Expr] = []  # never negative; complete before the first proof
        self._requirements: dict[Expr, Requirement] = {}
        self._limits: dict[Expr, Requirement] = {}
        self._tidied: dict[Expr, Expr] = {}
        self._ordered: dict[tuple[Expr, Expr], bool] = {}

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        return *self._requirements.values(), *self._limits.values()

    def require(self, condition: Expr, error: str, message: str, values: Iterable[Expr] = (), place: str = "") -> None:
        """Inside a loop it must hold in every step. The message ends with the place, or with that of the statement."""
        if (condition := in_every_step(condition)) is not build.TRUE:
            highest = tuple(hull(value)[1] for value in values)
            message = f"{self.kernel}: {message} ({place or self.origins.place()})"
            self._requirements.setdefault(condition, Requirement(condition, error, message, highest))

    def forbid_overflow(self, limits: Iterable[Expr], error: str, what: str) -> None:
        for limit in limits:
            condition = build.apply("lt", simplify_int(limit), LARGEST)
            scalars = [node for node in walk.nodes(limit) if isinstance(node, Size)]
            given = ", ".join(f"{scalar.name} = {{}}" for scalar in scalars)
            message = f"{self.kernel}: {what} is out of range: with {given} it may not fit in 64 bits"
            message += f" ({self.origins.place()})"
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

    def refutes(self, condition: Expr, least: int = 1, given: Sequence[Expr] = ()) -> bool:
        """Whether no call can meet it, as long as each size that an axis binds is at least `least`."""
        if isinstance(condition, Select) and condition.then is build.TRUE:
            return all(self.refutes(part, least, given) for part in (condition.condition, condition.otherwise))
        if isinstance(condition, Select) and condition.otherwise is build.FALSE:
            return any(self.refutes(part, least, given) for part in (condition.condition, condition.then))
        if not isinstance(condition, Apply) or condition.op not in _FAILURES or condition.args[0].type != INT:
            return condition is build.FALSE
        equations = [one for one in self._requirements if isinstance(one, Apply) and one.op == "eq"][-_EQUATIONS_USED:]
        facts = [*self.all_at_least(least, condition, *equations), *given, *equations]
        gap = build.sub(*condition.args)
        terms = dict(as_polynomial(gap))
        if condition.op == "eq" and terms.pop((), 0) % (math.gcd(*terms.values()) or 1):  # as `2 * N` and `2 * M + 1`
            return True
        gaps = (build.add(build.mul(sign, gap), offset) for sign, offset in _FAILURES[condition.op])
        return any(self.proves(one, facts=facts) for one in gaps)

    def all_at_least(self, least: int, *roots: Expr) -> list[Expr]:
        """That assumption, for the sizes in `roots` that an axis binds."""
        sizes = (node for node in walk.nodes(*roots) if isinstance(node, Size) and node in self.known)
        return [build.apply("ge", size, least) for size in sizes]

    def differ(self, a: Expr, b: Expr, least: int = 1) -> bool:
        """Whether two extents can be equal only if they are 0, or if a size is below `least`."""
        a, b = unclamped(a), unclamped(b)
        return self.refutes(build.apply("eq", a, b), least, [build.apply("ge", extent, 1) for extent in (a, b)])

    def agree(self, first: Extent, second: Extent, reason: str, advice: str) -> None:
        """Refuse two extents that differ, and leave the undecided to the call."""
        if self.equal(first.value, second.value):
            return
        a, b = unclamped(first.value), unclamped(second.value)
        message = f"{reason}: {first.owner} has extent `{shown(a)}`, but {second.owner} has `{shown(b)}`"
        notes = [Note(f"the extent is `{shown(a)}` here", first.span)]
        if (isinstance(a, Size) and isinstance(b, Size)) or self.differ(a, b):
            raise Problem(message, second.span, advice, notes)
        if self.differ(a, b, least=2):
            problem = Problem(f"{message}, so a call fails unless a size is 1", second.span, advice, notes)
            self.origins.report.add(problem, "warning")
        message = f"{reason}: {first.owner} has extent {{}} (`{shown(a)}`), but {second.owner} has {{}} (`{shown(b)}`)"
        values = first.value, second.value
        self.require(build.apply("eq", *values), "ValueError", message, values, self.origins.place(second.span))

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
