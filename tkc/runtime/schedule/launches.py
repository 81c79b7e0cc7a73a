"""What a plan is made of: launches, calls of BLAS, and loops around them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..graph.nodes import EFFECTS, TRUE, Axis, BinderInfo, Buffer, LoadInfo, Node, graph_nodes, nominal_volume


class TiledNest(NamedTuple):
    name: str
    device: str
    grid: tuple[Axis, ...]  # one block for each point, fastest last
    thread_axes: tuple[Axis, ...]
    threads: int
    effects: tuple[Node, ...]
    unroll: Mapping[Axis, int]
    gate: Node = TRUE
    resident: int = 0
    turns: int = 1  # points of the grid that a block takes, one after the other

    @property
    def has_phases(self) -> bool:
        """Whether it is a resident loop."""
        return self.effects[0].op in ("phase", "steps")


class Launch(NamedTuple):
    nest: TiledNest
    blocks: int
    parallel: bool
    note: str
    gate: Buffer | None  # runs only if this flag is set


class Matrix(NamedTuple):
    buffer: Buffer
    start: Node  # in the buffer's real numbers; made of sizes and of the counters of `Repeat`s
    leading: int
    batch_stride: int
    operation: str = "N"  # or T for the transpose, C for its conjugate

    @property
    def transposed(self) -> bool:
        return self.operation != "N"


class Gemm(NamedTuple):
    """`c = a @ b`, or `c += a @ b`, column-major."""

    name: str
    a: Matrix
    b: Matrix
    c: Matrix
    extents: tuple[int, int, int, int]  # m, n, k, batch
    accumulates: bool
    parts: int  # of an element: 2 if it is complex


class Turns(NamedTuple):
    """How a `Repeat` runs that stands for a loop of the spec. Its bounds are made of sizes and outer counters."""

    start: Node
    stop: Node
    backwards: bool
    states: Sequence[Buffer]  # that pass from each turn to the next
    rotation: Mapping[Buffer, Buffer]  # after each turn, the buffer whose memory each of these takes
    flag: Buffer | None  # the loop ends unless this is positive after the first `tested` steps
    tested: int


class Repeat(NamedTuple):
    counter: Node
    steps: list[Any]
    note: str
    turns: Turns | None = None  # without them, it counts up through the counter's whole range


Step = Launch | Gemm | Repeat


def buffers_of(step: Step) -> Iterator[Buffer]:
    if isinstance(step, Repeat):
        for inner in step.steps:
            yield from buffers_of(inner)
        yield from step.turns.states if step.turns else ()
    elif isinstance(step, Gemm):
        yield from (step.a.buffer, step.b.buffer, step.c.buffer)
    else:
        yield from [step.gate] if step.gate else []
        for node in graph_nodes(step.nest.effects):
            details = node.detail if isinstance(node.detail, BinderInfo | LoadInfo) or node.op == "check" else ()
            yield from (detail for detail in details if isinstance(detail, Buffer) and not detail.shared)


def work_of(step: Launch) -> tuple[int, bool]:
    """Its operations, and whether data bounds a loop, so that they may be far more."""
    nodes = list(graph_nodes(step.nest.effects))
    steps = {node.detail for node in nodes if node.op == "steps"}  # of a resident loop, whose state ignores them
    operations = sum(nominal_volume(node.free - steps) for node in nodes) * most_steps(step.nest.effects)
    return operations, any(isinstance(node, Axis) and node.is_ragged for node in nodes)


def most_steps(nodes: Sequence[Node]) -> int:
    return max(
        (nominal_volume([node.detail]) * most_steps(node.args) for node in nodes if node.op == "steps"), default=1
    )


def written_by(step: Step) -> list[Buffer]:
    if isinstance(step, Repeat):
        return [
            *(step.turns.rotation if step.turns else ()),
            *(one for inner in step.steps for one in written_by(inner)),
        ]
    if isinstance(step, Gemm):
        return [step.c.buffer]
    return list({node.buffer for node in graph_nodes(step.nest.effects) if node.op in EFFECTS})


def leaf_steps(steps: Sequence[Step]) -> Iterator[Launch | Gemm]:
    """The launches and calls of BLAS in order, with the body of each `Repeat` once."""
    for step in steps:
        yield from leaf_steps(step.steps) if isinstance(step, Repeat) else [step]
