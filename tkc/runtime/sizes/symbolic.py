"""The integers that a plan is made with: each remembers how it follows from the call's sizes.

A `Size` behaves as the `int` that it is in this call, and notes whatever is learnt of it. A comparison becomes a
*guard*, unless the class decides it. Any other use, as a hash, an index or a float, *pins* it to this very value. So
the plan is right for all sizes that pass its guards, however its passes are written. The functions below take plain
integers too, and keep a plan from having more guards than it needs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from .polynomials import Integer, Polynomial, Ring, Variable, facts_of

MARK = "\0"  # around the number that stands for a size in a note
MOST_ERROR = 8  # the factor by which an extent may differ from its nominal value


class AtypicalSizes(Exception):
    """The call is to be planned for its own sizes alone."""


class Guards(Ring):
    """What one plan has learnt of its sizes."""

    def __init__(self, is_ragged: bool = False) -> None:
        super().__init__()
        self.is_ragged = is_ragged  # some size is a multiple of no tile
        self.ranges: dict[Polynomial, list[float]] = {}  # in which these must lie
        self.nonzero: dict[Polynomial, None] = {}
        self.sizes: dict[Polynomial, Size] = {}
        self.noted: list[Size] = []
        self.is_closed = False

    def given(self, place: int, value: int, unit: int, nominal: int, low: int, high: int) -> Any:
        """The call's number at this place, which is a multiple of the unit, and lies within the bounds."""
        facts = (number // unit for number in (value, nominal, low + unit - 1, high))
        return self.wrapped(self.multiply(self.variable(Variable("given", place, unit, *facts)), unit))

    def wrapped(self, number: Integer) -> Any:
        if not isinstance(number, Polynomial):
            return number
        if (size := self.sizes.get(number)) is None:
            size = self.sizes[number] = Size(number)
        return size

    def require(self, number: Polynomial, low: float, high: float) -> None:
        self.check_open()
        offset = number.terms.get((), 0)
        bounds = self.ranges.setdefault(self.add(number, offset, -1), [-math.inf, math.inf])
        bounds[:] = max(bounds[0], low - offset), min(bounds[1], high - offset)

    def check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("a size of a finished plan was read as a number; a launch must take it from its table")

    def is_at_least_zero(self, number: Integer) -> bool:
        if not isinstance(number, Polynomial):
            return number >= 0
        if number.value >= 0:
            if not self.is_nonnegative(number):
                self.require(number, 0, math.inf)
        elif number.high >= 0 and not self.is_nonnegative(self.add(-1, number, -1)):
            self.require(number, -math.inf, -1)
        return number.value >= 0

    def is_zero(self, number: Integer) -> bool:
        if not isinstance(number, Polynomial):
            return not number
        if not number.value:
            self.require(number, 0, 0)
        elif not self.is_nonnegative(self.add(number, 1, -1) if number.value > 0 else self.add(-1, number, -1)):
            self.check_open()
            self.nonzero[number] = None
        return not number.value

    def quotient(self, left: Integer, right: Integer) -> Integer:
        if self.is_zero(right):
            raise ZeroDivisionError("integer division by zero")
        if not self.is_at_least_zero(right):
            left, right = self.multiply(left, -1), self.multiply(right, -1)
        return self.divide(left, right)  # type: ignore[no-any-return]

    def remainder(self, left: Integer, right: Integer) -> Integer:
        return self.add(left, self.multiply(self.quotient(left, right), right), -1)  # type: ignore[no-any-return]


def formula_of(number: Any) -> Any:
    """The polynomial of a `Size`. As a key of a dict, it meets only those that are equal throughout the class."""
    return number.formula if type(number) is Size else number


def pinning(plain: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda size, other: plain(int(size), other), lambda size, other: plain(other, int(size))


def arithmetic(
    plain: Callable[[Any, Any], Any], symbolic: Callable[[Guards, Integer, Integer], Integer]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An operator, and its reflection."""

    def forward(size: Size, other: Any) -> Any:
        if type(other) is Size:
            return size.guards.wrapped(symbolic(size.guards, size.formula, other.formula))
        if isinstance(other, int):
            return size.guards.wrapped(symbolic(size.guards, size.formula, int(other)))
        return plain(int(size), other)

    def reflected(size: Size, other: Any) -> Any:
        if isinstance(other, int):
            return size.guards.wrapped(symbolic(size.guards, int(other), size.formula))
        return plain(other, int(size))

    return forward, reflected


def comparison(plain: Callable[[Any, Any], bool], is_below: bool, gap: int) -> Callable[[Size, Any], bool]:
    """Whether a size is below or above another number, by the gap at least."""

    def compare(size: Size, other: Any) -> bool:
        left, guards = size.formula, size.guards
        if type(other) is Size:
            other = other.formula
        elif not isinstance(other, int | float) or (outcome := plain(left.low, other)) == plain(left.high, other):
            return outcome if isinstance(other, int | float) else plain(int(size), other)
        else:
            other = math.ceil(other) if is_below == bool(gap) else math.floor(other)
        difference = guards.add(other, left, -1) if is_below else guards.add(left, other, -1)
        return guards.is_at_least_zero(guards.add(difference, 1, -1) if gap else difference)

    return compare


class Size:
    __slots__ = ("formula", "guards", "is_batch")

    def __init__(self, formula: Polynomial, is_batch: bool = False) -> None:
        """`is_batch` marks the size `...` itself, and is not passed on to what is computed from it."""
        assert isinstance(formula.ring, Guards)
        self.formula, self.guards, self.is_batch = formula, formula.ring, is_batch

    __add__, __radd__ = arithmetic(operator.add, lambda guards, a, b: guards.add(a, b, 1))
    __sub__, __rsub__ = arithmetic(operator.sub, lambda guards, a, b: guards.add(a, b, -1))
    __mul__, __rmul__ = arithmetic(operator.mul, Guards.multiply)
    __floordiv__, __rfloordiv__ = arithmetic(operator.floordiv, Guards.quotient)
    __mod__, __rmod__ = arithmetic(operator.mod, Guards.remainder)
    __lt__, __le__ = comparison(operator.lt, True, 1), comparison(operator.le, True, 0)
    __gt__, __ge__ = comparison(operator.gt, False, 1), comparison(operator.ge, False, 0)
    __truediv__, __rtruediv__ = pinning(operator.truediv)
    __and__, __rand__ = pinning(operator.and_)
    __or__, __ror__ = pinning(operator.or_)
    __xor__, __rxor__ = pinning(operator.xor)
    __lshift__, __rlshift__ = pinning(operator.lshift)
    __rshift__, __rrshift__ = pinning(operator.rshift)
    __pow__, __rpow__ = pinning(operator.pow)

    def __eq__(self, other: object) -> bool:
        if type(other) is Size:
            return other is self or self.guards.is_zero(self.guards.add(self.formula, other.formula, -1))
        if isinstance(other, int):
            is_possible = self.formula.low <= other <= self.formula.high
            return is_possible and self.guards.is_zero(self.guards.add(self.formula, int(other), -1))
        return other is not None and int(self) == other

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return greatest(self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __index__(self) -> int:
        self.guards.require(self.formula, self.formula.value, self.formula.value)
        return self.formula.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __getattr__(self, name: str) -> Any:
        """The methods of an `int`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __format__(self, specification: str) -> str:
        """In a note it stays a mark, which `Evaluation` fills in."""
        if specification:
            return format(int(self), specification)
        self.guards.noted.append(self)
        return f"{MARK}{len(self.guards.noted) - 1}{MARK}"


def is_symbolic(number: Any) -> bool:
    return type(number) is Size


def nominal(number: Any) -> Any:
    """Its value at the class's nominal sizes. Only for estimates: a choice between two ways that are both right."""
    return number.formula.nominal if type(number) is Size else number


def nominal_extent(number: int) -> int:
    """An axis that has points in this call has some at the nominal sizes too."""
    return max(number.formula.nominal, 1) if type(number) is Size else number  # type: ignore[comparison-overlap, attr-defined]


def near_nominal(extent: int) -> int:
    """The difference of two sizes may be nothing like that of the nominal ones, and then no estimate would be sound."""
    if is_symbolic(extent) and not 0 < nominal(extent) <= MOST_ERROR * extent <= MOST_ERROR**2 * nominal(extent):
        raise AtypicalSizes
    return extent


def remainder_of(number: int, divisor: int) -> int:
    """`number % divisor`. That of the nominal sizes would be a matter of chance, so it counts as half the divisor."""
    rest: Any = number % divisor
    if type(rest) is not Size:
        return rest  # type: ignore[no-any-return]
    most = magnitude_of(divisor) - 1
    variable = Variable("max", rest.formula, 0, present(rest), (nominal(divisor) + 1) // 2, 0, most)
    return rest.guards.wrapped(rest.guards.variable(variable))  # type: ignore[no-any-return]


def square_root(number: Any) -> Any:
    """Rounded down, and 0 for a negative number."""
    if type(number) is not Size:
        return math.isqrt(max(number, 0))
    bounds = map(square_root, (number.formula.low, number.formula.high))
    return number.guards.wrapped(number.guards.derived("root", number.formula, 0, *bounds))


def present(number: Any) -> Any:
    """Its value in the call that is being planned, with no guard. Nothing in the plan may depend on that."""
    return number.formula.value if type(number) is Size else number


def magnitude_of(number: Any) -> int:
    """A bound on its absolute value throughout the class."""
    return max(-number.formula.low, number.formula.high) if type(number) is Size else abs(number)


def widest_span(low: int, high: int) -> tuple[int, int]:
    """Plain bounds that hold throughout the class."""
    return facts_of(formula_of(low))[2], facts_of(formula_of(high))[3]


def provably_at_most(left: int, right: int) -> bool:
    """For a special case, whose general case is right too. True only if it holds throughout the class."""
    gap: Any = right - left
    return gap.guards.is_nonnegative(gap.formula) if type(gap) is Size else gap >= 0  # type: ignore[no-any-return]


def surely_at_most(left: int, right: int) -> bool:
    """Likewise, but if it holds at the nominal sizes, a guard decides."""
    return nominal(left) <= nominal(right) and left <= right  # type: ignore[no-any-return]


def surely_equal(left: int, right: int) -> bool:
    """Likewise. Among ragged sizes it would be mere chance, which is worth no plan of its own."""
    gap: Any = right - left
    return not (nominal(gap) or (type(gap) is Size and gap.guards.is_ragged) or gap)


def surely_divides(divisor: int, number: int) -> bool:
    return nominal(divisor) != 0 and not nominal(number) % nominal(divisor) and surely_equal(number % divisor, 0)


def combining(plain: Callable[[int, int], int], symbolic: Callable[[Guards, Integer, Integer], Integer]) -> Any:
    def combine(result: Any, *others: Any) -> Any:
        for other in others:
            if type(result) is Size or type(other) is Size:
                guards = (result if type(result) is Size else other).guards
                result = guards.wrapped(symbolic(guards, formula_of(result), formula_of(other)))
            else:
                result = plain(result, other)
        return result

    return combine


# These need no guard, as `min`, `max` and `math.gcd` would. The last may fall short of the greatest divisor.
least: Callable[..., int] = combining(min, lambda guards, a, b: guards.extreme("min", a, b))
greatest: Callable[..., int] = combining(max, lambda guards, a, b: guards.extreme("max", a, b))
common_divisor: Callable[..., int] = combining(math.gcd, Guards.common_divisor)
# For maxima of maxima, where the search for a proof that one is the greater doubles with each level.
greatest_unproved: Callable[..., int] = combining(max, lambda guards, a, b: guards.extreme("max", a, b, proves=False))
