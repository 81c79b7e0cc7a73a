"""`from file import name`, and the options of the command that go with it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tkc
from tkc.cli import main
from tkc.diagnostics import SpecError
from tkc.syntax import limits, read_spec

FILES = {
    "lib/units.tk": "const scale = 3\nconst taps = [1, 10]\n",
    "lib/physics.tk": """\
from units import scale, taps

def hidden(u) = u * u
def spring(u) = scale * hidden(u)

kernel energy(x: real[N], at: int[M]) -> e:
    e = sum[m](spring(x[at[m]]))
""",
    "main.tk": """\
from physics import (
    energy,
    spring as pull, taps,
)

const scale = 100
def hidden(u) = -u

kernel forces(x: real[N], at: int[M]) -> f, y:
    e = energy(x, at)
    f = grad(e, x)
    y = sum[k](taps[k] * pull(x[k])) + hidden(scale)
""",
    "other.tk": "from units import scale\nkernel from(import: real) -> as:\n    as = scale * import\n",
}
X, AT = np.array([1.0, 2.0]), np.array([1, 1])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lib").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)


def run(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_each_file_has_its_own_names_and_a_changed_import_is_noticed():
    module = tkc.load("main.tk", include=["lib"], order=0)
    assert [one.tolist() for one in module.forces(X, AT)] == [[0, 24], 23]
    assert not hasattr(module, "energy")
    with pytest.raises(IndexError, match=r"physics.tk:7, called at main.tk:10"):
        module.forces(X, AT + 1)
    Path("lib/units.tk").write_text(FILES["lib/units.tk"].replace("3", "4"))
    assert tkc.load("main.tk", include="lib", order=0).forces(X, AT)[0].tolist() == [0, 32]


def test_the_importers_folder_comes_first_and_text_looks_in_the_working_one():
    Path("units.tk").write_text("const scale = 5\n")
    spec = read_spec("from units import scale\nfrom physics import spring\n", include=["lib"], may_be_library=True)
    assert spec.imports == (Path("units.tk"), Path("lib/physics.tk"), Path("lib/units.tk"))


@pytest.mark.parametrize(
    ("line", "library", "words"),
    [
        ("from none import a", "", ["main.tk:1:6: error: there is no file `none.tk`", "-I DIR"]),
        ("from numpy import a", "", ["are built in"]),
        ("from one import aa as a", "def aaa(u) = u", ["main.tk:1:17: error: `one` has no `aa`", "`aaa`?"]),
        ("from one import a", "def a(u) = u +", ["one.tk:1:15: error: unexpected end"]),
        ("from one import a", "def a(u) = b", ["one.tk:1:12: error: unknown name `b`"]),
        ("from one import a", "def a(u) = u[0]", ["one.tk:1:12: error", "main.tk:3:9: note: `a` is used here"]),
        ("from one import a", "kernel a(u: real) -> v:\n    v = w", ["one.tk:2:9: error: unknown name `w`"]),
        ("from one import a", "from main import f as a", ["one.tk:1:6: error", "main.tk -> one.tk -> main.tk"]),
        ("from one import a, a as f", "def a(u) = u", ["`f` is defined twice", "another name"]),
        ("from one import a, *", "def a(u) = u", ["main.tk:1:1: error", "from physics import a, b"]),
    ],
)
def test_a_fault_gets_one_message_in_its_own_file(line, library, words):
    Path("one.tk").write_text(library)
    Path("main.tk").write_text(f"{line}\nkernel f(x: real) -> y:\n    y = a(x)\n")
    with pytest.raises(SpecError) as caught:
        tkc.load("main.tk")
    assert len(caught.value.diagnostics) == 1 and all(one in str(caught.value) for one in words), str(caught.value)


@pytest.mark.parametrize(("count", "padding"), [(limits.IMPORTED_FILES + 1, 0), (3, 800_000)])
def test_limits(count, padding):
    for n in range(count):
        Path(f"m{n}.tk").write_text(f"from m{n + 1} import a\nfrom m{n + 1} import a as b\n#{'-' * padding}")
    with pytest.raises(SpecError, match="imports exceed the limit"):
        read_spec("from m0 import a")


def test_a_pipe_is_not_read():
    os.mkfifo("pipe.tk")
    with pytest.raises(SpecError, match="no file `pipe.tk`"):
        read_spec("from pipe import a")


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("check -I lib main.tk lib/units.tk", 0, ""),
        ("adjoint other.tk -I lib", 0, "from_vjp"),
        ("compile lib/units.tk", 1, "only imported"),
        ("compile main.tk other.tk -o x.py", 2, "drop -o"),
        ("compile other.tk -o - --depfile x.d", 2, "name the module"),
        ("compile other.tk -I lib -o lib/units.tk --force", 1, "would overwrite"),
        ("compile other.tk -I lib --depfile main.tk", 1, "did not generate"),
    ],
)
def test_the_command(line, status, words):
    result = run(line)
    assert result.exit_code == status and words in result.output, result.output
    assert all(Path(name).read_text() == text for name, text in FILES.items())


def test_one_faulty_spec_does_not_stop_the_others():
    assert run("compile none.tk other.tk -I lib").exit_code == 1
    assert Path("other.py").exists()


def test_make_rebuilds_what_imports_a_changed_file():
    Path("lib").rename("my lib")
    Path("Makefile").write_text("%.py: %.tk\n\tfalse\n-include ops.d\n")
    arguments = ["compile", "main.tk", "other.tk", "-I", "my lib", "--depfile", "ops.d", "--order", "0"]
    subprocess.run([sys.executable, "-m", "tkc", *arguments], check=True)

    def stale():
        return [one for one in ("main.py", "other.py") if subprocess.run(["make", "-sq", one], check=False).returncode]

    assert stale() == []
    os.utime("my lib/physics.tk", (later := os.stat("other.py").st_mtime + 0.01, later))
    assert stale() == ["main.py"]
