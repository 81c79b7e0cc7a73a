"""Who touches what in a resident loop, and so along which axes of its frame the blocks are independent.

An axis of the frame *owns* an axis of an array if every access has just that for its subscript there.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...graph.affine import affine
from ...graph.nodes import Axis, Buffer, Node, graph_nodes
from .body import Item, Statement, statements_in
from .sums import axes_bound_in, only_added_to

LINEAR_OPERATIONS = ("const", "size", "axis", "add", "sub", "mul", "neg")


class Use(NamedTuple):
    statement: Statement
    access: Node

    @property
    def subscripts(self) -> tuple[Node, ...]:
        return self.access.offset.args


class Array:
    """One that the loop writes."""

    def __init__(self, buffer: Buffer, uses: Sequence[Use], frame: Sequence[Axis]) -> None:
        self.buffer, self.uses = buffer, uses
        self.writers = [use.statement for use in uses if use.access.is_binder]
        self.written_along = {axis for one in self.writers for axis in (*one.axes, *one.summed) if axis in frame}
        self.is_read = any(not use.access.is_binder for use in uses)
        self.is_spread = any(use.statement.is_spread for use in uses)
        self.owners: dict[int, Axis] = {}
        for place, subscripts in enumerate(zip(*(use.subscripts for use in uses), strict=True)):
            axis = subscripts[0]
            if isinstance(axis, Axis) and axis in frame and set(subscripts) == {axis}:
                self.owners |= {} if axis in self.owners.values() else {place: axis}
        self.others = {one for use in uses for place, one in enumerate(use.subscripts) if place not in self.owners}
        self.crossed = {axis for subscript in self.others for axis in subscript.free if axis in frame}
        # Whether it could lie in registers, if each thread had the whole of the `crossed` axes, unrolled.
        self.is_static = (
            not self.is_spread
            and all(use.access.op != "update" and not use.access.axes for use in uses)
            and all(node.op in LINEAR_OPERATIONS for node in graph_nodes(self.others))
            and all(affine(one).is_linear for one in self.others)
            and all(axis in frame or axis.kind == "unrolled" for one in self.others for axis in one.free)
        )

    @property
    def is_scattered(self) -> bool:
        """Whether it is only updated, and in any order."""
        return not self.is_read and all(statement.collides for statement in self.writers)

    def is_owned_by(self, axis: Axis) -> bool:
        return axis in self.owners.values()


class Usage:
    def __init__(self, body: Sequence[Item], frame: Sequence[Axis], live: Collection[Buffer]) -> None:
        """The arrays `live` hold values before the loop and after it."""
        self.frame, self.live, self.sums = frame, live, only_added_to(body)
        statements = list(statements_in(body))
        uses: dict[Buffer, list[Use]] = {effect.buffer: [] for one in statements for effect in one.effects}
        for statement in statements:
            for access in (node for node in (*statement.loads, *statement.effects) if node.buffer in uses):
                uses[access.buffer].append(Use(statement, access))
        self.arrays = {buffer: Array(buffer, found, frame) for buffer, found in uses.items()}
        self.reduced = {axis for one in statements for axis in axes_bound_in(one.effects) - one.summed}

    def is_independent(self, axis: Axis) -> bool:
        """Whether no point of the axis reads what another writes. An array written along no such axis is repeated."""
        return axis not in self.reduced and all(
            array.is_owned_by(axis) or axis not in array.written_along or buffer in self.sums
            for buffer, array in self.arrays.items()
        )
