"""The rules of the graph IR, whose nodes are in `nodes.py`. Every pass takes and gives a nest that keeps them.

A nest carries out its effects once for each point of its outer axes, in any order. A tiled nest's outer axes are its
grid and its thread axes. Values have no effect and are total: one may be computed anywhere that its axes are bound, so
a load that could stray carries its own mask.

An axis is free in a node until a reducer or an effect binds it; none but the outer axes are free in a nest's effects.
A binder may bind an axis again that encloses it, and then hides the outer one. Arithmetic is on bool, int64, float32
and float64; other dtypes are only loaded, cast and stored. An int64 lies in `low..high` wherever its value is used.

op (args; detail)
  Leaves
    const (; number)          only a zero may have any dtype, since it stands for a load whose mask fails
    size (; label)            an int64 whose value is `low`, passed to the code as a parameter
    absent ()                 a float zero that annihilates even infinities
    scalar (; slot, part)     an argument passed by value; part 1 is imaginary
    counter (; identity)      the counter of a `Repeat` around the launch
    axis (; name)             an `Axis`
  Arithmetic, on operands of one dtype
    add sub mul neg abs min max floordiv mod    as in the loop IR; div and fma are of floats
    quotient remainder        of integers known to be >= 0 and > 0
    bitand bitor xor shl shr  of integers. `shr` keeps the sign, and a count outside 0:64 shifts everything out
    philox (key, a, b, c, d)  word `d % 4` of Philox4x32-10, whose counter is the low halves of a, b, c and `d // 4`
    add (a, b; "separable")   an enclosing sum may take `a` and `b` as terms of its own
    mulz (a, b)               a product of floats that is 0 where either factor is
    lt le gt ge eq ne         give a bool            and or xor not: of bools
    any of ELEMENTARY         of floats              binade (a): the power of two at or below a magnitude
    rounded (a)               `a`, as if stored: a product below it is never fused with an addition
    from_bits (a)             the float of the node's dtype that has the low bits of an int64
    lookup (position; bytes)  an entry of constant memory, in which the position lies
    select (condition, a, b)  cast (a): to the node's dtype
  Memory
    load (offset, mask; LoadInfo)        0 where the mask fails. Of shared memory, the mask is the `stage` that fills it
    check (position, limit, mask; CheckInfo)
                                      whether the mask holds and 0 <= position < limit. Reports a position that strays
    previous (offset; buffer)         what the scan's store to that offset wrote in the iteration before
    prefetch_hint (value, offsets...; a buffer and a length in bytes for each)
                                      `value`, with those rows prefetched
  Reducers (value, position, mask, a count for each axis; BinderInfo), over the points where the mask holds.
  A count is an int64, or for a guard a bool; of the binder's axes it uses only earlier ones.
    sum prod min max          of `value`. Only a sum has a position: its `fused_effects`, `support` or `level`
    argmin argmax             the `position` of the first best value, or -1
    cprod                     `part` 0 (real) or 1 (imaginary) of the product of `value + i * position`
    ranks                     of the `ranks` best by `combine`: the k-th value is part 2k, and its position part 2k + 1
    ranked (winner, rank; "value" or "position")    of the rank-th best term of an argmin or argmax; not after planning
  Effects (value, offset, mask, a count for each axis; BinderInfo), of dtype void
    store                     `target[offset] = value`
    update                    combines `value` with `target[offset]`, by `combine`: sum, prod, min, max, or
                              compensated, a sum that adds each of its rounding errors to the next element
    set_flag                  sets the flag `target` if the mask holds anywhere
    column_sum                adds `value` to column sum number `part`, at the column `offset`; not after planning
  Scheduling
    support (condition)       needs no test. As a store's mask it says where the value is needed, and as a sum's
                              position where the terms may differ from 0
    stage (effects)           a GPU block fills its shared memory, between barriers. An earlier stage may come first
                              With a detail, tensor cores compute its values: see `cuda/tensor_cores/stage.py`
    masked (condition, a, b, is_partial)   a select whose condition holds throughout a tile that is not `is_partial`
    level (a)                 as a sum's position: the terms are proportional to `exp(-a)`, and `a` may still rise
    fused_effects (effects)   carried out in each iteration of the sum whose position it is
    exchange (a, thread axis; distance)    `a` of the thread whose number differs by `xor distance`
  Resident loops, whose nest has these in place of effects, and carries them out in order
    phase (effects; waits)    effects that do not depend on each other. If it `waits`, a barrier comes first
    steps (count, phases and further steps; axis)    a loop around them
    element (subscripts; part)    an offset that is still to be laid out; not after planning
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from ..interface import ELEMENTARY
from .nodes import COMPARE, EFFECTS, INT_HIGH, Axis, BinderInfo, Buffer, LoadInfo, Node, graph_nodes, in_order

FLOATS = ("float32", "float64")
NUMBERS = ("int64", *FLOATS)
VALUES = ("bool", *NUMBERS)
REDUCERS = ("sum", "prod", "min", "max", "argmin", "argmax", "cprod", "ranks")
UPDATE_COMBINES = ("sum", "compensated", "prod", "min", "max")
AXIS_KINDS = ("loop", "scan", "block", "unrolled", "lanes", "threads", "fragment", "guard")
# The numbers of operands, and their dtypes.
ARITHMETIC: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {
    **dict.fromkeys(ELEMENTARY, ((1, 2), FLOATS)),
    **dict.fromkeys(("add", "sub", "mul", "min", "max", "floordiv", "mod"), ((2,), NUMBERS)),
    **dict.fromkeys(("neg", "abs"), ((1,), NUMBERS)),
    **dict.fromkeys(("div", "mulz"), ((2,), FLOATS)),
    **dict.fromkeys(("rounded", "binade", "level"), ((1,), FLOATS)),
    **dict.fromkeys(("quotient", "remainder", "bitand", "bitor", "shl", "shr"), ((2,), ("int64",))),
    **dict.fromkeys(COMPARE, ((2,), VALUES)),
    **dict.fromkeys(("and", "or"), ((2,), ("bool",))),
    "xor": ((2,), ("bool", "int64")),
    "philox": ((5,), ("int64",)),
    **dict.fromkeys(("not", "support"), ((1,), ("bool",))),
    "fma": ((3,), FLOATS),
}


class InvalidNest(Exception):
    """A fault of the planner, never of a call."""


class VerifiableNest(Protocol):
    """A `Nest`, which also has `outer`; or a `TiledNest`, which has `grid`, `thread_axes` and `gate`."""

    @property
    def name(self) -> str: ...

    @property
    def effects(self) -> tuple[Node, ...]: ...


def verify_nest(nest: VerifiableNest) -> None:
    """Raises `InvalidNest` for the first rule that is broken, and says where."""
    outer = [axis for attribute in ("outer", "grid", "thread_axes") for axis in getattr(nest, attribute, ())]
    gates: list[Node] = [nest.gate] if hasattr(nest, "gate") else []
    if len(set(outer)) < len(outer):
        raise InvalidNest(f"nest `{nest.name}`: an outer axis is repeated")
    if any(axis.is_ragged or axis.extent >= INT_HIGH for axis in getattr(nest, "outer", ())):
        raise InvalidNest(f"nest `{nest.name}`: an outer axis has no bound")
    if any(gate.dtype != "bool" or gate.free for gate in gates):
        raise InvalidNest(f"nest `{nest.name}`: the gate must be a bool that depends on no axis")
    seen: set[Node] = set()
    ordered = list(graph_nodes(nest.effects, lambda node: node.op in ("steps", "phase")))
    outer += [node.detail for node in ordered if node.op == "steps"]
    phased = [effect for node in ordered if node.op == "phase" for effect in node.args]
    for number, effect in enumerate(phased or nest.effects, 1):
        place = f"nest `{nest.name}`, effect {number}"
        if effect.op not in EFFECTS:
            raise InvalidNest(f"{place}: `{effect.op}` is no effect")
        for node in graph_nodes([*outer, *gates, effect], lambda node: node not in seen):
            try:
                if node not in seen:
                    verify_node(node)
            except InvalidNest as error:
                operands = ", ".join(f"{arg.op}: {arg.dtype}" for arg in node.args)
                raise InvalidNest(f"{place}, {node.op}({operands}): {error}") from None
            seen.add(node)
        if unbound := in_order(effect.free.difference(outer)):
            raise InvalidNest(f"{place}: the axis `{unbound[0].detail}` is not bound")


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise InvalidNest(otherwise)


def require_dtypes(node: Node, result: str, *operands: str) -> None:
    found = tuple(arg.dtype for arg in node.args)
    require(found == operands, f"its args must be ({', '.join(operands)})")
    require(node.dtype == result, f"its dtype must be {result}, not {node.dtype}")


def verify_node(node: Node) -> None:
    op, args, detail = node.op, node.args, node.detail
    if op in ("stage", "fused_effects"):
        allowed = ("store", "update") if op == "stage" else EFFECTS
        args = args[1:] if op == args[0].op == "stage" else args
        require(node.dtype == "bool" and all(arg.op in allowed for arg in args), "it must be a bool of effects")
        require(op == "fused_effects" or all(arg.buffer.shared for arg in args), "it must fill shared memory")
        return
    require(all(arg.op not in EFFECTS for arg in args), "an effect is no value")
    if isinstance(detail, BinderInfo):
        verify_binder(node)
    elif op in ARITHMETIC:
        counts, dtypes = ARITHMETIC[op]
        require(len(args) in counts, "it has the wrong number of args")
        require(args[0].dtype in dtypes, f"it takes only {', '.join(dtypes)}")
        require_dtypes(node, "bool" if op in COMPARE else args[0].dtype, *[args[0].dtype] * len(args))
    elif op in ("const", "size", "absent", "scalar", "counter", "axis"):
        verify_leaf(node)
    else:
        verify_special_node(node)


def verify_leaf(node: Node) -> None:
    op, dtypes = node.op, {"const": VALUES, "absent": VALUES, "scalar": ("int64", "float64")}
    is_zero = op == "const" and node.detail == 0
    require(not node.args, "it takes no args")
    require(is_zero or node.dtype in dtypes.get(op, ("int64",)), f"it cannot be of {node.dtype}")
    if op == "const":
        python_type = bool if node.dtype == "bool" else float if "float" in node.dtype else int
        require(type(node.detail) is python_type, f"{node.detail!r} is no {node.dtype}")
    if op == "size":
        require(node.low == node.high, "it must have one value")
    if op == "axis":
        require(isinstance(node, Axis) and node.kind in AXIS_KINDS, "it must be an `Axis` of a known kind")


def verify_special_node(node: Node) -> None:
    args, detail, dtype = node.args, node.detail, node.dtype
    match node.op:
        case "select":
            require_dtypes(node, dtype, "bool", dtype, dtype)
        case "masked":
            require_dtypes(node, dtype, "bool", dtype, dtype, "bool")
        case "lookup":
            require(isinstance(detail, bytes), "its detail must be its entries' bytes")
            require_dtypes(node, dtype, "int64")
        case "from_bits":
            require_dtypes(node, dtype if dtype in FLOATS else "float64", "int64")
        case "cast":
            require(len(args) == 1 and args[0].dtype != dtype, "it takes one arg of another dtype")
        case "load":
            require(isinstance(detail, LoadInfo), "its detail must be a `LoadInfo`")
            require_dtypes(node, detail.buffer.dtype, "int64", "bool")
            require(node.mask.op != "stage" or detail.buffer.shared, "a stage fills only shared memory")
        case "check":
            require_dtypes(node, "bool", "int64", "int64", "bool")
            faults, record = detail
            require(0 < record <= faults.last, "its record is outside the buffer of faults")
        case "previous":
            require(isinstance(detail, Buffer), "its detail must be a buffer")
            require_dtypes(node, dtype, "int64")
        case "prefetch_hint":
            require_dtypes(node, dtype, dtype, *["int64"] * len(detail))
        case "exchange":
            require_dtypes(node, dtype, dtype, "int64")
            require(isinstance(args[1], Axis) and detail > 0, "it needs an axis and a distance")
        case "ranked":
            require_dtypes(node, dtype, "int64", "int64")
            require(node.winner.is_arg_reducer, "its first arg must be an argmin or an argmax")
            expected = {"value": node.winner.term.dtype, "position": "int64"}.get(detail)
            require(dtype == expected, "it must be the value or the position of its reducer")
        case _:
            raise InvalidNest("there is no such op with such a detail")


def verify_binder(node: Node) -> None:
    op, over = node.op, node.detail
    require(op in (*REDUCERS, *EFFECTS), "it is no reducer and no effect")
    require(len(node.args) == 3 + len(over.axes), "it needs a value, a position, a mask and a count for each axis")
    value, position, mask, counts = node.value, node.position, node.mask, node.counts
    verify_counts(over.axes, counts)
    require(mask.dtype == "bool", "its mask must be a bool")
    if op != "sum" or position.op not in ("fused_effects", "support", "level"):
        expected = value.dtype if op == "cprod" else "int64"
        require(position.dtype == expected, f"its position must be of {expected}")
    if op in EFFECTS:
        require(node.dtype == "void", "an effect must be void")
        require(op == "column_sum" or isinstance(over.target, Buffer), "it needs a buffer to write")
        if op in ("store", "update"):
            require(value.dtype == over.target.dtype, f"`{over.target.name}` holds {over.target.dtype}")
        require(op != "update" or over.combine in UPDATE_COMBINES, f"it cannot combine by {over.combine!r}")
        return
    require(value.dtype in NUMBERS, f"it cannot reduce {value.dtype}")
    if op in ("cprod", "ranks"):
        require(0 <= over.part < 2 * (over.ranks or 1), "it has no such part")
    expected = "int64" if op.startswith("arg") or (op == "ranks" and over.part % 2) else value.dtype
    require(node.dtype == expected, f"its dtype must be {expected}, not {node.dtype}")


def verify_counts(axes: tuple[Axis, ...], counts: Iterable[Node]) -> None:
    require(all(isinstance(axis, Axis) for axis in axes), "it binds something that is no axis")
    require(len(set(axes)) == len(axes), "it binds an axis twice")
    for place, (axis, count) in enumerate(zip(axes, counts, strict=True)):
        verify_leaf(axis)
        expected = "bool" if axis.kind == "guard" else "int64"
        require(count.dtype == expected, f"the count of `{axis.name}` must be of {expected}")
        require(count.free.isdisjoint(axes[place:]), f"the count of `{axis.name}` uses an axis not yet bound")
