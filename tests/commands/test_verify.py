"""`tkc verify` and `tkc bench`."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner

from tests import ROOT
from tkc.cli import main
from tkc.commands.samples import choose_arguments, choose_sizes
from tkc.commands.verify import bench_spec, verify_spec
from tkc.compiler import compile_spec
from tkc.ir.interpreter import run_kernel
from tkc.syntax import read_spec

EXAMPLES = sorted((ROOT / "examples").glob("*.tk"))
SPEC = """
kernel lambda(x: real[N], wrt: f32[N], device: real = 2.0) -> y, at:
    y[i] = device * log(x[i]) * stop_gradient(x[i]) + wrt[i]
    at = argmax[i](x[i])

kernel csr(w: complex[E], ptr: int[N + 1], col: int[E], x: real[M]) -> y:
    y[i] = sum[p in ptr[i]:ptr[i + 1]](w[p] * x[col[p]]) where i in 0:N

kernel count(m: bool[N]) -> n:
    n = sum[i](m[i])
"""
DOMAINS = """
kernel domains(a: real[N], b: real[N]) -> y:
    y[i] = acosh(a[i]) + atanh(b[i])

kernel shifted(x: real[N], at: int[M]) -> y:
    y[i] = x[at[i] + 3]
"""


@pytest.mark.parametrize(
    "source", [DOMAINS, *(path.read_text(encoding="utf-8") for path in EXAMPLES)], ids=lambda _: ""
)
def test_samples_give_defined_results(source):
    for kernel in read_spec(source).kernels:
        arguments = choose_arguments(kernel, choose_sizes(kernel, {}), partial(run_kernel, kernel))
        result = run_kernel(kernel, arguments)[0]
        assert result.any()
        assert np.isfinite(result).all()


def test_samples_of_a_sparse_matrix_are_valid_and_spread_out():
    kernel = read_spec(SPEC).kernels[1]
    arguments = choose_arguments(kernel, {"N": 20, "E": 200, "M": 30}, partial(run_kernel, kernel))
    assert (np.diff(arguments["ptr"]) >= 0).all()
    assert 150 < arguments["ptr"][-1] <= 200
    assert 25 < arguments["col"].max() < 30


def test_sound_kernels_pass(capsys):
    assert verify_spec(read_spec(SPEC), "ops.tk", {"N": 9}, "cpu")
    assert capsys.readouterr().out.splitlines()[::2] == [
        "lambda(N=9): ok (values and gradients)",
        "count(N=9): ok (values)",
    ]


@pytest.mark.parametrize(
    ("faulty", "complaint"),
    [("x[i] * x[i] * 1.001", "but the interpreter gives"), ("x[i] * stop_gradient(x[i])", "the gradient of x")],
)
@pytest.mark.parametrize("data", [{}, {"x": [0.0, 1e3, -2.0]}])
def test_a_miscompiled_kernel_fails(monkeypatch, capsys, tmp_path, faulty, complaint, data):
    np.savez(tmp_path / "data.npz", **data)
    right, wrong = (read_spec(f"kernel f(x: real[N]) -> y:\n    y[i] = {value}") for value in ("x[i] * x[i]", faulty))
    monkeypatch.setattr("tkc.compiler.compile_spec", lambda spec, **options: compile_spec(wrong, **options))
    assert not verify_spec(right, "ops.tk", {}, "cpu", tmp_path / "data.npz")
    assert complaint in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sizes", "message"), [({"Q": 3}, "no size Q"), ({"N": -1}, "negative"), ({"N": 2}, "no data")]
)
def test_misuse(sizes, message):
    spec = read_spec(DOMAINS)
    with pytest.raises(ValueError, match=message):
        verify_spec(replace(spec, kernels=spec.kernels[1:]), "ops.tk", sizes, "cpu")


PICKY = """
kernel picky(x: real[N], at: int[M]) -> y:
    y[i] = floor(x[at[i] - 100]) * log(x[0])

kernel halves(x: real[2 * H], w: real[H], times: int) -> y:
    y = times * sum[i](w[i] * x[2 * i]**2)
