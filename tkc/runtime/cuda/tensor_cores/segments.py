"""Makes a grouped product of one whose rows or terms come in segments, with bounds from data.

    sum[n in ptr[e]:ptr[e + 1]](g[n, f] * x[n, d])  ->  sum[n if ptr[e] <= n < ptr[e + 1]](g[n, f] * x[n, d])

The tiles outside a segment are then skipped, as for any filter. Segments may overlap, and come in any order.

Precondition: the index is checked against an extent wherever the loop runs, so that the terms beyond it count for
nothing. Those checks run in a nest of their own. The segments are long and few enough to repay the list of tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...graph.arithmetic import compute, conditions_of, conjoin
from ...graph.build import binder, reducer, set_flag_node
from ...graph.guards import inside_array
from ...graph.nodes import (
    TRUE,
    ZERO,
    Axis,
    BinderInfo,
    Nest,
    Node,
    constant,
    graph_nodes,
    in_order,
    is_known,
    is_safe_load,
    volume,
)
from ...graph.rewrite import replaced, substituted, transform, with_mask
from ...graph.terms import addends_of, factors_of, sum_of
from ...loops.tiles import PANEL
from ...schedule.steps import StepList
from .products import may_be_regrouped, worthwhile_products


class Segment(NamedTuple):
    """A binder's loop over `step in 0:length`, which stands for a `position` among the `rows`."""

    owner: Node
    step: Axis
    length: Node
    position: Node
    rows: Axis
    tests: Sequence[Node]  # the checks of the position
    bounds: Sequence[Node]  # the conditions that hold all through the loop

    @property
    def inside(self) -> Node:
        """It holds modulo 2**64, as the position does."""
        step = self.over_rows([self.step])[0]
        return conjoin(compute("ge", step, 0), *substituted(self.bounds, {self.step: step}))

    def over_rows(self, roots: Sequence[Node]) -> tuple[Node, ...]:
        """Outside the segment they have any value, but do no harm."""
        start = next((arg for arg in self.position.args if arg is not self.step), ZERO)
        given = {self.step: compute("sub", self.rows, start), self.position: self.rows}

        def rule(node: Node) -> Node:
            is_loose = node.op == "load" and self.rows in node.free and not is_safe_load(node)
            return with_mask(node, conjoin(inside_array(node), node.mask)) if is_loose else node

        return transform(roots, rule, given | dict.fromkeys([*self.tests, *self.bounds], TRUE))

    def checks(self, steps: StepList, name: str) -> Nest:
        passed = binder("sum", BinderInfo((self.step,)), constant(1), ZERO, conjoin(*self.tests), [self.length])
        effect = set_flag_node(steps.new_flag(f"{name}_checked"), compute("lt", passed, 0))
        return Nest(f"{name}_checks", tuple(in_order(effect.free)), (effect,))


def segment_of(owner: Node) -> Segment | None:
    uneven = [axis for axis in owner.axes if not axis.exact]
    if len(uneven) != 1 or owner.volatile or owner.detail.ordered or any(axis.kind != "loop" for axis in owner.axes):
        return None
    (step,), checks = uneven, [node for node in graph_nodes(owner.args) if node.op == "check"]
    count, tests = owner.counts[owner.axes.index(step)], [check for check in checks if step in check.free]
    if not tests or not all(axis.exact for axis in count.free) or count.risky:
        return None
    index, filters = tests[0].position, conditions_of(owner.mask)
    bounds = [test for test in (compute("lt", step, count), *filters) if test.op == "lt" and test.left is step]
    is_shifted = index is step or (index.op == "add" and [arg for arg in index.args if step in arg.free] == [step])
    parts = {*tests, *bounds}
    if not is_shifted or any(step in bound.right.free for bound in bounds) or index.risky:
        return None
    if any(t.position is not index or not is_known(t.limit) or not parts >= set(conditions_of(t.mask)) for t in tests):
        return None
    rows = Axis(step.name, min(test.limit.low for test in tests))
    return Segment(owner, step, count, index, rows, tests, bounds)


def summed(steps: StepList, segment: Segment, axes: Sequence[Axis], term: Node) -> Node | None:
    """The sum over the axes, within the segments, if that is a product which is worth its tiles."""
    term, mask = segment.over_rows([term, segment.owner.mask])
    total = reducer("sum", axes, term, conjoin(segment.inside, mask))
    groups, tuning = volume(segment.inside.free) // segment.rows.extent, steps.tuning
    work = volume(total.free.union(axes)) // (groups * segment.rows.extent)
    is_worthwhile = groups * tuning.least_group_rows <= segment.rows.extent
    is_worthwhile &= groups * (1 + groups // PANEL) * tuning.grouping_cost <= work
    return total if is_worthwhile and total in worthwhile_products(steps, [total]) else None


def gathered(steps: StepList, update: Node, segment: Segment) -> Node | None:
    """What an update adds to each row. A product's other factors join its terms, and other addends get a sum each."""
    groups, totals = [axis for axis in update.axes if axis is not segment.step], []
    for addend in addends_of(update.value):
        inner = next((one for one in factors_of(addend) if one.op == "sum" and one.mask is TRUE), None)
        if inner and may_be_regrouped(substituted([inner], {segment.step: segment.step.twin()})[0]):
            totals.append(summed(steps, segment, [*groups, *inner.axes], linear_in(addend, inner)))
        elif not any(node.is_reducer for node in graph_nodes([addend])):
            term, mask = segment.over_rows([addend, update.mask])
            totals.append(reducer("sum", groups, term, conjoin(segment.inside, mask)))
        else:
            return None
    found = list(filter(None, totals))
    return sum_of(found) if len(found) == len(totals) and worthwhile_products(steps, found) else None


def linear_in(product: Node, total: Node) -> Node:
    """The product with one term in place of its factor `total`."""
    others = {factor: factor for factor in factors_of(product) if factor is not total}
    return transform([product], given=others | {total: total.term})[0]


def with_segments_as_filters(steps: StepList, nest: Nest) -> Nest:
    """Only sums under no condition, since their checks then run for all the segments."""
    for node in graph_nodes(nest.effects):
        if node.op == "sum" and all(axis.exact for axis in node.free) and (segment := segment_of(node)):
            axes = [segment.rows if axis is segment.step else axis for axis in node.axes]
            if total := summed(steps, segment, axes, node.term):
                steps.add(segment.checks(steps, nest.name))
                return replaced(nest, {node: total})
    return nest
