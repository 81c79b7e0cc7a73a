"""Runs the examples of each page: its `tk` blocks are the module `ops`, and its `python` blocks one script."""

import re
import sys
from pathlib import Path

import pytest

from tests import ROOT
from tests.modules import embedded


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


PAGES = [page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if blocks(page, "(?:tk|python)")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if spec := "\n".join(blocks(page, "tk")):
        Path("ops.tk").write_text(spec, encoding="utf-8")
        monkeypatch.setitem(sys.modules, "ops", embedded(spec, filename="ops.tk", order=2))
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"{page.name}, Python block {number}", "exec"), names)
