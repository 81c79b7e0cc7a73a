"""Brings a kernel into the part of the IR that the language can spell, with one name for all versions of an array.

    y[i + 1] = x[i] where i in 0:K              y[i] = x[i - 1] where i in 1:K + 1
    y[at[i]] = old[i]                           for i: y[at[i]] = old[i]

A loop's test becomes one expression, and no exit is an entry, since the carries are assigned one after another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.batch import is_batch_loop
from tkc.ir.footprints import in_order, stride_along
from tkc.ir.formulas import ELLIPSIS
from tkc.ir.nodes import Array, Define, Expr, For, Kernel, Loop, Read, Reduce, Statement, Step, Update, leaves
from tkc.ir.overwrites import Overwriter, last_versions
from tkc.ir.scopes import Names, unshadowed
from tkc.ir.walk import (
    expressions,
    map_expressions,
    map_statements,
    nodes,
    reachable,
    replaced,
    rewrite,
    substitute,
    with_children,
)


def as_writable(kernel: Kernel) -> Kernel:
    names = Names(kernel)
    steps = list(Overwriter(names, trusts_proofs=False).block(kernel.statements, kernel.results))
    return replace(kernel, statements=map_statements(_spelled(steps, names, last_versions(steps)), _with_ellipsis))


def _with_ellipsis(statement: Statement) -> Statement:
    """One index over the batch at a time is written `...`. Any other is a plain one, with `flat` in subscripts."""
    if not isinstance(statement, Update):
        if not statement.array.is_batched or statement.indices[0] in dict(getattr(statement, "order", ())):
            return replace(statement, value=_reduced_over_ellipsis(statement.value))
        value = substitute(statement.value, {statement.indices[0]: ELLIPSIS})
        return replace(statement, indices=(ELLIPSIS, *statement.indices[1:]), value=value)
    reads = (node for node in nodes(*expressions(statement)) if isinstance(node, Read))
    indices = [loop.index for loop in statement.loops if is_batch_loop(loop)]
    accesses: list[Update | Read] = [statement, *reads]
    written = (one.subscripts[0] for one in accesses if one.array.is_batched)
    if not (index := next((index for one in written for index in indices if one is index), None)):
        return map_expressions(statement, _reduced_over_ellipsis)
    loops = tuple(replace(loop, index=ELLIPSIS) if loop.index is index else loop for loop in statement.loops)
    return map_expressions(replace(statement, loops=loops), lambda root: substitute(root, {index: ELLIPSIS}))


def _reduced_over_ellipsis(root: Expr) -> Expr:
    def is_over_batch(node: Expr) -> bool:
        return isinstance(node, Reduce) and any(map(is_batch_loop, node.loops))

    def renamed(node: Expr) -> Expr:
        assert isinstance(node, Reduce)
        index = next(loop.index for loop in node.loops if is_batch_loop(loop))
        loops = tuple(replace(loop, index=ELLIPSIS) if loop.index is index else loop for loop in node.loops)
        return with_children(replace(node, loops=loops), [substitute(one, {index: ELLIPSIS}) for one in node.children])

    outermost = list(
        filter(is_over_batch, reachable([root], lambda node: () if is_over_batch(node) else node.children))
    )
    inner = {node for outer in outermost for node in nodes(*outer.children)}
    return replaced(root, {node: renamed(node) for node in outermost if node not in inner}) if outermost else root


def _spelled(steps: Sequence[Step], names: Names, last: dict[Array, Array]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, For):
            body, carries = list(_spelled(step.body, names, last)), []
            states = {last[carry.entry] for carry in step.carries}
            for carry in step.carries:
                if last.get(carry.exit, carry.exit) in states - {last[carry.entry]}:
                    body.append(copy := names.copy(names.like(carry.final, f"{carry.final.name}_next"), carry.exit))
                    carry = replace(carry, exit=copy.array)
                carries.append(carry)
            yield replace(step, carries=tuple(carries), body=tuple(body), test=_as_one(step.test))
        elif isinstance(step, Update) and step.op == "set":
            yield in_order(_with_plain_subscripts(step), names)
        else:
            yield step


def _with_plain_subscripts(update: Update) -> Update:
    for axis in range(len(update.subscripts)):
        subscript = update.subscripts[axis]
        for index in subscript.free:
            is_alone = sum(index in other.free for other in update.subscripts) == 1
            if subscript is index or not is_alone or stride_along(subscript, index) != 1:
                continue
            shift = simplify_int(build.sub(subscript, index))
            at = {index: simplify_int(build.sub(index, shift))}
            moved = map_expressions(update, lambda root: substitute(root, at))  # noqa: B023
            assert isinstance(moved, Update)
            loops = tuple(
                Loop(index, *(simplify_int(build.add(end, shift)) for end in (loop.start, loop.stop)))
                if loop.index is index
                else loop
                for loop in moved.loops
            )
            update = replace(
                moved, loops=loops, subscripts=(*moved.subscripts[:axis], index, *moved.subscripts[axis + 1 :])
            )
    return update


def _as_one(test: Sequence[Step]) -> tuple[Step, ...]:
    """A test holds only definitions, of which the last is the condition."""
    definitions: dict[Array, Define] = {}

    def inlined(node: Expr) -> Expr:
        if not isinstance(node, Read) or not (source := definitions.get(node.array)):
            return node
        return substitute(source.value, dict(zip(source.indices, node.subscripts, strict=True)))

    for statement in leaves(test):
        assert isinstance(statement, Define)
        definitions[statement.array] = replace(statement, value=rewrite(statement.value, inlined))
    return tuple(map(unshadowed, list(definitions.values())[-1:]))
