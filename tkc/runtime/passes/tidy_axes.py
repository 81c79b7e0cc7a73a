"""Makes small sizes constants, and drops, joins and orders axes by the strides of the call.

    for i in 0:N, j in 0:M: y[i * M + j] = x[i * M + j]  ->  for k in 0:N * M: y[k] = x[k]

Precondition: axes are reordered or joined only where their loops are rectangular and unordered. Two are joined only if
they serve as nothing but subscripts, and every access finds them laid end to end.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations
from typing import Any

from ..graph.affine import affine, fits_32_bits
from ..graph.arithmetic import compute
from ..graph.build import rebind
from ..graph.nodes import (
    ZERO,
    Axis,
    Nest,
    Node,
    constant,
    graph_nodes,
    is_access,
    is_rectangular,
    is_small,
    nominal_volume,
)
from ..graph.rewrite import transform
from ..sizes.symbolic import is_symbolic, nominal, surely_equal


def with_small_sizes_fixed(nest: Nest) -> Nest:
    """Also a power of two that divides 64 bits, as a hash table's size does: a shift costs far less."""

    def rule(node: Node) -> Node:
        if node.op in ("mod", "floordiv") and node.right.op == "size" and not fits_32_bits(node.left):
            size = node.right.low
            return node if is_symbolic(size) or size.bit_count() != 1 else compute(node.op, node.left, constant(size))
        return constant(node.low) if node.op == "size" and is_small(node.low) else node

    return nest._replace(effects=transform(nest.effects, rule))


def with_axes_tidied(nest: Nest) -> Nest:
    """Drop the axes of extent 1, join those that memory lays end to end, and put short strides innermost."""
    while dropped := redundant_axis(nest):
        nest = without_axis(nest, *dropped)
    strides = [affine(node.offset).strides for node in graph_nodes(nest.effects) if is_access(node)]

    def distance(axis: Axis) -> float:
        return -sum(
            nominal_volume(access) / (abs(nominal(stride)) or 1) for access in strides if (stride := access.get(axis))
        )

    def rule(node: Node) -> Node:
        reorders = is_rectangular(node) and node.op != "update"
        return rebind(node, sorted(node.axes, key=distance, reverse=True)) if reorders else node

    return nest._replace(effects=transform(nest.effects, rule))


def redundant_axis(nest: Nest) -> tuple[Axis, Axis | None] | None:
    """An axis that can go, and the one that takes over its iterations."""
    nodes = list(graph_nodes(nest.effects))
    binders = [node for node in nodes if node.is_binder]
    fixed = {axis for node in binders if not is_rectangular(node) for axis in node.axes}
    groups = [nest.outer, *dict.fromkeys(node.axes for node in binders)]
    movable = [[axis for axis in group if axis not in fixed and axis.kind == "loop"] for group in groups]
    if single := next((axis for group in movable for axis in group if surely_equal(axis.extent, 1)), None):
        return single, None
    strides = [affine(node.offset).strides for node in nodes if is_access(node)]
    for node in nodes:
        if node.dtype != "int64" or node.op not in ("add", "sub", "mul", "neg"):
            values = operands_but_offset(node)
            fixed.update(
                *(arg.free for arg in values if arg.dtype == "int64" and arg.op in ("axis", "add", "sub", "mul", "neg"))
            )
    for major, minor in (pair for group in movable for pair in permutations(group, 2)):
        together = all((major in group) == (minor in group) for group in groups) and fixed.isdisjoint((major, minor))
        pairs: list[Any] = [(access.get(major, 0), access.get(minor, 0)) for access in strides]
        if together and all(
            None not in (outer, inner) and surely_equal(outer, inner * minor.extent) for outer, inner in pairs
        ):
            return major, minor
    return None


def without_axis(nest: Nest, gone: Axis, heir: Axis | None) -> Nest:
    values: dict[Node, Node] = {gone: ZERO}
    if heir:
        values[heir] = Axis(f"{gone.name}*{heir.name}", gone.extent * heir.extent)

    def renamed(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(new for axis in axes if isinstance(new := values.get(axis, axis), Axis))

    def rule(node: Node) -> Node:
        return rebind(node, renamed(node.axes)) if node.is_binder and gone in node.axes else node

    return Nest(nest.name, renamed(nest.outer), transform(nest.effects, rule, values))


def operands_but_offset(node: Node) -> Sequence[Node]:
    if not is_access(node):
        return node.args
    return [node.mask] if node.op == "load" else [node.value, node.mask, *node.counts]
