"""Writes routines of the loop IR by hand, and runs them on each back end."""

import itertools
import uuid
from contextlib import contextmanager

import numpy as np
import pytest

from tests.simulator import check_ptx, simulate
from tkc.runtime.cpu.launch import CpuRoutine, load_cpu_routine
from tkc.runtime.cuda.compiler import cuda_ptx, link_cubin
from tkc.runtime.cuda.launch import load_cuda_routine
from tkc.runtime.llvm.emitter import argument_formats
from tkc.runtime.loops.instructions import Access, Instruction, Routine


def gpu_present():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


REAL_GPU = pytest.param("cuda", marks=pytest.mark.skipif(not gpu_present(), reason="needs a GPU"))
GPU_BACKENDS = ["simulator", REAL_GPU]
BACKENDS = ["cpu", *GPU_BACKENDS]


class Sketch:
    """A routine being written, with the arrays that it will be given."""

    def __init__(self, threads=1):
        self.threads, self.arguments, self.bodies = threads, [], [[]]

    def op(self, op, dtype="void", lanes=1, *args, detail=None):
        instruction = Instruction(op, dtype, lanes, args, detail)
        self.bodies[-1].append(instruction)
        return instruction

    def same(self, op, *args, detail=None):
        """An instruction of the type of its last operand."""
        return self.op(op, args[-1].dtype, args[-1].lanes, *args, detail=detail)

    def const(self, number, dtype="int64", lanes=1):
        return self.op("const", dtype, lanes, detail=number)

    def argument(self, value):
        dtype = "pointer" if isinstance(value, np.ndarray) else "float64" if isinstance(value, float) else "int64"
        self.arguments.append((dtype, value))
        return self.op("parameter", dtype, detail=len(self.arguments) - 1)

    def position(self, lanes=1):
        """The first of the elements that this thread or CPU block owns."""
        first = self.same("mul", self.op("block", "int64"), self.const(self.threads))
        return self.same("mul", self.same("add", first, self.op("thread", "int64")), self.const(lanes))

    def at(self, array, index, dtype=None):
        return self.op("offset", "pointer", index.lanes, self.argument(array), index, detail=dtype or array.dtype.name)

    def load(self, array, index, lanes=1, *mask, dtype=None, **access):
        dtype = dtype or array.dtype.name
        return self.op("load", dtype, lanes, self.at(array, index, dtype), *mask, detail=Access(**access))

    def store(self, array, index, value, *mask, **access):
        self.op("store", "void", value.lanes, self.at(array, index, value.dtype), value, *mask, detail=Access(**access))

    @contextmanager
    def inside(self, instruction):
        self.bodies.append(instruction.body)
        yield instruction
        self.bodies.pop()

    def routine(self):
        return Routine("sketch", tuple(dtype for dtype, _ in self.arguments), self.bodies[0], self.threads)

    def assemble(self, cc=(9, 0)):
        """Compiles the routine down to the GPU's machine code, and gives its PTX."""
        ptx = cuda_ptx(self.routine(), cc)
        check_ptx(self.routine(), ptx)
        assert link_cubin(ptx.encode(), cc).startswith(b"\x7fELF")
        return ptx

    def run(self, backend, blocks=1, parallel=False, build=None):
        """Changes the arrays in place. `build(routine)` gives a CPU's machine code, in place of this host's."""
        arrays = {id(value): value for dtype, value in self.arguments if dtype == "pointer"}
        addresses = {key: array.ctypes.data for key, array in arrays.items()}
        if backend == "cuda":
            import cupy

            copies = {key: cupy.asarray(array) for key, array in arrays.items()}
            addresses = {key: copy.data.ptr for key, copy in copies.items()}
        values = [addresses[id(value)] if dtype == "pointer" else value for dtype, value in self.arguments]
        if build:
            image = argument_formats(self.routine()) + b"\n" + build(self.routine())
            CpuRoutine(image).bind(parallel)(0, blocks, *values)
        elif backend == "cpu":
            load_cpu_routine(uuid.uuid4().hex, self.routine).bind(parallel)(0, blocks, *values)
        elif backend == "simulator":
            simulate(self.routine(), blocks, values, [(array.ctypes.data, array.nbytes) for array in arrays.values()])
            self.assemble()
        else:
            load_cuda_routine(uuid.uuid4().hex, self.routine).bind()(0, blocks, *values)
            for key, copy in copies.items():
                arrays[key][...] = copy.get()


def all_pairs(values, dtype, multiple):
    """Two arrays that hold every pair of the values, repeated up to a multiple of some length."""
    pairs = np.array(list(itertools.product(values, repeat=2)), dtype)
    return [np.resize(column, -(-len(pairs) // multiple) * multiple) for column in pairs.T]
