"""Builds the loop IR, sharing equal instructions and placing each outside the loops that it ignores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from .instructions import Access, Instruction

PREDICATES = ("lt", "le", "gt", "ge", "eq", "ne", "below")


class Linear(NamedTuple):
    """An integer as a sum of instructions times constants, so that `(i + 1) + 2` and `(i + 2) + 1` are one."""

    terms: tuple[tuple[Instruction, int], ...] = ()
    constant: int = 0

    @property
    def depth(self) -> int:
        return max((atom.depth for atom, _ in self.terms), default=0)

    @property
    def lanes(self) -> int:
        return max((atom.lanes for atom, _ in self.terms), default=1)

    def plus(self, other: Linear, scale: int = 1) -> Linear:
        terms = dict(self.terms)
        for atom, coefficient in other.terms:
            terms[atom] = terms.get(atom, 0) + scale * coefficient
        return Linear(tuple(term for term in terms.items() if term[1]), self.constant + scale * other.constant)


def linear_of(value: Instruction) -> Linear:
    return Linear((), int(value.detail)) if value.op == "const" else Linear(((value, 1),))


class Scope(NamedTuple):
    body: list[Instruction]
    keys: list[Any]  # of what is remembered for as long as the scope is open
    is_branch: bool = False


class Builder:
    def __init__(self) -> None:
        self.scopes = [Scope([], [])]
        self.known: dict[Any, Any] = {}
        self.order: dict[Instruction, int] = {}

    def remember(self, key: Any, value: Any, depth: int) -> Any:
        self.known[key] = value
        self.scopes[depth].keys.append(key)
        return value

    def place(self, instruction: Instruction, depth: int) -> Instruction:
        instruction.depth = depth
        self.order[instruction] = len(self.order)
        self.scopes[depth].body.append(instruction)
        return instruction

    def pure(self, op: str, dtype: str, lanes: int, *args: Instruction, detail: Any = None) -> Instruction:
        key = (op, dtype, lanes, args, repr(detail))
        if key in self.known:
            return self.known[key]
        depth = max((arg.depth for arg in args), default=0)
        while depth + 1 < len(self.scopes) and self.scopes[depth + 1].is_branch:
            depth += 1
        return self.remember(key, self.place(Instruction(op, dtype, lanes, args, detail), depth), depth)

    def load_after(self, barrier: Instruction, pointer: Instruction, dtype: str, lanes: int) -> Instruction:
        """Loads from shared memory, which stays as it is for the rest of the barrier's scope."""
        key, depth = (barrier, pointer, lanes), max(barrier.depth, pointer.depth)
        if key not in self.known:
            load = Instruction("load", dtype, lanes, (pointer,), Access(aligned=lanes > 1))
            self.remember(key, self.place(load, depth), depth)
        return self.known[key]

    def versioned(
        self, op: str, dtype: str, lanes: int, *args: Instruction, version: tuple[int, int], detail: Any = None
    ) -> Instruction:
        """Reads what the routine itself writes. `version` numbers the contents, and gives the depth where they hold."""
        key, depth = (op, lanes, args, detail, version[0]), max(version[1], *(arg.depth for arg in args))
        if key not in self.known:
            self.remember(key, self.place(Instruction(op, dtype, lanes, args, detail), depth), depth)
        return self.known[key]

    def here(self, op: str, *args: Instruction, dtype: str = "void", lanes: int = 1, detail: Any = None) -> Instruction:
        """An instruction that has an effect or depends on one."""
        return self.place(Instruction(op, dtype, lanes, args, detail), len(self.scopes) - 1)

    @contextmanager
    def inside(self, header: Instruction) -> Iterator[Instruction]:
        header.depth = len(self.scopes)
        self.order[header] = len(self.order)
        self.scopes.append(Scope(header.body, [], header.op == "if"))
        yield header
        for key in self.scopes.pop().keys:
            self.known.pop(key, None)
        self.scopes[-1].body.append(header)

    def loop(self, count: Instruction, unroll: int | None) -> Any:
        start, step = self.literal(0, count.dtype), self.literal(1, count.dtype)
        return self.inside(Instruction("loop", count.dtype, 1, (start, count, step), unroll))

    def branch(self, condition: Instruction) -> Any:
        return self.inside(Instruction("if", args=(self.any(condition),)))

    @contextmanager
    def at_depth(self, depth: int) -> Iterator[None]:
        """Emit into an enclosing scope, using nothing from the ones set aside."""
        aside, self.scopes = self.scopes[depth + 1 :], self.scopes[: depth + 1]
        hidden = {key: self.known.pop(key) for scope in aside for key in scope.keys if key in self.known}
        yield
        self.known.update(hidden)
        self.scopes += aside

    def literal(self, value: Any, dtype: str) -> Instruction:
        if dtype in ("int32", "int64"):
            half = 2 ** (int(dtype[3:]) - 1)
            value = (value + half) % (2 * half) - half
        return self.pure("const", dtype, 1, detail=float(value) if "float" in dtype else value)

    def widen(self, value: Instruction, lanes: int) -> Instruction:
        return value if value.lanes == lanes else self.pure("splat", value.dtype, lanes, value)

    def cast(self, value: Instruction, dtype: str) -> Instruction:
        return value if value.dtype == dtype else self.pure("cast", dtype, value.lanes, value)

    def any(self, mask: Instruction) -> Instruction:
        return mask if mask.lanes == 1 else self.pure("any", "bool", 1, mask)

    def apply(self, op: str, *operands: Instruction | float, detail: Any = None) -> Instruction:
        like = next(operand for operand in operands if isinstance(operand, Instruction))
        args = [arg if isinstance(arg, Instruction) else self.literal(arg, like.dtype) for arg in operands]
        lanes = max(arg.lanes for arg in args)
        dtype = "bool" if op in PREDICATES else like.dtype
        return self.pure(op, dtype, lanes, *(self.widen(arg, lanes) for arg in args), detail=detail)

    def select(self, mask: Instruction | None, then: Instruction, otherwise: Instruction) -> Instruction:
        if mask is None or mask.op == "const":
            return then if mask is None or mask.detail else otherwise
        lanes = max(mask.lanes, then.lanes, otherwise.lanes)
        return self.pure("select", then.dtype, lanes, mask, self.widen(then, lanes), self.widen(otherwise, lanes))

    def both(self, mask: Instruction | None, other: Instruction) -> Instruction:
        return other if mask is None else self.apply("and", mask, other)

    def by_depth(self, value: Linear) -> list[tuple[Instruction, int]]:
        return sorted(value.terms, key=lambda term: (term[0].depth, self.order[term[0]]))

    def scaled(self, atom: Instruction, coefficient: int, dtype: str) -> Instruction:
        term = self.cast(atom, dtype)
        return term if coefficient == 1 else self.apply("mul", term, coefficient)

    def integer(self, value: Linear, dtype: str) -> Instruction:
        """Adds the outermost terms first, so that their sum is computed outside the inner loops."""
        total = self.literal(value.constant, dtype) if value.constant or not value.terms else None
        for atom, coefficient in self.by_depth(value):
            term = self.scaled(atom, coefficient, dtype)
            total = term if total is None else self.apply("add", total, term)
        assert total is not None
        return total

    def address(self, base: Instruction, offset: Linear, element: str, dtype: str) -> Instruction:
        """The constant comes last, where it is free. `dtype` is wide enough for the offset's partial sums."""
        levels: dict[int, list[tuple[Instruction, int]]] = {}
        for term in self.by_depth(offset):
            levels.setdefault(term[0].depth, []).append(term)
        distances = [self.integer(Linear(tuple(terms)), dtype) for terms in levels.values()]
        if offset.constant:
            distances.append(self.literal(offset.constant, dtype))
        for distance in distances:
            base = self.pure("offset", "pointer", max(base.lanes, distance.lanes), base, distance, detail=element)
        return base

    def across_lanes(self, op: str, value: Instruction) -> Instruction:
        """Combine the lanes, a power of two of them, in a fixed tree."""
        while value.lanes > 2:
            half = value.lanes // 2
            low, high = (tuple(range(start, start + half)) for start in (0, half))
            halves = [self.pure("permute", value.dtype, half, value, value, detail=lanes) for lanes in (low, high)]
            value = self.apply(op, *halves)
        return self.apply(op, self.lane(value, 0), self.lane(value, 1)) if value.lanes == 2 else value

    def lane(self, vector: Instruction, number: int) -> Instruction:
        return self.pure("extract", vector.dtype, 1, vector, detail=number)

    def picked(self, vectors: Sequence[Instruction], places: Sequence[int]) -> Instruction:
        """One vector from the lanes of several, laid end to end."""
        lanes, result = vectors[0].lanes, None
        for number in dict.fromkeys(place // lanes for place in places):
            own = [lanes + place % lanes if place // lanes == number else lane for lane, place in enumerate(places)]
            result = self.pure(
                "permute", vectors[0].dtype, lanes, result or vectors[number], vectors[number], detail=tuple(own)
            )
        assert result is not None
        return result

    def transposed(self, rows: list[Instruction]) -> list[Instruction]:
        """Transposes a square of vectors, by swapping blocks of 1, 2, 4, ... lanes."""
        size, block = len(rows), 1
        while block < size:
            keep = tuple(size + lane - block if lane & block else lane for lane in range(size))
            swap = tuple(size + lane if lane & block else lane + block for lane in range(size))
            pairs = [(rows[n & ~block], rows[n | block], swap if n & block else keep) for n in range(size)]
            rows = [self.pure("permute", a.dtype, size, a, b, detail=lanes) for a, b, lanes in pairs]
            block *= 2
        return rows
