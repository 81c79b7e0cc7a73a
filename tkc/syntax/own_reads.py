"""The rules for a statement that reads its own array: a scan reads earlier entries, and any other the old values."""

from __future__ import annotations

from tkc.diagnostics import Problem
from tkc.ir import build, walk
from tkc.ir.affine import as_affine, simplify_int
from tkc.ir.nodes import Const, Counter, Expr, Index
from tkc.syntax import tree
from tkc.syntax.body import Body
from tkc.syntax.draft import Access, DraftIndex
from tkc.syntax.names import Scope


def _own_reads(target: Access, root: Expr) -> list[Access]:
    found = walk.nodes(*target.children, root)
    return [node for node in found if isinstance(node, Access) and node.array == target.array]


def check_own_reads(target: Access, root: Expr, body: Body) -> None:
    """Outside a loop, a read elsewhere in an array that is still partly unassigned is a forgotten `scan`."""
    if body.loops or target.label in body.coverage.whole:
        return
    reads = _own_reads(target, root)
    directions = set(filter(None, (_likely_scan(read, target) for read in reads)))
    for read in reads:
        if read.subscripts != target.subscripts:
            advice = "a right side sees the values from before its statement; "
            if swept := sorted(one for one in directions if f"-{one}" in directions):
                advice += f"assign all of `{read.label}` first; or, for the new ones, sweep: `for {swept[0]} in 0:N:`"
            elif index := _likely_scan(read, target):
                advice += f"a recurrence ends with the index that it runs along, `scan {index}`, or is a `for` loop"
            else:
                advice += "to see the new ones, use a loop, `for i in 0:N:`, or `scan i` if it reads `i` plus a literal"
            raise Problem(f"`{read.label}` reads itself, but the statement is no scan", read.span, advice)


def _likely_scan(read: Access, target: Access) -> str | None:
    for index, subscript in zip(target.subscripts, read.subscripts, strict=True):
        if isinstance(index, DraftIndex) and (step := _shift(subscript, index)):
            return f"-{index.written}" if step > 0 else index.written
    return None


def _shift(subscript: Expr, index: Index) -> int | None:
    form = as_affine(subscript)
    if form and form.terms == {index: build.ONE} and isinstance(form.constant, Const):
        return int(form.constant.value.real)
    return None


def is_same_position(first: Expr, second: Expr) -> Expr:
    gap = simplify_int(build.sub(first, second))
    return build.apply("eq", gap, 0) if isinstance(gap, Const) else build.apply("eq", first, second)


def scan_order(statement: tree.Assignment, target: Access, root: Expr, scope: Scope) -> dict[Index, bool]:
    """The scanned indices, slowest first, each with whether it runs backwards."""
    order: dict[Index, bool] = {}
    for direction in statement.scan:
        index = scope.values.get(direction.name.text)
        if not isinstance(index, Index) or index in order or target.subscripts.count(index) != 1:
            advice = "list indices of the left side, each once, the slowest first"
            if isinstance(scope.kernel.integers.get(direction.name.text), Counter):
                advice = "its loop runs in order already: remove the `scan`"
            raise Problem(f"`{direction.name.text}` cannot be scanned here", direction.span, advice)
        order[index] = direction.backwards
    for read in _own_reads(target, root):
        axes = zip(read.subscripts, read.axes, target.subscripts, target.axes, strict=True)
        fixed = (
            is_same_position(mine, written)
            for mine, axis, written, left in axes
            if not left.alone and {axis.guard, left.guard} <= {None, "pad"}
        )
        if build.FALSE in fixed:
            continue  # the statement does not write that row
        steps = [
            _step(read, target.subscripts.index(index), index) * (-1 if back else 1) for index, back in order.items()
        ]
        if steps >= [0] * len(steps):
            advice = "a scan reads earlier positions, such as `t - 1` under `scan t`, or `t + 1` under `scan -t`; "
            advice += f"to read old values too, sweep with a loop: `for {statement.scan[0].name.text} in 0:N:`"
            raise Problem(f"this entry of `{read.label}` is not yet computed when it is read", read.span, advice)
    return order


def _step(read: Access, number: int, index: Index) -> int:
    assert isinstance(index, DraftIndex)
    step, axis, name = _shift(read.subscripts[number], index), read.axes[number], index.written
    if step is None or axis.guard not in (None, "pad"):
        message = f"a scan reads itself only at `{name}` plus a literal, bare or in `pad`"
        advice = f"a loop may read any entry: put the statement, without `scan`, under `for {name} in 0:N:`"
        raise Problem(message, axis.span, advice)
    return step
