"""Keeps the state of a long running sum wide, and rounds only what is stored.

    h[t] = h[t - 1] + x[t]      becomes      w[t] = w[t - 1] + wide(x[t]);  h[t] = narrowed(w[t])

`w` is a register if the scan reads only the step before, and else an array beside `h`.

The rewrite changes only rounding, so its precondition is one of cost: in some branch of its value, the scan reaches its
earlier entries only through sums and differences, and factors that are 0 or 1. Any factor may be 1 at run time, so all
are allowed where that is cheap: in a very long scan whose state is in registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache, partial
from itertools import product

from ..graph.arithmetic import compute, row_major
from ..graph.build import binder, load_node, store_node
from ..graph.nodes import FALSE, ZERO, Buffer, LoadInfo, Nest, Node, constant, equals, graph_nodes, new_node
from ..graph.rewrite import transform, with_fields
from ..graph.wide_sums import WideSum, as_wide, is_too_long, narrowed, wide_add, wide_scaled
from ..schedule.steps import StepList

PATIENCE_WITH_FACTORS = 16  # times as many steps as a plain sum may have


class Role(Enum):
    """What a value is to a running sum."""

    TERM = auto()  # it reads no earlier entry
    ENTRY = auto()  # it passes one on
    SUM = auto()  # it adds to one


def is_earlier_entry(node: Node) -> bool:
    return node.op == "previous" or (node.op == "load" and node.detail.volatile)


def is_switch(factor: Node) -> bool:
    """Whether it can only be 0 or 1, as a condition is."""
    if factor.op == "cast":
        source = factor.operand
        return source.dtype == "bool" or 0 <= source.low <= source.high <= 1
    if factor.op == "select":
        return is_switch(factor.then) and is_switch(factor.otherwise)
    if factor.op == "sub":
        return equals(factor.left, 1) and is_switch(factor.right)
    return equals(factor, 0) or equals(factor, 1)


class WideState:
    """The wide state of a scan of `length` steps, which `reads` the earlier entries of `array`."""

    def __init__(self, scan: Nest, array: Buffer, reads: list[Node], length: int) -> None:
        self.scan, self.dtype = scan, array.dtype
        self.stores = [effect for effect in scan.effects if effect.buffer is array]
        self.in_registers = all(read.op == "previous" for read in reads)
        self.may_scale = self.in_registers and is_too_long(length // PATIENCE_WITH_FACTORS, self.dtype)
        # A register's offset only names it. In this one the schedule finds little cost.
        axes = [*self.stores[0].axes, *scan.outer]
        self.names = {store.offset: compute("add", row_major(axes, axes), n) for n, store in enumerate(self.stores)}
        last = 0 if self.in_registers else array.last
        name, parts = f"{scan.name}_wide", as_wide(reads[0], self.dtype)
        self.parts = [Buffer(name, "float64", 0, last, shape=array.shape) for _ in parts]
        self.roles, self.wide = cache(self.possible_roles), cache(self.widened)

    def is_running_sum(self) -> bool:
        return any(Role.SUM in self.roles(store.value) for store in self.stores)

    def rewritten(self) -> Nest:
        values = {store.value: narrowed(self.wide(store.value)) for store in self.stores}
        kept = []
        for store in self.stores:
            offset, mask = (self.names[store.offset], FALSE) if self.in_registers else (store.offset, store.mask)
            for part, value in zip(self.parts, self.wide(store.value), strict=True):
                kept.append(binder("store", store.detail._replace(target=part), value, offset, mask, store.counts))
        return self.scan._replace(effects=(*transform(self.scan.effects, given=values), *kept))

    def passed_on(self, node: Node) -> Sequence[Node]:
        """The operands whose extra digits the node can keep."""
        op, args = node.op, node.args
        if op in ("add", "sub", "neg", "rounded"):
            return args
        if op == "cast":
            return (
                args if self.dtype == "float32" and {node.dtype, node.operand.dtype} == {"float32", "float64"} else ()
            )
        if op == "select" and not node.condition.volatile:
            return node.then, node.otherwise
        if op == "sum" and not any(arg.volatile for arg in (node.attachment, node.mask, *node.counts)):
            return [node.term]
        if op in ("mul", "mulz", "div"):
            scaled, factor = args if node.left.volatile or op == "div" else args[::-1]
            return [scaled] if not factor.volatile and (self.may_scale or is_switch(factor)) else ()
        return ()

    def possible_roles(self, node: Node) -> set[Role]:
        """The roles that a value has in its branches. A branch that uses an earlier entry in another way has none."""
        if not node.volatile or is_earlier_entry(node):
            return {Role.ENTRY if node.volatile else Role.TERM}
        operands = list(map(self.roles, self.passed_on(node)))
        if operands and node.op in ("add", "sub", "sum"):
            return {Role.TERM if set(roles) == {Role.TERM} else Role.SUM for roles in product(*operands)}
        return set().union(*operands)

    def widened(self, node: Node) -> WideSum:
        op = node.op
        if op == "previous":
            offset = self.names[node.offset] if self.in_registers else node.offset
            return tuple(new_node(op, (offset,), "float64", part) for part in self.parts)
        if is_earlier_entry(node):
            return tuple(load_node(LoadInfo(part, volatile=True), *node.args) for part in self.parts)
        if not node.volatile or not (operands := self.passed_on(node)):
            return as_wide(node, self.dtype)
        first = self.wide(operands[0])
        if op in ("add", "sub"):
            return wide_add(first, self.wide(operands[1] if op == "add" else compute("neg", operands[1])))
        if op in ("mul", "mulz", "div"):
            return wide_scaled(op, first, node.right if operands[0] is node.left else node.left)
        if op == "select":
            return tuple(map(partial(compute, op, node.condition), first, self.wide(operands[1])))
        if op == "sum":
            return tuple(with_fields(node, value=part) for part in first)
        return tuple(map(partial(compute, op), first)) if op == "neg" else first


def with_sums_kept_wide(scan: Nest) -> Nest:
    """Keeps the state wide if the scan is a long running sum, and otherwise gives the scan itself."""
    reads = list(filter(is_earlier_entry, graph_nodes(scan.effects)))
    length = math.prod(axis.extent for axis in scan.effects[0].axes if axis.kind == "scan")
    if not reads or not is_too_long(length, reads[0].dtype):
        return scan
    state = WideState(scan, reads[0].buffer, reads, length)
    return state.rewritten() if state.is_running_sum() else scan


def plan_sequences(steps: StepList, scan: Nest) -> None:
    """Plans a scan without coupled axes, whose latest value is carried in a register."""
    in_order = with_sums_kept_wide(scan)
    if steps.allows("parallel_scan") and steps.target.plan_parallel_scan(steps, scan, in_order):
        steps.record("parallel_scan", scan.name)
    else:
        steps.add(in_order)


def reserve_wide_arrays(steps: StepList, scan: Nest, wide: Nest) -> None:
    """Touches the wide arrays before a `Repeat`. Otherwise others would share their memory within each turn."""
    if added := wide.effects[len(scan.effects) :]:
        arrays = dict.fromkeys(effect.buffer for effect in added)
        stores = tuple(store_node(array, ZERO, constant(0, array.dtype)) for array in arrays)
        steps.add(Nest(f"{scan.name}_reserve", (), stores))
