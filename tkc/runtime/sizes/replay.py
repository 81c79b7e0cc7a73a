"""Turns a plan's guards and sizes into a short function of another call's numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .polynomials import OPERATIONS, Integer, Monomial, Polynomial, facts_of
from .symbolic import Guards, formula_of

Replay = Callable[[Sequence[int]], list[int] | None]


class Writer:
    """Writes a line for each variable and product, where it is first needed."""

    def __init__(self, guards: Guards) -> None:
        self.variables, self.lines = guards.variables, list[str]()
        self.names: dict[Monomial, str] = {}

    def product(self, monomial: Monomial) -> str:
        if monomial not in self.names:
            if len(monomial) > 1:
                text = f"{self.product(monomial[:-1])} * {self.product(monomial[-1:])}"
            else:
                text = self.variable(*self.variables[monomial[0]][:3])
            self.names[monomial] = f"v{len(self.names)}"
            self.lines.append(f"{self.names[monomial]} = {text}")
        return self.names[monomial]

    def variable(self, op: str, left: Any, right: Any) -> str:
        if op == "given":
            return f"numbers[{left}]" + f" // {right}" * (right > 1)
        if op == "quotient" and facts_of(right)[2] > 0:
            return f"({self.sum(left)}) // ({self.sum(right)})"
        return f"{op}({self.sum(left)}, {self.sum(right)})"

    def sum(self, number: Integer) -> str:
        if not isinstance(number, Polynomial):
            return str(number)
        return " + ".join(
            f"{factor} * " * (factor != 1) + self.product(monomial) if monomial else str(factor)
            for monomial, factor in number.terms.items()
        )

    def guard(self, number: Polynomial, low: float, high: float) -> None:
        test = f"{low} <= " * (low > -math.inf) + self.sum(number) + f" <= {high}" * (high < math.inf)
        self.lines.append(f"if not {test}: return None")


def replay_of(guards: Guards, sizes: Sequence[int]) -> Replay:
    """A function that gives the values of the sizes, or None if a guard fails. Its text holds only integers."""
    writer = Writer(guards)
    for number, (low, high) in sorted(guards.ranges.items(), key=lambda item: item[1][0] != item[1][1]):
        writer.guard(number, low, high)
    for number in guards.nonzero:
        writer.lines.append(f"if not {writer.sum(number)}: return None")
    results = ", ".join([writer.sum(formula_of(size)) for size in sizes])
    namespace: dict[str, Any] = dict(OPERATIONS)
    exec("\n ".join(["def replay(numbers):", *writer.lines, f"return [{results}]"]), namespace)
    return namespace.pop("replay")  # type: ignore[no-any-return]


def evaluator_of(guards: Guards, numbers: Sequence[int]) -> Callable[[Any], Any]:
    """Gives the value that any size has for these numbers."""
    values: list[int] = []

    def value_of(number: Any) -> Any:
        if not isinstance(formula := formula_of(number), Polynomial):
            return number
        return sum(factor * math.prod(map(values.__getitem__, own)) for own, factor in formula.terms.items())

    for op, left, right, *_ in guards.variables:
        values.append(numbers[left] // right if op == "given" else OPERATIONS[op](value_of(left), value_of(right)))
    return value_of
