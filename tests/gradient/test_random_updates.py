"""Random loops of updates that collide, follow data and read their own arrays, up to second derivatives.

A long run: `TKC_PROGRAMS=2000 pytest -n auto tests/gradient/test_random_updates.py`.
"""

import random

import numpy as np
import pytest

from tests.devices import assert_close, fresh_module
from tests.interpreted import arguments_for, check_derivatives, extended, kernel_of, spec_of
from tests.language.test_random_programs import COUNT, FIRST_SEED
from tkc.gradient import checkpoints
from tkc.ir.interpreter import run_kernel
from tkc.pipeline import adjoint

START = "(x: real[E], w: real[N, K], to: int[N, K], ptr: int[N + 1]) -> a, b:; a[i] = x[i]; b[i] = cos(x[i]) / 2"
ONE = ["t", "to[t, 0]", "wrap(2 * t + 1)"]
MANY = {  # subscripts of the left side, by the range of k
    "0:K": ["to[t, k]", "k", "wrap(t + k)", "k // 2", "to[wrap(t + 1), k]", "t"],
    "0:t % 3 + 1": ["to[t, k]", "k", "wrap(t + k)"],
    "ptr[t]:ptr[t + 1]": ["to[t, k]", "k"],
}


def statement(rng):
    array, other = rng.choice("ab"), rng.choice("ab")
    if rng.random() < 0.15:
        return f"{array}[i] = sin({array}[wrap(i + 1)] + {other}[i] * {other}[{rng.choice(ONE)}])"
    if rng.random() < 0.25:
        term = f"sin({rng.choice('ab')}[to[t, k]] * w[t, k])"
        value = f"{rng.choice(['sum', 'max', 'prod', 'logsumexp'])}[k in {rng.choice(list(MANY))}]({term})"
        return f"{array}[{rng.choice(ONE)}] {rng.choice(['=', '+=', 'max=', '*='])} tanh({value})"
    span, symbol = rng.choice(list(MANY)), rng.choice(["+=", "+=", "min=", "max=", "*=", "="])
    left, right = "k" if symbol == "=" else rng.choice(MANY[span]), rng.choice([*ONE, *MANY[span]])
    condition = rng.choice(["", "", " if w[t, k] > -0.5", f" if {other}[{rng.choice(MANY[span])}] < 0.4321"])
    return f"{array}[{left}] {symbol} sin({other}[{right}] + w[t, k]) where k in {span}{condition}"


def random_source(seed):
    rng = random.Random(seed)
    lines = [f"for {rng.choice(['', '-'])}t in 0:N{rng.choice(['', '', '', ' while t < 3 or a[0] > -0.1234'])}:"]
    for _ in range(rng.randint(1, 3)):
        inner = rng.choice(["", "", "", "", "for s in 0:2:", "for s in 0:t while b[s] < 0.789:"])
        lines += [f"> {inner}", f">> {statement(rng)}"] if inner else [f"> {statement(rng)}"]
    return "; ".join([START, *lines])


@pytest.fixture(params=range(FIRST_SEED, FIRST_SEED + (COUNT or 4)))
def drawn(request, monkeypatch):
    """A source and its arguments. Every other one is checkpointed."""
    if (seed := request.param) % 2:
        monkeypatch.setattr(checkpoints, "room_for_history", lambda state, given: 0)
    to = np.random.default_rng(seed).integers(0, 6, (5, 3))
    print(spec_of(source := random_source(seed)))
    return source, arguments_for(kernel_of(source), seed, to=to, ptr=np.array([0, 2, 2, 3, 1, 3]))


def test_derivatives_against_finite_differences(drawn):
    check_derivatives(kernel_of(drawn[0]), drawn[1], order=2)


def test_compiled_against_the_interpreter(tuned, drawn):
    source, arguments = drawn
    kernel = kernel_of(source)
    cotangents, backward = list(np.random.default_rng(0).normal(size=(2, 6))), adjoint(kernel)
    expected = *run_kernel(kernel, arguments), *run_kernel(backward, extended(backward, arguments, cotangents))
    compiled = tuned.prepare(fresh_module(spec_of(source), target=tuned.name), verify=True).f
    results, gradients = tuned.pull(compiled, list(arguments.values()), cotangents)
    for found, right in zip((*results, *gradients.values()), expected, strict=True):
        assert_close(found, right, atol=1e-12, scaled=1e-10)
