"""Adjoints and tangents, first and second order, against finite differences and each other."""

import numpy as np
import pytest

from tests.interpreted import arguments_for, check_derivatives, extended, floats, kernel_of, operations, updates
from tests.programs import random_program
from tkc.gradient.reverse import single_entry
from tkc.ir import walk
from tkc.ir.interpreter import run_kernel
from tkc.ir.nodes import Apply, Scan
from tkc.pipeline import adjoint, tangent
from tkc.syntax import read_spec

X, ROWS = "(x: real[N]) -> y:; ", "(x: real[N, M]) -> y:; "
CLOUDS = "(x: real[N, D], z: real[M, D]) -> y:; "
INDEXED = "(x: real[N], v: real[E], at: int[E]) -> y:; "
CSR = "(x: real[N], v: real[E], at: int[E], ptr: int[N + 1]) -> y:; "
ATTENTION = (
    "(q: real[N, D], k: real[M, D], v: real[M, K]) -> y:; s[i, j] = sum[e](q[i, e] * k[j, e]); "
    "l[i] = logsumexp[j](s[i, j]); y[i, d] = sum[j](exp(s[i, j] - l[i]) * v[j, d])"
)
GAUSS = CLOUDS + "y[i] = sum[j](exp(-sum[d]((x[i, d] - z[j, d])**2)))"
INTEGERS = {"at": [4, 1, 1, 0, 2, 1], "ptr": [0, 2, 2, 5, 5, 6]}

SOURCES = [
    ATTENTION,
    GAUSS,
    CLOUDS + "y[i] = min[j](sum[d]((x[i, d] - z[j, d])**2))",
    CLOUDS + "y[i, k] = min[j](sum[d]((x[i, d] - z[j, d])**2), rank=k) where k in 0:5",
    CLOUDS + "r[i, j] = sum[d](x[i, d] * z[j, d]); y[i] = sum[j if r[i, j] > 0](r[i, j] * r[i, wrap(j + 1)])",
    CLOUDS + "y = max[i](min[j](sum[d](x[i, d] * z[j, d])))",
    ROWS + "mu[r] = mean[n](x[r, n]); y[r, n] = (x[r, n] - mu[r]) / sqrt(mean[m]((x[r, m] - mu[r])**2) + 1)",
    ROWS + "y = max[i, j](x[i, j]**2)",
    ROWS + "y = min[i in 0:N, j in 0:min(i, M) if x[i, j] > 0](x[i, j]**2)",
    ROWS + "y[k] = max[i, j](x[i, j]**2, rank=k) where k in 0:3",
    ROWS + "y[k] = max[i in 0:N, j in 1:min(i, M)](x[i, j]**2, rank=k) where k in 0:9",
    ROWS + "y = prod[i, j if i != j](x[i, j])",
    ROWS + "y[i] = prod[j in 0:min(i, M)](sin(x[i, j]))",
    ROWS + "y[i] = mean[j if x[i, j] > -9](x[i, j]**2) * logsumexp[j if j != i](x[i, j])",
    ROWS + "y[i] = sum[j in 0:i](sum[k](x[i - 1, k]**2) * x[j, 0]) where i in 0:N",
    ROWS + "y[i] = sum[j in 0:M if i + j < N - 1](sum[k](x[i + 1, k]**2) * j) where i in 0:N",
    ROWS + "y[i, j] = x[i, j] / sum[k](x[i, k]**2)",
    X + "y[i] = max[k in -2:2](x[pad(i + k, -9)]**3) where i in 0:N",
    X + "y[i] = max[j in 0:N](sum[k in 0:j](x[k] * x[i]))",
    X + "y[i] = (sin(x[i]) if x[i] > 0 else x[i] * sin(x[i])) + (sin(x[i])**2 if i % 2 == 0 else 0)",
    X + "y[i] = x[i]**2 where i in 1:N - 1",
    X + "y[i] := x[i] * x[j]",
    "(x: real[N], unused: complex[M]) -> y, t, n:; t[i] = exp(x[i]); y = sum[i](t[i]**2); n = argmax[i](t[i])",
    "(x: f32[N], z: c128[N], w: real) -> y:; y[i] = x[i] * z[i] * f64(w) / (2 + cis(x[i]))",
    "(z: complex[N]) -> y:; y = prod[i](z[i]) + mean[i](z[i] / 4)",
    INDEXED + "y: real[N]; y[at[e]] += v[e] * x[at[e]]**2; y[0] -= v[0] * x[0]",
    INDEXED + "t[i] = x[i]**3; t[at[e]] max= v[e]**3; t[at[e]] min= 2 * v[e]; y[i] = t[i]**2",
    INDEXED + "t: real[N] = -9; t[at[e]] max= sum[i](v[e] * x[i]); y[e] = exp(v[e] - t[at[e]] / 4)",
    INDEXED + "t[i] = x[i]; t[j] max= x[i] * v[j] where i in 0:N, j in 0:i; y[i] = t[i]**2",
    INDEXED + "r[i, e] = x[i] * v[e]; y[e] = r[at[e], e]**2",
    CSR + "y[i] = sum[p in ptr[i]:ptr[i + 1]](v[p] * x[at[p]] * x[i]) where i in 0:N",
    "(x: real[N], v: real[E], at: int[E]) -> y, z:; y[i] = x[i]**2; z[e, k] = y[at[e]] * v[k]",
    CSR + "y[i] = max[p in ptr[i]:ptr[i + 1]](v[p] * x[at[p]]) where i in 0:N",
    CSR + "y[i] = sum[p in ptr[i + 1]:ptr[i + 2]](v[p] * x[i]) if i < N - 1 else x[i]",
    "(a: real[B, N], u: real[B, N]) -> y:; y: real[B, N]; y[b, t] = a[b, t] * y[b, pad(t - 1)] + u[b, t] scan t",
    X + "y: real[N]; y[t] = sin(y[pad(t + 1, 1)] * y[pad(t + 2)]) + x[t] scan -t",
    ROWS + "y: real[N, M]; y[i, j] = x[i, j] + logaddexp(y[pad(i - 1), pad(j + 1)], y[i, pad(j - 1)]) scan i, j",
    ROWS
    + "y: real[N, M]; y[t, i] = x[t, i] * y[pad(t - 1), clamp(i + 1)] + sin(y[pad(t - 1, 1), reflect(i - 1)]) scan t",
    "(x: real[N, M], w: real[M, M]) -> y:; y: real[N, M]; "
    "y[t, i] = tanh(sum[j](w[i, j] * y[pad(t - 1), j]) + x[t, i]) scan t",
    "(x: real[N, M], w: real[M, M]) -> y:; y: real[N, M]; "
    "y[t, i] = max[j](w[i, j] + y[pad(t - 1), j]) * x[t, i] scan t",
    "(x: real[N, E], at: int[E]) -> y:; y: real[N, E]; y[t, e] = x[t, e] * y[pad(t - 1, 1), at[e]] scan t",
]

