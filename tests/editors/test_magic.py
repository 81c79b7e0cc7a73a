"""`%%tkc` in IPython. A shell changes its process for good, so it gets one of its own."""

import pytest

from tests.modules import run_python

pytest.importorskip("IPython")

SESSION = r"""
import contextlib, io
from IPython import InteractiveShell

shell = InteractiveShell.instance()
names = shell.user_ns

def run(cell):
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        return shell.run_cell(cell).success, shown.getvalue()

assert run("%load_ext tkc") == (True, "")
for factor in (2, 3):
    assert run(f"%%tkc\nkernel cube(x: real[N]) -> y:\n    y[i] = {factor} * x[i]**3") == (True, "")
    assert names["cube"]([2.0]).tolist() == [8 * factor]
assert not {"cpu", "gpu", "tk"} & set(names)

assert run("%%tkc ops --order 2\nkernel square(x: real) -> y:\n    y = x * x") == (True, "")
assert names["ops"].square.hvp((1.0,), (1.0,)).x == 2 and "square" not in names
assert run("%%tkc --emit numba\nkernel plain(x: real) -> y:\n    y = x") == (True, "") and "plain" in names

succeeded, shown = run("%%tkc\nkernel bad(x: real[N]) -> y:\n    y[i] = z[i]")
assert not succeeded and ":3:12: error: unknown array `z`" in shown and "Traceback" not in shown, shown
for _ in range(2):
    succeeded, shown = run("%%tkc\nkernel odd(w: real[M, N], b: real[M]) -> y:\n    y[m] := w[m, n] + b[m]")
    assert succeeded and ":3:" in shown and "warning" in shown, shown
for line in ("--order 3", "not-a-name"):
    succeeded, shown = run(f"%%tkc {line}\nkernel k(x: real) -> y:\n    y = x")
    assert not succeeded and line.split()[0] in shown, shown
"""


def test_a_session(tmp_path):
    run_python(SESSION, tmp_path, IPYTHONDIR=tmp_path)
