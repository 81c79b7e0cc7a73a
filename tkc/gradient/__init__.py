"""Derivatives, as functions from a kernel to another kernel. Start from reverse.py and forward.py."""
