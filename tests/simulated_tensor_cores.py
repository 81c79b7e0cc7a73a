"""The simulator's tensor cores: the instructions of `loops/tiles.py`, and cuBLAS on halves.

What is asynchronous happens as late as it may. A copy's target holds NaN until the copy is waited for, and a product
reads its tiles both when it starts and when it is waited for. So a missing wait is a wrong result or a race.
"""

import ctypes
from dataclasses import replace

import numpy as np

from tests.simulator import LOAD, SHARED_BASE, STORE, Simulation, convert, storage
from tkc.runtime.loops.instructions import Access

LANES = np.arange(128)[:, None]


def fragment_places(count):
    """The row and the column of each element of each thread of a warpgroup, as the PTX manual lays them out."""
    element = np.arange(count)
    return LANES // 32 * 16 + LANES % 32 // 4 + element % 4 // 2 * 8, element // 4 * 8 + LANES % 4 * 2 + element % 2


def tile_places(layout, sides, terms):
    """The byte of each row or column, and each term, from the start of a tile."""
    side, term = np.ogrid[:sides, :terms]
    line, along = (term, side) if layout.transposed else (side, term)
    plain = along // 64 * layout.lines * 128 + line * 128 + along % 64 * 2
    return plain ^ (plain >> 7 & 7) << 4


def as_single(halves, dtype):
    return convert(halves.view(storage(dtype)), dtype, "float32")


def as_halves(values, dtype):
    return convert(values, "float32", dtype).view(np.uint16)


