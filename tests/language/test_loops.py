"""Compiled loops against plain Python, and their derivatives against its finite differences."""

import math
from functools import cache

import numpy as np
import pytest

import tkc
from tests.devices import assert_close, plans_of
from tests.gradient.test_loops import drawn
from tests.interpreted import arguments_for, extended, kernel_of, spec_of
from tests.loop_cases import CASES
from tests.numba_modules import NumbaDevice
from tests.targets import adjusted
from tkc.commands import dry_run
from tkc.commands.differences import pairing
from tkc.gradient import checkpoints
from tkc.ir.interpreter import run_kernel
from tkc.pipeline import adjoint
from tkc.runtime.call.binding import dense_operand
from tkc.runtime.graph.nodes import graph_nodes, volume
from tkc.runtime.schedule.launches import Launch, Repeat


@cache
def compiled(name, in_chunks, **options):
    with pytest.MonkeyPatch.context() as patch:
        if in_chunks:
            patch.setattr(checkpoints, "room_for_history", lambda state, given: 0)
        return tkc.load(CASES[name].spec, **options)


def check(device, kernel, case, **changed):
    arguments = case.arguments(**changed)
    directions, weights = drawn(case, arguments)
    results, gradients = device.pull(kernel, list(arguments.values()), weights)
    for found, expected in zip(results, case.expected(arguments), strict=True):
        assert_close(found, expected, rtol=1e-9, atol=1e-11)
    slope = pairing([gradients[name] for name in directions], directions.values())[0]
    assert slope == pytest.approx(case.slope(arguments, directions, weights), rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients(backend, name):
    """The plain CPU and the tuned GPU checkpoint."""
    in_chunks = (backend.name == "cpu") != backend.tuned
    check(backend, backend.prepare(compiled(name, in_chunks), verify=True).f, CASES[name])


def load(device, text, order=1, **adjustments):
    return device.prepare(tkc.load(spec_of(text), order=order), **adjustments)


@pytest.mark.parametrize("steps", [0, 1, -3])
def test_few_steps_or_none(device, steps):
    check(device, device.prepare(compiled("leapfrog", True)).f, CASES["leapfrog"], T=steps)


@pytest.mark.parametrize("name", CASES)
def test_plain_numba_uncompiled(name):
    device, in_chunks = NumbaDevice("cpu", mode="python"), len(name) % 2 == 0
    check(device, device.prepare(compiled(name, in_chunks, emit="numba")).f, CASES[name])


def test_plain_numba_compiled():
    text = "(x: real[T]) -> y:; y = 0; for t in 0:T while y < 1e9:;> y += x[t]"
    kernel = tkc.load(spec_of(text), order=0, emit="numba").f
    assert kernel(np.full(3000, 0.1, np.float32)) == np.float32(300)


@pytest.mark.parametrize("name", ["tree", "newton"])
def test_tangents_and_second_derivatives(cpu, name):
    case = CASES[name]
    kernel, arguments = compiled(name, True, order=2).f, case.arguments()
    directions, weights = drawn(case, arguments)
    tangents = tuple(map(directions.get, arguments))
    pushed = kernel.jvp(tuple(arguments.values()), tangents)[1]
    found = np.vdot(weights[0], pushed[0] if isinstance(pushed, tuple) else pushed)
    assert found == pytest.approx(case.slope(arguments, directions, weights), rel=1e-6)
    if len(weights) == 1:
        first, *others = arguments.values()
        above, below = (kernel.grad(first + step * tangents[0], *others)[0] for step in (1e-6, -1e-6))
        assert_close(kernel.hvp(tuple(arguments.values()), tangents)[0], (above - below) / 2e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["newton", "triangular_while", "solve"])
def test_under_vmap_each_example_takes_its_own_steps(name):
    import torch

    case, kernel = CASES[name], compiled(name, True).f
    first, *others = (torch.tensor(one) if np.ndim(one) else one for one in case.arguments().values())
    batch = torch.stack([first * scale for scale in (0.1, 1, 1.2, 9)])

    def loss(example):
        results = kernel(example, *others)
        return (results[0] if isinstance(results, tuple) else results).sin().sum()

    gradients, values = torch.func.vmap(torch.func.grad_and_value(loss))(batch)
    for example, gradient, value in zip(batch, gradients, values, strict=True):
        torch.testing.assert_close((gradient, value), torch.func.grad_and_value(loss)(example))


@pytest.mark.parametrize(
    "body",
    [
        "y[at[t]] = x[t]",
        "y[at[t]] += x[t]",
        "y[t] = x[at[t]]",
        "y[t] = x[t + 1]",
        "y[t + 1] = 1",
        "y[i] = 1 where i in 0:t + 2",
    ],
)
def test_bad_subscripts_raise(device, body):
    kernel = load(device, f"(x: real[N], at: int[N]) -> y:; y: real[N]; for t in 0:N:;> {body}").f
    with pytest.raises(IndexError):
        device.call(kernel, np.ones(6), np.array([0, 1, 6, 2, 3, 4]))


def test_the_gradient_of_an_assignment_over_a_range_from_data(tuned):
    body = "y[i] = x[i]; for t in 0:K:;> y[i] = sin(y[i]);> y[i] = 2 * y[i] where i in ptr[t]:ptr[t + 1]"
    x, ptr = np.linspace(-1, 1, 37), np.array([3, 30, 35])
    (y,), gradients = tuned.pull(load(tuned, f"(x: real[M], ptr: int[K + 1]) -> y:; {body}").f, [x, ptr], [1.0])
    first, second = (1 + (start <= np.arange(37)) * (np.arange(37) < stop) for start, stop in (ptr[:2], ptr[1:]))
    np.testing.assert_allclose(y, second * np.sin(first * np.sin(x)))
    np.testing.assert_allclose(gradients["x"], second * np.cos(first * np.sin(x)) * first * np.cos(x), atol=1e-15)


def test_the_first_winner_of_a_colliding_minimum_gets_the_gradient(device):
    text = "(x: real[N], w: real[2, K], to: int[K]) -> y:; y[i] = x[i]; for t in 0:2:;> y[to[k]] min= w[t, k]"
    x, w = np.array([1.0, 5, 5, 5, 5]), np.array([[1.0, 2, 2, 4], [1, 2, 2, 3]])
    (y,), gradients = device.pull(load(device, text).f, [x, w, np.array([0, 1, 1, 2])], [np.arange(1.0, 6)])
    assert (y.tolist(), gradients["x"].tolist()) == ([1, 2, 3, 5, 5], [1, 0, 0, 4, 5])
    assert gradients["w"].tolist() == [[0, 2, 0, 0], [0, 0, 0, 3]]


def test_a_step_that_does_not_run_raises_nothing(cpu):
    kernel = load(cpu, "(x: real[N], T: int) -> y:; y = 0; for t in 0:T while y < 3:;> y += x[t]").f
    assert kernel(np.ones(4), 100) == 3
    with pytest.raises(IndexError):
        kernel(np.zeros(4), 100)


@pytest.mark.parametrize(("dtype", "steps", "tolerance"), [("float32", 3000, 1e-6), ("float64", 6000, 1e-15)])
def test_running_sums_keep_their_digits(device, dtype, steps, tolerance):
    """Only runs of up to 128 terms may be added plainly. One chain of 3,000 tenths is off by 3e-5."""
    if device.simulated:
        if dtype == "float64":
            pytest.skip("too much work for the simulated GPU")
        steps = 200
    text = """(x: real[T], w: real, at: int[2]) -> total, y, bins:;
    total = 0; y: real[T]; bins: real[40]; for t in 0:T:;
    > total += w * x[t];> y[t] = y[pad(t - 1)] + x[t];> bins[at[k]] += x[t]"""
    x, kernel = np.full(steps, 0.1, dtype), load(device, text).f
    cotangents = [np.ones((), dtype), x, None]
    (total, y, bins), gradients = device.pull(kernel, [x, 1.0, np.array([3, 3])], cotangents)
    exact = np.arange(1, steps + 1) * float(x[0])
    for found, expected in (total, exact[-1]), (y, exact), (bins[3], 2 * exact[-1]), (gradients["w"], exact[-1]):
        np.testing.assert_allclose(found, expected, rtol=tolerance)
    np.testing.assert_allclose(gradients["x"], 1 + exact[::-1], rtol=2 * tolerance)


def planned(text, **sizes):
    """The stepwise plans of the value, of that with residuals, and of the gradients, in single precision on a CPU."""
    declaration = tkc.load(text).f.declaration
    shapes = dict(zip(declaration.arguments, declaration.definition.shapes(sizes).arguments, strict=True))
    dtypes = {name: "int64" if one.type == "int" else "float32" for name, one in declaration.arguments.items()}
    operands = [dense_operand(dtypes[name], shapes[name], "cpu") for name in declaration.operands]
    return dry_run.plans_of(
        declaration, operands, sizes, adjusted(dry_run.assumed_target("cpu"), disable=["resident_loops"])
    )


def held(plan):
    return plan.workspace + sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in plan.outputs)


