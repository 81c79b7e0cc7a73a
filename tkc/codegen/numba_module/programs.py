"""Writes a kernel's program: the Python function that checks the sizes, allocates the arrays and runs the nests."""

from __future__ import annotations

import keyword
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

from tkc.codegen.expressions import on_sizes
from tkc.codegen.names import type_name
from tkc.codegen.numba_module.nests import write_nest
from tkc.codegen.numba_module.operations import Code, dtype_name, number
from tkc.codegen.numba_module.rows import with_rows_whole
from tkc.codegen.numba_module.splitting import with_reductions_split
from tkc.codegen.numba_module.text import INDENT, Names, docstring, string, tuple_of
from tkc.ir import build
from tkc.ir.formulas import AND, COMPARE, NOT, OR
from tkc.ir.nodes import Apply, Array, Define, Expr, Kernel, Scan, Select, Size, SizeSource, floats
from tkc.ir.printer import format_expr
from tkc.ir.types import COMPLEX, INT, REAL, Precision, Type
from tkc.ir.walk import arrays_in, inputs_of, map_expressions, rewrite
from tkc.parallel.program import LoopNest
from tkc.pipeline import KernelPrograms

_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_Item = TypeVar("_Item")


class Function(NamedTuple):
    name: str
    parameters: list[str]
    lines: list[str]


class KernelSource(NamedTuple):
    nests: list[Function]
    program: Function
    declared: str  # each argument's type and extents
    defaults: str
    has_scalars: bool  # arrays without axes


def argument_names(kernel: Kernel) -> dict[Array, str]:
    """A keyword gains an underscore."""
    names, taken = {}, {array.name for array in kernel.arguments}
    for array in kernel.arguments:
        name = array.name
        while keyword.iskeyword(name) or name == "__debug__" or (name != array.name and name in taken):
            name += "_"
        names[array] = name
        taken.add(name)
    return names


