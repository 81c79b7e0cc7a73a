"""Rewrites the sums that a resident loop only adds to, so that they do not tie its blocks or its threads together.

    a[d] = a[d] + sum[b](f)         ->  a[d] += sum[b](f), to which each block adds its own terms
    for t: a[d] += sum[b](f)        ->  own[b, d] = 0; for t: own[b, d] += f; a[d] += sum[b](own[b, d])

Precondition: the loop reads the array only to add to it, and nothing scales the sums on their way there. So this only
reorders terms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...graph.affine import highest_value
from ...graph.arithmetic import compute, convert
from ...graph.build import binder, rebind, reducer
from ...graph.nodes import TRUE, Axis, BinderInfo, Buffer, Node, constant, equals, graph_nodes, in_order
from ...graph.rewrite import transform, with_fields
from ...graph.terms import addends_of, sum_of
from ...graph.wide_sums import LONGEST_PLAIN_SUM, narrowed
from .body import (
    Item,
    Loop,
    Statement,
    element,
    loaded,
    map_statements,
    new_array,
    read_in,
    statements_in,
    stored,
    width_of,
)
from .parts import Parts


def has_error_terms(buffer: Buffer) -> bool:
    """Whether each number is a double beside the sum of its rounding errors."""
    return bool(buffer.last > 0 and width_of(buffer) > 1 and not buffer.is_complex)


def is_added(effect: Node) -> bool:
    return effect.op == "update" and effect.detail.combine in ("sum", "compensated")


def only_added_to(body: Sequence[Item]) -> set[Buffer]:
    effects = [effect for statement in statements_in(body) for effect in statement.effects]
    return {effect.buffer for effect in effects} - {e.buffer for e in effects if not is_added(e)} - read_in(body)


def as_update(store: Node, written: set[Buffer]) -> list[Node]:
    """The update that stands for `x = x + terms`. It finds its own rounding errors, so their store goes."""
    is_wide = has_error_terms(store.buffer)
    if is_wide and store.offset.detail % 2:
        return []
    terms = addends_of(store.value, lambda node: any(part.op == "element" for part in graph_nodes([node])))
    own = [term for term in terms if term.op == "load" and (term.buffer, term.offset) == (store.buffer, store.offset)]
    rest = [term for term in terms if term not in own]
    loses_digits = any(node.op == "load" and node.buffer in written for node in graph_nodes(rest))
    if len(own) != 1 or not rest or (is_wide and loses_digits):
        return [store]
    over = BinderInfo((), store.buffer, "compensated" if is_wide else "sum")
    return [binder("update", over, sum_of(rest), store.offset, store.mask)]


def with_additions_as_updates(body: list[Item]) -> list[Item]:
    buffers = dict.fromkeys(effect.buffer for statement in statements_in(body) for effect in statement.effects)
    wide = set(filter(has_error_terms, buffers))
    for buffer in buffers:

        def change(statement: Statement, buffer: Buffer = buffer) -> list[Item]:
            if buffer not in statement.written or statement.is_sequential:
                return [statement]
            effects = (as_update(e, wide) if e.op == "store" and e.buffer is buffer else [e] for e in statement.effects)
            return [statement._replace(effects=tuple(effect for some in effects for effect in some))]

        if buffer in read_in(body) and buffer in only_added_to(changed := map_statements(body, change)):
            body = changed
    return body


class Addend(NamedTuple):
    value: Node
    total: Node | None = None  # the sum over axes of the frame in which the value is linear
    conditions: tuple[Node, ...] = ()  # under which it is

    def wrapped(self, change: Callable[[Node], Node], *conditions: Node) -> Addend:
        return Addend(change(self.value), self.total, (*self.conditions, *conditions))


def axes_bound_in(roots: Iterable[Node]) -> set[Axis]:
    return {axis for node in graph_nodes(roots) for axis in node.axes}


def addends(node: Node, frame: Sequence[Axis]) -> list[Addend]:
    if axes_bound_in([node]).isdisjoint(frame):
        return [Addend(node)]
    if node.op == "sum":
        return [Addend(node, node)]
    if node.op == "add":
        return [*addends(node.left, frame), *addends(node.right, frame)]
    if node.op == "sub":
        return [*addends(node.left, frame), *addends(compute("neg", node.right), frame)]
    if node.op in ("neg", "rounded") or (
        node.op == "cast" and {node.dtype, node.operand.dtype} == {"float32", "float64"}
    ):
        operand = node.operand
        return [
            one.wrapped(lambda part: transform([node], given={operand: part})[0]) for one in addends(operand, frame)
        ]
    if node.op == "select":
        test, zero = node.condition, constant(0, node.dtype)
        then = [
            one.wrapped(lambda part: compute("select", test, part, zero), test) for one in addends(node.then, frame)
        ]
        rest = [] if node.otherwise is zero else addends(node.otherwise, frame)
        return then + [one.wrapped(lambda part: compute("select", test, zero, part), test) for one in rest]
    return [Addend(node)]


def in_parts(statement: Statement, effect: Node, frame: Sequence[Axis]) -> Iterator[tuple[Statement, list[Node]]]:
    """A statement for each set of axes over which the effect sums, with its sums."""
    groups: dict[frozenset[Axis], list[Addend]] = {}
    for addend in addends(effect.value, frame):
        total, others = addend.total, [effect.offset, effect.mask, *addend.conditions]
        summed = set(frame).intersection(total.axes) if total else set()
        is_linear = total and summed.isdisjoint([*statement.axes, *axes_bound_in([*others, *total.args])])
        groups.setdefault(frozenset(summed if is_linear else ()), []).append(addend)
    for axes, group in groups.items():
        part = with_fields(effect, value=sum_of(addend.value for addend in group))
        yield statement._replace(effects=(part,), summed=axes), [one.total for one in group if axes and one.total]


def with_sums_in_parts(body: Sequence[Item], frame: Sequence[Axis]) -> list[Item]:
    """A sum whose place is the same in every step is first kept by each point of the frame for itself."""
    sums, first, last = only_added_to(body), list[Item](), list[Item]()

    def kept_apart(statement: Statement, totals: Sequence[Node]) -> Statement:
        (effect,), axes = statement.effects, (*statement.axes, *in_order(statement.summed))
        is_wide, dtype = effect.detail.combine == "compensated", effect.buffer.dtype
        own = new_array(f"{effect.buffer.name}_own", dtype, [axis.extent for axis in axes], 1 + is_wide)
        parts = tuple(loaded(own, axes, part) for part in range(1 + is_wide))
        plain = Statement(axes, (), is_spread=statement.is_spread)
        first.append(plain._replace(effects=tuple(stored(own, axes, constant(0, dtype), n) for n in range(len(parts)))))
        total = reducer("sum", in_order(statement.summed), narrowed(parts) if is_wide else parts[0])
        last.append(statement._replace(effects=(with_fields(effect, value=total, mask=TRUE),)))
        terms = {one: without_axes(one, statement.summed) for one in totals}
        over = effect.detail._replace(target=own)
        update = binder("update", over, transform([effect.value], given=terms)[0], element(axes), effect.mask)
        return plain._replace(effects=(update,))

    def change(statement: Statement) -> Iterator[Item]:
        """The sums come first, since the other effects may overwrite what they read."""
        for effect in (effect for effect in statement.effects if effect.buffer in sums):
            if statement.collides or effect.axes:
                yield statement._replace(effects=(effect,))
                continue
            stays = all(one in statement.axes or one.op in ("const", "size") for one in effect.offset.args)
            for part, totals in in_parts(statement, effect, frame):
                yield kept_apart(part, totals) if stays else part
        if rest := tuple(effect for effect in statement.effects if effect.buffer not in sums):
            yield statement._replace(effects=rest)

    steps = map_statements(body, change)
    return [*first, *steps, *last]


def without_axes(total: Node, axes: frozenset[Axis]) -> Node:
    kept = [(axis, count) for axis, count in zip(total.axes, total.counts, strict=True) if axis not in axes]
    return rebind(total, [axis for axis, _ in kept], [count for _, count in kept])


def in_single_precision(value: Node) -> Node | None:
    """The value of which a double is only the conversion."""
    if value.op == "cast":
        return value.operand if value.operand.dtype == "float32" else None
    if equals(value, 0):
        return constant(0, "float32")
    if value.op not in ("add", "neg", "select"):
        return None
    parts = [arg if arg.dtype == "bool" else in_single_precision(arg) for arg in value.args]
    return compute(value.op, *filter(None, parts)) if all(parts) else None


def with_short_runs_narrow(body: Sequence[Item]) -> list[Item]:
    """A wide sum of singles takes a run of steps at a time, which are few enough to be added up plainly."""

    def narrowed_runs(loop: Loop) -> list[Item]:
        sums, items, before, after = only_added_to(loop.body), list[Item](), list[Item](), list[Item]()
        for item in with_short_runs_narrow(loop.body):
            if isinstance(item, Statement) and item.written <= sums and len(item.effects) == 1:
                (effect,), axes = item.effects, item.axes
                stays = effect.offset.args == axes and not effect.axes and not item.summed and not item.collides
                if stays and effect.detail.combine == "sum" and (term := in_single_precision(effect.value)):
                    run = new_array(f"{effect.buffer.name}_run", "float32", [axis.extent for axis in axes])
                    before.append(item._replace(effects=(stored(run, axes, constant(0, "float32")),)))
                    total = with_fields(effect, value=convert(loaded(run, axes), "float64"), mask=TRUE)
                    after.append(item._replace(effects=(total,)))
                    over = effect.detail._replace(target=run)
                    item = item._replace(effects=(binder("update", over, term, element(axes), effect.mask),))
            items.append(item)
        if before and highest_value(loop.length) > LONGEST_PLAIN_SUM["float32"]:
            return [Parts(loop, LONGEST_PLAIN_SUM["float32"]).around(before, items, after)]
        return [*before, loop._replace(body=items), *after]

    return [new for item in body for new in (narrowed_runs(item) if isinstance(item, Loop) else [item])]
