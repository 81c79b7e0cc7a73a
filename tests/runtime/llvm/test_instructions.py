"""Each instruction of the loop IR against NumPy, on the CPU, the simulator and a GPU if there is one."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tests.routines import BACKENDS, GPU_BACKENDS, REAL_GPU, Sketch, all_pairs
from tkc.runtime.cpu.host import host_processor

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SHAPES = [
    *[("cpu", lanes) for lanes in (1, 3, 16, 37)],
    *[("simulator", lanes) for lanes in (1, 4)],
    *[pytest.param("cuda", lanes, marks=REAL_GPU.marks) for lanes in (1, 4)],
]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.1, 2.5, -7.0, 3.0, 1e-40, 1e30, np.inf, -np.inf, np.nan]
COMMON = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "floordiv": np.floor_divide, "mod": np.mod},
    **{"min": np.minimum, "max": np.maximum, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal, "neg": np.negative, "abs": np.abs},
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize(("backend", "lanes"), SHAPES)
def test_arithmetic(backend, lanes, dtype):
    if dtype == "int64":
        values = [0, 1, -1, 2, -3, 7, -7, 2**40, 2**63 - 1, -(2**63)]
        table = COMMON | {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
    else:
        values, table = FLOATS, COMMON | {"div": np.divide}
    inputs = all_pairs(values, dtype, lanes)
    sketch, results = Sketch(), {}
    at = sketch.position(lanes)
    loaded = [sketch.load(array, at, lanes) for array in inputs]
    for op, function in table.items():
        expected = function(*inputs[: function.nin])
        results[op] = np.zeros_like(expected), expected
        sketch.store(results[op][0], at, sketch.op(op, expected.dtype.name, lanes, *loaded[: function.nin]))
    sketch.run(backend, len(inputs[0]) // lanes)
    for op, (actual, expected) in results.items():
        assert_array_equal(actual, expected, err_msg=op)


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_fma_is_fused(backend):
    if backend == "cpu" and not (host_processor().has("fma") or host_processor().arm):
        pytest.skip("needs a fused multiply-add")
    x, out = np.array([1 + 2**-12, -1], np.float32), np.zeros(2, np.float32)
    sketch = Sketch()
    a, c = (sketch.load(x, sketch.const(k)) for k in range(2))
    sketch.store(out, sketch.const(0), sketch.same("add", sketch.same("mul", a, a), c))
    sketch.store(out, sketch.const(1), sketch.same("fma", a, a, c))
    sketch.run(backend)
    assert out.tolist() == [2**-11, 2**-11 + 2**-24]


def saturated(x, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low if not v > low else high if v > high else int(v) for v in x.tolist()], dtype)


@pytest.mark.parametrize("source", ["float32", "float64", "int64", "uint8", "uint64", "bool"])
@pytest.mark.parametrize(("backend", "lanes"), SHAPES)
def test_casts(backend, lanes, source):
    floats = [*FLOATS, -0.9, 127.5, 300, 2**31, -(2**31), 2**63, -(2**63), 65519.9, 65520, 2**-25, 1 + 2**-11 + 2**-40]
    numbers = np.array(floats) if "float" in source else np.array([0, 1, -1, 200, 2049, -70000, 2**40, -(2**63)])
    x = np.resize(numbers.astype(source), 24 * lanes)
    sketch, results = Sketch(), {}
    at = sketch.position(lanes)
    value = sketch.load(x, at, lanes)
    for dtype in ["bool", "int8", "uint16", "int32", "int64", "float16", "float32", "float64"]:
        expected = saturated(x, dtype) if "float" in source and "int" in dtype else x.astype(dtype)
        results[dtype] = np.zeros_like(expected), expected
        sketch.store(results[dtype][0], at, sketch.op("cast", dtype, lanes, value))
    sketch.run(backend, 24)
    for dtype, (actual, expected) in results.items():
        assert_array_equal(actual, expected, err_msg=dtype)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_half_and_every_tie(backend, half):
    bits = np.arange(2**16, dtype=np.uint16).view(np.int16)
    exact = torch.from_numpy(bits).view(getattr(torch, half)).float().numpy()
    ties = exact / 2 + np.roll(exact, 1) / 2
    widened, rounded = np.zeros_like(exact), np.zeros_like(bits)
    sketch = Sketch()
    at = sketch.position(4)
    sketch.store(widened, at, sketch.op("cast", "float32", 4, sketch.load(bits, at, 4, dtype=half)))
    sketch.store(rounded, at, sketch.op("cast", half, 4, sketch.load(ties, at, 4)))
    sketch.run(backend, 2**14)
    assert_array_equal(widened, exact)
    actual = torch.from_numpy(rounded).view(getattr(torch, half))
    assert_array_equal(actual.float(), torch.from_numpy(ties).to(actual.dtype).float())


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
@pytest.mark.parametrize(("backend", "lanes"), [shape for shape in SHAPES if shape != ("cpu", 37)])
def test_loads_and_stores(backend, lanes, dtype):
    source = np.arange(1, 257).astype(dtype)
    flags, places = np.arange(lanes) % 3 != 1, np.arange(lanes)[::-1] * 5 + 2
    sketch, checks = Sketch(), []
    zero = sketch.const(0)
    masks = [((), True), ((sketch.load(flags, zero, lanes),), flags)]
    masks += [((sketch.load(np.array([flag]), zero),), flag) for flag in (False, True)]
    for step, (mask, live) in itertools.product([1, -1, 2, -3, 7, None], masks):
        index = sketch.load(places, zero, lanes) if step is None else sketch.const(128)
        where = places if step is None else 128 + step * np.arange(lanes)
        access = {"stride": step or 1, "aligned": step == 1}
        loaded, stored, expected = np.ones(lanes, dtype), np.zeros_like(source), np.zeros_like(source)
        sketch.store(loaded, zero, sketch.load(source, index, lanes, *mask, constant=step != 2, **access))
        sketch.store(stored, index, sketch.load(source, zero, lanes), *mask, **access)
        expected[where] = np.where(live, source[:lanes], 0)
        checks += [(step, loaded, np.where(live, source[where], 0)), (step, stored, expected)]
    sketch.run(backend)
    for step, actual, expected in checks:
        assert_array_equal(actual, expected, err_msg=f"step {step}")


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_updates(backend, dtype):
    rng = np.random.default_rng(0)
    terms, places, live = rng.integers(-99, 99, 256).astype(dtype), rng.integers(0, 40, 256), rng.random(256) < 0.8
    start = rng.integers(-50, 50, 40).astype(dtype)
    if "float" in dtype:
        terms[:6], start[:4] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], [np.nan, -np.nan, np.inf, -np.inf]
    sketch, checks = Sketch(), []
    at = sketch.position(4)
    index, value, mask = (sketch.load(array, at, 4) for array in (places, terms, live))
    for kind, function in [("sum", np.add), ("min", np.minimum), ("max", np.maximum)]:
        actual, expected = start.copy(), start.copy()
        function.at(expected, places[live], terms[live])
        sketch.op("update", "void", 4, sketch.at(actual, index), value, mask, detail=kind)
        checks.append((actual, expected))
    sketch.run(backend, 64)
    for actual, expected in checks:
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("unroll", [None, 4])
@pytest.mark.parametrize("backend", BACKENDS)
def test_loops_conditions_and_lanes(backend, unroll):
    out = np.zeros((30, 4))
    sketch = Sketch()
    row, total = sketch.position(), sketch.op("variable", "float64", 4)
    ramp = sketch.op("cast", "float64", 4, sketch.op("iota", "int32", 4))
    sketch.op("set", "void", 4, total, ramp)
    with sketch.inside(sketch.op("loop", "int64", 1, sketch.const(2), row, sketch.argument(3), detail=unroll)) as k:
        even = sketch.op("eq", "bool", 1, sketch.same("remainder", k, sketch.const(2)), sketch.const(0))
        with sketch.inside(sketch.op("if", "void", 1, even)):
            term = sketch.same("mul", sketch.op("cast", "float64", 1, k), sketch.argument(0.5))
            old = sketch.same("get", total)
            sketch.op("set", "void", 4, total, sketch.same("add", old, sketch.op("splat", "float64", 4, term)))
    mixed = sketch.same("permute", sketch.same("get", total), ramp, detail=(3, 0, 5, 1))
    lanes = [sketch.op("extract", "float64", 1, mixed, detail=lane) for lane in (1, 0, 2, 3)]
    sketch.store(out, sketch.position(4), sketch.op("join", "float64", 4, *lanes))
    sketch.run(backend, 30)
    sums = [sum(k / 2 for k in range(2, row, 3) if k % 2 == 0) for row in range(30)]
    assert out.tolist() == [[total, total + 3, 1, total + 1] for total in sums]


def block_sums(x, out, barrier=True):
    """Each warp adds up its values by exchanges, and all threads read both warps' sums from shared memory."""
    sketch, dtype = Sketch(threads=64), x.dtype.name
    total, thread = sketch.load(x, sketch.position(), constant=True), sketch.op("thread", "int32")
    for distance in (16, 8, 4, 2, 1):
        total = sketch.same("add", total, sketch.same("exchange", total, detail=distance))
    shared = sketch.op("scratch", "pointer", detail=16)
    slot = sketch.op("offset", "pointer", 1, shared, sketch.same("shr", thread, sketch.const(5, "int32")), detail=dtype)
    leads = sketch.op("eq", "bool", 1, sketch.same("and", thread, sketch.const(31, "int32")), sketch.const(0, "int32"))
    sketch.op("store", "void", 1, slot, total, leads)
    if barrier:
        sketch.op("barrier")
    both = sketch.op("load", dtype, 2, shared)
    halves = [sketch.op("extract", dtype, 1, both, detail=lane) for lane in range(2)]
    sketch.store(out, sketch.position(), sketch.same("add", *halves))
    return sketch


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_exchanges_and_shared_memory(backend, dtype):
    x = (np.arange(192) * (2**33 + 1 if dtype != "float32" else 1)).astype(dtype).reshape(3, 64)
    out = np.zeros_like(x)
    block_sums(x, out).run(backend, 3)
    assert_array_equal(out, np.broadcast_to(x.sum(axis=1, keepdims=True), x.shape))


def test_simulator_finds_a_write_to_constant_memory():
    x = np.ones(64)
    with pytest.raises(AssertionError, match="read as constant"):
        block_sums(x, x).run("simulator")


def test_simulator_finds_a_missing_barrier():
    with pytest.raises(AssertionError, match="race on shared"):
        block_sums(np.ones(64), np.ones(64), barrier=False).run("simulator")


@pytest.mark.parametrize(
    ("message", "spacing", "first", "access"),
    [("race on global", 0, 0, {}), ("outside the regions", 4, 2, {}), ("misaligned", 2, 1, {"aligned": True})],
)
def test_simulator_finds_bad_stores(message, spacing, first, access):
    sketch = Sketch(threads=4)
    index = sketch.same("add", sketch.position(spacing), sketch.const(first))
    sketch.store(np.zeros(15), index, sketch.const(1.0, "float64", 2), **access)
    with pytest.raises(AssertionError, match=message):
        sketch.run("simulator")
