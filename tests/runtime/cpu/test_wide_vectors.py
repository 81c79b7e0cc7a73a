"""Vectors of several registers, for a whole nest or for its calls, give the bits that single ones give."""

import numpy as np
import pytest

from tests.devices import check_against_torch, load_statements, passes_of
from tests.targets import AVX512
from tkc.commands import dry_run
from tkc.runtime.call.binding import dense_operand
from tkc.runtime.cpu.compiler import optimised_module
from tkc.runtime.cpu.host import Processor
from tkc.runtime.cpu.target import CpuTarget
from tkc.runtime.debug import Switches
from tkc.runtime.tuning import CPU_TUNING

CHAIN = "y[i] = log1p(exp(tanh(x[i]))) * sin(x[i]) + cos(x[i]) * max(erf(x[i]), rsqrt(1 + x[i]**2))"
OTHERS = [AVX512, Processor("x86_64-linux-gnu", "x86-64", "")]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [2**18, 300_001])
def test_a_long_chain(cpu, dtype, size):
    x = np.r_[np.random.default_rng(0).standard_normal(size - 4), 0, np.inf, np.nan, 1e30].astype(dtype)
    wide, plain = (
        load_statements(cpu, "x: real[N]", CHAIN, disable=off) for off in ([], ["widen_vectors", "join_calls"])
    )
    np.testing.assert_array_equal(wide.f(x), plain.f(x))
    assert "widen_vectors" in passes_of(wide)


def test_a_sum_over_pairs(cpu):
    module = load_statements(cpu, "x: real[N], z: real[M]", "y[i] = sum[j](exp(-(x[i] - z[j])**2) * sin(z[j] * x[i]))")
    shapes = [(1001,), (777,)]
    check_against_torch(
        cpu, module.f, lambda x, z: ((-((x[:, None] - z) ** 2)).exp() * (z * x[:, None]).sin()).sum(1), shapes
    )
    assert "widen_vectors" in passes_of(module)


def test_calls_that_need_each_other_or_a_scan_are_not_joined(cpu):
    statements = "y: real[T, N]", "y[t, i] = tanh(tanh(y[pad(t - 2), i]) + x[t, i]) + tanh(y[pad(t - 1), i]) scan t"
    x = np.random.default_rng(0).standard_normal((50, 301))
    expected = np.zeros((52, 301))
    for t in range(50):
        expected[t + 2] = np.tanh(np.tanh(expected[t]) + x[t]) + np.tanh(expected[t + 1])
    np.testing.assert_allclose(load_statements(cpu, "x: real[T, N]", *statements).f(x), expected[2:], atol=1e-10)


@pytest.mark.parametrize("processor", OTHERS, ids=lambda one: one.name)
@pytest.mark.skipif(not dry_run.assumed_target("cpu").processor.x86, reason="LLVM has only the host's back end")
def test_they_compile_for_other_processors(cpu, processor):
    import llvmlite.binding as llvm

    target = CpuTarget(CPU_TUNING, Switches(), processor)
    machine = llvm.Target.from_triple(processor.triple).create_target_machine(processor.name, processor.features)
    declaration = load_statements(cpu, "x: real[N]", CHAIN).f.declaration
    for dtype in ("float32", "float64"):
        plan = dry_run.plans_of(declaration, [dense_operand(dtype, (600_001,), "cpu")], {}, target).value
        (launch,) = dry_run.launches_of(plan)
        assert machine.emit_object(optimised_module(target.llvm_text(dry_run.routine_of(launch, target)), machine))
        assert "widen_vectors" in dict(plan.passes)


def test_floats_become_integers_at_any_magnitude(cpu):
    x = np.resize(np.float32([0.5, -1.5, 2**31 - 128, 2**31, -(2**31), -(2**31) - 256, 3e9, 1e30, -1e30, 7, 8]), 70_001)
    expected = [min(max(int(one), -(2**63)), 2**63 - 1) for one in x.tolist()]
    module = load_statements(cpu, "x: real[N]", "y[i] = int(x[i])")
    assert module.f(x).tolist() == expected
    assert module.f(x % 1000).tolist() == (x % 1000).astype(int).tolist()
