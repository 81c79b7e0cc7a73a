"""What specs mean: the front end's output is interpreted and compared with NumPy or with values worked out by hand."""

import re

import numpy as np
import pytest
from scipy import special

from tests import ROOT
from tkc.ir import walk
from tkc.ir.interpreter import run_kernel
from tkc.ir.printer import format_expr
from tkc.ir.types import BY_NAME
from tkc.syntax import read_spec
from tkc.syntax.operations import FUNCTIONS, REDUCERS

INF = np.inf
ARGUMENTS = {
    "x": np.array([1.0, 2.0, 4.0, 8.0, 16.0]),
    "w": np.array([10.0, 1.0]),
    "a": np.arange(10.0).reshape(5, 2),
    "g": np.array([1, 1, 0, 4, 0]),
    "m": np.array([True, False, True, True, False]),
    "S": 2,
    "c": 0.5,
}
x, w, a, g, m = (ARGUMENTS[name] for name in "xwagm")
HELPERS = """
const half = 1 / two
const two = 2
def sq(u) = u * u
def unless(bad, u) = 0 if bad else u
def series(u) = sum[k in 0:3](u**k)
kernel scale(v: real[L], by: real = 3) -> out:
    out[n] = v[n] * by
kernel ends(v: real[L], n: int) -> head, tail:
    head[i] = v[i] where i in 0:n
    tail[i] = v[i + n]
kernel below(v: real[L], n: int) -> out:
    out[i] = v[i] if i < n else 0
kernel dot(u: real[L], v: real[L]) -> s:
    s := u[i] * v[i]
kernel halves(v: real[2 * L]) -> out:
    out[i] = v[i] + v[i + L]
"""


def kernel_of(body):
    """A kernel with the arguments above and the result `y`. A `;` separates its statements."""
    header = "kernel f(x: real[N], w: real[K], a: real[N, K], g: int[N], m: bool[N], S: int, c: real) -> y:"
    return read_spec("\n    ".join([header, *body.split("; ")]) + HELPERS).kernels[0]


def run(body, **changed):
    return run_kernel(kernel_of(body), ARGUMENTS | changed)[0]


