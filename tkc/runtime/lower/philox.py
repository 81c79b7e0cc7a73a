"""Lowers Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011).

A word lies in the low half of an int64, whose high half may hold anything. One block gives four neighbours along the
last counter their words, so unrolled copies and SIMD lanes share it wherever they start at a multiple of 4.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..loops.builder import Builder, Linear, linear_of
from ..loops.instructions import Instruction

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS, WORDS, LOW_HALF = 10, 4, 2**32 - 1


def block_of(build: Builder, key: Instruction, counter: Sequence[Instruction]) -> list[Instruction]:
    apply, (a, b, c, d), keys = build.apply, counter, (key, build.apply("shr", key, 32))

    def mixed(product: Instruction, *others: Instruction) -> Instruction:
        """The terms that change least often come first, so that they meet outside the loops."""
        first, second, third = sorted((apply("shr", product, 32), *others), key=lambda term: (term.depth, term.lanes))
        return apply("xor", apply("xor", first, second), third)

    for number in range(ROUNDS):
        of_a, of_c = (
            apply("mul", apply("and", word, LOW_HALF), by) for word, by in zip((a, c), MULTIPLIERS, strict=True)
        )
        first, second = (apply("add", half, number * step) for half, step in zip(keys, KEY_STEPS, strict=True))
        a, b, c, d = mixed(of_c, b, first), of_c, mixed(of_a, d, second), of_a
    return [a, b, c, d]


def over_words(value: Linear) -> Linear | None:
    """`value // 4`, if only its constant leaves a remainder."""
    if any(coefficient % WORDS for _, coefficient in value.terms):
        return None
    return Linear(tuple((atom, coefficient // WORDS) for atom, coefficient in value.terms), value.constant // WORDS)


def lower_philox(build: Builder, operands: Sequence[Linear]) -> Instruction:
    *others, last = operands
    key, *counter = (build.integer(one, "int64") for one in others)

    def block(number: Linear) -> list[Instruction]:
        return block_of(build, key, [*counter, build.integer(number, "int64")])

    lanes = last.lanes
    first_lane = last.plus(linear_of(build.pure("iota", "int32", lanes)), -1) if lanes >= 2 * WORDS else last
    is_a_run = max(one.lanes for one in (*others, first_lane)) == 1 and not lanes % WORDS + last.constant % WORDS
    if number := over_words(last):
        word = block(number)[last.constant % WORDS]
    elif is_a_run and (number := over_words(first_lane)):
        count = lanes // WORDS
        a, b, c, d = block(number.plus(linear_of(build.pure("iota", "int32", count))))
        pairs = (
            build.pure("permute", "int64", 2 * count, *pair, detail=(*range(2 * count),)) for pair in ((a, b), (c, d))
        )
        places = tuple(lane % WORDS * count + lane // WORDS for lane in range(lanes))
        word = build.pure("permute", "int64", lanes, *pairs, detail=places)
    else:
        position = build.integer(last, "int64")
        a, b, c, d = block(linear_of(build.apply("shr", position, 2)))
        is_odd, is_late = (build.apply("ne", build.apply("and", position, bit), 0) for bit in (1, 2))
        word = build.select(is_late, build.select(is_odd, d, c), build.select(is_odd, b, a))
    return build.apply("and", word, LOW_HALF)
