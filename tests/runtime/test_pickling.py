"""A pickled kernel works in a process that has neither tkc nor the files that it came from."""

import pickle
import shutil

import pytest
from click.testing import CliRunner

import tkc
from tests.modules import TWICE, WITHOUT_TKC, run_python
from tkc.cli import main

SPEC = TWICE + "\nkernel tk(x: real[N]) -> y:\n    y[i] = abs(x[i])\n"
USE = """
    import pickle
    with open("kernels.pickle", "rb") as file:
        twice, tk = pickle.load(file)
    assert twice([1.0]).tolist() == [2] and tk.grad([-3.0]).x.tolist() == [-1]
    with open("kernels.pickle", "wb") as file:
        pickle.dump([twice, tk], file)
"""


@pytest.mark.parametrize("form", ["embedded", "--runtime", "loaded"])
def test_kernels_travel_by_value_and_travel_on(tmp_path, form):
    if form == "loaded":
        ops = tkc.load(SPEC)
        (tmp_path / "kernels.pickle").write_bytes(pickle.dumps([ops.twice, ops.tk]))
    else:
        (origin := tmp_path / "origin").mkdir()
        (origin / "ops.tk").write_text(SPEC)
        options = ["--runtime", "shared"] if form == "--runtime" else []
        assert CliRunner().invoke(main, ["compile", str(origin / "ops.tk"), *options]).exit_code == 0
        script = """
            import os, pickle, ops
            os.remove("ops.py")
            assert pickle.loads(pickle.dumps(ops.twice)) is ops.twice
            with open("../kernels.pickle", "wb") as file:
                pickle.dump([ops.twice, ops.tk], file)
        """
        run_python(script, origin, WITHOUT_TKC)
        shutil.rmtree(origin)
    for _ in range(2):
        run_python(USE, tmp_path, WITHOUT_TKC)


def test_a_module_without_a_source_says_so():
    namespace = {"__name__": "nowhere"}
    exec(tkc.compile_source(TWICE), namespace)
    with pytest.raises(pickle.PicklingError, match="twice: .* has no source"):
        pickle.dumps(namespace["twice"])
