"""Computes apart what a nest would compute again and again: whole if it is small, else in panels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .graph import (
    EFFECTS,
    Axis,
    Nest,
    Node,
    Over,
    compute,
    graph_nodes,
    in_order,
    rebind,
    size_node,
    substituted,
    volume,
)
from .steps import StepList, replaced
from .survey import SMALL_EXTENT, Survey, operation_cost

PANEL_BYTES = {"cpu": 2**23, "cuda": 2**25}
LEAST_HOISTED_COST = 10  # in additions; a cheaper value is as quickly computed as loaded
FEWEST_ROWS = {"cpu": 32, "cuda": 256}  # for each to stay with one core or block


def is_long_reducer(node: Node) -> bool:
    return node.is_reducer and volume(node.detail.axes) > SMALL_EXTENT


def scratch_budget(steps: StepList, survey: Survey) -> int:
    """No scratch array outgrows both a panel and the arrays that the nest works on."""
    floor = PANEL_BYTES[steps.device] if steps.tuning_floor else 2**12
    return max(floor, 0, *(use.footprint for use in survey.uses))


def stored_bytes(node: Node) -> int:
    return math.prod(axis.extent for axis in node.free) * (4 if node.dtype == "float32" else 8)


def least_work(node: Node) -> float:
    """To compute `node` everywhere, each of its parts once."""
    return sum(
        operation_cost(part) * volume(part.free.union(part.detail.axes) if isinstance(part.detail, Over) else part.free)
        for part in graph_nodes([node])
    )


def repeated_values(steps: StepList, survey: Survey) -> list[Node]:
    """The largest costly expressions inside loops that they do not depend on, and that no tile can span."""
    found: list[Node] = []
    repeats: dict[frozenset[Axis], int] = {}

    def enter(node: Node) -> bool:
        if node.op in EFFECTS or node.volatile or node.op == "load" or node.dtype == "bool":
            return True
        if node.free not in repeats:
            repeats[node.free] = volume(axis for axis in survey.loops_around(node.free) if axis not in node.free)
        if repeats[node.free] <= SMALL_EXTENT or any(axis.extent > 2**40 for axis in node.free):
            return True
        if not node.free and not any(part.is_reducer for part in graph_nodes([node])):
            return False
        work = least_work(node)
        if work >= LEAST_HOISTED_COST * volume(node.free) and steps.is_worthwhile(work * repeats[node.free], 8):
            found.append(node)
        return False

    for _ in graph_nodes(survey.nest.effects, enter):
        pass
    return found


def hoist_repeated_values(steps: StepList, survey: Survey) -> bool:
    """Plan the nest with some of those values computed first, if there are any."""
    nest, budget = survey.nest, scratch_budget(steps, survey)
    values = repeated_values(steps, survey)
    small = [node for node in values if stored_bytes(node) <= budget]
    for node in (node for node in values if node not in small):
        axis = next((axis for axis in nest.outer if axis in node.free and axis.extent > 1), None)
        least = stored_bytes(node) // math.prod(other.extent for other in nest.outer if other in node.free)
        if axis and least <= budget and all(axis in other.free for other in small):
            together = sum(stored_bytes(other) for other in values if other.free == node.free)
            rows = max(budget * axis.extent // max(stored_bytes(node), together // 2), 1)
            plan_in_panels(steps, nest, axis, rows - rows % (64 if rows > 64 else 1))
            return True
    if not small:
        return False
    is_paneled = any(node not in small for node in values)
    first = innermost((min if is_paneled else max)(small, key=stored_bytes), small)
    group = [node for node in small if first in small and node.free == first.free and innermost(node, small) is node]
    steps.add(replaced(nest, steps.materialise(f"{nest.name}_shared", group or [first])))
    return True


def innermost(node: Node, values: Sequence[Node]) -> Node:
    """What `node` needs and the rest of the nest may need too, if anything."""
    parts = [part for part in graph_nodes(node.args) if part.free <= node.free]
    rowwise = [part for part in parts if is_long_reducer(part) and part.free < node.free]
    below = set(graph_nodes(rowwise))
    return next((part for part in parts if part in values or (is_long_reducer(part) and part in below)), node)


def plan_in_panels(steps: StepList, nest: Nest, axis: Axis, rows: int) -> None:
    def plan_panel(start: Node, extent: int) -> None:
        row = Axis(axis.detail, extent)
        outer = tuple(row if other is axis else other for other in nest.outer)
        steps.add(Nest(nest.name, outer, substituted(nest.effects, {axis: compute("add", start, row)})))

    whole, rest = divmod(axis.extent, rows)
    with steps.repeated(whole, f"panels of {rows} along {axis.detail}") as panel:
        plan_panel(compute("mul", panel, size_node(("rows", axis), rows)), rows)
    if rest:
        plan_panel(size_node(("rest", axis), whole * rows), rest)


def split_rows(steps: StepList, survey: Survey) -> bool:
    """Plan the nest with the loops of its rows made parallel, unless keeping each row together is better."""
    nest, outer = survey.nest, frozenset(survey.nest.outer)
    rows = [effect for effect in nest.effects if volume(effect.detail.axes) > SMALL_EXTENT]
    if not rows or any(effect.op == "update" or effect.volatile for effect in nest.effects):
        return False
    if any(axis.kind == "scan" for effect in nest.effects for axis in effect.detail.axes):
        return False
    below = list(graph_nodes(rows, lambda node: node in rows or not node.free <= outer))
    per_row = [node for node in below if node not in rows and node.free <= outer]
    shared = [node for node in per_row if any(part.is_reducer for part in graph_nodes([node]))]
    is_contiguous = all(
        any(stride in (1, 2) for axis, stride in use.strides.items() if axis not in outer)
        for use in survey.uses
        if use.is_streamed and len(use.loops) > len(outer) and None not in use.strides.values()
    )
    is_cheap = not any(map(is_long_reducer, set(below) - set(per_row)))
    if (
        shared
        and is_contiguous
        and is_cheap
        and volume(outer) >= (FEWEST_ROWS[steps.device] if steps.tuning_floor else 3)
    ):
        return False
    others = [effect for effect in nest.effects if effect not in rows]
    loads = steps.materialise(nest.name, shared, in_order(outer), others)
    for axes in dict.fromkeys(effect.detail.axes for effect in rows):
        fresh = {axis: axis.twin() for axis in axes}
        flat = Nest(nest.name, (), tuple(rebind(effect, ()) for effect in rows if effect.detail.axes == axes))
        steps.add(Nest(nest.name, (*nest.outer, *fresh.values()), substituted(replaced(flat, loads).effects, fresh)))
    return True
