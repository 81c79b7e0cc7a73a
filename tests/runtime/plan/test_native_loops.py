"""A step's launches run without Python, and the bounds that the loop machine computes are Python's."""

import math
import signal
import sys

import numpy as np
import pytest

import tkc
from tests.interpreted import spec_of

SHIFTS = "(x: real[N], T: int) -> y:; y[i] = x[i]; for t in 0:T:;> y[i] = y[wrap(i + 1)] + t"


@pytest.fixture(autouse=True)
def with_a_launch_for_each_step(monkeypatch):
    monkeypatch.setenv("TKC_DISABLE", "resident_loops")


def python_calls(function):
    events, usual = [], sys.getprofile()
    sys.setprofile(lambda *event: events.append(event[1]))
    try:
        function()
    finally:
        sys.setprofile(usual)
    return len(events)


@pytest.mark.parametrize("text", [SHIFTS, SHIFTS.replace("0:T", "0:T while y[0] < 1e30")])
def test_more_steps_cost_no_more_python(text):
    kernel, x = tkc.load(spec_of(text), order=0).f, np.arange(5.0)
    for steps in 10, 1000:
        np.testing.assert_array_equal(kernel(x, steps), np.roll(x, -steps) + sum(range(steps)))
    assert python_calls(lambda: kernel(x, 1000)) <= python_calls(lambda: kernel(x, 10))


@pytest.mark.parametrize(
    "bounds",
    ["t // 3:t % 4", "-t:min(t, 2)", "max(t, 0):abs(t)", "0:isqrt(t * t + 9)", "t % -3:7 // (t + 9)", "t // -2:2 * t"],
)
def test_inner_bounds(bounds):
    text = f"(c: int[1], T: int) -> y:; y = c[0]; for t in -T:T:;> for -k in {bounds}:;>> y = (3 * y + k - t) % 1000003"
    expected = 1
    for t in range(-6, 6):
        start, stop = (eval(bound, {"t": t, "isqrt": math.isqrt}) for bound in bounds.split(":"))
        for k in reversed(range(start, stop)):
            expected = (3 * expected + k - t) % 1000003
    assert tkc.load(spec_of(text), order=0).f(np.ones(1, int), 6) == expected


def test_a_signal_ends_a_loop_that_would_take_days():
    kernel, x = tkc.load(spec_of(SHIFTS), order=0).f, np.arange(5.0)

    def interrupt(signal_number, frame):
        if frame.f_code.co_filename.endswith("native_loops.py") and frame.f_locals.get("number") == -2:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise TimeoutError

    usual = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        with pytest.raises(TimeoutError):
            kernel(x, 10**13)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    np.testing.assert_array_equal(kernel(x, 1), np.roll(x, -1))