class TensorCoreSimulation(Simulation):
    def __init__(self, routine, *rest):
        super().__init__(routine, *rest)
        assert routine.shared_bytes <= 227 * 1024, "too much shared memory"
        self.size = routine.shared_bytes + 1024
        self.tiles = np.full((self.local_block[-1] + 1) * self.size, 0xFF, np.uint8)
        self.shared["tiles"] = self.tiles, self.size, routine.shared_bytes
        self.copies, self.committed = [], np.zeros(self.count, int)
        self.products, self.started, self.busy = [], np.zeros(self.count // 128, int), {}

    def run(self, body):
        super().run(body)
        if body is self.routine.body:
            assert not self.copies and not self.products, "a copy or a product outlives its block"

    def run_scratch(self, instruction):
        raise AssertionError("static shared memory would misalign the tiles")

    def run_tile_memory(self, instruction):
        return (SHARED_BASE + self.local_block * self.size)[:, None]

    def run_uniform(self, instruction, value):
        self.converged(32, "a broadcast")
        warps = self.full(value, 1).reshape(-1, 32)[self.active.reshape(-1, 32)[:, 0]]
        assert (warps == warps[:, :1]).all(), "the warp does not share the value"
        return value

    def run_pack(self, instruction, low, high):
        low, high = (as_halves(half, instruction.detail).astype(np.uint32) for half in (low, high))
        return (low | high << 16).view(np.int32)

    def touch(self, threads, places, size, kind):
        """Logs accesses of 16 bytes or less, each by the words that a plain access would name."""
        assert places.min() >= 0 and places.max() + size <= self.routine.shared_bytes, "access outside shared memory"
        addresses = places + self.local_block[threads] * self.size
        self.shared_history.add(SHARED_BASE + addresses, self.ids[threads], self.epochs[threads], kind)
        return addresses

    def run_copy_async(self, instruction, place, pointer, mask=None):
        size, read = instruction.detail, replace(instruction, args=instruction.args[1:], detail=Access(1, True, True))
        live, memory, places = self.locate(read, pointer, mask, np.dtype("uint32"), size // 4, LOAD)
        words, threads = np.zeros(live.shape, np.uint32), np.flatnonzero(self.active[:, 0])
        words[live], place = memory[places], self.full(place, 1)[threads, 0]
        assert not (place % size).any(), "misaligned copy"
        targets = self.touch(threads, place, size, STORE)[:, None] // 4 + np.arange(size // 4)
        self.tiles.view(np.uint32)[targets] = 0xFFFFFFFF
        self.copies.append((threads, self.committed[threads], place, targets, words[threads]))

    def run_copy_commit(self, instruction):
        self.committed = self.committed + self.active[:, 0]

    def run_copy_wait(self, instruction):
        copies, self.copies = self.copies, []
        for copy in copies:
            threads, groups, place, targets, words = copy
            is_due = self.active[threads, 0] & (groups < self.committed[threads] - instruction.detail)
            if is_due.any():
                self.touch(threads[is_due], place[is_due], 4 * words.shape[1], STORE)
                self.tiles.view(np.uint32)[targets[is_due]] = words[is_due]
            self.copies += [] if is_due.all() else [tuple(part[~is_due] for part in copy)]

    def read_tile(self, groups, place, places):
        """For each warpgroup. Two of its threads stand for all as the readers."""
        assert not (place % 1024).any(), "a misaligned tile"
        chunks = np.unique(places & -16)
        for thread in (0, 127):
            self.touch(np.repeat(groups * 128 + thread, len(chunks)), (place[:, None] + chunks).ravel(), 16, LOAD)
        start = place + self.local_block[groups * 128] * self.size
        return self.tiles.view(np.uint16)[(start[:, None, None] + places) // 2]

    def active_groups(self, what):
        self.converged(128, what)
        return np.flatnonzero(self.active[::128, 0])

    def run_mma(self, instruction, total, left, right):
        mma, variable, groups, tiles = instruction.detail, instruction.args[0], self.active_groups("a product"), []

        def operand(place, layout, sides):
            place = self.full(place, 1).reshape(-1, 128)[groups]
            assert (place == place[:, :1]).all(), "the warpgroup does not agree on a tile"
            tiles.append((place[:, 0], tile_places(layout, sides, mma.depth)))
            return self.read_tile(groups, *tiles[-1])

        if mma.left:
            a = operand(left, mma.left, 64)
        else:
            a, words = np.empty((len(groups), 64, mma.depth), np.uint16), self.full(left, mma.depth // 4)
            a[:, *fragment_places(mma.depth // 2)] = words.reshape(-1, 128, mma.depth // 4)[groups].view(np.uint16)
        a, b = (as_single(halves, mma.dtype).astype(float) for halves in (a, operand(right, mma.right, mma.columns)))
        total = self.full(total, variable.lanes).reshape(-1, 128, variable.lanes).copy()
        total[groups] = total[groups] if mma.accumulates else 0
        for first in range(0, mma.depth, 16):
            step = np.einsum("gmk,gnk->gmn", a[..., first : first + 16], b[..., first : first + 16])
            total[groups] += step[:, *fragment_places(variable.lanes)]
        self.values[variable] = total.reshape(self.count, -1)
        self.products.append((groups, self.started[groups], variable, tiles))
        self.started[groups] += 1
        self.busy.setdefault(variable, np.zeros(len(self.started), bool))[groups] = True

    def run_mma_wait(self, instruction, *_):
        products, self.products, waiting = self.products, [], self.active_groups("a wait")
        for groups, numbers, variable, tiles in products:
            is_due = np.isin(groups, waiting) & (numbers < self.started[groups] - instruction.detail)
            for place, places in tiles if is_due.any() else ():
                self.read_tile(groups[is_due], place[is_due], places)
            if not is_due.all():
                assert variable not in instruction.args or not np.isin(groups[~is_due], waiting).any(), (
                    "too short a wait"
                )
                rest = [(place[~is_due], places) for place, places in tiles]
                self.products.append((groups[~is_due], numbers[~is_due], variable, rest))
        for variable in self.busy.keys() & instruction.args:
            self.busy[variable][waiting] = False

    def check_idle(self, variable):
        assert not (self.busy.get(variable, False) & self.active[::128, 0]).any(), "an accumulator is still in use"

    def run_get(self, instruction, value):
        self.check_idle(instruction.args[0])
        return value

    def run_set(self, instruction, old, new):
        self.check_idle(instruction.args[0])
        super().run_set(instruction, old, new)


def half_gemm(dtypes, transa, transb, m, n, k, a, lda, stride_a, b, ldb, stride_b, beta, c, ldc, stride_c, batch):
    def matrices(address, dtype, shape, leading, stride, operation="N"):
        kind, (down, across) = storage(dtype), shape if operation == "N" else shape[::-1]
        assert leading >= down, "cuBLAS refuses such a leading dimension"
        count = (batch - 1) * stride + (across - 1) * leading + down
        memory = np.frombuffer((ctypes.c_char * (count * kind.itemsize)).from_address(address), kind)
        strides = [kind.itemsize * step for step in (stride, 1, leading)]
        found = np.lib.stride_tricks.as_strided(memory, (batch, down, across), strides)
        return found if operation == "N" else found.transpose(0, 2, 1)

    half, dtype = dtypes
    left, right = matrices(a, half, (m, k), lda, stride_a, transa), matrices(b, half, (k, n), ldb, stride_b, transb)
    result = matrices(c, dtype, (m, n), ldc, stride_c)
    with np.errstate(all="ignore"):
        product = np.einsum("bmk,bkn->bmn", *(convert(side, half, "float64") for side in (left, right)))
        result[...] = convert(product + (beta * convert(result, dtype, "float64") if beta else 0), "float64", dtype)
