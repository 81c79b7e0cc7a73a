"""The parallelisation passes: from statements to fused, race-free loop nests."""
