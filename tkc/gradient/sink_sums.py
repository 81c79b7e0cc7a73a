"""Adds a loop's outer products up in one product after it, as the gradient of a recurrent weight needs.

    for t: dw[g, j] += dz[b, g] * h[t, b, j]            for t: steps[t, b, g] = dz[b, g]
                                                        dw[g, j] += steps[t, b, g] * h[t, b, j]

Other sums of the arrays that this logs follow them out of the loop.

Precondition: the loop has no condition, and reads the sum nowhere, so that only the order of its terms changes. The
update's ranges are made of sizes, and its subscripts read no data. What it needs of each step is logged only if all
the steps of that are within a constant times an argument or a result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tkc.gradient.history import is_short_history, step_log
from tkc.gradient.linear import Derivative
from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.counters import longest
from tkc.ir.footprints import is_injective
from tkc.ir.nodes import Array, Carry, Define, Expr, For, Index, Loop, Read, Select, Step, Update, arrays_of
from tkc.ir.scopes import Names, is_rectangular, length
from tkc.ir.storage import is_within
from tkc.ir.walk import (
    arrays_in,
    expressions,
    inputs_of,
    is_static,
    map_expressions,
    needed_for,
    nodes,
    reads_data,
    rewrite,
    substitute,
    uses_counter,
    with_arrays_renamed,
)


def sink_sums(adjoint: Derivative) -> Derivative:
    if not adjoint.states:
        return adjoint
    names = Names(adjoint)

    def block(steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, For) and not adjoint.transposed.isdisjoint(arrays_of([step])):
                yield from _Sinker(replace(step, body=tuple(block(step.body))), adjoint, names).steps()
            else:
                yield step

    statements = tuple(block(adjoint.statements))
    if not (added := set(arrays_of(statements)) - set(adjoint.arrays)):
        return adjoint
    statements = tuple(needed_for(adjoint.results, statements))
    return replace(adjoint, statements=statements, transposed=adjoint.transposed | added)


def _definitions(steps: Sequence[Step]) -> Iterator[Define]:
    """With the updates that add one term to each entry of an array of zeros."""
    zeros: set[Array] = set()
    for step in steps:
        if isinstance(step, Define):
            zeros.update([step.array] if step.value is build.const(0, step.array.type) and not step.is_blank else [])
            yield step
        elif isinstance(step, Update) and step.previous in zeros and step.op == "sum" and step.condition is build.TRUE:
            indices = tuple(loop.index for loop in step.loops)
            if step.subscripts == indices and step.loops == build.loops_over(step.array, indices):
                yield Define(step.array, indices, step.value)


class _Sinker:
    def __init__(self, loop: For, kernel: Derivative, names: Names) -> None:
        self.loop, self.kernel, self.names, self.own = loop, kernel, names, set(arrays_of([loop]))
        self.views = {one.array: one for one in _definitions(loop.body) if self.is_view(one)}
        self.uses = Counter(array for step in loop.body for array in inputs_of(step))
        self.uses.update(carry.exit for carry in loop.carries)
        self.writers = {step.array: step for step in loop.body if isinstance(step, Update)}

    def is_view(self, step: Define) -> bool:
        """Whether it copies an array, or picks entries of those from outside the loop."""
        value = step.value
        if isinstance(value, Read) and value.subscripts == step.indices and value.array.shape == step.array.shape:
            return True
        picks = all(isinstance(node, Read | Select) or is_static(node) for node in nodes(value))
        return picks and self.own.isdisjoint(arrays_in(value))

    def through_views(self, node: Expr) -> Expr:
        if isinstance(node, Read) and not node.checked and (view := self.views.get(node.array)):
            value = substitute(view.value, dict(zip(view.indices, node.subscripts, strict=True)))
            return self.through_views(value)
        return node

    def needs(self, update: Update) -> list[Array]:
        """The loop's own arrays that it reads."""
        roots = (rewrite(root, self.through_views) for root in expressions(update))
        return [array for array in arrays_in(*roots) if array in self.own]

    def movable(self, carry: Carry) -> list[Update]:
        """None unless all that happens to the array is that terms are added."""
        chain, array = list[Update](), carry.exit
        while (update := self.writers.get(array)) and update.op == "sum" and self.uses[array] == 1:
            chain.insert(0, update)
            array = update.previous
        is_read = any(one.previous in arrays_in(*expressions(one)) for one in chain)
        if array != carry.entry or self.uses[array] != 1 or is_read:
            return []
        return [
            one
            for one in chain
            if all(map(is_rectangular, one.loops))
            and not any(map(reads_data, one.subscripts))
            and (not self.moves(one) or is_injective(one))
            and all(is_short_history(self.loop, array.shape, self.kernel) for array in self.needs(one))
        ]

    def moves(self, update: Update) -> bool:
        """Whether each step may add to other entries, so that the steps are no terms of one product."""
        return self.loop.counter in nodes(*update.subscripts)

    def is_outer_product(self, update: Update) -> bool:
        needs, points = self.needs(update), [length(loop) for loop in update.loops]
        return bool(needs) and not self.moves(update) and not any(is_within(points, array.shape) for array in needs)

    def steps(self) -> list[Step]:
        candidates = {carry: self.movable(carry) for carry in self.loop.carries if not self.loop.condition}
        products = [one for updates in candidates.values() for one in updates if self.is_outer_product(one)]
        logs = {array: step_log(array, self.loop, self.names) for one in products for array in self.needs(one)}
        if not logs:
            return [self.loop]
        finals = {array: log.carry.final for array, log in logs.items()}
        carries, after, skipped = [log.carry for log in logs.values()], list[Step](), dict[Array, Array]()
        for carry in self.loop.carries:
            moved = [one for one in candidates[carry] if finals.keys() >= set(self.needs(one))]
            for update in moved:
                skipped[update.array] = skipped.get(update.previous, update.previous)
            if moved and skipped.get(carry.exit) == carry.entry:
                start = carry.initial
            else:
                carries.append(replace(carry, final=(start := self.names.like(carry.final) if moved else carry.final)))
            versions = [start, *(self.names.like(carry.final) for _ in moved[1:]), carry.final]
            after += [self.of_all_steps(one, versions[n], versions[n + 1], finals) for n, one in enumerate(moved)]
        body, unlogged = list[Step](), dict(logs)
        for step in self.loop.body:
            if isinstance(step, Update) and step.array in skipped:
                body += [unlogged.pop(array).update for array in self.needs(step) if array in unlogged]
            else:
                body.append(step)
        loop = with_arrays_renamed(replace(self.loop, carries=tuple(carries), body=tuple(body)), skipped)
        return [*(log.start for log in logs.values()), loop, *after]

    def of_all_steps(self, update: Update, previous: Array, array: Array, logs: dict[Array, Array]) -> Update:
        loop, row = self.loop, Index(self.names.value(self.loop.counter.name))

        def at_row(node: Expr) -> Expr:
            if isinstance(node, Read) and node.array in logs:
                return build.read(logs[node.array], [row, *node.subscripts], node.checked)
            if node is loop.counter:
                return build.add(loop.start, row)
            return simplify_int(node) if is_static(node) and node.type == row.type and row in node.free else node

        moved = map_expressions(update, lambda root: rewrite(rewrite(root, self.through_views), at_row))
        assert isinstance(moved, Update)
        count = simplify_int(build.sub(loop.stop, loop.start))
        rows = Loop(
            row, build.ZERO, build.apply("min", count, longest(loop.start, loop.stop)) if uses_counter(count) else count
        )
        return replace(moved, array=array, previous=previous, loops=(rows, *moved.loops))
