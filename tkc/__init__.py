"""A tensor-kernel compiler: index notation in, parallel kernels and their adjoints out."""

__version__ = "0.1.0"
