"""Runs GPU routines on host memory with NumPy, all threads in lockstep, and checks what a GPU would let pass.

A value is an array that broadcasts to (threads, lanes). It is an AssertionError to touch memory outside the given
regions, to misalign an access, to overflow an int32, to diverge at a barrier or an exchange, and to race: two threads
touch one address, one of them writing, with no barrier of their common block between.
"""

import ctypes
import re
from dataclasses import replace

import numpy as np
from scipy import special

from tests.references import digamma, lgamma
from tkc.runtime.loops.instructions import Access

THREADS_AT_ONCE = 1 << 15
SHARED_BASE = 1 << 60  # shared memory has addresses that the host lacks
SHARED_LIMIT = 48 * 1024
STORAGE = {"pointer": np.int64, "bfloat16": np.uint16}
LOAD, UPDATE, STORE = range(3)

FUNCTIONS = {
    **{name: getattr(np, name) for name in ["sqrt", "floor", "ceil", "copysign", "hypot", "exp", "exp2", "expm1"]},
    **{name: getattr(np, name) for name in ["log", "log2", "log10", "log1p", "logaddexp", "sin", "cos", "tan"]},
    **{name: getattr(np, name) for name in ["sinc", "sinh", "cosh", "tanh"]},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": np.rint,
    "pow": np.float_power,
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": lgamma,
    "digamma": digamma,
    "polygamma": lambda order, x: special.polygamma(order.astype(int), x),
}
OPERATIONS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs},
    **{"quotient": np.floor_divide, "remainder": np.mod, "floordiv": np.floor_divide, "mod": np.mod},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal},
    **{"ne": np.not_equal, "min": np.minimum, "max": np.maximum, "select": np.where},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift},
    "below": lambda a, b: (a >= 0) & (a < b),
    "splat": lambda a: a,
    "any": lambda mask: mask.any(axis=1, keepdims=True),
}


def storage(dtype):
    return np.dtype(STORAGE.get(dtype, dtype))


