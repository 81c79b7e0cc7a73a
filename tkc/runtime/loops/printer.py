"""Prints a routine of the loop IR, one instruction to a line.

    routine twice(p0: pointer, p1: pointer, p2: int64)
        for %1: int64 in range(0, p2, 1):
            %2: pointer = offset p1, %1; float32
            %3: float32x8 = load %2; constant
            %4: float32x8 = mul %3, 2.0
            ...

Constants and parameters stand where they are used, and a detail follows a `;`. Equal routines give equal text.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from .instructions import Access, Instruction, Routine


def format_routine(routine: Routine) -> str:
    """The text, ending with a newline."""
    parameters = ", ".join(f"p{position}: {dtype}" for position, dtype in enumerate(routine.parameters))
    header = f"routine {routine.name}({parameters})"
    if routine.threads > 1:
        header += f", {routine.threads} threads"
    if routine.resident:
        header += f", {routine.resident} resident blocks"
    return "".join(f"{line}\n" for line in (header, *RoutinePrinter().lines(routine.body, "    ")))


def instruction_type(instruction: Instruction) -> str:
    return instruction.dtype if instruction.lanes == 1 else f"{instruction.dtype}x{instruction.lanes}"


def instruction_detail(detail: Any) -> str:
    if isinstance(detail, bytes):
        return f"{len(detail)} bytes"
    if not isinstance(detail, Access):
        return "" if detail is None else str(detail)
    changed = {name: value for name, value in detail._asdict().items() if value != Access._field_defaults[name]}
    return ", ".join(name if value is True else f"{name}={value}" for name, value in changed.items())


class RoutinePrinter:
    def __init__(self) -> None:
        self.names: dict[Instruction, str] = {}
        self.numbers = count(1)

    def lines(self, body: Sequence[Instruction], indent: str) -> Iterator[str]:
        for instruction in body:
            if instruction.op == "const":
                self.names[instruction] = repr(instruction.detail)
            elif instruction.op == "parameter":
                self.names[instruction] = f"p{instruction.detail}"
            else:
                yield indent + self.line(instruction)
                yield from self.lines(instruction.body, indent + "    ")

    def line(self, instruction: Instruction) -> str:
        """A value that is not defined yet shows as `?`, so that a broken routine can be printed too."""
        args = ", ".join(self.names.get(arg, "?") for arg in instruction.args)
        detail = instruction_detail(instruction.detail)
        if instruction.op == "if":
            return f"if {args}:"
        text = f"{instruction.op} {args}".rstrip() + (f"; {detail}" if detail else "")
        if instruction.dtype == "void":
            return text
        name = self.names[instruction] = f"%{next(self.numbers)}"
        if instruction.op == "loop":
            return f"for {name}: {instruction.dtype} in range({args}){f'; unroll {detail}' if detail else ''}:"
        return f"{name}: {instruction_type(instruction)} = {text}"
