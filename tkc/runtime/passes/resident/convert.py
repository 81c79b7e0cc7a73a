"""Turns a traced loop into the body of a resident one, in which no array swaps and no statement reads what it writes.

    for t: y = f(x); swap x and y       ->  for t: new = f(x); x = new

Precondition: the loop has no `while`, and no scatter whose terms are too many to add up plainly.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile

from ...graph.arithmetic import compute, conjoin
from ...graph.build import rebind
from ...graph.evaluation import Evaluation
from ...graph.nodes import (
    ZERO,
    Axis,
    Buffer,
    Node,
    constant,
    graph_nodes,
    is_access,
    new_node,
    volume,
)
from ...graph.rewrite import substituted, transform, with_fields, with_mask
from ...graph.wide_sums import is_too_long, wide_add
from ...schedule.steps import TracedNest
from ...sizes.symbolic import nominal
from ...trace.loops import Traced, TracedLoop
from ..running_sums import with_sums_kept_wide
from .body import (
    Item,
    Loop,
    NotResident,
    Statement,
    array_like,
    copy_of,
    element,
    element_at,
    loaded,
    map_statements,
    new_array,
    read_in,
    renamed,
    stored,
    written_in,
)
from .scans import scan_as_loop

DEEPEST_NESTING = 6
PLANNED_APART = ("ranked", "level", "support")  # operations that only other passes resolve
COMBINERS = {"sum": "add", "min": "min", "max": "max"}
SAMPLED_STEPS = 5

Entered = Sequence[tuple[Axis, Node]]  # of each loop around a nest: its step, and whether it has any


class Converter:
    def __init__(self, written: set[Buffer], has_threads: bool) -> None:
        self.written, self.has_threads = written, has_threads

    def items(self, program: Sequence[Traced], counters: Mapping[Node, Node], entered: Entered) -> list[Item]:
        return [
            item
            for one in program
            for item in (
                [self.loop(one, counters, entered)]
                if isinstance(one, TracedLoop)
                else self.nest(one, counters, entered)
            )
        ]

    def loop(self, traced: TracedLoop, counters: Mapping[Node, Node], entered: Entered) -> Loop:
        if traced.flag or len(counters) >= DEEPEST_NESTING:
            raise NotResident
        start, stop = transform([traced.start, traced.stop], given=counters)
        length = compute("sub", stop, start)
        step = Axis(traced.name, traced.counter.high - traced.counter.low + 1, "scan")
        usual = usual_value(length)
        step.typical = math.ceil(usual)
        position = compute("sub", compute("sub", stop, 1), step) if traced.backwards else compute("add", start, step)
        entered = [*entered, (step, compute("gt", length, 0))]
        body = self.items(traced.body, {**counters, traced.counter: position}, entered)
        return Loop(step, length, usual, without_swaps(body, traced.carries))

    def nest(self, traced: TracedNest, counters: Mapping[Node, Node], entered: Entered) -> Iterator[Item]:
        is_scan = any(axis.kind == "scan" for axis in traced.nest.effects[0].axes)
        nest = with_sums_kept_wide(traced.nest) if is_scan else traced.nest
        written = self.written | {effect.buffer for effect in nest.effects}

        def rule(node: Node) -> Node:
            if node.op in PLANNED_APART or (
                node.op == "update" and node.detail.combine not in (*COMBINERS, "compensated")
            ):
                raise NotResident
            if is_access(node) and node.buffer in written:
                at = element_at(node.buffer, node.offset)
                return (
                    with_fields(node, position=at)
                    if node.is_binder
                    else loaded(node.buffer, at.args, at.detail, node.mask)
                )
            if node.op not in ("load", "check") or not node.risky:
                return node
            # What ignores a loop is computed before it, and so even if that has no step.
            ignored = takewhile(lambda loop: loop[0] not in node.free, reversed(entered))
            return with_mask(node, conjoin(*(has_step for _, has_step in ignored), node.mask))

        single = {axis: ZERO for axis in nest.outer if axis.extent == 1}
        outer = tuple(axis for axis in nest.outer if axis not in single)
        effects = transform(nest.effects, rule, {**counters, **single})
        if is_scan:
            yield scan_as_loop(outer, effects, len(traced.nest.effects))
            return
        for _, group in groupby(effects, lambda effect: (effect.axes, effect.counts)):
            yield self.statement(outer, tuple(group), traced.may_use_atomics)

    def statement(self, outer: tuple[Axis, ...], effects: tuple[Node, ...], may_use_atomics: bool) -> Statement:
        """The loops of an effect become parallel too, unless it needs their order."""
        first = effects[0]
        is_update, is_parallel = first.op == "update", not first.detail.ordered
        if is_update and first.detail.combine in ("sum", "compensated") and "float" in first.buffer.dtype:
            if first.detail.combine == "sum" and is_too_long(volume(first.axes), first.buffer.dtype):
                raise NotResident
            is_parallel &= may_use_atomics or not self.has_threads
        if not first.axes or not is_parallel or not all(axis.exact for axis in first.axes):
            return Statement(outer, effects)
        own = {axis: axis.twin() if axis.extent > 1 else ZERO for axis in first.axes}
        axes = (*outer, *(axis for axis in own.values() if isinstance(axis, Axis)))
        return Statement(axes, substituted([rebind(effect, ()) for effect in effects], own), collides=is_update)


def usual_value(length: Node) -> float:
    """Its mean over a few steps of the loops around it. A loop that seldom runs still counts a little."""
    length = Evaluation(nominal).of(length)
    counters = [node for node in graph_nodes([length]) if node.op in ("axis", "counter")]
    spans = {one: one.typical if isinstance(one, Axis) else one.high + 1 - one.low for one in counters}
    shares = ((number + 0.5) / SAMPLED_STEPS for number in range(SAMPLED_STEPS))
    points = ({one: constant(one.low + int(span * share)) for one, span in spans.items()} for share in shares)
    values = [transform([length], given=point)[0] for point in points]
    return max(sum(max(value.low + value.high, 0) for value in values) / (2 * SAMPLED_STEPS), 0.02)


def without_swaps(body: list[Item], carries: Sequence[tuple[Buffer, Buffer]]) -> list[Item]:
    moves = {entry: exit_ for entry, exit_ in carries if entry is not exit_ and entry.nbytes}
    uses = Counter(buffer for pair in carries for buffer in pair)
    for entry, exit_ in list(moves.items()):
        if uses[entry] == uses[exit_] == 1 and is_spent_when_written(body, entry, exit_):
            body = renamed(body, {moves.pop(entry): entry})
    while moves:
        if spent := next((entry for entry in moves if entry not in moves.values()), None):
            body.append(copy_of(moves.pop(spent), spent))
        else:  # they go round in a circle
            entry, exit_ = next(iter(moves.items()))
            moves[entry] = array_like(exit_, "held")
            body.append(copy_of(exit_, moves[entry]))
    return body


def is_spent_when_written(body: Sequence[Item], entry: Buffer, exit_: Buffer) -> bool:
    for place, item in enumerate(body):
        if exit_ in written_in([item]):
            later = body[place + 1 :]
            is_plain = isinstance(item, Statement) and not item.is_sequential and not item.collides
            return is_plain and entry not in read_in(later) | written_in(body[place:])
    return False


def with_updates_as_stores(body: Sequence[Item]) -> list[Item]:
    """Only an array that nothing reads stays updated in memory; any other may then lie in registers."""
    read = read_in(body)

    def as_stores(effect: Node) -> list[Node]:
        if effect.op != "update" or effect.buffer not in read:
            return [effect]
        buffer, at, part = effect.buffer, effect.offset.args, effect.offset.detail
        if effect.detail.combine == "compensated":
            before = tuple(loaded(buffer, at, part + place, effect.mask) for place in (0, 1))
            values = wide_add(before, (effect.value, new_node("absent", (), buffer.dtype)))
        else:
            values = (compute(COMBINERS[effect.detail.combine], loaded(buffer, at, part, effect.mask), effect.value),)
        return [rebind(stored(buffer, at, value, part + n), (), mask=effect.mask) for n, value in enumerate(values)]

    def change(statement: Statement) -> list[Item]:
        if statement.collides or statement.is_sequential:
            return [statement]
        return [statement._replace(effects=tuple(new for effect in statement.effects for new in as_stores(effect)))]

    return map_statements(body, change)


def without_own_reads(body: Sequence[Item], has_threads: bool) -> list[Item]:
    """A statement that reads what it writes first computes into a temporary, which costs nothing in registers."""

    def split(statement: Statement) -> list[Item]:
        own = [load for load in statement.loads if load.buffer in statement.written]
        first, *others = statement.effects
        is_harmless = not (has_threads or others or statement.collides) and all(x.offset is first.offset for x in own)
        if not own or (is_harmless and not statement.is_sequential):
            return [statement]
        if statement.is_sequential:
            raise NotResident
        early: list[Node] = []

        def found_first(value: Node) -> Node:
            if set(own).isdisjoint(graph_nodes([value])):
                return value
            array = new_array(f"{first.buffer.name}_new", value.dtype, [axis.extent for axis in statement.axes])
            early.append(stored(array, statement.axes, value))
            return loaded(array, statement.axes)

        late = tuple(
            with_fields(
                effect,
                value=found_first(effect.value),
                position=element(map(found_first, effect.offset.args), effect.offset.detail),
                mask=found_first(effect.mask),
            )
            for effect in statement.effects
        )
        return [Statement(statement.axes, tuple(early)), statement._replace(effects=late)]

    return map_statements(body, split)
