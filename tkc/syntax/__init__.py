"""The front end: from the text of a spec to kernels in the IR.

source -> lines -> parser and tree_builder -> imports -> check, which for each kernel runs signature, then for each
statement expressions (names and types), ranges (inference) and bounds (safety), or calls (inlining).
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tkc.diagnostics import Diagnostic, Report
from tkc.ir.nodes import Kernel
from tkc.stack import with_deep_stack
from tkc.syntax.check import check_files
from tkc.syntax.imports import Importer
from tkc.syntax.source import decode
from tkc.tune_file import Entry


@dataclass(frozen=True)
class Spec:
    kernels: tuple[Kernel, ...]
    warnings: tuple[Diagnostic, ...] = ()
    text: str = ""
    imports: tuple[Path, ...] = ()  # those of its imports too
    tuned: tuple[Entry, ...] = ()  # from the .tune file beside it, where the caller has read that


def read_spec(
    source: str | bytes,
    filename: str = "<spec>",
    include: Sequence[str | os.PathLike[str]] = (),
    may_be_library: bool = False,
) -> Spec:
    """Parse and check a spec, or raise a `SpecError` with all that is wrong with it.

    Its imports are looked for beside `filename`, and then in the folders `include`. A library needs no kernel.
    """
    report = Report(decode(source, filename))
    importer = Importer(report, include)
    kernels = with_deep_stack(lambda: check_files(importer, report, may_be_library))
    return Spec(kernels, report.finish(), report.source.text, tuple(importer.paths))
