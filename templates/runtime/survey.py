"""What a nest does and how often: the facts from which a schedule's cost is estimated."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from .graph import (
    EFFECTS,
    Axis,
    Nest,
    Node,
    Over,
    buffer_of,
    graph_nodes,
    in_order,
    is_access,
    offset_of,
    strides_of,
    volume,
)
from .loops import ELEMENTARY
from .tiling import UNTILED, Tiling, steps_over

Tilings = Mapping[Axis, Tiling]

SMALL_EXTENT = 16  # up to which a size is a constant of the compiled code
OPERATION_COSTS = {
    **dict.fromkeys(ELEMENTARY, 24.0),
    **dict.fromkeys(("const", "size", "scalar", "step", "absent", "axis", "load", "neg", "previous"), 0.0),
    **dict.fromkeys(("floor", "ceil", "round", "copysign"), 1.0),
    **dict.fromkeys(("div", "sqrt", "rsqrt", "exp", "exp2", "quotient", "remainder", "floordiv", "mod"), 12.0),
    **dict.fromkeys(("mulz", "min", "max", "check"), 2.0),
    **dict.fromkeys(("argmin", "argmax", "ranks", "cprod"), 4.0),
    "mul": 0.5,  # most are fused with an addition
}


def operation_cost(node: Node) -> float:
    """In additions. Integer sums mostly vanish into addresses."""
    if node.dtype == "int64" and node.op in ("add", "sub", "mul", "cast"):
        return 0.0
    return OPERATION_COSTS.get(node.op, 1.0)


class Use(NamedTuple):
    """A load, store or update."""

    node: Node
    strides: dict[Axis, int | None]
    loops: tuple[Axis, ...]  # around it, outermost first
    itemsize: int

    @property
    def is_load(self) -> bool:
        return self.node.op == "load"


class Survey:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.nodes = nest, list(graph_nodes(nest.effects))
        self.binders = [node for node in reversed(self.nodes) if isinstance(node.detail, Over) and node.detail.axes]
        self.enclosing: dict[Axis, dict[Axis, None]] = {}
        for node in self.binders:
            around = self.loops_around(node.free)
            for place, axis in enumerate(node.detail.axes):
                self.enclosing.setdefault(axis, {}).update(dict.fromkeys([*around, *node.detail.axes[:place]]))
        self.inner = list(self.enclosing)
        costs: dict[frozenset[Axis], float] = {}
        self.uses: list[Use] = []
        for node in self.nodes:
            varying = node.free | set(node.detail.axes) if isinstance(node.detail, Over) else node.free
            costs[varying] = costs.get(varying, 0.0) + operation_cost(node)
            if is_access(node):
                strides = dict.fromkeys(in_order(varying), 0) | strides_of(offset_of(node))
                self.uses.append(Use(node, strides, self.loops_around(varying), buffer_of(node).itemsize))
        self.operations = [
            (tuple(in_order(axes)), self.loops_around(axes), cost) for axes, cost in costs.items() if cost
        ]
        self.varying = list(costs)
        self.top = [node for node in self.binders if node.free <= set(nest.outer)]
        self.work = sum(cost * volume(loops) for _, loops, cost in self.operations)
        self.work += sum(volume(use.loops) for use in self.uses)

    def loops_around(self, free: Iterable[Axis]) -> tuple[Axis, ...]:
        loops = dict.fromkeys(self.nest.outer)
        for axis in sorted(in_order(free), key=lambda axis: -len(self.enclosing.get(axis, ()))):
            loops |= self.enclosing.get(axis, {}) | {axis: None}
        return tuple(loops)

    def may_reorder(self, axis: Axis) -> bool:
        """Whether the iterations of an inner axis may be dealt out to lanes, threads or chunks."""
        owners = [node for node in self.binders if axis in node.detail.axes]
        in_sequence = any(
            node.detail.ordered or node.op == "ranks" or (node.op.startswith("arg") and len(node.detail.axes) > 1)
            for node in owners
        )
        return axis.kind == "loop" and not in_sequence

    def is_outermost(self, axis: Axis) -> bool:
        return all(node in self.top for node in self.binders if axis in node.detail.axes)

    def unrolled(self, limit: int) -> dict[Axis, Tiling]:
        """The short inner axes, innermost first, while the copies of no instruction exceed `limit`."""
        tilings: dict[Axis, Tiling] = {}
        for axis in sorted(self.inner, key=lambda axis: -len(self.enclosing[axis])):
            if axis.exact and axis.kind == "loop" and axis.extent <= SMALL_EXTENT:
                trial = {**tilings, axis: Tiling(width=axis.extent)}
                if self.code_size(trial) <= limit:
                    tilings = trial
        return tilings

    def code_size(self, tilings: Tilings) -> float:
        size = sum(cost * copies(tilings, axes) for axes, _, cost in self.operations)
        return size + sum(distinct_copies(tilings, use) for use in self.uses)

    def accumulators(self, tilings: Tilings) -> int:
        """The most that one loop carries."""
        carried: dict[Axis, int] = {}
        for node in self.binders:
            loops = [axis for axis in node.detail.axes if trips(tilings, [axis]) > 1]
            if node.is_reducer and loops:
                own = [axis for axis in node.detail.axes if tilings.get(axis, UNTILED).vector]
                state = 2 if node.op.startswith("arg") else 1
                carried[loops[-1]] = carried.get(loops[-1], 0) + state * copies(tilings, [*node.free, *own])
        return max(carried.values(), default=0)

    @property
    def divisible(self) -> list[Node]:
        """The first wave of long reducers, which can be cut into chunks whose results are merged."""
        if any(node.volatile or node.op == "update" for node in self.nest.effects):
            return []
        long = [node for node in self.top if node.is_reducer and volume(node.detail.axes) > SMALL_EXTENT]
        first = [node for node in long if not any(inner in long for inner in graph_nodes(node.args))]
        if not first or not all(self.may_reorder(axis) for node in first for axis in node.detail.axes):
            return []
        if any(axis.extent > 2**40 for node in first for axis in node.detail.axes):
            return []
        longest = max(first, key=lambda node: volume(node.detail.axes))
        wave = [node for node in first if node.detail.axes == longest.detail.axes]
        below = graph_nodes(arg for node in wave for arg in node.args)
        rebound = any(
            isinstance(node.detail, Over) and set(node.detail.axes) & set(longest.detail.axes) for node in below
        )
        return [] if rebound else wave

    @property
    def has_row_loops(self) -> bool:
        return any(node.op in EFFECTS and volume(node.detail.axes) > SMALL_EXTENT for node in self.binders)


def trips(tilings: Tilings, axes: Iterable[Axis]) -> int:
    total = 1
    for axis in axes:
        total *= steps_over(axis.typical, tilings[axis].span) if axis in tilings else axis.typical
    return total


def copies(tilings: Tilings, axes: Iterable[Axis]) -> int:
    total = 1
    for axis in axes:
        if axis in tilings:
            total *= tilings[axis].copies
    return total


def distinct_copies(tilings: Tilings, use: Use) -> int:
    """Unrolled axes of one stride, as in a stencil, mostly meet the same elements."""
    reach: dict[object, int] = {}
    for axis, stride in use.strides.items():
        if axis in tilings:
            overlaps = stride and not tilings[axis].vector and tilings[axis].unroll == 1
            key = abs(stride) if stride and overlaps else axis
            reach[key] = reach.get(key, 1) + tilings[axis].copies - 1
    return math.prod(reach.values())


def grown(
    start: dict[Axis, int], options: Mapping[Axis, Sequence[int]], cost: Callable[[dict[Axis, int]], float]
) -> tuple[float, dict[Axis, int]]:
    """Enlarge the tile along one axis at a time, where that gains most for the growth, while it pays."""
    sizes, best = start, cost(start)
    while True:
        steps = []
        for axis, choices in options.items():
            for size in (size for size in choices if size > sizes.get(axis, 1)):
                trial = {**sizes, axis: size}
                estimate = cost(trial)
                if estimate < 0.98 * best:
                    steps.append((math.log(best / estimate) / math.log(size / sizes.get(axis, 1)), estimate, trial))
        if not steps:
            return best, sizes
        _, best, sizes = max(steps, key=lambda step: step[0])


def describe_tilings(tilings: Tilings) -> str:
    notes = []
    for axis, tiling in tilings.items():
        parts = [f"{tiling.width} lanes"] * tiling.vector + [f"{tiling.threads} threads"] * (tiling.threads > 1)
        parts += [f"unrolled {tiling.copies}"] * (tiling.copies > 1)
        notes += [f"{axis.detail} {' x '.join(parts)}"] * bool(parts)
    return ", ".join(notes) or "plain loops"
