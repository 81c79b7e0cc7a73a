"""The command: exit statuses, messages, and what happens to the output file."""

import os
import py_compile
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests import ROOT
from tkc import __version__
from tkc.cli import main
from tkc.syntax import read_spec

GOOD = "kernel double(x: real[N]) -> y:\n    y[i] = 2 * x[i]\n"
BAD = "kernel double(x: real[N]) -> y:\n    y[i] = 2 * x[j]\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.tk").write_text(GOOD)
    Path("bad.tk").write_text(BAD)


def tkc(line, **options):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False, **options)


def in_a_process(line, before="", **options):
    program = f"{before}\nfrom tkc.cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", program, *line.split()], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--version", 0, f"tkc {__version__}"),
        ("explain good.tk --kernel double --size N=9", 0, "double_vjp"),
        ("check good.tk bad.tk", 1, "bad.tk:2:18: error: "),
        ("check none.tk bad.tk", 1, "bad.tk:2:18: error: "),
        ("check .", 1, "cannot read the spec"),
        *((f"{command} bad.tk", 1, "\nhelp: ") for command in ("compile", "explain", "adjoint", "verify", "bench")),
        ("compile none.tk", 1, "none.tk: error: cannot read the spec"),
        ("compile good.tk -o none/ops.py", 1, "cannot write the module"),
        ("compile good.tk -o .", 1, "cannot write the module"),
        ("compile good.tk -o good.tk --force", 1, "would overwrite the spec"),
        ("check", 2, "Missing argument"),
        ("compile good.tk --order 3", 2, "--order"),
        ("compile good.tk --target tpu", 2, "--target"),
        ("explain good.tk --kernel duoble", 2, "did you mean `double`?"),
        ("verify good.tk --size N", 2, "N=4096"),
        ("verify good.tk --size Q=3", 2, "Q"),
    ],
)
def test_status_and_message(line, status, words):
    result = tkc(line)
    assert result.exit_code == status
    assert words in (result.stderr if status else result.stdout)
    assert sorted(os.listdir()) == ["bad.tk", "good.tk"]


def test_success_is_silent_and_the_file_is_ordinary():
    assert [(result.exit_code, result.output) for result in map(tkc, ["check good.tk", "compile good.tk"])] == [
        (0, "")
    ] * 2
    assert Path("good.py").read_bytes() == tkc("compile good.tk -o -").stdout_bytes
    assert Path("good.py").stat().st_mode == Path("good.tk").stat().st_mode


def test_a_warning_does_not_fail():
    result = tkc("check -", input="kernel f(x: real[N], c: real) -> s:\n    s := x[i] + c")
    assert result.exit_code == 0
    assert result.stderr.startswith("<stdin>:2:17: warning: ")


def test_only_a_generated_file_is_replaced():
    Path("good.py").write_text("precious = 1\n")
    assert "--force" in tkc("compile good.tk").stderr
    assert Path("good.py").read_text() == "precious = 1\n"
    assert tkc("compile good.tk --force").exit_code == 0
    os.utime("good.py", (0, 0))
    stale = Path(py_compile.compile("good.py"))
    assert tkc("compile good.tk").exit_code == 0
    assert Path("good.py").stat().st_mtime > 0
    assert not stale.exists()


def test_a_link_is_followed_and_a_pipe_is_not_replaced():
    Path("link.py").symlink_to("target.py")
    tkc("compile good.tk -o link.py")
    assert Path("link.py").is_symlink()
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_bytes()), daemon=True)
    reader.start()
    tkc("compile good.tk -o pipe")
    reader.join(60)
    assert received == [Path("target.py").read_bytes()]


@pytest.mark.parametrize("fault", ["bad spec", "no room", "killed"])
def test_a_failure_leaves_the_old_output(fault):
    tkc("compile good.tk -o ops.py --order 0")
    old = Path("ops.py").read_bytes()
    before = {
        "bad spec": "",
        "no room": f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))",
        "killed": "import os; os.fsync = lambda file: os.kill(os.getpid(), 9)",
    }
    done = in_a_process(f"compile {'bad' if fault == 'bad spec' else 'good'}.tk -o ops.py", before[fault])
    assert done.returncode == (-9 if fault == "killed" else 1)
    assert "Traceback" not in done.stderr
    assert Path("ops.py").read_bytes() == old
    assert fault == "killed" or sorted(os.listdir()) == ["bad.tk", "good.tk", "ops.py"]


def test_the_bytes_do_not_depend_on_the_run():
    spec = ROOT / "benchmarks" / "workloads.tk"
    Path("all.tk").write_bytes(spec.read_bytes())
    runs = [in_a_process("compile all.tk -o -", env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert runs[0].returncode == 0
    assert runs[0].stdout == runs[1].stdout


def test_compiling_needs_no_numerical_library():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['numpy', 'numba', 'scipy', 'cupy']))"
    done = in_a_process("compile good.tk", blocked)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_adjoint_is_a_spec():
    Path("two.tk").write_text(GOOD + "kernel count(n: int) -> m:\n    m = n + 1\n")
    assert [kernel.name for kernel in read_spec(tkc("adjoint two.tk").stdout).kernels] == ["double_vjp"]


def test_doctor_names_what_is_missing(monkeypatch):
    from importlib import metadata

    def version(name, real=metadata.version):
        if name in ("scipy", "jax"):
            raise metadata.PackageNotFoundError(name)
        return real(name)

    monkeypatch.setattr(metadata, "version", version)
    result = tkc("doctor")
    assert result.exit_code == 1
    assert "pip install scipy" in result.stdout
    assert 'pip install ".[jax]" in a clone' in result.stdout
