"""Products whose weights are picked by keys or by segments, and their gradients, as grouped products."""

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from tests.devices import passes_of
from tests.runtime.cuda.tensor_cores.halves import (
    SMALL_TILES,
    check,
    draw,
    load,
    most_terms_off_tensor_cores,
    tensor_notes,
)

RNG = np.random.default_rng(4)
KEYS, PAIRS = RNG.choice([0, 1, 3], 90), RNG.integers(0, 4, (45, 2))
WEIGHTS = "x: real[N, D], w: real[E, F, D]"
SEGMENTS = "y: real[N, F]; y[n, f] += {} where e in 0:E, n in {}"
PRODUCT = "sum[d](x[n, d] * w[e, f, d])"


def picked(x, w, key):
    return (w[key] @ x[..., None])[..., 0]


def in_segments(x, w, start, stop, term=lambda product, e: product):
    rows = torch.arange(len(x))[:, None]
    return sum(((start[e] <= rows) & (rows < stop[e])) * term(x @ w[e].T, e) for e in range(len(w)))


def experts(x, router, w):
    scores, top = (x.double() @ router.double().T).topk(2)
    return (scores.softmax(1).to(x.dtype)[..., None] * picked(x[:, None], w, top)).sum(1)


def gated(x, w, u, gate, key):
    return (gate[..., None] * silu(picked(x[:, None], w, key)) * picked(x[:, None], u, key)).sum(1)


CASES = {
    "picked weights": (
        WEIGHTS + ", key: int[N]",
        "y[n, f] = sum[d](x[n, d] * w[key[n], f, d])",
        picked,
        [(90, 64), (4, 16, 64), KEYS],
    ),
    "two picks, odd sizes": (
        "x: real[N, D], w: real[E, D, F], gate: real[N, K], key: int[N, K]",
        "y[n, f] = tanh(sum[k, d](gate[n, k] * x[n, d] * w[key[n, k], d, f]) / 8)",
        lambda x, w, gate, key: ((gate[..., None] * picked(x[:, None], w.mT, key)).sum(1) / 8).tanh(),
        [(45, 21), (4, 21, 13), (45, 2), PAIRS],
    ),
    "weights and their steps, picked by one key": (
        WEIGHTS + ", key: int[N], step: real[E, F]",
        "y[n, f] = sum[d](x[n, d] * (w[key[n], f, d] * step[key[n], f]))",
        lambda x, w, key, step: picked(x, w * step[..., None], key),
        [(90, 24), (4, 16, 24), KEYS, (4, 16)],
    ),
    "weights less their zero points": (
        WEIGHTS + ", key: int[N], zero: real[E, F]",
        "y[n, f] = sum[d](x[n, d] * (w[key[n], f, d] - zero[key[n], f]))",
        lambda x, w, key, zero: picked(x, w - zero[..., None], key),
        [(90, 24), (4, 16, 24), KEYS, (4, 16)],
    ),
    "a gated layer": (
        WEIGHTS + ", u: real[E, F, D], gate: real[N, K], key: int[N, K]",
        "y[n, f] = sum[k](gate[n, k] * silu(sum[d](x[n, d] * w[key[n, k], f, d]))"
        " * sum[d](x[n, d] * u[key[n, k], f, d]))",
        gated,
        [(45, 24), (4, 16, 24), (4, 16, 24), (45, 2), PAIRS],
    ),
    "rows without a pick": (
        WEIGHTS + ", key: int[N]",
        "y[n, f] = sum[d](x[n, d] * w[key[n], f, d]) if key[n] >= 0 else 0",
        lambda x, w, key: picked(x, w, key) * (key >= 0)[:, None],
        [(90, 24), (3, 16, 24), KEYS - 1],
    ),
    "experts": (
        "x: real[N, D], router: real[E, D], w: real[E, F, D]",
        "s[n, e] = sum[d](x[n, d] * router[e, d]); top[n, k] = argmax[e](s[n, e], rank=k) where k in 0:2"
        "; z[n] = logsumexp[k](s[n, top[n, k]])"
        "; y[n, f] = sum[k](exp(s[n, top[n, k]] - z[n]) * sum[d](x[n, d] * w[top[n, k], f, d]))",
        experts,
        [(40, 8), (4, 8), (4, 16, 8)],
    ),
    "segments": (
        WEIGHTS + ", ptr: int[E + 1]",
        SEGMENTS.format(PRODUCT, "ptr[e]:ptr[e + 1]"),
        lambda x, w, ptr: in_segments(x, w, ptr, ptr[1:]),
        [(150, 64), (4, 16, 64), np.array([2, 70, 70, 73, 141])],
    ),
    "segments that overlap, with a gate and a bias": (
        WEIGHTS + ", gate: real[N], bias: real[E, F], start: int[E], stop: int[E]",
        SEGMENTS.format(f"gate[n] * {PRODUCT} + bias[e, f]", "start[e]:stop[e]"),
        lambda x, w, gate, bias, *ends: in_segments(x, w, *ends, lambda y, e: gate[:, None] * y + bias[e]),
        [(70, 21), (3, 13, 21), (70,), (3, 13), np.array([30, 0, 2**62]), np.array([70, 50, -(2**62)])],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_grouped_product_and_its_gradients(gpu, name):
    signature, statements, formula, shapes = CASES[name]
    module = load(gpu, signature, statements, **SMALL_TILES)
    check(gpu, module, formula, draw(shapes, "bfloat16"), "bfloat16")
    assert passes_of(module).count("group_products") >= 3
    assert len(tensor_notes(module)) >= 3


@pytest.mark.parametrize("name", ["weights less their zero points", "a gated layer"])
def test_the_gradient_of_the_rows_is_grouped_too(gpu, name):
    signature, statements, _, shapes = CASES[name]
    module, arrays = load(gpu, signature, statements, **SMALL_TILES), draw(shapes, "bfloat16")
    gpu.pull(module.f, arrays, draw([(shapes[0][0], 16)], "bfloat16"), wrt=["x"])
    assert most_terms_off_tensor_cores(module) < 90 * 16 * 24


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", ["picked weights", "segments"])
def test_other_dtypes(gpu, name, dtype):
    signature, statements, formula, shapes = CASES[name]
    module = load(gpu, signature, statements, **SMALL_TILES)
    check(gpu, module, formula, draw(shapes, dtype), dtype)
    assert "group_products" in passes_of(module)


@pytest.mark.parametrize(("second", "grouped"), [("ptr", 2), ("late", 1)])
def test_arrays_that_are_declared_together(gpu, second, grouped):
    """Bounds that are computed after a declaration cannot be checked in its place."""
    statements = (
        "h: real[N, F]; y: real[N, F]; late[e] = max[c if c <= e](ptr[c]) where e in 0:E + 1"
        f"; h[n, f] += {PRODUCT} where e in 0:E, n in ptr[e]:ptr[e + 1]; a[n, d] = tanh(h[n, d] / 4)"
        f"; y[n, f] += sum[d](a[n, d] * w[e, f, d]) where e in 0:E, n in {second}[e]:{second}[e + 1]"
    )
    module = load(gpu, "x: real[N, F], w: real[E, F, F], ptr: int[E + 1]", statements, **SMALL_TILES)
    arrays = draw([(90, 16), (4, 16, 16), np.array([2, 40, 40, 43, 85])], "bfloat16")
    gpu.call(module.f, *arrays)
    assert passes_of(module).count("group_products") >= grouped

    def formula(x, w, ptr):
        return in_segments((in_segments(x, w, ptr, ptr[1:]) / 4).tanh(), w, ptr, ptr[1:])

    check(gpu, module, formula, arrays, "bfloat16")


def test_a_function_of_each_segments_product_is_not_one_of_their_sum(gpu):
    signature, statements = WEIGHTS + ", start: int[E], stop: int[E]", f"tanh({PRODUCT} / 4)"
    module = load(gpu, signature, SEGMENTS.format(statements, "start[e]:stop[e]"), **SMALL_TILES)
    arrays = draw([(24, 8), (2, 8, 8), np.array([0, 5]), np.array([20, 24])], "bfloat16")
    check(gpu, module, lambda *given: in_segments(*given, lambda y, e: (y / 4).tanh()), arrays, "bfloat16")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("picked weights", np.append(KEYS[1:], 4), "subscript 4 is out of range for axis 0 of w"),
        ("picked weights", np.append(KEYS[1:], -1), "subscript -1 is out of range for axis 0 of w"),
        ("segments", np.array([0, 70, 70, 73, 151]), "subscript 150 is out of range"),
        ("segments", np.array([-1, 70, 70, 73, 150]), "subscript -1 is out of range"),
    ],
)
def test_a_bad_subscript_is_reported(gpu, name, data, message):
    signature, statements, _, shapes = CASES[name]
    with pytest.raises(IndexError, match=message):
        gpu.call(load(gpu, signature, statements, **SMALL_TILES).f, *draw([*shapes[:2], data], "bfloat16"))


