"""Every optional run-time pass fires somewhere and can be switched off, and no result depends on it.

With `TKC_PROGRAMS=200`, so many random programs run under each choice of switches, and so does every workload.
"""

import random
import re
from functools import cache

import numpy as np
import pytest

import tkc
from benchmarks.workload import random_like, specification
from tests.devices import assert_close, change_targets, passes_of
from tests.language.test_random_programs import COUNT, FIRST_SEED, Oracle, check_compiled
from tests.layers import random_layers
from tests.programs import random_program
from tests.project.test_workloads import SIZES, WORKLOADS
from tests.runtime.cuda.tensor_cores.test_switches import CASES as TENSOR_CORE_CASES
from tests.targets import SimulatedGpu, adjusted
from tkc.commands import dry_run
from tkc.ir.interpreter import run_kernel
from tkc.pipeline import adjoint
from tkc.runtime.call.binding import dense_operand
from tkc.runtime.cpu.host import Processor
from tkc.runtime.cpu.target import CpuTarget
from tkc.runtime.debug import Switches
from tkc.runtime.graph.nodes import ZERO
from tkc.runtime.graph.verify import InvalidNest
from tkc.runtime.loops.printer import format_routine
from tkc.runtime.plan.pipeline import PASSES
from tkc.runtime.tuning import CPU_TUNING
from tkc.syntax import read_spec

APART = {
    *TENSOR_CORE_CASES,
    "rounded_results",
    "overwrite_inputs",
    "size_classes",
    "tuned_choices",
}  # each has tests of its own
OPTIONAL = list(dict.fromkeys(one.name for one in PASSES if one.is_optional and one.name not in APART))
MORE_KERNELS = """
kernel triangle(a: real[N, N], b: real[N, K]) -> y:
    y[i, k] = sum[j in 0:i + 1](a[i, j] * b[j, k])
kernel picked(h: real[N, D], at: int[E]) -> y:
    y[e, d] = h[at[e], d]
kernel few_rows(start: real[K], x: real[N], at: int[N]) -> y:
    y[k] = start[k]
    y[at[n]] += x[n]
kernel network(w: real[H, H], u: real[T, H]) -> h:
    h: real[T, H]
    h[t, i] = tanh(sum[j](w[i, j] * h[pad(t - 1), j]) + u[t, i]) scan t
kernel short_rows(x: real[B, N]) -> y:
    total[r] = logsumexp[n](x[r, n])
    y[r, n] = x[r, n] - total[r]
kernel iterated(x: real[N]) -> y:
    y[i] = x[i]
    for t in 0:3:
        y[i] = sin(y[i]) + x[i]
kernel shifted(x: real[N]) -> y:
    y[i] = x[i]
    for t in 0:3:
        y[i] = sin(y[wrap(i + 1)])
kernel shifted_often(x: real[N]) -> y:
    y[i] = x[i]
    for t in 0:20:
        y[i] = sin(y[wrap(i + 1)])
kernel median(x: real[N]) -> y:
    y = min[j](x[j], rank=N // 2)
kernel turned(x: real[N, 3]) -> y:
    t[n, d] = x[n, d] * sum[e](x[n, e])
    y[n, d] = t[n, (d + 1) % 3] * t[n, d]
kernel both_ends(x: real[N, 3], a: int[E], b: int[E]) -> y:
    y: real[N, 3]
    y[a[e], d] += x[b[e], d]
    y[b[e], d] -= x[a[e], d]
kernel rows_summed(x: real[N, M, 3]) -> y:
    t[n, m] = sum[d](x[n, m, d])
    y = sum[m, n](t[n, m]**2)
kernel spread(x: real[N, D]) -> y:
    y[d] = sum[n]((mean[k](x[k, d]) - x[n, d])**2)
kernel periodic(x: real[N]) -> y:
    y[i] = x[wrap(i - 1)] * x[i]
kernel picked_points(x: real[N, 3], at: int[E]) -> y:
    y[e] = exp(x[at[e], 0]) * sin(x[at[e], 1]) * cos(x[at[e], 2])
kernel columns(x: real[N, 2], t: real[K], at: int[N]) -> y:
    y[n] = sum[s in 0:2]((x[n, 0] if s == 1 else 1 - x[n, 0]) * sin(x[n, 1]) * t[wrap(at[n] + s)])
kernel chained(x: real[N]) -> y:
    y[i] = exp(tanh(x[i]))
kernel picked_rows(x: real[N, 4], at: int[E]) -> y:
    y[e, d] = exp(x[at[e], d])
kernel bordered(x: real[N]) -> y:
    y[i] = x[pad(i - 1)] * x[pad(i + 1)] where i in 0:N
"""


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


