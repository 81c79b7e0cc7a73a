"""The loop IR, which both back ends compile. `instructions.py` holds its spec."""
