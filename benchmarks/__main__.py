"""Checks tkc against PyTorch, then times it beside PyTorch eager, torch.compile (inductor) and JAX (xla).

A time is the median wall time of a synchronised public call, allocations included: the value alone, or the
value and every gradient for a dense random cotangent. Each contestant has its own process, and the machine
to itself. In the sets of `benchmarks/races/`, all go through PyTorch's autograd, and hand-tuned kernels (specialists)
take part. The exit status is 1 if tkc fails or is wrong anywhere.
"""

from __future__ import annotations

import argparse
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.keops import KEOPS_FORMULAS
from benchmarks.main_set import MAIN
from benchmarks.races.case import RACES
from benchmarks.races.runner import race_table, run_race
from benchmarks.recurrence_set import RECURRENCES
from benchmarks.report import PEERS, Results, table
from benchmarks.wider_set import WIDER
from benchmarks.worker import MARK, WORKLOADS, Row
from benchmarks.workload import HERE

SETS = {"main": MAIN, "wider": WIDER, "recurrences": RECURRENCES}
START_LIMIT = 120  # seconds for a worker's imports


def _collect(process: subprocess.Popen[str], rows: queue.Queue[Row]) -> None:
    for line in process.stdout or ():
        if line.startswith(MARK):
            rows.put(json.loads(line.removeprefix(MARK)))
    rows.put({"failed": f"the process ended with status {process.wait()}", "ended": True})


def run_job(job: str, device: str, names: list[str], limit: float) -> Iterator[tuple[str, Row]]:
    """A row for each workload. A worker that dies or overruns is replaced for the rest."""
    pending = list(names)
    while pending:
        command = [sys.executable, "-m", "benchmarks.worker", job, device, *pending]
        process = subprocess.Popen(command, cwd=HERE.parent, stdout=subprocess.PIPE, text=True)
        rows: queue.Queue[Row] = queue.Queue()
        threading.Thread(target=_collect, args=(process, rows), daemon=True).start()
        try:
            row = rows.get(timeout=START_LIMIT)
            if "failed" in row:
                yield from ((name, row) for name in pending)
                return
            while pending and "ended" not in row:
                row = rows.get(timeout=limit)
                yield pending.pop(0), row
        except queue.Empty:
            yield pending.pop(0), {"failed": f"no result in {limit:g} s"}
        finally:
            process.kill()
            process.wait()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--set", choices=[*SETS, "all", *RACES], default="main", help="all leaves out the races")
    add("--only", metavar="A,B", help="these workloads, from any set")
    add("--peers", help=f"any of {', '.join(PEERS)} and keops, or none; in a race, of eager, inductor and specialists")
    add("--jobs", type=int, default=os.cpu_count(), metavar="N", help="cases of a race that compile side by side")
    add("--small", action="store_true", help="run a race on tiny inputs, to check the values")
    add("--check", action=argparse.BooleanOptionalAction, help="compare with PyTorch first (default: if peers run)")
    add("--limit", type=float, default=60, metavar="SECONDS", help="for one contestant on one workload")
    add("--rounds", type=int, default=1, metavar="N", help="time all contestants N times in turn; keep the best")
    add("--warm", type=int, default=0, metavar="N", help="first fill torch.compile's cache from N processes")
    add("--json", type=Path, metavar="FILE", help="write every measurement here, as it arrives")
    add("--reuse", type=Path, metavar="FILE", help="take the times of peers that are not run from an earlier --json")
    options = parser.parse_args()
    if options.set in RACES:
        return options
    options.peers = [] if options.peers == "none" else options.peers.split(",") if options.peers else list(PEERS)
    options.names = options.only.split(",") if options.only else list(SETS.get(options.set, WORKLOADS))
    for given, known in ((options.peers, (*PEERS, "keops")), (options.names, WORKLOADS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]} is none of {', '.join(known)}")
    return options


def best_of(earlier: Row, later: Row) -> Row:
    """A neighbour on a shared machine can only slow a round down."""
    columns = {"value", "grad"}.intersection(earlier, later)
    return later | earlier | {column: min(earlier[column], later[column]) for column in columns}


def measure_all(options: argparse.Namespace) -> Results:
    earlier = json.loads(options.reuse.read_text()) if options.reuse else {}
    reused = set(PEERS).difference(options.peers)
    results = {name: {p: row for p, row in earlier.get(name, {}).items() if p in reused} for name in options.names}
    checks = bool(options.peers) if options.check is None else options.check
    for job in (["check"] if checks else []) + ["tkc", *options.peers] * options.rounds:
        names = [name for name in options.names if "failed" not in results[name].get(job, {})]
        if job == "tkc":
            names = [name for name in names if "failed" not in results[name].get("check", {})]
        elif job == "keops":
            names = [name for name in names if name in KEOPS_FORMULAS]
        elif job == "inductor":  # it would unroll every step of a loop, for minutes
            names = [name for name in names if name not in RECURRENCES]
        if options.device == "cuda":
            for name in (name for name in names if job in WORKLOADS[name].stalls):
                results[name][job] = {"failed": "not run, since it compiles this formula for minutes"}
            names = [name for name in names if job not in WORKLOADS[name].stalls]
        if job == "inductor" and options.warm:
            cold = [name for name in names if job not in results[name]]
            shares = [cold[start :: options.warm] for start in range(options.warm)]
            with ThreadPoolExecutor(options.warm) as pool:
                list(pool.map(list, (run_job("warm", options.device, share, options.limit) for share in shares)))
        for name, row in run_job(job, options.device, names, options.limit):
            results[name][job] = best_of(results[name].get(job, {}), row)
            print(f"{job:9} {name:21} {row}", file=sys.stderr, flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1) + "\n")
    return results


def race(options: argparse.Namespace) -> int:
    names, peers = ((given or "").replace(",", " ").split() for given in (options.only, options.peers))
    results = run_race(options.set, names, options.device, "small" if options.small else "full", peers, options.jobs)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"The {options.set} set on {options.device}:\n\n{race_table(results)}")
    return any("failed" in rows["tkc"] for rows in results.values())


def main() -> int:
    options = parse_options()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TKC_CACHE_DIR"] = cache
        if options.set in RACES:
            return race(options)
        results = measure_all(options)
    for title, members in SETS.items():
        if chosen := {name: rows for name, rows in results.items() if name in members}:
            origin = f", with peers' times from {options.reuse}" if options.reuse else ""
            print(f"The {title} set on {options.device}{origin}:\n\n{table(chosen)}")
    return any("failed" in rows.get(job, {}) for rows in results.values() for job in ("check", "tkc"))


if __name__ == "__main__":
    sys.exit(main())
