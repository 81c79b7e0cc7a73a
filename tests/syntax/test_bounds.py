"""Random subscripts, ranges and conditions against Python's own loops: an IndexError exactly when a read strays."""

import itertools
import os
import random

import numpy as np

from tkc.ir.interpreter import run_kernel
from tkc.syntax import read_spec


def integer(rng, names, depth):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice([*names, *names[-2:], "1", "2"])
    form = rng.choice(["({} + {})"] * 3 + ["({} - {})"] * 3 + ["({} * {})", "min({}, {})", "max({}, {})", None])
    if form is None:
        return f"({integer(rng, names, depth - 1)} {rng.choice(['//', '%'])} {rng.choice('23')})"
    return form.format(integer(rng, names, depth - 1), integer(rng, names, depth - 1))


def draw(rng):
    sizes = ["S", "M", "N"]
    outer = [rng.choice(["0", integer(rng, sizes, 1)]), rng.choice(["N", integer(rng, sizes, 1)])]
    inner = [rng.choice(["0", integer(rng, [*sizes, "i"], 1)]), integer(rng, [*sizes, "i"], 1)]
    names = [*sizes, *["g[0]"] * (rng.random() < 0.2), "i", "j"]
    subscript = integer(rng, names, 2)
    other = f"{integer(rng, names, 1)} {rng.choice(['<', '>=', '==', '!='])} {integer(rng, names, 1)}"
    condition = rng.choice(["True"] * 3 + [other, f"{subscript} >= 0", f"{subscript} < N and not {other}"])
    return outer, inner, subscript, condition


def plain_loops(outer, inner, subscript, condition, values):
    total = 0
    for i in range(*(eval(end, values) for end in outer)):
        for j in range(*(eval(end, values | {"i": i}) for end in inner)):
            if eval(condition, values | {"i": i, "j": j}):
                if not 0 <= (at := eval(subscript, values | {"i": i, "j": j})) < values["N"]:
                    return IndexError
                total += 10**at
    return total


def test_bounds_are_neither_missed_nor_invented():
    """TKC_FUZZ_COUNT sets how many formulas to try, in tens."""
    outcomes = set()
    for seed in range(int(os.environ.get("TKC_FUZZ_COUNT", "1000")) // 10):
        outer, inner, subscript, condition = parts = draw(random.Random(seed))
        formula = f"sum[i in {':'.join(outer)}, j in {':'.join(inner)} if {condition}](x[{subscript} + 0 * i])"
        [kernel] = read_spec(f"kernel f(x: int[N], u: int[M], g: int[1], S: int) -> y:\n    y = {formula}").kernels
        for n, m, s in itertools.product((0, 1, 4), (0, 2), (-1, 0, 2)):
            expected = plain_loops(*parts, {"N": n, "M": m, "S": s, "g": [s + 1]})
            try:
                arguments = {"x": 10 ** np.arange(n), "u": np.zeros(m, int), "g": np.array([s + 1]), "S": s}
                found = run_kernel(kernel, arguments)[0]
            except IndexError:
                found = IndexError
            assert found == expected, (formula, n, m, s)
            outcomes.add(found is IndexError)
    assert outcomes == {False, True}
