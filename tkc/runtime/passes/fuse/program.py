"""Runs fusion on each stretch of nests between a program's loops, and on those inside the loops."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import groupby

from ...graph.nodes import Buffer
from ...schedule.steps import StepList, TracedNest
from ...trace.loops import Traced, TracedLoop, live_part
from .groups import Group
from .inline import with_temporaries_inlined
from .nests import with_nests_fused


def with_loops_fused(steps: StepList, program: Sequence[Traced], outputs: Collection[Buffer]) -> list[Traced]:
    """The stores that only the fused nests themselves read are dropped."""
    fired, nests = len(steps.fired), [item for item in program if isinstance(item, TracedNest)]
    if len(nests) == len(program) and steps.allows("inline_temporaries"):
        program = [group.traced for group in with_temporaries_inlined(steps, list(map(Group, nests)), outputs)]
    fused = with_stretches_fused(steps, program) if steps.allows("fuse_nests") else list(program)
    return live_part(fused, set(outputs)) if len(steps.fired) > fired else fused


def with_stretches_fused(steps: StepList, program: Sequence[Traced]) -> list[Traced]:
    result: list[Traced] = []
    for _, items in groupby(program, type):
        stretch = list(items)
        loops = (item for item in stretch if isinstance(item, TracedLoop))
        result += (one if one.add_launch else one._replace(body=with_stretches_fused(steps, one.body)) for one in loops)
        groups = [Group(item) for item in stretch if isinstance(item, TracedNest)]
        result += (group.traced for group in (with_nests_fused(steps, groups) if groups[1:] else groups))
    return result