"""


def run_command(folder, *options, **data):
    (folder / "ops.tk").write_text(PICKY)
    np.savez(folder / "data.npz", **data)
    return CliRunner().invoke(main, ["verify", str(folder / "ops.tk"), "--data", str(folder / "data.npz"), *options])


def test_a_kernel_without_data_is_skipped_and_the_next_is_checked(tmp_path):
    result = run_command(tmp_path)
    assert re.search(r"(?s)^picky\(.*\): SKIPPED\n.*out of range.*\nhalves\(.*\): ok", result.stdout)
    assert result.exit_code == 2 and "no data for picky" in result.stderr and "--data" in result.stderr


def test_the_users_data_fixes_the_sizes_and_may_be_of_any_scale(tmp_path):
    x = np.array([1e-12, 3 - 1e-9, 2.5, 0.5])  # single precision rounds the second across an integer
    result = run_command(tmp_path, at=np.array([101, 103], np.int32), times=3, **{"picky.x": x, "halves.x": x * 1e12})
    assert (result.exit_code, result.stdout.splitlines()) == (
        0,
        [
            "picky(N=4, M=2): ok (values and, just beside a kink, gradients, with your x, at)",
            "halves(H=2, times=3): ok (values and gradients, with your x, times)",
        ],
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"time": 1}, "did you mean `times`?"),
        ({"at": [0.5]}, "`at` is int, but its data has dtype float64"),
        ({"w": 1.0}, "`w` has 1 axis, but its data has the shape ()"),
        ({"x": np.ones(4), "w": np.ones(3)}, "`x` has the shape (4,), but the sizes need (6,)"),
        ({"x": np.array([{}])}, "no .npz file of plain arrays"),
    ],
)
def test_unsuitable_data(tmp_path, data, message):
    result = run_command(tmp_path, **data)
    assert result.exit_code == 2 and message in result.output


NARROW = """
kernel take(x: real[..., D], at: i32[...], seed: int, bias: real[D] = 0) -> y: f32:
    y[...] = (x[..., at[...]] + bias[0]) * uniform(seed, ...)

kernel grouped(q: real[G * R, D], k: bf16[G, D], u: u8[D]) -> y: f16, z: like(k):
    y[n] = sum[d](q[n, d] * k[n // R, d] * u[d])
    z[g] = sin(k[g, 0])
"""


def test_batch_axes_and_narrow_types(tmp_path, capsys):
    spec, rng = read_spec(NARROW), np.random.default_rng(0)
    assert verify_spec(spec, "ops.tk", {}, "cpu")
    data = {"x": rng.random((2, 1, 4)), "at": [1, 0, 3], "bias": 0.5, "q": rng.random((6, 4)), "k": rng.random((2, 4))}
    np.savez(path := tmp_path / "data.npz", **data)
    assert verify_spec(spec, "ops.tk", {}, "cpu", path)
    assert re.search(r"(?s)\.\.\.=6.*your x, at, bias.*R=3.*your q, k", capsys.readouterr().out)
    np.savez(path, x=np.ones((2, 4)), at=[1, 0, 3], u=[256])
    with pytest.raises(ValueError, match="no data for take, grouped"):
        verify_spec(spec, "ops.tk", {}, "cpu", path)
    assert re.search("(?s)do not broadcast.*is u8, but its data does not fit", capsys.readouterr().out)


def test_unreadable_data(tmp_path):
    assert "No such file" in run_command(tmp_path, "--data", str(tmp_path / "absent.npz")).output
    assert "no .npz file" in run_command(tmp_path, "--data", str(tmp_path / "ops.tk")).output


def test_bench_times_each_kernel_and_shows_progress_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    bench_spec(read_spec(SPEC), "ops.tk", {"N": 50, "E": 500, "M": 40}, "cpu")
    output, progress = capsys.readouterr()
    assert re.search(r"^csr\(E=500, N=50, M=40\): value \S+ ms, with gradients \S+ ms$", output, re.MULTILINE)
    assert re.search(r"^count\(N=50\): value \S+ ms$", output, re.MULTILINE)
    assert "[2/3] csr: timing the gradients" in progress
