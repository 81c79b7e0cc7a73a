"""Gives an innermost loop a second body without masks, for the iterations that lie away from the arrays' edges.

    load(x, i, mask)  ->  load(x, i) if all(mask) else load(x, i, mask)

Precondition: the mask follows from the position alone. The plain body runs only in the iterations where every such mask
holds in every lane.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..loops.builder import PREDICATES
from ..loops.instructions import Instruction

MASK_PLACES = {"load": 1, "store": 2}  # among the arguments
MASK_MOVES = ("and", "splat", "permute", "any")  # true wherever all their operands are
COUNTERS = ("loop", "block")
INDEX_OPERATIONS = (*PREDICATES, *MASK_MOVES, "const", "parameter", "iota", "cast", "add", "sub", "mul", "min", "max")


def with_interiors_unmasked(body: Sequence[Instruction]) -> list[Instruction]:
    return [
        replace_body(each, with_interiors_unmasked(each.body) if has_loop(each.body) else in_two_versions(each))
        for each in body
    ]


def replace_body(header: Instruction, body: list[Instruction]) -> Instruction:
    """In place, since a loop is also its own counter."""
    header.body = body
    return header


def has_loop(body: Sequence[Instruction]) -> bool:
    return any(each.op == "loop" or has_loop(each.body) for each in body)


def ancestors(roots: Iterable[Instruction]) -> set[Instruction]:
    """The roots and what they are computed from, as far as the counters."""
    found, pending = set(), list(roots)
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += each.args if each.op not in (*COUNTERS, "quotient", "remainder") else ()
    return found


def edge_tests(mask: Instruction, own: set[Instruction]) -> Iterator[Instruction]:
    """The parts of a mask that follow from the position alone, and so hold for long runs of iterations."""
    if mask in own and mask.op in MASK_MOVES:
        for part in mask.args:
            yield from edge_tests(part, own)
        return
    operations = {each.op for each in ancestors([mask])}
    others = operations.difference(INDEX_OPERATIONS)
    if others and others <= {*COUNTERS, "quotient", "remainder"} and "eq" not in operations:
        yield mask


def in_two_versions(loop: Instruction) -> list[Instruction]:
    own = set(loop.body)
    masks = [mask for each in loop.body if each.op in MASK_PLACES for mask in each.args[MASK_PLACES[each.op] :]]
    masks += [each.args[0] for each in loop.body if each.op == "select" and "float" in each.dtype]
    tests = list(dict.fromkeys(test for mask in masks for test in edge_tests(mask, own)))
    needed = ancestors(tests) & own
    if loop.op != "loop" or not tests or any(each.op in ("quotient", "remainder") for each in needed):
        return loop.body
    body, rest = [each for each in loop.body if each in needed], [each for each in loop.body if each not in needed]

    def added(op: str, lanes: int, *args: Instruction) -> Instruction:
        body.append(Instruction(op, "bool", lanes, args))
        return body[-1]

    joined: dict[int, Instruction] = {}
    for test in sorted(tests, key=lambda test: test.depth):
        joined[test.lanes] = added("and", test.lanes, joined[test.lanes], test) if test.lanes in joined else test
    at_edge, *others = [added("any", 1, added("not", lanes, test)) for lanes, test in joined.items()]
    for other in others:
        at_edge = added("or", 1, at_edge, other)
    inside = added("not", 1, at_edge)
    plain = unmasked(rest, set(tests), {})
    return [*body, Instruction("if", args=(inside,), body=plain), Instruction("if", args=(at_edge,), body=rest)]


def unmasked(
    body: Sequence[Instruction], true: set[Instruction], copies: dict[Instruction, Instruction]
) -> list[Instruction]:
    """A copy for where the masks in `true` hold in every lane."""
    result = []
    for each in body:
        args = [copies.get(arg, arg) for arg in each.args]
        open_args = [arg for arg in args if arg not in true]
        if (each.op == "and" and len(open_args) == 1) or (each.op == "select" and args[0] in true):
            copies[each] = open_args[0] if each.op == "and" else args[1]
            continue
        if each.op in MASK_PLACES and args[-1] in true:
            args = args[: MASK_PLACES[each.op]]
        copies[each] = replace(each, args=tuple(args), body=unmasked(each.body, true, copies))
        if each.op in MASK_MOVES and not open_args:
            true.add(copies[each])
        result.append(copies[each])
    return result
