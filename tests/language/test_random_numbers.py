"""`philox`, `uniform` and `normal`: known answers, the same bits everywhere, and statistics."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from tests.devices import assert_close, check_against_torch
from tests.interpreted import kernel_of, spec_of
from tests.ir.test_printer import check_round_trip
from tests.numba_modules import broadly
from tkc.ir.interpreter import run_kernel

# From the known-answer tests of Random123: the counter, the key and the block.
PUBLISHED = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]
BLOCKS = """(c: int[N, 4], key: int[N, 2]) -> bits, u:;
    def seed(n) = key[n, 0] | key[n, 1] << 32;
    bits[n, w] = philox(seed(n), c[n, 0], c[n, 1], c[n, 2], 4 * c[n, 3] + w) where w in 0:4;
    u[n, w] = uniform(seed(n), c[n, 0], c[n, 1], c[n, 2], 4 * c[n, 3] + w) where w in 0:4"""


def test_the_published_answers(device):
    c, key, block = map(np.array, zip(*PUBLISHED, strict=True))
    for bits, u in (
        device.call(device.load(spec_of(BLOCKS)).f, c, key, device=device.name),
        run_kernel(kernel_of(BLOCKS), {"c": c, "key": key}),
    ):
        np.testing.assert_array_equal(bits, block)
        np.testing.assert_array_equal(u, (block >> 8) / 2**24)


DRAWS = """(x: real[N, M], at: int[M], seed: int) -> rows, columns, odd, alone, many, far, z:;
    rows[i, j] = x[i, j] + uniform(seed, i, j);
    columns[i, j] = x[i, j] + uniform(seed, j, i);
    odd[i, j] = x[i, j] + uniform(seed + j, 3 * j - 7);
    alone = x[0, 0] + uniform(seed);
    many[i, j] = x[i, j] + uniform(seed, i, 1, 2, 3, N, 5, 6, j);
    far[j] = x[0, j] + uniform(seed, at[j], at[j] + 1, -at[j], at[j]);
    z[i, j] = x[i, j] + normal(seed, i, j)"""


def draw_arguments(precision):
    at = np.random.default_rng(0).integers(-(2**62), 2**62, 80) >> np.arange(80) % 60
    return {"x": np.zeros((3, 80), precision), "at": at, "seed": -(2**62) + 12345}


def check_draws(found):
    *uniform, z = run_kernel(kernel_of(DRAWS), draw_arguments("float64"))
    for mine, expected in zip(found, uniform, strict=False):
        np.testing.assert_array_equal(mine, expected)
    assert_close(found[-1], z, rtol=1e-6 if found[-1].dtype == "float32" else 1e-13)


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_the_same_bits_in_every_precision_and_schedule(backend, precision):
    check_draws(backend.call(backend.load(spec_of(DRAWS), order=0).f, *draw_arguments(precision).values()))


def test_the_same_bits_when_printed():
    check_draws(check_round_trip(kernel_of(DRAWS), draw_arguments("float64")))


@broadly
def test_the_same_bits_in_numba(emitted):
    check_draws(emitted.call(emitted.load(spec_of(DRAWS), order=0).f, *draw_arguments("float32").values()))


SAMPLES = """
kernel samples(S: int, N: int) -> u, z:
    u[s, i, j] = uniform(s, i, j) where s in 0:S, i in 0:N, j in 0:N
    z[s, i, j] = normal(s, i, j) where s in 0:S, i in 0:N, j in 0:N

kernel relatives(N: int) -> u:
    u: real[8, N]
    u[0, j] = uniform(1, 0, j)
    u[1, j] = uniform(1, j)
    u[2, j] = uniform(1, 0, 0, j)
    u[3, j] = uniform(1 + 2**32, 0, j)
    u[4, j] = uniform(1, 2**32, j)
    u[5, j] = uniform(1, 0, j + 2**34)
    u[6, j] = uniform(1, 0, 0, 0, 0, j)
    u[7, j] = uniform(1, 1, 0, 0, 0, j)
"""
RARE = 1e-4  # the data is fixed, so a p-value below this is no bad luck of one run


def pair_test(a, b):
    """Pearson's test that the pairs fill a 16 x 16 grid evenly."""
    cells = (16 * a).astype(int) * 16 + (16 * b).astype(int)
    return stats.chisquare(np.bincount(cells.ravel(), minlength=256)).pvalue


def test_uniformity_and_independence(cpu):
    u, z = cpu.call(cpu.load(SAMPLES, order=0).samples, 16, 128)
    assert u.min() >= 0 and u.max() < 1
    steps = (u * 2**24).astype(int).ravel()
    found = [stats.kstest(u.ravel(), "uniform").pvalue, stats.kstest(z.ravel(), "norm").pvalue]
    found += [stats.chisquare(np.bincount(steps >> shift & 255)).pvalue for shift in (0, 8, 16)]
    found += [stats.normaltest(z.ravel()).pvalue, pair_test(u, special.ndtr(z))]
    for axis in range(3):  # neighbouring seeds, rows and columns, within one block and across blocks
        for distance in (1, 2, 4):
            runs = np.moveaxis(u, axis, 0).reshape(-1, 2, distance, u.size // u.shape[axis])
            found.append(pair_test(runs[:, 0], runs[:, 1]))
        found.append(pair_test(*(np.moveaxis(u, axis, 0)[start:-1:2][:7] for start in (1, 2))))
    assert min(found) > RARE and max(found) < 1 - RARE, found


def test_streams_that_differ_in_their_high_bits_or_their_length_are_independent(cpu):
    (u,) = cpu.call(cpu.load(SAMPLES, order=0).relatives, 20_000)
    assert min(pair_test(u[a], u[b]) for a in range(8) for b in range(a)) > RARE


ATTENTION = """
kernel attention(q: real[H, T, D], k: real[H, T, D], v: real[H, T, D]) -> y:
    s[h, i, j] = sum[d](q[h, i, d] * k[h, j, d]) / sqrt(D)
    y[h, i, e] = softmax[j if j <= i](s[h, i, j], v[h, j, e] / 0.75 if uniform(7, h, i, j) >= 0.25 else 0)

kernel kept(H: int, T: int) -> mask:
    mask[h, i, j] = uniform(7, h, i, j) >= 0.25 where h in 0:H, i in 0:T, j in 0:T
"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_attention_with_dropout(device, dtype):
    module = device.load(ATTENTION)
    (mask,) = device.call(module.kept, 2, 19, device=device.name)
    assert 0.7 < mask.mean() < 0.8

    def formula(q, k, v):
        s = (q @ k.mT / 8**0.5).masked_fill(torch.ones(19, 19).triu(1) > 0, -torch.inf)
        return (s.softmax(-1) * torch.tensor(mask) / 0.75) @ v

    check_against_torch(device, module.attention, formula, [(2, 19, 8)] * 3, dtype)
