"""Each run-time rewrite where its precondition only just fails: the result is that of the formula as written."""

import numpy as np
import pytest

from tests.devices import assert_close

# Each term is written in the order in which it stays in range. NumPy evaluates the same text.
SCALED = {
    "divisor": "x / s",
    "squared_quotient": "(x / s)**2",
    "factor": "x * r",
    "squared_product": "(x * r)**2",
    "cubed_product": "(x * r)**3",
    "spelled_square": "x * r * x * r",
    "two_quotients": "(x / s) * (z / s)",
    "two_products": "(x * r) * (z * r)",
    "weighted": "x * w / s",
    "three_over_one": "x * w * u / s",
    "scalar": "x * c",
    "scalar_between": "x * c * w",
    "scalar_after_three": "x * w * u * c",
    "negated": "-(2 * (x / s))",
}
SHRUNK = {"constant": "x * 1e-30", "half": "x * w * 0.03125", "count": "x / 40", "three": "x * w * u * 1e-3"}
CANCELLING = {
    "sum_first": "-s + x * w",
    "sum_last": "x * w + (-s)",
    "two_products": "x * w + z * u",
    "three_products": "x * w + z * u + w * u",
}
READS = {"x": "x[i, j]", "z": "z[i, j]", "w": "w[j]", "u": "u[j]", "s": "s[i]", "r": "r[i]"}
SIGNATURE = "x: real[N, M], z: real[N, M], w: real[M], u: real[M], s: real[N], r: real[N], c: real"


def row_sums(name, terms, binder="j"):
    lines = [f"{key} = sum[{binder}]({''.join(READS.get(c, c) for c in term)})" for key, term in terms.items()]
    body = "".join(f"    {line.replace(' =', '[i] =', 1)}\n" for line in lines)
    return f"kernel {name}({SIGNATURE}) -> {', '.join(terms)}:\n{body}"


ROWS = "".join(
    [
        row_sums("scaled", SCALED),
        row_sums("filtered", SCALED, "j if j != 1"),
        row_sums("shrunk", SHRUNK),
        row_sums("cancelling", CANCELLING),
    ]
)

