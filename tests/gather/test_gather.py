"""Scatters become gathers with the same values and about the same cost."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.interpreted import (
    SIZES,
    arguments_for,
    assert_well_formed,
    check_derivatives,
    extended,
    kernel_of,
    operations,
    updates,
)
from tkc.gather.rewrite import gather
from tkc.ir import interpreter, walk
from tkc.ir.interpreter import evaluate_size, run_kernel
from tkc.ir.nodes import Reduce, Select
from tkc.pipeline import adjoint

X, XW = "(x: real[N]) -> y:; ", "(x: real[N], w: real[K]) -> y:; "
IMAGE = "(x: real[H, W], k: real[P, Q]) -> y:; "
STRIDED = "(x: real[N], w: real[K], S: int, T: int) -> y:; "
GUARDS = ("pad", "wrap", "clamp", "reflect")

WIDE_STENCIL = " + ".join(f"x[i + {shift}]" for shift in range(1, 20))

READS = [
    X + "y[i] = x[i + 1] - x[i]",
    X + "y[i] = x[2 * i]",
    X + "y[i] = x[N - 1 - i] * x[i]",
    X + "y[i] = x[N - 1 - 3 * i]",
    X + "y[i] = x[i] * x[0]",
    X + "y[i] = x[i] - (x[i - 1] if i > 0 else 0)",
    X + "y[i] = x[i // 3] where i in 0:3 * N",
    X + "y[i] = x[2 * i // 3] where i in 0:N",
    X + "y[i] = x[i % N] where i in 0:2 * N + 1",
    X + "y[i] = x[pad(i % 3 + 1)] where i in 0:N",
    X + "y[i] = x[wrap(3 * i - 1)] where i in 0:N",
    X + "y[i] = x[min(i + 2, N - 1)] where i in 0:N",
    X + "y[i] = sum[j in 0:i + 1](x[j]**2) where i in 0:N",
    X + "y[i] = sum[j in i:N](x[j] * x[i])",
    X + "y[i] = sum[j in max(0, i - 2):min(N, i + 2)](x[j] * x[i])",
    X + "y[i] = sum[j in 0:i + 1](x[i - j] * x[j]) where i in 0:N",
    X + "y[i] = sum[j in i // 2 * 2:min(N, i // 2 * 2 + 2)](x[j] * x[i])",
    X + "y[i] = sum[j in 0:N](x[abs(i - j)] * x[j]) where i in 0:N",
    "(x: real[N, N]) -> y:; y = sum[i](x[i, i]**2)",
    "(x: real[N, N]) -> y:; y[i] = x[i, N - 1 - i] * x[0, i]",
    "(x: real[N, M]) -> y:; y[i] = x[i // M, i % M] where i in 0:N * M",
    "(x: real[N, M]) -> y:; y[i] = x[pad(i // 2), pad(i + 1)] where i in 0:N",
    "(x: real[N * K], w: real[N, K]) -> y:; y[i] = sum[k](x[K * i + k] * w[i, k])",
    "(x: real[N * K], w: real[N, K]) -> y:; y[i] = w[i, 0] * sum[p in K * i:K * i + K](x[p])",
    XW + "y[i] = sum[k](x[i + k] * w[k])",
    XW + "y[i] = sum[k](x[2 * i + k] * w[k])",
    XW + "y[i] = sum[k](x[i + 2 * k] * w[k])",
    XW + "y[i] = sum[k](x[3 * i + 2 * k] * w[k])",
    XW + "y[i] = sum[k](x[pad(2 * i - k)] * w[k]) where i in 0:N",
    XW + "y[i] = sum[k](x[pad(i // 2 + k)] * w[k]) where i in 0:2 * N",
    XW + "y[i] = max[k in 0:K](x[2 * i + k] - k / 4) where i in 0:(N - K) // 2 + 1",
    IMAGE + "y[h, w] = max[p in 0:P, q in 0:Q](x[2 * h + p, w + q]**2)",
    XW + "y[i] = tanh(sum[k](x[i + k] * w[k]))",
    XW + "y[i] = tanh(sum[k](x[i + k - 1] * w[k])) if i % 3 > 0 else 0 where i in 1:N - K",
    X + "y[i] = sin(" + " + ".join(f"x[pad(i + {n})]" for n in range(7)) + ") if i > 0 else 0 where i in 0:N",
    X + "y[i] = x[i - i] * x[i]",
    *(X + f"y[i] = x[{guard}(i - 2)] where i in 0:N + 4" for guard in GUARDS),
    *(X + f"y[i] = x[{guard}(i - 2 * N)] where i in 0:5 * N" for guard in GUARDS),
    *(XW + f"y[i] = sum[k](x[{guard}(2 * i + k - K // 2)] * w[k]) where i in 0:N" for guard in GUARDS),
    *(IMAGE + f"y[h, w] = x[{guard}(h + 1), {guard}(w - 1)] * x[h, w]" for guard in GUARDS),
    *(
        IMAGE + f"y[h, w] = sum[p, q](x[{guard}(h + p - 1), {guard}(w - q)] * k[p, q]) where h in 0:H, w in 0:W"
        for guard in GUARDS
    ),
]
WRITES = [
    XW + "y: real[N + K - 1]; y[i + k] += x[i] * w[k]",
    XW + "y: real[N + K - 1] = 2; y[k + i] -= w[k] * x[i]",
    XW + "y: real[2 * N + K]; y[2 * i + k] += x[i] * w[k]",
    XW + "y: real[N + K - 1] = -inf; y[i + k] max= x[i] * w[k]",
    XW + "y[i] = x[i]; y[pad(i + k - 1)] min= x[i] * w[k] where i in 0:N",
    X + "y: real[N, N]; y[i, i] += x[i]; y[0, i] += 2 * x[i]",
    X + "t[i] = x[i]; u[i] = 2 * t[i]; t[N - 1 - i] += x[i]; y[i] = t[i] * u[i]",
    *(XW + f"y: real[N]; y[{guard}(i + k - 1)] += x[i] * w[k]" for guard in GUARDS),
    *(XW + f"y: real[N] = -inf; y[{guard}(i - k)] max= x[i] * w[k]" for guard in GUARDS),
]


@pytest.mark.parametrize("source", READS)
def test_reads_without_data_have_gathered_adjoints(source):
    kernel = kernel_of(source)
    assert not updates(adjoint(kernel))
    for size in (1, 2, 7):
        check_derivatives(kernel, arguments_for(kernel, N=size, H=size), order=2 if size == 7 else 1)


@pytest.mark.parametrize("source", WRITES)
def test_updates_without_data_become_definitions(source):
    kernel = kernel_of(source)
    gathered = gather(kernel)
    assert_well_formed(gathered)
    assert not updates(gathered) and gather(gathered) == gathered
    for sizes in ({"N": 1}, {"N": 6}, {"N": 2, "K": 7}, {"K": 0}):
        arguments = arguments_for(kernel, **sizes)
        np.testing.assert_allclose(run_kernel(gathered, arguments)[0], run_kernel(kernel, arguments)[0], atol=1e-12)


@pytest.mark.parametrize(
    "subscript",
    [*(f"{guard}(S * i + T * k + 2)" for guard in GUARDS), "pad(S * i + k)", "pad(4 - S * i - k)", "pad(i // S + k)"]
    + ["pad(i % S + T)"],
)
def test_strides_of_any_sign(subscript):
    kernel = kernel_of(STRIDED + f"y[i] = sum[k](x[{subscript}] * w[k]) where i in 0:N")
    scatters = updates(adjoint(kernel))
    assert len(scatters) == (not subscript.startswith("pad") or "//" in subscript)
    for stride, dilation in ((1, 1), (2, 3), (4, -1), (0, 1), (-2, 0), (0, 0)):
        assert not any(evaluate_size(one.loops[0].stop, SIZES | {"S": stride, "T": dilation}) for one in scatters)
        check_derivatives(kernel, arguments_for(kernel, S=stride, T=dilation))


def reflected(position, extent):
    return min(position % (2 * extent - 2), -position % (2 * extent - 2))


LONG_STRIDES = {
    "wrap(S * i)": lambda i, k, s, n: s * i % n,
    "(S * i + k) % N": lambda i, k, s, n: (s * i + k) % n,
    "wrap(S * (i % 3) - k)": lambda i, k, s, n: (s * (i % 3) - k) % n,
    "wrap(2 * S * wrap(S * i, K) + k)": lambda i, k, s, n: (2 * s * (s * i % 3) + k) % n,
    "wrap(i * 50 * 50 * 50 * 50 * 50 * 50 + k)": lambda i, k, s, n: (i * 50**6 + k) % n,
    "reflect(S * i + k)": lambda i, k, s, n: reflected(s * i + k, n),
    "clamp(i + S * k)": lambda i, k, s, n: min(max(i + s * k, 0), n - 1),
}


@pytest.mark.parametrize("subscript", LONG_STRIDES)
def test_a_long_stride_costs_no_more_than_a_short_one(subscript, backend):
    """A gather over the span of the longest would never end."""
    ops = backend.load(f"""
