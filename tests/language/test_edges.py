"""Values and derivatives at the edges: empty reductions, ties, NaN, kinks, zeros, integers, and long sums."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal

from tests.devices import assert_close, load_statements
from tests.tables import Case, case_name, check_case, integers

X, XY, ROWS = "(x: real[N])", "(x: real[N], y: real[N])", "(x: real[M, N])"
LOWEST, HIGHEST = -(2**63), 2**63 - 1
ALL = "s = sum[{0}]({1}); p = prod[{0}]({1}); lo = min[{0}]({1}); hi = max[{0}]({1}); l = logsumexp[{0}]({1}); "
ALL += "m = mean[{0}]({1}); a = argmin[{0}]({1}); b = argmax[{0}]({1})"
EVERY = X + " -> s, p, lo, hi, l, m, a, b:; "
IDENTITIES = [0, 1, inf, -inf, -inf, nan, -1, -1]


def spikes(size, **at):
    """Zeros but for the named positions: long enough to span lanes, tails and blocks."""
    return [at.get(f"_{position}", 0) for position in range(size)]


# fmt: off
CASES = [
    # Empty reductions
    Case("empty_axis", EVERY + ALL.format("i", "x[i]"), [[]], IDENTITIES, {"x": []}),
    Case("empty_range", EVERY + ALL.format("i in 2:1", "x[i]"), [[1, 2, 3]], IDENTITIES, {"x": [0, 0, 0]}),
    Case("empty_filter", EVERY + ALL.format("i if x[i] > 9", "x[i]"), [[1, 2]], IDENTITIES, {"x": [0, 0]}),
    Case("empty_integers", "(n: int[N]) -> lo, hi:; lo = min[i](n[i]); hi = max[i](n[i])",
         [integers()], [HIGHEST, LOWEST]),
    Case("past_the_last_rank", X + " -> y, at:; y[k] = max[i](x[i], rank=k) where k in 0:3; "
         "at[k] = argmax[i](x[i], rank=k) where k in 0:3", [[1, 2]], [[2, 1, -inf], [1, 0, -1]], {"x": [1, 1]}),
    Case("empty_sum_of_infinity", "(x: real[N], c: real) -> s:; s = sum[i](c * x[i])", [[], inf], [0], {"c": 0}),
    # Ties
    Case("long_tie", X + " -> s, at:; s = max[i](x[i]); at = argmax[i](x[i])",
         [spikes(301, _70=1, _33=1, _257=1, _300=1)], [1, 33], {"x": spikes(301, _33=1)}),
    Case("row_major_tie", ROWS + " -> s:; s = min[i, j](x[i, j])", [[[1, 0], [0, 1]]], [0], {"x": [[0, 1], [0, 0]]}),
    Case("column_major_tie", ROWS + " -> s:; s = min[j, i](x[i, j])", [[[1, 0], [0, 1]]], [0], {"x": [[0, 0], [1, 0]]}),
    Case("existing_value_wins", "(x: real[N], v: real[M], g: int[M]) -> y:; y[i] = x[i]; y[g[e]] min= v[e]",
         [[1, 5], [1, 2, 2], integers(0, 1, 1)], [[1, 2]], {"x": [1, 0], "v": [0, 1, 0]}),
    Case("tied_update", ROWS + " -> y:; y: real[M + N - 1] = -inf; y[i + j] max= x[i, j]",
         [[[1, 2], [2, 3]]], [[1, 2, 3]], {"x": [[1, 1], [0, 1]]}),
    Case("infinite_tie", X + " -> s, at:; s = max[i](x[i]); at = argmax[i](x[i])",
         [[-inf] * 40], [-inf, 0], {"x": spikes(40, _0=1)}),
    Case("ranked_ties", X + " -> at:; at[k] = argmin[i](x[i], rank=k) where k in 0:4",
         [spikes(70, _0=1, _50=-1, _20=-1)], [[20, 50, 1, 2]]),
    # NaN
    Case("nan_term", EVERY + ALL.format("i", "x[i]"), [spikes(131, _5=-1, _77=nan, _101=nan)], [nan] * 6 + [77, 77]),
    Case("nan_operand", XY + " -> lo, hi:; lo[i] = min(x[i], y[i]); hi[i] = max(x[i], y[i])",
         [[nan, 1], [1, nan]], [[nan, nan]] * 2),
    Case("nan_update", "(x: real[N], g: int[N]) -> y:; y: real[3]; y[g[i]] max= x[i]",
         [[nan, 1, 1, nan, 2], integers(0, 0, 1, 1, 2)], [[nan, nan, 2]]),
    # Kinks
    Case("halves", XY + " -> z:; z[i] = min(x[i], y[i]) + 4 * max(x[i], y[i])",
         [[1, 1, 3], [1, 2, 2]], [[5, 9, 14]], {"x": [2.5, 1, 4], "y": [2.5, 4, 1]}),
    Case("corners", X + " -> y:; y[i] = relu(x[i]) + 2 * abs(x[i])", [[-1, 0, 1]], [[2, 0, 3]], {"x": [-2, 0, 3]}),
    Case("clip_edges", X + " -> y:; y[i] = clip(x[i], -1, 1)",
         [[-2, -1, 0, 1, 2]], [[-1, -1, 0, 1, 1]], {"x": [0, 1, 1, 1, 0]}),
    Case("steps", X + " -> y:; y[i] = floor(x[i]) + ceil(x[i]) + round(x[i]) + sign(x[i])",
         [[0, 0.5, 1.5, -2.5]], [[0, 2, 6, -8]], {"x": [0] * 4}),
    Case("smooth_at_zero", X + " -> y:; y[i] = softplus(x[i]) + 2 * logaddexp(x[i], 0) + sinc(x[i]) + sigmoid(x[i])",
         [[0]], [[3 * np.log(2) + 1.5]], {"x": [1.75]}),
    Case("saturated", X + " -> y:; y[i] = softplus(x[i]) + sigmoid(x[i]) + tanh(x[i])",
         [[-1000, 1000]], [[-1, 1002]], {"x": [0, 1]}),
    Case("stopped", X + " -> y:; y[i] = x[i] * stop_gradient(x[i])", [[3]], [[9]], {"x": [3]}),
    # Terms that do not count
    Case("untaken_nan", XY + " -> z:; z[i] = x[i] * y[i] if isfinite(y[i]) else 0",
         [[1, 1, 2], [nan, inf, 3]], [[0, 0, 6]], {"x": [0, 0, 3], "y": [0, 0, 2]}),
    Case("filtered_pole", X + " -> s:; s = sum[i if x[i] != 0](1 / x[i])", [[0, 2]], [0.5], {"x": [0, -0.25]}),
    Case("losing_infinity", XY + " -> s:; s = min[i](x[i] * y[i])",
         [[1, 2], [inf, 3]], [6], {"x": [0, 3], "y": [0, 2]}),
    Case("untaken_read", X + " -> y:; y[i] = x[i] - (x[i - 1] if i > 0 else 0)", [[1, 3]], [[1, 2]], {"x": [0, 1]}),
    Case("untaken_lookup", "(x: real[N], at: int[M]) -> y:; y[i] = x[at[i]] if 0 <= at[i] < N else 0",
         [[4, 5], integers(-1, 1, 2**40)], [[0, 5, 0]], {"x": [0, 1]}),
    # Infinite derivatives
    Case("bare_root", X + " -> y:; y[i] = sqrt(x[i])", [[0, 4]], [[0, 2]], {"x": [inf, 0.25]}),
    Case("zero_cotangent", X + " -> y:; y[i] = log(x[i]) + 1 / (x[i] + 1) + x[i]**0.5",
         [[0, -1, 1]], [[-inf, nan, 1.5]], {"x": [0, 0, 1.25]}, cotangents=[np.array([0.0, 0, 1])]),
    Case("norm_at_zero", X + " -> r:; r = sqrt(sum[k](x[k]**2))", [[0, 0]], [0], {"x": [0, 0]}),
    Case("norm_in_steps", X + " -> r:; q[k] = x[k] * x[k]; s = sum[k](q[k]); r = sqrt(s)",
         [[0, 0]], [0], {"x": [0, 0]}),
    Case("zero_factor", XY + " -> z:; z[i] = y[i] * sqrt(x[i])", [[0], [0]], [[0]], {"x": [0], "y": [0]}),
    Case("entropy", XY + " -> z:; z[i] = xlogy(x[i], y[i])", [[0, 2], [0, 1]], [[0, 0]], {"y": [0, 2]}),
    # Products and logsumexp
    Case("long_product", X + " -> p:; p = prod[i](x[i] + 1)",
         [spikes(99, _3=1, _64=-1, _98=2)], [0], {"x": spikes(99, _64=6)}),
    Case("masked_rows", ROWS + " -> l:; l[i] = logsumexp[j](x[i, j])",
         [[[-inf, -inf], [-inf, -900], [900, -900]]], [[-inf, -900, 900]], {"x": [[0, 0], [0, 1], [1, 0]]}),
    Case("infinite_mass", X + " -> l:; l = logsumexp[i](x[i])", [spikes(50, _7=inf, _41=inf)], [inf]),
    # Complex numbers
    Case("modulus", "(z: complex[N]) -> y:; y[i] = abs2(z[i])", [[3 + 4j]], [[25]], {"z": [6 + 8j]}),
    Case("modulus_at_zero", "(z: complex[N]) -> y:; y[i] = abs(z[i])",
         [[0j, 3 + 4j]], [[0, 5]], {"z": [0, 0.6 + 0.8j]}),
    Case("real_times_complex", "(x: real[N], z: complex[N]) -> y:; y[i] = x[i] * z[i]",
         [[2], [1 + 3j]], [[2 + 6j]], {"x": [3], "z": [2j]}, cotangents=[np.array([1j])]),
    Case("real_data_as_complex", "(z: complex[N]) -> y:; y[i] = sqrt(z[i])", [[-4]], [[2j]]),
    # Integers
    Case("division", "(a: int[N], b: int[N]) -> q, r, f:; q[i] = a[i] // b[i]; r[i] = a[i] % b[i]; f[i] = a[i] / 2",
         [integers(7, -7, 7, 7, LOWEST), integers(2, 2, -2, 0, -1)],
         [[3, -4, -4, 0, LOWEST], [1, 1, -1, 0, 0], [3.5, -3.5, 3.5, 3.5, LOWEST / 2]]),
    Case("real_division", XY + " -> q, r:; q[i] = x[i] // y[i]; r[i] = x[i] % y[i]",
         [[7.5, -7.5, 1], [2, 2, -0.75]], [[3, -4, -2], [1.5, 0.5, -0.5]]),
    Case("truncation", X + " -> n:; n[i] = int(x[i])",
         [[1.9, -1.9, 1e30, -inf, nan]], [[1, -1, HIGHEST, LOWEST, LOWEST]]),
    Case("narrow_data", "(a: int[N], m: bool[N]) -> s, c:; s = sum[i](a[i] * a[i]); c = sum[i](m[i])",
         [np.int8([127, -128]), np.array([True, True])], [127**2 + 128**2, 2]),
    Case("negative_base", X + " -> y, z:; y[i] = x[i]**0.5; z[i] = x[i]**-3", [[-2]], [[nan], [-0.125]]),
    # Guards
    Case("guards", X + " -> p, w, c, r:; p[i] = x[pad(i - 3, 9)] where i in 0:9; w[i] = x[wrap(i - 3)] where i in 0:9; "
         "c[i] = x[clamp(i - 3)] where i in 0:9; r[i] = x[reflect(i - 3)] where i in 0:9", [[1, 2, 3]],
         [np.pad([1, 2, 3], 3, constant_values=9), *(np.pad([1, 2, 3], 3, m) for m in ("wrap", "edge", "reflect"))],
         {"x": [10, 10, 10]}),
    Case("reflect_one", X + " -> r:; r[i] = x[reflect(i - 1)] where i in 0:3", [[4]], [[4, 4, 4]], {"x": [3]}),
    Case("pad_nothing", X + " -> p:; p[i] = x[pad(i)] where i in 0:2", [[]], [[0, 0]], {"x": []}),
    Case("dropped_update", "(x: real[N], g: int[N]) -> y:; y: real[2]; y[pad(g[i])] += x[i]",
         [[1, 2, 4], integers(-1, 1, 2)], [[0, 2]], {"x": [0, 1, 0]}),
]
# fmt: on

SPEC = """
kernel total(x: real[N]) -> s:
    s = sum[i](x[i])

