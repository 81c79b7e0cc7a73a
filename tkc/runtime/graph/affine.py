"""The one analysis of how an integer depends on the axes. Each node is analysed once.

    6 * i + 2 * x[j] + 4      strides {i: 6, j: None}, no constant, divisor 2
    6 * i - 3 * j + 9         strides {i: 6, j: -3}, constant 9, divisor 3

A size counts as the number that it has in this call, which may be symbolic.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..sizes.symbolic import common_divisor, formula_of, greatest, least
from .arithmetic import compute
from .nodes import Axis, Node, constant, graph_nodes, in_order, is_known, size_node

Strides = Mapping[Axis, int | None]  # how far an integer moves with each axis; None where it is not linear in it
MOSTLY_LINEAR = ("min", "max", "abs", "mod", "remainder", "select")
WIDEST_ALIGNMENT = 16
MOST_FORMS = 8


class Affine(NamedTuple):
    strides: Strides
    rough_strides: Strides  # as they are away from the edges, for a clamped or wrapped subscript
    constant: int | None  # the value where all axes are 0, if the integer is made only of axes and known numbers
    divisor: int  # the largest number that is sure to divide it, or 0 if it is 0

    @property
    def is_linear(self) -> bool:
        return None not in self.strides.values()

    @property
    def is_invariant(self) -> bool:
        """Whether it has one value for all points of its axes, as `(i + 3) - i` has."""
        return all(stride == 0 for stride in self.strides.values())

    @property
    def alignment(self) -> int:
        """The largest power of two that is sure to divide it, as far as any access cares."""
        return common_divisor(self.divisor, WIDEST_ALIGNMENT)


def affine(node: Node) -> Affine:
    """The analysis of an integer. Its mappings are shared, and must not be changed."""
    if node.affine is None:
        node.affine = analyse(node)
    return node.affine


def analyse(node: Node) -> Affine:
    if isinstance(node, Axis):
        return Affine({node: 1}, {node: 1}, 0, 1)
    if is_known(node):
        return Affine({}, {}, node.low, abs(node.low))
    if node.op in ("add", "sub"):
        return weighted_sum((affine(node.left), 1), (affine(node.right), 1 if node.op == "add" else -1))
    if node.op == "neg":
        return weighted_sum((affine(node.operand), -1))
    if node.op == "mul" and is_known(node.left):
        return weighted_sum((affine(node.right), node.left.low))
    if node.op == "mul" and is_known(node.right):
        return weighted_sum((affine(node.left), node.right.low))
    return analyse_nonlinear(node)


def weighted_sum(*parts: tuple[Affine, int]) -> Affine:
    strides: dict[Axis, int | None] = {}
    rough: dict[Axis, int | None] = {}
    total: int | None = 0
    for part, weight in parts:
        for sums, own in ((strides, part.strides), (rough, part.rough_strides)):
            for axis, stride in own.items():
                sums[axis] = plus(sums.get(axis, 0), stride, weight)
        total = plus(total, part.constant, weight)
    return Affine(strides, rough, total, common_divisor(0, *(part.divisor * weight for part, weight in parts)))


def plus(total: int | None, term: int | None, weight: int) -> int | None:
    return None if total is None or term is None else total + weight * term


def analyse_nonlinear(node: Node) -> Affine:
    strides: Strides = dict.fromkeys(in_order(node.free))
    rough, divisor = strides, 1
    if node.op in MOSTLY_LINEAR and not node.is_reducer:
        choices = (node.then, node.otherwise) if node.op == "select" else node.args
        moving = max(choices, key=lambda choice: len(choice.free))
        rough = {**dict.fromkeys(strides, 0), **affine(moving).rough_strides}
    if node.op == "mul":
        divisor = affine(node.left).divisor * affine(node.right).divisor
    elif node.op in ("min", "max") and not node.is_reducer:
        divisor = common_divisor(affine(node.left).divisor, affine(node.right).divisor)
    return Affine(strides, rough, None, divisor)


def are_equal(first: Node, second: Node) -> bool:
    """Whether two integers are sure to be equal at every point."""
    gap = weighted_sum((affine(first), 1), (affine(second), -1))
    return gap.is_invariant and gap.constant == 0


def slack_of(condition: Node) -> Node | None:
    """An integer that is linear in its axes, cannot wrap around, and is >= 0 just where the condition holds."""
    if condition.op not in ("lt", "le", "gt", "ge") or condition.left.dtype != "int64":
        return None
    low, high = (condition.left, condition.right) if condition.op in ("lt", "le") else (condition.right, condition.left)
    slack = compute("sub", compute("sub", high, low), int(condition.op in ("lt", "gt")))
    is_plain = all(
        node.op in ("add", "sub", "mul", "neg", "min", "counter", "axis") or is_known(node)
        for node in graph_nodes([slack])
    )
    return slack if is_plain and slack.magnitude < 2**60 and all(affine(slack).strides.values()) else None


def highest_value(node: Node) -> int:
    """Tighter than `node.high` where axes cancel across a `min` or a `max`: for `i - max(0, i - 8)` it is 8."""

    def above(part: Node, sign: int) -> list[Affine]:
        """Linear forms, none of which is ever below `sign * part`."""
        interval = Affine({}, {}, part.high if sign > 0 else -part.low, 1)
        if part.magnitude >= 2**62 or part.is_binder:  # it may wrap around
            return [interval]
        if affine(part).constant is not None:
            return [weighted_sum((affine(part), sign))]
        if part.op == ("min" if sign > 0 else "max"):
            return [*above(part.left, sign), *above(part.right, sign)][:MOST_FORMS]
        if part.op not in ("add", "sub"):
            return [interval]
        pairs = itertools.product(above(part.left, sign), above(part.right, sign if part.op == "add" else -sign))
        return [weighted_sum((left, 1), (right, 1)) for left, right in pairs][:MOST_FORMS]

    def top(form: Affine) -> int:
        return (form.constant or 0) + sum(greatest(stride or 0, 0) * axis.high for axis, stride in form.strides.items())

    return least(node.high, *map(top, above(node, 1)))


def largest_linear_parts(roots: Sequence[Node]) -> list[Affine]:
    """The linear integers below the roots that are not just part of a larger one."""

    def is_linear(node: Node) -> bool:
        return node.dtype == "int64" and affine(node).is_linear

    return [affine(node) for node in graph_nodes(roots, lambda node: not is_linear(node)) if is_linear(node)]


def exact_quotient(node: Node, divisor: int) -> Node:
    """`node // divisor` without a division in the compiled code. `divisor` must divide the node's own divisor."""
    if divisor == 1:
        return node
    if is_known(node):
        quotient = node.low // divisor
        return (
            constant(quotient)
            if node.op == "const" or quotient == 1
            else size_node((node, formula_of(divisor)), quotient)
        )
    if node.op != "mul":
        return compute(node.op, *(exact_quotient(arg, divisor) for arg in node.args))
    share = common_divisor(affine(node.left).divisor, divisor)
    return compute("mul", exact_quotient(node.left, share), exact_quotient(node.right, divisor // share))


class UnrolledOffsets(NamedTuple):
    """The offsets of an access in all its unrolled copies, as one base plus constants."""

    constants: set[int]
    base: tuple[object, ...]  # its terms, by which two bases are compared


def unrolled_offsets(offset: Node, width: int, scale: int = 1) -> UnrolledOffsets | None:
    """Splits an offset into a multiple of `width` and constants, if it can. A size is no constant here."""
    if offset.op == "const":
        return UnrolledOffsets({scale * offset.low}, ())
    if isinstance(offset, Axis) and offset.kind == "unrolled":
        return UnrolledOffsets({scale * number for number in range(offset.extent)}, ())
    if offset.op == "mul" and offset.left.op == "const":
        return unrolled_offsets(offset.right, width, scale * offset.left.low)
    if offset.op == "mul" and offset.right.op == "const":
        return unrolled_offsets(offset.left, width, scale * offset.right.low)
    if offset.op in ("add", "sub"):
        left = unrolled_offsets(offset.left, width, scale)
        right = unrolled_offsets(offset.right, width, scale if offset.op == "add" else -scale)
        if not left or not right:
            return None
        return UnrolledOffsets({a + b for a in left.constants for b in right.constants}, left.base + right.base)
    return UnrolledOffsets({0}, (offset, scale)) if scale * affine(offset).alignment % width == 0 else None


def unit_axis(access: Node) -> Axis | None:
    """The unrolled axis along which a load or a store touches neighbouring elements."""
    strides = affine(access.offset).strides
    return next((axis for axis, stride in strides.items() if stride == 1 and axis.kind == "unrolled"), None)


def fits_32_bits(node: Node) -> bool:
    """Whether 32 bits hold the integer and, if it is a sum, every partial sum."""
    return node.magnitude < 2**31 - 1
