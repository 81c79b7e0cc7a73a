"""Finds the costly values that several nests would each compute, and rewrites the nests to store them once.

    dx = sum[h](f(z) * w); du = sum[n](g(z) * dy)  ->  a = f(z), b = g(z); dx = sum[h](a * w); du = sum[n](b * dy)

A *seed* is a long reducer inside another one, which is computed more than once. Its *layer* is all that is made of it,
entry by entry. Layer by layer, from the innermost, a few arrays are stored that stand for all uses of the seeds.

Precondition: the values have the same structure, masks included, and read nothing that the nests write. They are left
out only where no nest needs them. A product that an addition might fuse is not stored.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...graph.build import rebind
from ...graph.nodes import TRUE, Axis, Buffer, Nest, Node, graph_nodes, in_order, is_long_reducer
from ...graph.numbering import ValueNumbers
from ...graph.rewrite import replaced, substituted, transform
from ...graph.triangular import compares_keys, needed_where, signature_of, support_of
from ...schedule.steps import ScratchArray, structure_of

MOST_AXES = 4
MOST_EXTRA_OPERANDS = 2  # arrays beyond the fewest, where the products' operands have to be stored anyway


def inner_reducers(nest: Nest) -> list[Node]:
    """The long reducers that could be stored, and that have an axis which is not parallel."""
    return [
        node
        for node in graph_nodes(nest.effects)
        if is_long_reducer(node) and 2 <= len(node.free) <= MOST_AXES and "float" in node.dtype and not node.volatile
        if all(axis.exact for axis in node.free) and not any(node.free <= {*nest.outer, *e.axes} for e in nest.effects)
    ]


class Stored(NamedTuple):
    """The nests as they are rewritten, after those that fill the `buffers`."""

    nests: list[Nest]
    buffers: list[Buffer]
    supports: list[Node]  # of the arrays that are not filled everywhere


class SharedValues:
    """`costly` has the numbers of the reducers that are worth storing.

    With `stores_operands`, each effect of a nest computes its values apart, and each operand of a product is stored.
    """

    def __init__(
        self, nests: Sequence[Nest], numbers: ValueNumbers, costly: Collection[int], stores_operands: bool
    ) -> None:
        self.nests, self.numbers, self.costly, self.stores_operands = list(nests), numbers, costly, stores_operands
        self.written = {effect.buffer for nest in nests for effect in nest.effects}
        self.seeds = self.find_seeds()

    def roots(self) -> Iterator[list[Node]]:
        """The groups of effects within which a node is computed once."""
        for nest in self.nests:
            kinds = dict.fromkeys(effect.axes for effect in nest.effects) if self.stores_operands else ()
            yield from [[e for e in nest.effects if e.axes == axes] for axes in kinds] or [list(nest.effects)]

    def reads_results(self, node: Node) -> bool:
        return any(part.op == "load" and part.buffer in self.written for part in graph_nodes([node]))

    def find_seeds(self) -> set[int]:
        """From the outermost, since what lies in a stored value is computed once for all its uses."""
        number, seeds = self.numbers.number, set[int]()
        candidates = {number(node): node for nest in self.nests for node in inner_reducers(nest)}
        for candidate, node in sorted(candidates.items(), reverse=True):
            if candidate in self.costly and not self.reads_results(node) and self.computations(seeds)[candidate] > 1:
                seeds.add(candidate)
        return seeds

    def computations(self, stored: Collection[int]) -> Counter[int]:
        number, entered = self.numbers.number, set[int]()

        def enters(node: Node) -> bool:
            is_first = number(node) not in entered
            entered.add(number(node))
            return is_first or number(node) not in stored

        return Counter(number(node) for roots in self.roots() for node in graph_nodes(roots, enters))

    def instances(self) -> Iterator[tuple[int, Node]]:
        """Of the seeds, each with the place of its nest."""
        for place, nest in enumerate(self.nests):
            yield from ((place, node) for node in graph_nodes(nest.effects) if self.numbers.number(node) in self.seeds)

    def stored(self, pads_rows: bool) -> Stored:
        rest, producers = self, list[Nest]()
        while rest.seeds:
            layers = [Layer(rest, seed) for seed in Layer.ready_seeds(rest)]
            producer, loads = next((one for one in layers if one.has_outer_use), layers[0]).stored(pads_rows)
            producers.append(producer)
            nests = [replaced(nest, loads) for nest in rest.nests]
            seeds = transform([node for _, node in rest.instances()], given=loads)
            rest = SharedValues(nests, self.numbers, set(map(self.numbers.number, seeds)), self.stores_operands)
        buffers = [effect.buffer for nest in producers for effect in nest.effects]
        supports = [nest.effects[0].mask for nest in producers if nest.effects[0].mask is not TRUE]
        return Stored([*producers, *rest.nests], buffers, supports)


class Layer:
    """The values that can be computed together with one seed. All sets hold numbers."""

    def __init__(self, shared: SharedValues, seed: int) -> None:
        self.shared, self.number = shared, shared.numbers.number
        self.nodes = list(graph_nodes(effect for nest in shared.nests for effect in nest.effects))
        self.examples = {self.number(node): node for node in reversed(self.nodes)}
        self.seeds_in = self.seeds_by_value()
        self.seeds = {seed}
        while (more := set().union(*(own for own in self.seeds_in.values() if own & self.seeds))) != self.seeds:
            self.seeds = more
        self.members = {value for value, own in self.seeds_in.items() if own & self.seeds}
        self.has_outer_use = bool(self.operands())

    @staticmethod
    def ready_seeds(shared: SharedValues) -> list[int]:
        """Those that hold no other."""
        number, examples = shared.numbers.number, {shared.numbers.number(n): n for _, n in shared.instances()}
        return [seed for seed, node in examples.items() if shared.seeds.isdisjoint(map(number, graph_nodes(node.args)))]

    def seeds_by_value(self) -> dict[int, set[int]]:
        """For each value that needs only ready seeds, and these at its own entry."""
        ready, found, blocked = set(self.ready_seeds(self.shared)), dict[int, set[int]](), set[int]()
        for value, node in sorted(self.examples.items()):
            args = [self.number(arg) for arg in node.args]
            made_of = [arg for arg in node.args if self.number(arg) in found]
            if value in ready:
                found[value] = {value}
            elif (
                not blocked.isdisjoint(args)
                or (node.op == "load" and node.buffer in self.shared.written)
                or (made_of and (node.is_binder or not self.lie_alike(node, made_of, found)))
            ):
                blocked.add(value)
            elif made_of:
                found[value] = set().union(*(found[self.number(arg)] for arg in made_of))
        return found

    def lie_alike(self, node: Node, args: Sequence[Node], found: dict[int, set[int]]) -> bool:
        """Whether the node has just the axes of these operands, and meets no seed both as it is and transposed."""
        if any(arg.free != node.free for arg in args):
            return False
        below = graph_nodes(args, lambda part: self.number(part) in found and not part.is_binder)
        seeds = {self.shared.numbers(part) for part in below if part.is_binder and self.number(part) in found}
        return len(seeds) == len({seed.number for seed in seeds})

    def uses(self, inside: Collection[int]) -> Iterator[tuple[Node, Node]]:
        """Each node outside these values, with each of its operands that is one of them."""
        for user in (node for value, node in self.examples.items() if value not in inside):
            yield from ((user, arg) for arg in user.args if self.number(arg) in inside)

    def storable(self, user: Node, value: Node) -> Iterator[int]:
        """The value, or else what it is made of."""
        is_fused = value.op == "mul" and (user.op == "add" or (user.is_binder and user.detail.ordered))
        if value.dtype in ("float32", "float64") and not is_fused:
            yield self.number(value)
        else:
            for arg in (arg for arg in value.args if self.number(arg) in self.members):
                yield from self.storable(value, arg)

    def cut(self, inside: Collection[int]) -> set[int]:
        """What must be stored if these values are computed in one nest."""
        return {value for user, arg in self.uses(inside) for value in self.storable(user, arg)}

    def with_parts(self, values: Iterable[int]) -> set[int]:
        parts = graph_nodes(map(self.examples.__getitem__, values), lambda node: not node.is_binder)
        return self.members.intersection(map(self.number, parts))

    def operands(self) -> set[int]:
        """The values that reducers and their terms use."""
        uses = (use for use in self.uses(self.members) if use[0].is_binder or use[0].free != use[1].free)
        return {value for user, arg in uses for value in self.storable(user, arg)}

    def values_to_store(self) -> set[int]:
        """As far from the seeds as it takes no further array."""
        inside = set(self.seeds)
        for value in sorted(self.members - self.seeds):
            trial = inside | self.with_parts([value])
            inside = trial if len(self.cut(trial)) <= len(self.cut(inside)) else inside
        fewest, outermost = self.cut(inside), self.cut(self.seeds | self.with_parts(self.operands()))
        room = len(fewest) + MOST_EXTRA_OPERANDS * self.shared.stores_operands
        return outermost if len(outermost) <= room else fewest

    def placements(self, axes: Sequence[Axis]) -> dict[int, tuple[Axis, ...]]:
        """For each value, what its own axes are in the nest that stores the layer, where the first seed has `axes`."""
        numbers, placed = self.shared.numbers, {min(self.seeds): tuple(axes)}
        edges = [(self.examples[value], arg) for value in sorted(self.members) for arg in self.examples[value].args]
        pairs = [
            (numbers(a), numbers(b))
            for user, arg in edges
            if self.number(arg) in self.members
            for a, b in ((user, arg), (arg, user))
        ]
        while fresh := [(a, b) for a, b in pairs if a.number in placed and b.number not in placed]:
            for known, other in fresh:
                moved = dict(zip(known.axes, placed[known.number], strict=True))
                placed.setdefault(other.number, tuple(map(moved.__getitem__, other.axes)))
        return placed

    def stored(self, pads_rows: bool) -> tuple[Nest, dict[Node, Node]]:
        """The nest that stores the layer, and the loads that stand for its values."""
        numbers, values, first = self.shared.numbers, self.values_to_store(), self.examples[min(self.seeds)]
        home = next(nest for nest in self.shared.nests if first in graph_nodes(nest.effects))
        fresh = {
            axis: axis.twin() for axis in dict.fromkeys([*home.outer, *in_order(first.free)]) if axis in first.free
        }
        outer, placed = list(fresh.values()), self.placements([fresh[axis] for axis in numbers(first).axes])
        unique: dict[object, Node] = {}

        def moved(value: int) -> Node:
            node = self.examples[value]
            roots = substituted([node], dict(zip(numbers(node).axes, placed[value], strict=True)))
            return transform(roots, lambda part: unique.setdefault(numbers(part), part) if part.args else part)[0]

        def positions(node: Node) -> tuple[Axis, ...]:
            own = dict(zip(placed[self.number(node)], numbers(node).axes, strict=True))
            return tuple(map(own.__getitem__, outer))

        name, places = (
            f"{home.name}_shared",
            {node: positions(node) for node in self.nodes if self.number(node) in values},
        )
        arrays = {value: ScratchArray(name, self.examples[value], outer, pads_rows) for value in sorted(values)}
        needed = self.support(places, outer)
        stores = tuple(rebind(array.store(moved(value)), (), mask=needed) for value, array in arrays.items())
        return Nest(name, tuple(outer), stores), {
            node: arrays[self.number(node)].load(at) for node, at in places.items()
        }

    def support(self, places: dict[Node, tuple[Axis, ...]], outer: Sequence[Axis]) -> Node:
        """Outside it, no nest uses any of the values."""
        known = []
        for nest in self.shared.nests:
            own = [node for node in graph_nodes(nest.effects, lambda node: node not in places) if node in places]
            for axes in dict.fromkeys(map(places.__getitem__, own)):
                conditions = needed_where(nest.effects, [node for node in own if places[node] == axes])
                moved = substituted(conditions, dict(zip(axes, outer, strict=True)))
                known.append({(structure_of if compares_keys(c) else signature_of)(c, outer): c for c in moved})
        return support_of(condition for key, condition in known[0].items() if all(key in others for others in known))
