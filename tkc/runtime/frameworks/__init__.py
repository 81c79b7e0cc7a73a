"""Adapters for the arrays of other libraries."""
