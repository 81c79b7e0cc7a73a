"""Fixes the order of a sum that is computed in several places and set against itself.

    y[i, e] = sum[c](x[i, c] * w[e, c])
    r[i, j] = sqrt(sum[e]((y[i, e] - y[j, e])**2))                  where j is i
    s[i] = sqrt(sum[e]((y[i, e] - centre[group[i], e])**2))         where i is alone in its group

There the difference is exactly 0 only if both sums have the same bits. Otherwise a root, a logarithm or a large weight
magnifies what is left, and the gradient's copies of it do not even agree with each other.

Precondition: large temporaries have been inlined. Only `ordered` changes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from tkc.ir.nodes import Apply, Expr, Kernel, Reduce, Statement, leaves
from tkc.ir.walk import all_expressions, holds_reducer, map_expressions, nodes, with_children
from tkc.prepare.inline import as_ordered
from tkc.prepare.logsumexp import scores_among
from tkc.prepare.origins import Formulas, origins_of, sensitive_nodes

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


def order_pairs(kernel: Kernel) -> Kernel:
    """For sides with different indices. It runs before sums are stored, since only one side's may be."""
    return _ordered(kernel, lambda left, right: left.free != right.free)


def order_differences(kernel: Kernel) -> Kernel:
    """For the rest, unless both are stored by now: then every use reads the same bits."""
    return _ordered(kernel, lambda left, right: left.free == right.free)


def _ordered(kernel: Kernel, is_due: Callable[[Expr, Expr], bool]) -> Kernel:
    statements = leaves(kernel.statements)
    found = list(nodes(*all_expressions(statements)))
    if not any(isinstance(node, Reduce) for node in found):
        return kernel
    same = Formulas(statements).of
    origins = origins_of(statements, same)
    opposed = _opposed(found, lambda side: holds_reducer(side) or bool(origins[side].all))
    if not (due := [(node, left, right) for node, left, right in opposed if is_due(left, right)]):
        return kernel
    alike, sensitive = Formulas(statements, by_name=False).of, sensitive_nodes(statements)
    copies = Counter(same[node] for one in statements for node in _reducers(*all_expressions([one])))
    scores = {same[node] for node in scores_among(found)}  # `order_terms` fixes these, yet leaves them tensor cores
    chosen: set[int] = set()
    for node, left, right in due:
        # Two arguments may be one array, as in the covariance k(x, x).
        is_pairwise = left.free != right.free and len(left.free) == len(right.free)
        if same[left] == same[right] or (is_pairwise and alike[left] == alike[right]):
            chosen.update(same[one] for one in _reducers(left, right))
        elif node in sensitive:
            shared = origins[left].direct & origins[right].all | origins[left].all & origins[right].direct
            chosen.update(formula for formula in shared - scores if copies[formula] > 1)
    chosen = {same[one] for one in _reducers(*(node for node in found if same[node] in chosen))}
    marked = {node for node in found if isinstance(node, Reduce) and same[node] in chosen}
    return replace(kernel, statements=tuple(_with_ordered(one, marked) for one in statements)) if marked else kernel


def _reducers(*roots: Expr) -> Iterator[Reduce]:
    return (node for node in nodes(*roots) if isinstance(node, Reduce))


def _opposed(found: Sequence[Expr], counts: Callable[[Expr], bool]) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Each quotient with its sides, and each sum with two addends of opposite signs. `found` has children first."""
    addends: dict[Expr, list[tuple[int, Expr]]] = {}
    for node in found:
        addends[node] = [(1, node)] if counts(node) else []
        if not isinstance(node, Apply) or not node.type.is_float:
            continue
        if node.op == "div":
            yield node, node.args[0], node.args[1]
        elif node.op in _SIGNS:
            signed = zip(_SIGNS[node.op], node.args, strict=True)
            sides = [[(sign * own, part) for own, part in addends[arg]] for sign, arg in signed]
            addends[node] = list(dict.fromkeys(addend for side in sides for addend in side))
            if len(sides) == 2:
                yield from ((node, left, right) for (a, left), (b, right) in product(*sides) if a != b)


def _with_ordered(statement: Statement, marked: set[Reduce]) -> Statement:
    done: dict[Expr, Expr] = {}
    for node in nodes(*all_expressions([statement])):
        rebuilt = with_children(node, [done[child] for child in node.children])
        done[node] = as_ordered(rebuilt) if node in marked else rebuilt
    return map_expressions(statement, done.__getitem__)
