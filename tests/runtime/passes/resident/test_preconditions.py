"""What decides how a loop becomes one launch, on both sides of each limit; and what such a launch still promises."""

import signal
import traceback

import numpy as np
import pytest

import tkc
from tests.devices import assert_close, passes_of, plans_of
from tests.interpreted import spec_of
from tests.runtime.passes.resident.layouts import resident, resident_launches
from tkc.commands import dry_run
from tkc.runtime.call.binding import dense_operand
from tkc.runtime.schedule.launches import Repeat


def load(device, text, order=1, **adjustments):
    return resident(device, tkc.load(spec_of(text), order=order), **adjustments)


def is_one_launch(module):
    return not any(isinstance(step, Repeat) for plan in plans_of(module) for step in plan.steps)


@pytest.mark.parametrize(("read", "blocks"), [("h[b, wrap(i + 1)]", True), ("h[wrap(b + 1), wrap(i + 1)]", False)])
def test_only_an_axis_that_no_step_reads_across_is_cut_among_blocks(device, read, blocks):
    text = f"(x: real[B, N], T: int) -> h:; h[b, i] = x[b, i]; for t in 0:T:;> h[b, i] = {read} + t"
    module, x = load(device, text, order=0), np.arange(40.0 * 32).reshape(40, 32)
    assert_close(device.call(module.f, x, 3)[0], np.roll(x, (0 if blocks else -3, -3), (0, 1)) + 3)
    assert (resident_launches(module)[0].blocks > 1) == blocks


@pytest.mark.parametrize("is_read", [False, True])
def test_a_sum_runs_across_blocks_only_if_the_loop_does_not_read_it(gpu, is_read):
    text = f"""(x: real[B], T: int) -> total:; h[b] = x[b]; total = 0; for t in 0:T:;
    > h[b] = sin(h[b] + {"total" if is_read else 1});> total += sum[b](h[b])"""
    module, total = load(gpu, text, order=0), 0
    h = x = np.linspace(0, 1, 9000)
    for _ in range(3):
        total += (h := np.sin(h + (total if is_read else 1))).sum()
    assert gpu.call(module.f, x, 3)[0] == pytest.approx(total, rel=1e-9)
    assert (resident_launches(module)[0].blocks == 1) == is_read


@pytest.mark.parametrize("gain", [0.5, np.inf])
def test_a_zero_cotangent_still_cancels_an_infinite_factor(tuned, gain):
    text = """(x: real[T, N], w: real[N], a: real[T, N]) -> h:; h[i] = w[i];
    for t in 0:T:;> h[i] = a[t, i] * h[i] + w[i] * x[t, i]"""
    module, a = load(tuned, text), np.full((6, 3), 0.5)
    a[2, 0] = gain
    _, gradients = tuned.pull(module.f, [np.ones((6, 3)), np.ones(3), a], [np.array([0.0, 1, 2])], wrt=("x", "w"))
    assert_close(gradients["x"], np.outer(0.5 ** np.arange(6)[::-1], [0, 1, 2]))
    assert_close(gradients["w"], np.array([0, 1, 2]) * (2 - 0.5**6))
    assert "speculate_mulz" in passes_of(module) and is_one_launch(module)


def test_a_product_whose_nan_a_comparison_would_swallow_keeps_its_test(tuned):
    text = "(a: real[T, N]) -> h:; h: real[N]; for t in 0:T:;> h[i] = 1 if mulz(h[i] - t, a[t, i]) < 1 else 5"
    module = load(tuned, text, order=0)
    assert tuned.call(module.f, np.full((2, 3), np.inf))[0].tolist() == [1, 1, 1]
    assert "speculate_mulz" not in passes_of(module) and is_one_launch(module)


@pytest.mark.parametrize(("dtype", "steps", "tolerance"), [("float32", 3000, 2e-6), ("float64", 6000, 1e-15)])
def test_sums_over_steps_and_blocks_keep_their_digits(device, dtype, steps, tolerance):
    """A plain sum of so many tenths is off by more than ten times as much."""
    if device.simulated:
        if dtype == "float64":
            pytest.skip("too much work for the simulated GPU")
        steps = 300
    text = """(x: real[T, B], w: real) -> total:; total = 0; h: real[B];
    for t in 0:T:;> h[b] = max(h[b], x[t, b]);> total += sum[b](w * h[b])"""
    module, x = load(device, text), np.full((steps, 70), 0.1, dtype)
    (total,), gradients = device.pull(module.f, [x, 1.0], [np.ones((), dtype)], wrt=("w",))
    np.testing.assert_allclose([total, gradients["w"]], x.size * float(x[0, 0]), rtol=tolerance)
    assert is_one_launch(module)


@pytest.mark.parametrize("last", [2, 3])
def test_subscripts_are_checked_only_in_the_steps_that_run(device, last):
    text = """(x: real[B, N], at: int[T]) -> y:; y: real[B];
    for t in 0:T:;> for k in 0:t:;>> y[b] = y[b] / 2 + x[b, at[t]]"""
    module, at = load(device, text, order=0), np.array([99, 1, last])
    if last < 3:
        assert device.call(module.f, np.ones((5, 3)), at)[0].tolist() == [1.75] * 5
    else:
        with pytest.raises(IndexError):
            device.call(module.f, np.ones((5, 3)), at)
    assert is_one_launch(module)


def test_a_large_pointwise_scan_becomes_one_launch_without_its_history():
    text = spec_of("""(q: real[B, T, K], v: real[B, T, K]) -> y:; s: real[B, T, K, K];
    s[b, t, i, j] = exp(q[b, t, i]) * s[b, pad(t - 1), i, j] + q[b, t, i] * v[b, t, j] scan t;
    y[b, t, j] = sum[i](q[b, t, i] * s[b, t, i, j])""")
    declaration, sizes = tkc.load(text).f.declaration, {"B": 32, "T": 2048, "K": 64}
    for name in ("cpu", "cuda"):
        operands = [dense_operand("float32", (32, 2048, 64), name)] * 2
        for plan in dry_run.plans_of(declaration, operands, sizes, dry_run.assumed_target(name)):
            assert not any(isinstance(step, Repeat) for step in plan.steps)
            assert plan.workspace < 2**27  # an eighth of the history


def test_a_signal_ends_a_launch_that_would_take_days():
    kernel = tkc.load(spec_of("(x: real[N], T: int) -> y:; y[i] = x[i]; for t in 0:T:;> y[i] = cos(y[i])"), order=0).f

    def interrupt(signal_number, frame):
        if any(one.f_code.co_name == "run_interruptibly" for one, _ in traceback.walk_stack(frame)):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise TimeoutError

    usual = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        with pytest.raises(TimeoutError):
            kernel(np.ones(5), 10**13)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
