"""Each fault gets one message, at the right place, with help. A `§` marks where the caret belongs."""

import pickle

import numpy as np
import pytest

import tkc
from tkc.diagnostics import SpecError, SpecWarning
from tkc.ir.interpreter import run_kernel
from tkc.syntax import read_spec

HEADER = "kernel f(x: real[N], w: real[K], a: real[N, K], z: complex[N], g: int[N], c: real) -> y:"
OTHER = "kernel dot(u: real[L], v: real[L]) -> s:\n    s := u[i] * v[i]"

IN_A_BODY = [
    # Habits from Python, NumPy and Julia
    ("y[i, j] = a[i]§[j]", "x[i, j]"),
    ("y[i] = np§.exp(x[i])", "write `exp(...)`"),
    ("y = §sum(x)", "sum[i](x[i])"),
    ("y = §max(x)", "max[i](x[i])"),
    ("y = sum(x[i] §for i in range(N))", "no generator"),
    ("y = sum[i in range(N)§](x[i])", "i in 0:N"),
    ("y = x[§-1]", "write `N - 1`"),
    ("y = c; §return y", "no `return`"),
    ("y = c; §for i in range(N):", "for t in 0:T:"),
    ("y[i] = a[i, §:]", "no slices"),
    ("y = a §@ w", "matrix product"),
    ("y[i] = 2§x[i]", "needs `*`"),
    ("y[i] = x[i] if c > 0§", "both branches"),
    ("y[i] = x[i] if c §= 0 else 1", "`==`"),
    ("y[i] = x[i] > 0 &§& c > 0", "write `a and b`"),
    ("y[i] = §|x[i]|", "abs(x)"),
    ("y = §softmax(x)", "softmax[j](score[j], value[j])"),
    ("y = §softmax[i](x[i])", "the weights alone"),
    ("y[i] = x[i] * §rand(i)", "uniform(seed"),
    ("y[i] = §maximum(x[i], 0)", "max(a, b)"),
    ("y[i] = §where(c, 1, 2)", "a if condition else b"),
    ('y = einsum(§"i->", x)', "einsum"),
    ("y[i] = §x(i)", "square brackets"),
    ("y = §x + 1", "write `x[i]`"),
    ("§@tullio y[i] := x[i]", "macros"),
    ("y: real; y §/= 2", "no `/=`"),
    ("§y[g[i]] *= x[i]", "`y: real[N] = 1`"),
    ("def h(u, v) = u * v deriv §v; y = c", "2 parameters, but 1 derivative"),
    ("def h(u) = u * §c deriv 1; y = c", "cannot read `c`"),
    ("def h(i) = g[i] deriv §x[i]; y = c", "cannot read `x`"),
    ("def h(u) = abs(u) deriv §1; y = h(z[0])", "no complex derivative"),
    ("def h(u) = exp(u) deriv §h(u); y = c", "in terms of itself"),
    ("def h(u) = u; §deriv 1; y = c", "line of its def"),
    ("y = grad(c, §x)", "does not depend on `x`"),
    ("u = c; e = u * u; u += 1; y = grad(e, §u)", "`u` was assigned after `e`"),
    ("y[i] = §grad(c, x)", "a statement of its own"),
    ("y = §grad(c)", "dx = grad(e, x)"),
    ("y, v = §grad(c, c)", "1 result, not 2"),
    ("y = grad(§z, z)", "abs2(e)"),
    ("y = grad(c, §g)", "neither real nor complex"),
    ("y = grad(c, §x[0])", "whole arrays"),
    ("y: real; for t in 0:3:;     y += c;     d = grad(y, §c);     y -= d", "through the state of this loop"),
    ("y: real; y max §= c", "remove the space"),
    ("y[i] = §clamp(x[i], 0, 1)", "clip("),
    # Syntax
    ("y[i] = exp§(x[i]", "never closed"),
    ("y[i] = exp(x[i§))", "cannot close"),
    ("y[i] = x[i] +§", "end it with `\\`"),
    ("y[i] = x[i] §− 1", "write `-`"),
    ("y[i] =§\u00a0x[i]", "no-break space"),
    ("y = c§²", "**2"),
    ("y = §1__0", "valid number"),
    ("y = c; §const k = 2", "top level"),
    # Names
    ("y[i] = §epx(x[i])", "did you mean `exp`?"),
    ("mean1 = c; y[i] = x[i] - §maen1", "did you mean `mean1`?"),
    ("y[i] = §X[i]", "did you mean `x`?"),
    ("y = §summ[i](x[i])", "did you mean `sum`?"),
    ("y[i] = a[i, §k]", "sum[k](...)"),
    ("y[i] = sum[§i](x[i])", "already bound"),
    ("y = sum[§c](x[0])", "is an argument"),
    ("y[i] = §t[i]; t[i] = x[i]", "before it is defined"),
    ("y = §at(0); def at(i) = x[i]", "move its def"),
    ("y = c; §x[i] = 1", "read-only"),
    ("y = 1; §y[i] = 2", "0 axes, but 1 subscript"),
    ("y = 1; §y: real", "before its definition"),
    ("y[i, §i] = x[i]", "has no shape yet"),
    ("y[§i + 1] = x[i]", "`+=`"),
    ("§y[i] += x[i]", "declare it first"),
    ("y: real[N]; y[i] += §y[pad(i - 1)]", "`scan i`, or is a `for` loop"),
    ("y = §a[0]", "2 axes, but 1 subscript"),
    ("y[i] = x[i] where §j in 0:N", "not a free index"),
    # Types
    ("y[i] = x[§i / 2]", "`//`"),
    ("y[i] = §z[i] > 0", "no order"),
    ("y = §min[i](z[i])", "no order"),
    ("y: real[N]; y[i] = §z[i]", "real(e)"),
    ("y: §float[N]", "did you mean `real`?"),
    ("y = §10**20", "64 bits"),
    ("y = §argmin[i, k](a[i, k])", "exactly one index"),
    ("y = sum[i](x[i], §rank=1)", "rank=k"),
    ("y[i] = x[§pad(i) + 1]", "whole subscript"),
    ("y[i] = §g[i] ^ g[i]", "between integers"),
    ("y[i] = x[i] * (§g[i] ^ 61)", "between integers"),
    ("y = §2^3", "`**`"),
    ("y[i] = (§x[i] > 0) ^ (c > 0)", "`xor(a, b)`"),
    ("def mix(u) = 255 & §u ^ 5; y = c", "beside a bit operator"),
    ("y[i] = §x[i]^2 << 1", "beside a bit operator"),
    ("y[i] = ~§x[i]^2", "beside a bit operator"),
    ("y[i] = §x[i] ^ ~1", "beside a bit operator"),
    ("y[i] = g[i] > §0 & i < 3", "`a < b and c < d`"),
    ("y[i] = (§g[i] > 0) | i < 3", "`(a < b) | (c < d)`"),
    ("y[i] = g[i] > §0 & (i < 3)", "more tightly"),
    ("y[i] = §x[i] & 1", "takes integers and booleans"),
    ("y = §~c", "write `not`"),
    ("y[i] = §xor(g[i], c)", "int(...)"),
    ("y[i] = §uniform(0, x[i])", "a seed and any number of integers"),
    ("y = §normal()", "a seed"),
    ("y = §softmax[i](z[i], x[i])", "no order"),
    ("y = softmax[i](x[i], x[i], §rank=1)", "rank=k"),
    ("y[i] = §gelu(z[i])", "complex"),
    ("y[i] = §logsigmoid(z[i])", "`logsigmoid` does not take complex"),
    ("def mix(u) = §u ^ 5; y[i] = mix(g[i])", "between integers"),
    ("y: real[§N^2]", "between integers"),
    ("y[i] = x[int(§x[i]^2)]", "in a subscript"),
    ("y: real[N]; y[int(§x[i]^2)] += 1", "in a subscript"),
    ("y[i] = §x[i]^c", "neither side"),
    ("y[i] = §x[i]^g[i]", "neither side"),
    # Ranges
    ("y[i] = x[i] + w[§i]", "`x` has extent `N`, but axis 0 of `w` has `K`"),
    ("d[i] = x[i + 1]; y[i] = x[i] * d[§i]", "`N - 1`"),
    ("y[i] = x[§i - 1]", "pad(i - 1)"),
    ("y[i] = x[i] * sum[j in 0:i + 1](x[§i - 1] * x[j])", "pad(i - 1)"),
    ("y[i, k] = a[i, k] * sum[j in 0:k](x[§i - 1] * w[j])", "pad(i - 1)"),
    ("y[§i] = x[pad(i)]", "where i in 0:N"),
    ("y[i, §j] = 1 where i in 0:N, j in 0:i", "declared shape"),
    ("y: real[N, N]; y[i, j] = 1 where §i in 0:j, j in 0:i", "depends on itself"),
    ("y: real[§g[0]]", "not a size"),
    ("t: real[3]; y = t[§3]", "starts at 0"),
    # Scans and calls
    ("y: real[N]; y[t] = §y[pad(t - 1)]", "`scan t`"),
    ("y: real[N, K] = 1; y[t, k] := §y[t, pad(k + 1)] * x[j]", "`scan -k`"),
    ("y: real[N]; h: real[N]; h[t] = §y[pad(t - 1)] + x[t] scan t; y[t] = 2 * h[t] scan t", "`scan`"),
    ("y: real[N]; h[t] = §y[pad(t - 1)] + x[t]; y[t] := h[t] * w[k]", "read before it is assigned"),
    ("y: real[N]; def old(t) = §y[pad(t - 1)]; h[t] = old(t) + x[t]; y[t] = h[t]", "read before it is assigned"),
    ("y: real[N]; h: real[N]; h[t] += x[t] where t in 0:N if §y[t] > 0; y[t] = h[t]", "read before it is assigned"),
    ("y: real[N]; s = dot(§y, x); y[t] = s * x[t]", "read before it is assigned"),
    ("y: real; h: real[N] = §y; y = dot(h, x)", "read before it is assigned"),
    ("y[t] = x[t] scan §t", "declare it first"),
    ("y: real[N]; y[t] = §y[pad(t + 1)] scan t", "not yet computed"),
    ("y: real[N]; y[t] = y[§wrap(t - 1)] scan t", "plus a literal"),
    ("y = dot(x, §w)", "`K`"),
    ("y = dot(x, §a)", "2 axes"),
    ("y = dot(§z, z)", "complex"),
    ("y = §dot(x)", "`v` of `dot` is missing"),
    ("y = 2 * §dot(x, x)", "statement of its own"),
    ("y, t = §dot(x, x)", "1 result"),
    ("y = §f(x, w, a, z, g, c)", "calls itself"),
]
IN_A_FILE = [
    ("§", "no kernel"),
    ("const w = [[1, 2], §[3]]\n" + OTHER, "rectangular"),
    ("const w = [[1], §2]\n" + OTHER, "not a list of 1 item"),
    ("const w = [§]\n" + OTHER, "cannot be empty"),
    ("const w = 2 * §[1]\n" + OTHER, "whole value of a `const`"),
    ("const w = [1, §w[0]]\n" + OTHER, "in terms of itself"),
    ("const w = [§sum[k in 0:3](k)]\n" + OTHER, "not a constant"),
    ("const w = [1, 2]\nkernel f() -> y:\n    y = w[§2]", "out of bounds"),
    ("const w = [1, 2]\nkernel f() -> y:\n    y = §w", "1 axis, but 0 subscripts"),
    ("const w = [1, 2]\nkernel f(x: real[3]) -> y:\n    y = sum[k](w[k] * x[§k])", "ambiguous"),
    ("def h(u) = §u[0]\nkernel f(x: real) -> y:\n    y = h(x)", "pass the name of an array"),
    ("def h(u) = §u[0, 0]\nkernel f(x: real[N]) -> y:\n    y = h(x)", "1 axis, but 2 subscripts"),
    ("kernel f(x: real[N]) -> y§\n    y[i] = x[i]", "lacks its final `:`"),
    ("kernel f(x: real[N])§:\n    y[i] = x[i]", "no result"),
    ("kernel f(x§) -> y:\n    y = x", "has no type"),
    ("§kernal f(x: real) -> y:\n    y = x", "did you mean `kernel`?"),
    ("§def f(x: real) -> y:\n    y = x", "kernel name("),
    ("kernel f(x: real) -> y:\n§y = x", "indent it"),
    ("kernel f(x: real) -> §out:\n    outt = x", "did you mean `outt`?"),
    ("kernel f(x: real) -> §x:\n    y = x", "its own name"),
    ("kernel f(x: real) -> y, §y:\n    y = x", "repeated"),
    ("kernel f(x: real, §x: real) -> y:\n    y = x", "already an argument"),
    ("kernel f(x: real[N], u: real[§M * M]) -> y:\n    y = 1", "M: int"),
    ("kernel f(x: real[§N / 2]) -> y:\n    y = 1", "not an integer"),
    ("kernel f(n: int = §0.5) -> y:\n    y = n", "integer"),
    ("kernel f(§in: real) -> y:\n    y = 1", "reserved"),
    ('kernel f(x: real) -> y:\n    §"""Open\n    y = x', "never closed"),
    ("const k = 1\nkernel §k() -> y:\n    y = 1\nkernel f() -> y:\n    y = 1", "defined twice"),
    ("def p(u) = q(u)\ndef q(u) = §p(u)\nkernel f(x: real) -> y:\n    y = p(x)", "nothing is recursive"),
    ("def unused(u) = u + §x\nkernel f(x: real) -> y:\n    y = x", "own parameters"),
]


