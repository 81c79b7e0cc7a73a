"""Plans of a reference that round as tkc may, to tell allowed errors from faults without asking the code under test."""

from functools import partial
from unittest import mock

from tkc.runtime.graph.arithmetic import compute, convert
from tkc.runtime.graph.nodes import constant
from tkc.runtime.graph.rewrite import transform, with_fields
from tkc.runtime.plan import pipeline

LEAN = 2.0**-50  # four last places of a double


def raised(value, terms):
    for term in terms:
        size = compute("abs", term)
        size = compute("select", compute("lt", size, constant(float("inf"), "float64")), size, constant(0.0, "float64"))
        value = compute("add", value, compute("mul", size, constant(LEAN, "float64")))
    return value


def is_gap(node):
    """Between two entries of one array. No order changes it, and a point's distance from itself must stay 0."""
    return all(arg.op == "load" for arg in node.args) and node.left.buffer is node.right.buffer


def leaning(node, spares_ties):
    if node.op in ("add", "sub") and node.dtype == "float64" and not is_gap(node):
        leaned = raised(node, node.args)
        return (
            compute("select", compute("eq", *node.args), node, leaned) if spares_ties and node.op == "sub" else leaned
        )
    if node.op == "sum" and node.dtype == "float64":
        return with_fields(node, value=raised(node.term, [node.term]))
    if node.op == "update" and node.detail.combine == "sum" and node.value.dtype == "float64":
        return with_fields(node, value=raised(node.value, [node.value]))
    return node


def with_rounded_factors(node, half):
    if node.op != "sum" or node.dtype != "float64" or node.term.op not in ("mul", "mulz"):
        return node
    factors = (convert(convert(convert(one, "float32"), half), "float64") for one in node.term.args)
    return with_fields(node, value=compute(node.term.op, *factors))


def rewritten_by(rule):
    """For the plans that are made inside this context."""

    def run_stage(steps, stage, nest, usual=pipeline.run_stage):
        if stage != "resolve":
            return usual(steps, stage, nest)
        return usual(steps, stage, nest._replace(effects=transform(nest.effects, rule)))

    return mock.patch.object(pipeline, "run_stage", run_stage)


def leaning_sums(spares_ties):
    """Every addition errs upwards, by a share of its terms' magnitudes, which bounds what another order may change.

    Unless it `spares_ties`, a huge score less its equal maximum errs so far that the exponential overflows.
    """
    return rewritten_by(partial(leaning, spares_ties=spares_ties))


def rounded_factors(half):
    """Both factors of every sum of products are rounded to the half, as on tensor cores."""
    return rewritten_by(partial(with_rounded_factors, half=half))
