"""Tests a call's subscripts in a launch before all others, so that the host need not wait for those.

    y[e] = f(x[at[e]])  ->  check(at[e]); y[e] = f(x[at[e]])

Precondition: the program has no loop, and every check reads only arguments. A check carries the conditions under which
it is reached, so it may run apart from its nest. The other launches still skip a bad access.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..graph.arithmetic import compute, conjoin
from ..graph.build import rebind, set_flag_node
from ..graph.nodes import Axis, Buffer, Nest, Node, graph_nodes, in_order, loaded_by
from ..graph.rewrite import substituted
from ..schedule.steps import StepList, TracedNest, structure_of
from ..sizes.symbolic import formula_of
from ..trace.loops import Traced


class Check(NamedTuple):
    node: Node
    ragged: tuple[Axis, ...]  # the loops around it whose lengths come from data
    counts: tuple[Node, ...]

    @property
    def outer(self) -> list[Axis]:
        return in_order(self.node.free.union(*(count.free for count in self.counts)).difference(self.ragged))


def plan_checks_first(steps: StepList, program: Sequence[Traced], arguments: Collection[Buffer]) -> bool:
    nests = [item.nest for item in program if isinstance(item, TracedNest)]
    work, tuning = sum(steps.stats(nest).work for nest in nests), steps.tuning
    if len(nests) < len(program) or not steps.is_worthwhile(work, tuning.check_first_launches[0]):
        return False
    checks = [check for nest in nests for check in checks_of(nest)]
    if not all(stands_alone(check, arguments) for check in checks):
        return False
    first = checking_nests(checks)
    cost = sum(steps.stats(nest).work for nest in first)
    pays = tuning.checked_work_ratio * cost <= work and not steps.is_worthwhile(cost, tuning.check_first_launches[1])
    if not steps.decide("check_first", first[0], pays):
        return False
    for nest in first:
        steps.record("check_first", nest.name)
        steps.add(nest)
    return True


def checks_of(nest: Nest) -> Iterator[Check]:
    """Once for each count that its ragged loop has."""
    nodes = list(graph_nodes(nest.effects))
    loops = dict.fromkeys(loop for node in nodes if node.is_binder for loop in zip(node.axes, node.counts, strict=True))
    for node in (node for node in nodes if node.op == "check"):
        own = [Check(node, (axis,), (count,)) for axis, count in loops if axis.is_ragged and axis in node.free]
        yield from own or [Check(node, (), ())]


def stands_alone(check: Check, arguments: Collection[Buffer]) -> bool:
    roots = [check.node, *check.counts]
    is_plain = not any(node.is_binder or node.volatile for node in graph_nodes(roots))
    return is_plain and loaded_by(roots).issubset(arguments) and not any(axis.is_ragged for axis in check.outer)


def checking_nests(checks: Sequence[Check]) -> list[Nest]:
    """Checks over equally long axes share a nest, and one that several nests have runs once."""
    nests: dict[object, tuple[tuple[Axis, ...], dict[object, Node]]] = {}
    for check in checks:
        node, outer = check.node, check.outer
        fresh = tuple(axis.twin() for axis in outer), dict[object, Node]()
        axes, effects = nests.setdefault(tuple(formula_of(axis.extent) for axis in outer), fresh)
        fails = set_flag_node(node.detail.faults, conjoin(node.mask, compute("not", node)))
        (effect,) = substituted([rebind(fails, check.ragged, check.counts)], dict(zip(outer, axes, strict=True)))
        effects.setdefault(structure_of(effect, axes), effect)
    return [Nest("check_subscripts", axes, tuple(effects.values())) for axes, effects in nests.values()]
