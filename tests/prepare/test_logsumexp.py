"""A logsumexp that meets its own terms, at any offset, against PyTorch in double precision on the same terms."""

import numpy as np
import pytest
import torch

from tests.devices import assert_close, load_statements, passes_of, steps_of
from tkc.runtime.graph.nodes import graph_nodes

INF, NAN = np.inf, np.nan
OFFSETS = np.array([0, 1e4, -1e9, 3e30, np.finfo(np.float32).min], np.float32)
Z, ROW = "z[r] = logsumexp[j](x[r, j])", "x[r, i] - logsumexp[j](x[r, j])"

# Each defines `y` as the softmax of the rows of `x`.
SPELLINGS = {
    "temporary": f"{Z}; y[r, i] = exp(x[r, i] - z[r])",
    "inline": f"y[r, i] = exp({ROW})",
    "negated": f"{Z}; y[r, i] = exp(-z[r] + x[r, i])",
    "reversed": f"{Z}; y[r, i] = exp(-(z[r] - x[r, i]))",
    "einstein": "logsumexp z[r] := x[r, j]; y[r, i] = exp(x[r, i] - z[r])",
    "by_def": f"{Z}; def minus(a, b) = a - b; y[r, i] = exp(minus(x[r, i], z[r]))",
    "called": "z = rows(x); y[r, i] = exp(x[r, i] - z[r])",
    "copied": f"{Z}; a[r] = -z[r]; b[r, i] = a[r] where i in 0:N; y[r, i] = exp(b[r, i] + x[r, i])",
    "mean": "t[r] = logsumexp[j](x[r, j]) - log(N); y[r, i] = exp(x[r, i] - t[r]) / N",
    "logarithm": f"l[r, i] = {ROW}; y[r, i] = exp(l[r, i])",
    "chosen": f"{Z}; y[r, i] = exp(x[r, i] - (z[r] if isfinite(z[r]) else 0))",
    "padded": f"{Z}; y[r, i] = exp(x[r, i] - z[pad(r)])",
    "updated": f"{Z}; l[r, i] = x[r, i]; l[r, i] -= z[r]; y[r, i] = exp(l[r, i])",
    "other_term": f"{Z}; u[r, i] = x[r, i]; y[r, i] = exp(u[r, i] - z[r])",
    "widened": f"{Z}; y[r, i] = f32(exp(f64(x[r, i]) - z[r]))",
    "halved": f"{Z}; y[r, i] = exp(x[r, i] / 2 - z[r] / 2)**2",
    "nested": "z[r] = logsumexp[a in 0:2](logsumexp[j if j % 2 == a](x[r, j])); y[r, i] = exp(x[r, i] - z[r])",
    "halves": "z[r] = logaddexp(logsumexp[j in 0:3](x[r, j]), logsumexp[j in 3:N](x[r, j])); "
    "y[r, i] = exp(x[r, i] - z[r])",
    "one_more": "z[r] = logaddexp(x[r, 0], logsumexp[j in 1:N](x[r, j])); y[r, i] = exp(x[r, i] - z[r])",
    "complex": f"{Z}; y[r, i] = abs(exp(1j + x[r, i] - z[r]))",
    "in_a_scan": "z: real[B]; z[r] = logsumexp[j](x[r, j] + 0 * z[pad(r - 1)]) scan r; "
    "y[r, i] = exp(x[r, i] + 0 * z[pad(r - 1)] - z[r])",
    "scanned": f"y: real[B, N]; y[r, i] = exp({ROW}) + 0 * y[pad(r - 1), i] scan r",
}


def kernel(name, signature, results, body):
    return f"kernel {name}({signature}) -> {results}:\n    " + body.replace("; ", "\n    ") + "\n"


ROWS = kernel("rows", "x: real[B, N]", "z", Z)
SPELLED = ROWS + "".join(kernel(name, "x: real[B, N]", "y", body) for name, body in SPELLINGS.items())

