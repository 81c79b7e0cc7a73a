"""`...`, sizes that are solved from products, and arrays with defaults. PyTorch gives the expected values."""

import numpy as np
import pytest
import torch

from tests.devices import assert_close, check_against_torch, fresh_module, plans_of, step_names
from tests.interpreted import spec_of
from tests.numba_modules import broadly
from tkc.diagnostics import SpecError
from tkc.ir.interpreter import run_kernel
from tkc.ir.printer import format_kernel
from tkc.pipeline import adjoint
from tkc.syntax import read_spec

RMSNORM = """
kernel rmsnorm(x: real[..., D], g: real[D], bias: real[D] = 0) -> y: like(x):
    y[..., d] = x[..., d] * rsqrt(mean[e](x[..., e]**2) + 1e-6) * g[d] + bias[d]
"""
MATMUL = "(a: real[..., M, K], b: real[..., K, N]) -> y:; y[..., i, j] := a[..., i, k] * b[..., k, j]"
PAIR = "(a: real[..., D], b: real[..., D]) -> y:; "


def rmsnorm(x, g, bias=0):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * g + bias


def rows(tensor):
    return tensor.reshape(-1, tensor.shape[-1])


def recurrence(a, b):
    h, states = 0, []
    for t in range(a.shape[-1]):
        states.append(h := torch.tanh(a[..., t] * h + b[..., t]))
    return torch.stack(states, -1)


def iterated(a, b):
    h = a + 0 * b
    for _ in range(3):
        h = torch.sin(h) * b
    return h


def positions(a, b):
    whole = (a * b).shape
    return a * b * torch.arange(np.prod(whole[:-1])).reshape(*whole[:-1], 1) / np.prod(whole[:-1])


CASES = {
    "map": ("y[..., d] = sin(a[..., d]) * b[..., d]", lambda a, b: a.sin() * b),
    "one argument alone": (
        "y[...] = sum[d](a[..., d]**2) + 0 * b[..., 0]",
        lambda a, b: (a * a).sum(-1) + 0 * b[..., 0],
    ),
    "mean": (
        "y[..., d] = a[..., d] - mean[...](a[..., d] * b[..., d])",
        lambda a, b: a - rows(a * b).mean(0) + 0 * b,
    ),
    "max": ("max y[d] := a[..., d] * b[..., d]", lambda a, b: rows(a * b).amax(0)),
    "logsumexp": ("y = logsumexp[..., d](a[..., d] * b[..., d])", lambda a, b: (a * b).flatten().logsumexp(0)),
    "update": (
        "y: real[..., D] = 1; y[..., wrap(2 * d)] += a[..., d] * b[..., d]",
        lambda a, b: torch.ones_like(a * b).index_add(-1, 2 * torch.arange(4) % 4, a * b),
    ),
    "scan": ("y: real[..., D]; y[..., t] = tanh(a[..., t] * y[..., pad(t - 1)] + b[..., t]) scan t", recurrence),
    "loop": ("y[..., d] = a[..., d]; for t in 0:3:; > y[..., d] = sin(y[..., d]) * b[..., d]", iterated),
    "position": ("def p(d) = a[..., d] * b[..., d]; y[..., d] = p(d) * ... / size(...)", positions),
    "grad": (
        "e[..., d] = sin(a[..., d]) * b[..., d]**2; y = grad(e, b)",
        lambda a, b: 2 * a.sin() * b,
    ),
    "def": (
        "def dot(k) = a[k, 0] * sum[d](b[..., d]); y[...] = dot(...)",
        lambda a, b: a[..., 0] * b.sum(-1),
    ),
    "softmax": (
        "y[d] = softmax[...](a[..., d] * b[..., d], b[..., d])",
        lambda a, b: (rows(a * b).softmax(0) * rows(b + 0 * a)).sum(0),
    ),
    "product": ("y: real[D] = 1; y[d] *= a[..., d] + b[..., d]", lambda a, b: rows(a + b).prod(0)),
    "winner": (
        "w = argmax[...](a[..., 0] * b[..., 0]); y[d] = a[flat(w), d] * b[flat(w), d]",
        lambda a, b: rows(a * b)[rows(a * b)[:, 0].argmax()],
    ),
}
CROSSED = [(2, 1, 4), (3, 4)]


def load(device, name, order=1):
    return device.load(spec_of(PAIR + CASES[name][0]), order).f


@pytest.mark.parametrize("name", CASES)
def test_arguments_that_broadcast(device, name):
    check_against_torch(device, load(device, name), CASES[name][1], CROSSED)


@pytest.mark.parametrize("shapes", [[(4,), (4,)], [(2, 3, 4), (4,)], [(2, 1, 3, 4), (1, 2, 3, 4)]], ids=str)
@pytest.mark.parametrize("name", ["map", "mean", "max", "loop"])
def test_other_batches(cpu, name, shapes):
    check_against_torch(cpu, load(cpu, name), CASES[name][1], shapes)


