"""A program is what one call of the runtime may run: first as `Phases` of statements, and then as loop nests."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tkc.ir.nodes import Array, Kernel, Loop, Statement, Update
from tkc.ir.walk import inputs_of, needed_for


@dataclass(frozen=True)
class Phases:
    """The statements of a value, and then those of its derivatives.

    `slots` names the inputs and outputs as `runtime.interface.Program` does. All other arrays are temporaries.
    """

    kernel: Kernel  # gives the sizes; no temporary may outgrow its arguments and results
    slots: Mapping[Array, str]
    forward: tuple[Statement, ...]
    backward: tuple[Statement, ...] = ()
    run_together: bool = False  # so that a nest may hold statements of both phases

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def statements(self) -> tuple[Statement, ...]:
        return (*self.forward, *self.backward)

    @property
    def names(self) -> set[str]:
        """Those of the arrays and the sizes."""
        arrays = (*self.slots, *(statement.array for statement in self.statements))
        return {array.name for array in arrays} | {source.name for source in self.kernel.sizes}

    def with_statements(self, statements: Iterable[Statement]) -> Phases:
        """Each goes to the phase that wrote its array before, or else to that of the update that continues it."""
        statements, early = tuple(statements), {statement.array for statement in self.forward}
        early |= {one.previous for one in statements if isinstance(one, Update) and one.array in early}
        return replace(
            self,
            forward=tuple(one for one in statements if one.array in early),
            backward=tuple(one for one in statements if one.array not in early),
        )


@dataclass(frozen=True)
class LoopNest:
    """Each iteration of `parallel` writes its own elements, and reads none that another writes.

    Several statements are all definitions. Each has the indices of `parallel` and may have more of its
    own, and reads an earlier one only at that one's indices.
    """

    parallel: tuple[Loop, ...]
    statements: tuple[Statement, ...]


@dataclass(frozen=True)
class Program:
    """Nests in order. Each update overwrites the array that it continues. `kernel` and `slots` are as in `Phases`."""

    kernel: Kernel
    slots: Mapping[Array, str]
    forward: tuple[LoopNest, ...]
    backward: tuple[LoopNest, ...] = ()

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def nests(self) -> tuple[LoopNest, ...]:
        return (*self.forward, *self.backward)

    @property
    def statements(self) -> list[Statement]:
        return statements_of(self.nests)

    @property
    def storage(self) -> dict[Array, Array]:
        """For each array that an update overwrites, the last version."""
        last: dict[Array, Array] = {}
        for statement in reversed(self.statements):
            if isinstance(statement, Update):
                last[statement.previous] = last.get(statement.array, statement.array)
        return last

    def slot_of(self, array: Array) -> str:
        return self.slots.get(array) or f"saved:{array.name}"

    def residuals_of(self, gradient: Array) -> list[Array]:
        """What the forward nests compute and those of `gradient` read."""
        backward = needed_for([gradient], statements_of(self.backward))
        read = {array for statement in backward for array in inputs_of(statement)}
        return [statement.array for statement in statements_of(self.forward) if statement.array in read]


def statements_of(nests: Iterable[LoopNest]) -> list[Statement]:
    return [statement for nest in nests for statement in nest.statements]
