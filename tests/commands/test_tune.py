"""`tkc tune` and its file. A clock that depends on the plans alone stands for the real one."""

import json
import pickle
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tkc
from tests.devices import passes_of
from tkc.cli import main
from tkc.commands import trials, tune
from tkc.syntax import read_spec
from tkc.tune_file import MOST_BYTES, TuneFileError, labels_for, read_entries

SPEC = "kernel norms(x: real[N, D]) -> y:\n    y[n] = sqrt(sum[d](x[n, d]**2))\n"
OTHER = "kernel twice(x: real[N]) -> y:\n    y[n] = 2 * x[n]\n"
SIZES = "--size", "N=3001", "--size", "D=40"
X = np.random.default_rng(0).standard_normal((3001, 40)).astype(np.float32)


def run(*arguments):
    return CliRunner().invoke(main, arguments)


def prefers_one_change(trial, call):
    return 1.0 if len(trial.labels) else 2.0


@pytest.fixture(scope="module")
def tuned_text(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("tune"))
        patch.setattr(trials.Search, "seconds", staticmethod(prefers_one_change))
        patch.setattr("tkc.runtime.schedule.search.MOST_OPTIONS", 1)
        Path("ops.tk").write_text(SPEC + OTHER)
        result = run("tune", "ops.tk", "--kernel", "norms", *SIZES)
        assert result.exit_code == 0, result.output
        assert "norms(N=3001, D=40): value 2e+03 -> 1e+03 ms" in result.stdout and "took 1 of" in result.stdout
        return Path("ops.tune").read_text()


@pytest.fixture
def folder(tmp_path, monkeypatch, tuned_text):
    monkeypatch.chdir(tmp_path)
    Path("ops.tk").write_text(SPEC + OTHER)
    Path("ops.tune").write_text(tuned_text)
    return tmp_path


def is_tuned(module, x=X):
    np.testing.assert_allclose(module.norms(x), np.linalg.norm(x, axis=1), rtol=1e-5)
    return "tuned_choices" in passes_of(module)


def compiled(*options):
    result = run("compile", "ops.tk", "-o", "-", *options)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_choices_serve_their_class_of_sizes_and_no_other(folder):
    assert is_tuned(tkc.load("ops.tk"))
    assert is_tuned(tkc.load("ops.tk"), X[:2803])
    assert not is_tuned(tkc.load("ops.tk"), X[:500])
    assert not is_tuned(tkc.load("ops.tk"), X.astype(np.float64))


def test_a_module_embeds_them_and_gives_the_same_bits_without_the_file(folder):
    assert run("compile", "ops.tk", "--depfile", "ops.d").exit_code == 0
    assert "ops.py: ops.tk ops.tune\n" in Path("ops.d").read_text()
    expected = tkc.load("ops.tk").norms(X)
    Path("ops.tune").unlink()
    kernel = runpy.run_path("ops.py")["norms"]
    assert kernel(X).tobytes() == expected.tobytes()
    assert "tuned_choices" in {one.name for call in kernel.declaration.warm_calls.values() for one in call.plan.passes}


def test_a_pickled_kernel_keeps_them(folder):
    kernel = tkc.load("ops.tk").norms
    assert pickle.loads(pickle.dumps(kernel)).declaration.module.tuned == kernel.declaration.module.tuned != {}


def test_they_can_be_switched_off(folder, monkeypatch):
    monkeypatch.setenv("TKC_DISABLE", "tuned_choices")
    assert not is_tuned(tkc.load("ops.tk"))


def test_explain_shows_them(folder):
    assert "tuned_choices" in run("explain", "ops.tk", "--kernel", "norms", "--device", "cpu", *SIZES).stdout


def test_an_entry_for_another_formula_is_ignored_but_comments_do_not_count(folder):
    Path("ops.tk").write_text(f"# Norms.\n{SPEC}")
    assert is_tuned(tkc.load("ops.tk"))
    Path("ops.tk").write_text(SPEC.replace("**2", "**4"))
    beside = compiled()
    Path("ops.tune").unlink()
    assert beside == compiled()


