"""Times the module of `--emit numba` beside the default one, and prints how many times as long it takes.

The two take turns, and each keeps its best time. On the CPU that is the processor time of a call on one thread, which
other programs hardly disturb. On a GPU it is the wall time of a synchronised call. Their results must agree.
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from functools import partial

import numba

from benchmarks.main_set import MAIN
from benchmarks.peers import Call
from benchmarks.sets import WORKLOADS, kernel_of, value_and_gradients
from benchmarks.workload import array_module, random_like
from tkc.commands.timing import waiter

HEADER = """\
| Workload | Value, ms | Times the default's | With gradient, ms | Times the default's | First call, s |
|---|--:|--:|--:|--:|--:|"""


class Comparison:
    """One workload, compiled and checked in both modules."""

    def __init__(self, name: str, device: str) -> None:
        workload, xp = WORKLOADS[name], array_module(device)
        arrays = workload.draw(getattr(workload, device), xp)
        self.name, self.wait = name, waiter(device)
        self.clock = time.process_time if device == "cpu" else time.perf_counter
        default, plain = kernel_of(workload), kernel_of(workload, emit="numba")
        cotangent = random_like(xp, default(*arrays))
        self.first_call = self.seconds(partial(plain, *arrays))
        self.default, self.plain = (
            (partial(kernel, *arrays), partial(value_and_gradients, kernel, arrays, cotangent))
            for kernel in (default, plain)
        )
        (expected, slopes), (found, gradients) = self.default[1](), self.plain[1]()
        for have, want in zip((found, *gradients), (expected, *slopes), strict=True):
            # A near tie may have another winner, which moves a few entries of a gradient.
            if xp.mean(xp.abs(have - want) <= 1e-3 * xp.abs(want).max()) < 0.999:
                raise AssertionError(f"the two modules disagree on {name}")

    def seconds(self, call: Call) -> float:
        start = self.clock()
        self.wait(call())
        return self.clock() - start

    def measure(self, rounds: int) -> tuple[str, list[float]]:
        """A row of the table, and its two ratios."""
        cells, ratios = [], []
        for default, plain in zip(self.default, self.plain, strict=True):
            usual = own = math.inf
            for _ in range(rounds):
                usual, own = min(usual, self.seconds(default), self.seconds(default)), min(own, self.seconds(plain))
            ratios.append(own / usual)
            cells += [f"{1e3 * own:.4g}", f"{own / usual:.1f}"]
        return f"| {self.name} | {' | '.join(cells)} | {self.first_call:.1f} |", ratios


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.emit_numba", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", metavar="A,B", default=",".join(MAIN), help="workloads (default: the main set)")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="turns of each module")
    options = parser.parse_args()
    names = options.only.split(",")
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"{unknown[0]} is none of {', '.join(WORKLOADS)}")

    numba.set_num_threads(1)  # which both modules follow
    all_ratios = []
    print(HEADER)
    for name in names:
        row, ratios = Comparison(name, options.device).measure(options.rounds)
        print(row, flush=True)
        all_ratios.append(ratios)
    value, gradient = map(statistics.geometric_mean, zip(*all_ratios, strict=True))
    print(f"| **Geometric mean of {len(names)}** | | **{value:.1f}** | | **{gradient:.1f}** | |")


if __name__ == "__main__":
    main()
