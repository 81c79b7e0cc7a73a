"""Runs the search of `tkc tune` on workloads, and keeps every timing. Several processes take turns on the device."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypedDict

from benchmarks.sets import WORKLOADS, kernel_of
from benchmarks.workload import array_module, random_like
from tkc.commands.timing import least_seconds, waiter
from tkc.commands.trials import Call, Search
from tkc.commands.tune import are_plainly_close
from tkc.runtime.plan.targets import target_of

BUDGET = {"cpu": 0.008, "cuda": 0.002}  # seconds for one timing
shared: dict[str, Any] = {}  # the processes' lock on the device


class Measured(TypedDict):
    labels: dict[str, str]  # that won
    shares: dict[str, dict[str, float]]  # by key, then by label
    names: dict[str, str]  # of each key's nest and choice, for readers
    seconds: list[tuple[float, float]]  # of the value and of the pullback, before and after
    wrong: list[str]


class Turns:
    """A process plans and compiles in a dry run, which launches nothing, and holds the device only after that."""

    def __init__(self, module: Any, device: str) -> None:
        self.module, self.device, self.wait, self.is_dry = module, device, waiter(device), False
        module.target = self.target

    def target(self, device: str) -> Any:
        target: Any = target_of(device)
        load, read = target.load, target.read
        target.choices, target.gemm = self.module.choices_for(target), self.unless_dry(target.gemm)
        target.load = lambda *step: self.unless_dry(load(*step))
        target.read = lambda address, count, stream: ([0] * count).copy if self.is_dry else read(address, count, stream)
        return target

    def unless_dry(self, launch: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: None if self.is_dry else launch(*arguments)

    def held(self, work: Callable[..., Any], *arguments: Any) -> Any:
        with shared["lock"]:
            result = work(*arguments)
            self.wait(None)
        return result

    def run(self, work: Callable[[], Any]) -> Any:
        self.is_dry = self.device == "cuda"  # on a CPU, the host reads the flags of fallbacks
        try:
            result = work()
        finally:
            self.is_dry = False
        return result if self.device == "cpu" else self.held(work)

    def call(self, work: Callable[[], Any]) -> Call:
        def agree(found: Any, expected: Any) -> bool:
            pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
            return all(are_plainly_close(one, right, 1e-3) for one, right in pairs)

        def seconds(_: Any) -> float:
            return float(self.held(least_seconds, work, self.wait, BUDGET[self.device]))

        return Call(partial(self.run, work), seconds, partial(self.held, agree))


def measure(device: str, name: str) -> tuple[str, Measured]:
    workload, xp = WORKLOADS[name], array_module(device)
    kernel = kernel_of(workload)
    turns, search = Turns(kernel.declaration.module, device), Search(kernel.declaration, lambda _: None)
    arrays = turns.held(workload.draw, getattr(workload, device), xp)
    value, pullback = turns.run(partial(kernel.vjp, *arrays))
    works = partial(kernel, *arrays), partial(pullback, turns.held(random_like, xp, value))
    seconds = [search.tune(turns.call(work)) for work in works]
    shares: dict[str, dict[str, float]] = {}
    for choice, label, share in search.timings:
        shares.setdefault(choice.key, {})[label] = round(share, 4)
    names = {key: f"{choice.nest.name}: {choice.name}" for key, choice in search.decided.items()}
    return name, Measured(labels=search.labels, shares=shares, names=names, seconds=seconds, wrong=search.wrong)


def measure_all(names: Sequence[str], device: str, jobs: int) -> Iterator[tuple[str, Measured]]:
    context = multiprocessing.get_context("spawn")
    with context.Pool(jobs, share_lock, [context.Lock()]) as pool:
        yield from pool.imap_unordered(partial(measure, device), names)


def share_lock(lock: Any) -> None:
    shared["lock"] = lock