SPEC = """
kernel over(a: real[M, K], b: real[K, N], s: real[M]) -> y:
    y[i, j] = sum[k](a[i, k] * b[k, j] / s[i])
kernel swallowed(a: real[M, K], b: real[K, N], s: real[M]) -> y:
    y[i, j] = min(sum[k](a[i, k] * b[k, j] / s[i]), 1000)
kernel outer(u: real[M], v: real[N]) -> y:
    y = sum[i, j](u[i] * v[j])
kernel best_outer(u: real[B, C, M], v: real[B, C, N]) -> y:
    y[b] = min[c](sum[i, j](u[b, c, i] * v[b, c, j]))
kernel chain(a: real[M, K], b: real[K, L], c: real[L, N], s: real) -> y:
    y[i, j] = sum[k, l](a[i, k] * b[k, l] * c[l, j] / s)
kernel common(a: real[M, K], c: real[M, K], b: real[K, N]) -> y:
    y[i, j] = sum[k](a[i, k] * b[k, j]) + sum[k](c[i, k] * b[k, j])
kernel paired(a: real[M, K], c: real[M, K], b: real[K, N], d: real[K, N]) -> y:
    y[i, j] = sum[k](a[i, k] * b[k, j] + c[i, k] * d[k, j])
kernel product(a: complex[M, K], b: complex[K, N]) -> y:
    y[i, j] := a[i, k] * b[k, j]
kernel norm(x: real[N, M]) -> y:
    s[i] = max[j](abs(x[i, j]))
    y[i] = s[i] * sqrt(sum[j]((x[i, j] / s[i])**2))
kernel branch(x: real[N, D], z: real[N]) -> y:
    y[i] = sum[d](sin(x[i, d] / z[i])) if z[i] != 0 else 0
kernel normalise(x: real[N, D]) -> y:
    z[i] = sum[d](x[i, d])
    p[i, d] = x[i, d] / z[i]
    y[i, d] = p[i, d] if z[i] != 0 else 0
kernel masks(q: real[N, D], k: real[N, D], v: real[N, E]) -> y, branch, narrower:
    p[i, j] = exp(sum[d](q[i, d] * k[j, d])) if j <= i else 0
    y[i, c] = sum[j if j <= i](p[i, j] * v[j, c])
    branch[i, c] = sum[j](p[i, j] * (v[j, c] - y[i, c]) if i - j < 4 else 0)
    narrower[i, c] = sum[j if i - j < 4](p[i, j] * v[j, c])
kernel causal(p: real[N, N], v: real[N, E]) -> y, top:
    y[i, c] = sum[j if j <= i](p[i, j] * v[j, c])
    top[i, c] = 1 if sum[j in 0:i + 1](p[i, j] * v[j, c]) > 0 else -1
kernel updated(x: real[N, D], w: real[N, E], at: int[N]) -> before, after:
    t[i, d] = x[i, d]
    before[d, e] = sum[i](sin(t[i, d]) * w[i, e])
    t[at[i], d] += before[d, 0]
    after[d, e] = sum[i](sin(t[i, d]) * w[i, e])
kernel waiting(x: real[N, M], z: real[N, M]) -> y:
    m[i] = sum[j](z[i, j])
    y[i] = sum[j](mulz(m[i], x[i, j]))
kernel bilinear(a: real[M, K], b: real[K, N]) -> y:
    y[i, j] := a[i, k] * b[k, j]
kernel scanned_ranks(x: real[T, N]) -> h:
    h: real[T, N]
    h[t, i] = x[t, i] + min[j](h[pad(t - 1), j], rank=1) scan t
kernel ranks(x: real[B, N], K: int) -> low, high, at:
    low[b, k] = min[n](x[b, n], rank=k) where k in 0:K
    high[b] = max[n if n != 1](x[b, n], rank=2)
    at[b, k] = argmin[n](x[b, n], rank=k) where k in 0:K
kernel ragged_ranks(x: real[N], ptr: int[R + 1]) -> y:
    y[r] = min[p in ptr[r]:ptr[r + 1]](x[p], rank=1)
"""


NEAR_MISSES = """
kernel joined(x: real[N, M]) -> y:
    y = sum[i, j](x[i, j]**2)
kernel copied(x: real[N, N]) -> y:
    t[i, j] = sum[k](x[i, k] * sin(x[k, j]))
    y[i, j] = t[j, i]
kernel phased(x: real[N]) -> halves, blocks:
    halves[h] = x[h // 2] * (3 * h % 2) + x[(h + h // 2) // 3] where h in 0:N
    blocks[h] = x[h // 7] * (h % 7) where h in 0:N
kernel gaps(x: real[N], k: real[P]) -> y:
    y[h] = sum[p if h > p](x[pad(h + 4 * p - 1)] * k[p]) where h in 0:4
kernel twins(u: real[N], v: real[M]) -> y:
    y[i] = sum[j]((u[i] - u[j])**2) + sum[k]((u[i] - v[k]) * (v[k] - u[i]))
kernel winner(x: real[N]) -> at:
    at = argmin[j](x[j])
"""


def single(*arrays):
    return [np.asarray(array, np.float32) for array in arrays]


def near_one(*shape):
    return np.random.default_rng(shape).uniform(0.5, 1, shape)


def check_rows(backend, name, terms, arrays, c=1.0, kept=slice(None)):
    found = backend.call(getattr(backend.load(ROWS, order=0), name), *arrays.values(), c)
    values = {key: array[:, None] if key in "sr" else array for key, array in arrays.items()} | {"c": np.float32(c)}
    for (key, term), total in zip(terms.items(), found, strict=True):
        with np.errstate(all="ignore"):
            each = eval(term, values.copy()).astype(float)[:, kept]
            wanted = each.sum(1)
            is_in_range = np.abs(each).sum(1) < 3e38
        error = np.abs(total - wanted)[is_in_range]
        assert is_in_range.any() and (error <= 1e-5 * np.abs(each).sum(1)[is_in_range] + 1e-38).all(), key


