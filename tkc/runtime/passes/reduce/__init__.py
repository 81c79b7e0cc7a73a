"""Passes over reducers."""
