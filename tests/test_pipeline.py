"""The list of compile-time passes: its switches, its log and its verifiers."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import tkc
from tests import ROOT
from tests.devices import Device
from tests.interpreted import arguments_for, kernel_of
from tests.language.test_random_programs import FAMILIES, Oracle, check_compiled
from tkc import pipeline
from tkc.commands import differences
from tkc.commands.samples import choose_arguments, choose_sizes, random_floats
from tkc.ir import build
from tkc.ir.interpreter import run_kernel
from tkc.ir.nodes import Parameter, floats
from tkc.ir.verify import InvalidKernel
from tkc.ir.walk import loops_of
from tkc.parallel.program import LoopNest
from tkc.parallel.verify import verify_program
from tkc.pipeline import PASSES, PassRunner, adjoint, all_programs, main_programs, tangent
from tkc.runtime.debug import COMPILE_TIME_SWITCHES, Switches
from tkc.runtime.plan import pipeline as run_time
from tkc.syntax import read_spec

EXAMPLES = {path.stem: path.read_text(encoding="utf-8") for path in sorted((ROOT / "examples").glob("*.tk"))}
X = "(x: real[N]) -> y:;"
ROWS = "(x: real[N, M]) -> y:;"
REACHES = {
    "find_shardings": X + "y = sum[i](x[i])",
    "single_entry": X + "y[i] = sin(x[i])",
    "inline_large": X + "d[i, j] = x[i] * x[j]; y[i] = sum[j](sin(d[i, j]))",
    "store_reducers": X + "y[i] = x[i] / sum[k](exp(x[k]))",
    "gather": X + "y[i] = x[wrap(i + 1)] * x[i]",
    "store_repeated": ROWS + "y[i] = prod[j](x[i, j])",
    "fuse_argmin": ROWS + "y[i] = min[j](x[i, j])",
    "inline_cheap": X + "t[i] = 2 * x[i]; y[i] = sin(t[i])",
    "sum_idle_loops": "(x: real[N, M], at: int[N]) -> y:; y: real[N]; y[at[i]] += x[i, j]",
    "fold_scans": "(x: real[N], T: int) -> y:; h: real[T, N]; h[t, i] = sin(h[pad(t - 1), i] + x[i]) scan t;"
    "y[i] = h[T - 1, i]",
    "keep_layers": "(x: real[N, M]) -> y:; y[n] = sum[k](tanh(sum[d](x[n, d] * x[k, d])))",
    "store_picked": "(x: real[N, M], at: int[E]) -> y:; d[i, j] = sum[k](x[i, k] * x[j, k]);y[i] = sum[e](d[i, at[e]])",
    "sparse_updates": ROWS + "y: real[N]; for t in 0:N:;> y[t] max= x[t, j]",
    "hoist_invariants": ROWS + "y = 0; for t in 0:N:;> y = sin(y + sum[j](x[t, j]))",
    "join_shifted_sums": "(x: real[2 * N]) -> y:; y: real[N] = 1; def g(i) = sum[j](x[i] * y[j]); for t in 0:2:;"
    "> y[i] = sin(g(i)) * cos(g(N + i))",
    "sink_sums": "(x: real[N, N]) -> y:; y: real[N] = 1; for t in 0:N:;> y[i] = sin(sum[j](x[i, j] * y[j]))",
    "forward_copies": X + "y[i] = x[i]; for t in 0:N:;> new[i] = y[i] * y[0];> y[i] = new[i]",
    "fuse": ROWS + "m[i] = sum[j](x[i, j]); y[i, j] = x[i, j] * m[i]",
    "join_wraps": X + "y[i] = x[wrap(i + 1)] * x[wrap(i - 2)] where i in 0:N",
    "reverse_suffix_sums": X + "y[i] = sum[j in i:N](x[j]) where i in 0:N",
}


def runner(*disabled):
    return PassRunner(Switches(frozenset(disabled), debug=True))


def test_the_runtime_knows_the_optional_passes_and_no_name_clashes():
    optional = {one.name for one in PASSES if one.is_optional}
    assert sorted(optional) == sorted(COMPILE_TIME_SWITCHES) == sorted(REACHES)
    assert optional.isdisjoint(one.name for one in PASSES if not one.is_optional)
    assert {one.name for one in PASSES}.isdisjoint(["all", *(one.name for one in run_time.PASSES)])


@pytest.mark.parametrize("name", REACHES)
def test_a_pass_fires_unless_it_is_switched_off(name):
    kernel, usual, without, nothing = kernel_of(REACHES[name]), runner(), runner(name), runner("all")
    assert all_programs(kernel, 1, usual) != all_programs(kernel, 1, without)
    assert name in usual.fired and name not in without.fired
    all_programs(kernel, 1, nothing)
    assert set(nothing.fired).isdisjoint(COMPILE_TIME_SWITCHES)


@pytest.mark.parametrize("name", ["fuze", "desugar", "scatter"])
def test_a_name_that_no_optional_pass_has_is_refused(monkeypatch, name):
    monkeypatch.setenv("TKC_DISABLE", f"fuse,tile,{name}")
    with pytest.raises(ValueError, match=f"TKC_DISABLE names `{name}`.*tkc explain --passes"):
        tkc.compile_source(EXAMPLES["gauss"])


def test_a_module_says_which_passes_it_lacks(monkeypatch):
    monkeypatch.setenv("TKC_DISABLE", "tile, fuse")
    assert "TKC_DISABLE switched off fuse.\n" in tkc.load(EXAMPLES["gauss"]).__doc__
    monkeypatch.delenv("TKC_DISABLE")
    assert "TKC_DISABLE" not in tkc.load(EXAMPLES["gauss"]).__doc__


def test_debugging_logs_the_passes_and_changes_nothing(monkeypatch, capsys):
    monkeypatch.delenv("TKC_DEBUG", raising=False)
    quiet = tkc.compile_source(EXAMPLES["gauss"])
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("TKC_DEBUG", "1")
    assert tkc.compile_source(EXAMPLES["gauss"]) == quiet
    logged = re.findall(r"^tkc: (\w+): pass (\w+) fired in \d+\.\d ms$", capsys.readouterr().err, re.MULTILINE)
    assert {("gauss", "reverse_mode"), ("gauss_vjp", "gather"), ("gauss", "fuse")} <= set(logged)
    assert ("gauss", "desugar") not in logged


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        ("prepare", lambda kernel: replace(kernel, statements=kernel.statements[::-1])),
        ("store", lambda phases: replace(phases, forward=phases.forward[1:])),
        ("nests", lambda program: replace(program, forward=program.backward, backward=program.forward)),
    ],
)
def test_debugging_names_the_pass_that_breaks_a_rule(monkeypatch, stage, fault):
    monkeypatch.setattr(pipeline, "PASSES", (*PASSES, pipeline.Pass(stage, "faulty", "", fault)))
    with pytest.raises(InvalidKernel, match="is read before it is written") as caught:
        all_programs(kernel_of(REACHES["fuse"]), 1, runner())
    assert caught.value.__notes__ == ["in the pass faulty, on f"]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("(x: real[N], at: int[N]) -> y:; y: real[N]; y[at[i]] += x[i]", "iterations of `i` may write one element"),
        (X + "y: real[N]; y[t] = y[pad(t - 1)] + x[t] scan t", "iterations of `t` depend on each other"),
    ],
)
def test_a_parallel_loop_with_a_race_is_invalid(source, complaint):
    program = main_programs(kernel_of(source), 0, runner()).main
    *earlier, last = program.forward
    racy = replace(last, parallel=loops_of(last.statements[0]))
    with pytest.raises(InvalidKernel, match=complaint):
        verify_program(replace(program, forward=(*earlier, racy)))


def test_fusing_across_iterations_is_invalid():
    program = main_programs(
        kernel_of(X + "t[i] = sum[j](sin(x[i] * x[j])); y[i] = t[wrap(i + 1)] + t[i]"), 0, runner()
    ).main
    fused = LoopNest(program.forward[0].parallel, tuple(program.statements))
    with pytest.raises(InvalidKernel, match="`y` reads `t` where another iteration writes it"):
        verify_program(replace(program, forward=(fused,)))


def test_overwriting_what_is_still_needed_is_invalid():
    program = main_programs(kernel_of(REACHES["sum_idle_loops"]), 0, runner()).main
    *earlier, last = program.forward
    (update,) = last.statements
    reading = replace(update, value=build.read(update.previous, [update.loops[0].index]))
    with pytest.raises(InvalidKernel, match="overwrites `.*`, which is still needed"):
        verify_program(replace(program, forward=(*earlier, replace(last, statements=(reading,)))))


def some_passes(seed):
    return np.random.default_rng(seed).choice(COMPILE_TIME_SWITCHES, 4, replace=False).tolist()


def interpreted(program, kernel, values):
    """The program's outputs by slot, for inputs by slot."""
    inputs = {array: slot for array, slot in program.slots.items() if slot in values}
    outputs = {array: slot for array, slot in program.slots.items() if slot not in values}
    parameters = tuple(map(Parameter, inputs))
    whole = replace(kernel, parameters=parameters, statements=tuple(program.statements), results=tuple(outputs))
    results = run_kernel(whole, {array.name: values[slot] for array, slot in inputs.items()})
    return dict(zip(outputs.values(), results, strict=True))


