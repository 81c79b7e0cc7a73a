"""Every operation as `--emit numba` spells it, compiled, against NumPy and SciPy over its whole domain."""

import numpy as np
import pytest
from scipy import special

from tests.devices import assert_close
from tests.language.test_functions import BINARY, BOUND, COMPLEX, HAS_ZEROS, REAL, whole_line
from tests.numba_modules import EVERYTHING, GPU, PTX, PYTHON, compiled
from tkc.codegen.numba_module.operations import Code, operation
from tkc.ir import build
from tkc.ir.interpreter import run_kernel
from tkc.ir.nodes import Apply, Array
from tkc.ir.primitives import PRIMITIVES
from tkc.ir.types import BOOL, INT
from tkc.ir.types import COMPLEX as COMPLEX_TYPE
from tkc.ir.types import REAL as REAL_TYPE
from tkc.syntax import read_spec

FORMS = {"power": "x[i] ** y[i]", "divide": "x[i] / y[i]"}


def spec_of(kind, formulas):
    """One kernel with a result for each formula, since each kernel takes Numba a second."""
    results = ", ".join(f"r{place}" for place in range(len(formulas)))
    lines = [f"    r{place}[i] = {formula}\n" for place, formula in enumerate(formulas)]
    return f"kernel f(x: {kind}[N], y: {kind}[N]) -> {results}:\n" + "".join(lines)


def check_all(emitted, kind, unary, binary, precision, x, y):
    formulas = [f"{f}(x[i])" for f in unary] + [FORMS.get(f, f"{f}(x[i], y[i])") for f in binary]
    results = emitted.call(emitted.load(spec_of(kind, formulas), order=0).f, x, y)
    wide = [one.astype(np.result_type(one, np.float64)) for one in (x, y)]
    for (name, reference), found in zip((unary | binary).items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = reference(*wide[: 1 + (name in binary)])
            unsure = abs(abs(exact) / np.finfo(precision).max - 1) < BOUND[precision]  # rounding decides overflow
            unsure |= (name == "sinc") & (abs(x) > np.finfo(precision).max / 4)  # NumPy's overflows
            expected = np.where(unsure, found, exact.astype(found.dtype))
        absolute = BOUND[precision] if name in HAS_ZEROS or kind == "complex" else np.finfo(precision).tiny
        assert_close(found, expected, rtol=BOUND[precision], atol=absolute, what=name, inputs=(x, y))


@pytest.mark.parametrize("name", [name for name in PRIMITIVES if name not in ("subz", "with_deriv")])
def test_each_primitive_has_a_spelling(name):
    """The passes before leave neither of those two."""
    row = PRIMITIVES[name]
    for type_ in (BOOL, INT, REAL_TYPE, COMPLEX_TYPE):
        if row.lowest <= type_.kind <= row.highest:
            operands = [build.read(Array(f"a{place}", type_, ())) for place in range(row.arity)]
            node = build.apply(name, *([operands[0], 3] if name == "powi" else operands))
            if isinstance(node, Apply):
                assert "a" in operation(node, [Code("a")] * row.arity).text


@compiled
@pytest.mark.parametrize("precision", BOUND)
def test_real_functions(emitted, precision):
    x, y = whole_line(precision, 600), whole_line(precision, 12)
    pairs = [grid.ravel() for grid in np.meshgrid(y, y)]
    x, y = np.concatenate([x, pairs[0]]), np.concatenate([x[::-1], pairs[1]])
    check_all(emitted, "real", REAL, BINARY, precision, x, y)


@compiled
@pytest.mark.parametrize("precision", BOUND if EVERYTHING else ["float32"])
def test_complex_functions(emitted, precision):
    rng = np.random.default_rng(0)
    z = np.exp(rng.uniform(-12, 3, (2, 900)) + 1j * rng.uniform(-np.pi, np.pi, (2, 900)))
    z[0, :6] = [0.5, -0.5, 2.5, -2.5, 0.5j, 2.5j]
    z = z.astype(np.result_type(precision, 1j))
    check_all(emitted, "complex", COMPLEX, {f: BINARY[f] for f in FORMS}, precision, z[0], z[1] / 8)


@pytest.mark.parametrize("emitted", [pytest.param(PTX if EVERYTHING else PYTHON, id="cpu"), GPU])
def test_polygamma(emitted):
    orders, x = (1, 2, 7, 20), np.concatenate([np.geomspace(1e-3, 1e6, 50), -np.geomspace(1e-3, 9.3, 50)])
    kernel = emitted.load(spec_of("real", [f"polygamma({n}, x[i])" for n in orders]), order=0).f
    for order, found in zip(orders, emitted.call(kernel, x, x), strict=True):
        assert_close(found, special.polygamma(order, x), rtol=1e-11)


EXTREMES = np.array([0, 1, -1, 2, -3, 7, 2**31, 2**62 + 1, 2**63 - 1, -(2**63)])
FORMULAS = {
    "int": """x[i] // y[i] | x[i] % y[i] | x[i] * y[i] + y[i] | x[i] ** 3 + x[i] ** 70001 | abs(x[i]) + sign(y[i])
        | wrap(x[i], y[i]) | clamp(x[i], y[i] // 2) | reflect(x[i], y[i] // 4) | clip(x[i], -2, y[i]) + relu(y[i])
        | abs2(x[i]) + imag(x[i]) + floor(y[i]) | (x[i] > 0) + (y[i] > 0 or not x[i]) | int(x[i] / 0.4)""",
    "real": """x[i] // y[i] | x[i] % y[i] | x[i] ** -2 | x[i] ** 21 | mulz(x[i], y[i]) | clip(x[i], -1, y[i])
        | angle(x[i]) + imag(y[i]) | f32(x[i]) / 4 | int(x[i] * 1e18) | x[i] ** 0.5""",
    "complex": """x[i] ** 5 | (1 + y[i]) ** -2 | mulz(x[i], real(y[i])) | x[i] == y[i] | isnan(x[i] / y[i])
        | isfinite(1 / x[i]) | complex(imag(x[i]), 2) * 1j | c64(x[i]) / 4""",
}
DATA = {
    "int": EXTREMES,
    "real": np.array([0, 1, -1, 7.5, -0.75, 0.1, 2.0**70, np.inf, -np.inf, np.nan]),
    "complex": np.array([0, 1, 2j, 0.5 - 3j]),
}


@compiled
@pytest.mark.parametrize("kind", FORMULAS)
def test_operators_against_the_interpreter(emitted, kind):
    formulas = [formula.strip() for formula in FORMULAS[kind].split("|")]
    spec, (x, y) = spec_of(kind, formulas), (grid.ravel() for grid in np.meshgrid(DATA[kind], DATA[kind]))
    results = emitted.call(emitted.load(spec, order=0).f, x, y)
    expected = run_kernel(read_spec(spec).kernels[0], {"x": x, "y": y})
    for formula, found, wanted in zip(formulas, results, expected, strict=True):
        assert_close(found, wanted, rtol=1e-12, what=formula, inputs=(x, y))
