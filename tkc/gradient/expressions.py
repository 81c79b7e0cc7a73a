"""Carries a cotangent from the root of an expression to its reads."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from tkc.gradient.flows import Flow, contracted, merged, spans_an_axis
from tkc.gradient.linear import Scale
from tkc.gradient.min_max import Pinned, pinned_loops
from tkc.gradient.products import other_factors
from tkc.gradient.rules import partials, varying_nodes
from tkc.ir import build
from tkc.ir.affine import as_affine
from tkc.ir.nodes import Apply, Array, Expr, Index, Loop, Read, Reduce, Select, Update
from tkc.ir.primitives import FOLDING_GUARDS, PRIMITIVES
from tkc.ir.scopes import bounds_read_data, outer_indices
from tkc.ir.walk import per_node, reads_data

_MANY_READS = 6


@dataclass(frozen=True)
class Contribution:
    """`target += ...` over `flow`, where `target` is the read that it transposes."""

    target: Read
    flow: Flow

    @property
    def depends_on_data(self) -> bool:
        return any(map(reads_data, self.target.subscripts)) or any(map(bounds_read_data, self.flow.loops))

    @property
    def may_be_skipped(self) -> bool:
        """Whether a 0 that it leaves may stand for no contribution."""
        summed = [loop for loop in self.flow.loops if loop.index not in self.target.free]
        return bool(self.flow.conditions) or not all(map(spans_an_axis, summed))

    def update(self, array: Array, previous: Array) -> Update:
        value, condition = build.cast(self.flow.cotangent.value, array.type), build.all_of(self.flow.conditions)
        return Update(
            array, previous, "sum", self.flow.loops, self.target.subscripts, value, condition, self.target.checked
        )


def contributions(
    root: Expr, flow: Flow, varying: Container[Array], store: Callable[[Flow], Flow] | None = None
) -> list[Contribution]:
    """Each node is visited once, when the cotangents from all its users have been added up.

    A gather recomputes a cotangent at each shifted read that it reaches. Where that is a costly
    one at many reads, as in a wide nonlinear stencil, `store` may put it in an array first.
    """
    found, pending = [], {root: [flow.carrying(flow.cotangent.fitted(root.type))]}
    for node, crosses_reducer in reversed(varying_nodes(root, varying).items()):
        flows = merged(pending.pop(node, []))
        if crosses_reducer or (isinstance(node, Read) and any(map(reads_data, node.subscripts))):
            flows = merged([contracted(one, node) for one in flows])
        if store:
            flows = [store(one) if _is_worth_storing(one, node, varying) else one for one in flows]
        for one in flows:
            if isinstance(node, Read):
                found.append(_contribution(node, one))
            else:
                for operand, below in _operand_flows(node, one):
                    pending.setdefault(operand, []).append(below)
    return [one for one in reversed(found) if build.FALSE not in one.flow.conditions]


@per_node
def _reads(node: Expr) -> frozenset[Read]:
    return frozenset([node]) if isinstance(node, Read) else frozenset().union(*map(_reads, node.children))


@per_node
def _has_slow_step(node: Expr) -> bool:
    is_slow = isinstance(node, Apply) and node.type.is_float and node.op in PRIMITIVES and PRIMITIVES[node.op].cost >= 8
    return is_slow or any(map(_has_slow_step, node.children))


def _is_worth_storing(flow: Flow, node: Expr, varying: Container[Array]) -> bool:
    value = flow.cotangent.value
    is_costly = len(_reads(value)) >= _MANY_READS or (len(_reads(value)) >= _MANY_READS // 2 and _has_slow_step(value))
    if not is_costly or any(isinstance(loop, Pinned) for loop in flow.loops):
        return False
    shifted = (read for read in _reads(node) if not all(isinstance(one, Index) for one in read.subscripts))
    return sum(read.array in varying for read in shifted) >= _MANY_READS


def _operand_flows(node: Expr, flow: Flow) -> Iterator[tuple[Expr, Flow]]:
    match node:
        case Apply():
            for operand, steps in partials(node):
                if operand.type.is_float and reads_data(operand):
                    cotangent = flow.cotangent
                    for step in steps:
                        cotangent = step.pull(cotangent)
                    yield operand, flow.carrying(cotangent.fitted(operand.type))
        case Select():
            yield node.then, flow.where(node.condition)
            yield node.otherwise, flow.where(build.apply("not", node.condition))
        case Reduce(op="min" | "max"):
            yield node.body, flow.inside(pinned_loops(node))
        case Reduce():
            flow = flow.inside(node.loops).where(node.condition)
            if node.op == "prod":
                flow = flow.carrying(Scale(other_factors(node), singular=False).pull(flow.cotangent))
            yield node.body, flow


def _contribution(target: Read, flow: Flow) -> Contribution:
    flow = _with_windows_opened(target, flow)
    flow, subscripts = flow.at_argmins([loop for loop in flow.loops if isinstance(loop, Pinned)], *target.subscripts)
    return Contribution(build.read(target.array, subscripts, target.checked), flow)


def _with_windows_opened(target: Read, flow: Flow) -> Flow:
    """Where argmins only shift a window, as in pooling, test each offset: that can be gathered."""
    pins = {loop.index: loop for loop in flow.loops if isinstance(loop, Pinned)}
    offsets = [pin for index, pin in pins.items() if index in target.free]
    if not offsets or any(map(reads_data, target.subscripts)):
        return flow
    for pin in offsets:
        if bounds_read_data(pin) or pins.keys() & outer_indices(pin) or pin.found not in flow.conditions:
            return flow
        if not all(_is_window(one, pin) for one in target.subscripts if pin.index in one.free):
            return flow
    conditions: list[Expr] = []
    for condition in flow.conditions:
        opened = [pin for pin in offsets if pin.found is condition]
        if not any(condition is build.apply("ge", pin.argmin, 0) for pin in opened):
            conditions.append(condition)
        for pin in opened:
            # Guarded by itself, so that it can be stored ahead of the windows.
            earlier = [one.found for one in offsets[: offsets.index(pin)] if one.found is not pin.found]
            conditions.append(build.apply("eq", pin.index, build.select(build.all_of(earlier), pin.argmin, -1)))
    loops = tuple(Loop(loop.index, loop.start, loop.stop) if loop in offsets else loop for loop in flow.loops)
    return Flow(loops, tuple(conditions), flow.cotangent)


def _is_window(subscript: Expr, pin: Pinned) -> bool:
    if isinstance(subscript, Apply) and subscript.op in FOLDING_GUARDS:
        subscript = subscript.args[0]
    return as_affine(subscript) is not None and bool(subscript.free & pin.argmin.free)