kernel read(x: real[N], w: real[M, K], S: int) -> y:
    y = sum[i, k](x[{subscript}] * w[i, k])
kernel write(w: real[M, K], S: int, N: int) -> y:
    y: real[N]
    y[{subscript}] += w[i, k] where i in 0:M, k in 0:K if N > 0
""")
    x, w = np.arange(7.0), np.random.default_rng(0).random((5, 3))
    for stride in (0, 3, -64, 65, 193, -321, 10**7 + 1, -(10**8)) + (10**14 + 1,) * (subscript.count("S") == 1):
        expected = np.zeros(7)
        for i, k in np.ndindex(w.shape):
            expected[LONG_STRIDES[subscript](i, k, stride, 7)] += w[i, k]
        np.testing.assert_allclose(backend.pull(ops.read, (x, w, stride), (1.0,))[1]["x"], expected)
        np.testing.assert_allclose(backend.call(ops.write, w, stride, 7)[0], expected)


FOLDS = {"wrap": lambda e, n: e % n, "clamp": lambda e, n: min(max(e, 0), n - 1), "reflect": reflected}


@pytest.mark.parametrize("guard", FOLDS)
def test_a_guard_with_an_extent_below_one_gives_zero(guard, backend):
    ops = backend.load(f"""
kernel given(x: real[N], w: real[M], S: int) -> y:
    y = sum[i](x[{guard}(i - 3, S) + 2] * w[i])
