"""Checks tkc against its peers, then times it beside PyTorch eager, torch.compile (inductor) and JAX (xla).

A time is the median wall time of a synchronised public call, allocations included: the value alone, or the value and
every gradient for a dense random cotangent. tkc is called as each peer is: through PyTorch's autograd, and under
`jax.jit`. In the sets of `benchmarks/races/` hand-tuned kernels (specialists) take part, and JAX does not. The exit
status is 1 if tkc fails or is wrong anywhere.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.races.case import RACES
from benchmarks.races.runner import race_table, run_race
from benchmarks.report import OURS, PEERS, Results, table
from benchmarks.runner import FRAMEWORK_OF, run_workloads, workers_for
from benchmarks.sets import SETS, WORKLOADS


def names_in(text: str) -> list[str]:
    return text.replace(",", " ").split()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, add_list = parser.add_argument, partial(parser.add_argument, type=names_in, default=[], metavar="A,B")
    add_list("--set", default=["main"], help=f"of {', '.join(SETS)}, or all for those; or one of {', '.join(RACES)}")
    add_list("--only", help="these workloads, from any set")
    add_list("--peers", help=f"of {', '.join(FRAMEWORK_OF)}, or none; in a race, of eager, inductor and specialists")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--jobs", type=int, default=os.cpu_count(), metavar="N", help="processes that compile side by side")
    add("--small", action="store_true", help="run a race on tiny inputs, to check the values")
    add("--limit", type=float, default=180, metavar="SECONDS", help="to compile or to time one workload")
    add("--rounds", type=int, default=1, metavar="N", help="time all contestants N times in turn; keep the best")
    add("--json", type=Path, metavar="FILE", help="write every measurement here, as it arrives")
    options = parser.parse_args()
    if len(options.set) == 1 and options.set[0] in RACES:
        return options
    options.set = list(SETS) if options.set == ["all"] else options.set
    options.peers = [] if options.peers == ["none"] else options.peers or list(PEERS)
    for given, known in ((options.set, SETS), (options.peers, FRAMEWORK_OF), (options.only, WORKLOADS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]} is none of {', '.join(known)}")
    return options


def save(path: Path | None, results: Results) -> None:
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")


def race(options: argparse.Namespace) -> Results:
    (name,), size = options.set, "small" if options.small else "full"
    results = run_race(name, options.only, options.device, size, options.peers, options.jobs)
    save(options.json, results)
    print(f"The {name} set on {options.device}:\n\n{race_table(results)}")
    return results


def workloads(options: argparse.Namespace) -> Results:
    names = options.only or [name for title in options.set for name in SETS[title]]
    workers = workers_for(options.device, options.peers, options.jobs, options.limit)
    results = run_workloads(names, workers, options.rounds, partial(save, options.json))
    for title, members in SETS.items():
        if chosen := {name: rows for name, rows in results.items() if name in members}:
            print(f"The {title} set on {options.device}:\n\n{table(chosen)}")
    return results


def main() -> int:
    options = parse_options()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TKC_CACHE_DIR"] = cache
        results = race(options) if options.set[0] in RACES else workloads(options)
    return any("failed" in rows.get(ours, {}) for rows in results.values() for ours in OURS.values())


if __name__ == "__main__":
    sys.exit(main())
