"""From a checked spec to a module: its source, or the module itself."""

from __future__ import annotations

import linecache
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from tkc.codegen.module import emit_module
from tkc.codegen.numba_module import emit_numba_module
from tkc.diagnostics import SpecWarning
from tkc.pipeline import PassRunner, all_programs, main_programs
from tkc.runtime.debug import COMPILE_TIME_SWITCHES
from tkc.runtime.sources import GENERATED_MARK, digest_of
from tkc.stack import with_deep_stack
from tkc.syntax import Spec, read_spec
from tkc.tune_file import Entry, labels_for, read_entries, tune_path

__all__ = ["GENERATED_MARK", "compile_source", "compile_spec", "load"]

TARGETS = ("all", "cpu", "cuda")
ORDERS = (0, 1, 2)
EMITTERS = ("default", "numba")
INSTALLED_RUNTIME = "tkc.runtime"

_Folders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def compile_spec(
    spec: Spec,
    *,
    filename: str,
    target: str = "all",
    order: int = 1,
    emit: str = "default",
    package: str | None = None,
    runner: PassRunner | None = None,
) -> str:
    """The module's source, which imports the runtime from `package` or else carries it.

    Only the last part of `filename` is used, so the bytes do not depend on the folder.
    """
    if target not in TARGETS:
        raise ValueError(f"target must be one of {TARGETS}, but is {target!r}")
    if order not in ORDERS:
        raise ValueError(f"order must be one of {ORDERS}, but is {order!r}")
    if emit not in EMITTERS:
        raise ValueError(f"emit must be one of {EMITTERS}, but is {emit!r}")
    if emit == "numba" and order > 1:
        raise ValueError('emit="numba" has first derivatives only, so order must be 0 or 1')
    runner, filename = runner or PassRunner(), Path(filename).name
    if emit == "numba":
        programs = [main_programs(kernel, order, runner) for kernel in spec.kernels]
        return emit_numba_module(programs, filename=filename, target=target, order=order)
    programs = [all_programs(kernel, order, runner) for kernel in spec.kernels]
    disabled = [name for name in COMPILE_TIME_SWITCHES if not runner.switches.allows(name)]
    labels = labels_for(spec.kernels, spec.tuned)
    return emit_module(
        spec.text,
        programs,
        filename=filename,
        target=target,
        order=order,
        disabled=disabled,
        package=package,
        tuned=labels,
    )


def compile_source(
    text: str | bytes,
    *,
    target: str = "all",
    order: int = 1,
    filename: str = "<spec>",
    emit: str = "default",
    include: _Folders = (),
) -> str:
    """The source of the module for a spec. Its imports lie beside `filename`, or in the folders `include`."""
    return _compile(text, filename, include, target, order, emit, None)


def load(
    path_or_text: str | os.PathLike[str],
    *,
    target: str = "all",
    order: int = 1,
    emit: str = "default",
    include: _Folders = (),
) -> ModuleType:
    """Compiles a spec and returns its module, writing no file. A string is a path if it is one line ending in .tk."""
    if isinstance(path_or_text, str) and ("\n" in path_or_text or not path_or_text.endswith(".tk")):
        source = _compile(path_or_text, "<spec>", include, target, order, emit, INSTALLED_RUNTIME)
    else:
        path = Path(path_or_text)
        tuned = read_entries(tune_path(path)) if emit == "default" else []
        source = _compile(path.read_bytes(), str(path), include, target, order, emit, INSTALLED_RUNTIME, tuned)
    return with_deep_stack(lambda: as_module(source))


def _compile(
    text: str | bytes,
    filename: str,
    include: _Folders,
    target: str,
    order: int,
    emit: str,
    package: str | None,
    tuned: Sequence[Entry] = (),
) -> str:
    """Warns at the line that called `load` or `compile_source`."""
    folders = [include] if isinstance(include, str | os.PathLike) else list(include)
    spec = with_deep_stack(lambda: replace(read_spec(text, filename, folders), tuned=tuple(tuned)))
    for diagnostic in spec.warnings:
        warnings.warn(str(diagnostic), SpecWarning, stacklevel=3)
    return with_deep_stack(
        lambda: compile_spec(spec, filename=filename, target=target, order=order, emit=emit, package=package)
    )


def as_module(source: str) -> ModuleType:
    module = ModuleType(f"tkc_{digest_of([source])}")
    vars(module)["__source__"] = source  # lets kernels be pickled by value
    origin = f"<{module.__name__}>"
    linecache.cache[origin] = (len(source), None, source.splitlines(keepends=True), origin)  # for tracebacks
    exec(compile(source, origin, "exec"), vars(module))
    return module
