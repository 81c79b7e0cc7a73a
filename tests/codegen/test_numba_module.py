"""What `--emit numba` writes, and how its kernels are called."""

import ast
import inspect
import re
import subprocess
import sys

import numba
import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import tkc
from tests import ROOT
from tests.language import test_edges
from tests.numba_modules import GPU, PTX, PYTHON, broadly, compiled
from tests.programs import random_program
from tkc.cli import main

GAUSS = ROOT / "examples" / "gauss.tk"
SPEC = """
kernel scaled(x: real[N], lambda: real = 2, times: int = 1, shift: real[N]) -> y:
    y[i] = exp(x[i]) * lambda * times + shift[i]

kernel pair(x: real[N], w: real[N]) -> y, z, at:
    y[i] = x[i] * w[i]
    z[i] = 3 * x[i]
    at = argmax[i](x[i])

kernel lookup(table: real[N], idx: int[M]) -> y:
    y[i] = table[idx[i]]

kernel shifted(x: real[N], K: int) -> y:
    y[i] = x[i + 2] where i in 0:K

kernel modulus(z: complex[N], c: complex) -> y:
    y[i] = abs2(z[i] * c)
"""
NAMES = re.findall(r"\w+", "np math range len Kernel plus mulz scalar TypeError zip call real l class _np __all__ μ")
DOCSTRINGS = ['ends in a quote" ', "a \\ and \\N", "x" * 300, "two\n    lines  \n", "bell \a {0} {{ 1 }} 漢" * 9]


def awkward_spec():
    """Each name is a kernel's, an argument's, an index's and a temporary's."""
    return "".join(
        f'kernel {a}({b}: real[N], wrt: real, self: real = 1) -> y:\n    """{DOCSTRINGS[place % len(DOCSTRINGS)]}"""\n'
        f"    {c} = sum[{d}](sigmoid({b}[{d}]))\n    y[i] = {c} * {b}[i] * wrt * self\n"
        for place, a in enumerate(NAMES)
        for b, c, d in [(NAMES * 2)[place + 1 : place + 4]]
    )


