"""Whether an expression may be computed outside the loops and conditions that it was written in."""

from __future__ import annotations

from tkc.ir import build
from tkc.ir.nodes import Apply, Expr, Index, Loop, Read, Reduce, Select
from tkc.ir.scopes import is_certain, outer_indices
from tkc.ir.walk import reads_data


def is_safe(root: Expr, enclosing: tuple[Loop, ...]) -> bool:
    """Whether every read is certain to be in range at every step of the `enclosing` loops."""
    pending: list[tuple[Expr, tuple[Loop, ...], tuple[Expr, ...]]] = [(root, enclosing, ())]
    seen = set()
    while pending:
        node, loops, facts = visit = pending.pop()
        if visit in seen or not reads_data(node):
            continue
        seen.add(visit)
        if isinstance(node, Select):
            pending.append((node.condition, loops, facts))
            pending.append((node.then, loops, facts + _facts(node.condition)))
            pending.append((node.otherwise, loops, facts + _facts(build.apply("not", node.condition))))
        elif isinstance(node, Reduce):
            pending += [(node.rank, loops, facts)] if node.rank else []
            for loop in node.loops:
                pending += [(loop.start, loops, facts), (loop.stop, loops, facts)]
                # What was known of an enclosing index of the same name no longer holds.
                loops = (*(one for one in loops if loop.index not in outer_indices(one) | {one.index}), loop)
                facts = tuple(fact for fact in facts if loop.index not in fact.free)
            pending += [(node.condition, loops, facts), (node.body, loops, facts + _facts(node.condition))]
        elif isinstance(node, Read) and not _is_in_range(node, loops, facts):
            return False
        else:
            pending += [(child, loops, facts) for child in node.children]
    return True


def _is_in_range(read: Read, loops: tuple[Loop, ...], facts: tuple[Expr, ...]) -> bool:
    return not read.checked and all(
        (isinstance(subscript, Index) and Loop(subscript, build.ZERO, extent) in loops)
        or is_certain(build.within(subscript, 0, extent), loops, facts)
        for subscript, extent in zip(read.subscripts, read.array.shape, strict=True)
    )


def _facts(condition: Expr) -> tuple[Expr, ...]:
    """What a condition says of integers."""
    facts: list[Expr] = []
    for part in build.conjuncts(condition):
        test = part.args[0] if isinstance(part, Apply) and part.op == "not" else part
        if not any(child.type.is_float for child in test.children):
            facts.append(part)
        match part:
            case Apply(op="ge", args=(Reduce(op="argmin" | "argmax", loops=(loop,)) as argmin, build.ZERO)):
                facts += build.conjuncts(build.within(argmin, loop.start, loop.stop))
    return tuple(facts)
