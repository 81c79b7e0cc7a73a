"""Emits a kernel: a function for each loop nest, one for each program, and the definition that names them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import jinja2

from tkc.codegen.expressions import literal, on_sizes
from tkc.codegen.names import LocalNames, type_name
from tkc.codegen.nests import write_nest
from tkc.codegen.templates import TEMPLATES
from tkc.codegen.wrapping import WIDTH, wrapped
from tkc.ir.nodes import Array, Const, Define, Expr, Kernel, Read, Reduce, Select, Size, Update
from tkc.ir.printer import format_expr
from tkc.ir.types import INT
from tkc.ir.walk import expressions, fresh_name, inputs_of, nodes
from tkc.parallel.program import LoopNest, Program
from tkc.parallel.sharding import Sharding
from tkc.pipeline import KernelPrograms


class EmittedKernel(NamedTuple):
    source: str
    definition: str  # an expression


class Function(NamedTuple):
    name: str
    parameters: list[str]
    returns: str
    doc: str
    lines: list[str]


def emit_kernel(programs: KernelPrograms, taken: set[str]) -> EmittedKernel:
    """Its top-level names avoid `taken`, and are added to it."""
    emitter = _Emitter(taken)
    name = emitter.definition(programs)
    source = _template().render(functions=emitter.functions, definitions=emitter.definitions)
    return EmittedKernel(source, name)


def _tuple(items: Iterable[str]) -> str:
    listed = list(items)
    return f"({listed[0]},)" if len(listed) == 1 else f"({', '.join(listed)})"


def _dict(values: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{_text(key)}: {value}" for key, value in values.items()) + "}"


def _text(value: str) -> str:
    spelled = repr(value)
    return f'"{spelled[1:-1]}"' if '"' not in value and spelled[0] == "'" else spelled


def _is_argmin(value: Expr, argmins: set[Array]) -> bool:
    if isinstance(value, Read):
        return value.array in argmins
    if isinstance(value, Select):
        return isinstance(value.otherwise, Const) and _is_argmin(value.then, argmins)
    return isinstance(value, Reduce) and value.op.startswith("arg")


def _follows_data(nest: LoopNest, argmins: set[Array]) -> bool:
    """Whether the nest is an update through a subscript that is read from data, and is no argmin."""
    update = nest.statements[0]
    if not isinstance(update, Update):
        return False
    pending = [*update.subscripts, *(bound for loop in update.loops for bound in (loop.start, loop.stop))]
    while pending:
        node = pending.pop()
        if isinstance(node, Read) and node.subscripts and node.array not in argmins:
            return True
        pending += () if isinstance(node, Read | Reduce) else node.children
    return False


class _SizeReader:
    """Names for the sizes that a function's lines use."""

    def __init__(self, names: LocalNames) -> None:
        self.names, self.found = names, dict[Size, str]()

    def name(self, size: Size) -> str:
        return self.found.setdefault(size, self.names.of(size, size.name))

    def code(self, value: Expr) -> str:
        return on_sizes(value, self.name).text

    def lines(self, lookup: str) -> list[str]:
        """One assignment of them all, or one for each if that would be long."""
        values = {name: lookup.format(_text(size.name)) for size, name in self.found.items()}
        joint = f"{', '.join(values)} = {', '.join(values.values())}"
        return [joint] if values and len(joint) <= WIDTH - 4 else [" = ".join(pair) for pair in values.items()]


