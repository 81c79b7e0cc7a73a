"""Dask arrays against the same call on whole NumPy arrays, here and on a cluster."""

import importlib
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import tkc
from tests.shard_cases import CASES, SPEC, as_tuple, assert_same, unsharded
from tkc.cli import main

dask, da, distributed = map(pytest.importorskip, ("dask", "dask.array", "dask.distributed"))

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")


@pytest.fixture(scope="module")
def ops():
    return tkc.load(SPEC, order=2)


def chunked(arguments, chunks=3):
    return [da.from_array(one, chunks) if isinstance(one, np.ndarray) else one for one in arguments]


def check(kernel, arguments, lazy):
    expected, cotangents, gradients = unsharded(kernel, arguments)
    results, pullback = kernel.vjp(*lazy)
    found = [*as_tuple(results), *pullback(*cotangents)]
    assert all(isinstance(one, da.Array) for one in found)
    assert [(one.shape, one.dtype) for one in found] == [(one.shape, one.dtype) for one in (*expected, *gradients)]
    assert_same(dask.compute(*found), [*expected, *gradients])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("chunks", [3, -1])
def test_values_and_gradients(ops, name, chunks):
    check(getattr(ops, name), CASES[name], chunked(CASES[name], chunks))


def test_a_chunk_without_terms_does_not_tie_with_an_infinite_term(ops):
    first_terms = [[0, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]]
    assert ops.filtered.grad(*chunked(CASES["filtered"], 2)).a.compute().tolist() == first_terms
    assert np.argwhere(ops.ragged.grad(*chunked(CASES["ragged"], 2)).a.compute()).tolist() == [[4, 0]]


def test_logsumexp_over_an_odd_number_of_chunks(ops):
    a = np.arange(14.0).reshape(2, 7)
    np.testing.assert_allclose(ops.softmin(da.from_array(a, 1)).compute(), -np.log(np.exp(-a).sum(1)))


def test_a_cut_logsumexp_shares_its_gradient_by_entry(ops):
    a = np.array([[1e9], [-1e9], [-np.inf], [np.inf]], np.float32).repeat(12, 1)
    lazy = da.from_array(a, (3, (1, 2, 9)))
    found = ops.softmin.grad(lazy).a.compute()
    np.testing.assert_allclose(found, np.array([[1], [1], [1], [0]], np.float32).repeat(12, 1) / 12, rtol=1e-6)
    weights = ops.weights(lazy[:2])
    assert weights.chunks[1] == (1, 2, 9)
    np.testing.assert_allclose(weights.compute(), 1 / 12, rtol=1e-6)


@pytest.fixture
def cupy(gpu, monkeypatch):
    """CuPy, or the stand-in with the protocols through which Dask works on its chunks."""
    if gpu.simulated:

        def ufunc(self, function, method, *operands, **options):
            if any(isinstance(operand, da.Array) for operand in operands):
                return NotImplemented
            return self.__array_function__(getattr(function, method), (), operands, options)

        monkeypatch.setattr(gpu.xp.ndarray, "__array_ufunc__", ufunc)
        for name in ("eq", "and", "or", "truediv"):
            method = getattr(np.lib.mixins.NDArrayOperatorsMixin, f"__{name}__")
            monkeypatch.setattr(gpu.xp.ndarray, f"__{name}__", method, raising=False)
        monkeypatch.setattr(da.chunk_types, "_HANDLED_CHUNK_TYPES", [da.Array, np.ndarray, gpu.xp.ndarray])
        da.dispatch.concatenate_lookup.register(gpu.xp.ndarray, np.concatenate)
    with dask.config.set(scheduler="sync"):
        yield gpu.xp


@pytest.mark.parametrize("name", ["gauss", "chamfer", "filtered", "weights"])
def test_cupy_chunks_stay_cupy_chunks(ops, gpu, cupy, name):
    kernel, (first, *others) = getattr(gpu.load(SPEC), name), CASES[name]
    expected, cotangents, gradients = unsharded(getattr(ops, name), CASES[name])
    lazy = da.from_array(first, 3).map_blocks(cupy.asarray, meta=cupy.empty((0, 0), first.dtype))
    results, pullback = kernel.vjp(lazy, *others)
    found = [*as_tuple(results), *pullback(*cotangents)]
    assert all(isinstance(one._meta, cupy.ndarray) for one in found)
    assert_same(gpu.get(dask.compute(*found)), [*expected, *gradients])