def assert_slope(found, kernel, arguments, directions, weights):
    slope, size = found
    quotients = (differences.difference_quotient(kernel, arguments, directions, weights, h) for h in differences.STEPS)
    assert any(abs(quotient - slope) <= 1e-5 * size + noise + 1e-7 for quotient, noise in quotients), kernel.name


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("choice", ["none", "some", "all"])
def test_the_examples_programs_are_valid_and_right(name, choice):
    """Through the interpreter: the value as the spec gives it, and the derivatives as finite differences do."""
    disabled = {"none": [], "some": some_passes(list(EXAMPLES).index(name)), "all": ["all"]}[choice]
    for kernel in read_spec(EXAMPLES[name]).kernels:
        programs, rng = all_programs(kernel, 1, runner(*disabled)), np.random.default_rng(0)
        arguments = choose_arguments(kernel, choose_sizes(kernel, {}), partial(run_kernel, kernel))
        expected = dict(zip(kernel.results, run_kernel(kernel, arguments), strict=True))
        weights = {one: random_floats(rng, expected[one]) for one in floats(kernel.results)}
        directions = {one.name: random_floats(rng, arguments[one.name]) for one in floats(kernel.arguments)}
        pulled = interpreted(programs.main, kernel, arguments | {f"cot:{a.name}": w for a, w in weights.items()})
        for result, value in expected.items():
            np.testing.assert_allclose(pulled[result.name], value, rtol=1e-10, atol=1e-12)
        if programs.tangent:
            pushed = interpreted(programs.tangent, kernel, arguments | {f"tan:{n}": d for n, d in directions.items()})
            backward = differences.pairing([pulled[f"grad:{name}"] for name in directions], directions.values())
            forward = differences.pairing(weights.values(), [pushed[f"tan:{one.name}"] for one in weights])
            assert_slope(backward, kernel, arguments, directions, list(map(weights.get, kernel.results)))
            assert forward[0] == pytest.approx(backward[0], abs=1e-9 * (1 + backward[1]))


