"""The table of results."""

from __future__ import annotations

from statistics import geometric_mean, median

from benchmarks.worker import Row

PEERS = ("eager", "inductor", "xla")
Results = dict[str, dict[str, Row]]  # by workload, then by job


def _comparison(rows: dict[str, Row], column: str, ratios: list[float]) -> list[str]:
    ours = rows.get("tkc", {}).get(column)
    best = min(((rows[peer][column], peer) for peer in PEERS if column in rows.get(peer, {})), default=None)
    cells = [f"{1e3 * ours:.4g}" if ours else "", f"{1e3 * best[0]:.4g} {best[1]}" if best else "", ""]
    if ours and best:
        ratios.append(best[0] / ours)
        cells[2] = f"{ratios[-1]:.2f}"
    return cells


def _share(rows: dict[str, Row]) -> str:
    """Of the hardware's limit, for the value."""
    check, ours = rows.get("check", {}), rows.get("tkc", {})
    return f"{check['least'] / ours['value']:.0%} {check['bound']}" if "least" in check and "value" in ours else ""


def table(results: Results) -> str:
    """Markdown. A ratio is the best peer's time over tkc's."""
    ratios: dict[str, list[float]] = {"value": [], "grad": []}
    header = ["Workload", "Value, ms", "Best peer", "Ratio", "With gradient, ms", "Best peer", "Ratio", "First call, s"]
    lines, first_calls = [[*header, "Share of the limit"], ["---"] + ["--:"] * 8], []
    for name, rows in results.items():
        # Whichever ran first met an empty cache.
        first = [rows[job]["first"] for job in ("check", "tkc") if "first" in rows.get(job, {})][:1]
        first_calls += first
        cells = [cell for column in ratios for cell in _comparison(rows, column, ratios[column])]
        lines.append([name, *cells, f"{first[0]:.2f}" if first else "", _share(rows)])
    if ratios["value"]:
        for label, summary in ((f"Geometric mean of {len(ratios['value'])}", geometric_mean), ("Worst", min)):
            value, grad = (f"**{summary(column):.2f}**" for column in ratios.values())
            lines.append([f"**{label}**", "", "", value, "", "", grad, "", ""])
    notes = [f"Median first call: {median(first_calls):.2f} s."] if first_calls else []
    if rates := next((rows["check"]["rates"] for rows in results.values() if "rates" in rows.get("check", {})), None):
        notes.append(
            "The limits, in a nanosecond: " + ", ".join(f"{rate / 1e9:.1f} {unit}" for unit, rate in rates.items())
        )
    for name, rows in results.items():
        if all("value" in rows.get(job, {}) for job in ("tkc", "keops")):
            value, grad = (rows["keops"][column] / rows["tkc"][column] for column in ratios)
            notes.append(f"- {name}: KeOps takes {value:.1f} times as long, and {grad:.1f} times with the gradient.")
        notes += [f"- {name}, {job}: {row['failed']}" for job, row in rows.items() if "failed" in row]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes, ""])
