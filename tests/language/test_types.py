"""Narrow types, the types of results, and integers that shape nothing."""

import ml_dtypes
import numpy as np
import pytest

import tkc
from tests.devices import assert_close, fresh_module, passes_of, plans_of
from tests.interpreted import kernel_of, spec_of
from tests.numba_modules import broadly
from tkc.diagnostics import SpecError
from tkc.ir.interpreter import run_kernel
from tkc.ir.printer import format_kernel
from tkc.pipeline import adjoint
from tkc.syntax import read_spec

BF16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = {"i8": np.int8, "u8": np.uint8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
EDGES = [0.1, -2.7, 1 + 2**-11, 1 + 3 * 2**-8, 3e-8, 1e-40, 127.9, -128.9, 255.5, 65519, 65520, -4e4, 3e9, 3.4e38]
EDGES += [np.inf, -np.inf, np.nan]
CONVERTS = spec_of(
    "(x: real[N]) -> h, b, i8_, u8_, i16_, i32_, i64_:; h[i] = f32(f16(x[i])); b[i] = f32(bf16(x[i])); "
    + "; ".join(f"{name}_[i] = {name}(x[i])" for name in INTEGERS)
)


def saturated(values, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return [low if np.isnan(value) else int(min(max(float(value), low), high)) for value in values]


def check_conversions(x, results):
    with np.errstate(over="ignore"):
        for found, half in zip(results, (np.float16, BF16), strict=False):
            assert_close(found, x.astype(half).astype(found.dtype))
    assert [found.tolist() for found in results[2:]] == [saturated(x, dtype) for dtype in INTEGERS.values()]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_conversions_round_and_saturate(backend, dtype):
    results = backend.call(backend.load(CONVERTS, ptx=True).f, x := np.array(EDGES, dtype))
    assert [found.dtype for found in results] == ["float32", "float32", *INTEGERS.values()]
    check_conversions(x, results)


def test_conversions_in_the_interpreter():
    check_conversions(x := np.array(EDGES), run_kernel(read_spec(CONVERTS).kernels[0], {"x": x}))


X, K = np.array([1.5, -300.25, 0.1]), np.array([100, -100, 7])
F16, F32, I8 = X.astype("e"), X.astype("f"), K.astype("b")
RESULTS = [  # a kernel, its arguments, and its result
    ("(x: f16[N]) -> y:; y[i] = x[i] * 100000 / 100000", [F16], F16),
    ("(x: f16[N], b: bf16[N]) -> y:; y[i] = x[i] + b[i]", [F16, X.astype(BF16)], F16 + X.astype(BF16).astype("f")),
    ("(x: f16[N], w: real[N]) -> y:; y[i] = x[i] + w[i]", [F16, F16], 2 * F16),
    ("(x: f16[N], w: real[N]) -> y:; y[i] = x[i] + w[i]", [F16, X], F16 + X),
    ("(x: real[N]) -> y:; y[i] = bf16(x[i])", [X], X.astype(BF16)),
    (
        "(x: real[N]) -> y:; t: f16[N]; t[i] = x[i]; t[i] += 0.001; y[i] = f64(t[i])",
        [X],
        (F16 + np.float32(0.001)).astype("e").astype("d"),
    ),
    ("(x: f16[N]) -> y:; def g(u) = u deriv 2; e[i] = g(x[i]) * x[i]; y = grad(e, x)", [F16], 3 * F16),
    ("(k: int[N]) -> y:; y: i8 = 1; y *= k[i]", [K], np.int8(-128)),
    ("(k: i8[N]) -> y:; y[i] = k[i] * k[i]", [I8], K * K),
    ("(k: i8[N]) -> y:; y[i] = k[pad(i + 1)] where i in 0:N", [I8], np.int8([-100, 7, 0])),
    ("(k: i8[N]) -> y: i8:; y[i] = 2 * k[i]", [I8], np.int8([127, -128, 14])),
    ("(k: int[N]) -> y: like(k):; y[i] = 2 * k[i]", [I8], np.int8([127, -128, 14])),
    ("(k: int[N]) -> y:; y: u8[2]; y[i % 2] += 3 * k[i]", [K], np.uint8([255, 0])),
    ("(k: int[N]) -> y:; y: i8[N]; for t in 0:3:; > y[t] += 2 * k[t]; > y[t] -= k[t]", [K], np.int8([27, -28, 7])),
    ("(x: real[N], by: i16 = 2) -> y: u8:; y[i] = by * x[i]", [X], np.uint8([3, 0, 0])),
    ("(x: real[N]) -> y: f32:; y[i] = x[i]", [X], F32),
    ("(x: real[N]) -> y: f32:; y = sum[i](x[i] * 1000)", [F16], np.float32((F16.astype("f") * 1000).sum())),
    ("(x: real[N]) -> y: bool:; y[i] = int(x[i])", [X], np.array([True, True, False])),
    ("(x: real[N]) -> y: c64:; y[i] = x[i]", [X], X.astype("F")),
    ("(x: real[N], w: real[N]) -> y: like(x):; y[i] = x[i] + w[i]", [F16, F32], (F16 + F32).astype("e")),
    ("(x: real[N], w: real[N]) -> y: like(x):; y[i] = x[i] + w[i]", [I8, F32], I8 + F32),
    ("(z: complex[N], w: real[N]) -> y: like(z):; y[i] = z[i] * 1j", [F32, X], F32 * np.complex64(1j)),
]


@pytest.mark.parametrize(("source", "arguments", "expected"), RESULTS, ids=[row[0] for row in RESULTS])
def test_the_type_of_a_result(cpu, source, arguments, expected):
    (found,) = cpu.call(cpu.load(spec_of(source), order=0).f, *arguments)
    assert found.dtype == expected.dtype and found.tolist() == expected.tolist()


@broadly
def test_plain_numba(emitted):
    test_conversions_round_and_saturate(emitted, "float32")
    for row in RESULTS:
        test_the_type_of_a_result(emitted, *row)


NORM = """
kernel norm(x: real[..., D], g: real[D]) -> y: like(x), loss: f32:
    y[..., d] = x[..., d] * rsqrt(mean[e](x[..., e]**2)) * g[d]
    loss = sum[..., d](y[..., d]**2)
kernel caller(x: real[B, D], g: real[D]) -> y, loss:
    y, loss = norm(x, g)
"""


@pytest.mark.parametrize("name", ["norm", "caller"])
def test_half_activations_with_single_weights(device, name):
    import torch

    if device.name == "cuda" and not device.simulated:
        pytest.skip("CuPy has no bfloat16")
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(5, 8)).astype(BF16), rng.normal(size=8).astype("f")
    (y, loss), grads = device.pull(getattr(device.load(NORM), name), [x, g], [x, 1.0])
    assert [one.dtype for one in (y, loss, *grads.values())] == [BF16, np.float32, BF16, np.float32]
    tx, tg = (torch.tensor(one.astype("d"), requires_grad=True) for one in (x, g))
    exact = tx * torch.rsqrt((tx * tx).mean(-1, keepdim=True)) * tg
    wanted = [exact, (exact * exact).sum(), *torch.autograd.grad((exact * (exact + tx.detach())).sum(), (tx, tg))]
    for found, right in zip((y, loss, *grads.values()), wanted, strict=True):
        assert_close(found.astype("d"), right.detach().numpy(), rtol=2**-8 * (found.dtype == BF16), scaled=1e-6)


def test_a_gradient_passes_through_rounding(device):
    source = "(x: real[N], h: f16[N]) -> y: f32:; y[i] = f16(x[i])**2 * h[i]"
    _, grads = device.pull(device.load(spec_of(source)).f, [F32, F16 / 512], [1e-3])
    assert_close(grads["x"], 2e-3 * F16.astype("f") * (F16 / 512), rtol=1e-6)
    assert grads["h"].dtype == np.float16
    printed = read_spec(format_kernel(adjoint(kernel_of(source)))).kernels[0]
    assert_close(run_kernel(printed, {"x": X, "h": F16 / 512, "dy": np.full(3, 1e-3)})[0], grads["x"], rtol=1e-6)


def test_a_call_converts_arguments_and_results(cpu):
    spec = """
kernel inner(h: f16[N], k: i8) -> y: bf16:
    y[i] = h[i] * k
kernel f(x: real[N]) -> y:
    t = inner(x, 3)
    y[i] = f64(t[i])
"""
    assert cpu.load(spec).f(X).tolist() == (F16.astype("f") * 3).astype(BF16).astype("d").tolist()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((F32, I8, 1), TypeError, r"'x' must be f16 \(float16\), but has dtype float32"),
        ((F16, K, 1), TypeError, r"'k' must be i8 \(int8\), but has dtype int64"),
        ((F16, I8, 256), ValueError, "'n' is 256, which does not fit in u8"),
        ((F16, I8, 1.0), TypeError, "'n' is declared int"),
    ],
)
def test_a_pinned_type_takes_its_dtype_only(cpu, arguments, error, words):
    with pytest.raises(error, match=words):
        cpu.load(spec_of("(x: f16[N], k: i8[N], n: u8) -> y:; y[i] = x[i] * k[i] * n")).f(*arguments)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("(x: real) -> y: like(w):; y = x", "`w` is not an argument"),
        ("(x: real) -> y: like:; y = x", "`like` needs an argument"),
        ("(x: real) -> y: half:; y = x", "did you mean `f16`"),
        ("(x: real) -> y: f32[N]:; y = x", "a result has no extents"),
        ("(x: real) -> y: like(x):; y = x * 1j", "the result `y` is complex"),
        ("(z: complex) -> y:; y = f16(z)", "does not take complex"),
        ("(n: u8 = 300) -> y:; y = n", "does not fit in `u8`"),
        ("(k: i8[N]) -> y:; y = k[0]\nkernel g(k: int[N]) -> y:; y = f(k)", "may not hold this integer"),
    ],
)
def test_faults(source, words):
    with pytest.raises(SpecError, match=words):
        read_spec(spec_of(source))


