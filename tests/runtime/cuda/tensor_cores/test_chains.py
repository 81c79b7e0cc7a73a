"""A product, a function of it, a reducer and a second product, in one launch; and the tiles that such a chain skips."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tkc
from tests.devices import change_targets, passes_of, step_names, steps_of
from tests.runtime.cuda.tensor_cores.halves import DTYPES, FREE_STORES, SMALL_TILES, check, draw, load, tensor_notes
from tkc.runtime.plan.fingerprint import fingerprint

QKV = "q: real[H, T, D], k: real[H, S, D], v: real[H, S, E]"
SCORES = "s[h, i, j] = sum[d](q[h, i, d] * k[h, j, d]) / sqrt(D)"
PAIR = "a: real[N, D], b: real[M, D]"
RNG = np.random.default_rng(3)
DOCUMENTS, LENGTHS = np.repeat([0, 1, 2], [70, 9, 51]), np.array([33, 100])
BLOCKS = np.kron(RNG.random((5, 5)) < 0.4, np.ones((32, 32), bool))[:130, :130] | np.eye(130, dtype=bool)
LABELS = RNG.integers(0, 72, 40)


def attention(over="j", scores=SCORES):
    normaliser = f"z[h, i] = logsumexp[{over}](s[h, i, j])"
    return f"{scores}; {normaliser}; y[h, i, e] = sum[{over}](exp(s[h, i, j] - z[h, i]) * v[h, j, e])"


def softmax(s, mask=None):
    """A row without terms has the weights 0."""
    if mask is None:
        return s.softmax(-1)
    return s.masked_fill(~mask & mask.any(-1, keepdim=True), -torch.inf).softmax(-1) * mask


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def masked_attention(mask):
    def formula(q, k, v, *data):
        return softmax(scores(q, k), mask(torch.arange(q.shape[1])[:, None], torch.arange(k.shape[1]), *data)) @ v

    return formula


def plain_attention(q, k, v):
    return softmax(scores(q, k)) @ v


def grouped_capped(q, k, v):
    k, v = (array.repeat_interleave(2, 0) for array in (k, v))
    return softmax(3 * (scores(q, k) / 3).tanh(), torch.ones(q.shape[1], k.shape[1]).tril().bool()) @ v


def contrastive(a, b):
    s, label = a @ b.T, torch.arange(len(a))
    return (F.cross_entropy(s, label) + F.cross_entropy(s.T, label)) / 2


LOSS = (
    PAIR + ", label: int[N]",
    "y = mean[n](logsumexp[c](sum[d](a[n, d] * b[c, d])) - sum[d](a[n, d] * b[label[n], d]))",
    lambda a, b, label: F.cross_entropy(a @ b.T, label),
)
CONTRASTIVE = (
    "a: real[N, D], b: real[N, D]",
    "s[i, j] = sum[d](a[i, d] * b[j, d]); y = mean[i](logsumexp[j](s[i, j]) + logsumexp[j](s[j, i]) - 2 * s[i, i]) / 2",
    contrastive,
)
CASES = {
    "attention": (QKV, attention(), plain_attention, [(2, 64, 16), (2, 64, 16), (2, 64, 16)]),
    "odd sizes": (QKV, attention(), plain_attention, [(1, 67, 21), (1, 45, 21), (1, 45, 10)]),
    "own maximum": (
        QKV,
        f"{SCORES}; m[h, i] = stop_gradient(max[j](s[h, i, j])); p[h, i, j] = exp(s[h, i, j] - m[h, i])"
        "; y[h, i, e] = sum[j](p[h, i, j] * v[h, j, e]) / sum[j](p[h, i, j])",
        plain_attention,
        [(1, 40, 16), (1, 40, 16), (1, 40, 24)],
    ),
    "bias": (
        QKV + ", bias: real[T, S]",
        attention(scores=SCORES + " + bias[i, j]"),
        lambda q, k, v, bias: softmax(scores(q, k) + bias) @ v,
        [(2, 24, 16), (2, 40, 16), (2, 40, 16), (24, 40)],
    ),
    "grouped keys and capped scores": (
        "q: real[2 * G, T, D], k: real[G, T, D], v: real[G, T, E]",
        "s[h, i, j] = 3 * tanh(sum[d](q[h, i, d] * k[h // 2, j, d]) / sqrt(D) / 3)"
        "; z[h, i] = logsumexp[j if j <= i](s[h, i, j])"
        "; y[h, i, e] = sum[j if j <= i](exp(s[h, i, j] - z[h, i]) * v[h // 2, j, e])",
        grouped_capped,
        [(4, 72, 16), (2, 72, 16), (2, 72, 16)],
    ),
    "kernel sum": (
        PAIR + ", w: real[M, E]",
        "y[i, e] = sum[j]((1 + sum[d](a[i, d] * b[j, d]) / D)**2 * w[j, e])",
        lambda a, b, w: (1 + a @ b.T / a.shape[1]) ** 2 @ w,
        [(40, 24), (56, 24), (56, 3)],
    ),
    "points": (
        "a: real[N, 3], b: real[M, 3], w: real[M, E]",
        "y[i, e] = sum[j](exp(-sum[d]((a[i, d] - b[j, d])**2)) * w[j, e])",
        lambda a, b, w: (-((a[:, None] - b) ** 2).sum(-1)).exp() @ w,
        [(40, 3), (56, 3), (56, 24)],
    ),
    "perceptron": (
        PAIR + ", c: real[M], w: real[E, M]",
        "y[i, e] = sum[j](tanh(sum[d](a[i, d] * b[j, d]) / 4 + c[j]) * w[e, j])",
        lambda a, b, c, w: (a @ b.T / 4 + c).tanh() @ w.T,
        [(40, 24), (56, 24), (56,), (16, 56)],
    ),
    "mixture": (
        "x: real[N, D], mu: real[K, E], root: real[K, E, D]",
        "y[n] = logsumexp[k](-sum[e]((sum[d](root[k, e, d] * x[n, d]) / 4 - mu[k, e])**2) / 2)",
        lambda x, mu, root: (-((x @ root.mT / 4 - mu[:, None]) ** 2).sum(-1) / 2).logsumexp(0),
        [(40, 16), (3, 16), (3, 16, 16)],
    ),
    "whitened": (
        "x: real[N, D], mu: real[K, D], root: real[K, E, D]",
        "y[n, k] = sum[e](tanh(sum[d](root[k, e, d] * (x[n, d] - mu[k, d])) / 4)**2)",
        lambda x, mu, root: (((x - mu[:, None]) @ root.mT / 4).tanh() ** 2).sum(-1).T,
        [(72, 24), (3, 24), (3, 24, 24)],
    ),
    "sum over all pairs": (
        PAIR,
        "y = sum[i, j if i != j](softplus(sum[d](a[i, d] * b[j, d]) / 4))",
        lambda a, b: (F.softplus(a @ b.T / 4) * (1 - torch.eye(len(a), len(b), dtype=a.dtype))).sum(),
        [(40, 24), (56, 24)],
    ),
    "loss": (*LOSS, [(40, 24), (72, 24), LABELS]),
    "contrastive": (*CONTRASTIVE, [(40, 24), (40, 24)]),
}
MASKS = {
    "triangle": ("", "j if j <= i", lambda i, j: j <= i),
    "rows without terms": ("", "j if j < i - 70", lambda i, j: j < i - 70),
    "band": ("", "j if i - 40 < j <= i + 3", lambda i, j: (i - 40 < j) & (j <= i + 3)),
    "triangle as a range": ("", "j in 0:i + 1", lambda i, j: j <= i),
    "band as a range": ("", "j in max(i - 39, 0):min(i + 4, T)", lambda i, j: (i - 40 < j) & (j <= i + 3)),
    "band or first keys": ("", "j if j < 2 or abs(i - j) < 9", lambda i, j: (j < 2) | ((i - j).abs() < 9)),
    "documents": (
        ", doc: int[T]", "j if j <= i and doc[i] == doc[j]", lambda i, j, doc: (j <= i) & (doc[i] == doc[j]), DOCUMENTS
    ),
    "lengths": (", length: int[H]", "j if j < length[h]", lambda i, j, length: j < length[:, None, None], LENGTHS),
    "boolean": (", mask: bool[T, T]", "j if mask[i, j]", lambda i, j, mask: mask, BLOCKS),
}  # fmt: skip


def chain_count(module):
    return sum("chain" in note for note in tensor_notes(module))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_a_chain_and_its_gradients(gpu, name, dtype):
    signature, statements, formula, shapes = CASES[name]
    module = load(gpu, signature, statements, most_stored_pairs=2000 if name == "points" else 2**22, **SMALL_TILES)
    check(gpu, module, formula, draw(shapes, dtype), dtype)
    assert chain_count(module) >= 2


@pytest.mark.parametrize("kept", ["{v} * ({draw} >= 0.25) / 0.75", "{v} / 0.75 if {draw} >= 0.25 else 0"])
def test_dropout_stays_in_the_chain(gpu, kept):
    value = kept.format(v="v[h, j, e]", draw="uniform(7, h, i, j)")
    module = load(gpu, QKV, f"{SCORES}; y[h, i, e] = softmax[j if j <= i](s[h, i, j], {value})", **SMALL_TILES)
    draws = tkc.load("kernel u(N: int) -> y:\n    y[i, j] = uniform(7, 0, i, j) where i in 0:N, j in 0:N\n").u(40)

    def formula(q, k, v):
        return (softmax(scores(q, k), torch.ones(40, 40).tril().bool()) * torch.tensor(draws >= 0.25) / 0.75) @ v

    check(gpu, module, formula, draw([(1, 40, 16)] * 3, "bfloat16"), "bfloat16")
    assert chain_count(module) <= 5
    assert not any(name.endswith("_tiles") for name in step_names(module))


@pytest.mark.parametrize("name", MASKS)
def test_tiles_without_terms_are_skipped(gpu, name):
    more, over, mask, *data = MASKS[name]
    module = load(gpu, QKV.replace("S", "T") + more, attention(over), **SMALL_TILES)
    check(gpu, module, masked_attention(mask), draw([(2, 130, 16)] * 3 + data, "bfloat16"), "bfloat16")
    assert passes_of(module).count("skip_empty_tiles") >= chain_count(module) >= 4


@pytest.mark.parametrize("disable", [(), ("wgmma",)], ids=["wgmma", "mma.sync"])
@pytest.mark.parametrize("depth", [64, 80, 128, 256])
def test_the_usual_tiles(gpu, depth, disable):
    module = load(gpu, QKV, attention("j if j <= i"), ptx=True, disable=disable)
    check(gpu, module, masked_attention(MASKS["triangle"][2]), draw([(1, 136, depth)] * 3, "bfloat16"), "bfloat16")
    assert chain_count(module) >= 4


@pytest.mark.parametrize("name", ["attention", "loss", "contrastive"])
def test_a_chain_that_is_too_deep_stores_its_left_factor_in_panels(gpu, name):
    signature, statements, formula, shapes = CASES[name]
    shapes = [(*shape[:-1], 72) if isinstance(shape, tuple) else shape for shape in shapes]
    module = load(gpu, signature, statements, deepest_resident=32, tensor_panel_bytes=2048, **SMALL_TILES)
    check(gpu, module, formula, draw(shapes, "bfloat16", scale=0.5), "bfloat16")
    assert chain_count(module) >= 2


def test_a_long_stream_for_few_rows_is_cut_into_pieces(gpu):
    module = load(gpu, QKV, attention("j if j > 9 * i"), shortest_piece=1, **SMALL_TILES)
    formula = masked_attention(lambda i, j: j > 9 * i)
    check(gpu, module, formula, draw([(1, 24, 16), (1, 200, 16), (1, 200, 16)], "float16"), "float16")
    assert "split_reducers" in passes_of(module)


@pytest.mark.parametrize("deepest", [256, 8], ids=["fused", "stored"])
def test_huge_scores_pick_one_value(gpu, deepest):
    q, k, v = draw([(1, 40, 24)] * 3, "bfloat16")
    q, k = q * q.dtype.type(2**14), k * k.dtype.type(2**14)
    module = load(gpu, QKV, attention(), deepest_resident=deepest, **SMALL_TILES)
    (y,), gradients = gpu.pull(module.f, [q, k, v], [np.ones_like(v)])
    winners = (q[0].astype(float) @ k[0].astype(float).T).argmax(1)
    np.testing.assert_array_equal(y[0], v[0, winners])
    np.testing.assert_array_equal(gradients["v"][0, :, 0], np.bincount(winners, minlength=40))


@pytest.mark.parametrize("has_nan", [False, True], ids=["on tensor cores", "in the fallback"])
def test_huge_scores_beside_rows_and_keys_that_are_left_out(gpu, has_nan):
    """Only a NaN needs the fallback, although a row without terms overflows. Its scores have other last bits."""
    statement = f"{SCORES}; y[h, i, e] = softmax[j if j % 5 != 2 and i % 3 != 1](s[h, i, j], v[h, j, e])"
    module = load(gpu, QKV, statement, fallbacks=has_nan, **SMALL_TILES)
    q, k, v = draw([(1, 40, 37), (1, 40, 37), (1, 40, 8)], "bfloat16")
    k *= DTYPES["bfloat16"](2**27)
    scored = np.where(np.arange(40) % 5 != 2, q[0].astype(float) @ k[0].astype(float).T, -np.inf)
    v[0, 2] = np.nan if has_nan else 0
    _, gradients = gpu.pull(module.f, [q, k, v], [np.ones_like(v)])
    winners = scored.argmax(1)[np.arange(40) % 3 != 1]
    np.testing.assert_array_equal(gradients["v"][0, :, 0], np.bincount(winners, minlength=40))
    assert np.abs(gradients["q"].astype(float)).max() <= 2**27 and np.abs(gradients["k"].astype(float)).max() <= 1


def test_a_row_that_is_left_out_sets_no_flag(gpu):
    statement = f"{SCORES}; y[h, i, e] = softmax[j if i % 3 != 1](s[h, i, j], v[h, j, e])"
    module, flags = load(gpu, QKV, statement, **SMALL_TILES), []

    def noting_flags(target):
        usual = target.load

        def load_step(step, key, lower):
            if step.gate not in fingerprint(step.nest)[1]:
                return usual(step, key, lower)
            place = fingerprint(step.nest)[1].index(step.gate)
            return lambda stream, _, *words: flags.extend(target.read(words[place], 1, stream)())

        target.load = load_step

    change_targets(module, noting_flags)
    q, k, v = draw([(1, 40, 16)] * 3, "bfloat16", scale=12)
    gpu.pull(module.f, [q, k, v], [np.ones_like(v)])
    assert flags and not any(flags)


@pytest.mark.parametrize("fill", [-1e9, -3e38, -np.inf])
def test_keys_that_a_bias_hides(gpu, fill):
    bias = np.where(np.arange(72) < 40, fill, 0).astype(DTYPES["bfloat16"])
    module = load(gpu, QKV + ", bias: real[S]", attention(scores=SCORES + " + stop_gradient(bias[j])"), **SMALL_TILES)
    arrays = draw([(1, 24, 16), (1, 72, 16), (1, 72, 16), bias], "bfloat16")
    check(
        gpu, module, lambda q, k, v, bias: plain_attention(q, k[:, 40:], v[:, 40:]) + 0 * bias[-1], arrays, "bfloat16"
    )


@pytest.mark.parametrize("work", [0, 2**40], ids=["stored", "recomputed"])
def test_keys_and_values_outside_the_filter_may_be_nan(gpu, work):
    more, over, mask, lengths = MASKS["lengths"]
    clean = draw([(2, 24, 8), (2, 40, 8), (2, 40, 8), lengths], "bfloat16")
    q, k, v, _ = (array.copy() for array in clean)
    k[0, 33:] = v[0, 33:] = np.nan
    module = load(gpu, QKV + more, attention(over), fallbacks=True, most_fallback_work=work, **SMALL_TILES)
    check(gpu, module, masked_attention(mask), [q, k, v, lengths], "bfloat16", reference=clean)


def test_a_row_of_minus_infinity_is_nan_as_on_the_cpu(gpu):
    q, k, v = draw([(1, 16, 8)] * 3, "bfloat16")
    bias = np.where(np.arange(16) == 5, -np.inf, 0).astype(q.dtype)
    module = load(gpu, QKV + ", bias: real[T]", attention("j if j <= i", SCORES + " + bias[i]"), fallbacks=True)
    (y,) = gpu.call(module.f, q, k, v, bias)
    np.testing.assert_array_equal(np.isnan(y[0].astype(float)).all(1), np.arange(16) == 5)


@pytest.mark.parametrize("deepest", [256, 8], ids=["fused", "stored"])
def test_the_gradient_of_a_loss_that_is_nearly_0(gpu, deepest):
    """A label's probability rounds to 1, so it must meet the -1 first."""
    (b,) = draw([(72, 24)], "bfloat16")
    b = (4.2 * b.astype(float) / np.linalg.norm(b.astype(float), axis=1, keepdims=True)).astype(b.dtype)
    module = load(gpu, *LOSS[:2], deepest_resident=deepest, **SMALL_TILES)
    wide = lambda a, b, label: F.cross_entropy((a @ b.T).double(), label).to(a.dtype)  # noqa: E731
    check(gpu, module, wide, [b[LABELS], b, LABELS], "bfloat16")


