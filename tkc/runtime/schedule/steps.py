"""The list of steps that the planning passes add to, and their scratch arrays.

A step is a launch, a call of BLAS, or a loop around other steps.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

from ..graph.arithmetic import compute, convert, row_major
from ..graph.build import load_node, rebind, store_node
from ..graph.evaluation import Evaluation
from ..graph.nodes import (
    EFFECTS,
    TRUE,
    Axis,
    BinderInfo,
    Buffer,
    LoadInfo,
    Nest,
    Node,
    constant,
    graph_nodes,
    in_order,
    new_node,
    size_node,
)
from ..graph.rewrite import substituted
from ..interface import FiredPass
from ..sizes.symbolic import formula_of, greatest, nominal, present, surely_at_most, surely_divides, surely_equal
from .choices import Choice, Option
from .launches import Launch, Repeat, Step, TiledNest, buffers_of, written_by
from .nest_stats import NestStats
from .overwrite_inputs import Overwrite, overwritten_by
from .target import Target

FILLS_A_LAUNCH = 64


def invariant_steps(
    steps: Sequence[Step], counter: Node, states: Sequence[Buffer] = ()
) -> tuple[list[Step], list[Step]]:
    """Separates the steps that would store the same in every turn, such as a packing, from the others."""
    writers, once = Counter(buffer for step in steps for buffer in written_by(step)), []
    writers.update(states)
    for place, step in enumerate(steps):
        if not isinstance(step, Launch) or step.gate or surely_at_most(counter.high, counter.low):
            continue
        nodes, earlier = list(graph_nodes(step.nest.effects)), {b for one in steps[:place] for b in buffers_of(one)}
        only_stores = all(node.op == "store" for node in nodes if node.op in (*EFFECTS, "check"))
        reads_changes = any(node is counter or (node.op == "load" and writers[node.buffer]) for node in nodes)
        if only_stores and not reads_changes and all(writers[b] == 1 and b not in earlier for b in written_by(step)):
            writers.subtract(written_by(step))
            once.append(step)
    return [*once], [step for step in steps if not any(step is other for other in once)]


class TracedNest(NamedTuple):
    nest: Nest
    may_use_atomics: bool  # it is a sum through subscripts read from data, whose order a GPU need not keep


class StepList:
    """The plan so far, and what the passes share while they add to it. `add` plans a nest, in one step or several."""

    def __init__(self, target: Target, planner: Callable[[StepList, Nest], None], half_dtype: str = "") -> None:
        self.half_dtype = half_dtype  # to which the factors of a sum of products may be rounded
        self.target, self.tuning, self.planner = target, target.tuning, planner
        self.fired: list[FiredPass] = []
        self.upcoming: deque[TracedNest] = deque()  # a pass that plans some along with its own nest takes them out
        self.may_use_atomics = False  # for the nest that is being planned
        self._latest_stats: NestStats | None = None
        self.steps: list[Step] = []
        self.gate: Buffer | None = None
        self.flags: list[Buffer] = []
        self.starts: dict[Buffer, tuple[Step, Node]] = {}  # the launch that has filled each, and with what
        self.may_pack = True
        self.overwrites: Sequence[Overwrite] = ()
        self.depth = 0  # of the spec's loops around the nest that is being planned
        self.budget = self.tuning.panel_bytes  # in bytes, for any one scratch array of the nest that is being planned
        self.computed: dict[tuple[Any, ...], ScratchArray] = {}

    def add(self, nest: Nest) -> None:
        if nest.effects and all(axis.extent for axis in nest.outer):
            self.planner(self, nest)

    def stats(self, nest: Nest) -> NestStats:
        """Most passes leave a nest as it is, so the next one gets the same statistics."""
        if self._latest_stats is None or self._latest_stats.nest != nest:
            self._latest_stats = self.target.stats(nest)
        return self._latest_stats

    def overwrites_input(self, nest: Nest) -> bool:
        """Then no part of it can run twice."""
        return bool(overwritten_by(nest, self.overwrites))

    def allows(self, name: str) -> bool:
        return self.target.switches.allows(name)

    def record(self, name: str, nest: str) -> None:
        self.fired.append(FiredPass(name, nest))

    def decide(self, name: str, nest: Nest, pays: bool) -> bool:
        if not self.allows(name):
            return False
        usual = self.target.decide(name, nest, pays)
        return self.choose(name, nest, usual, lambda: {"no" if usual else "yes": not usual})

    @property
    def is_tunable(self) -> bool:
        """A fallback is not, since timing never meets it."""
        return bool(self.target.choices) and not self.gate and self.allows("tuned_choices")

    def choose(self, name: str, nest: Nest, usual: Option, others: Callable[[], Mapping[str, Option]]) -> Option:
        """The usual option, unless `tkc tune` has found a faster one. All of them must be right."""
        if not self.target.choices or not self.is_tunable:
            return usual
        if (option := self.target.choices.pick(Choice(name, nest, usual, others))) is not usual:
            self.record("tuned_choices", nest.name)
        return option  # type: ignore[no-any-return]

    def rewritten(self, name: str, nest: TiledNest, rewrite: Callable[[TiledNest], Sequence[Node]]) -> TiledNest:
        """Runs an optional pass that gives a tiled nest's new effects."""
        if not self.allows(name) or (effects := tuple(rewrite(nest))) == nest.effects:
            return nest
        self.record(name, nest.name)
        self.verify(nest := nest._replace(effects=effects), name)
        return nest

    def verify(self, nest: Nest | TiledNest, after: str) -> None:
        if self.target.switches.debug:
            from ..graph.verify import InvalidNest, verify_nest

            try:
                verify_nest(Evaluation(present).of(nest))
            except InvalidNest as error:
                error.add_note(f"after {after}")
                raise

    def is_worthwhile(self, operations: float, launches: float = 1) -> bool:
        """Whether so much work repays so many launches."""
        return nominal(operations) >= launches * self.tuning.launch_work

    @contextmanager
    def repeated(self, count: int, note: str) -> Iterator[Node]:
        counter, before = new_node("counter", (), "int64", object(), (0, count - 1)), self.steps
        self.steps = []
        yield counter
        once, each_turn = invariant_steps(self.steps, counter)
        self.steps = [*before, *once, Repeat(counter, each_turn, note)]

    def new_flag(self, name: str) -> Buffer:
        """One launch clears them all, before the first step. So in a `Repeat` a flag stays set for the later turns."""
        self.flags.append(Buffer(name, "int64", 0, 0))
        return self.flags[-1]

    def finished(self) -> list[Step]:
        planned, self.steps = self.steps, []
        self.fill("clear_flags", self.flags, 0)
        return self.steps + planned

    @contextmanager
    def only_if(self, flag: Buffer) -> Iterator[None]:
        self.gate = flag
        yield
        self.gate = None

    @contextmanager
    def with_few_tiles(self) -> Iterator[None]:
        """For nests whose time to plan and compile counts for more than their speed."""
        usual, self.tuning = self.tuning, replace(self.tuning, thread_tiles=(1, 4), long_half_tiles=())
        yield
        self.tuning = usual

    def fill(self, name: str, buffers: Sequence[Buffer], value: float) -> None:
        self.fill_each(name, dict.fromkeys(buffers, value))

    def fill_each(self, name: str, values: Mapping[Buffer, float]) -> None:
        """Sets every element of each buffer to its value, in as few launches as can take their addresses."""
        buffers = list(values)
        for first in range(0, len(buffers), FILLS_A_LAUNCH):
            some = buffers[first : first + FILLS_A_LAUNCH]
            axis, effects = Axis("k", greatest(*(buffer.last + 1 for buffer in some), 0)), []
            for buffer in some:
                number = constant(values[buffer], "float32" if "float" in buffer.dtype else "int64")
                is_whole = all(surely_equal(buffer.last, other.last) for other in some)
                inside = TRUE if is_whole else compute("lt", axis, size_node(("size", buffer), buffer.last + 1))
                effects.append(store_node(buffer, axis, number, inside))
            self.add(Nest(name, (axis,), tuple(effects)))

    def take_start(self, buffer: Buffer) -> Node | None:
        """If a launch has only set the buffer to a constant, drops that launch: the caller writes every element."""
        step, value = self.starts.pop(buffer, (None, None))
        users = [one for one in self.steps if buffer in buffers_of(one)] if step and not self.gate else []
        if not users or users[-1] is not step:
            return None
        self.steps[:] = [one for one in self.steps if one is not step]
        return value

    def materialise(
        self,
        name: str,
        nodes: Sequence[Node],
        axes: Sequence[Axis] | None = None,
        rows: Sequence[Node] = (),
        beside: Sequence[Node] = (),
        padded: bool = False,
        needed: Node = TRUE,
    ) -> dict[Node, Node]:
        """Compute `nodes` into row-major scratch arrays, and give the loads that can stand for them.

        The same nest computes `rows`, which have further axes, and carries out the effects `beside`.
        Outside the support `needed`, the arrays may hold anything. One that an earlier nest has stored is used again
        only if that was done everywhere and under no flag.
        """
        outer = in_order(frozenset().union(*(node.free for node in nodes))) if axes is None else list(axes)
        loads, added, effects = {}, {}, list(beside)
        twins: dict[Axis, Axis] = {}
        for node in (*nodes, *rows):
            inner = in_order(node.free.difference(outer))
            key = structure_of(node, [*outer, *inner])
            if (array := self.computed.get(key)) is None or (array.is_padded and not padded):
                array = ScratchArray(name, node, [*outer, *inner], padded and self.target.pads_rows)
                own = {axis: twins.setdefault(axis, axis.twin()) for axis in inner}
                effects.append(rebind(substituted([rebind(array.store(node), (), mask=needed)], own)[0], own.values()))
                added[key] = array
            loads[node] = array.load([*outer, *inner])
        fresh = {axis: axis.twin() for axis in outer}
        self.add(Nest(name, tuple(fresh.values()), substituted(effects, fresh)))
        self.computed |= added if needed is TRUE and not self.gate else {}
        return loads


