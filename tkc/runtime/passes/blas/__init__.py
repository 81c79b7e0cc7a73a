"""Sends sums of products to BLAS or cuBLAS."""