def test_sums_that_are_compared_stay_off_the_tensor_cores(gpu):
    statements = "s[i, j] = sum[d](a[i, d] * b[j, d]); y[i] = sum[j](1 if s[i, j] == max[c](s[i, c]) else 0)"
    module = load(gpu, PAIR, statements)
    assert (gpu.call(module.f, *draw([(24, 40), (40, 40)], "bfloat16"))[0] == 1).all()


@pytest.mark.parametrize("width", [256, 264])
def test_a_second_product_that_is_wider_than_one_instruction(gpu, width):
    signature, statements, formula, _ = CASES["perceptron"]
    module = load(gpu, signature, statements, **SMALL_TILES)
    check(gpu, module, formula, draw([(40, 24), (24, 24), (24,), (width, 24)], "bfloat16"), "bfloat16")
    notes = dict(zip(step_names(module), (getattr(step, "note", "") for step in steps_of(module)), strict=True))
    assert ("chain" in notes.get("f_y", "")) == (width == 256)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_two_gradients_share_a_chain_in_any_order_of_the_arguments(gpu, order):
    signature, statements, formula, shapes = CASES["whitened"]
    formals = [part + "]" for part in signature.removesuffix("]").split("], ")]
    module = load(gpu, ", ".join(formals[n] for n in order), statements, **SMALL_TILES)

    def reordered(*arrays):
        return formula(*(arrays[order.index(n)] for n in range(3)))

    check(gpu, module, reordered, draw([shapes[n] for n in order], "float32"), "float32")
    assert "join_row_sums" in passes_of(module) and "f_dmu_product" not in step_names(module)


