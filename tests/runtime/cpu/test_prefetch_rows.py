"""Prefetches of the rows that a ragged loop will pick, whose early reads must stay within the subscripts."""

import itertools

import numpy as np
import pytest

from tests.devices import Device, fenced, load_statements, steps_of
from tkc.runtime.graph.nodes import graph_nodes

SIGNATURE = "x: real[M, D], ptr: int[N + 1], col: int[E]"
TERMS = {
    "plain": ("x[col[p], d]", lambda x, col, p: x[col[p]]),
    "wrapped": ("x[wrap(col[p] + 3), d]", lambda x, col, p: x[(col[p] + 3) % len(x)]),
    "two_rows": ("x[col[p], d] * x[col[E - 1 - p], d]", lambda x, col, p: x[col[p]] * x[col[-1 - p]]),
}


def sparse_sum(term):
    return load_statements(Device("cpu", tuned=True), SIGNATURE, f"y[i, d] = sum[p in ptr[i]:ptr[i + 1]]({term})")


@pytest.mark.parametrize("name", TERMS)
@pytest.mark.parametrize(("dtype", "step", "width"), [("int64", 1, 37), ("int32", 2, 16), ("int64", -1, 200)])
def test_rows_are_prefetched_up_to_the_last_subscript(name, dtype, step, width):
    term, expected_term = TERMS[name]
    ops, rng = sparse_sum(term), np.random.default_rng(0)
    x, col = rng.standard_normal((50, width)), fenced(dtype)[::step]
    col[:] = rng.integers(0, len(x), len(col))
    ptr = np.array([0, *sorted(rng.integers(0, len(col), 40)), len(col)], dtype)
    expected = [expected_term(x, col, np.arange(start, stop)).sum(0) for start, stop in itertools.pairwise(ptr)]
    np.testing.assert_allclose(ops.f(x, ptr, col), expected, atol=1e-12)
    nodes = graph_nodes(effect for step in steps_of(ops) for effect in step.nest.effects)
    assert any(node.op == "prefetch_hint" for node in nodes) == (step > 0 or name == "two_rows")


@pytest.mark.parametrize("unused", [-(2**63), -1, 2**40, 2**63 - 1])
def test_a_prefetched_subscript_that_no_loop_reaches_is_no_error(unused):
    x, col = np.arange(800.0).reshape(20, 40), fenced("int64")
    col[:20], col[20:] = np.arange(20), unused
    np.testing.assert_array_equal(sparse_sum("x[col[p], d]").f(x, np.arange(0, 21, 2), col), x[::2] + x[1::2])


@pytest.mark.parametrize("ends", [(-9, 2), (-(2**63), 2**63 - 1), (2**63 - 3, 2**63 - 1), (2**31, 2**31 + 5)])
def test_wild_bounds_are_reported_and_not_followed(ends):
    with pytest.raises(IndexError):
        sparse_sum("x[col[p], d]").f(np.ones((20, 40)), np.array([0, 0, 0, 0, *ends]), fenced("int64"))
