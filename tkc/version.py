"""The version of tkc."""

__version__ = "0.1.0"
