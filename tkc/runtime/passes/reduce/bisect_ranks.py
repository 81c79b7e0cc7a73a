"""Finds one high rank, such as a median, by counting: each pass over the terms settles two bits of the answer.

    min[j](t[j], rank=r)  ->  the largest v for which sum[j](t[j] < v) <= r

It takes a fixed number of passes and no memory for the terms. Among terms equal to `v`, the same search runs over their
positions, but only under a flag that such a tie sets.

Precondition: the terms and the rank read nothing that the nest writes, their free axes are bounded, and each pass gives
a term the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from ...graph.arithmetic import compute, conjoin, convert, identity_of
from ...graph.build import binder, set_flag_node
from ...graph.nodes import (
    INT_HIGH,
    INT_LOW,
    TRUE,
    ZERO,
    BinderInfo,
    Buffer,
    Nest,
    Node,
    constant,
    in_order,
    new_node,
)
from ...graph.rewrite import substituted, with_detail
from ...schedule.schedule import ceil_div
from ...schedule.steps import ScratchArray, StepList

BITS_A_PASS = 2
KEY_BITS = {"float32": 32, "float64": 64, "int64": 64}
KEY_OF_INFINITY = {"float32": 0xFF << 23, "float64": 0x7FF << 52}
ANY_INTEGER = new_node("absent", (), "int64")  # gives a scratch array its dtype


def passes_to_bisect(dtype: str) -> int:
    return KEY_BITS[dtype] // BITS_A_PASS


def number_of(key: Node, dtype: str) -> Node:
    """Keys are in the order of the numbers. That of a float is its sign and its magnitude's bits."""
    if dtype == "int64":
        return key
    bits = compute("select", compute("lt", key, 0), compute("sub", -(1 << KEY_BITS[dtype] - 1), key), key)
    return new_node("from_bits", (bits,), dtype)


class Bisection:
    """The searches of all the lists, one for each point of the axes that the terms or the rank depend on."""

    def __init__(self, steps: StepList, name: str, winner: Node, rank: Node) -> None:
        self.steps, self.name, self.winner, self.rank = steps, name, winner, rank
        self.axes = in_order(winner.free | rank.free)
        self.term = winner.term
        if winner.op == "argmax":
            self.term = compute("sub", -1, self.term) if self.term.dtype == "int64" else compute("neg", self.term)

    def run(self, effects: Sequence[Node]) -> None:
        fresh = {axis: axis.twin() for axis in self.axes}
        self.steps.add(Nest(self.name, tuple(fresh.values()), substituted(effects, fresh)))

    def scratch(self, like: Node = ANY_INTEGER) -> ScratchArray:
        return ScratchArray(self.name, like, self.axes)

    def stored(self, *values: Node) -> list[Node]:
        arrays = [self.scratch(value) for value in values]
        self.run([array.store(value) for array, value in zip(arrays, values, strict=True)])
        return [array.load() for array in arrays]

    def over_terms(self, op: str, value: Node, condition: Node = TRUE, position: Node = ZERO) -> Node:
        winner = self.winner
        return binder(op, BinderInfo(winner.axes), value, position, conjoin(winner.mask, condition), winner.counts)

    def count(self, condition: Node) -> Node:
        return self.over_terms("sum", convert(condition, "int64"))

    def search(self, key: ScratchArray, bits: int, lowest: int, term: Node, among: Node, rank: Node) -> None:
        """Leaves in `key` the last of 2**bits from `lowest` that no more than `rank` of those terms lie below."""
        passes = ceil_div(bits, BITS_A_PASS)
        self.run([key.store(constant(lowest))])
        with self.steps.repeated(passes, f"{BITS_A_PASS} bits of a rank") as number:
            step = compute("shl", 1, compute("mul", compute("sub", passes - 1, number), BITS_A_PASS))
            trials = [compute("add", key.load(), compute("mul", step, digit)) for digit in range(1, 1 << BITS_A_PASS)]
            below = (conjoin(among, compute("lt", term, number_of(trial, term.dtype))) for trial in trials)
            best = own = with_detail(key.load(), volatile=True)
            for digit, count in enumerate(self.stored(*map(self.count, below)), 1):
                trial = compute("add", own, compute("mul", step, digit))
                # The keys beyond that of infinity are NaNs, which nothing lies below.
                is_number = compute("le", trial, KEY_OF_INFINITY.get(term.dtype, INT_HIGH))
                best = compute("select", conjoin(is_number, compute("le", count, rank)), trial, best)
            self.run([key.store(best)])

    def value_and_position(self, needs_position: bool, gate: Buffer | None) -> tuple[Node, Node]:
        """Loads of them. With a `gate`, they hold anything unless that flag is set."""
        steps, term, rank, position = self.steps, self.term, self.rank, self.winner.position
        key, place, bits = self.scratch(), self.scratch(), KEY_BITS[term.dtype]
        is_tied = steps.new_flag(f"{self.name}_is_tied")
        with steps.only_if(gate) if gate else nullcontext():
            self.search(key, bits, INT_LOW >> 64 - bits, term, TRUE, rank)
            found = number_of(key.load(), term.dtype)
            is_equal, none = compute("eq", term, found), identity_of("min", "int64")
            below, first, first_nan = self.stored(
                self.count(compute("lt", term, found)),
                self.over_terms("min", position, is_equal),
                none if term.dtype == "int64" else self.over_terms("min", position, compute("ne", term, term)),
            )
            # Equal terms differ only in their positions, and zeros in their signs.
            matters = TRUE if needs_position else compute("eq", found, constant(0, term.dtype))
            self.run([place.store(first), set_flag_node(is_tied, conjoin(matters, compute("lt", below, rank)))])
        with steps.only_if(is_tied):
            bits = min(max(position.high + 1, 1).bit_length(), 62)
            self.search(place, bits, 0, position, is_equal, compute("sub", rank, below))
        with steps.only_if(gate) if gate else nullcontext():
            chosen = compute("select", compute("ge", rank, 0), place.load(), none)
            is_chosen = compute("eq", position, compute("select", compute("lt", first_nan, none), first_nan, chosen))
            value, where = self.stored(
                self.over_terms(self.winner.op.removeprefix("arg"), self.winner.term, is_chosen),
                self.over_terms("max", position, is_chosen),
            )
        return value, compute("min", compute("max", where, -1), position.high)
