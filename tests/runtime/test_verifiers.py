"""The verifiers and printers of the two run-time IRs, on what the planner makes and on IR that is broken by hand."""

import re

import pytest

import tkc
from tests import ROOT
from tests.devices import steps_of
from tests.interpreted import arguments_for
from tkc.commands.dry_run import assumed_target, routine_of
from tkc.runtime.graph.arithmetic import compute
from tkc.runtime.graph.build import load_node, rebind, reducer, store_node, update_node
from tkc.runtime.graph.nodes import TRUE, ZERO, Axis, BinderInfo, Buffer, LoadInfo, Nest, constant, new_node
from tkc.runtime.graph.printer import format_nest
from tkc.runtime.graph.verify import InvalidNest, verify_nest
from tkc.runtime.loops.instructions import Access, Instruction, Routine
from tkc.runtime.loops.printer import format_routine
from tkc.runtime.loops.verify import InvalidRoutine, verify_routine
from tkc.runtime.schedule.launches import Launch, TiledNest
from tkc.syntax import read_spec

EXAMPLES = ROOT / "examples"
INTEGERS = {
    "attention": {},
    "gauss": {},
    "knn": {"K": 2},
    "state_space": {"T": 7, "S": 3},
    "cross_entropy": {"label": [1, 0], "C": 5},
}


@pytest.mark.parametrize("name", INTEGERS)
def test_what_the_planner_makes_is_valid(tuned, name):
    """The planner verifies after each pass. A cached routine is not lowered again, so each is lowered here."""
    module, texts = tuned.prepare(tkc.load(EXAMPLES / f"{name}.tk"), verify=True), []
    definition = read_spec((EXAMPLES / f"{name}.tk").read_bytes()).kernels[0]
    kernel, arguments = getattr(module, definition.name), list(arguments_for(definition, **INTEGERS[name]).values())
    arguments = [one.item() if one.dtype.kind == "i" and not one.ndim else one for one in arguments]
    results = tuned.call(kernel, *arguments)
    tuned.pull(kernel, arguments, [1.0 if one.dtype.kind in "fc" else None for one in results])
    for launch in (step for step in steps_of(module) if isinstance(step, Launch)):
        verify_nest(launch.nest)
        verify_routine(routine := routine_of(launch, assumed_target(tuned.name)))
        texts += format_nest(launch.nest), format_routine(routine)
    assert {text.split()[0] for text in texts} == {"nest", "routine"}
    assert not any("0x" in text or "?" in text for text in texts)


X, Y, COUNTS = Buffer("x", "float32", 0, 299), Buffer("y", "float32", 0, 99), Buffer("counts", "int64", 0, 99)
ROW, COLUMN = Axis("i", 100), Axis("d", 3)
ELEMENT = load_node(LoadInfo(X), compute("add", compute("mul", ROW, 3), COLUMN))
FIRST = load_node(LoadInfo(X), ROW)


def storing(value):
    return Nest("f", (ROW,), (store_node(Y, ROW, value),))


def effect(op, over, *args):
    return Nest("f", (ROW,), (new_node(op, args, "void", over),))


def test_a_nest_reads_as_loops():
    centred = compute("sub", ELEMENT, compute("mul", FIRST, FIRST))
    total = reducer("sum", [COLUMN], compute("mul", centred, centred), compute("ne", COLUMN, ROW))
    scatter = rebind(update_node("max", COUNTS, COLUMN, ROW), [COLUMN])
    nest = Nest("norms", (ROW,), (store_node(Y, ROW, compute("sqrt", total)), scatter))
    verify_nest(nest)
    assert format_nest(nest).splitlines() == [
        "nest norms",
        "    parallel i in 0:$100:",
        "        t1 = x[i]",
        "        sum1 = sum over d in 0:$3:",
        "            t2 = x[i * 3 + d] - t1 * t1",
        "            t2 * t2 when d != i",
        "        y[i] = sqrt(sum1)",
        "        for d in 0:$3:",
        "            counts[d] max= i",
    ]


def test_a_tiled_nest_shows_its_grid_and_tells_namesakes_apart():
    block, lane = Axis("i", 25, "block"), Axis("i", 4, "lanes")
    store = store_node(Y, compute("add", compute("mul", block, 4), lane), constant(0, "float32"))
    nest = TiledNest("fill", "cpu", (block,), (), 1, (rebind(store, [lane]),), {})
    verify_nest(nest)
    lines = ["nest fill", "grid i in 0:$25:", "for i.1 in 0:4 (lanes):", "y[i * 4 + i.1] = 0.0"]
    assert [line.strip() for line in format_nest(nest).splitlines()] == lines


