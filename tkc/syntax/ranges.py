"""Infers the ranges that are not written, from the subscripts that use their indices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from tkc.diagnostics import AlreadyReported, Problem, Report
from tkc.ir import build, walk
from tkc.ir.affine import as_affine, exact_quotient, is_nonnegative, is_static
from tkc.ir.nodes import BATCH, Const, Expr, Index, Loop, Reduce, Select, Size
from tkc.ir.scopes import bounds_read_data, is_rectangular, outer_indices
from tkc.syntax.batch import is_batch_index
from tkc.syntax.draft import UNKNOWN, Access, Axis, DraftIndex
from tkc.syntax.limits import Budget
from tkc.syntax.sizes import Extent, Sizes, shown
from tkc.syntax.tables import extreme_offsets


class _Context(NamedTuple):
    conditional: bool = False
    tested: frozenset[Index] = frozenset()  # used outside subscripts by the conditions in force
    uneven: tuple[Loop, ...] = ()  # the enclosing loops whose bounds use an index or data

    def inside(self, loops: Iterable[Loop]) -> _Context:
        return self._replace(uneven=(*self.uneven, *(loop for loop in loops if not is_rectangular(loop))))


@dataclass(frozen=True)
class _Use:
    """An unguarded subscript."""

    subscript: Expr
    axis: Axis
    extent: Extent
    context: _Context


class _Limit(NamedTuple):
    """`slope * index + offset >= 0` keeps one end of a subscript in bounds."""

    slope: Expr
    offset: Expr
    use: _Use


def infer_ranges(
    root: Reduce, targets: Sequence[Access], from_zero: Collection[Index], sizes: Sizes, budget: Budget, report: Report
) -> dict[Index, Loop]:
    """The loops of a statement that have no written range. `root` binds its free indices.

    An ambiguous range is reported, and then taken as its help writes it, so that one run finds all the others.
    """
    inference = _Inference(sizes, budget, from_zero)
    for target in targets:
        inference.collect(target, inference.under(root.condition, _Context().inside(root.loops)))
    inference.collect(root, _Context())
    try:
        inferred = inference.solve()
    finally:
        for problem in inference.problems():
            report.add(problem)
    if inference.has_guessed:
        raise AlreadyReported
    return inferred


class _Inference:
    def __init__(self, sizes: Sizes, budget: Budget, from_zero: Collection[Index]) -> None:
        self.sizes, self.budget, self.from_zero = sizes, budget, from_zero
        self.loops: dict[Index, Loop] = {}  # outer ones first
        self.uses: list[_Use] = []
        self.inferred: dict[Index, Loop] = {}
        self.faults: dict[DraftIndex, Problem] = {}  # of the indices whose ranges must be written
        self.has_guessed = False
        self._hints: dict[Index, Expr] = {}  # the extent of some axis in whose subscript an index stands
        self._seen: set[tuple[Expr, _Context]] = set()
        self._outside: dict[Expr, frozenset[Index]] = {}

    def collect(self, node: Expr, context: _Context) -> None:
        if not node.children or (node, context) in self._seen:
            return
        self._seen.add((node, context))
        if isinstance(node, Reduce):
            return self._collect_reducer(node, context)
        conditional: Sequence[Expr] = ()
        condition: Expr = build.TRUE
        if isinstance(node, Access):
            self.budget.spend(node.span)
            for number, (subscript, axis) in enumerate(zip(node.subscripts, node.axes, strict=True)):
                extent = Extent(node.array.shape[number], f"axis {number} of `{node.label}`", axis.span)
                for index in subscript.free:
                    self._hints.setdefault(index, extent.value)
                if axis.guard is None:
                    self.uses += (_Use(one, axis, extent, context) for one in (subscript, *extreme_offsets(subscript)))
        elif isinstance(node, Select):
            condition, conditional = node.condition, (node.then, node.otherwise)
        for child in node.children:
            self.collect(child, self.under(condition, context) if child in conditional else context)

    def _collect_reducer(self, node: Reduce, outer: _Context) -> None:
        self.loops.update((loop.index, loop) for loop in node.loops)
        context = outer
        for loop in node.loops:
            self.collect(loop.start, context)
            self.collect(loop.stop, context)
            context = context.inside([loop])
        self.collect(node.condition, context)
        self.collect(node.body, self.under(node.condition, context))
        if node.rank:
            self.collect(node.rank, outer)

    def under(self, condition: Expr, outer: _Context) -> _Context:
        if condition is build.TRUE:
            return outer
        return outer._replace(conditional=True, tested=outer.tested | self._outside_subscripts(condition))

    def _outside_subscripts(self, node: Expr) -> frozenset[Index]:
        if isinstance(node, Access | Index):
            return node.free if isinstance(node, Index) else frozenset()
        if node not in self._outside:
            self._outside[node] = frozenset().union(*map(self._outside_subscripts, node.children))
        return self._outside[node]

    def solve(self) -> dict[Index, Loop]:
        unknown = {index: None for index, loop in self.loops.items() if loop.stop is UNKNOWN}
        inferred = self.inferred
        inferred |= {index: Loop(index, build.ZERO, BATCH) for index in unknown if is_batch_index(index)}
        unknown = {index: None for index in unknown if index not in inferred}
        while unknown:
            known = {index: inferred.get(index, loop) for index, loop in self.loops.items() if index not in unknown}
            found = self._round(unknown, known, strict=True) or self._round(unknown, known, strict=False)
            found = found or self._guess(next(iter(unknown)))
            inferred |= found
            unknown = {index: None for index in unknown if index not in found}
        return inferred

    def problems(self) -> Iterator[Problem]:
        """The help of each has the ranges to write. Those of the statement's own indices share one `where`."""
        loops = {index: self.inferred[index] for index in self.faults if index in self.inferred}
        own = [loop for index, loop in loops.items() if not index.reducer]
        for index, problem in self.faults.items():
            advice = problem.help
            if index in loops:
                advice = f"{advice.partition('`')[0]}`{_as_written([loops[index]] if index.reducer else own)}`"
            yield Problem(problem.message, problem.span, advice, problem.notes)

    def _round(self, unknown: Collection[Index], known: dict[Index, Loop], strict: bool) -> dict[Index, Loop]:
        """A subscript with a tested index infers nothing; except, as a last resort, for its other indices."""
        alone: dict[Index, list[Extent]] = defaultdict(list)
        limits: dict[Index, list[_Limit]] = defaultdict(list)
        for use in self.uses:
            self.budget.spend(use.axis.span)
            form = None if use.subscript.free.isdisjoint(unknown) else as_affine(use.subscript)
            missing = [index for index in form.terms if index in unknown] if form else []
            if form is None or len(missing) != 1:
                continue
            if use.axis.alone:
                alone[missing[0]].append(use.extent)
            elif use.context.tested.isdisjoint(form.terms if strict else missing):
                limits[missing[0]] += self._limits(use, missing[0], known)
        loops = (self._range(index, alone[index], limits[index]) for index in unknown)
        return {loop.index: loop for loop in loops if loop}

    def _limits(self, use: _Use, index: Index, known: dict[Index, Loop]) -> Iterator[_Limit]:
        reached = self._reached(use, known)
        lowest, highest = (self.sizes.extreme(op, use.subscript, reached) for op in ("min", "max"))
        for room in (lowest, highest and build.sub(build.sub(use.extent.value, 1), highest)):
            form = room and as_affine(room)
            if form and list(form.terms) == [index]:
                yield _Limit(form.terms[index], form.constant, use)

    def _reached(self, use: _Use, known: dict[Index, Loop]) -> dict[Index, Loop]:
        """The ranges without the values at which a loop around `use` is empty: inside `j in 0:i`, `i` is at least 1."""
        reached = dict(known)
        for inner in reversed(use.context.uneven):
            inner = reached.get(inner.index, inner)
            form = as_affine(build.sub(build.sub(inner.stop, inner.start), 1))
            if form is None or len(form.terms) != 1:
                continue
            [(index, slope)] = form.terms.items()
            if index not in reached or not isinstance(slope, Const):
                continue
            loop, steps = reached[index], build.apply("floordiv", form.constant, abs(int(slope.value.real)))
            if slope.value.real > 0 and is_static(loop.start) and not loop.start.free:
                reached[index] = replace(loop, start=self._tightest("max", [loop.start, build.apply("neg", steps)]))
            elif slope.value.real < 0 and is_static(loop.stop) and not loop.stop.free:
                reached[index] = replace(loop, stop=self._tightest("min", [loop.stop, build.add(steps, 1)]))
        return reached

    def _holds_where_read(self, limit: _Limit, index: Index) -> bool:
        """Whether a loop around the subscript is empty wherever it would stray, as `j in 0:i` is for `x[i - 1]`."""
        loops = [loop for loop in limit.use.context.uneven if is_static(loop.start) and is_static(loop.stop)]
        return bool(loops) and self.sizes.proves(build.add(build.mul(limit.slope, index), limit.offset), loops)

    def _is_read_at_zero(self, use: _Use, index: Index) -> bool:
        """Whether nothing but the sizes can keep the subscript from being read where `index` is 0."""
        varying, facts = {index}, [build.apply("eq", index, 0)]
        for number, loop in enumerate(use.context.uneven):
            if bounds_read_data(loop):
                return False
            if varying & outer_indices(loop):
                varying.add(loop.index)
                length = build.sub(loop.stop, loop.start)
                if not self.sizes.proves(build.sub(length, 1), use.context.uneven[:number], facts):
                    return False
        return not use.context.conditional

    def _range(self, index: Index, alone: list[Extent], limits: list[_Limit]) -> Loop | None:
        assert isinstance(index, DraftIndex)
        starts: list[Expr] = [build.ZERO]
        stops: dict[str, list[Expr]] = defaultdict(list)  # by axis
        narrowing: list[Expr] = []
        for limit in limits:
            slope, offset, use = limit
            # A stride of unknown sign is taken as it is written: `S * i` rises and `-S * i` falls.
            sizes = [node for node in walk.nodes(slope) if isinstance(node, Size)]
            falls = is_nonnegative(build.apply("neg", slope), extents=sizes)
            stride = self.sizes.tidy(build.apply("neg", slope) if falls else slope)
            steps = exact_quotient(offset, stride)
            if steps is None:
                steps = build.apply("floordiv", offset, stride)
                if not self.sizes.at_least(stride, build.ONE):
                    message = f"the range of `{index.written}` follows from {use.extent.owner} only if its stride "
                    message += f"`{shown(stride)}` is positive, but that is {{}}"
                    self.sizes.require(build.apply("gt", stride, 0), "ValueError", message, [stride])
            # Where nothing else gives a range, even a subscript that cannot stray has to.
            narrows = not (alone and self._holds_where_read(limit, index))
            if falls:
                stops[use.extent.owner].append(build.add(steps, 1))
                if narrows:
                    narrowing.append(build.add(steps, 1))
            elif index in self.from_zero:
                if self.sizes.at_least(build.const(-1), steps) and self._is_read_at_zero(use, index):
                    raise self._starts_outside(index, use)
            elif narrows:
                starts.append(build.apply("neg", steps))
        ends = [*self._agreed(index, alone, stops), *narrowing]
        return Loop(index, self._tightest("max", starts), self._tightest("min", ends)) if ends else None

    def _agreed(self, index: DraftIndex, alone: list[Extent], stops: dict[str, list[Expr]]) -> list[Expr]:
        """The extent of the axes where an index stands alone.

        An axis that also has it shifted may agree by what the shift leaves: `ptr[i]:ptr[i + 1]` has one entry more.
        """

        def readings(extent: Extent) -> list[Expr]:
            narrowed = self._tightest("min", [extent.value, *stops.get(extent.owner, ())])
            return [extent.value, self.sizes.tidy(build.apply("max", narrowed, 0))]

        ends = [extent.value for extent in alone[:1]]
        for other in alone[1:]:
            if other.value in ends:
                continue
            if any(self.sizes.equal(a, b) for a in readings(alone[0]) for b in readings(other)):
                ends.append(other.value)
                continue
            shorter = Loop(index, build.ZERO, self._tightest("min", [alone[0].value, other.value]))
            advice = f"use one size for both axes, or write the range: `{_as_written([shorter])}`"
            try:
                self.sizes.agree(alone[0], other, f"the range of `{index.written}` is ambiguous", advice)
            except Problem as problem:
                self.faults.setdefault(index, problem)
                ends.append(other.value)
        return ends

    def _tightest(self, op: str, bounds: list[Expr]) -> Expr:
        return reduce(lambda a, b: self.sizes.tidy(build.apply(op, a, b)), bounds[1:], self.sizes.tidy(bounds[0]))

    def _starts_outside(self, index: DraftIndex, use: _Use) -> Problem:
        name = index.written
        message = f"this subscript is outside {use.extent.owner} at `{name} = 0`, where a left-hand index starts"
        advice = f"write the range (`where {name} in 1:N`), shift it (`x[{name} + 1] - x[{name}]`), "
        return Problem(message, use.axis.span, advice + f"or, if 0 lies outside, guard it (`x[pad({name} - 1)]`)")

    def _guess(self, index: Index) -> dict[Index, Loop]:
        """A range for an index that has none, to go on with the others."""
        assert isinstance(index, DraftIndex)
        advice = f"write it {'in the reducer' if index.reducer else 'at the end of the statement'}, such as "
        self.faults[index] = Problem(f"the range of `{index.written}` cannot be inferred", index.span, advice)
        self.has_guessed = True
        return {index: Loop(index, build.ZERO, self._hints.get(index, Size("N")))}


def _as_written(loops: Sequence[Loop]) -> str:
    """The `where` of these ranges, or the brackets of the reducer that binds them."""
    ranges, reducer = [], ""
    for loop in loops:
        assert isinstance(loop.index, DraftIndex)
        ranges.append(f"{loop.index.written} in {shown(loop.start)}:{shown(loop.stop)}")
        reducer = loop.index.reducer
    return f"{reducer}[{', '.join(ranges)}]" if reducer else f"where {', '.join(ranges)}"
