"""Plans a traced program: its runs of nests through the passes, and each loop as a `Repeat` around its body's steps.

    for t: y = f(x); x = y          ->  repeat for each t: a launch of f, and then x and y swap their memory

The body is planned once, and its launches take the counter as a parameter.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.nodes import Buffer, Nest, loaded_by
from ..passes.join_steps import with_neighbours_joined
from ..schedule.launches import Repeat, Step, Turns
from ..schedule.steps import StepList, TracedNest, invariant_steps
from ..trace.loops import Traced, TracedLoop
from .pipeline import plan_program
from .resident import scan_as_one_launch


def plan_traced(steps: StepList, program: Sequence[Traced]) -> None:
    nests: list[TracedNest] = []
    for item in program:
        add_launch = item.add_launch if isinstance(item, TracedLoop) else scan_as_one_launch(steps, item)
        if isinstance(item, TracedNest) and not add_launch:
            nests.append(item)
            continue
        plan_nests(steps, nests)
        nests = []
        if add_launch:
            add_launch()
        elif isinstance(item, TracedLoop):
            plan_loop(steps, item)
    plan_nests(steps, nests)


def plan_nests(steps: StepList, nests: Sequence[TracedNest]) -> None:
    """Passes share values between neighbouring nests, so one that overwrites what has been read is planned alone."""
    read: set[Buffer] = set()
    waiting: list[TracedNest] = []
    for traced in with_neighbours_joined(steps, nests) if steps.depth else nests:
        own = loaded_by(traced.nest.effects)
        written = {effect.buffer for effect in traced.nest.effects}
        if written & read or (written & own and not is_scan(traced.nest)):
            plan_program(steps, waiting)
            plan_program(steps, [traced])
            steps.computed.clear()
            read, waiting = set(), []
        else:
            read |= own
            waiting.append(traced)
    plan_program(steps, waiting)


def is_scan(nest: Nest) -> bool:
    return any(axis.kind == "scan" for axis in nest.effects[0].axes)


def plan_loop(steps: StepList, loop: TracedLoop) -> None:
    outside = steps.steps
    steps.depth += 1
    test, body = planned(steps, loop.test), planned(steps, loop.body)
    steps.depth -= 1
    states = tuple(dict.fromkeys(buffer for pair in loop.carries for buffer in pair))
    once: list[Step] = []
    if not loop.flag and loop.start.high < loop.stop.low:  # it is sure to have a step
        once, body = invariant_steps(body, loop.counter, states)
    turns = Turns(loop.start, loop.stop, loop.backwards, states, rotation_of(loop.carries), loop.flag, len(test))
    steps.steps = [*outside, *once, Repeat(loop.counter, [*test, *body], f"each step of {loop.name}", turns)]


def planned(steps: StepList, program: Sequence[Traced]) -> list[Step]:
    """What was stored before may be out of date in a later step, and what a step stores may be after the loop."""
    steps.steps = []
    steps.computed.clear()
    plan_traced(steps, program)
    steps.computed.clear()
    return steps.steps


def rotation_of(carries: Sequence[tuple[Buffer, Buffer]]) -> dict[Buffer, Buffer]:
    """Each entry takes the memory of its exit. An exit that is no entry takes the memory that this leaves over."""
    rotation = {entry: exit_ for entry, exit_ in carries if entry is not exit_}
    takers = {exit_: entry for entry, exit_ in rotation.items()}
    for free in [exit_ for exit_ in takers if exit_ not in rotation]:
        rotation[free] = free
        while rotation[free] in takers:
            rotation[free] = takers[rotation[free]]
    return rotation


def first_holder(buffer: Buffer, program: Sequence[Traced]) -> Buffer:
    """The buffer whose memory this one has in the end, so that a swapped output needs no copy. It is not adrift."""
    for loop in (item for item in reversed(program) if isinstance(item, TracedLoop)):
        rotation, cycle = rotation_of(loop.carries), [buffer]
        while (following := rotation.get(cycle[-1], buffer)) is not buffer:
            cycle.append(following)
        buffer = cycle[(loop.stop.low - loop.start.low) % len(cycle)]
    return buffer
