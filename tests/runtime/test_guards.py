"""A reducer with checked reads stays free of a ragged loop around it, and still reports just the reads that run."""

import numpy as np
import pytest
import torch

from tests.devices import assert_close, load_statements
from tkc.commands.dry_run import assumed_target, calls_of, traced_nests
from tkc.runtime.call.binding import dense_operand
from tkc.runtime.graph.nodes import graph_nodes

AGGREGATE = (
    "x: real[N, D], p: int[G + 1], at: int[E], w: real[D, K]",
    "h[g, d] = tanh(sum[e in p[g]:p[g + 1]](x[at[e], d]))",
    "y[g, k] = sum[d](h[g, d] * w[d, k])",
)
WEIGHTED = (
    "x: real[N], p: int[G + 1], at: int[G, S], to: int[E]",
    "y: real[N]",
    "y[to[e]] += sum[s](x[at[g, s]]) where g in 0:G, e in p[g]:p[g + 1]",
)
POINTERS = np.array([0, 3, 3, 40])


def test_the_gradient_sums_a_row_once_and_not_for_each_of_its_terms(cpu):
    module, target = load_statements(cpu, *AGGREGATE), assumed_target("cpu")
    layouts = [("float32", (900, 8)), ("int64", (4,)), ("int64", (5000,)), ("float32", (8, 6))]
    calls = calls_of(module.f.declaration, [dense_operand(*one, "cpu") for one in layouts], {}, target)
    nodes = graph_nodes(effect for nest in traced_nests(calls["gradients"].request, target) for effect in nest.effects)
    rows = [node for node in nodes if node.op == "sum" and any(axis.is_ragged for axis in node.axes)]
    assert rows and not any(axis.is_ragged for node in rows for axis in node.free)


def test_that_gradient_agrees_with_pytorch(device):
    rng = np.random.default_rng(0)
    x, w, at = rng.standard_normal((9, 5)) / 4, rng.standard_normal((5, 2)), rng.integers(0, 9, 40)

    def peer(x, w):
        return torch.stack([part.sum(0) for part in x[at].split(np.diff(POINTERS).tolist())]).tanh() @ w

    expected, pullback = torch.func.vjp(peer, torch.tensor(x), torch.tensor(w))
    kernel = load_statements(device, *AGGREGATE).f
    _, gradients = device.pull(kernel, [x, POINTERS, at, w], [expected.cos().numpy()])
    for ours, theirs in zip(gradients.values(), pullback(expected.cos()), strict=True):
        assert_close(ours, theirs.numpy(), rtol=1e-10, atol=1e-13)


def test_only_a_row_with_steps_checks_the_reducer(device):
    kernel, x, to = load_statements(device, *WEIGHTED).f, np.arange(1.0, 6.0), np.arange(40) % 5
    at = np.array([[0, 1], [7, -9], [2, 4]])
    expected = np.bincount(to, np.repeat([3.0, 8.0], [3, 37]))
    assert_close(device.call(kernel, x, POINTERS, at, to)[0], expected)
    with pytest.raises(IndexError, match="out of range for axis 0 of x"):
        device.call(kernel, x, np.array([0, 3, 4, 40]), at, to)
    for place in (0, 3, 39):
        with pytest.raises(IndexError, match="subscript 5 is out of range for axis 0 of y"):
            device.call(kernel, x, POINTERS, at, np.where(np.arange(40) == place, 5, to))