def convert(value, source, dtype):
    """The loop IR's cast."""
    if source == "bfloat16":
        value = (value.astype(np.uint32) << 16).view(np.float32)
    if dtype == "bfloat16":
        value = value.astype(np.float64)
        place = np.ldexp(1.0, np.maximum(np.frexp(value)[1], -125) - 8)
        return ((np.rint(value / place) * place).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    kind = storage(dtype)
    if value.dtype.kind == "f" and kind.kind in "iu":
        limits, value = np.iinfo(kind), value.astype(np.float64)
        inside = np.where(value >= limits.min, value.astype(kind), kind.type(limits.min))
        return np.where(value >= float(limits.max + 1), kind.type(limits.max), inside)
    return value.astype(kind)


def fused(a, b, c):
    wide = {"float32": np.float64, "float64": np.longdouble}.get(a.dtype.name, a.dtype)
    return (a.astype(wide) * b + c).astype(a.dtype)


class History:
    """Accesses to memory, as (address, thread, barriers passed, kind), to be searched for races."""

    LIMIT = 1 << 21  # accesses; those beyond go unchecked

    def __init__(self, name):
        self.name, self.records, self.size = name, [], 0
        self.constants, self.constants_size = [np.empty(0, np.int64)], 0

    def add(self, addresses, threads, epochs, kind):
        if self.size < self.LIMIT:
            self.records.append((addresses, threads, epochs, np.full(len(addresses), kind, np.int8)))
            self.size += len(addresses)

    def add_constant(self, addresses):
        if self.constants_size < self.LIMIT:
            self.constants.append(addresses)
            self.constants_size += len(addresses)

    def check(self, block_size):
        records, self.records, self.size = self.records, [], 0
        if not any(kinds[0] != LOAD for *_, kinds in records):
            return
        addresses, threads, epochs, kinds = map(np.concatenate, zip(*records, strict=True))
        written, constants = addresses[kinds != LOAD], np.concatenate(self.constants)
        constants = constants[(constants >= written.min()) & (constants <= written.max())]
        assert not np.isin(constants, written).any(), "memory that is read as constant is written"
        order = np.lexsort((epochs, addresses))
        addresses, threads, epochs, kinds = addresses[order], threads[order], epochs[order], kinds[order]
        new_address = np.diff(addresses, prepend=-1) != 0
        new_epoch = new_address | (np.diff(epochs, prepend=-1) != 0)
        for starts, actors in (
            (np.flatnonzero(new_epoch), threads),
            (np.flatnonzero(new_address), threads // block_size),
        ):
            several = np.minimum.reduceat(actors, starts) != np.maximum.reduceat(actors, starts)
            weakest, strongest = np.minimum.reduceat(kinds, starts), np.maximum.reduceat(kinds, starts)
            racing = several & ((strongest == STORE) | (weakest != strongest))
            assert not racing.any(), f"race on {self.name} memory at {addresses[starts[racing][0]]:#x}"


class Simulation:
    """Some consecutive blocks of one launch."""

    def __init__(self, routine, blocks, arguments, regions, history):
        self.routine, self.arguments, self.regions, self.history = routine, arguments, regions, history
        self.ids = np.arange(blocks.start * routine.threads, blocks.stop * routine.threads)
        self.count = len(self.ids)
        self.local_block = self.ids // routine.threads - blocks.start
        self.epochs = np.zeros(self.count, np.int64)
        self.shared, self.shared_history = {}, History("shared")
        self.values = {}
        self.active = np.ones((self.count, 1), bool)

    def run(self, body):
        for instruction in body:
            args = [self.values[arg] for arg in instruction.args]
            if instruction.op in OPERATIONS:
                value = OPERATIONS[instruction.op](*args)
                if instruction.dtype == "int32" and instruction.op in ("add", "sub", "mul"):
                    exact = OPERATIONS[instruction.op](*(arg.astype(np.int64) for arg in args))
                    wrong = exact != value
                    assert not (wrong.any() and (wrong & self.active).any()), f"int32 {instruction.op} overflows"
            else:
                value = getattr(self, f"run_{instruction.op}")(instruction, *args)
            if value is not None:
                assert value.dtype == storage(instruction.dtype), f"{instruction.op} gives {value.dtype}"
                self.values[instruction] = value

    def full(self, value, lanes):
        return np.broadcast_to(value, (self.count, lanes))

    def run_const(self, instruction):
        if instruction.dtype == "bfloat16":
            return convert(np.array([[instruction.detail]], float), "float64", "bfloat16")
        return np.array([[instruction.detail]], storage(instruction.dtype))

    def run_parameter(self, instruction):
        return np.array([[self.arguments[instruction.detail]]], storage(instruction.dtype))

    def run_iota(self, instruction):
        return np.arange(instruction.lanes, dtype=instruction.dtype)[None]

    def run_block(self, instruction):
        return (self.ids // self.routine.threads).astype(instruction.dtype)[:, None]

    def run_thread(self, instruction):
        return (self.ids % self.routine.threads).astype(instruction.dtype)[:, None]

    def run_fma(self, instruction, a, b, c):
        return fused(a, b, c)

    def run_cast(self, instruction, value):
        return convert(value, instruction.args[0].dtype, instruction.dtype)

    def run_bits(self, instruction, value):
        return value.view(storage(instruction.dtype))

    def run_lookup(self, instruction, position):
        assert position.min() >= 0, "a lookup strays"
        return np.frombuffer(instruction.detail, instruction.dtype)[position]

    def run_call(self, instruction, *args):
        return FUNCTIONS[instruction.detail](*(arg.astype(np.float64) for arg in args)).astype(instruction.dtype)

    def run_extract(self, instruction, value):
        return self.full(value, instruction.args[0].lanes)[:, instruction.detail, None]

    def run_join(self, instruction, *scalars):
        return np.hstack([self.full(scalar, 1) for scalar in scalars])

    def run_permute(self, instruction, a, b):
        lanes = instruction.args[0].lanes
        return np.hstack([self.full(a, lanes), self.full(b, lanes)])[:, list(instruction.detail)]

    def run_offset(self, instruction, pointer, count):
        return pointer + count.astype(np.int64) * storage(instruction.detail).itemsize

    def run_mad_wide(self, instruction, pointer, count):
        return pointer + count.astype(np.int64) * instruction.detail

    def run_prefetch(self, instruction, pointer, mask=None):
        pass

    def run_variable(self, instruction):
        return np.zeros((1, 1), storage(instruction.dtype))

    def run_get(self, instruction, value):
        return value

    def run_set(self, instruction, old, new):
        assert old.dtype == new.dtype, f"a variable of {old.dtype} is set to {new.dtype}"
        self.values[instruction.args[0]] = np.where(self.active, new, old)

    def run_if(self, instruction, condition):
        outer = self.active
        self.active = outer & condition
        if self.active.any():
            self.run(instruction.body)
        self.active = outer

    def run_loop(self, instruction, counter, stop, step):
        outer = self.active
        while (active := self.active & (counter < stop)).any():
            self.active, self.values[instruction] = active, counter
            self.run(instruction.body)
            counter = counter + step
        self.active = outer

    def run_scratch(self, instruction):
        size = -(-instruction.detail // 64) * 64 + 64  # the gap catches overruns
        if instruction not in self.shared:
            memory = np.full((self.local_block[-1] + 1) * size, 0xFF, np.uint8)  # NaN and -1 until written
            self.shared[instruction] = memory, size, instruction.detail
            assert sum(used for *_, used in self.shared.values()) <= SHARED_LIMIT, "too much shared memory"
        return (SHARED_BASE + (list(self.shared).index(instruction) << 40) + self.local_block * size)[:, None]

    def converged(self, group, what):
        groups = self.active.reshape(-1, group)
        assert (groups.all(axis=1) == groups.any(axis=1)).all(), f"threads diverge at {what}"

    def run_barrier(self, instruction):
        self.converged(self.routine.threads, "a barrier")
        self.epochs = self.epochs + self.active[:, 0]
        if self.active.all():
            self.shared_history.check(self.routine.threads)

    def run_exchange(self, instruction, value):
        assert self.routine.threads % 32 == 0 and 0 <= instruction.detail < 32, "an exchange needs whole warps"
        self.converged(32, "an exchange")
        return self.full(value, instruction.lanes)[np.arange(self.count) ^ instruction.detail]

    def locate(self, instruction, pointer, mask, dtype, lanes, kind):
        """Checks an access, and gives its live lanes, an array over the memory, and their positions in that."""
        access = instruction.detail if isinstance(instruction.detail, tuple) else Access()
        live = self.full(self.active if mask is None else self.active & mask, lanes)
        if instruction.args[0].lanes == 1 and lanes > 1:
            if access.aligned and access.stride == 1:
                starts = self.full(pointer, 1)[live.any(axis=1)]
                assert not (starts % min(16, lanes * dtype.itemsize)).any(), "misaligned vector access"
            pointer = pointer + np.arange(lanes) * access.stride * dtype.itemsize
        addresses = self.full(pointer, lanes)[live]
        if not addresses.size:
            return live, np.empty(0, dtype), addresses
        assert not (addresses % dtype.itemsize).any(), "misaligned access"
        rows = np.nonzero(live)[0]
        low, high = int(addresses.min()), int(addresses.max()) + dtype.itemsize
        if low >= SHARED_BASE:
            assert not access.constant, "shared memory is read as constant"
            number = (low - SHARED_BASE) >> 40
            memory, size, used = list(self.shared.values())[number]
            places = addresses - SHARED_BASE - (number << 40)
            inside = places - self.local_block[rows] * size
            assert inside.min() >= 0 and inside.max() + dtype.itemsize <= used, "access outside shared memory"
            self.shared_history.add(addresses, self.ids[rows], self.epochs[rows], kind)
            return live, memory.view(dtype), places // dtype.itemsize
        assert high < 1 << 56 and low >= 4096, f"wild access between {low:#x} and {high:#x}"
        if self.regions is not None and not any(at <= low and high <= at + size for at, size in self.regions):
            inside = [(at <= addresses) & (addresses + dtype.itemsize <= at + size) for at, size in self.regions]
            assert np.any(inside, axis=0).all(), f"{instruction.op} outside the regions"
        if access.constant:
            self.history.add_constant(addresses)
        else:
            self.history.add(addresses, self.ids[rows], self.epochs[rows], kind)
        memory = np.frombuffer((ctypes.c_char * (high - low)).from_address(low), dtype)
        return live, memory, (addresses - low) // dtype.itemsize

    def run_load(self, instruction, pointer, mask=None):
        dtype = storage("uint8" if instruction.dtype == "bool" else instruction.dtype)
        live, memory, places = self.locate(instruction, pointer, mask, dtype, instruction.lanes, LOAD)
        value = np.zeros(live.shape, storage(instruction.dtype))
        value[live] = memory[places]
        return value

    def run_store(self, instruction, pointer, value, mask=None):
        lanes = instruction.args[1].lanes
        live, memory, places = self.locate(instruction, pointer, mask, value.dtype, lanes, STORE)
        memory[places] = self.full(value, lanes)[live]

    def run_update(self, instruction, pointer, value, mask=None):
        assert value.dtype.name in ("float32", "float64", "int32", "int64"), f"no atomics on {value.dtype}"
        lanes = instruction.args[1].lanes
        if instruction.args[0].lanes < lanes:
            assert value.dtype == np.float32 and instruction.detail == "sum", "only float32 sums are vectors"
            instruction = replace(instruction, detail=Access(aligned=True))
            live, memory, places = self.locate(instruction, pointer, mask, value.dtype, lanes, UPDATE)
            np.add.at(memory, places, self.full(value, lanes)[live])
            return
        live, memory, places = self.locate(instruction, pointer, mask, value.dtype, lanes, UPDATE)
        combine = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}[instruction.detail]
        combine.at(memory, places, self.full(value, lanes)[live])

    def run_fetch_add(self, instruction, pointer, value, mask=None):
        live, memory, places = self.locate(instruction, pointer, mask, value.dtype, instruction.lanes, UPDATE)
        terms, found = self.full(value, instruction.lanes)[live], np.zeros(live.shape, value.dtype)
        before, order = np.empty_like(terms), np.argsort(places, kind="stable")
        for queue in np.split(order, np.flatnonzero(np.diff(places[order])) + 1) if order.size else ():
            sums = np.cumsum([memory[places[queue[0]]], *terms[queue]])
            before[queue], memory[places[queue[0]]] = sums[:-1], sums[-1]
        found[live] = before
        return found


def simulate(routine, blocks, arguments, regions=None, kind=Simulation):
    """Runs a launch. Pointers are host addresses; `regions` lists the (address, bytes) that may be touched."""
    assert len(arguments) == len(routine.parameters), f"{routine.name} takes {len(routine.parameters)} arguments"
    assert 0 < routine.threads <= 1024 and 0 <= blocks < 2**31, "no GPU takes this launch"
    history, group = History("global"), max(1, THREADS_AT_ONCE // routine.threads)
    with np.errstate(all="ignore"):
        for first in range(0, blocks, group):
            simulation = kind(routine, range(first, min(first + group, blocks)), arguments, regions, history)
            simulation.run(routine.body)
            simulation.shared_history.check(routine.threads)
    history.check(routine.threads)


def computes_in_double(body):
    """Whether a float64 is more than an argument on its way to a narrower type."""
    return any((each.dtype == "float64" and each.op != "parameter") or computes_in_double(each.body) for each in body)


def check_ptx(routine, ptx):
    """Rejects local memory, and double-precision arithmetic that the routine did not ask for."""
    kernel = re.search(r"\.entry .*?^}", ptx, re.DOTALL | re.MULTILINE)[0]  # libdevice's slow paths lie outside it
    assert ".local" not in kernel, f"{routine.name} uses local memory"
    if not computes_in_double(routine.body):
        doubles = re.findall(r"\b(?:add|sub|mul|div|fma|sqrt|rcp)\S*\.f64", kernel)
        assert not doubles, f"{routine.name} computes in double precision: {doubles[0]}"
