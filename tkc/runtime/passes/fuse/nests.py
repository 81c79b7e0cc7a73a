"""Fuses the nests that go over the same points, so that they share their reads and pass results on in registers.

    for n, d: t[n, d] = f(n, d)         for n: t0, t1 = f(n, 0), f(n, 1)
    for n: y[n] = t[n, 0] * t[n, 1]            y[n] = t0 * t1

Pointwise nests fuse with each other and with the terms of scatters. Sums over pairs fuse where their terms have much in
common, and a total over all pairs joins them as a sum for each row.

Precondition: a nest moves only past those that touch nothing that it writes, and write nothing that it reads. It
overwrites nothing that its host touches, and reads the host's results only at the elements of the same point. It gets
those rounded, as from memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...graph.nodes import Node, graph_nodes, nominal_volume
from ...schedule.steps import StepList
from ...sizes.symbolic import nominal
from ..join_steps import with_stores_forwarded
from .groups import Group
from .kinds import MOST_PAIR_SUMS, Points, as_partial_sums, long_reducers, parts_of
from .points import MOST_NODES, STREAM_COST, cost_of, with_checks_shared, with_twins_shared
from .scatters import stored_scatter

LOOK_BACK = 16  # nests
LEAST_SHARED_SHARE = 0.4  # of the work on a pair
UPDATE_COST = 20  # in additions, of adding one term to memory
MOST_STORED_TERMS = 2  # times the arrays that the scatters touch


class Joint(NamedTuple):
    place: int  # of the host
    points: Points
    added_cost: float  # for each point, beyond the host's own


def with_nests_fused(steps: StepList, groups: Sequence[Group]) -> list[Group]:
    fusion = Fusion(steps)
    for run in with_scatters_together(groups):
        if not all(map(fusion.is_large, run)):
            fusion.groups += run
        elif run[0].nest.effects[0].op == "update":
            fusion.add_scatters(run)
        else:
            fusion.add_definition(*run)
    return fusion.groups


def with_scatters_together(groups: Sequence[Group]) -> list[list[Group]]:
    """Each scatter waits for the next into the same array, unless something between them needs it."""
    runs: list[list[Group]] = []
    for group in groups:
        run = [group]
        for place in reversed(range(len(runs)) if group.nest.effects[0].op == "update" else ()):
            if any(one.writes & group.writes for one in runs[place]):
                between = [one for later in runs[place + 1 :] for one in later]
                if are_alike(runs[place][0], group) and not any(b.must_follow(a) for a in runs[place] for b in between):
                    run = [*runs.pop(place), group]
                break
        runs.append(run)
    return runs


def are_alike(first: Group, second: Group) -> bool:
    if first.nest.effects[0].op != "update" or first.traced.may_use_atomics != second.traced.may_use_atomics:
        return False
    return bool(
        first.writes == second.writes and first.points and second.points and second.points.moved_to(first.points)
    )


class Fusion:
    """The program so far. Each new nest joins an earlier group, or comes last."""

    def __init__(self, steps: StepList, groups: Sequence[Group] = ()) -> None:
        self.steps, self.groups = steps, list(groups)

    def is_large(self, group: Group) -> bool:
        return bool(self.steps.stats(group.nest).work >= self.steps.tuning.least_fused_work)

    def add_definition(self, group: Group) -> None:
        """A nest is taken apart only if one of its parts then finds a host."""
        parts, trial = parts_of(group.nest), Fusion(self.steps, self.groups)
        have_joined = [trial.add_part(group.with_nest(part) if parts[1:] else group) for part in parts]
        self.groups = trial.groups if any(have_joined) else [*self.groups, group]

    def add_part(self, group: Group) -> bool:
        if joint := self.find_host(group):
            self.join(joint)
            return True
        for points, rest in as_partial_sums(group.nest):
            if joint := self.find_host(group.with_points(points)):
                self.join(joint)
                self.groups.append(group.with_nest(rest))
                return True
        self.groups.append(group)
        return False

    def add_scatters(self, run: Sequence[Group]) -> None:
        """Their terms are stored if that costs less than it spares."""
        first, everything = run[0].points, {buffer for one in run for buffer in one.reads | one.writes}
        apart = [one.points.moved_to(first) or () for one in run if first and one.points]
        updates = with_checks_shared(with_twins_shared([update for part in apart for update in part]))
        stored = first and len(run[0].writes) == 1 and stored_scatter(run[0].nest.name, first.outer, updates)
        if not first or not stored:
            return self.groups.extend(run)
        terms = run[0].with_points(first._replace(effects=tuple(stored.stores)))
        joint = self.find_host(terms)
        destination = nominal(updates[0].buffer.last) / nominal_volume(first.outer)
        weight = self.steps.tuning.scattered_work_weight
        before = sum(cost_of(part, first.outer, weight) + UPDATE_COST * len(part) for part in apart)
        before += 3 * STREAM_COST * destination * (len(run) - len(stored.nests))  # to clear and merge a wide copy
        after = joint.added_cost if joint else cost_of(stored.stores, first.outer)
        after += (2 * STREAM_COST + UPDATE_COST) * len(stored.stores)
        room = max(self.steps.tuning.panel_bytes, MOST_STORED_TERMS * sum(nominal(one.nbytes) for one in everything))
        fits = sum(nominal(one.nbytes) for one in terms.writes) <= room and is_compilable(stored.stores)
        if not fits or not self.steps.decide("store_terms", run[0].nest, after < before):
            return self.groups.extend(run)
        self.steps.record("store_terms", run[0].nest.name)
        if joint:
            self.join(joint)
        else:
            self.groups.append(terms)
        self.groups += map(run[0].with_nest, stored.nests)

    def join(self, joint: Joint) -> None:
        self.groups[joint.place] = host = self.groups[joint.place].with_points(joint.points)
        self.steps.record("fuse_nests", host.nest.name)

    def find_host(self, guest: Group) -> Joint | None:
        return next(filter(None, (self.joined(place, guest) for place in self.places_for(guest))), None)

    def places_for(self, guest: Group) -> Iterator[int]:
        """Those of the groups that it can reach and has an array in common with, the nearest first."""
        for place in reversed(range(max(len(self.groups) - LOOK_BACK, 0), len(self.groups))):
            host = self.groups[place]
            touched = host.reads | host.writes
            if touched & guest.reads and not touched & guest.writes:
                yield place
            if guest.must_follow(host):
                return

    def joined(self, place: int, guest: Group) -> Joint | None:
        host = self.groups[place]
        if not (second := guest.points) or not (first := host.points) or first.is_scatter:
            return None
        if not (moved := second.moved_to(first)) or (first.inner and host.writes & guest.reads):
            return None
        if not (forwarded := with_stores_forwarded(first.effects, moved)):
            return None
        effects = with_checks_shared(with_twins_shared([*first.effects, *forwarded]))
        if not is_compilable(effects):
            return None
        axes, count = (*first.outer, *first.inner), len(first.effects)
        added = cost_of(effects, axes) - cost_of(effects[:count], axes)
        alone = cost_of(with_checks_shared(moved), axes)
        pays = alone - added >= max(STREAM_COST / 2, LEAST_SHARED_SHARE * alone if first.inner else 0)
        is_taken = self.steps.decide("fuse_nests", guest.nest, pays)
        return Joint(place, first._replace(effects=effects), added) if is_taken else None


def is_compilable(effects: Sequence[Node]) -> bool:
    return sum(1 for _ in graph_nodes(effects)) <= MOST_NODES and len(long_reducers(effects)) <= MOST_PAIR_SUMS
