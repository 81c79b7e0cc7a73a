"""No way into a kernel drops a mask or a unit."""

import numpy as np
import pytest

from tests.api_kernels import SPEC

ROW = np.ma.array([1.0, 1e6], mask=[0, 1])
X, W = np.ones((2, 2)), np.ones(2)


class Lengths(np.ndarray):
    unit = "km"


CALLS = {
    "rows in a list": lambda k: k.wave([ROW, ROW], W),
    "a row after a plain one": lambda k: k.wave((W, ROW), W),
    "the masked constant in nested lists": lambda k: k.wave([[1.0, 2.0], [3.0, np.ma.masked]], W),
    "a scalar": lambda k: k.wave(X, W, np.ma.masked),
    "an int scalar": lambda k: k.stride(W, np.ma.array(2, mask=True)),
    "out": lambda k: k.wave(X, W, out=ROW.copy()),
    "the second out": lambda k: k.pair(W, W, out=(W.copy(), ROW.copy())),
    "a cotangent": lambda k: k.wave.vjp(X, W)[1](ROW),
    "cotangents in a list": lambda k: k.flip.vjp(X)[1]([ROW, ROW]),
    "a tangent": lambda k: k.wave.jvp((X, W), ([ROW, ROW], None)),
    "the value of a OneHot": lambda k: k.wave.vjp(X, W)[1](k.OneHot(0, np.ma.masked)),
    "the index of a OneHot": lambda k: k.OneHot((np.ma.array(1, mask=True),)),
    "a transfer": lambda k: k.gpu({"row": ROW}),
    "the cotangent of a transfer": lambda k: k.cpu.vjp(X)[1]([ROW, ROW]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_mask_is_refused(cpu, name):
    with pytest.raises(TypeError, match="masked array"):
        CALLS[name](cpu.load(SPEC))


def test_masked_chunks_are_refused(cpu):
    array = pytest.importorskip("dask.array").from_array(np.ma.stack([ROW, ROW]), chunks=1, asarray=False)
    with pytest.raises(TypeError, match="masked array"):
        cpu.load(SPEC).wave(array, W).compute()


@pytest.mark.parametrize("x", [X.view(Lengths), [W, W.view(Lengths)]])
def test_a_unit_is_refused(cpu, x):
    with pytest.raises(TypeError, match="argument 'x' .*has a unit"):
        cpu.load(SPEC).wave(x, W)


def test_subclasses_that_are_only_numbers_are_taken(cpu, tmp_path):
    ops, mapped = cpu.load(SPEC), np.memmap(tmp_path / "x", float, "w+", shape=(2, 2))
    ops.flip([np.array([1.0, 2]), (np.float32(3), 4)], out=mapped)
    assert ops.flip(mapped).tolist() == [[1, 2], [3, 4]]
    assert ops.cpu([ROW])[0] is ROW
