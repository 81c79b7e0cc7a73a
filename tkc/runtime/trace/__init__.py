"""Runs the functions of a generated module on symbols, to record their graphs."""

from . import complex_math  # noqa: F401  # it adds the complex operations to `values`
