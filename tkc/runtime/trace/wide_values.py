"""Carries the extra digits of a running sum from its loads to its store, through sums, differences and choices."""

from __future__ import annotations

from functools import partial

from ..graph.arithmetic import compute
from ..graph.nodes import Node
from ..graph.wide_sums import WideSum, as_wide, narrowed, wide_add, wide_scaled


def is_switch(factor: Node) -> bool:
    return factor.op == "cast" and factor.operand.dtype == "bool"


class WideValues:
    def __init__(self) -> None:
        self.known: dict[Node, WideSum | None] = {}

    def narrowed(self, parts: WideSum) -> Node:
        self.known[node := narrowed(parts)] = parts
        return node

    def widened(self, node: Node) -> WideSum:
        return self.parts(node) or as_wide(node, node.dtype)

    def parts(self, node: Node) -> WideSum | None:
        """None for a value that has no extra digits."""
        if node not in self.known:
            self.known[node] = self.carried(node)
        return self.known[node]

    def carried(self, node: Node) -> WideSum | None:
        op = node.op
        if op == "neg" and (parts := self.parts(node.operand)):
            return tuple(map(partial(compute, op), parts))
        if op in ("add", "sub") and any(map(self.parts, node.args)):
            return wide_add(
                self.widened(node.left), self.widened(node.right if op == "add" else compute("neg", node.right))
            )
        if op == "select" and (self.parts(node.then) or self.parts(node.otherwise)):
            return tuple(
                map(partial(compute, op, node.condition), self.widened(node.then), self.widened(node.otherwise))
            )
        for value, factor in (node.args, node.args[::-1]) if op in ("mul", "mulz") else ():
            if is_switch(factor) and (parts := self.parts(value)):
                return wide_scaled(op, parts, factor)
        return self.parts(node.operand) if op == "rounded" else None
