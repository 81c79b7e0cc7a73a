"""A kernel's parameters, and the sizes that their shapes bind."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from tkc.diagnostics import Problem
from tkc.ir import build, walk
from tkc.ir.affine import as_affine
from tkc.ir.nodes import Array, Const, Define, Expr, Index, Kernel, Number, Parameter, Size, SizeSource
from tkc.ir.types import Precision, Type
from tkc.syntax import operations, tree
from tkc.syntax.body import Body
from tkc.syntax.names import KernelNames, Scope


def check_signature(
    kernel: tree.Kernel, body: Body, recovering: Callable[..., AbstractContextManager[None]]
) -> tuple[tuple[Parameter, ...], tuple[SizeSource, ...]]:
    """Enter the parameters and sizes in `body`. A fault in one parameter leaves the others usable."""
    names = body.names
    for node in kernel.walk():
        if isinstance(node, tree.ResultType) or (isinstance(node, tree.Name) and node.text == "..."):
            with recovering():
                raise Problem("batch axes and the types of results are not supported", node.span, "remove this")
    for parameter in kernel.parameters:
        with recovering(parameter.name.text):
            names.check_unused(parameter.name, "an argument")
            names.roles[parameter.name.text] = "an argument", parameter.span
        if parameter.type.text == "int" and not parameter.extents:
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
                raise Problem(f"no argument tells the size `{name}`", place.span, advice)
    parameters = []
    for parameter, shape in shapes.items():
        name = parameter.name.text
        with recovering(name):
            array = body.declared_array(parameter, name, shape)
            if name not in names.integers:
                names.arrays[name] = array
            parameters.append(Parameter(array, _default(parameter, array.type, body)))
    return tuple(parameters), tuple(sources[name] for name in unbound if name in sources)


def _enter_sizes(kernel: tree.Kernel, body: Body) -> dict[str, tree.Name]:
    """Any name in an extent that means nothing else is a size."""
    found = {}
    for parameter in kernel.parameters:
        nodes = [node for extent in parameter.extents for node in extent.walk()]
        called = {node.name for node in nodes if isinstance(node, tree.Call | tree.Subscripted | tree.Reducer)}
        for node in nodes:
            if isinstance(node, tree.Name) and node not in called and not body.scope.has_value(node.text):
                found[node.text] = node
                body.names.roles[node.text] = "a size", node.span
                body.names.integers[node.text] = Size(node.text)
    return found


def _bind_sizes(
    unbound: dict[str, tree.Name], shapes: dict[tree.Declaration, list[Expr]], body: Body
) -> dict[str, SizeSource]:
    candidates = []
    for parameter, shape in shapes.items():
        for axis, extent in enumerate(shape):
            form = as_affine(walk.rewrite(extent, lambda node: Index(node.name) if isinstance(node, Size) else node))
            if form and len(form.terms) == 1:
                [(index, scale)], offset = form.terms.items(), form.constant
                if index.name in unbound and isinstance(scale, Const) and isinstance(offset, Const):
                    numbers = int(scale.value.real), int(offset.value.real)
                    candidates.append((SizeSource(index.name, parameter.name.text, axis, *numbers), extent))
    sources: dict[str, SizeSource] = {}
    for source, extent in sorted(candidates, key=lambda pair: (pair[0].scale, pair[0].offset) != (1, 0)):
        if sources.setdefault(source.name, source) is source:
            size = Size(source.name)
            body.sizes.known += dict.fromkeys([size, extent])
            if source.scale < 0 or source.offset > 0:
                message = (
                    f"axis {source.axis} of `{source.parameter}` has extent {{}}, which makes `{source.name}` {{}}"
                )
                body.sizes.require(build.apply("ge", size, 0), "ValueError", message, (extent, size))
    return sources


def _default(parameter: tree.Declaration, type_: Type, body: Body) -> Number | None:
    if parameter.value is None:
        return None
    span, name = parameter.value.span, parameter.name.text
    if parameter.extents:
        raise Problem(f"`{name}` is an array, so it cannot have a default", span, "only a scalar has one: remove it")
    for node in parameter.value.walk():
        if isinstance(node, tree.Name) and node.text in body.names.roles and node.text not in body.scope.file.functions:
            raise Problem("a default must be a constant", node.span, "use literals and the file's consts")
    value = body.drafter().draft(parameter.value, Scope(body.scope.file, KernelNames()))
    operations.check_fits(value.type, type_, span, f"`{name}`")
    if walk.reads_data(value):
        raise Problem("a default cannot have a reducer", span, "write its value")
    return build.const(_evaluated(value), type_).value


def _evaluated(constant: Expr) -> Number:
    if isinstance(constant, Const):
        return constant.value
    from tkc.ir.interpreter import run_kernel  # imports NumPy, which few specs need to wait for

    result = Array("value", operations.stored(constant.type, Precision.DOUBLE), ())
    kernel = Kernel("default", "", (), (), (), (Define(result, (), constant),), (result,))
    value: Number = run_kernel(kernel, {})[0].item()
    return value
