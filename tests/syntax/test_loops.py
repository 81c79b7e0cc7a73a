"""The rules of assignments and loops: what is refused, with which help, and what is allowed."""

import numpy as np
import pytest

from tests.interpreted import kernel_of
from tkc.diagnostics import SpecError
from tkc.ir.interpreter import run_kernel
from tkc.ir.types import INT, REAL
from tkc.syntax import limits, read_spec

HEADER = "(x: real[N], at: int[N], c: real) -> y:;"
REFUSED = [
    ("y = 0; for t in range(N):;> y += c", "for t in 0:T:"),
    ("y = 0; while y < 3:;> y += c", "for t in 0:most_steps while"),
    ("y = 0; for t in 0:N: y += c", "indent its statements"),
    ("y = 0; for t in 0:N:; y += c", "no statements"),
    ("y = 0; for t in 0:N:;> y += c;> break", "while condition"),
    ("y = 0; for t in 0:at[0]:;> y += c", "literals, sizes and outer loop variables"),
    ("y = 0; for t in 0:c:;> y += c", "must be an integer"),
    ("y = 0; for t in 0:N while x[i] > 0:;> y += c", "`any[i](...)`"),
    ("y = 0; repeat N:;> y += c", "for t in 0:T:"),
    ("y = 0; for N in 0:3:;> y += c", "is a size"),
    ("y = 0; for t in 0:N:;> for t in 0:N:;>> y += c", "already a loop variable"),
    ("y = 0; for t in 0:N:;> y += sum[t](x[t])", "is a loop variable"),
    ("y = 0; for t in 0:N:;> y += c; y += t", "unknown name `t`"),
    ("for t in 0:N:;> y = x[t]", "before the loop"),
    ("for t in 0:N:;> y[t] = x[t]", "declare it first, before the loop"),
    ("for t in 0:N:;> h = x[t]; y = h", "lives for one step"),
    ("y = 0; for t in 0:N:;> h = h + c;> y += h", "before a `for` loop"),
    ("y = 0; for t in 0:N:;> h: real[t];> y += h[0]", "cannot use a loop variable"),
    ("y = 0; for t in 0:N:;> h[i] = x[i] where i in 0:t;> y += h[0]", "needs a declared shape"),
    ("y: int; for t in 0:N:;> y = x[t]", "this value is real"),
    ("y: real[N]; y[i + 1] = x[i]", "where i in 1:N"),
    ("y: real[N]; y[at[i]] = x[i]", "use `+=`"),
    ("y: real[N]; y[0] = c; y[i] = y[i - 1] + x[i] where i in 1:N", "`scan i`, or is a `for` loop"),
    ("y: real[N] = 1; y[i] = x[i] - sum[j in 0:i](y[j])", "`for i in 0:N:`"),
    ("y: real[N]; y[i] = x[i] - sum[j in 0:i](y[j]) scan i", "under `for i in 0:N:`"),
    ("y: real[N]; y[i] = y[pad(i - 1)] + y[pad(i + 1)] scan i", "sweep with a loop: `for i in"),
    ("y: real[N]; y[i] = y[i - 1] + y[i + 1] + x[i] where i in 1:N - 1", "sweep: `for i in"),
    ("y: real[N]; y[t + 1] = y[t] + x[t]", "under `for t in 0:N:`"),
    ("y: real[N]; for i in 1:N:;> y[i] = y[i - 1] + x[i] scan i", "remove the `scan`"),
    ("y: real[N]; h: real[N]; h[t] = y[pad(t - 1)] + h[pad(t - 1)] scan t; y[t] = h[t]", "`for t in 0:T:`"),
    ("y: real[N]; s = 0; for t in 0:N:;> s += y[t]; y[i] = s", "read before it is assigned"),
]


@pytest.mark.parametrize(("body", "words"), REFUSED)
def test_a_fault_gets_one_message(body, words):
    with pytest.raises(SpecError) as caught:
        kernel_of(HEADER + body)
    [diagnostic] = caught.value.diagnostics
    assert words in str(diagnostic)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y: real[N]; y[0] = c; y[i] = x[i] where i in 1:N; y[i] = y[wrap(i + 1)]", [2, 3, 5]),
        ("y: real[N]; y[at[i]] += x[i]; y[i] = y[i] / sum[k](y[k])", [0.5, 0, 0.5]),
        ("y: real[N]; y[i] = y[i] + x[i]", [1, 2, 3]),
        ("y = 0; for t in 0:N:;> y += x[t]; t = y; y = t * t", 36),
        ("y: real[N]; for t in 0:N:;> y[t] = t; y[t] = y[t] * x[t]", [0, 2, 6]),
        ("y = 0; for t in 0:N:;> h: real = 1;> h += x[t];> y += h", 9),
        ("for = c; while = for + 1; y = 0; for t in 0:N while while > y:;> y += for", 10),
        ("def all(k) = sum[t](x[t]) + k; y = 0; for t in 0:2:;> y += all(t)", 13),
        ("y = isqrt(at[0] - 3) + isqrt(24) + isqrt(at[0] + 23)", 9),
    ],
)
def test_what_is_allowed(body, expected):
    [found] = run_kernel(kernel_of(HEADER + body), {"x": [1, 2, 3], "at": [2, 2, 0], "c": 5})
    np.testing.assert_array_equal(found, expected)


def test_an_array_widens_through_other_carries():
    kernel = kernel_of("(c: real) -> a, n:; a = 0; b = 0; n = 0; for t in 0:3:;> a = b;> b += c;> n += 1")
    assert [result.type for result in kernel.results] == [REAL, INT]
    assert run_kernel(kernel, {"c": 0.25})[0] == 0.5


def test_an_affine_subscript_is_tested_before_anything_runs():
    kernel = kernel_of("(x: real[N], T: int) -> y:; y = 0; for t in 0:T:;> y += x[t + 1]")
    assert run_kernel(kernel, {"x": np.ones(4), "T": 3})[0] == 3
    with pytest.raises(IndexError, match="runs from 1 to 4, but the extent is 4"):
        run_kernel(kernel, {"x": np.ones(4), "T": 4})


@pytest.mark.parametrize("depth", [limits.LOOP_DEPTH, limits.LOOP_DEPTH + 1, 1000])
def test_the_limit_on_nesting(depth):
    loops = [" " * level + f"for t{level} in 0:2:" for level in range(1, depth + 1)]
    spec = "\n".join(["kernel f(c: real) -> y:", " y = 0", *loops, " " * (depth + 1) + "y += c"])
    if depth == limits.LOOP_DEPTH:
        assert read_spec(spec).kernels[0].results[0].type == REAL
    else:
        with pytest.raises(SpecError, match="nested deeper than the limit of 16"):
            read_spec(spec)
