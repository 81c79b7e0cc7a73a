"""Translates a `Repeat`, with the loops inside it, for the loop machine, and runs that.

The frame holds the counters and the addresses that the loops swap, and for each launch a record with its arguments.
Python fills a record when a call first reaches the launch, and the machine then keeps the changing arguments up to
date. What has no native form, such as a call of BLAS, stays a request that Python carries out in every step.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from ..graph.nodes import TRUE, ZERO, Buffer, Node, size_node
from ..schedule.launches import Gemm, Launch, Repeat, Step, Turns, work_of
from ..schedule.target import LoopRun, Target
from .host_values import evaluator
from .loop_machine import (
    FIRST_FREE_WORD,
    JUMP_WORK,
    LAUNCHES,
    OPERATIONS,
    PAUSED,
    POSITION,
    STOPPED,
    WORK,
    loop_machine,
)

Action = Callable[[list[Any], int], None]  # takes the table of addresses and numbers, and the stream
LAUNCHES_A_SLICE = 2**13  # of the shortest; between two slices Python runs its signal handlers
RAGGED_LAUNCHES_A_SLICE = 2**6  # whose work only the data knows


class NestAction(NamedTuple):
    run: Action
    places: Sequence[int]  # of its arguments in the table
    record: Callable[[list[Any], Any], bytes | None]  # for a destination, as `Target.load` describes it


class Actions(Protocol):
    """What a `Launcher` knows of each step."""

    target: Target

    def place_of(self, parameter: Buffer | Node | int) -> int: ...
    def nest_action(self, step: Launch) -> NestAction: ...
    def gemm_action(self, step: Gemm) -> Action: ...


class Request(NamedTuple):
    """Python's part of an instruction."""

    run: Callable[[list[Any], int], int | None]
    word: int = 0  # for the result of `run`; or where a launch's record starts
    record: Callable[[list[Any], Any], bytes | None] | None = None


def turns_of(step: Repeat) -> Turns:
    return step.turns or Turns(ZERO, size_node(step.counter, step.counter.high + 1), False, (), {}, None, 0)


def changing_parameters(step: Step) -> Iterator[Buffer | Node]:
    if isinstance(step, Repeat):
        yield step.counter
        yield from turns_of(step).rotation
        for inner in step.steps:
            yield from changing_parameters(inner)