class _ProgramWriter:
    def __init__(self, programs: KernelPrograms, top_level: Names, reserved: Collection[str], cplx: bool) -> None:
        self.kernel, self.top_level, self.reserved = programs.kernel, top_level, reserved
        self.dtypes = ["real", "cplx"] if cplx else ["real"]
        self.program = programs.main
        self.storage, self.public = self.program.storage, argument_names(self.kernel)
        self.by_slot = {slot: array for array, slot in self.program.slots.items()}
        self.names = Names(reserved)
        self.nests: list[Function] = []
        self.allocated: set[Array] = set()
        self.taken = self.kernel.names | {statement.array.name for statement in self.program.statements}

    def array(self, array: Array) -> str:
        array = self.storage.get(array, array)
        is_size = array.type == INT and not array.shape and array in self.public
        return self.size(Size(array.name)) if is_size else self.names.of(array, array.name.replace(" ", "_"))

    def size(self, size: Size) -> str:
        return self.names.of(size, size.name)

    def integer(self, value: Expr) -> str:
        return on_sizes(value, self.size).text

    def violation(self, condition: Expr) -> Code:
        """The opposite of a condition on sizes."""
        if isinstance(condition, Select) and (condition.otherwise is build.FALSE or condition.then is build.TRUE):
            is_and = condition.otherwise is build.FALSE
            parts = map(self.violation, (condition.condition, condition.then if is_and else condition.otherwise))
            word, level = (" or ", OR) if is_and else (" and ", AND)
            return Code(word.join(part.text if part.level == level else part.at(NOT) for part in parts), level)
        if isinstance(condition, Apply) and condition.op in _OPPOSITES:
            return Code(self.integer(build.apply(_OPPOSITES[condition.op], *condition.args)), COMPARE)
        return Code(f"not ({self.integer(condition)})", NOT)

    def shape(self, array: Array) -> str:
        return tuple_of(map(self.integer, array.shape))

    def write(self) -> KernelSource:
        kernel = self.kernel
        parameters = ["call", *map(self.array, kernel.arguments)]
        lines = [*(docstring(kernel.doc) if kernel.doc else []), *self.checks()]
        for nest in self.scheduled(self.program.forward):
            lines += self.launch(nest)
        results = tuple_of(
            f"{self.array(one)}.astype({self.result_dtype(one.type)}, copy=call.private)" for one in kernel.results
        )
        if self.program.backward:
            lines += ["", *self.backward(), "", f"return {results}, backward"]
        else:
            lines.append(f"return {results}, None")
        declared = {
            self.public[array]: tuple_of(map(string, [type_name(array.type), *map(format_expr, array.shape)]))
            for array in kernel.arguments
        }
        defaults = {self.public[p.array]: number(p.default).text for p in kernel.parameters if p.default is not None}
        program = Function(self.function_name(kernel.name), parameters, lines)
        has_scalars = any(not array.shape for array in (*kernel.arguments, *self.allocated))
        return KernelSource(self.nests, program, _dict_of(declared), _dict_of(defaults), has_scalars)

    def scheduled(self, nests: Sequence[LoopNest]) -> list[LoopNest]:
        return [with_rows_whole(nest) for nest in with_reductions_split(nests, self.taken)]

    def function_name(self, stem: str) -> str:
        """One that no variable of the program hides."""
        while (name := self.top_level.fresh(f"_{stem.lstrip('_')}")) in self.names.taken:
            pass
        self.names.taken.add(name)
        return name

    def result_dtype(self, type_: Type) -> str:
        """Only a `real` result may be a half, and not beside a complex one."""
        may_be_half = type_ == REAL and all(result.type != COMPLEX for result in self.kernel.results)
        return "call.stored" if may_be_half else dtype_name(type_, "call.")

    def checks(self) -> list[str]:
        kernel, sources = self.kernel, dict[str, SizeSource]()
        arguments = {array.name: array for array in kernel.arguments}
        for source in kernel.sizes:
            if source.name not in arguments:
                sources.setdefault(source.name, source)
        lines = []
        for row in _in_rows(list(sources.values())):
            values = ", ".join(_size_from(self.array(arguments[source.parameter]), source) for source in row)
            lines.append(f"{', '.join(self.size(Size(source.name)) for source in row)} = {values}")
        lines.append(f"call.check_shapes({', '.join(map(self.shape, kernel.arguments))})")
        for requirement in kernel.requirements:
            lines.append(f"if {self.violation(requirement.condition).text}:")
            lines.append(f"{INDENT}message = {string(requirement.message)}")
            values = ", ".join(map(self.integer, requirement.values))
            lines.append(f"{INDENT}raise {requirement.error}(message.format({values}))")
        return lines

    def launch(self, nest: LoopNest) -> list[str]:
        body, first, made, after = write_nest(nest, self.storage, self.reserved), nest.statements[0], {}, []
        is_wide = isinstance(first, Scan) and first.array.type.is_float
        written = [self.storage.get(statement.array, statement.array) for statement in nest.statements]
        for array in dict.fromkeys([*written, *body.zeroed]):
            if array not in self.allocated:
                name, dtype = self.array(array), dtype_name(array.type, "call.")
                held = dtype_name(Type(array.type.kind, Precision.DOUBLE)) if is_wide else dtype
                make = "zeros" if array in body.zeroed else "empty"
                made[name] = f"call.xp.{make}({self.shape(array)}, {held})"
                if held != dtype and array in written:
                    after.append(f"{name} = {name}.astype({dtype}, copy=False)")
                self.allocated.add(array)
        pairs = _in_rows(list(made.items()), 2)
        before = [" = ".join(map(", ".join, zip(*pair, strict=True))) for pair in pairs]
        last = next((array for array in written if array in self.program.slots), written[-1])
        is_start = isinstance(first, Define) and first.array in self.storage
        name = self.function_name(f"{self.kernel.name[:12]}_{last.name}{'_start' if is_start else ''}")
        parameters = [*self.dtypes, *(["faults"] if body.checks else []), *body.arrays.values(), *body.sizes.values()]
        self.nests.append(Function(name, [body.counter, *parameters], body.lines))
        arguments = ", ".join(
            [name, self.integer(body.iterations), *map(self.array, body.arrays), *map(self.size, body.sizes)]
        )
        if not body.checks:
            return [*before, f"call.run({arguments})", *after]
        axes = ", ".join(f"({string(one.array)}, {one.axis}, {self.integer(one.extent)})" for one in body.checks)
        return [*before, f"call.run_checked([{axes}], {arguments})", *after]

    def backward(self) -> list[str]:
        gradients = {self.public[array]: self.by_slot[f"grad:{array.name}"] for array in floats(self.kernel.arguments)}
        seeds = [self.by_slot[f"cot:{result.name}"] for result in floats(self.kernel.results)]
        cotangents = list(map(self.array, seeds))
        nests = self.scheduled(
            _exact_with_zeros(self.program.backward, seeds) if len(seeds) > 1 else self.program.backward
        )
        users = _users(nests, gradients)
        lines = [f"{' = '.join(names)} = None" for names in _in_rows([self.array(one) for one in gradients.values()])]
        for wanted, group in groupby(zip(nests, users, strict=True), key=lambda pair: pair[1]):
            listed = ", ".join(map(string, wanted))
            lines.append(f"if {listed} in wrt:" if len(wanted) == 1 else f"if wrt & {{{listed}}}:")
            lines += [INDENT + line for nest, _ in group for line in self.launch(nest)]
        lines.append(f"return {_dict_of({name: self.array(array) for name, array in gradients.items()})}")
        return [f"def backward({', '.join(['wrt', *cotangents])}):", *(INDENT + line for line in lines)]