def test_weights_that_no_row_picks_may_be_nan(gpu):
    signature, statements, formula, shapes = CASES["picked weights"]
    clean = draw([(90, 8), (4, 8, 8), KEYS], "bfloat16")
    x, w, key = (array.copy() for array in clean)
    w[2] = np.nan
    module = load(gpu, signature, statements, fallbacks=True, **SMALL_TILES)
    check(gpu, module, formula, [x, w, key], "bfloat16", reference=clean)


STEPS = CASES["weights and their steps, picked by one key"]


def test_two_arrays_that_one_key_picks_from_keep_the_value_grouped(gpu):
    module, (x, w, key, step) = load(gpu, *STEPS[:2], **SMALL_TILES), draw(STEPS[3], "bfloat16")
    gpu.call(module.f, x, w, key, step)
    assert tensor_notes(module)
    with pytest.raises(IndexError, match="subscript 4 is out of range for axis 0 of w"):
        gpu.call(module.f, x, w, key + 1, step)


def test_the_shorter_of_them_still_has_its_own_check(gpu):
    module = load(gpu, STEPS[0].replace("step: real[E, F]", "step: real[G, F]"), STEPS[1], **SMALL_TILES)
    with pytest.raises(IndexError, match="subscript 3 is out of range for axis 0 of step"):
        gpu.call(module.f, *draw([*STEPS[3][:3], (3, 16)], "bfloat16"))


@pytest.mark.parametrize("length", [63, 64])
def test_sequences_that_fill_a_tile_are_not_sorted_by_their_keys(gpu, length):
    signature = "x: real[B, N, D], w: real[E, F, D], key: int[B]"
    module = load(gpu, signature, "y[b, n, f] = sum[d](x[b, n, d] * w[key[b], f, d])", **SMALL_TILES)
    arrays = draw([(8, length, 16), (2, 64, 16), KEYS[:8] % 2], "bfloat16")
    gpu.call(module.f, *arrays)
    assert ("group_products" in passes_of(module)) == (length < 64)
    check(gpu, module, lambda x, w, key: x @ w[key].mT, arrays, "bfloat16")
