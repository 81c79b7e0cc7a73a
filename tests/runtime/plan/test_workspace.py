"""The layout of scratch arrays whose sizes are symbolic, against the same layout in plain integers."""

import itertools
import random
from unittest import mock

import pytest

from tkc.runtime.graph.nodes import Buffer
from tkc.runtime.plan.workspace import SCRATCH_ALIGNMENT, lay_out
from tkc.runtime.sizes.polynomials import Ring
from tkc.runtime.sizes.replay import replay_of
from tkc.runtime.sizes.symbolic import Guards

CLASSES = [(1297, 1025, 1638), (181, 129, 255), (83, 65, 102)]  # the nominal size, the least and the greatest


def random_spans(rng, sizes, count):
    spans = {}
    for number in range(count):
        rows, columns = (-(-rng.choice(sizes) // rng.choice([1, 3, 8])) for _ in range(2))
        first = rng.randrange(count)
        spans[Buffer(f"t{number}", "float32", 0, rows * columns - 1)] = first, first + rng.choice([1, 2, 5, 20])
    return spans


@pytest.mark.parametrize("seed", range(5))
def test_each_of_many_arrays_starts_where_those_below_it_end(seed):
    """No order of two ends is searched for: with so many arrays, that would not end."""
    rng, guards = random.Random(seed), Guards()
    sizes = [guards.given(place, one[-1], 1, *one) for place, one in enumerate(CLASSES)]
    spans = random_spans(rng, sizes, 80)
    lengths = {buffer: buffer.nbytes for buffer in spans}
    with mock.patch.object(Ring, "is_proved", side_effect=AssertionError("a proof was searched for")):
        offsets, total = lay_out(spans)
    replay = replay_of(guards, [total, *offsets.values(), *map(lengths.get, offsets)])
    inside = [[rng.randint(low, high) for _, low, high in CLASSES] for _ in range(10)]
    for numbers in [*itertools.product(*(one[1:] for one in CLASSES)), *inside]:
        size, *values = replay(numbers)
        ends = {}
        for buffer, start, length in zip(offsets, values[: len(spans)], values[len(spans) :], strict=True):
            first, last = spans[buffer]
            alive = [end for other, end in ends.items() if spans[other][0] <= last and first <= spans[other][1]]
            assert start == max(alive, default=0)
            ends[buffer] = start + length + -length % SCRATCH_ALIGNMENT
        assert size == max(ends.values())