def _size_from(array: str, source: SizeSource) -> str:
    """Where no size fits the extent, the check of the shapes that follows fails."""
    size = f"{array}.shape[{source.axis}]"
    if source.offset:
        size = f"{size} {'-' if source.offset > 0 else '+'} {abs(source.offset)}"
    if source.scale != 1:
        size = f"({size}) // {source.scale}" if source.offset else f"{size} // {source.scale}"
    return f"max({size}, 0)" if source.offset > 0 or source.scale < 0 else size


def _in_rows(items: Sequence[_Item], width: int = 3) -> list[Sequence[_Item]]:
    return [items[start : start + width] for start in range(0, len(items), width)]


def _dict_of(items: dict[str, str]) -> str:
    return f"{{{', '.join(f'{string(key)}: {value}' for key, value in items.items())}}}"


def _exact_with_zeros(nests: Sequence[LoopNest], cotangents: Sequence[Array]) -> list[LoopNest]:
    """A cotangent of None is passed as zeros, and must add nothing even where its result's slope is not finite."""
    linear = set(cotangents)
    for statement in (statement for nest in nests for statement in nest.statements):
        if not linear.isdisjoint(inputs_of(statement)):
            linear.add(statement.array)

    def rule(node: Expr) -> Expr:
        is_scaled = isinstance(node, Apply) and node.op == "mul" and not linear.isdisjoint(arrays_in(node))
        return build.apply("mulz", *node.children) if is_scaled else node

    exact = partial(map_expressions, change=partial(rewrite, rule=rule))
    return [replace(nest, statements=tuple(map(exact, nest.statements))) for nest in nests]


def _users(nests: Sequence[LoopNest], gradients: dict[str, Array]) -> list[list[str]]:
    """For each nest, the arguments whose gradients need it."""
    users: list[list[str]] = [[] for _ in nests]
    for name, gradient in gradients.items():
        needed = {gradient}
        for place, nest in reversed(list(enumerate(nests))):
            if any(statement.array in needed for statement in nest.statements):
                needed.update(array for statement in nest.statements for array in inputs_of(statement))
                users[place].append(name)
    return users


def write_kernel(programs: KernelPrograms, top_level: Names, reserved: Collection[str], cplx: bool) -> KernelSource:
    """With `cplx`, each nest takes the call's complex dtype after its real one."""
    return _ProgramWriter(programs, top_level, reserved, cplx).write()