kernel literal(x: real[N], w: real[M]) -> y:
    y = sum[i](x[{guard}(i - 3, -2) + 2] * w[i])
kernel sized(x: real[N], w: real[M], z: real[K]) -> y:
    y = sum[i](x[{guard}(i - 3, K) + 2] * w[i])
""")
    x, w = np.arange(7.0), np.random.default_rng(0).random(11)
    calls = [(ops.given, (extent,), extent) for extent in (-(2**63), -2, 0, 1, 2, 4)]
    calls += [(ops.literal, (), -2), (ops.sized, (np.zeros(0),), 0), (ops.sized, (np.zeros(3),), 3)]
    for kernel, rest, extent in calls:
        expected = np.zeros(7)
        for i, weight in enumerate(w):
            expected[2 + (FOLDS[guard](i - 3, extent) if extent > 1 else 0)] += weight
        np.testing.assert_allclose(backend.call(kernel, x, w, *rest)[0], expected @ x)
        np.testing.assert_allclose(backend.pull(kernel, (x, w, *rest), (1.0,))[1]["x"], expected)


@pytest.mark.parametrize(
    "subscript",
    ["(i + S) % 7", "(i - S) % 7", "(i + 7 * S) % 7", "(i + S * S * S * S) % 7", "(S * i) % 7", "(i + S) // 2 % 7"]
    + [
        "min(max(S * i, 0), 6)",
        "min(max(i + S, 0), 6)",
        "max(min(i, S), 0)",
        "max(i // S, 0)",
        "abs((i - 3) // S)",
        "i // 2**62",
    ],
)
def test_the_gradient_follows_the_reads_for_any_int_argument(subscript, cpu):
    ops = cpu.load(f"kernel f(x: real[7], S: int) -> y:\n    y[i] = x[{subscript}] where i in 0:7")
    x, weights, names = np.arange(7.0), 2.0 ** np.arange(7), {"i": np.arange(7), "min": np.minimum, "max": np.maximum}
    for scalar in (3, -2, 100, 2**20 + 1, 2**62 + 1, 2**63 - 2, 2**63 - 1, 1 - 2**63):
        positions = eval(subscript, names | {"S": np.array([scalar])})  # NumPy's integers wrap in the same way
        (y,), gradients = cpu.pull(ops.f, (x, scalar), (weights,))
        np.testing.assert_array_equal(y, x[positions])
        np.testing.assert_array_equal(gradients["x"], np.bincount(positions, weights, 7))


@pytest.mark.parametrize("width", [0, 2, 2**40, 2**63 - 1])
def test_a_window_of_any_width(width, backend):
    ops = backend.load("kernel f(x: real[N], W: int) -> y:\n y[i] = sum[j in max(0, i - W):i + 1](x[j]) where i in 0:N")
    weights = 2.0 ** np.arange(7)
    _, gradients = backend.pull(ops.f, (np.ones(7), width), (weights,))
    np.testing.assert_array_equal(gradients["x"], [weights[j:][: min(width, 7) + 1].sum() for j in range(7)])


def test_a_stride_that_its_window_fills_needs_no_scatter():
    assert not updates(adjoint(kernel_of(XW + "y[i] = sum[k](x[wrap(K * i + k)] * w[k]) where i in 0:N")))


@pytest.mark.parametrize(
    "subscript", ["pad(i - abs(S))", "pad(S * i - S * k)", "pad(S * i + k + T)", "wrap(i + k + S)"]
)
@pytest.mark.parametrize("extreme", [2**63 - 1, 2**62, -(2**63)])
def test_extreme_strides_read_nothing_stray(subscript, extreme):
    """The interpreter asserts that each unchecked read is in range, even if the call is not refused."""
    backward = adjoint(kernel_of(STRIDED + f"y[i] = sum[k](x[{subscript}] * w[k]) where i in 0:N"))
    backward = replace(backward, requirements=())
    assert all(np.isfinite(one).all() for one in run_kernel(backward, arguments_for(backward, S=extreme, T=extreme)))


def steps(kernel, arguments, monkeypatch):
    """The loop steps that are tried, whether or not their conditions hold."""
    counts, points = Counter(), interpreter._Evaluator._points

    def counting(self, loops, scope):
        counts["steps"] += not loops
        return points(self, loops, scope)

    with monkeypatch.context() as patch:
        patch.setattr(interpreter._Evaluator, "_points", counting)
        results = run_kernel(kernel, arguments)
    return counts["steps"] + sum(result.size for result in results)


@pytest.mark.parametrize(
    "source",
    [
        *READS,
        XW + "y[k] = sum[i](x[i + k]**2) * w[k]",
        X + "y[i] = sum[k in 0:16](x[16 * i + k])",
        XW + "y: real[N + K - 1]; y[k + i] += w[k] * x[i]",
    ],
)
def test_gathering_tries_few_more_steps_than_the_value(source, monkeypatch):
    kernel = kernel_of(source)
    backward, arguments = adjoint(kernel), arguments_for(kernel, N=96 if "0:N](" not in source else 32, H=32, W=24)
    seeds = [np.ones_like(result) for result in run_kernel(kernel, arguments)]
    allowed = 8 * (steps(kernel, arguments, monkeypatch) + sum(np.size(one) for one in arguments.values()))
    assert steps(backward, extended(backward, arguments, seeds), monkeypatch) <= allowed
    assert steps(gather(kernel), arguments, monkeypatch) <= allowed


@pytest.mark.parametrize(
    "formula", ["relu(sum[k](x[i + k] * w[k]))", "max[k in 0:K](x[i + k])", f"exp({WIDE_STENCIL})"]
)
def test_overlapping_windows_share_what_is_costly(formula):
    kernel = kernel_of(XW + f"y[i] = {formula}")
    backward, arguments = adjoint(kernel), arguments_for(kernel, N=64, K=24)
    seeded = extended(backward, arguments, run_kernel(kernel, arguments))
    assert operations(backward, seeded) <= 6 * operations(kernel, arguments)


def test_pooling_stores_its_winners_and_no_more():
    *stored, last = adjoint(kernel_of(IMAGE + "y[h, w] = max[p in 0:2, q in 0:2](x[2 * h + p, 2 * w + q])")).statements[
        :-1
    ]
    assert [len(statement.indices) for statement in stored] == [2, 2]
    assert not any(isinstance(node, Reduce) for node in walk.nodes(last.value))


def test_plain_subscripts_leave_one_sum_without_conditions():
    kernel = kernel_of("(a: real[M, K], b: real[K, N]) -> c:; c[i, j] := a[i, k] * b[k, j]")
    for statement, names in zip(adjoint(kernel).statements, ("ikj", "kji"), strict=True):
        assert isinstance(statement.value, Reduce) and statement.value.body.op == "mul"
        assert "".join(one.name for one in (*statement.indices, statement.value.loops[0].index)) == names
        assert not any(isinstance(node, Select) for node in walk.nodes(statement.value))
    arguments = arguments_for(kernel)
    seeded = extended(adjoint(kernel), arguments, run_kernel(kernel, arguments))
    assert operations(adjoint(kernel), seeded) == 2 * operations(kernel, arguments)


def test_a_subscript_that_may_be_out_of_range_still_raises():
    kernel = gather(kernel_of(X + "y: real[2]; y[i // 2] += x[i]"))
    np.testing.assert_array_equal(run_kernel(kernel, {"x": np.ones(3)})[0], [2, 1])
    with pytest.raises(IndexError):
        run_kernel(kernel, {"x": np.ones(5)})


@pytest.mark.parametrize(
    "source",
    [
        "(x: real[N], at: int[M]) -> y:; y[i] = x[at[i]]",
        "(x: real[E], at: int[N + 1]) -> y:; y[i] = sum[p in at[i]:at[i + 1]](x[p]) where i in 0:N",
    ],
)
def test_what_depends_on_data_stays_a_checked_scatter(source):
    (scatter,) = updates(adjoint(kernel_of(source)))
    assert scatter.checked