MORE_CALLS = {
    "shifted_often": ("shifted_often", normal(19)),
    "iterated": ("iterated", normal(19)),
    "shifted": ("shifted", normal(19)),
    "triangle": ("triangle", normal(19, 19), normal(19, 17)),
    "picked": ("picked", normal(21, 30).T, np.arange(50) % 30),
    "two_rows": ("few_rows", normal(2), normal(100), np.arange(100) % 2),
    "five_rows": ("few_rows", normal(5), normal(3001), np.arange(3001) % 5),
    "network": ("network", normal(4, 4), normal(3, 4)),
    "short_rows": ("short_rows", normal(4099, 10)),
    "long_terms": ("softmin", normal(2, 6200), normal(3, 6200), normal(3)),
    "median": ("median", normal(21)),
    "turned": ("turned", normal(19, 3)),
    "both_ends": ("both_ends", normal(19, 3), np.arange(51) % 19, np.arange(51) % 17),
    "rows_summed": ("rows_summed", normal(19, 17, 3)),
    "spread": ("spread", normal(19, 3)),
    "periodic": ("periodic", normal(19)),
    "picked_points": ("picked_points", normal(19, 3), np.arange(51) % 19),
    "columns": ("columns", normal(19, 2), normal(17), np.arange(19) % 17),
    "chained": ("chained", normal(300)),
    "picked_rows": ("picked_rows", normal(19, 4), np.arange(51) % 19),
    "bordered": ("bordered", normal(300)),
    "long_border": ("bordered", normal(2**14)),
}
FIRES_IN = {  # a call with tiny thresholds, and a device
    "copy_transposed": ("layernorm_transposed", "cpu"),
    "in_place": ("iterated", "cuda"),
    "resident_loops": ("shifted_often", "cuda"),
    "elide_copies": ("running_sum", "cuda"),
    "inline_temporaries": ("rows_summed", "cuda"),
    "fuse_nests": ("turned", "cuda"),
    "store_terms": ("both_ends", "cuda"),
    "normal_form": ("spread", "cuda"),
    "split_wrapped_reads": ("periodic", "cpu"),
    "bisect_ranks": ("median", "cuda"),
    "ranges_to_filters": ("triangle", "cuda"),
    "fix_small_sizes": ("gauss", "cuda"),
    "factor_sums": ("chain", "cuda"),
    "write_out_columns": ("columns", "cuda"),
    "widen_vectors": ("chained", "cpu"),
    "join_calls": ("picked_rows", "cpu"),
    "check_first": ("message", "cuda"),
    "disjoint_rows": ("csr", "cuda"),
    "copy_picked_rows": ("picked", "cuda"),
    "filtered_sums": ("two_rows", "cuda"),
    "private_copies": ("five_rows", "cuda"),
    "step_by_step": ("network", "cuda"),
    "parallel_scan": ("recurrence", "cuda"),
    "fuse_column_sums": ("cityblock", "cuda"),
    "share_across_nests": ("gauss_100d", "cuda"),
    "split_divided_axes": ("maxpool", "cuda"),
    "parallel_rows": ("row_norms", "cuda"),
    "tidy_axes": ("matvec_sum", "cuda"),
    "unroll_short_rows": ("affine", "cuda"),
    "join_twin_loops": ("gravity", "cuda"),
    "hoist": ("column_norms", "cuda"),
    "single_pass": ("batchnorm", "cuda"),
    "split_rows": ("covariance", "cuda"),
    "hoist_inner_reducers": ("covariance", "cuda"),
    "split_ordered_sums": ("long_terms", "cuda"),
    "speculate_scales": ("covariance", "cuda"),
    "speculate_mulz": ("gauss", "cpu"),
    "blas": ("strided_conv", "cuda"),
    "copy_windows": ("depthwise", "cpu"),
    "group_argmin": ("nearest", "cuda"),
    "tile": ("gelu", "cuda"),
    "split_reducers": ("covariance", "cuda"),
    "skip_empty_tiles": ("causal_attention", "cuda"),
    "stage_tiles": ("gauss_100d", "cuda"),
    "pack_operands": ("min_metric", "cuda"),
    "coalesce_stores": ("short_rows", "cuda"),
    "whole_groups": ("long_border", "cuda"),
    "vector_access": ("xlogyt", "cpu"),
    "prefetch": ("matvec_sum", "cpu"),
    "unroll_loops": ("csr", "cuda"),
    "join_steps": ("shifted", "cuda"),
    "loop_graphs": ("iterated", "cuda"),
    "unmask_interiors": ("bordered", "cpu"),
    "share_rows": ("picked_points", "cpu"),
}


