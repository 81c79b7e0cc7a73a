"""How arrays grow with the sizes, and so which are small enough to store."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice, product

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.nodes import (
    Apply,
    Const,
    Define,
    Expr,
    Kernel,
    Loop,
    Read,
    Size,
)
from tkc.ir.scopes import Names, is_rectangular, step_count, unshadowed_in
from tkc.ir.walk import substitute

Monomial = tuple[str, ...]  # a product of sizes

_MOST_MONOMIALS = 256
_FEW = 4


def growth(extent: Expr) -> list[Monomial]:
    """The products of sizes that an extent grows with: `(N - K) // 2 + M * D` gives N and M * D."""
    return _growth(simplify_int(extent))


def _growth(extent: Expr) -> list[Monomial]:
    match extent:
        case Size():
            return [(extent.name,)]
        case Const() | Apply(op="neg"):
            return [()]
        case Apply(op="sub" | "floordiv"):
            return _growth(extent.args[0])
        case Apply(op="mod"):
            return _growth(extent.args[1])
        case Apply(op="mul"):
            return _multiplied(map(_growth, extent.args))
        case Apply(op="min"):
            return min(map(_growth, extent.args), key=lambda monomials: max(map(len, monomials)))
    return list(dict.fromkeys(monomial for child in extent.children for monomial in _growth(child))) or [()]


def _multiplied(factors: Iterable[list[Monomial]]) -> list[Monomial]:
    varying = ([monomial for monomial in factor if monomial] or [()] for factor in factors)
    return list(dict.fromkeys(tuple(sorted(sum(parts, ()))) for parts in islice(product(*varying), _MOST_MONOMIALS)))


def is_storable(shape: Sequence[Expr], kernel: Kernel) -> bool:
    """Whether an array of this shape stays within a constant times an argument, a result, a state or one axis."""
    if sum(not isinstance(extent, Const) for extent in shape) <= 1:
        return True
    given = [*(array.shape for array in (*kernel.arguments, *kernel.results, *kernel.states)), *kernel.stored_shapes]
    if tuple(shape) in given:
        return True
    limits = [Counter(monomial) for other in given for monomial in _multiplied(map(growth, other))]
    return all(
        len(monomial) <= 1 or any(Counter(monomial) <= limit for limit in limits)
        for monomial in _multiplied(map(growth, shape))
    )


def is_within(shape: Sequence[Expr], other: Sequence[Expr]) -> bool:
    """Whether an array of this shape is at most a few times as large as one of the other, whatever the sizes."""
    literals = (math.prod(int(one.value.real) for one in each if isinstance(one, Const)) for each in (shape, other))
    limits = [Counter(monomial) for monomial in _multiplied(map(growth, other))]
    return next(literals) <= _FEW * next(literals) and all(
        any(Counter(monomial) <= limit for limit in limits) for monomial in _multiplied(map(growth, shape))
    )


def tabulated(
    value: Expr, loops: Sequence[Loop], stem: str, kernel: Kernel, names: Names
) -> tuple[Define, Read] | None:
    """The reverse of inlining: an array of `value` at each step of `loops` and its read, if it can be stored."""
    shape = [step_count(loop, kernel) for loop in loops]
    if value.type.is_weak or not all(map(is_rectangular, loops)) or not is_storable(shape, kernel):
        return None
    array = names.array(stem, value.type, shape)
    from_zero = substitute(value, {loop.index: build.add(loop.index, loop.start) for loop in loops})
    definition = Define(array, tuple(loop.index for loop in loops), unshadowed_in(from_zero, loops))
    return definition, build.read(array, (simplify_int(build.sub(loop.index, loop.start)) for loop in loops))
