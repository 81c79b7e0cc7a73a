"""Copies once, with its borders, an array that a window slides over. The window's reads then need no tests.

    sum[p](x[pad(h + p - 1)] * k[p])  ->  b[n] = x[pad(n - 1)]; sum[p](b[h + p] * k[p])

Precondition: the read's offset and its mask know the two axes only as one combination of them, whose values leave no
gaps. It checks no subscript, and the nest does not write its array.
"""

from __future__ import annotations

from itertools import permutations

from ...graph.affine import affine, largest_linear_parts
from ...graph.arithmetic import compute
from ...graph.nodes import TRUE, ZERO, Axis, Node, graph_nodes, in_order, nominal_volume
from ...graph.rewrite import replaced, substituted
from ...schedule.nest_stats import AccessStats, NestStats
from ...schedule.steps import StepList


def sliding_pair(load: Node) -> tuple[Axis, Axis, int] | None:
    """Two axes that the read knows only as `first + ratio * second`, which meets some values more than once."""
    parts = [part.strides for part in largest_linear_parts(load.args)]
    for first, second in permutations(in_order(load.free), 2):
        strides = [(part.get(first) or 0, part.get(second) or 0) for part in parts]
        ratio = next((far // near for near, far in strides if near), 0)
        if 0 < abs(ratio) < first.extent and all(far == ratio * near for near, far in strides):
            return first, second, ratio
    return None


def bordered(access: AccessStats) -> tuple[Node, dict[Axis, Node]]:
    """The read over one axis for each sliding pair, and what those axes stand for."""
    load = access.node
    positions: dict[Axis, Node] = {}
    while load.op == "load" and (pair := sliding_pair(load)):
        first, second, ratio = pair
        start = ZERO if ratio > 0 else compute("sub", second.count, 1)
        whole = Axis(first.name, first.extent + abs(ratio) * (second.extent - 1))
        (load,) = substituted([load], {first: whole, second: start})
        shift = compute("mul", compute("sub", positions.pop(second, second), start), ratio)
        positions[whole] = compute("add", positions.pop(first, first), shift)
    return load, positions


def copy_windowed_arrays(steps: StepList, stats: NestStats) -> bool:
    """Plan the nest with such a copy made first, if one is worth it."""
    for access in stats.accesses:
        if not access.is_plain or steps.gate or not all(axis.exact for axis in access.node.free):
            continue
        is_bent = not affine(access.node.offset).is_linear
        is_masked = access.node.mask is not TRUE and steps.tuning.copies_masked_windows
        if not (is_bent or is_masked) or any(node.op == "check" for node in graph_nodes(access.node.args)):
            continue
        load, positions = bordered(access)
        size = nominal_volume(load.free)
        reads = steps.tuning.least_window_reads
        is_worth_it = nominal_volume(access.loops) >= reads * size and steps.is_worthwhile(
            size, steps.tuning.window_copy_launches
        )
        if positions and load.op == "load" and is_worth_it and size * access.itemsize <= 2 * steps.budget:
            strides = affine(load.offset).rough_strides
            axes = sorted(in_order(load.free), key=lambda axis: -abs(strides.get(axis) or 0))
            copy = steps.materialise(f"{stats.nest.name}_bordered", [load], axes)[load]
            steps.add(replaced(stats.nest, {access.node: substituted([copy], positions)[0]}))
            return True
    return False
