"""Sums of products in half precision, on a GPU's tensor cores. `dispatch.py` is the pass, and says how the rest fit."""