BROKEN_NESTS = {
    "the axis `d` is not bound": storing(ELEMENT),
    "the axis `i` is not bound": TiledNest("f", "cpu", (), (), 1, storing(FIRST).effects, {}),
    "the gate must be a bool": TiledNest("f", "cpu", (ROW,), (), 1, storing(FIRST).effects, {}, ZERO),
    "an outer axis is repeated": storing(FIRST)._replace(outer=(ROW, ROW)),
    "`load` is no effect": Nest("f", (ROW,), (FIRST,)),
    "an effect is no value": storing(new_node("cast", storing(FIRST).effects, "float32")),
    "no such op": storing(new_node("cube", (FIRST,), "float32")),
    "its args must be (float32, float32)": storing(new_node("add", (FIRST, ROW), "float32")),
    "it takes only float32, float64": storing(new_node("exp", (ROW,), "float32")),
    "its dtype must be bool": storing(new_node("lt", (FIRST, FIRST), "float32")),
    "wrong number of args": storing(new_node("neg", (FIRST, FIRST), "float32")),
    "its args must be (bool, float32, float32)": storing(new_node("select", (ROW, FIRST, FIRST), "float32")),
    "its args must be (int64, bool)": storing(load_node(LoadInfo(X), FIRST)),
    "1 is no float32": storing(new_node("const", (), "float32", 1)),
    "a count for each axis": storing(new_node("sum", (ELEMENT, ZERO, TRUE), "float32", BinderInfo((COLUMN,)))),
    "binds an axis twice": storing(reducer("sum", [COLUMN, COLUMN], ELEMENT)),
    "uses an axis not yet bound": storing(rebind(reducer("sum", [COLUMN], ELEMENT), [COLUMN], [COLUMN])),
    "its mask must be a bool": storing(reducer("sum", [COLUMN], ELEMENT, COLUMN)),
    "`counts` holds int64": effect("store", BinderInfo((), COUNTS), FIRST, ROW, TRUE),
    "needs a buffer": effect("store", BinderInfo(()), FIRST, ROW, TRUE),
    "cannot combine by 'mean'": effect("update", BinderInfo((), Y, "mean"), FIRST, ROW, TRUE),
}


@pytest.mark.parametrize("words", BROKEN_NESTS)
def test_a_broken_nest_is_refused(words):
    with pytest.raises(InvalidNest, match=f"^nest `f`.*{re.escape(words)}"):
        verify_nest(BROKEN_NESTS[words])


POINTER, COUNT = Instruction("parameter", "pointer", detail=0), Instruction("parameter", "int64", detail=1)
ZERO, ONE = (Instruction("const", "int64", detail=number) for number in (0, 1))
VECTOR = Instruction("load", "float32", 4, (POINTER,), Access(constant=True))
VARIABLE = Instruction("variable", "float32", 4)
INNER = Instruction("add", "int64", 1, (COUNT, ONE))


def routine_with(*body):
    return Routine("f", ("pointer", "int64"), [POINTER, COUNT, ZERO, ONE, VECTOR, VARIABLE, *body])


def loop_of(*body, step=ONE):
    return Instruction("loop", "int64", 1, (ZERO, COUNT, step), body=list(body))


def test_a_routine_has_one_instruction_to_a_line():
    loop = loop_of()
    address = Instruction("offset", "pointer", 1, (POINTER, loop), "float32")
    loop.body += [address, Instruction("store", "void", 4, (address, VECTOR), Access(stride=2))]
    verify_routine(routine_with(loop))
    assert format_routine(routine_with(loop)).splitlines() == [
        "routine f(p0: pointer, p1: int64)",
        "    %1: float32x4 = load p0; constant",
        "    %2: float32x4 = variable",
        "    for %3: int64 in range(0, p1, 1):",
        "        %4: pointer = offset p0, %3; float32",
        "        store %4, %1; stride=2",
    ]


EMPTY_LOOP = loop_of()
BROKEN_BODIES = [
    ("not in scope", [Instruction("neg", "int64", 1, (INNER,)), INNER]),
    ("not in scope", [loop_of(INNER), Instruction("neg", "int64", 1, (INNER,))]),
    ("not in scope", [EMPTY_LOOP, Instruction("neg", "int64", 1, (EMPTY_LOOP,))]),
    ("placed twice", [INNER, INNER]),
    ("no such op", [Instruction("cube", "int64", 1, (ONE,))]),
    ("wrong number of operands", [Instruction("add", "int64", 1, (ONE,))]),
    ("must be of float32, not int64", [Instruction("add", "float32", 4, (VECTOR, ONE))]),
    ("must have 8 lanes, not 4", [Instruction("add", "float32", 8, (VECTOR, VECTOR))]),
    ("must be of float32 or float64", [Instruction("div", "int64", 1, (ONE, ONE))]),
    ("the result must be of bool", [Instruction("lt", "int64", 1, (ONE, ONE))]),
    ("no such function", [Instruction("call", "float32", 4, (VECTOR,), "cube")]),
    ("no such parameter", [Instruction("parameter", "int64", detail=2)]),
    ("the parameter must be of pointer", [Instruction("parameter", "int64", detail=0)]),
    ("no such lane", [Instruction("extract", "float32", 1, (VECTOR,), 4)]),
    ("a lane of its operands", [Instruction("permute", "float32", 2, (VECTOR, VECTOR), (0, 8))]),
    ("equally wide", [Instruction("bits", "int64", 4, (VECTOR,))]),
    ("the mask must be of bool", [Instruction("load", "float32", 1, (POINTER, ONE), Access())]),
    ("the address must be of pointer", [Instruction("store", "void", 4, (ONE, VECTOR), Access())]),
    ("writes constant memory", [Instruction("store", "void", 4, (POINTER, VECTOR), Access(constant=True))]),
    ("an address for each lane", [Instruction("update", "void", 4, (POINTER, VECTOR), "max")]),
    ("the value must be of float32 or float64", [Instruction("fetch_add", "int64", 1, (POINTER, ONE))]),
    ("only get and set take a variable", [Instruction("neg", "float32", 4, (VARIABLE,))]),
    ("the value must be of float32", [Instruction("set", args=(VARIABLE, ONE))]),
    ("the step must be positive", [loop_of(step=ZERO)]),
    ("the condition must be of bool", [Instruction("if", args=(ONE,))]),
]


@pytest.mark.parametrize(("words", "body"), BROKEN_BODIES)
def test_a_broken_routine_is_refused(words, body):
    with pytest.raises(InvalidRoutine, match=rf"^routine `f`, instruction \d+, .*{words}"):
        verify_routine(routine_with(*body))
