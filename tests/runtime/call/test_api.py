"""The calling layer on NumPy and CuPy arrays: arguments, precision, `out`, derivatives and errors."""

import copy
import gc
import inspect
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tkc
from tests import api_kernels
from tests.api_kernels import SPEC, normal, wave_gradients
from tests.devices import plans_of

X, W = normal(4, 3), normal(3)


@pytest.fixture
def ops(device):
    return device.load(SPEC, order=2)


@pytest.fixture
def host_ops(cpu):
    return cpu.load(SPEC, order=2)


@pytest.fixture
def put(ops, device):
    return ops.cpu if device.name == "cpu" else ops.gpu


@pytest.fixture
def same(ops, put):
    """Compares arrays, which must be of the device's kind, or tuples of them."""

    def check(found, expected, tolerance=1e-12):
        if isinstance(found, tuple):
            return [check(one, other, tolerance) for one, other in zip(found, expected, strict=True)]
        assert type(found) is type(put(X)) and found.shape == np.shape(expected)
        assert_allclose(ops.cpu(found), expected, rtol=tolerance, atol=tolerance)

    return check


def latest_request(kernel):
    """What the planner was asked for the kernel's newest call."""
    return list(kernel.declaration.warm_calls.values())[-1].bound.request()


def wave(*arguments):
    return api_kernels.wave(np, *arguments)


def test_arguments_by_position_name_and_default(ops, put, same):
    x, w = put((X, W))
    same(ops.wave(x, w), wave(X, W))
    same(ops.wave(w=w, x=x), wave(X, W))
    for scale in (3, 3.0, np.float32(3), np.int8(3), np.array(3.0), put(np.array(3.0))):
        same(ops.wave(x, w, scale=scale), wave(X, W, 3))


def test_int_scalars_decide_shapes(ops, put, same, device):
    x = put(np.arange(5.0))
    same(ops.stride(x), [0, 2])
    same(ops.stride(x, np.int32(3)), [0, 3, 1])
    same(ops.ramp(3, device=device.name), [0, 0.5, 1])


def test_an_argument_keeps_its_name_and_the_option_gives_way(host_ops):
    assert list(inspect.signature(host_ops.clash).parameters)[:6] == [
        "out",
        "lambda_",
        "device",
        "_u",
        "out_",
        "device_",
    ]
    target = np.empty(3)
    assert host_ops.clash(out=W, lambda_=2.0, device=W, _u=W, out_=target, device_="cpu") is target
    assert_allclose(target, 2 * W + W * W)
    gradients = host_ops.clash.grad(W, device=W, _u=2 * W, wrt=("_u", "lambda_"))
    assert_allclose(gradients._u, W)
    assert_allclose(gradients.lambda_, W.sum())


def packed(array):
    """With byte strides that are no multiple of the item size, at odd addresses."""
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        packed,
        lambda a: a.astype(">f8"),
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: a.view(np.recarray),
    ],
    ids=["list", "packed", "swapped", "read-only", "subclass"],
)
def test_unusual_host_arrays(host_ops, convert):
    for _ in range(2):
        assert_allclose(host_ops.wave(convert(X), convert(W)), wave(X, W))
    gradient = host_ops.wave.grad(convert(X), W).x
    assert type(gradient) is np.ndarray and gradient.flags.c_contiguous and gradient.flags.writeable
    assert_allclose(gradient, wave_gradients(X, W)[0])


def test_an_empty_list_may_be_indices(host_ops):
    assert host_ops.take(W, []).shape == (0,)


@pytest.mark.parametrize(
    ("x", "w", "result", "dx", "dw"),
    [
        ("float32", "float32", "float32", "float32", "float32"),
        ("float32", "float64", "float64", "float32", "float64"),
        ("float32", "int64", "float32", "float32", "float32"),
        ("uint8", "bool", "float64", "float64", "float64"),
        ("float16", "float16", "float16", "float16", "float16"),
        ("float16", "float32", "float32", "float16", "float32"),
    ],
)
def test_precision(ops, put, same, x, w, result, dx, dw):
    x, w = abs(2 * X).astype(x), W.astype(w)
    value, gradients = ops.wave.value_and_grad(*put((x, w)), wrt=("x", "w", "scale"))
    assert [array.dtype for array in (value, *gradients)] == [result, dx, dw, result]
    x, w = x.astype(float), w.astype(float)
    same((value, *gradients), (wave(x, w), *wave_gradients(x, w)), 1e-2)