VALUES = [
    # Operators
    ("y = -2**2 + 2^3.0^2 - 2**-1", 507.5),
    ("y = 7 // -2 + 7 % -2 + 7 // (S - 2) + 7 / 2", -1.5),
    ("y = 2**63 - 1", 2**63 - 1),
    ("y = 1_000 + 0x10 + .5 + 1. + 1e1", 1027.5),
    ("y = (1 + 2j) * conj(1j)", 2 - 1j),
    ("y = True + True - +False", 2),
    ("y[i] = 1 < x[i] <= 8 != x[i]", [False, True, True, False, False]),
    ("y[i] = not m[i] or x[i] > 4 and g[i] == 4", [False, True, False, True, True]),
    ("y[i] = 1 if g[i] == 1 else 2 if g[i] else 3", [1, 1, 3, 2, 3]),
    ("y[i] = min(x[i], 7, 20 - x[i])", [1, 2, 4, 7, 4]),
    ("y[i] = mulz(0, inf) + polygamma(1, x[i]) + polygamma(0, x[i])", special.polygamma(1, x) + special.digamma(x)),
    ("y[i] = x[wrap(i + 1, 3)] where i in 0:N", x[[1, 2, 0, 1, 2]]),
    # Ranges
    ("y[i] = x[i + 1] - x[i]", np.diff(x)),
    ("d[i] = x[i + 1] - x[i]; y[i] = d[i + 1] - d[i]", np.diff(x, 2)),
    ("y[i] = sum[k](x[2 * i + k] * w[k])", [12, 48]),
    ("y[i] = sum[k](x[S * i + k] * w[k])", [12, 48]),
    ("y[i] = sum[k](x[i + S * k] * w[k])", [14, 28, 56]),
    ("y[i] = x[N - 1 - S * i]", [16, 4, 1]),
    ("y[i] = x[i + 0] + w[i]", [11, 3]),
    ("y[i] = x[i + 9]", []),
    ("y[i] = x[i] - (x[i - 1] if i > 0 else 0)", [1, 1, 2, 4, 8]),
    ("y[i] = x[i] - unless(i == 0, x[i - 1])", [1, 1, 2, 4, 8]),
    ("y[i] = x[i] + (x[i + 1] if i < N - 1 else 0)", [3, 6, 12, 24, 16]),
    ("y[i] = x[i + 1] if m[i] else 0", [2, 0, 8, 16]),
    ("y[i] = x[i] if False else 1", np.ones(5)),
    ("y[i] = sum[k if k != 0](x[i + k] * w[k])", x[1:]),
    ("y = sum[i](x[i] * x[i - 1])", x[1:] @ x[:-1]),
    ("y[i] = x[i - 1] where i in 2:N + 1", [0, 0, 2, 4, 8, 16]),
    ("y[i] = i where i in 0:S - 5", []),
    ("y: real[N] = -1; y[i] = x[i + 1]", [2, 4, 8, 16, -1]),
    ("y: real[N] = max[j](x[j]); y[j] = x[j] where j in 1:3", [16, 2, 4, 16, 16]),
    ("y: real[3, 3] = c; y[j, i] = x[i - j] where j in 0:i + 1", [[1, 2, 4], [0.5, 1, 2], [0.5, 0.5, 1]]),
    ("y: real[N, N]; y[i, j] = 1 where j in 0:g[i]", np.arange(5) < g[:, None]),
    ("y[i] = x[i] where i in 0:N if m[i]", x * m),
    ("y[i] = sum[j in 0:i + 1](x[j]) where i in 0:N", np.cumsum(x)),
    ("y[i] = sum[p in g[i]:g[i + 1]](x[p])", [0, 0, 15, 0]),
    ("y: real[N - 1]; y[i] = sum[p in g[i]:g[i + 1]](x[p])", [0, 0, 15, 0]),
    ("y[i, j] = x[i * K + j] where j in 0:K", [[1, 2], [4, 8]]),
    # Guards and lookups
    ("y[i] = x[pad(i - 1)] + x[pad(i + 1, 100)] where i in 0:N", [2, 5, 10, 20, 108]),
    ("y[i] = g[pad(i + 3, -inf)] where i in 0:3", [4, 0, -INF]),
    ("y[i] = a[pad(i - 1, 7), pad(i - 1, 9)] where i in 0:4", [7, 0, 3, 9]),
    ("y[i] = x[reflect(i - 2)] where i in 0:9", np.pad(x, 2, "reflect")),
    ("y[i] = x[clamp(i - 2)] where i in 0:9", np.pad(x, 2, "edge")),
    ("y[i] = x[wrap(i - 2)] where i in 0:9", np.pad(x, 2, "wrap")),
    ("y[i] = w[m[i]] * x[g[g[i]]]", w[m.astype(int)] * x[g[g]]),
    ("y[i] = x[99] if c > 1 else x[i]", x),
    # Reducers and the Einstein form
    ("y[i] := a[i, k] * w[k]", a @ w),
    ("max y[k] := a[i, k] - x[i]", (a - x[:, None]).max(0)),
    ("logsumexp y := x[i] where i in 1:3", special.logsumexp(x[1:3])),
    ("y := x[int(pi * c)] * w[k]", 22),
    ("y = mean[i, k if m[i]](a[i, k])", a[m].mean()),
    ("y[k] = argmax[i](g[i], rank=k) where k in 0:6", [3, 0, 1, 2, 4, -1]),
    ("y[k] = series(series(w[k]))", np.polyval([1, 1, 1], np.polyval([1, 1, 1], w))),
    ("def at(n) = sq(x[n]); y[i] = at(i + 1) - half * at(i)", x[1:] ** 2 - x[:-1] ** 2 / 2),
    # Updates
    ("y: real[N + K - 1]; y[i + k] += x[i] * w[k]", np.convolve(x, w)),
    ("y: real[K, K] = 1; y[k, k] -= w[k]", [[-9, 1], [1, 0]]),
    ("y: real[2] = inf; y[pad(g[i])] min= x[i]", [4, 1]),
    ("y: int; y += 1 where i in 0:N, j in 0:i if m[i]", 5),
    ("y: bool[N]; y[g[i]] max= not m[i]", [True, True, False, False, False]),
    ("y = 1; y += x[i] / 2", 16.5),
    ("t[i] = x[i]; u[i] = t[i]; t[0] += 5; y[i] = t[i] - u[i]", [5, 0, 0, 0, 0]),
    # Scans
    ("y: real[N]; y[t] = y[pad(t + 1)] + x[t] scan -t", np.cumsum(x[::-1])[::-1]),
    ("y: int[6] = 1; y[t] = y[t - 1] + y[t - 2] where t in 2:6 scan t", [1, 1, 2, 3, 5, 8]),
    ("y: real[2, 3]; y[i, j] = 1 + y[pad(i - 1), pad(j + 1)] + y[i, pad(j - 1)] scan i, j", [[1, 2, 3], [3, 7, 8]]),
    ("y: real[3, K]; y[t, k] = w[k] + sum[j](y[pad(t - 1), j]) scan t", [[10, 1], [21, 12], [43, 34]]),
    # Calls
    ("y = scale(x)", 3 * x),
    ("t = scale(g, by=sum[k](w[k])); y = scale(t, c)", 5.5 * g),
    ("p, q = ends(x, N // 2); y[i] = p[i] * q[i + 0]", [4, 16]),
    ("y = below(x, sum[i](m[i]))", [1, 2, 4, 0, 0]),
    ("y: complex[N]; y = scale(x); y[0] += 1j", 3 * x + [1j, 0, 0, 0, 0]),
    ("n[i] = x[i + 1]; y = halves(n)", [10, 20]),
    # Few words are reserved
    ("where[scan] = x[scan]; y[kernel] = where[kernel] where kernel in 0:2", [1, 2]),
    ("max=2; def = 3; const = max==2; min = 0; min max= def; y = min + const", 4),
    ("sum = sum[i](x[i]); pi = 1; exp[two] = x[two]; y = sum + pi + exp[1]", 34),
    ("µ = 2; x̄ = 3; lambda = 4; y = μ * x̄ * lambda", 24),
]


