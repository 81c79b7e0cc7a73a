"""A kernel's signature as Python sees it, and the computations that can be asked of it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..interface import DTYPE_OF_PINNED, Argument, Definition
from ..python_names import OPTION_DEFAULTS, parameter_names
from .module import Module
from .plain_arrays import require_plain

COMPLEX_SPEC_TYPES = frozenset({"complex", "c64", "c128"})
DISCRETE_TYPES = frozenset({"bool", "int"})
MEMO_ENTRIES = 512  # in each memo of a kernel
Function = TypeVar("Function", bound=Callable[..., Any])


def store_bounded(memo: dict[Any, Any], key: Any, value: Any) -> Any:
    """Drops the oldest entry of a full memo."""
    if len(memo) >= MEMO_ENTRIES:
        with suppress(KeyError, RuntimeError, StopIteration):  # another thread got there first
            del memo[next(iter(memo))]
    memo[key] = value
    return value


def memoized(function: Function) -> Function:
    """For a function whose first argument is a declaration or has one.

    The memo is the declaration's. One of the function's own would keep every module alive that had called it.
    """

    @wraps(function)
    def cached(*arguments: Any) -> Any:
        memo, key = getattr(arguments[0], "declaration", arguments[0]).memo, (function, arguments)
        try:
            return memo[key]
        except KeyError:
            pass
        return store_bounded(memo, key, function(*arguments))

    return cast(Function, cached)


class SymbolicInteger:
    """An `int` argument that a framework traces as a symbol. Unlike the symbol, it can be hashed."""

    def __init__(self, symbol: Any) -> None:
        self.symbol = symbol

    def __index__(self) -> int:
        """The value, to which the framework then ties its graph."""
        return int(self.symbol)


def is_integer_symbol(value: Any) -> bool:
    return type(value).__name__ == "SymInt"


class Settings(NamedTuple):
    """What a call fixes besides its operands."""

    integers: tuple[Any, ...] = ()  # the `int` scalar arguments: ints or SymbolicIntegers
    check: bool = True
    deterministic: bool = False
    autocast: str = ""  # the half to which a framework lets products be rounded
    unrounded: bool = False  # for shards, which are merged: reals come and go as they are computed, never narrower


class KernelTask(NamedTuple):
    """One run of one program. Its values are the kernel's operands, then one for each of `extras`."""

    declaration: Declaration
    settings: Settings
    program: str  # forward, backward, tangent, curvature or entry:<result>
    outputs: tuple[str, ...]
    extras: tuple[str, ...] = ()
    of_adjoint: bool = False  # the program is the adjoint kernel's, whose cotangent arguments are extras
    mapped: tuple[str, ...] = ()  # the inputs that have a leading batch axis; if there are any, every output has

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.declaration.operands + self.extras

    @property
    def definition(self) -> Definition:
        return self.declaration.require_order(2 if self.of_adjoint else 0)

    def skips_wait_on(self, device: str) -> bool:
        """Gradients follow a value that has passed the same checks, so a GPU need not be waited for again."""
        is_reverse = self.program.startswith(("backward", "entry"))
        return device != "cpu" and is_reverse and not self.declaration.definition.checked_slopes

    @property
    def differentiable_outputs(self) -> tuple[str, ...]:
        if self.program != "forward":
            return self.outputs
        declaration = self.declaration
        floats = declaration.origins if self.of_adjoint else declaration.float_results
        return () if declaration.is_constant else tuple([slot for slot in self.outputs if slot in floats])


