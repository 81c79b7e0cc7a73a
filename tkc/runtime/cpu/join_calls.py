"""Makes one wide call of a tile's independent calls of a function, so that their steps alternate.

    a = exp(x); store(a); b = exp(y); store(b)  ->  a, b = the halves of exp(x beside y); store(a); store(b)

This does for the calls alone what `widen_vectors.py` does for a whole nest, and so also serves gathers and short rows.

Precondition: what a later call needs moves ahead of the first, so it has no effect and reads only constant memory. A
lane's bits do not depend on the width of its vector.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..loops.instructions import Access, Instruction
from .widen_vectors import WIDEST_BYTES

SINGLE_STEPS = ("sqrt", "rsqrt", "floor", "ceil", "round", "copysign", "polygamma")  # the last has a constant operand
PINNED = ("loop", "if", "variable", "get", "set", "store", "update", "fetch_add", "scratch")
MOST_JOINED = 8


def with_calls_joined(body: Sequence[Instruction]) -> list[Instruction]:
    """The calls become shuffles in place, so that their users need not change."""
    for each in body:
        each.body = with_calls_joined(each.body)
    waiting, result = dict.fromkeys(body), list[Instruction]()
    calls = dict.fromkeys(one for one in body if one.op == "call" and one.lanes > 1 and one.detail not in SINGLE_STEPS)
    joined: dict[tuple[Instruction, ...], Instruction] = {}  # so that a sine and a cosine still share their operand
    for each in body:
        if each in waiting and each in calls and len(group := partners(each, calls, waiting)) > 1:
            needed = pending(group, waiting)
            moved = [one for one in waiting if one in needed]
            result += [*moved, *as_one_call(group, joined)]
            for one in (*moved, *group):
                del waiting[one]
        elif each in waiting:
            result.append(each)
            del waiting[each]
    return result


def pending(calls: Sequence[Instruction], waiting: Collection[Instruction]) -> set[Instruction]:
    """What the calls need that has not run yet."""
    found, stack = set(), [arg for call in calls for arg in call.args]
    while stack:
        if (each := stack.pop()) in waiting and each not in found:
            found.add(each)
            stack += each.args
    return found


def may_move(each: Instruction) -> bool:
    return (each.detail or Access()).constant if each.op == "load" else each.op not in PINNED


def partners(first: Instruction, calls: Collection[Instruction], waiting: Collection[Instruction]) -> list[Instruction]:
    """A power of two of calls that need neither one another nor any other call that is still to come."""
    group, most = [first], min(WIDEST_BYTES // (first.lanes * (4 if first.dtype == "float32" else 8)), MOST_JOINED)
    for call in calls:
        is_alike = (call.op, call.detail, call.dtype, call.lanes) == ("call", first.detail, first.dtype, first.lanes)
        if is_alike and call is not first and call in waiting and len(group) < most:
            group += [call] * all(may_move(one) and one not in calls for one in pending([call], waiting))
    return group[: 1 << len(group).bit_length() - 1]


def as_one_call(group: Sequence[Instruction], joined: dict[tuple[Instruction, ...], Instruction]) -> list[Instruction]:
    first, added = group[0], list[Instruction]()

    def side_by_side(parts: tuple[Instruction, ...]) -> Instruction:
        if len(parts) > 1 and parts not in joined:
            halves = side_by_side(parts[: len(parts) // 2]), side_by_side(parts[len(parts) // 2 :])
            lanes = first.lanes * len(parts)
            added.append(Instruction("permute", first.dtype, lanes, halves, tuple(range(lanes))))
            joined[parts] = added[-1]
        return joined.get(parts, parts[0])

    operands = tuple(map(side_by_side, zip(*(call.args for call in group), strict=True)))
    wide = Instruction("call", first.dtype, first.lanes * len(group), operands, first.detail)
    for start, call in zip(range(0, wide.lanes, first.lanes), group, strict=True):
        call.op, call.args, call.detail = "permute", (wide, wide), tuple(range(start, start + call.lanes))
    return [*added, wide, *group]