def test_what_counts_towards_precision(host_ops):
    half, single = W.astype(np.float16), W.astype(np.float32)
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    assert host_ops.wave(X.astype(np.float32), single, np.array(2.0)).dtype == np.float32
    assert host_ops.wave(X.astype(bfloat16), half).dtype == np.float32
    assert host_ops.spin(half, half).dtype == np.complex64
    assert [result.dtype for result in host_ops.pinned(single, half, W > 0)] == [np.float32, np.float32]
    assert [result.dtype for result in host_ops.pinned(single, [1, 2, 3], W > 0)] == [np.float32, np.float64]
    assert [result.dtype for result in host_ops.best(X.astype(np.float32))] == [np.float32, np.int64]


def test_real_data_gets_a_real_gradient(ops, put, same):
    value, pullback = ops.spin.vjp(*put((W, W)), wrt="z")
    (gradient,) = pullback(1j)
    assert (value.dtype, gradient.dtype) == (np.complex128, np.float64)
    same(gradient, 3 * W**2 * np.sin(W))


def test_a_scalar_result_is_an_array_without_axes(ops, put, same):
    same(ops.edges(*put((W, W[:1]))), W[0] ** 2)


def test_big_results_lie_on_cache_lines(host_ops):
    results = [host_ops.pair(x, x)[0] for x in [np.ones(5000)] * 8]
    assert all(y.ctypes.data % 64 == 0 and y.flags.writeable and y.flags.c_contiguous for y in results)


@pytest.mark.parametrize(
    "target",
    [
        lambda memory: memory[20:29].reshape(3, 3),
        lambda memory: memory[:9].reshape(3, 3),
        lambda memory: memory[8:17].reshape(3, 3),
        lambda memory: memory[21:30].reshape(3, 3),
        lambda memory: memory[20:29].reshape(3, 3).T,
        lambda memory: memory[38:20:-2].reshape(3, 3),
    ],
    ids=["apart", "the input", "overlapping", "off 16 bytes", "transposed", "reversed"],
)
def test_out(ops, put, same, target):
    ops.flip(put(np.zeros((3, 3))), out=put(np.zeros((3, 3))))  # what is remembered of this must not mislead
    memory, expected = put(np.arange(40.0)), np.arange(40.0)
    out = target(memory)
    assert ops.flip(memory[:9].reshape(3, 3), out=out) is out
    target(expected)[...] = np.arange(9.0).reshape(3, 3).T
    same(memory, expected)


def test_out_for_several_results(ops, put, same):
    x, y = put((W.copy(), W**2))
    results = ops.pair(x, y, out=(y, x))
    assert results[0] is y and results[1] is x
    same(results, (W**3, W + 2 * W**2))


def test_gradients_are_named_and_in_the_order_of_wrt(ops, put, same):
    x, w = put((X, W))
    dx, dw, dscale = wave_gradients(X, W)
    assert ops.wave.grad(x, w)._fields == ("x", "w")
    same(ops.wave.grad(x, w), (dx, dw))
    same(ops.wave.grad(x, w, wrt="w").w, dw)
    same(ops.wave.grad(x, w, wrt=["scale", "x"]), (dscale, dx))
    assert ops.wave.grad(x, w, wrt=()) == ()


