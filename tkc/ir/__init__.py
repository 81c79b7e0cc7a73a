"""The typed IR that every pass reads and writes."""
