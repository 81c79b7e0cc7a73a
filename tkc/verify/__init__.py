"""Checking and timing the kernels of a spec on generated inputs."""

from tkc.verify.commands import bench_spec, verify_spec

__all__ = ["bench_spec", "verify_spec"]
