"""Draws the ratios of benchmark runs: `python -m benchmarks.chart OUT.png TITLE=RUN.json...`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.main_set import MAIN
from benchmarks.report import least_ratio

COLUMNS = {"value": "value", "grad": "value and gradient"}


def main(output: str, *runs: str) -> None:
    figure = Figure(figsize=(4.5 * len(runs), 4.6), layout="constrained")
    (panels,) = figure.subplots(1, len(runs), sharex=True, sharey=True, squeeze=False)
    for axes, run in zip(panels, runs, strict=True):
        title, _, path = run.rpartition("=")
        results = json.loads(Path(path).read_text())
        for shift, (column, label) in zip((-0.2, 0.2), COLUMNS.items(), strict=True):
            lengths = [(least_ratio(results[name], column) or 1) - 1 for name in MAIN]
            axes.barh([row + shift for row in range(len(MAIN))], lengths, 0.4, left=1, label=label)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xscale="log", xlabel="best peer's time / tkc's", ylim=(len(MAIN) - 0.4, -0.6))
        axes.set_yticks(range(len(MAIN)), list(MAIN))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