@pytest.mark.parametrize(("body", "expected"), VALUES)
def test_value(body, expected):
    result = run(body)
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result, expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("N / 2", "real"),
        ("N ** 2", "int"),
        ("N ** S", "real"),
        ("N ** -1", "real"),
        ("abs(clip(S, 0, 1))", "int"),
        ("c > 0 or m[0]", "bool"),
        ("sum[i](m[i])", "int"),
        ("mean[i](g[i])", "real"),
        ("f32(c) * 2 + 1 / 3", "f32"),
        ("f64(S) * c", "f64"),
        ("f32(c) * 1j", "c64"),
        ("abs(c128(c))", "f64"),
        ("as_real(f64(c))", "real"),
        ("1j", "complex"),
    ],
)
def test_type(expression, name):
    assert kernel_of(f"y = {expression}").results[0].type == BY_NAME[name]


def test_a_callee_runs_in_the_precision_of_its_arrays():
    assert kernel_of("t[i] = f64(x[i]); y = scale(t)").results[0].type == BY_NAME["f64"]


@pytest.mark.parametrize(
    ("body", "extent"),
    [
        ("y[i] = x[N - 1 - i]", "N"),
        ("y[i] = x[2 * i]", "(N + 1) // 2"),
        ("d[i] = x[i + 1] - x[i]; y[i] = d[i + 1] - d[i]", "max(N - 2, 0)"),
        ("t: real[N * K]; y[i] = sum[k](t[i * K + k] * w[k])", "N"),
    ],
)
def test_extents_are_simplified(body, extent):
    assert format_expr(kernel_of(body).results[0].shape[0]) == extent


