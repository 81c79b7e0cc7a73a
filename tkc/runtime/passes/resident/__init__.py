"""Runs a whole loop as one launch, whose blocks each keep their share of the state. `plan.py` has the order."""
