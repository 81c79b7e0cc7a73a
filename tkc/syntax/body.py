"""The state of a kernel while its statements are checked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tkc.diagnostics import Problem, Report, Span
from tkc.ir import build
from tkc.ir.affine import is_static
from tkc.ir.nodes import BATCH, Array, Const, Define, Expr, For, Index, Read, Reduce, Select, Statement, Step
from tkc.ir.types import BOOL, INT, INTEGER_RANGES, NARROW, Precision, Type, promote
from tkc.ir.walk import uses_counter
from tkc.syntax import batch, limits, operations, tree
from tkc.syntax.bounds import Finisher
from tkc.syntax.coverage import Coverage
from tkc.syntax.draft import Access
from tkc.syntax.expressions import Drafter
from tkc.syntax.names import FileNames, KernelNames, Scope
from tkc.syntax.origins import Origins
from tkc.syntax.ranges import infer_ranges
from tkc.syntax.sizes import Sizes


class Gradient(NamedTuple):
    of: Array
    by: Array
    written_of: tree.Node
    written_by: tree.Node


class Body:
    def __init__(self, name: str, file: FileNames, precision: Precision, budget: limits.Budget, report: Report) -> None:
        self.precision, self.budget, self.report = precision, budget, report
        self.names = KernelNames(name)
        self.scope = Scope(file, self.names)
        self.origins = Origins(report)
        self.sizes = Sizes(name, budget, self.origins)
        self.statements: list[Step] = []  # of the innermost loop
        self.loops: list[For] = []  # those that are open, without their bodies
        self.widened: dict[tuple[tree.For, str], Type] = {}  # what an earlier check of a loop found that it carries
        self.coverage = Coverage(self.sizes)
        self.fills: dict[str, Expr] = {}  # of the declared arrays
        self.narrow: dict[str, str] = {}  # the narrow types, such as f16, with which arrays were declared
        self.stored: dict[Array, str] = {}  # those that their versions are known to fit, or `like(x)`
        self.written: dict[str, Span] = {}  # where each array was first defined or updated
        self.gradients: dict[Array, Gradient] = {}  # by their placeholders
        self.writes_left: Counter[str] = Counter()
        self.versions: Counter[str] = Counter()

    def drafter(self) -> Drafter:
        return Drafter(self.budget, self.precision, BATCH in self.sizes.known)

    def finisher(
        self, root: Reduce, span: Span, targets: Sequence[Access] = (), from_zero: Collection[Index] = ()
    ) -> Finisher:
        inferred = infer_ranges(root, targets, from_zero, self.sizes, self.budget, self.report)
        return Finisher(inferred, self.names, self.sizes, self.budget, self.report, span, tuple(self.loops))

    def scalar(self, node: tree.Node) -> Expr:
        """The final IR of an expression without free indices."""
        draft = self.drafter().draft(node, self.scope)
        finisher = self.finisher(Reduce("sum", (), draft, build.TRUE), node.span)
        return finisher.finish(draft, finisher.outermost())

    def written_shape(self, declaration: tree.Declaration) -> list[Expr]:
        if len(declaration.extents) > limits.AXES:
            raise Problem(f"an array has at most {limits.AXES} axes", declaration.span, "merge some of them")
        shape: list[Expr] = []
        advice = "an extent is integer arithmetic on literals, sizes and `int` arguments, such as `(N + 1) // 2`"
        for extent in declaration.extents:
            if batch.is_ellipsis(extent):
                if shape or BATCH not in self.sizes.known:
                    raise (batch.not_leading if shape else batch.no_batch)(extent.span)
                shape.append(BATCH)
                continue
            for name in (node for node in extent.walk() if isinstance(node, tree.Name)):
                if name.text in self.names.roles and name.text not in {**self.names.integers, **self.names.functions}:
                    raise Problem(f"`{name.text}` is not a size", name.span, advice)
            shape.append(self.drafter().draft(extent, self.scope))
            if not is_static(shape[-1]):
                raise Problem("this extent is not an integer made of sizes", extent.span, advice)
            if uses_counter(shape[-1]):
                advice = "give the array its largest shape, and limit the indices: `where i in 0:t`"
                raise Problem("an extent cannot use a loop variable", extent.span, advice)
        return [operations.integer(extent, declaration.span, "an extent") for extent in shape]

    def declared_array(self, declaration: tree.Declaration, name: str, shape: Sequence[Expr]) -> Array:
        type_ = operations.named_type(declaration.type.text, declaration.type.span, self.precision)
        extents = (self.sizes.extent(value, node.span) for value, node in zip(shape, declaration.extents, strict=True))
        array = Array(name, type_, tuple(extents))
        if declaration.type.text in NARROW:
            self.narrow[declaration.name.text] = self.stored[array] = declaration.type.text
        return array

    def stored_as(self, array: Array) -> str:
        versions = (stored for name, stored in self.narrow.items() if self.names.arrays.get(name) == array)
        return self.stored.get(array) or next(versions, "")

    def narrow_integer(self, value: Expr) -> str:
        """The narrow type of an integer that was just converted or read. Arithmetic gives 64 bits."""
        if isinstance(value, Select) and value.type == INT:
            found = {self.narrow_integer(one) for one in (value.then, value.otherwise) if one is not build.ZERO}
            return found.pop() if len(found) == 1 else ""
        name = self.stored_as(value.array) if isinstance(value, Read) else getattr(value, "op", "")
        return name if name in INTEGER_RANGES else ""

    def as_held(self, name: str, value: Expr, type_: Type) -> Expr:
        """The value as the array takes it: one that was declared narrow rounds or saturates."""
        stored = self.narrow.get(name)
        is_exact = isinstance(value, Const) and value.value in (0, 1) or stored == self.narrow_integer(value)
        return operations.narrowed(value, stored) if stored and not is_exact else build.cast(value, type_)

    def check_writable(self, name: tree.Name) -> None:
        role, _ = self.names.roles[name.text]
        if role == "an argument":
            advice = f"give the new array another name, such as `{name.text}2`; that one may be assigned again"
            raise Problem(f"`{name.text}` is an argument, and arguments are read-only", name.span, advice)
        if role != "an array":
            self.names.check_unused(name, "an array")

    def holding(self, name: str, given: Type, span: Span) -> Type:
        """The type that an array has once it is given such values. Only one that was never declared widens."""
        type_ = self.names.arrays[name].type
        if name not in self.fills:
            return operations.stored(promote(type_, given), self.precision)
        operations.check_fits(given, type_, span, f"`{name}`")
        return type_

    def version_name(self, name: str) -> str:
        """The last version of an array has the name in the text."""
        self.writes_left[name] -= 1
        if not self.writes_left[name]:
            return name
        self.versions[name] += 1
        return self.names.fresh(f"{name}_{self.versions[name] - 1}")

    def emit(self, name: tree.Name, statement: Statement) -> None:
        self.statements.append(statement)
        self.names.arrays[name.text] = statement.array
        self.written.setdefault(name.text, name.span)
        if isinstance(statement, Define) and name.text not in self.fills:
            self.stored[statement.array] = self.narrow_integer(statement.value)

    def indices_for(self, shape: Sequence[Expr]) -> tuple[Index, ...]:
        """Indices for a statement that the text does not have."""
        names = (f"i{number}" for number in range(len(shape)))
        return tuple(Index(self.names.fresh(name) if name in self.names.roles else name) for name in names)

    def temporary(self, stem: str, shape: tuple[Expr, ...], value: Expr, indices: tuple[Index, ...] = ()) -> Array:
        array = Array(self.names.fresh(stem), value.type, shape)
        self.statements.append(Define(array, indices or self.indices_for(shape), value))
        return array

    def copy(self, source: Array, name: str, type_: Type, shape: tuple[Expr, ...] | None = None) -> Define:
        indices = self.indices_for(source.shape)
        array = Array(name, type_, source.shape if shape is None else shape)
        value = build.read(source, indices)
        return Define(array, indices, operations.truth(value) if type_ == BOOL else build.cast(value, type_))

    def as_type(self, source: Array, type_: Type) -> Array:
        if source.type == type_:
            return source
        self.statements.append(statement := self.copy(source, self.names.fresh(f"{source.name}_cast"), type_))
        return statement.array
