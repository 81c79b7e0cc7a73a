"""Gives equal values one spelling, so that they become one node, and later passes need to know only that one.

    (m[i] - x[i, j])**2  ->  (x[i, j] - m[i])**2      exp(-(a - b))  ->  exp(b - a)      b * a  ->  a * b, as elsewhere

Precondition: every rule keeps all bits. So a difference is turned round only under a function that cannot tell the sign
of zero, and a sum keeps the side on which a product is fused with it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.arithmetic import compute
from ..graph.nodes import Nest, Node
from ..graph.rewrite import transform


def in_normal_form(nest: Nest) -> Nest:
    return nest._replace(effects=normalised(nest.effects))


def normalised(roots: Sequence[Node]) -> tuple[Node, ...]:
    spellings: dict[tuple[str, frozenset[Node]], Node] = {}

    def first_spelling(node: Node) -> Node:
        return spellings.setdefault((node.op, frozenset(node.args)), node)

    def up_to_sign(node: Node) -> Node:
        """Of a difference, what varies more comes first."""
        node = node.operand if node.op == "neg" else node
        if node.op != "sub":
            return node
        return first_spelling(compute("sub", node.right, node.left) if node.left.free < node.right.free else node)

    def rule(node: Node) -> Node:
        if not node.dtype.startswith("float") or node.is_binder:
            return node
        if node.op == "mul" and node.left is node.right:
            return compute("mul", root := up_to_sign(node.left), root)
        if node.op == "abs":  # a cosine would lose the argument that it shares with a sine
            return compute("abs", up_to_sign(node.operand))
        if node.op == "exp" and node.operand.op == "neg" and (gap := node.operand.operand).op == "sub":
            return compute("exp", compute("sub", gap.right, gap.left))
        return first_spelling(node) if node.op == "mul" else node

    return transform(roots, rule)
