"""Makes a traced graph total: every node may then be evaluated anywhere, whatever branch it was under.

    x[i - 1] if i > 0 else 0  ->  select(i > 0, load(x, i - 1, mask=i > 0), 0)

Precondition: only reads and bounds checks can do harm in an untaken branch. A read goes without a mask only if its
whole range of offsets lies inside its array, and the nest does not write that.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from .affine import affine
from .arithmetic import compute, conditions_of, conjoin
from .build import binder
from .nodes import (
    FALSE,
    TRUE,
    ZERO,
    Axis,
    BinderInfo,
    Node,
    constant,
    graph_nodes,
    in_order,
    is_long_reducer,
    is_safe_load,
    size_node,
)
from .rewrite import substituted, transform, with_args, with_fields, with_mask


def only_where(node: Node, condition: Node) -> Node:
    """A load that could stray, or a bounds check, that does nothing unless `condition` holds."""
    if node.op != "check" and (node.op != "load" or is_safe_load(node)):
        return node
    is_wider = not condition.free <= node.free
    if node.op == "load" and (is_wider or (not node.volatile and waits_needlessly(node, condition))):
        # Staying inside the array will do, and spares the load the condition's other axes and reads. One of what the
        # nest writes keeps the tests of its own axes, which hold it to the entries that are finished.
        own = [one for one in conditions_of(condition) if node.volatile and one.free <= node.free]
        inside = conjoin(*own, inside_array(node))
        condition = condition if inside is FALSE and node.mask.risky else inside  # FALSE would swallow its check
    return with_mask(node, conjoin(condition, node.mask))


def inside_array(load: Node) -> Node:
    first, last = (size_node((load.buffer, end), getattr(load.buffer, end)) for end in ("first", "last"))
    return conjoin(compute("ge", load.offset, first), compute("le", load.offset, last))


def unreported(node: Node) -> Node:
    """A bounds check as a mere condition, where another nest reports its faults."""
    if node.op != "check":
        return node
    return conjoin(node.mask, compute("ge", node.position, 0), compute("lt", node.position, node.limit))


def waits_needlessly(load: Node, condition: Node) -> bool:
    reads = [any(part.op == "load" for part in graph_nodes([node])) for node in (load.offset, condition)]
    return reads == [False, True]


def path_of_reducer(reducer: Node, path: Node, searches: dict[tuple[Axis, Node], Node]) -> Node:
    """The path without the loops that the reducer is idle in, or its checks would tie it to every step of them.

    The first step stands for all where only the loop's count and checks depend on it: a failed check fails the whole
    call. Under a filter, a long reducer asks whether any step passes, which is stored with it unless it is ragged.
    """
    idle = path.free - reducer.free
    if not idle or reducer.volatile or not any(node.op == "check" for node in graph_nodes([reducer])):
        return path
    may_search = any(map(is_long_reducer, graph_nodes([reducer]))) and not any(axis.is_ragged for axis in reducer.free)
    for axis in reversed(in_order(idle)):
        own = [one for one in conditions_of(path) if axis in one.free]
        counts = [one.right for one in own if one.op == "lt" and one.left is axis and axis not in one.right.free]
        if len(counts) == sum(one.op != "check" for one in own):
            (path,) = substituted([path], {axis: ZERO})
        elif may_search and (axis.exact or counts) and not (passes := conjoin(*own)).volatile:
            if (axis, passes) not in searches:
                searches[axis, passes] = at_any_step(passes, axis, None if axis.exact else counts[:1])
            path = conjoin(*(one for one in conditions_of(path) if one not in own), searches[axis, passes])
    return path


def at_any_step(condition: Node, axis: Axis, counts: Sequence[Node] | None) -> Node:
    step = Axis(axis.name, axis.extent, exact=axis.exact)
    (holds,) = substituted([condition], {axis: step})
    return compute("gt", binder("sum", BinderInfo((step,)), constant(1), ZERO, holds, counts), 0)


def guarded(effects: Sequence[Node]) -> tuple[Node, ...]:
    """Push the conditions of selects, filters and uneven loops down to the reads below them."""
    versions: dict[Node, list[tuple[set[Node], Node]]] = {}
    searches: dict[tuple[Axis, Node], Node] = {}

    def visit(node: Node, path: Node) -> Node:
        if not node.risky:
            return node
        path = path_of_reducer(node, path, searches) if node.is_reducer else path
        conditions = set(conditions_of(path))
        for needed, version in versions.setdefault(node, []):
            if needed <= conditions:
                return version
        version = only_where(with_args(node, visit_args(node, path)), path)
        versions[node].append((conditions, version))
        return version

    def visit_args(node: Node, path: Node) -> list[Node]:
        if node.is_binder:
            counts, inside = [], path
            for axis, count in zip(node.axes, node.counts, strict=True):
                counts.append(visit(count, inside))
                inside = conjoin(inside, TRUE if axis.exact else compute("lt", axis, counts[-1]))
            mask = visit(node.mask, path)
            return [*(visit(arg, conjoin(inside, mask)) for arg in (node.value, node.position)), mask, *counts]
        if node.op not in ("select", "and", "or"):
            return [visit(arg, path) for arg in node.args]
        condition, *branches = node.args  # the second operand of `and` and `or` is a branch too
        first = visit(condition, path)
        holds, fails = conjoin(path, first), conjoin(path, compute("not", first))
        paths = {"select": (holds, fails), "and": (holds,), "or": (fails,)}[node.op]
        return [first, *map(visit, branches, paths)]

    return tuple(visit(effect, TRUE) for effect in effects)


def with_tail_guard(
    roots: Sequence[Node], axis: Axis, inside: Node, everywhere: bool = False, safe: Container[Node] = ()
) -> tuple[Node, ...]:
    """Guard what depends on `axis`, which is about to run past its extent except where `inside` holds.

    `everywhere` includes the reducers that bind it. What is `safe` stays as it is.
    """

    def guard(node: Node) -> Node:
        if node in safe:
            return node
        if axis in node.free and node.op in ("load", "check"):
            return with_mask(node, conjoin(inside, node.mask))
        if node.is_binder and any(axis in count.free for count in node.counts):
            counts = [compute("select", inside, count, 0) if axis in count.free else count for count in node.counts]
            return with_fields(node, counts=counts)
        return node

    unaffected = [
        node for node in graph_nodes(roots, lambda node: everywhere or axis in node.free) if axis not in node.free
    ]
    return transform(roots, guard, None if everywhere else dict(zip(unaffected, unaffected, strict=True)))


def at_most_one_stray(axis: Axis, count: Node, body: Node) -> Node:
    """End a loop whose bounds come from data once it is sure to have met a bad subscript."""
    is_filtered = any(condition.op != "check" for condition in conditions_of(body.mask))
    pending, seen = [body.mask, *body.counts] if is_filtered else list(body.args), set()
    while pending:
        node = pending.pop()
        if node.op == "check" and affine(node.position).strides.get(axis):
            return compute("min", count, compute("add", node.limit, 1))
        if node not in seen and axis in node.free and not node.is_binder:
            seen.add(node)
            is_lazy = node.op in ("select", "or") or (
                node.op == "and" and any(c.op != "check" for c in conditions_of(node))
            )
            pending += [node.condition] if is_lazy else node.args
    return count
