"""Turns a draft into final IR, in which each subscript is proved safe, tested at the call or checked when read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby

from tkc.diagnostics import Problem, Report, Span
from tkc.ir import build, walk
from tkc.ir.affine import as_affine, is_static
from tkc.ir.nodes import BATCH, Apply, Array, Const, Expr, For, Index, Loop, Reduce, Select, Site, Size, bounds_of
from tkc.ir.overflow import Magnitudes, Risk
from tkc.ir.types import Type
from tkc.syntax import limits, tables
from tkc.syntax.draft import Access, DraftIndex, Table
from tkc.syntax.names import KernelNames
from tkc.syntax.sizes import Extent, Sizes, shown
from tkc.syntax.softmax import weighted_mean

_GUARD_ADVICE = "shift it, or guard it with pad, wrap, clamp or reflect"
_LOOP_ADVICE = f"a call that reaches it raises IndexError; narrow the range of its loop, or {_GUARD_ADVICE}"
_WARNING_ADVICE = f"a call that reaches it raises IndexError; {_GUARD_ADVICE}"


@dataclass(eq=False)
class Context:
    """The loops and conditions around a part of a statement."""

    magnitudes: Magnitudes
    loops: tuple[Loop, ...] = ()
    indices: Mapping[Expr, Expr] = field(default_factory=dict)  # the final one for each of the draft
    facts: tuple[Expr, ...] = ()
    outer: Context | None = None  # with the same loops and one fact less
    finished: dict[Expr, Expr] = field(default_factory=dict)
    safe: dict[tuple[Expr, Expr], bool] = field(default_factory=dict)
    branches: dict[Expr, Context] = field(default_factory=dict)

    def given(self, condition: Expr) -> Context:
        if condition is build.TRUE or condition in self.facts:
            return self
        if condition not in self.branches:
            self.branches[condition] = Context(
                self.magnitudes, self.loops, self.indices, (*self.facts, condition), self
            )
        return self.branches[condition]

    def final(self, draft: Index) -> Index:
        """For an index that still has a loop, as those of a statement's left side do."""
        index = self.indices[draft]
        assert isinstance(index, Index)
        return index

    def lookup(self, node: Expr) -> Expr | None:
        context: Context | None = self
        while context and node not in context.finished:
            context = context.outer
        return context.finished[node] if context else None


