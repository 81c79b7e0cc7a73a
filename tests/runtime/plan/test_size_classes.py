"""One plan serves a class of sizes. With `verify`, a reused plan is also compared with a fresh one, step by step."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch

import tkc
from tests.devices import check_against_torch, load_statements, passes_of
from tests.language.test_random_programs import COUNT, FAMILIES, FIRST_SEED, check_program
from tests.neighbours import plan_neighbours_first
from tkc.commands.dry_run import assumed_target, dense_operand, launches_of, plans_of
from tkc.runtime.call.signature import MEMO_ENTRIES
from tkc.runtime.plan import planner
from tkc.runtime.plan.size_classes import classes_of

ATTENTION = (
    "q: real[B, T, D], k: real[B, T, D], v: real[B, T, D]",
    "y[b, i, e] = softmax[j if j <= i](sum[d](q[b, i, d] * k[b, j, d]) / 4, v[b, j, e])",
)
STATE_SPACE = "a: real[B, T, D], u: real[B, T, D]", "h: real[B, D]", "y: real[B, T]", "for t in 0:T:"
STATE_SPACE += "  h[b, d] = tanh(a[b, t, d]) * h[b, d] + u[b, t, d]", "  y[b, t] = sum[d](h[b, d])"
NORM = "x: real[N, D], g: real[D]", "y[n, d] = x[n, d] * rsqrt(mean[e](x[n, e]**2)) * g[d] / N"


def attention(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25)


def state_space(a, u):
    h, sums = 0, []
    for t in range(a.shape[1]):
        h = a[:, t].tanh() * h + u[:, t]
        sums.append(h.sum(1))
    return torch.stack(sums, 1)


CASES = {
    "attention": (ATTENTION, attention, lambda n: [(2, n, 16)] * 3),
    "state space": (STATE_SPACE, state_space, lambda n: [(2, n, 16)] * 2),
    "norm": (NORM, lambda x, g: x * x.square().mean(1, True).rsqrt() * g / len(x), lambda n: [(n, 32), (32,)]),
}


@pytest.fixture
def planned(monkeypatch):
    """The requests that were really planned."""
    requests, usual = [], planner.planned_class
    monkeypatch.setattr(planner, "planned_class", lambda *given: requests.append(given[0]) or usual(*given))
    return requests


@pytest.mark.parametrize("name", CASES)
def test_new_lengths_get_the_right_values_from_the_first_ones_plans(device, name, planned):
    statements, formula, shapes = CASES[name]
    ops = load_statements(device, *statements)
    check_against_torch(device, ops.f, formula, shapes(41), "float32")
    planned.clear()
    for length in (45, 43):
        check_against_torch(device, ops.f, formula, shapes(length), "float32")
    assert not planned
    assert "size_classes" in passes_of(ops)


@pytest.mark.parametrize("name", CASES)
def test_the_ends_of_a_large_class(cpu, name):
    statements, formula, shapes = CASES[name]
    ops = load_statements(cpu, *statements)
    for length in (1301, 1025, 1637, 1151, 1153):
        check_against_torch(cpu, ops.f, formula, shapes(length), "float32")


def test_a_batch_that_is_a_slice_and_seeds_random_numbers_has_a_class(device, planned):
    statement = "y = mean[...](sum[d](x[..., d] * w[..., d]) * at[...] * (2 if uniform(7, ...) < 2 else 0))"
    ops, rng = (
        load_statements(device, "x: real[..., D], w: real[..., D], at: int[...]", statement),
        np.random.default_rng(0),
    )
    for length in (41, 45, 43):
        planned.clear()
        x, w, at = rng.random((3, length, 4)), rng.random((length, 4)), rng.integers(0, 9, (3, length + 1))[:, 1:]
        (y,), gradients = device.pull(ops.f, [x, w, at], [1.0])
        np.testing.assert_allclose(y, 2 * ((x * w).sum(2) * at).mean())
        np.testing.assert_allclose(gradients["w"], 2 * (x * at[..., None]).sum(0) / at.size)
    assert not planned


def test_the_bits_do_not_depend_on_earlier_calls(cpu):
    rng, found = np.random.default_rng(0), []
    arguments = rng.standard_normal((3, 2, 301, 16), "float32")
    for earlier in ((), (407, 259)):
        kernel = load_statements(cpu, *ATTENTION).f
        for length in earlier:
            kernel.value_and_grad(*rng.standard_normal((3, 5, length, 16), "float32"))
        value, gradients = kernel.value_and_grad(*arguments)
        found.append([one.tobytes() for one in (value, *gradients)])
    assert found[0] == found[1]


def test_switched_off_each_length_has_its_own_plan(cpu, planned):
    ops = load_statements(cpu, *NORM, disable=["size_classes"])
    for length in (41, 43):
        np.testing.assert_allclose(ops.f(np.ones((length, 32)), np.ones(32)), 1 / length)
    assert len(planned) == 2
    assert "size_classes" not in passes_of(ops)


@pytest.mark.parametrize(
    ("shape", "is_classed"),
    [((4, 56, 56), False), ((4, 56, 57), True), ((2048, 30, 20), True), ((2000, 30, 20), False)],
)
def test_a_side_of_square_images_or_of_many_matrices_is_planned_for_itself(cpu, planned, shape, is_classed):
    ops = load_statements(cpu, "x: real[B, H, W]", "y[b, w] = sum[h](x[b, h, w])")
    np.testing.assert_array_equal(ops.f(np.ones(shape)), shape[1])
    assert bool(classes_of(planned[0])[1]) == is_classed


def test_a_bad_subscript_is_reported_with_the_calls_own_extent(device):
    ops = load_statements(device, "x: real[N], at: int[M]", "y[i] = x[at[i]]")
    assert device.call(ops.f, np.arange(45.0), np.array([44]))[0] == 44
    with pytest.raises(IndexError, match="subscript 44 .* extent is 41"):
        device.call(ops.f, np.arange(41.0), np.array([44]))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_plan_whose_tiles_follow_from_a_size_is_freed():
    body = "y[n] = logsumexp[v](sum[d](x[n, d] * w[d, v]))"
    declaration = tkc.load(f"kernel f(x: real[N, D], w: real[D, V]) -> y:\n    {body}\n").f.declaration
    operands = [dense_operand("bfloat16", shape, "cuda") for shape in [(2048, 136), (136, 300)]]
    plan = plans_of(declaration, operands, {}, assumed_target("cuda")).value
    assert any("tensor cores" in launch.note for launch in launches_of(plan))
    del plan, declaration
    gc.collect()


def test_memory_is_flat_over_many_shapes(cpu):
    kernel, x = load_statements(cpu, "x: real[N]", "y = sum[i](x[i]**2)").f, np.ones(2**15)

    def held_after(lengths):
        assert all(kernel(x[:length]) == length for length in lengths)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    kernel(x[:16_385])
    tracemalloc.start()
    try:
        early = held_after(range(16_385, 16_385 + 4 * MEMO_ENTRIES, 2))
        assert held_after(range(20_001, 26_001, 2)) < early + 200_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + (COUNT or 2)))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_program_runs_the_plans_of_other_sizes(device, family, seed, monkeypatch):
    plan_neighbours_first(monkeypatch)
    check_program(seed, device.name, family)