def diagnostics_of(text):
    with pytest.raises(SpecError) as caught:
        read_spec(text, "spec.tk")
    return caught.value.diagnostics


def check_marked(marked, words):
    before = marked[: marked.index("§")].split("\n")
    [diagnostic] = diagnostics_of(marked.replace("§", ""))
    assert str(diagnostic).startswith(f"spec.tk:{len(before)}:{len(before[-1]) + 1}: error: ")
    assert words in f"{diagnostic.message}\n{diagnostic.help}"


@pytest.mark.parametrize(("body", "words"), IN_A_BODY)
def test_fault_in_a_statement(body, words):
    check_marked("\n    ".join([HEADER, *body.split("; ")]) + f"\n{OTHER}\n", words)


@pytest.mark.parametrize(("marked", "words"), IN_A_FILE)
def test_fault_in_a_file(marked, words):
    check_marked(marked, words)


def test_an_extent_conflict_shows_both_places():
    [diagnostic] = diagnostics_of("kernel f(x: real[N], w: real[K]) -> y:\n\ty[i] = x[i] * w[i]\n")
    assert str(diagnostic).split("\n") == [
        "spec.tk:2:18: error: the range of `i` is ambiguous: axis 0 of `x` has extent `N`, but axis 0 of `w` has `K`",
        "\ty[i] = x[i] * w[i]",
        "\t                ^",
        "help: use one size for both axes, or write the range: `where i in 0:min(K, N)`",
        "spec.tk:2:11: note: the extent is `N` here",
        "\ty[i] = x[i] * w[i]",
        "\t         ^",
    ]


