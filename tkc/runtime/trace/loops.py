"""A traced program: nests, and loops that hold further nests and loops. A loop's body is traced once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..graph.nodes import Buffer, Node, graph_nodes, loaded_by
from ..schedule.steps import TracedNest


class TracedLoop(NamedTuple):
    """Runs `body` for each value of `counter` in `start:stop`, which are made of sizes and outer counters."""

    name: str
    counter: Node
    start: Node
    stop: Node
    backwards: bool
    carries: Sequence[tuple[Buffer, Buffer]]  # where a step finds each state, and where it leaves it for the next
    body: Sequence[Any]  # of `Traced`
    test: Sequence[Any] = ()  # runs before each step, and writes `flag`
    flag: Buffer | None = None  # the loop ends unless its one int64 is positive
    add_launch: Callable[[], None] | None = None  # of a resident loop, which is planned as one launch


Traced = TracedNest | TracedLoop


def nests_in(program: Iterable[Traced]) -> Iterator[TracedNest]:
    for item in program:
        yield from nests_in((*item.test, *item.body)) if isinstance(item, TracedLoop) else [item]


def effects_of(program: Iterable[Traced]) -> list[Node]:
    return [effect for nest, _ in nests_in(program) for effect in nest.effects]


def carries_of(program: Iterable[Traced]) -> Iterator[tuple[Buffer, Buffer]]:
    for loop in (item for item in program if isinstance(item, TracedLoop)):
        yield from (*loop.carries, *carries_of([*loop.test, *loop.body]))


def live_part(program: Sequence[Traced], live: set[Buffer]) -> list[Traced]:
    """What the buffers `live` need. Those that this reads are added to them."""
    kept = (live_loop(item, live) if isinstance(item, TracedLoop) else live_nest(item, live) for item in program[::-1])
    return [item for item in kept if item][::-1]


def live_nest(traced: TracedNest, live: set[Buffer]) -> TracedNest | None:
    effects: tuple[Node, ...] = ()
    while (needed := tuple(effect for effect in traced.nest.effects if effect.buffer in live)) != effects:
        effects = needed  # a scan may read what it writes
        live.update(node.buffer for node in graph_nodes(effects) if node.op == "load")
    return traced._replace(nest=traced.nest._replace(effects=effects)) if effects else None


def live_loop(loop: TracedLoop, live: set[Buffer]) -> TracedLoop | None:
    """A resident loop stays whole: it is planned already, and its carries no longer name what its body writes."""
    if loop.add_launch:
        live.update(*loop.carries, *(loaded_by(one.nest.effects) for one in nests_in([loop])))
        return loop
    while True:
        known, carries = len(live), [(entry, exit_) for entry, exit_ in loop.carries if entry in live]
        live.update(exit_ for _, exit_ in carries)
        body = live_part(loop.body, live)
        if not body and all(entry is exit_ for entry, exit_ in carries):
            return None
        live.update(filter(None, [loop.flag]))
        test = live_part(loop.test, live)
        if len(live) == known:
            return loop._replace(carries=carries, body=body, test=test)
