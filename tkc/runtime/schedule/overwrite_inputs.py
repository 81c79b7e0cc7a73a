"""Lets an output lie in the memory of an input, as `out=` on a call's own argument asks.

    t[i] = f(x[i]); copy t to x         ->  x[i] = f(x[i])

Precondition: no step reads the input after the first that writes the output. If that one reads it too, each of its
parallel iterations reads only elements that it writes itself, and before it does: either the very element that it is
about to write, or under a reducer that all its threads finish together. No two threads read one element.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import dropwhile, product

from ..graph.affine import affine, are_equal
from ..graph.arithmetic import conjoin
from ..graph.nodes import SMALL_EXTENT, Axis, Buffer, Nest, Node, graph_nodes, loads_of, volume
from ..graph.rewrite import transform, with_detail, with_mask
from .launches import Launch, Step, buffers_of, written_by
from .schedule import Schedule

Overwrite = tuple[Buffer, Buffer]  # an output, and the input whose memory it has


def overwritten_by(nest: Nest, overwrites: Iterable[Overwrite]) -> list[Overwrite]:
    """Those whose output the nest writes, and whose input it reads."""
    written = {effect.buffer for effect in nest.effects}
    return [pair for pair in overwrites if pair[0] in written and loads_of(pair[1], nest.effects)]


def inputs_read_first(nest: Nest, schedule: Schedule, overwrites: Iterable[Overwrite]) -> set[Buffer]:
    """Those that the nest reads only before it overwrites them."""
    pairs = overwritten_by(nest, overwrites)
    return {given for _, given in pairs} - {
        given for out, given in pairs if not reads_first(nest, schedule, out, given)
    }


def reads_first(nest: Nest, schedule: Schedule, output: Buffer, given: Buffer) -> bool:
    stores = [effect for effect in nest.effects if effect.buffer is output]
    if schedule.staged or any(effect.op != "store" or effect.volatile for effect in nest.effects):
        return False
    if any(store.axes != stores[0].axes for store in stores):
        return False
    threads = {spacing for axis, spacing in schedule.spacings.items() if axis not in nest.outer}
    for load in loads_of(given, nest.effects):
        if not threads <= {schedule.spacings.get(axis) for axis in load.free}:
            return False
    for effect in nest.effects:
        outermost = list(graph_nodes([effect], lambda node: not node.is_reducer))
        for load in (node for node in outermost if node.op == "load" and node.buffer is given):
            is_next = any(are_equal(load.offset, store.offset) for store in stores)
            if effect.axes != stores[0].axes or not (is_next or (not effect.axes and is_own(load, stores, nest.outer))):
                return False
        for reducer in (node for node in outermost if node.is_reducer):
            loads = loads_of(given, [reducer])
            is_together = threads <= {schedule.spacings.get(axis) for axis in reducer.axes}
            is_early = reducer.free <= set(nest.outer) and is_together
            if loads and not (is_early and all(is_own(load, stores, nest.outer) for load in loads)):
                return False
    return True


def is_own(load: Node, stores: Sequence[Node], outer: Sequence[Axis]) -> bool:
    """Whether an iteration reads only elements that it writes."""
    forms = [affine(access.offset) for access in (load, *stores)]
    if any(not form.is_linear or form.constant is None for form in forms):
        return False
    if any(len({form.strides.get(axis, 0) for form in forms}) > 1 for axis in outer if axis.extent > 1):
        return False
    rows = [[axis for axis in form.strides if axis not in outer and axis.extent > 1] for form in forms]
    read, *written = (
        (form.constant or 0, sorted((form.strides[axis] or 0, axis.extent) for axis in row))
        for form, row in zip(forms, rows, strict=True)
    )
    if read in written or any(volume(row) > SMALL_EXTENT**2 or not all(axis.exact for axis in row) for row in rows):
        return read in written
    return offsets_of(*read) <= {offset for row in written for offset in offsets_of(*row)}


def offsets_of(start: int, steps: Sequence[tuple[int, int]]) -> set[int]:
    return {start + sum(parts) for parts in product(*([stride * n for n in range(count)] for stride, count in steps))}


def with_loads_marked(effects: Sequence[Node], inputs: set[Buffer], is_inside: Node) -> tuple[Node, ...]:
    """A thread past the edge of the nest reads none of them, since it would meet the elements of another."""

    def rule(node: Node) -> Node:
        if node.op != "load" or node.buffer not in inputs:
            return node
        return with_detail(with_mask(node, conjoin(node.mask, is_inside)), overwritten=True)

    return transform(effects, rule) if inputs else tuple(effects)


def is_safe(steps: Sequence[Step], output: Buffer, given: Buffer) -> bool:
    """Whether the finished plan keeps the precondition. Any pass may have moved or repeated a read."""
    later = list(dropwhile(lambda step: output not in written_by(step), steps))
    if later and isinstance(first := later[0], Launch):
        loads = loads_of(given, first.nest.effects)
        later = later[1:] if all(load.detail.overwritten for load in loads) else later
    return all(given not in buffers_of(step) for step in later)
