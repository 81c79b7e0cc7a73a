"""How an integer depends on the axes."""

from __future__ import annotations

import math

from .nodes import Axis, Node, in_order, is_known


def strides_of(node: Node, roughly: bool = False) -> dict[Axis, int | None]:
    """How far an integer moves with each axis: None where it is not linear in it.

    `roughly` looks through what is linear for the most part, such as a clamped or wrapped subscript.
    """
    if isinstance(node, Axis):
        return {node: 1}
    if not node.free:
        return {}
    if node.op in ("add", "sub"):
        parts = [
            (strides_of(node.args[0], roughly), 1),
            (strides_of(node.args[1], roughly), 1 if node.op == "add" else -1),
        ]
    elif node.op == "neg":
        parts = [(strides_of(node.args[0], roughly), -1)]
    elif node.op == "mul" and any(map(is_known, node.args)):
        factor, other = node.args if is_known(node.args[0]) else node.args[::-1]
        parts = [(strides_of(other, roughly), factor.low)]
    elif roughly and node.op in ("min", "max", "abs", "mod", "remainder", "select") and not node.is_reducer:
        moving = max(node.args[node.op == "select" :], key=lambda arg: len(arg.free))
        return dict.fromkeys(in_order(node.free), 0) | strides_of(moving, roughly)
    else:
        return dict.fromkeys(in_order(node.free))
    total: dict[Axis, int | None] = {}
    for strides, scale in parts:
        for axis, stride in strides.items():
            before = total.get(axis, 0)
            total[axis] = None if stride is None or before is None else before + stride * scale
    return total


def multiple_of(node: Node) -> int:
    """The largest power of two, up to 16, that is sure to divide an integer."""
    if is_known(node):
        return math.gcd(node.low, 16)
    if node.op == "mul":
        return min(multiple_of(node.args[0]) * multiple_of(node.args[1]), 16)
    is_sum_or_choice = node.op in ("add", "sub", "neg", "min", "max") and not node.is_reducer
    return min(map(multiple_of, node.args)) if is_sum_or_choice else 1


def spread_of(offset: Node, width: int, scale: int = 1) -> tuple[set[int], tuple[object, ...]] | None:
    """An offset as the constants that its unrolled copies add to a multiple of `width`, and that multiple's terms."""
    if offset.op == "const":
        return {scale * offset.low}, ()
    if isinstance(offset, Axis) and offset.kind == "unrolled":
        return {scale * number for number in range(offset.extent)}, ()
    if offset.op == "mul" and any(arg.op == "const" for arg in offset.args):
        factor, other = offset.args if offset.args[0].op == "const" else offset.args[::-1]
        return spread_of(other, width, scale * factor.low)
    if offset.op in ("add", "sub"):
        first = spread_of(offset.args[0], width, scale)
        second = spread_of(offset.args[1], width, scale if offset.op == "add" else -scale)
        return first and second and ({a + b for a in first[0] for b in second[0]}, first[1] + second[1])
    return ({0}, (offset, scale)) if scale * multiple_of(offset) % width == 0 else None
