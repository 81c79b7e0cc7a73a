"""`grad` in a spec: its gradients are ordinary arrays, which are differentiated again."""

import numpy as np
import pytest
import torch

from tests.devices import assert_close, check_against_torch
from tests.interpreted import arguments_for, check_derivatives, kernel_of, spec_of
from tests.ir.test_printer import check_round_trip
from tests.language.test_deriv import MATERN
from tests.numba_modules import broadly
from tests.tables import Case, case_name, check_case, integers
from tkc.diagnostics import SpecError
from tkc.ir.interpreter import run_kernel
from tkc.syntax import limits, read_spec

X = "(x: real[N]) -> y:;"
CASES = [
    Case("cubes", X + "e[i] = x[i]**3; y = grad(e, x)", [[1, 2]], [[3, 12]], {"x": [6, 12]}),
    Case("twice", X + "g = grad(sum[i](x[i]**4), x); y = grad(g, x)", [[1, 2]], [[12, 48]], {"x": [24, 48]}),
    Case(
        "one_through_the_other",
        "(x: real[N]) -> dx, du:; u[i] = x[i]**2; e[i] = u[i] * x[i]; dx, du = grad(e, x, u)",
        [[1, 2]],
        [[3, 12], [1, 2]],
        {"x": [7, 13]},
    ),
    Case("current", X + "u[i] = x[i]; u[i] += x[i]; e[i] = u[i]**2; y = grad(e, u)", [[1, 2]], [[4, 8]], {"x": [4, 4]}),
    Case("overwritten", X + "y[i] = x[i] + 1; e[i] = y[i]**2; y = grad(e, y)", [[1, 2]], [[4, 6]], {"x": [2, 2]}),
    Case(
        "looked_up",
        "(x: real[N], k: int[M]) -> y:; e[m] = x[k[m]]**2; y = grad(e, x)",
        [[1, 2, 3], integers(2, 0, 2)],
        [[2, 0, 12]],
        {"x": [2, 0, 4]},
    ),
    Case("of_complex", "(z: complex[N]) -> y:; e[i] = abs2(z[i]); y = grad(e, z)", [[1 + 2j]], [[2 + 4j]], {"z": [2]}),
    Case("stopped", X + "e[i] = x[i] * stop_gradient(x[i]); y = grad(e, x)", [[3]], [[3]], {"x": [0]}),
]


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_known_answer(device, case):
    check_case(device, case, CASES)


@broadly
@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_known_answer_in_numba(emitted, case):
    check_case(emitted, case, CASES)


def differences(body, arguments, step=1e-6):
    """The gradient in `x` of the sum of `e`."""
    kernel, x = kernel_of(f"(x: real[N], w: real[N]) -> e:; {body}"), arguments["x"]
    totals = [
        [run_kernel(kernel, arguments | {"x": x + h * one})[0].sum() for h in (step, -step)] for one in np.eye(len(x))
    ]
    return np.array([above - below for above, below in totals]) / (2 * step)


@pytest.mark.parametrize(
    "body",
    [
        "p[i, j] = w[i] * w[j]; d[i, j] = (x[i] - x[j])**2; e[i] = logsumexp[j](p[i, j] - d[i, j])",
        "e = softmax[j](x[j] * w[j], sin(x[j])) + max[i](x[i]**3) + prod[i](x[i])",
        "e: real[N]; e[t] = tanh(x[t] + w[t] * e[pad(t - 1)]) scan t",
        "e: real[2] = 1; e[i % 2] *= x[i]; e[i // 3] max= x[i] * w[i]",
        "e[i] = w[i]; for t in 0:N while t < 4:; > e[i] = sin(e[wrap(i + 1)] * x[i] + x[t])",
    ],
)
def test_it_is_the_gradient_and_has_derivatives_and_prints(body):
    kernel = kernel_of(f"(x: real[N], w: real[N]) -> y, e:; {body}; y = grad(e, x)")
    arguments = arguments_for(kernel)
    np.testing.assert_allclose(run_kernel(kernel, arguments)[0], differences(body, arguments), atol=1e-7)
    check_derivatives(kernel, arguments)
    check_round_trip(kernel, arguments)


CALLS = """
kernel partial(a: real[N], b: real[N]) -> da:
    e[i] = a[i] * b[i]**2
    da = grad(e, a)

kernel same(x: real[N]) -> y:
    y = partial(x, x)

kernel power(x: real[..., N], n: int) -> dx:
    p[..., i] = x[..., i]
    for t in 1:n:
        p[..., i] = p[..., i] * x[..., i]
    dx = grad(p, x)

kernel powers(x: real[A, B, N]) -> y:
    y = power(x, N)

kernel descent(x: real[N], rate: real) -> w:
    w[i] = x[i]
    for t in 0:2:
        u[i] = w[i]
        for s in 0:t + 1:
            u[i] = sin(u[i])
        dw = grad(u, w)
        w[i] -= rate * dw[i]
"""


