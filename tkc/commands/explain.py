"""`tkc explain`: shapes, ranges, the adjoint, and the schedules that the module's own planner picks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from tkc.codegen.names import type_name
from tkc.compiler import as_module, compile_spec
from tkc.gradient import adjoint
from tkc.ir.nodes import Array, Kernel, Loop, Reduce
from tkc.ir.printer import format_expr, format_kernel
from tkc.ir.walk import expressions, loops_of, nodes
from tkc.syntax import Spec

_TYPICAL_ELEMENTS = 2**22  # of the largest array, where no sizes are given
_TYPICAL_MULTIPROCESSORS = 132
_SINGLE = {"real": "float32", "wide_real": "float32", "f32": "float32", "complex": "complex64", "c64": "complex64"}
_DTYPES = _SINGLE | {"f64": "float64", "c128": "complex128", "int": "int64", "bool": "bool"}


def explain(spec: Spec, kernel_name: str | None, sizes: Mapping[str, int]) -> str:
    kernels = [kernel for kernel in spec.kernels if kernel_name in (None, kernel.name)]
    known = {name for kernel in kernels for name in _sizes(kernel, {})}
    if unknown := sorted(sizes.keys() - known):
        raise ValueError(f"`{unknown[0]}` is no size here; the sizes are {', '.join(sorted(known)) or 'none'}")
    return "\n\n".join("\n".join(_lines(replace(spec, kernels=(kernel,)), sizes)) for kernel in kernels)


def _declaration(array: Array) -> str:
    extents = f"[{', '.join(map(format_expr, array.shape))}]" if array.shape else ""
    return f"{array.name}: {type_name(array.type).removeprefix('wide_')}{extents}"


def _range(loop: Loop) -> str:
    return f"{loop.index.name} in {format_expr(loop.start)}:{format_expr(loop.stop)}"


def _lines(spec: Spec, given: Mapping[str, int]) -> Iterator[str]:
    (kernel,) = spec.kernels
    yield f"kernel {kernel.name}({', '.join(_declaration(parameter.array) for parameter in kernel.parameters)})"
    yield "  results"
    yield from (f"    {_declaration(result)}" for result in kernel.results)
    yield "  ranges"
    for statement in kernel.statements:
        reducers = [node for node in nodes(*expressions(statement)) if isinstance(node, Reduce)]
        loops = dict.fromkeys([*loops_of(statement), *(loop for node in reversed(reducers) for loop in node.loops)])
        yield f"    {statement.array.name}: {', '.join(map(_range, loops)) or 'a scalar'}"
    if derived := adjoint(kernel):
        yield "  adjoint"
        yield from (f"    {line}" for line in format_kernel(derived, kernel).splitlines())
    sizes = _sizes(kernel, given)
    at = "".join(f", {name} = {value}" for name, value in sizes.items())
    yield f"  schedules for dense single precision{at} (choose others with --size)"
    module = as_module(compile_spec(spec, filename="<spec>"))
    vars(module)["cuda_properties"] = lambda: (_TYPICAL_MULTIPROCESSORS, (9, 0))  # so that no GPU is needed
    yield from (
        f"    {line}" for line in _schedules(module, getattr(module, module.__all__[0]).declaration.definition, sizes)
    )


def _sizes(kernel: Kernel, given: Mapping[str, int]) -> dict[str, int]:
    arrays = [parameter.array for parameter in kernel.parameters]
    rank = max((len(array.shape) for array in (*arrays, *kernel.results)), default=1)
    extent = min(2 ** int(math.log2(_TYPICAL_ELEMENTS) / max(rank, 1)), 4096)
    sizes = dict.fromkeys((source.name for source in kernel.sizes), extent)
    for parameter in kernel.parameters:
        if type_name(parameter.array.type) == "int" and not parameter.array.shape:
            sizes[parameter.array.name] = 2 if parameter.default is None else int(parameter.default.real)
    return {name: given.get(name, value) for name, value in sizes.items()}


def _schedules(module: ModuleType, definition: Any, sizes: dict[str, int]) -> Iterator[str]:
    try:
        definition.require(sizes)
    except (ValueError, IndexError) as error:
        yield f"none at these sizes: {error}"
        return
    shapes = definition.shapes(sizes)

    def dense(slot: str, dtype: str, shape: tuple[int, ...]) -> tuple[str, Any]:
        return slot, module.Layout(dtype, shape, tuple(math.prod(shape[n + 1 :]) for n in range(len(shape))), True)

    def plan(device: str, inputs: list[Any], outputs: list[Any]) -> Any:
        fields = (definition.name, device, "float32", tuple(sizes.items()), tuple(inputs), tuple(outputs))
        return module.make_plan(module.Request(definition.forward, *fields))

    arguments = [
        dense(a.name, _DTYPES[a.type], shape) for a, shape in zip(definition.arguments, shapes.arguments, strict=True)
    ]
    results = {result.name: _DTYPES[result.type] for result in definition.results}
    kept = {slot: results.get(slot) for needed in definition.needs.values() for slot in needed}
    cotangents = [
        dense(f"cot:{name}", results[name], shape) for name, shape in zip(results, shapes.results, strict=True)
    ]
    gradients = [(f"grad:{a.name}", _DTYPES[a.type]) for a in definition.arguments if a.name in definition.needs]
    for device in ("cpu", "cuda"):
        plans = {"value": plan(device, arguments, list(results.items()))}
        if definition.backward:
            formats = plan(device, arguments, list(kept.items())).outputs
            saved = [dense(slot, dtype, shape) for slot, (shape, dtype) in zip(kept, formats, strict=True)]
            plans["gradients"] = plan(device, [*arguments, *saved, *cotangents], gradients)
        for what, one in plans.items():
            yield f"{what} on {device}, with {one.workspace:,} bytes of workspace"
            yield from (f"  {line}" for line in one.describe())