def test_one_run_reports_each_fault_but_not_its_consequences():
    lines = ["p[i] = epx(x[i])", "q[i] = p[i] + 1", "r[i] = x[i] +* 2", "s = r[0]", "y = nothing"]
    text = "\n    ".join([HEADER, *lines]) + "\nkernel g(x: real) -> y:\n    y = (x\nkernel h() -> y:\n    y = x\n"
    assert [diagnostic.position[0] for diagnostic in diagnostics_of(text)] == [2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y[i] := a[i, k] * w[k] + x[i]", ["counted once for each `k`"]),
        ("y[i] = x[i + 1] where i in 0:N", ["out of bounds"]),
        ("y[i] := (a[i, k] * w[k] + x[i]) / 2", ["once for each `k`"]),
        ("y[i] := -c * f64(a[i, k] - x[i])", ["once for each `k`"]),
        ("y[i] := (a[i, k] * w[k] + 1) / 2 if c > 0 else 0", ["once for each `k`"]),
        ("y[i] := tanh(a[i, k] * w[k] + x[i])", ["inside the function"]),
        ("y[i] := 1 / (1 + exp(-(a[i, k] * w[k] + x[i])))", ["inside the function"]),
        ("y[i] := sigmoid(a[i, k] * w[k] + c)", ["inside the function"]),
        ("mean y := (a[i, k] * w[k] - x[i])**2", ["averages"]),
        ("prod y[i] := a[i, k] * x[i]", ["this factor"]),
        ("y: real[N]; y[i] += a[i, k] * w[k] + x[i]", ["`+=` sums"]),
        ("y: real[N]; y[g[i]] -= relu(a[i, k] * w[k] + x[i]) / 2", ["`-=` sums"]),
        ("y: real[N]; y[g[i]] += x[i] + c", []),
        ("y: real; y += 1 where i in 0:N", []),
        ("y: real[N]; y[i] max= a[i, k] * w[k] + x[i]", []),
        ("y[i] := exp(a[i, k] - x[i])", []),
        ("y[i] := exp(a[i, k] * w[k] - x[i])", []),
        ("y[i] := w[k] * (a[i, k] - x[i])", []),
        ("y[i] := w[k] * tanh(a[i, k] * w[k] + x[i])", []),
        ("y := exp(-(x[i] - w[k])**2 / 2)", []),
        ("y := relu(1 - g[i] * x[i]) + relu(c - g[i] * x[i]) + log(g[i] * x[i] + c)", []),
        ("y := -0.5 * (1 + x[i] - exp(x[i]))", []),
        ("mean y[i] := a[i, k] * w[k] + x[i]", []),
        ("prod y[i] := 1 - a[i, k] * x[i]", []),
        ("y[i] := a[i, k] * w[k] - a[i, k]", []),
        ("y[i] := (a[i, k] - x[i])**2", []),
        ("min y[i] := a[i, k] + x[i]", []),
    ],
)
def test_warnings(body, words):
    warnings = read_spec("\n    ".join([HEADER, *body.split("; ")])).warnings
    assert len(warnings) == len(words)
    assert all(
        word in str(warning) and ": warning: " in str(warning) for word, warning in zip(words, warnings, strict=True)
    )


