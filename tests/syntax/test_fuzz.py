"""Mutated specs. For a long run, which prints its progress: python -m tests.syntax.test_fuzz 100000"""

import argparse
import faulthandler
import gc
import random
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import count, islice

import tkc
from tests import ROOT, interpreted, loop_cases
from tests.batched_programs import random_batched_program
from tests.language import test_deriv, test_grad, test_products, test_softmax, test_tables, test_types
from tests.programs import random_program
from tests.syntax.test_diagnostics import HEADER, IN_A_BODY, OTHER
from tests.syntax.test_syntax import HELPERS, VALUES
from tkc.diagnostics import SpecError, SpecWarning
from tkc.stack import with_deep_stack

SLICE = 1000
HANG_SECONDS = 600

_DIAGNOSTIC = re.compile(r"(<spec>|.*\.tk):\d+:\d+: (error|warning): .+\n.*\n\s*\^+\nhelp: .")
_ITEM = re.compile(r"^\w+ (\w+).*(?:\n .*)*", re.MULTILINE)
_TOKEN = re.compile(r"\w+|\s+|\*\*|//|[-+:<>=!]=|->|.")
_EXTRA = """( ) [ ] , : = := += max= if else in where scan not and - ** // 0 -1 1j 1e999 9223372036854775807 pad clamp
    sum argmin rank= def const kernel real int bool True \\ # " ''' é ² N i y x
    for while -t ... from import as deriv grad softmax any like f16 bf16 u8 *= & | ~ << >> xor uniform"""
_SIGNATURE = "kernel f(x: real[N], w: real[K], a: real[N, K], g: int[N], m: bool[N], S: int, c: real) -> y:"
_WRITTEN = [
    *(case.source for module in (test_deriv, test_grad, test_products, test_softmax) for case in module.CASES),
    *(source for source, *_ in test_types.RESULTS),
]
_IMPORTING = """\
from gauss import gauss as blur
from transport import (
    potential,
)

kernel f(x: real[N, D], v: real[N]) -> s, dx:
    s = blur(x, x, v)
    dx = grad(s, x)
"""


def spec_of(header: str, body: str, helpers: str) -> str:
    """With only the helpers that it uses, so that the time and the mutations go to text that matters."""
    items = {item[1]: item[0] for item in _ITEM.finditer(helpers)}
    parts = ["\n    ".join([header, *body.split("; ")])]
    for part in parts:  # it grows, since a helper may use another
        parts += (items.pop(token) for token in _TOKEN.findall(part) if token in items)
    return "\n".join(parts)


def tables_in_use() -> list[str]:
    kernels = [item[0] for item in _ITEM.finditer(test_tables.SPEC) if item[0].startswith("kernel")]
    return [spec_of(kernel, "", test_tables.SPEC.partition("kernel")[0]) for kernel in kernels]


def mutated(seed: int) -> str:
    rng = random.Random(seed)
    text = rng.choice(
        [
            lambda: random_program(seed, has_loop=rng.random() < 0.3).spec,
            lambda: random_batched_program(seed).spec,
            lambda: interpreted.spec_of(rng.choice(_WRITTEN)),
            lambda: rng.choice(list(loop_cases.CASES.values())).spec,
            lambda: rng.choice([_IMPORTING, *tables_in_use()]),
            lambda: spec_of(_SIGNATURE, rng.choice(VALUES)[0], HELPERS),
            lambda: spec_of(HEADER, rng.choice(IN_A_BODY)[0].replace("§", ""), OTHER),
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
    return "".join(tokens) + "\n"


def distinct_mutants() -> Iterator[str]:
    seen = set()
    for spec in map(mutated, count()):
        if spec not in seen:
            seen.add(spec)
            yield spec


def is_accepted(spec: str) -> bool:
    """Raises unless the spec gives a module that imports, or a diagnostic."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SpecWarning)
            module = tkc.load(spec, include=[ROOT / "examples"])
    except SpecError as error:
        assert _DIAGNOSTIC.match(str(error)), spec
        return False
    except Exception as error:
        error.add_note(spec)
        raise
    assert all(callable(getattr(module, name)) for name in module.__all__), spec
    return True


def test_a_damaged_spec_gives_a_module_that_imports_or_diagnostics() -> None:
    accepted = sum(map(is_accepted, islice(distinct_mutants(), SLICE)))
    assert SLICE // 50 < accepted < SLICE // 2


def long_run(first: int, total: int) -> int:
    """The number of faults. It goes on after one, but a hang ends the process with a traceback."""
    outcomes = Counter(accepted=0, refused=0, faults=0)
    slowest = 0.0
    for done, spec in enumerate(islice(distinct_mutants(), first, first + total), 1):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        started = time.process_time()
        try:
            outcomes["accepted" if is_accepted(spec) else "refused"] += 1
        except Exception:
            outcomes["faults"] += 1
            traceback.print_exc()
        slowest = max(slowest, time.process_time() - started)
        if done % SLICE == 0 or done == total:
            print(f"{done}: {dict(outcomes)}, {time.process_time():.0f} s of CPU, slowest {slowest:.1f} s", flush=True)
            gc.collect()
    faulthandler.cancel_dump_traceback_later()
    return outcomes["faults"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compiles distinct mutated specs, always the same ones.")
    parser.add_argument("total", type=int)
    parser.add_argument("--first", type=int, default=0, help="how many to skip, to share a run between processes")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # at the default, the collector walks the cached runtime again and again
    sys.exit(with_deep_stack(long_run, options.first, options.total) > 0)  # one thread, not one for each spec
