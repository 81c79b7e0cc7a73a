"""Loops and their derivatives in the interpreter, with the IR verified after each pass."""

import numpy as np
import pytest

from tests.interpreted import extended, floats, noise
from tests.loop_cases import CASES
from tkc.commands.differences import pairing
from tkc.gradient import checkpoints
from tkc.ir.interpreter import run_kernel
from tkc.ir.printer import format_kernel
from tkc.pipeline import PassRunner, adjoint, all_programs, tangent
from tkc.runtime.debug import Switches
from tkc.syntax import read_spec


def verifying():
    return PassRunner(Switches(debug=True))


def drawn(case, arguments):
    """Directions of the arguments by name, and weights of the results."""
    rng, kernel = np.random.default_rng(1), case.kernel
    directions = {one.name: noise(rng, np.shape(arguments[one.name]), one.type.kind) for one in floats(kernel)}
    pairs = zip(kernel.results, case.expected(arguments), strict=True)
    return directions, [noise(rng, y.shape, one.type.kind) if one.type.is_float else None for one, y in pairs]


@pytest.fixture(params=["whole", "chunks"])
def history(request, monkeypatch):
    if request.param == "chunks":
        monkeypatch.setattr(checkpoints, "room_for_history", lambda state, given: 0)


@pytest.mark.parametrize("name", CASES)
def test_value_and_both_modes(name, history):
    case = CASES[name]
    kernel, arguments = case.kernel, case.arguments()
    for found, expected in zip(run_kernel(kernel, arguments), case.expected(arguments), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-12)
    directions, weights = drawn(case, arguments)
    slope, seeds = case.slope(arguments, directions, weights), [one for one in weights if one is not None]
    backward, forward = adjoint(kernel, verifying()), tangent(kernel, verifying())
    gradients = run_kernel(backward, given := extended(backward, arguments, seeds))
    assert pairing(gradients, directions.values())[0] == pytest.approx(slope, rel=1e-6, abs=1e-7)
    pushed = run_kernel(forward, extended(forward, arguments, directions.values()))[len(weights) :]
    assert pairing(seeds, pushed)[0] == pytest.approx(slope, rel=1e-6, abs=1e-7)

    [printed] = read_spec(format_kernel(backward, kernel)).kernels
    for found, expected in zip(run_kernel(printed, given), gradients, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    "name",
    ["solve", "wave", "colliding_scatter", "newton", "warping", "gates_backwards", "relax_edges", "sparse_columns"],
)
def test_second_derivatives(name, history):
    """The adjoint's own adjoint and tangent, against differences of the adjoint."""
    case = CASES[name]
    arguments = case.arguments()
    directions, weights = drawn(case, arguments)
    first = adjoint(case.kernel)
    given, rng = extended(first, arguments, [one for one in weights if one is not None]), np.random.default_rng(2)
    moves = {one.name: noise(rng, np.shape(given[one.name]), one.type.kind) for one in floats(first)}

    def along(step):
        moved = given | {name: given[name] + step * move for name, move in moves.items()}
        return pairing(run_kernel(first, moved), directions.values())[0]

    slope = pytest.approx((along(1e-6) - along(-1e-6)) / 2e-6, rel=1e-5, abs=1e-6)
    backward, forward = adjoint(first, verifying()), tangent(first, verifying())
    assert pairing(run_kernel(backward, extended(backward, given, directions.values())), moves.values())[0] == slope
    pushed = run_kernel(forward, extended(forward, given, moves.values()))[len(directions) :]
    assert pairing(pushed, directions.values())[0] == slope


@pytest.mark.parametrize("name", CASES)
def test_every_program_is_well_formed(name):
    assert all_programs(CASES[name].kernel, 1, verifying()).tangent
