"""Each pass for the tensor cores fires, can be switched off, and is not needed for a right result."""

import pytest

from tests.devices import passes_of
from tests.runtime.cuda.tensor_cores import test_chains, test_groups, test_hidden_products, test_plain
from tests.runtime.cuda.tensor_cores.halves import SMALL_TILES, check, draw, load

CASES = {
    "fuse_products": (test_plain.CASES["gated"], "bfloat16"),
    "share_operand": (test_chains.CASES["loss"], "bfloat16"),
    "join_row_sums": (test_chains.CASES["whitened"], "float32"),
    "tensor_cores": (test_plain.CASES["epilogue"], "float16"),
    "group_products": (test_groups.CASES["picked weights"], "bfloat16"),
    "hidden_products": (test_hidden_products.HIDDEN["gain"], "bfloat16"),
    "scatter_in_panels": (test_hidden_products.SCATTERS["edges"], "bfloat16"),
    "split_products": (test_plain.CASES["epilogue"], "float32"),
    "wgmma": (test_plain.CASES["epilogue"], "bfloat16"),
}


@pytest.mark.parametrize("is_on", [True, False], ids=["on", "off"])
@pytest.mark.parametrize("name", CASES)
def test_a_pass_fires_until_it_is_switched_off(gpu, name, is_on):
    (signature, statements, formula, shapes), dtype = CASES[name]
    limits = test_hidden_products.IN_PANELS if name == "scatter_in_panels" else SMALL_TILES
    depth = 32 if name == "join_row_sums" else 8
    module = load(gpu, signature, statements, deepest_resident=depth, disable=[] if is_on else [name], **limits)
    check(gpu, module, formula, draw(shapes, dtype), dtype)
    assert (name in passes_of(module)) == is_on
