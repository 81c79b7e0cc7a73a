"""A plan for a class of sizes, and the cache in which a new shape finds the one that it would have been given.

Planning depends on a request only through its class and through what the guards note. So a request of that class which
passes the guards would be planned just so: the bits of a result never depend on earlier calls.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from ..graph.evaluation import Evaluation
from ..graph.nodes import Buffer
from ..interface import Plan, Request
from ..messages import no_memory
from ..sizes.replay import evaluator_of, replay_of
from ..sizes.symbolic import Guards, present
from .launcher import Launcher, described

MOST_CLASS_PLANS = 128  # of one kernel; those of the class that was used longest ago make room
MOST_IN_A_CLASS = 32


class EvaluatedSteps(Sequence[Any]):
    """Few callers look at a plan's steps, so their numbers are filled in only then."""

    def __init__(self, evaluate: Callable[[], list[Any]]) -> None:
        self.evaluate, self.steps = evaluate, list[Any]()

    def __getitem__(self, place: Any) -> Any:
        return self.filled()[place]

    def __len__(self) -> int:
        return len(self.filled())

    def filled(self) -> list[Any]:
        self.steps = self.steps or self.evaluate()
        return self.steps

    def describe(self) -> list[str]:
        return [line for step in self for line in described(step)]


def lack_of_memory(request: Request, buffers: Sequence[Buffer]) -> str:
    """Blames the largest."""
    nbytes, name = max(((buffer.nbytes, buffer.name) for buffer in buffers), key=lambda one: one[0], default=(0, ""))
    return no_memory(request.kernel, name, nbytes, dict(request.origins))


class ClassPlan:
    """`plan` has symbolic sizes, and `arrays` are all that a call of it allocates."""

    def __init__(self, request: Request, plan: Plan, launcher: Launcher, arrays: list[Buffer], guards: Guards) -> None:
        self.request, self.plan, self.launcher, self.arrays, self.guards = request, plan, launcher, arrays, guards
        extents = (extent for shape, _ in plan.outputs for extent in shape)
        self.sizes = [plan.workspace, *extents, *launcher.offsets, *launcher.constants]
        self.replay = replay_of(guards, self.sizes) if guards.variables else None
        guards.is_closed = True

    def first_plan(self, numbers: Sequence[int]) -> Plan:
        """For the call that it was made for."""
        return self.with_values(list(map(present, self.sizes)), numbers) if self.guards.variables else self.plan

    def values_for(self, numbers: Sequence[int]) -> list[int] | None:
        """Those of its sizes in another call of the class, if that passes the guards."""
        return self.replay(numbers) if self.replay else self.sizes

    def with_values(self, values: Sequence[int], numbers: Sequence[int]) -> Plan:
        rest = iter(values)
        workspace, steps = next(rest), EvaluatedSteps(partial(self.evaluated, self.plan.steps, numbers))
        return self.plan._replace(
            workspace=workspace,
            outputs=tuple([(tuple(islice(rest, len(shape))), dtype) for shape, dtype in self.plan.outputs]),
            launch=partial(self.launcher.launch, list(islice(rest, len(self.launcher.offsets))), list(rest)),
            steps=steps,
            describe=steps.describe,
            no_memory=lambda: lack_of_memory(self.request, self.evaluated(self.arrays, numbers)),
        )

    def evaluated(self, part: Any, numbers: Sequence[int]) -> Any:
        return Evaluation(evaluator_of(self.guards, numbers), self.guards.noted).of(part)

    def record(self, values: Sequence[int], numbers: Sequence[int]) -> Iterator[object]:
        """All in which two plans for one call must agree."""
        plan = self.with_values(values, numbers)
        yield from (values, self.launcher.routines, plan.outputs, plan.passes, plan.overwrites, plan.describe())


class ClassPlans:
    """Those of one kernel. They are used under the planner's lock."""

    def __init__(self) -> None:
        self.by_class: dict[Hashable, list[ClassPlan]] = {}

    def find(self, key: Hashable, numbers: Sequence[int]) -> tuple[ClassPlan, list[int]] | None:
        if (plans := self.by_class.pop(key, None)) is None:
            return None
        self.by_class[key] = plans
        for plan in plans:
            if (values := plan.values_for(numbers)) is not None:
                return plan, values
        return None

    def add(self, key: Hashable, plan: ClassPlan) -> None:
        self.by_class[key] = [plan, *self.by_class.get(key, ())][:MOST_IN_A_CLASS]
        while sum(map(len, self.by_class.values())) > MOST_CLASS_PLANS:
            del self.by_class[next(iter(self.by_class))]
