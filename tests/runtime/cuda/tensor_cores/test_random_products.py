"""Random products and chains on tensor cores, against the CPU in double precision. `TKC_PROGRAMS` sets how many."""

import random
import re

import numpy as np
import pytest

from tests.devices import change_targets, fresh_module, load_statements
from tests.language.test_random_programs import COUNT, FIRST_SEED
from tests.runtime.cuda.tensor_cores.halves import DTYPES, FREE_STORES, SMALL, SMALL_TILES, tensor_notes
from tests.runtime.cuda.tensor_cores.test_hidden_products import IN_PANELS

SIGNATURE = (
    "a: real[B, N, D], b: real[B, M, D], v: real[B, M, E], w: real[G, M, D], r: real[N], c: real[M], p: real[N, M], "
    "row: int[N], key: int[N], doc: int[M], length: int[B]"
)
LEFT = [
    "a[s, i, d]",
    "a[s, row[i], d]",
    "sin(a[s, i, d])",
    "a[s, i, d] * r[i]",
    "a[s, i, d] * c[wrap(d)]",
    "(a[s, i, d] if a[s, i, d] > 0 else a[s, i, d] * c[wrap(d)])",
    "tanh(a[s, i, d] * r[wrap(d)] + c[wrap(d)])",
    "(sin(a[0, i, d]) if length[s] > 9 else 0)",
    "a[0, pad(i - 1), d]",
    "a[s, i, D - 1 - d]",
    "a[s, max[k in 0:2](row[wrap(i + k)]), d]",
]
RIGHT = [
    "b[s, j, d]",
    "b[s // 2, j, d]",
    "b[s, j, d] / 2",
    "b[s, wrap(j + 3), d]",
    "w[key[i], j, d]",
    "(w[key[i], j, d] - w[key[i], 0, d])",
    "w[0, j, d] * c[j]",
    "(b[s, j, d] if sum[k in 0:3](doc[pad(j + k)]) > 2 else 0)",
]
TERMS = ["d", "d", "d", "d if d % 3 != 1", "d if d <= i", "d in 2:D"]
SCORES = ["{}", "{} + p[i, j]", "2 * tanh({})", "{} * c[j] - r[i]", "-{}**2", "{} - abs(i - j) / 16"]
FILTERS = [
    *("j", "j", "j if j <= i", "j if j > i + 2", "j if i - 20 < j <= i + 5", "j in 0:min(i + 1, M)", "j in 3:M"),
    *("j in max(i - 17, 0):min(i + 1, M)", "j if doc[j] == key[i]", "j if j < length[s]", "j if (i + j) % 3 != 0"),
    "j if j < 2 or doc[j] > key[i]",
]
VALUES = ["v[s, j, e]", "v[s, j, e] * c[j]", "cos(v[s, j, e])", "v[0, M - 1 - j, e]", "v[s, j, e] * r[i]"]
FACTORS = ["r[i]", "mean[d in 0:D](a[s, i, d]**2)", "max[d in 0:D](a[0, i, d])", "sum[k in 0:M](v[s, k, e]) / 8"]
USES = [
    "y[s, i, j] = tanh(t[s, i, j]) + c[j] where s in 0:B, i in 0:N, j in 0:M",
    "y[j, s, i] = t[s, i, j] * t[s, i, j] where s in 0:B, i in 0:N, j in 0:M",
    "y[s, i, e] = sum[{over}](sigmoid(t[s, i, j]) * {value}) where {rows}, e in 0:E",
    "y[s, i, e] = softmax[{over}](t[s, i, j], {value}) where {rows}, e in 0:E",
    "z[s, i] = logsumexp[{over}](t[s, i, j]) where s in 0:B, i in 0:N"
    "; y[i, s, e] = sum[{other}](exp(t[s, i, j] - z[s, i]) * {value}) if z[s, i] > -9 else 0"
    " where {rows}, e in 0:E",
    "y[s, i, e] = softmax[{over}](t[s, i, j], {value}) + softmax[{other}](t[s, i, j], v[s, j, e])"
    " where {rows}, e in 0:E",
    "y[s, i] = max(logsumexp[{over}](t[s, i, j]), -9) + mean[j in 0:M](t[s, i, j]**2) where s in 0:B, i in 0:N",
    "y[s] = sum[i in 0:N, {over}](softplus(t[s, i, j])) where s in 0:B",
    "y: real[B, N, M]; y[s, row[i], j] += tanh(t[s, i, j]) where s in 0:B, i in 0:N, j in 0:M",
    "y: real[B, N, E]; y[s, row[i], e] += sum[{over}](relu(t[s, i, j])**2 * {value}) where {rows}, e in 0:E",
    "y: real[N, M]; y[row[i], wrap(j + s)] += t[s, i, j] where s in 0:B, i in 0:N, j in 0:M if doc[j] != key[i]",
    "y[j, e] = sum[s in 0:B, i in 0:N](t[s, i, j] * a[s, i, wrap(e)] * p[i, j]) where j in 0:M, e in 0:E",
    "y[s, j] = logsumexp[i in 0:N](t[s, i, j]) where s in 0:B, j in 0:M",
    "y[s, i, e] = sum[{over}](t[s, i, j] * {value}) + sum[{other}](cos(t[s, i, j]) * v[s, j, e])"
    " where {rows}, e in 0:E",
    "y[s, i, e] = sum[{over}](tanh(t[s, i, j]) * {value} if doc[j] != e else 0) where {rows}, e in 0:E",
    "y[s, i, e] = sum[j in 0:M if doc[j] == e % 3](relu(t[s, i, j])**2 * {value}) * {factor} where {rows}, e in 0:E",
    "y[s, i, e] = sum[{over}](tanh(t[s, i, j] - v[s, j, e])) * {factor} where {rows}, e in 0:E",
    "y[s, i, e] = softmax[{over}](t[s, i, j] + v[s, j, e], {value}) * {factor} where {rows}, e in 0:E",
]  # fmt: skip


