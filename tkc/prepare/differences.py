"""Fixes the order of a sum that is computed in several places and set against itself.

    y[i, e] = sum[c](x[i, c] * w[e, c])
    r[i, j] = sqrt(sum[e]((y[i, e] - y[j, e])**2))

Where `j` is `i`, the difference is exactly 0 only if both sums have the same bits. Otherwise a root, a logarithm or a
large weight magnifies what is left, and the gradient's copies of it do not even agree with each other.

Precondition: large temporaries have been inlined. Only `ordered` changes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from tkc.ir.nodes import Apply, Array, Define, Expr, Index, Kernel, Read, Reduce, Select, Statement, leaves
from tkc.ir.walk import all_expressions, holds_reducer, map_expressions, nodes, with_children
from tkc.prepare.inline import as_ordered

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


def order_pairs(kernel: Kernel) -> Kernel:
    """For sides with different indices. It runs before sums are stored, since only one side's may be."""
    return _ordered(kernel, lambda left, right: left.free != right.free)


def order_differences(kernel: Kernel) -> Kernel:
    """For the rest, unless both are stored by now: then every use reads the same bits."""
    return _ordered(kernel, lambda left, right: left.free == right.free)


class _Formulas:
    """Numbers expressions alike if they differ only in subscripts and ranges. A read counts as its definition."""

    def __init__(self, statements: Sequence[Statement], by_name: bool = True, picks: Sequence[str] = ()) -> None:
        """Without `by_name`, all arrays count alike. An operation among the `picks` counts as its terms."""
        self.by_name, self.picks = by_name, picks
        self.of: dict[Expr, int] = {}
        self.numbers: dict[Hashable, int] = {}
        self.definitions: dict[Array, int] = {}
        for statement in statements:
            for node in nodes(*all_expressions([statement])):
                self.of.setdefault(node, self._number(node))
            if isinstance(statement, Define) and by_name:
                self.definitions[statement.array] = self.of[statement.value]

    def _number(self, node: Expr) -> int:
        key: Hashable = node
        if isinstance(node, Read):
            if node.array in self.definitions:
                return self.definitions[node.array]
            key = node.array if self.by_name else Array
        elif isinstance(node, Reduce | Apply):
            operands = [self.of[one] for one in ((node.body,) if isinstance(node, Reduce) else node.args)]
            if node.op in self.picks and len(operands) == 1:
                return operands[0]
            key = node.op, *(sorted(operands) if node.op in ("add", "mul") else operands)
        elif isinstance(node, Select | Index):
            key = type(node), *(self.of[child] for child in node.children)
        return self.numbers.setdefault(key, len(self.numbers))


def _opposed(found: Sequence[Expr]) -> Iterator[tuple[Expr, Expr]]:
    """The sides of quotients, and the addends of one sum that have opposite signs. `found` has children first."""
    addends: dict[Expr, dict[tuple[int, Expr], None]] = {}
    for node in found:
        addends[node] = {(1, node): None}
        if not isinstance(node, Apply) or not node.type.is_float:
            continue
        if node.op == "div":
            yield node.args[0], node.args[1]
        elif node.op in _SIGNS:
            signed = zip(_SIGNS[node.op], node.args, strict=True)
            sides = [[(sign * own, part) for own, part in addends[arg]] for sign, arg in signed]
            addends[node] = dict.fromkeys(addend for side in sides for addend in side)
            if len(sides) == 2 and holds_reducer(node):
                yield from ((left, right) for (a, left), (b, right) in product(*sides) if a != b)


def _ordered(kernel: Kernel, is_due: Callable[[Expr, Expr], bool]) -> Kernel:
    statements = leaves(kernel.statements)
    found = list(nodes(*all_expressions(statements)))
    if not (pairs := [pair for pair in _opposed(found) if any(map(holds_reducer, pair)) and is_due(*pair)]):
        return kernel
    same, alike = _Formulas(statements).of, _Formulas(statements, by_name=False).of
    picked = _Formulas(statements, picks=("min", "max", "stop_gradient")).of

    def sums_in(*roots: Expr) -> set[int]:
        return {same[node] for node in nodes(*roots) if isinstance(node, Reduce)}

    # A softmax is the same for any shift, so its scores may stay on tensor cores.
    scores = sums_in(*(node for node in found if getattr(node, "op", "") in ("exp", "logsumexp")))
    chosen: set[int] = set()
    for left, right in pairs:
        # Two arguments may be one array, as in the covariance k(x, x).
        is_pairwise = left.free != right.free and len(left.free) == len(right.free)
        if same[left] == same[right] or (is_pairwise and alike[left] == alike[right]):
            chosen |= sums_in(left, right)
        elif picked[left] == picked[right]:
            chosen |= sums_in(left, right) - scores
    marked = {node for node in found if isinstance(node, Reduce) and same[node] in chosen}
    return replace(kernel, statements=tuple(_with_ordered(statement, marked) for statement in statements))


def _with_ordered(statement: Statement, marked: set[Reduce]) -> Statement:
    done: dict[Expr, Expr] = {}
    for node in nodes(*all_expressions([statement])):
        rebuilt = with_children(node, [done[child] for child in node.children])
        done[node] = as_ordered(rebuilt) if node in marked else rebuilt
    return map_expressions(statement, done.__getitem__)
