"""The interpreter's values of the functions that SciPy lacks, from their definitions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from tkc.runtime.interface import PHILOX_SCALES

_WORD = 2**32


def silu(x: Any) -> Any:
    return 0.0 if x == -np.inf else x * special.expit(x)


def dsilu(x: Any) -> Any:
    return float(x > 0) if np.isinf(x) else special.expit(x) * (1 + x * special.expit(-x))


def gelu(x: Any) -> Any:
    return 0.0 if x == -np.inf else x * special.ndtr(x)


def dgelu(x: Any) -> Any:
    return float(x > 0) if np.isinf(x) else special.ndtr(x) + x * np.exp(-x * x / 2) / math.sqrt(math.tau)


def di0e(x: Any) -> Any:
    """`i1e(x) - sign(x) * i0e(x)`, which would cancel for a large x, is a confluent hypergeometric function."""
    size = abs(x)
    if size > 1e8:
        return -np.sign(x) * (1 + 0.375 / size) * size**-1.5 / math.sqrt(8 * math.pi)
    return -np.sign(x) * special.hyp1f1(1.5, 2, -2 * size)


def philox_block(counter: Sequence[int], key: Sequence[int]) -> list[int]:
    """Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011), on words of 32 bits."""
    (a, b, c, d), (first, second) = counter, key
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = divmod(a * 0xD2511F53, _WORD), divmod(c * 0xCD9E8D57, _WORD)
        a, b, c, d = c_high ^ b ^ first, c_low, a_high ^ d ^ second, a_low
        first, second = (first + 0x9E3779B9) % _WORD, (second + 0xBB67AE85) % _WORD
    return [a, b, c, d]


def philox(seed: Any, *counters: Any) -> int:
    """Four neighbours along the last counter share a block. What does not fit in a word changes the key."""
    last, word = divmod(int(counters[-1]), 4)
    key, block = int(seed), []
    for counter, scale in zip((*map(int, counters[:-1]), last), PHILOX_SCALES, strict=True):
        key ^= counter // _WORD * scale
        block.append(counter % _WORD)
    return philox_block(block, (key % _WORD, key // _WORD % _WORD))[word]
