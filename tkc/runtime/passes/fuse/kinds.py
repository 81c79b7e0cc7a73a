"""Brings a nest to the normal form of `points.py`, and says of which kind it is.

A nest without long reducers is *pointwise*. One that sums over a second long axis for each point of its first is a sum
over *pairs*. A *scatter* adds short rows at places that it reads from data.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...graph.affine import affine
from ...graph.build import rebind, reducer
from ...graph.nodes import Axis, Nest, Node, graph_nodes, is_rectangular, volume
from ...graph.rewrite import replaced, substituted, transform
from ...schedule.steps import ScratchArray
from ...sizes.symbolic import nominal, surely_equal
from ..tidy_axes import with_small_sizes_fixed
from .points import MOST_WRITTEN_OUT, is_short, written_out

MOST_PAIR_SUMS = 24  # that one loop carries


class Points(NamedTuple):
    """Effects without axes of their own, for each point of `outer`. All their long sums run over `inner`."""

    outer: tuple[Axis, ...]
    effects: tuple[Node, ...]
    inner: tuple[Axis, ...] = ()  # none, or one

    @property
    def is_scatter(self) -> bool:
        return self.effects[0].op == "update"

    def moved_to(self, other: Points) -> tuple[Node, ...] | None:
        """Its effects on the other's axes, if those are as long."""
        own, theirs = (*self.outer, *self.inner), (*other.outer, *other.inner)
        is_alike = (len(self.outer), len(own)) == (len(other.outer), len(theirs))
        if not is_alike or not all(surely_equal(a.extent, b.extent) for a, b in zip(own, theirs, strict=True)):
            return None
        effects = substituted(self.effects, dict(zip(self.outer, other.outer, strict=True)))
        return with_one_inner_axis(effects, other.inner[0]) if self.inner else effects


def long_reducers(roots: Sequence[Node]) -> list[Node]:
    return [node for node in graph_nodes(roots) if node.is_reducer and not all(map(is_short, node.axes))]


def with_one_inner_axis(effects: Sequence[Node], axis: Axis) -> tuple[Node, ...]:
    def moved(total: Node) -> Node:
        term, mask = substituted([total.term, total.mask], {total.axes[0]: axis})
        return reducer("sum", [axis], term, mask)

    return transform(effects, given={total: moved(total) for total in long_reducers(effects)})


def axes_of(effect: Node, outer: Sequence[Axis]) -> tuple[tuple[Axis, ...], list[Axis]] | None:
    """The long axes, and the short ones that follow them in memory."""
    if effect.op == "update":
        axes, is_sum = [*effect.axes, *outer], effect.detail.combine == "sum" and "float" in effect.buffer.dtype
        if not is_sum or not all(map(is_short, outer)) or affine(effect.offset).is_linear:
            return None
    else:
        strides = affine(effect.offset).strides
        if effect.op != "store" or not all(strides.get(axis) for axis in (*outer, *effect.axes)):
            return None
        axes = sorted((*outer, *effect.axes), key=lambda axis: -abs(nominal(strides[axis])))
    count = max((place + 1 for place, axis in enumerate(axes) if not is_short(axis)), default=0)
    is_plain = is_rectangular(effect) and not effect.volatile and all(axis.kind == "loop" for axis in axes)
    return (tuple(axes[:count]), axes[count:]) if is_plain and volume(axes[count:]) <= MOST_WRITTEN_OUT else None


def as_points(nest: Nest) -> Points | None:
    """None unless it is of one of the kinds."""
    nest, effects = with_small_sizes_fixed(nest), list[Node]()
    found = [axes_of(effect, nest.outer) for effect in nest.effects]
    for effect, axes in zip(nest.effects, found, strict=True):
        if not axes or not found[0] or not axes[0] or axes[0] != found[0][0]:
            return None
        effects += written_out(effect, axes[1])
    assert found[0]
    outer, sums = found[0][0], long_reducers(effects)
    if not sums:
        return Points(outer, tuple(effects))
    if effects[0].op == "update" or len(outer) > 1 or not are_pair_sums(sums, 1):
        return None
    if not all(surely_equal(total.axes[0].extent, sums[0].axes[0].extent) for total in sums):
        return None
    inner = sums[0].axes[0].twin()
    return Points(outer, with_one_inner_axis(effects, inner), (inner,))


def are_pair_sums(sums: Sequence[Node], rank: int) -> bool:
    are_plain = all(total.op == "sum" and is_rectangular(total) and len(total.axes) == rank for total in sums)
    return are_plain and len(sums) <= MOST_PAIR_SUMS and not long_reducers([a for total in sums for a in total.args])


def as_partial_sums(nest: Nest) -> Iterator[tuple[Points, Nest]]:
    """For a nest of totals over all pairs: their sums along either axis, and the nest that adds those up."""
    nest = with_small_sizes_fixed(nest)
    found = [axes_of(effect, nest.outer) for effect in nest.effects]
    if not long_reducers(nest.effects) or not all(axes and not axes[0] for axes in found):
        return
    effects = [
        one for effect, axes in zip(nest.effects, found, strict=True) if axes for one in written_out(effect, axes[1])
    ]
    totals = long_reducers(effects)
    if not totals or not are_pair_sums(totals, 2) or len({total.axes for total in totals}) > 1:
        return
    for outer, inner in (totals[0].axes, totals[0].axes[::-1]):
        partials = {total: rebind(total, [inner]) for total in totals}
        arrays = {total: ScratchArray(f"{nest.name}_partial", part, [outer]) for total, part in partials.items()}
        rest = replaced(
            Nest(nest.name, (), tuple(effects)), {t: reducer("sum", [outer], a.load()) for t, a in arrays.items()}
        )
        yield Points((outer,), tuple(arrays[total].store(part) for total, part in partials.items()), (inner,)), rest


def parts_of(nest: Nest) -> list[Nest]:
    """Its effects by their own axes, if those parts have no long reducer in common."""
    parts = [tuple(e for e in nest.effects if e.axes == axes) for axes in dict.fromkeys(e.axes for e in nest.effects)]
    sums = [set(long_reducers(part)) for part in parts]
    is_apart = all(sums) and sum(map(len, sums)) == len(set().union(*sums)) and nest.is_repeatable
    return [nest._replace(effects=part) for part in parts] if is_apart else [nest]