def scaled_rows(columns):
    s = np.array([1e37, 3e38, 1e25, 1, 1e-22, 1e-25, 1e-37, 1e-41])
    x, z, w, u = near_one(8, columns), near_one(8, columns)[::-1], near_one(columns), near_one(columns)[::-1]
    return dict(zip("xzwusr", single(x * s[:, None], z * s[:, None], w, u, s, np.minimum(1 / s, 1e38)), strict=True))


def test_scales_stay_inside_their_sums(tuned):
    check_rows(tuned, "scaled", SCALED, scaled_rows(80), c=1e-10)
    check_rows(tuned, "shrunk", SHRUNK, scaled_rows(80))


def test_scales_stay_inside_filtered_sums(tuned):
    check_rows(tuned, "filtered", SCALED, scaled_rows(80), c=1e-10, kept=np.arange(80) != 1)


def test_terms_that_cancel_are_not_taken_apart(backend):
    x, ones = 1e4 + 0.01 * near_one(5, 50), np.ones(50)
    arrays = single(x, np.full_like(x, 1e4), ones, -ones, np.full(5, 1e4), np.ones(5))
    check_rows(backend, "cancelling", CANCELLING, dict(zip("xzwusr", arrays, strict=True)))


def test_opposite_overflows_of_the_parts_of_a_term_do_not_meet(tuned):
    x, ones = np.full((5, 50), 3e38), np.ones(50)
    arrays = single(x, x, ones, -ones, x[:, 0], x[:, 0])
    check_rows(tuned, "cancelling", CANCELLING, dict(zip("xzwusr", arrays, strict=True)))


def check_divided_product(device, m, k, n):
    module = device.load(SPEC)
    for size in 1, 1e38:
        a, b, s = single(size * near_one(m, k), near_one(k, n), np.full(m, size))
        wanted = a.astype(float) @ b / s[:, None]
        assert_close(device.call(module.over, a, b, s)[0], wanted, rtol=1e-5)
        assert_close(device.call(module.swallowed, a, b, s)[0], wanted, rtol=1e-5)


def test_a_divided_matrix_product_does_not_overflow(tuned):
    check_divided_product(tuned, 6, 20, 5)


def test_a_sum_over_pairs_does_not_overflow_in_one_factor(tuned):
    module = tuned.load(SPEC)
    for size in 1, 1e38:
        u, v = single(size * near_one(2, 3, 20), near_one(2, 3, 30) / size)
        wanted = u.sum(2, dtype=float) * v.sum(2, dtype=float)
        assert_close(tuned.call(module.outer, u[0, 0], v[0, 0])[0], np.array(wanted[0, 0]), rtol=1e-5)
        assert_close(tuned.call(module.best_outer, u, v)[0], wanted.min(1), rtol=1e-5)


def test_a_chain_keeps_its_divisor_inside(tuned):
    a, b, c = single(1e19 * near_one(6, 20), near_one(20, 9), 1e19 * near_one(9, 5))
    assert_close(tuned.call(tuned.load(SPEC).chain, a, b, c, 1e10)[0], a.astype(float) @ b @ c / 1e10, rtol=1e-5)


def test_factors_of_one_matrix_are_not_added_first(tuned):
    a, b = single(np.full((6, 20), 3e38), 1e-10 * near_one(20, 5))
    assert_close(tuned.call(tuned.load(SPEC).common, a, a, b)[0], 2 * a.astype(float) @ b, rtol=1e-5)


def check_paired_products(device, m, k, n):
    a, c, b = single(1e4 + 0.01 * near_one(m, k), np.full((m, k), -1e4), np.ones((k, n)))
    assert_close(device.call(device.load(SPEC).paired, a, c, b, b)[0], (a + c).astype(float) @ b, rtol=1e-5)


