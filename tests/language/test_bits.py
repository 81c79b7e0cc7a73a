"""The bit operators against Python's integers, and a hash grid against PyTorch."""

import numpy as np
import pytest
import torch
from scipy.linalg import hadamard

from tests.devices import assert_close, check_against_torch
from tests.interpreted import kernel_of, spec_of
from tests.ir.test_printer import check_round_trip
from tests.numba_modules import broadly


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


def left(a, count):
    return wrapped(a << count) if 0 <= count < 64 else 0


def right(a, count):
    return a >> count if 0 <= count < 64 else -(a < 0)


FORMULAS = {
    "a & b": lambda a, b: a & b,
    "a | ~b": lambda a, b: a | ~b,
    "xor(a, b)": lambda a, b: a ^ b,
    "a << b": left,
    "a >> b": right,
    "(a << 13) + (a << 63) + (a << 64) + (b << -1)": lambda a, b: wrapped(left(a, 13) + left(a, 63)),
    "(a >> 7) + (a >> 63) + (b >> 70)": lambda a, b: (a >> 7) + (a >> 63) + (b >> 70),
    "(a & 255) + (0xFFFFFFFF & b) + (a & 6) + (b & -1)": lambda a, b: wrapped(a % 256 + b % 2**32 + (a & 6) + b),
    "a | b & 12 << 1 + 1": lambda a, b: a | b & 48,
    "a & 1 == 0": lambda a, b: a & 1 == 0,
    "0 < (a & b) < 9": lambda a, b: 0 < (a & b) < 9,
    "(a > 0) & ~(b > 0) | (a == b)": lambda a, b: (a > 0 and b <= 0) or a == b,
    "xor(a > 0, b > 0)": lambda a, b: (a > 0) != (b > 0),
    "((a > 0) & b) < 1": lambda a, b: ((a > 0) & b) < 1,
    "(a % 9 << b % 40) >> (b % 50)": lambda a, b: (a % 9 << b % 40) >> (b % 50),
}
NUMBERS = [0, 1, -1, 5, -6, 31, 32, 63, 64, 2**31, -(2**31) - 1, 0x123456789ABCDEF, 2**63 - 1, -(2**63)]
ALL = f"(x: int[N], y: int[N]) -> {', '.join(f'r{n}' for n in range(len(FORMULAS)))}:;" + ";".join(
    f"def f{n}(a, b) = {formula}; r{n}[i] = f{n}(x[i], y[i])" for n, formula in enumerate(FORMULAS)
)


def check_operators(run, numbers=NUMBERS, dtype=np.int64):
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.array(numbers, dtype)] * 2))
    for (formula, exact), found in zip(FORMULAS.items(), run(x, y), strict=True):
        expected = np.array(list(map(exact, x.tolist(), y.tolist())))
        np.testing.assert_array_equal(found, expected, err_msg=formula, strict=True)


def test_operators(device):
    kernel = device.load(spec_of(ALL)).f
    check_operators(lambda x, y: device.call(kernel, x, y))
    check_operators(lambda x, y: device.call(kernel, x, y), [0, 1, -1, 7, 31, 33, 63, 64, 127, -128], np.int8)


def test_operators_interpreted_and_printed():
    check_operators(lambda x, y: check_round_trip(kernel_of(ALL), {"x": x, "y": y}))


WALSH = """
kernel walsh(x: real[1 << L], L: int) -> y, tree:
    y[i] = x[i]
    for s in 0:L:
        y[i] = y[xor(i, 1 << s)] + (-y[i] if i >> s & 1 else y[i])
    tree[k] = sum[i in k << 1:k + 1 << 1](x[i]) where k in 0:1 << L - 1
"""


def check_walsh(runner):
    x, kernel = np.random.default_rng(0).normal(size=16), runner.load(WALSH).walsh
    (y, tree), gradients = runner.pull(kernel, [x, 4], [x, None], wrt=("x",))
    for found, expected in ((y, hadamard(16) @ x), (gradients["x"], hadamard(16) @ x), (tree, x[::2] + x[1::2])):
        assert_close(found, expected, scaled=1e-13)
    for levels in (3, 62, 64, 2**40):
        with pytest.raises(ValueError):
            runner.call(kernel, x, levels)


def test_shifts_in_extents_ranges_and_subscripts(device):
    check_walsh(device)


@broadly
def test_in_numba(emitted):
    check_operators(lambda x, y: emitted.call(emitted.load(spec_of(ALL), order=0).f, x, y))
    check_walsh(emitted)


HASH_GRID = """
kernel encode(p: real[N, 3], table: real[L, T, F]) -> y:
    def at(n, d, l) = p[n, d] * (4 << l)
    def cell(n, d, l, c) = int(floor(at(n, d, l))) + (c >> d & 1)
    def weight(n, d, l, c) = 1 - abs(at(n, d, l) - cell(n, d, l, c))
    def slot(n, l, c) = xor(xor(cell(n, 0, l, c), cell(n, 1, l, c) * 2654435761), cell(n, 2, l, c) * 805459861) & T - 1
    y[n, l, f] = sum[c in 0:8](prod[d](weight(n, d, l, c)) * table[l, slot(n, l, c), f])
"""


def hash_grid(p, table):
    corners, levels = torch.cartesian_prod(*[torch.arange(2)] * 3), []
    for level, features in enumerate(table):
        at = p[:, None] * 4 * 2**level
        cell = at.floor().long() + corners
        slot = (cell[..., 0] ^ cell[..., 1] * 2654435761 ^ cell[..., 2] * 805459861) % len(features)
        levels.append(((1 - (at - cell).abs()).prod(-1, keepdim=True) * features[slot]).sum(1))
    return torch.stack(levels, 1)


def test_a_hash_grid(device):
    check_against_torch(device, device.load(HASH_GRID).encode, hash_grid, [(11, 3), (3, 32, 2)])
