"""From a checked spec to a module: its source, or the module itself."""

from __future__ import annotations

import linecache
import os
import warnings
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType

from tkc.codegen.bundle import digest_of
from tkc.codegen.module import GENERATED_MARK, SECTION_RULE, emit_module
from tkc.codegen.numba_module import emit_numba_module
from tkc.diagnostics import SpecWarning
from tkc.stack import with_deep_stack
from tkc.syntax import Spec, read_spec

__all__ = ["GENERATED_MARK", "compile_source", "compile_spec", "load"]

TARGETS = ("all", "cpu", "cuda")
ORDERS = (0, 1, 2)
EMITTERS = {"default": emit_module, "numba": emit_numba_module}


def compile_spec(spec: Spec, *, filename: str, target: str = "all", order: int = 1, emit: str = "default") -> str:
    """The module's source. Only the last part of `filename` is used, so the bytes do not depend on the folder."""
    if target not in TARGETS:
        raise ValueError(f"target must be one of {TARGETS}, but is {target!r}")
    if order not in ORDERS:
        raise ValueError(f"order must be one of {ORDERS}, but is {order!r}")
    if emit not in EMITTERS:
        raise ValueError(f"emit must be one of {tuple(EMITTERS)}, but is {emit!r}")
    if emit == "numba" and order > 1:
        raise ValueError('emit="numba" has first derivatives only, so order must be 0 or 1')
    return EMITTERS[emit](spec.kernels, filename=Path(filename).name, target=target, order=order)


def compile_source(
    text: str | bytes, *, target: str = "all", order: int = 1, filename: str = "<spec>", emit: str = "default"
) -> str:
    """The source of the module for a spec."""
    return _compile(text, filename, target, order, emit)


def load(
    path_or_text: str | os.PathLike[str], *, target: str = "all", order: int = 1, emit: str = "default"
) -> ModuleType:
    """Compiles a spec and returns its module, writing no file. A string is a path if it is one line ending in .tk."""
    if isinstance(path_or_text, str) and ("\n" in path_or_text or not path_or_text.endswith(".tk")):
        source = _compile(path_or_text, "<spec>", target, order, emit)
    else:
        path = Path(path_or_text)
        source = _compile(path.read_bytes(), str(path), target, order, emit)
    return with_deep_stack(lambda: as_module(source))


def _compile(text: str | bytes, filename: str, target: str, order: int, emit: str) -> str:
    """Warns at the line that called `load` or `compile_source`."""
    spec = with_deep_stack(lambda: read_spec(text, filename))
    for diagnostic in spec.warnings:
        warnings.warn(str(diagnostic), SpecWarning, stacklevel=3)
    return with_deep_stack(lambda: compile_spec(spec, filename=filename, target=target, order=order, emit=emit))


def as_module(source: str) -> ModuleType:
    module = ModuleType(f"tkc_{digest_of([source])}")
    vars(module)["__source__"] = source  # lets kernels be pickled by value
    for section in source.split(f"\n{SECTION_RULE}\n"):
        exec(_compile_section(section), vars(module))
    return module


@lru_cache(maxsize=256)
def _compile_section(code: str) -> CodeType:
    """Modules have most of the runtime in common, so Python need compile it only once."""
    origin = f"<tkc {digest_of([code])[:8]}>"
    linecache.cache[origin] = (len(code), None, code.splitlines(keepends=True), origin)  # for tracebacks
    return compile(code, origin, "exec")  # it inherits this file's `from __future__ import annotations`
