"""Column sums that are collected by the nest that goes through their terms row by row, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm

from tests.devices import change_targets, check_against_torch, load_statements, passes_of
from tkc.runtime.cpu.host import Processor

SIXTEEN_REGISTERS = Processor("x86_64-linux-gnu", "haswell", "+avx2")

CASES = {
    "bias": (
        ["x: real[B, N], b: real[N]", "y[r, n] = tanh(x[r, n] + b[n])"],
        lambda x, b: (x + b).tanh(),
        lambda rows, columns: [(rows, columns), (columns,)],
    ),
    "layernorm": (
        [
            "x: real[B, N], scale: real[N], shift: real[N]",
            "centre[r] = mean[n](x[r, n])",
            "spread[r] = mean[n]((x[r, n] - centre[r])**2)",
            "y[r, n] = (x[r, n] - centre[r]) / sqrt(spread[r] + 1e-5) * scale[n] + shift[n]",
        ],
        lambda x, scale, shift: layer_norm(x, scale.shape, scale, shift),
        lambda rows, columns: [(rows, columns), (columns,), (columns,)],
    ),
    "clouds": (
        ["x: real[N, D], z: real[M, D], v: real[M]", "y[i] = sum[j](exp(-sum[d]((x[i, d] - z[j, d])**2)) * v[j])"],
        lambda x, z, v: (-torch.cdist(x, z).square()).exp() @ v,
        lambda rows, columns: [(rows, 2), (columns, 2), (columns,)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_column_sums_ride(tuned, name):
    lines, formula, shapes = CASES[name]
    ops = load_statements(tuned, *lines)
    for rows, columns in ((1203, 21), (520, 64), (3, 700)):
        check_against_torch(tuned, ops.f, formula, shapes(rows, columns))
    assert "fuse_column_sums" in passes_of(ops)


def test_zero_cotangent_cancels_an_infinite_term_of_a_column(tuned):
    ops = load_statements(tuned, "x: real[N], z: real[M]", "y[i] = sum[j](exp(x[i] * z[j]))")
    x, z, cotangent = np.linspace(-1, 1, 700), np.linspace(1, 2, 90), np.ones(700)
    x[5], cotangent[5] = 1e4, 0
    kept = np.delete(x, 5)[:, None]
    gradients = tuned.pull(ops.f, [x, z], [cotangent])[1]
    np.testing.assert_allclose(gradients["z"], (kept * np.exp(kept * z)).sum(0))
    np.testing.assert_allclose(gradients["x"], np.insert(np.exp(kept * z) @ z, 5, 0))


@pytest.mark.parametrize("points", [(7, 50_003), (50_003, 7)])
def test_costly_terms_ride_though_their_sums_outnumber_the_registers(cpu, points):
    lines, formula, _ = CASES["clouds"]
    ops = load_statements(cpu, *lines)
    change_targets(ops, lambda target: setattr(target, "processor", SIXTEEN_REGISTERS))
    check_against_torch(cpu, ops.f, formula, [(points[0], 3), (points[1], 3), (points[1],)], "float32")
    assert "fuse_column_sums" in passes_of(ops)


@pytest.mark.parametrize("points", [(2048, 2048), (1501, 2203)])
def test_column_sums_ride_after_their_own_nests_were_fused(cpu, points):
    lines, formula, _ = CASES["clouds"]
    ops = load_statements(cpu, *lines)
    check_against_torch(cpu, ops.f, formula, [(points[0], 3), (points[1], 3), (points[1],)], "float32")
    assert {"fuse_nests", "fuse_column_sums"} <= set(passes_of(ops))


def test_column_sums_along_the_lanes_alone(tuned):
    ops = load_statements(
        tuned,
        "x: real[N, B], scale: real[N]",
        "centre[r] = mean[n](x[n, r])",
        "spread[r] = mean[n]((x[n, r] - centre[r])**2)",
        "y[n, r] = tanh((x[n, r] - centre[r]) / sqrt(spread[r] + 1e-5) * scale[n])",
    )

    def formula(x, scale):
        return layer_norm(x.T, scale.shape, scale).T.tanh()

    for rows in (12, 24, 40):
        check_against_torch(tuned, ops.f, formula, [(32, rows), (32,)])


@pytest.mark.parametrize("condition", ["v[i] > 0", "x[k, i, 0] > 0", "x[k, 0, j] > 0", "k != k"])
def test_filtered_column_sums_are_zero_where_no_term_passes(tuned, condition):
    signature = "x: real[K, M, N], v: real[M], z: real[K, N, M]"
    ops = load_statements(tuned, signature, f"y[i, j] = sum[k if {condition}](x[k, i, j] * v[i] * z[k, j, i])")

    def formula(x, v, z):
        k, i, j = torch.meshgrid(*map(torch.arange, x.shape), indexing="ij")
        return (x * v[i] * z[k, j, i] * eval(condition, {"x": x, "v": v, "k": k, "i": i, "j": j})).sum(0)

    check_against_torch(tuned, ops.f, formula, [(4, 16, 33), (16,), (4, 33, 16)])
    assert "fuse_column_sums" in passes_of(ops)
