"""The front end: from the text of a spec to kernels in the IR.

source -> lines -> parser and tree_builder -> check, which for each kernel runs signature, then for each statement
expressions (names and types), ranges (inference) and bounds (safety), or calls (inlining).
"""

from __future__ import annotations

from dataclasses import dataclass

from tkc.diagnostics import Diagnostic, Report
from tkc.ir.nodes import Kernel
from tkc.stack import with_deep_stack
from tkc.syntax.check import check_file
from tkc.syntax.parser import parse_file
from tkc.syntax.source import decode


@dataclass(frozen=True)
class Spec:
    kernels: tuple[Kernel, ...]
    warnings: tuple[Diagnostic, ...] = ()
    text: str = ""


def read_spec(source: str | bytes, filename: str = "<spec>") -> Spec:
    """Parse and check a spec, or raise a `SpecError` with all that is wrong with it."""
    report = Report(decode(source, filename))
    kernels = with_deep_stack(lambda: check_file(parse_file(report), report))
    return Spec(kernels, report.finish(), report.source.text)
