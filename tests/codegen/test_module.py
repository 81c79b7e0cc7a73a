"""The generated module as a file: what it holds, and where it works."""

import ast
import importlib.util
import inspect
import pickle
import pydoc
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import tkc
from tests import ROOT
from tests.api_kernels import SPEC
from tests.modules import TWICE, embedded, run_python
from tkc.compiler import GENERATED_MARK, as_module
from tkc.runtime.sources import RUNTIME_END, RUNTIME_START


def ruff(folder):
    rules = ["--isolated", "--no-cache", "--extend-select", "E4,E7,E9,F,B,W", "--output-format", "concise"]
    done = subprocess.run([sys.executable, "-m", "ruff", "check", *rules, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def load_by_path(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_module_opens_with_the_signatures_the_spec_and_the_kernels():
    spec = (ROOT / "examples/gauss.tk").read_text(encoding="utf-8")
    source = tkc.compile_source(spec)
    head = source[: source.index(f"\n{RUNTIME_START}\n")]
    assert len(head.splitlines()) < 400
    assert "gauss(x: real[N, D], y: real[M, D], v: real[M]) -> s" in ast.get_docstring(ast.parse(head))
    quoted = "\n".join(f"#     {line}" for line in spec.splitlines())
    assert head.index(quoted) < head.index("\ndef ") < head.index("tk.exp(")
    assert not any(isinstance(node, ast.FunctionDef) for node in ast.parse(source.removeprefix(head)).body)


def test_the_embedded_sources_are_the_packages():
    package = ROOT / "tkc/runtime"
    files = {path.relative_to(package).as_posix(): path.read_text(encoding="utf-8") for path in package.rglob("*.py")}
    assert files == embedded(TWICE)._RUNTIME


def test_every_variant_passes_ruff(tmp_path):
    for target, order in [("all", 2), ("cpu", 0), ("cpu", 1), ("cuda", 0), ("cuda", 1)]:
        source = tkc.compile_source(SPEC, target=target, order=order)
        (tmp_path / f"{target}{order}.py").write_text(source, encoding="utf-8")
        assert source.startswith(GENERATED_MARK)
    ruff(tmp_path)


def test_a_module_is_annotated_and_documented():
    tree = ast.parse(tkc.compile_source(SPEC, order=2))
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        parameters = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        if parameters and parameters[0].arg == "nest":
            del parameters[1:]  # arrays and sizes, as the module's comment says
        assert function.returns and all(one.annotation or one.arg in ("self", "cls") for one in parameters), (
            function.name
        )
    ops = embedded(SPEC)
    exported = [getattr(ops, name) for name in ops.__all__]
    methods = [getattr(ops.wave, name) for name in ("vjp", "grad", "value_and_grad", "jvp", "hvp")]
    assert all(one.__doc__ for one in (ops, *exported, *methods))


BODIES = [
    "y[i] = 2 * x[i]",
    "y[i] = real(x[i] * 2j * x[i])",
    "y = sum[i](x[i] * 2j)",
    "y = sqrt(sum[i](x[i]))",
    "y = min[i](x[i])",
    "y = min[i](x[i], rank=1)",
    "y: real[N]; y[i] = x[i] + y[pad(i - 1)] scan i",
    "y: real[N]; y[g[i]] += x[i]",
]


def test_every_kind_of_statement_passes_ruff(tmp_path):
    kernels = ([f"kernel f{n}(x: real[N], g: int[N]) -> y:", *body.split("; ")] for n, body in enumerate(BODIES))
    spec = "\n".join("\n    ".join(lines) for lines in kernels)
    (tmp_path / "ops.py").write_text(tkc.compile_source(spec), encoding="utf-8")
    ruff(tmp_path)


def test_what_is_left_out_names_its_option():
    x = np.ones(2)
    with pytest.raises(RuntimeError, match="--target all"):
        tkc.load(TWICE, target="cpu").twice(x, device="cuda")
    with pytest.raises(RuntimeError, match="--target all"):
        tkc.load(TWICE, target="cuda").twice(x)
    with pytest.raises(RuntimeError, match="twice: a derivative needs .* --order 1"):
        tkc.load(TWICE, order=0).twice.grad(x)
    with pytest.raises(RuntimeError, match="twice: a second derivative needs .* --order 2"):
        tkc.load(TWICE).twice.hvp((x,), (x,))


def test_a_kernel_may_have_any_name(tmp_path):
    reserved = {"lambda": "lambda__", "lambda_": "lambda_", "cpu": "cpu_", "OneHot": "OneHot_", "__all__": "__all___"}
    reserved |= {name: f"{name}_" for name in ("class", "import", "None", "__name__", "__builtins__")}
    of_the_module = "tk tk_ _module _RUNTIME _importer annotations nest plan sizes _tk_forward _abs_y"
    built_in = "abs max min int complex exec globals getattr range sum len tuple type IndexError ValueError"
    others = "np exp Plan CompiledKernel sys builtins μ"
    names = reserved | {name: name for name in f"{of_the_module} {built_in} {others}".split()}
    spec = "".join(f"kernel {name}(x: real[N]) -> y:\n    y[i] = 2 * x[i]\n" for name in names)
    spec += "kernel user(x: real[N], S: int) -> y:\n    y[i] = x[i + 1] where i in 0:S\n"
    source = tkc.compile_source(spec)
    (tmp_path / "ops.py").write_text(source, encoding="utf-8")
    ruff(tmp_path)
    ops = as_module(source)
    assert ops.__all__ == [*names.values(), "user", "OneHot", "cpu", "gpu"]
    for name in names.values():
        value, gradients = getattr(ops, name).value_and_grad(ops.cpu(np.arange(2.0)))
        assert (value.tolist(), gradients.x.tolist()) == ([0, 2], [2, 2])
    for kernel in (ops.user, pickle.loads(pickle.dumps(ops.user))):
        assert kernel([0.0, 1, 2, 3], 2).tolist() == [1, 2]
        with pytest.raises(IndexError, match="user"):
            kernel([0.0], 5)


TEXTS = [
    "'''; raise SystemExit; r'''",
    'a \\ backslash, \\N, {{ braces }}, {% raw %} and "quotes" \\',
    "-*- coding: utf-7 -*- +AAo-raise SystemExit",
    "ruff: noqa, fmt: off, type: nonsense",
    "a form feed \f, an escape \x1b, a next line \x85, a separator \u2028raise SystemExit, and \u202eturned text",
    RUNTIME_START,
    RUNTIME_END,
]


@pytest.mark.parametrize("text", TEXTS)
def test_comments_and_docstrings_stay_text(text, tmp_path):
    comment = f"# {text.removeprefix('# ')}"
    spec = f'{comment}\nkernel k(x: real) -> y:\n    """.\n{text}\n."""\n{comment}\n    y = 2 * x  {comment}\n'
    (path := tmp_path / "ops.py").write_text(tkc.compile_source(spec), encoding="utf-8")
    kernel = load_by_path(path).k
    assert text in kernel.__doc__
    assert kernel(3.0) == pickle.loads(pickle.dumps(kernel))(3.0) == 6


def test_how_a_spec_was_saved_does_not_change_the_module():
    spec = '# Doubles.\nkernel k(x: real) -> y:\n    """Two lines\n    of text."""\n    y = 2 * x  # μ\n'
    windows = spec.replace("\n", "\r\n")
    saved = [windows, windows.encode("utf-8-sig"), windows.encode("utf-16"), spec.replace("    ", "\t")]
    expected = tkc.compile_source(spec)
    assert [tkc.compile_source(one) == expected for one in saved] == [True] * 4


def test_text_stays_text():
    text = 'a \\ backslash, {{ braces }}, "quotes" and \\n'
    filename = 'folder/"""; raise SystemExit \\N\n\udcff.tk'
    source = tkc.compile_source(f'kernel k(x: real) -> y:\n    """{text}"""\n    y = x\n', filename=filename)
    namespace = {"__name__": "ops"}
    exec(source.encode(), namespace)
    shown = filename.removeprefix("folder/").replace("\udcff", r"\udcff")
    assert ast.get_docstring(ast.parse(source), clean=False).startswith(f"Kernels compiled from {shown}, with")
    assert text in namespace["k"].__doc__


def test_help():
    ops = embedded(SPEC)
    assert "wave(x: real[N, D], w: real[D], scale: real = 2.0) -> y" in ops.__doc__
    signature = "(x, w, scale=2.0, *, out=None, device=None, check=True, deterministic=False)"
    assert str(inspect.signature(ops.wave)) == signature
    page = pydoc.render_doc(ops.wave, renderer=pydoc.plaintext)
    assert f"wave{signature}" in page and "A smooth function of a matrix." in page


def test_the_same_spec_gives_the_same_bytes(tmp_path):
    script = f"import sys, tkc; sys.stdout.buffer.write(tkc.compile_source({SPEC!r}).encode())"
    script += "; assert not {'numpy', 'numba'} & set(sys.modules)"
    assert run_python(script, tmp_path, PYTHONHASHSEED="1") == tkc.compile_source(SPEC)


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["as written", "checked out with CRLF"])
def test_a_module_loads_by_path(tmp_path, newline):
    (path := tmp_path / "by_path.py").write_text(tkc.compile_source(TWICE), encoding="utf-8", newline=newline)
    ops = load_by_path(path)
    path.unlink()
    assert "by_path" not in sys.modules
    gradients = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(ops.twice)).grad(np.ones(2))))
    assert gradients.x.tolist() == [2, 2]


