"""Finds the sizes along which a call can be split into shards, and how the shards' results merge.

    y[i] = tanh(sum[j](a[i, j]))    over M:   partial[i] = sum[j](a[i, j])    in each shard, and merged by sum
                                    after M:  y[i] = tanh(partial[i])

Precondition: the size is used only as the whole range of one loop at a time, whose index is used only as the subscript
of axes of that size. Merging then only reorders a sum, and keeps the argmin of a `min` or `max`. A `logsumexp` is
merged, and passed on, as its shift and its rest, since a shard's rounded value would lose the number of its terms.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tkc.ir import build
from tkc.ir.nodes import (
    BATCH,
    Apply,
    Array,
    Const,
    Define,
    Expr,
    Index,
    Kernel,
    Loop,
    Parameter,
    Read,
    Reduce,
    Size,
    SizeSource,
    Statement,
    Update,
    bounds_of,
    leaves,
)
from tkc.ir.scopes import Names
from tkc.ir.types import BOOL, C64, C128, COMPLEX, F32, F64, INT, REAL
from tkc.ir.walk import (
    arrays_in,
    expressions,
    fresh_name,
    inputs_of,
    loops_of,
    nodes,
    reachable,
    replaced,
    without_dead_statements,
)
from tkc.prepare.logsumexp import StoredParts, split_logsumexps, stored_parts

_MERGEABLE = ("sum", "min", "max", "logsumexp")
_STATE_TYPES = (REAL, F32, F64, COMPLEX, C64, C128)  # those that an argument can be declared with


class Stage(NamedTuple):
    kernel: Kernel
    shardings: list[Sharding]


@dataclass(frozen=True)
class Sharding:
    """`axes` has the arguments and results that are split. The other results merge, by the reducer in `merges`.
    A result that merges as `logsumexp` is a rest, and the one before it, which merges as `shift`, is its shift.

    Where work follows the reducers, `stages` has a kernel for their states and one for that work.
    """

    size: str
    axes: Mapping[str, int]
    merges: Mapping[str, str]
    stages: tuple[Stage, ...] = ()


def find_shardings(kernel: Kernel) -> list[Sharding]:
    saturates = any(
        result.type == INT and dict(kernel.result_types).get(result.name, "").startswith("like(")
        for result in kernel.results
    )
    if kernel.states or saturates:  # a call with a loop is not split, and only the runtime knows where `like` saturates
        return []
    found = (_plain_sharding(kernel, size) or _staged_sharding(kernel, size) for size in _free_sizes(kernel))
    return [sharding for sharding in found if sharding]


def _free_sizes(kernel: Kernel) -> list[Size]:
    """The sizes that an axis binds and no requirement tests."""
    required = _sizes_in(requirement.condition for requirement in kernel.requirements)
    return [size for size in dict.fromkeys(Size(source.name) for source in kernel.sizes) if size not in required]


def _plain_sharding(kernel: Kernel, size: Size) -> Sharding | None:
    """A direct sharding whose results merge as they are."""
    sharding = _direct_sharding(kernel, size)
    return sharding if sharding and "logsumexp" not in sharding.merges.values() else None


def masked(kernel: Kernel, shardings: Iterable[Sharding]) -> Kernel | None:
    """The kernel with a further argument for each result that merges by min or max: the entries that a shard gives.

    A cotangent of zero would not do for the others, since any other term adds nothing even where it is infinite.
    """
    extrema = {name for sharding in shardings for name, op in sharding.merges.items() if op in ("min", "max")}
    taken = kernel.names
    masks = {}
    for result in (result for result in kernel.results if result.name in extrema):
        masks[result] = Array(fresh_name("mask", taken), BOOL, result.shape)
        taken.add(masks[result].name)

    def mask(statement: Statement) -> Statement:
        if statement.array not in masks:
            return statement
        if isinstance(statement, Update):
            mask_at = Read(masks[statement.array], statement.subscripts, statement.checked)
            return replace(statement, condition=build.all_of([statement.condition, mask_at]))
        root = statement.value
        assert isinstance(root, Reduce)
        mask_at = Read(masks[statement.array], statement.indices)
        return replace(statement, value=replace(root, condition=build.all_of([mask_at, root.condition])))

    if not masks:
        return None
    parameters = (*kernel.parameters, *map(Parameter, masks.values()))
    statements = tuple(map(mask, leaves(kernel.statements)))
    return replace(kernel, name=f"{kernel.name}_masked", doc="", parameters=parameters, statements=statements)


def _sizes_in(values: Iterable[Expr]) -> list[Size]:
    return [node for node in nodes(*values) if isinstance(node, Size)]


def _axes(arrays: Iterable[Array], size: Size) -> dict[str, int]:
    return {array.name: array.shape.index(size) for array in arrays if size in array.shape}


def _spans(loop: Loop, size: Size) -> bool:
    return loop.start is build.ZERO and loop.stop is size


def _is_local(values: Iterable[Expr], size: Size, index: Index | None) -> bool:
    """Whether `index` is the subscript of every axis of that size, and neither is used in any other way."""

    def other_uses(node: Expr) -> Sequence[Expr]:
        if not isinstance(node, Read) or size not in node.array.shape:
            return node.children
        axis = node.array.shape.index(size)
        # Another subscript on that axis is as bad as a use of the size itself.
        return (*node.subscripts[:axis], *node.subscripts[axis + 1 :]) if node.subscripts[axis] is index else (size,)

    return not any(node is size or node is index for node in reachable(values, other_uses))


def _is_local_under(loops: Iterable[Loop], values: Iterable[Expr], size: Size) -> bool:
    """As `_is_local`, for the one of `loops` that spans the size."""
    loops = list(loops)
    own = next((loop for loop in loops if _spans(loop, size)), None)
    bounds = bounds_of(loop for loop in loops if loop is not own)
    return _is_local([*values, *bounds], size, own.index if own else None)


def _merges(op: str, loops: tuple[Loop, ...], size: Size) -> bool:
    """Ties go to the first term in row-major order, which is in the first shard only for the outermost loop."""
    return op in _MERGEABLE and any(_spans(loop, size) for loop in (loops if op == "sum" else loops[:1]))


def _direct_sharding(kernel: Kernel, size: Size) -> Sharding | None:
    """A sharding whose shards are calls of the kernel itself: no statement reads what needs a merge."""
    for array in kernel.arrays:
        if array.shape.count(size) > 1 or size in _sizes_in(extent for extent in array.shape if extent is not size):
            return None
    fills = {one.array: one.value for one in kernel.statements if isinstance(one, Define)}
    merges: dict[str, str] = {}
    for statement in leaves(kernel.statements):
        if any(array.name in merges for array in inputs_of(statement)):
            return None
        loops, op = loops_of(statement), None
        if isinstance(statement, Update):
            values = [statement.value, statement.condition, Read(statement.array, statement.subscripts)]
            if size not in statement.array.shape and _merges(statement.op, loops, size):
                op, fill = statement.op, fills.get(statement.previous)
                if not isinstance(fill, Const) or (op == "sum" and fill.value != 0):  # every shard starts from it
                    return None
        else:
            values = [root := statement.value]
            if isinstance(statement, Define) and isinstance(root, Reduce) and _merges(root.op, root.loops, size):
                if root.rank is not None:
                    return None
                op, loops, values = root.op, (*root.loops, *loops), [root.body, root.condition]
        spanning = sum(_spans(loop, size) for loop in loops)
        is_merged, is_split = op is not None, size in statement.array.shape
        if (is_merged and is_split) or spanning != (1 if is_merged or is_split else 0):
            return None
        if not _is_local_under(loops, values, size):
            return None
        if op:
            merges[statement.array.name] = op
    if any(size not in result.shape and result.name not in merges for result in kernel.results):
        return None
    merges = {result.name: merges[result.name] for result in kernel.results if result.name in merges}
    return Sharding(size.name, _axes([*kernel.arguments, *kernel.results], size), merges)


def _exposed_reducers(value: Expr) -> Iterator[Reduce]:
    """The reducers that no condition and no other reducer encloses."""
    parts = reachable([value], lambda node: node.args if isinstance(node, Apply) else ())
    return (node for node in parts if isinstance(node, Reduce))


def _states_and_rest(kernel: Kernel, size: Size) -> tuple[list[Define], list[Statement]]:
    """The first reducers over the size as definitions, and the kernel's statements with reads in their place."""
    taken = kernel.names
    states: list[Define] = []
    rest: list[Statement] = []
    after: set[Array] = set()  # what follows a merge
    for statement in leaves(kernel.statements):
        reads: dict[Expr, Expr] = {}
        for node in _exposed_reducers(statement.value) if isinstance(statement, Define) else ():
            is_mean = node.op == "mean" and len(node.loops) == 1 and node.condition is build.TRUE
            partial = replace(node, op="sum") if is_mean else node
            free = [loop for loop in loops_of(statement) if loop.index in node.free]
            state = Array(fresh_name("partial", taken), node.type, tuple(loop.stop for loop in free))
            if (
                _merges(partial.op, node.loops, size)
                and node.type in _STATE_TYPES
                and after.isdisjoint(arrays_in(node))
                and any(_fits_in(state, array) for array in (*kernel.arguments, *kernel.results))
            ):
                taken.add(state.name)
                states.append(Define(state, tuple(loop.index for loop in free), partial))
                read = Read(state, states[-1].indices)
                reads[node] = build.apply("div", read, size) if is_mean else read
        if reads and isinstance(statement, Define):
            statement = replace(statement, value=replaced(statement.value, reads))
        if reads or not after.isdisjoint(inputs_of(statement)):
            after.add(statement.array)
        rest.append(statement)
    return states, rest


