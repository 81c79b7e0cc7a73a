"""Schedules that are much slower than their neighbours on an H200. The cost models must pick none of them."""

import pytest

from tests.devices import load_statements
from tkc.commands.dry_run import H100, assumed_target, launches_of, plans_of
from tkc.runtime.call.binding import dense_operand
from tkc.runtime.cuda import schedule
from tkc.runtime.sizes.symbolic import nominal


def plans_on_a_gpu(cpu, lines, *shapes, integers=()):
    operands = [dense_operand("float32", shape, "cuda") for shape in shapes]
    operands += [dense_operand("int64", shape, "cuda") for shape in integers]
    return plans_of(load_statements(cpu, *lines).f.declaration, operands, {}, assumed_target("cuda"))


@pytest.fixture
def spans(monkeypatch):
    """The points that a block spans along each axis, by the name of its nest."""
    found, usual = {}, schedule.tuned_schedule

    def recorded(steps, stats, best, rivals):
        found[stats.nest.name] = {axis.name: tiling.span for axis, tiling in best.schedule.tilings.items()}
        return usual(steps, stats, best, rivals)

    monkeypatch.setattr(schedule, "tuned_schedule", recorded)
    return found


@pytest.mark.parametrize(("rows", "width"), [(200_000, 64), (120_000, 96), (100_000, 128)])
def test_a_scatter_beyond_the_cache_takes_one_line_of_its_rows_at_a_time(cpu, spans, rows, width):
    lines = "h: real[N, D], src: int[E], dst: int[E]", "y: real[N, D]", "y[dst[e], d] += h[src[e], d]"
    plans_on_a_gpu(cpu, lines, (rows, width), integers=[(20 * rows,)] * 2)
    assert spans["f_y"]["d"] == 32


def test_a_scatter_does_not_cut_its_rows_finer_than_a_line(cpu, spans):
    plans_on_a_gpu(cpu, ("t: real[V, D], at: int[E]", "y[e, d] = t[at[e], d]"), (300_000, 64), integers=[(10**6,)])
    assert spans["f_dt"]["d"] >= 32


def test_rows_that_start_inside_a_sector_are_written_in_longer_runs(cpu, spans):
    lines = "x: real[M, N]", "y[i, j] = x[i + 1, j] + x[i, j + 1] + x[i + 1, j + 1] + x[i + 2, j + 1] + x[i + 1, j + 2]"
    plans_on_a_gpu(cpu, lines, (8001, 8003))
    assert spans["f_y"]["j"] > 32


@pytest.mark.parametrize("terms", [200_704, 300_000, 1_000_000])
def test_the_pieces_of_a_long_product_fill_their_last_turn(cpu, terms):
    lines = "a: real[K, M], b: real[K, N]", "y[i, j] = sum[k](relu(a[k, i]) * b[k, j])"
    launches = launches_of(plans_on_a_gpu(cpu, lines, (terms, 384), (terms, 384)).value)
    (blocks,) = (nominal(launch.blocks) for launch in launches if "tensor cores" in launch.note)
    assert -blocks % H100.multiprocessors < 9  # the tiles of one piece
