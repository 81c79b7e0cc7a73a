"""The key under which a routine's compiled code is kept."""

from __future__ import annotations

import hashlib
from typing import Any

from ..graph.affine import fits_32_bits
from ..graph.nodes import Axis, Buffer, Node, graph_nodes
from ..schedule.launches import TiledNest
from ..sources import RUNTIME_DIGEST


def fingerprint(nest: TiledNest) -> tuple[str, list[Buffer | Node]]:
    """A digest of all that the routine's code depends on, and its parameters: the rest."""
    parameters: dict[Buffer | Node, int] = {}
    shared: dict[Buffer, int] = {}
    numbers: dict[Node, int] = {}

    def number(node: Node) -> int:
        return numbers.setdefault(node, len(numbers))

    def plain(detail: Any) -> Any:
        if isinstance(detail, Buffer) and detail.shared:
            return shared.setdefault(detail, len(shared)), detail.dtype, detail.nbytes, detail.in_registers
        if isinstance(detail, Buffer):
            return parameters.setdefault(detail, len(parameters)), detail.dtype
        if isinstance(detail, Axis):
            is_fixed = detail.kind in ("unrolled", "lanes", "threads")
            return (
                number(detail),
                detail.kind,
                is_fixed and detail.extent,
                detail.spacing,
                nest.unroll.get(detail),
                fits_32_bits(detail),
            )
        return tuple(map(plain, detail)) if isinstance(detail, tuple) else detail

    roots = [nest.gate, *(axis.count for axis in nest.grid[nest.turns == 1 :]), *nest.effects]
    rows: list[Any] = [RUNTIME_DIGEST, nest.device, nest.threads, nest.resident, nest.turns]
    rows.append(plain((nest.grid, nest.thread_axes)))
    for node in graph_nodes(roots):
        if node.op in ("size", "scalar", "counter"):
            detail = parameters.setdefault(node, len(parameters))
        else:
            detail = plain(node if isinstance(node, Axis) else node.detail)
        rows.append((number(node), node.op, node.dtype, fits_32_bits(node), detail, *map(number, node.args)))
    rows.append([number(root) for root in roots])
    return hashlib.sha256(repr(rows).encode()).hexdigest(), list(parameters)
