"""What the compiler tells the runtime about a kernel, and what a call asks of the planner.

Types are named as in a spec: bool, int, real, complex, f32, f64, c64, c128. `wide_real` is `real`,
but never half. dtypes are named as in NumPy, with bfloat16. In shapes and in programs, `...` is one leading axis, whose
size has that name.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Sizes = dict[str, int]
Shape = tuple[int, ...]

DTYPE_OF_PINNED = {
    **{
        "f16": "float16",
        "bf16": "bfloat16",
        "f32": "float32",
        "f64": "float64",
        "c64": "complex64",
        "c128": "complex128",
    },
    **{"i8": "int8", "u8": "uint8", "i16": "int16", "i32": "int32", "i64": "int64"},
}


class Argument(NamedTuple):
    name: str
    type: str
    extents: tuple[str, ...]  # as written, for messages; a scalar has none
    default: bool | int | float | complex | None = None  # of an array too, for all its entries
    stored: str = ""  # the narrow type, such as f16 or i8, in which it must be passed
    is_data: bool = False  # an `int` scalar that is an input of the programs, and no size


class Result(NamedTuple):
    name: str
    type: str
    stored: str = ""  # the type to return: a name, like(x), or real|f16 for the wider of those two
    is_batched: bool = False


class Shapes(NamedTuple):
    sizes: Sizes  # with the `int` scalar arguments
    arguments: tuple[Shape, ...]  # what each must have
    results: tuple[Shape, ...]


def any_sizes(sizes: Sizes) -> None:
    """The `require` of a kernel whose signature says all."""


Program = Callable[..., None]
"""Lists the steps of a computation. Its inputs and outputs are named by slot:

x           an argument or a result
saved:t     a residual, kept from `forward` for `backward`
kept:y      a second array of a result, in full precision, which the caller of `forward` does not hand out
cot:y       the cotangent of a result; in an `entry` program, the value of the OneHot
at:0        the position of the OneHot along that axis, passed by value
grad:x      the gradient of an argument
tan:x       the tangent of an argument or a result
tan:of:s    the tangent of the slot s, along a second direction
"""


class Sharding(NamedTuple):
    """A size along which a call can be split into smaller calls, one for each shard."""

    size: str
    axes: Mapping[str, int]  # the arguments and results that are sharded, and along which axis
    merges: Mapping[str, str]  # the other results: sum, min, max or logsumexp
    stages: tuple[Definition, ...] = ()  # if work follows the reducers: a kernel for their states, and one for the rest


@dataclass(frozen=True)
class Definition:
    """A kernel as the compiler emits it. The programs beyond the compiled order are None."""

    name: str
    doc: str
    arguments: tuple[Argument, ...]
    results: tuple[Result, ...]
    # size, argument, axis, a, b: the extent is a * size + b. Each is a number, or a function of the earlier sizes.
    bindings: tuple[tuple[str, str, int, Any, Any], ...]
    shapes: Callable[[Sizes], Shapes]
    require: Callable[[Sizes], None]  # raises what the sizes alone show to be wrong
    forward: Program  # arguments -> results, saved:
    checked: bool = False  # some subscripts are checked when read, so `forward` must run in full even for `grad`
    checked_slopes: bool = False  # some lie in a `deriv`, so a derivative may meet one that the value has not
    backward: Program | None = None  # arguments, results, saved:, cot: -> grad:
    needs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # argument: results and saved: for its grad:
    entry: Mapping[str, Program] = field(default_factory=dict)  # result: arguments, cot:, at: -> grad:
    tangent: Program | None = None  # arguments, tan: of arguments -> results, tan: of results
    curvature: Program | None = None  # as `tangent`, with tan:of: for each input -> tan:of:tan: of results
    adjoint: Definition | None = None  # arguments, then cotangents of real or complex results -> all gradients
    shardings: tuple[Sharding, ...] = ()
    masked: Definition | None = None  # also takes the entries to do, for each result that shards merge by min or max
    has_terms: Definition | None = None  # those of these results that may lack terms: 0 wherever there is a term
    sites: tuple[tuple[str, str], ...] = ()  # of the checked subscripts: the axis in the user's words, and the line
    origins: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # array: the user's name for it, and the line


class Layout(NamedTuple):
    """An input as the planner sees it. Any dtype that converts to the slot's type will do."""

    dtype: str
    shape: Shape
    strides: Shape  # in elements, of either sign; 0 broadcasts
    aligned: bool = False  # the first element lies on 16 bytes
    by_value: bool = False  # a Python number stands for every element, in place of an address
    conjugated: bool = False  # memory holds the conjugates
    is_split: bool = False  # in place of `...` it has all of `Request.batch_axes`


