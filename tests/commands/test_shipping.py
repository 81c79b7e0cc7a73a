"""Each way to install tkc, outside the checkout. The dependencies are this environment's, so nothing is fetched."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

import tkc
from tests import ROOT

SHIPPED = ("LICENSE", "README.md", "pyproject.toml", "grammars", "templates", "tkc")


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder):
    """It sees this one's packages but not their .pth files, and so not the editable tkc."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A repository of the working tree's files, with its wheel and sdist."""
    folder = tmp_path_factory.mktemp("project")
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    shutil.copy(ROOT / ".gitignore", folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "Release"]):
        run("git", *command, cwd=folder)
    run(sys.executable, "-m", "hatchling", "build", cwd=folder)
    return folder


@pytest.mark.parametrize("form", ["whl", "tar.gz", "git"])
def test_an_install_compiles_the_first_example_which_then_runs_without_it(project, tmp_path, form):
    source = f"git+{project.as_uri()}" if form == "git" else next(project.glob(f"dist/*.{form}"))
    installed, bare = environment(tmp_path / "installed"), environment(tmp_path / "bare")
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--ignore-installed"]
    run(installed / "python", "-m", "pip", "install", "--no-cache-dir", *options, source, cwd=tmp_path)
    for name in ("gauss.tk", "first.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)

    assert run(installed / "tkc", "--version", cwd=tmp_path) == f"tkc {tkc.__version__}\n"
    assert list(installed.parent.glob("lib/*/site-packages/tkc-*.dist-info/licenses/LICENSE"))
    run(installed / "tkc", "compile", "gauss.tk", cwd=tmp_path)

    find = "import importlib.util; print(importlib.util.find_spec('tkc'))"
    assert run(bare / "python", "-c", find, cwd=tmp_path) == "None\n"
    output = run(bare / "python", "first.py", cwd=tmp_path)
    assert float(output.split("mean density: ")[1].split()[0]) == pytest.approx(5**-1.5, rel=0.05)
