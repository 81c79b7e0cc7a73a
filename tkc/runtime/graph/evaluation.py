"""Copies a graph, or any part of a plan, with plain numbers in place of its symbolic sizes. Nothing is folded."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any

from ..sizes.symbolic import MARK, is_symbolic, nominal, nominal_extent
from .nodes import Axis, Node, graph_nodes, new_node


class Evaluation:
    def __init__(self, value_of: Callable[[Any], Any], noted: Sequence[Any] = ()) -> None:
        """`noted` are the sizes for which the marks in notes stand."""
        self.value_of, self.noted = value_of, noted
        self.copies: dict[Any, Any] = {}  # of the nodes and the buffers

    def of(self, part: Any) -> Any:
        if isinstance(part, Node):
            for node in graph_nodes([part], lambda node: node not in self.copies):
                if node not in self.copies:
                    self.copies[node] = self.axis(node) if isinstance(node, Axis) else self.node(node)
            return self.copies[part]
        if is_symbolic(part):
            return self.value_of(part)
        if isinstance(part, str) and self.noted:
            return re.sub(f"{MARK}(\\d+){MARK}", lambda mark: str(self.of(self.noted[int(mark[1])])), part)
        if isinstance(part, tuple | list | frozenset):
            return getattr(part, "_make", type(part))(map(self.of, part))
        if isinstance(part, dict):
            return {self.of(key): self.of(value) for key, value in part.items()}
        if is_dataclass(part) and not isinstance(part, type):
            if id(part) not in self.copies:
                values = {field.name: self.of(getattr(part, field.name)) for field in fields(part)}
                self.copies[id(part)] = replace(part, **values), part
            return self.copies[id(part)][0]
        return part

    def axis(self, axis: Axis) -> Axis:
        """It keeps its number, and so its place in the order of axes, and the label of its count."""
        other = copy(axis)
        other.extent, other.high, other.typical = map(self.value_of, (axis.extent, axis.high, axis.typical))
        if is_symbolic(axis.extent) and self.value_of is nominal:
            other.extent, other.typical = nominal_extent(axis.extent), nominal_extent(axis.typical)
        other.free, other.affine = frozenset([other]), None
        return other

    def node(self, node: Node) -> Node:
        if node.op in ("size", "counter"):
            is_count = isinstance(node.detail, tuple) and node.detail[0] == "extent"
            is_plain = not (is_symbolic(node.low) or is_symbolic(node.high))
            detail = node.detail if is_count or is_plain else node  # sizes that happen to be equal stay apart
        else:
            detail = self.of(node.detail)
        args, span = tuple(map(self.copies.get, node.args)), (self.value_of(node.low), self.value_of(node.high))
        other = new_node(node.op, args, node.dtype, detail, span)  # type: ignore[arg-type]
        other.magnitude, other.risky = node.magnitude, node.risky
        return other


class Originals(Evaluation):
    """Takes what names the copies of an evaluation back to their originals."""

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__(evaluation.value_of)
        self.originals = {other: node for node, other in evaluation.copies.items() if isinstance(node, Node)}

    def of(self, part: Any) -> Any:
        return self.originals[part] if isinstance(part, Node) else super().of(part)
