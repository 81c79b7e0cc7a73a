"""Emits a kernel: a function for each loop nest, one for each program, and the definition that names them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import jinja2

from tkc.codegen.expressions import SizeReader, literal, on_sizes, string, tuple_of
from tkc.codegen.names import LocalNames, type_name
from tkc.codegen.nests import write_nest, write_range
from tkc.codegen.programs import NestCall, ProgramWriter
from tkc.codegen.sites import Sites
from tkc.codegen.templates import TEMPLATES
from tkc.codegen.wrapping import wrapped
from tkc.ir.nodes import Apply, Array, Define, Expr, For, Kernel, Parameter, Update, leaves, loops_in
from tkc.ir.printer import format_extents
from tkc.ir.walk import all_expressions, fresh_name, holds_checked_read, nodes
from tkc.parallel.program import LoopNest, Program
from tkc.parallel.sharding import Sharding
from tkc.pipeline import Alternative, KernelPrograms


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
    emitter = _Emitter(taken, programs.kernel)
    name = emitter.definition(programs)
    source = _template().render(functions=emitter.functions, definitions=emitter.definitions)
    return EmittedKernel(source, name)


def _dict(values: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{string(key)}: {value}" for key, value in values.items()) + "}"


def _of_sizes(value: int | Expr) -> str:
    if isinstance(value, int):
        return str(value)
    return f"lambda sizes: {on_sizes(value, lambda size: f'sizes[{string(size.name)}]').text}"


class _Emitter:
    def __init__(self, taken: set[str], kernel: Kernel) -> None:
        self.taken, self.kernel, self.sites = taken, kernel, Sites(kernel)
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
        other = programs.alternative and (programs.alternative[0], programs.alternative[1].main)
        what = "value and gradients" if program.backward else "value"
        main = self.program(kernel.name, program, f"The steps of the {what}. A call runs those that it needs.", other)
        fields: dict[str, str | list[str]] = {
            "name": string(kernel.name),
            "doc": string(kernel.doc),
            "arguments": [self.argument(parameter) for parameter in kernel.parameters],
            "results": [self.result(array, dict(kernel.result_types).get(array.name)) for array in kernel.results],
            "bindings": tuple_of(
                tuple_of([string(s.name), string(s.parameter), str(s.axis), *map(_of_sizes, (s.scale, s.offset))])
                for s in kernel.sizes
            ),
            "shapes": self.shapes(kernel),
            "require": self.requirements(kernel),
            "forward": main,
        }
        values = list(all_expressions(kernel.statements))
        if any(isinstance(s, Update) and s.checked for s in leaves(kernel.statements)) or holds_checked_read(*values):
            fields["checked"] = "True"
            rules = (node for node in nodes(*values) if isinstance(node, Apply) and node.op == "with_deriv")
            fields |= {"checked_slopes": "True"} if holds_checked_read(*(rule.args[2] for rule in rules)) else {}
            fields["sites"] = tuple_of(
                tuple_of(map(string, (axis.replace("`", ""), at))) for axis, at in self.sites.table
            )
        if kernel is self.kernel:
            fields["origins"] = self.origins()
        if program.backward:
            fields |= {"backward": main, "needs": self.needs([program, *([other[1]] if other else [])])}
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

    def origins(self) -> str:
        """The runtime finds the versions of an array, such as `u_0`, under its own name."""
        origins: dict[str, str] = {}
        for name, origin in self.kernel.origins.items():
            key = origin.label if f"{name}_".startswith(f"{origin.label}_") else name
            origins.setdefault(key, tuple_of(map(string, origin)))
        return _dict(origins)

    def sharding(self, sharding: Sharding, stages: Sequence[KernelPrograms]) -> str:
        axes = _dict({name: str(axis) for name, axis in sharding.axes.items()})
        merges = _dict({name: string(op) for name, op in sharding.merges.items()})
        staged = f", stages={tuple_of(map(self.definition, stages))}" if stages else ""
        return f"tk.Sharding({string(sharding.size)}, {axes}, {merges}{staged})"

    def derivatives(self, programs: KernelPrograms) -> dict[str, str]:
        name, fields, entries = programs.kernel.name, {}, {}
        for result, program in programs.entries.items():
            doc = f"The steps of the gradients for one entry of {result.name}."
            entries[result.name] = self.program(f"{name}_entry", program, doc)
        if entries:
            fields["entry"] = _dict(entries)
        if programs.tangent:
            doc, either = "The steps of the value and its tangent.", programs.alternative
            other = (either[0], either[1].tangent) if either and either[1].tangent else None
            fields["tangent"] = self.program(f"{name}_jvp", programs.tangent, doc, other)
        if programs.curvature:
            doc = "The steps of the tangent's own tangent."
            fields["curvature"] = self.program(f"{name}_jvp2", programs.curvature, doc)
        return fields

    @staticmethod
    def argument(parameter: Parameter) -> str:
        array = parameter.array
        parts = [string(array.name), string(type_name(array.type)), tuple_of(map(string, format_extents(array)))]
        parts += [] if parameter.default is None else [literal(parameter.default).text]
        parts += [f"stored={string(parameter.stored)}"] if parameter.stored else []
        parts += ["is_data=True"] if parameter.is_data else []
        return f"tk.Argument({', '.join(parts)})"

    @staticmethod
    def result(array: Array, stored: str | None) -> str:
        parts = [string(array.name), string(type_name(array.type))]
        parts += [f"stored={string(stored)}"] if stored else []
        parts += ["is_batched=True"] if array.is_batched else []
        return f"tk.Result({', '.join(parts)})"

    @staticmethod
    def needs(programs: Sequence[Program]) -> str:
        """A call gives empty arrays for the residuals of the program that it does not choose."""
        needed: dict[str, dict[str, None]] = {}
        for program in programs:
            for array, slot in program.slots.items():
                if slot.startswith("grad:"):
                    residuals = map(program.slot_of, program.residuals_of(array))
                    needed.setdefault(slot.removeprefix("grad:"), {}).update(dict.fromkeys(residuals))
        return _dict({name: tuple_of(map(string, slots)) for name, slots in needed.items()})

    def shapes(self, kernel: Kernel) -> str:
        sizes = SizeReader(LocalNames())
        groups: list[Sequence[Array]] = [[parameter.array for parameter in kernel.parameters], kernel.results]
        shapes = [tuple_of(tuple_of(map(sizes.code, array.shape)) for array in group) for group in groups]
        lines = [*sizes.lines("sizes[{}]"), f"return tk.Shapes(sizes, {', '.join(shapes)})"]
        return self.function(
            f"{kernel.name}_shapes",
            ["sizes: tk.Sizes"],
            "The shapes of the arguments and the results.",
            lines,
            "tk.Shapes",
        )

    def requirements(self, kernel: Kernel) -> str:
        sizes, lines = SizeReader(LocalNames()), []
        for requirement in kernel.requirements:
            values = f".format({', '.join(map(sizes.code, requirement.values))})"
            lines.append(f"if not ({sizes.code(requirement.condition)}):")
            lines.append(f"    raise {requirement.error}({string(requirement.message)}{values})")
        if not lines:
            return "tk.any_sizes"
        doc = "Refuse sizes that do not fit together."
        return self.function(f"{kernel.name}_require", ["sizes: tk.Sizes"], doc, sizes.lines("sizes[{}]") + lines)

    def program(self, kernel: str, program: Program, doc: str, other: tuple[Alternative, Program] | None = None) -> str:
        lines = ProgramWriter(program, partial(self.nest, kernel, program=program), partial(self.range, kernel)).lines()
        name = self.function(f"{kernel}_steps", ["plan: tk.Planner"], doc, lines)
        return self.either(kernel, name, *other) if other else name

    def either(self, kernel: str, usual: str, alternative: Alternative, program: Program) -> str:
        """The function that chooses between two programs, by the sizes."""
        test, doc, variant = alternative.test, alternative.summary, alternative.variant
        second = self.program(f"{kernel}_{variant}", program, f"The same steps, in their {variant} form.")
        sizes = SizeReader(LocalNames([usual, second, test]))
        facts = [
            f"{role}={fact if isinstance(fact, bool) else sizes.code(fact)}"
            for role, fact in vars(alternative).items()
            if role != "kernel"
        ]
        lines = [f"{test} = plan.{test}({', '.join(facts)})", f"({second} if {test} else {usual})(plan)"]
        return self.function(f"{kernel}_either", ["plan: tk.Planner"], doc, [*sizes.lines("plan.sizes[{}]"), *lines])

    def range(self, kernel: str, loop: For) -> NestCall:
        source = write_range(loop)
        parameters = ["nest: tk.Tracer", *source.sizes.values()]
        if (key := (*parameters, *source.lines)) not in self.nest_names:
            stem = f"{kernel}_{loop.counter.name}_range"
            self.nest_names[key] = self.function(stem, parameters, "", source.lines, "tuple[tk.Value, tk.Value]")
        return self.nest_names[key], [], list(source.sizes)

    def nest(self, kernel: str, nest: LoopNest, program: Program) -> NestCall:
        source = write_nest(nest, program.storage, self.sites)
        parameters = ["nest: tk.Tracer", *source.arrays.values(), *source.sizes.values()]
        key = (*parameters, *source.lines)
        if loops_in(program.statements):  # whose gradient runs the same nests again, on other arrays
            places = {name: f"@{place}" for place, name in enumerate(source.variables)}
            key = tuple(re.sub(r"(?<![\w.\"])\w+", lambda word: places.get(word[0], word[0]), line) for line in key)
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
