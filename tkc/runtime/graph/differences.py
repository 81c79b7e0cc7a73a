"""Builds and recognises the difference that a logsumexp takes between a term and its shift."""

from __future__ import annotations

from .arithmetic import compute
from .nodes import Node, constant


def careful_difference(a: Node, b: Node) -> Node:
    """The language's `subz`, which is 0 between equal infinities."""
    return compute("select", compute("ne", a, b), compute("sub", a, b), constant(0, a.dtype))


def difference_in(gap: Node) -> Node:
    """The plain difference, if `gap` is a careful one."""
    is_careful = gap.op == "select" and gap.then.op == "sub" and gap is careful_difference(*gap.then.args)
    return gap.then if is_careful else gap