def _staged_sharding(kernel: Kernel, size: Size) -> Sharding | None:
    """Moves the first reducers over the size into a kernel of their own, whose results the rest takes as arguments."""
    arguments, (states, rest) = list(kernel.arguments), _states_and_rest(kernel, size)
    if not states:
        return None
    names = Names(replace(kernel, statements=(*kernel.statements, *states)))
    parts = {
        state.array: stored_parts(state, names)
        for state in states
        if isinstance(state.value, Reduce) and state.value.op == "logsumexp"
    }
    results = tuple(state.array for state in states)
    label, own = "batch" if size is BATCH else size.name, {one.array: one for one in kernel.parameters}
    over = _stage(f"{kernel.name}_over_{label}", arguments, [*leaves(kernel.statements), *states], results, own)
    before = _in_parts(over, parts)
    given = [*arguments, *before.kernel.results]
    if parts:
        whole = replace(kernel, parameters=tuple(map(Parameter, [*given, *parts])), statements=tuple(rest))
        rest = leaves(split_logsumexps(whole, parts).statements)
    later = _stage(f"{kernel.name}_after_{label}", given, rest, kernel.results, own)
    if any(array.name == BATCH.name for array in (*over.arguments, *later.arguments)):  # no array tells its shape
        return None
    after = Stage(later, [sharding for other in _free_sizes(later) if (sharding := _plain_sharding(later, other))])
    used = {*over.arguments, *later.arguments}
    if any(array.type.is_float and array not in used for array in arguments):  # no stage would give its gradient
        return None
    still_sharded = size in _sizes_in(extent for array in later.arrays for extent in array.shape)
    if not all(
        any(sharding.size == size.name for sharding in stage.shardings)
        for stage in ((before, after) if still_sharded else (before,))
    ):
        return None
    return Sharding(size.name, _axes(arguments, size), {}, (before, after))