SPEC = f"""{ROWS}
kernel softmax(x: real[B, N]) -> y, z:
    {Z}
    y[r, i] = exp(x[r, i] - z[r])

kernel scaled(x: real[B, N], s: real, b: real[B, N]) -> first, second, third, fourth:
    z[r] = logsumexp[j](x[r, j] * s)
    first[r, i] = exp(-z[r] + s * x[r, i])
    f[r] = -logsumexp[j](-(x[r, j] * s))
    second[r, i] = exp(-(x[r, i] * s - f[r]))
    m[r] = logsumexp[j](x[r, j] * s + b[r, j])
    third[r, i] = exp(x[r, i] * s - m[r] + b[r, i])
    fourth[r, i] = exp(b[r, i] - (m[r] - x[r, i] * s))

kernel entropy(x: real[B, N], label: int[B]) -> each, picked:
    {Z}
    each[r] = logsumexp[j](x[r, j]) - x[r, label[r]]
    own[r] = x[r, label[r]]
    picked[r] = z[r] - own[r]

kernel edges(x: real[E], dst: int[E], N: int) -> y:
    z[n] = logsumexp[e if dst[e] == n](x[e]) where n in 0:N
    y[e] = exp(x[e] - z[dst[e]])

kernel attention(q: real[N, D], k: real[M, D], v: real[M, E], b: real[N, M]) -> y:
    s[i, j] = sum[d](q[i, d] * k[j, d]) / sqrt(D) + b[i, j]
    z[i] = logsumexp[j](s[i, j])
    y[i, e] = sum[j](exp(s[i, j] - z[i]) * v[j, e])

kernel twins(x: real[B, N]) -> z:
    z[r] = logsumexp[j](x[r, j] + logsumexp[k in 0:j + 1](0.0))

kernel columns(x: real[N, B]) -> z:
    z[r] = logsumexp[j](x[j, r])
"""


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def scores(columns):
    return normal(len(OFFSETS), columns) + OFFSETS[:, None]


def exact(array):
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


def assert_near(found, expected, what=""):
    assert_close(np.asarray(found), expected.detach().numpy(), rtol=1e-5, atol=1e-6, what=what)


def softmax(x):
    return (x - x.detach().amax(-1, keepdim=True)).softmax(-1)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_softmax(cpu, name):
    x, cotangent = scores(7), normal(7, 5).T
    (y,), gradients = cpu.pull(getattr(cpu.load(SPELLED), name), [x], [cotangent])
    expected = softmax(leaf := exact(x))
    assert_near(y, expected)
    assert_near(gradients["x"], *torch.autograd.grad(expected, leaf, torch.tensor(cotangent).double()))


def test_softmax_beside_its_logsumexp(backend):
    x, cotangents = scores(70), [normal(70, 5).T, normal(5)]
    (y, z), gradients = backend.pull(backend.load(SPEC).softmax, [x], cotangents)
    expected = softmax(leaf := exact(x))
    assert_near(y, expected)
    assert_near(z, leaf.logsumexp(1))
    (through_y,) = torch.autograd.grad(expected, leaf, torch.tensor(cotangents[0]).double())
    assert_near(gradients["x"], through_y + expected * torch.tensor(cotangents[1])[:, None])


def test_tangents_and_second_derivatives(cpu):
    body = f"{Z}; y = sum[r, i](i * exp(x[r, i] - z[r]))"
    f = cpu.load(kernel("f", "x: real[B, N]", "y", body), order=2).f
    x, direction = scores(7), normal(7, 5).T

    def formula(x):
        return (softmax(x) * torch.arange(7)).sum()

    point = exact(x), torch.tensor(direction).double()
    assert_near(f.jvp([x], [direction])[1], torch.autograd.functional.jvp(formula, *point)[1])
    assert_near(f.hvp([x], [direction])[0], torch.autograd.functional.hvp(formula, *point)[1])


