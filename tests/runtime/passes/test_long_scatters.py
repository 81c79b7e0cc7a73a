"""The promised accuracy of a scatter, however its terms are spread, against sums in extended precision.

Each destination starts at 1 and each term is just under half a unit in its last place, so a plain chain loses them all.
"""

import numpy as np
import pytest

from tests.devices import assert_close

SPEC = """
kernel rows(start: real[K, D], x: real[N, D], at: int[N]) -> y:
    y[k, d] = start[k, d]
    y[at[n], d] += x[n, d]

kernel complex_rows(start: complex[K, D], x: complex[N, D], at: int[N]) -> y:
    y[k, d] = start[k, d]
    y[at[n], d] += x[n, d]

kernel columns(start: real[D, K], x: real[D, N], at: int[N]) -> y:
    y[d, k] = start[d, k]
    y[d, at[n]] += x[d, n]

kernel batched(start: real[B, K, D], x: real[B, N, D], at: int[B, N]) -> y:
    y[b, k, d] = start[b, k, d]
    y[b, at[b, n], d] += x[b, n, d] where n in 0:N if at[b, n] >= 0

kernel ragged(start: real[K, D], x: real[N, D], at: int[N], ptr: int[R + 1]) -> y:
    y[k, d] = start[k, d]
    y[at[n], d] += x[n, d] where r in 0:R, n in ptr[r]:ptr[r + 1]

kernel summed(start: real[K, D], x: real[N, D, J], at: int[N]) -> y:
    y[k, d] = start[k, d]
    y[at[n], d] += sum[j](x[n, d, j])

kernel segments(x: real[2, D], ptr: int[R + 1]) -> y:
    y[r, d] = sum[n in ptr[r]:ptr[r + 1]](x[min(max(n, 0), 1), d])

kernel lookup(table: real[K, D], at: int[N]) -> y:
    y[n, d] = table[at[n], d]

kernel least(x: real[N], centre: real[K]) -> y:
    y[n] = min[k](abs(x[n] - centre[k]))
"""
PROMISE = {"float32": 1e-5, "float64": 1e-12}
CROWD = {"float32": 400, "float64": 12_000}  # terms, of which a plain chain loses more than is promised


