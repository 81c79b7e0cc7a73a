"""Builds steps in single assignment from statements that write one array many times, as a program's text does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tkc.ir.nodes import Array, Carry, For, Scan, Step, Update
from tkc.ir.scopes import Names
from tkc.ir.walk import map_expressions, reading, with_arrays_renamed


class Versions:
    """An array that is given to it is a variable: each write makes a new version, and each read means the latest."""

    def __init__(self, names: Names, written: Iterable[Array] = ()) -> None:
        """The first version of an array has its name, unless it is `written` elsewhere."""
        self.names, self.written = names, set(written)
        self.steps: list[Step] = []
        self.latest: dict[Array, Array] = {}

    def __getitem__(self, array: Array) -> Array:
        return self.latest.get(array, array)

    def assign(self, sources: Mapping[Array, Array]) -> None:
        """Gives variables the values of others, all at once and with no copy."""
        self.latest |= {variable: self[source] for variable, source in sources.items()}

    def _version(self, array: Array) -> Array:
        version = self.names.like(array) if array in self.written else array
        self.written.add(array)
        return version

    def add(self, *steps: Step) -> None:
        for step in steps:
            if isinstance(step, For):
                self.add_loop(step, lambda step=step: self.add(*step.body))  # type: ignore[misc]
                continue
            version = self._version(step.array)
            if isinstance(step, Scan):
                self.latest[step.array] = version
            written = replace(map_expressions(step, lambda root: reading(root, self.latest)), array=version)
            if isinstance(written, Update):
                written = replace(written, previous=self[written.previous])
            self.steps.append(written)
            self.latest[step.array] = version

    def add_loop(self, loop: For, add_body: Callable[[], None], others: Sequence[Array] = ()) -> None:
        """A loop with its own carries and with `others`, whose body `add_body` adds."""
        self.assign({carry.entry: carry.initial for carry in loop.carries})
        finals = {carry.entry: carry.final for carry in loop.carries}
        with self.loop(loop, [*finals, *others], finals):
            add_body()
            self.assign({carry.entry: carry.exit for carry in loop.carries})
        self.assign({carry.final: carry.entry for carry in loop.carries})

    @contextmanager
    def loop(
        self, header: For, variables: Sequence[Array], finals: Mapping[Array, Array] | None = None
    ) -> Iterator[None]:
        """A loop with the range and the test of `header`, which carries the variables that change in it.

        A variable in `finals` is always carried, and its version after the loop is named as given there.
        """
        finals, outside = finals or {}, self.steps
        initials = [self[variable] for variable in variables]
        entries = [self._version(variable) for variable in variables]
        self.latest.update(zip(variables, entries, strict=True))
        self.steps = test = list[Step]()
        self.add(*header.test)
        condition, self.steps = header.condition and self[header.condition], []
        yield
        carries, unchanged = [], {}
        for variable, initial, entry in zip(variables, initials, entries, strict=True):
            if self[variable] == entry and variable not in finals:
                self.latest[variable] = unchanged[entry] = initial
            else:
                carries.append(Carry(initial, entry, self[variable], self._version(finals.get(variable, variable))))
                self.latest[variable] = carries[-1].final
        loop = replace(header, carries=tuple(carries), body=tuple(self.steps), test=tuple(test), condition=condition)
        self.steps = [*outside, with_arrays_renamed(loop, unchanged)]
