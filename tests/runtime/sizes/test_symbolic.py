"""Symbolic sizes against plain integers: sizes that pass a computation's guards get that computation's results."""

import itertools
import operator
import random

import pytest

from tkc.runtime.sizes.classes import class_of
from tkc.runtime.sizes.replay import replay_of
from tkc.runtime.sizes.symbolic import Guards, common_divisor, greatest, least, present, square_root

STEPS = [
    *(operator.add, operator.sub, operator.mul, least, greatest, min, max),
    lambda a, b: a // b if b else a,
    lambda a, b: a % b if b else a,
    lambda a, b: -(-a // 8) * 8,
    lambda a, b: a if a == b else b + 1,
    lambda a, b: a + 1 if a <= 2 * b else abs(b),
    lambda a, b: b if a > 20.5 else a,
    lambda a, b: square_root(a),
]
BOUNDS = [(1, 9, 5, 15), (4, 24, 16, 40)]  # the unit, the nominal size, the least and the greatest


def computed(seed, sizes):
    chooser, values = random.Random(seed), [*sizes, 3, 16, -2]
    for _ in range(9):
        values.append(chooser.choice(STEPS)(chooser.choice(values), chooser.choice(values[-4:] + sizes)))
    return values


def test_sizes_that_pass_the_guards_get_the_same_results():
    everything = [
        list(one) for one in itertools.product(*(range(low, high + 1, unit) for unit, _, low, high in BOUNDS))
    ]
    passed = 0
    for seed in range(400):
        guards, first = Guards(), random.Random(seed).choice(everything)
        values = computed(seed, [guards.given(place, first[place], *BOUNDS[place]) for place in range(2)])
        assert list(map(present, values)) == computed(seed, first)
        replay = replay_of(guards, values)
        assert replay(first) is not None
        for sizes in everything:
            if (found := replay(sizes)) is not None:
                assert found == computed(seed, sizes), (seed, sizes)
                passed += 1
    assert passed > 400 * len(everything) / 2


@pytest.mark.parametrize("use", [hash, float, range, repr, lambda size: size & 3, lambda size: size.bit_length()])
def test_any_other_use_pins_a_size(use):
    guards = Guards()
    use(size := guards.given(0, 11, *BOUNDS[0]))
    assert [number for number in range(5, 16) if replay_of(guards, [size])([number])] == [11]


def test_a_common_divisor_needs_no_guard():
    guards = Guards()
    assert common_divisor(guards.given(0, 32, *BOUNDS[1]), 16) == 4
    assert not guards.ranges


@pytest.mark.parametrize("is_row", [False, True])
def test_a_class_holds_its_members_and_they_are_few(is_row):
    classes = {size: class_of(size, is_row) for size in range(1, 70_000)}
    assert all(one.low <= size <= one.high and not size % one.unit for size, one in classes.items() if one)
    assert len({one or size for size, one in classes.items()}) < 300
    assert not any(classes[size] for size in (1, 16, 64, 768, 4096, 5120))
