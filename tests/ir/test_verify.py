"""The verifier of the kernel IR accepts what the passes make, and names the place and the rule of what is broken."""

from dataclasses import replace

import pytest

from tests import ROOT
from tests.interpreted import kernel_of
from tests.programs import random_program
from tkc.gather.rewrite import gather
from tkc.ir import build
from tkc.ir.nodes import Apply, Array, Const, Define, Index, Loop, Reduce, Requirement, Select, Size, SizeSource
from tkc.ir.types import F64, INT, REAL, Kind, Type
from tkc.ir.verify import InvalidKernel, verify_kernel
from tkc.pipeline import PassRunner, adjoint, prepared, tangent
from tkc.syntax import read_spec

SPECS = {path.stem: path.read_bytes() for path in sorted((ROOT / "examples").glob("*.tk"))}


def verify_stages(checked):
    ready = prepared(checked, PassRunner())
    for kernel in filter(None, [checked, ready, adjoint(checked), adjoint(ready), tangent(ready), gather(ready)]):
        verify_kernel(kernel)


@pytest.mark.parametrize("name", SPECS)
def test_every_stage_of_an_example(name):
    for kernel in read_spec(SPECS[name]).kernels:
        verify_stages(kernel)


@pytest.mark.parametrize("seed", range(10))
def test_every_stage_of_a_random_program(seed):
    verify_stages(read_spec(random_program(seed).spec).kernels[-1])


KERNEL = kernel_of(
    "(x: real[N], g: int[N]) -> y:; t[i] = 2 * x[i]; h: real[N]; h[i] = h[pad(i - 1)] + t[i] scan i;"
    "y: real[N]; y[g[i]] += h[i]"
)
DEFINE, SCAN, FILL, UPDATE = KERNEL.statements
X, G = KERNEL.arguments
N, i, j, k = Size("N"), Index("i"), Index("j"), Index("k")
OVER_I, OVER_J, OVER_K = (Loop(index, build.ZERO, N) for index in (i, j, k))
XI, XJ, TRUE = build.read(X, [i]), build.read(X, [j]), build.TRUE


def changed(statement, **fields):
    return replace(
        KERNEL, statements=[replace(one, **fields) if one is statement else one for one in KERNEL.statements]
    )


BROKEN_VALUES = {
    "`h` is read before it is written": build.read(SCAN.array, [i]),
    "it reads its own array, but is no scan": build.read(DEFINE.array, [i]),
    "`x` is read with another type or shape": build.read(replace(X, shape=(build.ONE,)), [i]),
    "`x` needs one subscript for each axis": build.read(X, [i, i]),
    "a subscript of `x` has the type real": build.read(X, [XI]),
    "the size `M` is not in the signature": build.read(X, [Size("M")]),
    "the index `j` is not bound": XJ,
    "the index `i` is shadowed": Reduce("sum", (OVER_I,), XI, TRUE),
    "the index `j` is shadowed": Reduce("sum", (OVER_J,), Reduce("sum", (OVER_J,), XJ, TRUE), TRUE),
    "the index `j` is bound twice": Reduce("sum", (OVER_J, OVER_J), XJ, TRUE),
    "the index `k` is used in a bound before": Reduce("sum", (Loop(j, build.ZERO, k), OVER_K), XJ, TRUE),
    "the index `j` is used in its own reducer's rank": Reduce("min", (OVER_J,), XJ, TRUE, j),
    "`sum` has a rank": Reduce("sum", (OVER_J,), XJ, TRUE, build.ONE),
    "`sum` has no loop": Reduce("sum", (), XI, TRUE),
    "`median` is no reducer": Reduce("median", (OVER_J,), XJ, TRUE),
    "`argmin` has several loops": Reduce("argmin", (OVER_J, OVER_K), XJ, TRUE),
    "`max` does not take terms of the type complex": Reduce("max", (OVER_J,), build.apply("cis", XJ), TRUE),
    "a filter has the type int": Reduce("sum", (OVER_J,), XJ, j),
    "a bound of `j` has the type real": Reduce("sum", (Loop(j, build.ZERO, XI),), XJ, TRUE),
    "the value has the type f64": build.cast(XI, F64),
    "an operand of `add` has the type int": Apply("add", (XI, i), REAL),
    "the result of `lt` has the type real": Apply("lt", (XI, XI), REAL),
    "`exp` has 2 operands": Apply("exp", (XI, XI), REAL),
    "`wrap` does not take the type real": Apply("wrap", (XI, XI), REAL),
    "`powi` needs an integer literal": Apply("powi", (XI, i), REAL),
    "`cube` is no operation": Apply("cube", (XI,), REAL),
    "a condition has the type int": Select(i, XI, XI),
    "the second branch of a select has the type int": Select(TRUE, XI, i),
    "1.5 is of another kind": build.read(X, [Const(1.5, INT)]),
}
BROKEN = {
    **{f"statement 1 (`t`): {rule}": changed(DEFINE, value=value) for rule, value in BROKEN_VALUES.items()},
    "statement 1 (`x`): `x` is assigned twice": changed(DEFINE, array=X),
    "statement 1 (`N`): `N` is also a size": changed(DEFINE, array=Array("N", REAL, (N,))),
    "statement 1 (`t`): `t` has a weak type": changed(DEFINE, array=Array("t", Type(Kind.REAL), (N,))),
    "statement 1 (`t`): an extent of `t` is not made of sizes": changed(DEFINE, array=Array("t", REAL, (j,))),
    "statement 1 (`t`): it needs one index for each axis": changed(DEFINE, indices=(i, j)),
    "statement 2 (`h`): it reads an entry of its own that is not yet": changed(SCAN, order=((i, True),)),
    "statement 2 (`h`): it reads an entry of its own that is not": changed(SCAN, value=build.read(SCAN.array, [i])),
    "statement 2 (`h`): it reads itself at other than `i` plus": changed(SCAN, value=build.read(SCAN.array, [N])),
    "statement 2 (`h`): its order must list some of its indices": changed(SCAN, order=((j, False),)),
    "statement 4 (`y`): it continues `g`, which has another type": changed(UPDATE, previous=G),
    "statement 4 (`y`): `y` is read before it is written": changed(UPDATE, previous=UPDATE.array),
    "statement 4 (`y`): `mean` is no kind of update": changed(UPDATE, op="mean"),
    "statement 4 (`y`): `y` needs one subscript": changed(UPDATE, subscripts=()),
    "statement 4 (`y`): the index `i` is not bound": changed(UPDATE, loops=()),
    "statement 5 (`t`): `t` is assigned twice": replace(
        KERNEL, statements=(*KERNEL.statements, Define(DEFINE.array, (i,), XI))
    ),
    "results: a result is repeated": replace(KERNEL, results=KERNEL.results * 2),
    "results: no statement writes `x`": replace(KERNEL, results=(X,)),
    "signature: the size `N` has no axis as its source": replace(KERNEL, sizes=(SizeSource("N", "x", 1),)),
    "signature: a requirement has the type int": replace(KERNEL, requirements=(Requirement(N, "ValueError", ""),)),
    "signature: '{}' needs one value": replace(KERNEL, requirements=(Requirement(TRUE, "ValueError", "{}"),)),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_kernel_is_refused(message):
    with pytest.raises(InvalidKernel) as caught:
        verify_kernel(BROKEN[message])
    assert str(caught.value).startswith(f"kernel `f`, {message}")
