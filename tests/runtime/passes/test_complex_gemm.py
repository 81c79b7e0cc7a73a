"""Complex matrix products reach BLAS whole, in every layout, against NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.devices import load_statements, steps_of
from tkc.runtime.schedule.launches import Gemm

MATRICES = "a: complex[M, K], b: complex[K, N]"
FACTORS = {
    "{}": lambda z: z,
    "conj({})": np.conj,
    "(-{})": np.negative,
    "(1j * {})": lambda z: 1j * z,
    "({} + 2)": lambda z: z + 2,
}


def complex_normal(*shape, dtype=np.complex128):
    rng = np.random.default_rng(sum(shape))
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(dtype)


def gemms_of(ops):
    return [step for step in steps_of(ops) if isinstance(step, Gemm)]


def are_complex(ops):
    return {step.parts for step in gemms_of(ops)} == {2}


@pytest.mark.parametrize(("left", "right"), list(itertools.product(FACTORS, list(FACTORS)[:3])))
def test_signs_conjugates_and_layouts(tuned, left, right):
    statement = f"y[i, j] = sum[k]({left.format('a[i, k]')} * {right.format('b[k, j]')})"
    ops = load_statements(tuned, MATRICES, statement)
    a, b = complex_normal(18, 21), complex_normal(21, 19)
    for first, second in itertools.product((a, np.asfortranarray(a)), (b, np.asfortranarray(b))):
        assert_allclose(tuned.call(ops.f, first, second)[0], FACTORS[left](a) @ FACTORS[right](b))
    assert gemms_of(ops)
    assert are_complex(ops) or left == "(1j * {})"


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_batches_views_and_gradients(tuned, dtype):
    signature = "a: complex[B, M, K], b: complex[B, K, N], c: complex[N]"
    ops = load_statements(tuned, signature, "y[h, j, i] = sum[k](a[h, i, k] * b[h, k, j]) + c[j]")
    whole, b, c = (complex_normal(*shape, dtype=dtype) for shape in ((3, 40, 50), (3, 22, 19), (19,)))
    cotangent = complex_normal(3, 19, 18, dtype=dtype)
    for a in (whole[:, 1:19, 3:25], whole[:, :36:2, :44:2], whole[::-1, :18, 21::-1]):
        (y,), gradients = tuned.pull(ops.f, [a, b, c], [cotangent])
        atol = 1000 * np.finfo(dtype).eps
        assert_allclose(y, np.einsum("hik,hkj->hji", a, b) + c[:, None], atol=atol)
        assert_allclose(gradients["a"], np.einsum("hji,hkj->hik", cotangent, b.conj()), atol=atol)
        assert_allclose(gradients["b"], np.einsum("hji,hik->hkj", cotangent, a.conj()), atol=atol)
    assert are_complex(ops)


@pytest.mark.parametrize("summed", [6, 16, 22])
@pytest.mark.parametrize("result", ["y[i, j]", "y[j, i]"])
def test_results_written_in_place_or_summed_from_pieces(tuned, result, summed):
    a, b = complex_normal(18, summed), complex_normal(summed, 19)
    ops = load_statements(tuned, MATRICES, f"{result} = sum[k](a[i, k] * b[k, j])")
    assert_allclose(tuned.call(ops.f, a, b)[0], a @ b if result == "y[i, j]" else (a @ b).T)
    assert are_complex(ops) and max(step.extents[2] for step in gemms_of(ops)) < summed


@pytest.mark.parametrize("signs", ["++", "+-", "-+", "--"])
def test_sums_of_parts_that_only_look_like_a_product(tuned, signs):
    p, q, u, v = "real(a[i, k])", "imag(a[i, k])", "real(b[k, j])", "imag(b[k, j])"
    halves = f"sum[k]({p} * {u} + {signs[0]}{q} * {v})", f"sum[k]({v} * {p} + {signs[1]}{q} * {u})"
    ops = load_statements(tuned, MATRICES, f"y[i, j] = {halves[0]} * {halves[1]}")
    a, b = complex_normal(18, 20), complex_normal(20, 19)
    s, t = (int(f"{sign}1") for sign in signs)
    expected = (a.real @ b.real + s * a.imag @ b.imag) * (a.real @ b.imag + t * a.imag @ b.real)
    assert_allclose(tuned.call(ops.f, a, b)[0], expected)


def test_real_sums_keep_their_infinities(tuned):
    p, q, u, v = "a[i, k, 0]", "a[i, k, 1]", "b[k, j, 0]", "b[k, j, 1]"
    statement = f"y[i, j] = sum[k]({p} * {u} + -{q} * {v}) + sum[k]({p} * {v} + {q} * {u})"
    a, b = np.ones((18, 20, 2)), np.ones((20, 19, 2))
    a[0, 0, 0] = np.inf
    (y,) = tuned.call(load_statements(tuned, "a: real[M, K, 2], b: real[K, N, 2]", statement).f, a, b)
    assert_array_equal(y[:2, 0], [np.inf, 40])


@pytest.mark.real_gpu
@pytest.mark.parametrize("sizes", [(300, 5000, 200), (1500, 1100, 1501)])
def test_long_sums_of_equal_terms_stay_accurate(gpu, sizes):
    m, k, n = sizes
    ops = load_statements(gpu, MATRICES, "y[i, j] = sum[k](a[i, k] * b[k, j])")
    rows, columns = complex_normal(m, 1, dtype=np.complex64), complex_normal(1, n, dtype=np.complex64)
    (y,) = gpu.call(ops.f, np.repeat(rows, k, 1), np.repeat(columns, k, 0))
    assert_allclose(y, k * rows.astype(complex) * columns.astype(complex), rtol=1e-5)
    assert are_complex(ops)
