"""Gives a thread whose whole tile lies away from the arrays' edges a body without their tests.

    for u in 0:4 (unrolled): y[4 * n + u] = x[4 * n + u - 1] if 4 * n + u > 0 else 0
    ->  if n > 0: for u in 0:4 (unrolled): y[4 * n + u] = x[4 * n + u - 1];  else the first, as a loop

The body for the edges is not unrolled, so that it costs no registers.

Precondition: the threads work alone and without loops, and the nest only stores. A test is linear in the unrolled axes,
reads no data and cannot wrap around. A value stays rounded where its select was, so that no bit changes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..graph.affine import affine, unit_axis
from ..graph.arithmetic import compute, conditions_of, conjoin, convert
from ..graph.nodes import COMPARE, FALSE, TRUE, ZERO, Axis, Nest, Node, constant, graph_nodes, in_order, is_access
from ..graph.rewrite import substituted, transform, with_args, with_axis_replaced
from ..graph.triangular import common_to
from ..loops.instructions import WARP
from ..schedule.launches import TiledNest
from ..schedule.schedule import ceil_div
from ..schedule.steps import StepList
from ..schedule.tiling import under
from ..sizes.symbolic import nominal

INDEX_OPERATIONS = ("add", "sub", "mul", "neg", "min", "max", "axis", "const", "size")


class Interior(NamedTuple):
    holds: Node  # for a thread
    value: Node  # that a test, a `min` or a `max` then has throughout the thread's tile


def with_interiors_unmasked(steps: StepList, nest: TiledNest) -> tuple[Node, ...]:
    nodes = list(graph_nodes(nest.effects))
    own = {axis for node in nodes for axis in node.axes}
    if any(axis.kind != "unrolled" for axis in own) or any(map(depends_on_order, nodes)):
        return nest.effects
    known = {node: one for node in nodes for one in interiors(node, own, steps.tuning.most_edge_share)}
    live = [
        one
        for one in common_to([conditions_of(one.mask) for one in nest.effects])
        if own.isdisjoint(one.free) and is_static(one.args)
    ]
    values = {node: one.value for node, one in known.items()} | dict.fromkeys(live, TRUE)
    plain = folded(nest.effects, values)
    saving = cost_of_edges(nest.effects) - cost_of_edges(plain)
    whole, pays = Nest(nest.name, (*nest.grid, *nest.thread_axes), nest.effects), saving >= steps.tuning.fewest_unmasked
    if saving <= 0 or not steps.decide("unmask_interiors", whole, pays):
        return nest.effects
    is_inside = conjoin(*(one.holds for node, one in known.items() if node not in live))
    at_edge = conjoin(*live, compute("not", is_inside))
    versions = ("interior", conjoin(*live, is_inside), plain), ("edge", at_edge, rolled(nest.effects))
    guards = ((Axis(name, 1, "guard"), holds, effects) for name, holds, effects in versions if holds is not FALSE)
    return tuple(under([guard], [holds], effect) for guard, holds, effects in guards for effect in effects)


def depends_on_order(node: Node) -> bool:
    is_overwritten = node.op == "load" and node.detail.overwritten
    return is_overwritten or node.volatile or node.op in ("update", "column_sum", "stage", "check", "exchange")


def is_static(integers: Collection[Node]) -> bool:
    return all(node.op in INDEX_OPERATIONS and node.magnitude < 2**60 for node in graph_nodes(integers))


def interiors(node: Node, own: Collection[Axis], most: float) -> Iterator[Interior]:
    """For a comparison of two integers, if one of them is the greater in all but this share of the warps."""
    is_extreme = node.op in ("min", "max") and not node.is_binder and not node.free.isdisjoint(own)
    if not (node.op in COMPARE or is_extreme) or node.left.dtype != "int64" or not is_static(node.args):
        return
    for sign, (high, low) in ((1, node.args), (-1, node.args[::-1])):
        is_strict = not is_extreme and COMPARE[node.op](0, 0) != COMPARE[node.op](sign, 0)
        slack = compute("sub", compute("sub", high, low), int(is_strict))
        strides = affine(slack).strides
        if any(strides[axis] is None for axis in slack.free if axis in own) or edge_share(slack, own) > most:
            continue
        corner = {
            a: ZERO if (strides[a] or 0) >= 0 else compute("sub", a.count, 1) for a in in_order(slack.free) if a in own
        }
        value = (high if node.op == "max" else low) if is_extreme else constant(COMPARE[node.op](sign, 0), "bool")
        yield Interior(compute("ge", *substituted([slack], corner), 0), value)
        return


def edge_share(slack: Node, own: Collection[Axis]) -> float:
    """About how many of the warps meet a negative value."""
    low, high, reach = nominal(slack.low), nominal(slack.high), 0
    for axis, stride in affine(slack).rough_strides.items():
        in_warp = ceil_div(WARP, axis.spacing) if axis.kind == "threads" else axis.extent if axis in own else 1
        reach += abs(nominal(stride or 0)) * (min(in_warp, nominal(axis.extent)) - 1)
    return (reach + max(-low, 0)) / max(high - low, 1)


def folded(effects: Collection[Node], values: dict[Node, Node]) -> tuple[Node, ...]:
    done: dict[Node, Node] = {}
    for node in graph_nodes(effects):
        value = values.get(node, node)
        done[node] = done.get(value) or with_args(value, [done[arg] for arg in value.args])
        if node.op == "select" and node.dtype in ("float32", "float64") and done[node.condition] in (TRUE, FALSE):
            done[node] = compute("rounded", done[node])
        elif node.op == "load" and done[node.mask] is FALSE:
            done[node] = convert(constant(0, "float32" if "float" in node.dtype else "int64"), node.dtype)
    return tuple(done[effect] for effect in effects)


def cost_of_edges(effects: Collection[Node]) -> int:
    """The tests of the accesses, and two for each that cannot move neighbours at once."""
    accesses = filter(is_access, graph_nodes(effects))
    return sum(len(conditions_of(node.mask)) + 2 * (unit_axis(node) is None) for node in accesses)


def rolled(effects: Collection[Node]) -> tuple[Node, ...]:
    tile = dict.fromkeys(axis for effect in effects for axis in effect.axes if axis.kind == "unrolled")
    result = tuple(effects)
    for axis in tile:
        loop = axis.twin()

        def rule(node: Node, axis: Axis = axis, loop: Axis = loop) -> Node:
            return with_axis_replaced(node, axis, loop, loop, axis.count) if axis in node.axes else node

        result = transform(result, rule)
    return result
