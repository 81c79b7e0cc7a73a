"""Spares heavy nests the tests of `mulz` and `subz`.

Plain products and differences give the same result unless one meets 0 times a non-finite value, or two equal
infinities, and then some output is NaN. So the plain nest runs first and raises a flag on NaN, and only then does the
careful one run.

    y[i] = sum[j](mulz(a[i, j], b[j]))  ->  y[i] = sum[j](a[i, j] * b[j]), and again with mulz if some y is NaN

Precondition: the nest is repeatable, and only `NAN_CARRIERS` lie between a changed node and its store, so that no NaN
is swallowed on its way to the check. Filters move onto factors, and a factor that waits for another sum leaves its own,
by the same trial.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ..graph.arithmetic import compute
from ..graph.build import reducer, set_flag_node
from ..graph.differences import difference_in
from ..graph.nodes import (
    FIELD_PLACES,
    TRUE,
    Axis,
    Buffer,
    Nest,
    Node,
    equals,
    graph_nodes,
    is_long_reducer,
    is_product,
    is_rectangular,
    nominal_volume,
)
from ..graph.rewrite import transform, with_args
from ..schedule.nest_stats import NestStats
from ..schedule.steps import StepList
from .sink_masks import with_mask_on_factors

FUNCTIONS = ("exp", "log")  # entered only for a difference: their other operands tend to be compared too
# The fields of each op that pass a NaN on, or drop it rightly.
NAN_CARRIERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("add", "sub", "mul", "mulz"), ("left", "right")),
    **dict.fromkeys(("neg", "rounded", "cast", *FUNCTIONS), ("operand",)),
    "div": ("left",),
    "select": ("then", "otherwise"),
    "sum": ("term",),
    "store": ("value",),
}
SINGULAR_OPERATIONS = ("div", "rsqrt", "log", "pow")


class MulzSpeculation:
    """Speculates on nests that are planned together: `plain` runs in their place, and `fallbacks` after a NaN."""

    def __init__(self, steps: StepList, all_stats: Sequence[NestStats]) -> None:
        self.steps, self.flag = steps, Buffer(f"{all_stats[0].nest.name}_needs_fallback", "int64", 0, 0)
        self.plain: list[Nest] = []
        self.fallbacks: list[Nest] = []
        for stats in all_stats:
            nest, effects = stats.nest, effects_without_tests(steps, stats)
            changed = [effect for effect in effects if effect.op == "store" and effect not in nest.effects]
            checks = nan_checks(changed, self.flag)
            self.plain.append(nest._replace(effects=effects + checks))
            if checks or self.fallbacks:
                self.fallbacks.append(nest._replace(name=f"{nest.name}_fallback"))

    def finish(self) -> None:
        """Plans the fallbacks. The plain nests must have been planned first."""
        if self.fallbacks:
            self.steps.flags.append(self.flag)
        with self.steps.only_if(self.flag):
            for nest in self.fallbacks:
                self.steps.add(nest)


def speculate_mulz(steps: StepList, stats: NestStats) -> bool:
    speculation = MulzSpeculation(steps, [stats])
    if speculation.fallbacks:
        steps.add(speculation.plain[0])
        speculation.finish()
    return bool(speculation.fallbacks)


def effects_without_tests(steps: StepList, stats: NestStats) -> tuple[Node, ...]:
    """The effects with plain products in place of `mulz` and masks, or the nest's own if that does not pay."""
    nest, outer = stats.nest, frozenset(stats.nest.outer)
    outputs = nominal_volume(outer) * sum(nominal_volume(effect.axes) for effect in nest.effects)
    if (
        steps.gate
        or not steps.is_worthwhile(stats.work, steps.tuning.speculate_mulz_launches)
        or stats.work < steps.tuning.least_work_an_output * outputs
    ):
        return nest.effects
    if not nest.is_repeatable or steps.overwrites_input(nest) or not steps.allows("speculate_mulz"):
        return nest.effects
    gaps = sparable_differences(steps, stats)
    plain = {node: difference_in(node) for node in gaps}
    spared, above_gaps = list(gaps), set(gaps)
    for node in stats.nodes if gaps else ():
        above_gaps.update([] if above_gaps.isdisjoint(node.args) else [node])

    def without_tests(node: Node) -> Node:
        if node not in plain:
            carriers = carriers_of(node) if node.op not in FUNCTIONS or node in above_gaps else ()
            args = list(node.args)
            for field in carriers:
                args[FIELD_PLACES[field]] = without_tests(getattr(node, field))
            plain[node] = compute("mul", *args) if node.op == "mulz" else with_args(node, args)
            if (
                carriers
                and (node.is_reducer or not node.free <= outer)
                and (unmasked := with_mask_on_factors(plain[node]))
            ):
                plain[node] = unmasked
                spared.append(node)
            if carriers and (early := with_late_factor_outside(plain[node])):
                plain[node] = early
                spared.append(node)
            if node.op == "mulz" and not node.free <= outer:
                spared.append(node)
        return plain[node]

    effects = tuple(map(without_tests, nest.effects))
    floats = {node: new for node, new in plain.items() if "float" in node.dtype}
    # A check for what is not finite may watch the plain value: that is NaN wherever it differs.
    effects = tuple(transform([effect], given=floats)[0] if effect.op == "set_flag" else effect for effect in effects)
    factors = graph_nodes(spared, lambda node: node.op in ("mul", "mulz", "neg"))
    # A distance's gradient meets 0 times infinity on every diagonal, and would always run twice.
    is_futile = any(node.free & outer and is_singular(node, outer) for node in factors)
    return effects if spared and not is_futile else nest.effects


