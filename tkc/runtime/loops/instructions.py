"""The loop IR: what a nest becomes once its layouts and schedule are known, and what both back ends compile.

A routine runs once for each block on the CPU, and once for each thread on the GPU. An instruction is
a value with a scalar `dtype` and a number of `lanes`; it may be used after it, in its own block or a
nested one. Operands have the instruction's lanes, unless said otherwise. Integers wrap, no operation
traps, and floating point is never contracted or reordered, so equal formulas give equal bits.

dtypes: bool, int8 to int64, uint8 to uint64, float16, bfloat16, float32, float64, pointer. Arithmetic
is on bool, int32, int64, float32 and float64; the others are only loaded, stored and cast.

op (args; detail)
    const (; number)            parameter (; position)      iota (): 0, 1, ... by lane
    block ()                    the number of the CPU or CUDA block
    thread ()                   the number of the CUDA thread in its block
    add sub mul neg abs fma     div: of floats
    quotient remainder          of integers known to be >= 0 and > 0
    floordiv mod                Python's, of integers and floats; by an integer 0 they give 0
    min max                     propagate NaN
    lt le gt ge eq ne           only ne holds for NaN
    below (a, b)                0 <= a < b, for b >= 0
    and or xor not shl shr      shr keeps the sign
    select (mask, a, b)         the mask has one lane or the instruction's
    cast (a)                    to an integer a float truncates and saturates, and NaN gives the lowest
    bits (a)                    the same bits as another dtype
    call (args; name)           a function of ELEMENTARY
    lookup (position; bytes)    an entry of constant memory, in which the position lies
    splat (a)    extract (a; lane)    join (one scalar a lane)    permute (a, b; lanes of a then b)
    any (mask)                  a scalar: whether some lane is set
    offset (pointer, n; dtype)  the pointer n elements on; a vector of n gives a vector of pointers
    mad_wide (pointer, n; bytes)              on a GPU, the pointer an int32 `n` times so many bytes on, computed
                                              where it stands
    load (pointer[, mask]; Access)            lanes that are masked off read 0 and touch no memory
    load_rows (pointer[, mask]; which columns are read)
                                on the CPU, a short row of constant memory for each lane of the pointer, end to end. A
                                scalar pointer has rows that follow each other. The mask has one lane, or one a row
    store (pointer, value[, mask]; Access)    the mask has one lane or the value's
    update (pointer, value[, mask]; sum, prod, min or max)
                                combines each lane with memory: in lane order on the CPU, atomically on
                                the GPU. The pointer has the value's lanes; or, for a GPU's sum of 2 or 4
                                float32, it is the aligned address of the first
    fetch_add (pointer, value[, mask])        a sum's update of floats, which gives what each lane found there
    prefetch (pointer[, mask]; level)         a hint, harmless on a CPU at any address; only a GPU's has a mask
    variable ()    get (variable)    set (variable, value)
    loop (start, stop, step; unroll hint)     runs `body`, in which the instruction is the counter; step > 0
    if (condition)              runs `body`; the condition is a scalar
    scratch (; bytes)           a pointer to memory of the block, aligned to 64: on the stack, or shared
    barrier ()                  waits for all threads of the CUDA block
    exchange (a; distance)      a scalar from the thread `thread ^ distance`; the whole warp takes part

The instructions for tensor cores are in `tiles.py`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Access(NamedTuple):
    """How a load or store reaches memory. A vector of pointers is a gather or scatter, and has no stride."""

    stride: int = 1  # elements from lane to lane, of either sign; what lies between is not touched
    aligned: bool = False  # to the size of the whole vector
    constant: bool = False  # nothing writes this memory while the routine runs
    mostly_contiguous: bool = False  # a gather, whose pointers are an `offset` by a vector, and usually neighbours


@dataclass(eq=False, repr=False, slots=True)
class Instruction:
    op: str
    dtype: str = "void"
    lanes: int = 1
    args: tuple[Instruction, ...] = ()
    detail: Any = None
    body: list[Instruction] = field(default_factory=list)
    depth: int = 0  # how many loops and conditions enclose it

    @property
    def operand(self) -> Instruction:
        """The only operand of a cast, a splat or the like."""
        return self.args[0]

    @property
    def stop(self) -> Instruction:
        """The bound below which a loop's counter stays."""
        return self.args[1]


@dataclass(frozen=True)
class Routine:
    name: str
    parameters: tuple[str, ...]  # their dtypes: pointer, int64 or float64
    body: list[Instruction]
    threads: int = 1  # in a CUDA block
    resident: int = 0  # blocks that a multiprocessor must have registers for, if that matters
    shared_bytes: int = 0  # of tile memory
    uses_wgmma: bool = False  # and so runs only on compute capability 9.0


WARP = 32  # threads that an `exchange` spans
LONGEST_LANE_STRIDE = 4  # between the lanes of an access that is no gather
