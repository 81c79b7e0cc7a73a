"""Each rewrite of the planner, at sizes that bring it about, against NumPy."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import opt_einsum
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tkc
from tests.devices import (
    Device,
    change_targets,
    check_against_torch,
    fresh_module,
    load_statements,
    passes_of,
    plans_of,
    steps_of,
)
from tests.language.test_random_programs import check_program
from tests.targets import adjusted
from tkc.commands import dry_run
from tkc.commands.dry_run import assumed_target
from tkc.runtime.call.binding import dense_operand
from tkc.runtime.graph.nodes import graph_nodes, volume
from tkc.runtime.interface import Layout, Request
from tkc.runtime.plan.fingerprint import fingerprint
from tkc.runtime.plan.planner import make_plan
from tkc.runtime.schedule.launches import leaf_steps
from tkc.runtime.schedule.schedule import Schedule, Tiling

SPEC = """
kernel chain(a: real[I, J], b: real[J, K], c: real[K, L]) -> y:
    y[i, l] := a[i, j] * b[j, k] * c[k, l]

kernel outer_sum(x: real[N]) -> y:
    y[i] := x[i] * x[j]

kernel product(w: real[M, J], x: real[J, K]) -> y:
    y[i, k] := w[i, j] * x[j, k]

kernel batched(a: real[B, I, J], b: real[B, J, K]) -> y:
    y[n, i, k] := a[n, i, j] * b[n, j, k]

kernel layer(w: real[M, I], x: real[I, N, B], b: real[M]) -> y:
    y[m, n, batch] := w[m, i] * x[i, n, batch] + b[m]

kernel roots(w: real[M, J], x: real[J, K]) -> y:
    y[i, k] = sqrt(sum[j](w[i, j] * x[j, k]))

kernel rowwise(w: real[N, E], at: int[N, E], M: int) -> y:
    y: real[N, M]
    y[i, at[i, e]] += w[i, e]

kernel bins(w: real[E], at: int[E], M: int) -> y:
    y: real[M]
    y[at[e]] += w[e]

kernel closest(x: real[N], y: real[M]) -> at:
    at[i] = argmin[j](abs(x[i] - y[j]))

kernel best(x: real[B, N], K: int) -> values, places:
    values[b, k] = max[n](x[b, n], rank=k) where k in 0:K
    places[b, k] = argmax[n](x[b, n], rank=k) where k in 0:K

kernel best_integers(x: int[N], K: int) -> y:
    y[k] = max[n if x[n] > 0](n, rank=k) where k in 0:K

kernel knight(u: real[N, M]) -> h:
    h: real[N, M]
    h[i, j] = u[i, j] + h[pad(i - 1), pad(j + 1)] scan i, j

kernel network(w: real[H, H], u: real[T, B, H]) -> h:
    h: real[T, B, H]
    h[t, b, i] = tanh(sum[j](w[i, j] * h[pad(t - 1), b, j]) + u[t, b, i]) scan t

