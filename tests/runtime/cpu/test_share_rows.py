"""Short rows that are read whole, up to the very ends of the memory that may be touched."""

import numpy as np
import pytest

from tests.devices import fenced, load_statements, steps_of
from tkc.commands.dry_run import assumed_target, routine_of
from tkc.runtime.loops.printer import format_routine
from tkc.runtime.loops.verify import verify_routine

COLUMNS = [(2, [0, 1]), (3, [0, 1, 2]), (3, [1, 2]), (4, [0, 3]), (4, [0, 1, 2, 3]), (7, [0, 1, 4, 5, 6])]


def table(dtype, width, is_at_end):
    page = fenced(dtype)
    count = len(page) // width * width
    part = page[-count:] if is_at_end else page[:count]
    part[:] = np.random.default_rng(0).standard_normal(count)
    return part.reshape(-1, width)


def assert_rows_shared(module):
    target = assumed_target("cpu")
    routines = [routine_of(step, target) for step in steps_of(module)]
    for routine in routines:
        verify_routine(routine)
    assert any("load_rows" in format_routine(routine) for routine in routines) == target.has_masked_vectors


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("width", "columns"), COLUMNS, ids=str)
def test_picked_rows_under_a_mask(cpu, width, columns, dtype):
    terms = " + ".join(f"sin({n + 1} * x[at[e], {n}])" for n in columns)
    module = load_statements(cpu, f"x: real[N, {width}], at: int[E]", f"y[e] = {terms} if 0 <= at[e] < N else 7")
    for is_at_end in (False, True):
        x = table(dtype, width, is_at_end)
        at = np.random.default_rng(1).integers(-9, len(x) + 9, 100_003)
        at[:2] = 2**40, -(2**40)
        rows = sum(np.sin((n + 1) * x[:, n].astype(float)) for n in columns)
        expected = np.where((at >= 0) & (at < len(x)), rows.take(at, mode="clip"), 7)
        np.testing.assert_allclose(module.f(x, at), expected, atol=100 * np.finfo(dtype).eps)
    assert_rows_shared(module)


@pytest.mark.parametrize(("width", "columns"), COLUMNS[:-1], ids=str)
def test_rows_that_follow_each_other_under_a_mask(cpu, width, columns):
    terms = " + ".join(f"sin({n + 1} * x[e, {n}])" for n in columns)
    statement = f"y[e] = {terms} if e < N and kept[e] else 7 where e in 0:E"
    module = load_statements(cpu, f"x: real[N, {width}], kept: bool[E]", statement, least_tuned_work=0)
    x = table("float32", width, is_at_end=True)
    kept = np.random.default_rng(1).random(len(x) + 37) < 0.8
    rows = np.pad(sum(np.sin((n + 1) * x[:, n].astype(float)) for n in columns), (0, 37), constant_values=7)
    np.testing.assert_allclose(module.f(x, kept), np.where(kept, rows, 7), atol=1e-5)
    assert_rows_shared(module)
