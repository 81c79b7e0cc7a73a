"""Times the module of `--emit numba` beside the default one, and prints how many times slower it is.

Each has a process of its own. A time is the median of a synchronised call, as in `python -m benchmarks`.
"""

from __future__ import annotations

import argparse
import statistics

from benchmarks.__main__ import run_job
from benchmarks.main_set import MAIN
from benchmarks.worker import WORKLOADS

COLUMNS = ("value", "grad")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.emit_numba", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", metavar="A,B", default=",".join(MAIN), help="workloads (default: the main set)")
    parser.add_argument("--limit", type=float, default=60, metavar="SECONDS", help="for one module on one workload")
    options = parser.parse_args()
    names = options.only.split(",")
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"{unknown[0]} is none of {', '.join(WORKLOADS)}")

    default = dict(run_job("tkc", options.device, names, options.limit))
    ratios: dict[str, list[float]] = {column: [] for column in COLUMNS}
    print("| Workload | Value, ms | Times the default's | With gradients, ms | Times the default's | First call, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, row in run_job("numba", options.device, names, options.limit):
        if failure := row.get("failed") or default[name].get("failed"):
            print(f"| {name} | {failure} | | | | |", flush=True)
            continue
        for column in COLUMNS:
            ratios[column].append(row[column] / default[name][column])
        cells = " | ".join(f"{1e3 * row[column]:.3g} | {ratios[column][-1]:.1f}" for column in COLUMNS)
        print(f"| {name} | {cells} | {row['first']:.1f} |", flush=True)
    if ratios["value"]:
        value, grad = (statistics.geometric_mean(ratios[column]) for column in COLUMNS)
        print(f"| Geometric mean of {len(ratios['value'])} | | {value:.1f} | | {grad:.1f} | |")


if __name__ == "__main__":
    main()
