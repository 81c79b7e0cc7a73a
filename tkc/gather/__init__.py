"""Solves scatters into gathers, which are free of races. Start from rewrite.py."""
