"""Integer arguments of any size give the plain loop's answer or an error. The simulated GPU checks every access."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

EXTREMES = [0, 1, -1, 4, 5, 2**31 - 1, 2**31, -(2**31), 2**32, 2**32 + 1, 2**61, 2**62, 2**63 - 1, -(2**63)]
X = np.array([1.0, 10, 100, 1000, 10000])
N = len(X)


def int64(value):
    return (value + 2**63) % 2**64 - 2**63


def strict(position):
    if not 0 <= position < N:
        raise IndexError
    return position


GUARDS = {
    "": strict,
    "pad": lambda position: position if 0 <= position < N else None,
    "wrap": lambda position: position % N,
    "clamp": lambda position: min(max(position, 0), N - 1),
    "reflect": lambda position: N - 1 - abs(N - 1 - position % (2 * N - 2)),
}
SUBSCRIPTS = ["i + k", "k - i", "k * i"]


def selection(guard, subscript, k):
    """The matrix that takes `x` to `y`."""
    positions = [GUARDS[guard](int64(eval(subscript, {"i": i, "k": k}))) for i in range(3)]
    return np.array([[position == column for column in range(N)] for position in positions], float)


@pytest.mark.parametrize("source", ["k", "g[0]"], ids=["scalar", "data"])
@pytest.mark.parametrize("guard", GUARDS)
def test_a_read_and_the_write_of_its_gradient(device, guard, source):
    spec = "".join(
        f"kernel f{number}(x: real[N], g: int[1], k: int) -> y:\n"
        f"    y[i] = x[{guard}({subscript.replace('k', source)})] where i in 0:3\n"
        for number, subscript in enumerate(SUBSCRIPTS)
    )
    ops, cotangent = device.load(spec), np.array([1.0, 2, 4])
    for number, subscript in enumerate(SUBSCRIPTS):
        for k in EXTREMES:
            if (source, subscript) == ("k", "k * i") and guard in ("wrap", "reflect") and 5 < abs(k) < 2**61:
                continue  # the gradient takes time in proportion to the stride
            arguments = [X, np.array([k]), k if source == "k" else 0]
            try:
                matrix = selection(guard, subscript, k)
            except IndexError:
                with pytest.raises(IndexError):
                    device.pull(getattr(ops, f"f{number}"), arguments, [cotangent])
                continue
            try:
                (y,), gradients = device.pull(getattr(ops, f"f{number}"), arguments, [cotangent])
            except IndexError:
                assert source == "k" and abs(k) >= 2**61, "only sizes whose arithmetic may overflow are refused"
                continue
            assert_array_equal(y, matrix @ X, f"{subscript} at k = {k}")
            assert_array_equal(gradients["x"], cotangent @ matrix, f"{subscript} at k = {k}")


@pytest.mark.parametrize("guard", ["pad", "wrap", "clamp", "reflect"])
@pytest.mark.parametrize(
    "subscript", ["2654435761 * i", "i + 9223372036854775807", "i * 2**62 * 2", "i * 6364136223846793005 + 1"]
)
def test_hashes_and_literals_that_overflow(cpu, guard, subscript):
    spec = f"kernel f(x: real[N]) -> y:\n    y[i] = x[{guard}({subscript})] where i in 0:3\n"
    matrix, cotangent = selection(guard, subscript, 0), np.array([1.0, 2, 4])
    (y,), gradients = cpu.pull(cpu.load(spec).f, [X], [cotangent])
    assert_array_equal(y, matrix @ X)
    assert_array_equal(gradients["x"], cotangent @ matrix)


SPEC = """
kernel shaped(x: real[N], k: int) -> y:
    y: real[k, k]
    y[i, j] = x[clamp(j)]

kernel ranked(x: real[N], g: int[1], k: int) -> a, b:
    a = argmin[i](x[i], rank=k)
    b = argmin[i](x[i], rank=g[0])
"""


@pytest.mark.parametrize("k", [2**31, 2**32, 2**32 + 1, 2**61, 2**63 - 1])
def test_a_result_whose_bytes_overflow_is_refused(device, k):
    with pytest.raises(MemoryError, match="shaped: cannot allocate an array of"):
        device.call(device.load(SPEC).shaped, X, k)


def test_any_rank(device):
    for k in EXTREMES:
        assert device.call(device.load(SPEC).ranked, X, np.array([k]), k) == (k if 0 <= k < N else -1,) * 2
