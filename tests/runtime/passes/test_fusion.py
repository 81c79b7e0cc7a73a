"""Fused nests against PyTorch: at sizes that switch fusion on, and where its precondition only just fails."""

import numpy as np
import pytest
import torch

from benchmarks.sets import FIELD, spec_of
from tests.devices import check_against_torch, load_statements, passes_of, step_names
from tests.project.test_workloads import check

RNG = np.random.default_rng(0)
AT_REAL_SIZES = {
    "rotate": ((20_011,), "fuse_nests"),
    "springs": ((3001, 20_011), "store_terms"),
    "mesh_area": ((5003,), "store_terms"),
    "matern": ((301, 257, 3, 2), "fuse_nests"),
    "yukawa": ((301,), "fuse_nests"),
    "ssim": ((3, 67, 131), "inline_temporaries"),
    "column_spread": ((40_003, 256), "single_pass"),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", AT_REAL_SIZES)
def test_with_the_real_thresholds(device, name):
    sizes, fired = AT_REAL_SIZES[name]
    check(device, name, sizes, "float32")
    assert fired in passes_of(device.load(spec_of(FIELD[name])))


@pytest.mark.parametrize("name", [*list(AT_REAL_SIZES)[:-1], "skinning", "edge_softmax", "lorenz96"])
def test_with_tiny_thresholds(tuned, name):
    check(tuned, name, FIELD[name].small, "float64")


def test_a_temporary_of_short_rows_is_never_stored(tuned):
    statements = "t[n, d] = sin(x[n, d]) * sum[e](x[n, e])", "y[n, d] = t[n, (d + 1) % 3] * t[n, d]"
    ops = load_statements(tuned, "x: real[N, 3]", *statements)
    x = RNG.standard_normal((37, 3))
    t = np.sin(x) * x.sum(1, keepdims=True)
    np.testing.assert_allclose(tuned.call(ops.f, x)[0], np.roll(t, -1, 1) * t, rtol=1e-12)
    assert len(step_names(ops)) == 1


@pytest.mark.parametrize(
    ("read", "formula"),
    [
        ("t[wrap(n + 1), d]", lambda t: t.roll(-1, 0)),
        ("t[N - 1 - n, d]", lambda t: t.flip(0)),
        ("t[0, d]", lambda t: t[:1]),
    ],
)
def test_a_read_of_another_point_waits_for_the_whole_array(tuned, read, formula):
    statements = "t[n, d] = tanh(x[n, d] * sum[e](x[n, e]))", f"y[n, d] = {read} * t[n, (d + 1) % 3] * x[n, d]"
    ops = load_statements(tuned, "x: real[N, 3]", *statements)

    def expected(x):
        t = (x * x.sum(1, keepdim=True)).tanh()
        return formula(t) * t.roll(-1, 1) * x

    check_against_torch(tuned, ops.f, expected, [(37, 3)])


def test_nests_that_read_an_array_in_different_orders_stay_apart(device):
    ops = load_statements(device, "x: real[M, N], z: real[N, M]", "y := x[i, j] * exp(z[j, i])")
    check_against_torch(device, ops.f, lambda x, z: (x * z.T.exp()).sum(), [(128, 128)] * 2)
    assert "fuse_nests" not in passes_of(ops)


def test_a_nest_does_not_move_past_one_that_overwrites_what_it_reads(tuned):
    ops = load_statements(
        tuned,
        "x: real[N, 3]",
        "u[n, d] = x[n, d] * sum[e](x[n, e])",
        "a[n, d] = u[n, (d + 1) % 3] * x[n, d]",
        "u[n, d] += u[wrap(n + 1), d]",
        "y[n, d] = a[n, (d + 2) % 3] * u[n, d] + x[n, d]",
    )

    def expected(x):
        u = x * x.sum(1, keepdim=True)
        return (u.roll(-1, 1) * x).roll(-2, 1) * (u + u.roll(-1, 0)) + x

    check_against_torch(tuned, ops.f, expected, [(37, 3)])


TWO_ENDS = "x: real[N, 3], a: int[E], b: int[E]", "y: real[N, 3]"


@pytest.mark.parametrize("deterministic", [False, True])
def test_scatters_with_masks_and_columns_of_their_own_share_a_pass(tuned, deterministic):
    ops = load_statements(
        tuned,
        *TWO_ENDS,
        "y[a[e], d] += x[b[e], d] where d in 0:3 if x[a[e], 0] > 0",
        "y[b[e], d + 1] -= x[a[e], d] * x[b[e], d] where d in 0:2",
        "y[b[e], 1] += x[a[e], 2]",
        force=["store_terms"],
    )
    x, (a, b) = RNG.standard_normal((123, 3)), RNG.integers(0, 123, (2, 301))
    expected = np.zeros_like(x)
    np.add.at(expected, a, x[b] * (x[a, :1] > 0))
    np.add.at(expected[:, 1:], b, -(x[a] * x[b])[:, :2])
    np.add.at(expected[:, 1], b, x[a, 2])
    np.testing.assert_allclose(tuned.call(ops.f, x, a, b, deterministic=deterministic)[0], expected, atol=1e-11)
    assert "store_terms" in passes_of(ops)


def test_a_scatter_does_not_wait_past_a_read_of_its_destination(tuned):
    statements = "y[a[e], d] += x[b[e], d]", "s[e] = sum[d](y[b[e], d])", "y[b[e], d] += s[e] * x[a[e], d]"
    ops = load_statements(tuned, *TWO_ENDS, *statements, force=["store_terms"])
    x, (a, b) = RNG.standard_normal((23, 3)), RNG.integers(0, 23, (2, 301))
    expected = np.zeros_like(x)
    np.add.at(expected, a, x[b])
    np.add.at(expected, b, expected[b].sum(1, keepdims=True) * x[a])
    np.testing.assert_allclose(tuned.call(ops.f, x, a, b)[0], expected, atol=1e-10)


@pytest.mark.parametrize(("end", "stray"), [(0, 123), (1, -1), (1, 2**40)])
def test_a_stray_subscript_is_still_reported(tuned, end, stray):
    statements = "y[a[e], d] += x[b[e], d] - x[a[e], d]", "y[b[e], d] -= x[b[e], d] - x[a[e], d]"
    ops, ends = load_statements(tuned, *TWO_ENDS, *statements, force=["store_terms"]), RNG.integers(0, 23, (2, 301))
    ends[end, 200] = stray
    with pytest.raises(IndexError, match=f"subscript {stray} is out of range"):
        tuned.call(ops.f, np.ones((123, 3)), *ends)
    assert "store_terms" in passes_of(ops)


def test_a_subscript_that_a_condition_spares_is_not_checked(tuned):
    statements = "y[a[e], d] += x[a[e], d]", "y[b[e], d] += x[a[e], d] * x[b[e], d] where d in 0:3 if b[e] >= 0"
    ops = load_statements(tuned, *TWO_ENDS, *statements, force=["store_terms"])
    x, a, b = RNG.standard_normal((123, 3)), RNG.integers(0, 123, 301), RNG.integers(-30, 123, 301)
    expected = np.zeros_like(x)
    np.add.at(expected, a, x[a])
    np.add.at(expected, b[b >= 0], (x[a] * x[b])[b >= 0])
    np.testing.assert_allclose(tuned.call(ops.f, x, a, b)[0], expected, atol=1e-11)
    assert "store_terms" in passes_of(ops)


def test_stored_terms_keep_the_accuracy_of_a_long_sum(cpu):
    ops = load_statements(cpu, *TWO_ENDS, "y[a[e], d] += x[b[e], d]", "y[b[e], d] += x[a[e], d]", force=["store_terms"])
    a = np.zeros(1_000_000, np.int64)
    np.testing.assert_allclose(cpu.call(ops.f, np.full((300, 3), 0.1, np.float32), a, a)[0][0], 200_000, rtol=1e-5)
    assert "store_terms" in passes_of(ops)


@pytest.mark.parametrize(
    "square",
    ["(x[n, d] - m[d])**2", "(m[d] - x[n, d])**2", "(-(x[n, d] - m[d]))**2", "(m[d] - x[n, d]) * (m[d] - x[n, d])"],
)
@pytest.mark.parametrize("mean", ["mean[n](x[n, d])", "sum[n](x[n, d]) * (1 / N)"])
def test_every_spelling_of_a_variance_takes_one_pass(cpu, mean, square):
    ops = load_statements(cpu, "x: real[N, D]", f"m[d] = {mean}", f"y[d] = mean[n]({square})")
    x = (RNG.standard_normal((20_000, 64)) + 1000).astype(np.float32)
    np.testing.assert_allclose(cpu.call(ops.f, x)[0], x.astype(float).var(0), rtol=1e-4)
    assert "single_pass" in passes_of(ops)


@pytest.mark.parametrize("length", [17, 18, 33, 40])
def test_a_periodic_row_is_read_on_both_sides_of_its_seam(tuned, length):
    statement = "y[b, i] = x[b, wrap(i + 1)] * x[b, wrap(i - 2)] + x[b, wrap(i - 17)] + x[b, i]"
    ops = load_statements(tuned, "x: real[B, N]", statement, force=["split_wrapped_reads"])
    check_against_torch(tuned, ops.f, lambda x: x.roll(-1, 1) * x.roll(2, 1) + torch.roll(x, 17, 1) + x, [(3, length)])
    assert "split_wrapped_reads" in passes_of(ops)


def test_a_resident_loop_outlives_the_stores_that_fusion_drops(tuned):
    statements = [
        "f: real[N, 3]",
        "f[a[e], d] += x[b[e], d]",
        "f[b[e], d] -= x[a[e], d]",
        "y[n, d] = x[n, d]",
        "for t in 0:6:",
        "    y[n, d] = sin(y[n, (d + 1) % 3]) + f[n, d]",
    ]
    ops = load_statements(tuned, TWO_ENDS[0], *statements, force=["store_terms", "resident_loops"])
    x, (a, b) = RNG.random((40, 3)), RNG.integers(0, 40, (2, 90))
    f, y = np.zeros_like(x), x
    np.add.at(f, a, x[b])
    np.add.at(f, b, -x[a])
    for _ in range(6):
        y = np.sin(np.roll(y, -1, 1)) + f
    np.testing.assert_allclose(tuned.call(ops.f, x, a, b)[0], y)
    assert {"store_terms", "resident_loops"} <= set(passes_of(ops))
