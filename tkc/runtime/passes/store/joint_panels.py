"""Takes several nests through the same panels, so that what they share stays small.

The nests that have the rows as a parallel axis own them. The others add up their sums from panel to panel.

    dq[i] = sum[j](p[i, j]); dk[j] = sum[i](p[i, j])  ->  for each panel of i: dq[panel] = ...; dk += sum[panel](...)

Precondition: a nest that does not own the rows only sums over them. What one nest reads of another's results, it reads
row by row from an owner.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ...graph.arithmetic import compute, convert
from ...graph.build import rebind
from ...graph.nodes import Axis, Nest, Node, constant, graph_nodes, in_order, is_rectangular
from ...graph.numbering import ValueNumbers
from ...graph.rewrite import replaced, substituted, transform, with_detail
from ...schedule.steps import ScratchArray, StepList
from ...sizes.symbolic import formula_of
from .panels import Panel, disjoint_panels, overlapping_panels

MOST_PANELS_IN_SINGLE = 128  # beyond which their sums are added in double precision


def binders_of(axis: Axis, roots: Iterable[Node]) -> list[Node]:
    return [node for node in graph_nodes(roots) if node.is_binder and axis in node.axes]


def carried_sums(nests: Sequence[Nest], rows: Sequence[Axis]) -> list[Node]:
    pairs = zip(nests, rows, strict=True)
    return [node for nest, row in pairs if row not in nest.outer for node in binders_of(row, nest.effects)]


def may_be_cut(nests: Sequence[Nest], rows: Sequence[Axis]) -> bool:
    """`rows` has an axis of each nest."""
    numbers, pairs = ValueNumbers(), list(zip(nests, rows, strict=True))

    def place_of(access: Node, row: Axis) -> tuple[int, int] | None:
        number, axes = numbers(access.offset)
        return (number, axes.index(row)) if row in axes else None

    for nest, row in pairs:
        for node in binders_of(row, nest.effects):
            is_sum = node.op == "sum" and is_rectangular(node) and all(free.exact for free in node.free)
            if row not in nest.outer and (not is_sum or binders_of(row, node.args)):
                return False
    return all(
        own in owner.outer and place_of(load, row) is not None and place_of(load, row) == place_of(store, own)
        for nest, row in pairs
        for load in graph_nodes(nest.effects)
        if load.op == "load"
        for owner, own in pairs
        for store in owner.effects
        if load.buffer is store.buffer
    )


def joint_panels(steps: StepList, nests: Sequence[Nest], rows: Sequence[Axis], most: int) -> Iterator[list[Nest]]:
    """Yields the nests of a panel of at most so many rows, to be planned."""
    is_many, pairs = rows[0].extent > MOST_PANELS_IN_SINGLE * most, list(zip(nests, rows, strict=True))
    totals = {nest: RunningSums(nest, row, is_many) for nest, row in pairs if row not in nest.outer}
    for panel in (disjoint_panels if totals else overlapping_panels)(steps, rows[0], most):
        yield [within_panel(totals[nest].nest if nest in totals else nest, row, panel) for nest, row in pairs]
        for sums in totals.values():
            sums.add_panel(steps, panel)
    for sums in totals.values():
        sums.finish(steps)


def within_panel(nest: Nest, axis: Axis, panel: Panel) -> Nest:
    row = panel.row.twin()

    def renamed(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(row if other is axis else other for other in axes)

    def rule(node: Node) -> Node:
        return rebind(node, renamed(node.axes)) if node.is_binder and axis in node.axes else node

    position = {axis: compute("add", panel.start, row)}
    moved = substituted(nest.effects, position) if axis in nest.outer else transform(nest.effects, rule, position)
    return Nest(nest.name, renamed(nest.outer), moved)


class RunningSums:
    """The sums of a nest over the rows. `nest` stores them, for whichever rows it is given."""

    def __init__(self, whole: Nest, axis: Axis, in_double: bool) -> None:
        self.whole, name = whole, whole.name
        sums = binders_of(axis, whole.effects)
        outer = tuple(other for other in whole.outer if all(other in node.free for node in sums))
        self.parts, self.totals, stores = {}, {}, []
        for node in sums:
            axes = [*outer, *in_order(node.free.difference(outer))]
            wide = convert(node, "float64") if in_double and node.dtype == "float32" else node
            self.parts[node] = ScratchArray(f"{name}_panel", node, axes)
            self.totals[node] = ScratchArray(f"{name}_total", wide, axes)
            stores.append(rebind(self.parts[node].store(node), axes[len(outer) :]))
        self.nest = Nest(name, outer, tuple(stores))

    def add_panel(self, steps: StepList, panel: Panel) -> None:
        sized: dict[object, list[Node]] = {}
        for node, part in self.parts.items():
            sized.setdefault(formula_of(part.buffer.last), []).append(node)
        for nodes in sized.values():
            element, stores = Axis("k", self.parts[nodes[0]].buffer.last + 1), []
            for node in nodes:
                part, total = (arrays[node].flattened(element) for arrays in (self.parts, self.totals))
                before = with_detail(total.load(), volatile=True)
                before = compute("select", compute("gt", panel.start, 0), before, constant(0, total.dtype))
                stores.append(total.store(compute("add", before, convert(part.load(), total.dtype))))
            steps.add(Nest(f"{self.whole.name}_total", (element,), tuple(stores)))

    def finish(self, steps: StepList) -> None:
        steps.add(
            replaced(self.whole, {node: convert(total.load(), node.dtype) for node, total in self.totals.items()})
        )
