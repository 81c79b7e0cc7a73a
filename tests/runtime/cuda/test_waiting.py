"""How long the host waits for a GPU's checks of subscripts: for one early launch, and not at all in a gradient."""

import numpy as np
import pytest

from tests.devices import assert_close, change_targets, fresh_module, load_statements, passes_of

ROWS = np.arange(60.0).reshape(20, 3)
AT, PTR = np.arange(50) * 7 % 20, np.array([0, 9, 9, 31, 50])
SIGNATURE = "x: real[N, 3], at: int[E], ptr: int[R + 1]"
FIRST = {
    "gather": ("y[e] = sum[d](x[at[e], d])", ROWS[AT].sum(1)),
    "nested": ("y[e, d] = x[at[at[e]], d]", ROWS[AT[AT]]),
    "scatter": ("y: real[N]; y[at[e]] += x[0, 1]", np.bincount(AT, minlength=20)),
    "ragged": ("y[r] = sum[e in ptr[r]:ptr[r + 1]](x[at[e], 1])", np.diff(np.r_[0, ROWS[AT, 1].cumsum()][PTR])),
    "filtered": ("y = sum[e if at[e] != -7](x[at[e], 2])", ROWS[AT, 2].sum()),
}


def events_of(module):
    """A list that gains each launch, and each wait."""
    events = []

    def watch(target):
        load, read = target.load, target.read

        def logged(name, run):
            return lambda *arguments: (events.append(name), run(*arguments))[1]

        target.load = lambda step, *rest: logged(step.nest.name, load(step, *rest))
        target.read = lambda *place: (events.append("read"), logged("wait", read(*place)))[1]

    change_targets(module, watch)
    return events


@pytest.mark.parametrize("case", FIRST)
def test_the_checks_run_first(tuned_gpu, case):
    statements, expected = FIRST[case]
    module = load_statements(tuned_gpu, SIGNATURE, *statements.split("; "), force=["check_first"], verify=True)
    events = events_of(module)
    assert_close(tuned_gpu.call(module.f, ROWS, AT, PTR)[0], np.asarray(expected))
    assert set(events[: events.index("read")]) == {"clear_flags", "check_subscripts"}
    assert events[-1] == "wait"
    for place, bad in ((0, 51), (49, -1), (17, 2**40)):
        with pytest.raises(IndexError, match=str(bad)):
            tuned_gpu.call(module.f, ROWS, np.where(np.arange(50) == place, bad, AT), PTR)


def test_an_early_check_keeps_its_conditions_and_ends_with_its_array(tuned_gpu):
    filtered, ragged = (
        load_statements(tuned_gpu, SIGNATURE, FIRST[case][0], force=["check_first"]) for case in ("filtered", "ragged")
    )
    assert tuned_gpu.call(filtered.f, ROWS, np.r_[AT[:-1], -7], PTR)[0] == ROWS[AT[:-1], 2].sum()
    assert tuned_gpu.call(ragged.f, ROWS, np.r_[AT[:-1], 99], np.array([0, 1, 1, 2, 2]))[0].tolist() == [1, 0, 22, 0]
    with pytest.raises(IndexError, match="50"):
        tuned_gpu.call(ragged.f, ROWS, AT, np.array([0, 9, 9, 31, 2**62]))
    assert "check_first" in set(passes_of(filtered)) & set(passes_of(ragged))


@pytest.mark.parametrize(
    "statements",
    ["y[e] = x[at[e] + argmax[n](x[n, 0]) - 19, 0]", "y[n] = 0.0 where n in 0:N; for t in 0:2:;     y[at[t]] += 1"],
)
def test_a_check_that_needs_other_work_stays_in_its_place(tuned_gpu, statements):
    module = load_statements(tuned_gpu, SIGNATURE, *statements.split("; "), force=["check_first"])
    with pytest.raises(IndexError, match="20"):
        tuned_gpu.call(module.f, ROWS, np.r_[0, 20, AT[2:]], PTR)
    assert "check_first" not in passes_of(module)


def test_a_gradient_does_not_wait_again(gpu):
    module = load_statements(gpu, SIGNATURE, FIRST["gather"][0])
    events = events_of(module)
    _, gradients = gpu.pull(module.f, (ROWS, AT, PTR), [np.ones(50)])
    assert_close(gradients["x"], np.bincount(AT)[:, None] * np.ones(3))
    assert events.count("wait") == 1


def test_a_subscript_that_only_a_slope_reads_is_reported(device):
    spec = """
def scaled(u, slope) = u deriv slope, 0
kernel f(x: real[N], w: real[K], at: int[N]) -> y:
    y[n] = scaled(x[n], w[at[n]])
"""
    module, arguments = device.prepare(fresh_module(spec)), (np.ones(3), np.ones(2), np.array([0, 5, 1]))
    with pytest.raises(IndexError, match="5"):
        device.pull(module.f, arguments, [np.ones(3)])


def test_a_tangent_reports_its_own_bad_subscripts(device):
    module, arguments = load_statements(device, SIGNATURE, FIRST["gather"][0]), device.put((ROWS, AT + 1, PTR))
    with pytest.raises(IndexError, match="20"):
        module.f.jvp(arguments, (arguments[0], None, None))