@pytest.mark.parametrize("name", REACHES)
def test_second_derivatives_need_no_optional_pass(name):
    kernel, rng = kernel_of(REACHES[name]), np.random.default_rng(0)
    arguments = arguments_for(kernel, at=[1, 0, 1, 4, 4])
    u, v = (random_floats(rng, arguments["x"]) for _ in range(2))
    weight = random_floats(rng, run_kernel(kernel, arguments)[0])
    for disabled in ("all", name):
        programs = all_programs(kernel, 2, runner(disabled))
        first = tangent(kernel)
        given = arguments | {first.arguments[-1].name: u}
        inputs = arguments | {"tan:x": u, "tan:of:x": v, "tan:of:tan:x": 0 * u}
        curved = interpreted(programs.curvature, kernel, inputs)["tan:of:tan:y"]
        assert_slope(differences.pairing([weight], [curved]), first, given, {"x": v}, [None, weight])

        derived = programs.adjoint.kernel
        given = arguments | {derived.arguments[-1].name: weight}
        product = interpreted(programs.adjoint.main, derived, given | {f"cot:{derived.results[0].name}": u})["grad:x"]
        assert_slope(differences.pairing([product], [v]), adjoint(kernel), given, {"x": v}, [u])


@pytest.mark.parametrize(("family", "seed"), [*(("language", seed) for seed in range(8)), ("layers", 0), ("layers", 1)])
def test_random_programs_run_right_with_passes_off(monkeypatch, family, seed):
    oracle = Oracle(FAMILIES[family](seed))
    monkeypatch.setenv("TKC_DEBUG", "1")
    monkeypatch.setenv("TKC_DISABLE", ",".join(some_passes(seed)) if seed % 2 else "all")
    check_compiled(oracle, Device("cpu"), "float64")


def test_a_one_hot_cotangent_works_with_all_passes_off(monkeypatch, device):
    monkeypatch.setenv("TKC_DISABLE", "all")
    spec = "kernel f(x: real[N], w: real[K]) -> y:\n    y[i] = sum[k](x[i + k] * w[k])**2"
    ops = device.prepare(tkc.load(spec))
    x, w = np.array([1.0, 2, 4, 8]), np.array([3.0, 5])
    (y,), gradients = device.pull(ops.f, [x, w], [ops.OneHot(1)])
    np.testing.assert_array_equal(y, [13**2, 26**2, 52**2])
    np.testing.assert_array_equal(gradients["x"], [0, 52 * 3, 52 * 5, 0])
    np.testing.assert_array_equal(gradients["w"], [52 * 2, 52 * 4])
