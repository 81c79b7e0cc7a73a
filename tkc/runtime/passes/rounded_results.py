"""Lets the gradients read a result in half precision, where they would else run the whole kernel again to have it.

    y = attention(q, k, v); t[i] = sum[d](dy[i, d] * y[i, d])   ->  y is read as the call returned it

Precondition: the call may round factors to that dtype, and the result is read only as a factor of a sum's term.
A result that is computed again may have other last bits, so nothing that the value has stored may be compared with it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..graph.nodes import Buffer, Nest, Node, graph_nodes, loaded_by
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


def are_compared(nests: Sequence[Nest], redone: Iterable[Buffer], kept: Iterable[Buffer]) -> bool:
    """Whether a real that follows from the first arrays is tested for equality with one from the others."""
    effects, first, second = [effect for nest in nests for effect in nest.effects], set(redone), set(kept)
    for sources in (first, second):
        while added := {one.buffer for one in effects if not sources.isdisjoint(loaded_by([one]))} - sources:
            sources |= added
    tests = (node for node in graph_nodes(effects) if node.op in ("eq", "ne") and "float" in node.left.dtype)
    sides = (pair for test in tests for pair in (test.args, test.args[::-1]))
    return any(first.intersection(loaded_by([a])) and second.intersection(loaded_by([b])) for a, b in sides)
