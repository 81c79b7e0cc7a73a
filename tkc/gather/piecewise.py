"""Splits an update with piecewise subscripts, such as `clamp` and `reflect`, into updates with simpler ones.

    y[min(i, K)] += x[i]            y[i] += x[i] if i <= K;  y[K] += x[i] if i > K

Precondition: the piecewise operation is on integers and reads no data. Its cases exclude each other and cover every
step, so each term is given once.
"""

from __future__ import annotations

from dataclasses import replace

from tkc.gather.ranges import Prover, literal_sign, narrowed
from tkc.ir import build
from tkc.ir.affine import simplify_int
from tkc.ir.build import add, apply, mul, sub
from tkc.ir.nodes import Apply, Expr, Select, Update
from tkc.ir.scopes import margin
from tkc.ir.types import INT
from tkc.ir.walk import nodes, reads_data, replaced

_MOST_PIECES = 128


def pieces(update: Update, prover: Prover) -> list[Update]:
    """Updates that share out the steps of `update`."""
    done, pending = [], [update]
    while pending:
        piece = pending.pop()
        split = next(((node, cases) for node in nodes(*piece.subscripts) if (cases := _cases(node))), None)
        if split is None:
            done.append(piece)
        else:
            restricted = (
                _restricted(piece, split[0], value, conditions, prover) for value, conditions in reversed(split[1])
            )
            pending += [one for one in restricted if one]
        if len(done) + len(pending) > _MOST_PIECES:
            return [update]
    return done


def _cases(node: Expr) -> list[tuple[Expr, list[Expr]]]:
    """The values of a piecewise operation, each with the conditions under which it is taken."""
    if not node.free or reads_data(node) or node.type != INT:
        return []
    match node:
        case Select():
            return [(node.then, build.conjuncts(node.condition)), (node.otherwise, [apply("not", node.condition)])]
        case Apply(op="min" | "max", args=(a, b)):
            low, high = (a, b) if node.op == "min" else (b, a)
            return [(a, [apply("le", low, high)]), (b, [apply("gt", low, high)])]
        case Apply(op="abs" | "relu", args=(a,)):
            below = apply("neg", a) if node.op == "abs" else build.ZERO
            return [(a, [apply("ge", a, 0)]), (below, [apply("lt", a, 0)])]
        case Apply(op="clip", args=(a, low, high)):
            return [(apply("min", apply("max", a, low), high), [])]
        case Apply(op="clamp", args=(a, n)):
            return [(a, _between(a, 0, n)), (build.ZERO, [apply("lt", a, 0)]), (sub(n, 1), [apply("ge", a, n)])]
        case Apply(op="reflect", args=(a, n)):
            return _reflections(a, n)
    return []


def _reflections(a: Expr, n: Expr) -> list[tuple[Expr, list[Expr]]]:
    """The axis itself and its first mirror image on each side need no division; what lies beyond does."""
    back = sub(mul(2, n), 2)
    cases = [
        (a, _between(a, 0, n)),
        (apply("neg", a), _between(a, sub(1, n), 0)),
        (sub(back, a), _between(a, n, add(back, 1))),
    ]
    period = apply("max", back, 1)
    phase = apply("mod", a, period)
    for beyond in (apply("lt", a, sub(1, n)), apply("gt", a, back)):
        cases += [(phase, [beyond, apply("lt", phase, n)]), (sub(period, phase), [beyond, apply("ge", phase, n)])]
    return cases


def _between(value: Expr, start: build.Operand, stop: build.Operand) -> list[Expr]:
    return build.conjuncts(build.within(value, start, stop))


def _restricted(update: Update, node: Expr, value: Expr, conditions: list[Expr], prover: Prover) -> Update | None:
    """The steps where `conditions` hold and so `node` is `value`, unless there are none."""
    loops, tests = list(update.loops), []
    for condition in conditions:
        slack = margin(condition)
        if slack and prover.proves(apply("lt", slack, 0), loops):
            return None
        if slack and len(slack.free) == 1 and (tighter := narrowed(loops, slack, (), literal_sign, prover)):
            loops = tighter
        else:
            tests.append(condition)

    return replace(
        update,
        loops=tuple(loops),
        subscripts=tuple(simplify_int(replaced(subscript, {node: value})) for subscript in update.subscripts),
        condition=build.all_of([*tests, update.condition]),
    )