@broadly
@pytest.mark.parametrize("name", CASES)
def test_plain_numba(emitted, name):
    check_against_torch(emitted, load(emitted, name), CASES[name][1], CROSSED)


@pytest.mark.parametrize("shapes", [[(2, 3, 5, 4), (4, 6)], [(2, 1, 5, 4), (3, 4, 6)]], ids=str)
def test_products(tuned, shapes):
    check_against_torch(tuned, tuned.load(spec_of(MATMUL)).f, torch.matmul, shapes, "float32")


@pytest.mark.parametrize("name", CASES)
def test_the_interpreter_and_the_printed_adjoint(name):
    rng, kernel = np.random.default_rng(0), read_spec(spec_of(PAIR + CASES[name][0])).kernels[0]
    a, b = (rng.normal(size=shape) for shape in CROSSED)
    leaves = [torch.tensor(np.broadcast_to(one, (2, 3, 4)), requires_grad=True) for one in (a, b)]
    expected = CASES[name][1](*leaves)
    assert_close(run_kernel(kernel, {"a": a, "b": b})[0], expected.detach().numpy(), atol=1e-12)
    printed, dy = read_spec(format_kernel(adjoint(kernel), kernel)).kernels[0], rng.normal(size=expected.shape)
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(dy))
    for found, right in zip(run_kernel(printed, {"a": a, "b": b, "dy": dy}), wanted, strict=True):
        assert_close(found, right.numpy(), atol=1e-12)


def test_an_empty_batch(device):
    (y,), grads = device.pull(load(device, "map"), [np.ones((0, 1, 4)), np.ones((3, 4))], [np.ones((0, 3, 4))])
    assert y.shape == (0, 3, 4) and grads["a"].shape == (0, 1, 4)
    assert grads["b"].tolist() == np.zeros((3, 4)).tolist()


def test_transposed_batches_are_read_in_place(cpu):
    module, x = fresh_module(RMSNORM), np.random.default_rng(0).normal(size=(3, 2, 4)).swapaxes(0, 1)
    assert_close(module.rmsnorm(x, x[0, 0]), rmsnorm(*map(torch.tensor, (x, x[0, 0]))).numpy(), atol=1e-12)
    assert len(step_names(module)) == 1 and not plans_of(module)[0].workspace


def test_a_shared_factor_has_the_plan_of_the_formula_by_hand():
    by_hand = "(a: real[B, M, K], b: real[K, N]) -> y:; y[s, i, j] := a[s, i, k] * b[k, j]"
    a, b, plans = np.ones((6, 64, 128), np.float32), np.ones((128, 96), np.float32), []
    for spec, first in ((MATMUL, a.reshape(2, 3, 64, 128)), (by_hand, a)):
        module = fresh_module(spec_of(spec))
        y, pullback = module.f.vjp(first, b)
        assert (pullback(y).b == 6 * 64 * 128).all()
        plans.append([(plan.workspace, len(plan.steps)) for plan in plans_of(module)])
    assert plans[0] == plans[1]


def test_one_entry(cpu):
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in CROSSED)
    module = cpu.load(spec_of(PAIR + CASES["map"][0]))
    y, pullback = module.f.vjp(a, b)
    dense = np.zeros_like(y)
    dense[1, 2, 3] = 1
    for found, expected in zip(pullback(module.OneHot((1, 2, 3))), pullback(dense), strict=True):
        assert_close(found, expected, atol=1e-15)