def test_gauss_is_short_and_needs_only_numpy_and_numba(tmp_path):
    result = CliRunner().invoke(main, ["compile", str(GAUSS), "--emit", "numba", "-o", str(tmp_path / "ops.py")])
    assert result.exit_code == 0, result.output
    source = (tmp_path / "ops.py").read_text()
    assert len(source.splitlines()) < 200
    assert "@njit(parallel=True)" in source and "@cuda.jit" in source
    program = """if True:
        import sys
        sys.modules.update(tkc=None, cupy=None, cuda=None, torch=None, jinja2=None)
        import numpy as np, ops
        assert np.allclose(ops.gauss(np.zeros((4, 3)), np.ones((5, 3)), np.ones(5)), 5 * np.exp(-3))
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_gauss_compiles_for_a_gpu_and_leaves_numpy_as_it_was(monkeypatch):
    numba.njit(lambda: 0)()  # Numba itself needs the name, if NumPy's version has it
    monkeypatch.delattr(np, "row_stack", raising=False)
    x, y, v = np.zeros((4, 3), np.float32), np.ones((5, 3), np.float32), np.ones(5, np.float32)
    assert_allclose(PTX.load(GAUSS).gauss.grad(x, y, v, wrt="v").v, np.full(5, 4 * np.exp(-3)), rtol=1e-6)
    assert not hasattr(np, "row_stack")


def test_modules_are_clean_and_hold_only_what_they_call(tmp_path):
    specs = [path.read_text(encoding="utf-8") for path in sorted((ROOT / "examples").glob("*.tk"))]
    specs += [SPEC, test_edges.SPEC, awkward_spec(), *(random_program(seed).spec for seed in range(6))]
    options = [{}] * len(specs) + [{"target": "cpu"}, {"target": "cuda"}, {"order": 0}] * 2
    for place, (spec, given) in enumerate(zip(specs + [SPEC] * 3 + [specs[0]] * 3, options, strict=True)):
        source = tkc.compile_source(spec, emit="numba", **given)
        (tmp_path / f"module{place}.py").write_text(source, encoding="utf-8")
        for node in ast.parse(source).body:
            assert not isinstance(node, ast.FunctionDef) or len(re.findall(rf"\b{node.name}\b", source)) > 1
    command = ["-m", "ruff", "check", "--no-cache", "--output-format", "concise", "--config", ROOT / "pyproject.toml"]
    report = subprocess.run([sys.executable, *command, tmp_path], capture_output=True, text=True, check=False)
    assert report.returncode == 0, report.stdout + report.stderr


def test_any_name_and_any_docstring():
    ops, x = PYTHON.load(awkward_spec()), np.array([0.0, 0.0])
    for place, name in enumerate(NAMES):
        kernel = getattr(ops, name + "_" * (name in ("class", "__all__")))
        assert_allclose(kernel(x + 1, wrt=2.0, self=3.0), [12 / (1 + np.exp(-1))] * 2)
        assert kernel.grad(x, 2.0, wrt_=["self"])._fields == ("self",)
        assert kernel.__doc__.split() == DOCSTRINGS[place % len(DOCSTRINGS)].split()


def test_signature_defaults_and_wrt():
    kernel, x = PYTHON.load(SPEC).scaled, np.zeros(2)
    assert str(inspect.signature(kernel)) == "(x, lambda_=2.0, times=1, shift)"
    assert_array_equal(kernel(x, times=3, shift=[1, 2]), [7, 8])
    assert kernel.grad(x, shift=x)._fields == ("x", "shift")
    value, gradients = kernel.value_and_grad(x, 5.0, shift=x, wrt=("lambda_", "x"))
    assert [one.tolist() for one in (value, *gradients)] == [[5, 5], 2, [5, 5]]


@broadly
@pytest.mark.parametrize(
    ("x", "shift", "result", "dshift"), ["ffff", "fddd", "eeee", "efff", "flff", "?ldd"], ids=lambda code: code
)
def test_precision(emitted, x, shift, result, dshift):
    arguments = [np.ones(3, x), 0.5, 1, np.ones(3, shift)]
    (y,), gradients = emitted.pull(emitted.load(SPEC).scaled, arguments, [1.0], wrt=("lambda_", "shift"))
    assert [one.dtype.char for one in (y, *gradients.values())] == [result, result, dshift]
    assert_allclose(y, np.e / 2 + 1, rtol=1e-3)


@broadly
@pytest.mark.parametrize("precision", ["float16", "float32", "float64"])
def test_pinned_precisions(emitted, precision):
    test_edges.test_pinned_precisions(emitted, precision)


@broadly
def test_half_precision_is_computed_in_single(emitted):
    test_edges.test_half_precision_is_computed_in_single(emitted)


@broadly
def test_real_data_for_a_complex_argument_gets_a_real_gradient(emitted):
    gradients = emitted.pull(emitted.load(SPEC).modulus, [np.float32([1, 2]), 2j], [1.0])[1]
    assert_array_equal(gradients["z"], np.float32([8, 16]), strict=True)
    assert_array_equal(gradients["c"], np.complex64(20j), strict=True)


@broadly
def test_cotangents(emitted):
    kernel, arguments = emitted.load(SPEC).pair, [np.array([1.0, 2])[::-1], np.array([np.inf, 5])]
    for cotangents, expected in [
        ([None, np.array([2]), None], [6, 6]),
        ([1.0, None, None], [np.inf, 5]),
        ([None, None, None], [0, 0]),
    ]:
        assert_array_equal(emitted.pull(kernel, arguments, cotangents)[1]["x"], expected)


@broadly
def test_pullback_is_at_the_values_of_the_call(emitted):
    x, shift = emitted.put((np.zeros(2), np.zeros(2)))
    y, pullback = emitted.load(SPEC).scaled.vjp(x, shift=shift)
    x[:], y[:] = 5, 7
    pullback(1.0).x[:] = 9
    assert_array_equal(emitted.get(pullback(1.0).x), [2, 2])


@broadly
@pytest.mark.parametrize("position", [3, -1, 2**63 - 1, -(2**63), 2**32])
def test_subscript_out_of_range(emitted, position):
    with pytest.raises(IndexError, match=f"subscript {position} is outside axis 0 of 'table', of extent 3"):
        emitted.call(emitted.load(SPEC).lookup, np.ones(3), np.array([1, position, 0]))


@broadly
def test_reversed_axis_of_one_entry(emitted):
    assert_array_equal(emitted.call(emitted.load(SPEC).lookup, np.array([4.0, 5])[::-1][:1], np.array([0]))[0], [5])


@compiled
def test_range_that_ends_far_below_its_start_is_empty(emitted):
    ptr = np.array([2**63 - 1, -(2**63)])
    assert_array_equal(emitted.call(emitted.load(test_edges.SPEC).ragged, np.ones(3), ptr)[0], [0])


@compiled
@pytest.mark.parametrize("ptr", [(0, 2, 4), (-1, 1, 3), (0, 1, 2**63 - 1), (-(2**63), 0, 3)])
def test_ragged_range_out_of_bounds(emitted, ptr):
    test_edges.test_ragged_range_out_of_bounds(emitted, ptr)


X = np.ones(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ops: ops.pair(X, np.ones(4)), ValueError, r"'w' has shape \(4,\), but the sizes need \(3,\)"),
        (lambda ops: ops.pair(X, 1.0), ValueError, r"'w' has shape \(\)"),
        (lambda ops: ops.pair(X, X * 1j), TypeError, "'w' must be real, but has dtype complex128"),
        (lambda ops: ops.pair(X, np.ma.array(X)), TypeError, "MaskedArray"),
        (lambda ops: ops.pair(X, [1, np.ma.masked, 1]), TypeError, "Masked"),
        (lambda ops: ops.pair(X), TypeError, "'w'"),
        (lambda ops: ops.lookup(X, X), TypeError, "'idx' must be int"),
        (lambda ops: ops.lookup(X[:0], [0]), IndexError, "extent 0"),
        (lambda ops: ops.shifted(X, 2), IndexError, "i \\+ 2"),
        (lambda ops: ops.shifted(X, 2**63), ValueError, "64 bits"),
        (lambda ops: ops.lookup.grad(X, [0], wrt="idx"), ValueError, "wrt"),
        (lambda ops: ops.pair.grad(X, X), TypeError, "one real result"),
        (lambda ops: ops.pair.vjp(X, X)[1](X), TypeError, "one cotangent for each"),
        (lambda ops: ops.pair.vjp(X, X)[1](X, X, 1), TypeError, "must be None"),
        (lambda ops: ops.pair.vjp(X, X)[1](X[:2], X, None), ValueError, "broadcast"),
        (lambda ops: ops.pair.vjp(X, X)[1](1j, X, None), TypeError, "must be real"),
    ],
)
def test_bad_call(call, error, message):
    with pytest.raises(error, match=message):
        call(PYTHON.load(SPEC))


@pytest.mark.parametrize("emitted", [GPU])
def test_devices_and_streams(emitted):
    ops, x = emitted.load(SPEC), emitted.xp.arange(2.0**20)
    with pytest.raises(ValueError, match="current GPU"):
        ops.pair(x, np.ones(2**20))
    with pytest.raises(RuntimeError, match="--target"):
        tkc.load(SPEC, target="cpu", emit="numba").pair(x, x)
    with emitted.xp.cuda.Stream(non_blocking=True):
        assert_array_equal(ops.lookup(emitted.xp.ones(9) * 3, emitted.xp.arange(2**20) % 9).get(), 3)


def test_target_and_order():
    assert "cuda" not in tkc.compile_source(GAUSS.read_text(), target="cpu", emit="numba").replace("--target cuda", "")
    with pytest.raises(RuntimeError, match="--target"):
        tkc.load(SPEC, target="cuda", emit="numba").pair(X, X)
    with pytest.raises(RuntimeError, match="--order 1"):
        tkc.load(SPEC, order=0, emit="numba").lookup.grad(X, [0])
    with pytest.raises(ValueError, match="order must be 0 or 1"):
        tkc.load(SPEC, order=2, emit="numba")
    with pytest.raises(ValueError, match="emit must be"):
        tkc.load(SPEC, emit="c")
    assert CliRunner().invoke(main, ["compile", str(GAUSS), "--emit", "numba", "--order", "2"]).exit_code == 2
