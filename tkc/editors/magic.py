"""The `%%tkc` cell magic, which `%load_ext tkc` adds to IPython."""

from __future__ import annotations

import keyword
import sys
import warnings
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from tkc.compiler import EMITTERS, ORDERS, TARGETS, load
from tkc.diagnostics import SpecError, SpecWarning


@magics_class
class TkcMagics(Magics):
    @magic_arguments()
    @argument("name", nargs="?", help="Define the module under this name, in place of its kernels.")
    @argument("--order", type=int, choices=ORDERS, default=1, help="The highest derivative.")
    @argument("--target", choices=TARGETS, default="all")
    @argument("--emit", choices=EMITTERS, default="default")
    @argument("-I", dest="include", action="append", default=[], metavar="DIR", help="A folder with specs to import.")
    @cell_magic
    def tkc(self, line: str, cell: str) -> None:
        """Compile the cell as a spec, and define each of its kernels."""
        options = vars(parse_argstring(self.tkc, line))
        name = options.pop("name")
        if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
            raise UsageError(f"%%tkc: {name!r} cannot be the name of a variable")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SpecWarning)
            try:
                module = load("\n" + cell, **options)  # the magic itself is the cell's first line
            except SpecError as error:
                raise UsageError(f"the spec does not compile\n{error}") from None
        for warning in caught:
            print(warning.message, file=sys.stderr)
        kernels: dict[str, Any] = {key: one for key, one in vars(module).items() if hasattr(one, "__signature__")}
        assert self.shell
        self.shell.push(kernels if name is None else {name: module})
