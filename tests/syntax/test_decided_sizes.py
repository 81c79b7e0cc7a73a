"""What the sizes alone show to be wrong is said at compile time, and all of it in one run."""

import itertools
import re

import numpy as np
import pytest

from tkc.diagnostics import SpecError
from tkc.ir.interpreter import run_kernel
from tkc.syntax import read_spec


def errors_of(text):
    with pytest.raises(SpecError) as caught:
        read_spec(text)
    return caught.value.diagnostics


def written(diagnostic):
    return re.search("`([^`]*)`$", diagnostic.help)[1]


EXTENTS = ["N", "3 * N", "N + 1", "2 * N - 1", "N // 2", "N * M", "N * M + N", "N + M", "1", "4", "2 * M"]


def test_extents_are_refused_exactly_where_no_sizes_make_them_equal():
    wrong = []
    for a, b in itertools.combinations(EXTENTS, 2):
        text = f"kernel f(n: real[N], m: real[M], a: real[{a}], b: real[{b}]) -> y:\n    y[i] = a[i] * b[i]"
        sizes = ({"N": n, "M": m} for n in range(1, 9) for m in range(1, 9))
        equal = [one for one in sizes if eval(f"0 < {a} == {b}", dict(one))]
        least = [min(one[size] for size in one if size in a + b) for one in equal]
        try:
            found = "warning" if read_spec(text).warnings else "nothing"
        except SpecError:
            found = "error"
        if found != {0: "error", 1: "warning"}.get(max(least, default=0), "nothing"):
            wrong.append((a, b, found))
    assert wrong == []


@pytest.mark.parametrize(
    ("body", "clause"),
    [
        ("y[i] = x[i] * x[H + i] * h[i]", "where i in 0:H"),
        ("y: real[H]; y[i] = x[i] * x[H + i]", "where i in 0:H"),
        ("t[i] = x[i] * x[H + i]; y := t[i] * h[i]", "where i in 0:H"),
        ("y = sum[j](x[j] * h[j] * x[j - 1])", "sum[j in 1:H]"),
    ],
)
def test_a_multiple_of_a_size_is_ambiguous_beside_it(body, clause):
    [error] = errors_of("\n    ".join(["kernel f(x: real[3 * H], h: real[H]) -> y:", *body.split("; ")]))
    assert "ambiguous" in error.message and written(error) == clause


def test_what_an_earlier_statement_requires_counts():
    head = "kernel f(a: real[N], b: real[2 * M], c: real[3 * M]) -> y, z:\n    y[i] = a[i] * b[i]\n    z[i] = "
    assert not read_spec(head + "a[i]").warnings
    assert [error.position[0] for error in errors_of(head + "a[i] * c[i]")] == [3]


def test_a_call_that_cannot_succeed():
    callee = "kernel g(a: real[N], b: real[2 * M]) -> y:\n    y[i] = a[i] * b[i]\n"
    [error] = errors_of(f"{callee}kernel f(x: real[H], w: real[4 * H]) -> y:\n    y = g(x, w)")
    assert "always fails" in error.message
    assert not read_spec(f"{callee}kernel f(x: real[2 * H]) -> y:\n    y = g(x, x)").warnings


@pytest.mark.parametrize(
    ("value", "warns"),
    [("x[2 * i]", True), ("x[N + i]", True), ("x[i + N // 2]", True), ("w[2 * i]", False), ("x[i // 2]", False)],
)
def test_a_subscript_that_fits_only_the_least_sizes(value, warns):
    spec = read_spec(f"kernel f(x: real[N], w: real[M]) -> y:\n    y[i] = {value} where i in 0:N")
    assert ["out of bounds" in one.message for one in spec.warnings] == [True] * warns


def test_one_run_finds_every_range_and_its_help_mends_it():
    lines = [
        "kernel f(a: real[N, M], b: real[M, N], x: real[3 * N]) -> y, z, w:",
        "    y[i, j] = a[i, j] * b[i, j] + sum[k](x[k] * a[k, 0])",
        "    z[i] = y[0, 0] * x[i] * x[N + i] * a[i, 0]",
        "    w[p, q] = a[pad(p - 1), wrap(q)] * z[0]",
    ]
    errors = errors_of("\n".join(lines))
    assert sorted(re.search("`(.)`", error.message)[1] for error in errors) == sorted("ijkipq")
    for row, text in {(error.position[0] - 1, written(error)) for error in errors}:
        lines[row] = lines[row].replace("sum[k]", text) if text.startswith("sum") else f"{lines[row]} {text}"
    [kernel] = read_spec("\n".join(lines)).kernels
    results = run_kernel(kernel, {"a": np.ones((2, 3)), "b": np.ones((3, 2)), "x": np.ones(6)})
    assert [result.shape for result in results] == [(2, 2), (2,), (2, 3)]