def test_a_product_minus_its_own_maximum_is_zero(device):
    x, b = normal(5, 9) * np.float32(1e9), scores(9) / 2
    x[0], x[1] = 123456789, normal(9)
    for y in device.call(device.load(SPEC).scaled, x, 0.3, b):
        assert_close(y.sum(1), np.ones(5), rtol=1e-6)
        assert_close(y[0], np.full(9, 1 / 9), rtol=1e-6)


def test_cross_entropy(device):
    x, label = scores(9), np.array([0, 8, 3, 3, 1])
    losses, gradients = device.pull(device.load(SPEC).entropy, [x, label], [np.ones(5, np.float32)] * 2)
    expected = -softmax(leaf := exact(x)).log()[range(5), label]
    for loss in losses:
        assert_near(loss, expected)
    assert_near(gradients["x"], *torch.autograd.grad(2 * expected.sum(), leaf))


def test_softmax_over_edges(cpu):
    x, dst, edges = scores(4), np.tile(np.arange(5), 4), cpu.load(SPEC).edges
    assert_near(edges(x.T.ravel(), dst, 6).reshape(4, 5).T, softmax(exact(x)))
    with pytest.raises(IndexError):
        edges(x.ravel(), dst, 4)


def test_attention_with_a_row_that_is_all_masked(backend):
    q, k, v, b = normal(19, 20), normal(23, 20), normal(23, 18), np.zeros((19, 23), np.float32)
    b[:, 20:], b[3], b[7] = -1e9, -1e9, OFFSETS[-1]
    cotangent = normal(19, 18)
    (y,), gradients = backend.pull(backend.load(SPEC).attention, [q, k, v, b], [cotangent])
    leaves = list(map(exact, (q, k, v, b)))
    s = leaves[0] @ leaves[1].T / 20**0.5 + leaves[3]
    expected = softmax(s - s.detach() + s.detach().float()) @ leaves[2]  # the scores are rounded as written
    assert_close(y, expected.detach().numpy(), scaled=1e-5)
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(cotangent).double())
    for found, right in zip(gradients.values(), wanted, strict=True):
        assert_close(found, right.numpy(), scaled=1e-5)


def test_infinite_terms_share_the_gradient(backend):
    x, expected = np.zeros((6, 53)), np.zeros((6, 53))
    x[0, 7], x[1, [0, 1, 30, 52]], x[2], x[3], x[4, :-1] = INF, INF, -INF, INF, -INF
    expected[0, 7], expected[1, [0, 1, 30, 52]], expected[3], expected[4, -1] = 1, 0.25, 1 / 53, 1
    x[1, 2], x[5, :2], expected[5] = -INF, (INF, NAN), NAN
    ops, values = backend.load(SPEC), np.array([INF, INF, -INF, INF, 0, NAN])
    (z,), gradients = backend.pull(ops.rows, [x], [np.ones(6)])
    assert_close(z, values)
    assert_close(gradients["x"], expected, rtol=1e-14)
    (z,), gradients = backend.pull(ops.columns, [x.T.copy()], [np.ones(6)])
    assert_close(z, values)
    assert_close(gradients["x"].T, expected, rtol=1e-14)


def test_infinite_terms_with_a_logsumexp_in_them_share_evenly(cpu):
    twins = cpu.load(SPEC).twins
    assert twins.grad([[INF, 0, INF], [-INF] * 3]).x.tolist() == [[0.5, 0, 0.5], [0, 0, 0]]


def test_logaddexp_of_a_logsumexp_at_infinities(cpu):
    lines = "z[r] = logaddexp(s[r], logsumexp[j](x[r, j]))", "y[r] = z[r] - 1"
    x = np.array([[-INF, -INF], [-INF, -INF], [0, 0], [INF, 0], [INF, INF], [0, 0], [0, NAN]])
    s = np.array([-INF, 3, -INF, 0, INF, INF, 0])
    (y,), gradients = cpu.pull(load_statements(cpu, "x: real[B, N], s: real[B]", *lines).f, [x, s], [1.0])
    assert_close(y + 1, np.array([-INF, 3, np.log(2), INF, INF, INF, NAN]), rtol=1e-15)
    assert_close(gradients["s"], np.array([0, 1, 0, 0, 0.5, 1, NAN]))
    assert_close(gradients["x"], np.array([[0, 0], [0, 0], [0.5, 0.5], [1, 0], [0.25, 0.25], [0, 0], [NAN, NAN]]))


