"""Traces the checked subscripts of a finished program back to the spec.

A read carries no place of its own: the passes rely on equal reads being one node, whichever lines they stand on. But
they keep the extent that a subscript is tested against, and mostly the subscript or the stem of its array's name.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tkc.ir.nodes import Apply, Array, Expr, Index, Kernel, Read, Reduce, Site
from tkc.ir.walk import nodes, reads_data


def _ingredients(subscript: Expr) -> frozenset[Hashable]:
    """All that it is made of but the indices, which passes rename."""
    return frozenset(
        node.array.name if isinstance(node, Read) else node.op if isinstance(node, Apply | Reduce) else node
        for node in nodes(subscript)
        if isinstance(node, Read | Apply | Reduce) or not (node.children or isinstance(node, Index))
    )


class Sites:
    def __init__(self, kernel: Kernel) -> None:
        self.table = list(dict.fromkeys((site.owner, site.place) for site in kernel.sites))
        self._numbers = {entry: number for number, entry in enumerate(self.table)}
        self._by_extent: dict[Expr, list[tuple[Site, frozenset[Hashable]]]] = {}
        for site in kernel.sites:
            self._by_extent.setdefault(site.extent, []).append((site, _ingredients(site.subscript)))

    def candidates(self, array: Array, axis: int, subscript: Expr) -> Sequence[int]:
        """The entries of `table` that may be at fault if this subscript strays."""
        ingredients, sites = _ingredients(subscript), self._by_extent.get(array.shape[axis], [])
        alike = [site for site, theirs in sites if theirs == ingredients]
        related = [site for site, _ in sites if f"{array.name}_".startswith(f"{site.array}_")]
        own = [site for site in related if (site.array, site.axis) == (array.name, axis)]
        choices = (
            [site for site in alike if site in own],
            alike if reads_data(subscript) else [],
            own or related or alike or [site for site, _ in sites],
        )
        found = next(filter(None, choices), [])
        return list(dict.fromkeys(self._numbers[site.owner, site.place] for site in found))
