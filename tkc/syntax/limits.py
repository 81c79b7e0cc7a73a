"""Limits far above real use, which keep a runaway spec from taking all time or memory."""

from __future__ import annotations

from tkc.diagnostics import Problem, Span

FILE_BYTES = 1 << 20
IMPORTED_FILES = 100
IMPORTED_BYTES = 2 << 20
TABLE_ENTRIES = 4096
NAME_LENGTH = 200
NUMBER_LENGTH = 400
BRACKET_DEPTH = 200
EXPRESSION_DEPTH = 2500  # operations, one inside the other; a sum of n terms is n deep
CALL_DEPTH = 100  # of kernels
LOOP_DEPTH = 16  # with those of the kernels that are called
AXES = 32
NESTED_INDICES = 32
KERNEL_STEPS = 200_000  # about 3 for an operation, and 20 for a subscript, a statement or the use of a def
FILE_STEPS = 3_000_000


class LimitExceeded(Problem):
    """Ends the whole check: going on would meet the same limit again, slowly."""


class Budget:
    """Counts the work of inlining and checking."""

    def __init__(self) -> None:
        self.in_kernel = self.in_file = 0

    def spend(self, span: Span, steps: int = 1) -> None:
        self.in_kernel += steps
        self.in_file += steps
        if self.in_kernel > KERNEL_STEPS or self.in_file > FILE_STEPS:
            what, limit = ("kernel", KERNEL_STEPS) if self.in_kernel > KERNEL_STEPS else ("file", FILE_STEPS)
            raise LimitExceeded(
                f"this {what} is too large once defs and calls are inlined (the limit is {limit:,} steps)",
                span,
                "look for a def or a kernel that uses another twice, many levels deep; or split the work",
            )


def check_indices(number: int, span: Span) -> None:
    if number > NESTED_INDICES:
        message = f"more than {NESTED_INDICES} indices are in use at once, which is the limit"
        raise Problem(message, span, "move a part into a temporary")


def check_loops(depth: int, span: Span) -> None:
    if depth > LOOP_DEPTH:
        message = f"loops are nested deeper than the limit of {LOOP_DEPTH}"
        raise Problem(message, span, "join two loops into one, and find their variables with `//` and `%`")