PRODUCTS = """
kernel weights(q: real[N, D], k: real[M, D]) -> y:
    z[i] = logsumexp[j](sum[d](q[i, d] * k[j, d]) * 0.3)
    y[i, j] = exp(sum[d](q[i, d] * k[j, d]) * 0.3 - z[i])

kernel mixture(q: real[N, D], k: real[M, D], prior: real[M]) -> z:
    z[i] = logsumexp[j](prior[j] - sum[d]((q[i, d] - k[j, d])**2))
"""


@pytest.mark.parametrize(("rows", "columns", "depth"), [(19, 23, 20), (5, 40, 100), (9, 8, 420)])
def test_terms_that_are_long_sums_have_the_same_bits_in_every_pass(backend, rows, columns, depth):
    ops, q, k = backend.load(PRODUCTS), 1000 * normal(rows, depth), 1000 * normal(columns, depth)
    assert_close(backend.call(ops.weights, q, k)[0].sum(1), np.ones(rows), rtol=1e-5)
    _, gradients = backend.pull(ops.mixture, [q, k, normal(columns)], [1.0])
    assert gradients["prior"].sum() == pytest.approx(rows, rel=1e-5)


def test_long_terms_have_the_same_bits_beside_their_tangents(backend):
    ops, q, k = backend.load(PRODUCTS), 1000 * normal(9, 420), 1000 * normal(8, 420)
    y, _ = backend.get(ops.weights.jvp(*backend.put([[q, k], [normal(420, 9).T, normal(420, 8).T]])))
    assert_close(y.sum(1), np.ones(9), rtol=1e-5)


def test_differences_on_trial_fall_back_at_infinite_terms(tuned):
    x = normal(3, 400)
    ops = load_statements(tuned, "x: real[B, N]", "y[r] = logsumexp[j](x[r, j])")
    assert_near(tuned.call(ops.f, x)[0], exact(x).logsumexp(1))
    assert "speculate_mulz" in passes_of(ops)
    x[0, [5, 399]], x[1] = INF, -INF
    (y,), gradients = tuned.pull(ops.f, [x], [1.0])
    assert y[:2].tolist() == [INF, -INF]
    assert_close(gradients["x"][:2], np.where(x[:2] == INF, 0.5, 0))


def test_two_logsumexps_each_share_a_nest_with_their_own_maximum(cpu):
    lines = "s[i, j] = sum[d](a[i, d] * b[j, d])", "y[i] = logsumexp[j](s[i, j]) + logsumexp[j](s[j, i])"
    ops, a, b = load_statements(cpu, "a: real[N, D], b: real[N, D]", *lines), normal(6, 5), normal(5, 6).T
    s = exact(a) @ exact(b).T
    assert_near(ops.f(a, b), s.logsumexp(0) + s.logsumexp(1))
    for step in steps_of(ops):
        operations = {node.op for node in graph_nodes(step.nest.effects)}
        assert ("max" in operations) == ("exp" in operations)


@pytest.mark.parametrize(("use", "is_stable"), [("s[i, j]", True), ("(s[i, j] > 0)", False)])
def test_a_term_that_is_compared_too_is_not_merely_stable(cpu, use, is_stable):
    lines = "s[i, j] = sum[d](a[i, d] * b[j, d])", f"y[i] = logsumexp[j](s[i, j]) + max[j](1.0 * {use})"
    ops = load_statements(cpu, "a: real[N, D], b: real[M, D]", *lines)
    ops.f(normal(6, 5), normal(7, 5))
    sums = [node for step in steps_of(ops) for node in graph_nodes(step.nest.effects) if node.op == "sum"]
    assert {node.detail.stable for node in sums if node.detail.ordered} == {is_stable}
