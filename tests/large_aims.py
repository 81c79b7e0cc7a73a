"""Openings of large programs for the passes that fire in only a few of a hundred, by device and by pass."""

from typing import NamedTuple

HALVES = ("bfloat16", "float16")
WIDE = ("float32", "float32", "float64")


class Aim(NamedTuple):
    layer: str
    shapes: list
    precisions: tuple = ()  # or any


AIMS = {
    "cpu": {
        "copy_transposed": Aim("sideways", [(None, 512), (2048, 1024)], WIDE),
        "copy_windows": Aim("convolve", [(2, 3, 37, 48), (7, 16, 16, 16)]),
        "group_argmin": Aim("nearest", [(300, 3), (300, 8)]),
        "join_twin_loops": Aim("attraction", [(1031, 3)]),
        "keep_layers": Aim("perceptron", [(None, 160)]),
        "order_pairs": Aim("projected_pairs", [(40, 100), (64, 300), (300, 700)]),
        "parallel_scan": Aim("cumulative", [(2**21,), (2**18,)], ("float32", *HALVES)),
        "resident_loops": Aim("steps", [(33, 48), (12, 16)]),
        "rounded_results": Aim("weighted", [(None, 64)], HALVES),
        "single_pass": Aim("spread", [(3, 2**20), (2**19, 5), (2**21,)]),
        "split_ordered_sums": Aim("long_scores", [(2, 8192)]),
    },
    "cuda": {
        "coalesce_stores": Aim("interpolate", [(2**22,)], WIDE),
        "copy_windows": Aim("convolve", [(4, 8, 128, 128)], WIDE),
        "disjoint_rows": Aim("ragged", [(2**22,)]),
        "fold_scans": Aim("cell", [(5, 32, 256)]),
        "fuse_products": Aim("gated_unit", [(1024, 128)], ("bfloat16",)),
        "group_products": Aim("experts", [(4096, 128), (1031, 64)], HALVES),
        "hidden_products": Aim("modulated", [(2048, 128), (5003, 64)], HALVES),
        "join_row_sums": Aim("whitened", [(4096, 64)], HALVES),
        "order_pairs": Aim("projected_pairs", [(64, 300), (300, 1024), (1024, 128)]),
        "parallel_rows": Aim("head", [(2048, 512)], WIDE),
        "scatter_in_panels": Aim("messages", [(5003, 64)], HALVES),
        "share_operand": Aim("loss", [(2048, 512)], HALVES),
        "single_pass": Aim("spread", [(3, 2**22), (2**16, 160)], WIDE),
        "split_products": Aim("gated_unit", [(8192, 512)], ("float32",)),
        "store_picked": Aim("readout", [(5003, 32)]),
        "unmask_interiors": Aim("stencil", [(256, 8192)]),
        "whole_groups": Aim("stencil", [(None, 8192)], WIDE),
    },
}
