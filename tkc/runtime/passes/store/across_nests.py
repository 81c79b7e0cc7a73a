"""Lets nests share their costly values, such as a hidden layer or the weights of all pairs, which each gradient needs.

    dq = f(exp(s)); dk = g(exp(s))  ->  p = exp(s); dq = f(p); dk = g(p)

This file picks the nests, and says what pays. `shared_values.py` says what is stored. If that is too large, the nests
go through `joint_panels.py`.

Precondition: the nests only store, and none moves past a nest whose results it touches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from ...graph.build import load_node
from ...graph.nodes import (
    TRUE,
    Axis,
    Buffer,
    LoadInfo,
    Nest,
    Node,
    graph_nodes,
    is_access,
    is_long_reducer,
    is_rectangular,
    nominal_volume,
)
from ...graph.numbering import ValueNumbers
from ...graph.rewrite import replaced
from ...graph.triangular import diagonals_of, is_narrow
from ...schedule.steps import StepList
from ...schedule.target import TensorCorePasses
from ...sizes.symbolic import nominal
from .hoist import least_work, panel_bytes, repeated_values, stored_bytes
from .joint_panels import carried_sums, joint_panels, may_be_cut
from .shared_values import SharedValues, inner_reducers

MOST_FULL_ARRAYS = 3  # that all the stored values together may amount to
FAR_FEWER_SUMS = 4  # the factor for which a later nest, and not the first, owns the rows


def is_shareable(nest: Nest) -> bool:
    is_ranked = any(node.op == "ranked" for node in graph_nodes(nest.effects))
    return not is_ranked and all(e.op == "store" and not e.volatile and is_rectangular(e) for e in nest.effects)


def without_prologue(nest: Nest, costly: Callable[[Node], bool]) -> tuple[Nest, Nest]:
    """Sums that need no costly value come first, so that the rest of the nest reads them just as later nests do."""
    below = {effect: list(graph_nodes([effect])) for effect in nest.effects if not effect.axes}
    early = [e for e, nodes in below.items() if not any(map(costly, nodes)) and any(map(is_long_reducer, nodes))]
    whole = [store for store in early if store.mask is TRUE and store.value.dtype in ("float32", "float64")]
    loads = {store.value: load_node(LoadInfo(store.buffer), store.offset) for store in whole}
    rest = nest._replace(effects=tuple(effect for effect in nest.effects if effect not in early))
    return nest._replace(effects=tuple(early)), replaced(rest, loads)


class Group(NamedTuple):
    """Nests that are ready to be planned; or, with `rows`, to be cut into panels of at `most` so many."""

    nests: Sequence[Nest]
    rows: Sequence[Axis] = ()
    most: int = 0


class Sharing:
    """With `cores`, the products run on tensor cores."""

    def __init__(self, steps: StepList, cores: TensorCorePasses | None) -> None:
        self.steps, self.cores, self.numbers = steps, cores, ValueNumbers()
        self.verdicts = cache(self.verdicts_on)

    def verdicts_on(self, nest: Nest) -> dict[int, bool]:
        """On the reducers that take longer to compute than to store, or that the nest would store anyway, by number.

        Those that tensor cores had better compute again are False.
        """
        steps, found = self.steps, inner_reducers(nest) if is_shareable(nest) else []
        found = [node for node in found if steps.is_worthwhile(least_work(node))]
        hoisted = set(graph_nodes(repeated_values(steps, steps.stats(nest)))) if found else set()
        fused = self.cores.recomputed(steps, nest) if self.cores and found else ()
        return {
            self.numbers.number(node): node not in fused
            for node in found
            if node in hoisted or least_work(node) >= steps.tuning.least_kept_cost * nominal_volume(node.free)
        }

    def plan(self, first: Nest, simplified: Callable[[Nest], Nest]) -> bool:
        """Plans the nest with as many upcoming ones as can share with it, if anything is shared."""
        if not any((verdicts := self.verdicts(first := self.claimed(first))).values()):
            return False
        prologue, rest = without_prologue(first, lambda node: self.numbers.number(node) in verdicts)
        later = self.sharers(rest, simplified)
        for count in reversed(range(0 if self.cores else 1, len(later) + 1)):
            places = list(later)[:count]
            if group := self.group([rest, *map(later.__getitem__, places)]):
                for place in reversed(places):
                    del self.steps.upcoming[place]
                self.steps.budget = self.room(0) if self.cores else self.steps.budget
                self.steps.add(prologue)
                self.plan_group(group)
                return True
        return False

    def claimed(self, nest: Nest) -> Nest:
        return self.cores.claim(self.steps, nest) if self.cores else nest

    def sharers(self, first: Nest, simplified: Callable[[Nest], Nest]) -> dict[int, Nest]:
        """The upcoming nests, by their places, that have a costly value in common with the first or with each other."""
        known, skipped, found = set(self.verdicts(first)), set[Buffer](), {}
        for place, (nest, _) in enumerate(islice(self.steps.upcoming, self.steps.tuning.sharing_lookahead)):
            touched = {node.buffer for node in graph_nodes(nest.effects) if is_access(node)}
            if is_shareable(nest) and skipped.isdisjoint(touched):
                nest = self.claimed(simplified(nest))
                if not known.isdisjoint(map(self.numbers.number, inner_reducers(nest))):
                    found[place] = nest
                    known.update(self.verdicts(nest))
                    continue
            skipped.update(effect.buffer for effect in nest.effects)
        return found

    def group(self, nests: Sequence[Nest]) -> Group | None:
        """None if the first nest shares nothing, or if that does not fit."""
        verdicts = {number: pays for nest in reversed(nests) for number, pays in self.verdicts(nest).items()}
        shared = SharedValues(nests, self.numbers, {one for one, pays in verdicts.items() if pays}, bool(self.cores))
        if not any(place == 0 for place, _ in shared.instances()):
            return None
        stored, buffers, supports = shared.stored(self.steps.target.pads_rows)
        if self.cores and supports:  # a product on tensor cores would be computed everywhere
            return None
        stored = self.cores.narrow(self.steps, stored, buffers) if self.cores else stored
        seeds = [node for _, node in shared.instances()]
        largest = max(seeds, key=stored_bytes)
        sizes = [
            nominal_volume(nest.outer) * e.buffer.itemsize
            for nest in stored
            for e in nest.effects
            if e.buffer in buffers
        ]
        size = max(*sizes, sum(sizes) // MOST_FULL_ARRAYS)
        owner = next(nests[place] for place, node in shared.instances() if node is largest)
        room = self.room(size // nominal_volume(largest.free.intersection(owner.outer)))
        if size <= room:
            return Group(stored)
        cuts = [(rows, carried_sums(nests, rows)) for rows in self.cuts(shared, largest)]
        if not cuts:
            return None
        carried = [sum(nominal_volume(node.free) for node in sums) for _, sums in cuts]
        rows, sums = cuts[0 if carried[0] < FAR_FEWER_SUMS * min(carried) else carried.index(min(carried))]
        if sums and not self.cores:  # a problem is cut anyway, so its values may as well share one array's budget
            room = min(room, self.steps.budget // len(buffers))
        work = sum(map(least_work, {self.numbers.number(node): node for node in seeds}.values())) * room / size
        fits = all(stored_bytes(node) <= self.steps.budget for node in sums) and 3 * size <= room * nominal(
            rows[0].extent
        )
        fits = fits and not any(is_narrow(diagonals_of(support)) for support in supports)
        if sums and not (
            fits and work >= self.steps.tuning.carried_sum_work * sum(nominal_volume(n.free) for n in sums)
        ):
            return None  # the work on a panel must far outweigh the sums that are carried to the next
        return Group(nests, rows, max(room * nominal(rows[0].extent) // size, 1))

    def room(self, row: int) -> int:
        """For one array, of which a parallel iteration has so many bytes."""
        return (
            max(self.steps.tuning.tensor_panel_bytes, self.steps.budget) if self.cores else panel_bytes(self.steps, row)
        )

    def cuts(self, shared: SharedValues, largest: Node) -> Iterator[list[Axis]]:
        """For each parallel axis of the largest value, what it is in each of the nests."""
        instances = [(place, *self.numbers(node)) for place, node in shared.instances()]
        for home, number, axes in instances:
            for axis in shared.nests[home].outer if number == self.numbers.number(largest) else ():
                rows, known = {(home, axis)}, 0
                while known < len(rows):
                    known = len(rows)
                    cut = {
                        (one, k) for place, one, own in instances for k, row in enumerate(own) if (place, row) in rows
                    }
                    rows |= {(place, own[k]) for place, one, own in instances for other, k in cut if one == other}
                found = [row for _, row in sorted(rows, key=lambda pair: pair[0])]
                is_one_each = len(dict(rows)) == len(rows) == len(shared.nests)
                if axis in axes and nominal(axis.extent) > 1 and is_one_each and may_be_cut(shared.nests, found):
                    yield found

    def plan_group(self, group: Group) -> None:
        if not group.rows:
            for nest in group.nests:
                self.steps.add(nest)
            return
        for nests in joint_panels(self.steps, *group):
            self.plan_group(self.group(nests) or Group(nests))
