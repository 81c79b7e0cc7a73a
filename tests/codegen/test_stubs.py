"""What static tools see of a generated module."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

import tkc
from tkc.compiler import as_module

SPEC = '''
kernel pool(x: real[N], lambda: real, width: int = 2, out: real = 0.5) -> y, top:
    """Pools "x", \\n and all."""
    y[i] = lambda * x[width * i] + out
    top = max[i](x[i])

kernel odd(self: real = inf, __debug__: real) -> y:
    y = self * __debug__
'''


@pytest.fixture(scope="module")
def source():
    return tkc.compile_source(SPEC)


def test_the_declared_parameters_are_the_real_ones(source):
    ops, classes = (
        as_module(source),
        {one.name: one for one in ast.parse(source).body[-1].body[2:] if "name" in one._fields},
    )
    for method, option in (("__call__", "out"), ("vjp", "wrt"), ("grad", "wrt"), ("value_and_grad", "wrt")):
        [function] = [one for one in classes["_pool"].body if getattr(one, "name", "") == method]
        declared = ast.unparse(function.args).removeprefix("self, /, ")
        assert f"({re.sub(r': [^=,]+', '', declared)})" == str(ops.pool.declaration.signature(option))
    assert list(inspect.signature(ops.odd).parameters)[:2] == ["self", "__debug__"]


def test_mypy_knows_the_signature(source, tmp_path):
    (tmp_path / "ops.py").write_text(source, encoding="utf-8")
    lines = ["reveal_type(ops.pool([1.0], lambda_=2, out_=None))", "ops.pool.vjp(1, 2, wrt='x')", "ops.pool(1, 2, w=3)"]
    (tmp_path / "use.py").write_text("\n".join(["import ops", *lines, "ops.pool(1, 2, 0.5)"]))
    command = [sys.executable, "-m", "mypy", "--cache-dir=/dev/null", "--no-error-summary", "use.py"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert 'use.py:2: note: Revealed type is "tuple[Any, Any]"' in shown
    assert re.findall(r"(\w+).py:(\d+): error.*\[(.*)\]", shown) == [("use", "4", "call-arg"), ("use", "5", "arg-type")]


def test_jedi_shows_the_signature_and_the_docstring(source, tmp_path, monkeypatch):
    jedi = pytest.importorskip("jedi")
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    (tmp_path / "ops.py").write_text(source, encoding="utf-8")
    script = jedi.Script("import ops\nops.pool(", path=tmp_path / "use.py", environment=jedi.InterpreterEnvironment())
    [found] = script.get_signatures()
    assert [one.name for one in found.params] == list(inspect.signature(as_module(source).pool).parameters)
    assert found.docstring(raw=True).startswith('Pools "x", \\n and all.\n\nkernel pool(x: real[N], lambda: real,')