kernel upsampled(x: real[N]) -> y:
    y[i] = x[i // 3] * (i % 3) where i in 0:3 * N - 1

kernel kron(a: real[M, N], b: real[P, Q]) -> y:
    y[i, j] = a[i // P, j // Q] * b[i % P, j % Q] where i in 0:M * P, j in 0:N * Q

kernel half_powers(x: real[N]) -> y:
    y[i, k] = (x[i]**1.5 if k == 0 else x[i]**-0.5) if k < 2 else x[i]**-2.5 where k in 0:3

kernel over_half_power(x: real[N]) -> y:
    y[i] = 2 / x[i]**1.5

kernel spread(x: real[N, D]) -> y:
    y[a] = sum[b](sin(a + sum[n](x[n, b]) / N))  where a in 0:D

kernel pull(x: real[N, 3], m: real[N]) -> y:
    y[i, d] = sum[j](m[j] * (x[j, d] - x[i, d]) / (sum[e]((x[j, e] - x[i, e])**2) + 1))

kernel band(x: real[N]) -> y:
    y[i] = sum[j in i - 2:i + 3](x[pad(j)]) where i in 0:N

kernel nearest_count(x: real[N], y: real[M], s: real[N]) -> count:
    t[i] = x[i] * s[i]
    r[i, j] = t[i] + y[j] * y[j]
    least[i] = min[j](r[i, j])
    count[i] = sum[j](r[i, j] == least[i])
"""


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape).astype(dtype)


def launches_on_cpu(kernel, sizes, inputs, result):
    """Those that always run. `inputs` has each slot's shape and strides."""
    layouts = tuple((slot, Layout("float32", *layout)) for slot, layout in inputs.items())
    program = getattr(Device("cpu").load(SPEC), kernel).declaration.definition.forward
    request = Request(program, kernel, "float32", tuple(sizes.items()), layouts, ((result, None),))
    plan = make_plan(request, adjusted(assumed_target("cpu"), disable=["blas", "tile"]))
    return [step for step in leaf_steps(plan.steps) if not step.gate]


def multiply_adds(launches):
    return sum(
        volume(node.free.union(node.detail.axes))
        for launch in launches
        for node in graph_nodes(launch.nest.effects)
        if node.op == "sum" and node.args[0].op in ("mul", "mulz")
    )


def dense_plans(kernel, *shapes):
    operands = [dense_operand("float32", shape, "cpu") for shape in shapes]
    return dry_run.plans_of(kernel.declaration, operands, {}, assumed_target("cpu"))


@pytest.mark.parametrize("sizes", [(380, 300, 200, 20), (20, 300, 200, 380), (300, 20, 380, 300), (300, 380, 20, 300)])
def test_contraction_order_is_opt_einsums(sizes, monkeypatch):
    """No sum is long enough to be nested, which would round its extent up."""
    monkeypatch.setenv("TKC_DISABLE", "size_classes")  # a class is ordered by its nominal sizes
    i, j, k, last = sizes
    shapes = {"a": (i, j), "b": (j, k), "c": (k, last)}
    path = opt_einsum.contract_path("ij,jk,kl->il", *shapes.values(), shapes=True, optimize="optimal")[1]
    inputs = {name: (shape, (shape[1], 1)) for name, shape in shapes.items()}
    launches = launches_on_cpu("chain", dict(zip("IJKL", sizes, strict=True)), inputs, "y")
    assert 2 * multiply_adds(launches) == path.opt_cost


@pytest.mark.parametrize("gradient", ["grad:w", "grad:x"])
def test_scalar_cotangent_needs_no_matrix_product(gradient):
    """No operation runs more often than a matrix has elements, but in a fallback for numbers that are not finite."""

    def most_repeats(strides):
        inputs = {"w": ((500, 400), (400, 1)), "x": ((400, 300), (300, 1)), "cot:y": ((500, 300), strides)}
        launches = launches_on_cpu("product", {"M": 500, "J": 400, "K": 300}, inputs, gradient)
        return max(volume(node.free) for launch in launches for node in graph_nodes(launch.nest.effects))

    assert most_repeats((0, 0)) < 2 * 500 * 400
    assert most_repeats((300, 1)) >= 500 * 400 * 300


@pytest.mark.heavy
def test_invariant_factor_leaves_the_sum(device):
    x = np.ones(3_000_000)  # as written, 9e12 terms
    assert_array_equal(device.call(device.load(SPEC).outer_sum, x)[0], 3e6)


def test_gradients_with_no_index_in_common_need_no_updates(device):
    ops = device.prepare(fresh_module(SPEC))
    device.pull(ops.layer, [normal(10, 3), normal(3, 5, 6), normal(10)], [np.ones((10, 5, 6))])
    assert {effect.op for launch in steps_of(ops) for effect in launch.nest.effects} == {"store"}


@pytest.mark.parametrize(("rows", "terms", "columns"), [(49, 33, 65), (20, 17, 100)])
def test_tile_of_small_products_keeps_to_one_of_the_batch(cpu, rows, terms, columns):
    shapes = [(301, rows, terms), (301, terms, columns)]
    check_against_torch(cpu, cpu.load(SPEC).batched, lambda a, b: a @ b, shapes, "float32")
    plans = dense_plans(cpu.load(SPEC).batched, *shapes)
    plan = "\n".join([*plans.value.describe(), *plans.gradients.describe()])
    tiles = re.findall(r"batched_(?:y|da|db): (.* lanes.*);", plan)
    assert len(tiles) == 3 and not any(re.search(r"\bn\b", tile) for tile in tiles)


def test_zero_times_infinity_falls_back_from_a_plain_product(backend):
    w, x = abs(normal(70, 90)) + 1, abs(normal(90, 80)) + 1
    w[3] = 0
    cotangent = np.ones((70, 80))
    gradients = backend.pull(backend.load(SPEC).roots, [w, x], [cotangent])[1]
    kept = np.arange(70) != 3
    assert_allclose(gradients["x"], w[kept].T @ (0.5 / np.sqrt(w[kept] @ x)))
    assert np.isposinf(gradients["w"][3]).all()


@pytest.mark.parametrize("rows", [1, 3])
def test_scatter_within_few_rows(backend, rows):
    w, at = normal(rows, 5000), np.random.default_rng(0).integers(0, 9000, (rows, 5000))
    expected = np.stack([np.bincount(places, terms, 9000) for places, terms in zip(at, w, strict=True)])
    assert_allclose(backend.call(backend.load(SPEC).rowwise, w, at, 9000)[0], expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_repeatable_scatter_keeps_each_bins_scale(backend, dtype):
    at = np.arange(6000) % 6
    w = (normal(6000) * np.array([1e-30, 1, 1e30, 1, 1, 0])[at]).astype(dtype)
    w[3], w[4], w[10] = np.inf, np.inf, -np.inf
    (found,) = backend.call(backend.load(SPEC).bins, w, at, 7, deterministic=True)
    expected = np.bincount(at, w.astype(float), 7)
    assert_allclose(found, expected, rtol=1e-4 if dtype == np.float32 else 1e-12)


@pytest.mark.parametrize("count", [1027, 2048])
def test_first_winner_among_groups(backend, count):
    y, x = np.round(normal(count) * 3), np.round(normal(37) * 3)
    for values in (y, np.where(np.arange(count) % 500 == 499, np.nan, y), np.full(count, np.inf)):
        assert_array_equal(backend.call(backend.load(SPEC).closest, x, values)[0], abs(x[:, None] - values).argmin(1))


@pytest.mark.parametrize(("rows", "terms", "ranks"), [(1, 3000, 5), (19, 70, 45)])
def test_ranks_in_pieces_and_in_passes(device, rows, terms, ranks):
    x = np.round(normal(rows, terms) * 20)
    values, places = device.call(device.load(SPEC).best, x, ranks)
    assert_array_equal(places, np.argsort(-x, kind="stable")[:, :ranks])
    assert_array_equal(values, -np.sort(-x)[:, :ranks])


@pytest.mark.parametrize("terms", [64, 77])
def test_ranks_among_the_best_groups(tuned, terms):
    x = np.round(normal(9, terms) * 2)
    x[1], x[2, -1], x[3, 5], x[4, -3:] = -np.inf, 99, np.nan, np.nan
    places = np.argsort(np.where(np.isnan(x), -1000, -x), kind="stable")[:, :2]
    places[3:5, 1] = places[3:5, 0]  # the first NaN wins at every rank
    found = tuned.call(tuned.load(SPEC).best, x, 2)
    assert_array_equal(found[1], places)
    assert_array_equal(found[0], np.take_along_axis(x, places, 1))


def test_ranks_of_small_integers_past_the_end(backend):
    lowest = np.iinfo(np.int64).min
    assert_array_equal(backend.call(backend.load(SPEC).best_integers, np.array([1, 0, 1]), 3)[0], [2, 0, lowest])


@pytest.mark.parametrize("width", [1, 2, 3])
def test_scan_reads_the_row_before_where_it_adjoins_in_memory(backend, width):
    u = normal(5, width)
    expected = u.copy()
    for row in range(1, 5):
        expected[row, :-1] += expected[row - 1, 1:]
    assert_allclose(backend.call(backend.load(SPEC).knight, u)[0], expected)


@pytest.mark.parametrize(("steps", "batch", "width"), [(6, 3, 5), (5, 8, 200)])
def test_scan_whose_steps_mix_their_elements(backend, steps, batch, width):
    w, u = normal(width, width) / width, normal(steps, batch, width)
    expected = [np.zeros((batch, width))]
    for term in u:
        expected.append(np.tanh(expected[-1] @ w.T + term))
    assert_allclose(backend.call(backend.load(SPEC).network, w, u)[0], expected[1:], atol=1e-12)


def test_phases_of_a_divided_index(backend):
    x = normal(1500)
    (y,), gradients = backend.pull(backend.load(SPEC).upsampled, [x], [1.0])
    assert_allclose(y, np.outer(x, [0, 1, 2]).ravel()[:-1])
    assert_array_equal(gradients["x"], [3] * 1499 + [1])


@pytest.mark.parametrize("inner", [(5, 19), (3, 17)])
def test_axis_divided_by_a_larger_number(backend, inner):
    a, b = normal(9, 7), normal(*inner)
    assert_allclose(backend.call(backend.load(SPEC).kron, a, b)[0], np.kron(a, b))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_half_powers_need_no_logarithm(device, dtype):
    x = np.array([0, -0.0, 1e-42, 1e-10, 0.3, 4, 7e12, 1e30, np.inf, -np.inf, -2, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = np.array(
            [[math.nan if -np.inf < v < 0 else abs(v) ** p for p in (1.5, -0.5, -2.5)] for v in x.astype(float)]
        )
        found = device.call(device.load(SPEC).half_powers, x)[0]
        tolerance = {"rtol": 2e-6 if dtype == np.float32 else 1e-14, "atol": 1e-37}
        assert_allclose(found, expected.astype(dtype), **tolerance)
        quotients = device.call(device.load(SPEC).over_half_power, x)[0]
        assert_allclose(quotients, (2 / expected[:, 0]).astype(dtype), **tolerance)


def test_long_sum_inside_short_loops_is_made_parallel(device):
    ops = device.prepare(fresh_module(SPEC))
    x = normal(30_000, 5)
    assert_allclose(device.call(ops.spread, x)[0], np.sin(np.arange(5)[:, None] + x.mean(0)).sum(1))
    assert device.name == "cpu" or max(launch.blocks for launch in steps_of(ops)) > 1


def test_both_halves_of_a_pair_gradient(backend):
    def formula(x, m):
        gaps = x - x[:, None]
        return (m[:, None] * gaps / ((gaps**2).sum(2, keepdim=True) + 1)).sum(1)

    check_against_torch(backend, backend.load(SPEC).pull, formula, [(45, 3), (45,)])


def test_band_of_fixed_width(backend):
    x = normal(1000)
    assert_allclose(backend.call(backend.load(SPEC).band, x)[0], np.convolve(x, np.ones(5), "same"))


def test_recomputed_temporary_equals_its_own_minimum(backend):
    x, y, s = (normal(size, dtype=np.float32) for size in (301, 203, 301))
    assert (backend.call(backend.load(SPEC).nearest_count, x, y, s + 3)[0] >= 1).all()


def test_new_sizes_reuse_routines():
    ops, routines = tkc.load(SPEC, order=0), set()
    for size in range(100, 400, 7):
        w, x = normal(size, 40), normal(40, size + 1)
        assert_allclose(ops.product(w, x), w @ x, atol=1e-12)
        routines.update(fingerprint(step.nest)[0] for step in leaf_steps(plans_of(ops)[-1].steps))
    assert len(routines) <= 24


@pytest.mark.parametrize("seed", [6, 99, 294, 348, 610, 675, 763, 797, 1573])
def test_programs_that_reach_rare_paths(device, seed):
    check_program(seed, device.name)


@pytest.mark.skipif("avx2" not in Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else True, reason="x86")
def test_narrower_vectors():
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    script = (
        "import numpy as np, tkc, tests.runtime.schedule.test_schedules as t\n"
        "w, x = t.normal(70, 90, dtype='f'), t.normal(90, 83, dtype='f')\n"
        "product = tkc.load(t.SPEC, order=1).product\n"
        "assert np.allclose(product(w, x), w @ x, atol=1e-4)\n"
        "for plan in t.dense_plans(product, (200, 100), (100, 300)): print(*plan.describe(), sep='\\n')"
    )
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    # A packed copy may run along an axis that is shorter than a vector.
    products = "\n".join(line for line in output.stdout.splitlines() if "_pack" not in line)
    assert set(re.findall(r"(\d+) lanes", products)) == {"8"}
    assert max(map(int, re.findall(r"(\d+) lanes", output.stdout))) == 8


@pytest.mark.parametrize("terms", [20, 32, 33])
def test_chunks_that_were_tuned_for_more_terms_than_a_tile_holds(device, terms):
    def in_two_chunks(target):
        def best_schedule(steps, stats):
            tilings = {node.axes[0]: Tiling(unroll=32) for node in stats.splittable}
            return Schedule(tilings, stats.nest.outer, chunks=2 if tilings else 1)

        target.best_schedule = best_schedule

    module = load_statements(device, "x: real[N, K]", "y[i] = sum[k](x[i, k]**2)", least_tuned_work=0)
    change_targets(module, in_two_chunks)
    x = np.random.default_rng(0).random((3, terms))
    assert_allclose(device.call(module.f, x)[0], (x**2).sum(1))
    assert ("split_reducers" in passes_of(module)) == (terms > 32)
