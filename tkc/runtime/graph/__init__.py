"""The graph IR: a nest as scalar operations over loop axes. `verify.py` holds its spec."""
