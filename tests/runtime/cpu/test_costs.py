"""Tiles that are much slower than their neighbours with AVX-512. The cost model must pick none of them."""

import math

from tests.devices import load_statements
from tests.targets import AVX512
from tkc.commands.dry_run import plans_of
from tkc.runtime.call.binding import dense_operand
from tkc.runtime.cpu.schedule import CpuScheduler
from tkc.runtime.cpu.target import CpuTarget
from tkc.runtime.debug import Switches
from tkc.runtime.tuning import CPU_TUNING


def tiles_of(cpu, monkeypatch, lines, *shapes, integers=()):
    """The points that a tile spans along each axis, by the name of its nest and whether that seeks a winner."""
    tiles, layouts = {}, CpuScheduler.layouts

    def recorded(scheduler):
        found = layouts(scheduler)
        spans = {axis.name: tiling.span for axis, tiling in scheduler.tilings(*found[0]).items()}
        tiles[scheduler.stats.nest.name, any(node.is_arg_reducer for node in scheduler.stats.nodes)] = spans
        return found

    monkeypatch.setattr(CpuScheduler, "layouts", recorded)
    operands = [dense_operand("float32", shape, "cpu") for shape in shapes]
    operands += [dense_operand("int64", shape, "cpu") for shape in integers]
    plans_of(load_statements(cpu, *lines).f.declaration, operands, {}, CpuTarget(CPU_TUNING, Switches(), AVX512))
    return tiles


def test_a_large_transposed_read_takes_whole_cache_lines(cpu, monkeypatch):
    lines = "x: real[M, N], z: real[N, M]", "y := x[i, j] * log(z[j, i])"
    tile = tiles_of(cpu, monkeypatch, lines, (2048, 2048), (2048, 2048))["f_y", False]
    assert min(tile["i"], tile["j"]) >= 16


def test_a_stencil_walks_few_rows_at_once(cpu, monkeypatch):
    lines = "x: real[M, N]", "y[i, j] = x[i + 1, j] + x[i, j + 1] + x[i + 1, j + 1] + x[i + 2, j + 1] + x[i + 1, j + 2]"
    assert 1 < tiles_of(cpu, monkeypatch, lines, (500, 500))["f_y", False]["i"] < 8


def test_enough_winners_are_sought_at_once_to_hide_their_latency(cpu, monkeypatch):
    lines = "a: real[M, K], b: real[K, N]", "y[i, j] = max[k](a[i, k] + b[k, j])"
    tile = tiles_of(cpu, monkeypatch, lines, (384, 384), (384, 384))["f_y", True]
    assert math.prod(tile.get(axis, 1) for axis in "ij") >= 8 * 16


def test_ragged_rows_are_written_one_at_a_time(cpu, monkeypatch):
    signature = "w: real[E], x: real[M, D], ptr: int[N + 1], col: int[E]"
    lines = signature, "y[i, d] = sum[p in ptr[i]:ptr[i + 1]](w[p] * x[col[p], d])"
    tiles = tiles_of(cpu, monkeypatch, lines, (400_000,), (20_000, 32), integers=[(20_001,), (400_000,)])
    assert "i" not in tiles["f_dw", False]
