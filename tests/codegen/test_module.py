"""The generated module as a file: what it holds, and where it works."""

import ast
import builtins
import importlib.util
import inspect
import os
import pickle
import pydoc
import subprocess
import sys
import zipfile
from collections import defaultdict

import numpy as np
import pytest
from tkc.codegen.bundle import runtime_names
from tkc.codegen.pieces import read_runtime_file, runtime_sources
from tkc.codegen.scopes import rename_globals

import tkc
from tests.api_kernels import SPEC
from tkc.compiler import GENERATED_MARK

TWICE = "kernel twice(x: real[N]) -> y:\n    y[i] = 2 * x[i]\n"


def python(script, folder, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, env=os.environ | environment, capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def ruff(folder):
    rules = ["--isolated", "--no-cache", "--extend-select", "E4,E7,E9,F,B,W", "--output-format", "concise"]
    done = subprocess.run([sys.executable, "-m", "ruff", "check", *rules, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_top_level_name_means_one_thing_across_the_runtime():
    meanings = defaultdict(set)
    for file in map(read_runtime_file, runtime_sources()):
        for item in file.imports:
            meanings[item.name].add((item.module.partition(".")[0], item.member))
        for piece in file.pieces:
            for name in piece.defines:
                meanings[name].add(file.name)
    assert {name: found for name, found in meanings.items() if len(found) > 1 or hasattr(builtins, name)} == {}


@pytest.mark.parametrize("name", runtime_sources())
def test_runtime_files_can_be_pasted(name):
    file = read_runtime_file(name)
    assert {item.module.partition(".")[0] for item in file.imports} <= {*sys.stdlib_module_names, "numpy"}
    for prefix in ("cpu_", "cuda_", "derivative"):
        assert name.startswith(prefix) or not any(other.startswith(prefix) for other in file.depends_on)
    for node in ast.walk(ast.parse(runtime_sources()[name])):
        if isinstance(node, ast.ImportFrom) and node.level:
            assert node.module and all(alias.asname is None and alias.name != "*" for alias in node.names)


def test_every_variant_passes_ruff_and_holds_only_its_parts(tmp_path):
    for target, order in [("all", 2), ("cpu", 0), ("cpu", 1), ("cuda", 0), ("cuda", 1)]:
        source = tkc.compile_source(SPEC, target=target, order=order)
        (tmp_path / f"{target}{order}.py").write_text(source)
        assert source.startswith(GENERATED_MARK)
        assert ("def load_cuda_routine" in source) == ("class CupyLibrary" in source) == (target != "cpu")
        assert ("def load_cpu_routine" in source) == (target != "cuda")
        assert ("def pull_back" in source) == (order > 0)
    ruff(tmp_path)


def test_a_module_is_annotated_and_documented():
    tree = ast.parse(tkc.compile_source(SPEC, order=2))
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        parameters = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        assert function.returns and all(one.annotation or one.arg in ("self", "cls") for one in parameters), (
            function.name
        )
    ops = tkc.load(SPEC)
    exported = [getattr(ops, name) for name in ops.__all__]
    methods = [getattr(ops.wave, name) for name in ("vjp", "grad", "value_and_grad", "jvp", "hvp")]
    assert all(one.__doc__ for one in (ops, *exported, *methods))


REDUCERS = "cuda_tiles sharing"
SUMS = f"{REDUCERS} products gemms cpu_blas cuda_blas riders waves"
FILES_NEEDED = {
    "y[i] = 2 * x[i]": "",
    "y[i] = real(x[i] * 2j * x[i])": "complexes",
    "y = sum[i](x[i])": SUMS,
    "y = sum[i](x[i] * 2j)": f"{SUMS} complexes complex_products",
    "y = sqrt(sum[i](x[i]))": f"{SUMS} cut_stages",
    "y = min[i](x[i])": f"{REDUCERS} dask_ordered torch_ordered",
    "y = min[i](x[i], rank=1)": f"{REDUCERS} ranking grouping",
    "y: real[N]; y[i] = x[i] + y[pad(i - 1)] scan i": "recurrences cuda_prefixes",
    "y: real[N]; y[g[i]] += x[i]": f"{SUMS} scatters cuda_prefixes",
}


@pytest.mark.parametrize("body", FILES_NEEDED)
def test_a_module_holds_only_the_features_that_it_uses(body, tmp_path):
    source = tkc.compile_source("\n    ".join(["kernel f(x: real[N], g: int[N]) -> y:", *body.split("; ")]), order=0)
    (tmp_path / "ops.py").write_text(source)
    optional = " ".join(FILES_NEEDED.values()).split()
    held = {name for name in optional if f"# {read_runtime_file(name).doc.splitlines()[0]}" in source}
    assert held == set(FILES_NEEDED[body].split())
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


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = f.x('x', x=x)  # x", "x_ = f.x('x', x=x_)  # x"),
        ("def x(x=x): return x", "def x_(x=x_): return x"),
        ("def f(y: x): return lambda: x", "def f(y: x_): return lambda: x_"),
        ("def f():\n    x = 1\n    return lambda: x", None),
        ("def f():\n    import x\n    return x", None),
        ("def f():\n    global x\n    x = 1", "def f():\n    global x_\n    x_ = 1"),
        ("def f(): return [(x := y) for y in z], x", None),
        ("[x for x in x]", "[x for x in x_]"),
        ("class A:\n    def x(self): return x\n    y = x", "class A:\n    def x(self): return x_\n    y = x"),
        ("'μ' + f'x {x}' + x", "'μ' + f'x {x_}' + x_"),
    ],
)
def test_renaming_respects_scopes(source, expected):
    assert rename_globals(source, {"x": "x_"}) == (expected or source)


def test_a_kernel_may_have_any_name(tmp_path):
    reserved = {"lambda": "lambda__", "lambda_": "lambda_", "cpu": "cpu_", "OneHot": "OneHot_", "__all__": "__all___"}
    plain = ["np", "range", "sum", "exp", "len", "tuple", "type", "Plan", "CompiledKernel", "sys", "dataclass", "μ"]
    names = reserved | {name: name for name in plain}
    assert {"np", "range", "exp", "Plan"} <= runtime_names("all", 1)
    spec = "".join(f"kernel {name}(x: real[N]) -> y:\n    y[i] = 2 * x[i]\n" for name in names)
    (tmp_path / "ops.py").write_text(tkc.compile_source(spec), encoding="utf-8")
    ruff(tmp_path)
    ops = tkc.load(spec)
    assert ops.__all__ == [*names.values(), "OneHot", "cpu", "gpu"]
    for name in names.values():
        value, gradients = getattr(ops, name).value_and_grad(ops.cpu(np.arange(2.0)))
        assert (value.tolist(), gradients.x.tolist()) == ([0, 2], [2, 2])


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
    ops = tkc.load(SPEC)
    assert "wave(x: real[N, D], w: real[D], scale: real = 2.0) -> y" in ops.__doc__
    signature = "(x, w, scale=2.0, *, out=None, device=None, check=True, deterministic=False)"
    assert str(inspect.signature(ops.wave)) == signature
    page = pydoc.render_doc(ops.wave, renderer=pydoc.plaintext)
    assert f"wave{signature}" in page and "A smooth function of a matrix." in page


def test_the_same_spec_gives_the_same_bytes(tmp_path):
    script = f"import sys, tkc; sys.stdout.buffer.write(tkc.compile_source({SPEC!r}).encode())"
    script += "; assert not {'numpy', 'numba'} & set(sys.modules)"
    assert python(script, tmp_path, PYTHONHASHSEED="1") == tkc.compile_source(SPEC).encode()


def test_a_module_loads_by_path(tmp_path):
    (path := tmp_path / "by_path.py").write_text(tkc.compile_source(TWICE))
    spec = importlib.util.spec_from_file_location("by_path", path)
    spec.loader.exec_module(ops := importlib.util.module_from_spec(spec))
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
    python(script, tmp_path)
    (tmp_path / "ops.zip").unlink()
    assert python("import pickle; print(pickle.load(open('kernel.pickle', 'rb'))([3]))", tmp_path).strip() == b"[6.]"


def test_load_takes_a_path(tmp_path):
    (path := tmp_path / "twice.tk").write_text(TWICE)
    assert tkc.load(path).__all__ == tkc.load(str(path)).__all__ == ["twice", "OneHot", "cpu", "gpu"]
    with pytest.raises(FileNotFoundError):
        tkc.load(str(tmp_path / "absent.tk"))
    with pytest.raises(ValueError, match="target must be one of"):
        tkc.load(TWICE, target="gpu")
