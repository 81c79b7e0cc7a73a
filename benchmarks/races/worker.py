"""One case in a process of its own: `python -m benchmarks.races.worker SET CASE DEVICE SIZE PEER...`.

It compiles every contestant and says so, waits for a line on its input, and then times them. Times are in seconds.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks.races.case import Case, Draw, Function, Tensor, race_named
from benchmarks.report import MARK, Row
from tkc.commands.timing import median_seconds

SAMPLES = 100_003  # of each array, that are compared


class Contest:
    def __init__(self, case: Case, draw: Draw) -> None:
        torch.manual_seed(0)
        self.plain, self.is_gpu = case.inputs(draw), draw.device == "cuda"
        self.leaves = [
            one.detach().requires_grad_()
            if torch.is_tensor(one) and one.is_floating_point() and place not in case.constants
            else one
            for place, one in enumerate(self.plain)
        ]
        self.cotangent: Tensor = None
        self.calls: dict[str, Function] = {}
        self.samples: dict[str, list[Tensor]] = {}
        self.rows: dict[str, Row] = {}

    def wait(self, _: Any = None) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def with_gradients(self, call: Function) -> tuple[Tensor, ...]:
        value, wanted = call(*self.leaves), [one for one in self.leaves if getattr(one, "requires_grad", False)]
        self.cotangent = torch.randn_like(value) if self.cotangent is None else self.cotangent
        gradients = torch.autograd.grad(value, wanted, self.cotangent.to(value.dtype), materialize_grads=True)
        return value.detach(), *gradients

    @contextmanager
    def attempt(self, name: str) -> Iterator[Row]:
        """A peer that fails, or runs out of memory, is a result too."""
        try:
            yield self.rows.setdefault(name, {})
        except Exception as error:
            self.rows[name]["failed"] = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
        torch.cuda.empty_cache()

    def enter(self, name: str, make: Callable[..., Function]) -> None:
        with self.attempt(name) as row:
            start = time.perf_counter()
            (call := make(*self.plain))(*self.plain)
            found = self.with_gradients(call)
            self.samples[name] = [one.flatten()[:: max(1, one.numel() // SAMPLES)].double().cpu() for one in found]
            self.calls[name], row["first"] = call, time.perf_counter() - start

    def measure(self, name: str, budget: float) -> None:
        with self.attempt(name) as row:
            row["value"] = median_seconds(lambda: self.calls[name](*self.plain), self.wait, budget)
            row["grad"] = median_seconds(lambda: self.with_gradients(self.calls[name]), self.wait, budget)
            if self.is_gpu:
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                self.with_gradients(self.calls[name])
                row["memory"] = torch.cuda.max_memory_allocated() - before

    def compare(self) -> None:
        """Fails tkc if any of its results is far from the first peer's."""
        ours, theirs = self.samples.get("tkc"), next((s for name, s in self.samples.items() if name != "tkc"), None)
        if ours and theirs:
            tolerance = 0.05 if self.cotangent.element_size() == 2 else 3e-3
            if not all((a - b).norm() <= tolerance * b.norm() for a, b in zip(ours, theirs, strict=True)):
                self.rows["tkc"]["failed"] = "its results differ from the peer's"


def main(set_name: str, name: str, device: str, size: str, *peers: str) -> None:
    torch.backends.cudnn.allow_tf32 = False
    race = race_named(set_name)
    case, contest = (
        race.cases[name],
        Contest(race.cases[name], Draw(device, getattr(torch, race.dtype), size == "small")),
    )
    contest.enter("tkc", lambda *_: race.kernel(name))
    for peer, make in makers(case, device, peers).items():
        contest.enter(peer, make)
    contest.compare()
    print(MARK + "{}", flush=True)
    input()
    for contestant in contest.calls:
        contest.measure(contestant, 0 if size == "small" else 0.15)
    print(MARK + json.dumps(contest.rows), flush=True)


def makers(case: Case, device: str, peers: Sequence[str]) -> dict[str, Callable[..., Function]]:
    plain = {"eager": lambda *_: case.formula, "inductor": lambda *_: torch.compile(case.formula, dynamic=False)}
    found: dict[str, Callable[..., Function]] = {peer: make for peer, make in plain.items() if peer in peers}
    return found | dict(case.specialists if device == "cuda" and "specialists" in peers else {})


if __name__ == "__main__":
    main(*sys.argv[1:])
