"""`for` loops: their bounds, their variable, and the arrays that they carry from step to step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace

from tkc.diagnostics import Problem
from tkc.ir import build, walk
from tkc.ir.nodes import Array, Carry, Counter, Define, Expr, For
from tkc.ir.overflow import Magnitudes, Risk
from tkc.ir.types import BOOL
from tkc.syntax import indices, limits, operations, tree
from tkc.syntax.body import Body


def written_in(loop: tree.For) -> dict[str, tree.Name]:
    """The arrays that its lines write, each with its first mention."""
    found: dict[str, tree.Name] = {}
    for line in tree.lines_in(loop.body):
        for target in () if isinstance(line, tree.Function) else tree.targets_of(line):
            found.setdefault(target.text, target)
    return found


def check_loop(loop: tree.For, body: Body, check_lines: Callable[[], None]) -> None:
    """A loop that widens an array which it carries is checked again, with the wider type from the start."""
    limits.check_loops(len(body.loops) + 1, loop.span)
    if not loop.body:
        raise Problem("this loop has no statements", loop.span, "indent them below the `for`")
    names, written = body.names, written_in(loop)
    start, stop = (_bound(node, body) for node in (loop.start, loop.stop))
    tests = Magnitudes((), body.sizes.scalars).to_test(start, stop, build.sub(stop, start))
    body.sizes.forbid_overflow(tests, "ValueError", f"the range of `{loop.direction.name.text}`")
    carried = [name for name in written if name in names.arrays and names.roles[name][0] == "an array"]
    for name in carried:
        body.written.setdefault(name, written[name].span)
    body.writes_left.subtract(name for name in written if name not in carried)

    while True:
        for name in carried:
            array = names.arrays[name]
            names.arrays[name] = body.as_type(
                array, body.holding(name, body.widened.get((loop, name), array.type), loop.span)
            )
        initials, faults = {name: names.arrays[name] for name in carried}, len(names.faulty)
        before = copy(body.writes_left), copy(body.versions), copy(names.taken)
        checked = _checked_once(loop, start, stop, initials, body, check_lines)
        for name in written.keys() - initials.keys():
            if names.roles[name][0] == "an array":
                _forget(written[name], body)
        wider = {name: names.arrays[name].type for name in carried if names.arrays[name].type != initials[name].type}
        if not wider or len(names.faulty) > faults:
            break
        body.widened |= {(loop, name): type_ for name, type_ in wider.items()}
        body.writes_left, body.versions, names.taken = before
        names.arrays |= initials

    carries = []
    for name, carry in zip(carried, checked.carries, strict=True):
        names.arrays[name] = replace(carry.exit, name=body.version_name(name))
        carries.append(replace(carry, final=names.arrays[name]))
    body.coverage.whole.update(carried)
    body.statements.append(replace(checked, carries=tuple(carries)))


def _bound(node: tree.Node, body: Body) -> Expr:
    value = body.drafter().draft(node, body.scope)
    if not walk.is_static(operations.integer(value, node.span, "the bound of a loop")):
        advice = "give it a fixed bound, and end it early: `for t in 0:most while t < n:`"
        raise Problem("the bounds of a loop are made of literals, sizes and outer loop variables", node.span, advice)
    value = operations.integer(value, node.span, "the bound of a loop")
    risk = Magnitudes((), body.sizes.scalars).risk(value)
    if risk is Risk.UNKNOWN:
        raise Problem("this bound is too large", node.span, "no loop can take 2**62 steps")
    return body.sizes.tidy(value) if risk is Risk.NONE else value


def _test(condition: tree.Node, body: Body) -> Expr:
    try:
        return operations.truth(body.scalar(condition))
    except Problem as problem:
        for name in sorted(indices.subscript_names(condition)):
            if problem.message == f"unknown name `{name}`":
                problem.help = f"a `while` tests one scalar: reduce over the index, as in `any[{name}](...)`"
        raise


def _checked_once(
    loop: tree.For, start: Expr, stop: Expr, initials: dict[str, Array], body: Body, check_lines: Callable[[], None]
) -> For:
    """The loop, but for the finals of its carries."""
    names, outside = body.names, body.statements
    entries = {name: replace(array, name=names.fresh(f"{name}_now")) for name, array in initials.items()}
    with _variable(loop, start, stop, body) as counter:
        header = For(counter, start, stop, loop.direction.backwards)
        names.arrays |= entries
        try:
            if loop.condition:
                header = replace(header, condition=Array(names.fresh("goes_on"), BOOL, ()))
            body.loops.append(header)
            if loop.condition and header.condition:
                header = replace(header, test=(Define(header.condition, (), _test(loop.condition, body)),))
            body.statements = []
            check_lines()
            steps = tuple(body.statements)
        finally:
            body.loops.pop()
            body.statements = outside
    carries = (Carry(initials[name], entry, names.arrays[name], entry) for name, entry in entries.items())
    return replace(header, carries=tuple(carries), body=steps)


@contextmanager
def _variable(loop: tree.For, start: Expr, stop: Expr, body: Body) -> Iterator[Counter]:
    """Its name may be that of an array which does not exist yet, or no longer."""
    names, name = body.names, loop.direction.name
    other = names.roles.get(name.text)
    if not other or other[0] != "an array" or name.text in names.arrays or name.text in written_in(loop):
        names.check_unused(name, "a loop variable")
    names.roles[name.text] = "a loop variable", name.span
    names.integers[name.text] = counter = Counter(names.fresh(name.text) if other else name.text, start, stop)
    try:
        yield counter
    finally:
        del names.roles[name.text], names.integers[name.text]
        names.roles |= {name.text: other} if other else {}


def _forget(name: tree.Name, body: Body) -> None:
    for table in (body.names.arrays, body.fills, body.narrow, body.written):
        table.pop(name.text, None)
    body.coverage.forget(name.text)
    body.names.ended[name.text] = name.span
