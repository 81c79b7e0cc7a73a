"""Keeps the state of a long running sum wide, and rounds only what is stored.

    h[t] = h[t - 1] + x[t]      becomes      w[t] = w[t - 1] + wide(x[t]);  h[t] = narrowed(w[t])

`w` is a register if the scan reads only the step before, and else an array beside `h`.

Precondition: the scan's earlier entries reach its value only through sums, differences and choices that do not
depend on them. A factor may be 1 at run time, so factors are allowed too where that is cheap: in a very long scan
whose state is in registers.
"""

from __future__ import annotations

import math
from functools import cache, partial

from .graph import (
    NEVER,
    NOUGHT,
    Buffer,
    Nest,
    Node,
    Reach,
    binder,
    compute,
    constant,
    graph_nodes,
    load_node,
    new_node,
    row_major,
    store_node,
    transform,
    with_args,
)
from .steps import StepList
from .wide_sums import WideSum, as_wide, is_too_long, narrowed, wide_add, wide_scaled

PATIENCE_WITH_FACTORS = 16  # times as many steps as a plain sum may have


class NoRunningSum(Exception):
    pass


def is_earlier_entry(node: Node) -> bool:
    return node.op == "previous" or (node.op == "load" and node.detail.volatile)


class RunningSum:
    """Raises NoRunningSum unless the scan is one, and is long. `nest` has the wide version."""

    def __init__(self, scan: Nest) -> None:
        reads = list(filter(is_earlier_entry, graph_nodes(scan.effects)))
        arrays = {read.detail if read.op == "previous" else read.detail.buffer for read in reads}
        axes = scan.effects[0].detail.axes
        length = math.prod(axis.extent for axis in axes if axis.kind == "scan")
        if len(arrays) != 1 or not is_too_long(length, reads[0].dtype):
            raise NoRunningSum
        (array,), self.dtype = arrays, reads[0].dtype
        self.in_registers = all(read.op == "previous" for read in reads)
        self.may_scale = self.in_registers and is_too_long(length // PATIENCE_WITH_FACTORS, self.dtype)
        stores = [effect for effect in scan.effects if effect.detail.target is array]
        # A register's offset only names it. In this one the schedule finds no cost.
        point = row_major([*axes, *scan.outer], [*axes, *scan.outer])
        self.names = {store.args[1]: compute("add", point, number) for number, store in enumerate(stores)}
        last = 0 if self.in_registers else array.last
        self.parts = [Buffer(f"{scan.name}_wide", "float64", 0, last) for _ in as_wide(reads[0], self.dtype)]
        self.wide = cache(self.widened)
        values = {store.args[0]: narrowed(self.wide(store.args[0])) for store in stores}
        kept = [self.kept(store, *pair) for store in stores for pair in self.by_part(store.args[0])]
        self.nest = scan._replace(effects=(*transform(scan.effects, given=values), *kept))

    def by_part(self, value: Node) -> list[tuple[Buffer, Node]]:
        return list(zip(self.parts, self.wide(value), strict=True))

    def kept(self, store: Node, part: Buffer, value: Node) -> Node:
        offset, mask = (self.names[store.args[1]], NEVER) if self.in_registers else store.args[1:3]
        return binder("store", store.detail._replace(target=part), value, offset, mask, store.args[3:])

    def widened(self, node: Node) -> WideSum:
        if not node.volatile:
            return as_wide(node, self.dtype)
        op, first, last = node.op, node.args[0], node.args[-1]
        if op == "previous":
            offset = self.names[first] if self.in_registers else first
            return tuple(new_node(op, (offset,), "float64", part) for part in self.parts)
        if op == "load" and not first.volatile and not last.volatile:
            return tuple(load_node(Reach(part, volatile=True), first, last) for part in self.parts)
        if op == "rounded" or (op == "cast" and self.dtype == "float32" and first.dtype in ("float32", "float64")):
            return self.wide(first)
        if op == "neg":
            return tuple(map(partial(compute, op), self.wide(first)))
        if op in ("add", "sub"):
            return wide_add(self.wide(first), self.wide(last if op == "add" else compute("neg", last)))
        if op == "select" and not first.volatile:
            return tuple(map(partial(compute, op, first), self.wide(node.args[1]), self.wide(last)))
        if op == "sum" and not any(arg.volatile for arg in node.args[1:]):
            return tuple(with_args(node, [part, *node.args[1:]]) for part in self.wide(first))
        if op in ("mul", "mulz", "div") and self.may_scale and not last.volatile:
            return wide_scaled(op, self.wide(first), last)
        if op in ("mul", "mulz") and self.may_scale and not first.volatile:
            return wide_scaled(op, self.wide(last), first)
        raise NoRunningSum


def with_sums_kept_wide(scan: Nest) -> Nest:
    """The scan itself, unless it is a long running sum."""
    try:
        return RunningSum(scan).nest
    except NoRunningSum:
        return scan


def plan_sequences(steps: StepList, scan: Nest) -> None:
    """Of a scan without coupled axes, whose latest value is carried."""
    in_order = with_sums_kept_wide(scan)
    if steps.device == "cpu" or not plan_along_sequences(steps, scan, in_order):
        steps.add(in_order)


def plan_along_sequences(steps: StepList, scan: Nest, in_order: Nest) -> bool:
    from .cuda_prefixes import plan_linear_scan

    return plan_linear_scan(steps, scan, in_order)


def reserve_wide_arrays(steps: StepList, scan: Nest, wide: Nest) -> None:
    """What only the turns of a `Repeat` touch shares its memory within each turn, so these are touched before."""
    if added := wide.effects[len(scan.effects) :]:
        arrays = dict.fromkeys(effect.detail.target for effect in added)
        stores = tuple(store_node(array, NOUGHT, constant(0, array.dtype)) for array in arrays)
        steps.add(Nest(f"{scan.name}_reserve", (), stores))
