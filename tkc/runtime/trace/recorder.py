"""Records the nests and the loops that a program lists."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..graph.nodes import Buffer, new_node, size_node
from ..graph.wide_sums import is_too_long
from ..interface import Request
from ..schedule.steps import TracedNest
from .conditions import start_examples, test_nests
from .loops import Traced, TracedLoop
from .moves import copy_array
from .tracer import COMPLEX_TYPES, PINNED_DTYPES, Faults, Tensor, Tracer, dense_tensor
from .values import Value, as_value


class Recorder:
    def __init__(self, request: Request) -> None:
        self.request, self.faults = request, Faults(request.sites)
        self.program: list[Traced] = []  # of the innermost loop
        self.outermost = self.program
        self.active: Tensor | None = None  # with a batch, the examples whose `while` has not ended
        self.states: list[Tensor] = []
        self.open_tests: list[Callable[[], None]] = []

    def computed_in(self, type_name: str) -> str:
        return PINNED_DTYPES.get(type_name, self.request.precision)

    def full_shape(self, extents: tuple[int, ...]) -> tuple[int, ...]:
        return extents if self.request.batch is None else (self.request.batch, *extents)

    def run(self, source: Callable[..., None], *operands: Tensor | Value | int, atomic: bool = False) -> None:
        """`atomic` marks a sum through subscripts read from data, whose order a GPU need not keep."""
        for nest in self.tracer().trace(source, operands):
            self.program.append(TracedNest(nest, atomic and not self.request.deterministic))

    def tracer(self) -> Tracer:
        return Tracer(self.request.precision, self.request.batch, self.faults, self.active, self.request.batch_axes)

    def state(self, name: str, type_name: str, *extents: int, terms: int = 0) -> Tensor:
        """An array that is overwritten while the program runs. One that adds up so many `terms` may be held wide."""
        dtype, parts = self.computed_in(type_name), 2 if type_name in COMPLEX_TYPES else 1
        wide_parts = is_too_long(terms, dtype) * (1 if dtype == "float32" else 2)
        stored, width = ("float64", parts * wide_parts) if wide_parts else (dtype, parts)
        tensor = dense_tensor(name, dtype, stored, width, self.full_shape(extents))
        tensor.parts, tensor.wide_parts, tensor.is_complex = parts, wide_parts, parts == 2
        if tensor.buffer and wide_parts == 2:
            tensor.buffer.is_complex = False
        self.states.append(tensor)
        return tensor

    def bounds(self, source: Callable[..., tuple[Value, Value]], *operands: Value | int) -> tuple[Value, Value]:
        tracer = self.tracer()
        return source(tracer, *tracer.symbols(operands))

    def loop(
        self,
        name: str,
        start: Value | int,
        stop: Value | int,
        carries: Sequence[Tensor | tuple[Tensor, Tensor]],
        backwards: bool = False,
        condition: Tensor | None = None,
    ) -> Iterator[Value]:
        """Gives the counter once, for all steps. A carry is a state, or that and the array in which a step leaves it.

        With a `condition`, the nests before `test` write that.
        """
        first, last = (as_value(bound, "int64").re for bound in (start, stop))
        if first.low >= last.high:
            return
        counter = new_node("counter", (), "int64", object(), (first.low, last.high - 1))
        pairs = [carry if isinstance(carry, tuple) else (carry, carry) for carry in carries]
        outside, outer_active, test = self.program, self.active, list[Traced]()
        flag = Buffer(f"{name}_goes_on", "int64", 0, 0) if condition else None
        if condition and self.request.batch is not None:
            self.active = self.state(f"{name}_is_active", "int")
            outside.append(start_examples(name, self.active, outer_active))

        def end_test() -> None:
            assert condition and flag
            test[:], self.program = [*self.program, *test_nests(name, condition, self.active, flag)], []

        self.program = []
        self.open_tests += [end_test] if condition else []
        yield Value(size_node(counter, counter.low) if counter.low == counter.high else counter)
        pairs = self.with_moves_copied(pairs) if self.active else self.with_fewer_swaps(name, pairs)
        swapped = [tensor for pair in pairs if pair[0] is not pair[1] for tensor in pair]
        if condition or outside is not self.outermost or any(tensor.is_adrift for tensor in swapped):
            for tensor in swapped:
                tensor.is_adrift = True
        buffers = [(entry.buffer, exit_.buffer) for entry, exit_ in pairs if entry.buffer and exit_.buffer]
        buffers += [(self.active.buffer,) * 2] if self.active and self.active.buffer else []  # type: ignore[list-item]
        outside.append(TracedLoop(name, counter, first, last, backwards, buffers, self.program, test, flag))
        self.program, self.active = outside, outer_active

    def with_fewer_swaps(self, loop: str, pairs: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """A planner may rewrite the body, so that a step leaves a state where it found it."""
        return pairs

    def test(self) -> None:
        """Ends the innermost loop's test."""
        self.open_tests.pop()()

    def with_moves_copied(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Examples that have ended keep their states, so no memory can be swapped."""
        entries, moves = [entry for entry, _ in pairs], []
        for entry, exit_ in (pair for pair in pairs if pair[0] is not pair[1]):
            if exit_ in entries:  # it is about to be overwritten itself
                self.copy(exit_, exit_ := replace(exit_, buffer=exit_.buffer and replace(exit_.buffer)))
            moves.append((exit_, entry))
        for exit_, entry in moves:
            self.copy(exit_, entry)
        return [(entry, entry) for entry in entries]

    def copy(self, tensor: Tensor, output: Tensor) -> None:
        self.run(copy_array, output, tensor, *tensor.shape[self.request.batch is not None :])