@pytest.mark.parametrize(("terms", "on_cores"), [(20, False), (40, True)])
def test_in_single_precision_a_shallow_product_under_a_short_sum_stays_off_the_tensor_cores(gpu, terms, on_cores):
    statement = "y[n, i] = sum[o](g[n, o] * tanh(sum[j](z[n, j] * w[o, i, j]) / 4))"
    signature, arrays = "g: real[N, O], z: real[N, J], w: real[O, I, J]", [(40, terms), (40, 17), (terms, 2, 17)]
    module = load(gpu, signature, statement, least_split_product=(17, 0), **SMALL_TILES)
    g, z, w = draw(arrays, "float32")
    expected = np.einsum("no,noi->ni", g, np.tanh(np.einsum("nj,oij->noi", z.astype(float), w) / 4))
    np.testing.assert_allclose(gpu.call(module.f, g, z, w)[0], expected, atol=2e-5)
    assert bool(tensor_notes(module)) == on_cores


@pytest.mark.parametrize("overflows", [None, 0, 2])
def test_the_pieces_of_a_chain_check_the_scores_that_each_column_takes(gpu, overflows):
    """The scores lack the axis `c`, yet the tiles that a block skips depend on it. The mean makes `c` an inner loop."""
    signature = PAIR + ", w: real[M], v: real[M, 3], owner: int[M]"
    score = "s[i, j] = sum[d](a[i, d] * (b[j, d] * w[j])**2)"
    statement = "y[i, c] = sum[j if owner[j] == c](tanh(s[i, j] / 1e5) * v[j, c]) * mean[d](a[i, d])"
    module = load(gpu, signature, f"{score}; {statement}", fallbacks=overflows is not None, **SMALL_TILES)
    change_targets(module, lambda target: setattr(target, "processors", 18))
    a, b, v = draw([(20, 16), (1536, 16), (1536, 3)], "float16")
    owner, w = np.arange(1536) // 512, np.full(1536, 30, a.dtype)
    if overflows is not None:
        b[owner == overflows, 0] = 10  # its square passes the largest half, and tanh would hide that
    s = a.astype(float) @ (b.astype(float) * 30).T ** 2
    expected = np.tanh(s / 1e5) @ (v * (owner[:, None] == np.arange(3))) * a.astype(float).mean(1, keepdims=True)
    np.testing.assert_allclose(gpu.call(module.f, a, b, w, v, owner)[0], expected, atol=0.03)
    assert "f_y_merge" in step_names(module) and "chain" in tensor_notes(module)[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("processors", [1, 132])
def test_deep_scores_are_stored_where_their_chain_would_leave_the_device_idle(gpu, processors, dtype):
    statement = "y[i] = sum[j](tanh(sum[d](a[i, d] * b[j, d]) / 8))"
    module = load(gpu, PAIR, statement, deepest_resident=16, **FREE_STORES | SMALL_TILES)
    change_targets(module, lambda target: setattr(target, "processors", processors))
    arrays = draw([(40, 200), (70, 200)], dtype)
    gpu.call(module.f, *arrays)
    assert any("chain" in note for note in tensor_notes(module)) == (processors == 1)
    assert tensor_notes(module)
    check(gpu, module, lambda a, b: (a @ b.T / 8).tanh().sum(1), arrays, dtype)


def test_the_gradient_of_a_scale_for_each_column_of_many_rows_is_no_chain_in_one_block(gpu):
    signature, statement = "x: real[N, D], w: real[F, D], a: real[D]", "y[n, f] = sum[d](x[n, d] * a[d] * w[f, d])"
    module = load(gpu, signature, statement, launch_terms=0, **SMALL_TILES)
    check(gpu, module, lambda x, w, a: x * a @ w.T, draw([(1100, 24), (16, 24), (24,)], "bfloat16"), "bfloat16")
    assert not any("chain" in note for note in tensor_notes(module))
