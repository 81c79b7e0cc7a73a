"""The nests that tell the host whether a `while` goes on. With a batch it does while any example's does."""

from __future__ import annotations

from ..graph.arithmetic import compute, convert
from ..graph.build import load_node, reducer, store_node
from ..graph.nodes import ZERO, Axis, Buffer, LoadInfo, Nest, Node, constant
from ..schedule.steps import TracedNest
from .tracer import Tensor


def element(tensor: Tensor, offset: Node, volatile: bool = False) -> Node:
    assert tensor.buffer
    return load_node(LoadInfo(tensor.buffer, volatile), offset)


def storing(name: str, outer: tuple[Axis, ...], buffer: Buffer | None, value: Node) -> TracedNest:
    assert buffer
    return TracedNest(Nest(name, outer, (store_node(buffer, outer[0] if outer else ZERO, value),)), False)


def start_examples(loop: str, active: Tensor, outer: Tensor | None) -> TracedNest:
    """All examples take part that do in the loop around this one."""
    example = Axis("batch", active.shape[0])
    return storing(f"{loop}_start", (example,), active.buffer, element(outer, example) if outer else constant(1))


def test_nests(loop: str, condition: Tensor, active: Tensor | None, flag: Buffer) -> list[TracedNest]:
    if not active:
        return [storing(f"{loop}_test", (), flag, convert(element(condition, ZERO), "int64"))]
    example, other = Axis("batch", active.shape[0]), Axis("batch", active.shape[0])
    stays = compute("select", element(condition, example), element(active, example, volatile=True), ZERO)
    any_active = reducer("max", [other], element(active, other))
    return [storing(f"{loop}_end", (example,), active.buffer, stays), storing(f"{loop}_test", (), flag, any_active)]