kernel columns(x: real[N, M]) -> s:
    s[j] = sum[i](x[i, j])

kernel inner(x: real[N], y: real[N]) -> s:
    s := x[i] * y[i]

kernel product(x: real[M, N], y: real[N, K]) -> s:
    s[i, k] := x[i, j] * y[j, k]

kernel spread(x: real[N], c: real) -> y:
    y[i] = x[i] + c

kernel distances(x: real[N, D], y: real[M, D]) -> r:
    r[i, j] = sum[d]((x[i, d] - y[j, d])**2)

kernel rounded(x: real[N], y: real[N]) -> z:
    t[i] = x[i] + y[i]
    z[i] = t[i] - x[i]

kernel pinned(a: f32[N], b: f64[N], x: real[N]) -> narrow, wide, mixed, cut:
    narrow[i] = a[i] / 3
    wide[i] = a[i] + b[i]
    mixed[i] = a[i] + x[i]
    cut[i] = f32(b[i])

kernel root(x: real[N]) -> r:
    r = sqrt(sum[k](x[k]**2))

kernel through_a_call(x: real[N]) -> y:
    r = root(x)
    y = 2 * r

kernel ragged(x: real[E], ptr: int[N + 1]) -> y:
    y[i] = sum[p in ptr[i]:ptr[i + 1]](x[p]) where i in 0:N