@cache
def module_and_kernels():
    spec = specification() + MORE_KERNELS
    return tkc.load(spec, order=1), {kernel.name: kernel for kernel in read_spec(spec).kernels}


def call_of(case):
    """The kernel's name, and its arguments."""
    if case in MORE_CALLS:
        return MORE_CALLS[case]
    return WORKLOADS[case].kernel, *WORKLOADS[case].draw(SIZES[case][0], dtype="float64")


def what_fires(name, disable):
    """The passes in the plans of the case of that pass, for the same processor everywhere; and the last pass's work."""
    case, device = FIRES_IN[name]
    if device == "cpu":
        target = CpuTarget(CPU_TUNING, Switches(), Processor("x86_64-linux-gnu", "haswell", "+avx,+avx2,+fma"))
        target.processors = 2
    else:
        target = SimulatedGpu({}, None)
    kernel, *arrays = call_of(case)
    operands = [
        dense_operand(x.dtype.name, x.shape, device)._replace(strides=tuple(s // x.itemsize for s in x.strides))
        for x in arrays
    ]
    declaration = getattr(module_and_kernels()[0], kernel).declaration
    disable = [
        *disable,
        "size_classes",
        *["fuse_nests"] * (name in ("join_steps", "write_out_columns")),
    ]  # these serve the nests that do not fuse
    plans = dry_run.plans_of(declaration, operands, {}, adjusted(target, is_tiny=True, disable=disable))
    routines = (dry_run.routine_of(launch, target) for launch in dry_run.launches_of(plans.value))
    return {fired.name for plan in plans for fired in plan.passes}, map(format_routine, routines)


@pytest.mark.parametrize("name", OPTIONAL)
def test_a_pass_fires_until_it_is_switched_off(name):
    (passes, routines), (passes_without, routines_without) = what_fires(name, []), what_fires(name, [name])
    if any(one.name == name and one.stage == "routine" for one in PASSES):  # it runs after the plan is made
        assert list(routines) != list(routines_without)
    else:
        assert name in passes
        assert name not in passes_without


@cache
def interpreted(case):
    """A cotangent, then the value and the gradients."""
    name, *arrays = call_of(case)
    kernel = module_and_kernels()[1][name]
    backward, (value,) = adjoint(kernel), run_kernel(kernel, named(kernel, arrays))
    cotangent = random_like(np, value)
    return cotangent, [value, *run_kernel(backward, named(backward, [*arrays, cotangent]))]


def named(kernel, arrays):
    return {one.array.name: array for one, array in zip(kernel.parameters, arrays, strict=True)}


def check_case(device, monkeypatch, case, disabled):
    monkeypatch.setenv("TKC_DISABLE", ",".join(disabled))
    module, (name, *arrays) = device.prepare(module_and_kernels()[0], verify=True), call_of(case)
    cotangent, expected = interpreted(case)
    (value,), gradients = device.pull(getattr(module, name), arrays, [cotangent])
    for found, right in zip((value, *gradients.values()), expected, strict=True):
        assert_close(found, right, scaled=1e-11, what=f"{case} without {disabled}")
    assert set(passes_of(module)).isdisjoint(OPTIONAL if disabled == ["all"] else disabled)


def check_random_program(device, monkeypatch, seed, disabled):
    monkeypatch.setenv("TKC_DISABLE", ",".join(disabled))
    program = (random_layers if seed % 3 == 0 else random_program)(seed)
    try:
        check_compiled(Oracle(program), device, "float64" if COUNT else "float32")
    except Exception as error:
        error.add_note(f"with TKC_DISABLE={','.join(disabled)}\n{program}")
        raise


def some_passes(seed):
    rng = random.Random(seed)
    return rng.sample(OPTIONAL, rng.randrange(2, len(OPTIONAL) // 2))


def slow_if(name, slow):
    """Without its pass, the simulator walks thousands of terms in one thread."""
    return pytest.param(name, marks=[pytest.mark.heavy] if name == slow else [])


@pytest.mark.parametrize("case", [slow_if(case, "long_terms") for case in [*SIZES, *MORE_CALLS]])
def test_workload_without_any_pass(tuned, monkeypatch, case):
    check_case(tuned, monkeypatch, case, ["all"])


@pytest.mark.parametrize("name", [slow_if(name, "split_ordered_sums") for name in OPTIONAL])
def test_workload_without_one_pass(tuned, monkeypatch, name):
    for case in [*SIZES, *MORE_CALLS] if COUNT else FIRES_IN[name][:1]:
        check_case(tuned, monkeypatch, case, [name])


@pytest.mark.parametrize("case", list(SIZES)[:: 1 if COUNT else 7])
def test_workload_without_some_passes(tuned, monkeypatch, case):
    check_case(tuned, monkeypatch, case, some_passes(f"{case} {FIRST_SEED}"))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + (COUNT or 3)))
@pytest.mark.parametrize("off", ["all", "one", "some"])
def test_random_program(tuned, monkeypatch, off, seed):
    choices = {"all": ["all"], "one": [OPTIONAL[13 * seed % len(OPTIONAL)]], "some": some_passes(seed)}
    check_random_program(tuned, monkeypatch, seed, choices[off])


DOUBLE = "kernel double(x: real[N]) -> y:\n    y[i] = 2 * x[i]\n"


@pytest.mark.parametrize("name", ["tiles", "lower"])
def test_a_name_of_no_optional_pass_is_an_error(device, monkeypatch, name):
    ops = device.prepare(tkc.load(DOUBLE, order=0))
    monkeypatch.setenv("TKC_DISABLE", f"hoist,{name}")
    with pytest.raises(ValueError, match=f"TKC_DISABLE names `{name}`, which is no optional pass"):
        device.call(ops.double, np.ones(3))


def test_debugging_logs_plans_passes_and_compile_times(tuned, monkeypatch, capsys):
    ops = tuned.prepare(tkc.load(DOUBLE, order=0))
    monkeypatch.setenv("TKC_DEBUG", "0")
    tuned.call(ops.double, np.ones(30))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TKC_DEBUG", "1")
    assert (tuned.call(ops.double, np.ones(40))[0] == 2).all()
    output, log = capsys.readouterr()
    assert not output
    for line in (
        rf"double: planned y for {tuned.name}, float64, N = 40 in [\d.]+ s",
        r"  pass tile fired on double_y",
        r"  double_y: .* blocks? \(.*\)",
        rf"double_y: (found )?compiled for {tuned.name} in [\d.]+ s",
    ):
        assert re.search(f"^tkc: {line}$", log, re.MULTILINE), log


def test_debugging_names_the_pass_that_broke_a_nest(cpu, monkeypatch):
    """A target's passes over the tiled nest go through the same check as the others."""

    def finish_wrongly(steps, nest, schedule):
        return steps.rewritten("prefetch", nest, lambda nest: [ZERO])

    ops = cpu.prepare(tkc.load(DOUBLE, order=0))
    change_targets(ops, lambda target: setattr(target, "finish", finish_wrongly))
    monkeypatch.setenv("TKC_DEBUG", "1")
    with pytest.raises(InvalidNest, match="is no effect") as caught:
        ops.double(np.ones(3))
    assert "after prefetch" in caught.value.__notes__