def test_the_value_holds_two_states_and_the_gradient_two_roots():
    plans, state = planned(CASES["relax_backwards"].spec, N=512, M=512, T=10_000), 4 * 512 * 512
    assert held(plans.value) == 2 * state
    assert 150 * state < held(plans.saving) + held(plans.gradients) <= 212 * state


def test_a_state_that_reads_only_its_own_entry_is_overwritten():
    text = "(x: real[N], T: int) -> y:; y[i] = x[i]; for t in 0:T:;> y[i] = sin(y[i]) + x[i]"
    assert planned(spec_of(text), N=1000, T=5).value.workspace == 0


def test_deeply_nested_loops():
    loops = (">" * level + f"for t{level} in 0:{1 + level // 8}:" for level in range(10))
    kernel = tkc.load(spec_of(f"(c: real) -> y:; y = c; {';'.join(loops)};{'>' * 10} y = y * y + c")).f
    y, slope = 0.3, 1
    for _ in range(4):
        y, slope = y * y + 0.3, 2 * y * slope + 1
    value, gradients = kernel.value_and_grad(0.3)
    assert (value, gradients.c) == pytest.approx((y, slope))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("tree", {"T": 2**16, "D": 8}),
        ("colliding_scatter", {"T": 2**16, "E": 2**20, "K": 300}),
        ("rows_and_bands", {"T": 2**16, "N": 64, "K": 3}),
        ("relax_edges", {"T": 2**16, "K": 4}),
        ("warping", {"T": 2**9, "M": 2**9}),
    ],
)
def test_a_step_costs_only_its_own_entries(name, sizes):
    """No launch of an innermost loop goes through a whole array."""
    launches = 0
    for plan in planned(CASES[name].spec, **sizes):
        pending = [step for step in plan.steps if isinstance(step, Repeat)]
        while pending:
            loop = pending.pop()
            pending += [step for step in loop.steps if isinstance(step, Repeat)]
            for step in loop.steps if loop.counter.high - loop.counter.low > 500 else ():
                if isinstance(step, Launch):
                    inner = max(volume(node.axes) for node in graph_nodes(step.nest.effects))
                    assert step.blocks * inner < 2**13, step.nest.name
                    launches += 1
    assert launches


