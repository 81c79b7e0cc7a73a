"""Lets the gradients read a result in half precision, where they would else run the whole kernel again to have it.

    y = attention(q, k, v); t[i] = sum[d](dy[i, d] * y[i, d])   ->  y is read as the call returned it

Precondition: the call may round factors to that dtype, and the result is read only as a factor of a sum's term.
What the value has stored may then no longer fit the result: see `stale_residuals.py`.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..graph.nodes import Buffer, Node
from ..graph.terms import factors_of


def is_only_a_factor(buffer: Buffer, effects: Iterable[Node]) -> bool:
    def is_read(node: Node) -> bool:
        return is_read(node.operand) if node.op == "cast" else node.op == "load" and node.buffer is buffer

    pending, seen = list(effects), set[Node]()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if is_read(node):
            return False
        if node.op == "sum" and len(factors := factors_of(node.term)) > 1:
            pending += [part for part in (*factors, *node.args) if part is not node.term and not is_read(part)]
        else:
            pending += node.args
    return True
