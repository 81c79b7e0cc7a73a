"""Printed kernels, adjoints included, compile back to the same types and values."""

import re

import numpy as np
import pytest

from tests import ROOT
from tests.interpreted import arguments_for
from tests.programs import random_program
from tests.syntax.test_syntax import ARGUMENTS, VALUES, kernel_of
from tkc.ir.interpreter import evaluate_size, run_kernel
from tkc.ir.printer import format_expr, format_kernel
from tkc.ir.types import Precision
from tkc.pipeline import adjoint
from tkc.stack import with_deep_stack
from tkc.syntax import read_spec

EXAMPLES = ROOT / "examples"


def types_of(kernel):
    """The two precisions that follow the call have one spelling."""
    same = {Precision.CALL_OR_SINGLE: Precision.CALL}
    return [(result.type.kind, same.get(result.type.precision, result.type.precision)) for result in kernel.results]


def check_round_trip(kernel, arguments, original=None):
    text = format_kernel(kernel, original)
    spec = read_spec(text)
    [again] = spec.kernels
    assert types_of(again) == types_of(kernel), text
    pairs = zip(again.parameters, kernel.parameters, strict=True)
    renamed = {new.array.name: arguments[old.array.name] for new, old in pairs}
    results = run_kernel(kernel, arguments)
    for found, expected in zip(run_kernel(again, renamed), results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-12, err_msg=text, strict=True)
    return results


def check_with_adjoint(kernel, arguments):
    results = check_round_trip(kernel, arguments)
    if backward := adjoint(kernel):
        rng = np.random.default_rng(0)
        seeds = [rng.normal(size=result.shape) for result in results if result.dtype.kind in "fc"]
        names = [parameter.array.name for parameter in backward.parameters[len(kernel.parameters) :]]
        check_round_trip(backward, arguments | dict(zip(names, seeds, strict=True)), kernel)


@pytest.mark.parametrize("body", [body for body, _ in VALUES])
def test_each_construct(body):
    check_with_adjoint(kernel_of(body), ARGUMENTS)


@pytest.mark.parametrize("seed", range(25))
def test_random_programs(seed):
    program = random_program(seed)
    check_with_adjoint(read_spec(program.spec).kernels[-1], program.arguments())


@pytest.mark.parametrize(
    "text",
    [
        "c - (c - 1.5) - c / (c * c)",
        "(-c)**2 + -c**2 + (c**c)**c + c**-1",
        "(c < 1.0) == m[0] and not (m[1] or m[2])",
        "(c if m[0] else 1.0) if m[1] else 2.0 if m[2] else inf",
        "x[pad(S - 1, -inf)] + a[wrap(S), pad(S)]",
        "f64(c) * c + f32(S / 2.0) - as_real(S) * S",
        "min[i in 0:N, k in i:K if m[i]](a[i, k], rank=S)",
    ],
)
def test_text_is_kept(text):
    assert format_expr(kernel_of(f"y = {text}").statements[-1].value) == text


def test_a_name_that_shadows_a_needed_built_in_is_changed():
    [kernel] = read_spec("kernel f(cos: real[N], tan: real) -> y:\n    y[mulz] = sin(cos[mulz]) / tan").kernels
    assert format_kernel(adjoint(kernel)).startswith("kernel f_vjp(cos_: real[N], tan: real, ")
    check_with_adjoint(kernel, {"cos": np.arange(3.0), "tan": 2.0})


@pytest.mark.parametrize("call", ["sq(cos({}))", "sin(c + {})", "c - ({}) - c"])
def test_shared_and_deep_parts_stay_small(call):
    expression = "x[i]"
    for _ in range(60):
        expression = call.format(expression)
    kernel = kernel_of(f"def deep(i) = {expression}; y[i] = {expression.replace('x[i]', 'deep(i)')}")
    assert len(with_deep_stack(format_kernel, kernel)) < 10_000
    with_deep_stack(check_round_trip, kernel, ARGUMENTS)


def shapes_in(kernel):
    """As numbers, since the named sizes of a loop's history come back written out."""
    names = sorted(one.name for one in (*kernel.sizes, *kernel.arguments))
    sizes = {name: 1009 + 30 * place for place, name in enumerate(names)}
    return {tuple(evaluate_size(extent, sizes) for extent in array.shape) for array in kernel.arrays}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.tk")), ids=lambda path: path.stem)
def test_an_adjoint_has_short_lines_and_stores_no_more(path):
    for kernel in read_spec(path.read_bytes()).kernels:
        if backward := adjoint(kernel):
            text = format_kernel(backward, kernel)
            assert max(map(len, text.splitlines())) <= 100, text
            [again] = read_spec(text).kernels
            assert shapes_in(again) == shapes_in(backward)


def test_the_adjoint_of_attention_names_its_scores_once():
    [kernel] = read_spec((EXAMPLES / "attention.tk").read_bytes()).kernels
    text = format_kernel(adjoint(kernel), kernel)
    assert "    def score(h, i, j2) = sum[d in 0:D](q[h, i, d] * k[h, j2, d]) / sqrt(D)\n" in text
    assert len(re.findall(r"q\[[^]]*\] \* k\[", text)) == 1
    check_with_adjoint(kernel, arguments_for(kernel))


def test_a_def_is_shared_only_where_the_indices_line_up():
    body = "def p(i, j) = sum[k](sin(a[i, k]) * cos(a[j, k]) * w[k]); y[i, j] = p(i, j) + 2 * p(j, i) + 4 * p(i, i)"
    assert format_kernel(kernel_of(body)).count("sin(") == 2
    check_with_adjoint(kernel_of(body), ARGUMENTS)


@pytest.mark.parametrize("doc", ['has """ inside', 'ends with "', "two\n\nlines", "a \\ b"])
def test_docstrings(doc):
    [kernel] = read_spec(f"kernel f() -> y:\n    '''\n{doc}'''\n    y = 1").kernels
    assert read_spec(format_kernel(kernel)).kernels[0].doc == kernel.doc == doc
