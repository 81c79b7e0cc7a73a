"""Carries tangents through statements, from first to last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tkc.gradient.linear import Linear, Scale, Step, total
from tkc.gradient.min_max import at_argmin, pinned_loops, tie_break
from tkc.gradient.products import other_factors, scattered_factors
from tkc.gradient.rules import partials, varying_arrays, varying_nodes
from tkc.ir import build, nodes
from tkc.ir.nodes import (
    Apply,
    Array,
    Carry,
    Define,
    Expr,
    For,
    Read,
    Reduce,
    Scan,
    Select,
    Statement,
    Update,
)
from tkc.ir.scopes import Names


@dataclass
class TangentSweep:
    names: Names
    statements: list[nodes.Step] = field(default_factory=list)
    tangents: dict[Array, Array] = field(default_factory=dict)
    tainted: set[Array] = field(default_factory=set)
    depth: int = 0  # of the loops around the statement

    def like(self, array: Array, suffix: str = "") -> Array:
        return self.names.array(f"t{array.name}{suffix}", array.type, array.shape)

    def declare(self, array: Array) -> Array:
        self.tangents[array] = self.like(array)
        return self.tangents[array]

    def tangent_or_zeros(self, array: Array) -> Array:
        if array in self.tangents:
            return self.tangents[array]
        self.statements.append(zeros := self.names.filled(self.like(array)))
        return zeros.array

    def interleave(self, steps: Sequence[nodes.Step]) -> None:
        """Adds the steps too, each beside its tangent. An update's goes first, as it reads what is overwritten."""
        for step in steps:
            if isinstance(step, For):
                self.add_loop(step)
            elif isinstance(step, Update) and step.op in ("sum", "set"):
                self.differentiate(step)
                self.statements.append(step)
            else:
                self.statements.append(step)
                self.differentiate(step)

    def enter(self, loop: For) -> list[TangentSweep]:
        """The sweeps whose arrays the loop must carry as well."""
        return [self]

    def add_loop(self, loop: For) -> None:
        varying = varying_arrays([loop], self.tangents)
        sweeps, moving = self.enter(loop), [carry for carry in loop.carries if carry.entry in varying]
        starts = [
            (sweep, carry, sweep.tangent_or_zeros(carry.initial), sweep.declare(carry.entry))
            for sweep in sweeps
            for carry in moving
        ]
        self.tainted.update(array for carry in moving for array in (carry.entry, carry.final))
        first = len(self.statements)
        for sweep in sweeps:
            sweep.depth += 1
        self.interleave(loop.body)
        for sweep in sweeps:
            sweep.depth -= 1
        added = [
            Carry(initial, entry, sweep.tangent_or_zeros(carry.exit), sweep.declare(carry.final))
            for sweep, carry, initial, entry in starts
        ]
        self.statements[first:] = [replace(loop, carries=(*loop.carries, *added), body=tuple(self.statements[first:]))]

    def differentiate(self, statement: Statement) -> None:
        array, change = statement.array, self.of(statement.value)
        if isinstance(statement, Update):
            self.differentiate_update(statement, change)
        elif change:
            declared = self.declare(array)
            if isinstance(statement, Scan):
                # Its own tangent now exists, and passes its taint on to itself.
                if (self.of(statement.value) or change).tainted:
                    self.tainted.add(array)
                change = self.of(statement.value) or change
            self.statements.append(replace(statement, array=declared, value=build.cast(change.value, declared.type)))
        if change and change.tainted:
            self.tainted.add(array)

    def differentiate_update(self, update: Update, change: Linear | None) -> None:
        if not change and update.previous not in self.tangents:
            return
        array, start, condition = update.array, self.tangent_or_zeros(update.previous), update.condition
        if update.previous in self.tainted:
            self.tainted.add(array)
        if update.op == "set":
            value = build.cast(change.value if change else build.ZERO, start.type)
            return self.statements.append(replace(update, array=self.declare(array), previous=start, value=value))
        if update.op == "prod":
            start, change = self.through_factors(update, start, change)
        elif update.op != "sum":
            ties, axes = tie_break(update, self.names), self.names.axes(array)
            kept = build.select(ties.existing_wins(axes), build.read(start, axes), 0)
            start, condition = self.like(array, "_kept"), build.all_of([condition, ties.wins])
            self.statements += [*ties.statements, Define(start, axes, kept)]
        if change:
            value = build.cast(change.value, start.type)
            self.statements.append(
                replace(update, array=self.declare(array), previous=start, op="sum", value=value, condition=condition)
            )
        elif self.depth:  # where a copy would cost the whole array in each step
            self.tangents[array] = start
        else:
            axes = self.names.axes(array)
            self.statements.append(Define(self.declare(array), axes, build.read(start, axes)))

    def through_factors(self, update: Update, start: Array, change: Linear | None) -> tuple[Array, Linear | None]:
        """For a `*=`: what the tangent of the previous entries becomes, and what each step adds to that."""
        factors, axes = scattered_factors(update, self.names), self.names.axes(start)
        before = Linear(build.read(start, axes), update.previous in self.tainted)
        scaled = Scale(build.read(factors.of_previous, axes), singular=False).push(before)
        self.statements += [*factors.statements, kept := Define(self.like(update.array, "_kept"), axes, scaled.value)]
        steps = [Scale(factors.of_factor, singular=False)]
        return kept.array, change and self.pushed(update.value, update.value, steps, change)

    def of(self, root: Expr) -> Linear | None:
        """The tangent of an expression, unless it is 0."""
        done: dict[Expr, Linear] = {}
        for node in varying_nodes(root, self.tangents):
            if change := self.of_node(node, done):
                done[node] = change.fitted(node.type)
        return done.get(root)

    def of_node(self, node: Expr, done: dict[Expr, Linear]) -> Linear | None:
        match node:
            case Read():
                return Linear(replace(node, array=self.tangents[node.array]), node.array in self.tainted)
            case Apply():
                terms = [self.pushed(node, part, steps, done[part]) for part, steps in partials(node) if part in done]
                return total(terms) if terms else None
            case Select() if node.then in done or node.otherwise in done:
                a, b = (done.get(branch, Linear(build.ZERO)) for branch in (node.then, node.otherwise))
                return Linear(build.select(node.condition, a.value, b.value), a.tainted or b.tainted)
            case Reduce(op="min" | "max") if node.body in done:
                return replace(done[node.body], value=at_argmin(pinned_loops(node), done[node.body].value, 0))
            case Reduce() if node.body in done:
                term = done[node.body]
                if node.op == "prod":
                    term = self.pushed(node, node.body, [Scale(other_factors(node), singular=False)], term)
                return replace(term, value=build.reduce("sum", node.loops, term.value, node.condition))
        return None

    def pushed(self, node: Expr, operand: Expr, steps: Sequence[Step], term: Linear) -> Linear:
        """What `node` gets from `term`, the tangent of `operand`."""
        for step in reversed(steps):
            term = step.push(term)
        return term
