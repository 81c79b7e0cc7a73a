"""Kinds of fault that users of other index-notation tools have met."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.limits import peak_bytes
from benchmarks.workload import specification
from tests.devices import assert_close
from tests.tables import Case, case_name, check_case, integers

X = "(x: real[N])"
# fmt: off
CASES = [
    Case("correlation", "(x: real[N], w: real[K]) -> y:; y[i] = sum[k](x[i + k] * w[k])",
         [[1, 2, 3, 4], [10, 1]], [[12, 23, 34]], {"x": [10, 11, 11, 1], "w": [6, 9]}),
    Case("strided", X + " -> y:; y[i] = x[2 * i]", [[1, 2, 3, 4, 5]], [[1, 3, 5]], {"x": [1, 0, 1, 0, 1]}),
    Case("backwards", X + " -> y:; y[i] = x[N - 1 - i]", [[1, 2, 3]], [[3, 2, 1]], {"x": [1, 1, 1]}),
    Case("trace", "(a: real[N, N]) -> s:; s = sum[i](a[i, i])", [[[1, 2], [3, 4]]], [5], {"a": [[1, 0], [0, 1]]}),
    Case("clamped", X + " -> y:; y[i] = x[clamp(i + 2)] where i in 0:N",
         [[1, 2, 3, 4]], [[3, 4, 4, 4]], {"x": [0, 0, 1, 3]}),
    Case("gather", "(x: real[N], idx: int[M]) -> y:; y[i] = x[idx[i]]",
         [[4, 5, 6], integers(1, 1, 0)], [[5, 5, 4]], {"x": [1, 2, 0]}),
    Case("polynomial", "(a: real[N], b: real[M]) -> y:; y: real[N + M - 1]; y[i + j] += a[i] * b[j]",
         [[1, 2], [1, 1, 1]], [[1, 3, 3, 2]], {"a": [3, 3], "b": [3, 3, 3]}),
    Case("scatter_max", "(x: real[N], g: int[N]) -> y:; y: real[2] = -inf; y[g[i]] max= x[i]",
         [[5, 5, 1], integers(0, 0, 0)], [[5, -inf]], {"x": [1, 0, 0]}),
    Case("transpose", "(x: real[N, N]) -> y:; y[i, j] = x[j, i]", [[[1, 2], [3, 4]]], [[[1, 3], [2, 4]]]),
    Case("tie", X + " -> s:; s = max[i](x[i])", [[2, 7, 7]], [7], {"x": [0, 1, 0]}),
    Case("losing_root", X + " -> s:; s = max[i](sqrt(x[i]))", [[0, 4]], [2], {"x": [0, 0.25]}),
    Case("untaken_log", X + " -> y:; y[i] = log(x[i]) if x[i] > 0 else 0", [[0, 2]], [[0, np.log(2)]], {"x": [0, 0.5]}),
    Case("one_zero", X + " -> s:; s = prod[i](x[i])", [[2, 0, 3]], [0], {"x": [0, 6, 0]}),
    Case("two_zeros", X + " -> s:; s = prod[i](x[i])", [[0, 0, 3]], [0], {"x": [0, 0, 0]}),
    Case("large_terms", X + " -> s:; s = logsumexp[i](x[i])", [[1000, 1000]], [1000.693], {"x": [0.5, 0.5]}),
    Case("no_mass", X + " -> s:; s = logsumexp[i](x[i])", [[-inf, -inf]], [-inf], {"x": [0, 0]}),
    Case("huge_terms", X + " -> s:; s = logsumexp[i](x[i])", [[1e8, 1e8]], [1e8], {"x": [0.5, 0.5]},
         precision="float32"),
    Case("no_cotangent", X + " -> t, s:; t[i] = sqrt(x[i]); s = max[i](t[i])",
         [[0, 4]], [[0, 2], 2], {"x": [0, 0.25]}, cotangents=[None, 1.0]),
    Case("others", X + " -> y:; y[i] = mean[j if j != i](x[j]) where i in 0:N",
         [[1, 2, 6]], [[4, 3.5, 1.5]], {"x": [1, 1, 1]}),
    Case("two_smallest", X + " -> y:; y[k] = min[i](x[i], rank=k) where k in 0:2",
         [[5, 1, 3, 1]], [[1, 1]], {"x": [0, 1, 0, 1]}),
    Case("recurrence", "(a: real, u: real[N]) -> h:; h: real[N]; h[t] = a * h[pad(t - 1)] + u[t] scan t",
         [0.5, [4, 0, 1]], [[4, 2, 2]], {"a": 8, "u": [1.75, 1.5, 1]}),
    Case("close_points", "(x: real[D], y: real[D]) -> s:; s = sum[d]((x[d] - y[d])**2)",
         [[4096.25], [4096]], [0.0625], {"x": [0.5], "y": [-0.5]}, precision="float32"),
    Case("distances", "(x: real[N, D]) -> r:; r[i, j] = sqrt(sum[d]((x[i, d] - x[j, d])**2))",
         [[[0, 0], [3, 4]]], [[[0, 5], [5, 0]]], {"x": [[-1.2, -1.6], [1.2, 1.6]]}),
    Case("power", "(x: real[N], p: real) -> y:; y[i] = x[i] ** p",
         [[0, 2], 2.0], [[0, 4]], {"x": [0, 4], "p": 2.77259}),
    Case("literals", X + " -> y:; y[i] = x[i] * 2 + 1 / 3", [[1, 2]], [[7 / 3, 13 / 3]], precision="float32"),
    Case("total", X + " -> s:; s = sum[i](x[i])", [[1, 2]], [3], {"x": [1, 1]}),
    Case("unused", "(x: real[N], u: real[M, 2]) -> y:; y[i] = 3 * x[i]",
         [[1], [[1, 2]] * 3], [[3]], {"x": [3], "u": [[0, 0]] * 3}),
    Case("nothing_shared", X + " -> y:; y[i] := x[i] * x[j]", [[1, 2, 3]], [[6, 12, 18]], {"x": [12, 12, 12]}),
]
# fmt: on

SPEC = """
kernel wrapped(a: complex[M, N], z: complex[N, M]) -> s:
    s := abs2(a[i, j] * z[j, i])