class Request(NamedTuple):
    """Everything that a plan depends on."""

    program: Program
    kernel: str  # for messages
    precision: str  # float32 or float64: what `real` is computed in
    sizes: tuple[tuple[str, int], ...]
    inputs: tuple[tuple[str, Layout], ...]  # a cot: or tan: that is left out is zero
    outputs: tuple[tuple[str, str | None], ...]  # the wanted slots, with the dtype to store (None for saved: and kept:)
    deterministic: bool = False
    poison: bool = False  # after a bad subscript fill the outputs with NaN or -1, and neither wait nor raise
    batch: int | None = None  # every input and output has a leading axis of this extent
    half_dtype: str = ""  # to which the factors of a sum of products may be rounded
    sites: tuple[tuple[str, str], ...] = ()  # these two as in `Definition`, for messages
    origins: tuple[tuple[str, tuple[str, str]], ...] = ()
    batch_axes: Shape = ()  # the extents that `...` is split into, if the inputs cannot be read as one axis
    summed: tuple[tuple[str, tuple[bool, ...]], ...] = ()  # gradients, and the axes that they lack, with `...` split
    overwrites: tuple[tuple[str, str], ...] = ()  # outputs that would like the memory of an input, with that input
    row_sizes: frozenset[str] = frozenset()  # those in the last extent of a real or complex argument
    problems: str = ""  # a size that counts independent problems: it is the first axis of every array


class FiredPass(NamedTuple):
    name: str
    nest: str  # that it changed or planned


class Plan(NamedTuple):
    """What `planner.make_plan(request, target)` gives; nothing is compiled before the first launch.

    `launch(values, stream)` takes an address or number for each input, an address for each output, then
    the address of `workspace` bytes (anything if 0). Outputs are C-contiguous; they and the workspace
    are aligned to 16 bytes, hold anything, and overlap nothing. It raises IndexError for a bad subscript,
    and may be called from several threads at once. On the GPU the caller has made the device current.
    """

    outputs: tuple[tuple[Shape, str], ...]  # shape and dtype
    workspace: int
    launch: Callable[[list[Any], int], None]
    describe: Callable[[], list[str]]  # each step's schedule, with the reason for it
    passes: tuple[FiredPass, ...]  # in order
    steps: Sequence[Any]  # as `schedule/launches.py` has them
    no_memory: Callable[[], str]  # what to say if its outputs and workspace cannot be allocated
    overwrites: tuple[tuple[str, str], ...] = ()  # those of the request's that may be: no others overlap


ELEMENTARY = frozenset(
    {"sqrt", "rsqrt", "floor", "ceil", "round", "copysign", "pow", "hypot", "atan2"}
    | {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "sigmoid", "softplus"}
    | {"sin", "cos", "tan", "sinc", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
    | {"erf", "erfc", "lgamma", "digamma", "polygamma"}  # polygamma(order, x), with a constant order
)

# By these odd numbers the high halves of `philox`'s counters enter its key. They are the first bits of roots of primes.
PHILOX_SCALES = (0x6A09E667F3BCC909, 0x3C6EF372FE94F82B, 0x510E527FADE682D1, 0x1F83D9ABFB41BD6B)
