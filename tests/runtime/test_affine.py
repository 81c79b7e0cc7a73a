"""What the affine analysis claims of random integers holds at every point."""

import itertools
import operator
import random

import pytest

from tkc.runtime.graph.affine import affine, are_equal, exact_quotient
from tkc.runtime.graph.arithmetic import compute
from tkc.runtime.graph.nodes import Axis, constant, size_node
from tkc.runtime.graph.rewrite import substituted

AXES = (Axis("i", 4), Axis("j", 3))
POINTS = list(itertools.product(range(4), range(3)))
OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max}


def random_integer(rng, depth):
    """A node, and its value at each point in plain Python."""
    if not depth:
        place, number = rng.randrange(4), rng.choice((-6, -1, 0, 2, 3, 12))
        if place < 2:
            return AXES[place], [point[place] for point in POINTS]
        return constant(number) if place == 2 else size_node("n", number), [number] * len(POINTS)
    op = rng.choice(list(OPERATIONS))
    (left, first), (right, second) = (random_integer(rng, rng.randrange(depth)) for _ in range(2))
    return compute(op, left, right), list(map(OPERATIONS[op], first, second))


@pytest.mark.parametrize("seed", range(3))
def test_strides_constant_and_divisor_hold_at_every_point(seed):
    rng = random.Random(seed)
    for _ in range(200):
        node, values = random_integer(rng, 4)
        form = affine(node)
        assert form.constant in (None, values[0])
        if form.is_linear:
            i, j = (form.strides.get(axis, 0) for axis in AXES)
            assert values == [values[0] + i * a + j * b for a, b in POINTS]
        if not form.divisor:
            assert not any(values)
            continue
        quotient = exact_quotient(node, form.divisor)
        found = [substituted([quotient], dict(zip(AXES, map(constant, point), strict=True)))[0] for point in POINTS]
        assert [one.low * form.divisor for one in found] == values


def test_a_clamped_subscript_is_only_roughly_linear():
    i, j = AXES
    form = affine(compute("add", compute("mul", compute("min", i, 2), 6), compute("mul", j, 4)))
    assert (form.strides, form.rough_strides, form.alignment) == ({i: None, j: 4}, {i: 6, j: 4}, 2)


def test_integers_are_equal_however_they_are_written():
    i, j = AXES
    assert are_equal(compute("sub", compute("add", i, 3), 1), compute("add", 2, i))
    assert not are_equal(compute("add", i, 1), i)
    assert not are_equal(i, j)