def skewed(rows, width, dtype, others=300):
    """The first row, one in the middle and the last are crowded."""
    rng = np.random.default_rng(0)
    at = rng.permutation(np.r_[np.repeat([0, rows // 2, rows - 1], CROWD[dtype]), rng.integers(0, rows, others)])
    x = rng.uniform(0.45, 0.49, (len(at), width)) * np.finfo(dtype).eps
    x[(at != 0) & (at != rows // 2) & (at != rows - 1)] *= 1e-3 / np.finfo(dtype).eps
    return np.ones((rows, width), dtype), x.astype(dtype), at


def exact(start, x, at):
    total = start.astype(np.clongdouble if start.dtype.kind == "c" else np.longdouble)
    with np.errstate(invalid="ignore"):
        np.add.at(total, at, x.astype(total.dtype))
    return total


def check(found, expected):
    assert_close(found, expected, rtol=PROMISE[found.real.dtype.name])


@pytest.mark.parametrize("dtype", PROMISE)
@pytest.mark.parametrize(("rows", "width"), [(4, 3), (70, 1), (211, 8), (20_011, 1)])
def test_crowded_rows(backend, rows, width, dtype):
    start, x, at = skewed(rows, width, dtype)
    check(backend.call(backend.load(SPEC, ptx=True).rows, start, x, at)[0], exact(start, x, at))


@pytest.mark.parametrize("dtype", PROMISE)
@pytest.mark.parametrize("deterministic", [False, True])
def test_values_that_are_not_finite_stay_in_their_elements(tuned, dtype, deterministic):
    start, x, at = skewed(211, 8, dtype)
    first, second = np.flatnonzero(at == 0)[[5, 200]]
    x[first, :4], x[second, 2] = [np.inf, -np.inf, np.inf, np.nan], -np.inf
    check(
        tuned.call(tuned.load(SPEC, ptx=True).rows, start, x, at, deterministic=deterministic)[0], exact(start, x, at)
    )


@pytest.mark.parametrize("terms", [128, 129])
def test_rows_on_either_side_of_the_limit(tuned, terms):
    """Every row is as crowded as can be, so the wide sums fill their room."""
    at = np.random.default_rng(0).permutation(np.repeat([3, 4, 100, 210], terms))
    start, x = np.ones((211, 8), "f"), np.arange(8 * len(at), dtype="f").reshape(-1, 8)
    np.testing.assert_array_equal(tuned.call(tuned.load(SPEC, ptx=True).rows, start, x, at)[0], exact(start, x, at))


@pytest.mark.parametrize("dtype", PROMISE)
def test_complex_terms(tuned, dtype):
    start, x, at = skewed(211, 5, dtype)
    start, x = start * (1 - 1j), x - 1j * x[:, ::-1]
    check(tuned.call(tuned.load(SPEC, ptx=True).complex_rows, start, x, at)[0], exact(start, x, at))


def test_other_shapes_of_subscripts(tuned):
    ops, (start, x, at) = tuned.load(SPEC, ptx=True), skewed(211, 8, "float32")
    expected = exact(start, x, at)
    check(tuned.call(ops.columns, start.T.copy(), x.T.copy(), at)[0], expected.T)
    check(tuned.call(ops.ragged, start, x, at, np.array([0, 0, 7, 900, len(at)]))[0], expected)
    skipped = np.where(at == 0, -1, at)
    (found,) = tuned.call(ops.batched, np.stack([start] * 2), np.stack([x] * 2), np.stack([skipped, at]))
    check(found, np.stack([exact(start, x[at > 0], at[at > 0]), expected]))


@pytest.mark.parametrize("width", [1, 8])
def test_terms_that_are_sums_themselves(tuned, width):
    start, x, at = skewed(211, width, "float32")
    parts = np.stack([x / 4, x / 2, x / 4], axis=-1)
    check(tuned.call(tuned.load(SPEC, ptx=True).summed, start, parts, at)[0], exact(start, x, at))


def test_a_bad_subscript_among_crowded_rows(tuned):
    start, x, at = skewed(211, 8, "float32")
    for bad in (-1, 211, 2**62):
        at[77] = bad
        with pytest.raises(IndexError, match=f"subscript {bad} is out of range"):
            tuned.call(tuned.load(SPEC, ptx=True).rows, start, x, at)


def test_gradients_of_lookups_and_minima(backend):
    ops, (table, cotangent, at) = backend.load(SPEC, ptx=True), skewed(211, 8, "float32")
    cotangent[np.unique(at, return_index=True)[1]] = 1
    expected = exact(0 * table, cotangent, at)
    check(backend.pull(ops.lookup, [table, at], [cotangent])[1]["table"], expected)
    points = [at.astype("f") - 0.25, np.arange(211, dtype="f")]
    check(backend.pull(ops.least, points, [cotangent[:, 0].copy()])[1]["centre"], expected[:, 0])


def test_half_precision(device):
    start, x, at = np.zeros((70, 2), "e"), np.ones((5000, 2), "e"), np.zeros(5000, int)
    assert device.call(device.load(SPEC, ptx=True).rows, start, x, at)[0][0].tolist() == [5000, 5000]


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", PROMISE)
@pytest.mark.parametrize("deterministic", [False, True])
def test_word_frequencies(device, dtype, deterministic):
    at = np.random.default_rng(0).zipf(1.2, 1_000_000) % 50_000
    start, x = np.zeros((50_000, 32), dtype), np.broadcast_to(np.array(0.1, dtype), (len(at), 32))
    (found,) = device.call(device.load(SPEC).rows, start, x, at, deterministic=deterministic)
    check(found, start + np.bincount(at, minlength=50_000)[:, None] * np.longdouble(x[0, 0]))


@pytest.mark.heavy
def test_many_owners_that_keep_their_order(device):
    start, x = np.ones((2**16, 100), "f"), np.broadcast_to(np.float32(5.9e-8), (2**16, 400))
    expected = np.ones(start.shape)
    expected[:, 7] += 400 * np.float64(x[0, 0])
    check(device.call(device.load(SPEC).columns, start, x, np.full(400, 7), deterministic=True)[0], expected)


@pytest.mark.heavy
def test_a_very_long_ragged_sum(cpu):
    x = np.float32([[1], [2.0**-39.1]]).repeat(16, 1)
    check(cpu.load(SPEC).segments(x, np.array([0, 2 * 10**7])), 1 + 2e7 * x[1:].astype(float))