FOLDED = {
    "end": "h: real[T + 1, N]; h[t, i] = a[i] if t == 0 else tanh(h[t - 1, wrap(i - 1)] + w[t - 1]) scan t;"
    "y[i] = h[T, i] * h[T - 1, i]",
    "each_step": "h: real[T, N]; h[t, i] = sin(h[pad(t - 1), i] * a[i] - h[pad(t - 2), 0] + w[t]) scan t;"
    "y[t] = sum[i](h[t, i] * h[pad(t - 1), i])",
    "shifted_sum": "h: real[T + 1, N]; h[t, i] = cos(h[pad(t - 1), i] + a[i]) scan t;"
    "y = mean[t in 0:T, i](h[t + 1, i] * w[t])",
    "backwards_stack": "h: real[T, N]; g: real[T, N]; h[t, i] = sin(h[pad(t + 1), i] + a[i] * w[t]) scan -t;"
    "g[t, i] = h[t, i] * cos(g[pad(t + 1), i]) scan -t; y[i] = g[0, i]",
    "two_indices": "h: real[T, N]; h[t, i] = sin(h[pad(t - 1), i] + h[t, pad(i - 1)] + a[i] * w[t]) scan t, i;"
    "y = h[T - 1, N - 1]",
}
FOLDING = dict.fromkeys(["least_folded_bytes", "least_folded_ratio", "most_unfolded_bytes"], 0)


