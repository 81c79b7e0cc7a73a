"""Notes where in the text a kernel's arrays and tests come from, for the errors of its calls."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

from tkc.diagnostics import Report, Span
from tkc.ir.nodes import Array, Origin, Site, Step, arrays_of


class Origins:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.statement = Span(0, 0)  # that is being checked
        self.sites: dict[Site, None] = {}
        self.arrays: dict[str, Origin] = {}

    def place(self, span: Span | None = None) -> str:
        """Such as `ops.tk:3`. It has no folder, so that a module's bytes do not depend on that."""
        span = span or self.statement
        source = span.source or self.report.source
        name = "".join(one if one.isprintable() and one not in "{}" else "?" for one in PurePath(source.filename).name)
        return f"{name}:{source.position(span.start)[0]}"

    def called(self, place: str) -> str:
        """A place in a kernel that the statement calls."""
        return f"{place}, called at {self.place()}"

    def add_array(self, array: Array, label: str, span: Span) -> None:
        if array.name not in self.arrays:
            self.arrays[array.name] = Origin(label, self.place(span))

    def add_statements(self, steps: Sequence[Step], targets: Sequence[str], span: Span) -> None:
        """All that a line became. An array is named after one of its targets, or else serves the first."""
        for array in arrays_of(steps) if targets else ():
            owners = (target for target in targets if f"{array.name}_".startswith(f"{target}_"))
            self.add_array(array, max(owners, key=len, default=targets[0]), span)
