"""Runs a formula on tensor cores, and holds it to twice the error of PyTorch in that dtype."""

import ml_dtypes
import numpy as np
import torch

from tests.devices import change_targets, load_statements, steps_of
from tkc.runtime.graph.nodes import graph_nodes, volume
from tkc.runtime.schedule.launches import Launch

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
SMALL = {"least_half_product": (2, 0), "least_split_product": (2, 0), "least_tuned_work": 0, "long_axis": 16}
SMALL |= {"least_group_rows": 4, "grouping_cost": 1, "most_gated_blocks": 2, "gated_turns": 3}
SMALL |= {"least_hidden_side": 8, "hidden_product_launches": 0, "least_scattered_depth": 8}
FREE_STORES = {"stored_score_terms": 0, "launch_terms": 0}
SMALL_TILES = {"product_tiles": ((64, 32, 3, 1),), "chain_tiles": ((64, 32, 2, 1),)}


def load(gpu, signature, statements, fallbacks=False, **adjustments):
    """Without `fallbacks` they never run, so that they cannot mend a fault of the launches on tensor cores."""
    module = load_statements(gpu, signature, *statements.split("; "), verify=True, **SMALL | adjustments)

    def without_fallbacks(target):
        usual = target.load
        target.load = lambda step, *rest: (lambda *_: None) if step.gate else usual(step, *rest)

    if not fallbacks:
        change_targets(module, without_fallbacks)
    return module


def tensor_notes(module):
    notes = [step.note if isinstance(step, Launch) else "cuBLAS" for step in steps_of(module)]
    return [note for note in notes if note.startswith(("tensor cores", "cuBLAS"))]


def most_terms_off_tensor_cores(module):
    launches = [step for step in steps_of(module) if isinstance(step, Launch) and not step.gate]
    effects = [effect for one in launches if not one.note.startswith("tensor cores") for effect in one.nest.effects]
    return max(volume(node.free.union(node.axes)) for node in graph_nodes(effects) if node.is_binder)


def draw(shapes, dtype, scale=1.0):
    """An entry that is no shape is taken as it is."""
    rng = np.random.default_rng(0)
    return [
        (scale * rng.standard_normal(shape)).astype(DTYPES[dtype]) if isinstance(shape, tuple) else shape
        for shape in shapes
    ]


def is_real(array):
    return getattr(array, "dtype", None) in DTYPES.values()


def with_torch(formula, arrays, cotangent, dtype):
    leaves = [
        torch.tensor(array.astype(float)).to(dtype).requires_grad_() if is_real(array) else torch.as_tensor(array)
        for array in arrays
    ]
    value = formula(*leaves)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    seed = torch.tensor(cotangent(value.shape).astype(float)).to(dtype)
    return [result.detach().double().numpy() for result in (value, *torch.autograd.grad(value, wanted, seed))]


def check(gpu, module, formula, arrays, dtype, reference=None):
    """The value of both kinds of call, and every gradient. `reference` replaces the arrays that PyTorch is given."""

    def cotangent(shape):
        return np.asarray(np.random.default_rng(1).standard_normal(shape)).astype(DTYPES[dtype])

    exact = with_torch(formula, reference or arrays, cotangent, torch.float64)
    peer = with_torch(formula, reference or arrays, cotangent, getattr(torch, dtype))
    (value,), gradients = gpu.pull(module.f, arrays, [cotangent(exact[0].shape)])
    found = [value, *(gradient for gradient in gradients.values() if is_real(gradient))]
    found = [*zip(found, exact, peer, strict=True), (gpu.call(module.f, *arrays)[0], exact[0], peer[0])]
    for number, (ours, right, theirs) in enumerate(found):
        error, allowed = (np.linalg.norm(one.astype(float) - right) for one in (ours, theirs))
        # PyTorch may be lucky with a scalar. Real tensor cores truncate as they add, so single precision is held to
        # a tenth of the promised error.
        rounding = max(float(ml_dtypes.finfo(DTYPES[dtype]).eps) / 4, 5e-7) * np.linalg.norm(right)
        assert error <= 2 * max(allowed, rounding), f"result {number} is off by {error}, and PyTorch's by {allowed}"
