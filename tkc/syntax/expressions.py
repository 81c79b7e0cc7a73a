"""Turns an expression of the syntax tree into a typed draft, with every `def` and `const` inlined."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, count

from tkc.diagnostics import AlreadyReported, Note, Problem, Span, counted, did_you_mean
from tkc.ir import build, walk
from tkc.ir.nodes import BATCH, Array, Const, Counter, Expr, Loop
from tkc.ir.types import HIGHEST, LOWEST, Kind, Precision, Type, promote
from tkc.syntax import batch, bits, limits, operations, tables, tree
from tkc.syntax.draft import ANY_INTEGER, GUARDS, UNKNOWN, Access, Axis, DraftIndex, Table, Whole, choice
from tkc.syntax.names import KernelNames, Scope
from tkc.syntax.operations import CONSTANTS, FUNCTIONS, OPERATORS, REDUCERS, integer, operation, truth
from tkc.syntax.slopes import with_slopes
from tkc.syntax.softmax import draft_softmax
from tkc.syntax.tree import Name, Node

_RANKED = ("min", "max", "argmin", "argmax")


class UnknownName(Problem):
    """Caught by a definition, in which the name may be an index that nothing binds."""

    name = ""


class Drafter:
    """Serves one statement, during which no name changes its meaning."""

    def __init__(self, budget: limits.Budget, precision: Precision, has_batch: bool = True) -> None:
        self.budget, self.precision, self.has_batch = budget, precision, has_batch
        self._expanded: dict[tuple[tree.Function, tuple[Expr, ...], Expr | None], Expr] = {}
        self._expanding: set[tree.Function] = set()
        self._heights: dict[Expr, int] = {}
        self._serials = count()
        self._depth = 0

    def draft(self, node: Node, scope: Scope) -> Expr:
        self.budget.spend(node.span)
        self._depth += 1
        try:
            value = self._draft(node, scope) if self._depth <= limits.EXPRESSION_DEPTH else None
        finally:
            self._depth -= 1
        if value is None or self._height(value) > limits.EXPRESSION_DEPTH:
            message = f"this expression is more than {limits.EXPRESSION_DEPTH:,} operations deep, which is the limit"
            raise limits.LimitExceeded(message, node.span, "use a reducer, or move a part into a temporary")
        return value

    def _height(self, value: Expr) -> int:
        if value not in self._heights:
            self._heights[value] = 1 + max(map(self._height, value.children), default=0)
            _ = value.free  # cached from the leaves up, so that no later use recurses
        return self._heights[value]

    def _draft(self, node: Node, scope: Scope) -> Expr:
        match node:
            case tree.Literal(value=value):
                if isinstance(value, int) and not LOWEST <= value <= HIGHEST:
                    raise operations.too_large(node.span)
                return build.const(value)
            case Name():
                return self._name(node, scope)
            case tree.Unary():
                operand = self.draft(node.operand, scope)
                if node.operator == "not":
                    return build.apply("not", truth(operand))
                if node.operator == "~":
                    return bits.inverted(operand, node.span)
                number = build.cast(operand, promote(operand.type, at_least=Kind.INT))
                return build.apply("neg", number) if node.operator == "-" else number
            case tree.Binary():
                left, right = self.draft(node.left, scope), self.draft(node.right, scope)
                if node.operator == "and":
                    return choice(truth(left), truth(right), build.FALSE)
                if node.operator == "or":
                    return choice(truth(left), build.TRUE, truth(right))
                if op := bits.BIT_OPERATORS.get(node.operator):
                    return bits.bit_operation(op, node.operator, left, right, node.span)
                if node.operator == "^":
                    _check_caret(node, left, right, scope)
                return operation(OPERATORS[node.operator], node.operator, (left, right), node.span)
            case tree.Comparison():
                return self._comparison(node, scope)
            case tree.Conditional():
                then, condition = self.draft(node.then, scope), self.draft(node.condition, scope)
                return choice(truth(condition), then, self.draft(node.otherwise, scope))
            case tree.Subscripted() if scope.values.get(node.name.text) is ANY_INTEGER:
                for subscript in node.subscripts:
                    self._subscript(self._flat_position(subscript, scope) or subscript, scope)
                return ANY_INTEGER
            case tree.Subscripted():
                access = self.access(node, self.array(node.name, scope), scope)
                return tables.weakly(access) if isinstance(access.array, Table) else access
            case tree.Call():
                return self._call(node, scope)
            case tree.Reducer():
                return self._reducer(node, scope)
            case tree.Keyword():
                advice = "pass it by position; a reducer's indices go in brackets: `sum[i](x[i])`"
                raise Problem(f"there is no option `{node.name.text}` here", node.span, advice)
        advice = "a reducer has a body, `sum[j in 0:N if c](...)`; a statement ends with `where i in 0:N`"
        raise Problem("a range or a filter cannot be a subscript", node.span, advice)

    def _comparison(self, node: tree.Comparison, scope: Scope) -> Expr:
        operands = [self.draft(operand, scope) for operand in node.operands]
        result = None
        for n, symbol in enumerate(node.operators):
            link = operation(OPERATORS[symbol], symbol, operands[n : n + 2], node.span)
            result = link if result is None else choice(result, link, build.FALSE)
            if self._height(result) > limits.EXPRESSION_DEPTH:
                break
        return result or build.TRUE

    def _name(self, name: Name, scope: Scope) -> Expr:
        text = name.text
        if isinstance(scope.values.get(text), Whole) or self.table(name, scope):
            return self.access(tree.Subscripted(name.span, name, []), self.array(name, scope), scope)
        if text in scope.values:
            return scope.values[text]
        if batch.is_ellipsis(name):
            if not self.has_batch:
                raise batch.no_batch(name.span)
            advice = "put it on the left, `y[..., i] = `, or reduce over it: `sum[...](x[..., i])`"
            raise Problem("`...` is bound neither by the left side nor by a reducer", name.span, advice)
        if text in scope.kernel.integers:
            return scope.kernel.integers[text]
        if text in scope.kernel.roles and text not in scope.kernel.functions:
            return self.access(tree.Subscripted(name.span, name, []), self.array(name, scope), scope)
        function = self._function(name, scope)
        if function and function.parameters is None:
            return self.expand(function, (), name, scope)
        if text in CONSTANTS and not function and text not in scope.file.kernels:
            return build.const(CONSTANTS[text])
        problem = UnknownName(f"unknown name `{text}`", name.span, self._advice(text, scope, CONSTANTS))
        if function or text in (*FUNCTIONS, *REDUCERS) or text in scope.file.kernels:
            problem = UnknownName(f"`{text}` is a function, not a value", name.span, f"call it: `{text}(...)`")
        problem.name = text
        raise problem

    def _function(self, name: Name, scope: Scope) -> tree.Function | None:
        if name.text in scope.kernel.faulty or (not scope.is_local(name.text) and name.text in scope.file.faulty):
            raise AlreadyReported
        return (scope.kernel if scope.is_local(name.text) else scope.file).functions.get(name.text)

    def _advice(self, name: str, scope: Scope, built_in: Sequence[str] | dict[str, float]) -> str:
        otherwise = "add it to the signature, or define it above"
        if not scope.kernel.kernel:
            otherwise = "a def or a const sees only its own parameters and the file's other defs and consts"
        return operations.ELSEWHERE.get(name) or did_you_mean(name, chain(built_in, scope.visible()), otherwise)

    def table(self, name: Name, scope: Scope) -> Table | None:
        function = None if scope.is_local(name.text) else self._function(name, scope)
        if not function or not isinstance(function.body, tree.Table):
            return None
        home = scope.file.home_of(function)
        if function not in home.tables:
            with self._inside(function, name):
                draft = partial(self.draft, scope=Scope(home, KernelNames()))
                home.tables[function] = tables.table_of(function.name.text, function.body, draft)
        return home.tables[function]

    def _whole(self, name: Name, array: Array, scope: Scope) -> Whole:
        if isinstance(passed := scope.values.get(name.text), Whole):
            return passed
        origin = array.span if isinstance(array, Table) else scope.kernel.roles.get(name.text, ("", name.span))[1]
        return Whole(array, name.text, origin)

    def array(self, name: Name, scope: Scope) -> Array:
        text, kernel = name.text, scope.kernel
        if isinstance(passed := scope.values.get(text), Whole):
            return passed.array
        if table := self.table(name, scope):
            return table
        if text in kernel.arrays and text not in scope.values and text not in kernel.faulty:
            if text in kernel.unassigned:
                raise _read_too_early(name, kernel.unassigned[text])
            return kernel.arrays[text]
        function = self._function(name, scope)
        if text in kernel.roles and text not in scope.values and not function and text not in kernel.integers:
            if text in kernel.ended:
                raise outside_its_loop(name, kernel.ended[text])
            advice = f"statements run in order; for a recurrence, declare `{text}: real[N]` and end with `scan i`, "
            advice += f"or give `{text}` its first value before a `for` loop that assigns it"
            note = Note("it is defined here", kernel.roles[text][1])
            raise Problem(f"`{text}` is used before it is defined", name.span, advice, [note])
        if scope.has_value(text):
            advice = f"write just `{text}`"
            if any(text == one.text for function in self._expanding for one in function.parameters or ()):
                advice = f"pass the name of an array for it, or {advice}"
            raise Problem(f"`{text}` is a scalar, so it has no subscripts", name.span, advice)
        if text in REDUCERS and not function:
            raise Problem(f"`{text}` lacks its body", name.span, f"put it in parentheses: `{text}[i](x[i])`")
        if function or text in FUNCTIONS:
            raise Problem(f"`{text}` is a function, not an array", name.span, f"use parentheses: `{text}(...)`")
        raise Problem(f"unknown array `{text}`", name.span, self._advice(text, scope, ()))

    def access(self, node: tree.Subscripted, array: Array, scope: Scope) -> Access:
        name, rank, whole = node.name.text, len(array.shape), self._whole(node.name, array, scope)
        self._check_batch_axes(node, array, whole.origin, scope)
        if len(node.subscripts) != rank:
            example = f"{name}[{', '.join('ijklmn'[:rank])}{', ...' if rank > 6 else ''}]" if rank else name
            message = f"`{name}` has {counted(rank, 'axis', 'axes')}, but {counted(len(node.subscripts), 'subscript')}"
            if array.is_batched:
                example = f"{name}[{', '.join(['...', *'ijklmn'[: rank - 1]])}]"
                message = f"after `...`, `{name}` has {counted(rank - 1, 'axis', 'axes')}, but "
                message += counted(len(node.subscripts) - 1, "subscript")
            note = Note(f"`{whole.label}` gets its shape here", whole.origin)
            raise Problem(message, node.span, f"write `{example}`: an expression works on one element", [note])
        inside = replace(scope, in_subscript=True)
        written = list(node.subscripts)
        if array.is_batched:
            written[0] = self._flat_position(written[0], scope) or written[0]
        parts = [self._subscript(subscript, inside) for subscript in written]
        subscripts, axes = tuple(value for value, _ in parts), tuple(axis for _, axis in parts)
        widened = promote(array.type, *(axis.fill.type for axis in axes if axis.guard == "pad"))
        return Access(
            array, subscripts, False, axes, whole.label, node.span, operations.stored(widened, self.precision)
        )

    def _is_batch_index(self, node: Node, scope: Scope) -> bool:
        """It may be a def's parameter."""
        return batch.is_ellipsis(node) or (isinstance(node, Name) and batch.is_batch_index(scope.values.get(node.text)))

    def _flat_position(self, node: Node, scope: Scope) -> Node | None:
        is_call = isinstance(node, tree.Call) and node.name.text == "flat" and scope.is_builtin("flat")
        return node.arguments[0] if is_call and isinstance(node, tree.Call) and len(node.arguments) == 1 else None

    def _check_batch_axes(self, node: tree.Subscripted, array: Array, origin: Span, scope: Scope) -> None:
        name = node.name.text
        for axis, subscript in enumerate(node.subscripts):
            if self._is_batch_index(subscript, scope) and array.shape[axis : axis + 1] != (BATCH,):
                is_late = array.is_batched
                raise (
                    batch.not_leading(subscript.span)
                    if is_late
                    else batch.needless_ellipsis(name, subscript.span, origin)
                )
        first = node.subscripts[0] if node.subscripts else node
        is_tried_out = isinstance(first, Name) and scope.values.get(first.text) is ANY_INTEGER
        if array.is_batched and not (
            self._is_batch_index(first, scope) or self._flat_position(first, scope) or is_tried_out
        ):
            raise batch.missing_ellipsis(name, array, first.span, origin)

    def _subscript(self, node: Node, scope: Scope) -> tuple[Expr, Axis]:
        guard, fill = None, build.expr(False)  # the lowest kind, so that it widens no array's type
        match node:
            case tree.Call(name=Name(text=text), arguments=[inner]) if text in GUARDS and scope.is_builtin(text):
                guard = text
            case tree.Call(name=Name(text="pad"), arguments=[inner, written]) if scope.is_builtin("pad"):
                guard, fill = "pad", self.draft(written, scope)
            case _:
                inner = node
        value = integer(self.draft(inner, scope), inner.span, "a subscript")
        return value, Axis(node.span, isinstance(node, Name) and isinstance(value, DraftIndex), guard, fill)

    def _call(self, node: tree.Call, scope: Scope) -> Expr:
        name, given = node.name.text, len(node.arguments)
        function = self._function(node.name, scope)
        if function and function.parameters is not None and name not in scope.values:
            if given != len(function.parameters):
                message = f"`{name}` takes {counted(len(function.parameters), 'argument')}, not {given}"
                usage = f"write `{name}({', '.join(parameter.text for parameter in function.parameters)})`"
                raise Problem(message, node.span, usage, [Note("it is defined here", function.span)])
            pairs = zip(node.arguments, function.parameters, strict=True)
            args = tuple(self._argument(arg, one.text in function.may_be_arrays, scope) for arg, one in pairs)
            return self.expand(function, args, node.name, scope)
        if name not in scope.values and scope.kernel.roles.get(name, ("",))[0] == "a def":
            raise Problem(f"`{name}` is used before it is defined", node.name.span, "move its def above this line")
        if scope.has_value(name):
            advice = f"subscripts go in square brackets, `{name}[i]`, and a product needs `*`"
            if name in FUNCTIONS:
                advice = f"this `{name}` shadows the built-in function: rename it"
            raise Problem(f"`{name}` is not a function", node.name.span, advice)
        if name in scope.file.kernels and not (scope.is_builtin(name) and name in (*FUNCTIONS, *REDUCERS)):
            advice = f"call it on whole arrays in a statement of its own: `t = {name}(...)`"
            raise Problem(f"`{name}` is a kernel, so it cannot be part of an expression", node.name.span, advice)
        if batch.is_batch_size(node):
            if not self.has_batch:
                raise batch.no_batch(node.span)
            return BATCH
        if name == "grad":
            advice = "give it a statement of its own, without subscripts: `dx = grad(e, x)`"
            raise Problem("`grad` gives whole arrays, so it cannot be part of an expression", node.span, advice)
        if name == "flat":
            raise Problem("`flat` takes one position, and stands in place of `...`", node.span, "write `x[flat(p), i]`")
        if name in REDUCERS and (name not in FUNCTIONS or given < 2):
            raise Problem(f"`{name}` needs an index", node.span, _usage(name))
        if name == "pad" or (name in GUARDS and given == 1):
            message = f"`{name}` takes one position, and must be a whole subscript"
            raise Problem(message, node.span, f"write `x[{name}(i + 1)]`")
        if name not in FUNCTIONS:
            raise Problem(f"unknown function `{name}`", node.name.span, self._advice(name, scope, FUNCTIONS))
        return operations.builtin(name, [self.draft(arg, scope) for arg in node.arguments], node.span, self.precision)

    def _argument(self, node: Node, may_be_array: bool, scope: Scope) -> Expr:
        if may_be_array and isinstance(node, Name):
            if isinstance(passed := scope.values.get(node.text), Whole):
                return passed
            array = None if node.text in scope.values else scope.kernel.arrays.get(node.text) or self.table(node, scope)
            if array and array.shape:
                return self._whole(node, self.array(node, scope), scope)
        return self.draft(node, scope)

    @contextmanager
    def _inside(self, function: tree.Function, use: Name) -> Iterator[None]:
        if function in self._expanding:
            raise Problem(f"`{use.text}` is defined in terms of itself", use.span, "nothing is recursive")
        self.budget.spend(use.span, 20)
        self._expanding.add(function)
        try:
            yield
        except Problem as problem:
            if len(self._expanding) == 1 and use is not function.name:
                problem.notes += (Note(f"`{use.text}` is used here", use.span),)
            raise
        finally:
            self._expanding.remove(function)

    def expand(self, function: tree.Function, args: tuple[Expr, ...], use: Name, scope: Scope) -> Expr:
        """Where `...` is not among its parameters, it has the meaning that it has at the use."""
        example = scope.values.get(BATCH.name, ANY_INTEGER if use is function.name else None)
        if (key := (function, args, example)) in self._expanded:
            return self._expanded[key]
        is_local = scope.kernel.functions.get(use.text) is function
        values = {parameter.text: arg for parameter, arg in zip(function.parameters or (), args, strict=True)}
        values = {BATCH.name: example} | values if example else values
        with self._inside(function, use):
            inside = Scope(scope.file.home_of(function), scope.kernel if is_local else KernelNames(), values)
            value, *slopes = (self.draft(part, inside) for part in (function.body, *function.slopes))
            value = with_slopes(function, args, value, slopes) if slopes else value
        self._expanded[key] = value
        return value

    def bind(self, name: Name, scope: Scope, reducer: str = "") -> tuple[DraftIndex, Scope]:
        """A new index, and the scope inside its binder."""
        if not (self._expanding and isinstance(scope.kernel.integers.get(name.text), Counter)):
            scope.kernel.check_unused(name, "an index")
        if batch.is_ellipsis(name) and not self.has_batch:
            raise batch.no_batch(name.span)
        if name.text in scope.values and not batch.is_ellipsis(name):  # which cannot be renamed, and so may be hidden
            outer = scope.values[name.text]
            notes = []
            if isinstance(outer, DraftIndex) and not self._expanding:
                notes.append(Note("it is bound here", outer.span))
            raise Problem(f"`{name.text}` is already bound", name.span, "give this index another name", notes)
        index = DraftIndex(f"{name.text}#{next(self._serials)}", name.span, name.text, reducer)
        return index, scope.extended({name.text: index})

    def bounds(self, written: tree.Range | None, scope: Scope) -> tuple[Expr, Expr]:
        if written is None:
            return build.ZERO, UNKNOWN
        start, stop = (integer(self.draft(end, scope), end.span, "a bound") for end in (written.start, written.stop))
        return start, stop

    def _reducer(self, node: tree.Reducer, scope: Scope) -> Expr:
        op = node.name.text
        if op not in REDUCERS:
            advice = did_you_mean(op, REDUCERS, "the reducers are " + ", ".join(REDUCERS))
            if scope.is_local(op):
                advice = f"a product needs `*`: `{op}[i] * (...)`"
            raise Problem(f"unknown reducer `{op}`", node.name.span, advice)
        loops, condition, inner = self._binder(node, scope)
        bodies = [argument for argument in node.arguments if not isinstance(argument, tree.Keyword)]
        if len(bodies) != 1 + (op == "softmax"):
            wanted = "a score and a value" if op == "softmax" else "one expression"
            raise Problem(f"`{op}` takes {wanted}, not {counted(len(bodies), 'argument')}", node.span, _usage(op))
        body, *values = (self.draft(one, inner) for one in bodies)
        body = truth(body) if op in ("any", "all") else body
        check_reducible(op, body.type, node.name)
        rank = self._rank(node, scope)
        if op == "softmax":
            return draft_softmax(loops, condition, body, values[0])
        if op in ("any", "all"):
            return build.apply("gt", build.reduce("max" if op == "any" else "min", loops, body, condition), 0)
        return build.reduce(op, loops, body, condition, rank)

    def _binder(self, node: tree.Reducer, scope: Scope) -> tuple[list[Loop], Expr, Scope]:
        """What stands in a reducer's brackets: its loops, its filter, and the scope inside them."""
        op = node.name.text
        inner, loops, filters = scope, [], []
        for item in node.items:
            if isinstance(item, tree.Filtered):
                filters.append(item.condition)
                item = item.item
            written, name = (item, item.name) if isinstance(item, tree.Range) else (None, item)
            if not isinstance(name, Name):
                advice = f"write `{op}[j](...)` or `{op}[j in a:b](...)`"
                raise Problem("expected the name of an index", item.span, advice)
            bounds = self.bounds(written, inner)
            index, inner = self.bind(name, inner, op)
            loops.append(Loop(index, *bounds))
            limits.check_indices(len(loops), name.span)
        if not loops or (op.startswith("arg") and len(loops) > 1):
            needs = "exactly" if op.startswith("arg") else "at least"
            raise Problem(f"`{op}` needs {needs} one index", node.span, f"write `{op}[i](x[i])`")
        condition: Expr = build.TRUE
        for part in filters:
            test = truth(self.draft(part, inner))
            condition = test if condition is build.TRUE else choice(condition, test, build.FALSE)
        return loops, condition, inner

    def _rank(self, node: tree.Reducer, scope: Scope) -> Expr | None:
        rank = None
        for option in node.arguments:
            if not isinstance(option, tree.Keyword):
                continue
            if option.name.text != "rank" or node.name.text not in _RANKED or rank is not None:
                advice = "the one option is `rank=k`, once, on `min`, `max`, `argmin` and `argmax`"
                raise Problem(f"`{node.name.text}` cannot take this `{option.name.text}=`", option.span, advice)
            rank = integer(self.draft(option.value, scope), option.value.span, "a rank")
            if isinstance(rank, Const) and rank.value.real < 0:
                raise Problem("a rank cannot be negative", option.value.span, "the best is 0; swap `min` and `max`")
        return rank