def test_unequal_and_empty_chunks_beside_numpy(ops):
    x, y, v = CASES["gauss"]
    check(ops.gauss, [x, y, v], [x, da.from_array(y, ((0, 2, 5), (1, 3))), da.from_array(v, 4)])


@pytest.mark.parametrize(
    ("name", "pieces"),
    [("gauss", 2 * 3), ("affine", 2 * 2 * 2 + 2 * 2), ("ramp", 2), ("attention", 2 * 4), ("total", 4 + 2)],
)
def test_there_is_a_task_for_each_combination_of_chunks(ops, name, pieces):
    graph = as_tuple(getattr(ops, name)(*chunked(CASES[name])))[0].dask
    assert sum(len(layer) for key, layer in graph.layers.items() if "_forward-" in key) == pieces


def test_other_derivatives(ops):
    arguments, lazy = CASES["gauss"], chunked(CASES["gauss"])
    assert_same(
        dask.compute(*ops.gauss.grad(*lazy, wrt=("y", "width"))), ops.gauss.grad(*arguments, wrt=("y", "width"))
    )
    for method in (ops.gauss.jvp, ops.gauss.hvp):
        assert_same(dask.compute(*method(lazy, lazy)), method(arguments, arguments))
    arguments, lazy = CASES["affine"], chunked(CASES["affine"])
    assert_same(dask.compute(*ops.affine.jvp(lazy, lazy)), ops.affine.jvp(arguments, arguments))
    for cotangent in (ops.OneHot((3, 1), 2.0), np.arange(6.0), 2.0, None):
        assert_same(dask.compute(*ops.affine.vjp(*lazy)[1](cotangent)), ops.affine.vjp(*arguments)[1](cotangent))


def test_halves_are_merged_in_single_precision(ops):
    mean = ops.centre(da.full((1, 6), 60000, dtype=np.float16, chunks=3)).compute()
    assert mean.dtype == np.float16 and mean.tolist() == [60000]


def test_a_bad_subscript_is_found_when_computed(ops):
    h, w, src, dst = chunked(CASES["message"])
    for lazy in (ops.message(h, w, src + 1, dst), ops.message.grad(h, w, src + 1, dst).h):
        with pytest.raises(IndexError):
            lazy.compute()
    assert np.isnan(ops.message(h, w, src + 1, dst, check=False).compute()).all()


def test_refusals(ops):
    x, y, v = chunked(CASES["gauss"])
    with pytest.raises(ValueError, match="needs"):
        ops.gauss(x, y, v[1:])
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        ops.gauss(x, y, v[v > 0])
    with pytest.raises(TypeError, match="no out"):
        ops.gauss(x, y, v, out=da.zeros(5))
    with pytest.raises(TypeError, match="drop device"):
        ops.gauss(x, y, v, device="cuda")


def test_workers_need_neither_tkc_nor_the_files(ops, tmp_path, monkeypatch, capfd):
    """One kernel is from a module that carries the runtime, one from `--runtime`, and one from `tkc.load`."""
    (folder := tmp_path / "modules").mkdir()
    (spec := folder / "far_away.tk").write_text(SPEC, encoding="utf-8")
    for options in ([], ["-o", str(folder / "far_off.py"), "--runtime", "far_runtime"]):
        assert CliRunner().invoke(main, ["compile", str(spec), *options]).exit_code == 0
    with monkeypatch.context() as patch:
        patch.syspath_prepend(folder)
        standalone, short = map(importlib.import_module, ("far_away", "far_off"))
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # of its health checks
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, processes=True, scheduler_kwargs=scheduler, **local
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert set(client.run(importlib.util.find_spec, "far_away").values()) == {None}
        client.run(exec, "import sys; sys.modules['tkc'] = None")  # importing it now fails
        for module, name in ((standalone, "affine"), (short, "least"), (ops, "softmin")):
            check(getattr(module, name), CASES[name], chunked(CASES[name]))
    del sys.modules["far_away"], sys.modules["far_off"]
    assert "Failed to serialize" not in capfd.readouterr().err
