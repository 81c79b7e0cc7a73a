"""High ranks, found by counting, against a stable sort."""

import numpy as np
import pytest

from tests.devices import load_statements, passes_of, plans_of


def hard_rows(dtype):
    """With ties, both zeros, the extremes of the dtype, and a row with NaNs."""
    rng, is_float = np.random.default_rng(0), dtype != "int64"
    info = np.finfo(dtype) if is_float else np.iinfo(dtype)
    special = [info.min, info.max, 0, 0, 1, -1, *([np.inf, -np.inf, -0.0, info.tiny, -info.tiny] if is_float else [])]
    rows = [rng.choice(np.array(special, dtype), 13) for _ in range(4)] + [(50 * rng.normal(size=13)).astype(dtype)] * 2
    rows = np.array(rows)
    rows[-1, [7, 3]] = np.nan if is_float else 5
    return rows


def sorted_entry(row, kept, rank, op):
    """The value and the position, as the language defines them."""
    order = sorted(np.flatnonzero(kept), key=lambda j: row[j].item() * (1 if op == "min" else -1))
    nans = [j for j in np.flatnonzero(kept) if row[j] != row[j]]
    if nans or 0 <= rank < len(order):
        return row[at := nans[0] if nans else order[rank]], at
    info = np.iinfo(row.dtype) if row.dtype.kind == "i" else None
    return {"min": info.max if info else np.inf, "max": info.min if info else -np.inf}[op], -1


@pytest.mark.parametrize(
    ("prefix", "op", "dtype"), [("arg", "min", "float32"), ("", "max", "float64"), ("arg", "max", "int64")]
)
def test_ranks_from_data(device, prefix, op, dtype):
    if device.simulated and dtype != "float32":
        pytest.skip("too many launches for the simulated GPU")
    signature = f"x: {'int' if dtype == 'int64' else 'real'}[R, N], m: bool[R, N], k: int[R]"
    statement = f"y[i] = {prefix}{op}[j if m[i, j]](x[i, j], rank=k[i])"
    ops = load_statements(device, signature, statement, verify=True, kept_ranks=(2,), ranks_a_counting_pass=0)
    x = np.repeat(hard_rows(dtype), 15, 0)
    kept = np.random.default_rng(1).random(x.shape) < 0.9
    for ranks in (np.tile(np.arange(-1, 14), 6), np.arange(90) % 2):  # the second need no search
        expected = [sorted_entry(*one, op)[bool(prefix)] for one in zip(x, kept, ranks, strict=True)]
        [found] = device.call(ops.f, x, kept, ranks)
        np.testing.assert_array_equal(found, np.array(expected, found.dtype))
        assert (np.signbit(found) == np.signbit(np.array(expected, found.dtype)))[found == 0].all()
    assert "bisect_ranks" in passes_of(ops)


def test_a_median_of_distances_and_its_gradient(cpu):
    ops = load_statements(cpu, "x: real[N, D]", "y = min[i, j in 0:i](sum[d]((x[i, d] - x[j, d])**2), rank=N * N // 4)")
    x = np.random.default_rng(0).normal(size=(90, 40)).astype(np.float32)
    i, j = np.tril_indices(90, -1)
    distances = ((x[i] - x[j]).astype(float) ** 2).sum(1)
    at, slope = np.argsort(distances)[90 * 90 // 4], np.zeros_like(x)
    slope[[i[at], j[at]]] = np.outer([2, -2], x[i[at]] - x[j[at]])
    value, gradients = ops.f.value_and_grad(x)
    np.testing.assert_allclose(value, distances[at], rtol=1e-5)
    np.testing.assert_allclose(gradients.x, slope, rtol=1e-5)
    assert "bisect_ranks" in passes_of(ops)


def test_many_ranks_are_sorted_and_few_take_no_memory_for_the_terms(cpu):
    x = np.random.default_rng(0).normal(size=3000)
    ops = load_statements(cpu, "x: real[N], k: int[K]", "y[q] = max[j](x[j], rank=k[q])")
    np.testing.assert_array_equal(ops.f(x, np.arange(3000)), np.sort(x)[::-1])
    assert "bisect_ranks" not in passes_of(ops)
    np.testing.assert_array_equal(ops.f(x, np.array([2999, 3, 1500])), np.sort(x)[::-1][[2999, 3, 1500]])
    assert "bisect_ranks" in passes_of(ops) and plans_of(ops)[-1].workspace < x.nbytes
