"""Mutated specs. For a long run: TKC_FUZZ_COUNT=100000 pytest -n auto tests/test_fuzz.py"""

import os
import random
import re

import pytest

import tkc
from tests.programs import random_program
from tests.test_diagnostics import HEADER, IN_A_BODY, OTHER
from tests.test_syntax import HELPERS, VALUES
from tkc.diagnostics import SpecError

COUNT = int(os.environ.get("TKC_FUZZ_COUNT", "1000"))
BATCH = 250

_TOKEN = re.compile(r"\w+|\s+|\*\*|//|[-+:<>=!]=|->|.")
_EXTRA = """( ) [ ] , : = := += max= if else in where scan not and - ** // 0 -1 1j 1e999 9223372036854775807 pad clamp
    sum argmin rank= def const kernel real int bool True \\ # " ''' é ² N i y x"""
_SIGNATURE = "kernel f(x: real[N], w: real[K], a: real[N, K], g: int[N], m: bool[N], S: int, c: real) -> y:"


def mutated(seed):
    rng = random.Random(seed)
    text = rng.choice(
        [
            lambda: random_program(seed).spec,
            lambda: "\n    ".join([_SIGNATURE, *rng.choice(VALUES)[0].split("; ")]) + HELPERS * (rng.random() < 0.3),
            lambda: "\n    ".join([HEADER, *rng.choice(IN_A_BODY)[0].replace("§", "").split("; ")]) + f"\n{OTHER}",
        ]
    )()
    tokens = _TOKEN.findall(text)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, kind = rng.randrange(len(tokens)), rng.random()
        if kind < 0.6:  # a word for a word keeps the syntax, and so reaches the checker
            words = [n for n, token in enumerate(tokens) if token.isalnum()]
            tokens[rng.choice(words[len(words) // 8 :])] = rng.choice([tokens[rng.choice(words)], rng.choice("01Ni")])
        elif kind < 0.9:
            tokens[at : at + rng.randrange(3)] = [rng.choice([*_EXTRA.split(), "\n", "\n    ", ""])]
        else:
            tokens[at:at] = tokens[(start := rng.randrange(len(tokens))) : start + rng.randrange(12)]
    return "".join(tokens)


@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_a_damaged_spec_gives_a_module_that_imports_or_diagnostics(first):
    accepted = 0
    for seed in range(first, first + BATCH):
        try:
            module = tkc.load(mutated(seed) + "\n")
        except SpecError as error:
            assert re.match(r"<spec>:\d+:\d+: (error|warning): .+\n.*\n\s*\^+\nhelp: .", str(error)), seed
        except Exception as error:
            error.add_note(f"seed {seed}:\n{mutated(seed)}")
            raise
        else:
            assert all(callable(getattr(module, name)) for name in module.__all__), seed
            accepted += 1
    assert BATCH // 50 < accepted < BATCH // 2
