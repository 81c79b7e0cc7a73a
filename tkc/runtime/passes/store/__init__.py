"""Passes that store a value, or a copy of an array, to spare work or bad accesses."""
