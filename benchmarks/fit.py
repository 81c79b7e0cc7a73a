"""Fits a device's cost model to the timings of many schedules.

    python -m benchmarks.fit measure TIMES.json [--device cuda]     times the options that `tkc tune` would try
    python -m benchmarks.fit weights TIMES.json [--device cuda]     needs no such device, and prints the best weights

The weights are fitted on every other workload. The rest show how far the model's picks are from their best schedules.
Both steps must run on one commit, since the second plans the same nests again.
"""

from __future__ import annotations

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.replay import planned_calls
from benchmarks.schedule_timings import Measured, measure_all
from benchmarks.sets import FIELD, MAIN, WIDER, WORKLOADS
from tkc.commands.dry_run import assumed_target
from tkc.runtime.cpu import costs as cpu_costs
from tkc.runtime.cuda import costs as gpu_costs
from tkc.runtime.schedule.choices import Choice, Choices
from tkc.runtime.schedule.schedule import Schedule
from tkc.runtime.schedule.search import Candidate

FACTORS = (0.5, 0.75, 1.33, 2.0)  # by which a weight is tried
SWEEPS = 3
ANCHORS = ("operation", "memory_bytes")  # stay as they are, since other passes read the estimates as cycles
SHARPNESS = 20  # a model counts as picking each schedule with the odds of its estimate to this negative power
PULL = 0.0015  # of the loss, for each doubling that takes a weight from where it was


class Contest(NamedTuple):
    """The timed schedules of one nest. A share is the whole call's time, over that with the first of them."""

    workload: str
    estimates: Callable[[], list[float]]
    shares: list[float]


class Replay(Choices):
    """Makes the choices that were made while measuring, and collects each nest's timed schedules."""

    def __init__(self, measured: Measured) -> None:
        super().__init__(measured["labels"])
        self.shares = measured["shares"]
        self.timed: dict[Any, dict[str, tuple[Schedule, float]]] = defaultdict(dict)
        self.levels: dict[Any, float] = defaultdict(lambda: 1.0)

    def pick(self, choice: Choice) -> Any:
        if isinstance(choice.usual, Candidate | Schedule) and (shares := self.shares.pop(choice.key, None)):
            options, level = {"": choice.usual, **choice.others()}, self.levels[choice.nest]
            for label in options.keys() & {"", *shares}:
                schedule = getattr(options[label], "schedule", options[label])
                self.timed[choice.nest].setdefault(repr(schedule), (schedule, level * shares.get(label, 1)))
            self.levels[choice.nest] *= shares.get(self.labels.get(choice.key, ""), 1)
        return super().pick(choice)


def estimator(target: Any, nest: Any, schedules: Sequence[Schedule]) -> Callable[[], list[float]]:
    stats = target.stats(nest)
    if target.name == "cpu":
        costs = target.costs(stats, may_pack=True)
        return lambda: [costs.cycles(one.tilings) for one in schedules]
    model = gpu_costs.CudaCosts(stats, target.processors, True, target.tuning)
    return lambda: [model.estimate(one, [one.chunks]).cycles for one in schedules]


def contests_of(name: str, measured: Measured, device: str) -> Iterator[Contest]:
    """Tiles in shared memory have a model of their own, and the CPU's does not price chunks."""
    target = assumed_target(device)
    target.choices = replay = Replay(measured)
    planned_calls(WORKLOADS[name], target)
    for nest, timed in replay.timed.items():
        kept: dict[str, tuple[Schedule, float]] = {}
        for schedule, share in timed.values():
            key = repr(schedule.tilings if device == "cpu" else schedule)
            kept |= {} if schedule.staged or key in kept else {key: (schedule, share)}
        if len(kept) > 1:
            schedules, shares = zip(*kept.values(), strict=True)
            yield Contest(name, estimator(target, nest, schedules), list(shares))


def losses(contest: Contest) -> tuple[float, float]:
    """The logarithm of the pick's time over the best: for the likeliest pick, and smoothed over all."""
    estimates, least = contest.estimates(), min(contest.shares)
    regrets = [math.log(share / least) for share in contest.shares]
    odds = [(min(estimates) / estimate) ** SHARPNESS for estimate in estimates]
    return regrets[odds.index(max(odds))], sum(p * regret for p, regret in zip(odds, regrets, strict=True)) / sum(odds)


def distance(contests: Sequence[Contest]) -> str:
    ratios = sorted(math.exp(losses(contest)[0]) for contest in contests)
    mean, tail = math.exp(fmean(map(math.log, ratios))), ratios[len(ratios) * 9 // 10]
    return f"{mean:.3f} in the geometric mean, {median(ratios):.3f} in the median, {tail:.2f} at nine in ten"


def fitted(start: Any, loss_of: Callable[[Any], float]) -> Any:
    """Changes one weight at a time, while that pays."""

    def score(weights: Any) -> float:
        return loss_of(weights) + PULL * sum(abs(math.log2(new / old)) for new, old in zip(weights, start, strict=True))

    best = score(start), start
    for name in [field for field in start._fields if field not in ANCHORS] * SWEEPS:
        trials = [best[1]._replace(**{name: float(f"{factor * getattr(best[1], name):.2g}")}) for factor in FACTORS]
        best = min([best, *((score(trial), trial) for trial in trials)], key=lambda pair: pair[0])
    return best[1]


def fit(times: dict[str, Measured], device: str) -> None:
    module, constant = (cpu_costs, "CPU_WEIGHTS") if device == "cpu" else (gpu_costs, "GPU_WEIGHTS")
    contests = {name: list(contests_of(name, times[name], device)) for name in WORKLOADS if name in times}
    halves = [[one for name in list(contests)[start::2] for one in contests[name]] for start in (0, 1)]

    def loss_of(weights: Any) -> float:
        with mock.patch.object(module, constant, weights):
            return fmean(losses(contest)[1] for contest in halves[0])

    before = getattr(module, constant)
    after = fitted(before, loss_of)
    print(f"{sum(len(one.shares) for half in halves for one in half)} schedules of {len(contests)} workloads.")
    for title, weights in (("the present", before), ("the fitted", after)):
        print(f"A call's time with the pick of {title} weights for one nest, over that with its best schedule:")
        with mock.patch.object(module, constant, weights):
            for label, half in zip(("fitted on", "held out"), halves, strict=True):
                print(f"  {len(half)} nests {label}: {distance(half)}")
    print(
        *(
            f"{name}: {old} -> {new}"
            for name, old, new in zip(before._fields, before, after, strict=True)
            if old != new
        ),
        sep="\n",
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.fit", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=["measure", "weights"])
    parser.add_argument("times", type=Path, metavar="TIMES.json")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", metavar="A,B", default=",".join(FIELD | MAIN | WIDER), help="measure these workloads")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes that take turns on a GPU")
    options = parser.parse_args()
    if options.step == "weights":
        return fit(json.loads(options.times.read_text()), options.device)
    times = {}
    for name, measured in measure_all(options.only.split(","), options.device, options.jobs):
        times[name] = measured
        options.times.write_text(json.dumps(times, indent=1) + "\n")
        print(
            name,
            *(f"{1e3 * before:.3g} -> {1e3 * after:.3g} ms" for before, after in measured["seconds"]),
            sep=", ",
            flush=True,
        )


if __name__ == "__main__":
    main()
