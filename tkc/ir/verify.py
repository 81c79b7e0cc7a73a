"""The rules of the kernel IR, whose nodes are in `nodes.py`. Every pass takes and gives a kernel that keeps them.

Arrays
    Single assignment: each array is an argument or is written by one statement, and no two arrays or sizes share a
    name. An array is written before it is read. Its type is not weak, and its extents are integers made of literals and
    sizes. The results are distinct, and statements write them.
Sizes
    A size is an `int` scalar argument, or has a source: an axis of an argument. A requirement is a boolean made of
    sizes, raises ValueError or IndexError, and has a value for each `{}` of its message.
Indices
    A statement or a reducer binds its indices in order, so a loop's bounds see only the loops before it. A reducer's
    `rank` is outside its loops. Every index is bound where it is used, and no binder rebinds an enclosing index.
Types
    Nothing is converted but by `cast`. An operation's operands have one type, of a kind that its row in `primitives.py`
    takes; but a `mixed` one may have a real beside a complex operand, and the exponent of `powi` is an integer literal.
    Conditions are boolean, and the branches of a `Select` have one type. Subscripts, bounds and ranks are integers,
    with one subscript for each axis. A statement's value has the type of its array.
Reducers
    A reducer has at least one loop, and `argmin` and `argmax` exactly one. Its terms are not boolean; those of `mean`
    and `logsumexp` are floats; and only `sum`, `mean` and `prod` take complex ones. Only `min`, `max`, `argmin` and
    `argmax` have a `rank`.
Statements
    A `Define` or a `Scan` has one index for each axis. Only a `Scan` reads its own array. Its `order` lists some of its
    indices, each once; on their axes such a read is the index plus a literal, and the first of these that is not 0
    points to an earlier step. An `Update` continues an earlier array of the same type and shape, by `sum`, `prod`,
    `min`, `max` or `set`.
Loops
    The bounds of a `For` are made of literals, sizes and the counters of the loops around it. Its own counter is a size
    inside it, but no extent uses a counter. The four versions of a carry have one type and shape: the loop writes
    `entry` and `final`, and `exit` is any array that the end of its body can read. Its condition is a boolean scalar
    that its test writes. Only its finals are read after it.

Two rules depend on values, and are not verified here: an extent is never negative, and an access that is not `checked`
is in bounds wherever it is reached. The interpreter fails on an access that breaks this.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from string import Formatter

from tkc.ir import build, walk
from tkc.ir.affine import simplify_int
from tkc.ir.formulas import type_name
from tkc.ir.nodes import (
    Apply,
    Array,
    Const,
    Counter,
    Expr,
    For,
    Index,
    Kernel,
    Loop,
    NamedSize,
    Read,
    Reduce,
    Requirement,
    Scan,
    Select,
    Size,
    Statement,
    Step,
    Update,
    bounds_of,
    outputs_of,
)
from tkc.ir.primitives import PRIMITIVES
from tkc.ir.types import BOOL, INT, Kind, Type, promote

_TERM_KINDS = {  # the lowest and the highest
    **dict.fromkeys(("sum", "prod"), (Kind.INT, Kind.COMPLEX)),
    **dict.fromkeys(("min", "max", "argmin", "argmax"), (Kind.INT, Kind.REAL)),
    "mean": (Kind.REAL, Kind.COMPLEX),
    "logsumexp": (Kind.REAL, Kind.REAL),
}


class InvalidKernel(Exception):
    """A fault of the compiler, never of a spec."""


def verify_kernel(kernel: Kernel) -> None:
    """Raises `InvalidKernel` for the first rule that is broken, and says where."""
    verifier = _Verifier()
    with place(f"kernel `{kernel.name}`, signature"):
        verifier.signature(kernel)
    verifier.block(kernel.statements, f"kernel `{kernel.name}`, ")
    with place(f"kernel `{kernel.name}`, results"):
        written = {array for step in kernel.statements for array in outputs_of(step)}
        require(len(set(kernel.results)) == len(kernel.results), "a result is repeated")
        for result in kernel.results:
            require(result in written, f"no statement writes `{result.name}`")


@contextmanager
def place(words: str) -> Iterator[None]:
    try:
        yield
    except InvalidKernel as error:
        raise InvalidKernel(f"{words}: {error}") from None


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise InvalidKernel(otherwise)


def _require_type(value: Expr, type_: Type, what: str) -> None:
    if value.type != type_:
        raise InvalidKernel(f"{what} has the type {_shown(value.type)}, not {_shown(type_)}")


def _shown(type_: Type) -> str:
    return type_name(type_) + (f" ({type_.precision.value})" if type_.is_float else "")


def _require_none(indices: frozenset[Index], complaint: str) -> None:
    if indices:
        raise InvalidKernel(f"the index `{min(index.name for index in indices)}` {complaint}")


class _Verifier:
    def __init__(self) -> None:
        self.sizes: set[str] = set()
        self.arrays: dict[str, Array] = {}
        self.ended: set[str] = set()  # the arrays of loops that are over
        self.counters: list[Counter] = []
        self.bound_below: dict[Expr, frozenset[Index]] = {}  # by the reducers in each node

    def signature(self, kernel: Kernel) -> None:
        arguments = {array.name: array for array in kernel.arguments}
        self.sizes = {array.name for array in kernel.arguments if array.type == INT and not array.shape}
        for source in kernel.sizes:
            require(source.name not in {*self.sizes, *arguments}, f"the size `{source.name}` has a name that is taken")
            rank = len(arguments[source.parameter].shape) if source.parameter in arguments else 0
            require(0 <= source.axis < rank and source.scale, f"the size `{source.name}` has no axis as its source")
            self.sizes.add(source.name)
        for array in kernel.arguments:
            self.declare(array)
        for requirement in kernel.requirements:
            self.requirement(requirement)

    def requirement(self, requirement: Requirement) -> None:
        self.of_sizes(requirement.condition, BOOL, "a requirement")
        for value in requirement.values:
            self.of_sizes(value, INT, "a value of a requirement")
        require(requirement.error in ("ValueError", "IndexError"), f"a requirement raises {requirement.error}")
        fields = sum(field is not None for _, field, _, _ in Formatter().parse(requirement.message))
        require(fields == len(requirement.values), f"{requirement.message!r} needs one value for each field")

    def of_sizes(self, value: Expr, type_: Type, what: str) -> None:
        require(
            not (walk.reads_data(value) or value.free or walk.uses_counter(value)),
            f"{what} is not made of sizes and literals",
        )
        self.expressions([value])
        _require_type(value, type_, what)

    def declare(self, array: Array) -> None:
        require(array.name not in self.arrays, f"`{array.name}` is assigned twice")
        require(not array.type.is_weak, f"`{array.name}` has a weak type")
        for extent in array.shape:
            self.of_sizes(extent, INT, f"an extent of `{array.name}`")
        self.arrays[array.name] = array

    def require_written(self, array: Array) -> None:
        require(array.name in self.arrays, f"`{array.name}` is read before it is written")
        require(array.name not in self.ended, f"`{array.name}` is read after its loop")
        require(self.arrays[array.name] == array, f"`{array.name}` is read with another type or shape than it has")

    def block(self, steps: Sequence[Step], inside: str = "") -> None:
        for number, step in enumerate(steps, 1):
            if isinstance(step, For):
                with place(f"{inside}statement {number} (`for {step.counter.name}`)"):
                    self.loop(step)
            else:
                with place(f"{inside}statement {number} (`{step.array.name}`)"):
                    self.statement(step)

    def loop(self, loop: For) -> None:
        for bound in (loop.start, loop.stop):
            require(walk.is_static(bound) and not bound.free, "a bound uses data or an index")
            self.expressions([bound])
            _require_type(bound, INT, "a bound")
        taken = {*self.sizes, *self.arrays, *(counter.name for counter in self.counters)}
        require(loop.counter.name not in taken, "its counter has a name that is taken")
        outside, known = set(self.arrays), dict(self.bound_below)
        for carry in loop.carries:
            versions = {(one.type, one.shape) for one in (carry.initial, carry.entry, carry.exit, carry.final)}
            require(len(versions) == 1, f"the versions of `{carry.final.name}` differ in type or shape")
            self.require_written(carry.initial)
        for carry in loop.carries:
            self.declare(carry.entry)
        self.counters.append(loop.counter)
        self.block(loop.test, "test, ")
        if loop.condition or loop.test:
            is_tested = any(loop.condition in outputs_of(step) for step in loop.test)
            is_boolean = loop.condition and (loop.condition.type, loop.condition.shape) == (BOOL, ())
            require(is_tested and is_boolean, "its test must write its condition, a boolean scalar")
        self.block(loop.body)
        for carry in loop.carries:
            self.require_written(carry.exit)
        self.counters.pop()
        self.ended, self.bound_below = self.ended | (self.arrays.keys() - outside), known
        for carry in loop.carries:
            self.declare(carry.final)

    def statement(self, statement: Statement) -> None:
        array = statement.array
        require(array.name not in self.sizes, f"`{array.name}` is also a size")
        if isinstance(statement, Update):
            self.update(statement)
            inside = [statement.condition, *statement.subscripts, statement.value]
        else:
            require(len(statement.indices) == len(array.shape), "it needs one index for each axis")
            inside = [statement.value]
        self.declare(array)
        loops, roots = walk.loops_of(statement), walk.expressions(statement)
        self.expressions([*bounds_of(loops), *roots])
        self.binder(loops, inside)
        own = {loop.index for loop in loops}
        _require_none(frozenset().union(*(root.free for root in roots)) - own, "is not bound")
        _require_type(statement.value, array.type, "the value")
        self_reads = [node for node in walk.nodes(*roots) if isinstance(node, Read) and node.array == array]
        if isinstance(statement, Scan):
            _verify_order(statement, self_reads)
        else:
            require(not self_reads, "it reads its own array, but is no scan")

    def update(self, update: Update) -> None:
        array, previous = update.array, update.previous
        self.require_written(previous)
        is_alike = (array.type, array.shape) == (previous.type, previous.shape)
        require(is_alike, f"it continues `{previous.name}`, which has another type or shape")
        require(update.op in ("sum", "prod", "min", "max", "set"), f"`{update.op}` is no kind of update")
        if update.op != "set":
            _verify_terms(update.op, array.type)
        _verify_subscripts(array, update.subscripts)
        _require_type(update.condition, BOOL, "the condition")

    def binder(self, loops: Sequence[Loop], inside: Sequence[Expr]) -> None:
        own, before = frozenset(loop.index for loop in loops), frozenset[Index]()
        for loop in loops:
            for bound in (loop.start, loop.stop):
                _require_type(bound, INT, f"a bound of `{loop.index.name}`")
                _require_none(bound.free & (own - before), "is used in a bound before it is bound")
                _require_none(self.bound_below[bound] & before, "is shadowed")
            _require_none(before & {loop.index}, "is bound twice")
            before |= {loop.index}
        for part in inside:
            _require_none(self.bound_below[part] & own, "is shadowed")

    def expressions(self, roots: Sequence[Expr]) -> None:
        for node in walk.nodes(*roots):
            if node not in self.bound_below:
                self.expression(node)
                own = (loop.index for loop in node.loops) if isinstance(node, Reduce) else ()
                self.bound_below[node] = frozenset(own).union(*(self.bound_below[child] for child in node.children))

    def expression(self, node: Expr) -> None:
        match node:
            case Const():
                require(build.const(node.value).type.kind is node.type.kind, f"{node.value!r} is of another kind")
            case Counter():
                require(node in self.counters, f"the counter `{node.name}` is used outside its loop")
            case NamedSize():
                self.of_sizes(node.value, node.type, f"the size `{node.name}`")
            case Size():
                require(node.name in self.sizes, f"the size `{node.name}` is not in the signature")
            case Read():
                self.require_written(node.array)
                _verify_subscripts(node.array, node.subscripts)
            case Apply(op="cast"):
                require(len(node.args) == 1, "`cast` takes one operand")
            case Apply():
                _verify_operation(node)
            case Select():
                _require_type(node.condition, BOOL, "a condition")
                _require_type(node.otherwise, node.then.type, "the second branch of a select")
            case Reduce():
                self.reducer(node)
            case _:
                require(isinstance(node, Index), f"{type(node).__name__} is no kind of expression")

    def reducer(self, node: Reduce) -> None:
        require(node.op in _TERM_KINDS, f"`{node.op}` is no reducer")
        require(node.loops, f"`{node.op}` has no loop")
        require(len(node.loops) == 1 or not node.op.startswith("arg"), f"`{node.op}` has several loops")
        _verify_terms(node.op, node.body.type)
        _require_type(node.condition, BOOL, "a filter")
        self.binder(node.loops, [node.condition, node.body])
        if node.rank:
            require(node.op.endswith(("min", "max")), f"`{node.op}` has a rank")
            _require_type(node.rank, INT, "a rank")
            _require_none(node.rank.free & {loop.index for loop in node.loops}, "is used in its own reducer's rank")


def _verify_terms(op: str, type_: Type) -> None:
    lowest, highest = _TERM_KINDS[op]
    require(lowest <= type_.kind <= highest, f"`{op}` does not take terms of the type {_shown(type_)}")


def _verify_subscripts(array: Array, subscripts: Sequence[Expr]) -> None:
    require(len(subscripts) == len(array.shape), f"`{array.name}` needs one subscript for each axis")
    for subscript in subscripts:
        _require_type(subscript, INT, f"a subscript of `{array.name}`")


def _verify_operation(node: Apply) -> None:
    require(node.op in PRIMITIVES, f"`{node.op}` is no operation")
    row, operands = PRIMITIVES[node.op], node.args
    if node.op == "choose":
        _require_type(operands[0], INT, "the position of `choose`")
        require(all(isinstance(one, Const) and one.type == node.type for one in operands[1:]), "it takes literals")
        return
    require(len(operands) == row.arity, f"`{node.op}` has {len(operands)} operands, not {row.arity}")
    if node.op == "powi":
        require(isinstance(operands[1], Const) and operands[1].type == INT, "`powi` needs an integer literal")
        operands = operands[:1]
    common = promote(*(operand.type for operand in operands), at_least=row.lowest)
    require(common.kind <= row.highest, f"`{node.op}` does not take the type {_shown(common)}")
    for operand in operands:
        stays_real = row.mixed and operand.type.kind is Kind.REAL
        _require_type(operand, common.with_kind(Kind.REAL) if stays_real else common, f"an operand of `{node.op}`")
    _require_type(node, build.apply(node.op, *node.args).type, f"the result of `{node.op}`")


def _verify_order(scan: Scan, self_reads: Sequence[Read]) -> None:
    scanned = [index for index, _ in scan.order]
    is_subset = len(set(scanned)) == len(scanned) and set(scanned) <= set(scan.indices)
    require(scanned and is_subset, "its order must list some of its indices, each once")
    for read in self_reads:
        steps = []
        for index, backwards in scan.order:
            step = simplify_int(build.sub(read.subscripts[scan.indices.index(index)], index))
            if not isinstance(step, Const):
                raise InvalidKernel(f"it reads itself at other than `{index.name}` plus a literal")
            steps.append(-step.value.real if backwards else step.value.real)
        require(steps < [0] * len(steps), "it reads an entry of its own that is not yet computed")
