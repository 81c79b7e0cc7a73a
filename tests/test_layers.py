"""The layers of the compiler and of the runtime, read from their imports, also from those inside functions."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import jinja2
import pytest

ROOT = Path(__file__).resolve().parent.parent

# Top first. A file imports its own folder and the layers below. The names of one layer do not import each other.
COMPILER = [
    "__main__",
    "cli",
    "commands __init__",
    "editors",
    "compiler",
    "codegen syntax",
    "pipeline",
    "gradient parallel",
    "prepare gather tune_file",
    "ir",
    "diagnostics stack version",
    "runtime",
]
# Here the names of one layer may import each other, without a cycle. Below them all lie the other top-level files.
RUNTIME = [
    "kernel pickling",
    "frameworks",
    "call",
    "plan",
    "cpu cuda",
    "passes lower",
    "schedule trace llvm",
    "graph loops",
    "sizes",
]

FILES = {path.relative_to(ROOT).with_suffix("").parts: path for path in sorted((ROOT / "tkc").rglob("*.py"))}


@cache
def import_statements(file):
    return [
        node for node in ast.walk(ast.parse(FILES[file].read_bytes())) if isinstance(node, ast.Import | ast.ImportFrom)
    ]


def imported_files(file):
    for node in import_statements(file):
        package = ()
        if isinstance(node, ast.ImportFrom):
            package = (*(file[: -node.level] if node.level else ()), *(node.module.split(".") if node.module else ()))
        for alias in node.names:
            name = (*package, *alias.name.split("."))
            if name[0] == "tkc":
                candidates = [name, (*name, "__init__"), package, (*package, "__init__")]
                found = [candidate for candidate in candidates if candidate in FILES]
                assert found, f"{'/'.join(file)} imports {'.'.join(name)}, which does not exist"
                yield found[0]


@pytest.fixture(scope="module")
def imports():
    return {file: set(imported_files(file)) for file in FILES}


def crossings(imports, folder):
    """The imports between different children of the folder, each as the two children and the two files."""
    depth = len(folder)
    return [
        (file[depth], other[depth], f"{'/'.join(file)} imports {'/'.join(other)}")
        for file, others in imports.items()
        for other in others
        if file[:depth] == other[:depth] == folder and file[depth] != other[depth]
    ]


def depths(layers):
    return {name: depth for depth, layer in enumerate(layers) for name in layer.split()}


def test_the_compiler_imports_only_lower_layers(imports):
    depth = depths(COMPILER)
    assert {file[1] for file in FILES} == set(depth)
    assert [what for upper, lower, what in crossings(imports, ("tkc",)) if depth[upper] >= depth[lower]] == []


def test_the_runtime_imports_no_higher_layer(imports):
    depth, inside = depths(RUNTIME), [file for file in FILES if file[1] == "runtime"]
    assert {file[2] for file in inside if len(file) > 3} <= set(depth) <= {file[2] for file in inside}
    depth = {file[2]: len(RUNTIME) for file in inside} | depth
    assert [what for upper, lower, what in crossings(imports, ("tkc", "runtime")) if depth[upper] > depth[lower]] == []


def test_no_files_or_folders_import_each_other_in_a_cycle(imports):
    TopologicalSorter(imports).prepare()  # raises a CycleError that names the cycle
    for folder in {file[:-1] for file in FILES}:
        children = TopologicalSorter()
        for upper, lower, _ in crossings(imports, folder):
            children.add((*folder, upper), (*folder, lower))
        children.prepare()


def test_the_runtime_can_be_copied_under_any_name(imports):
    for file in (file for file in FILES if file[1] == "runtime"):
        assert all(other[1] == "runtime" for other in imports[file]), file
        for node in import_statements(file):
            if isinstance(node, ast.Import):
                assert all(alias.name.split(".")[0] != "tkc" for alias in node.names), file
            elif node.level:
                assert node.level <= len(file) - 2, file
            else:
                assert node.module.split(".")[0] != "tkc", file


def test_the_templates_folder_holds_only_jinja_templates():
    files = [path for path in (ROOT / "templates").rglob("*") if path.is_file()]
    assert files and [path for path in files if path.suffix != ".j2"] == []
    for path in files:
        jinja2.Environment().parse(path.read_text(encoding="utf-8"))