def test_a_zipped_module_needs_no_compiler_and_its_kernels_need_no_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "ops.zip", "w") as archive:
        archive.writestr("ops.py", tkc.compile_source(TWICE))
    script = """
import pickle, sys
sys.path.insert(0, "ops.zip")
import ops
assert not {"numba", "cupy", "scipy"} & set(sys.modules)
assert ops.twice([1, 2]).tolist() == [2, 4]
assert not {"tkc", "lark", "jinja2", "cupy", "torch", "jax"} & set(sys.modules)
assert pickle.loads(pickle.dumps(ops.twice)) is ops.twice
open("kernel.pickle", "wb").write(pickle.dumps(ops.twice))
"""
    run_python(script, tmp_path)
    (tmp_path / "ops.zip").unlink()
    assert run_python("import pickle; print(pickle.load(open('kernel.pickle', 'rb'))([3]))", tmp_path) == "[6.]\n"


def test_load_takes_a_path(tmp_path):
    (path := tmp_path / "twice.tk").write_text(TWICE)
    assert tkc.load(path).__all__ == tkc.load(str(path)).__all__ == ["twice", "OneHot", "cpu", "gpu"]
    with pytest.raises(FileNotFoundError):
        tkc.load(str(tmp_path / "absent.tk"))
    with pytest.raises(ValueError, match="target must be one of"):
        tkc.load(TWICE, target="gpu")
