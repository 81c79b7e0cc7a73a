"""Computes a large operand once for two products that sum it along different axes, as a layer's two gradients do.

    dx[n, d] = sum[c](p[n, c] * w[c, d]); dw[c, d] = sum[n](p[n, c] * x[n, d])
        ->  for each panel of c: store p; dx += p @ w; dw[panel] = p' @ x

Precondition: the two operands are the same expression, up to the order of commutative operands. Neither product reads
what the other's effect writes.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ...graph.arithmetic import compute, convert
from ...graph.build import rebind, reducer, update_node
from ...graph.nodes import ZERO, Axis, Nest, Node, graph_nodes, volume
from ...graph.rewrite import replaced, substituted, transform
from ...graph.terms import addends_of
from ...passes.store.panels import disjoint_panels
from ...schedule.steps import ScratchArray, StepList
from ...sizes.symbolic import formula_of, nominal
from .launches import on_trial
from .like_terms import split_product
from .plain import plan_raw_products, sides_of
from .products import ONE, as_product, factor_dtype, worthwhile_products
from .scales import lifted, lowered, scale_of
from .stage import widened

COMMUTATIVE = ("add", "mul", "eq", "ne", "and", "or")


class Consumer(NamedTuple):
    """A nest whose effects read one product of a computed operand."""

    nest: Nest
    total: Node
    left: Node
    right: Node
    row: Axis
    column: Axis

    @property
    def summed(self) -> Axis:
        return self.total.axes[0]


def as_consumer(steps: StepList, nest: Nest) -> Consumer | None:
    products = worthwhile_products(steps, nest.effects)
    totals = [node for node in graph_nodes(nest.effects, lambda node: not node.is_reducer) if node.is_reducer]
    parts = len(totals) == 1 and totals[0] in products and split_product(totals[0])
    if not parts or totals[0].mask.free or len(totals[0].axes) > 1 or len(totals[0].free) != 2:
        return None
    (left, right, columns), total = parts, totals[0]
    (column,) = columns
    (row,) = total.free - {column}
    is_whole = all({*nest.outer, *effect.axes} == total.free for effect in nest.effects) and nest.is_repeatable
    return Consumer(nest, total, left, right, row, column) if is_whole and left.free == {row, *total.axes} else None


def expression_key(node: Node, names: Mapping[Node, int], keys: dict[Hashable, int]) -> int:
    """A number that two expressions share if they are equal, given the numbers of their free axes."""
    found: dict[Node, int] = {}
    for part in graph_nodes([node]):
        op, detail = "mul" if part.op == "mulz" else part.op, None if part.is_binder else part.detail
        if op in ("size", "axis"):
            detail = formula_of(part.high), names.get(part)
        is_float_sum = op == "add" and part.dtype != "int64"
        args = [found[arg] for arg in (addends_of(part, lambda one: one.op == "add") if is_float_sum else part.args)]
        found[part] = keys.setdefault(
            (op, part.dtype, detail, *(sorted(args) if op in COMMUTATIVE else args)), len(keys)
        )
    return found[node]


def have_one_operand(first: Consumer, second: Consumer) -> bool:
    if (first.row.extent, first.summed.extent) != (second.summed.extent, second.row.extent):
        return False
    if any(sum(len(node.axes) for node in graph_nodes([one.left])) != 1 for one in (first, second)):
        return False  # the key tells bound axes apart only by their extents
    keys: dict[Hashable, int] = {}
    own = expression_key(first.left, {first.row: 0, first.summed: 1}, keys)
    return own == expression_key(second.left, {second.summed: 0, second.row: 1}, keys)


def plan_with_shared_operand(steps: StepList, prologue: Nest, consumers: Sequence[Consumer]) -> bool:
    """The panels run along the longer axis. The `owner` has it as its rows, and the `adder` sums over it."""
    adder, owner = sorted(consumers, key=lambda one: one.row.extent)
    dtype, name = factor_dtype(steps), adder.nest.name
    most = steps.tuning.tensor_panel_bytes // ((2 if steps.half_dtype else 4) * nominal(adder.row.extent))
    if most < 1 or 4 * volume(adder.total.free) > steps.budget or not have_one_operand(adder, owner):
        return False
    steps.add(prologue)
    scale = scale_of(steps, adder.nest, [adder.total], adder.left)
    adder_scale, owner_scale = (scale_of(steps, one.nest, [one.total], one.right) for one in (adder, owner))
    adder_right, owner_right = lifted(adder.right, adder_scale), lifted(owner.right, owner_scale)
    carried = ScratchArray(f"{name}_total", adder.total, [adder.row, adder.column])
    steps.fill(f"{name}_clear", [carried.buffer], 0)
    with on_trial(steps, owner.nest, {}, [owner.total]) as fast:
        for row, start in (
            disjoint_panels(steps, owner.row, most) if most < owner.row.extent else [(owner.row.twin(), ZERO)]
        ):
            position = compute("add", start, row)
            left, right = substituted(
                [convert(lifted(adder.left, scale), dtype), adder_right], {adder.summed: position}
            )
            panel = widened(steps.materialise(f"{name}_operand", [left], [adder.row, row])[left])
            part = reducer("sum", [row], compute("mul", panel, right))
            plan_bare(
                steps,
                Nest(name, (adder.row, adder.column), (update_node("sum", carried.buffer, carried.offset(), part),)),
                part,
            )
            whole = reducer(
                "sum", [owner.summed], compute("mul", *substituted([panel], {adder.row: owner.summed}), owner_right)
            )
            given = {owner.total: lowered(whole, scale, owner_scale), owner.row: position}
            effects = transform([rebind(effect, ()) for effect in fast.effects], given=given)
            plan_bare(steps, Nest(owner.nest.name, (row, owner.column), effects), whole)
    with on_trial(steps, adder.nest, {}, [adder.total]) as fast:
        steps.add(replaced(fast, {adder.total: lowered(carried.load(), scale, adder_scale)}))
    return True


def plan_bare(steps: StepList, nest: Nest, total: Node) -> None:
    product = as_product(total)
    assert product and product.scale is ONE
    sides = sides_of(product, nest)
    plan_raw_products(steps, replaced(nest, {total: sides.products[0].raw}), sides)
