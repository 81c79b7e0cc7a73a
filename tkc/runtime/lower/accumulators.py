"""The running state of each kind of reducer, in the loop IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..graph.arithmetic import identity_of
from ..graph.nodes import Node
from ..loops.builder import Builder
from ..loops.instructions import WARP, Access, Instruction

COMBINERS = {"sum": "add", "prod": "mul", "min": "min", "max": "max"}

Term = Instruction | tuple[Instruction, Instruction]  # a pair is a product to fuse with its addition


class Accumulator:
    """State in variables where a loop carries it, else in plain values, which may be hoisted."""

    def __init__(self, build: Builder, initial: Sequence[Instruction], lanes: int, carried: bool) -> None:
        self.build, self.untouched = build, not carried
        self.values = [build.widen(value, lanes) for value in initial]
        self.variables = [build.here("variable", dtype=value.dtype, lanes=lanes) for value in initial if carried]
        if carried:
            self.set(self.values)

    def get(self) -> list[Instruction]:
        return [self.build.here("get", v, dtype=v.dtype, lanes=v.lanes) for v in self.variables] or self.values

    def set(self, values: Sequence[Instruction]) -> None:
        self.values, self.untouched = list(values), False
        for variable, value in zip(self.variables, values, strict=False):
            self.build.here("set", variable, self.build.widen(value, variable.lanes))


def start_accumulator(build: Builder, node: Node, position_dtype: str, lanes: int, carried: bool) -> Accumulator:
    dtype = node.term.dtype
    if node.op == "cprod":
        return Accumulator(build, [build.literal(1, dtype), build.literal(0, dtype)], lanes, carried)
    best = build.literal(identity_of(node.detail.combine or node.op, dtype).literal, dtype)
    if node.op in COMBINERS:
        return Accumulator(build, [best], lanes, carried)
    return Accumulator(build, [best, build.literal(-1, position_dtype)] * (node.detail.ranks or 1), lanes, carried)


def fold_terms(accumulator: Accumulator, op: str, terms: Sequence[Term], mask: Instruction | None) -> None:
    build, (before,) = accumulator.build, accumulator.get()
    total = None if accumulator.untouched and mask is None else before
    for term in terms:
        if isinstance(term, tuple):
            total = build.apply("mul", *term) if total is None else build.apply("fma", *term, total)
        else:
            total = term if total is None else build.apply(COMBINERS[op], total, term)
    assert total is not None
    accumulator.set([build.select(mask, total, before)])


def fold_complex_factor(accumulator: Accumulator, re: Instruction, im: Instruction, mask: Instruction | None) -> None:
    build, (a, b) = accumulator.build, accumulator.get()
    real = build.apply("sub", build.apply("mul", a, re), build.apply("mul", b, im))
    imaginary = build.apply("add", build.apply("mul", a, im), build.apply("mul", b, re))
    accumulator.set([build.select(mask, real, a), build.select(mask, imaginary, b)])


def beats(build: Builder, op: str, term: Instruction, best: Instruction) -> Instruction:
    """Whether the term is strictly better than the best so far. NaN is better than everything."""
    loses = build.apply("ge" if op.endswith("min") else "le", term, best)
    wins = build.apply("not", loses)
    return build.apply("and", build.apply("eq", best, best), wins) if "float" in best.dtype else wins


def fold_candidate(
    accumulator: Accumulator, op: str, term: Instruction, position: Instruction, mask: Instruction | None
) -> None:
    """Without a mask the position starts at the first term's, so that a row of infinities has a winner."""
    build, (best, winner) = accumulator.build, accumulator.get()
    takes = beats(build, op, term, best)
    if mask is not None:
        takes = build.both(mask, build.apply("or", takes, build.apply("lt", winner, 0)))
    accumulator.set([build.select(takes, term, best), build.select(takes, position, winner)])


def insert_candidate(
    accumulator: Accumulator, op: str, term: Instruction, position: Instruction, mask: Instruction | None
) -> None:
    """Inserts a term into a sorted list, behind its equals. Most fail the first test, which is cheap."""
    build = accumulator.build

    def displaces(best: Instruction, winner: Instruction) -> Instruction:
        return build.both(mask, build.apply("or", beats(build, op, term, best), build.apply("lt", winner, 0)))

    last = [build.here("get", v, dtype=v.dtype, lanes=v.lanes) for v in accumulator.variables[-2:]]
    with build.branch(displaces(*last)):
        state, after = accumulator.get(), []
        carried = [term, position]
        for kept in zip(state[::2], state[1::2], strict=True):
            moves = displaces(*kept)
            after += [build.select(moves, new, old) for new, old in zip(carried, kept, strict=True)]
            carried = [build.select(moves, old, new) for new, old in zip((term, position), kept, strict=True)]
        accumulator.set(after)


class Share(NamedTuple):
    """One thread's part of a reducer that a `group` finishes: those that differ in the lowest bits of their number."""

    op: str
    value: Instruction
    group: int


def within_warp(build: Builder, op: str, value: Instruction, width: int) -> Instruction:
    while width > 1:
        width //= 2
        value = build.apply(op, value, build.here("exchange", value, dtype=value.dtype, detail=width))
    return value


def across_threads(build: Builder, shares: Sequence[Share], threads: int) -> list[Instruction]:
    """Finishes reducers that several threads share, and gives each of them the results."""
    results = [within_warp(build, op, value, min(group, WARP)) for op, value, group in shares]
    wide = [place for place, share in enumerate(shares) if share.group > WARP]
    if not wide:
        return results
    thread = build.pure("thread", "int32", 1)
    warp, leads = build.apply("quotient", thread, WARP), build.apply("eq", build.apply("remainder", thread, WARP), 0)
    rooms = [build.here("scratch", dtype="pointer", detail=8 * threads // WARP) for _ in wide]
    if any(not scope.is_branch for scope in build.scopes[1:]):
        build.here("barrier")  # for the readers of the step before
    for place, room in zip(wide, rooms, strict=True):
        pointer = build.pure("offset", "pointer", 1, room, warp, detail=results[place].dtype)
        build.here("store", pointer, results[place], leads, detail=Access())
    build.here("barrier")
    for place, room in zip(wide, rooms, strict=True):
        (op, value, _), warps = shares[place], shares[place].group // WARP
        other = build.apply("add", build.apply("and", warp, -warps), build.apply("remainder", thread, warps))
        pointer = build.pure("offset", "pointer", 1, room, other, detail=value.dtype)
        results[place] = within_warp(build, op, build.here("load", pointer, dtype=value.dtype, detail=Access()), warps)
    return results