def test_two_products_in_a_term_are_not_two_matrix_products(tuned):
    check_paired_products(tuned, 6, 20, 5)


def check_infinite_complex_product(device, m, k, n):
    a, b = np.ones((m, k), np.complex64), np.full((k, n), 1 + 2j, np.complex64)
    a[1, 2] = np.inf
    wanted = np.full((m, n), k * (1 + 2j))
    wanted[1] = complex(np.inf, np.inf)
    (found,) = device.call(device.load(SPEC).product, a, b)
    assert_close(found.real, wanted.real)
    assert_close(found.imag, wanted.imag)


def test_a_complex_product_keeps_its_infinities(tuned):
    check_infinite_complex_product(tuned, 6, 4, 8)


def check_scaled_norm(device, columns):
    (x,) = single(near_one(4, columns) * np.array([[1e25], [1], [1e-22], [1e-25]]))
    (value,), gradients = device.pull(device.load(SPEC).norm, [x], single(np.ones(4)))
    wanted = np.linalg.norm(x.astype(float), axis=1)
    assert_close(value, wanted, rtol=1e-5)
    assert_close(gradients["x"], x / wanted[:, None], atol=1e-5 * columns**0.5)


def test_a_scaled_norm_and_its_gradient(backend):
    check_scaled_norm(backend, 20)


def check_guarded_divisions(device, rows, columns):
    module, x, z = device.load(SPEC), near_one(rows, columns), np.ones(rows)
    z[1] = 0
    gradients = device.pull(module.branch, [x, z], [np.ones(rows)])[1]
    assert_close(gradients["z"], -(np.cos(x) * x).sum(1) * z, rtol=1e-12)
    x[1] = 0
    assert_close(device.pull(module.normalise, [x], [np.ones_like(x)])[1]["x"], np.zeros_like(x), atol=1e-12)


def test_a_division_in_an_untaken_branch_has_no_gradient(backend):
    check_guarded_divisions(backend, 4, 20)


def check_masks(device, n, d, e):
    q, k, v = 0.3 * near_one(n, d), 0.3 * near_one(n, d)[::-1], near_one(n, e)
    i, j = np.ogrid[:n, :n]
    p = np.exp(q @ k.T) * (j <= i)
    y, near = p @ v, p * (i - j < 4)
    wanted = y, near @ v - near.sum(1)[:, None] * y, near @ v
    for found, right in zip(device.call(device.load(SPEC).masks, q, k, v), wanted, strict=True):
        assert_close(found, right, scaled=1e-12)


def test_a_shared_factor_answers_only_for_its_own_filter(tuned):
    check_masks(tuned, 20, 18, 19)


def test_filtered_terms_may_be_infinite(tuned):
    p, v = near_one(70, 70), near_one(70, 5)
    wanted = np.tril(p) @ v
    p[np.triu_indices(70, 1)], v[-1], wanted[-1] = np.nan, np.inf, np.inf
    y, top = tuned.call(tuned.load(SPEC).causal, p, v)
    assert_close(y, wanted, rtol=1e-12)
    assert (top == 1).all()


def test_a_stored_value_is_not_reused_after_its_array_is_updated(tuned):
    x, w = near_one(20, 3), near_one(20, 90)
    before, after = tuned.call(tuned.load(SPEC).updated, x, w, np.arange(20))
    assert_close(before, np.sin(x).T @ w, scaled=1e-12)
    assert_close(after, np.sin(x + before[:, 0]).T @ w, scaled=1e-12)


def test_a_factor_that_waits_for_another_sum_keeps_its_terms_in_range(tuned):
    for size in 1, 1e38:
        x, z = single(size * near_one(2, 70), 1e-10 * near_one(2, 70))
        wanted = z.sum(1, dtype=float) * x.sum(1, dtype=float)
        assert_close(tuned.call(tuned.load(SPEC).waiting, x, z)[0], wanted, rtol=1e-5)


