"""The search of `tkc tune`: it tries the options of one choice after another, and keeps those that are faster."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tkc.runtime.graph.evaluation import Evaluation
from tkc.runtime.interface import Plan
from tkc.runtime.schedule.choices import Choice, Choices
from tkc.runtime.schedule.launches import Launch, leaf_steps, work_of
from tkc.runtime.schedule.nest_stats import NestStats
from tkc.runtime.sizes.symbolic import nominal

LEAST_GAIN = 0.97  # the share of the time that an option must get below, again and again
REMATCHES = 3
LEAST_WEIGHT = 0.02  # of the heaviest nest, below which one is not worth tuning
MOST_WORK = 4  # times that of the usual plans; an option beyond it could run for hours
SPARE_BYTES = 2**26  # that an option may need beyond twice the usual workspace


class Call(NamedTuple):
    """What is tuned, and how to judge it."""

    run: Callable[[], Any]
    seconds: Callable[[Callable[[], Any]], float]
    agree: Callable[[Any, Any], bool]


class Timing(NamedTuple):
    choice: Choice
    label: str
    share: float  # of the time with the usual option


class Trial(Choices):
    """One set of labels, with plans of its own. It notes the choices that come up."""

    def __init__(self, declaration: Any, labels: Mapping[str, str]) -> None:
        super().__init__(labels)
        self.declaration, self.met = declaration, dict[str, tuple[Choice, float]]()
        self.warm_calls: dict[Any, Any] = {}

    def pick(self, choice: Choice) -> Any:
        if choice.key not in self.met:  # its sizes can be read only while its plan is made
            self.met[choice.key] = choice, weight_of(choice)
        return super().pick(choice)

    def activate(self) -> None:
        self.declaration.module.choices_for = lambda target: self
        self.declaration.warm_calls, self.declaration.class_plans = self.warm_calls, None

    @property
    def plans(self) -> list[Plan]:
        return [call.plan for call in self.warm_calls.values() if hasattr(call, "plan")]

    def open_choices(self) -> list[Choice]:
        """Those that can matter: a pass that did not fire need not be switched off, nor a light nest be tiled anew."""
        fired = {f"pass {name} on {nest}" for plan in self.plans for name, nest in plan.passes}
        weights = dict(self.met.values())
        heaviest = max(weights.values(), default=0)
        return [
            choice
            for choice, weight in weights.items()
            if weight >= LEAST_WEIGHT * heaviest
            and (not choice.name.startswith("pass ") or f"{choice.name} on {choice.nest.name}" in fired)
        ]


def weight_of(choice: Choice) -> float:
    """Its nest's operations, and the bytes that this moves."""
    stats = NestStats(Evaluation(nominal).of(choice.nest))
    return float(stats.work + 2 * sum(access.footprint for access in stats.accesses))


def demand_of(plans: Sequence[Plan]) -> tuple[int, int]:
    launches = [step for plan in plans for step in leaf_steps(plan.steps) if isinstance(step, Launch)]
    work = sum(work_of(step)[0] for step in launches if not step.gate)
    return work, max((nominal(plan.workspace) for plan in plans), default=0)


class TooDemanding(Exception):
    """A plan would do far more work, or take far more memory, than the usual ones."""


class BoundedCalls(dict[Any, Any]):
    """Warm calls. One that is too demanding is refused as soon as it is planned, and so never runs."""

    def __init__(self, usual: Sequence[Plan]) -> None:
        self.work, self.nbytes = demand_of(usual)

    def __setitem__(self, key: Any, call: Any) -> None:
        work, nbytes = demand_of([call.plan] if hasattr(call, "plan") else [])
        if work > MOST_WORK * self.work or nbytes > 2 * self.nbytes + SPARE_BYTES:
            raise TooDemanding
        super().__setitem__(key, call)


class Search:
    """`labels` are the best so far. `wrong` lists the options whose results differed, which is a fault in tkc."""

    def __init__(self, declaration: Any, show: Callable[[str], None]) -> None:
        self.declaration, self.show = declaration, show
        self.labels: dict[str, str] = {}
        self.decided: dict[str, Choice] = {}
        self.timings: list[Timing] = []
        self.wrong: list[str] = []

    def tune(self, call: Call) -> tuple[float, float]:
        """Gives the call's time with the usual choices, and with the tuned ones."""
        with restored(self.declaration):
            usual, best = Trial(self.declaration, {}), Trial(self.declaration, self.labels)
            expected = self.run(usual, call)
            self.run(best, call)
            while pending := [choice for choice in best.open_choices() if choice.key not in self.decided]:
                choice = self.decided[pending[0].key] = pending[0]
                best = self.best_option(call, best, choice, expected, len(pending))
                self.labels = dict(best.labels)
            before, after = zip(*([self.seconds(one, call) for one in (usual, best)] for _ in range(3)), strict=True)
        return min(before), min(after)

    def best_option(self, call: Call, usual: Trial, choice: Choice, expected: Any, left: int) -> Trial:
        labels, shares = list(choice.others()), dict[Trial, float]()
        for number, label in enumerate(labels, 1):
            self.show(f"{choice.nest.name}, option {number} of {len(labels)}; {left} choices left")
            trial = Trial(self.declaration, {**usual.labels, choice.key: label})
            trial.warm_calls = BoundedCalls(usual.plans)
            try:
                is_right = call.agree(self.run(trial, call), expected)
            except (TooDemanding, MemoryError, RuntimeError):  # a GPU may have too few registers for it
                continue
            if is_right:
                shares[trial] = self.seconds(trial, call) / self.seconds(usual, call)
                self.timings.append(Timing(choice, label, shares[trial]))
            else:
                self.wrong.append(f"{choice.nest.name}, {choice.name}: {label}")
        for trial in sorted(shares, key=shares.__getitem__)[:2]:
            rematches = (self.seconds(trial, call) / self.seconds(usual, call) for _ in range(REMATCHES))
            if shares[trial] < LEAST_GAIN and all(share < LEAST_GAIN for share in rematches):
                return trial
        return usual

    @staticmethod
    def run(trial: Trial, call: Call) -> Any:
        trial.activate()
        return call.run()

    @staticmethod
    def seconds(trial: Trial, call: Call) -> float:
        trial.activate()
        return call.seconds(call.run)


@contextmanager
def restored(declaration: Any) -> Iterator[None]:
    state = declaration.module.choices_for, declaration.warm_calls, declaration.class_plans
    try:
        yield
    finally:
        declaration.module.choices_for, declaration.warm_calls, declaration.class_plans = state
