"""Skips the tiles in which a condition, such as `j <= i` or `doc[i] == doc[j]`, leaves no term.

    sum[tile in 0:N / 8](... if j <= i)  ->  sum[tile in 0:i // 8 + 1](... if j <= i)

Precondition: the condition compares keys, or is linear and cannot wrap around. A loop is shortened only if all its
binders are reducers that have the condition, and a block is skipped only if all its stores do.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from ..graph.affine import affine, slack_of
from ..graph.arithmetic import compute, conjoin
from ..graph.nodes import TRUE, ZERO, Axis, Nest, Node, graph_nodes, is_known, volume
from ..graph.rewrite import substituted, transform, with_axis_replaced, with_fields
from ..graph.triangular import common_to, compares_keys, diagonals_of, needed_where
from .key_bounds import KeyBounds
from .steps import StepList
from .tiling import Split, under

Window = tuple[Node, Node]  # the first iteration of a loop, and how many follow


class EmptyTiles:
    """What a schedule lets a nest skip. `nest` is without its supports."""

    def __init__(self, steps: StepList, nest: Nest, splits: Mapping[Axis, Split], shortest: int) -> None:
        """Looks only at the axes whose extent is `shortest` or more."""
        self.outer, self.splits, self.shortest = frozenset(nest.outer), splits, shortest
        self.steps, self.keys = steps, KeyBounds(steps, nest.name, splits)
        self.nest = nest._replace(effects=transform(nest.effects, without_support))
        stores = [diagonals_of(effect.mask) for effect in nest.effects if effect.op != "set_flag"]
        self.is_live = self.holds_in_tile(common_to(stores))
        self.windows: dict[Axis, tuple[Axis, Window]] = {}
        binders = [node for node in graph_nodes(nest.effects) if node.is_binder]
        for axis in dict.fromkeys(axis for node in binders for axis in node.axes):
            loop = splits[axis].tiles if axis in splits else axis
            own = [node for node in binders if axis in node.axes]
            if not loop or not axis.exact or axis.extent < shortest or not all(node.is_reducer for node in own):
                continue
            known = common_to([diagonals_of(node.mask) + diagonals_of(node.attachment) for node in own])
            first, count = self.window(axis, loop, [one for one in known if one.free - self.outer == {axis}])
            if self.is_live is TRUE:
                count = compute("select", self.holds_in_tile(needed_where(nest.effects, own)), count, 0)
            if not is_known(count):
                self.windows[loop] = Axis(loop.name, loop.extent, exact=False), (first, count)

    def holds_in_tile(self, conditions: Sequence[Node]) -> Node:
        """False only if one of them fails all over a tile of the parallel axes."""
        usable = [one for one in conditions if all(a in self.outer and a.extent >= self.shortest for a in one.free)]
        linear = (compute("ge", self.most_slack(one), 0) for one in usable if slack_of(one))
        return conjoin(*linear, *map(self.keys.may_hold, self.keyed(conditions, self.outer)))

    def keyed(self, conditions: Sequence[Node], axes: frozenset[Axis]) -> list[Node]:
        """The comparisons of keys over these axes that repay the launches for their bounds."""
        return [
            one
            for one in conditions
            if compares_keys(one) and one.free <= axes
            if all(volume(side.free - other.free) >= self.shortest for side, other in (one.args, one.args[::-1]))
            if self.steps.is_worthwhile(volume(one.free), self.steps.tuning.key_bounds_launches)
        ]

    def most_slack(self, condition: Node) -> Node:
        """The largest slack that the condition has anywhere in a tile of the parallel axes."""
        slack = slack_of(condition)
        assert slack
        corner = {
            axis: compute("add", split.start, split.tiling.span - 1 if (stride or 0) > 0 else 0)
            for axis, stride in affine(slack).strides.items()
            if axis in self.outer and (split := self.splits.get(axis))
        }
        return substituted([slack], corner)[0]

    def window(self, axis: Axis, loop: Axis, conditions: Sequence[Node]) -> Window:
        span, starts, stops = self.splits[axis].tiling.span if axis in self.splits else 1, [ZERO], [loop.count]
        if keyed := self.keyed(conditions, self.outer | {axis}):
            start, stop = self.keys.window(axis, loop, keyed)
            starts, stops = [*starts, start], [*stops, stop]
        for slack in map(self.most_slack, filter(slack_of, conditions)):
            stride, (rest,) = affine(slack).strides[axis] or 0, substituted([slack], {axis: ZERO})
            if stride < 0:
                stops.append(compute("add", compute("floordiv", rest, -stride * span), 1))
            else:
                starts.append(compute("floordiv", compute("neg", rest), stride * span))
        first = compute("min", reduce(partial(compute, "max"), starts), loop.count) if starts[1:] else ZERO
        return first, compute("max", compute("sub", reduce(partial(compute, "min"), stops), first), 0)

    def loop_for(self, loop: Axis) -> Axis:
        return self.windows[loop][0] if loop in self.windows else loop

    def skipped(self, effects: Sequence[Node]) -> tuple[Node, ...]:
        """Shortens the loops of the tiled nest's effects, and puts them under the test of whether the tile is live."""

        def rule(node: Node) -> Node:
            for loop in node.axes if node.is_binder else ():
                if loop in self.windows:
                    live, (first, count) = self.windows[loop]
                    node = with_axis_replaced(node, loop, live, compute("add", first, live), count)
            return node

        effects = transform(effects, rule) if self.windows else tuple(effects)
        if self.is_live is TRUE:
            return effects
        guard = Axis("live", 1, "guard")
        return tuple(under([guard], [self.is_live], effect) for effect in effects)


def without_support(node: Node) -> Node:
    if node.op == "sum" and node.attachment is TRUE:
        return with_fields(node, position=ZERO)
    return TRUE if node.op == "support" else node