@dataclass
class Finisher:
    """Serves one statement."""

    inferred: Mapping[Index, Loop]
    names: KernelNames
    sizes: Sizes
    budget: limits.Budget
    report: Report
    span: Span
    around: Sequence[For] = ()  # the loops that the statement is in

    def outermost(self) -> Context:
        return Context(Magnitudes((), self.sizes.scalars))

    def _over_all_steps(self, context: Context, value: Expr) -> tuple[Context, Expr]:
        """With the counters as indices, since a test at the call covers all steps. A `while` is a condition."""
        if not self.around:
            return context, value
        indices: dict[Expr, Expr] = {loop.counter: Index(loop.counter.name) for loop in self.around}
        outer = [Loop(Index(loop.counter.name), loop.start, loop.stop) for loop in self.around]
        loops = tuple(
            Loop(loop.index, walk.replaced(loop.start, indices), walk.replaced(loop.stop, indices))
            for loop in (*outer, *context.loops)
        )
        facts = (*context.facts, *(_ANY_CONDITION for loop in self.around if loop.condition))
        return Context(Magnitudes(loops, self.sizes.scalars), loops, facts=facts), walk.replaced(value, indices)

    def enter(self, loops: Iterable[Loop], context: Context) -> Context:
        """The context inside `loops`, whose final forms end its own `loops`."""
        for draft in loops:
            assert isinstance(draft.index, DraftIndex)
            limits.check_indices(len(context.loops) + 1, draft.index.span)
            name, enclosing = draft.index.written, {loop.index.name for loop in context.loops}
            name = "batch" if name == BATCH.name else name
            if name in enclosing or name in self.names.roles:  # it comes from a def
                name = self.names.fresh(name)
            if found := self.inferred.get(draft.index):
                start, stop = found.start, found.stop
                tests = context.magnitudes.to_test(start, stop)
                self.sizes.forbid_overflow(tests, "IndexError", f"the range of `{name}`")
            else:
                start, stop = (self._bound(end, context) for end in (draft.start, draft.stop))
            inside = (*context.loops, Loop(Index(name), start, stop))
            indices = {**context.indices, draft.index: Index(name)}
            context = Context(Magnitudes(inside, self.sizes.scalars), inside, indices, context.facts)
        return context

    def _bound(self, draft: Expr, context: Context) -> Expr:
        value = self.finish(draft, context)
        return self.sizes.tidy(value) if is_static(value) and context.magnitudes.risk(value) is Risk.NONE else value

    def finish(self, node: Expr, context: Context) -> Expr:
        if isinstance(node, Const | Size | Index):
            return context.indices.get(node, node)
        if (result := context.lookup(node)) is None:
            self.budget.spend(self.span, 1 + len(context.facts) // 32)
            result = context.finished[node] = self._finish(node, context)
        return result

    def _finish(self, node: Expr, context: Context) -> Expr:
        match node:
            case Access():
                return self._read(node, node.type, context)
            case Apply(op="cast", args=(Access(array=Table()) as access,)) if access.type.kind is node.type.kind:
                return self._read(access, node.type, context)
            case Select():
                condition = self.finish(node.condition, context)
                if isinstance(condition, Const):
                    return self.finish(node.then if condition.value else node.otherwise, context)
                then = self.finish(node.then, context.given(_informative(condition)))
                otherwise = self.finish(node.otherwise, context.given(_informative(build.apply("not", condition))))
                return build.select(condition, then, otherwise)
            case Reduce():
                if unrolled := self._unrolled(node, context):
                    return unrolled
                inside = self.enter(node.loops, context)
                condition = self.finish(node.condition, inside)
                if node.op == "softmax":
                    score, value = (self.finish(part, inside.given(condition)) for part in node.body.children)
                    return weighted_mean(inside.loops, len(node.loops), condition, score, value)
                body = self.finish(node.body, inside.given(condition))
                rank = node.rank and self.finish(node.rank, context)
                return build.reduce(node.op, inside.loops[len(context.loops) :], body, condition, rank)
        return walk.with_children(node, [self.finish(child, context) for child in node.children])

    def _unrolled(self, node: Reduce, context: Context) -> Expr | None:
        """A short sum over a table, term by term, so that its entries are literals."""
        positions = tables.unrolled_positions(node, [self.inferred.get(loop.index, loop) for loop in node.loops])
        others = [loop for loop in node.loops if positions and loop.index not in positions[0]]
        if not positions or any(end.free & positions[0].keys() for end in bounds_of(others)):
            return None
        inside, terms = self.enter(others, context), []
        for position in positions:
            here = Context(inside.magnitudes, inside.loops, {**inside.indices, **position}, inside.facts)
            if (condition := self.finish(node.condition, here)) is not build.FALSE:
                terms.append(build.select(condition, self.finish(node.body, here.given(condition)), 0))
        total = reduce(build.add, terms or [build.const(0, node.type)])
        return build.reduce("sum", inside.loops[len(context.loops) :], total)

    def _read(self, access: Access, to: Type, context: Context) -> Expr:
        subscripts, pads, checked = self.subscripts(access, context)
        value = tables.read_of(access.array, subscripts, checked, to)
        fills = [self.finish(axis.fill, context.given(_ANY_CONDITION)) for axis in access.axes if axis.guard == "pad"]
        for fill, group in groupby(reversed(list(zip(fills, pads, strict=True))), key=lambda pair: pair[0]):
            inside = build.all_of(reversed([condition for _, condition in group]))
            value = build.select(inside, value, build.cast(fill, to))
        return value

    def subscripts(self, access: Access, context: Context) -> tuple[tuple[Expr, ...], list[Expr], bool]:
        """The final subscripts, a condition for each `pad`, and whether the access must be checked."""
        subscripts, pads, checked = [], [], False
        for number, (draft, axis) in enumerate(zip(access.subscripts, access.axes, strict=True)):
            value = self.finish(draft, context)
            extent = Extent(access.array.shape[number], f"axis {number} of `{access.label}`", axis.span)
            if axis.guard:  # it is safe anyway, but a gradient solves it for an index, as if nothing overflowed
                tests = context.magnitudes.to_test(value)
                self.sizes.forbid_overflow(tests, "IndexError", f"a subscript on {extent.owner}")
            if axis.guard == "pad":
                pads.append(build.within(value, 0, extent.value))
                is_safe = True
            elif axis.guard:
                is_safe = self._is_not_empty(extent, axis.guard, context)
                value = build.apply(axis.guard, value, extent.value)
            else:
                is_safe = self.is_safe(value, extent, context)
            if not is_safe:
                checked = True
                self.add_site(access.array, number, value, extent)
            subscripts.append(value)
        return tuple(subscripts), pads, checked

    def add_site(self, array: Array, axis: int, subscript: Expr, extent: Extent) -> None:
        origins = self.sizes.origins
        origins.sites[Site(array.name, axis, subscript, extent.value, extent.owner, origins.place(extent.span))] = None

    def is_safe(self, subscript: Expr, extent: Extent, context: Context) -> bool:
        """Whether the subscript is in bounds, by a proof or by a requirement that is added here."""
        if Loop(subscript, build.ZERO, extent.value) in context.loops:  # type: ignore[arg-type]
            return True
        key = subscript, extent.value
        if key not in context.safe:
            self.budget.spend(extent.span, 10)
            proved = self._is_proved(subscript, extent, context, Risk.NONE)
            if not proved and context.magnitudes.risk(subscript) is not Risk.UNKNOWN:
                proved = self._is_proved(subscript, extent, context, Risk.TESTABLE)
                if proved := proved or self._require_inside(subscript, extent, context):
                    self._forbid_overflow([subscript], extent, context)
            context.safe[key] = proved
        return context.safe[key]

    def _forbid_overflow(self, values: list[Expr], extent: Extent, context: Context) -> None:
        tests = context.magnitudes.to_test(*values, *bounds_of(context.loops), *context.facts)
        self.sizes.forbid_overflow(tests, "IndexError", f"a subscript on {extent.owner}")

    def _is_proved(self, subscript: Expr, extent: Extent, context: Context, tolerated: Risk) -> bool:
        def veil(value: Expr) -> Expr:
            return context.magnitudes.veiled(value, tolerated)

        loops = [Loop(loop.index, veil(loop.start), veil(loop.stop)) for loop in context.loops]
        facts = [veil(fact) for fact in context.facts]
        room = build.sub(build.sub(veil(extent.value), 1), veil(subscript))
        return self.sizes.proves(veil(subscript), loops, facts) and self.sizes.proves(room, loops, facts)

    def _ways_to_be_empty(self, context: Context) -> list[Expr] | None:
        """Conditions on sizes, one of which holds exactly if this place is never reached; or None."""
        if context.facts:
            return None
        ways = []
        for number, loop in enumerate(context.loops):
            length = build.sub(loop.stop, loop.start)
            if not is_static(length) or context.magnitudes.risk(loop.index) is Risk.UNKNOWN:
                return None
            if not self.sizes.proves(build.sub(length, 1), context.loops[:number]):
                if (length := self.sizes.tidy(length)).free:
                    return None
                ways.append(build.apply("le", length, 0))
        return ways

    def _require_inside(self, subscript: Expr, extent: Extent, context: Context) -> bool:
        context, subscript = self._over_all_steps(context, subscript)
        ways = self._ways_to_be_empty(context)
        if ways is None or as_affine(subscript) is None:
            return False
        loops = {loop.index: loop for loop in context.loops}
        lowest, highest = (self.sizes.extreme(op, subscript, loops) for op in ("min", "max"))
        if lowest is None or highest is None:
            return False
        rooms = [lowest, self.sizes.tidy(build.sub(build.sub(extent.value, 1), highest))]
        unproved = [room for room in rooms if not self.sizes.proves(room, context.loops)]
        inside = build.all_of(build.apply("ge", room, 0) for room in unproved)
        what = f"the subscript `{shown(subscript)}` on {extent.owner}"
        if build.TRUE not in ways and any(self.sizes.proves(build.sub(-1, room), context.loops) for room in unproved):
            self._always_outside(what, subscript, extent, context)
        elif build.TRUE not in ways and any(self._lacks_room(room, context) for room in unproved):
            message = f"{what} is out of bounds unless a size is 0 or 1: the extent is `{shown(extent.value)}`"
            self.report.add(Problem(message, extent.span, _WARNING_ADVICE), "warning")
        message = f"{what} runs from {{}} to {{}}, but the extent is {{}}; {_GUARD_ADVICE}"
        values, place = (lowest, highest, extent.value), self.sizes.origins.place(extent.span)
        self.sizes.require(_any_of([*ways, inside]), "IndexError", message, values, place)
        return True

    def _lacks_room(self, room: Expr, context: Context) -> bool:
        """Whether it is negative at all but the least sizes. Where the loops are empty, both signs can be proved."""
        facts = self.sizes.all_at_least(2, room)
        is_negative = self.sizes.proves(build.sub(-1, room), context.loops, facts)
        return is_negative and not self.sizes.proves(room, context.loops, facts)

    def _always_outside(self, what: str, subscript: Expr, extent: Extent, context: Context) -> None:
        message = f"{what} is out of bounds: the extent is `{shown(extent.value)}`"
        if isinstance(subscript, Const) and subscript.value.real < 0:
            last = shown(self.sizes.tidy(build.add(extent.value, subscript)))
            message = "a negative subscript is out of bounds: it does not count from the end"
            raise Problem(message, extent.span, f"write `{last}`, or `wrap({subscript.value})`")
        if isinstance(subscript, Const) and isinstance(extent.value, Const):
            raise Problem(message, extent.span, "indexing starts at 0, so the last position is the extent less 1")
        advice = _LOOP_ADVICE if walk.uses_counter(subscript) else _WARNING_ADVICE
        self.report.add(Problem(message, extent.span, advice), "warning")

    def _is_not_empty(self, extent: Extent, guard: str, context: Context) -> bool:
        if self._is_proved(build.ZERO, extent, context, Risk.NONE):
            return True
        if (ways := self._ways_to_be_empty(self._over_all_steps(context, extent.value)[0])) is None:
            return False
        condition = _any_of([*ways, build.apply("gt", extent.value, 0)])
        self.sizes.require(condition, "IndexError", f"{extent.owner} is empty, so `{guard}` finds no position on it")
        self._forbid_overflow([], extent, context)
        return True


# Stands for all conditions that say nothing about integers, so that their branches share one context.
_ANY_CONDITION = build.apply("isnan", 0.0)


def _informative(condition: Expr) -> Expr:
    test = condition.children[0] if getattr(condition, "op", "") == "not" else condition
    return _ANY_CONDITION if not test.children or any(child.type.is_float for child in test.children) else condition


def _any_of(conditions: list[Expr]) -> Expr:
    return build.TRUE if build.TRUE in conditions else reduce(build.either, dict.fromkeys(conditions))