def _in_parts(kernel: Kernel, parts: Mapping[Array, StoredParts]) -> Stage:
    """The kernel and its direct shardings, with a shift and a rest in place of each of those results."""
    results = tuple(one for result in kernel.results for one in (parts[result][:2] if result in parts else [result]))
    shardings = []
    for sharding in filter(None, (_direct_sharding(kernel, size) for size in _free_sizes(kernel))):
        axes, merges = dict(sharding.axes), dict(sharding.merges)
        for whole, (shift, rest, _) in parts.items():
            if merges.pop(whole.name, None):
                merges |= {shift.name: "shift", rest.name: "logsumexp"}
            else:
                axes |= dict.fromkeys((shift.name, rest.name), axes.pop(whole.name))
        shardings.append(Sharding(sharding.size, axes, merges))
    split = split_logsumexps(replace(kernel, results=results), parts) if parts else kernel
    return Stage(without_dead_statements(split), shardings)


def _fits_in(state: Array, array: Array) -> bool:
    """A state is stored, so it must be no larger than something that the caller holds."""
    return all(state.shape.count(extent) <= array.shape.count(extent) for extent in state.shape)


def _stage(
    name: str,
    arguments: list[Array],
    statements: list[Statement],
    results: tuple[Array, ...],
    own: Mapping[Array, Parameter],
) -> Kernel:
    """A kernel of what `results` need. The sizes that none of its axes gives become `int` arguments."""
    kernel = without_dead_statements(Kernel(name, "", (), (), (), tuple(statements), results))
    read = {array for statement in kernel.statements for array in inputs_of(statement)}
    arguments = [array for array in arguments if array in read]
    sources = {
        extent: SizeSource(extent.name, array.name, axis)
        for array in reversed(arguments)
        for axis, extent in enumerate(array.shape)
        if isinstance(extent, Size) and (array not in own or own[array].default is None)
    }
    values = [extent for array in arguments for extent in array.shape]
    values += (value for one in leaves(kernel.statements) for value in (*one.array.shape, *expressions(one)))
    arguments += [Array(size.name, INT, ()) for size in _sizes_in(values) if size not in sources]
    parameters = tuple(own.get(array) or Parameter(array) for array in arguments)
    return replace(kernel, parameters=parameters, sizes=tuple(sources.values()))


def has_terms(kernel: Kernel, shardings: Iterable[Sharding]) -> Kernel | None:
    """Tells a shard of a `min` or `max` that has no terms from one whose best term is infinite.

    The kernel has the results that a filter or an inner range may leave without terms, with 0 for every term.
    An update needs none: its existing value wins a tie, and every shard starts from that.
    """
    extrema = {name for sharding in shardings for name, op in sharding.merges.items() if op in ("min", "max")}

    def counted(statement: Statement) -> Statement:
        if isinstance(statement, Define) and statement.array.name in extrema and statement.array.type.is_float:
            assert isinstance(root := statement.value, Reduce)
            if root.condition is not build.TRUE or len(root.loops) > 1:
                results.append(statement.array)
                return replace(statement, value=replace(root, body=build.const(0, root.type)))
        return statement

    results: list[Array] = []
    statements = tuple(map(counted, leaves(kernel.statements)))
    counting = replace(kernel, name=f"{kernel.name}_has_terms", doc="", statements=statements, results=tuple(results))
    return without_dead_statements(counting) if results else None
