"""Lowers a resident loop: its phases in order, its loops over steps, and reducers across any of a block's threads."""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.nodes import EFFECTS, Node
from ..loops.builder import Builder, Linear, linear_of
from ..loops.instructions import WARP, Access, Instruction
from .accumulators import COMBINERS
from .expressions import Bindings
from .nests import NestLowering, Task


def bits_of(mask: int) -> list[int]:
    return [1 << place for place in range(mask.bit_length()) if mask >> place & 1]


class ResidentLowering(NestLowering):
    def run_effects(self, bindings: Bindings) -> None:
        self.run_in_order(self.nest.effects, bindings)

    def run_in_order(self, nodes: Sequence[Node], bindings: Bindings) -> None:
        for node in nodes:
            if node.op == "steps":
                self.run_steps(node, bindings)
                continue
            if node.detail:
                self.build.here("barrier")
            self.scalars.phase_depth = len(self.build.scopes) - 1
            self.sweep([Task(effect, bindings) for effect in node.args])

    def run_steps(self, node: Node, bindings: Bindings) -> None:
        """LLVM leaves a loop with exchanges alone unless it knows the count, so whole groups of steps come first."""
        build, step, (length, *body) = self.build, node.detail, node.args
        dtype = max(self.scalars.integer_dtype(one, 1) for one in (step, length))
        count, done = self.scalars.value(length, bindings, dtype), Linear()
        if group := self.nest.unroll.get(step):
            groups = build.apply("quotient", build.apply("max", count, 0), group)
            with build.loop(groups, 1) as outer, build.loop(build.literal(group, dtype), group) as inner:
                self.run_in_order(body, {**bindings, step: linear_of(inner).plus(linear_of(outer), group)})
            done = done.plus(linear_of(groups), group)
        with build.loop(build.integer(linear_of(count).plus(done, -1), dtype), 1) as counter:
            self.run_in_order(body, {**bindings, step: done.plus(linear_of(counter))})

    def reduce_ready(self, tasks: Sequence[Task]) -> None:
        """All values come before the first store, so that their reads are in flight together."""
        super().reduce_ready(tasks)
        for task in (task for task in tasks if task.axis is None and task.node.op in EFFECTS):
            self.scalars.lowered(task.node.value, task.bindings)

    def conclude(self, tasks: Sequence[Task]) -> None:
        masks = [sum((a.extent - 1) * a.spacing for a in task.node.axes if a.kind == "threads") for task in tasks]
        super().conclude([task for task, mask in zip(tasks, masks, strict=True) if not mask])
        shared = [(task, mask) for task, mask in zip(tasks, masks, strict=True) if mask]
        shares = [
            (COMBINERS[task.node.op], task.accumulator.get()[0], mask) for task, mask in shared if task.accumulator
        ]
        for (task, _), result in zip(shared, across_bits(self.build, shares, self.nest.threads), strict=True):
            self.scalars.define(task.node, task.bindings, result)


def across_bits(build: Builder, shares: Sequence[tuple[str, Instruction, int]], threads: int) -> list[Instruction]:
    """Combines each value among the threads whose numbers differ only in the bits of its mask, and gives it to all."""
    results = [value for _, value, _ in shares]
    for distance in bits_of(WARP - 1):
        for place, (op, value, mask) in enumerate(shares):
            if mask & distance:
                other = build.here("exchange", results[place], dtype=value.dtype, detail=distance)
                results[place] = build.apply(op, results[place], other)
    if not (wide := [place for place, (_, _, mask) in enumerate(shares) if mask >= WARP]):
        return results
    thread = build.pure("thread", "int32", 1)

    def slot(kept: Sequence[int], used: int) -> Linear:
        """The bits `used` of the thread's number, with those that are not `kept` squeezed out."""
        digits = [(build.apply("and", build.apply("quotient", thread, bit), 1), n) for n, bit in enumerate(kept)]
        return Linear(tuple((digit, 1 << n) for digit, n in digits if kept[n] & used))

    build.here("barrier")  # for the readers of the step before
    rooms = {}
    for place in wide:
        _, value, mask = shares[place]
        kept = bits_of(threads - 1 & ~(mask % WARP))
        size = (8 if value.dtype.endswith("64") else 4) << len(kept)
        rooms[place] = build.place(Instruction("scratch", "pointer", detail=size), 0), kept
        leads = build.apply("eq", build.apply("and", thread, mask % WARP), 0)
        pointer = build.address(rooms[place][0], slot(kept, threads - 1), value.dtype, "int32")
        build.here("store", pointer, results[place], leads, detail=Access())
    build.here("barrier")
    for place, (room, kept) in rooms.items():
        op, value, mask = shares[place]
        warps = sum(1 << n for n, bit in enumerate(kept) if bit & mask)
        starts = [slot(kept, ~mask)._replace(constant=n) for n in range(warps + 1) if not n & ~warps]
        pointers = [build.address(room, start, value.dtype, "int32") for start in starts]
        parts = [build.here("load", pointer, dtype=value.dtype, detail=Access()) for pointer in pointers]
        while len(parts) > 1:
            parts = [build.apply(op, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
        results[place] = parts[0]
    return results
