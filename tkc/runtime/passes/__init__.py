"""Rewrites of the graph IR that serve both devices. `plan/pipeline.py` lists them in order."""
