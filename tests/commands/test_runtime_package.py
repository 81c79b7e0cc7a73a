"""`tkc compile --runtime`: where the package goes, what it may replace, and the short modules that import it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests import ROOT
from tkc.cli import main
from tkc.commands.runtime_package import RUNTIME_FILE_MARK
from tkc.compiler import as_module, compile_spec
from tkc.runtime.sources import SOURCES
from tkc.syntax import read_spec

SPEC = "kernel double(x: real[N]) -> y:\n    y[i] = 2 * x[i]\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda file: None)
    Path("ops.tk").write_text(SPEC)
    Path("pkg").mkdir()


def compiled(*options):
    return CliRunner().invoke(main, ["compile", "ops.tk", *options], catch_exceptions=False)


def python(program, folder="."):
    """In a process that cannot import tkc."""
    command = [sys.executable, "-c", f"import sys; sys.modules['tkc'] = None\n{program}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("given", "package"),
    [("rt", "rt"), ("rt/", "rt"), ("pkg/rt", "rt"), ("./pkg/rt/", "rt"), ("{}/pkg/rt", "rt"), ("pkg/a/b", "a.b")],
)
def test_the_package_lies_beside_the_module(given, package):
    assert compiled("-o", "pkg/ops.py", "--runtime", given.format(Path.cwd())).exit_code == 0
    folder = Path("pkg", *package.split("."))
    assert sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*")) == sorted(SOURCES)
    assert f"    import {package} as tk\n" in Path("pkg/ops.py").read_text()


@pytest.mark.parametrize("given", ["rt", "pkg/a/b"])
def test_the_module_works_alone_and_inside_a_package(given):
    compiled("-o", "pkg/ops.py", "--runtime", given)
    Path("pkg/__init__.py").touch()
    program = "import ops as alone; sys.path.insert(0, '..'); from pkg import ops\n"
    program += "print(alone.tk.__name__, ops.tk.__name__, ops.double([1.0, 4.0]))"
    package = given.removeprefix("pkg/").replace("/", ".")
    assert python(program, "pkg").stdout == f"{package} pkg.{package} [2. 8.]\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *((["--runtime", name], "must lie beside the module") for name in (".", "", "..", "../rt")),
        (["--runtime", "other/rt", "-o", "pkg/ops.py"], "must lie beside the module"),
        *((["--runtime", name], "cannot import a package named") for name in ("my-rt", "a.b", "class", "\ufb01")),
        *((["--runtime", name], "would hide the module") for name in ("ops", "tkc", "numpy", "json")),
        (["--runtime", "helpers"], "would clash with helpers.py"),
        (["--runtime", "rt", "-o", "-"], "name the module with -o"),
        (["--runtime", "rt", "--emit", "numba"], "has no runtime"),
        (["--runtime", "rt", "-o", "none/ops.py"], "cannot write the module"),
        (["--runtime", "rt", "-o", "helpers.py"], "tkc did not generate this file"),
        (["--runtime", "notes"], "cannot write the runtime"),
    ],
)
def test_misuse_writes_nothing(options, words):
    Path("helpers.py").write_text("precious = 1\n")
    Path("notes").write_text("precious\n")
    before, result = files(), compiled(*options)
    assert result.exit_code in (1, 2) and words in result.stderr
    assert files() == before


@pytest.mark.parametrize("own", ["__init__.py", "helpers.py", "data/table.csv", "a generated module"])
def test_a_folder_of_the_users_is_taken_only_by_force_and_keeps_their_files(own):
    if own == "a generated module":
        compiled("-o", str(path := Path("pkg/edited.py")), "--emit", "numba")
    else:
        (path := Path("pkg", own)).parent.mkdir(exist_ok=True)
        path.write_text("" if own == "__init__.py" else "precious = 1\n")
    before, result = files(), compiled("--runtime", "pkg")
    assert result.exit_code == 1 and "pkg: error: tkc did not generate this folder" in result.stderr
    assert files() == before
    assert [compiled("--runtime", "pkg", *force).exit_code for force in (["--force"], [])] == [0, 0]
    assert own == "__init__.py" or path.read_bytes() == before[path]


def test_another_versions_runtime_is_reported_and_then_replaced():
    compiled("--runtime", "rt")
    current, kept = files(), Path("rt/kernel.py").stat()
    Path("rt/tuning.py").write_text(f"{RUNTIME_FILE_MARK}\nOLD = 1\n")
    Path("rt/gone.py").write_text(f"{RUNTIME_FILE_MARK}\n")
    Path("rt/cache.py").unlink()
    assert "ImportError: ops was generated for another version of the runtime" in python("import ops").stderr
    assert compiled("--runtime", "rt").exit_code == 0
    assert {path: data for path, data in files().items() if path.suffix != ".pyc"} == current
    assert Path("rt/kernel.py").stat().st_ino == kept.st_ino
    assert python("import ops").returncode == 0


def test_a_parallel_make_of_the_examples():
    names = ["csr", "gauss", "knn", "pooling"]
    for name in ("Makefile", *(f"{name}.tk" for name in names)):
        shutil.copy(ROOT / "examples" / name, "pkg")
    command = ["make", "-j4", "-C", "pkg", f"TKC={sys.executable} -m tkc"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert python(f"import {', '.join(names)}", "pkg").stderr == ""
    assert not list(Path().rglob("*.tmp"))


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.tk")), ids=lambda path: path.stem)
def test_an_examples_module_is_short_and_narrow(path):
    spec = read_spec(path.read_bytes())
    lines = compile_spec(spec, filename=path.name, package="tkc_runtime").splitlines()
    declared = lines.index("else:", start := lines.index("if TYPE_CHECKING:  # what editors see")) - start
    assert len(lines) - declared < 700 * len(spec.kernels) and declared < 60 * len(spec.kernels)
    assert [line for line in lines if len(line) > 120 and not line.startswith("#     ")] == []


def test_long_lines_are_wrapped_and_mean_the_same():
    names, doc = [f"a_rather_long_argument_{n}" for n in range(8)], """It's (very) [long], "and" \\t {odd} """ * 9 + "é"
    signature = ", ".join(f"{name}: real[EXTENT_OF_{name}]" for name in names)
    value = " + ".join(f"{n + 1} * {name}[{n}]" for n, name in enumerate(names))
    spec = read_spec(f'kernel f({signature}) -> y:\n    """{doc}"""\n    y = {value}')
    source = compile_spec(spec, filename="f.tk", package="tkc.runtime")
    assert [line for line in source.splitlines() if len(line) > 120 and not line.startswith("#     ")] == []
    f = as_module(source).f
    assert f.declaration.definition.doc == spec.kernels[0].doc
    assert f(*[list(map(float, range(8)))] * 8) == sum(n * (n + 1) for n in range(8))
