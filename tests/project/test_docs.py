"""Runs the examples of each page: its `tk` blocks are the module `ops`, and its `python` blocks one script.

A `py` block quotes a module that is generated from the page's spec, with `...` for what it leaves out.
"""

import re
import sys
import textwrap
from pathlib import Path

import pytest

import tkc
from tests import ROOT
from tests.modules import embedded


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:tk|python)")], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if spec := "\n".join(blocks(page, "tk")):
        Path("ops.tk").write_text(spec, encoding="utf-8")
        monkeypatch.setitem(sys.modules, "ops", embedded(spec, filename="ops.tk", order=2))
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"{page.name}, Python block {number}", "exec"), names)


@pytest.mark.parametrize(("name", "emit"), [("README.md", "numba"), ("docs/architecture.md", "default")])
def test_excerpts_are_what_is_generated(name, emit):
    source = tkc.compile_source("\n".join(blocks(ROOT / name, "tk")), emit=emit)
    excerpts = [part for block in blocks(ROOT / name, "py") for part in re.split(r"\n\n+|\n +\.\.\.\n+", block)]
    assert excerpts
    for excerpt in excerpts:
        assert excerpt in source or textwrap.indent(excerpt, "    ") in source, excerpt


@pytest.mark.parametrize("page", [*PAGES, ROOT / "examples" / "README.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`.*?`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor


def test_the_architecture_names_files_that_exist():
    folders = ROOT, ROOT / "tkc", ROOT / "tkc" / "runtime"
    paths = set(re.findall(r"`([\w/]+(?:/|\.py|\.lark))`", prose(ROOT / "docs" / "architecture.md")))
    assert paths and [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
