"""Solves an update's subscripts for its loops: which of its steps reach a given entry.

    2 * i + k == n, for k in 0:K            k = n % 2 + 2 * turn,  i = n // 2 - turn

Precondition: the integers do not overflow, which fallback.py sees to. The range of each eliminated loop stays as a
constraint, and an equation that cannot be solved stays as a test.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tkc.gather.ranges import (
    Prover,
    extremes,
    has_dependents,
    is_division,
    linear_parts,
    literal_sign,
    without,
)
from tkc.ir import build
from tkc.ir.affine import exact_quotient, simplify_int
from tkc.ir.build import add, apply, mul, sub
from tkc.ir.nodes import Apply, Const, Expr, Index, Loop, Update
from tkc.ir.scopes import is_certain, is_rectangular, length, outer_indices
from tkc.ir.storage import growth
from tkc.ir.walk import fresh_name, nodes, reads_data, substitute

_LONG = 64  # a literal range of this many steps counts as large


@dataclass(frozen=True)
class Target:
    """The entry that is gathered, and what is known of the update."""

    loops: tuple[Loop, ...]  # one for each axis, over indices that the update does not use
    scales: tuple[Expr, ...]  # for each axis, an extent that grows as its large index does
    outputs_first: bool  # of two ranges that may both be large, the outer one is
    prover: Prover
    leading: Sequence[int] = ()  # the axes to solve first


@dataclass(frozen=True)
class Constraint:
    """A condition on the remaining steps. A `tight` one must become a loop bound, or the cost grows."""

    condition: Expr
    depth: int = -1  # of the loop whose range it was: data in it is read after the outer loops' are met
    tight: bool = False


class Solver:
    """Trades loops for equations, one axis at a time.

    If `optimistic`, size-valued strides and divisors are taken to be positive, which is noted in `assumed`.
    """

    def __init__(self, update: Update, target: Target, optimistic: bool) -> None:
        self.target, self.optimistic = target, optimistic
        self.loops = list(update.loops)
        self.depths = {loop.index: depth for depth, loop in enumerate(update.loops)}
        self.taken = {loop.index.name for loop in update.loops}
        self.values: dict[Index, Expr] = {}
        self.constraints: list[Constraint] = []
        self.assumed: list[Expr] = []
        self.unsolved: list[Expr] = []  # equations that each remaining step has to test
        self.replaced: dict[int, Index] = {}  # by axis
        self.divisions: list[tuple[Expr, Expr]] = []  # split into a quotient and a remainder
        self.axis = 0

        subscripts = update.subscripts
        ease = [
            (n not in target.leading, len(one.free), not isinstance(one, Index)) for n, one in enumerate(subscripts)
        ]
        for self.axis in sorted(range(len(subscripts)), key=ease.__getitem__):
            subscript, entry = simplify_int(self.resolved(subscripts[self.axis])), target.loops[self.axis].index
            if not subscript.free & self.unknown and not reads_data(subscript):
                self.require(apply("eq", entry, subscript))
            elif reads_data(subscript) or not self.solve(sub(subscript, entry)):
                self.unsolved.append(apply("eq", entry, subscript))

    @property
    def unknown(self) -> set[Index]:
        return {loop.index for loop in self.loops}

    def loop(self, index: Expr) -> Loop:
        return next(loop for loop in self.loops if loop.index is index)

    def resolved(self, value: Expr) -> Expr:
        """The value in terms of the entry and the remaining loops."""
        return simplify_int(substitute(value, self.values)) if value.free & self.values.keys() else value

    def name_axis(self, index: Index) -> None:
        if index in self.depths:
            self.replaced.setdefault(self.axis, index)

    def tidied(self, value: Expr) -> Expr:
        """The value in normal form, and with a quotient and its remainder put together again."""
        value = simplify_int(value)
        for dividend, divisor in self.divisions:
            remainder, quotient = (simplify_int(apply(op, dividend, divisor)) for op in ("mod", "floordiv"))
            if value.free >= remainder.free and (scale := linear_parts(value, remainder.free).get(remainder)):
                spelled = mul(scale, sub(dividend, mul(divisor, quotient)))
                value = min(value, simplify_int(add(without(value, remainder, scale), spelled)), key=_divisions_in)
        return value

    def require(self, condition: Expr) -> None:
        self.constraints += map(Constraint, build.conjuncts(condition))

    def sign_of(self, size: Expr) -> int:
        if isinstance(size, Const):
            return literal_sign(size)
        sign = -1 if isinstance(size, Apply) and size.op == "neg" else 1
        positive = apply("gt", simplify_int(mul(sign, size)), 0)
        if not is_certain(positive, self.target.loops):
            if not self.optimistic:
                return 0
            self.assumed.append(positive)
        return sign

    def new_loop(self, stem: str, start: Expr, stop: Expr) -> Expr:
        """The index of a new outermost loop over sizes, or `start` if that is its only step."""
        if simplify_int(sub(stop, start)) is build.ONE:
            return start
        index = Index(fresh_name(stem, self.taken))
        self.taken.add(index.name)
        self.loops.insert(0, Loop(index, simplify_int(start), simplify_int(stop)))
        return index

    def eliminate(self, index: Index, value: Expr, tight: bool = False) -> None:
        loop, at = self.loop(index), {index: simplify_int(value)}
        self.values = {**{old: substitute(known, at) for old, known in self.values.items()}, **at}
        self.loops = [
            Loop(other.index, self.resolved(other.start), self.resolved(other.stop))
            for other in self.loops
            if other is not loop
        ]
        self.constraints += [
            Constraint(apply(op, at[index], bound), self.depths.get(index, -1), tight or bool(outer_indices(loop)))
            for op, bound in (("ge", loop.start), ("lt", loop.stop))
        ]

    def size_rank(self, index: Index) -> tuple[bool, int]:
        """Higher for an index that is more likely to run along the axis than across a window."""
        steps = length(self.loop(index))
        along = {size for monomial in growth(self.target.scales[self.axis]) for size in monomial}
        shares = not steps.free and any(along.intersection(monomial) for monomial in growth(steps))
        return shares, min(int(steps.value.real), _LONG) if isinstance(steps, Const) else _LONG

    def candidates(self, parts: dict[Expr, Expr]) -> list[tuple[Expr, Index]]:
        """The parts that may be solved for, with their largest index; the best first."""
        used = [loop.index for loop in self.loops if any(loop.index in part.free for part in parts)]
        order = [index for index in self.depths if index in used] or used  # the update's own, before any new ones
        found = []
        for part in parts:
            indices = [index for index in order if index in part.free]
            if indices and not any(other.free.intersection(indices) for other in parts if other is not part):
                found.append((part, max(indices, key=self.size_rank)))
        found.sort(key=lambda pair: order.index(pair[1]))
        return sorted(found, key=lambda pair: self.size_rank(pair[1]), reverse=True)

    def solve(self, zero: Expr) -> bool:
        """Restrict the loops to where `zero` is 0. If that fails, the equation remains to be tested."""
        parts = linear_parts(zero, self.unknown)
        candidates = self.candidates(parts)
        for part, index in candidates:
            slope = parts[part]
            rest = without(zero, part, slope)
            if part is index and self.may_depend_on(index, rest):
                rivals = sum(self.size_rank(other) == (True, _LONG) for _, other in candidates)
                self.name_axis(index)
                return self.solve_index(index, slope, rest, tight=rivals > 1 and not self.target.outputs_first)
            if is_division(part, "floordiv", "mod", "wrap"):
                assert isinstance(part, Apply)
                if not (sign := self.sign_of(slope)) or self.sign_of(part.args[1]) <= 0:
                    return False
                value = self.quotient(mul(-sign, rest), mul(sign, slope))
                return self.solve_floor(part, value) if part.op == "floordiv" else self.solve_modulo(part, value)
            if part is not index:
                return False
        return False

    def may_depend_on(self, index: Index, value: Expr) -> bool:
        """Whether the loops whose bounds use `index` are all inside those that `value` uses."""
        first = next((n for n, loop in enumerate(self.loops) if index in outer_indices(loop)), len(self.loops))
        return not any(loop.index in value.free for loop in self.loops[first:])

    def quotient(self, dividend: Expr, divisor: Expr) -> Expr:
        dividend, divisor = simplify_int(dividend), simplify_int(divisor)
        if divisor is not build.ONE:
            self.require(apply("eq", simplify_int(apply("mod", dividend, divisor)), 0))
        return apply("floordiv", dividend, divisor)

    def solve_index(self, index: Index, slope: Expr, rest: Expr, tight: bool) -> bool:
        """Solves `slope * index + rest == 0` for the index."""
        sign, loop = self.sign_of(slope), self.loop(index)
        if not sign:
            if not is_rectangular(loop):
                return False
            is_flat = apply("eq", slope, 0)  # then every step of the loop reaches the same entry
            step = self.new_loop("step", build.ZERO, build.select(is_flat, length(loop), 1))
            value = build.select(is_flat, add(loop.start, step), apply("floordiv", apply("neg", rest), slope))
            self.require(apply("eq", add(mul(slope, value), rest), 0))
            self.eliminate(index, value)
            return True
        stride, goal = simplify_int(mul(sign, slope)), simplify_int(mul(-sign, rest))  # stride * index is goal
        parts = linear_parts(goal, self.unknown)
        offset = next((part for part in parts if self.is_free_offset(part, parts)), None)
        if stride is build.ONE or not isinstance(offset, Index):
            self.eliminate(index, self.quotient(goal, stride), tight and stride is build.ONE)
            return True
        # Only every `stride`-th offset in the window reaches this entry.
        direction, start = parts[offset], self.loop(offset).start
        first = simplify_int(sub(mul(apply("neg", direction), without(goal, offset, direction)), start))
        self.divisions.append((first, stride))
        turn = self.step_by(offset, apply("mod", first, stride), stride)
        self.eliminate(index, mul(direction, sub(turn, apply("floordiv", first, stride))))
        return True

    def is_free_offset(self, part: Expr, parts: dict[Expr, Expr]) -> bool:
        """Whether `part` is an index with unit slope and a range of sizes, that nothing else depends on."""
        return (
            isinstance(part, Index)
            and (build.is_const(parts[part], 1) or build.is_const(parts[part], -1))
            and is_rectangular(self.loop(part))
            and not has_dependents(part, self.loops)
            and not any(part in other.free for other in parts if other is not part)
        )

    def step_by(self, index: Index, remainder: Expr, period: Expr) -> Expr:
        """Keep the steps `remainder + period * turn` of a loop, and give `turn`."""
        loop = self.loop(index)
        once = is_certain(apply("le", length(loop), period), self.target.loops, tuple(self.assumed))
        turns = build.ONE if once else add(apply("floordiv", sub(length(loop), 1), period), 1)
        turn = self.new_loop(f"{index.name}_turn", build.ZERO, turns)
        self.eliminate(index, add(add(loop.start, remainder), mul(period, turn)))
        return turn

    def solve_floor(self, part: Apply, value: Expr) -> bool:
        dividend, divisor = part.args
        width = divisor
        if not isinstance(divisor, Const) and dividend in self.unknown:
            loop = self.loop(dividend)
            width = apply("min", divisor, loop.stop) if is_rectangular(loop) and loop.start is build.ZERO else divisor
        return self.solve_with_loop("offset", build.ZERO, width, sub(dividend, mul(divisor, value)), build.ONE)

    def solve_modulo(self, part: Apply, value: Expr) -> bool:
        dividend, period = part.args
        self.require(build.within(simplify_int(value), 0, period))
        zero = sub(dividend, value)
        parts = linear_parts(zero, self.unknown)
        inner = self.candidates(linear_parts(dividend, self.unknown))
        index = inner[0][0] if inner else None
        if isinstance(index, Index) and index in parts and self.is_free_offset(index, parts):
            first = sub(mul(apply("neg", parts[index]), without(zero, index, parts[index])), self.loop(index).start)
            self.name_axis(index)
            for term, scale in linear_parts(first, first.free).items():
                first = first if exact_quotient(scale, period) is None else without(first, term, scale)
            is_entry = simplify_int(first) is simplify_int(value)
            self.step_by(index, value if is_entry else apply(part.op, simplify_int(first), period), period)
            return True
        if not (ends := extremes(dividend, [*self.target.loops, *self.loops])):
            return False
        low, high = (apply("floordiv", end, period) for end in ends)
        return self.solve_with_loop("turn", low, add(high, 1), zero, period)

    def solve_with_loop(self, stem: str, start: Expr, stop: Expr, value: Expr, scale: Expr) -> bool:
        """Solves for `value` being `scale` times some step of a new loop over `start:stop`."""
        zero = simplify_int(sub(value, mul(scale, self.new_loop(stem, start, stop))))
        if not self.solve(zero):
            self.unsolved.append(apply("eq", zero, 0))
        return True


def _divisions_in(value: Expr) -> int:
    return sum(is_division(node, "floordiv", "mod") for node in nodes(value))