def _check_caret(node: tree.Binary, left: Expr, right: Expr, scope: Scope) -> None:
    """`^` is a power only where nobody would read it as Python's and C's exclusive or."""
    # A def is tried out with integers, which say nothing of the arguments that it will get.
    if not (left.type.is_float or right.type.is_float or ANY_INTEGER in walk.nodes(left, right)):
        place = "between integers"
    elif scope.in_subscript:
        place = "in a subscript"
    elif not (scope.is_constant(node.right) or scope.is_constant(node.left)):
        place = "where neither side is a literal or a const"
    else:
        return
    raise bits.ambiguous_caret(place, node.span)


def _usage(reducer: str) -> str:
    if reducer == "softmax":
        return "write `softmax[j](score[j], value[j])`; the weights alone are `exp(x[i] - logsumexp[j](x[j]))`"
    return f"write `{reducer}[i](x[i])`"


def _read_too_early(name: Name, assignment: Span) -> Problem:
    message = f"`{name.text}` is read before it is assigned: statements run one after another, so it is still all 0"
    advice = "a `scan` runs one statement, so put recurrences that feed each other in one loop, `for t in 0:T:`; "
    advice += "or move the assignment up; or, if the zeros are meant, end the declaration with `= 0`"
    return Problem(message, name.span, advice, [Note("it is assigned here", assignment)])


def outside_its_loop(name: Name, definition: Span) -> Problem:
    message = f"`{name.text}` is first defined in a loop, so it lives for one step only"
    advice = f"to keep it, declare or define `{name.text}` before the loop"
    return Problem(message, name.span, advice, [Note("it is defined here", definition)])


def check_reducible(op: str, type_: Type, name: Name) -> None:
    if type_.kind is Kind.COMPLEX and op not in ("sum", "mean", "prod"):
        message = f"complex values have no order, so `{op}` cannot take them"
        raise Problem(message, name.span, "use `abs(z)`, `real(z)` or `imag(z)`")
