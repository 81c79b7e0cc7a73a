"""The table of results."""

from __future__ import annotations

from statistics import geometric_mean, median
from typing import Any

MARK = "result: "  # sets a worker's rows apart from what libraries print
OURS = {"torch": "tkc", "jax": "tkc_jit"}  # the contestant that tkc is in each framework
RIVALS = {"tkc": ("eager", "inductor"), "tkc_jit": ("xla",)}
PEERS = ("eager", "inductor", "xla")
COLUMNS = ("value", "grad")

Row = dict[str, Any]
Results = dict[str, dict[str, Row]]  # by workload, then by contestant


def ratio(rows: dict[str, Row], ours: str, column: str) -> float | None:
    """The time of the best peer over that of tkc in the same framework."""
    times = [rows[peer][column] for peer in RIVALS[ours] if column in rows.get(peer, {})]
    own = rows.get(ours, {})
    return min(times) / own[column] if times and column in own and "failed" not in own else None


def least_ratio(rows: dict[str, Row], column: str) -> float | None:
    return min(filter(None, (ratio(rows, ours, column) for ours in RIVALS)), default=None)


def _cells(rows: dict[str, Row], column: str) -> list[str]:
    seconds, ratios = rows.get("tkc", {}).get(column), [ratio(rows, ours, column) for ours in RIVALS]
    return [f"{1e3 * seconds:.3g}" if seconds else "", *(f"{one:.2f}" if one else "" for one in ratios)]


def _share(ours: Row) -> str:
    """Of the hardware's limit, for the value."""
    return f"{ours['least'] / ours['value']:.0%} {ours['bound']}" if {"least", "value"} <= ours.keys() else ""


def summary(results: Results) -> str:
    """Each workload counts with the less favourable of its two ratios."""
    columns = [list(filter(None, (least_ratio(rows, column) for rows in results.values()))) for column in COLUMNS]
    if not all(columns):
        return ""
    means, worst = (" and ".join(f"{merge(one):.2f}" for one in columns) for merge in (geometric_mean, min))
    return f"Value, and with gradient: {means} in the geometric mean of {len(columns[0])}; {worst} at worst."


def table(results: Results) -> str:
    """Markdown. PyTorch and XLA give that peer's time over tkc's, called in the same way."""
    header = ["Workload", "Value, ms", "PyTorch", "XLA", "With gradient, ms", "PyTorch", "XLA", "Share of the limit"]
    lines, notes = [header, ["---"] + ["--:"] * 7], [summary(results)]
    for name, rows in results.items():
        lines.append(
            [name, *(cell for column in COLUMNS for cell in _cells(rows, column)), _share(rows.get("tkc", {}))]
        )
    firsts = [max(times) for rows in results.values() if (times := [r["first"] for r in rows.values() if "first" in r])]
    notes += [f"Median first call: {median(firsts):.2f} s."] if firsts else []
    for name, rows in results.items():
        if all("grad" in rows.get(job, {}) for job in ("tkc", "keops")):
            value, grad = (rows["keops"][column] / rows["tkc"][column] for column in COLUMNS)
            notes.append(f"- {name}: KeOps takes {value:.1f} times as long, and {grad:.1f} times with the gradient.")
        notes += [f"- {name}, {job}: {row['failed']}" for job, row in rows.items() if "failed" in row]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *filter(None, notes), ""])
