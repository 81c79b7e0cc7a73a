"""What TKC_DISABLE and TKC_DEBUG ask for. Both are read whenever a spec is compiled or a plan is made."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass

# The optional passes of `tkc compile`. One variable names both kinds, and a module must tell these from mistakes.
COMPILE_TIME_SWITCHES = (
    "find_shardings",
    "single_entry",
    "fold_scans",
    "store_picked",
    "keep_layers",
    "inline_large",
    "sparse_updates",
    "join_shifted_sums",
    "hoist_invariants",
    "store_reducers",
    "gather",
    "sink_sums",
    "join_wraps",
    "store_repeated",
    "fuse_argmin",
    "forward_copies",
    "inline_cheap",
    "sum_idle_loops",
    "fuse",
    "reverse_suffix_sums",
)


class UnknownPassError(ValueError):
    """TKC_DISABLE has a name that no optional pass has."""


@dataclass(frozen=True)
class Switches:
    disabled: frozenset[str] = frozenset()  # the names of optional passes, or `all`
    debug: bool = False  # log, and verify the IR after each pass

    @classmethod
    def from_environment(cls) -> Switches:
        names = os.environ.get("TKC_DISABLE", "").replace(",", " ").split()
        return cls(frozenset(names), os.environ.get("TKC_DEBUG", "0") not in ("", "0"))

    def allows(self, name: str) -> bool:
        return name not in self.disabled and "all" not in self.disabled

    def check_names(self, optional: Iterable[str]) -> None:
        """A misspelt name would switch nothing off, and so mislead whoever is looking for a fault."""
        if unknown := sorted(self.disabled - {"all", *COMPILE_TIME_SWITCHES, *optional}):
            raise UnknownPassError(
                f"TKC_DISABLE names `{unknown[0]}`, which is no optional pass; see tkc explain --passes"
            )

    def log(self, *lines: str) -> None:
        if self.debug:
            print(*(f"tkc: {line}" for line in lines), sep="\n", file=sys.stderr)
