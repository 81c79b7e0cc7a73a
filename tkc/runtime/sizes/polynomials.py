"""Polynomials in the sizes of a class, with the bounds that hold throughout it.

A variable is a size, or a quotient, root, minimum or maximum of polynomials. Each polynomial exists once in its `Ring`,
and one without variables is a plain `int`. It knows its value in this call, and at the class's nominal sizes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Monomial = tuple[int, ...]  # the numbers of its variables, sorted
Terms = dict[Monomial, int]

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "quotient": lambda a, b: a // b if b else 0,
    "root": lambda a, _: math.isqrt(max(a, 0)),
    "min": min,
    "max": max,
}


class Variable(NamedTuple):
    op: str  # `given`, whose operands are its place among the call's numbers and its unit; or one of `OPERATIONS`
    left: Any
    right: Any
    value: int
    nominal: int
    low: int
    high: int


class Polynomial:
    __slots__ = ("high", "low", "nominal", "ring", "terms", "value")

    def __init__(self, ring: Ring, terms: Terms) -> None:
        self.ring, self.terms = ring, terms
        self.value = self.nominal = self.low = self.high = 0
        for monomial, factor in terms.items():
            value = nominal = low = high = factor
            for one in map(ring.variables.__getitem__, monomial):
                value, nominal = value * one.value, nominal * one.nominal
                corners = low * one.low, low * one.high, high * one.low, high * one.high
                low, high = min(corners), max(corners)
            self.value += value
            self.nominal += nominal
            self.low += low
            self.high += high


Integer = Polynomial | int


def terms_of(number: Integer) -> Terms:
    return number.terms if isinstance(number, Polynomial) else {(): number} if number else {}


def facts_of(number: Integer) -> tuple[int, int, int, int]:
    """Its value, its nominal value, and its bounds."""
    if isinstance(number, Polynomial):
        return number.value, number.nominal, number.low, number.high
    return number, number, number, number


def without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for variable in divisor:
        if variable not in rest:
            return None
        rest.remove(variable)
    return tuple(rest)


def remembered(method: Callable[..., Any]) -> Callable[..., Any]:
    def recall(ring: Ring, *operands: Integer) -> Any:
        key = method, *operands
        if (found := ring.results.get(key)) is None:
            found = ring.results[key] = method(ring, *operands)
        return found

    return recall


class Ring:
    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.polynomials: dict[frozenset[tuple[Monomial, int]], Polynomial] = {}
        self.results: dict[tuple[Any, ...], Any] = {}

    def polynomial(self, terms: Terms) -> Integer:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        return self.polynomials.get(key) or self.polynomials.setdefault(key, Polynomial(self, terms))

    def variable(self, variable: Variable) -> Integer:
        if variable.low == variable.high:
            return variable.low
        self.variables.append(variable)
        return self.polynomial({(len(self.variables) - 1,): 1})

    def derived(self, op: str, left: Integer, right: Integer, low: int, high: int) -> Integer:
        if (key := (op, left, right)) not in self.results:
            values = map(OPERATIONS[op], facts_of(left)[:2], facts_of(right)[:2])
            self.results[key] = self.variable(Variable(op, left, right, next(values), next(values), low, high))
        return self.results[key]  # type: ignore[no-any-return]

    @remembered
    def add(self, left: Integer, right: Integer, sign: int) -> Integer:
        terms = dict(terms_of(left))
        for monomial, factor in terms_of(right).items():
            terms[monomial] = terms.get(monomial, 0) + sign * factor
        return self.polynomial(terms)

    @remembered
    def multiply(self, left: Integer, right: Integer) -> Integer:
        terms: Terms = {}
        for first, a in terms_of(left).items():
            for second, b in terms_of(right).items():
                monomial = tuple(sorted(first + second))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return self.polynomial(terms)

    @remembered
    def divide(self, left: Integer, right: Integer) -> Integer:
        """Rounds down. The divisor is positive in this call."""
        if left is right:
            return 1
        whole: Terms = {}
        if len(divisor := terms_of(right)) == 1:
            ((monomial, factor),), rest = divisor.items(), {}
            for own, multiple in terms_of(left).items():
                if (others := without(own, monomial)) is not None and (not multiple % factor or not own):
                    whole[others], multiple = divmod(multiple, factor)
                rest[own] = multiple
            common = math.gcd(factor, *(multiple for own, multiple in rest.items() if own or monomial))
            left = self.polynomial({own: multiple // common for own, multiple in rest.items()})
            right = self.polynomial({monomial: factor // common})
        (_, _, low, high), (_, _, least, most) = facts_of(left), facts_of(right)
        corners = [a // b for a in (low, high) for b in (least, most)] if least > 0 else [low, high, -low, -high]
        return self.add(self.polynomial(whole), self.derived("quotient", left, right, min(corners), max(corners)), 1)  # type: ignore[no-any-return]

    def extreme(self, op: str, left: Integer, right: Integer, proves: bool = True) -> Integer:
        """Their `min` or `max`. That is simply one of the two, if the bounds show their order or it `proves` that."""
        for lower, upper in ((left, right), (right, left)):
            gap = self.add(upper, lower, -1)
            if facts_of(gap)[2] >= 0 or (proves and self.is_nonnegative(gap)):
                return lower if op == "min" else upper
        return self.derived(op, left, right, *map(OPERATIONS[op], facts_of(left)[2:], facts_of(right)[2:]))

    @remembered
    def common_divisor(self, left: Integer, right: Integer) -> Integer:
        """One that is sure to divide both, and is not negative."""
        if left is right and facts_of(left)[2] > 0:
            return left
        terms = [*terms_of(left).items(), *terms_of(right).items()]
        shared: Monomial = ()
        for variable in terms[0][0] if terms else ():
            if self.variables[variable].low > 0 and all(
                without(own, (*shared, variable)) is not None for own, _ in terms
            ):
                shared += (variable,)
        return self.polynomial({shared: math.gcd(*map(operator.itemgetter(1), terms))})

    def is_nonnegative(self, number: Integer) -> bool:
        """True only if that is proved for the whole class."""
        value, nominal, low, _ = facts_of(number)
        return low >= 0 or (value >= 0 and nominal >= 0 and self.is_proved(number))

    @remembered
    def is_proved(self, number: Polynomial) -> bool:
        """Writes it as `slope * v + rest` for its newest variable, and tries each bound of `v` in that place."""
        newest = max(monomial[-1] for monomial in number.terms if monomial)
        slope = self.polynomial({own[:-1]: factor for own, factor in number.terms.items() if newest in own})
        rest = self.polynomial({own: factor for own, factor in number.terms.items() if newest not in own})
        is_rising, variable = self.is_nonnegative(slope), self.variables[newest]
        if not is_rising and not self.is_nonnegative(self.multiply(slope, -1)):
            return False

        def holds_at(bound: Integer, scale: Integer = 1) -> bool:
            return self.is_nonnegative(self.add(self.multiply(slope, bound), self.multiply(rest, scale), 1))

        def attempts() -> Iterator[bool]:
            op, left, right = variable[:3]
            if op in ("min", "max"):
                yield (all if is_rising == (op == "min") else any)(map(holds_at, (left, right)))
            if op == "quotient" and facts_of(right)[2] > 0:
                yield holds_at(self.add(left, self.add(right, 1, -1), -1) if is_rising else left, right)
            yield holds_at(variable.low if is_rising else variable.high)

        return any(attempts())