@pytest.mark.parametrize(
    ("body", "same"),
    [
        ("y[i] = x[i]^2 + 2^x[i] + x[i]^-0.5 + c^(1 / 3) + pi^c + x[i]^p + g[i]^0.5", None),
        ("def bin(u) = int((u + 1)^2); y[i] = x[clamp(bin(x[i]))]", None),
        ("y: real[N] = 0; h[t] = y[t] + x[t]; y[t] = h[t]", "y: real[N] = 0; h[t] = 0 + x[t]; y[t] = h[t]"),
        ("y: real[N]; h[t] = y[t] + x[t]; y[t] += h[t]", "y[t] = x[t]"),
        ("y: real[N]; def old(t) = y[pad(t - 1)]; y[t] = old(t) + x[t] scan t", "y[t] = x[t] + sum[j in 0:t](x[j])"),
    ],
)
def test_what_only_resembles_a_fault(body, same):
    ones = {"w": np.ones(1), "a": np.ones((3, 1)), "z": np.ones(3, complex), "g": np.arange(3), "c": 2.0}

    def value(text):
        [kernel] = read_spec("\n    ".join([f"const p = 3\n{HEADER}", *text.split("; ")])).kernels
        return run_kernel(kernel, {"x": np.array([0.25, 0.5, 2.0]), **ones})[0].tolist()

    assert value(body) == value(same or body.replace("^", "**"))


@pytest.mark.parametrize("compiler", [tkc.load, tkc.compile_source])
def test_python_shows_a_warning_at_the_caller(compiler):
    with pytest.warns(SpecWarning, match="once for each `k`") as caught:
        compiler(f"{HEADER}\n    y[i] := a[i, k] * w[k] + x[i]", order=0)
    assert [warning.filename for warning in caught] == [__file__]


def test_an_error_can_cross_processes():
    error = SpecError(diagnostics_of("kernel"))
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
