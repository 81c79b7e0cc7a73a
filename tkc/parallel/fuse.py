"""Groups statements into loop nests, and says which loops of each are parallel.

    for r: m[r] = max[n](x[r, n])               for r:
    for r, n: y[r, n] = x[r, n] - m[r]              m[r] = max[n](x[r, n])
                                                    for n: y[r, n] = x[r, n] - m[r]

Preconditions: a definition joins a nest that comes no earlier than its inputs, and reads that nest's arrays only at the
entries that the same iteration writes. No arithmetic changes, except that a sum which is not `ordered` may run
backwards, and that an update's loops which neither move its destination nor occur in its filter become a reducer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.canonical import LoopNames
from tkc.ir.nodes import Array, Define, Expr, Index, Loop, Read, Reduce, Scan, Statement, Update
from tkc.ir.scopes import bounds_read_data, is_entered, is_rectangular, length, outer_indices
from tkc.ir.walk import expressions, fresh_name, inputs_of, loops_of, map_expressions, nodes, rewrite, substitute
from tkc.prepare.hoist import value_of_winner

_MOST_FUSED = 12  # statements in a nest
_LOOK_BACK = 8  # nests


@dataclass(frozen=True)
class LoopNest:
    """Each iteration of `parallel` writes its own elements, and reads none that another writes.

    Several statements are all definitions. Each has the indices of `parallel` and may have more of its
    own, and reads an earlier one only at that one's indices.
    """

    parallel: tuple[Loop, ...]
    statements: tuple[Statement, ...]


def fuse(statements: Sequence[Statement]) -> list[LoopNest]:
    groups: list[list[Statement]] = []
    home: dict[Array, int] = {}
    for statement in statements:
        earliest = max((home[array] for array in inputs_of(statement) if array in home), default=0)
        for place in reversed(range(max(earliest, len(groups) - _LOOK_BACK), len(groups))):
            if isinstance(statement, Define) and (joined := _joined(groups[place], statement)):
                groups[place].append(joined)
                break
        else:
            place = len(groups)
            groups.append([statement])
        home[statement.array] = place
    return [_nest(group) for group in groups]


def _joined(group: Sequence[Statement], statement: Define) -> Define | None:
    """The statement in the group's indices, if it may join and gains from it."""
    members = [member for member in group if isinstance(member, Define)]
    if len(members) < len(group) or len(group) >= _MOST_FUSED:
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


def _common_indices(members: Sequence[Define]) -> set[Index]:
    return set(members[0].indices).intersection(*(member.indices for member in members))


def _is_legal(members: Sequence[Define]) -> bool:
    common, indices = _common_indices(members), {member.array: set(member.indices) for member in members}
    if not common and any(indices.values()):
        return False
    return all(
        indices[array] in (common, indices[member.array])
        for member in members
        for array in inputs_of(member)
        if array in indices
    )


def _shares_work(statement: Define, members: Sequence[Define], values: Sequence[Expr]) -> bool:
    """Whether it needs a reducer, or streams an array, that the others do too."""
    common = _common_indices([*members, statement])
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
    return value_of_winner(node) if isinstance(node, Reduce) else node


def _nest(group: Sequence[Statement]) -> LoopNest:
    first = group[0]
    if isinstance(first, Update):
        first = _with_idle_loops_summed(first)
        group = [first]
        parallel = [loop for loop in first.loops if loop.index in first.subscripts and is_rectangular(loop)]
    elif isinstance(first, Scan):
        parallel = [loop for loop in loops_of(first) if loop.index in set(_independent_indices(first))]
    else:
        common = _common_indices([member for member in group if isinstance(member, Define)])
        parallel = [loop for loop in loops_of(first) if loop.index in common]
    names = LoopNames(loop.index for statement in group for loop in loops_of(statement))

    def finished(root: Expr) -> Expr:
        return names.renamed(rewrite(root, _counted_from_the_end), {})

    return LoopNest(tuple(parallel), tuple(map_expressions(statement, finished) for statement in group))


def _counted_from_the_end(node: Expr) -> Expr:
    """A sum over `j:N` runs backwards from N, so that all rows meet the same terms at the same step."""
    if not isinstance(node, Reduce) or node.op != "sum" or node.ordered or len(node.loops) > 1:
        return node
    (loop,) = node.loops
    if not loop.start.free or loop.stop.free or bounds_read_data(loop):
        return node
    index = {loop.index: simplify_int(build.sub(build.sub(loop.stop, 1), loop.index))}
    body, condition = substitute(node.body, index), substitute(node.condition, index)
    return build.reduce("sum", [Loop(loop.index, build.ZERO, length(loop))], body, condition)


def _independent_indices(scan: Scan) -> Iterator[Index]:
    """Those along which the scan reads only its own sequence."""
    own = [node for node in nodes(*expressions(scan)) if isinstance(node, Read) and node.array == scan.array]
    for axis, index in enumerate(scan.indices):
        if index not in dict(scan.order) and all(read.subscripts[axis] is index for read in own):
            yield index


def _with_idle_loops_summed(update: Update) -> Update:
    """Loops that do not move the destination become a reducer, so that memory is updated once for all of them."""
    moving = frozenset().union(*(subscript.free for subscript in update.subscripts), *map(outer_indices, update.loops))
    idle = [loop for loop in update.loops if loop.index not in moving and is_rectangular(loop)]
    if not idle or any(loop.index in update.condition.free for loop in idle):
        return update
    return replace(
        update,
        loops=tuple(loop for loop in update.loops if loop not in idle),
        value=build.reduce(update.op, idle, update.value),
        condition=build.all_of([*map(is_entered, idle), update.condition]),
    )