def test_second_derivatives(cpu):
    kernel = cpu.load(spec_of(PAIR + "y[..., d] = exp(a[..., d] * b[..., d])"), order=2).f
    leaves = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 1, 2), (3, 2))]
    assert torch.autograd.gradcheck(kernel, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(kernel, leaves, check_fwd_over_rev=True)


def test_a_default_stands_for_an_array(device):
    kernel, rng = device.load(RMSNORM).rmsnorm, np.random.default_rng(0)
    x, g, bias = (rng.normal(size=shape).astype("f") for shape in ((2, 3, 4), 4, 4))
    for given in ((), (0.5,), (bias,)):
        (y,) = device.call(kernel, x, g, *given)
        assert y.dtype == np.float32
        assert_close(y, rmsnorm(*map(torch.tensor, (x, g, *given))).numpy(), atol=1e-5)
    assert device.pull(kernel, [x, g], [1.0], wrt="bias")[1]["bias"].tolist() == 24
    assert device.pull(kernel, [x, g, bias], [1.0], wrt="bias")[1]["bias"].tolist() == [6] * 4


@broadly
def test_a_default_in_plain_numba(emitted):
    test_a_default_stands_for_an_array(emitted)


CALLERS = {
    "no axes": ("(a: real[4], b: real[4])", [(4,), (4,)]),
    "fixed axes": ("(a: real[P, 1, 4], b: real[Q, 4])", CROSSED),
    "the batch": ("(a: real[..., 4], b: real[..., 4])", CROSSED),
    "the batch and more": ("(a: real[..., 1, 4], b: real[Q, 4])", CROSSED),
}


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("name", CASES)
def test_a_call_gives_its_leading_axes(name, caller):
    signature, shapes = CALLERS[caller]
    kernel = read_spec(spec_of(PAIR + CASES[name][0]) + f"kernel g{signature} -> y:\n    y = f(a, b)\n").kernels[1]
    a, b = (np.random.default_rng(len(shape)).normal(size=shape) for shape in shapes)
    expected = CASES[name][1](torch.tensor(a), torch.tensor(b)).numpy()
    assert_close(run_kernel(kernel, {"a": a, "b": b})[0], expected, atol=1e-12)


def test_a_call_with_defaults(cpu):
    spec = RMSNORM + "kernel f(x: real[B, T, D], g: real[D]) -> y:\n    h = rmsnorm(x, g)\n    y = rmsnorm(h, g, 2)\n"
    check_against_torch(cpu, cpu.load(spec).f, lambda x, g: rmsnorm(rmsnorm(x, g), g, 2), [(2, 3, 4), (4,)])


GROUPED = """
kernel grouped(q: real[G * R, D], k: real[G, D]) -> s:
    s[g, r] = sum[d](q[g * R + r, d] * k[g, d]) where r in 0:R
kernel caller(q: real[2 * H, D], k: real[H, D]) -> s:
    s = grouped(q, k)
kernel valid(x: real[M + K - 1], K: int) -> y:
    y[i] = x[i + K - 1] where i in 0:M
"""


def test_a_size_is_solved_once_its_factor_is_known(device):
    module = device.load(GROUPED)
    for kernel, heads in ((module.grouped, 6), (module.caller, 4)):
        formula = lambda q, k: (q.reshape(2, -1, 3) * k[:, None]).sum(-1)  # noqa: E731
        check_against_torch(device, kernel, formula, [(heads, 3), (2, 3)])
    assert device.call(module.valid, np.arange(5.0), 3)[0].tolist() == [2, 3, 4]
    assert device.call(module.grouped, np.ones((0, 3)), np.ones((0, 3)))[0].shape == (0, 0)
    for rows_of_k in (2, 0):
        with pytest.raises(ValueError, match="'q' has"):
            device.call(module.grouped, np.ones((5, 3)), np.ones((rows_of_k, 3)))


@broadly
def test_a_solved_size_in_plain_numba(emitted):
    test_a_size_is_solved_once_its_factor_is_known(emitted)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([(2, 4), (3, 4)], r"do not broadcast together: argument 'a' has \(2,\), argument 'b' has \(3,\)"),
        ([(2, 4), ()], "of rank 1 or more, but has shape"),
        ([(2, 4), (3, 1, 5)], r"real\[..., D\] needs \(3, 1, 4\); D = 4 from axis 1 of 'a'"),
    ],
)
def test_shapes_that_do_not_fit(cpu, shapes, words):
    with pytest.raises(ValueError, match=words):
        load(cpu, "map")(*map(np.ones, shapes))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (PAIR + "y[d] = a[d]", "its subscripts start with `...`"),
        (PAIR + "y[i, d] = a[i, d]", "its subscripts start with `...`"),
        (PAIR + "y[d] = a[..., d]", "`...` is bound neither"),
        (PAIR + "y[...] = a[...]", "after `...`, `a` has 1 axis"),
        (PAIR + "y[d, ...] = a[..., d]", "comes first"),
        (PAIR + "y: real[D, ...]", "comes first"),
        ("(a: real[..., D], w: real[N, D]) -> y:; y[..., d] = w[..., d]", "`w` has no batch axes"),
        ("(a: real[D]) -> y:; y[..., d] = a[d]", "but none has any"),
        ("(a: real[D] = 0) -> y:; y[d] = a[d]", "an array with a default tells no size"),
        ("(a: real[G * R]) -> y:; y[d] = a[d]", "no argument tells the size"),
    ],
)
def test_faults(source, words):
    with pytest.raises(SpecError, match=words.replace("...", r"\.\.\.")):
        read_spec(spec_of(source))


@pytest.mark.parametrize(
    ("callee", "words"),
    [
        ("(a: real[N, D], b: real[N, H, D])", "has batch axes, which the argument `a` cannot take"),
        ("(a: real[..., D], b: real[..., D])", "do not broadcast"),
        ("(a: real[..., P, Q, R, D], b: real[..., D])", "has at least 4 axes"),
    ],
)
def test_faults_of_a_call(callee, words):
    caller = "kernel g(a: real[..., D], b: real[..., H, D]) -> y:\n    y = f(a, b)\n"
    with pytest.raises(SpecError, match=words):
        read_spec(spec_of(f"{callee} -> y:; y = 1") + caller)
