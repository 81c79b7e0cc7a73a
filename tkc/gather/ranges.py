"""The index algebra of gathering: linear forms, the range of a subscript, and inequalities as loop bounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import partial

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.build import add, apply, mul, sub
from tkc.ir.nodes import Apply, Const, Expr, Index, Kernel, Loop, Size
from tkc.ir.overflow import Magnitudes, Risk, is_arithmetic
from tkc.ir.scopes import is_certain, outer_indices
from tkc.ir.walk import nodes, reads_data

# Gives the sign of a size-valued expression, or 0 if it is not known to have one.
SignOf = Callable[[Expr], int]


@dataclass(frozen=True)
class Prover:
    """Proves only what also holds in 64 bits, whatever the `int` arguments `scalars` are."""

    scalars: set[Expr]

    @staticmethod
    def of(kernel: Kernel) -> Prover:
        return Prover({Size(array.name) for array in kernel.arguments if not array.shape})

    def may_overflow(self, value: Expr, loops: Sequence[Loop]) -> bool:
        """Even in a call that meets the kernel's requirements."""
        magnitudes = Magnitudes(loops, self.scalars)
        return any(is_arithmetic(node) and magnitudes.has_huge_literals(node) for node in nodes(value))

    def proves(self, condition: Expr, loops: Sequence[Loop], facts: Sequence[Expr] = ()) -> bool:
        veiled = partial(Magnitudes(loops, self.scalars).veiled, tolerated=Risk.NONE)
        ranges = tuple(Loop(loop.index, veiled(loop.start), veiled(loop.stop)) for loop in loops)
        return is_certain(veiled(condition), ranges, tuple(map(veiled, facts)))


def literal_sign(value: Expr) -> int:
    if not isinstance(value, Const) or value.value == 0:
        return 0
    return 1 if value.value.real > 0 else -1


def linear_parts(value: Expr, unknown: Set[Index]) -> dict[Expr, Expr]:
    """The terms of a sum that depend on `unknown`, each with a coefficient that is made of sizes."""
    parts: dict[Expr, Expr] = {}
    pending: list[tuple[Expr, Expr]] = [(simplify_int(value), build.ONE)]
    while pending:
        node, scale = pending.pop()
        match node:
            case _ if not node.free & unknown:
                pass
            case Apply(op="add", args=(a, b)):
                pending += [(b, scale), (a, scale)]
            case Apply(op="sub", args=(a, b)):
                pending += [(b, apply("neg", scale)), (a, scale)]
            case Apply(op="neg", args=(a,)):
                pending.append((a, apply("neg", scale)))
            case Apply(op="mul", args=(a, b)) if _is_size(a) or _is_size(b):
                pending.append((b, mul(scale, a)) if _is_size(a) else (a, mul(scale, b)))
            case _:
                parts[node] = simplify_int(add(parts.get(node, build.ZERO), scale))
    return parts


def _is_size(value: Expr) -> bool:
    return not value.free and not reads_data(value)


def without(value: Expr, part: Expr, coefficient: Expr) -> Expr:
    return simplify_int(sub(value, mul(coefficient, part)))


def is_division(part: Expr, *ops: str) -> bool:
    """Whether `part` is one of `ops` with a size-valued right operand."""
    return isinstance(part, Apply) and part.op in ops and _is_size(part.args[1])


def extremes(value: Expr, loops: Sequence[Loop]) -> tuple[Expr, Expr] | None:
    """Sizes that enclose an affine `value` at every step of `loops`."""
    low, high = _extreme(value, loops, -1), _extreme(value, loops, 1)
    return (low, high) if low and high else None


def _extreme(value: Expr, loops: Sequence[Loop], direction: int) -> Expr | None:
    for loop in reversed(loops):
        parts = linear_parts(value, {loop.index})
        if not parts:
            continue
        if list(parts) != [loop.index]:
            return None
        slope = parts[loop.index]
        first, last = mul(slope, loop.start), mul(slope, sub(loop.stop, 1))
        if literal_sign(slope):
            end = last if literal_sign(slope) == direction else first
        else:
            end = apply("max" if direction > 0 else "min", first, last)
        value = add(without(value, loop.index, slope), end)
    return simplify_int(value) if _is_size(value) else None


def separated(margin: Expr, unknown: Set[Index]) -> list[Expr]:
    """Margins that are all non-negative where `margin` is: `min(a, b) - c` gives `a - c` and `b - c`."""
    for part, slope in linear_parts(margin, unknown).items():
        if isinstance(part, Apply) and (part.op, literal_sign(slope)) in (("min", 1), ("max", -1)):
            rest = without(margin, part, slope)
            return [one for operand in part.args for one in separated(add(rest, mul(slope, operand)), unknown)]
    return [simplify_int(margin)]


def narrowed(
    loops: Sequence[Loop], margin: Expr, outer: tuple[Loop, ...], sign_of: SignOf, prover: Prover
) -> list[Loop] | None:
    """`loops`, inside `outer`, with only the steps where `margin >= 0`; None if bounds cannot say that."""
    depth = max((n for n, loop in enumerate(loops) if loop.index in margin.free), default=None)
    if depth is None or reads_data(margin) or not (solved := _limit(margin, loops[depth].index, sign_of)):
        return None
    loop, enclosing, (is_lower, limit) = loops[depth], (*outer, *loops[:depth]), solved
    if is_lower:
        loop = Loop(loop.index, _tighter("max", loop.start, limit, enclosing, prover), loop.stop)
    else:
        loop = Loop(loop.index, loop.start, _tighter("min", loop.stop, simplify_int(add(limit, 1)), enclosing, prover))
    return [*loops[:depth], loop, *loops[depth + 1 :]]


def _limit(margin: Expr, index: Index, sign_of: SignOf) -> tuple[bool, Expr] | None:
    """The lowest (True) or the highest value of `index` for which `margin >= 0`."""
    parts = linear_parts(margin, {index})
    if len(parts) != 1:
        return None
    ((part, slope),) = parts.items()
    if not (part is index or is_division(part, "floordiv")) or not (sign := sign_of(slope)):
        return None
    quotient = apply("floordiv", without(margin, part, slope), simplify_int(mul(sign, slope)))
    limit = simplify_int(mul(-sign, quotient))  # sign * part >= sign * limit
    if part is index:
        return sign > 0, limit
    dividend, divisor = part.children
    if sign_of(divisor) <= 0:
        return None
    above, below = sub(dividend, mul(divisor, limit)), sub(sub(mul(divisor, add(limit, 1)), 1), dividend)
    return _limit(above if sign > 0 else below, index, sign_of)


def _tighter(op: str, old: Expr, new: Expr, loops: tuple[Loop, ...], prover: Prover) -> Expr:
    for kept, other in ((old, new), (new, old)):
        if prover.proves(apply("ge" if op == "max" else "le", kept, other), loops):
            return kept
    return simplify_int(apply(op, old, new))


def has_dependents(index: Index, loops: Sequence[Loop]) -> bool:
    return any(index in outer_indices(loop) for loop in loops)
