"""Runs workloads in worker processes. They compile side by side, and are then timed one at a time."""

from __future__ import annotations

import json
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.report import MARK, OURS, Results, Row
from benchmarks.workload import HERE

FRAMEWORK_OF = {"eager": "torch", "inductor": "torch", "keops": "torch", "xla": "jax"}


class Worker:
    """One that dies or overruns is replaced at the next command."""

    def __init__(self, framework: str, device: str, peers: Sequence[str], limit: float) -> None:
        self.framework, self.limit = framework, limit
        self.command = [sys.executable, "-m", "benchmarks.worker", framework, device, *peers]
        self.process: subprocess.Popen[str] | None = None

    def ask(self, command: str, name: str) -> dict[str, Row]:
        pipe = subprocess.PIPE
        process = self.process or subprocess.Popen(self.command, cwd=HERE.parent, stdin=pipe, stdout=pipe, text=True)
        self.process, watchdog = process, threading.Timer(self.limit, process.kill)
        watchdog.start()
        print(command, name, file=process.stdin, flush=True)
        line = next((line for line in process.stdout or () if line.startswith(MARK)), None)
        watchdog.cancel()
        if line:
            return json.loads(line.removeprefix(MARK))  # type: ignore[no-any-return]
        self.stop()
        cause = f"the process of tkc and its peers in {self.framework} died, or gave no result in {self.limit:g} s"
        return {OURS[self.framework]: {"failed": cause}}

    def stop(self) -> None:
        if self.process:
            with self.process:
                self.process.kill()
        self.process = None


def best_of(earlier: Row, later: Row) -> Row:
    """A neighbour on a shared machine can only slow a round down."""
    columns = {"value", "grad"}.intersection(earlier, later)
    return later | earlier | {column: min(earlier[column], later[column]) for column in columns}


def workers_for(device: str, peers: Sequence[str], jobs: int, limit: float) -> list[Worker]:
    """PyTorch gets the larger share of the jobs, since torch.compile is the slowest to compile."""
    own = {framework: [peer for peer in peers if FRAMEWORK_OF[peer] == framework] for framework in OURS}
    counts = {"jax": max(jobs // 3, 1) if own["jax"] else 0}
    counts["torch"] = max(jobs - counts["jax"], 1) if own["torch"] or not own["jax"] else 0
    return [Worker(framework, device, own[framework], limit) for framework in OURS for _ in range(counts[framework])]


def run_workloads(
    names: Sequence[str], workers: Sequence[Worker], rounds: int, show: Callable[[Results], None]
) -> Results:
    """Calls `show` with the results so far, after each measurement."""
    results: Results = {name: {} for name in names}
    queues: dict[str, Iterator[str]] = {framework: iter(names) for framework in OURS}
    owners: dict[str, list[Worker]] = {name: [] for name in names}

    def record(name: str, rows: dict[str, Row]) -> None:
        results[name] |= {who: best_of(results[name].get(who, {}), row) for who, row in rows.items()}

    def compile_share(worker: Worker) -> None:
        for name in queues[worker.framework]:
            record(name, worker.ask("compile", name))
            owners[name] += [worker] if worker.process else []

    try:
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(compile_share, workers))
        for name in [*names] * rounds:
            for worker in owners[name]:
                record(name, worker.ask("time", name))
            print(f"{name:21} {results[name]}", file=sys.stderr, flush=True)
            show(results)
    finally:
        for worker in workers:
            worker.stop()
    return results