def test_the_tangent_of_a_matrix_product(tuned):
    a, b, ta, tb = near_one(6, 20), near_one(20, 5), near_one(6, 20)[::-1], -near_one(20, 5)[::-1]
    _, tangent = tuned.load(SPEC).bilinear.jvp(*tuned.put([(a, b), (ta, tb)]))
    assert_close(tuned.get(tangent), ta @ b + a @ tb, atol=1e-12)


def test_rewrites_of_axes_that_just_do_not_apply(tuned):
    module, x, u = tuned.load(NEAR_MISSES, order=0), near_one(20, 21), near_one(22)
    square, h, p = x[:, :20], np.arange(22), np.arange(5)
    assert_close(tuned.call(module.joined, square)[0], np.array((square**2).sum()), rtol=1e-12)
    assert_close(tuned.call(module.copied, square)[0], (square @ np.sin(square)).T, rtol=1e-12)
    halves, blocks = tuned.call(module.phased, u)
    assert_close(halves, u[h // 2] * (h % 2) + u[(h + h // 2) // 3], rtol=1e-12)
    assert_close(blocks, u[h // 7] * (h % 7), rtol=1e-12)
    wanted = (u[h[:4, None] + 4 * p - 1] * (h[:4, None] > p)) @ u[:5]
    assert_close(tuned.call(module.gaps, u, u[:5])[0], wanted, rtol=1e-12)
    for v in u[::-1].copy(), x[0]:
        wanted = ((u[:, None] - u) ** 2).sum(1) - ((u[:, None] - v) ** 2).sum(1)
        assert_close(tuned.call(module.twins, u, v)[0], wanted, atol=1e-12)
    for best in 0, np.nan:  # in the two groups that overlap
        assert tuned.call(module.winner, np.array([1, 1, 1, 1, 1, best, best]))[0] == 5


def check_ranks(device, terms, count):
    x = near_one(3, terms)
    x[1, [3, terms - 1]] = x[2, 1] = np.nan
    order = np.argsort(x[0])
    cotangents = [np.ones((3, count)), np.zeros(3), None]
    (low, high, at), gradients = device.pull(device.load(SPEC).ranks, [x, count], cotangents)
    assert_close(low[0], np.append(np.sort(x[0]), np.inf)[:count])
    assert np.isnan(low[1:]).all()
    assert_close(high, np.sort(np.delete(x, 1, axis=1))[:, -3] * [1, np.nan, 1])
    assert_close(at[0], np.append(order, -1)[:count])
    assert (at[1:] == [[3], [1]]).all()
    wanted = np.zeros_like(x)
    wanted[0, order[:count]], wanted[1, 3], wanted[2, 1] = 1, count, count
    assert_close(gradients["x"], wanted)


def test_a_nan_is_the_extreme_at_every_rank(backend):
    check_ranks(backend, 6, 7)
    x, ptr = np.array([1, 2, np.nan, 5, 3, 4]), np.array([0, 3, 6])
    (y,), gradients = backend.pull(backend.load(SPEC).ragged_ranks, [x, ptr], [np.ones(2)])
    assert_close(y, np.array([np.nan, 4]))
    assert_close(gradients["x"], np.array([0, 0, 1, 0, 0, 1.0]))
    (h,) = backend.call(backend.load(SPEC).scanned_ranks, np.array([[3, 1, 2], [np.nan, 0, 1], [0, 0, 0]]))
    assert_close(h, np.array([[3, 1, 2], [np.nan, 2, 3], [np.nan] * 3]))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("check", "sizes"),
    [
        (check_divided_product, (600, 520, 530)),
        (check_paired_products, (300, 400, 200)),
        (check_infinite_complex_product, (300, 256, 280)),
        (check_scaled_norm, (5000,)),
        (check_guarded_divisions, (300, 200)),
        (check_masks, (301, 24, 40)),
        (check_ranks, (5000, 5)),
    ],
)
def test_at_real_sizes(device, check, sizes):
    check(device, *sizes)
