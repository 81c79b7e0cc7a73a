"""Reads a spec and the files that it imports, and gives each its names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tkc.diagnostics import Note, Problem, Report, Source, did_you_mean
from tkc.syntax import limits, tree
from tkc.syntax.names import FileNames
from tkc.syntax.parser import parse_file
from tkc.syntax.source import decode

_PYTHON_MODULES = ("math", "cmath", "numpy", "scipy", "torch", "jax")


class Importer:
    """A file is read once, however many import it."""

    def __init__(self, report: Report, include: Sequence[str | os.PathLike[str]]) -> None:
        self.report, self.include = report, [Path(folder) for folder in include]
        self.files: list[FileNames] = []  # each after those that it imports
        self.paths: list[Path] = []  # of the imported ones, as they were found
        self._known: dict[str, FileNames] = {}
        self._open: dict[str, str] = {}  # the chain of imports, with the names to show
        self._bytes = 0

    def read(self, source: Source) -> FileNames:
        own = self.report if source is self.report.source else self.report.about(source)
        items, file, key = parse_file(own), FileNames(), os.path.realpath(source.filename)
        if self._open or any(isinstance(item, tree.Import) for item in items):
            _locate(items, source)
        self._open[key] = source.filename
        for item in items:
            try:
                self._enter(item, file, Path(source.filename).parent)
            except limits.LimitExceeded:
                raise
            except Problem as problem:
                self.report.add(problem)
                file.faulty.update(
                    ["", *(new.text for _, new in item.names)] if isinstance(item, tree.Import) else [""]
                )
        del self._open[key]
        self._known[key] = file
        self.files.append(file)
        return file

    def _enter(self, item: tree.Node, file: FileNames, folder: Path) -> None:
        if isinstance(item, tree.Broken):
            file.faulty.update(["", *item.names])
        elif isinstance(item, tree.Kernel | tree.Function):
            _define(item.name, item, file)
        elif isinstance(item, tree.Import):
            other = self._module(item.module, folder)
            for name, new in item.names:
                if found := other.kernels.get(name.text) or other.functions.get(name.text):
                    file.homes[found] = other.home_of(found)
                    _define(new, found, file)
                    continue
                file.faulty.add(new.text)
                if name.text not in other.faulty:
                    advice = did_you_mean(name.text, other.places, "only a def, a const or a kernel can be imported")
                    self.report.add(Problem(f"`{item.module.text}` has no `{name.text}`", name.span, advice))

    def _module(self, name: tree.Name, folder: Path) -> FileNames:
        folders = list(dict.fromkeys([folder, *self.include]))
        path = next((path for one in folders if os.path.isfile(path := one / f"{name.text}.tk")), None)
        if path is None:
            advice = f"it is looked for in {', '.join(f'`{one}`' for one in folders)}; "
            advice += "add its folder with `-I DIR`, or in Python with `include=[DIR]`"
            if name.text in _PYTHON_MODULES:
                advice = "functions such as `exp` and `sqrt` are built in: remove this line"
            raise Problem(f"there is no file `{name.text}.tk` to import", name.span, advice)
        if (key := os.path.realpath(path)) in self._open:
            cycle = [*list(self._open.values())[list(self._open).index(key) :], str(path)]
            advice = "move what they share into a file of its own"
            raise Problem(f"the imports form a cycle: {' -> '.join(cycle)}", name.span, advice)
        return self._known.get(key) or self.read(decode(self._contents(path, name), str(path)))

    def _contents(self, path: Path, name: tree.Name) -> bytes:
        try:
            with path.open("rb") as file:
                data = file.read(limits.FILE_BYTES + 1)
        except OSError as error:
            raise Problem(f"cannot read `{path}`: {error.strerror}", name.span, "check its permissions") from None
        self.paths.append(path)
        self._bytes += len(data)
        if len(self.paths) > limits.IMPORTED_FILES or self._bytes > limits.IMPORTED_BYTES:
            limit = f"{limits.IMPORTED_FILES} files, or {limits.IMPORTED_BYTES:,} bytes in all"
            raise limits.LimitExceeded(f"the imports exceed the limit of {limit}", name.span, "split the spec")
        return data


def _define(name: tree.Name, item: tree.Kernel | tree.Function, file: FileNames) -> None:
    other = file.kernels.get(name.text) or file.functions.get(name.text)
    if other and other is not item:
        is_imported = other in file.homes or item in file.homes
        advice = f"import it under another name: `{name.text} as {name.text}2`" if is_imported else "rename one of them"
        note = Note("it is first defined here", file.places[name.text])
        raise Problem(f"`{name.text}` is defined twice", name.span, advice, [note])
    file.places.setdefault(name.text, name.span)
    if isinstance(item, tree.Kernel):
        file.kernels[name.text] = item
    else:
        file.functions[name.text] = item


def _locate(items: Sequence[tree.Node], source: Source) -> None:
    """Has each node say which file it is in."""
    for node in [node for item in items for node in item.walk()]:
        node.span = node.span._replace(source=source)