def random_statements(rng):
    score = f"(sum[{rng.choice(TERMS)}]({rng.choice(LEFT)} * {rng.choice(RIGHT)}) / sqrt(D))"
    over = rng.choice(FILTERS)
    parts = {
        "other": rng.choice([over, over, *FILTERS[:3]]),
        "value": rng.choice(VALUES),
        "factor": rng.choice(FACTORS),
    }
    use = rng.choice(USES).format(rows="s in 0:B, i in 0:N", over=over, **parts)
    return [f"t[s, i, j] = {rng.choice(SCORES).format(score)} where s in 0:B, i in 0:N, j in 0:M", *use.split("; ")]


def random_arguments(rng, dtype):
    B, N, M = rng.choice([1, 2, 3]), rng.choice([24, 40, 67]), rng.choice([24, 45, 72])
    D, E, G = rng.choice([8, 21, 32, 72]), rng.choice([3, 8, 20]), 3
    data = np.random.default_rng(rng.randrange(2**32))

    def real(*shape):
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.25 else list(range(len(shape)))
        return data.standard_normal([shape[axis] for axis in order]).astype(dtype).transpose(np.argsort(order))

    r, c = (real(size) * dtype(rng.choice([1, 1 / 16])) for size in (N, M))  # a small vector gets a scale in float16
    reals = [real(B, N, D), real(B, M, D), real(B, M, E), real(G, M, D), r, c, real(N, M)]
    doc = np.sort(data.integers(0, G, M))
    return [*reals, data.integers(0, N, N), data.integers(0, G, N), doc, data.integers(0, M + 1, B)]


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + (COUNT or 10)))
def test_a_random_product(gpu, seed):
    rng = random.Random(seed)
    statements, dtype = random_statements(rng), rng.choice(list(DTYPES))
    arguments, text = random_arguments(rng, DTYPES[dtype]), "\n    ".join(statements)
    limits = (
        SMALL | SMALL_TILES | rng.choice([{}, {}, {"deepest_resident": 16}, {"tensor_panel_bytes": 4096}, IN_PANELS])
    )
    limits |= FREE_STORES if seed % 2 else {}
    module = load_statements(gpu, SIGNATURE, *statements, verify=True, shortest_piece=rng.choice([1, 8]), **limits)
    processors = rng.choice([4, 132])  # with many, a sum is cut into pieces
    change_targets(module, lambda target: setattr(target, "processors", processors))
    exact = fresh_module(f"kernel f({SIGNATURE}) -> y:\n    {text}\n").f
    right, pullback = exact.vjp(*(one.astype(float) if one.dtype.kind != "i" else one for one in arguments))
    cotangent = np.random.default_rng(seed).standard_normal(right.shape).astype(DTYPES[dtype])
    (value,), gradients = gpu.pull(module.f, arguments, [cotangent])
    tolerance = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 2e-5}[dtype]
    expected = {"y": right, **pullback(cotangent.astype(float))._asdict()}
    scale = max(np.abs(one).max() for one in expected.values()) / 8  # for a gradient that cancels to nothing
    least = 2.0**-24 if dtype == "float16" else 0  # the last place of a subnormal result
    for name, found in {"y": value, **gradients}.items():
        error, size = (np.abs(one).max() for one in (found.astype(float) - expected[name], expected[name]))
        assert error <= max(tolerance * max(size, scale), least), f"{name} in {dtype}:\n    {text}"
    checks_in_a_band = "row[" in text and ":min(i + 1, M)" in text  # which `ranges.py` cannot fix
    assert tensor_notes(module) or checks_in_a_band or "key[i], j" in text or re.search(r"[+-] v\[s, j, e\]", text)
