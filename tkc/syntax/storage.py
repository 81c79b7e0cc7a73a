"""The dtypes in which results are returned. They are computed in 64-bit integers, and in at least single precision."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from tkc.diagnostics import Problem, did_you_mean
from tkc.ir import build, walk
from tkc.ir.nodes import Apply, Array, Const, Define, Expr, Kernel, Read
from tkc.ir.scopes import Names
from tkc.ir.types import BOOL, INT, INTEGER_RANGES, NARROW, TYPES, Kind, Precision, Type, computed_as
from tkc.syntax import operations, tree
from tkc.syntax.body import Body

# The spellings of `runtime.interface.Result.stored`.
_OF_HALVES = {
    Precision.HALF: "f16",
    Precision.BRAIN: "bf16",
    Precision.CALL_OR_HALF: "real|f16",
    Precision.CALL_OR_BRAIN: "real|bf16",
}
_OF_CALL = (Precision.CALL, Precision.WEAK)  # of the arguments whose dtype only the call tells


def with_result_types(kernel: Kernel, written: tree.Kernel, body: Body) -> Kernel:
    """A statement converts a result to another kind. A real is rounded only as the runtime stores it."""
    found = {array.name: name for array in kernel.results if (name := body.stored_as(array))}
    types = {name: stored for name, stored in found.items() if stored in INTEGER_RANGES or liked_argument(stored)}
    for result in written.result_types:
        name, stored = result.name.text, _type_name(result, written)
        array = next(array for array in kernel.results if array.name == name)
        liked = next((one for one in kernel.arguments if one.name == liked_argument(stored)), None)
        to = liked.type if liked else operations.named_type(stored, result.type.span, body.precision)
        if array.type.kind is Kind.COMPLEX and to.kind is not Kind.COMPLEX:
            message = f"the result `{name}` is complex, but this type is {operations.KIND_NAMES[to.kind]}"
            raise Problem(message, result.span, "change the type, or take `real(e)` or `abs(e)`")
        if array.type.kind is not to.kind or (stored in INTEGER_RANGES and types.get(name) != stored):
            kernel = with_result_converted(kernel, name, conversion(to, "" if to.is_float else stored))
        types[name] = stored
    return replace(kernel, result_types=tuple(types.items()))


def _type_name(result: tree.ResultType, kernel: tree.Kernel) -> str:
    if result.argument is None:
        if result.type.text == "like":
            raise Problem("`like` needs an argument", result.span, "write `like(x)`")
        return result.type.text
    if result.type.text != "like":
        raise Problem("a result's type is a name, or `like(x)`", result.span, f"write `like({result.argument.text})`")
    parameters = {parameter.name.text: parameter for parameter in kernel.parameters}
    if (name := result.argument.text) not in parameters:
        advice = did_you_mean(name, parameters, "name an argument, or write a type such as `f32`")
        raise Problem(f"`{name}` is not an argument", result.argument.span, advice)
    declared = parameters[name].type.text
    return (
        f"like({name})"
        if declared in ("real", "complex") or (declared == "int" and parameters[name].extents)
        else declared
    )


def liked_argument(stored: str) -> str | None:
    return stored[5:-1] if stored.startswith("like(") else None


def conversion(to: Type, stored: str) -> Callable[[Expr], Expr]:
    if stored in NARROW:
        return lambda value: operations.narrowed(value, stored)
    return operations.truth if to == BOOL else lambda value: build.cast(value, to)


def with_result_converted(kernel: Kernel, name: str, convert: Callable[[Expr], Expr]) -> Kernel:
    """Statements that read the result see it as it was."""
    names, result = Names(kernel), next(array for array in kernel.results if array.name == name)
    exact, axes = names.like(result, f"{name}_exact"), names.axes(result)
    if (value := convert(read := build.read(exact, axes))) is read:
        return kernel
    last = Define(replace(result, type=value.type), axes, value)
    statements = (*(walk.with_arrays_renamed(step, {result: exact}) for step in kernel.statements), last)
    results = tuple(last.array if array == result else array for array in kernel.results)
    return replace(kernel, statements=statements, results=results)


def with_results_as_returned(
    callee: Kernel, precision: Precision, passed: Mapping[str, Array], body: Body
) -> tuple[Kernel, dict[str, str]]:
    """For a call inside a kernel: the callee, which now rounds its results itself, and how each is stored."""
    types = {}
    for name, stored in callee.result_types:
        to = next(array.type for array in callee.results if array.name == name)
        if liked := liked_argument(stored):
            source = passed.get(liked)
            stored = (source and body.stored_as(source)) or ""
            if source and to.is_float and source.type.is_float:
                to = source.type.with_kind(to.kind)
            if source and not stored and body.names.roles.get(source.name, ("",))[0] == "an argument":
                stored = f"like({source.name})" if source.type == to and to.precision in _OF_CALL else ""
            stored = stored if stored not in NARROW or NARROW[stored] == to else ""
        else:
            to = operations.in_call(TYPES[stored], precision)
        if liked or to != INT:
            callee = with_result_converted(callee, name, conversion(to, stored))
        types[name] = stored
    return callee, types


def with_halves_computed_in_single(kernel: Kernel) -> Kernel:
    """Only the front end tells halves from singles, to find the results' types."""
    parts = walk.nodes(*walk.all_expressions(kernel.statements))
    types = (*(array.type for array in kernel.arrays), *(part.type for part in parts))
    if not any(type_.precision in _OF_HALVES for type_ in types):
        return kernel
    arrays = {array: replace(array, type=computed_as(array.type)) for array in kernel.arrays}

    def rule(node: Expr) -> Expr:
        match node:
            case Const() | Apply(op="cast") if node.type != computed_as(node.type):
                to = computed_as(node.type)
                return Const(node.value, to) if isinstance(node, Const) else build.cast(node.args[0], to)
            case Read():
                return replace(node, array=arrays.get(node.array, node.array))
        return node

    steps = walk.map_statements(
        kernel.statements, lambda one: walk.map_expressions(one, lambda root: walk.rewrite(root, rule))
    )
    reals = (array for array in kernel.results if array.type.kind is Kind.REAL)
    inferred = {array.name: _OF_HALVES[array.type.precision] for array in reals if array.type.precision in _OF_HALVES}
    return replace(
        kernel,
        parameters=tuple(replace(one, array=arrays[one.array]) for one in kernel.parameters),
        statements=tuple(walk.with_arrays_renamed(step, arrays) for step in steps),
        results=tuple(arrays[array] for array in kernel.results),
        result_types=tuple((inferred | dict(kernel.result_types)).items()),
    )
