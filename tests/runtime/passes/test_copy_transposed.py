"""Transposed arguments, which are turned in registers or copied first, against PyTorch."""

import numpy as np
import pytest
import torch

from tests.devices import load_statements, passes_of

RNG = np.random.default_rng(0)


def check(device, kernel, formula, *arrays):
    tensors = [torch.tensor(array.copy(), requires_grad=array.dtype.kind != "i") for array in arrays]
    expected = formula(*tensors)
    cotangent = RNG.standard_normal(expected.shape).astype(arrays[0].dtype)
    wanted = torch.autograd.grad(expected, [t for t in tensors if t.requires_grad], torch.tensor(cotangent))
    (value,), gradients = device.pull(kernel, arrays, [cotangent])
    for found, right in zip((value, *gradients.values()), (expected.detach(), *wanted), strict=True):
        np.testing.assert_allclose(found, right.resolve_conj(), rtol=0, atol=2e-5 * float(right.abs().max()))


def transposed(rows, columns, dtype):
    return RNG.standard_normal((columns, rows)).astype(dtype).T


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_stencil(tuned, dtype):
    where = "where i in 0:H - 2, j in 0:W - 2"
    line = f"y[i, j] = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2] - 4 * u[i + 1, j + 1] {where}"
    ops = load_statements(tuned, "u: real[H, W]", line)

    def laplacian(u):
        return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]

    for shape in ((66, 130), (75, 53), (19, 200)):
        check(tuned, ops.f, laplacian, transposed(*shape, dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_argument_of_several_passes(tuned, dtype):
    lines = "x: real[B, N]", "total[r] = logsumexp[n](x[r, n])", "y[r, n] = exp(x[r, n] - total[r])"
    ops = load_statements(tuned, *lines)
    check(tuned, ops.f, lambda x: x.softmax(1), transposed(70, 45, dtype))
    check(tuned, ops.f, lambda x: x.softmax(1), transposed(70, 90, dtype)[::-1, ::2])
    assert ("copy_transposed" in passes_of(ops)) == (tuned.name == "cpu")


@pytest.mark.parametrize("kind, dtype", [("real", "float32"), ("real", "float64"), ("complex", "complex128")])
def test_rows_picked_by_data(tuned, kind, dtype):
    ops = load_statements(tuned, f"h: {kind}[N, D], a: int[E], b: int[E]", "y[e, d] = h[a[e], d] * h[b[e], d]")
    h, (a, b) = transposed(30, 21, dtype), RNG.integers(0, 30, (2, 200))
    for layout in (h, h[::-1], h[:, ::-1], transposed(60, 21, dtype)[::2]):
        check(tuned, ops.f, lambda h, a, b: h[a] * h[b], layout, a, b)
    assert "copy_picked_rows" in passes_of(ops)
    for stray in (-1, 30, 2**62):
        with pytest.raises(IndexError, match=f"subscript {stray} is out of range"):
            tuned.call(ops.f, h, a, np.where(np.arange(200) == 7, stray, b))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("columns", [12, 16, 32, 50])
def test_picked_rows_under_a_condition_on_picked_rows(tuned, columns, dtype):
    """A CPU turns squares of both arrays, and needs the one to mask the other."""
    signature = "x: real[N, D], z: real[N, D], rows: int[M]"
    ops = load_statements(tuned, signature, "y[d, m] = z[rows[m], d] if x[rows[m], d] > 0 else x[rows[m], d]")
    rng = np.random.default_rng(0)
    (x, z), rows = rng.standard_normal((2, 20, columns)).astype(dtype), rng.integers(0, 20, 48)
    np.testing.assert_array_equal(tuned.call(ops.f, x, z, rows)[0], np.where(x > 0, z, x)[rows].T)
