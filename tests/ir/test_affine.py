"""Normal forms keep values, and the prover never claims what brute force refutes."""

import itertools
import operator
import random

import pytest

from tkc.ir import build
from tkc.ir.affine import as_affine, is_nonnegative, simplify_int
from tkc.ir.build import ZERO, add, apply, mul, sub
from tkc.ir.nodes import Array, Const, Index, Loop, Select, Size
from tkc.ir.types import INT

i, j, N, K, S = Index("i"), Index("j"), Size("N"), Size("K"), Size("S")
OPS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}


def value(expr, at):
    if isinstance(expr, Const):
        return expr.value
    if isinstance(expr, Select):
        return value(expr.then if value(expr.condition, at) else expr.otherwise, at)
    return at[expr] if expr in at else OPS[expr.op](*(value(arg, at) for arg in expr.args))


def draw(rng, leaves, depth):
    if depth == 0 or rng.random() < 0.2:
        return build.expr(rng.choice([*leaves, *leaves, -1, 0, 1, 2, 3]))
    op = rng.choice(["add", "add", "sub", "sub", "mul", "floordiv", "mod", "min", "max"])
    return apply(op, draw(rng, leaves, depth - 1), draw(rng, leaves, depth - 1))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (add(sub(N, 1), 1), N),
        (mul(add(N, 1), K), add(K, mul(K, N))),
        (apply("floordiv", add(mul(2, N), 1), 2), N),
        (apply("min", N, apply("min", K, add(N, 1))), apply("min", K, N)),
    ],
)
def test_equal_integers_are_one_node(a, b):
    assert simplify_int(a) is simplify_int(b)


def test_affine_form():
    form = as_affine(sub(add(mul(S, i), j), apply("floordiv", K, 2)))
    assert form.terms == {i: S, j: build.ONE}
    at = {S: 3, i: 5, j: 2, K: 9}
    assert value(form.constant, at) + sum(at[index] * value(one, at) for index, one in form.terms.items()) == 13
    for other in (mul(i, j), apply("floordiv", i, 2), build.read(Array("a", INT, ()))):
        assert as_affine(other) is None


@pytest.mark.parametrize(
    ("expr", "loops", "facts"),
    [
        (sub(sub(N, 2), i), [Loop(i, ZERO, apply("max", sub(N, 1), 0))], []),
        (sub(i, 1), [Loop(i, ZERO, N)], [apply("gt", i, 0)]),
        (sub(sub(N, 1), j), [Loop(i, ZERO, N), Loop(j, ZERO, add(i, 1))], []),
        (sub(sub(mul(N, K), 1), add(mul(i, K), j)), [Loop(i, ZERO, N), Loop(j, ZERO, K)], []),
        (sub(sub(N, 1), apply("mod", add(i, S), N)), [Loop(i, ZERO, N)], []),
        (sub(sub(N, 1), apply("floordiv", i, 2)), [Loop(i, ZERO, mul(2, N))], []),
        (
            sub(sub(N, 1), add(mul(2, i), j)),
            [Loop(i, ZERO, apply("max", add(apply("floordiv", sub(N, K), 2), 1), 0)), Loop(j, ZERO, K)],
            [],
        ),
    ],
)
def test_proves_common_bounds(expr, loops, facts):
    assert is_nonnegative(expr, loops, facts, extents=[N, K])


def test_random_claims_against_brute_force():
    rng, proved = random.Random(0), 0
    for _ in range(1500):
        loops = [Loop(i, ZERO, draw(rng, [N, S], 1)), Loop(j, draw(rng, [i], 1), draw(rng, [i, N], 1))]
        fact = apply(rng.choice(["lt", "ge", "eq", "ne"]), draw(rng, [i, j, S], 1), draw(rng, [i, N], 1))
        fact = apply("not", fact) if (negated := rng.random() < 0.3) else fact
        expr = draw(rng, [i, j, N, S], 3)
        normal, claim = simplify_int(expr), is_nonnegative(expr, loops, [fact], [N])
        assert simplify_int(normal) is normal
        proved += claim
        for n, s in itertools.product(range(4), range(-2, 3)):
            for outer in ({N: n, S: s, i: step} for step in range(value(loops[0].stop, {N: n, S: s}))):
                for at in (
                    {**outer, j: step} for step in range(value(loops[1].start, outer), value(loops[1].stop, outer))
                ):
                    assert value(normal, at) == value(expr, at)
                    holds = not value(fact.args[0], at) if negated and fact.children else value(fact, at)
                    assert not (claim and holds) or value(expr, at) >= 0
    assert proved > 300