def structure_of(node: Node, axes: Sequence[Axis]) -> tuple[Any, ...]:
    """A key that is equal for nodes that give the same array over their `axes`, whatever nests they come from."""
    numbers: dict[Node, int] = {axis: place for place, axis in enumerate(axes)}
    rows: list[Any] = [tuple(formula_of(axis.extent) for axis in axes)]
    for part in graph_nodes([node]):
        detail = part.detail
        if isinstance(detail, BinderInfo):
            detail = tuple(numbers.setdefault(axis, len(numbers)) for axis in detail.axes), *detail[1:]
        elif part.op in ("axis", "size", "const"):
            detail = repr(detail) if part.op == "const" else formula_of(part.high)
        rows.append(
            (numbers.setdefault(part, len(numbers)), part.op, part.dtype, detail, *(numbers[a] for a in part.args))
        )
    return tuple(rows)


class ScratchArray:
    """Room in the workspace for a node's value at every point of `axes`."""

    def __init__(self, name: str, like: Node, axes: Sequence[Axis], padded: bool = False) -> None:
        """The rows of a `padded` one never lie a large power of two apart, where they would evict each other."""
        self.dtype, self.axes, self.room = like.dtype, axes, list(axes)
        self.is_padded = padded and len(axes) > 1 and surely_divides(256, axes[-1].extent)
        if self.is_padded:
            self.room[-1] = Axis("pitch", axes[-1].extent + 16)
        is_narrow = like.dtype == "int64" and like.magnitude < 2**31
        size = math.prod(axis.extent for axis in self.room)
        self.buffer = Buffer(name, "int32" if is_narrow else like.dtype, 0, size - 1)

    def flattened(self, element: Axis) -> ScratchArray:
        flat = copy(self)
        flat.axes = flat.room = [element]
        return flat

    def offset(self, positions: Sequence[Node] | None = None) -> Node:
        return row_major(positions or self.axes, self.room)

    def store(self, value: Node, positions: Sequence[Node] | None = None) -> Node:
        return store_node(self.buffer, self.offset(positions), value)

    def load(self, positions: Sequence[Node] | None = None) -> Node:
        return convert(load_node(LoadInfo(self.buffer), self.offset(positions)), self.dtype)
