"""Assembles a module: the spec, the kernels, and then the runtime or the import of it."""

from __future__ import annotations

import io
import keyword
import textwrap
import tokenize
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import jinja2

from tkc.codegen.kernels import emit_kernel
from tkc.codegen.names import BUILTINS_USED, RUNTIME_ALIAS
from tkc.codegen.stubs import emit_stubs
from tkc.codegen.templates import TEMPLATES
from tkc.codegen.wrapping import WIDTH
from tkc.ir.nodes import Kernel, Parameter
from tkc.ir.printer import format_extents
from tkc.ir.types import BY_NAME
from tkc.ir.walk import fresh_name
from tkc.pipeline import KernelPrograms
from tkc.runtime.sources import (
    GENERATED_MARK,
    RUNTIME_DIGEST,
    RUNTIME_END,
    RUNTIME_PACKAGE,
    RUNTIME_START,
    SOURCES,
    digest_of,
)
from tkc.tune_file import Labels
from tkc.version import __version__

_ALWAYS_EXPORTED = ("OneHot", "cpu", "gpu")


class KernelSection(NamedTuple):
    name: str
    signature: str
    source: str
    definition: str  # an expression


def emit_module(
    spec: str,
    programs: Sequence[KernelPrograms],
    *,
    filename: str,
    target: str,
    order: int,
    disabled: Sequence[str],
    package: str | None,
    tuned: Labels,
) -> str:
    """The module imports the runtime from `package`, or else carries it. Its head names the `disabled` passes."""
    names = python_names([one.kernel for one in programs])
    taken = set(names)
    emitted = [emit_kernel(one, taken) for one in programs]
    sources, alias = _out_of_the_way([one.source.strip("\n") for one in emitted], names)
    kernels = [
        KernelSection(name, name + _signature(one.kernel), source, text.definition)
        for one, name, source, text in zip(programs, names, sources, emitted, strict=True)
    ]
    return _template().render(
        mark=f"{GENERATED_MARK} {__version__}. Do not edit: change the spec, and compile it again.",
        rule="# " + "=" * (WIDTH - 2),
        filename=filename,
        target=target,
        order=order,
        signatures=[kernel.signature for kernel in kernels],
        exported=[*names, *_ALWAYS_EXPORTED],
        spec=spec,
        disabled=disabled,
        kernels=kernels,
        stubs=emit_stubs([one.kernel for one in programs], names, [kernel.signature for kernel in kernels], taken),
        tk=alias,
        files=fresh_name("_RUNTIME", taken),
        importer=fresh_name("_importer", taken),
        module=fresh_name("_module", taken),
        runtime_start=RUNTIME_START,
        runtime_end=RUNTIME_END,
        package=package,
        sources=SOURCES,
        embedded_name=RUNTIME_PACKAGE,
        runtime_digest=RUNTIME_DIGEST,
        digest=digest_of([RUNTIME_DIGEST, target, str(order), *names, *sources, *([ascii(tuned)] if tuned else [])]),
        tuned=tuned,
        devices='("cpu", "cuda")' if target == "all" else f'("{target}",)',
    )


def _out_of_the_way(sources: Sequence[str], names: Sequence[str]) -> tuple[Sequence[str], str]:
    """A kernel keeps its name, so a built-in or the runtime's alias gives way. Gives the sources and the alias."""
    alias = RUNTIME_ALIAS
    if alias in names:
        while alias in names or any(alias in source for source in sources):
            alias += "_"
    spellings = {name: f"{alias}.builtins.{name}" for name in BUILTINS_USED if name in names}
    if alias != RUNTIME_ALIAS:
        spellings[RUNTIME_ALIAS] = alias
    return [_respelled(source, spellings) for source in sources] if spellings else sources, alias


def _respelled(source: str, spellings: Mapping[str, str]) -> str:
    """No variable has such a name, so wherever one stands, other than as an attribute, it is the global."""
    lines = io.StringIO(source).readlines()
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(source).readline))):
        (row, start), (_, stop) = token.start, token.end
        if token.string in spellings and not token.line[:start].endswith("."):
            lines[row - 1] = lines[row - 1][:start] + spellings[token.string] + lines[row - 1][stop:]
    return "".join(lines)


def python_names(kernels: Sequence[Kernel]) -> list[str]:
    """A keyword, a name that the module exports anyway, or one like `__all__` gains an underscore."""
    taken = {kernel.name for kernel in kernels}

    def is_reserved(name: str) -> bool:
        return keyword.iskeyword(name) or name in _ALWAYS_EXPORTED or (name.startswith("__") and name.endswith("__"))

    return [_claim(kernel.name, taken) if is_reserved(kernel.name) else kernel.name for kernel in kernels]


def _signature(kernel: Kernel) -> str:
    def declaration(parameter: Parameter) -> str:
        array = parameter.array
        kind = parameter.stored or next(name for name, candidate in BY_NAME.items() if candidate == array.type)
        extents = f"[{', '.join(format_extents(array))}]" if array.shape else ""
        return f"{array.name}: {kind}{extents}" + ("" if parameter.default is None else f" = {parameter.default}")

    return f"({', '.join(map(declaration, kernel.parameters))}) -> {', '.join(r.name for r in kernel.results)}"


def _claim(name: str, taken: set[str]) -> str:
    name += "_"
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _as_docstring(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()  # Python 3.13 refuses a docstring with a lone surrogate
    return _as_literal(text)[1:-1]


def _as_literal(text: str) -> str:
    escaped = (
        character if character.isprintable() else ascii(character)[1:-1] for character in text.replace("\\", "\\\\")
    )
    return '"' + "".join(escaped).replace('"', '\\"') + '"'


def _as_comment(text: str) -> str:
    """The text is indented, so that no line of it can pass for the module's own. Control characters become spaces."""
    lines = (line.expandtabs(4) for line in text.strip().split("\n"))
    printable = ("".join(character if character.isprintable() else " " for character in line) for line in lines)
    return "\n".join(f"#     {line}".rstrip() for line in printable)


def _filled(text: str, first: str, later: str) -> str:
    """The text on lines that start with `first`, and then with `later`."""
    return textwrap.fill(
        text, WIDTH, initial_indent=first, subsequent_indent=later, break_long_words=False, break_on_hyphens=False
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(docstring=_as_docstring, literal=_as_literal, comment=_as_comment, filled=_filled)
    return environment.from_string((TEMPLATES / "module.py.j2").read_text(encoding="utf-8"))
