"""Checking and timing the kernels of a spec on generated inputs."""
