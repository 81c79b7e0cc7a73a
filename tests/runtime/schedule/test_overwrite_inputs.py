"""`out=` on a call's own arguments. The interpreter gives the values, and the simulated GPU reports any race."""

import numpy as np
import pytest

from tests.devices import assert_close, fresh_module
from tests.interpreted import kernel_of, spec_of
from tkc.ir.interpreter import run_kernel

ADAM = """(p: real[N], g: real[N], m: real[N], v: real[N], t: int = 3) -> p2, m2, v2:;
    m2[i] = 0.9 * m[i] + 0.1 * g[i];
    v2[i] = 0.99 * v[i]**2 + 0.01 * g[i]**2;
    p2[i] = p[i] - m2[i] / (1 - 0.9**t) / (sqrt(v2[i] / (1 - 0.99**t)) + 1e-8)"""
ROWS = "(x: real[B, N]) -> y:; "
CASES = {  # a kernel, the shape of its arrays, the argument under each result, and the results that need no copy
    "adam": (ADAM, (75,), "p m v", "p2 m2 v2"),
    "whole tiles": (ADAM, (256,), "p m v", "p2 m2 v2"),
    "swap": ("(a: real[N], b: real[N]) -> p, q:; p[i] = 2 * b[i]; q[i] = a[i] + b[i]", (70,), "a b", "p q"),
    "complex": ("(z: complex[N]) -> y:; y[i] = z[i] * (1 + 2j)", (37,), "z", "y"),
    "normalised rows": (ROWS + "s[r] = sum[n](x[r, n]**2); y[r, n] = x[r, n] * rsqrt(s[r])", (9, 70), "x", "y"),
    "short rows": (ROWS + "s[r] = max[n](x[r, n]); y[r, n] = x[r, n] - s[r]", (41, 3), "x", "y"),
    "a norm first": ("(x: real[N]) -> y:; y[i] = x[i] / sqrt(sum[j](x[j]**2))", (70,), "x", "y"),
    "one row": (ROWS + "y[r, n] = x[r, n]; y[1, n] = 7", (3, 20), "x", "y"),
    "loop": ("(x: real[N]) -> y:; y[i] = x[i]; for t in 0:3:; > y[i] = sin(y[wrap(i + 1)])", (21,), "x", "y"),
    "neighbour": ("(x: real[N]) -> y:; y[i] = x[i] + x[wrap(i + 1)] where i in 0:N", (70,), "x", ""),
    "reversed": ("(x: real[N]) -> y:; y[i] = x[N - 1 - i]", (70,), "x", ""),
    "transposed": ("(x: real[N, N]) -> y:; y[i, j] = x[j, i]", (19, 19), "x", ""),
    "first column": (ROWS + "y[r, n] = x[r, n] - x[r, 0]", (9, 70), "x", ""),
    "other row": (ROWS + "y[r, n] = x[r, n] - sum[k](x[wrap(r + 1), k])", (9, 70), "x", None),
    "product": ("(x: real[N, N]) -> y:; y[i, j] := x[i, k] * x[k, j]", (19, 19), "x", None),
    "read in a loop": ("(x: real[N]) -> y:; y[i] = x[i]; for t in 0:3:; > y[i] = y[i]**2 + x[i]", (21,), "x", ""),
    "read later": (
        "(a: real[N], b: real[N]) -> p, q:; p[i] = 2 * a[i]; q[i] = b[i] + a[N - 1 - i] * p[0]",
        (70,),
        "a b",
        "q",
    ),
}


def written_in_place(kernel):
    (call,) = kernel.declaration.warm_calls.values()
    ((_, apart),) = call.overlapping.values()
    return [name for place, name in enumerate(kernel.declaration.results) if place not in apart]


def check(device, name, **adjustments):
    source, shape, targets, _ = CASES[name]
    kernel, rng = kernel_of(source), np.random.default_rng(0)
    arrays = {one.name: rng.normal(size=shape) for one in kernel.arguments if one.shape}
    arrays |= {"z": arrays["z"] + 1j} if "z" in arrays else {}
    expected, arrays = run_kernel(kernel, arrays), device.put(arrays)
    compiled = device.prepare(fresh_module(spec_of(source), order=0), **adjustments).f
    results = compiled(**arrays, out=tuple(arrays[name] for name in targets.split()))
    for found, right in zip(results if len(expected) > 1 else [results], expected, strict=True):
        assert_close(device.get(found), right, scaled=1e-12)
    return written_in_place(compiled)


@pytest.mark.parametrize("name", CASES)
def test_results_over_arguments(backend, name):
    in_place = check(backend, name)
    assert CASES[name][-1] is None or in_place == CASES[name][-1].split()


def test_it_can_be_switched_off(cpu):
    assert check(cpu, "adam", disable=["overwrite_inputs"]) == []


def test_one_array_as_several_arguments(tuned):
    spec = spec_of("(a: real[N], b: real[N]) -> y:; y[i] = a[i] + b[N - 1 - i]")
    x = tuned.put(np.arange(70.0))
    assert tuned.get(tuned.load(spec, order=0).f(x, x, out=x)).tolist() == [69] * 70


def test_a_shifted_view_is_copied(cpu):
    x = np.arange(70.0)
    cpu.load(spec_of("(a: real[N]) -> y:; y[i] = 2 * a[i]"), order=0).f(x[:-2], out=x[2:])
    assert x.tolist() == [0, 1, *range(0, 136, 2)]


def test_an_update_of_one_row_launches_nothing_else(cpu):
    kernel, x = fresh_module(spec_of(CASES["one row"][0]), order=0).f, np.zeros((3, 20))
    kernel(x, out=x)
    ((call, _),) = next(iter(kernel.declaration.warm_calls.values())).overlapping.values()
    assert len(call.plan.steps) == 1 and not call.plan.workspace and x.sum() == 140