def sparable_differences(steps: StepList, stats: NestStats) -> list[Node]:
    """The careful differences that only carriers use. Any other would be computed both ways, with all that follows."""
    gaps = [node for node in stats.nodes if difference_in(node) is not node]
    if not steps.is_worthwhile(sum(nominal_volume(node.free) for node in gaps), steps.tuning.speculate_subz_launches):
        return []
    others: list[Node] = []
    for node in graph_nodes(effect for effect in stats.nest.effects if effect.op != "set_flag"):
        carriers = [FIELD_PLACES[field] for field in carriers_of(node)]
        others += (arg for place, arg in enumerate(node.args) if place not in carriers)
    uncarried = set(graph_nodes(others))
    return [node for node in gaps if node not in uncarried]


def carriers_of(node: Node) -> tuple[str, ...]:
    return NAN_CARRIERS.get(node.op, ()) if node.dtype not in ("int64", "bool") else ()


def with_late_factor_outside(node: Node) -> Node | None:
    """A sum without the factor that needs another long sum, so that one pass does both. NaN if it overflows."""
    if node.op != "sum" or node.mask is not TRUE or not is_rectangular(node) or not is_product(node.term):
        return None
    term, axes = node.term, node.axes
    for scale, rest in (term.args, term.args[::-1]):
        if scale.free.isdisjoint(axes) and any(map(is_long_reducer, graph_nodes([scale]))):
            total = reducer("sum", axes, rest)
            return compute("mul", scale, compute("add", total, compute("sub", total, total)))
    return None


def is_singular(node: Node, outer: frozenset[Axis]) -> bool:
    """Whether it is likely to be infinite for some term. A softened distance is not."""
    if node.op not in SINGULAR_OPERATIONS or node.free <= outer:
        return False
    operand = node.right if node.op == "div" else node.left
    if operand.free <= outer:  # a parameter that all the terms share
        return False
    while operand.op in ("sqrt", "select") or (operand.op == "mul" and operand.left is operand.right):
        operand = operand.otherwise if operand.op == "select" else operand.operand
    while operand.op == "add" and equals(operand.right, 0):
        operand = operand.left
    return operand.op != "add" or all(arg.free - outer for arg in operand.args)


def nan_checks(stores: list[Node], flag: Buffer) -> tuple[Node, ...]:
    checks = []
    for axes in dict.fromkeys(store.axes for store in stores):
        values = [before_rounding(store.value) for store in stores if store.axes == axes]
        is_nan = reduce(lambda a, b: compute("or", a, b), (compute("ne", value, value) for value in values))
        checks.append(set_flag_node(flag, is_nan, axes))
    return tuple(checks)


def before_rounding(value: Node) -> Node:
    return value if value.dtype in ("float32", "float64") else value.operand