def descent(w, rate):
    w = w - rate * w.cos()
    return w - rate * w.sin().cos() * w.cos()


@pytest.mark.parametrize(
    ("name", "formula", "shapes"),
    [
        ("same", torch.square, [(5,)]),
        ("powers", lambda x: 4 * x**3, [(2, 3, 4)]),
        ("descent", descent, [(5,), ()]),
    ],
)
def test_in_callees_and_through_loops(device, name, formula, shapes):
    check_against_torch(device, getattr(device.load(CALLS), name), formula, shapes)


def test_a_gradient_has_the_type_of_its_array(cpu):
    kernel = cpu.load(spec_of("(x: f16[N], w: f64[N]) -> y:; e[i] = w[i] / x[i]; y = grad(e, x)")).f
    found = kernel(np.float16([2]), np.float64([3]))
    assert (found.dtype, found.tolist()) == (np.float16, [-0.75])


DYNAMICS = """
def pair(r2) = 4 * (r2**-6 - r2**-3)

kernel trajectory(x0: real[N, 3], v0: real[N, 3], sigma: real, steps: int) -> x:
    x[i, d] = x0[i, d]
    v[i, d] = v0[i, d]
    for t in 0:steps:
        x[i, d] += 0.005 * v[i, d]
        r2[i, j] = sum[d]((x[i, d] - x[j, d])**2) / sigma**2
        dx = grad(sum[i, j if j < i](pair(r2[i, j])), x)
        v[i, d] -= 0.005 * dx[i, d]
"""


def forces(x, sigma):
    first, second = torch.triu_indices(len(x), len(x), 1)
    r2 = (x[first] - x[second]).square().sum(1) / sigma**2
    return -torch.autograd.grad(4 * (r2**-6 - r2**-3).sum(), x, create_graph=True)[0]


def trajectory(x, v, sigma, steps):
    for _ in range(steps):
        x = x + 0.005 * v
        v = v + 0.005 * forces(x, sigma)
    return x


def particles():
    rng = np.random.default_rng(0)
    return 1.2 * np.indices((3, 3, 2)).reshape(3, -1).T + 0.05 * rng.normal(size=(18, 3)), rng.normal(size=(18, 3))


def test_molecular_dynamics_is_differentiated_through_its_trajectory(device):
    x, v = particles()
    leaves = [torch.tensor(one, dtype=torch.float64, requires_grad=True) for one in (x, v, 1.05)]
    expected = trajectory(*leaves, 40)
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(v[::-1].copy()))
    (found,), gradients = device.pull(device.load(DYNAMICS).trajectory, (x, v, 1.05, 40), [v[::-1]])
    for one, right in zip((found, *gradients.values()), (expected.detach(), *wanted), strict=True):
        assert_close(np.asarray(one), right.numpy(), scaled=1e-10)


def test_it_has_second_derivatives_in_pytorch(cpu):
    kernel = cpu.load(spec_of(X + "e[i] = sqrt(x[i]); y = grad(e, x)"), order=2).f
    x = torch.tensor([1.0, 4.0], dtype=torch.float64)
    for hessian in (torch.autograd.functional.hessian, lambda f, x: torch.func.hessian(f)(x)):
        torch.testing.assert_close(hessian(lambda x: kernel(x).sum(), x), (3 / 8 * x**-2.5).diag())


def test_pairs_are_not_stored():
    [kernel] = read_spec(DYNAMICS).kernels
    assert [array.name for array in kernel.arrays if len(array.shape) > 1 and array.shape[0] is array.shape[1]] == []


def test_at_a_pole_its_slope_is_the_limit_or_nan(cpu):
    slope = "kernel {}(r: real[N]) -> g:\n    e[i] = {}\n    g = grad(e, r)\n"
    spec = MATERN + slope.format("smooth", "matern(r[i]**2)") + slope.format("rough", "exp(-sqrt(r[i]**2)**2)")
    module, r = cpu.load(spec), np.zeros(1)
    for kernel, limit, may_be_nan in [(module.smooth, -5 / 3, False), (module.rough, -2, True)]:
        assert kernel(r) == 0
        for [found] in (kernel.vjp(r)[1](np.ones(1)).r, kernel.jvp((r,), (np.ones(1),))[1]):
            assert found == pytest.approx(limit) or (may_be_nan and np.isnan(found))


def test_a_users_grad_shadows_it():
    kernel = kernel_of("(x: real) -> y:; def grad(a, b) = a + b; y = grad(x, x)")
    assert run_kernel(kernel, {"x": np.array(2.0)}) == (4,)


def test_gradients_of_gradients_meet_the_limit_on_size(monkeypatch):
    monkeypatch.setattr(limits, "KERNEL_STEPS", 20_000)
    lines = (f"g{n + 1} = grad(sum[i](sin(g{n}[i]) / g{n}[i]), x)" for n in range(40))
    with pytest.raises(SpecError, match="too large"):
        kernel_of("(x: real[N]) -> g40:; g0[i] = x[i];" + ";".join(lines))
