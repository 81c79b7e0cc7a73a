"""A reducer with checked reads stays free of the loops around it, and still reports just the reads that run."""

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


HEAD = "y[g] = sum[m](rsqrt(1 + sum[k]((h[g, k] - c[m, k])**2)))"
BAGS = {
    "ragged": ("at: int[E], p: int[G + 1]", "sum[e in p[g]:p[g + 1] if at[e] >= 0](sum[d](x[at[e], d] * w[d, k]))"),
    "padded": ("at: int[G, L]", "sum[l if at[g, l] >= 0](tanh(sum[d](x[at[g, l], d] * w[d, k])))"),
}


def load_bags(device, kind):
    integers, total = BAGS[kind]
    signature = f"x: real[N, D], w: real[D, K], c: real[M, K], {integers}"
    return load_statements(device, signature, f"h[g, k] = tanh({total})", HEAD)


@pytest.mark.parametrize(("kind", "integers"), [("ragged", [(2000,), (21,)]), ("padded", [(20, 96)])])
def test_a_filter_does_not_make_the_gradient_sum_a_bag_for_each_of_its_terms(cpu, kind, integers):
    layouts = [*(("float32", one) for one in [(9000, 32), (32, 24), (512, 24)]), *(("int64", one) for one in integers)]
    declaration, target = load_bags(cpu, kind).f.declaration, assumed_target("cpu")
    calls = calls_of(declaration, [dense_operand(*one, "cpu") for one in layouts], {}, target)
    nodes = graph_nodes(effect for nest in traced_nests(calls["gradients"].request, target) for effect in nest.effects)
    bags = [node for node in nodes if node.op == "sum" and node.dtype == "float32" and node.risky]
    bags = [node for node in bags if any(axis.is_ragged or axis.nominal == 96 for axis in node.axes)]
    assert bags and not any(axis.is_ragged or axis.nominal == 96 for node in bags for axis in node.free)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", BAGS)
@pytest.mark.parametrize("length", [20, 150])
def test_the_gradient_of_filtered_bags_agrees_with_pytorch(device, kind, length):
    rng = np.random.default_rng(0)
    floats = [rng.standard_normal(shape) / 4 for shape in [(50, 18), (18, 20), (40, 20)]]
    at = rng.integers(-20, 50, (4, length))
    at[2] = -1

    def peer(x, w, c):
        terms = x[at.clip(0)] @ w * torch.tensor(at >= 0)[..., None]
        h = (terms.tanh() if kind == "padded" else terms).sum(1).tanh()
        return (1 + (h[:, None] - c).square().sum(2)).rsqrt().sum(1)

    expected, pullback = torch.func.vjp(peer, *map(torch.tensor, floats))
    integers = [at] if kind == "padded" else [at.ravel(), np.arange(5) * length]
    _, gradients = device.pull(load_bags(device, kind).f, [*floats, *integers], [expected.cos().numpy()])
    for ours, theirs in zip(gradients.values(), pullback(expected.cos()), strict=True):
        assert_close(ours, theirs.numpy(), rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("loop", ["e in p[g]:p[g + 1]", "e in 0:E"])
def test_only_a_row_with_a_step_that_passes_its_filter_checks_the_reducer(device, loop):
    signature = "x: real[N], p: int[G + 1], at: int[G, S], on: bool[G, E]"
    statement = f"y[g] = sum[{loop} if on[g, e]](tanh(e * sum[s](x[at[g, s]]) / 999))"
    kernel, x = load_statements(device, signature, statement).f, np.arange(1.0, 6.0)
    pointers, at, on = np.array([0, 3, 9, 40]), np.arange(60).reshape(3, 20) % 5, np.ones((3, 40), bool)
    at[1, 17], on[1] = 7, False
    steps = [np.arange(40) if "0:E" in loop else np.arange(*pointers[g : g + 2]) for g in range(3)]
    expected = np.array([np.tanh(one * 60 / 999).sum() for one in steps]) * [1, 0, 1]
    assert_close(device.call(kernel, x, pointers, at, on)[0], expected, rtol=1e-12)
    for place in (3, 5, 8):
        on[1] = np.arange(40) == place
        with pytest.raises(IndexError, match="subscript 7 is out of range for axis 0 of x"):
            device.call(kernel, x, pointers, at, on)
