"""Turns a range that moves with the rows into a filter over fixed columns, so that a tile of rows shares its operands.

    sum[w in 0:W](f(k[i + w]))  ->  sum[j if i <= j < i + W](f(k[j]))

Precondition: the axis serves as one index, plus or minus a start, and no bounds check depends on it. Only reducers that
may be regrouped bind it, and each of them knows that start. Every read that could then stray is kept inside its array.
"""

from __future__ import annotations

from .arithmetic import compute, conditions_of, conjoin
from .guards import inside_array
from .nodes import Axis, Nest, Node, graph_nodes, is_safe_load, size_node
from .rewrite import transform, with_fields, with_mask


def bounded_by(op: str, position: Node, bound: Node) -> list[Node]:
    """`position >= bound` or `position < bound`, as conditions that are linear if they can be."""
    if bound.op == {"ge": "max", "lt": "min"}[op] and not bound.is_reducer:
        return [test for part in bound.args for test in bounded_by(op, position, part)]
    return [compute(op, position, bound)]


def is_known_to(binder: Node, axes: frozenset[Axis], nest: Nest) -> bool:
    """Whether the binder's filter may use the axes. A loop inside the binder has not begun there."""
    inner = (axis for node in graph_nodes(binder.args) for axis in node.axes)
    return axes <= binder.free.union(binder.axes, nest.outer) and axes.isdisjoint(inner)


def with_fixed_range(nest: Nest, axis: Axis) -> Nest:
    nodes = list(graph_nodes(nest.effects))
    binders = [node for node in nodes if axis in node.axes]
    count = binders[0].counts[binders[0].axes.index(axis)]
    running = compute("lt", axis, count)
    shifted = [
        node for node in nodes if axis in node.args and node.op in ("add", "sub") and node.right is not node.left
    ]
    moving = [node for node in shifted if node.free > {axis} or (node.op == "sub" and node.right is axis)]
    is_plain = all(node.op in ("sum", "min", "max") and not node.volatile and count in node.counts for node in binders)
    if not is_plain or any(node.detail.ordered and not node.detail.stable for node in binders):
        return nest
    if any(node.op == "check" and axis in node.free for node in nodes) or (axis.exact and len(moving) != 1):
        return nest
    index = moving[0] if moving else axis
    if index is not axis and any(axis in node.args for node in nodes if node not in (index, running)):
        return nest
    if not all(is_known_to(node, index.free - {axis}, nest) for node in binders):
        return nest
    high = count.left.high - 1 if count.op == "sub" and index is compute("add", count.right, axis) else index.high
    if index.magnitude >= 2**31 or (axis.exact and index.free == {axis}):
        return nest
    whole = Axis(axis.name, high - index.low + 1)
    position = compute("add", whole, size_node(("start", whole), index.low) if index.low else 0)
    other = next((arg for arg in index.args if arg is not axis), compute("mul", 0, 0))
    if index.op == "sub":
        step = compute("sub", other, position) if index.right is axis else compute("add", position, other)
        tests = [compute("ge", step, 0), compute("lt", step, count)]
    else:
        step, is_from_start = compute("sub", position, other), count.op == "sub" and count.right is other
        stop = count.left if is_from_start else compute("add", other, count)
        tests = [*bounded_by("ge", position, other), *bounded_by("lt", position, stop)]
    inside = conjoin(*tests)

    def rule(node: Node) -> Node:
        if node.op == "load" and whole in node.free:
            load = with_mask(node, conjoin(*(test for test in conditions_of(node.mask) if test not in tests)))
            return load if is_safe_load(load) else with_mask(load, conjoin(inside_array(load), load.mask))
        if axis not in node.axes:
            return node
        axes = [whole if one is axis else one for one in node.axes]
        counts = [whole.count if one is axis else own for one, own in zip(node.axes, node.counts, strict=True)]
        return with_fields(node, axes=axes, counts=counts, mask=conjoin(inside, node.mask))

    given = {axis: step, index: position} | ({} if axis.exact else {running: inside})
    return nest._replace(effects=transform(nest.effects, rule, given))
