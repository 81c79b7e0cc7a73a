"""The normal form in which nests are fused: long axes stay loops, and everything along a short one is written out.

    for n, d in 0:2: y[n, d] = x[n, d] * sum[c in 0:2](w[c])  ->  for n: y[n, 0] = x[n, 0] * (w[0] + w[1]); ...

Precondition: a sum is written out only if it is unordered. No product is fused with an addition that was not before, so
a value that another nest computes again keeps its bits.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce

from ...graph.affine import affine
from ...graph.arithmetic import compute, conditions_of, conjoin
from ...graph.build import rebind, reducer
from ...graph.nodes import (
    TRUE,
    Axis,
    Node,
    constant,
    graph_nodes,
    is_rectangular,
    is_small,
    loaded_by,
    nominal_volume,
    volume,
)
from ...graph.numbering import ValueNumbers
from ...graph.rewrite import substituted, transform, with_mask
from ...schedule.nest_stats import operation_cost
from ...sizes.symbolic import formula_of, nominal
from ..normal_form import normalised
from ..reciprocals import with_reciprocals

LONGEST_SHORT_AXIS = 7  # a longer row fills a vector by itself
MOST_WRITTEN_OUT = 32  # points of the short axes of one effect or sum
MOST_NODES = 1500  # of a fused nest, which bounds the time to compile it
STREAM_COST, GATHER_COST = 10, 20  # in additions, of an element that comes from memory or goes there


def is_short(axis: Axis) -> bool:
    return axis.exact and axis.kind == "loop" and is_small(axis.extent) and axis.extent <= LONGEST_SHORT_AXIS


def is_gather(load: Node) -> bool:
    return any(part.op == "load" for part in graph_nodes([load.offset]))


def fastest_axis(load: Node, axes: Sequence[Axis]) -> Axis | None:
    strides = affine(load.offset).rough_strides
    return min((axis for axis in axes if strides.get(axis)), key=lambda a: abs(nominal(strides[a])), default=None)


def cost_of(roots: Iterable[Node], axes: Sequence[Axis], arithmetic_weight: float = 1) -> float:
    """Of what is computed for each point of the axes. An array comes from memory once for each way through it."""
    varying = [node for node in graph_nodes(roots) if node.free.issuperset(axes)]
    loads = [node for node in varying if node.op == "load"]
    streams = Counter((load.buffer, fastest_axis(load, axes)) for load in loads if not is_gather(load))
    streamed = sum(min(count, (nominal(one.last) + 1) / nominal_volume(axes)) for (one, _), count in streams.items())
    gathered = len(loads) - streams.total()
    arithmetic = arithmetic_weight * sum(map(operation_cost, varying))
    return STREAM_COST * streamed + GATHER_COST * gathered + len(loads) + arithmetic


def at_each_point(roots: Sequence[Node], axes: Sequence[Axis]) -> Iterator[tuple[Node, ...]]:
    roots = transform(roots, partial(with_rounding_kept, frozenset(axes)))
    for point in itertools.product(*(range(axis.extent) for axis in axes)):
        yield substituted(roots, dict(zip(axes, map(constant, point), strict=True)))


def with_rounding_kept(axes: frozenset[Axis], node: Node) -> Node:
    """Once the axes are constants, a choice or a factor of 1 folds away, and could lay a product bare."""

    def is_decided(part: Node) -> bool:
        return bool(part.free) and part.free <= axes and not loaded_by([part])

    def hidden(part: Node) -> Node:
        return compute("rounded", part) if part.op in ("mul", "neg") else part

    if not node.dtype.startswith("float") or node.free.isdisjoint(axes):
        return node
    if node.op == "select" and is_decided(node.condition):
        return compute("select", node.condition, hidden(node.then), hidden(node.otherwise))
    if node.op in ("mul", "mulz") and any(map(is_decided, node.args)):
        product = compute(node.op, *map(hidden, node.args))
        return product if node.op == "mul" else compute("rounded", product)
    if node.op == "add" and node.left.op == node.right.op == "mul" and any(map(is_decided, node.right.args)):
        return compute("add", hidden(node.left), node.right)
    return node


def with_short_sums_written_out(roots: Sequence[Node]) -> tuple[Node, ...]:
    def rule(node: Node) -> Node:
        short = [axis for axis in node.axes if is_short(axis)] if node.op == "sum" and is_rectangular(node) else []
        if not short or volume(short) > MOST_WRITTEN_OUT or any(part.is_reducer for part in graph_nodes([node.mask])):
            return node
        term = compute("select", node.mask, with_reciprocals(node).term, constant(0, node.dtype))
        total = reduce(partial(compute, "add"), (one for (one,) in at_each_point([term], short)))
        return reducer("sum", [axis for axis in node.axes if axis not in short], total)

    return transform(roots, rule)


def written_out(effect: Node, short: Sequence[Axis]) -> list[Node]:
    """An effect for each point of the short axes. All its other axes are left free."""
    return [one for (one,) in at_each_point(with_short_sums_written_out([rebind(effect, ())]), short)]


def with_checks_shared(effects: Sequence[Node]) -> tuple[Node, ...]:
    """One condition stands for all the subscripts that a point always checks, so that equal reads become one node.

    A read is then skipped only where the call fails anyway.
    """
    groups: dict[frozenset[Axis], dict[object, Node]] = {}
    always: set[Node] = set()
    for node in graph_nodes(effects):
        if node.op == "check" and not node.position.risky and always.issuperset(conditions_of(node.mask)):
            always.add(node)
            test = node.position, formula_of(node.limit.low)
            groups.setdefault(node.free, {}).setdefault(test, with_mask(node, TRUE))
    return transform(effects, given={check: conjoin(*groups[check.free].values()) for check in always})


def with_twins_shared(effects: Sequence[Node]) -> tuple[Node, ...]:
    """Nests name their sizes and their inner axes apart. Afterwards equal values are one node."""
    numbers, first = ValueNumbers(), dict[object, Node]()

    def rule(node: Node) -> Node:
        return first.setdefault(numbers(node), node) if node.op == "size" or node.is_reducer else node

    return normalised(transform(effects, rule))
