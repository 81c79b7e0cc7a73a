"""A nest as fusion sees it: what it reads and writes, and its normal form."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ...graph.nodes import Buffer, Nest, loaded_by
from ...schedule.steps import TracedNest
from .kinds import Points, as_points


@dataclass(eq=False)
class Group:
    """A nest as it was traced, or several that are `fused`."""

    traced: TracedNest
    fused: Points | None = None

    def __post_init__(self) -> None:
        self.nest = self.traced.nest
        self.reads = loaded_by(self.nest.effects)
        self.writes: set[Buffer] = {effect.buffer for effect in self.nest.effects}

    @cached_property
    def points(self) -> Points | None:
        return self.fused or as_points(self.nest)

    def must_follow(self, other: Group) -> bool:
        return bool(other.writes & (self.reads | self.writes) or other.reads & self.writes)

    def with_nest(self, nest: Nest) -> Group:
        return Group(self.traced._replace(nest=nest))

    def with_points(self, points: Points) -> Group:
        return Group(self.traced._replace(nest=Nest(self.nest.name, points.outer, points.effects)), points)
