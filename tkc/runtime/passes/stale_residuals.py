"""Finds out whether what the value has stored still fits a result that the gradients get with other bits.

    s[i, j] = sum[d](y[i, d] * k[j, d]); z[i] = logsumexp[j](s[i, j])      exp(s[i, j] - z[i]) needs both of one y

A result in half precision is read rounded, or is computed again. Its error is harmless by itself. But against a stored
maximum or normaliser it loses a winner, or grows without bound, so the gradients must then compute those again too.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import dropwhile

from ..graph.nodes import Buffer, Node, graph_nodes, loaded_by
from ..interface import ELEMENTARY
from ..trace.loops import Traced, carries_of, effects_of

JUMPS = ("eq", "ne", "lt", "le", "gt", "ge", "floordiv", "mod")


def following(program: Sequence[Traced], sources: Iterable[Buffer]) -> set[Buffer]:
    """The arrays, and all that are computed from them."""
    flows = [(effect.buffer, loaded_by([effect])) for effect in effects_of(program)]
    flows += [(entry, {exit_}) for entry, exit_ in carries_of(program)]
    found = set(sources)
    while added := {written for written, read in flows if not found.isdisjoint(read)} - found:
        found |= added
    return found


def sensitive_operands(node: Node) -> Sequence[Node]:
    """Those in which a small error may make a large one."""
    if node.op == "div":
        return [node.right]
    return node.args if node.op in ELEMENTARY or (node.op in JUMPS and "float" in node.left.dtype) else ()


def must_fit(program: Sequence[Traced], changed: Iterable[Buffer], kept: Iterable[Buffer]) -> bool:
    """Whether what follows from the first arrays meets what follows from the others, in such operands."""
    first, second = following(program, changed), following(program, kept)
    reads = (loaded_by(sensitive_operands(node)) for node in graph_nodes(effects_of(program)))
    return any(read & first and read & second for read in reads)


def written_by(item: Traced) -> set[Buffer]:
    return {effect.buffer for effect in effects_of([item])}.union(*carries_of([item]))


def written_since(program: Sequence[Traced], arrays: Iterable[Buffer]) -> set[Buffer]:
    """From the first nest or loop on that writes one of them. Within a nest, a value may be used without being read."""
    return set().union(*dropwhile(set(arrays).isdisjoint, map(written_by, program)))
