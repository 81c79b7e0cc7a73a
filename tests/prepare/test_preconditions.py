"""Each rewrite that `tkc compile` makes, where its precondition only just fails, against values worked out by hand."""

import numpy as np
import pytest

from tests.devices import assert_close

INF, NAN = np.inf, np.nan
ROWS = "x: real[N, M], w: real[M], c: bool[N]"
UNUSED_ROW = np.array([[1.0, 2], [INF, INF]]), np.ones(2), np.array([True, False])
PRODUCTS = np.full(3, 123456789, np.float32), 0.3

# The signature, the statements, the arguments, and the result.
VALUES = {
    "product_with_zero": ("x: real[N]", "y[i] = x[i] * 0", [[INF, 1]], [NAN, 0]),
    "difference_with_itself": ("x: real[N]", "y[i] = x[i] - x[i]", [[INF, 1]], [NAN, 0]),
    "sum_with_zero": ("x: real[N]", "y[i] = 1 / (x[i] + 0)", [[-0.0]], [INF]),
    "literals_apart": ("x: real[N]", "y[i] = x[i] * 1e200 * 1e200", [[1e-300]], [1e100]),
    "complex_literals": ("x: real[N]", "y[i] = imag((inf + 1j) * 2) + x[i]", [[1.0]], [3]),
    "mean_of_a_triangle": (
        "x: real[N]",
        "y[i] = mean[j in 0:i + 1, k in 0:j](x[k]) where i in 0:N",
        [[1.0, 4, 9]],
        [NAN, 1, 2],
    ),
    "mean_of_two_empty_ranges": ("x: real[N]", "y = mean[j in 3:N, k in 3:N](x[j] * x[k])", [[1.0]], NAN),
    "negated_peak": ("x: real[N], s: real", "m = max[i](x[i] * s); y[i] = -m + x[i] * s", PRODUCTS, [0, 0, 0]),
    "inlined_product": (
        "x: real[N], s: real",
        "t[i] = x[i] * s; m = max[i](t[i]); y[i] = t[i] + -m",
        PRODUCTS,
        [0, 0, 0],
    ),
    "inlined_rounding": ("x: real[N]", "t[i] = f32(x[i]); y[i] = t[i] - x[i]", [[1 + 2.0**-30]], [-(2.0**-30)]),
    "inlined_large_rounding": (
        "x: real[N]",
        "t[i, j] = f32(x[i] + x[j]); y[i] = sum[j](t[i, j] - 2)",
        [[1 + 2.0**-30]],
        [0],
    ),
    "hoisted_from_a_guard": (
        "x: real[N, M], at: int[K]",
        "y[k, j] = sum[m](x[at[k], m]) * x[0, j] if at[k] < N else 0",
        [[[1.0, 2]], [0, 10**9]],
        [[3, 6], [0, 0]],
    ),
    "alike_but_for_a_bound": (
        "x: real[N]",
        "y[i] = x[i] + sum[j in 0:N](x[j]) - sum[j in 1:N](x[j])",
        [[1.0, 2]],
        [2, 3],
    ),
    "alike_but_transposed": (
        "x: real[N, N]",
        "y[i] = sum[j](x[i, j]) - sum[j](x[j, i])",
        [[[1.0, 2], [5, 7]]],
        [-3, 3],
    ),
    "read_at_another_entry": (
        "x: real[N, M]",
        "t[i] = sum[j](x[i, j]); y[i] = t[N - 1 - i] - sum[j](x[i, j])",
        [[[1.0, 2], [5, 7]]],
        [9, -9],
    ),
    "gathered_gap": ("x: real[N]", "y: real[2 * N]; y[2 * i] += x[i]", [[INF, NAN]], [INF, 0, NAN, 0]),
    "gathered_peak": (
        "x: real[N]",
        "y: real[2] = -inf; y[clamp(i - 1)] max= x[i]",
        [[NAN, 1, 2, -INF]],
        [NAN, 2],
    ),
    "idle_loop_without_steps": (
        "x: real[N], at: int[N], K: int",
        "y: real[2]; y[at[i]] += x[i] where k in 0:K",
        [[INF], [7], 0],
        [0, 0],
    ),
    "logsumexp_of_nothing": (
        "x: real[N]",
        "z = logsumexp[j if x[j] > 5](x[j]); y[i] = x[i] - z + 1",
        [[1.0, -INF]],
        [INF, NAN],
    ),
    "logsumexp_beside_a_small_term": (
        "x: real[N], w: real[N]",
        "z = logsumexp[j](x[j]); y[i] = x[i] - z + w[i]",
        [[1e300], [1e-300]],
        [1e-300],
    ),
    "logsumexp_times_a_huge_literal": (
        "x: real[N]",
        "y = logsumexp[j](x[j]) * 1e308 + x[0]",
        [np.full(20, -3.0)],
        (np.log(20) - 3) * 1e308,
    ),
    "logsumexp_as_an_infinite_term": (
        "x: real[N]",
        "z = logsumexp[j](x[j]); y = logsumexp[i in 0:N](i - z)",
        [[-INF, -INF]],
        INF,
    ),
}

# The statements of a kernel of `ROWS`, whose second row must add nothing to the gradient by `w`.
UNUSED = {
    "untaken": "y[i] = sum[j](x[i, j] * w[j]) if c[i] else 0",
    "filtered": "y = sum[i if c[i]](sum[j](x[i, j] * w[j]))",
    "losing": "y = min[i](sum[j](x[i, j] * w[j]))",
    "skipped": "y: real[N]; y[i] += sum[j](x[i, j] * w[j]) where i in 0:N if c[i]",
    "by_position": "y = sum[i](sum[j](x[i, j] * w[j]) if i == 0 else 0)",
}


def kernel(name, signature, body):
    return f"kernel {name}({signature}) -> y:\n    " + body.replace("; ", "\n    ") + "\n"


@pytest.mark.parametrize("name", VALUES)
def test_values(cpu, name):
    ops = cpu.load("".join(kernel(name, *case[:2]) for name, case in VALUES.items()), order=0)
    _, _, arguments, expected = VALUES[name]
    assert_close(getattr(ops, name)(*arguments), np.array(expected), rtol=1e-12)


@pytest.mark.parametrize("name", UNUSED)
def test_a_hoisted_sum_that_is_not_used_adds_nothing(cpu, name):
    ops = cpu.load("".join(kernel(name, ROWS, body) for name, body in UNUSED.items()))
    assert getattr(ops, name).grad(*UNUSED_ROW, wrt="w").w.tolist() == [1, 2]