HOLOMORPHIC = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinc asin acos atan sinh cosh tanh asinh
    atanh sigmoid"""
OF_ANY = [f"{name}(a[i])" for name in f"{HOLOMORPHIC} abs abs2 sign real imag conj angle".split()]
OF_ANY += [
    "acosh(1 + a[i])",
    "sinc(a[i] / 9)",
    "a[i] / b[i]",
    "a[i]**b[i]",
    "a[i]**-2",
    "a[i]**0",
    "2**a[i] * b[i]**1.5",
]
OF_REALS = [f"{name}(a[i])" for name in ["erf", "erfc", "lgamma", "digamma", "softplus", "cis", "floor"]]
OF_REALS += [f"{name}(a[i], b[i])" for name in ["atan2", "hypot", "logaddexp", "xlogy", "min", "max", "complex"]]
OF_REALS += [f"{name}(a[i]) + {name}(-9 * b[i])" for name in ["silu", "gelu", "logsigmoid", "i0e", "i1e"]]
OF_REALS += ["erfinv(a[i] - b[i])", "1e6 * i0e(70 * a[i])", "dsilu(a[i]) + dgelu(b[i]) + di0e(3 * a[i] - 1)"]
OF_REALS += ["relu(a[i] - b[i])", "clip(a[i], b[i] / 2, b[i])", "(3 * a[i]) % b[i]", "a[i] * stop_gradient(b[i])"]


@pytest.mark.parametrize("source", SOURCES)
def test_first_and_second_derivatives(source):
    kernel = kernel_of(source)
    check_derivatives(kernel, arguments_for(kernel, **INTEGERS), order=2)


@pytest.mark.parametrize(
    ("formula", "kind"), [(f, "real") for f in OF_ANY + OF_REALS] + [(f, "complex") for f in OF_ANY]
)
def test_function(formula, kind):
    kernel = kernel_of(f"(a: {kind}[N], b: {kind}[N]) -> y:; y[i] = {formula}")
    parts = np.random.default_rng(0).uniform(0.1, 0.9, (2, 2, 8))
    a, b = parts[0] + 1j * parts[1] * [1, -1, 1, -1, 1, -1, 1, -1] if kind == "complex" else parts[0]
    check_derivatives(kernel, {"a": a, "b": b}, order=2)


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed):
    program = random_program(seed)
    kernel = next(kernel for kernel in read_spec(program.spec).kernels if kernel.name == "main")
    if adjoint(kernel) is None:
        assert not floats(kernel) or not any(result.type.is_float for result in kernel.results)
    else:
        check_derivatives(kernel, program.arguments(), directions=program.arguments(variant=1))


@pytest.mark.parametrize("source", ["(n: int[N]) -> y:; y[i] = n[i] / 2", X + "y = argmax[i](x[i])"])
def test_nothing_to_differentiate(source):
    assert adjoint(kernel_of(source)) is None and tangent(kernel_of(source)) is None


def test_names_do_not_collide():
    backward = adjoint(kernel_of("(x: real[N], dx: real[N], dy: int) -> y:; y[i] = x[i] * dx[i]"))
    assert backward.name == "f_vjp"
    assert [one.array.name for one in backward.parameters] == ["x", "dx", "dy", "dy2"]
    assert [one.name for one in backward.results] == ["dx2", "ddx"]


@pytest.mark.parametrize("source", [GAUSS, ATTENTION])
@pytest.mark.parametrize("width", [2, 24])
def test_a_gradient_costs_a_few_values_at_any_width(source, width):
    kernel = kernel_of(source)
    backward, arguments = adjoint(kernel), arguments_for(kernel, D=width, K=width)
    seeded = extended(backward, arguments, run_kernel(kernel, arguments))
    assert operations(backward, seeded) <= 8 * operations(kernel, arguments)


def test_size_is_linear_in_shared_subexpressions():
    def size(depth):
        spec = "def step(u) = (sin(u) if u > 0 else u * u) + cos(u)\n"
        spec += f"kernel f(x: real[N]) -> y:\n    y[i] = {'step(' * depth}x[i]{')' * depth}\n"
        return len(list(walk.nodes(adjoint(read_spec(spec).kernels[0]).statements[-1].value)))

    assert size(12) <= 2.2 * size(6)


def test_products_stay_plain_until_a_function_is_crossed():
    def kinds(formula):
        kernel = kernel_of(f"(a: real[N, N]) -> y:; t[i, j] = sum[k](a[i, k] * a[k, j]); y[i, j] = {formula}")
        return {node.op for node in walk.nodes(adjoint(kernel).statements[-1].value) if isinstance(node, Apply)}

    assert "mulz" not in kinds("2 * t[i, j] / 3") and "mul" not in kinds("sqrt(t[i, j])")


def test_the_adjoint_of_a_scan_is_a_reversed_scan():
    backward = adjoint(kernel_of(X + "y: real[N]; y[t] = y[pad(t - 1)] / 2 + x[t] scan t"))
    (scan,) = (statement for statement in backward.statements if isinstance(statement, Scan))
    assert [backwards for _, backwards in scan.order] == [True] and not updates(backward)


@pytest.mark.parametrize(
    "source",
    [
        GAUSS,
        CLOUDS + "y[i, j] = max[d](x[i, d] + z[j, d])",
        X + "y[i] = sum[j in 0:i + 1](x[j] * x[clamp(i - j + 1)]) where i in 0:N",
    ],
)
def test_entry_adjoint_is_the_adjoint_of_one_entry(source):
    kernel = kernel_of(source)
    whole, entry = adjoint(kernel), adjoint(single_entry(kernel, kernel.results[0]))
    arguments = arguments_for(kernel, N=12)
    seed = np.zeros_like(run_kernel(kernel, arguments)[0])
    seed[(2,) * seed.ndim] = 1.5
    dense, single = extended(whole, arguments, [seed]), extended(entry, arguments, [*[2] * seed.ndim, 1.5])
    for found, expected in zip(run_kernel(entry, single), run_kernel(whole, dense), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)
    assert 4 * operations(entry, single) < operations(whole, dense)


def test_entry_adjoint_needs_a_single_definition():
    kernel = kernel_of(X + "t[i] = exp(x[i]); y[i] = t[i] * x[i]")
    assert single_entry(kernel, kernel.results[0]) is None
