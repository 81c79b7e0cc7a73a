"""A module that holds one function of the language computes it exactly as one that holds them all."""

import sys

import numpy as np
import pytest

import tkc
from tests import fake_cupy, simulator
from tkc.ir.primitives import PRIMITIVES
from tkc.ir.types import Kind
from tkc.syntax.operations import FUNCTIONS

ON_EITHER = {"power": "x[i] ** y[i]", "root": "x[i] ** 0.5", "high_power": "x[i] ** 40", "quotient": "x[i] / y[i]"}
ON_REALS = {
    "remainder": "x[i] % y[i] + x[i] // y[i]",
    "polygamma": "polygamma(2, x[i])",
    "logsumexp": "logsumexp[j](x[i] * y[j])",
    **{guard: f"x[{guard}(3 * i - 9)] * y[i]" for guard in ("wrap", "clamp", "reflect")},
}
CALLS = {
    name: f"{name}({', '.join(['x[i]', 'y[i]', '2'][: PRIMITIVES[name].arity])})"
    for name in FUNCTIONS
    if name in PRIMITIVES and name not in ("lt", "le", "gt", "ge", "eq", "ne")
}
FORMULAS = {
    "real": CALLS | ON_EITHER | ON_REALS,
    "complex": {name: call for name, call in CALLS.items() if PRIMITIVES[name].highest is Kind.COMPLEX} | ON_EITHER,
}
KERNELS = {
    f"{kind}_{name}": f"kernel {kind}_{name}(x: {kind}[N], y: {kind}[N]) -> z:\n    z[i] = {formula}\n"
    for kind, formulas in FORMULAS.items()
    for name, formula in formulas.items()
}
POINTS = np.array([0, 1e-9, 0.1, -0.2, 0.7, 1, -1.5, 3, -30, 1e7, 1e30, np.inf, np.nan])


@pytest.fixture(scope="module")
def everything():
    return tkc.load("".join(KERNELS.values()))


def value_and_gradients(kernel, *arguments):
    value, pullback = kernel.vjp(*arguments)
    return value, *pullback(1.0 if value.dtype.kind in "fc" else None)


def cpu_bits(ops, name, inputs):
    return [array.tobytes() for x in inputs for array in value_and_gradients(getattr(ops, name), x, x[::-1].copy())]


def gpu_code(ops, name, inputs):
    """The simulator has functions of its own, so the GPU's are compared as text."""
    routines = simulator.install(ops).routines
    for x in inputs:
        value_and_gradients(getattr(ops, name), fake_cupy.asarray(x), fake_cupy.asarray(x))
    return [ops.CudaEmitter(each.routine, (9, 0)).module("", (2, 0), "k") for each in routines.values()]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", KERNELS)
def test_one_function_alone(everything, name, tmp_path, monkeypatch):
    points = POINTS + 1j * np.roll(POINTS, 2) if name.startswith("complex") else POINTS
    inputs = [points, points.astype(np.complex64 if name.startswith("complex") else np.float32)]
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    expected = cpu_bits(everything, name, inputs), gpu_code(everything, name, inputs)
    monkeypatch.setenv("TKC_CACHE_DIR", str(tmp_path))  # else it would load the other module's routines
    alone = tkc.load(KERNELS[name])
    assert (cpu_bits(alone, name, inputs), gpu_code(alone, name, inputs)) == expected
    assert expected[1] and any(tmp_path.iterdir())


def test_only_the_functions_in_use_are_held():
    def held(formula, order):
        ops = tkc.load(f"kernel f(x: real[N]) -> y:\n    y[i] = {formula}\n", order=order)
        methods = {name for name in ("exp2", "log", "pow", "tanh", "erf", "cos") if hasattr(ops.CpuElementary, name)}
        return methods, {name for name, _ in getattr(ops, "MINIMAX", ())}

    assert held("x[i] ** 2", 1) == (set(), set())
    assert held("tanh(x[i])", 0) == ({"tanh", "exp2"}, {"tanh", "exp2"})
    assert held("erf(x[i])", 1)[0] == {"erf", "exp2"}


def test_a_missing_function_is_an_error_and_not_the_c_librarys():
    ops = tkc.load(KERNELS["real_abs"])
    for functions in ops.CpuElementary(ops.host_target()), ops.CudaElementary((9, 0)):
        with pytest.raises(AttributeError, match="tanh"):
            functions.apply("tanh", functions.code.constant("float32", 1, 0.5))
