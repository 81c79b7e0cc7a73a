"""Writes a kernel's program: the Python function that checks the sizes, allocates the arrays and runs the nests."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

from tkc.codegen.expressions import SizeReader, on_sizes, tuple_of
from tkc.codegen.names import type_name
from tkc.codegen.numba_module.nests import write_nest
from tkc.codegen.numba_module.operations import Code, dtype_name, number
from tkc.codegen.numba_module.rows import with_rows_whole
from tkc.codegen.numba_module.splitting import with_reductions_split
from tkc.codegen.numba_module.text import INDENT, Names, docstring, string
from tkc.codegen.numba_module.values import Check
from tkc.codegen.programs import DEEPEST_LOOP
from tkc.codegen.sites import Sites
from tkc.ir import build
from tkc.ir.formulas import AND, COMPARE, NOT, OR
from tkc.ir.nodes import (
    BATCH,
    Apply,
    Array,
    Define,
    Expr,
    Kernel,
    Scan,
    Select,
    Size,
    SizeSource,
    arrays_of,
    floats,
    outputs_of,
)
from tkc.ir.printer import format_extents
from tkc.ir.types import BY_NAME, COMPLEX, INT, NARROW, REAL, Precision, Type
from tkc.ir.walk import arrays_in, dependents, inputs_of, map_expressions, rewrite, sources
from tkc.parallel.program import LoopNest, Nests, Repetition, map_nests, statements_of
from tkc.parallel.running_sums import wide_arrays
from tkc.pipeline import KernelPrograms
from tkc.runtime.interface import DTYPE_OF_PINNED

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
        self.names, self.sites = Names(reserved), Sites(self.kernel)
        self.nests: list[Function] = []
        self.allocated: set[Array] = set()
        self.taken = self.kernel.names | {array.name for array in arrays_of(self.program.statements)}
        self.sizes, self.depth = SizeReader(self.names, "math.isqrt"), 0
        self.wide = wide_arrays(self.program.statements, self.storage)

    def array(self, array: Array) -> str:
        array = self.storage.get(array, array)
        is_size = array.type == INT and not array.shape and array in self.public
        return self.size(Size(array.name)) if is_size else self.names.of(array, array.name.replace(" ", "_"))

    def size(self, size: Size) -> str:
        return self.sizes.name(size)

    def integer(self, value: Expr) -> str:
        return self.sizes.code(value)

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
        head = [*(docstring(kernel.doc) if kernel.doc else []), *self.checks()]
        lines = [line for nest in self.scheduled(self.program.forward) for line in self.launch(nest)]
        results = tuple_of(map(self.result, kernel.results))
        if self.program.backward:
            lines += ["", *self.backward(), "", f"return {results}, backward"]
        else:
            lines.append(f"return {results}, None")
        declared = {
            self.public[one.array]: tuple_of(
                map(string, [one.stored or type_name(one.array.type), *format_extents(one.array)])
            )
            for one in kernel.parameters
        }
        defaults = {self.public[p.array]: number(p.default).text for p in kernel.parameters if p.default is not None}
        program = Function(
            self.function_name(kernel.name), parameters, [*head, *self.sizes.definitions.values(), *lines]
        )
        has_scalars = any(not array.shape for array in (*kernel.arguments, *self.allocated))
        return KernelSource(self.nests, program, _dict_of(declared), _dict_of(defaults), has_scalars)

    def scheduled(self, nests: Nests) -> Iterator[LoopNest | Repetition]:
        for nest in nests:
            if isinstance(nest, Repetition):
                yield nest.map_blocks(self.scheduled)
            else:
                yield from map(with_rows_whole, with_reductions_split([nest], self.taken))

    def function_name(self, stem: str) -> str:
        """One that no variable of the program hides."""
        while (name := self.top_level.fresh(f"_{stem.lstrip('_')}")) in self.names.taken:
            pass
        self.names.taken.add(name)
        return name

    def result(self, array: Array) -> str:
        stored, value = dict(self.kernel.result_types).get(array.name, ""), self.array(array)
        if liked := next((one for one in self.kernel.arguments if stored == f"like({one.name})"), None):
            value = f"call.like({string(self.public[liked])}, {value})"
        else:
            value = f"{value}.astype({self.result_dtype(array.type, stored)}, copy=call.private)"
        return f"call.unflattened({value})" if array.is_batched else value

    def result_dtype(self, type_: Type, stored: str) -> str:
        """Only a `real` result may be a half, and not beside a complex one."""
        if stored == "real|f16":
            return "call.stored if call.stored == np.float16 else call.real"
        if stored in NARROW:
            return "bfloat16()" if stored == "bf16" else f"np.{DTYPE_OF_PINNED[stored]}"
        type_ = BY_NAME.get(stored, type_)
        may_be_half = type_ == REAL and all(result.type != COMPLEX for result in self.kernel.results)
        return "call.stored" if may_be_half else dtype_name(type_, "call.")

    def checks(self) -> list[str]:
        kernel, sources = self.kernel, dict[str, SizeSource]()
        arguments = {array.name: array for array in kernel.arguments}
        for source in kernel.sizes:
            if source.name not in arguments:
                sources.setdefault(source.name, source)
        lines = []
        literal = [one for one in sources.values() if isinstance(one.scale, int) and isinstance(one.offset, int)]
        for row in (*_in_rows(literal), *([one] for one in sources.values() if one not in literal)):
            values = ", ".join(self.size_from(self.array(arguments[source.parameter]), source) for source in row)
            lines.append(f"{', '.join(self.size(Size(source.name)) for source in row)} = {values}")
        for array in (one.array for one in kernel.parameters if one.array.shape and one.default is not None):
            lines.append(f"{self.array(array)} = call.filled({string(self.public[array])}, {self.shape(array)})")
        lines.append(f"call.check_shapes({', '.join(map(self.shape, kernel.arguments))})")
        for requirement in kernel.requirements:
            lines.append(f"if {self.violation(requirement.condition).text}:")
            lines.append(f"{INDENT}message = {string(requirement.message)}")
            values = ", ".join(map(self.integer, requirement.values))
            lines.append(f"{INDENT}raise {requirement.error}(message.format({values}))")
        return lines

    def size_from(self, array: str, source: SizeSource) -> str:
        """Where no size fits the extent, the check of the shapes that follows fails."""
        if source.name == BATCH.name:
            return "call.examples"
        size, scale, offset = f"{array}.shape[{source.axis}]", source.scale, source.offset
        if not (isinstance(scale, int) and isinstance(offset, int)):
            rest = build.sub(Size("extent of the source"), offset)
            solved = build.apply("max", build.apply("floordiv", rest, scale), 0)
            return on_sizes(solved, lambda one: self.size(one) if one.name.isidentifier() else size, "math.isqrt").text
        if offset:
            size = f"{size} {'-' if offset > 0 else '+'} {abs(offset)}"
        if scale != 1:
            size = f"({size}) // {scale}" if offset else f"{size} // {scale}"
        return f"max({size}, 0)" if offset > 0 or scale < 0 else size

    def loop(self, repetition: Repetition) -> list[str]:
        """A step makes the arrays that it defines anew, so to pass one on is only to rename it."""
        loop, is_outermost = repetition.loop, not self.depth
        self.depth += 1
        if self.depth > DEEPEST_LOOP:
            raise ValueError(
                f"--emit numba cannot nest more than {DEEPEST_LOOP} loops, counting those of the gradients"
            )
        lines = [line for nest in repetition.test for line in self.launch(nest)]
        lines += [f"if not {self.array(loop.condition)}:", f"{INDENT}break"] if loop.condition else []
        lines += (line for nest in repetition.body for line in self.launch(nest))
        self.depth -= 1
        pairs = [(self.array(carry.entry), self.array(carry.exit)) for carry in loop.carries]
        if moves := [pair for pair in pairs if pair[0] != pair[1]]:
            lines.append(" = ".join(map(", ".join, zip(*moves, strict=True))))
        steps, name = f"range({self.integer(loop.start)}, {self.integer(loop.stop)})", self.size(loop.counter)
        is_used = any(name in re.findall(r"\w+", line) for line in lines) or not name.isascii()
        header = f"for {name if is_used else '_'} in {f'reversed({steps})' if loop.backwards else steps}:"
        sums = [
            one.final for one in loop.carries if is_outermost and self.storage.get(one.final, one.final) in self.wide
        ]

        def held_as(array: Array, dtype: str) -> str:
            return f"{self.array(array)} = {self.array(array)}.astype({dtype}, copy=False)"

        return [
            *(held_as(array, _widest(array.type)) for array in sums),
            header,
            *(INDENT + line for line in lines or ["pass"]),
            *(held_as(array, dtype_name(array.type, "call.")) for array in sums),
        ]

    def launch(self, nest: LoopNest | Repetition) -> list[str]:
        if isinstance(nest, Repetition):
            return self.loop(nest)
        body, first, made, after = write_nest(nest, self.storage, self.reserved), nest.statements[0], {}, []
        is_wide = isinstance(first, Scan) and first.array.type.is_float
        written = [self.storage.get(statement.array, statement.array) for statement in nest.statements]
        for array in dict.fromkeys([*written, *body.zeroed]):
            if array not in self.allocated or array not in written:  # the errors of a sum start afresh
                name, dtype = self.array(array), dtype_name(array.type, "call.")
                held = _widest(array.type) if is_wide or (self.depth and array in self.wide) else dtype
                make = "zeros" if array in body.zeroed or nest.is_blank else "empty"
                made[name] = f"call.xp.{make}({self.shape(array)}, {held})"
                if is_wide and held != dtype and array in written:
                    after.append(f"{name} = {name}.astype({dtype}, copy=False)")
                self.allocated.add(array)
        pairs = _in_rows(list(made.items()), 2)
        before = [" = ".join(map(", ".join, zip(*pair, strict=True))) for pair in pairs]
        if nest.is_blank:
            return before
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
        axes = ", ".join(map(self.described, body.checks))
        return [*before, f"call.run_checked([{axes}], {arguments})", *after]

    def described(self, check: Check) -> str:
        """The axis in the user's words, its extent, and the spec's line."""
        sites = [self.sites.table[number] for number in self.sites.candidates(*check)]
        axis, place = (" or ".join(dict.fromkeys(site[part] for site in sites)) for part in (0, 1))
        words = string(axis.replace("`", "'") or "an axis"), self.integer(check.extent), string(place or "the spec")
        return tuple_of(words)

    def backward(self) -> list[str]:
        gradients = {self.public[array]: self.by_slot[f"grad:{array.name}"] for array in floats(self.kernel.arguments)}
        seeds = [self.by_slot[f"cot:{result.name}"] for result in floats(self.kernel.results)]
        cotangents = list(map(self.array, seeds))
        nests = list(
            self.scheduled(_exact_with_zeros(self.program.backward, seeds) if len(seeds) > 1 else self.program.backward)
        )
        users = _users(nests, gradients)
        lines = [f"{' = '.join(names)} = None" for names in _in_rows([self.array(one) for one in gradients.values()])]
        for result, name in zip(floats(self.kernel.results), cotangents, strict=True):
            if result.is_batched or result.name in dict(self.kernel.result_types):
                dtype = dtype_name(result.type, "call.")
                lines.append(f"{name} = {name}.reshape({self.shape(result)}).astype({dtype}, copy=False)")
        for wanted, group in groupby(zip(nests, users, strict=True), key=lambda pair: pair[1]):
            listed = ", ".join(map(string, wanted))
            lines.append(f"if {listed} in wrt:" if len(wanted) == 1 else f"if wrt & {{{listed}}}:")
            lines += [INDENT + line for nest, _ in group for line in self.launch(nest)]
        lines.append(f"return {_dict_of({name: self.array(array) for name, array in gradients.items()})}")
        return [f"def backward({', '.join(['wrt', *cotangents])}):", *(INDENT + line for line in lines)]


def _widest(type_: Type) -> str:
    return dtype_name(Type(type_.kind, Precision.DOUBLE))


def _in_rows(items: Sequence[_Item], width: int = 3) -> list[Sequence[_Item]]:
    return [items[start : start + width] for start in range(0, len(items), width)]


def _dict_of(items: dict[str, str]) -> str:
    return f"{{{', '.join(f'{string(key)}: {value}' for key, value in items.items())}}}"


def _exact_with_zeros(nests: Nests, cotangents: Sequence[Array]) -> Nests:
    """A cotangent of None is passed as zeros, and must add nothing even where its result's slope is not finite."""
    linear = dependents(cotangents, sources(statements_of(nests)))

    def rule(node: Expr) -> Expr:
        is_scaled = isinstance(node, Apply) and node.op == "mul" and not linear.isdisjoint(arrays_in(node))
        return build.apply("mulz", *node.children) if is_scaled else node

    exact = partial(map_expressions, change=partial(rewrite, rule=rule))
    return map_nests(nests, lambda nest: replace(nest, statements=tuple(map(exact, nest.statements))))


def _users(nests: Sequence[LoopNest | Repetition], gradients: dict[str, Array]) -> list[list[str]]:
    """For each nest, the arguments whose gradients need it."""
    users: list[list[str]] = [[] for _ in nests]
    for name, gradient in gradients.items():
        needed = {gradient}
        for place, nest in reversed(list(enumerate(nests))):
            steps = statements_of([nest])
            if any(array in needed for step in steps for array in outputs_of(step)):
                needed.update(array for step in steps for array in inputs_of(step))
                users[place].append(name)
    return users


def write_kernel(programs: KernelPrograms, top_level: Names, reserved: Collection[str], cplx: bool) -> KernelSource:
    """With `cplx`, each nest takes the call's complex dtype after its real one."""
    return _ProgramWriter(programs, top_level, reserved, cplx).write()