@pytest.mark.parametrize("field", ["device", "key", "take"])
def test_an_entry_for_another_device_or_option_is_ignored(folder, tuned_text, field):
    Path("ops.tune").write_text(tuned_text.replace(f'"{field}": "', f'"{field}": "other \\" \\\\ \\n {{{{ \\ud800'))
    assert not is_tuned(tkc.load("ops.tk"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_file_as_editors_save_it(folder, tuned_text, encoding):
    Path("ops.tune").write_text(tuned_text, encoding, newline="\r\n")
    assert is_tuned(tkc.load("ops.tk"))


def test_tuning_again_replaces_only_its_own_entry(folder, tuned_text):
    (entry,) = read_entries(Path("ops.tune"))
    kept = [entry._replace(device="a GPU"), entry._replace(setting="float64"), entry._replace(kernel="twice")]
    for one in (*kept, entry._replace(choices=())):
        tune.save_entry(Path("ops.tune"), one)
    assert read_entries(Path("ops.tune")) == [*kept, entry._replace(choices=())]


def test_an_option_with_other_results_is_never_taken(folder, monkeypatch):
    monkeypatch.setattr(trials.Search, "seconds", staticmethod(prefers_one_change))
    monkeypatch.setattr("tkc.runtime.schedule.search.MOST_OPTIONS", 1)
    monkeypatch.setattr(tune, "are_plainly_close", lambda *_: False)
    monkeypatch.setattr(tune, "are_close", lambda *_: False)
    result = run("tune", "ops.tk", "--kernel", "twice", "--size", "N=30011")
    assert result.exit_code == 1 and "gave other results, and were not taken: twice_y" in result.stderr
    assert read_entries(Path("ops.tune"))[-1].choices == ()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes_with_the_real_clock(folder, dtype):
    result = run("tune", "ops.tk", "--kernel", "twice", "--dtype", dtype)
    assert result.exit_code == 0 and "N took small values; give yours with --size" in result.stderr
    assert read_entries(Path("ops.tune"))[-1].setting == f"{dtype}, N=7"


@pytest.mark.real_gpu
def test_on_a_gpu(folder):
    product = "kernel f(a: real[M, K], b: real[K, N]) -> y:\n    y[i, j] = tanh(sum[k](a[i, k] * b[k, j]))\n"
    Path("ops.tk").write_text(product)
    sizes = [word for size in ("M=512", "K=64", "N=256") for word in ("--size", size)]
    result = run("tune", "ops.tk", "--device", "cuda", "--dtype", "float16", *sizes)
    assert result.exit_code == 0, result.output
    assert "multiprocessors" in read_entries(Path("ops.tune"))[-1].device


@pytest.mark.parametrize("command", ["compile", "tune"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<<<<<<< HEAD", "line 1 column 1"),
        ("[]", 'it has no "format"'),
        ('{"format": 2}', "it has the format 2, and this tkc reads 1"),
        ('{"format": 1, "entries": [{"kernel": 3}]}', '"kernel" must be a string'),
        ("[" * 100_000, "recursion"),
        (" " * MOST_BYTES + "{}", "larger than 4 MiB"),
    ],
    ids=range(6),
)
def test_a_damaged_file_is_refused_and_kept(folder, command, text, cause):
    Path("ops.tune").write_text(text)
    result = run(command, "ops.tk")
    assert result.exit_code == 1 and result.stderr.startswith("ops.tune: error: ") and cause in result.stderr
    assert Path("ops.tune").read_text() == text and not Path("ops.py").exists()


def test_a_mutated_file_is_refused_or_gives_plain_labels(folder, tuned_text):
    rng, kernels, accepted = random.Random(0), read_spec(SPEC).kernels, 0
    pieces = ['"', "\\", "{", "}", "[", "]", ",", ":", "null", "1e999", "true", "\\u0000", "\\ud800", "\0", "é", ""]
    for _ in range(3000):
        text = list(tuned_text)
        for _ in range(rng.choice([1, 1, 3])):
            text[(at := rng.randrange(len(text))) : at + rng.randrange(4)] = rng.choice(pieces)
        Path("ops.tune").write_text("".join(text))
        try:
            labels = labels_for(kernels, read_entries(Path("ops.tune")))
        except TuneFileError:
            continue
        accepted += 1
        assert json.loads(json.dumps(labels)) == labels
        if accepted % 40 == 0:
            is_tuned(tkc.load("ops.tk", order=0))
    assert 300 < accepted < 2700
