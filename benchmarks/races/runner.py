"""Runs a set's cases. They compile side by side, and are then timed one at a time."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks.races.case import race_named
from benchmarks.report import COLUMNS, MARK, Results, Row
from benchmarks.workload import HERE


def answer(worker: subprocess.Popen[str]) -> dict[str, Row]:
    line = next((line for line in worker.stdout or () if line.startswith(MARK)), None)
    return json.loads(line.removeprefix(MARK)) if line else {"tkc": {"failed": f"it ended with {worker.wait()}"}}


def run_race(set_name: str, names: Sequence[str], device: str, size: str, peers: Sequence[str], jobs: int) -> Results:
    """Without `names` or `peers`, those of the set."""
    race, results = race_named(set_name), Results()
    names, command = names or list(race.cases), [sys.executable, "-m", "benchmarks.races.worker", set_name]
    for first in range(0, len(names), jobs):
        workers = {
            name: subprocess.Popen(
                [*command, name, device, size, *(peers or race.peers)],
                cwd=HERE.parent,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for name in names[first : first + jobs]
        }
        results |= {name: answer(worker) for name, worker in workers.items()}
        for name, worker in workers.items():
            with worker:
                if not results[name]:
                    print(file=worker.stdin, flush=True)
                    results[name] = answer(worker)
                worker.kill()
    return results


def race_table(results: Results) -> str:
    """Markdown. A ratio is the best peer's time over tkc's."""
    header = ["Case", "Value, ms", "Best peer", "Ratio", "With gradient, ms", "Best peer", "Ratio"]
    lines, notes = [[*header, "MB, tkc / least peer", "First calls, s"], ["---"] + ["--:"] * 8], []
    ratios: dict[str, list[float]] = {column: [] for column in COLUMNS}
    for name, rows in results.items():
        notes += [f"- {name}, {contestant}: {row['failed']}" for contestant, row in rows.items() if "failed" in row]
        ours, peers = rows["tkc"], {peer: row for peer, row in rows.items() if peer != "tkc" and "grad" in row}
        if "failed" in ours or not peers:
            continue
        cells = [name]
        for column in COLUMNS:
            best, peer = min((row[column], peer) for peer, row in peers.items())
            ratios[column].append(best / ours[column])
            cells += [f"{1e3 * ours[column]:.3g}", f"{1e3 * best:.3g} {peer}", f"{ratios[column][-1]:.2f}"]
        least = min((row["memory"] for row in peers.values() if "memory" in row), default=None)
        memory = "" if least is None else f"{ours['memory'] / 2**20:.0f} / {least / 2**20:.0f}"
        lines.append([*cells, memory, f"{ours['first']:.1f}"])
    for label, summary in ((f"Geometric mean of {len(lines) - 2}", geometric_mean), ("Worst", min)):
        if ratios["value"]:
            value, grad = (f"**{summary(column):.2f}**" for column in ratios.values())
            lines.append([f"**{label}**", "", "", value, "", "", grad, "", ""])
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes, ""])
