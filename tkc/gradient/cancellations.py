"""Keeps a gradient that is differentiated by the first-order rules from giving a wrong finite slope at a pole.

A gradient is finite at a pole where a zero has cancelled an infinity, but its own slope does not follow from that zero:
`exp(-sqrt(x**2)**2)` would get 0 for -2. So a twin of the gradient is computed with plain products, and where that is
NaN, so is the slope of the gradient in its own entry. Only derivatives read the twin.

    dx[i] = mulz(a, b)              twin[i] = 0 if a or b rests at 0 else a * b
                                    dx[i] = with_deriv(mulz(a, b), x[i], nan if isnan(twin[i]) else 0)

A zero *rests* if it stays 0 as `x` moves: a mask, an untaken branch, or a point's distance from itself. second.py tells
them apart in the same way for the derivatives that it takes itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from tkc.gradient.poles import Poles
from tkc.gradient.rules import varying_arrays, varying_nodes
from tkc.ir import build
from tkc.ir.nodes import Apply, Array, Define, Expr, For, Read, Select, Statement, Step, arrays_of, every_step, leaves
from tkc.ir.scopes import Names
from tkc.ir.types import BOOL
from tkc.ir.walk import inputs_of, map_blocks, needed_for, nodes, with_arrays_renamed, with_children


def with_cancellations_marked(steps: Sequence[Step], gradients: Mapping[Array, Array], names: Names) -> list[Step]:
    """The steps write the `gradients`, each of which has the array that it is taken by."""
    twins = _Twins(steps, varying_arrays(steps, gradients.values()), names)
    added = [twin for step in steps for twin in twins.of_step(step)]
    plain = {gradient: names.like(gradient, f"{gradient.name}_raw") for gradient in gradients if gradient in twins.new}
    marked = []
    for gradient, raw in plain.items():
        axes = names.axes(gradient)
        value, twin, point = (build.read(one, axes) for one in (raw, twins.new[gradient], gradients[gradient]))
        slope = build.select(build.apply("isnan", twin), math.nan, 0)
        marked.append(Define(gradient, axes, build.apply("with_deriv", value, point, slope)))
    return needed_for(gradients, [*(with_arrays_renamed(step, plain) for step in (*steps, *added)), *marked])


class _Twins:
    def __init__(self, steps: Sequence[Step], varying: set[Array], names: Names) -> None:
        self.varying, self.names, self.poles = varying, names, Poles()
        self.new: dict[Array, Array] = {}
        self.resting: dict[Array, Array] = {}  # for some arrays, which entries rest at 0
        for step in every_step(steps):
            self.poles.enter(step) if isinstance(step, For) else self.poles.learn(step)

    def may_cancel(self, node: Expr) -> bool:
        return isinstance(node, Apply) and node.op == "mulz" and self.poles.within(node)

    def of_step(self, step: Step) -> Iterator[Step]:
        parts = nodes(*(statement.value for statement in leaves([step])))
        if not any(map(self.may_cancel, parts)) and self.new.keys().isdisjoint(inputs_of(step)):
            yield from () if isinstance(step, For) else self.plain(step)[1:]
            return
        for array in arrays_of([step]):
            self.new[array] = twin = self.names.like(array, f"{array.name}_twin")
            for group in (one for one in (self.varying, self.poles.arrays) if array in one):
                group.add(twin)
        yield from self.plain_block([with_arrays_renamed(step, self.new)])

    def plain_block(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, For):
                yield replace(map_blocks(step, self.plain_block), test=step.test)
            else:
                yield from self.plain(step)

    def plain(self, statement: Statement) -> list[Statement]:
        """With plain products; and then which of its entries rest at 0, if any may."""
        moving = varying_nodes(statement.value, self.varying)
        values: dict[Expr, Expr] = {}
        rests: dict[Expr, Expr] = {}
        for node in nodes(statement.value):
            children = [values[child] for child in node.children]
            rests[node] = self.rests(node, rests) if node in moving else _is_zero(node)
            if self.may_cancel(node):
                values[node] = build.select(rests[node], 0, build.mul(*children))
            else:
                values[node] = with_children(node, children)
        found = [replace(statement, value=values[statement.value])]
        if isinstance(statement, Define) and statement.value in moving and rests[statement.value] is not build.FALSE:
            array = statement.array
            self.resting[array] = self.names.array(f"{array.name}_rests", BOOL, array.shape)
            found.append(Define(self.resting[array], statement.indices, rests[statement.value]))
        return found

    def rests(self, node: Expr, below: Mapping[Expr, Expr]) -> Expr:
        match node:
            case Read() if node.array in self.resting:
                return replace(node, array=self.resting[node.array])
            case Select():
                return build.select(node.condition, below[node.then], below[node.otherwise])
            case Apply(op="sub", args=(Read() as a, Read() as b)) if a.array == b.array:
                pairs = zip(a.subscripts, b.subscripts, strict=True)
                return build.all_of(build.apply("eq", *pair) for pair in pairs if pair[0] is not pair[1])
            case Apply(op="add" | "sub", args=(a, b)):
                return build.select(below[a], below[b], False)
            case Apply(op="mul" | "mulz" | "div" | "neg" | "cast" | "conj"):
                factors = (below[arg] for arg in node.args[: 1 if node.op == "div" else 2])
                return reduce(build.either, factors)
        return build.FALSE


def _is_zero(node: Expr) -> Expr:
    return build.apply("eq", node, 0) if node.type.is_float else build.FALSE
