"""`tkc explain`, which needs no GPU for any device."""

import re
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from click.testing import CliRunner

from tests import ROOT
from tkc import pipeline
from tkc.cli import main
from tkc.runtime.plan import pipeline as run_time

SPEC = """
kernel norms(x: real[N, D], scale: real = 2.0) -> y:
    t[i] = sum[d](x[i, d]**2)
    y[i] = scale * sqrt(t[i])

kernel product(a: real[N, K], b: real[K, M]) -> c:
    c[i, j] = sum[k](a[i, k] * b[k, j])

kernel lambda(z: complex[N], m: bool[N], at: int[N], p: f32[N], c: complex, on: bool, step: int = 3) -> w, n:
    w[i] = c * z[at[i]] * p[i] if on else 0
    n = sum[i](m[i]) + step

kernel window(x: real[N], w: real[K], rest: real[K - 1]) -> y:
    y[i] = sum[k](x[i + k] * w[k]) + x[K + 2] + sum[k](rest[k])
"""
NORMS = "explain ops.tk --kernel norms --size N=100000 --size D=3"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops.tk").write_text(SPEC)


def tkc(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_the_plain_output():
    output = tkc(NORMS)
    assert output.startswith("kernel norms(x: real[N, D], scale: real)\n  results\n    y: real[N]\n  ranges\n")
    assert "\n    t: i in 0:N, d in 0:D\n" in output and "\n  adjoint\n    kernel norms_vjp(" in output
    assert re.search(r"passes at compile time\n    find_shardings, .*reverse_mode, gather", output)
    assert "schedules for dense float32, N = 100000, D = 3" in output
    calls = re.findall(r"^    (.*), with [\d,]+ bytes of workspace\n      norms_", output, re.MULTILINE)
    titles = ("value", "value with residuals", "gradients")
    assert calls == [f"{title} on {device}" for device in ("cpu", "cuda") for title in titles]
    assert len(re.findall(r"^      passes: .*\btile\b", output, re.MULTILINE)) == 6
    assert " on cpu" not in tkc(f"{NORMS} --device cuda")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_every_type_of_argument_in_every_dtype(dtype):
    output = tkc(f"explain ops.tk --kernel lambda --size N=5 --dtype {dtype} --show loops")
    assert f"gradients on cpu, for dense {dtype}, N = 5, step = 3" in output
    assert ("float64" in output.replace(f"dense {dtype}", "")) or dtype != "float64"
    loads = re.findall(r": (\w+?)(?:x\d+)? = load", tkc(f"{NORMS} --dtype {dtype} --show loops"))
    assert dtype in loads


def test_sizes_that_the_kernel_refuses_are_explained():
    assert "none at these sizes: " in tkc("explain ops.tk --kernel window --size N=3 --size K=2")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_graph_has_each_nest_as_traced_and_as_launched(device):
    value, _, gradients = tkc(f"{NORMS} --show graph --device {device}").split("# ==== norms: ")[1:]
    assert value.startswith(f"value on {device}") and gradients.startswith(f"gradients on {device}")
    traced, launched = value.split("# launch norms_y: ")
    assert "# traced\nnest norms_y\n    parallel i in 0:$100000:" in traced and "sqrt(" in traced
    assert "nest norms_y\n    grid " in launched and ("; threads " in launched) == (device == "cuda")
    assert "# traced\nnest norms_dx\n" in gradients and "# launch norms_dx" in gradients
    assert "norms_dx" not in value


def test_the_second_store_of_a_result_that_a_pullback_keeps_is_shown():
    Path("ops.tk").write_text("kernel f(x: real[N, D]) -> y, z:\n    y[i] = sum[d](x[i, d])\n    z[i] = y[i] * y[i]\n")
    value, saving, _ = tkc("explain ops.tk --show graph").split("# ==== f: ")[1:]
    assert "y[i] = " in value and "y.1" not in value
    assert "y[i] = " in saving and "y.1[i] = " in saving


def test_a_call_of_blas_has_no_code():
    output = tkc("explain ops.tk --kernel product --show loops")
    assert re.search(r"# launch product_c: BLAS, 1 of 2048 x 512 times 512 x 2048.*\n\n", output)


def test_the_llvm_text_of_each_launch_parses():
    output = tkc(f"{NORMS} --show llvm")
    modules = re.split(r"^(?=; launch )", output, flags=re.MULTILINE)[1:]
    assert len(modules) >= 3
    for text in modules:
        assert any(not function.is_declaration for function in llvm.parse_assembly(text).functions)


def test_ptx_implies_cuda():
    pytest.importorskip("cuda.bindings.nvvm")
    assert "nvptx64" in tkc(f"{NORMS} --show llvm --device cuda")
    output = tkc(f"{NORMS} --show ptx")
    assert output.startswith("// ==== norms: value on cuda") and ".entry tkc_norms_y" in output
    assert output.count("// launch ") == output.count(".target sm_90")


def test_the_passes_are_listed_in_order_without_a_spec():
    rows = re.findall(r"^  (\w+) +(\w+) +(optional|required) +(.+)$", tkc("explain --passes"), re.MULTILINE)
    assert rows == [
        (one.stage, one.name, "optional" if one.is_optional else "required", one.summary)
        for one in (*pipeline.PASSES, *run_time.PASSES)
    ]


def test_with_a_spec_the_passes_that_fired_follow(monkeypatch):
    def fired(title):
        output = tkc("explain ops.tk --kernel product --passes --device cpu")
        assert output.startswith(tkc("explain --passes"))
        return re.search(rf"^  {title}: (.*(?:\n    .*)*)", output, re.MULTILINE)[1].replace(",", " ").split()

    assert "gather" in fired("at compile time") and "blas" in fired("gradients on cpu")
    monkeypatch.setenv("TKC_DISABLE", "gather,blas")
    assert "gather" not in fired("at compile time") and "blas" not in fired("value on cpu")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("explain", "Missing argument 'SPEC.tk'"),
        ("explain --show graph", "Missing argument 'SPEC.tk'"),
        ("explain --passes --size N=3", "Missing argument 'SPEC.tk'"),
        ("explain ops.tk --passes --show graph", "give only one"),
        ("explain ops.tk --show ptx --device cpu", "PTX is code for a GPU"),
        ("explain ops.tk --show sass", "--show"),
        ("explain ops.tk --dtype int8", "--dtype"),
        ("explain ops.tk --size Q=3", "`Q` is no size here"),
        ("explain ops.tk --size N=-3", "cannot be negative"),
        (f"explain ops.tk --size step={2**63}", "does not fit in 64 bits"),
        ("explain ops.tk --kernel window --size N=3 --size K=2 --show graph", "choose other sizes with --size"),
        ("explain ops.tk --kernel window --size N=3 --size K=2 --passes", "choose other sizes with --size"),
    ],
)
def test_misuse(line, words):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


@pytest.mark.parametrize("command", ["compile", "explain", "adjoint", "verify", "bench"])
def test_an_unknown_pass_is_a_clear_error(monkeypatch, command):
    monkeypatch.setenv("TKC_DISABLE", "fuze")
    result = CliRunner().invoke(main, [command, "ops.tk"], catch_exceptions=False)
    assert result.exit_code == 2 and "TKC_DISABLE names `fuze`" in result.stderr
    assert not Path("ops.py").exists()


@pytest.mark.parametrize("name", ["csr", "knn", "soft_dtw"])
def test_data_dependent_loops_and_scans_can_be_shown(name):
    result = CliRunner().invoke(main, ["explain", str(ROOT / "examples" / f"{name}.tk"), "--show", "graph"])
    assert result.exit_code == 0 and "gradients on cpu" in result.stdout
