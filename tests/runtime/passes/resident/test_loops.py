"""Resident loops against plain Python and against the interpreter. `TKC_LAYOUTS=20` tries so many layouts of each."""

import os
from functools import cache

import numpy as np
import pytest

import tkc
from tests.devices import assert_close, plans_of
from tests.interpreted import arguments_for, extended, kernel_of, spec_of
from tests.language.test_loops import check, compiled
from tests.loop_cases import CASES
from tests.runtime.passes.resident.layouts import resident, resident_launches
from tkc.gradient import checkpoints
from tkc.ir.interpreter import run_kernel
from tkc.pipeline import adjoint
from tkc.runtime.schedule.launches import Repeat

SEEDS = range(int(os.environ.get("TKC_LAYOUTS", "1")))
STEPWISE = {"newton", "triangular_while", "assigned_again"}  # a `while`, and no loop


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [name for name in CASES if name not in STEPWISE])
def test_every_kind_of_statement(tuned, name, seed):
    in_chunks = (len(name) + seed + (tuned.name == "cpu")) % 2 == 0
    module = resident(tuned, compiled(name, in_chunks), f"{name}{seed}", verify=True)
    check(tuned, module.f, CASES[name])
    assert resident_launches(module)


RECURRENCES = {
    "sums_along_either_axis": (
        "(q: real[B, T, K], v: real[B, T, V], g: real[K]) -> y:; s: real[B, K, V]; y: real[B, T, V]; for t in 0:T:;"
        "> s[b, i, j] = cos(g[i] * q[b, t, i]) * s[b, i, j] + q[b, t, i] * v[b, t, j];"
        "> y[b, t, j] = sum[i](q[b, t, i] * s[b, i, j])",
        {"B": 2, "K": 5, "V": 9},
    ),
    "sum_that_feeds_back": (
        "(k: real[T, K], v: real[T, V]) -> s:; s: real[K, V]; for t in 0:T:;"
        "> u[j] = v[t, j] - sum[i](k[t, i] * s[i, j]);> s[i, j] += sin(k[t, i] * u[j])",
        {"K": 35, "V": 3},
    ),
    "best_path": (
        "(e: real[B, T, K], w: real[K, K]) -> a, came:; a[b, j] = e[b, 0, j]; came: int[B, T, K]; for t in 1:T:;"
        "> came[b, t, j] = argmax[i](a[b, i] + round(w[i, j]));> a[b, j] = e[b, t, j] + max[i](a[b, i] + w[i, j])",
        {"B": 3, "K": 6},
    ),
    "components_and_a_clock": (
        "(x: real[B, 3], r: real, T: int) -> s, time:; s[b, d] = x[b, d]; time = r; for t in 0:T:;> f: real[B, 3];"
        "> f[b, 0] = s[b, 1] * sin(time);> f[b, 1] = r * s[b, 2] - s[b, 0];> s[b, d] += f[b, d] / 4;> time = cos(time)",
        {"B": 37},
    ),
    "reports_of_the_whole": (
        "(x: real[B], a: real, T: int) -> spread, loss:; s[b] = x[b]; spread: real[T]; loss = 0; for t in 0:T:;"
        "> s[b] = sin(a * s[b]) + 1;> spread[t] = sqrt(mean[b](s[b]**2));> loss += log(sum[b](exp(s[b])))",
        {"B": 70},
    ),
    "interior_of_each_row": (
        "(x: real[B, N], T: int) -> u:; u[b, i] = x[b, i]; for t in 0:T:;"
        "> u[b, i] = sin(u[b, i - 1] * u[b, i + 1]) where i in 1:N - 1;> u[b, 0] = u[b, N - 1] * u[b, 1]",
        {"B": 3, "N": 21},
    ),
    "lookups_in_a_coupled_scan": (
        "(x: real[T, B, C], at: int[B, S]) -> a:; a: real[T, B, S];"
        "a[t, b, s] = x[t, b, at[b, s]] + logaddexp(a[pad(t - 1), b, s], a[pad(t - 2), b, pad(s - 1, -1)]) scan t",
        {"B": 2, "C": 3, "S": 9, "at": np.arange(18).reshape(2, 9) % 3},
    ),
    "complex_filter": (
        "(x: complex[B, T], a: complex[B]) -> y:; y: complex[B, T];"
        "y[b, t] = x[b, t] + a[b] * y[b, pad(t + 1)] / 2 - y[b, pad(t + 3)] / 4 scan -t",
        {"B": 3},
    ),
    "wavefronts": (
        "(d: real[B, T, M]) -> r:; r: real[B, T, M]; r[b, i, j] = d[b, i, j] + "
        "logaddexp(r[b, pad(i - 1), j], r[b, i, pad(j - 1)] * sin(r[b, pad(i - 1), pad(j - 1)])) / 2 scan i, j",
        {"B": 2, "M": 9},
    ),
    "steep_wavefronts": (
        "(d: real[M, T]) -> r:; r: real[M, T]; r[i, j] = d[i, j] + "
        "sin(r[pad(i + 1), pad(j + 2)] * r[i, pad(j - 2)] + r[pad(i + 2), pad(j - 1)]) scan -i, j",
        {"M": 5},
    ),
}
ONLY_ON_A_GPU = {"lookups_in_a_coupled_scan", "complex_filter"}  # a CPU's scan already keeps its row in the cache


@cache
def interpreted(name):
    text, sizes = RECURRENCES[name]
    kernel = kernel_of(text)
    arguments, backward = arguments_for(kernel, T=7, **sizes), adjoint(kernel)
    results = run_kernel(kernel, arguments)
    weights = [np.asarray(np.cos(one)) if one.dtype.kind in "fc" else None for one in map(np.asarray, results)]
    gradients = run_kernel(backward, extended(backward, arguments, [one for one in weights if one is not None]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "room_for_history", lambda state, given: 0)
        module = tkc.load(spec_of(text))
    return module, [one if np.ndim(one) else one.item() for one in arguments.values()], weights, (*results, *gradients)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", RECURRENCES)
def test_recurrences(tuned, name, seed):
    module, arguments, weights, expected = interpreted(name)
    resident(tuned, module, f"{name}{seed}", verify=True)
    results, gradients = tuned.pull(module.f, arguments, weights)
    found = (*results, *(one for one in gradients.values() if one is not None))
    for one, right in zip(found, expected, strict=True):
        assert_close(one, np.asarray(right), rtol=1e-10, atol=1e-12)
    if tuned.name == "cuda" or name not in ONLY_ON_A_GPU:
        assert resident_launches(module)
        assert not any(isinstance(step, Repeat) for step in plans_of(module)[0].steps)
