"""Writes the loop IR as LLVM text: the part that both back ends share."""
