"""The benchmark's harness. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import tkc
from benchmarks.peers import Torch
from benchmarks.races.case import Draw, race_named
from benchmarks.races.worker import Contest
from benchmarks.report import table
from benchmarks.runner import best_of
from benchmarks.sets import WORKLOADS
from benchmarks.worker import check
from benchmarks.workload import HERE


def test_each_peer_is_compared_with_tkc_in_its_own_framework():
    ours = {"value": 1e-3, "grad": 2e-3, "first": 0.5}
    results = {
        "a": {
            "tkc": ours | {"least": 7e-4, "bound": "memory"},
            "eager": {"value": 2e-3, "grad": 9e-3},
            "inductor": {"value": 4e-3, "grad": 8e-3},
            "tkc_jit": {"value": 0.5e-3, "grad": 2e-3},
            "xla": {"value": 3e-3, "grad": 6e-3},
        },
        "b": {"tkc": ours, "eager": {"value": 8e-3, "grad": 24e-3}, "xla": {"failed": "no result"}},
    }
    results["b"]["keops"] = {"value": 5e-3, "grad": 4e-3}
    lines = table(results).splitlines()
    assert lines[2] == "| a | 1 | 2.00 | 6.00 | 2 | 4.00 | 3.00 | 70% memory |"
    assert lines[5].endswith(": 4.00 and 6.00 in the geometric mean of 2; 2.00 and 3.00 at worst.")
    assert "- b: KeOps takes 5.0 times as long, and 2.0 times with the gradient." in lines
    assert "- b, xla: no result" in lines


def test_rounds_keep_each_best_time_and_the_earliest_first_call():
    rounds = {"value": 2.0, "grad": 5.0, "first": 0.5}, {"value": 3.0, "grad": 4.0, "first": 0.1}
    assert best_of(*rounds) == {"value": 2.0, "grad": 4.0, "first": 0.5}
    assert "failed" in best_of(rounds[0], {"failed": "no result"})


def test_a_wrong_gradient_fails_the_check():
    detached = "kernel matvec_sum(w: real[M, N], x: real[N]) -> s:\n    s := w[i, j] * stop_gradient(x[j])\n"
    workload = WORKLOADS["matvec_sum"]
    given = workload, workload.draw((5, 7)), np.array(1, np.float32)
    with pytest.raises(AssertionError, match="gradient 1 differs"):
        check(workload, Torch().calls(*given, tkc.load(detached).matvec_sum), Torch().calls(*given)[1])


def test_command_checks_then_times(tmp_path):
    options = ["--only=gelu", "--peers=eager,xla", "--limit=300", "--rounds=2", "--json", tmp_path / "times.json"]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks", *options], cwd=HERE.parent, text=True)
    rows = json.loads((tmp_path / "times.json").read_text())["gelu"]
    ratios = (rows[peer]["value"] / rows[ours]["value"] for peer, ours in (("eager", "tkc"), ("xla", "tkc_jit")))
    assert "| {:.2f} | {:.2f} |".format(*ratios) in output


@pytest.mark.parametrize("name", [*race_named("training").cases, *race_named("experts").cases])
def test_a_race_has_the_same_formula_on_both_sides(name):
    race = race_named("training" if name in race_named("training").cases else "experts")
    contest = Contest(race.cases[name], Draw("cpu", torch.float32, is_small=True))
    contest.enter("tkc", lambda *_: race.kernel(name))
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
