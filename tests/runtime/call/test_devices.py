"""Calls across devices, and `cpu` and `gpu` with their pullbacks."""

import sys
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tkc
from tests.api_kernels import SPEC, normal, wave, wave_gradients
from tests.devices import plans_of
from tests.modules import record_launches

X, W = normal(4, 3), normal(3)
Point = namedtuple("Point", "x tag")


@dataclass(frozen=True)
class Model:
    weights: object
    name: str = "model"


@pytest.fixture
def ops(gpu):
    return gpu.load(SPEC, order=2)


@pytest.fixture
def cupy(gpu):
    return gpu.xp


def test_different_devices_are_an_error(ops):
    with pytest.raises(ValueError, match="wave: argument 'x' is on cuda:0, argument 'w' is on cpu; .* device="):
        ops.wave(ops.gpu(X), W)
    with pytest.raises(ValueError, match="the cotangent of 'y' is on cpu"):
        ops.soft.vjp(ops.gpu(X))[1](np.ones(4))
    with pytest.raises(ValueError, match="one is on cpu and the other on cuda"):
        ops.soft(ops.gpu(X), out=np.empty(4))


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_device_says_where_to_run_and_gradients_go_home(ops, cupy, place):
    x, w = ops.gpu(X), np.broadcast_to(W[0], 3)
    value, pullback = ops.wave.vjp(x, w, device=place, wrt=("x", "w", "scale"))
    kind = np.ndarray if place == "cpu" else cupy.ndarray
    assert isinstance(value, kind)
    assert_allclose(ops.cpu(value), wave(np, X, w))
    for cotangent in (np.ones(4), cupy.ones(4), 1.0):
        gradients = pullback(cotangent)
        assert list(map(type, gradients)) == [cupy.ndarray, np.ndarray, kind]
        for found, expected in zip(ops.cpu(gradients), wave_gradients(X, w), strict=True):
            assert_allclose(found, expected)


def test_misaligned_gpu_memory_is_copied(ops, cupy):
    memory = ops.gpu(np.frombuffer(b"\0" + X.tobytes(), np.uint8))
    x = cupy.ndarray(X.shape, X.dtype, memory.data + 1)
    assert_allclose(ops.wave(x, ops.gpu(W)).get(), wave(np, X, W))


def test_the_current_stream_is_used(gpu, cupy):
    ops = gpu.prepare(tkc.load(SPEC, order=0))
    launches = record_launches(ops)
    x = ops.gpu(X)
    ops.soft(x)
    with cupy.cuda.Stream() as stream:
        ops.soft(x)
    stream.synchronize()
    assert [used for _, used in launches] == [0, stream.ptr]


def test_the_arrays_device_is_used(ops, cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
    assert ops.soft(x).device.id == 1 and ops.gpu(x) is x
    with pytest.raises(ValueError, match="'x' is on cuda:1, argument 'w' is on cuda:0"):
        ops.wave(x, ops.gpu(W))


def test_a_captured_call_does_not_wait(ops, cupy):
    x, index = ops.gpu((W, np.array([0, 3])))
    ops.take(x, index, check=False)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        y = ops.take(x, index)
        stream.end_capture().launch(stream=stream)
    stream.synchronize()
    assert np.isnan(y.get()).all()


def test_residuals_do_not_depend_on_the_device_or_the_layout(gpu):
    """JAX and torch.compile ask for their shapes before they know either."""
    for name in ("soft", "peak"):
        ops = gpu.prepare(tkc.load(SPEC))
        kernel = getattr(ops, name)
        for x in (X, np.broadcast_to(W, X.shape), ops.gpu(X)):
            kernel.vjp(x)
        dense, broadcast, on_gpu = (plan.outputs for plan in plans_of(ops))
        assert dense == broadcast == on_gpu and len(dense) > len(kernel.declaration.results)


def test_trees_keep_their_shape_and_sharing(ops, cupy):
    index = np.arange(3, dtype=np.int16)
    moved = ops.gpu({"model": Model([X.T, W]), "point": Point(W, None), "rest": (index, 1.5)})
    assert isinstance(moved["model"].weights[0], cupy.ndarray) and moved["point"].x is moved["model"].weights[1]
    assert (moved["model"].name, moved["point"].tag, moved["rest"][1]) == ("model", None, 1.5)
    assert ops.gpu(moved)["point"].x is moved["point"].x and ops.cpu(X) is X
    back = ops.cpu(moved)
    assert_array_equal(back["model"].weights[0], X.T, strict=True)
    assert_array_equal(back["rest"][0], index, strict=True)


@pytest.mark.parametrize("direction", ["cpu", "gpu"])
def test_a_transfers_gradients_go_home(ops, cupy, direction):
    move = getattr(ops, direction)
    _, pullback = move.vjp([X.T.astype(np.float32), Model(ops.gpu(W)), np.arange(2)])
    row = np.arange(4.0)
    for cotangents, dx, dw in [
        (move([X.T, Model(W), None]), X.T, W),
        ([move(row), Model(ops.OneHot(1, 2.0)), None], np.tile(row, (3, 1)), [0, 2, 0]),
        ([ops.OneHot((0, 3)), None, None], np.eye(3, 4, 3), [0, 0, 0]),
        (1.0, np.ones((3, 4)), [1, 1, 1]),
    ]:
        first, model, _ = pullback(cotangents)
        assert type(first) is np.ndarray and first.flags.c_contiguous and isinstance(model.weights, cupy.ndarray)
        assert_array_equal(first, dx.astype(np.float32), strict=True)
        assert_array_equal(model.weights.get(), dw)


@pytest.mark.parametrize(
    ("cotangents", "error", "message"),
    [
        ({"b": W}, ValueError, r"tree has the entries \['a'\], but its cotangent has the entries \['b'\]"),
        ({"a": X}, ValueError, r"the cotangent of tree\['a'\] has shape \(4, 3\)"),
        ({"a": 1j}, TypeError, "must be real"),
    ],
)
def test_bad_cotangent_trees(ops, cotangents, error, message):
    with pytest.raises(error, match=message):
        ops.gpu.vjp({"a": W})[1](cotangents)


@pytest.mark.parametrize(
    ("stand_in", "message"),
    [
        (None, "needs CuPy.* pip install cupy"),
        (
            SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=lambda: 0))),
            "finds no NVIDIA GPU",
        ),
    ],
)
def test_a_missing_gpu_says_what_is_missing(monkeypatch, with_new_runtime, stand_in, message):
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    ops = with_new_runtime("kernel same(x: real) -> y:\n    y = x\n")
    for call in (lambda: ops.gpu([X]), lambda: ops.same(1.0, device="cuda")):
        with pytest.raises(RuntimeError, match=message):
            call()
