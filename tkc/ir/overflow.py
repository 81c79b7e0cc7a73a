"""Keeps proofs about integers true in 64 bits.

The prover takes integers to be unbounded. So arithmetic that may overflow is either hidden from it
behind an opaque name, or, if the call can tell, covered by a requirement that it does not.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import reduce

from tkc.ir import build, walk
from tkc.ir.nodes import Apply, Const, Counter, Expr, Loop, Select, Size
from tkc.ir.types import INT

LARGEST = 2**62
_HARMLESS = 2**20  # literals below this cannot push the extents of real arrays past LARGEST
_SUMS, _PRODUCTS = ("add", "sub", "neg", "abs"), ("mul", "mulz", "powi", "abs2", "shl")


class Risk(IntEnum):
    NONE = 0
    TESTABLE = 1  # from `int` arguments or large literals
    UNKNOWN = 2  # from array data


def is_arithmetic(node: Expr) -> bool:
    return isinstance(node, Apply) and node.type == INT and node.op in _SUMS + _PRODUCTS


def _is_power_of_two(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op == "shl" and node.args[0] is build.ONE


class Magnitudes:
    """How large the integers inside some loops can be."""

    def __init__(self, loops: Sequence[Loop], scalars: set[Expr], assumed: Mapping[Expr, int] | None = None) -> None:
        """`assumed` has magnitudes for some of the sizes."""
        self._bounds: dict[Expr, tuple[Expr, ...]] = {loop.index: (loop.start, loop.stop) for loop in loops}
        self._scalars = scalars
        self._estimates: dict[Expr, tuple[int, Risk]] = {
            node: (size, Risk.NONE) for node, size in (assumed or {}).items()
        }
        self._veiled: dict[tuple[Expr, Risk], Expr] = {}
        self._limits: dict[Expr, Expr] = {}

    def _operands(self, node: Expr) -> tuple[Expr, ...]:
        """What bounds the magnitude of `node`: by their product if it is a product, else by their sum."""
        match node:
            case Apply(op="powi", args=(base, Const(value=exponent))):
                return (base,) * min(int(exponent.real), 64)
            case Apply(op="abs2"):
                return node.args * 2
            case Apply(op="shl", args=(value, count)) if value is not build.ONE:
                return value, build.apply("shl", 1, count)
            case Select():
                return node.then, node.otherwise
            case Counter():
                return node.start, node.stop
        return self._bounds.get(node, node.children)

    def _estimate(self, node: Expr) -> tuple[int, Risk]:
        """The magnitude if all sizes are 1, and the risk."""
        if node not in self._estimates:
            size, risk = 1, Risk.TESTABLE if node in self._scalars else Risk.NONE
            if isinstance(node, Const) and node.type == INT:
                size = abs(int(node.value.real))
            elif walk.is_data(node) or node.type.is_float:
                risk = Risk.UNKNOWN
            elif _is_power_of_two(node):
                count, risk = self._estimate(node.children[1])
                size, risk = 1 << min(count, 62), max(risk, Risk.TESTABLE)
            elif node.type == INT and (parts := [self._estimate(operand) for operand in self._operands(node)]):
                sizes, risks = zip(*parts, strict=True)
                multiplies = isinstance(node, Apply) and node.op in _PRODUCTS
                size = min(reduce(lambda a, b: a * b if multiplies else a + b, sizes), LARGEST)
                risk = max(risks)
            if size >= _HARMLESS:
                risk = max(risk, Risk.TESTABLE if size < LARGEST else Risk.UNKNOWN)
            self._estimates[node] = size, risk
        return self._estimates[node]

    def risk(self, node: Expr) -> Risk:
        return self._estimate(node)[1]

    def magnitude(self, node: Expr) -> int:
        return self._estimate(node)[0]

    def has_huge_literals(self, node: Expr) -> bool:
        return self.magnitude(node) >= LARGEST

    def veiled(self, node: Expr, tolerated: Risk) -> Expr:
        """`node`, with each piece of arithmetic that is riskier than `tolerated` replaced by a name."""
        if (node, tolerated) not in self._veiled:
            result = node
            if is_arithmetic(node) and self.risk(node) > tolerated:
                result = Size(f"?{len(self._veiled)}")
            elif isinstance(node, Apply | Select) and not any(child.type.is_float for child in node.children):
                result = walk.with_children(node, [self.veiled(child, tolerated) for child in node.children])
            self._veiled[node, tolerated] = result
        return self._veiled[node, tolerated]

    def to_test(self, *roots: Expr) -> list[Expr]:
        """Expressions of sizes: while they stay below LARGEST, no testable arithmetic in `roots` overflows."""

        def is_testable(node: Expr) -> bool:
            return is_arithmetic(node) and self.risk(node) is Risk.TESTABLE

        def below(node: Expr) -> Sequence[Expr]:
            return node.children[::-1] if isinstance(node, Apply | Select) and not is_testable(node) else ()

        return [self._limit(node) for node in walk.reachable(roots[::-1], below) if is_testable(node)]

    def _limit(self, node: Expr) -> Expr:
        if node not in self._limits:
            limit: Expr = build.ONE
            if isinstance(node, Const) or node in self._scalars:
                limit = build.apply("abs", node)
            elif isinstance(node, Size) and not isinstance(node, Counter):
                limit = node
            elif _is_power_of_two(node):
                limit = build.apply("shl", 1, build.apply("min", self._limit(node.children[1]), 62))
            elif node.type == INT and (operands := self._operands(node)):
                multiplies = isinstance(node, Apply) and node.op in _PRODUCTS
                limit = reduce(build.mul if multiplies else build.add, map(self._limit, operands))
            self._limits[node] = limit
        return self._limits[node]
