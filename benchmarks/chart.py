"""Draws the ratios of benchmark runs: `python -m benchmarks.chart OUT.png TITLE=RUN.json...`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.main_set import MAIN
from benchmarks.report import PEERS, Results

COLUMNS = {"value": "value", "grad": "value and gradient"}


def ratios(results: Results, column: str) -> list[float]:
    best = [
        min(results[name][peer][column] for peer in PEERS if column in results[name].get(peer, {})) for name in MAIN
    ]
    return [peer / results[name]["tkc"][column] for name, peer in zip(MAIN, best, strict=True)]


def main(output: str, *runs: str) -> None:
    figure = Figure(figsize=(4.5 * len(runs), 4.6), layout="constrained")
    for axes, run in zip(figure.subplots(1, len(runs), sharey=True, squeeze=False)[0], runs, strict=True):
        title, _, path = run.rpartition("=")
        for shift, (column, label) in zip((-0.2, 0.2), COLUMNS.items(), strict=True):
            lengths = [ratio - 1 for ratio in ratios(json.loads(Path(path).read_text()), column)]
            axes.barh([row + shift for row in range(len(MAIN))], lengths, 0.4, left=1, label=label)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xscale="log", xlabel="best peer's time / tkc's", ylim=(len(MAIN) - 0.4, -0.6))
        axes.set_yticks(range(len(MAIN)), list(MAIN))
        axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
