"""A program is what one call of the runtime may run: first as `Phases` of statements, and then as loop nests."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tkc.ir.nodes import Array, Define, For, Kernel, Loop, Statement, Step, arrays_of, outputs_of
from tkc.ir.overwrites import last_versions
from tkc.ir.scopes import Names
from tkc.ir.walk import inputs_of, map_statements, needed_for


@dataclass(frozen=True)
class Phases:
    """The statements of a value, and then those of its derivatives.

    `slots` names the inputs and outputs as `runtime.interface.Program` does. All other arrays are temporaries.
    """

    kernel: Kernel  # gives the sizes; no temporary may outgrow its arguments and results
    slots: Mapping[Array, str]
    forward: tuple[Step, ...]
    backward: tuple[Step, ...] = ()
    run_together: bool = False  # so that a nest may hold statements of both phases

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def statements(self) -> tuple[Step, ...]:
        return (*self.forward, *self.backward)

    def names(self) -> Names:
        names = Names(replace(self.kernel, statements=self.statements))
        for array in self.slots:
            names.taken.add(array.name)
            names.values.add(array.name)
        return names

    def with_statements(self, steps: Iterable[Step]) -> Phases:
        """Each goes to the phase that wrote its array before."""
        steps, early = tuple(steps), set(arrays_of(self.forward))
        return replace(
            self,
            forward=tuple(step for step in steps if outputs_of(step)[0] in early),
            backward=tuple(step for step in steps if outputs_of(step)[0] not in early),
        )

    def map_statements(self, change: Callable[[Statement], Statement]) -> Phases:
        return replace(
            self, forward=map_statements(self.forward, change), backward=map_statements(self.backward, change)
        )


@dataclass(frozen=True)
class LoopNest:
    """Each iteration of `parallel` writes its own elements, and reads none that another writes.

    Several statements are all definitions. Each has the indices of `parallel` and may have more of its
    own, and reads an earlier one only at that one's indices.
    """

    parallel: tuple[Loop, ...]
    statements: tuple[Statement, ...]

    @property
    def is_blank(self) -> bool:
        """Whether it only brings an array into being."""
        return isinstance(self.statements[0], Define) and self.statements[0].is_blank


@dataclass(frozen=True)
class Repetition:
    """A `For`, with nests in place of its own statements."""

    loop: For
    test: tuple[LoopNest | Repetition, ...]
    body: tuple[LoopNest | Repetition, ...]

    def map_blocks(self, change: Callable[[Nests], Iterable[LoopNest | Repetition]]) -> Repetition:
        return Repetition(self.loop, tuple(change(self.test)), tuple(change(self.body)))


Nests = tuple[LoopNest | Repetition, ...]


@dataclass(frozen=True)
class Program:
    """Nests in order. Each update overwrites the array that it continues. `kernel` and `slots` are as in `Phases`."""

    kernel: Kernel
    slots: Mapping[Array, str]
    forward: Nests
    backward: Nests = ()
    variant: str = ""  # tells its residuals from those of another program for the same call

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def nests(self) -> Nests:
        return (*self.forward, *self.backward)

    @property
    def statements(self) -> list[Step]:
        return statements_of(self.nests)

    @cached_property
    def storage(self) -> dict[Array, Array]:
        """For each array that an update or a loop overwrites, the last version."""
        return last_versions(self.statements)

    def slot_of(self, array: Array) -> str:
        return self.slots.get(array) or f"saved:{array.name}{self.variant}"

    def residuals_of(self, gradient: Array) -> list[Array]:
        """What the forward nests compute and those of `gradient` read."""
        backward = needed_for([gradient], statements_of(self.backward))
        read = {array for statement in backward for array in inputs_of(statement)}
        return [array for step in statements_of(self.forward) for array in outputs_of(step) if array in read]


def statements_of(nests: Iterable[LoopNest | Repetition]) -> list[Step]:
    steps: list[Step] = []
    for nest in nests:
        if isinstance(nest, Repetition):
            steps.append(replace(nest.loop, test=tuple(statements_of(nest.test)), body=tuple(statements_of(nest.body))))
        else:
            steps += nest.statements
    return steps


def nests_in(nests: Iterable[LoopNest | Repetition]) -> Iterator[LoopNest]:
    """Those inside loops included."""
    for nest in nests:
        yield from nests_in((*nest.test, *nest.body)) if isinstance(nest, Repetition) else [nest]


def map_nests(nests: Iterable[LoopNest | Repetition], change: Callable[[LoopNest], LoopNest]) -> Nests:
    return tuple(
        nest.map_blocks(lambda block: map_nests(block, change)) if isinstance(nest, Repetition) else change(nest)
        for nest in nests
    )
