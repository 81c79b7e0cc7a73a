"""The benchmark's harness. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys

import pytest
import torch

import tkc
from benchmarks import worker
from benchmarks.__main__ import best_of
from benchmarks.peers import Torch
from benchmarks.races.case import Draw, race_named
from benchmarks.races.worker import Contest, only_kernel
from benchmarks.report import table
from benchmarks.workload import HERE


def test_ratios_are_against_the_best_peer_of_each_column():
    ours = {"value": 1e-3, "grad": 2e-3, "first": 0.5}
    results = {
        "a": {
            "check": {"least": 7e-4, "bound": "memory"},
            "tkc": ours,
            "eager": {"value": 2e-3, "grad": 9e-3},
            "xla": {"value": 3e-3, "grad": 6e-3},
        },
        "b": {"tkc": ours, "eager": {"value": 8e-3, "grad": 24e-3}, "xla": {"failed": "no result"}},
    }
    results["b"]["keops"] = {"value": 5e-3, "grad": 4e-3}
    lines = table(results).splitlines()
    assert lines[2] == "| a | 1 | 2 eager | 2.00 | 2 | 6 xla | 3.00 | 0.50 | 70% memory |"
    assert lines[4] == "| **Geometric mean of 2** |  |  | **4.00** |  |  | **6.00** |  |  |"
    assert "- b: KeOps takes 5.0 times as long, and 2.0 times with the gradient." in lines
    assert "- b, xla: no result" in lines


def test_rounds_keep_each_best_time_and_the_earliest_first_call():
    rounds = {"value": 2.0, "grad": 5.0, "first": 0.5}, {"value": 3.0, "grad": 4.0, "first": 0.1}
    assert best_of(*rounds) == {"value": 2.0, "grad": 4.0, "first": 0.5}
    assert "failed" in best_of(rounds[0], {"failed": "no result"})


def test_a_wrong_gradient_fails_the_check(monkeypatch):
    detached = "kernel matvec_sum(w: real[M, N], x: real[N]) -> s:\n    s := w[i, j] * stop_gradient(x[j])\n"
    monkeypatch.setattr(worker, "specification", lambda: detached)
    workload = worker.WORKLOADS["matvec_sum"]
    with pytest.raises(AssertionError, match="dx differs"):
        worker.check(worker.Tkc("cpu"), Torch(), workload, workload.draw((5, 7)))


def test_command_checks_then_times(tmp_path):
    options = ["--only=gelu", "--peers=eager", "--limit=300", "--rounds=2", "--json", tmp_path / "times.json"]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks", *options], cwd=HERE.parent, text=True)
    rows = json.loads((tmp_path / "times.json").read_text())["gelu"]
    assert list(rows) == ["check", "tkc", "eager"]
    assert f"| {rows['eager']['value'] / rows['tkc']['value']:.2f} |" in output


@pytest.mark.parametrize("name", [*race_named("training").cases, *race_named("experts").cases])
def test_a_race_has_the_same_formula_on_both_sides(name):
    race = race_named("training" if name in race_named("training").cases else "experts")
    contest = Contest(race.cases[name], Draw("cpu", torch.float32, is_small=True))
    contest.enter("tkc", lambda *_: getattr(tkc.load(only_kernel(race.spec.read_text(), name)), name))
    contest.enter("eager", lambda *_: race.cases[name].formula)
    contest.compare()
    assert [list(row) for row in contest.rows.values()] == [["first"], ["first"]]
    contest.samples["eager"][-1] += 1
    contest.compare()
    assert "differ" in contest.rows["tkc"]["failed"]


def test_a_race_prints_its_table():
    options = ["--set=training", "--only=rmsnorm", "--peers=eager", "--small"]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks", *options], cwd=HERE.parent, text=True)
    assert "| rmsnorm |" in output and "| **Geometric mean of 1** |" in output