kernel matvec(w: real[M, N], x: real[N]) -> y:
    y[i] := w[i, j] * x[j]

kernel matmul(w: real[M, N], x: real[N, K]) -> y:
    y[i, k] := w[i, j] * x[j, k]

kernel layer(W: real[M, I], x: real[I, N, B], b: real[M]) -> out:
    out[m, n, batch] := W[m, i] * x[i, n, batch] + b[m]

kernel rows(x: real[M, N]) -> y:
    y[i] = sum[j](sin(x[i, j]))

kernel count(x: int[M, N]) -> s:
    s = sum[i, j](x[i, j])

kernel positive(x: int[N]) -> y:
    y[i] = x[i] > 0
""" + "".join(case.spec for case in CASES)


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_known_answer(backend, case):
    check_case(backend, case, CASES)


def test_wrapped_and_mixed_inputs(backend):
    a, flat = normal(3, 4), normal(12) + 1j * normal(12)[::-1]
    z = flat.conj().reshape(3, 4).T
    value, gradients = backend.load(SPEC).wrapped.value_and_grad(backend.put(a), backend.put(z))
    assert all(type(one) is backend.xp.ndarray and one.flags.c_contiguous for one in gradients)
    da, dz = backend.get(gradients)
    assert (da.dtype, dz.dtype) == (np.float64, np.complex128)
    assert_allclose(backend.get(value), (abs(a * z.T) ** 2).sum())
    assert_allclose(da, 2 * a * abs(z.T) ** 2)
    assert_allclose(dz, 2 * z * a.T**2)


def test_lazily_conjugated_tensor(device):
    torch = pytest.importorskip("torch")
    if device.simulated:
        pytest.skip("PyTorch has no simulated GPU")
    a = torch.tensor(normal(3, 4), device=device.name, requires_grad=True)
    flat = torch.tensor(normal(12) + 1j * normal(12)[::-1], device=device.name, requires_grad=True)
    z = flat.conj().reshape(3, 4).T
    found = torch.autograd.grad(device.load(SPEC).wrapped(a, z), (a, flat), retain_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad((a * z.T).abs().square().sum(), (a, flat)))


@dataclass
class Pair:
    left: object
    right: object


@pytest.mark.parametrize("direction", ["gpu", "cpu"])
def test_transfers_return_each_gradient_to_its_device(gpu, direction):
    ops, host = gpu.load(SPEC), normal(2, 3)
    move, there = getattr(ops, direction), gpu.xp if direction == "gpu" else np
    tree = {"views": (host, host.T[::-1]), "pair": Pair(gpu.put(host), [gpu.put(host.T)])}
    moved, pullback = move.vjp(tree)
    leaves = [*moved["views"], moved["pair"].left, moved["pair"].right[0]]
    for leaf, expected in zip(leaves, [host, host.T[::-1], host, host.T], strict=True):
        assert isinstance(leaf, there.ndarray)
        assert_array_equal(gpu.xp.asnumpy(leaf), expected)
        assert move(leaf) is leaf

    dense = move(normal(3, 2))
    back = pullback({"views": (2.0, dense), "pair": Pair(ops.OneHot((1, 2), 5.0), [dense])})
    found = [*back["views"], back["pair"].left, back["pair"].right[0]]
    assert [type(one) for one in found] == [np.ndarray] * 2 + [gpu.xp.ndarray] * 2
    expected = [np.full((2, 3), 2), normal(3, 2), [[0, 0, 0], [0, 0, 5]], normal(3, 2)]
    for one, wanted in zip(found, expected, strict=True):
        assert_array_equal(gpu.xp.asnumpy(one), np.array(wanted, float), strict=True)


def test_host_argument_of_a_gpu_call_gets_a_host_gradient(gpu):
    w, x = normal(3, 4), normal(4)
    y, pullback = gpu.load(SPEC).matvec.vjp(w, gpu.put(x), device="cuda")
    dw, dx = pullback(1.0)
    assert [type(one) for one in (y, dw, dx)] == [gpu.xp.ndarray, np.ndarray, gpu.xp.ndarray]
    assert_allclose(dw, [x] * 3)
    assert_allclose(gpu.get(dx), w.sum(0))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [150, pytest.param(10_000, marks=pytest.mark.heavy)])
def test_cotangent_of_a_sum(device, size, transposed):
    w, x = np.random.default_rng(0).random((size, size), np.float32), normal(size, dtype=np.float32)
    w = w.T if transposed else w
    pullback = device.load(SPEC).matvec.vjp(device.put(w), device.put(x))[1]
    dw, dx = device.get(pullback(1.0))
    assert (dw == x).all()
    assert_allclose(dx, w.sum(0, np.float64), rtol=1e-5)
    if size == 10_000:
        assert peak_bytes(lambda: pullback(1.0), device.name) < 1.05 * w.nbytes


@pytest.mark.heavy
def test_scalar_cotangent_of_a_product_is_never_expanded(device):
    w, x = normal(3000, 20), normal(20, 3000)
    y, pullback = device.load(SPEC).matmul.vjp(device.put(w), device.put(x))
    dw, dx = device.get(pullback(1.0))
    assert_close(dw, np.broadcast_to(x.sum(1), w.shape), scaled=1e-12)
    assert_close(dx, np.broadcast_to(w.sum(0)[:, None], x.shape), scaled=1e-12)
    assert peak_bytes(lambda: pullback(1.0), device.name) < y.nbytes / 20


def test_gradients_with_no_index_in_common(backend):
    w, x, b = normal(10, 3), normal(3, 5, 6), normal(10)
    (out,), gradients = backend.pull(backend.load(SPEC).layer, [w, x, b], [np.ones((10, 5, 6))])
    assert_allclose(out, np.einsum("mi,inb->mnb", w, x) + 3 * b[:, None, None])
    assert_array_equal(gradients["b"], [90] * 10)
    assert_allclose(gradients["W"], [x.sum((1, 2))] * 10)
    assert_allclose(gradients["x"], w.sum(0)[:, None, None] * np.ones(x.shape))


def test_gradient_of_a_minimum(backend):
    w = np.float32([[0.699683, 0.903188], [0.568097, 0.416541]])
    k = np.float32([[0.547994, 0.567737, 0.27934, 0.8135], [0.819285, 0.557336, 0.777828, 0.00389743]])
    kernel = backend.load(specification()).min_metric
    for _ in range(5):
        dk = backend.pull(kernel, [w, k], [np.float32([0.51531243, 0.13594759])])[1]["k"]
        assert_allclose(dk, [[0, 0, 0.414277, 0], [0, 0, -0.414277, 0]], rtol=1e-5)


@pytest.mark.heavy
def test_gradient_of_a_minimum_has_the_same_bits_in_every_run(device):
    size = 4096 if device.name == "cuda" else 512
    w, k, cotangent = (normal(*shape, dtype=np.float32) for shape in [(size, size), (size, 4), (size,)])
    w, k, cotangent = device.put([abs(w) + 0.5, k, cotangent])
    kernel = device.load(specification()).min_metric
    first = kernel.vjp(w, k)[1](cotangent)
    assert all(gradient.any() for gradient in first)
    for _ in range(99):
        for again, expected in zip(kernel.vjp(w, k)[1](cotangent), first, strict=True):
            assert (again.view(np.int32) == expected.view(np.int32)).all()


@pytest.mark.parametrize("position", [3, -1, 2**63 - 1, -(2**63), 2**32])
def test_index_out_of_range(backend, position):
    kernel = backend.load(SPEC).gather
    with pytest.raises(IndexError):
        backend.call(kernel, normal(3), integers(1, position, 0))
    assert_array_equal(backend.call(kernel, normal(3), integers(1, 2, 0))[0], normal(3)[[1, 2, 0]])


@pytest.mark.heavy
def test_colliding_updates_with_threads(backend):
    a, b = normal(3001), normal(2003)
    assert_close(backend.call(backend.load(SPEC).polynomial, a, b)[0], np.convolve(a, b), scaled=1e-12)


@pytest.mark.parametrize("size", [2, 67])
def test_out_may_be_the_input(backend, size):
    x = backend.put(normal(size, size))
    assert backend.load(SPEC).transpose(x, out=x) is x
    assert_array_equal(backend.get(x), normal(size, size).T)


def test_literals_do_not_widen_single_precision(device):
    """In double, a few of these would round otherwise. With PTX on, the simulator also rejects any f64 operation."""
    x = normal(1000, dtype=np.float32)
    (y,) = device.call(device.load(SPEC, ptx=True).literals, x)
    assert_array_equal(y, x * np.float32(2) + np.float32(1 / 3), strict=True)


@pytest.mark.heavy
def test_long_sum_of_ones_is_exact(device):
    assert device.call(device.load(SPEC).total, np.ones(2**25, np.float32))[0] == 2**25


def test_same_array_passed_twice(backend):
    x = backend.put(np.array([1.0, 2.0]))
    y, pullback = backend.load(SPEC).matvec.vjp(x.reshape(1, 2), x)
    assert [one.tolist() for one in backend.get(pullback(3.0))] == [[[3, 6]], [3, 6]]
    a = backend.put(normal(3, 3))
    dw, dx = backend.get(backend.load(SPEC).matmul.vjp(a, a)[1](backend.put(np.eye(3)[::-1].copy())))
    assert_allclose(dw, normal(3, 3).T[::-1])
    assert_allclose(dx, normal(3, 3).T[:, ::-1])


@pytest.mark.parametrize("cotangent", [normal(19, 21).T, normal(21, 19)[::-1, ::-1], normal(21, 38)[:, ::2]])
def test_cotangent_of_any_layout(backend, cotangent):
    w, x = normal(21, 5), normal(5, 19)
    gradients = backend.pull(backend.load(SPEC).matmul, [w, x], [cotangent])[1]
    assert_close(gradients["w"], cotangent @ x.T, scaled=1e-12)
    assert_close(gradients["x"], w.T @ cotangent, scaled=1e-12)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (1, 1), (1, 5), (5, 1), (70_001, 2), (2, 70_001)])
def test_extreme_extents(backend, shape):
    x, cotangent = normal(*shape), normal(shape[0])
    (y,), gradients = backend.pull(backend.load(SPEC).rows, [x], [cotangent])
    assert_close(y, np.sin(x).sum(1), scaled=1e-11)
    assert_close(gradients["x"], cotangent[:, None] * np.cos(x), scaled=1e-12)


@pytest.mark.heavy
def test_more_than_2_to_the_31_elements(device):
    ops, size = device.load(SPEC), 2**31 + 2**16
    x = device.xp.zeros(size, np.int8)  # untouched pages cost nothing on the host
    marked = [0, 2**31 - 1, 2**31, size - 1]
    for position in marked:
        x[position] = 3
    assert ops.count(x.reshape(-1, 2**16)) == 12
    y = ops.positive(x)
    assert all(y[position] for position in marked)
    assert device.xp.count_nonzero(y) == 4
