"""Results do not depend on streams or on the environment, and a captured graph keeps its memory to itself."""

import gc
import os
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

SPEC = """
kernel share(x: real[N]) -> y:
    m = sum[i](exp(x[i]))
    y[i] = exp(x[i]) / m

kernel product(a: real[N, K], b: real[K, M]) -> c:
    c[i, j] = sum[k](a[i, k] * b[k, j])
"""


def misaligned(cupy, array):
    octets = cupy.asarray(np.frombuffer(b"\0" + array.tobytes(), np.uint8))
    return cupy.ndarray(array.shape, array.dtype, octets.data + 1)


def calls_with_temporaries(ops, cupy, x):
    """A workspace, a temporary for `out`, a realigned copy, residuals, and the cotangent of `grad`."""
    plain, odd, strided = cupy.asarray(x), misaligned(cupy, x), cupy.empty(2 * len(x), x.dtype)[::2]

    def pulled():
        return ops.share.vjp(plain)[1](plain).x

    return lambda: [ops.share(plain, out=strided), ops.share(odd), pulled(), ops.share.grad(plain).x]


def test_a_graph_holds_what_was_allocated_until_it_is_destroyed(gpu):
    ops, cupy = gpu.load(SPEC), gpu.xp
    if not gpu.simulated:
        pytest.skip("CuPy's own memory takes no weak references")
    calls, allocate, memories = calls_with_temporaries(ops, cupy, np.ones(5)), cupy.cuda.get_allocator(), []

    def watched(size):
        pointer = allocate(size)
        memories.append(weakref.ref(pointer.mem))
        return pointer

    def alive_after_ordinary_calls():
        ops.share(cupy.ones(5))
        gc.collect()
        return sum(memory() is not None for memory in memories)

    with cupy.cuda.Stream() as stream, cupy.cuda.using_allocator(watched):
        stream.begin_capture()
        calls()
        graph = stream.end_capture()
    assert alive_after_ordinary_calls() == len(memories) >= 4  # a block for each result, at least
    del graph
    assert alive_after_ordinary_calls() == 0


def test_a_result_that_outlives_its_graph_keeps_only_its_own_memory(gpu):
    ops, cupy = gpu.load(SPEC), gpu.xp
    if not gpu.simulated:
        pytest.skip("CuPy's own memory takes no weak references")
    x, allocate, memories = cupy.ones(5), cupy.cuda.get_allocator(), []

    def watched(size):
        pointer = allocate(size)
        memories.append(weakref.ref(pointer.mem))
        return pointer

    with cupy.cuda.Stream() as stream, cupy.cuda.using_allocator(watched):
        stream.begin_capture()
        result = ops.share(x)
        for _ in range(9):
            ops.share(x * 2)
        stream.end_capture()
    ops.share(x)
    gc.collect()
    assert len(memories) < 9  # the calls share their blocks
    assert sum(memory() is not None for memory in memories) == 1
    assert_allclose(result.get(), 0.2)


@pytest.mark.real_gpu
def test_a_replay_touches_no_other_array(gpu):
    ops, cupy, rng = gpu.load(SPEC), gpu.xp, np.random.default_rng(0)
    x, a = rng.random(1 << 20, np.float32), rng.random((256, 8192))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        calls, matrix, argument = calls_with_temporaries(ops, cupy, x), cupy.asarray(a), cupy.asarray(x)
        pullback = ops.share.vjp(argument)[1]
        expected = [one.get() for one in (*calls(), ops.product(matrix, matrix.T), pullback(argument).x)]
        stream.begin_capture()
        results = *calls(), ops.product(matrix, matrix.T), pullback(argument).x
        graph = stream.end_capture()
        del pullback
        later = [cupy.full(size, 7, "float32") for size in (1 << 22, 1 << 20, 1 << 18, 128) for _ in range(30)]
        for _ in range(2):
            graph.launch(stream)
        assert all((array.get() == 7).all() for array in later)
        for result, right in zip(results, expected, strict=True):
            assert_array_equal(result.get(), right)
    assert_allclose(expected[1], np.exp(x) / np.exp(x).sum(dtype=float), rtol=1e-5)
    assert_allclose(expected[4], a @ a.T, rtol=1e-12)


@pytest.mark.real_gpu
def test_a_graph_reuses_its_memory_and_gives_it_back(gpu):
    ops, cupy, size = gpu.load(SPEC), gpu.xp, 2**24
    used = cupy.get_default_memory_pool().used_bytes
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ones(size // 4, "float32")
        ops.share(x)
        gc.collect()
        before = used()
        stream.begin_capture()
        for _ in range(20):
            ops.share(x)
        graph = stream.end_capture()
        graph.launch(stream)
        stream.synchronize()
        assert 0 < used() - before < 5 * size
        del graph
        for _ in range(200):  # the driver reports a graph's end from a thread of its own
            ops.share(x)
            stream.synchronize()
            if used() <= before:
                break
            time.sleep(0.01)
        assert used() <= before


@pytest.mark.real_gpu
@pytest.mark.parametrize(("dtype", "n", "k"), [("float64", 64, 8192), ("float64", 256, 8192), ("float32", 384, 512)])
def test_products_have_the_same_bits_on_every_stream(gpu, dtype, n, k):
    torch = pytest.importorskip("torch")
    product, streams = gpu.load(SPEC).product, [torch.cuda.Stream() for _ in range(16)]
    a, b = (torch.randn(shape, dtype=getattr(torch, dtype), device="cuda") for shape in ((n, k), (k, n)))
    first, results = product(a, b), []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that the products overlap
    for stream in streams * 8:
        with torch.cuda.stream(stream):
            results.append(product(a, b))
    torch.cuda.synchronize()
    assert all(torch.equal(first, result) for result in results)


@pytest.mark.real_gpu
def test_the_environment_cannot_switch_tf32_on():
    script = f"""
import cupy, numpy as np, tkc
value = 1 + 2.0**-12
for kind, dtype in (("real", "float32"), ("complex", "complex64")):
    product = tkc.load({SPEC[SPEC.index("kernel product") :]!r}.replace("real", kind), order=0).product
    for n, k in ((2048, 2048), (2048, 256), (256, 8192)):
        a = cupy.full((n, k), value, dtype)
        np.testing.assert_allclose(product(a, a.T).get(), k * value**2, rtol=1e-5)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NVIDIA_TF32_OVERRIDE": "1"}, check=True)