class Assembler:
    def __init__(self, actions: Actions, loop: Repeat) -> None:
        self.actions, self.target = actions, actions.target
        self.allowance = LAUNCHES_A_SLICE * max(self.target.tuning.launch_work, JUMP_WORK)
        self.code: list[list[int]] = []
        self.frame = [0] * FIRST_FREE_WORD
        self.requests: list[Request] = []
        self.words: dict[int, int] = {}  # by their places in the table
        self.changing = {place: self.word_at(place) for place in map(actions.place_of, changing_parameters(loop))}
        self.arguments: set[int] = set()  # the places that any launch reads
        self.zero, self.one = self.new_word(0), self.new_word(1)
        self.add_loop(loop)
        self.emit("stop")

    def new_word(self, value: int = 0) -> int:
        self.frame.append(value)
        return len(self.frame) - 1

    def word_at(self, place: int) -> int:
        return self.words.get(place) or self.words.setdefault(place, self.new_word())

    def word_of(self, parameter: Buffer | Node) -> int:
        return self.word_at(self.actions.place_of(parameter))

    def emit(self, operation: str, a: int = 0, b: int = 0, c: int = 0, d: int = 0) -> list[int]:
        self.code.append([OPERATIONS.index(operation), a, b, c, d])
        return self.code[-1]

    def computed(self, operation: str, *operands: int) -> int:
        self.emit(operation, word := self.new_word(), *operands)
        return word

    def copy(self, to: int, source: int) -> None:
        self.emit("add", to, source, self.zero)

    def request(self, request: Request) -> int:
        self.requests.append(request)
        return len(self.requests) - 1

    def asked(self, run: Callable[[list[Any], int], int | None]) -> int:
        self.emit("ask", self.request(Request(run, word := self.new_word())))
        return word

    @contextmanager
    def only_if(self, condition: int) -> Iterator[None]:
        jump = self.emit("jump_unless", condition)
        yield
        jump[2] = len(self.code)

    def integer(self, node: Node) -> int:
        """The word that holds an integer or a boolean of sizes and counters."""
        if node.op == "const":
            return self.new_word(int(node.low))
        if node.op in ("counter", "size"):
            return self.word_of(node)
        divides = node.op in ("floordiv", "quotient", "mod", "remainder")
        is_native = node.right.low > 0 if divides else node.op in (*OPERATIONS, "neg", "not", "cast")
        if not is_native or any("float" in arg.dtype for arg in node.args):
            evaluate = evaluator(node, self.actions.place_of)
            return self.asked(lambda table, stream: evaluate(table))
        operands = [self.integer(arg) for arg in node.args]
        if node.op in ("mod", "remainder"):
            whole = self.computed("mul", self.computed("floordiv", *operands), operands[1])
            return self.computed("sub", operands[0], whole)
        if node.op == "cast":
            return self.computed("ne", operands[0], self.zero) if node.dtype == "bool" else operands[0]
        if node.op in ("neg", "not"):
            return self.computed("sub" if node.op == "neg" else "eq", self.zero, operands[0])
        return self.computed("floordiv" if divides else node.op, *operands)

    def flag(self, buffer: Buffer) -> int:
        if self.target.has_host_memory:
            return self.computed("load", self.word_of(buffer))
        place, read = self.actions.place_of(buffer), self.target.read
        return self.asked(lambda table, stream: read(table[place], 1, stream)()[0])

    def add_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Repeat):
                self.add_loop(step)
            elif isinstance(step, Gemm):
                self.asked(self.actions.gemm_action(step))
            elif step.gate and step.nest.gate is TRUE:
                with self.only_if(self.flag(step.gate)):
                    self.add_launch(step)
            elif step.blocks:
                self.add_launch(step)

    def add_launch(self, step: Launch) -> None:
        action, record = self.actions.nest_action(step), len(self.frame)
        self.frame += [0] * (self.target.record_header + len(action.places))
        self.arguments.update([self.actions.place_of(step.blocks), *action.places])
        for word, place in enumerate(action.places, record + self.target.record_header):
            if place in self.changing:
                self.copy(word, self.changing[place])
        operations, is_ragged = work_of(step)
        least = self.allowance // (RAGGED_LAUNCHES_A_SLICE if is_ragged else LAUNCHES_A_SLICE)
        is_seldom_run = step.nest.gate is not TRUE
        work = least if is_seldom_run else min(max(operations, least), self.allowance)
        self.emit("launch", self.request(Request(action.run, record, action.record)), record, work)

    def add_loop(self, loop: Repeat) -> None:
        turns, counter = turns_of(loop), self.word_of(loop.counter)
        start, stop = self.integer(turns.start), self.integer(turns.stop)
        self.copy(counter, self.computed("sub", stop, self.one) if turns.backwards else start)
        top = len(self.code)
        is_inside = self.computed("ge", counter, start) if turns.backwards else self.computed("lt", counter, stop)
        with self.only_if(is_inside):
            self.add_steps(loop.steps[: turns.tested])
            with self.only_if(self.computed("gt", self.flag(turns.flag), self.zero) if turns.flag else self.one):
                self.add_steps(loop.steps[turns.tested :])
                given = [self.computed("add", self.word_of(giver), self.zero) for giver in turns.rotation.values()]
                for taker, address in zip(turns.rotation, given, strict=True):
                    self.copy(self.word_of(taker), address)
                self.emit("sub" if turns.backwards else "add", counter, counter, self.one)
                self.emit("jump_unless", self.zero, top)


class NativeLoop:
    """The action of a `Repeat`. Each call has a frame of its own."""

    def __init__(self, actions: Actions, loop: Repeat) -> None:
        program = Assembler(actions, loop)
        self.code = array("q", (word for instruction in program.code for word in instruction))
        self.frame, self.requests, self.allowance = array("q", program.frame), program.requests, program.allowance
        self.words, self.changing = list(program.words.items()), list(program.changing.items())
        self.inputs = sorted({*program.arguments, *program.words})
        is_native = all(request.record for request in self.requests)
        self.replays = actions.target.replays() if is_native else None

    def __call__(self, table: list[Any], stream: int) -> None:
        if self.replays:
            key = repr([table[place] for place in self.inputs])  # as text, 0.0 and -0.0 differ, and NaN is itself
            run = self.replays.run(key, stream, lambda destination: self.run(table[:], destination))
        else:
            run = self.run(table, stream)
        for (place, _), value in zip(self.changing, run.state, strict=True):
            table[place] = value

    def run(self, table: list[Any], destination: Any) -> LoopRun:
        """The destination is a stream, or what the target records launches in."""
        frame, resume, is_native = self.frame[:], loop_machine(), True
        for place, word in self.words:
            frame[word] = table[place]
        addresses = self.code.buffer_info()[0], frame.buffer_info()[0]
        while (number := resume(*addresses, self.allowance)) != STOPPED:
            if number == PAUSED:
                continue
            run, word, record = self.requests[number]
            for place, source in self.changing:
                table[place] = frame[source]
            if not record:
                frame[word] = run(table, destination) or 0
            elif not frame[word] and (packed := record(table, destination)):
                frame[word : word + len(packed) // 8] = array("q", packed)
                frame[POSITION] -= 1
            elif isinstance(destination, int):  # after an error too, so that it is raised in the usual way
                run(table, destination)
                is_native = False
            else:
                return LoopRun((), None)
        state = [frame[word] for _, word in self.changing]
        return LoopRun(state, frame[LAUNCHES] if is_native else None, frame[WORK] / self.allowance)
