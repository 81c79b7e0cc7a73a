"""Const tables, and defs that take arrays."""

import numpy as np
import pytest
import torch

from tests.devices import check_against_torch
from tests.interpreted import arguments_for, check_derivatives
from tests.ir.test_printer import check_with_adjoint
from tests.numba_modules import broadly
from tkc.diagnostics import SpecError
from tkc.ir.printer import format_kernel
from tkc.syntax import limits, read_spec

SPEC = """
const sobel = [[1, 2, 1], [0, 0, 0], [-1, -2, -1]]
const moves = [[0, 1], [2, 0], [1, 3]]
const weights = [5 / 18, 8 / 18, 5 / 18]
const nodes = [(1 - sqrt(0.6)) / 2, 0.5, (1 + sqrt(0.6)) / 2]
const turns = [1, 1j, -1, -1j]
const kept = [True, False, True]
const last = moves[2, 1]

def dot(a, b, i) = sum[k](a[i, k] * b[k])
def twice(a, b, i) = 2 * dot(a, b, i)
def dist2(x, y, i, j) = sum[d]((x[..., i, d] - y[j, d])**2)

kernel edges(x: real[H, W]) -> y:
    y[i, j] := sobel[p, q] * x[i + p, j + q]

kernel walk(x: real[H, W]) -> y:
    y[i, j] = sum[k if kept[k]](weights[k] * x[i + moves[k, 0], j + moves[k, 1]])

kernel integral(x: real[N]) -> y:
    y[i] = sum[k](weights[k] * (x[i] * nodes[k])**4)

kernel mixed(x: real[N, last]) -> y:
    y[i, k] = twice(x, weights, i) * nodes[k] + weights[pad(k - 1, x[i, 0])] * kept[k]

kernel turned(x: real[N]) -> y:
    y[i] = real(turns[wrap(i)] * complex(x[i], 2 * x[i]))

kernel scaled(x: real[N, K], w: real[K]) -> y:
    y[i, k] = x[i, k] * w[k]

kernel stepped(x: real[N, 3]) -> y:
    y[i, k] = x[i, k]
    for t in 0:3:
        y = scaled(y, weights)
        y[i, k] += nodes[t] * x[i, k]

kernel nearest(x: real[..., N, D], y: real[M, D]) -> r:
    r[..., i] = min[j](dist2(x, y, i, j))
"""
WEIGHTS, NODES = (torch.tensor(one) for one in np.polynomial.legendre.leggauss(3)[::-1])
WEIGHTS, NODES = WEIGHTS / 2, (NODES + 1) / 2


def mixed(x):
    shifted = torch.stack([x[:, 0], 0 * x[:, 0], WEIGHTS[1].expand(len(x))], 1)
    return 2 * (x @ WEIGHTS)[:, None] * NODES + shifted


FORMULAS = {
    "edges": (lambda x: (rows := x[:-2] - x[2:])[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:], [(6, 21)]),
    "walk": (lambda x: 5 / 18 * (x[:-2, 1:-2] + x[1:-1, 3:]), [(6, 21)]),
    "integral": (lambda x: x**4 / 5, [(19,)]),
    "mixed": (mixed, [(5, 3)]),
    "turned": (lambda x: x * torch.tensor([1, -2, -1, 2, 1, -2]), [(6,)]),
    "stepped": (lambda x: x * (WEIGHTS**3 + NODES[0] * WEIGHTS**2 + NODES[1] * WEIGHTS + NODES[2]), [(5, 3)]),
    "nearest": (lambda x, y: (x[..., None, :] - y).square().sum(-1).amin(-1), [(2, 5, 3), (4, 3)]),
}
KERNELS = {kernel.name: kernel for kernel in read_spec(SPEC).kernels}


@pytest.mark.parametrize("name", FORMULAS)
def test_against_pytorch(device, name):
    check_against_torch(device, getattr(device.load(SPEC), name), *FORMULAS[name])


@broadly
@pytest.mark.parametrize("name", FORMULAS)
def test_in_numba(emitted, name):
    check_against_torch(emitted, getattr(emitted.load(SPEC), name), *FORMULAS[name], dtype="float32")


@pytest.mark.parametrize("name", ["mixed", "turned", "stepped"])
def test_second_derivatives_and_printing(name):
    check_derivatives(KERNELS[name], arguments_for(KERNELS[name]), order=2)
    check_with_adjoint(KERNELS[name], arguments_for(KERNELS[name]))


def test_a_short_sum_is_the_formula_written_out():
    spec = "const w = [0.25, 1 / 2, 3]\nconst at = [0, 2, 5]\nkernel f(x: real[N]) -> y:\n    y[i] = {}\n"
    formulas = "sum[k](w[k] * x[i + at[k]])", "0.25 * x[i + 0] + 0.5 * x[i + 2] + 3 * x[i + 5]"
    folded, written = (format_kernel(read_spec(spec.format(one)).kernels[0]) for one in formulas)
    assert folded == written


LEVELS = np.random.default_rng(0).normal(size=limits.TABLE_ENTRIES)
LOOKUP = f"""
const levels = {LEVELS.tolist()}
const far = [-2**63, 7, 2**63 - 1]
kernel decode(code: int[N], x: real[1], w: f64[1]) -> y, wide, whole:
    y[i] = levels[code[i]] * x[0]
    wide[i] = levels[code[i]] * w[0]
    whole[i] = far[i % 3] where i in 0:N
"""


def check_lookup(device):
    kernel, code = device.load(LOOKUP, order=0, ptx=True).decode, np.arange(len(LEVELS))[::-1].copy()
    y, wide, whole = device.call(kernel, code, np.ones(1, np.float32), np.ones(1))
    np.testing.assert_array_equal(y, LEVELS[code].astype(np.float32), strict=True)
    np.testing.assert_array_equal(wide, LEVELS[code], strict=True)
    assert whole[:3].tolist() == [-(2**63), 7, 2**63 - 1]
    with pytest.raises(IndexError, match="axis 0 of .?levels"):
        device.call(kernel, code + 1, np.ones(1, np.float32), np.ones(1))


def test_data_picks_from_the_largest_table_in_each_precision(device):
    check_lookup(device)


@broadly
def test_data_picks_in_numba(emitted):
    check_lookup(emitted)


def test_a_larger_table_is_refused():
    with pytest.raises(SpecError, match="limit of 4,096 entries"):
        read_spec(LOOKUP.replace("levels = [", "levels = [0, "))