class _Emitter:
    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.functions: list[Function] = []
        self.definitions: list[tuple[str, dict[str, str | list[str]]]] = []
        self.nest_names: dict[tuple[str, ...], str] = {}

    def claim(self, stem: str) -> str:
        name = fresh_name(f"_{stem.lstrip('_')}", self.taken)
        self.taken.add(name)
        return name

    def function(self, stem: str, parameters: list[str], doc: str, lines: list[str], returns: str = "None") -> str:
        self.functions.append(Function(self.claim(stem), parameters, returns, doc, lines))
        return self.functions[-1].name

    def definition(self, programs: KernelPrograms) -> str:
        kernel, program = programs.kernel, programs.main
        what = "value and gradients" if program.backward else "value"
        main = self.program(kernel.name, program, f"The steps of the {what}. A call runs those that it needs.")
        fields: dict[str, str | list[str]] = {
            "name": _text(kernel.name),
            "doc": _text(kernel.doc),
            "arguments": [self.argument(parameter.array, parameter.default) for parameter in kernel.parameters],
            "results": [f"tk.Result({_text(array.name)}, {_text(type_name(array.type))})" for array in kernel.results],
            "bindings": _tuple(
                _tuple([_text(s.name), _text(s.parameter), *map(str, (s.axis, s.scale, s.offset))])
                for s in kernel.sizes
            ),
            "shapes": self.shapes(kernel),
            "require": self.requirements(kernel),
            "forward": main,
        }
        if any(isinstance(s, Update) and s.checked for s in kernel.statements) or any(
            isinstance(node, Read) and node.checked for s in kernel.statements for node in nodes(*expressions(s))
        ):
            fields["checked"] = "True"
        if program.backward:
            fields |= {"backward": main, "needs": self.needs(program)}
        fields |= self.derivatives(programs)
        for name, related in (
            ("adjoint", programs.adjoint),
            ("masked", programs.masked),
            ("has_terms", programs.has_terms),
        ):
            if related:
                fields[name] = self.definition(related)
        if programs.shardings:
            fields["shardings"] = [self.sharding(sharding, stages) for sharding, stages in programs.shardings]
        self.definitions.append((self.claim(f"{kernel.name}_definition"), fields))
        return f"{self.definitions[-1][0]}()"

    def sharding(self, sharding: Sharding, stages: Sequence[KernelPrograms]) -> str:
        axes = _dict({name: str(axis) for name, axis in sharding.axes.items()})
        merges = _dict({name: _text(op) for name, op in sharding.merges.items()})
        staged = f", stages={_tuple(map(self.definition, stages))}" if stages else ""
        return f"tk.Sharding({_text(sharding.size)}, {axes}, {merges}{staged})"

    def derivatives(self, programs: KernelPrograms) -> dict[str, str]:
        name, fields, entries = programs.kernel.name, {}, {}
        for result, program in programs.entries.items():
            doc = f"The steps of the gradients for one entry of {result.name}."
            entries[result.name] = self.program(f"{name}_entry", program, doc)
        if entries:
            fields["entry"] = _dict(entries)
        if programs.tangent:
            fields["tangent"] = self.program(f"{name}_jvp", programs.tangent, "The steps of the value and its tangent.")
        if programs.curvature:
            doc = "The steps of the tangent's own tangent."
            fields["curvature"] = self.program(f"{name}_jvp2", programs.curvature, doc)
        return fields

    def argument(self, array: Array, default: complex | None) -> str:
        parts = [_text(array.name), _text(type_name(array.type)), _tuple(_text(format_expr(e)) for e in array.shape)]
        return f"tk.Argument({', '.join(parts + ([] if default is None else [literal(default).text]))})"

    @staticmethod
    def needs(program: Program) -> str:
        gradients = {
            slot.removeprefix("grad:"): array for array, slot in program.slots.items() if slot.startswith("grad:")
        }
        needed = {name: map(program.slot_of, program.residuals_of(array)) for name, array in gradients.items()}
        return _dict({name: _tuple(map(_text, slots)) for name, slots in needed.items()})

    def shapes(self, kernel: Kernel) -> str:
        sizes = _SizeReader(LocalNames())
        groups: list[Sequence[Array]] = [[parameter.array for parameter in kernel.parameters], kernel.results]
        shapes = [_tuple(_tuple(map(sizes.code, array.shape)) for array in group) for group in groups]
        lines = [*sizes.lines("sizes[{}]"), f"return tk.Shapes(sizes, {', '.join(shapes)})"]
        return self.function(
            f"{kernel.name}_shapes",
            ["sizes: tk.Sizes"],
            "The shapes of the arguments and the results.",
            lines,
            "tk.Shapes",
        )

    def requirements(self, kernel: Kernel) -> str:
        sizes, lines = _SizeReader(LocalNames()), []
        for requirement in kernel.requirements:
            values = f".format({', '.join(map(sizes.code, requirement.values))})"
            lines.append(f"if not ({sizes.code(requirement.condition)}):")
            lines.append(f"    raise {requirement.error}({_text(requirement.message)}{values})")
        if not lines:
            return "tk.any_sizes"
        doc = "Refuse sizes that do not fit together."
        return self.function(f"{kernel.name}_require", ["sizes: tk.Sizes"], doc, sizes.lines("sizes[{}]") + lines)

    def program(self, kernel: str, program: Program, doc: str) -> str:
        statements, storage = program.statements, program.storage
        argmins: set[Array] = set()
        for statement in statements:
            if (
                isinstance(statement, Define)
                and statement.array not in storage
                and _is_argmin(statement.value, argmins)
            ):
                argmins.add(statement.array)
        calls = [self.nest(kernel, nest, program) for nest in program.nests]
        names = LocalNames(name for name, _, _ in calls)
        sizes, lines = _SizeReader(names), []

        def declare(method: str, array: Array) -> None:
            if array not in names.given:
                arguments = [_text(program.slot_of(array)), _text(type_name(array.type)), *map(sizes.code, array.shape)]
                if array in argmins and array.type == INT:
                    arguments.append("argmin=True")
                lines.append(f"{names.of(array, array.name)} = plan.{method}({', '.join(arguments)})")

        written = {statement.array for statement in statements}
        for array in (array for statement in statements for array in inputs_of(statement) if array not in written):
            declare("input", array)
        for nest, (name, arrays, used_sizes) in zip(program.nests, calls, strict=True):
            for statement in nest.statements:
                declare("array", storage.get(statement.array, statement.array))
            arguments = [name, *(names.given[array] for array in arrays), *map(sizes.name, used_sizes)]
            if _follows_data(nest, argmins):
                arguments.append("atomic=True")
            lines.append(f"plan.run({', '.join(arguments)})")
        return self.function(f"{kernel}_steps", ["plan: tk.Planner"], doc, sizes.lines("plan.sizes[{}]") + lines)

    def nest(self, kernel: str, nest: LoopNest, program: Program) -> tuple[str, list[Array], list[Size]]:
        source = write_nest(nest, program.storage)
        parameters = ["nest: tk.Tracer", *(f"{name}: tk.Elements" for name in source.arrays.values())]
        parameters += [f"{name}: tk.Value" for name in source.sizes.values()]
        key = (*parameters, *source.lines)
        if key not in self.nest_names:
            arrays = [statement.array for statement in nest.statements]
            last = next((array for array in arrays if array in program.slots), arrays[-1])
            stem = program.storage.get(last, last).name
            if last in program.storage and isinstance(nest.statements[0], Define):
                stem += "_start"
            self.nest_names[key] = self.function(f"{kernel}_{stem}", parameters, "", source.lines)
        return self.nest_names[key], list(source.arrays), list(source.sizes)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(wrapped=wrapped)
    return environment.from_string((TEMPLATES / "kernel.py.j2").read_text(encoding="utf-8"))
