"""Recurrent cells against PyTorch's own, and the products that their steps are left with."""

import numpy as np
import pytest

import tkc
from tests.devices import check_against_torch, plans_of
from tests.interpreted import kernel_of, spec_of
from tests.language.test_loops import planned
from tkc.pipeline import PassRunner, main_programs
from tkc.runtime.graph.nodes import graph_nodes, is_long_reducer
from tkc.runtime.schedule.launches import Repeat, leaf_steps

torch = pytest.importorskip("torch")

LSTM_AS_SCAN = """
kernel f(x: real[T, B, K], wi: real[4 * H, K], wh: real[4 * H, H]) -> y:
    u[t, b, g] = sum[c](x[t, b, c] * wi[g, c])
    s: real[T, 2, B, H]
    def gate(t, b, g) = u[t, b, g] + sum[j](wh[g, j] * s[pad(t - 1), 1, b, j])
    def kept(t, b, i) = sigmoid(gate(t, b, H + i)) * s[pad(t - 1), 0, b, i]
    def cell(t, b, i) = kept(t, b, i) + sigmoid(gate(t, b, i)) * tanh(gate(t, b, 2 * H + i))
    s[t, p, b, i] = cell(t, b, i) if p == 0 else sigmoid(gate(t, b, 3 * H + i)) * tanh(cell(t, b, i)) scan t
    y[t, b, i] = s[t, 1, b, i]
"""
LSTM_AS_LOOP = """
kernel f(x: real[T, B, K], wi: real[4 * H, K], wh: real[4 * H, H]) -> y:
    h: real[B, H]
    c: real[B, H]
    y: real[T, B, H]
    for t in 0:T:
        z[b, g] = sum[k](x[t, b, k] * wi[g, k]) + sum[j](h[b, j] * wh[g, j])
        c[b, i] = sigmoid(z[b, H + i]) * c[b, i] + sigmoid(z[b, i]) * tanh(z[b, 2 * H + i]) where i in 0:H
        h[b, i] = sigmoid(z[b, 3 * H + i]) * tanh(c[b, i])
        y[t, b, i] = h[b, i]
"""
GRU_AS_SCAN = """
kernel f(x: real[T, B, K], wi: real[3 * H, K], wh: real[3 * H, H]) -> h:
    u[t, b, g] = sum[c](x[t, b, c] * wi[g, c])
    h: real[T, B, H]
    def v(t, b, g) = sum[j](wh[g, j] * h[pad(t - 1), b, j])
    def z(t, b, i) = sigmoid(u[t, b, H + i] + v(t, b, H + i))
    def new(t, b, i) = tanh(u[t, b, 2 * H + i] + sigmoid(u[t, b, i] + v(t, b, i)) * v(t, b, 2 * H + i))
    h[t, b, i] = (1 - z(t, b, i)) * new(t, b, i) + z(t, b, i) * h[pad(t - 1), b, i] scan t
"""


def lstm(x, wi, wh):
    zeros = x.new_zeros(1, x.shape[1], wh.shape[1])
    return torch.lstm(x, (zeros, zeros), [wi, wh], False, 1, 0.0, True, False, False)[0]


def gru(x, wi, wh):
    return torch.gru(x, x.new_zeros(1, x.shape[1], wh.shape[1]), [wi, wh], False, 1, 0.0, True, False, False)[0]


CELLS = {"lstm_scan": (LSTM_AS_SCAN, lstm, 4), "lstm_loop": (LSTM_AS_LOOP, lstm, 4), "gru": (GRU_AS_SCAN, gru, 3)}


@pytest.mark.parametrize("name", CELLS)
def test_against_torch(device, name):
    spec, formula, gates = CELLS[name]
    module = device.prepare(tkc.load(spec, order=1), least_cell_terms=1, verify=True)
    check_against_torch(device, module.f, formula, [(4, 3, 2), (3 * gates, 2), (3 * gates, 3)])
    assert all(any(isinstance(step, Repeat) and step.turns for step in plan.steps) for plan in plans_of(module))


@pytest.mark.parametrize("name", CELLS)
def test_a_step_has_one_product_in_each_direction(name):
    def products(steps):
        for loop in (step for step in steps if isinstance(step, Repeat)):
            yield from products(loop.steps)
            launches = leaf_steps(loop.steps) if loop.counter.high > 40 else ()
            nests = (step.nest for step in launches if not step.gate)
            yield from {nest.name for nest in nests if any(map(is_long_reducer, graph_nodes(nest.effects)))}

    for plan in planned(CELLS[name][0], T=50, B=32, K=64, H=64):
        assert len(list(products(plan.steps))) == 1


def fired(text):
    main_programs(kernel_of(text), 1, runner := PassRunner())
    return runner.fired


@pytest.mark.parametrize(
    ("value", "formula"),
    [
        ("g(i) * g(N + i + 1)", lambda g, y: g[:4] * g[5:9]),
        ("g(N + i) * g(2 * N + i)", lambda g, y: g[4:8] * g[8:]),
        ("g(i) * (g(2 * N + i) if i > 0 else 1)", lambda g, y: g[:4] * torch.cat([y.new_ones(1), g[9:]])),
    ],
)
def test_blocks_that_leave_a_gap_stay_apart(cpu, value, formula):
    text = f"""(w: real[3 * N, N], x: real[N]) -> y:; y[i] = x[i]; def g(i) = sum[j](w[i, j] * y[j]);
    for t in 0:2:;> y[i] = sin({value}) where i in 0:N"""

    def plain(w, y):
        for _ in range(2):
            y = formula(w @ y, y).sin()
        return y

    assert "join_shifted_sums" not in fired(text)
    check_against_torch(cpu, tkc.load(spec_of(text), order=1).f, plain, [(12, 4), (4,)])


def test_blocks_are_not_read_where_a_condition_spares_them(cpu):
    text = """(w: real[M, N], x: real[N]) -> y:; y[i] = x[i]; def g(i) = sum[j](w[i, j] * y[j]);
    for t in 0:2:;> y[i] = g(i) + (g(N + i) if x[i] > 0 else 0) where i in 0:N"""
    kernel, w, x = tkc.load(spec_of(text), order=0).f, np.arange(4.0).reshape(2, 2), -np.ones(2)
    np.testing.assert_array_equal(kernel(w, x), w @ w @ x)
    with pytest.raises(IndexError):
        kernel(w, -x)


@pytest.mark.parametrize(
    ("signature", "header", "sinks"),
    [("x: real[T, N]", "0:T", True), ("x: real[T, N]", "0:T while y[0] < 2", False), ("x: real[T, K]", "0:T", False)],
)
def test_a_weights_gradient_leaves_the_loop_if_its_terms_can_be_kept(signature, header, sinks):
    text = f"""({signature}, w: real[N, N]) -> y:; y: real[N]; for t in {header}:;
    > y[i] = sin(x[t, 0] + sum[j](w[i, j] * y[j]))"""
    assert ("sink_sums" in fired(text)) == sinks
