"""Specs as people save them, and specs past the limits."""

import subprocess
import sys
from dataclasses import replace

import pytest

from tkc.diagnostics import SpecError
from tkc.syntax import limits, read_spec

SPEC = '''# A comment, with a μ.
const eps = 1e-5

kernel f(x: real[N],
         μ: real = 2) -> y:
    """One line.

    And another.
    """
    y[i] = x[i] * μ \\
        + (eps  # inside brackets
           * 2)
'''
SAVED = {
    "byte-order mark": SPEC.encode("utf-8-sig"),
    "mark in text": "\ufeff" + SPEC,
    "UTF-16": SPEC.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + SPEC).encode("utf-16-be"),
    "UTF-32": SPEC.encode("utf-32"),
    "UTF-32, big-endian": ("\ufeff" + SPEC).encode("utf-32-be"),
    "UTF-16 without a mark": SPEC.encode("utf-16-le"),
    "CRLF": SPEC.replace("\n", "\r\n"),
    "CR": SPEC.replace("\n", "\r"),
    "tabs": SPEC.replace("    ", "\t"),
    "trailing blanks": SPEC.replace("\n", " \t\n"),
    "no last newline": SPEC.rstrip(),
    "indented": "  " + SPEC.replace("\n", "\n  "),
    "micro sign": SPEC.replace("* μ", "* µ"),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_same_however_it_is_saved(form):
    assert replace(read_spec(SAVED[form]), text="") == replace(read_spec(SPEC), text="")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (SPEC.replace("μ", "é").encode("latin-1"), ":1:21: error: the file is not valid UTF-8: it has the byte 0xE9"),
        (b"\xef\xbb\xbf# caf\xe9", ":1:6: error: the file is not valid UTF-8: it has the byte 0xE9"),
        (SPEC.encode() + b"\0", "NUL bytes"),
        (SPEC.encode("utf-16")[:-1], "not valid UTF-16"),
        (SPEC + "# \udc80", "lone surrogate"),
        (SPEC + "\x1a", r"U\+001A"),
        (SPEC.replace("eps  #", "e\u200bps #"), "zero width space"),
    ],
)
def test_a_bad_encoding_is_named(data, words):
    with pytest.raises(SpecError, match=words):
        read_spec(data)


def formula(expression, before=""):
    return f"{before}kernel f(x: real[N], c: real) -> y:\n    y[i] = {expression}\n"


def doubling_defs(levels):
    return "def d0(u) = u * u\n" + "".join(f"def d{n + 1}(u) = d{n}(u + 1) * d{n}(u * 2)\n" for n in range(levels))


def calling_kernels(levels, body):
    first = "kernel k0(x: real) -> y:\n    y = x * x\n"
    return "".join(f"kernel k{n + 1}(x: real) -> y:\n{body.format(n)}" for n in reversed(range(levels))) + first


TOO_LARGE = {
    "bytes": lambda: formula("x[i]") + "#" * limits.FILE_BYTES,
    "brackets": lambda: formula("(" * 5000 + "x[i]" + ")" * 5000),
    "terms": lambda: formula(" + ".join(["c"] * 5000)),
    "signs": lambda: formula("-" * 5000 + "x[i]"),
    "comparisons": lambda: formula(" < ".join(["c"] * 5000)),
    "defs": lambda: formula("d60(x[i])", doubling_defs(60)),
    "calls": lambda: calling_kernels(60, "    t = k{0}(x)\n    y = k{0}(t)\n"),
    "call depth": lambda: calling_kernels(150, "    y = k{0}(x)\n"),
    "indices": lambda: formula("".join(f"sum[j{n} in 0:2](" for n in range(40)) + "x[i]" + ")" * 40),
    "power": lambda: formula("x[i] * 9**9**9**9"),
    "digits": lambda: formula("x[i] * " + "9" * 5000),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_past_a_limit_is_a_diagnostic(case):
    with pytest.raises(SpecError, match="limit|64 bits|up to") as caught:
        read_spec(TOO_LARGE[case]())
    assert len(str(caught.value)) < 2000


def test_a_long_formula_leaves_the_recursion_limit_alone():
    before = sys.getrecursionlimit()
    [kernel] = read_spec(formula(" + ".join(f"{n} * x[i + {n}]" for n in range(1000)))).kernels
    assert not kernel.requirements
    assert sys.getrecursionlimit() == before


def test_refusals_fit_in_a_gigabyte(tmp_path):
    for case, spec in TOO_LARGE.items():
        (tmp_path / f"{case}.tk").write_text(spec())
    capped = ["sh", "-c", 'ulimit -v 1000000 && exec "$@"', "sh", sys.executable, "-m", "tkc"]
    done = subprocess.run([*capped, "check", *tmp_path.iterdir()], capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert [case for case in TOO_LARGE if f"{case}.tk:" not in done.stderr] == [], done.stderr[-500:]