def test_cotangents(ops, put, same):
    value, pullback = ops.wave.vjp(*put((X, W)))
    same(value, wave(X, W))
    dense = normal(4)
    for cotangent, meaning in [
        (put(dense), dense),
        (put(dense)[::-1], dense[::-1]),
        (put(dense.astype(np.float32)), dense.astype(np.float32)),
        (put(dense[:1]), dense[0]),
        (put(np.array(3.0)), 3),
        (3, 3),
        (None, 0),
        (ops.OneHot(2), [0, 0, 1, 0]),
        (ops.OneHot((1,), value=put(np.array(-2.0))), [0, -2, 0, 0]),
    ]:
        same(pullback(cotangent), wave_gradients(X, W, meaning)[:2])
    assert "changed in place" in " ".join(pullback.__doc__.split())


def test_cotangents_of_several_results(ops, put, same):
    x = put(W)
    pullback = ops.pair.vjp(x, x)[1]
    same(pullback(1.0, None), (W, W))
    same(pullback(ops.OneHot(0), 1.0), (W * [1, 0, 0] + 1, W * [1, 0, 0] + 2))
    same(ops.best.vjp(put(X))[1](ops.OneHot(0), None).x, 2 * X * (abs(X[0]).max() == abs(X)))


def test_only_what_is_needed_is_asked_for(ops, put):
    for kernel in (ops.soft, ops.wave, ops.flip):
        kernel.declaration.warm_calls.clear()
    x, w = put((X, W))
    ops.soft(x)
    assert [slot for slot, _ in latest_request(ops.soft).outputs] == ["y"]
    ops.wave.grad(x, w, wrt="w", deterministic=True)
    request = latest_request(ops.wave)
    assert [slot for slot, _ in request.outputs] == ["grad:w"] and request.deterministic
    assert dict(request.inputs)["cot:y"].by_value
    ops.flip.vjp(x[:3])[1](w)
    assert dict(latest_request(ops.flip).inputs)["cot:y"].strides == (0, 1)
    ops.flip.vjp(x[:3])[1](ops.OneHot((1, 2)))
    assert latest_request(ops.flip).program is ops.flip.declaration.definition.entry["y"]


def test_jvp_and_hvp(ops, put, same):
    x, w = put((X, W))
    same(ops.wave.jvp((x, w), (None, w)), (wave(X, W), 2 * (np.cos(X * W) * X * W).sum(1)))
    same(ops.wave.jvp((x, w, 2.0), (None, None, 1.0))[1], wave(X, W, 1))
    same(ops.wave.hvp((x, w), (None, w), wrt="w").w, -2 * (np.sin(X * W) * X * X * W).sum(0))
    (value, place), (slope, nothing) = ops.best.jvp((x,), (x,))
    same((value, place, slope), ((X * X).max(1), abs(X).argmax(1), 2 * (X * X).max(1)))
    assert nothing is None


def test_a_kernel_without_a_slope_has_zero_derivatives(ops, put, same):
    x = put(W)
    same(ops.lowest.vjp(x)[1](None).x, np.zeros(3))
    assert ops.lowest.jvp((x,), (x,))[1] is None
    assert ops.ramp.grad(3) == () and ops.ramp.jvp((2,), (None,))[1].tolist() == [0, 0]


def test_a_bad_index(ops, put, same):
    x, good, bad = put((W, np.array([2, 0]), np.array([0, 3])))
    for call in (ops.take, ops.take.grad, ops.take.vjp, lambda *arguments: ops.take.hvp(arguments, (x, None))):
        with pytest.raises(IndexError, match="take"):
            call(x, bad)
    same(ops.take(x, bad, check=False), [np.nan, np.nan])
    same(ops.take(x, good), W[[2, 0]] ** 2)


def pull(kernel, *arguments):
    return kernel.vjp(*arguments)[1]


