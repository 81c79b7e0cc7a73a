"""Verifies a routine against the spec of the loop IR in `instructions.py`: scopes, operands, dtypes, lanes and details.

What depends on values, such as whether an access stays in bounds or threads race, is left to the tests' simulator.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..interface import ELEMENTARY
from .instructions import Access, Instruction, Routine
from .tiles import HALVES, MMA_DEPTH, WARPGROUP, WIDEST_MMA

INTEGERS = ("int32", "int64")
FLOATS = ("float32", "float64")
NUMBERS = (*INTEGERS, *FLOATS)
VALUES = ("bool", *NUMBERS)
STORED_BITS = {
    "bool": 8,
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64},
}
PREDICATES = ("lt", "le", "gt", "ge", "eq", "ne", "below")
# The numbers of operands, and their dtypes.
ARITHMETIC: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {
    **dict.fromkeys(("add", "sub", "mul", "min", "max", "floordiv", "mod"), ((2,), NUMBERS)),
    **dict.fromkeys(("neg", "abs"), ((1,), NUMBERS)),
    **dict.fromkeys(("quotient", "remainder", "shl", "shr", "below"), ((2,), INTEGERS)),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), ((2,), VALUES)),
    **dict.fromkeys(("and", "or", "xor"), ((2,), ("bool", *INTEGERS))),
    "not": ((1,), ("bool", *INTEGERS)),
    "div": ((2,), FLOATS),
    "fma": ((3,), NUMBERS),
    "call": ((1, 2), FLOATS),
}
OPERAND_COUNTS = {
    **{op: counts for op, (counts, _) in ARITHMETIC.items()},
    **dict.fromkeys(("const", "parameter", "iota", "block", "thread", "variable", "scratch", "barrier"), (0,)),
    **dict.fromkeys(("cast", "bits", "splat", "extract", "any", "get", "if", "exchange", "lookup"), (1,)),
    **dict.fromkeys(("permute", "offset", "mad_wide", "set"), (2,)),
    **dict.fromkeys(("select", "loop"), (3,)),
    **dict.fromkeys(("load", "load_rows", "prefetch"), (1, 2)),
    **dict.fromkeys(("store", "update", "fetch_add"), (2, 3)),
}
VOID_INSTRUCTIONS = ("store", "update", "prefetch", "set", "if", "barrier")

# The dtype of the result, and the dtypes that the operands may have.
TILE_INSTRUCTIONS: dict[str, tuple[str, list[tuple[str, ...]] | None]] = {
    "tile_memory": ("pointer", [()]),
    "uniform": ("int32", [("int32",)]),
    "pack": ("int32", [("float32", "float32")]),
    "copy_async": ("void", [("int32", "pointer"), ("int32", "pointer", "bool")]),
    **dict.fromkeys(("copy_commit", "copy_wait"), ("void", [()])),
    "mma": ("void", [("float32", "int32", "int32")]),
    "mma_wait": ("void", None),
}


class InvalidRoutine(Exception):
    """A fault of the lowering, never of a call."""


def verify_routine(routine: Routine) -> None:
    """Raises `InvalidRoutine` for the first rule that is broken, and says where."""
    if not set(routine.parameters) <= {"pointer", "int64", "float64"}:
        raise InvalidRoutine(f"routine `{routine.name}`: a parameter must be a pointer, an int64 or a float64")
    RoutineVerifier(routine).block(routine.body)


class RoutineVerifier:
    def __init__(self, routine: Routine) -> None:
        self.routine = routine
        self.placed: set[Instruction] = set()
        self.visible: set[Instruction] = set()

    def block(self, body: Sequence[Instruction]) -> None:
        for instruction in body:
            try:
                require(instruction not in self.placed, "it is placed twice")
                require(self.visible.issuperset(instruction.args), "an operand is not in scope")
                verify_instruction(instruction, self.routine)
            except InvalidRoutine as error:
                operands = ", ".join(f"{arg.op}: {arg.dtype}x{arg.lanes}" for arg in instruction.args)
                place = f"instruction {len(self.placed) + 1}, {instruction.op}({operands})"
                raise InvalidRoutine(f"routine `{self.routine.name}`, {place}: {error}") from None
            self.placed.add(instruction)
            self.visible.add(instruction)
            if instruction.op in ("loop", "if"):  # a counter is a value only in its loop's body
                self.block(instruction.body)
                self.visible.remove(instruction)
        self.visible.difference_update(body)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise InvalidRoutine(otherwise)


def require_type(value: Instruction, dtypes: str | Sequence[str], lanes: int | Sequence[int], what: str) -> None:
    dtypes, lanes = [dtypes] if isinstance(dtypes, str) else dtypes, [lanes] if isinstance(lanes, int) else lanes
    if value.dtype not in dtypes:
        raise InvalidRoutine(f"{what} must be of {' or '.join(dtypes)}, not {value.dtype}")
    if value.lanes not in lanes:
        raise InvalidRoutine(f"{what} must have {' or '.join(map(str, sorted(set(lanes))))} lanes, not {value.lanes}")


def verify_instruction(instruction: Instruction, routine: Routine) -> None:
    op, args, lanes = instruction.op, instruction.args, instruction.lanes
    if op in TILE_INSTRUCTIONS:
        return verify_tile_instruction(instruction, routine)
    counts = (lanes,) if op == "join" else OPERAND_COUNTS.get(op, ())
    require(counts, "there is no such op")
    require(len(args) in counts, "it has the wrong number of operands")
    require(lanes >= 1, "it has no lanes")
    require(op in ("loop", "if") or not instruction.body, "only a loop or an if has a body")
    dtypes = ["void"] if op in VOID_INSTRUCTIONS else ["pointer", *STORED_BITS]
    require(instruction.dtype in dtypes, f"it cannot be of {instruction.dtype}")
    values = args[1:] if op in ("get", "set") else args
    require(all(arg.op != "variable" for arg in values), "only get and set take a variable")
    if op in ARITHMETIC:
        require_type(args[0], ARITHMETIC[op][1], lanes, "an operand")
        for arg in args[1:]:
            require_type(arg, args[0].dtype, lanes, "an operand")
        require_type(instruction, "bool" if op in PREDICATES else args[0].dtype, lanes, "the result")
        require(op != "call" or instruction.detail in ELEMENTARY, "there is no such function")
    elif op == "load_rows":
        require(routine.threads == 1 and lanes % len(instruction.detail) == 0, "it must hold whole rows, on a CPU")
        for arg, dtype in zip(args, ("pointer", "bool"), strict=False):
            require_type(arg, dtype, (1, lanes // len(instruction.detail)), "an operand")
    elif op in ("offset", "mad_wide", "load", "store", "update", "fetch_add", "prefetch", "scratch"):
        verify_memory_instruction(instruction)
    elif op in ("select", "cast", "bits", "splat", "extract", "join", "permute", "any", "exchange"):
        verify_data_movement(instruction)
    else:
        verify_leaf_or_control(instruction, routine)


def verify_tile_instruction(instruction: Instruction, routine: Routine) -> None:
    op, args, detail = instruction.op, instruction.args, instruction.detail
    dtype, operands = TILE_INSTRUCTIONS[op]
    require(routine.shared_bytes and routine.threads % WARPGROUP == 0, "it needs tile memory and whole warpgroups")
    require_type(instruction, dtype, 1, "the result")
    require(operands is None or tuple(arg.dtype for arg in args) in operands, "its operands have the wrong dtypes")
    variables = {"mma": args[:1], "mma_wait": args}.get(op, ())
    require(all((arg.op == "variable") == (arg in variables) for arg in args), "only an accumulator is a variable")
    require(op != "pack" or detail in HALVES, "it packs halves")
    require(op != "copy_async" or detail in (4, 8, 16), "it copies 4, 8 or 16 bytes")
    if op == "mma":
        is_shaped = detail.columns % MMA_DEPTH == detail.depth % MMA_DEPTH == 0 and 0 < detail.columns <= WIDEST_MMA
        require(
            is_shaped and detail.dtype in HALVES and detail.is_wgmma == routine.uses_wgmma, "there is no such product"
        )
        require_type(args[0], "float32", detail.columns // 2, "the accumulator")
        require_type(args[1], "int32", 1 if detail.left else detail.depth // 4, "the left operand")


def verify_data_movement(instruction: Instruction) -> None:
    args, dtype, lanes, detail = instruction.args, instruction.dtype, instruction.lanes, instruction.detail
    first = args[0]
    match instruction.op:
        case "select":
            require_type(first, "bool", (1, lanes), "the mask")
            for branch in args[1:]:
                require_type(branch, dtype, lanes, "a branch")
        case "cast" | "bits":
            require_type(first, list(STORED_BITS), lanes, "the operand")
            require_type(instruction, list(STORED_BITS), lanes, "the result")
            is_as_wide = STORED_BITS[first.dtype] == STORED_BITS[dtype]
            require(instruction.op == "cast" or is_as_wide, "the two dtypes must be equally wide")
        case "splat" | "join":
            for arg in args:
                require_type(arg, dtype, 1, "an operand")
        case "extract":
            require_type(instruction, first.dtype, 1, "the result")
            require(detail in range(first.lanes), "there is no such lane")
        case "permute":
            for arg in args:
                require_type(arg, dtype, first.lanes, "an operand")
            is_valid = len(detail) == lanes and all(lane in range(2 * first.lanes) for lane in detail)
            require(is_valid, "it needs a lane of its operands for each of its own")
        case "any":
            require_type(first, "bool", first.lanes, "the mask")
            require_type(instruction, "bool", 1, "the result")
        case "exchange":
            require_type(first, dtype, 1, "the operand")
            require(lanes == 1 and detail in range(1, 32), "it moves a scalar within a warp")


def verify_memory_instruction(instruction: Instruction) -> None:
    op, args, lanes, detail = instruction.op, instruction.args, instruction.lanes, instruction.detail
    if op == "scratch":
        require_type(instruction, "pointer", 1, "the result")
        require(isinstance(detail, int) and detail >= 0, "it needs a number of bytes")
        return
    pointer, *rest = args
    require_type(pointer, "pointer", (1, lanes), "the address")
    if op in ("offset", "mad_wide"):
        require_type(rest[0], INTEGERS if op == "offset" else "int32", (1, lanes), "the distance")
        require_type(instruction, "pointer", max(pointer.lanes, rest[0].lanes), "the result")
        require(detail in STORED_BITS if op == "offset" else isinstance(detail, int), "it needs a unit")
        return
    if op in ("store", "update", "fetch_add"):
        value, *rest = rest
        require_type(value, list(STORED_BITS), lanes, "the value")
    for mask in rest:
        require_type(mask, "bool", (1, lanes), "the mask")
    if op in ("load", "store"):
        require(isinstance(detail, Access), "its detail must be an `Access`")
        require(op == "load" or not detail.constant, "it writes constant memory")
    if op == "fetch_add":
        require_type(value, FLOATS, pointer.lanes, "the value")
        require_type(instruction, value.dtype, lanes, "the result")
    if op == "update":
        require(detail in ("sum", "prod", "min", "max"), "it combines by sum, prod, min or max")
        is_wide_sum = detail == "sum" and value.dtype == "float32" and lanes in (2, 4)
        require(pointer.lanes == lanes or is_wide_sum, "it needs an address for each lane")


def verify_leaf_or_control(instruction: Instruction, routine: Routine) -> None:
    args, dtype, lanes, detail = instruction.args, instruction.dtype, instruction.lanes, instruction.detail
    match instruction.op:
        case "const":
            is_number = isinstance(detail, int) or (isinstance(detail, float) and "float" in dtype)
            require(is_number, f"{detail!r} is no {dtype}")
        case "parameter":
            require(detail in range(len(routine.parameters)), "there is no such parameter")
            require_type(instruction, routine.parameters[detail], 1, "the parameter")
        case "lookup":
            require_type(args[0], INTEGERS, lanes, "the position")
            require(isinstance(detail, bytes) and dtype in NUMBERS, "it needs the bytes of some numbers")
        case "iota":
            require_type(instruction, INTEGERS, lanes, "the result")
        case "block" | "thread":
            require_type(instruction, INTEGERS, 1, "the result")
        case "get" | "set":
            require(args[0].op == "variable", "its first operand must be a variable")
            require_type(args[1] if args[1:] else instruction, args[0].dtype, args[0].lanes, "the value")
        case "loop":
            require_type(instruction, INTEGERS, 1, "the counter")
            for arg in args:
                require_type(arg, dtype, 1, "a bound or the step")
            require(args[2].op != "const" or args[2].detail > 0, "the step must be positive")
        case "if":
            require_type(args[0], "bool", 1, "the condition")
