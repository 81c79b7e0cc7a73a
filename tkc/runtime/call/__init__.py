"""The calling layer: checks a call, finds its array library, and runs tasks on arrays that hold data."""