# fmt: off
ERRORS = [
    (lambda k: k.wave(X), TypeError, "wave: argument 'w: real[D]' is missing"),
    (lambda k: k.wave(X, W, 1, 2), TypeError, "wave: takes 3 arguments, but 4"),
    (lambda k: k.wave(X, W, x=X), TypeError, "wave: argument 'x' was given twice"),
    (lambda k: k.wave(X, W, wrt="x"), TypeError, "wave: unexpected argument 'wrt'"),
    (lambda k: k.wave.vjp(X, W, out=W), TypeError, "wave: unexpected argument 'out'"),
    (lambda k: k.wave(X, None), TypeError, "wave: argument 'w' must be a number or a NumPy"),
    (lambda k: k.wave(X, ["a"] * 3), TypeError, "wave: argument 'w' must hold numbers"),
    (lambda k: k.wave(X, W.astype(object)), TypeError, "dtype object"),
    (lambda k: k.wave([[1], [1, 2]], W), ValueError, "wave: argument 'x' is not a rectangular array"),
    (lambda k: k.wave(X, np.ma.array(W)), TypeError, "wave: argument 'w' is a masked array"),
    (lambda k: k.wave(X, W + 1j), TypeError, "wave: argument 'w' must be real, but has dtype complex128"),
    (lambda k: k.wave(X, W, 1j), TypeError, "wave: argument 'scale' must be real, but has dtype complex128"),
    (lambda k: k.wave(X, W.astype(np.longdouble)), TypeError, "the widest dtypes are float64 and complex128"),
    (lambda k: k.take(W, W), TypeError, "take: argument 'idx' must be int, but has dtype float64"),
    (lambda k: k.take(W, W > 0), TypeError, "take: argument 'idx' must be int, but has dtype bool"),
    (lambda k: k.pinned(W, W, W > 0), TypeError, "pinned: argument 'x' must be f32 (float32), but has dtype float64"),
    (lambda k: k.pinned(W.astype("f4"), W, [1, 0, 1]), TypeError, "argument 'on' must be bool, but has dtype int64"),
    (lambda k: k.stride(W, 2.0), TypeError, "stride: argument 'S' is declared int, but got float"),
    (lambda k: k.stride(W, 2**63), ValueError, "an int has 64 bits"),
    (lambda k: k.wave(W, W), ValueError, "wave: argument 'x' is declared real[N, D], of rank 2, but has shape (3,)"),
    (lambda k: k.wave(X, 1.0), ValueError, "of rank 1, but has shape ()"),
    (lambda k: k.wave(X, W[:2]), ValueError, "'w' has shape (2,), but real[D] needs (3,); D = 3 from axis 1 of 'x'"),
    (lambda k: k.wave.grad(X, W[:2], wrt=()), ValueError, "'w' has shape (2,)"),
    (lambda k: k.edges(W[:2], W), ValueError, "edges: "),
    (lambda k: k.wave(X, W, device="gpu"), ValueError, 'must be "cpu" or "cuda"'),
    (lambda k: k.wave(X, W, out=np.empty(3)), ValueError, "wave: result 'y' has shape (4,), but out has (3,)"),
    (lambda k: k.wave(X, W, out=np.empty(4, "f4")), TypeError, "result 'y' has dtype float64, but out has float32"),
    (lambda k: k.wave(X, W, out=np.broadcast_to(np.empty(4), 4)), ValueError, "read-only"),
    (lambda k: k.wave(X, W, out=[0.0] * 4), TypeError, "result 'y' is a NumPy array, but out is list"),
    (lambda k: k.pair(W, W, out=np.empty(3)), TypeError, "one array for each result (p, q)"),
    (lambda k: k.wave.grad(X, W, wrt="z"), ValueError, "wave: wrt names 'z', but the arguments are x, w, scale"),
    (lambda k: k.wave.grad(X, W, wrt=("x", "x")), ValueError, "twice"),
    (lambda k: k.wave.grad(X, W, wrt=0), TypeError, "wrt takes the names of arguments"),
    (lambda k: k.take.grad(W, [0], wrt="idx"), TypeError, "int[M] is never differentiated"),
    (lambda k: k.pair.grad(W, W), TypeError, "use vjp"),
    (lambda k: k.spin.value_and_grad(W, W), TypeError, "use vjp"),
    (lambda k: k.best.hvp((X,), (X,)), TypeError, "use vjp"),
    (lambda k: pull(k.pair, W, W)(W), TypeError, "one cotangent for each result (p, q), but got 1"),
    (lambda k: pull(k.best, X)(1.0, 1.0), TypeError, "best: the cotangent of 'place' must be None"),
    (lambda k: pull(k.soft, X)(W), ValueError, "cotangent of 'y' has shape (3,), which does not broadcast to (4,)"),
    (lambda k: pull(k.soft, X)(1j), TypeError, "soft: the cotangent of 'y' must be real"),
    (lambda k: pull(k.soft, X)(k.OneHot(0, 1j)), TypeError, "soft: the cotangent of 'y' must be real"),
    (lambda k: pull(k.soft, X)(k.OneHot(4)), IndexError, "OneHot at (4,), which is outside the shape (4,)"),
    (lambda k: pull(k.soft, X)(k.OneHot(-1)), IndexError, "outside the shape"),
    (lambda k: pull(k.soft, X)(k.OneHot((0, 0))), ValueError, "has rank 1"),
    (lambda k: k.OneHot(0.5), TypeError, "must be an integer"),
    (lambda k: k.OneHot(0, W), ValueError, "must be a scalar"),
    (lambda k: k.soft.jvp(X, X), TypeError, "must be two tuples"),
    (lambda k: k.wave.jvp((X, W), (X,)), TypeError, "got 2 arguments, but 1 tangents"),
    (lambda k: k.wave.jvp((X, W), (X, X)), ValueError, "the tangent of 'w' has shape (4, 3)"),
    (lambda k: k.take.jvp((W, [0]), (W, [1])), TypeError, "the tangent of 'idx' must be None"),
]
# fmt: on


