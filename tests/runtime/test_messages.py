"""An error of a call names the user's own array and the spec's line, whatever the passes made of them."""

import re
from functools import cache

import numpy as np
import pytest

import tkc
from tests.numba_modules import PYTHON
from tkc.runtime.messages import no_memory

HEAD = "kernel f(x: real[N], w: real[M], g: int[K], h: int[K]) -> y:"
CALLEE = "kernel take(table: real[L], at: int[J]) -> out:\n    out[i] = table[at[i]]"
# In each body, `h` makes one subscript stray.
STRAYS = {
    "one of two reads": ("a[i] = x[g[i]]; b[i] = x[h[i]]; y[i] = a[i] * b[i] + x[g[i] + 1]", "axis 0 of x", "3"),
    "recomputed": ("z[i, j] = x[i] * w[j] + j; y[k] = z[g[k], h[k]] + sum[j](z[0, j])", "axis 1 of z", "3"),
    "recomputed, unread": ("z[i, j] = x[i] + j where j in 0:M; y[k] = z[g[k], h[k]]", "axis 1 of z", "3"),
    "softmax": ("m[i] = logsumexp[j](x[i] * w[j]); y[k] = exp(x[h[k] * 0] * w[0] - m[h[k]])", "axis 0 of m", "3"),
    "version": ("u[i] = x[i]; u[0] = 1; y[k] = u[h[k]]; u[1] = 2; y[0] += u[1]", "axis 0 of u", "4"),
    "update": ("y: real[M]; y[g[k]] += 1; y[h[k]] += x[0]", "axis 0 of y", "4"),
    "loop": ("y[i] = x[i]; for t in 0:K:;     y[i] = y[i] * y[h[t]]", "axis 0 of y", "4"),
    "range": ("y[k] = sum[p in g[k]:h[k]](x[p])", "axis 0 of x", "2"),
    "left range": ("y: real[K, M]; y[k, j] = 1 where j in 0:h[k]", "axis 1 of y", "3"),
    "through a temporary": ("at[k] = h[k] + 1; y[k] = x[at[k]] + w[g[k]]", "axis 0 of x", "3"),
    "callee": ("t[i] = 2 * x[i]; a = take(t, g); y = take(t, h)", "axis 0 of table", "6, called at <spec>:4"),
}


def spec_of(body):
    return "\n    ".join([HEAD, *body.split("; ")]) + f"\n{CALLEE}" * ("take" in body)


@pytest.mark.parametrize("emit", ["default", "numba"])
@pytest.mark.parametrize(("body", "axis", "line"), STRAYS.values(), ids=STRAYS)
def test_a_stray_subscript(body, axis, line, emit):
    f = (tkc.load(spec_of(body), order=0) if emit == "default" else PYTHON.load(spec_of(body))).f
    with pytest.raises(IndexError) as caught:
        f(np.ones(3), np.ones(4), np.array([0, 1]), np.array([1, 9]))
    message = str(caught.value).replace("'", "")
    assert re.search(rf"(for|outside) {axis}, .* \(<spec>:{line}\)$", message), message


def test_a_test_of_the_sizes_names_its_file_and_line(tmp_path):
    (path := tmp_path / "o{p}s.tk").write_text("kernel f(x: real[N], S: int) -> y:\n    y = 1 + (\n        x[S])\n")
    with pytest.raises(IndexError, match=r"axis 0 of `x` runs from 5 to 5.* \(o\?p\?s.tk:3\)$"):
        tkc.load(path, order=0).f([1.0], 5)


@cache
def large():
    return tkc.load("""kernel f(x: real[N], S: int, R: int) -> y, z:
    counts: real[S]
    counts[wrap(i * i)] += x[i]
    y = counts[wrap(N)]**2
    z[r] = x[0] where r in 0:R""").f


@pytest.mark.parametrize(
    ("sizes", "words"),
    [((2**55, 1), r"288 PB for counts \(<spec>:2\)"), ((1, 2**55), r"for z \(<spec>:5\)"), ((2**61, 1), "for counts")],
)
def test_memory_that_runs_out(sizes, words):
    with pytest.raises(MemoryError, match=f"^f: cannot allocate an array of .*{words}"):
        large()(np.ones(2), *sizes)


def test_pytorchs_error_keeps_its_class():
    torch = pytest.importorskip("torch")
    with pytest.raises(RuntimeError, match=r"for z \(<spec>:5\)\n.*can't allocate"):
        large()(torch.ones(2), 1, 2**55)


@pytest.mark.parametrize(
    ("buffer", "words"),
    [
        ("saved:my_z_1@folded", " for the work on my_z (a.tk:3)"),
        ("z_dmy_z2_packed", " for the work on my_z (a.tk:3)"),
        ("grad:z", " for the gradient of z (a.tk:1)"),
        ("cublas", ""),
    ],
)
def test_no_inner_name_is_shown(buffer, words):
    origins = {"z": ("z", "a.tk:1"), "my_z": ("my_z", "a.tk:3")}
    assert no_memory("z", buffer, 2500, origins) == f"z: cannot allocate an array of 2.5 kB{words}"