@pytest.mark.parametrize("name", FOLDED)
def test_a_folded_scan_gives_what_the_scan_does(device, name):
    text = f"(a: real[N], w: real[T]) -> y:; {FOLDED[name]}"
    kernel, module = kernel_of(text), load(device, text, disable=["resident_loops"], **FOLDING)
    arguments, backward = arguments_for(kernel, T=6), adjoint(kernel)
    [expected] = run_kernel(kernel, arguments)
    (found,), gradients = device.pull(module.f, list(arguments.values()), [np.asarray(np.cos(expected))])
    assert_close(found, expected, rtol=1e-10)
    for found, right in zip(
        gradients.values(), run_kernel(backward, extended(backward, arguments, [np.cos(expected)])), strict=True
    ):
        assert_close(found, right, rtol=1e-10, atol=1e-13)
    assert all(any(isinstance(step, Repeat) and step.turns for step in plan.steps) for plan in plans_of(module))


def test_a_folded_scan_keeps_its_checks(cpu):
    text = """(a: real[N], T: int) -> y:; h: real[T, N];
    h[t, i] = 1 + (h[t - 1, i] if a[i] > 0 else 0) scan t; y[i] = h[T - 1, i]"""
    kernel = load(cpu, text, **FOLDING).f
    assert kernel(-np.ones(3), 4).tolist() == [1, 1, 1]
    with pytest.raises(IndexError):
        kernel(np.ones(3), 4)


@pytest.mark.parametrize("size", [5, 70])
def test_the_gradient_of_a_gather_in_a_scan(device, size):
    text = """(a: real[N], nb: int[N, 2]) -> h:; h: real[4, N];
    h[t, i] = a[i] if t == 0 else sin(sum[k](h[t - 1, nb[i, k]])) scan t"""
    rng = np.random.default_rng(0)
    a, nb = rng.normal(size=size), rng.integers(0, size, (size, 2))
    (h,), gradients = device.pull(load(device, text).f, [a, nb], [np.ones((4, size))])
    expected = np.ones(size)
    for t in (2, 1, 0):
        flows, expected = expected * np.cos(h[t][nb].sum(1)), np.ones(size)
        np.add.at(expected, nb, flows[:, None])
    assert_close(gradients["a"], expected, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("rows", [0, 2, 3])
def test_a_subscript_that_strays_at_every_point_raises_under_a_condition_on_data(device, rows):
    text = "(w: real[M], x: real[N]) -> y:; y[i] = (w[N + i] if x[i] > 0 else 0) where i in 0:N"
    kernel = load(device, text, order=0).f
    assert device.call(kernel, np.ones(rows), -np.ones(2))[0].tolist() == [0, 0]
    with pytest.raises(IndexError):
        device.call(kernel, np.ones(rows), np.ones(2))
