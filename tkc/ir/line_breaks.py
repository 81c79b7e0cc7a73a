"""Breaks a long line of source at its loosest operators, and then inside its brackets."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

WIDTH = 100
INDENT = "    "
# Loosest first. A line may end where one of these matches.
BREAKS = [
    re.compile(pattern)
    for pattern in (
        "(?<=,) ",
        " (?=(if|else) )",
        " (?=or )",
        " (?=and )",
        " (?=[<>]=? |[=!]= )",
        " (?=[-+] )",
        " (?=[*/%])",
    )
]
_DEPTH_STEPS = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


def statement_lines(left: str, value: str, clauses: str = "", width: int = WIDTH) -> list[str]:
    """The indented lines of `left value clauses`, where `left` ends with its `=` and `clauses` starts with `where`."""
    line, clauses = f"{INDENT}{left} {value}", f" {clauses}" if clauses else ""
    if len(line + clauses) <= width:
        return [line + clauses]
    lines = [f"{INDENT}{left} (", *broken(value, 2 * INDENT, width), f"{INDENT})"]
    if clauses and len(line) + 2 <= width:
        lines = [line]
    if len(lines[-1] + clauses) <= width:
        return [*lines[:-1], lines[-1] + clauses]
    *continued, last = lines[-1], *broken(clauses.lstrip(), 2 * INDENT, width - 2)
    return [*lines[:-1], *(f"{line} \\" for line in continued), last]


def broken(text: str, indent: str, width: int = WIDTH, breaks: Sequence[re.Pattern[str]] = BREAKS) -> list[str]:
    """Lines for `text`, which stands where a line may continue."""
    if len(indent + text) <= width:
        return [indent + text]
    depths = _depths(text)
    for pattern in breaks:
        if places := [found.start() for found in pattern.finditer(text) if depths[found.start()] == 0]:
            parts = [text[start + 1 : stop] for start, stop in pairwise([-1, *places, len(text)])]
            return [line for row in _rows(parts, width - len(indent)) for line in broken(row, indent, width, breaks)]
    return bracket_opened(text, indent, width, breaks)


def bracket_opened(text: str, indent: str, width: int = WIDTH, breaks: Sequence[re.Pattern[str]] = BREAKS) -> list[str]:
    """With what the longest pair of brackets holds on lines of its own, if `text` is too long."""
    edges = [place for place, pair in enumerate(pairwise(_depths(text))) if pair in ((0, 1), (1, 0))]
    start, stop = max(zip(edges[::2], edges[1::2], strict=True), key=lambda pair: pair[1] - pair[0], default=(0, 0))
    if len(indent + text) <= width or stop - start < 2:
        return [indent + text]
    return [
        indent + text[: start + 1],
        *broken(text[start + 1 : stop], indent + INDENT, width, breaks),
        indent + text[stop:],
    ]


def _depths(text: str) -> list[int]:
    """How many brackets are open before each character, and at the end."""
    return [0, *accumulate(_DEPTH_STEPS.get(character, 0) for character in text)]


def _rows(parts: list[str], width: int) -> list[str]:
    rows = parts[:1]
    for part in parts[1:]:
        if len(rows[-1]) + 1 + len(part) <= width:
            rows[-1] += f" {part}"
        else:
            rows.append(part)
    return rows