def test_no_word_is_reserved(cpu):
    spec = spec_of("(like: real[N], f16: real, size: int) -> flat: like(like):; flat[i] = like[i] * f16 + size")
    assert cpu.load(spec).f(F32, 2.0, 1).tolist() == (F32 * 2 + 1).tolist()


STEP = "(x: real[N], t: int, seed: int = 0) -> y, h:; y[i] = x[i] * (0.5**t if t < 9 else 0)"
STEP += "; h[i] = xor(seed, i) where i in 0:N"


def test_an_integer_that_shapes_nothing_needs_one_plan(device):
    module = device.prepare(fresh_module(spec_of(STEP)))
    for t, seed in ((1, 2**62 + 1), (2, -5), (np.int32(10), 7)):
        y, h = device.call(module.f, X, t, seed=seed)
        assert_close(y, X * 0.5**t * (t < 9), rtol=1e-14)
        assert h.tolist() == [seed ^ i for i in range(3)]
    assert len(plans_of(module)) == 1


@pytest.mark.parametrize(
    "statement",
    [
        "y[i] = x[0] where i in 0:n",
        "y = sum[j in 0:n](x[wrap(j)])",
        "y[i] = x[(i + n) % N] where i in 0:N",
        "y[i] = sum[j if abs(i - j) < n](x[i] * x[j])",
        "y = sum[j](x[j]) if n else 0",
        "y = min[j](x[j], rank=n)",
        "y = 0; for t in 0:n:; > y += x[0]",
    ],
)
def test_an_integer_that_steers_a_schedule_stays_a_size(statement):
    assert tkc.load(spec_of(f"(x: real[N], n: int) -> y:; {statement}"), order=0).f.declaration.integers == ("n",)


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64"])
def test_rows_are_planned_alike_whatever_the_width_of_their_bounds(tuned, dtype):
    spec = spec_of("(x: real[E], ptr: int[N + 1]) -> y:; y[i] = sum[p in ptr[i]:ptr[i + 1]](x[p])")
    module = tuned.prepare(fresh_module(spec, order=0))
    assert tuned.call(module.f, X, np.array([0, 2, 3], dtype))[0].tolist() == [-298.75, 0.1]
    assert "split_reducers" not in passes_of(module)
