"""Integers that stand for a whole class of sizes, so that one plan serves them all."""