kernel wrapped(x: real[N]) -> y:
    y[i] = x[wrap(i)] where i in 0:2
"""
BOUND = {"float32": 1e-5, "float64": 1e-12}


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_known_answer(backend, case):
    check_case(backend, case, CASES)


def test_infinite_derivative_meets_zero_across_calls_and_modes(backend):
    kernel, zeros = backend.load(SPEC).through_a_call, backend.put(np.zeros(3))
    assert_array_equal(backend.get(kernel.grad(zeros).x), [0, 0, 0])
    assert backend.get(kernel.jvp((zeros,), (backend.put(np.ones(3)),))[1]) == 0


@pytest.mark.parametrize("ptr", [(0, 2, 4), (-1, 1, 3), (0, 1, HIGHEST), (LOWEST, 0, 3), (LOWEST, HIGHEST, 0)])
def test_ragged_range_out_of_bounds(backend, ptr):
    with pytest.raises(IndexError):
        backend.call(backend.load(SPEC).ragged, np.ones(3), integers(*ptr))


def test_empty_complex_product_is_one(backend):
    ops = load_statements(backend, "x: real[K], z: complex[N]", "y[k] = prod[n](cis(x[k]) + z[n])")
    (found,) = backend.call(ops.f, np.ones(3), np.ones(0, complex))
    assert_close(found, np.ones(3, complex))


def test_only_pad_reads_an_empty_axis(device):
    with pytest.raises(IndexError):
        device.call(device.load(SPEC).wrapped, np.ones(0))


@pytest.mark.heavy
@pytest.mark.parametrize("precision", BOUND)
@pytest.mark.parametrize(
    ("name", "shapes", "terms"),
    [
        ("total", [(2**24 + 3,)], 2**24 + 3),
        ("columns", [(2**22 + 1, 3)], 2**22 + 1),
        ("columns", [(2**17 + 1, 70)], 2**17 + 1),
        ("inner", [(2**24 + 3,)] * 2, 2**24 + 3),
        ("product", [(3, 2**21), (2**21, 1)], 2**21),
        ("product", [(64, 2**17), (2**17, 64)], 2**17),
    ],
)
def test_long_sum_of_tenths(device, precision, name, shapes, terms):
    """Equal terms round the same way at every step, so their errors add up."""
    arrays = [np.full(shape, value, precision) for shape, value in zip(shapes, (0.1, 1), strict=False)]
    (found,) = device.call(getattr(device.load(SPEC), name), *arrays)
    assert_close(found, np.full(found.shape, terms * float(arrays[0].flat[0])), rtol=BOUND[precision])


@pytest.mark.heavy
@pytest.mark.parametrize("precision", BOUND)
def test_hundred_million_terms(device, precision):
    tenths = np.broadcast_to(np.array(0.1, precision), 10**8)
    expected = np.array(1e8 * float(tenths[0]))
    assert_close(device.call(device.load(SPEC).total, tenths)[0], expected, rtol=BOUND[precision])


@pytest.mark.heavy
def test_long_sum_in_a_gradient(device):
    tenths = np.full(2**23, 0.1, np.float32)
    gradients = device.pull(device.load(SPEC).spread, [tenths, 1.0], [tenths])[1]
    assert_close(gradients["c"], np.array(2**23 * float(tenths[0])), rtol=1e-5)


@pytest.mark.parametrize("dimension", [3, 100])
def test_differences_are_never_multiplied_out(backend, dimension):
    rng = np.random.default_rng(0)
    x, y = (np.float32(4096 + rng.integers(0, 4, (count, dimension)) / 4) for count in (33, 35))
    (r,) = backend.call(backend.load(SPEC).distances, x, y)
    assert_array_equal(r, ((x[:, None] - y) ** 2).sum(-1))


def test_products_keep_every_bit_of_single_precision(backend):
    """TF32 would drop the last term of each factor."""
    x = np.full((64, 64), 1 + 2**-13, np.float32)
    assert_close(backend.call(backend.load(SPEC).product, x, x)[0], np.float64(x) @ np.float64(x), rtol=1e-5)


def test_half_precision_is_computed_in_single(backend):
    ops, ones = backend.load(SPEC), np.ones(5000, np.float16)
    (total,), gradients = backend.pull(ops.total, [ones], [2.0])
    assert_array_equal(total, np.float16(5000), strict=True)  # a half accumulator stops at 2048
    assert_array_equal(gradients["x"], 2 * ones, strict=True)
    small = np.float16([0.25, 0.5])
    assert_array_equal(backend.call(ops.rounded, np.float16([2048, 4096]), small)[0], small, strict=True)
    assert backend.call(ops.rounded, small, np.float32(small))[0].dtype == np.float32


def test_bfloat16(device):
    torch = pytest.importorskip("torch")
    if device.simulated:
        pytest.skip("PyTorch has no simulated GPU")
    ops, x = device.load(SPEC), torch.linspace(-3, 300, 999, device=device.name).bfloat16()
    torch.testing.assert_close(ops.spread(x, 0.3), (x.float() + 0.3).bfloat16(), rtol=0, atol=0)
    assert ops.inner(x, x.half()).dtype == torch.float32


@pytest.mark.parametrize("precision", ["float16", "float32", "float64"])
def test_pinned_precisions(device, precision):
    a, b, x = np.float32([1, 2]), np.array([1 / 3, 1e-12]), np.array([0.5, 0.25], precision)
    results, gradients = device.pull(device.load(SPEC).pinned, [a, b, x], [1.0] * 4)
    for found, expected in zip(results, [a / 3, a + b, a + x, np.float32(b)], strict=True):
        assert found.dtype == expected.dtype
        assert_close(found, expected, rtol=2 * np.finfo(found.dtype).eps)
    for found, like, expected in zip(gradients.values(), (a, b, x), (7 / 3, 2, 1), strict=True):
        assert found.dtype == like.dtype
        assert_close(found, np.full(2, expected), rtol=1e-6)
