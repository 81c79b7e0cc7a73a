"""Builds loads, reducers and effects. One that has nothing to do folds away."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from .arithmetic import compute, conjoin, convert, identity_of
from .nodes import EFFECTS, FALSE, TRUE, ZERO, Axis, BinderInfo, Buffer, LoadInfo, Node, constant, new_node


def load_node(info: LoadInfo, offset: Node, mask: Node = TRUE) -> Node:
    dtype = info.buffer.dtype
    if mask is FALSE:
        return constant(0, dtype)
    span = (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if "int" in dtype else ()
    return new_node("load", (offset, mask), dtype, info, span)


def binder(
    op: str, over: BinderInfo, value: Node, position: Node, mask: Node, counts: Sequence[Node] | None = None
) -> Node:
    """A reducer or an effect. Over no axes a reducer is its one term."""
    args = (value, position, mask, *([axis.count for axis in over.axes] if counts is None else counts))
    if op in EFFECTS:
        return new_node(op, args, "void", over)
    empty = mask is FALSE or any(axis.extent <= 0 for axis in over.axes)
    if op == "cprod" and empty:
        return constant(over.part == 0, value.dtype)
    if op in ("cprod", "ranks"):
        is_position = op == "ranks" and over.part % 2
        return new_node(op, args, "int64" if is_position else value.dtype, over)
    if op.startswith("arg"):
        if empty or not over.axes:
            return compute("select", FALSE if empty else mask, position, constant(-1))
        always_found = mask is TRUE and all(axis.exact for axis in over.axes)
        return new_node(op, args, "int64", over, (position.low if always_found else -1, position.high))
    if value.op == "absent" and op == "sum":
        return value
    if empty or not over.axes:
        return compute("select", FALSE if empty else mask, value, identity_of(op, value.dtype))
    return new_node(op, args, value.dtype, over)


def reducer(op: str, axes: Iterable[Axis], value: Node, mask: Node = TRUE, position: Node = ZERO) -> Node:
    return binder(op, BinderInfo(tuple(axes)), value, position, mask)


def rebind(node: Node, axes: Iterable[Axis], counts: Sequence[Node] | None = None, mask: Node = TRUE) -> Node:
    """The same reducer or effect over other axes, and only where `mask` holds too."""
    value, position, own = node.value, node.position, node.mask
    return binder(node.op, node.detail._replace(axes=tuple(axes)), value, position, conjoin(own, mask), counts)


def previous_value(store: Node) -> Node:
    """What `store` wrote in the step of its scan before this one."""
    return new_node("previous", (store.offset,), store.value.dtype, store.buffer)


def store_node(buffer: Buffer, offset: Node, value: Node, mask: Node = TRUE) -> Node:
    return binder("store", BinderInfo((), buffer), convert(value, buffer.dtype), offset, mask)


def set_flag_node(flag: Buffer, condition: Node, axes: Iterable[Axis] = ()) -> Node:
    """Sets the flag if the condition holds anywhere."""
    return binder("set_flag", BinderInfo(tuple(axes), flag), constant(1), ZERO, condition)


def update_node(op: str, buffer: Buffer, offset: Node, value: Node, mask: Node = TRUE) -> Node:
    return binder("update", BinderInfo((), buffer, op), convert(value, buffer.dtype), offset, mask)
