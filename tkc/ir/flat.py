"""Lets a pass that knows nothing of loops rewrite the statements inside and around them, as one list.

    a = ...;  for t: (b = ...);  c = ...            a = ...;  mark;  b = ...;  mark;  c = ...

What a loop gives to its statements counts as an argument, and what it takes from them as a result.

Precondition: the pass keeps the order of the statements, and puts each new one next to the one that it serves. It makes
a statement read another array only if that is written beside one which the statement read before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import wraps
from itertools import takewhile

from tkc.ir.nodes import Array, For, Kernel, Parameter, Statement, Step, leaves, loops_in
from tkc.ir.scopes import Names
from tkc.ir.types import BOOL, INT
from tkc.ir.walk import map_blocks


def across_loops(rewrite: Callable[[Kernel], Kernel]) -> Callable[[Kernel], Kernel]:
    @wraps(rewrite)
    def run(kernel: Kernel) -> Kernel:
        if not (loops := loops_in(kernel.statements)):
            return rewrite(kernel)
        names, marks = Names(kernel), set[Array]()

        def mark() -> Statement:
            marks.add(array := names.array(f"mark{len(marks)}", BOOL, ()))
            return names.filled(array)

        def flattened(block: Sequence[Step]) -> Iterator[Statement]:
            for step in block:
                if isinstance(step, For):
                    yield from (mark(), *flattened(step.test), *flattened(step.body))
                else:
                    yield step
            yield mark()

        statements = tuple(flattened(kernel.statements))
        carries = [carry for loop in loops for carry in loop.carries]
        given = [array for carry in carries for array in (carry.entry, carry.final)]
        given += (Array(name, INT, ()) for name in dict.fromkeys(loop.counter.name for loop in loops))
        taken = [*kernel.results, *marks, *(array for carry in carries for array in (carry.initial, carry.exit))]
        taken += filter(None, (loop.condition for loop in loops))
        parameters = (*kernel.parameters, *map(Parameter, given))
        flat = replace(kernel, parameters=parameters, statements=statements, results=tuple(taken))
        rewritten = iter(leaves(rewrite(flat).statements))

        def nested(block: Sequence[Step]) -> Iterator[Step]:
            for loop in (*(step for step in block if isinstance(step, For)), None):
                yield from takewhile(lambda statement: statement.array not in marks, rewritten)
                if loop:
                    yield map_blocks(loop, nested)

        return replace(kernel, statements=tuple(nested(kernel.statements)))

    return run
