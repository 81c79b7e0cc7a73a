"""Scatters into small arrays that each block adds up in its shared memory, against NumPy in extended precision."""

import numpy as np
import pytest

from tests.devices import assert_close, load_statements, steps_of
from tkc.runtime.graph.printer import format_nest

UPDATE = "y[k] = start[k]", "y[at[n]] += x[n]"


def labels(gpu, bins):
    """Enough for every multiprocessor, and half of them in the last bin."""
    count = 17_001 if gpu.simulated else 2_000_001
    return np.minimum(np.random.default_rng(0).integers(0, 2 * bins, count), bins - 1)


def is_shared(ops):
    return any("shared memory" in step.note for step in steps_of(ops))


def exact(start, x, at):
    total = start.astype(np.clongdouble if start.dtype.kind == "c" else np.longdouble)
    with np.errstate(invalid="ignore"):
        np.add.at(total, at, x.astype(total.dtype))
    return total


@pytest.mark.parametrize("bins", [70, 256, 257, 1024, 1025])
def test_terms_that_a_plain_chain_would_lose(gpu, bins):
    ops = load_statements(gpu, "start: real[K], x: real[N], at: int[N]", *UPDATE, ptx=True, verify=True)
    at = labels(gpu, bins)
    start, x = np.ones(bins, "f"), np.full(len(at), 5.9e-8, "f")
    x[:4], at[:4] = [np.inf, np.inf, -np.inf, np.nan], [1, 2, 2, 3]
    assert_close(gpu.call(ops.f, start, x, at)[0], exact(start, x, at), rtol=1e-6)
    assert is_shared(ops) == (bins <= 1024)
    at[-1] = bins
    with pytest.raises(IndexError, match=f"subscript {bins} is out of range"):
        gpu.call(ops.f, start, x, at)


def test_complex_terms_and_a_fixed_order(gpu):
    ops, at = load_statements(gpu, "start: complex[K], x: complex[N], at: int[N]", *UPDATE), labels(gpu, 200)
    start, x = np.full(200, 1j, "F"), (np.arange(len(at)) % 7 - 0.1j).astype("F")
    for deterministic in (True, False):
        (found,) = gpu.call(ops.f, start, x, at, deterministic=deterministic)
        assert_close(found, exact(start, x, at), rtol=1e-6)
        assert is_shared(ops) != deterministic


def test_counts_of_an_image_under_a_filter(gpu):
    statements = "y: int[256]", "y[image[i, j]] += 2**40 + 1 where i in 0:H, j in 0:W if image[i, j] >= 0"
    ops, image = load_statements(gpu, "image: int[H, W]", *statements), labels(gpu, 257).reshape(3, -1) - 1
    expected = np.bincount(image[image >= 0], minlength=256) * (2**40 + 1)
    np.testing.assert_array_equal(gpu.call(ops.f, image)[0], expected)
    assert is_shared(ops)
    assert any("stage after" in format_nest(step.nest) for step in steps_of(ops))


@pytest.mark.parametrize("order", "CF")
def test_short_rows(gpu, order):
    statements = "y[k, d] = start[k, d]", "y[at[n], d] += x[n, d]"
    ops, at = load_statements(gpu, "start: real[K, D], x: real[N, D], at: int[N]", *statements), labels(gpu, 100)
    start, x = np.ones((100, 3), "f"), np.random.default_rng(0).random((len(at), 3), "f").copy(order)
    assert_close(gpu.call(ops.f, start, x, at)[0], exact(start, x, at), rtol=1e-6)
    assert is_shared(ops)
