"""Arranges for every update and every loop to overwrite the array that it continues, and finds what shares memory.

    y = x after y[at[i]] += v[i];  z[i] = x[i]          copy = x;  copy[at[i]] += v[i];  z[i] = x[i]
    u[i] = u[i - 1] where i in 1:K                      new[i] = u[i - 1];  u[i] = new[i]

Afterwards what is overwritten was written in the same block, and nothing reads it later. No step of an update reads an
entry that another step writes. The exits of a loop are distinct, and each is its body's own, so that it can take the
place of its entry without a copy.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tkc.ir import build
from tkc.ir.footprints import box_of, covers, may_overwrite_early, stash
from tkc.ir.nodes import Array, Define, Expr, For, Step, Update, arrays_of, bounds_of, every_step, outputs_of
from tkc.ir.scopes import Names
from tkc.ir.walk import arrays_in, inputs_of, invariants_of


@dataclass
class Overwriter:
    names: Names
    trusts_proofs: bool = True  # that an update's reads lie apart from its writes
    fills: dict[Array, Define] = field(default_factory=dict)

    def block(self, steps: Sequence[Step], kept: Collection[Array], entries: Iterable[Array] = ()) -> Iterator[Step]:
        """The arrays `kept` are needed after the block. It may overwrite `entries`, and what it writes itself."""
        last_uses = {array: place for place, step in enumerate(steps) for array in inputs_of(step)}
        own = set(entries)
        for place, step in enumerate(steps):
            spent = {array for array in inputs_of(step) if last_uses[array] == place and array not in kept} & own
            before: list[Step] = []
            if isinstance(step, For):
                step = self.loop(step, spent.difference(invariants_of(step)), before)
            elif isinstance(step, Update):
                step = self.update(step, step.previous in spent, before)
            elif isinstance(step, Define) and not step.value.children and not step.value.free:
                self.fills[step.array] = step
            own.update(outputs_of(step))
            yield from (*before, step)

    def copied(self, array: Array, before: list[Step]) -> Array:
        """A constant is filled in again."""
        copy = self.names.like(array, f"{array.name}_copy")
        before.append(replace(self.fills[array], array=copy) if array in self.fills else self.names.copy(copy, array))
        return copy

    def update(self, update: Update, is_spent: bool, before: list[Step]) -> Update:
        if is_spent and not may_overwrite_early(update, self.trusts_proofs):
            return update
        box = box_of(update) if is_spent and not covers(update) else None
        if box is None or update.previous in arrays_in(*bounds_of(update.loops)):
            return replace(update, previous=self.copied(update.previous, before))

        def found_first(value: Expr, where: Expr, role: str) -> Expr:
            if update.previous not in arrays_in(value):
                return value
            steps, read = stash(replace(update, condition=where), box, value, f"{update.array.name}_{role}", self.names)
            before.extend(steps)
            return read

        condition = found_first(update.condition, build.TRUE, "if")
        subscripts = tuple(found_first(subscript, condition, "at") for subscript in update.subscripts)
        value = found_first(update.value, condition, "new")
        return replace(update, condition=condition, subscripts=subscripts, value=value)

    def loop(self, loop: For, spent: set[Array], before: list[Step]) -> For:
        entries = [carry.entry for carry in loop.carries]
        body, carries = list(loop.body), []
        unclaimed = {*entries, *(array for step in body for array in outputs_of(step))}
        for carry in loop.carries:
            initial = carry.initial if carry.initial in spent else self.copied(carry.initial, before)
            exit_ = carry.exit if carry.exit in unclaimed else self.copied(carry.exit, body)
            spent.discard(initial)
            unclaimed.discard(exit_)
            carries.append(replace(carry, initial=initial, exit=exit_))
        test = self.block(loop.test, [*filter(None, [loop.condition])])
        steps = self.block(body, {carry.exit for carry in carries}, entries)
        return replace(loop, carries=tuple(carries), test=tuple(test), body=tuple(steps))


def last_versions(steps: Sequence[Step]) -> dict[Array, Array]:
    """For each array that shares its memory with a later version, the last one. The steps are `Overwriter`'s."""
    groups: dict[Array, list[Array]] = {}

    def join(first: Array, second: Array) -> None:
        group, other = groups.setdefault(first, [first]), groups.setdefault(second, [second])
        if group is not other:
            group += other
            groups.update(dict.fromkeys(other, group))

    for step in every_step(steps):
        if isinstance(step, Update):
            join(step.previous, step.array)
        for carry in step.carries if isinstance(step, For) else ():
            join(carry.initial, carry.entry)
            join(carry.entry, carry.final)
    last = {id(groups[array]): array for array in arrays_of(steps) if array in groups}
    return {array: last[id(group)] for array, group in groups.items() if array != last[id(group)]}