def unpack_results(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def words_of(extent: str) -> list[str]:
    return "".join(c if f"_{c}".isidentifier() else " " for c in extent).split()


def describe_type(argument: Argument) -> str:
    name = argument.stored or argument.type
    return f"{name}[{', '.join(argument.extents)}]" if argument.extents else name


class Declaration:
    """What the calling layer works out once for a kernel, and its memo of warm calls."""

    def __init__(self, definition: Definition, module: Module) -> None:
        self.definition, self.module = definition, module
        self.torch_namespace = f"tkc_{module.digest}"  # copies of one module share their operators
        self.name = definition.name
        self.arguments = {argument.name: argument for argument in definition.arguments}
        self.results = {result.name: result for result in definition.results}
        self.integers = tuple(a.name for a in definition.arguments if a.type == "int" and not (a.extents or a.is_data))
        self.operands = tuple(name for name in self.arguments if name not in self.integers)
        self.data_integers = [(place, name) for place, name in enumerate(self.operands) if self.arguments[name].is_data]
        self.batched = {a.name for a in definition.arguments if a.extents[:1] == ("...",)}
        self.batched |= {result.name for result in definition.results if result.is_batched}
        self.float_arguments = tuple(a.name for a in definition.arguments if a.type not in DISCRETE_TYPES)
        self.float_results = tuple(r.name for r in definition.results if r.type not in DISCRETE_TYPES)
        self.is_constant = not (self.float_arguments and self.float_results)  # and so has no derivative programs

        arrays = [a for a in definition.arguments if a.extents]
        rows = (a.extents[-1] for a in arrays if a.type not in DISCRETE_TYPES)
        self.row_sizes = frozenset(word for row in rows for word in ([row] if row == "..." else words_of(row)))
        leading = dict.fromkeys([*(a.name for a in arrays), *self.results], 0)
        self.problems = next((one.size for one in definition.shardings if one.axes == leading), "")

        self.python_names, self.option_names = parameter_names(list(self.arguments))
        self._defaults = (*(argument.default for argument in definition.arguments), *OPTION_DEFAULTS.values())
        self._pickers: dict[Any, Callable[[Any], tuple[Any, ...]]] = {}

        # The adjoint's arguments and results have the shapes of this kernel's: name there -> name here.
        self.origins: dict[str, str] = {}
        if definition.adjoint is not None:
            theirs = [a.name for a in definition.adjoint.arguments] + [r.name for r in definition.adjoint.results]
            ours = (*self.arguments, *self.float_results, *self.float_arguments)
            self.origins = dict(zip(theirs, ours, strict=True))

        self.stages = {
            sharding.size: tuple(Declaration(stage, module) for stage in sharding.stages)
            for sharding in definition.shardings
        }
        self.family: dict[str, Declaration] = {self.name: self}
        self.masked = Declaration(definition.masked, module) if definition.masked else None
        self.has_terms = Declaration(definition.has_terms, module) if definition.has_terms else None
        for relative in filter(None, (self.masked, self.has_terms, *sum(self.stages.values(), ()))):
            self.family |= relative.family

        self.plain_call = KernelTask(self, Settings(), "forward", tuple(self.results))
        self.warm_calls: dict[Any, Any] = {}
        self.class_plans: Any = None  # the planner's `ClassPlans`, once that is loaded
        self.memo: dict[Any, Any] = {}  # of the `memoized` functions

    def __repr__(self) -> str:
        return self.name

    def require_order(self, order: int) -> Definition:
        """The definition whose `backward` and `tangent` are derivatives of that order."""
        definition = self.definition.adjoint if order == 2 else self.definition
        if order > 2:
            raise RuntimeError(f"{self.name}: there are no third derivatives; the highest order is --order 2")
        if definition is None or (order and definition.backward is None and not self.is_constant):
            which = "a second derivative" if order == 2 else "a derivative"
            raise RuntimeError(f"{self.name}: {which} needs a module from tkc compile --order {order}")
        return definition

    def remember(self, key: Any, call: Any) -> None:
        store_bounded(self.warm_calls, key, call)

    def signature(self, *options: str) -> inspect.Signature:
        kind = inspect.Parameter
        parameters = [
            kind(
                self.python_names[name],
                kind.POSITIONAL_OR_KEYWORD,
                default=kind.empty if a.default is None else a.default,
            )
            for name, a in self.arguments.items()
        ]
        parameters += [
            kind(self.option_names[option], kind.KEYWORD_ONLY, default=OPTION_DEFAULTS[option])
            for option in (*options, "device", "check", "deterministic")
        ]
        # A spec may put an argument without a default after one that has it.
        return inspect.Signature(parameters, __validate_parameters__=False)

    def split_call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], option: str | None
    ) -> tuple[Sequence[Any], Settings, Any, Any]:
        """The operands, the settings, `device`, and the one further option that this kind of call takes."""
        if not kwargs and len(args) == len(self.operands) and not self.integers and not self.data_integers:
            return args, self.plain_call.settings, None, None
        shape = (len(args), option, *kwargs)
        pick = self._pickers.get(shape) or self._pickers.setdefault(shape, self._picker(len(args), kwargs, option))
        extra, device, check, deterministic, *values = pick((*args, *kwargs.values(), *self._defaults))
        for place, name in self.data_integers:
            values[place + len(self.integers)] = self._data_integer(name, values[place + len(self.integers)])
        if check is True and deterministic is False and not self.integers:
            return values, self.plain_call.settings, device, extra
        integers = tuple(map(self._integer, self.integers, values))
        return values[len(integers) :], Settings(integers, bool(check), bool(deterministic)), device, extra

    def _picker(self, count: int, keywords: Iterable[str], option: str | None) -> Callable[[Any], tuple[Any, ...]]:
        """Picks the options, the integers and the operands out of what was passed and the defaults that follow it."""
        if count > len(self.arguments):
            raise TypeError(f"{self.name}: takes {len(self.arguments)} arguments, but {count} were given")
        taken = self.signature(*([option] if option else [])).parameters
        given = list(taken)[:count]
        for key in keywords:
            if key not in taken:
                raise TypeError(f"{self.name}: unexpected argument '{key}'; this call takes {', '.join(taken)}")
            if key in given:
                raise TypeError(f"{self.name}: argument '{key}' was given twice")
            given.append(key)
        for name, argument in self.arguments.items():
            if self.python_names[name] not in given and argument.default is None:
                raise TypeError(f"{self.name}: argument '{name}: {describe_type(argument)}' is missing")
        given += (*self.python_names.values(), *self.option_names.values())
        wanted = [self.option_names[name] for name in (option or "out", "device", "check", "deterministic")]
        wanted += [self.python_names[name] for name in self.integers + self.operands]
        return operator.itemgetter(*map(given.index, wanted))

    def _data_integer(self, name: str, value: Any) -> Any:
        """It need not be known at the call, so a framework's scalar stays as it is."""
        is_array = getattr(value, "ndim", None) == 0 and not isinstance(value, np.ndarray | np.generic)
        return value if is_array or is_integer_symbol(value) else self._integer(name, value)

    def _integer(self, name: str, value: Any) -> int | SymbolicInteger:
        if type(value) is not int:
            if is_integer_symbol(value):
                return SymbolicInteger(value)
            if isinstance(value, np.ndarray):
                require_plain(value, f"{self.name}: argument '{name}'")
            try:
                if isinstance(value, bool | np.bool_) or getattr(value, "ndim", 0) > 0:
                    raise TypeError
                value = operator.index(value)
            except TypeError:
                raise TypeError(
                    f"{self.name}: argument '{name}' is declared int, but got {type(value).__name__};"
                    " it may decide shapes, so it must be an integer known at the call (static under jax.jit)"
                ) from None
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{self.name}: argument '{name}' is {value}, but an int has 64 bits")
        if (stored := self.arguments[name].stored) and np.int64(value).astype(DTYPE_OF_PINNED[stored]) != value:
            raise ValueError(f"{self.name}: argument '{name}' is {value}, which does not fit in {stored}")
        return value

    def describe_slot(self, slot: str) -> str:
        prefix, _, name = slot.rpartition(":")
        role = {"": "argument", "cot": "the cotangent of", "tan": "the tangent of"}.get(prefix, prefix)
        return f"{'result' if slot in self.results else role} '{name}'"