@pytest.mark.parametrize(
    ("body", "changed", "error", "words"),
    [
        ("y[i] = x[i + S] where i in 0:N - 1", {}, IndexError, "f: .*`i \\+ S` on axis 0 of `x` runs from 2 to 5.* 5"),
        ("y[i] = sum[k](x[i - k] * w[k])", {}, IndexError, "guard it"),
        ("y: real[K]; y[i] = 1 where i in 0:N", {}, IndexError, "axis 0 of `y`"),
        ("y: real[K, K]; y[i, j] = 1 where j in 0:g[i + 2]", {}, IndexError, "out of range"),
        ("y[i] = w[wrap(i)] where i in 0:N", {"w": w[:0], "a": a[:, :0]}, IndexError, "`w` is empty"),
        ("y[i] = w[g[i]]", {}, IndexError, "out of range"),
        ("y[i] = x[i + 1] if m[i] else 0 where i in 0:N", {"m": ~m}, IndexError, "out of range"),
        ("y[i] = x[S * i]", {"S": 0}, ValueError, "stride"),
        ("t: real[3]; y[i] = t[i] + x[i]", {}, ValueError, "`t` has extent 3 .* `x` has 5"),
        ("y = halves(x)", {}, ValueError, "has extent 4 .* has 5"),
        ("y, z = ends(x, S)", {"S": 6}, IndexError, "in the call of ends"),
        # A sum that wraps around must not pass for one in bounds.
        ("y[i] = x[g[i] + 1] if g[i] >= 0 and g[i] + 1 < N else 0", {"g": g * 0 + (2**63 - 1)}, IndexError, "range"),
        ("y[i] = x[i * 2**62] where i in 0:5", {}, IndexError, "range"),
    ],
)
def test_error_at_the_call(body, changed, error, words):
    with pytest.raises(error, match=words):
        run(body, **changed)


def test_an_empty_range_reads_nothing():
    assert run("y = sum[k in 0:S](x[k + 100] * w[clamp(k)])", S=0, w=w[:0], a=a[:, :0]) == 0


@pytest.mark.parametrize(
    ("body", "is_checked"),
    [
        ("y[i] = sum[k](x[S * i + k] * w[k])", False),
        ("y[i] = x[i] - (x[i - 1] if i > 0 else 0)", False),
        ("y[i] = x[i] * (i + 1 < N and x[i + 1] > 0)", False),
        ("y[i] = sum[j in 0:i](x[j] * x[i - j]) where i in 0:N", False),
        ("y[i] = sum[j in max(i - 2, 0):min(i + 3, N)](x[j]) where i in 0:N", False),
        ("y[i] = x[i // 2] + x[(i + S) % N] where i in 0:N", False),
        ("y[i] = x[g[i]] if 0 <= g[i] < N else 0", False),
        ("y[i] = x[clamp(g[i])] + w[pad(g[i])]", False),
        ("y[i] = x[g[i]] if g[i] < N else 0", True),
        ("y[i] = x[i // S] where i in 0:N", True),
        ("y[i] = sum[p in 0:g[i]](x[p])", True),
    ],
)
def test_only_unproved_reads_are_checked(body, is_checked):
    [statement] = kernel_of(body).statements
    assert any(getattr(node, "checked", False) for node in walk.nodes(statement.value)) == is_checked


def test_signature():
    [kernel] = read_spec('''
        kernel f(p: int[R + 1], u: real[2 * M + 1, R], eps: real = sqrt(tiny), on: bool = True, n: int = -1,) -> (y):
            """Two lines,
            with a \\n and a "quote"."""
            y = R + M
        const tiny = 1 / 16
    ''').kernels
    assert [(size.name, size.parameter, size.axis, size.scale, size.offset) for size in kernel.sizes] == [
        ("R", "u", 1, 1, 0),
        ("M", "u", 0, 2, 1),
    ]
    assert [parameter.default for parameter in kernel.parameters] == [None, None, 0.25, True, -1]
    assert kernel.doc == 'Two lines,\nwith a \\n and a "quote".'


def test_a_kernel_may_wrap_the_built_in_of_its_name():
    [kernel] = read_spec("kernel relu(x: real[N]) -> y:\n    y[i] = relu(x[i])").kernels
    assert run_kernel(kernel, {"x": np.array([-1.0, 2.0])})[0].tolist() == [0, 2]


def test_the_reference_lists_every_built_in():
    reference = (ROOT / "docs" / "language.md").read_text(encoding="utf-8")
    assert [name for name in (*FUNCTIONS, *REDUCERS) if not re.search(f"`{name}[`(]", reference)] == []
