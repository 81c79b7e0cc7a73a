"""A large temporary that data picks from is stored or recomputed by the call's sizes, with the same results."""

import numpy as np
import pytest
import torch

import tkc
from tests.devices import assert_close, load_statements, step_names

LAYER = "h[n, k] = tanh(sum[d](x[n, d] * w[d, k]))"
POINTERS = np.array([0, 4, 4, 11, 19])


def rows(terms):
    return torch.stack([part.sum(0) for part in terms.split(np.diff(POINTERS).tolist())])


CASES = {
    "ragged rows": ("p: int[G + 1]", "y[g, k] = sum[n in p[g]:p[g + 1]](h[n, k])", [POINTERS], lambda h, p: rows(h)),
    "picked in ragged rows": (
        "p: int[G + 1], at: int[E]",
        "y[g, k] = sum[e in p[g]:p[g + 1]](h[at[e], k])",
        [POINTERS, np.arange(19) * 5 % 13],
        lambda h, p, at: rows(h[at]),
    ),
    "neighbours": (
        "at: int[G, S]",
        "y[g, k] = max[s](h[at[g, s], k])",
        [np.arange(24).reshape(4, 6) * 5 % 19],
        lambda h, at: h[at].amax(1),
    ),
    "through another temporary": (
        "at: int[E]",
        "g[n, k] = h[n, k]**2; y[e] = sum[k](g[at[e], k])",
        [np.arange(30) * 7 % 19],
        lambda h, at: h[at].square().sum(1),
    ),
}


def load(device, name, **tuning):
    integers, statements, _, _ = CASES[name]
    signature = f"x: real[N, D], w: real[D, K], {integers}"
    return load_statements(device, signature, LAYER, *statements.split("; "), **tuning)


def floats(rows=19, depth=5, width=7):
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, depth)), rng.standard_normal((depth, width))


def is_stored(module):
    return any(name.startswith("f_stored") for name in step_names(module))


@pytest.mark.parametrize("stores", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_both_programs_agree_with_pytorch(device, name, stores):
    module, (*_, integers, formula) = load(device, name, most_picked_ratio=8 * stores), CASES[name]
    x, w = floats()

    def peer(x, w):
        return formula((x @ w).tanh(), *map(torch.tensor, integers))

    expected, pullback = torch.func.vjp(peer, torch.tensor(x), torch.tensor(w))
    (found,), gradients = device.pull(module.f, [x, w, *integers], [expected.cos().numpy()])
    for ours, theirs in zip((found, *gradients.values()), (expected, *pullback(expected.cos())), strict=True):
        assert_close(ours, theirs.numpy(), rtol=1e-10, atol=1e-13)
    assert is_stored(module) == stores


@pytest.mark.parametrize("name", CASES)
def test_pytorch_transforms_the_stored_program(cpu, name):
    module, (*_, integers, formula) = load(cpu, name), CASES[name]
    (x, w), integers = map(torch.tensor, floats()), list(map(torch.tensor, integers))
    for transformed in (
        lambda f: torch.func.jvp(f, (x, w), (x.cos(), w.sin()))[1],
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x, w).square().sum()))(torch.stack([x, -2 * x])),
    ):
        ours = transformed(lambda x, w: module.f(x, w, *integers))
        torch.testing.assert_close(ours, transformed(lambda x, w: formula((x @ w).tanh(), *integers)))
    assert is_stored(module)


@pytest.mark.parametrize(
    ("sizes", "picks", "stores"),
    [((300, 20, 30), 150, True), ((300, 20, 30), 149, False), ((300, 1, 10), 300, True), ((300, 1, 40), 300, False)],
    ids=["half are picked", "fewer are picked", "a few times the arguments", "far larger"],
)
def test_it_is_stored_only_where_that_saves_work_and_fits(cpu, sizes, picks, stores):
    module, (x, w), at = load(cpu, "through another temporary"), floats(*sizes), np.arange(picks)
    assert_close(module.f(x, w, at), (np.tanh(x @ w)[at] ** 2).sum(1), rtol=1e-10)
    assert is_stored(module) == stores


def test_the_logits_of_labels_need_no_second_program():
    spec = f"kernel f(x: real[N, D], w: real[D, K], at: int[N]) -> y:\n    {LAYER}\n    y[n] = h[n, at[n]]\n"
    assert "def _f_either" not in tkc.compile_source(spec)
    assert "def _f_either" in tkc.compile_source(
        spec.replace("int[N]", "int[N, S]").replace("h[n, at[n]]", "sum[s](h[n, at[n, s]])")
    )


@pytest.mark.parametrize("stores", [True, False])
def test_a_stray_pick_is_an_error(device, stores):
    module = load(device, "through another temporary", most_picked_ratio=8 * stores)
    with pytest.raises(IndexError, match="subscript 19 is out of range"):
        device.call(module.f, *floats(), np.arange(20))


@pytest.mark.parametrize("batch", ["...", "B"])
def test_each_member_of_a_batch_picks_from_its_own_rows(cpu, batch):
    b = batch.lower()
    module = load_statements(
        cpu,
        f"x: real[{batch}, N, D], w: real[D, K], p: int[{batch}, G + 1]",
        f"h[{b}, n, k] = tanh(sum[d](x[{b}, n, d] * w[d, k]))",
        f"y[{b}, g, k] = sum[n in p[{b}, g]:p[{b}, g + 1]](h[{b}, n, k])",
    )
    x, w = floats()
    found = module.f(np.stack([x, -x]), w, np.stack([POINTERS, POINTERS]))
    expected = rows(torch.tensor(np.tanh(x @ w))).numpy()
    assert_close(found, np.stack([expected, -expected]), rtol=1e-10)
    assert is_stored(module)
