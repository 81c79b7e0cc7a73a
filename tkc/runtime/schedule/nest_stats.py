"""What a nest does and how often: the facts from which a schedule's cost is estimated."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..graph.affine import Strides, affine
from ..graph.nodes import SMALL_EXTENT, Axis, Nest, Node, graph_nodes, in_order, is_access, nominal_volume
from ..interface import ELEMENTARY
from ..sizes.symbolic import formula_of, nominal
from .schedule import UNTILED, Tiling, Tilings

OPERATION_COSTS = {
    **dict.fromkeys(ELEMENTARY, 24.0),
    **dict.fromkeys(
        ("const", "size", "scalar", "counter", "absent", "axis", "load", "neg", "previous", "rounded"), 0.0
    ),
    "support": 0.0,
    **dict.fromkeys(("floor", "ceil", "round", "copysign"), 1.0),
    **dict.fromkeys(("div", "sqrt", "rsqrt", "exp", "exp2", "quotient", "remainder", "floordiv", "mod"), 12.0),
    **dict.fromkeys(("mulz", "min", "max", "check"), 2.0),
    **dict.fromkeys(("argmin", "argmax", "ranks", "cprod"), 4.0),
    "philox": 48.0,
    "mul": 0.25,  # most are fused with an addition
    "and": 0.25,
}


def operation_cost(node: Node, costs: Mapping[str, float] = OPERATION_COSTS) -> float:
    """The cost of one operation, in additions. Integer sums mostly vanish into addresses."""
    if node.dtype == "int64" and node.op in ("add", "sub", "mul", "cast"):
        return 0.0
    return costs.get(node.op, 1.0)


class AccessStats(NamedTuple):
    """A load, store or update."""

    node: Node
    strides: Strides
    loops: tuple[Axis, ...]  # around it, outermost first
    itemsize: int
    is_plain: bool  # a load over bounded axes, at an offset that needs no reducer
    footprint: int  # the bytes that it touches
    is_streamed: bool  # it meets most of its elements only a few times
    twins: list[Node]  # loads of the same elements of a short row, which the tile fetches once

    @property
    def is_load(self) -> bool:
        return self.node.op == "load"

    def packed_bytes(self, tilings: Tilings) -> int:
        return self.itemsize * math.prod(a.extent + -a.extent % tilings.get(a, UNTILED).span for a in self.strides)

    def is_packable(self, tilings: Tilings) -> bool:
        """Whether a copy in tile order is possible, and not much larger than the array."""
        return self.is_plain and not self.is_streamed and self.packed_bytes(tilings) <= max(2 * self.footprint, 2**20)


class NestStats:
    def __init__(self, nest: Nest, prices: Mapping[str, float] = OPERATION_COSTS, roughly: bool = False) -> None:
        """`roughly` takes a clamped or wrapped subscript to move as it does away from the edges."""
        self.nest, self.nodes = nest, list(graph_nodes(nest.effects))
        self.binders = [node for node in reversed(self.nodes) if node.is_binder and node.axes]
        self.enclosing: dict[Axis, dict[Axis, None]] = {}
        self.always_around: dict[Axis, dict[Axis, None]] = {}  # where several binders have the axis
        for node in self.binders:
            around = self.loops_around(node.free)
            for place, axis in enumerate(node.axes):
                loops = dict.fromkeys([*around, *node.axes[:place]])
                self.enclosing.setdefault(axis, {}).update(loops)
                self.always_around[axis] = {a: None for a in self.always_around.get(axis, loops) if a in loops}
        self.inner = list(self.enclosing)
        costs: dict[frozenset[Axis], float] = {}
        self.accesses: list[AccessStats] = []
        # Tests of a read's place are mostly shared within a tile, and are counted with the read.
        computed = {node for node in self.nodes if node.dtype != "bool"}
        computed.update(graph_nodes(nest.effects, lambda node: node.op not in ("load", "support")))
        for node in self.nodes:
            varying = node.free | set(node.axes) if node.is_binder else node.free
            costs[varying] = costs.get(varying, 0.0) + operation_cost(node, prices) * (node in computed)
            if is_access(node):
                form = affine(node.offset)
                strides = {**dict.fromkeys(in_order(varying), 0), **(form.rough_strides if roughly else form.strides)}
                self.accesses.append(access_stats(node, strides, self.loops_around(varying)))
        self.accesses = without_twins(self.accesses)
        self.operations = [
            (tuple(in_order(axes)), self.loops_around(axes), cost) for axes, cost in costs.items() if cost
        ]
        self.varying = list(costs)
        self.column_sums = [node for node in nest.effects if node.op == "column_sum"]
        self.top = [node for node in self.binders if node.free <= set(nest.outer)]
        self.work = sum(cost * nominal_volume(loops) for _, loops, cost in self.operations)
        self.work += sum(nominal_volume(access.loops) for access in self.accesses)

    def loops_around(self, free: Iterable[Axis]) -> tuple[Axis, ...]:
        loops = dict.fromkeys(self.nest.outer)
        for axis in sorted(in_order(free), key=lambda axis: -len(self.enclosing.get(axis, ()))):
            loops |= self.always_around.get(axis, {}) | {axis: None}
        return tuple(loops)

    def terms_of(self, binder: Node) -> int:
        """The number of terms that all the instances of a binder have together."""
        return nominal_volume([*self.loops_around(binder.free), *binder.axes])

    def may_reorder(self, axis: Axis) -> bool:
        """Whether the iterations of an inner axis may be dealt out to lanes, threads or chunks."""
        return axis.kind == "loop" and not any(is_in_sequence(n) for n in self.binders if axis in n.axes)

    def may_unroll(self, axis: Axis) -> bool:
        """Unrolling by a power of two keeps the order of a sum along one axis, and the pieces that it is nested in."""
        in_sequence = [node for node in self.binders if axis in node.axes and is_in_sequence(node)]
        return axis.kind == "loop" and all(node.op == "sum" and len(node.axes) == 1 for node in in_sequence)

    def is_outermost(self, axis: Axis) -> bool:
        return all(node in self.top for node in self.binders if axis in node.axes)

    def unrolled(self, limit: int) -> dict[Axis, Tiling]:
        """The short inner axes, innermost first, while the copies of no instruction exceed `limit`."""
        tilings: dict[Axis, Tiling] = {}
        # The copies of a loop are merged into one, which would change the order of the terms.
        leading = {a for node in self.binders if node.is_reducer and is_in_sequence(node) for a in node.axes[:-1]}
        for axis in sorted(self.inner, key=lambda axis: -len(self.enclosing[axis])):
            if axis.exact and axis.kind == "loop" and axis.extent <= SMALL_EXTENT and axis not in leading:
                trial = {**tilings, axis: Tiling(width=axis.extent)}
                if self.code_size(trial) <= limit:
                    tilings = trial
        return tilings

    def code_size(self, tilings: Tilings) -> float:
        size = sum(cost * copies(tilings, axes) for axes, _, cost in self.operations)
        return size + sum(distinct_copies(tilings, access) for access in self.accesses)

    def accumulators(self, tilings: Tilings) -> int:
        """The most accumulators that any one loop carries."""
        carried: dict[Axis, int] = {}
        for node in self.binders:
            loops = [axis for axis in node.axes if trips(tilings, [axis]) > 1]
            if node.is_reducer and loops:
                own = [axis for axis in node.axes if tilings.get(axis, UNTILED).vector]
                state = 2 if node.is_arg_reducer else 1
                carried[loops[-1]] = carried.get(loops[-1], 0) + state * copies(tilings, [*node.free, *own])
        held = [node for node in self.column_sums if trips(tilings, node.axes) == 1]
        columns = sum(copies(tilings, self.columns_of(node)) for node in held)
        return max(carried.values(), default=0) + columns

    @staticmethod
    def columns_of(column_sum: Node) -> list[Axis]:
        return in_order(column_sum.offset.free)

    @property
    def splittable(self) -> list[Node]:
        """The long reducers that wait for no other, if they can be cut into chunks whose results are merged."""
        if any(
            node.op in ("update", "column_sum") or any(axis.kind == "scan" for axis in node.axes)
            for node in self.nest.effects
        ):
            return []
        long = [
            node
            for node in self.top
            if node.is_reducer and not node.volatile and nominal_volume(node.axes) > SMALL_EXTENT
        ]
        first = [node for node in long if not any(inner in long for inner in graph_nodes(node.args))]
        if not first or not all(self.may_reorder(axis) for node in first for axis in node.axes):
            return []
        if any(axis.is_ragged for node in first for axis in node.axes):
            return []
        longest = max(first, key=lambda node: nominal_volume(node.axes))
        splittable = [node for node in first if node.axes == longest.axes]
        below = graph_nodes(arg for node in splittable for arg in node.args)
        rebound = any(node.is_binder and set(node.axes) & set(longest.axes) for node in below)
        return [] if rebound else splittable


def is_in_sequence(node: Node) -> bool:
    """Whether a binder must take its terms in the order of its axes."""
    return node.detail.ordered or node.op == "ranks" or (node.is_arg_reducer and len(node.axes) > 1)


def access_stats(node: Node, strides: Strides, loops: tuple[Axis, ...]) -> AccessStats:
    buffer = node.buffer
    is_plain = node.op == "load" and not node.volatile and not any(axis.is_ragged for axis in strides)
    is_plain = is_plain and not any(part.is_reducer for part in graph_nodes(node.args))
    footprint = min(
        nominal(buffer.nbytes),
        nominal_volume(axis for axis, stride in strides.items() if stride != 0) * buffer.itemsize,
    )
    is_streamed = nominal_volume(loops) * buffer.itemsize <= 8 * footprint
    return AccessStats(node, strides, loops, buffer.itemsize, is_plain, footprint, is_streamed, [])


def without_twins(accesses: Sequence[AccessStats]) -> list[AccessStats]:
    kept: dict[object, AccessStats] = {}
    for access in sorted(accesses, key=lambda access: -nominal_volume(access.strides)):
        row = [axis for axis, stride in access.strides.items() if stride == 1 and axis.extent <= SMALL_EXTENT]
        rest = frozenset((axis, formula_of(stride)) for axis, stride in access.strides.items() if axis not in row)
        key = (
            (access.node.buffer, rest)
            if access.is_plain and all(stride is not None for _, stride in rest)
            else access.node
        )
        if key in kept and len(kept[key].strides) > len(rest):
            kept[key].twins.append(access.node)
        else:
            kept[access.node if key in kept else key] = access
    return list(kept.values())


def trips(tilings: Tilings, axes: Iterable[Axis]) -> int:
    total = 1
    for axis in axes:
        tiling = tilings.get(axis)
        total *= -(-axis.nominal // tiling.span) if tiling else axis.nominal
    return total


def copies(tilings: Tilings, axes: Iterable[Axis]) -> int:
    total = 1
    for axis in axes:
        if axis in tilings:
            total *= tilings[axis].copies
    return total


def distinct_copies(tilings: Tilings, access: AccessStats) -> int:
    """Unrolled axes of one stride, as in a stencil, mostly meet the same elements."""
    reach: dict[object, int] = {}
    for axis, stride in access.strides.items():
        if axis in tilings:
            overlaps = stride and not tilings[axis].vector and tilings[axis].unroll == 1
            key = abs(stride) if stride and overlaps else axis
            reach[key] = reach.get(key, 1) + tilings[axis].copies - 1
    return math.prod(reach.values())
