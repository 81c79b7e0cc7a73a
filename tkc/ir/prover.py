"""A small prover of inequalities between integer expressions.

Integers are taken to be unbounded: a caller must not rely on a proof where they may overflow.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tkc.ir import build
from tkc.ir.nodes import Apply, Counter, Expr, Loop, Select
from tkc.ir.polynomials import (
    LARGEST_PRODUCT,
    Polynomial,
    as_polynomial,
    constant,
    minus,
    plus,
    scaled,
    sort_key,
    split,
    times,
    with_value,
)
from tkc.ir.primitives import FOLDING_GUARDS
from tkc.ir.types import BOOL, INT
from tkc.ir.walk import is_static, per_node

_PROOF_STEPS = 200
_MOST_COUNTERS = 1000


def is_nonnegative(
    expr: Expr, loops: Sequence[Loop] = (), facts: Iterable[Expr] = (), extents: Iterable[Expr] = ()
) -> bool:
    """Whether `expr >= 0` is certain inside `loops` (outermost first), given true `facts` and `extents` >= 0."""
    goal = as_polynomial(expr)
    if not any(goal):
        return goal.get((), 0) >= 0
    known = []
    for loop in loops:
        index, start, stop = as_polynomial(loop.index), as_polynomial(loop.start), as_polynomial(loop.stop)
        known += [minus(index, start), minus(stop, index, 1), minus(stop, start, 1)]
    known += [as_polynomial(extent) for extent in extents]
    facts = list(facts)
    known += [bound for fact in facts for bound in _inequalities(fact, True)]
    if _Prover(loops).proves(goal, known):
        return True
    # An integer that differs from its bound lies inside that, as `t` does under `t != 0`.
    gaps = [side for fact in facts for gap in _nonzero(fact, True) for side in (gap, minus({}, gap))]
    tighter = [minus(gap, {}, 1) for gap in gaps if gap in known]
    return bool(tighter) and _Prover(loops).proves(goal, known + tighter)


def _nonzero(fact: Expr, holds: bool) -> list[Polynomial]:
    """Polynomials that are not 0 if `fact` has the value `holds`."""
    match fact:
        case Select(otherwise=build.FALSE) if holds:
            return _nonzero(fact.condition, True) + _nonzero(fact.then, True)
        case Select(then=build.TRUE) if not holds:
            return _nonzero(fact.condition, False) + _nonzero(fact.otherwise, False)
        case Apply(op="not"):
            return _nonzero(fact.args[0], not holds)
        case Apply(op="eq" | "ne", args=(a, b)) if a.type == INT and holds == (fact.op == "ne"):
            return [minus(as_polynomial(a), as_polynomial(b))]
    return []


def _inequalities(fact: Expr, holds: bool) -> list[Polynomial]:
    """Polynomials that are non-negative if `fact` has the value `holds`."""
    if isinstance(fact, Select):
        if holds and fact.otherwise is build.FALSE:
            return _inequalities(fact.condition, True) + _inequalities(fact.then, True)
        if not holds and fact.then is build.TRUE:
            return _inequalities(fact.condition, False) + _inequalities(fact.otherwise, False)
    if not isinstance(fact, Apply):
        return []
    if fact.op == "not":
        return _inequalities(fact.args[0], not holds)
    if len(fact.args) != 2 or fact.args[0].type != INT:
        return []
    a, b = map(as_polynomial, fact.args[::-1] if fact.op in ("lt", "le") else fact.args)
    if fact.op in ("eq", "ne"):
        return [minus(a, b), minus(b, a)] if holds == (fact.op == "eq") else []
    strict = fact.op in ("lt", "gt")
    return [minus(a, b, strict) if holds else minus(b, a, not strict)]


@per_node
def _counter_depth(node: Expr) -> int:
    """Higher for a counter than for all that its bounds use."""
    if isinstance(node, Counter):
        return 1 + max(_counter_depth(node.start), _counter_depth(node.stop))
    return max(map(_counter_depth, node.children), default=0)


class _Prover:
    """Eliminates the innermost atom of the goal by one of its bounds, and so on down to a literal."""

    def __init__(self, loops: Sequence[Loop]) -> None:
        self.depth = {loop.index: depth for depth, loop in enumerate(loops, 1)}
        self.steps = _PROOF_STEPS

    def proves(self, goal: Polynomial, known: list[Polynomial]) -> bool:
        if not any(goal) and goal.get((), 0) >= 0:
            return True
        if any(fact and not any(fact) and fact[()] < 0 for fact in known):
            return True  # this case cannot arise
        self.steps -= 1
        if not any(goal) or self.steps < 0 or len(goal) > LARGEST_PRODUCT:
            return False
        if any(not any(slack := minus(goal, fact)) and slack.get((), 0) >= 0 for fact in known):
            return True
        atom = max((atom for monomial in goal for atom in monomial), key=self.innermost)
        return self.by_bounds(goal, atom, known) or self.by_cases(goal, atom, known)

    def innermost(self, atom: Expr) -> tuple[int, tuple[int, str]]:
        outside = _counter_depth(atom) - _MOST_COUNTERS
        return max((self.depth.get(index, 0) for index in atom.free), default=outside), sort_key(atom)

    def by_bounds(self, goal: Polynomial, atom: Expr, known: list[Polynomial]) -> bool:
        slope, _ = split(goal, atom)
        sign = next((sign for sign in (1, -1) if self.proves(scaled(slope, sign), known)), 0)
        for fact in self.bounds(atom, known) + known:
            scale, _ = split(fact, atom)
            if not scale:
                continue
            others = [other for other in known if other is not fact]
            if scale == slope and self.proves(minus(goal, fact), others):
                return True
            scale = scaled(scale, sign)
            if sign and self.proves(minus(scale, {}, 1), others):
                # The goal is an integer, so scale * goal > -scale is enough.
                left = plus(times(scale, goal), times(slope, fact), -sign)
                was_tried = scale == constant(1) == scaled(slope, sign)
                if not was_tried and self.proves(minus(plus(left, scale), {}, 1), others):
                    return True
        return False

    def by_cases(self, goal: Polynomial, atom: Expr, known: list[Polynomial]) -> bool:
        if isinstance(atom, Select):
            cases = [
                (as_polynomial(atom.then), _inequalities(atom.condition, True)),
                (as_polynomial(atom.otherwise), _inequalities(atom.condition, False)),
            ]
        elif isinstance(atom, Apply) and atom.op in ("min", "max"):
            a, b = map(as_polynomial, atom.args)
            lead = scaled(minus(a, b), 1 if atom.op == "max" else -1)
            cases = [(a, [lead]), (b, [minus({}, lead, 1)])]
        else:
            return False
        return all(
            self.proves(with_value(goal, atom, value), [with_value(fact, atom, value) for fact in known] + given)
            for value, given in cases
        )

    def bounds(self, atom: Expr, known: list[Polynomial]) -> list[Polynomial]:
        """What an operation guarantees of its result, as non-negative polynomials."""
        result: Polynomial = {(atom,): 1}
        if isinstance(atom, Counter):
            return [minus(result, as_polynomial(atom.start)), minus(as_polynomial(atom.stop), result, 1)]
        if not isinstance(atom, Apply):
            return []
        if atom.op == "cast":
            return [result, minus(constant(1), result)] if atom.args[0].type == BOOL else []
        args = [as_polynomial(arg) for arg in atom.args]
        first, last = args[0], args[-1]
        if atom.op in ("min", "max"):
            return [minus(arg, result) if atom.op == "min" else minus(result, arg) for arg in args]
        if atom.op == "clip":
            ordered = self.proves(minus(last, args[1]), known)
            return [minus(last, result), *([minus(result, args[1])] if ordered else [])]
        if atom.op == "relu" or (atom.op == "abs" and is_static(atom)):
            return [result, minus(result, first)]
        if atom.op in ("bitand", "shr"):  # both only drop bits
            whole = [arg for arg in (args if atom.op == "bitand" else [first]) if self.proves(arg, known)]
            return [result, *(minus(arg, result) for arg in whole)] if whole else []
        if atom.op not in ("floordiv", "mod", *FOLDING_GUARDS):
            return []
        if self.proves(minus(last, {}, 1), known):
            remainder = minus(first, times(last, result)) if atom.op == "floordiv" else result
            return [remainder, minus(last, remainder, 1)]
        if atom.op not in FOLDING_GUARDS and self.proves(last, known) and self.proves(first, known):
            return [result, minus(first, result)]
        return []
