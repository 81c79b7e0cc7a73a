"""Assembles the module from the templates, with only the functions that its kernels call."""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterable, Sequence
from functools import cache

import jinja2

from tkc.codegen.module import python_names
from tkc.codegen.numba_module.operations import table_code
from tkc.codegen.numba_module.programs import write_kernel
from tkc.codegen.numba_module.text import INDENT, Names, identifiers, renamed, string, wrapped
from tkc.codegen.templates import TEMPLATES
from tkc.ir.nodes import Apply, Kernel
from tkc.ir.types import INT, Kind, Precision
from tkc.ir.walk import all_expressions, nodes
from tkc.pipeline import KernelPrograms
from tkc.runtime.sources import GENERATED_MARK
from tkc.version import __version__

_MODULES = ("cmath", "functools", "math", "sys", "np", "namedtuple", "mock", "Parameter", "Signature", "njit", "prange")
_DEFINED = ("Call", "Kernel", "scalar", "on_cpu", "on_gpu", "PINNED", "NARROW", "bfloat16")
_VARIABLES = ("call", "real", "cplx", "faults", "wrt", "backward", "message")
_BUILTINS = ("abs", "complex", "int", "max", "min", "range", "reversed", "IndexError", "ValueError")


def emit_numba_module(programs: Sequence[KernelPrograms], *, filename: str, target: str, order: int) -> str:
    kernels = [one.kernel for one in programs]
    names, functions = python_names(kernels), _functions()
    reserved = {*_MODULES, *_DEFINED, *_VARIABLES, *_BUILTINS, *functions, *set(names).intersection(dir(builtins))}
    top_level, has_complex = Names({*reserved, *names}), any(map(_has_complex, kernels))
    # Until the end each kernel has a stand-in for its name, so that whatever else has that name can give way.
    stand_ins = [top_level.fresh("_" * len(name)) for name in names]
    sources = [write_kernel(one, top_level, {*reserved, *stand_ins}, has_complex) for one in programs]
    lines = [line for source in sources for nest in source.nests for line in nest.lines]
    arguments = [array for kernel in kernels for array in kernel.arguments]
    parameters = [parameter for kernel in kernels for parameter in kernel.parameters]
    result_types = [stored for kernel in kernels for _, stored in kernel.result_types]
    parts = nodes(*(root for kernel in kernels for root in all_expressions(kernel.statements)))
    tables = dict(table_code(part) for part in parts if isinstance(part, Apply) and part.op == "choose")

    def render(modules: Iterable[str], shadowed: Sequence[str]) -> str:
        return _template("module").render(
            mark=f"{GENERATED_MARK} {__version__}",
            filename=re.sub(r"[^\w.<>+-]", "?", filename, flags=re.ASCII)[:40],
            target=target,
            order=order,
            modules=modules,
            shadowed=shadowed,
            tables=tables,
            functions=[functions[name] for name in _called(lines)],
            kernels=list(zip(stand_ins, names, sources, strict=True)),
            has_defaults=any(one.default is not None for kernel in kernels for one in kernel.parameters),
            has_scalars=any(source.has_scalars for source in sources),
            has_wrt=any(array.name == "wrt" for array in arguments),
            has_complex=has_complex,
            has_checks=any("faults" in nest.parameters for source in sources for nest in source.nests),
            has_integers=any(array.type == INT and not array.shape for array in arguments),
            has_discrete=any(not array.type.is_float for kernel in kernels for array in kernel.arrays),
            has_pinned=any(array.type.precision in (Precision.SINGLE, Precision.DOUBLE) for array in arguments)
            or any(parameter.stored for parameter in parameters),
            has_narrow=any(parameter.stored for parameter in parameters),
            has_bfloat16="bf16" in (*result_types, *(parameter.stored for parameter in parameters)),
            has_like=any(stored.startswith("like(") for stored in result_types),
            has_batch=any(array.is_batched for array in arguments),
            has_fills=any(one.default is not None and one.array.shape for one in parameters),
        )

    used = identifiers(render((), ()))
    shadowed = sorted(name for name in names if name in used and hasattr(builtins, name))
    hidden = [name for name in names if name in shadowed or name in (*_MODULES, *_DEFINED, *functions)]
    top_level.taken |= used
    new_names = {name: top_level.fresh(f"{name}_") for name in hidden}
    return renamed(render(used, shadowed), new_names | dict(zip(stand_ins, names, strict=True)))


def _has_complex(kernel: Kernel) -> bool:
    parts = nodes(*all_expressions(kernel.statements))
    return Kind.COMPLEX in {*(part.type.kind for part in parts), *(array.type.kind for array in kernel.arrays)}


def _called(lines: Iterable[str]) -> list[str]:
    """The functions that these lines call, directly or not, in the template's order."""
    functions, found, pending = _functions(), set(), list(lines)
    while pending:
        for name in re.findall(r"(?<![.\w])(\w+)\(", pending.pop()):
            if name in functions and name not in found:
                found.add(name)
                pending.append(functions[name])
    return [name for name in functions if name in found]


@cache
def _functions() -> dict[str, str]:
    template = _template("functions")
    return {name: "".join(block(template.new_context())).strip() for name, block in template.blocks.items()}


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES / "numba"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        string=string,
        wrapped=wrapped,
        body=lambda lines: "\n".join(wrapped(INDENT + line) if line else "" for line in lines),
    )
    return environment.get_template(f"{name}.py.j2")
