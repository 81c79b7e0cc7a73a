"""Joins the loop nests of definitions that read each other's rows, or share a reducer or a stream of data.

    for r: m[r] = max[n](x[r, n])               for r:
    for r, n: y[r, n] = x[r, n] - m[r]              m[r] = max[n](x[r, n])
                                                    for n: y[r, n] = x[r, n] - m[r]

Precondition: a definition joins a nest that comes no earlier than its inputs, and reads that nest's arrays only at the
entries that the same iteration writes. No arithmetic changes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from tkc.ir.canonical import LoopNames
from tkc.ir.nodes import Array, Define, Expr, Index, Read, Reduce, Statement, leaves
from tkc.ir.walk import fresh_name, inputs_of, loops_of, nodes
from tkc.parallel.loops import common_indices, nest_of
from tkc.parallel.program import LoopNest, Nests, Program, Repetition, statements_of
from tkc.prepare.hoist import extremum_of

_MOST_FUSED = 12  # statements in a nest
_LOOK_BACK = 8  # nests


def fuse(program: Program) -> Program:
    return replace(
        program, forward=tuple(_between_loops(program.forward)), backward=tuple(_between_loops(program.backward))
    )


def _between_loops(nests: Nests) -> Iterator[LoopNest | Repetition]:
    for is_loop, run in groupby(nests, key=lambda nest: isinstance(nest, Repetition)):
        if is_loop:
            yield from (nest.map_blocks(_between_loops) for nest in run if isinstance(nest, Repetition))
        else:
            yield from _fused(leaves(statements_of(run)))


def _fused(statements: Sequence[Statement]) -> tuple[LoopNest, ...]:
    groups: list[list[Statement]] = []
    home: dict[Array, int] = {}
    for statement in statements:
        earliest = max((home[array] for array in inputs_of(statement) if array in home), default=0)
        places = list(reversed(range(max(earliest, len(groups) - _LOOK_BACK), len(groups))))
        if earliest in places[1:] and _repeats_reducer(groups[earliest], statement):
            places = [earliest]  # a later nest that only streams the same arrays would save less
        for place in places:
            if isinstance(statement, Define) and (joined := _joined(groups[place], statement)):
                groups[place].append(joined)
                break
        else:
            place = len(groups)
            groups.append([statement])
        home[statement.array] = place
    return tuple(map(nest_of, groups))


def _repeats_reducer(group: Sequence[Statement], statement: Statement) -> bool:
    """Whether it may join the group and then needs a reducer that the group computes, as a logsumexp's sum does."""
    if not isinstance(statement, Define) or not (joined := _joined(group, statement)):
        return False
    loop_names = LoopNames(loop.index for member in (*group, joined) for loop in loops_of(member))
    *theirs, own = (loop_names.renamed(member.value, {}) for member in (*group, joined))
    return not {node for node in nodes(own) if isinstance(node, Reduce)}.isdisjoint(nodes(*theirs))


def _joined(group: Sequence[Statement], statement: Define) -> Define | None:
    """The statement in the group's indices, if it may join and gains from it."""
    members = [member for member in group if isinstance(member, Define)]
    if len(members) < len(group) or len(group) >= _MOST_FUSED or statement.is_blank or members[0].is_blank:
        return None
    extents = {loop.index: loop.stop for member in members for loop in loops_of(member)}
    sources = {member.array: member for member in members}
    reads = [node for node in nodes(statement.value) if isinstance(node, Read) and node.array in sources]
    if (names := _index_names(statement, reads, sources, extents)) is None:
        return None
    loop_names = LoopNames([*extents, *names.values()])
    known = [loop_names.renamed(member.value, {}) for member in members]
    joined = Define(
        statement.array, tuple(names[index] for index in statement.indices), loop_names.renamed(statement.value, names)
    )
    if not _is_legal([*members, joined]):
        return None
    return joined if reads or _shares_work(joined, members, known) else None


def _index_names(
    statement: Define, reads: Sequence[Read], sources: Mapping[Array, Define], extents: Mapping[Index, Expr]
) -> dict[Index, Index] | None:
    """For each of its indices, the group's or a new one, such that it reads `sources` just where they are written."""
    names: dict[Index, Index] = {}
    for read in reads:
        for subscript, index in zip(read.subscripts, sources[read.array].indices, strict=True):
            if not isinstance(subscript, Index) or subscript not in statement.indices:
                return None
            if names.setdefault(subscript, index) != index:
                return None
    loops = loops_of(statement)
    for loop in loops:
        if loop.index not in names:
            is_shared = extents.get(loop.index) is loop.stop and loop.index not in names.values()
            taken = {index.name for index in (*extents, *names.values())}
            names[loop.index] = loop.index if is_shared else Index(fresh_name(loop.index.name, taken))
    are_distinct = len(set(names.values())) == len(names)
    extents_agree = all(extents.get(names[loop.index], loop.stop) is loop.stop for loop in loops)
    return names if are_distinct and extents_agree else None


def _is_legal(members: Sequence[Define]) -> bool:
    common, indices = common_indices(members), {member.array: set(member.indices) for member in members}
    if not common and any(indices.values()):
        return False
    return all(
        indices[array] in (common, indices[member.array])
        for member in members
        for array in inputs_of(member)
        if array in indices
    )


def _shares_work(statement: Define, members: Sequence[Define], values: Sequence[Expr]) -> bool:
    """Whether the statement needs a reducer, or streams an array, that the others do too."""
    common = common_indices([*members, statement])
    order = [index for index in statement.indices if index in common]
    if any([index for index in member.indices if index in common] != order for member in members):
        return False
    same_loops = all(set(member.indices) == set(statement.indices) for member in members)
    same_loops = same_loops or (set(statement.indices) == common and isinstance(statement.value, Reduce))
    theirs = set(map(_work_of, nodes(*values)))
    for node in map(_work_of, nodes(statement.value)):
        is_costly = isinstance(node, Reduce) or (same_loops and isinstance(node, Read) and bool(node.free))
        if is_costly and node in theirs and common <= node.free:
            return True
    return False


def _work_of(node: Expr) -> Expr:
    return extremum_of(node) if isinstance(node, Reduce) else node