@pytest.mark.parametrize(("call", "error", "message"), ERRORS, ids=[message for *_, message in ERRORS])
def test_errors(host_ops, call, error, message):
    for _ in range(2):
        with pytest.raises(error) as raised:
            call(host_ops)
        assert message in str(raised.value)


def test_two_frameworks_do_not_mix(host_ops):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    with pytest.raises(TypeError, match="'x' is a PyTorch array and argument 'w' is a JAX array"):
        host_ops.wave(torch.tensor(X), jax.numpy.asarray(W))


def test_a_warm_call_plans_nothing(device):
    ops, plans = device.prepare(tkc.load(SPEC, order=0)), []
    x, w = device.put((X, W))
    for scale in range(3):
        ops.wave(x, w, scale)
        plans += plans_of(ops)
    assert len(plans) == 3 and plans[0] is plans[1] is plans[2]


def test_memory_stays_flat(host_ops, monkeypatch):
    host_ops.soft.declaration.warm_calls.clear()
    with monkeypatch.context() as patch:
        patch.setattr("tkc.runtime.call.signature.MEMO_ENTRIES", 4)
        for rows in range(2, 12):
            host_ops.soft(np.ones((rows, 3)))
    assert len(host_ops.soft.declaration.warm_calls) == 4

    def held_after(calls):
        for scale in range(calls):
            host_ops.wave.vjp(X, W, scale)[1](host_ops.wave(X, W, scale))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        before = held_after(100)
        assert held_after(1000) - before < 8000
    finally:
        tracemalloc.stop()


def test_threads_call_at_once(host_ops):
    inputs = [normal(rows % 5 + 2, 3) + rows for rows in range(64)]
    with ThreadPoolExecutor(8) as pool:
        for x, (value, gradients) in zip(
            inputs, pool.map(lambda x: host_ops.wave.value_and_grad(x, W), inputs), strict=True
        ):
            assert_array_equal(value, host_ops.wave(x, W))
            assert_allclose(gradients.w, wave_gradients(x, W)[1])


def test_a_comparison_of_sizes_is_an_extent(cpu):
    kernel = cpu.load("kernel second(x: real[N]) -> y:\n    y[i] = x[i + 1] where i in 0:int(N > 1)\n").second
    assert (kernel([3.0, 4.0]).tolist(), kernel([3.0]).tolist()) == ([4], [])


def test_a_kernel_is_its_own_copy(host_ops):
    assert copy.deepcopy([host_ops.wave])[0] is host_ops.wave
