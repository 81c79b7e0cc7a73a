"""A kernel's parameters, and the sizes that their shapes bind."""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import AbstractContextManager

from tkc.diagnostics import Problem
from tkc.ir import build, walk
from tkc.ir.affine import as_affine
from tkc.ir.nodes import BATCH, Array, Const, Define, Expr, Index, Kernel, Number, Parameter, Size, SizeSource
from tkc.ir.types import INT, INTEGER_RANGES, TYPES, Precision, Type
from tkc.syntax import batch, operations, tree
from tkc.syntax.body import Body
from tkc.syntax.names import KernelNames, Scope


def check_signature(
    kernel: tree.Kernel, body: Body, recovering: Callable[..., AbstractContextManager[None]]
) -> tuple[tuple[Parameter, ...], tuple[SizeSource, ...]]:
    """Enter the parameters and sizes in `body`. A fault in one parameter leaves the others usable."""
    names = body.names
    batched = [parameter.name.text for parameter in kernel.parameters if batch.has_batch_axes(parameter)]
    body.sizes.known += [BATCH] if batched else []
    for parameter in kernel.parameters:
        with recovering(parameter.name.text):
            names.check_unused(parameter.name, "an argument")
            names.roles[parameter.name.text] = "an argument", parameter.span
        if TYPES.get(parameter.type.text) == INT and not parameter.extents:
            names.integers[parameter.name.text] = Size(parameter.name.text)
            body.sizes.scalars.add(Size(parameter.name.text))
    unbound = _enter_sizes(kernel, body)
    shapes: dict[tree.Declaration, list[Expr]] = {}
    for parameter in kernel.parameters:
        with recovering(parameter.name.text):
            shapes[parameter] = body.written_shape(parameter)
    sources = _bind_sizes(unbound, shapes, body)
    for name, place in unbound.items():
        if name not in sources and len(shapes) == len(kernel.parameters):
            with recovering():
                advice = f"let an axis be `{name}` or like `2 * {name} + 1`, or add the argument `{name}: int`"
                if any(place in one.walk() and one.value for one in kernel.parameters):
                    advice = "an array with a default tells no size, since it may be left out: " + advice
                raise Problem(f"no argument tells the size `{name}`", place.span, advice)
    parameters = []
    for parameter, shape in shapes.items():
        name = parameter.name.text
        with recovering(name):
            array = body.declared_array(parameter, name, shape)
            if name not in names.integers:
                names.arrays[name] = array
            parameters.append(Parameter(array, _default(parameter, array.type, body), body.narrow.get(name, "")))
    literal = [sources[name] for name in unbound if name in sources and _is_literal(sources[name])]
    solved = [source for source in sources.values() if not _is_literal(source)]
    return tuple(parameters), (*(SizeSource(BATCH.name, name, 0) for name in batched[:1]), *literal, *solved)


def _is_literal(source: SizeSource) -> bool:
    return isinstance(source.scale, int) and isinstance(source.offset, int)


def _enter_sizes(kernel: tree.Kernel, body: Body) -> dict[str, tree.Name]:
    """Any name in an extent that means nothing else is a size."""
    found = {}
    for parameter in kernel.parameters:
        nodes = [node for extent in parameter.extents for node in extent.walk()]
        called = {node.name for node in nodes if isinstance(node, tree.Call | tree.Subscripted | tree.Reducer)}
        for node in (node for node in nodes if not batch.is_ellipsis(node)):
            if isinstance(node, tree.Name) and node not in called and not body.scope.has_value(node.text):
                found[node.text] = node
                body.names.roles[node.text] = "a size", node.span
                body.names.integers[node.text] = Size(node.text)
    return found


def _bind_sizes(
    unbound: dict[str, tree.Name], shapes: dict[tree.Declaration, list[Expr]], body: Body
) -> dict[str, SizeSource]:
    """First the sizes that stand alone, then those with literal factors, then those whose factors are known by now."""
    axes = [(one, axis, extent) for one, shape in shapes.items() if not one.value for axis, extent in enumerate(shape)]
    sources: dict[str, SizeSource] = {}
    while True:
        unknown = unbound.keys() - sources.keys()
        found = [(_solved(one.name.text, axis, extent, unknown), extent) for one, axis, extent in axes]
        candidates = [(source, extent) for source, extent in found if source]
        if not candidates:
            return sources
        source, extent = min(candidates, key=lambda c: (not _is_literal(c[0]), (c[0].scale, c[0].offset) != (1, 0)))
        size, sources[source.name] = Size(source.name), source
        body.sizes.known += dict.fromkeys([size, extent])
        if (
            not (isinstance(source.scale, int) and isinstance(source.offset, int))
            or source.scale < 0
            or source.offset > 0
        ):
            message = f"axis {source.axis} of `{source.parameter}` has extent {{}}, which makes `{source.name}` {{}}"
            body.sizes.require(build.apply("ge", size, 0), "ValueError", message, (extent, size))


def _solved(parameter: str, axis: int, extent: Expr, unknown: Container[str]) -> SizeSource | None:
    """If the extent is linear in one unknown size, and has no other."""
    form = as_affine(
        walk.rewrite(extent, lambda node: Index(node.name) if isinstance(node, Size) and node.name in unknown else node)
    )
    if not form or len(form.terms) != 1:
        return None
    [(index, scale)] = form.terms.items()
    numbers = (int(part.value.real) if isinstance(part, Const) else part for part in (scale, form.constant))
    return SizeSource(index.name, parameter, axis, *numbers)


def _default(parameter: tree.Declaration, type_: Type, body: Body) -> Number | None:
    if parameter.value is None:
        return None
    span, name = parameter.value.span, parameter.name.text
    for node in parameter.value.walk():
        if isinstance(node, tree.Name) and node.text in body.names.roles and node.text not in body.scope.file.functions:
            raise Problem("a default must be a constant", node.span, "use literals and the file's consts")
    value = body.drafter().draft(parameter.value, Scope(body.scope.file, KernelNames()))
    operations.check_fits(value.type, type_, span, f"`{name}`")
    if walk.reads_data(value):
        raise Problem("a default cannot have a reducer", span, "write its value")
    if (stored := parameter.type.text) in INTEGER_RANGES and _evaluated(value) != _evaluated(
        build.apply(stored, value)
    ):
        raise Problem(f"this default does not fit in `{stored}`", span, "give the argument a wider type")
    return build.const(_evaluated(value), type_).value


def _evaluated(constant: Expr) -> Number:
    if isinstance(constant, Const):
        return constant.value
    from tkc.ir.interpreter import run_kernel  # imports NumPy, which few specs need to wait for

    result = Array("value", operations.stored(constant.type, Precision.DOUBLE), ())
    kernel = Kernel("default", "", (), (), (), (Define(result, (), constant),), (result,))
    value: Number = run_kernel(kernel, {})[0].item()
    return value
